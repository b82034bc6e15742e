//! The keys of the agent's JSON that concern a node's metrics, other than Container Insights.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::PathBuf;

use serde::Deserialize;

use super::values::ConfigRegex;
use crate::listen::ListenAddress;

const UNITS: &str = "Seconds Microseconds Milliseconds Bytes Kilobytes Megabytes Gigabytes \
                     Terabytes Bits Kilobits Megabits Gigabits Terabits Percent Count \
                     Bytes/Second Kilobytes/Second Megabytes/Second Gigabytes/Second \
                     Terabytes/Second Bits/Second Kilobits/Second Megabits/Second Gigabits/Second \
                     Terabits/Second Count/Second None";

/// The keys under `metrics`, which apply to StatsD and OTLP.
#[derive(Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct MetricsSection {
    pub namespace: Option<CloudWatchNamespace>,
    pub append_dimensions: Option<AppendDimensions>,
    pub aggregation_dimensions: Vec<Vec<String>>,
    pub metrics_collected: CustomMetricSources,
}

/// The dimensions that are added to each metric. The values are fixed placeholders, such as
/// `${aws:InstanceId}`.
#[derive(Default, Deserialize)]
#[serde(default, expecting = "an object", rename_all = "PascalCase")]
pub struct AppendDimensions {
    pub instance_id: Option<String>,
    pub instance_type: Option<String>,
    pub image_id: Option<String>,
    pub auto_scaling_group_name: Option<String>,
}

/// The keys under `metrics.metrics_collected`.
#[derive(Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct CustomMetricSources {
    pub statsd: Option<Statsd>,
    pub otlp: Option<super::traces::Otlp>,
}

/// The keys under `metrics.metrics_collected.statsd`.
#[derive(Clone, Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct Statsd {
    pub service_address: Option<ListenAddress>,
    pub metrics_collection_interval: Option<NonZeroU32>,
    pub metrics_aggregation_interval: Option<u32>,
    pub metric_separator: Option<String>,
}

/// The keys under `logs.metrics_collected.emf`.
#[derive(Clone, Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct Emf {
    pub service_address: Option<ServiceAddress>,
}

/// Where the EMF listener binds: `udp://127.0.0.1:25888`, `tcp://:25888`, or an address with no
/// scheme for both protocols.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub struct ServiceAddress {
    pub address: ListenAddress,
    pub tcp: bool,
    pub udp: bool,
}

impl TryFrom<String> for ServiceAddress {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let after = |scheme: &str| {
            text.strip_prefix(scheme)
                .map(|rest| rest.trim_start_matches('/'))
        };
        let tcp = after("tcp:");
        let udp = after("udp:");
        Ok(Self {
            address: tcp.or(udp).unwrap_or(&text).parse()?,
            tcp: udp.is_none(),
            udp: tcp.is_none(),
        })
    }
}

/// The keys under `logs.metrics_collected.prometheus`.
#[derive(Clone, Deserialize)]
#[serde(expecting = "an object")]
pub struct Prometheus {
    /// This is a file, or `env:NAME` for the text of an environment variable.
    #[serde(default = "operators_prometheus_path")]
    pub prometheus_config_path: PathBuf,
    pub cluster_name: Option<String>,
    pub log_group_name: Option<String>,
    #[serde(default)]
    pub disable_metric_extraction: bool,
    #[serde(default)]
    pub emf_processor: EmfProcessor,
}

/// Returns where the CloudWatch operator, and so the chart, mounts the Prometheus configuration.
fn operators_prometheus_path() -> PathBuf {
    "/etc/prometheusconfig/prometheus.yaml".into()
}

/// The keys that say which scraped series become CloudWatch metrics.
#[derive(Clone, Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct EmfProcessor {
    pub metric_namespace: Option<CloudWatchNamespace>,
    pub metric_unit: BTreeMap<String, Unit>,
    pub metric_declaration: Vec<Declaration>,
    /// This key is accepted and has no effect, because a series is never declared twice.
    #[serde(rename = "metric_declaration_dedup")]
    _dedup: bool,
}

/// One `metric_declaration`, which selects series and gives them their dimensions.
#[derive(Clone, Deserialize)]
#[serde(expecting = "an object")]
pub struct Declaration {
    #[serde(default)]
    pub source_labels: Vec<String>,
    pub label_matcher: Option<ConfigRegex>,
    pub label_separator: Option<String>,
    #[serde(default)]
    pub dimensions: Vec<Vec<String>>,
    pub metric_selectors: Vec<ConfigRegex>,
}

/// The keys under `joiner.metrics.exporters`, which locate exporters that run outside a pod.
#[derive(Clone, Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct Exporters {
    pub dcgm: Option<Url>,
    pub neuron: Option<Url>,
}

/// The URL of an exporter.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Url(pub reqwest::Url);

impl TryFrom<String> for Url {
    type Error = anyhow::Error;

    fn try_from(text: String) -> anyhow::Result<Self> {
        let url = crate::aws::endpoint_url(&text)?;
        anyhow::ensure!(
            url.password().is_none(),
            "an exporter's URL cannot hold a password"
        );
        Ok(Self(url))
    }
}

/// One of CloudWatch's units.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub struct Unit(pub UnitName);

/// This alias hides the `&str` from serde, which would otherwise try to borrow it from the input.
type UnitName = &'static str;

impl TryFrom<String> for Unit {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let known = UNITS.split(' ').find(|unit| *unit == text);
        known.map(Self).ok_or_else(|| {
            format!("{text:?} is not a unit of CloudWatch, such as Count, Bytes or Seconds")
        })
    }
}

/// A valid CloudWatch namespace.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct CloudWatchNamespace(pub String);

impl TryFrom<String> for CloudWatchNamespace {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let legal = text
            .chars()
            .all(|letter| letter.is_ascii_alphanumeric() || ".-_/#: ".contains(letter));
        if legal && text.len() <= 255 && !text.trim().is_empty() && !text.starts_with("AWS/") {
            return Ok(Self(text));
        }
        Err(format!(
            "{text:?} is not a namespace: use 1 to 255 of A-Z a-z 0-9 . - _ / # : and do not \
             start with AWS/"
        ))
    }
}
