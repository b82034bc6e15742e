//! Renders the page of `kube_*` series piece by piece, so that the index is never locked for long.

use std::fmt::Write;

use crate::index::ClusterIndex;
use crate::kind::ObjectKind;
use crate::series::{Labels, SampleWriter, objects, pods, write_labels};
use crate::table::{ObjectKey, visit_page};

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
            _ => objects::families(kind)
                .get(self.family)
                .map(|(suffix, _)| suffix),
        };
        let suffix = match suffix {
            Some(suffix) if index.has_listed(kind) => suffix,
            _ => {
                *self = Self {
                    kind: self.kind + 1,
                    ..Self::default()
                };
                return self.next(index);
            }
        };
        let mut lines = Lines {
            text: String::new(),
            name: format!("kube_{}_{suffix}", kind.singular()),
        };
        if self.cursor.is_none() {
            let family_type = if suffix.ends_with("_total") {
                "counter"
            } else {
                "gauge"
            };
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
                let identity = [
                    ("namespace", &*key.namespace),
                    ("pod", &key.name),
                    ("uid", &pod.uid),
                ];
                let mut write =
                    |labels: Labels, value| lines.write(&[&identity, labels], "", value);
                pods::FAMILIES[family].1(pod, &mut SampleWriter(&mut write));
            });
        }
        // Prometheus reserves the label `job`, so kube-state-metrics uses `job_name`.
        let label = if kind == ObjectKind::Job {
            "job_name".into()
        } else {
            kind.singular()
        };
        visit_page(index.objects(kind), &mut self.cursor, |key, object| {
            let identity = [("namespace", &*key.namespace), (&label, &key.name)];
            for sample in object
                .samples
                .iter()
                .filter(|sample| sample.family == family)
            {
                lines.write(
                    &[&identity[usize::from(key.namespace.is_empty())..]],
                    &sample.labels,
                    sample.value,
                );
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
        labels
            .iter()
            .for_each(|labels| write_labels(&mut self.text, labels));
        self.text.push_str(written_labels);
        self.text.pop();
        let _ = writeln!(self.text, "}} {value}");
    }
}
