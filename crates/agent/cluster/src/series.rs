//! The commonly used series of kube-state-metrics, under its names and labels.
//!
//! A pod's samples are made when they are asked for. Those of the other kinds are few, and are made at each change.

mod objects;
mod pods;

use std::fmt::Write;

use joiner_k8s_client::Quantity;
use serde_json::Value;

use crate::index::Index;
use crate::interner::{Interner, Name};
use crate::object::Kind;
use crate::table::{Key, visit_page};

type Labels<'a> = &'a [(&'a str, &'a str)];

pub struct Sample {
    /// Its place among the families of its kind.
    family: usize,
    /// As they are written, after the labels that name the object.
    labels: Name,
    value: f64,
}

/// Takes the samples of one family for one object.
struct Samples<'a>(&'a mut dyn FnMut(Labels, f64));

impl Samples<'_> {
    fn put(&mut self, labels: Labels, value: f64) {
        self.0(labels, value);
    }

    fn flag(&mut self, labels: Labels, holds: bool) {
        self.put(labels, holds.into());
    }

    fn time(&mut self, seconds: Option<i64>) {
        seconds.into_iter().for_each(|seconds| self.put(&[], seconds as f64));
    }

    /// A sample for each of `values`, of which that for `actual` is 1. None if there is no `actual`.
    fn one_of(&mut self, others: Labels, label: &str, values: &[&str], actual: &str) {
        for value in values.iter().filter(|_| !actual.is_empty()) {
            self.flag(&[others, &[(label, value)]].concat(), value.eq_ignore_ascii_case(actual));
        }
    }

    fn truth(&mut self, others: Labels, label: &str, status: &str) {
        self.one_of(others, label, &["true", "false", "unknown"], status);
    }

    fn amount(&mut self, others: Labels, resource: &str, amount: &str) {
        let in_bytes = ["memory", "storage", "ephemeral-storage", "hugepages-", "attachable-volumes-"];
        let unit = match resource {
            "cpu" => "core",
            _ if in_bytes.iter().any(|start| resource.starts_with(start)) => "byte",
            _ => "integer",
        };
        let resource = resource.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
        if let Some(amount) = Quantity::parse(amount).and_then(Quantity::to_f64) {
            self.put(&[others, &[("resource", &resource), ("unit", unit)]].concat(), amount);
        }
    }
}

/// Each label is followed by a comma.
fn write_labels(out: &mut String, labels: Labels) {
    for (name, value) in labels {
        out.extend([name, "=\""]);
        if value.bytes().any(|byte| matches!(byte, b'\\' | b'"' | b'\n')) {
            out.push_str(&value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n"));
        } else {
            out.push_str(value);
        }
        out.push_str("\",");
    }
}

pub fn samples(kind: Kind, object: &Value, names: &mut Interner<str>) -> Box<[Sample]> {
    let mut samples = Vec::new();
    let mut written = String::new();
    for (family, (_, reading)) in objects::families(kind).iter().enumerate() {
        let mut keep = |labels: Labels, value| {
            written.clear();
            write_labels(&mut written, labels);
            samples.push(Sample { family, labels: names.get(written.as_str()), value });
        };
        reading.read(object, &mut Samples(&mut keep));
    }
    samples.into()
}

/// A place in the page, which is hundreds of megabytes for a large cluster and so is never held whole.
#[derive(Default)]
pub struct Page {
    kind: usize,
    family: usize,
    cursor: Option<Key>,
}

impl Page {
    /// The next piece of the page, until there is none.
    pub fn next(&mut self, index: &Index) -> Option<String> {
        let kind = *Kind::ALL.get(self.kind)?;
        let suffix = match kind {
            Kind::Pod => pods::FAMILIES.get(self.family).map(|(suffix, _)| suffix),
            _ => objects::families(kind).get(self.family).map(|(suffix, _)| suffix),
        };
        let Some(suffix) = suffix.filter(|_| index.has_listed(kind)) else {
            *self = Self { kind: self.kind + 1, ..Self::default() };
            return self.next(index);
        };
        let mut lines = Lines { text: String::new(), name: format!("kube_{}_{suffix}", kind.singular()) };
        if self.cursor.is_none() {
            let family_type = if suffix.ends_with("_total") { "counter" } else { "gauge" };
            lines.text = format!("# TYPE {} {family_type}\n", lines.name);
        }
        self.write_rows(kind, index, &mut lines);
        self.family += usize::from(self.cursor.is_none());
        Some(lines.text)
    }

    fn write_rows(&mut self, kind: Kind, index: &Index, lines: &mut Lines) {
        let family = self.family;
        if kind == Kind::Pod {
            return visit_page(&index.pods, &mut self.cursor, |key, pod| {
                let identity = [("namespace", &*key.namespace), ("pod", &key.name), ("uid", &pod.uid)];
                let mut write = |labels: Labels, value| lines.write(&[&identity, labels], "", value);
                pods::FAMILIES[family].1(pod, &mut Samples(&mut write));
            });
        }
        // Prometheus keeps `job` for itself.
        let label = if kind == Kind::Job { "job_name".into() } else { kind.singular() };
        visit_page(index.objects(kind), &mut self.cursor, |key, object| {
            let identity = [("namespace", &*key.namespace), (&label, &key.name)];
            for sample in object.samples.iter().filter(|sample| sample.family == family) {
                lines.write(&[&identity[usize::from(key.namespace.is_empty())..]], &sample.labels, sample.value);
            }
        });
    }
}

struct Lines {
    name: String,
    text: String,
}

impl Lines {
    fn write(&mut self, labels: &[Labels], written_labels: &str, value: f64) {
        self.text.extend([&self.name, "{"]);
        labels.iter().for_each(|labels| write_labels(&mut self.text, labels));
        self.text.push_str(written_labels);
        self.text.pop();
        let _ = writeln!(self.text, "}} {value}");
    }
}
