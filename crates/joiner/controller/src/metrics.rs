//! Keeps what is measured, and writes it out for Prometheus.

mod summary;
mod table;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::sync::atomic::AtomicU64;

use joiner_engine::{Metric, MetricValue, NodeGauges};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

/// In seconds, from an API call to a slow drain.
const BUCKETS: [f64; 22] = [
    0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 20.0, 30.0, 45.0, 60.0, 90.0, 120.0, 300.0, 600.0,
    1200.0, 3600.0, 14400.0,
];

pub type Labels = Vec<(&'static str, String)>;
type Summaries = BTreeMap<&'static str, BTreeMap<Labels, summary::Summary>>;

/// A metric comes to exist when it is first measured.
#[derive(Default)]
pub struct Metrics {
    counters: BTreeMap<&'static str, Family<Labels, Counter>>,
    histograms: BTreeMap<&'static str, Family<Labels, Histogram>>,
    gauges: BTreeMap<&'static str, Family<Labels, Gauge<f64, AtomicU64>>>,
    summaries: Summaries,
}

pub fn metric(name: &'static str, labels: &[(&'static str, &str)], value: MetricValue) -> Metric {
    Metric { name, labels: labels.iter().map(|(key, value)| (*key, (*value).to_owned())).collect(), value }
}

impl Metrics {
    pub fn record(&mut self, Metric { name, labels, value }: Metric) {
        let is_documented = |row: &table::Row| {
            BTreeSet::from_iter(row.2.split_whitespace()) == labels.iter().map(|(key, _)| *key).collect()
        };
        debug_assert!(table::find(name).is_none_or(is_documented), "the table has other labels for {name}: {labels:?}");
        match value {
            MetricValue::Seconds(seconds) if table::find(name).is_some_and(|row| row.1 == table::Type::Summary) => {
                self.summaries.entry(name).or_default().entry(labels).or_default().observe(seconds);
            }
            MetricValue::Count(count) => {
                self.counters.entry(name).or_default().get_or_create(&labels).inc_by(count);
            }
            MetricValue::Seconds(seconds) => {
                let family = || Family::<_, _>::new_with_constructor(|| Histogram::new(BUCKETS));
                self.histograms.entry(name).or_insert_with(family).get_or_create(&labels).observe(seconds);
            }
            MetricValue::Gauge(value) => {
                self.gauges.entry(name).or_default().get_or_create(&labels).set(value);
            }
        }
    }

    /// What has been recorded, and gauges that hold for this scrape only, so that a pool's go with the pool.
    pub fn scrape(&self, present: Vec<Metric>, nodes: NodeGauges) -> Scrape {
        let mut registry = Registry::default();
        self.register(&mut registry);
        registry.register_collector(Box::new(Nodes(nodes)));
        Scrape { registry, present, summaries: self.summaries.clone() }
    }

    fn register(&self, registry: &mut Registry) {
        for (name, family) in &self.counters {
            registry.register(name.trim_end_matches("_total"), help(name), family.clone());
        }
        for (name, family) in &self.histograms {
            registry.register(*name, help(name), family.clone());
        }
        for (name, family) in &self.gauges {
            registry.register(*name, help(name), family.clone());
        }
    }
}

/// The library ends it with a full stop.
fn help(name: &str) -> &'static str {
    table::find(name).map_or("", |row| row.3.trim_end_matches('.'))
}

#[derive(Debug)]
struct Nodes(NodeGauges);

impl Collector for Nodes {
    fn encode(&self, mut encoder: DescriptorEncoder) -> std::fmt::Result {
        for (name, gauges) in self.0.families() {
            let mut family = encoder.encode_descriptor(name, help(name), None, MetricType::Gauge)?;
            for Metric { labels, value, .. } in gauges {
                if let MetricValue::Gauge(value) = value {
                    family.encode_family(&labels)?.encode_gauge(&value)?;
                }
            }
        }
        Ok(())
    }
}

/// Taken on the loop, and written out off it.
pub struct Scrape {
    registry: Registry,
    present: Vec<Metric>,
    summaries: Summaries,
}

impl Scrape {
    pub fn text(self) -> String {
        let mut text = String::new();
        self.write(&mut text).expect("a String takes any text");
        text
    }

    fn write(mut self, text: &mut String) -> std::fmt::Result {
        let mut present = Metrics::default();
        self.present.into_iter().for_each(|metric| present.record(metric));
        present.register(&mut self.registry);
        prometheus_text::encode(text, &self.registry)?;
        for (name, family) in &self.summaries {
            writeln!(text, "# HELP {name} {}.\n# TYPE {name} summary", help(name))?;
            family.iter().try_for_each(|(labels, summary)| summary.write(text, name, labels))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_kept_and_label_values_stay_text() {
        let mut metrics = Metrics::default();
        for _ in 0..2 {
            metrics.record(metric("a_created_total", &[("pool", "x\"y")], MetricValue::Count(2)));
        }
        metrics.record(metric("a_duration_seconds", &[], MetricValue::Seconds(0.3)));
        let text = metrics
            .scrape(vec![metric("a_cost_total", &[("pool", "x")], MetricValue::Gauge(1.5))], NodeGauges::default())
            .text();
        for line in [r#"a_created_total{pool="x\"y"} 4"#, "a_duration_seconds_count 1", r#"a_cost_total{pool="x"} 1.5"#]
        {
            assert!(text.lines().any(|found| found == line), "{line} in {text}");
        }
        assert!(!metrics.scrape(Vec::new(), NodeGauges::default()).text().contains("a_cost_total"));
    }

    #[test]
    fn a_summary_has_karpenters_quantiles() {
        let mut metrics = Metrics::default();
        let name = "karpenter_nodes_termination_duration_seconds";
        for seconds in (1..=10).rev() {
            metrics.record(metric(name, &[("nodepool", "a")], MetricValue::Seconds(seconds.into())));
        }
        let text = metrics.scrape(Vec::new(), NodeGauges::default()).text();
        let samples: Vec<_> = text.lines().filter_map(|line| line.strip_prefix(name)).collect();
        let quantiles = [("0", 1), ("0.5", 5), ("0.9", 9), ("0.99", 10), ("1", 10)]
            .map(|(quantile, value)| format!(r#"{{nodepool="a",quantile="{quantile}"}} {value}"#));
        assert_eq!(samples[..5], quantiles);
        assert_eq!(samples[5..], [r#"_sum{nodepool="a"} 55"#, r#"_count{nodepool="a"} 10"#]);
    }
}
