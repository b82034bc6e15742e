//! Converts Prometheus samples into EMF records, following the CloudWatch agent's
//! `metric_declaration` rules.

use std::collections::BTreeMap;

use joiner_agent_base::config::metrics::{Declaration, Prometheus};
use joiner_agent_base::emf::{EmfFormat, EmfRecord};
use joiner_agent_base::exposition::{MetricType, Sample};

use super::config::ScrapeConfig;
use super::relabel::{self, Labels, set};
use crate::rates::CounterHistory;

const NAME: &str = "__name__";
pub const NAMESPACE: &str = "ContainerInsights/Prometheus";
/// A label or a value takes about this much memory in a map, beside its text.
const ENTRY_BYTES: usize = 96;

/// Groups the samples of one scrape by their labels, and makes a record of each group.
pub struct SampleConverter<'a> {
    settings: &'a Prometheus,
    job: &'a ScrapeConfig,
    target: &'a Labels,
    cluster: &'a str,
    counters: &'a mut CounterHistory,
    groups: BTreeMap<Labels, Vec<(String, f64)>>,
    /// An estimate of the memory that `groups` takes.
    pub bytes: usize,
    /// The number of samples that relabelling has kept, which is what `sample_limit` counts.
    samples: usize,
}

fn declaration_matches(declaration: &Declaration, name: &str, labels: &Labels) -> bool {
    let source = || {
        let values = declaration
            .source_labels
            .iter()
            .map(|key| labels.get(key).map_or("", String::as_str));
        values
            .collect::<Vec<_>>()
            .join(declaration.label_separator.as_deref().unwrap_or(";"))
    };
    declaration
        .metric_selectors
        .iter()
        .any(|selector| selector.0.is_match(name))
        && declaration
            .label_matcher
            .as_ref()
            .is_none_or(|matcher| matcher.0.is_match(&source()))
}

impl<'a> SampleConverter<'a> {
    pub fn new(
        settings: &'a Prometheus,
        job: &'a ScrapeConfig,
        target: &'a Labels,
        cluster: &'a str,
        counters: &'a mut CounterHistory,
    ) -> Self {
        Self {
            settings,
            job,
            target,
            cluster,
            counters,
            groups: BTreeMap::new(),
            bytes: 0,
            samples: 0,
        }
    }

    /// Adds a sample. Once there have been `limit` samples, it adds no more and returns false.
    pub fn add_within_limit(&mut self, sample: &Sample, limit: usize) -> bool {
        self.add_sample(sample, limit);
        self.samples <= limit
    }

    /// Adds a sample, and turns a counter into its increase. Histograms are left out, because each
    /// bucket would be billed as a metric.
    fn add_sample(&mut self, sample: &Sample, limit: usize) {
        let is_start_time = sample.name.strip_prefix(sample.family) == Some("_created");
        if sample.kind == MetricType::Histogram || !sample.value.is_finite() || is_start_time {
            return;
        }
        let Some((name, mut labels)) = self.labels(sample) else {
            return;
        };
        let (kind, grows) = match sample.kind {
            MetricType::Counter => ("counter", true),
            MetricType::Summary => ("summary", sample.name != sample.family),
            MetricType::Gauge => ("gauge", false),
            _ if self.declarations(&name, &labels).next().is_some() => ("untyped", false),
            _ => return,
        };
        self.samples += 1;
        if self.samples > limit {
            return;
        }
        // A counter is identified by its original labels. Relabelling may give two series the same
        // ones, and the difference between those series would be a spike.
        let value = if grows {
            self.counters
                .increase((sample.name, &sample.labels), sample.value)
        } else {
            Some(sample.value)
        };
        let Some(value) = value else { return };
        set(&mut labels, "prom_metric_type", kind);
        self.bytes += ENTRY_BYTES + name.len();
        let group = self.groups.entry(labels).or_insert_with_key(|labels| {
            self.bytes += labels
                .iter()
                .map(|(key, value)| ENTRY_BYTES + key.len() + value.len())
                .sum::<usize>();
            Vec::new()
        });
        group.push((name, value));
    }

    /// Returns a sample's name and labels after relabelling, or `None` if a rule drops it.
    fn labels(&self, sample: &Sample) -> Option<(String, Labels)> {
        let mut labels = self.target.clone();
        for (key, value) in &sample.labels {
            if self.target.contains_key(*key) && !self.job.honor_labels {
                set(&mut labels, &format!("exported_{key}"), value);
            } else {
                set(&mut labels, key, value);
            }
        }
        set(&mut labels, NAME, sample.name);
        if !relabel::apply(&self.job.metric_relabel_configs, &mut labels) {
            return None;
        }
        labels
            .entry("ClusterName".to_owned())
            .or_insert_with(|| self.cluster.to_owned());
        Some((labels.remove(NAME)?, labels))
    }

    fn declarations(&self, name: &str, labels: &Labels) -> impl Iterator<Item = &'a Declaration> {
        let all = self.settings.emf_processor.metric_declaration.iter();
        all.filter(move |declaration| declaration_matches(declaration, name, labels))
    }

    /// Removes the buffered samples and returns their records. A metric that no declaration matches
    /// is logged, but does not become a CloudWatch metric.
    pub fn records(&mut self, millis: i64) -> Vec<EmfRecord> {
        let processor = &self.settings.emf_processor;
        let namespace = processor
            .metric_namespace
            .as_ref()
            .map_or(NAMESPACE, |namespace| &namespace.0);
        self.bytes = 0;
        let mut records = Vec::new();
        for (labels, values) in std::mem::take(&mut self.groups) {
            let mut start = EmfRecord::new(EmfFormat::Insights, namespace, millis);
            for (key, value) in &labels {
                start.text(key, value);
            }
            let mut record = start.clone();
            for (name, value) in values
                .into_iter()
                .filter(|(name, _)| !labels.contains_key(name))
            {
                // A record holds one value for each name, so a repeated name starts another record.
                if record.has(&name) {
                    records.push(std::mem::replace(&mut record, start.clone()));
                }
                let sets: Vec<_> = self
                    .declarations(&name, &labels)
                    .flat_map(|one| &one.dimensions)
                    .collect();
                record.number(&name, value);
                if !sets.is_empty() && !self.settings.disable_metric_extraction {
                    record.declare(
                        &name,
                        processor.metric_unit.get(&name).map_or("", |unit| unit.0),
                        &sets,
                    );
                }
            }
            records.push(record);
        }
        records
    }
}
