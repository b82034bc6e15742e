//! The commonly used series of kube-state-metrics, under its names and labels.
//!
//! A pod's samples are made when they are scraped. The other kinds have few, which are made at each
//! change and stored.

pub mod objects;
pub mod pods;

use joiner_k8s_client::Quantity;
use serde_json::Value;

use crate::interner::{InternedStr, Interner};
use crate::kind::ObjectKind;

/// The names and values of some labels.
pub type Labels<'a> = &'a [(&'a str, &'a str)];

/// One sample of an object that is not a pod.
pub struct StoredSample {
    /// The position of the sample's family among those of its kind.
    pub family: usize,
    /// The labels that follow those that name the object, already rendered.
    pub labels: InternedStr,
    pub value: f64,
}

/// Takes the samples of one family for one object.
pub struct SampleWriter<'a>(pub &'a mut dyn FnMut(Labels, f64));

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
            self.flag(
                &[others, &[(label, value)]].concat(),
                value.eq_ignore_ascii_case(actual),
            );
        }
    }

    fn condition_status(&mut self, others: Labels, label: &str, status: &str) {
        self.one_of(others, label, &["true", "false", "unknown"], status);
    }

    fn amount(&mut self, others: Labels, resource: &str, amount: &str) {
        let in_bytes = [
            "memory",
            "storage",
            "ephemeral-storage",
            "hugepages-",
            "attachable-volumes-",
        ];
        let unit = match resource {
            "cpu" => "core",
            _ if in_bytes.iter().any(|start| resource.starts_with(start)) => "byte",
            _ => "integer",
        };
        let resource = resource.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
        if let Some(amount) = Quantity::parse(amount).and_then(Quantity::to_f64) {
            self.put(
                &[others, &[("resource", &resource), ("unit", unit)]].concat(),
                amount,
            );
        }
    }
}

/// Renders labels, each followed by a comma.
pub fn write_labels(out: &mut String, labels: Labels) {
    for (name, value) in labels {
        out.extend([name, "=\""]);
        if value
            .bytes()
            .any(|byte| matches!(byte, b'\\' | b'"' | b'\n'))
        {
            out.push_str(
                &value
                    .replace('\\', r"\\")
                    .replace('"', "\\\"")
                    .replace('\n', r"\n"),
            );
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
            samples.push(StoredSample {
                family,
                labels: names.get(written.as_str()),
                value,
            });
        };
        extractor.read(object, &mut SampleWriter(&mut keep));
    }
    samples.into()
}
