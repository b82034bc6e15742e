//! Keeps what is measured, and writes it out for Prometheus.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;

use joiner_engine::{Metric, MetricValue};
use prometheus_client::encoding::prometheus_text;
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

/// A metric comes to exist when it is first measured.
#[derive(Default)]
pub struct Metrics {
    counters: BTreeMap<&'static str, Family<Labels, Counter>>,
    histograms: BTreeMap<&'static str, Family<Labels, Histogram>>,
    gauges: BTreeMap<&'static str, Family<Labels, Gauge<f64, AtomicU64>>>,
}

pub fn metric(name: &'static str, labels: &[(&'static str, &str)], value: MetricValue) -> Metric {
    Metric { name, labels: labels.iter().map(|(key, value)| (*key, (*value).to_owned())).collect(), value }
}

impl Metrics {
    pub fn record(&mut self, Metric { name, labels, value }: Metric) {
        match value {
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

    /// What has been recorded, and gauges that hold for this scrape only, so that a node's go with the node.
    pub fn scrape(&self, present: Vec<Metric>) -> Scrape {
        let mut registry = Registry::default();
        self.register(&mut registry);
        Scrape { registry, present }
    }

    fn register(&self, registry: &mut Registry) {
        let help = |name: &str| name.replace('_', " ");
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

/// Taken on the loop, and written out off it.
pub struct Scrape {
    registry: Registry,
    present: Vec<Metric>,
}

impl Scrape {
    pub fn text(mut self) -> String {
        let mut present = Metrics::default();
        self.present.into_iter().for_each(|metric| present.record(metric));
        present.register(&mut self.registry);
        let mut text = String::new();
        prometheus_text::encode(&mut text, &self.registry).expect("a String takes any text");
        text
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
        let text = metrics.scrape(vec![metric("a_cost_total", &[("pool", "x")], MetricValue::Gauge(1.5))]).text();
        for line in [r#"a_created_total{pool="x\"y"} 4"#, "a_duration_seconds_count 1", r#"a_cost_total{pool="x"} 1.5"#]
        {
            assert!(text.lines().any(|found| found == line), "{line} in {text}");
        }
        assert!(!metrics.scrape(Vec::new()).text().contains("a_cost_total"));
    }
}
