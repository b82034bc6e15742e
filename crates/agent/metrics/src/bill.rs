//! Estimates what a configuration costs in a month, for `joiner-agent check`.
//!
//! The volume of Container Insights is counted and not guessed: the real records of a typical node
//! and pod are built, filtered and measured.

mod log_copies;
mod samples;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use clap::Args;
use joiner_agent_base::config::ConfigFile;
use joiner_k8s_client::json::{items, text};
use serde::Serialize;
use serde_json::Value;

use self::log_copies::LogCopies;

const MONTH_SECONDS: f64 = 730.0 * 3600.0;
const GB: f64 = (1u64 << 30) as f64;
/// The API server's series depend on how it is used. This is a small cluster's count for one
/// report.
const CONTROL_PLANE_OBSERVATIONS: f64 = 1700.0;
/// Each Prometheus or StatsD series adds about this many bytes of log records.
const CUSTOM_RECORD_BYTES: f64 = 400.0;

/// A price list in USD for us-east-1. Each tier has the quantity at which it ends, and its price
/// for one unit.
type Tiers = &'static [(f64, f64)];
const METRICS: Tiers = &[
    (1e4, 0.30),
    (2.5e5, 0.10),
    (1e6, 0.05),
    (f64::INFINITY, 0.02),
];
const OBSERVATIONS: Tiers = &[(f64::INFINITY, 0.21)];
const INGESTION: Tiers = &[(f64::INFINITY, 0.50)];
const INFREQUENT_INGESTION: Tiers = &[(f64::INFINITY, 0.25)];
const TRACES: Tiers = &[(f64::INFINITY, 5.0)];
const SIGNALS: Tiers = &[(100.0, 1.50), (1000.0, 0.75), (f64::INFINITY, 0.30)];

/// The size of the cluster whose bill is estimated, as the flags of `joiner-agent check` give it.
#[derive(Clone, Copy, Debug, Args, Serialize)]
#[command(
    next_help_heading = "The cluster whose bill is estimated, without the namespaces that are \
                         filtered out"
)]
#[serde(rename_all = "camelCase")]
pub struct ClusterSize {
    /// Nodes.
    #[arg(long, value_name = "N", default_value_t = 10)]
    pub nodes: u32,
    /// Pods. [default: 20 for each node]
    #[arg(long, value_name = "N")]
    pub pods: Option<u32>,
    /// Containers in each pod.
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub containers: u8,
    /// Workloads, each behind a Service. [default: one for 5 pods]
    #[arg(long, value_name = "N")]
    pub workloads: Option<u32>,
    /// Namespaces.
    #[arg(long, value_name = "N", default_value_t = 10)]
    pub namespaces: u32,
    /// Gigabytes of logs a month, as records. [default: 1 for each pod]
    #[arg(long, value_name = "GB")]
    pub log_gb: Option<u32>,
    /// Series of Prometheus, StatsD and embedded metrics, if the configuration has them.
    #[arg(long, value_name = "N", default_value_t = 1000)]
    pub custom_series: u32,
    /// Millions of requests a month, inbound and outbound, for Application Signals.
    #[arg(long, value_name = "MILLIONS", default_value_t = 100)]
    pub requests: u32,
    /// Millions of sampled traces a month, for X-Ray.
    #[arg(long, value_name = "MILLIONS", default_value_t = 5)]
    pub traces: u32,
}

impl ClusterSize {
    /// Fills in the counts that the user left out.
    fn completed(self) -> Self {
        let pods = self.pods.unwrap_or(self.nodes.saturating_mul(20));
        Self {
            pods: Some(pods),
            workloads: self.workloads.or(Some(pods.div_ceil(5))),
            log_gb: self.log_gb.or(Some(pods)),
            ..self
        }
    }

