//! The commonly used series of kube-state-metrics, under its names and labels.
//!
//! A pod's samples are made when they are scraped. The other kinds have few, which are made at each
//! change and stored.

mod objects;
mod pods;

use std::fmt::Write;

use joiner_k8s_client::Quantity;
use serde_json::Value;

use crate::index::ClusterIndex;
use crate::interner::{InternedStr, Interner};
use crate::object::ObjectKind;
use crate::table::{ObjectKey, visit_page};

type Labels<'a> = &'a [(&'a str, &'a str)];

/// One sample of an object that is not a pod.
pub struct StoredSample {
    /// The position of the sample's family among those of its kind.
    family: usize,
    /// The labels that follow those that name the object, already rendered.
    labels: InternedStr,
    value: f64,
}

/// Takes the samples of one family for one object.
struct SampleWriter<'a>(&'a mut dyn FnMut(Labels, f64));

impl SampleWriter<'_> {
    fn put(&mut self, labels: Labels, value: f64) {
        self.0(labels, value);
    }

    fn flag(&mut self, labels: Labels, holds: bool) {
        self.put(labels, holds.into());
    }

    fn time(&mut self, seconds: Option<i64>) {
        if let Some(seconds) = seconds {
            self.put(&[], seconds as f64);
        }
    }

    /// Writes a sample for each of `values`, which is 1 for `actual` and 0 for the others. It
    /// writes none if `actual` is empty.
    fn one_of(&mut self, others: Labels, label: &str, values: &[&str], actual: &str) {
        if actual.is_empty() {
            return;
        }
        for value in values {
            self.flag(&[others, &[(label, value)]].concat(), value.eq_ignore_ascii_case(actual));
        }
    }

    fn condition_status(&mut self, others: Labels, label: &str, status: &str) {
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

/// Renders labels, each followed by a comma.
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

pub fn samples(kind: ObjectKind, object: &Value, names: &mut Interner<str>) -> Box<[StoredSample]> {
    let mut samples = Vec::new();
    let mut written = String::new();
    for (family, (_, extractor)) in objects::families(kind).iter().enumerate() {
        let mut keep = |labels: Labels, value| {
            written.clear();
            write_labels(&mut written, labels);
            samples.push(StoredSample { family, labels: names.get(written.as_str()), value });
        };
        extractor.read(object, &mut SampleWriter(&mut keep));
    }
    samples.into()
}

/// A position in the page of `/metrics`, which is hundreds of megabytes for a large cluster and so
/// is never held whole.
#[derive(Default)]
pub struct SeriesCursor {
    kind: usize,
    family: usize,
    cursor: Option<ObjectKey>,
}

impl SeriesCursor {
    /// Renders the next piece of the page, or returns `None` at its end.
    pub fn next(&mut self, index: &ClusterIndex) -> Option<String> {
        let kind = *ObjectKind::ALL.get(self.kind)?;
        let suffix = match kind {
            ObjectKind::Pod => pods::FAMILIES.get(self.family).map(|(suffix, _)| suffix),
            _ => objects::families(kind).get(self.family).map(|(suffix, _)| suffix),
        };
        let suffix = match suffix {
            Some(suffix) if index.has_listed(kind) => suffix,
            _ => {
                *self = Self { kind: self.kind + 1, ..Self::default() };
                return self.next(index);
            }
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

    fn write_rows(&mut self, kind: ObjectKind, index: &ClusterIndex, lines: &mut Lines) {
        let family = self.family;
        if kind == ObjectKind::Pod {
            return visit_page(&index.pods, &mut self.cursor, |key, pod| {
                let identity = [("namespace", &*key.namespace), ("pod", &key.name), ("uid", &pod.uid)];
                let mut write = |labels: Labels, value| lines.write(&[&identity, labels], "", value);
                pods::FAMILIES[family].1(pod, &mut SampleWriter(&mut write));
            });
        }
        // Prometheus keeps `job` for itself.
        let label = if kind == ObjectKind::Job { "job_name".into() } else { kind.singular() };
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
