//! Keeps what the engine and the shell measure, and writes it out for Prometheus.
//!
//! [`joiner_model::metrics`] declares every metric's name, kind and labels.

pub mod reconciles;
#[cfg(test)]
mod reference_page;
mod summary;

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::atomic::AtomicU64;

use joiner_engine::{NodeGauges, PodGauges};
use joiner_model::metrics::{Descriptor, Metric, MetricKind, MetricValue, PodsState, Series};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

/// The histograms' buckets in seconds, which must cover everything from an API call to a slow
/// drain.
const BUCKETS: [f64; 22] = [
    0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 20.0, 30.0, 45.0, 60.0, 90.0,
    120.0, 300.0, 600.0, 1200.0, 3600.0, 14400.0,
];

type Labels = Vec<(&'static str, String)>;
/// The families of one kind, in the order of their names.
type Families<F> = BTreeMap<&'static Descriptor, F>;
type Summaries = Families<BTreeMap<Labels, summary::Summary>>;

/// All that has been measured. A metric exists from the time when it is first measured.
#[derive(Default)]
pub struct Metrics {
    counters: Families<Family<Labels, Counter>>,
    histograms: Families<Family<Labels, Histogram>>,
    gauges: Families<Family<Labels, Gauge<f64, AtomicU64>>>,
    summaries: Summaries,
}

impl Metrics {
    pub fn record(
        &mut self,
        Metric {
            descriptor,
            labels,
            value,
            ..
        }: Metric,
    ) {
        match value {
            MetricValue::Seconds(seconds) if descriptor.kind == MetricKind::Summary => {
                self.summaries
                    .entry(descriptor)
                    .or_default()
                    .entry(labels)
                    .or_default()
                    .observe(seconds);
            }
            MetricValue::Count(count) => {
                self.counters
                    .entry(descriptor)
                    .or_default()
                    .get_or_create(&labels)
                    .inc_by(count);
            }
            MetricValue::Seconds(seconds) => {
                let family = || Family::<_, _>::new_with_constructor(|| Histogram::new(BUCKETS));
                self.histograms
                    .entry(descriptor)
                    .or_insert_with(family)
                    .get_or_create(&labels)
                    .observe(seconds);
            }
            MetricValue::Gauge(value) => {
                self.gauges
                    .entry(descriptor)
                    .or_default()
                    .get_or_create(&labels)
                    .set(value);
            }
        }
    }

    /// Takes what has been recorded, together with gauges that hold for this scrape only, so that a
    /// NodePool's gauges go when it does.
    pub fn scrape(&self, present: Vec<Metric>, objects: ObjectGauges) -> Scrape {
        let mut registry = Registry::default();
        self.register(&mut registry);
        registry.register_collector(Box::new(objects));
        Scrape {
            registry,
            present,
            summaries: self.summaries.clone(),
        }
    }

    fn register(&self, registry: &mut Registry) {
        for (metric, family) in &self.counters {
            registry.register(
                metric.name.trim_end_matches("_total"),
                help(metric),
                family.clone(),
            );
        }
        for (metric, family) in &self.histograms {
            registry.register(metric.name, help(metric), family.clone());
        }
        for (metric, family) in &self.gauges {
            registry.register(metric.name, help(metric), family.clone());
        }
    }
}

/// Returns a metric's help without its full stop, because the library adds one.
fn help(metric: &Descriptor) -> &'static str {
    metric.help.trim_end_matches('.')
}

/// The gauges of single nodes and pods, which are too many to keep in a registry.
#[derive(Debug, Default)]
pub struct ObjectGauges {
    pub nodes: NodeGauges,
    pub pods: PodGauges,
}

impl Collector for ObjectGauges {
    fn encode(&self, mut encoder: DescriptorEncoder) -> std::fmt::Result {
        for (metric, gauges) in self.nodes.families() {
            encode_gauges(&mut encoder, metric, gauges)?;
        }
        if !self.pods.is_empty() {
            encode_gauges(&mut encoder, PodsState::DESCRIPTOR, self.pods.series())?;
        }
        Ok(())
    }
}

fn encode_gauges(
    encoder: &mut DescriptorEncoder,
    metric: &'static Descriptor,
    gauges: impl Iterator<Item = Metric>,
) -> std::fmt::Result {
    let mut family =
        encoder.encode_descriptor(metric.name, help(metric), None, MetricType::Gauge)?;
    for Metric { labels, value, .. } in gauges {
        if let MetricValue::Gauge(value) = value {
            family.encode_family(&labels)?.encode_gauge(&value)?;
        }
    }
    Ok(())
}

/// One scrape's values. They are taken on the main loop, and written out on another thread.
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
        self.present
            .into_iter()
            .for_each(|metric| present.record(metric));
        present.register(&mut self.registry);
        prometheus_text::encode(text, &self.registry)?;
        for (metric, family) in &self.summaries {
            let name = metric.name;
            writeln!(
                text,
                "# HELP {name} {}.\n# TYPE {name} summary",
                help(metric)
            )?;
            family
                .iter()
                .try_for_each(|(labels, summary)| summary.write(text, name, labels))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use joiner_model::SignedDuration;
    use joiner_model::metrics::{
        Counter as _, Gauge as _, NodePoolsCost, NodesCreated, NodesTerminationDuration,
        PodsBoundDuration, Timer,
    };

    use super::*;

    #[test]
    fn names_are_kept_and_label_values_stay_text() {
        let mut metrics = Metrics::default();
        for _ in 0..2 {
            metrics.record(
                NodesCreated {
                    nodepool: "x\"y",
                    zone: "z",
                }
                .increment_by(2),
            );
        }
        metrics.record(PodsBoundDuration.observe(SignedDuration::from_millis(300)));
        let text = metrics
            .scrape(
                vec![NodePoolsCost { nodepool: "x" }.set(1.5)],
                ObjectGauges::default(),
            )
            .text();
        for line in [
            r#"karpenter_nodes_created_total{nodepool="x\"y",zone="z"} 4"#,
            "karpenter_pods_bound_duration_seconds_count 1",
            r#"karpenter_nodepools_cost_total{nodepool="x"} 1.5"#,
        ] {
            assert!(text.lines().any(|found| found == line), "{line} in {text}");
        }
        assert!(
            !metrics
                .scrape(Vec::new(), ObjectGauges::default())
                .text()
                .contains("karpenter_nodepools_cost_total")
        );
    }

    #[test]
    fn a_summary_has_karpenters_quantiles() {
        let mut metrics = Metrics::default();
        let name = "karpenter_nodes_termination_duration_seconds";
        for seconds in (1..=10).rev() {
            metrics.record(
                NodesTerminationDuration { nodepool: "a" }
                    .observe(SignedDuration::from_secs(seconds)),
            );
        }
        let text = metrics.scrape(Vec::new(), ObjectGauges::default()).text();
        let samples: Vec<_> = text
            .lines()
            .filter_map(|line| line.strip_prefix(name))
            .collect();
        let quantiles = [("0", 1), ("0.5", 5), ("0.9", 9), ("0.99", 10), ("1", 10)]
            .map(|(quantile, value)| format!(r#"{{nodepool="a",quantile="{quantile}"}} {value}"#));
        assert_eq!(samples[..5], quantiles);
        assert_eq!(
            samples[5..],
            [r#"_sum{nodepool="a"} 55"#, r#"_count{nodepool="a"} 10"#]
        );
    }
}