    /// Returns how many series a metric has under the dimension set `keys`.
    fn series(&self, keys: &[&str]) -> f64 {
        let finest = [
            ("FullPodName", self.pods),
            ("PodName", self.workloads),
            ("Service", self.workloads),
            ("NodeName", Some(self.nodes)),
            ("Namespace", Some(self.namespaces)),
        ];
        let things = finest
            .into_iter()
            .find(|(key, _)| keys.contains(key))
            .and_then(|(_, count)| count);
        f64::from(things.unwrap_or(1))
            * if keys.contains(&"ContainerName") {
                self.containers.into()
            } else {
                1.0
            }
    }
}

/// One line of the bill.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct LineItem {
    pub name: &'static str,
    pub quantity: f64,
    pub unit: &'static str,
    pub monthly_cost: f64,
}

/// The estimated cost of a month, in USD.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct MonthlyBill {
    pub size: ClusterSize,
    pub items: Vec<LineItem>,
    pub monthly_cost: f64,
    /// What enhanced Container Insights would cost if AWS billed it as custom metrics and logs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub insights_as_custom_metrics: Option<f64>,
}

fn cost(tiers: Tiers, quantity: f64) -> f64 {
    let starts = [0.0].into_iter().chain(tiers.iter().map(|(end, _)| *end));
    tiers
        .iter()
        .zip(starts)
        .map(|((end, price), start)| (quantity.min(*end) - start).max(0.0) * price)
        .sum()
}

fn cents(dollars: f64) -> f64 {
    (dollars * 100.0).round() / 100.0
}

impl MonthlyBill {
    pub fn estimate(file: &ConfigFile, size: ClusterSize) -> Self {
        let mut bill = Self {
            size: size.completed(),
            items: Vec::new(),
            monthly_cost: 0.0,
            insights_as_custom_metrics: None,
        };
        bill.add_logs(file);
        let billed_series = if file.logs.metrics_collected.kubernetes.is_some() {
            bill.add_insights(file)
        } else {
            0.0
        };
        let mut routes = file.joiner.logs.routes.iter();
        if super::has_custom_metrics(file) || routes.any(|route| route.embedded_metrics) {
            let series = f64::from(size.custom_series);
            let dollars = cost(METRICS, billed_series + series) - cost(METRICS, billed_series);
            bill.items.push(LineItem {
                name: "Custom metrics",
                quantity: series,
                unit: "metrics",
                monthly_cost: cents(dollars),
            });
            bill.add(
                "Custom metrics' logs",
                series * CUSTOM_RECORD_BYTES * MONTH_SECONDS / 60.0 / GB,
                "GB",
                INGESTION,
            );
        }
        if file.logs.metrics_collected.application_signals.is_some() {
            bill.add(
                "Application Signals",
                size.requests.into(),
                "million requests",
                SIGNALS,
            );
        }
        if joiner_agent_base::config::traces::asks_for_traces(file) {
            bill.add("X-Ray", size.traces.into(), "million traces", TRACES);
        }
        bill.monthly_cost = cents(
            bill.items
                .iter()
                .fold(0.0, |sum, item| sum + item.monthly_cost),
        );
        bill
    }

    fn add(&mut self, name: &'static str, quantity: f64, unit: &'static str, tiers: Tiers) {
        self.items.push(LineItem {
            name,
            quantity: cents(quantity),
            unit,
            monthly_cost: cents(cost(tiers, quantity)),
        });
    }

    fn add_logs(&mut self, file: &ConfigFile) {
        let LogCopies {
            standard,
            infrequent,
        } = LogCopies::of(file);
        let gigabytes = f64::from(self.size.log_gb.unwrap_or(0));
        let second_name = if standard > 0 {
            "Logs, infrequent access"
        } else {
            "Logs"
        };
        for (name, copies, price) in [
            ("Logs", standard, INGESTION),
            (second_name, infrequent, INFREQUENT_INGESTION),
        ] {
            if copies > 0 {
                self.add(name, gigabytes * f64::from(copies), "GB", price);
            }
        }
    }

    /// Adds the items of Container Insights, and returns how many of its series are billed as
    /// custom metrics.
    fn add_insights(&mut self, file: &ConfigFile) -> f64 {
        let volume = ReportVolume::of(file, &self.size);
        let reports = MONTH_SECONDS / file.insights_interval().as_secs_f64();
        let series = volume.series.values().fold(0.0, |sum, count| sum + count);
        let gigabytes = volume.bytes * reports / GB;
        let settings = file.insights();
        if settings.enhanced_container_insights && !settings.disable_metric_extraction {
            let millions = (volume.observations + CONTROL_PLANE_OBSERVATIONS) * reports / 1e6;
            self.add(
                "Container Insights, enhanced",
                millions,
                "million observations",
                OBSERVATIONS,
            );
            self.insights_as_custom_metrics =
                Some(cents(cost(METRICS, series) + cost(INGESTION, gigabytes)));
            return 0.0;
        }
        self.add("Container Insights", series, "metrics", METRICS);
        self.add("Container Insights' logs", gigabytes, "GB", INGESTION);
        series
    }
}

impl fmt::Display for MonthlyBill {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let ClusterSize {
            nodes,
            pods,
            workloads,
            namespaces,
            ..
        } = self.size;
        let pods = pods.unwrap_or(0);
        let workloads = workloads.unwrap_or(0);
        writeln!(
            out,
            "A month of {nodes} nodes, {pods} pods, {workloads} workloads and {namespaces} \
             namespaces:\n"
        )?;
        for LineItem {
            name,
            quantity,
            unit,
            monthly_cost,
        } in &self.items
        {
            writeln!(
                out,
                "  {name:<30}{quantity:>10.0} {unit:<21}{:>12}",
                format!("${monthly_cost:.2}")
            )?;
        }
        writeln!(
            out,
            "  {:<62}{:>12}\n",
            "Total",
            format!("${:.2}", self.monthly_cost)
        )?;
        if let Some(dollars) = self.insights_as_custom_metrics {
            writeln!(
                out,
                "If AWS billed this agent's enhanced records as custom metrics and logs, they \
                 would cost ${dollars:.2}."
            )?;
        }
        writeln!(
            out,
            "An estimate at us-east-1's list prices, without storage or queries. See --help to \
             describe your cluster."
        )
    }
}

/// The volume of Container Insights for one report of the whole cluster.
#[derive(Default)]
struct ReportVolume {
    /// The number of series for each metric name and dimension set.
    series: BTreeMap<(String, BTreeSet<String>), f64>,
    observations: f64,
    bytes: f64,
}

impl ReportVolume {
    fn of(file: &ConfigFile, size: &ClusterSize) -> Self {
        let mut volume = Self::default();
        let filter = file.joiner.metrics.filters.for_any_namespace();
        let (node, pod) = samples::node_and_pod(&file.insights(), size.containers);
        let [cluster, namespace, workload] = samples::of_cluster(&file.insights());
        let pods = size.pods.unwrap_or(0);
        let workloads = size.workloads.unwrap_or(0);
        let counted = [
            (node, size.nodes),
            (pod, pods),
            (cluster, 1),
            (namespace, size.namespaces),
            (workload, workloads),
        ];
        for (records, count) in counted.into_iter().filter(|(_, count)| *count > 0) {
            for message in records
                .into_iter()
                .filter_map(|record| record.encode(&filter))
            {
                volume.count(&message, count.into(), size);
            }
        }
        volume
    }

    fn count(&mut self, message: &str, copies: f64, size: &ClusterSize) {
        self.bytes += copies * message.len() as f64;
        let record: Value = serde_json::from_str(message).unwrap_or_default();
        for directive in items(&record["CloudWatchMetrics"]) {
            for keys in
                items(&directive["Dimensions"]).map(|set| items(set).map(text).collect::<Vec<_>>())
            {
                for name in items(&directive["Metrics"]).map(|metric| text(&metric["Name"])) {
                    self.observations += copies;
                    self.series.insert(
                        (
                            name.to_owned(),
                            keys.iter().map(|key| (*key).to_owned()).collect(),
                        ),
                        size.series(&keys),
                    );
                }
            }
        }
    }
}
