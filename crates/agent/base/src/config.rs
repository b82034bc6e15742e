//! The configuration file: the CloudWatch agent's JSON, as far as it is supported, and the `joiner`
//! section that adds to it. The types here follow the file's keys.

pub mod charset;
pub mod go_regex;
mod inert_keys;
pub mod logs;
mod metric_filter;
pub mod metrics;
pub mod routes;
pub mod signal_rules;
pub mod traces;
pub mod values;
pub mod variables;

use std::fs;
use std::io::Read;
use std::num::NonZeroU32;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::Deserialize;
use serde_json::Value;

use self::logs::{JoinerLogs, LogsSection};

pub use self::metric_filter::MetricFilter;

const MAX_BYTES: u64 = 1 << 20;

/// The whole configuration file.
#[derive(Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct ConfigFile {
    pub agent: AgentSection,
    pub logs: LogsSection,
    pub metrics: metrics::MetricsSection,
    pub traces: traces::Traces,
    pub joiner: JoinerSection,
}

/// The keys under `agent`, which apply to every signal.
#[derive(Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct AgentSection {
    pub region: Option<String>,
    pub debug: bool,
    /// The default is true in a container.
    pub omit_hostname: Option<bool>,
    pub metrics_collection_interval: Option<NonZeroU32>,
    pub credentials: Credentials,
}

/// A `credentials` object, which names an IAM role to assume.
#[derive(Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct Credentials {
    pub role_arn: Option<String>,
}

/// The keys under `logs.metrics_collected.kubernetes`, which turn on Container Insights.
#[derive(Clone, Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct InsightsConfig {
    pub cluster_name: Option<String>,
    pub enhanced_container_insights: bool,
    pub metrics_collection_interval: Option<NonZeroU32>,
    pub accelerated_compute_metrics: Option<bool>,
    pub accelerated_compute_gpu_metrics_collection_interval: Option<NonZeroU32>,
    pub kueue_container_insights: bool,
    pub prefer_full_pod_name: bool,
    pub tag_service: Option<bool>,
    pub disable_metric_extraction: bool,
}

impl InsightsConfig {
    pub fn keeps_full_names(&self) -> bool {
        self.prefer_full_pod_name || self.enhanced_container_insights
    }

    pub fn has_accelerators(&self) -> bool {
        self.enhanced_container_insights && self.accelerated_compute_metrics.unwrap_or(true)
    }
}

/// The keys under `joiner`, for settings that the CloudWatch agent lacks.
#[derive(Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct JoinerSection {
    pub logs: JoinerLogs,
    pub metrics: JoinerMetrics,
    pub traces: traces::JoinerTraces,
    pub listeners: crate::listen::ListenerOverrides,
}

/// The keys under `joiner.metrics`.
#[derive(Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct JoinerMetrics {
    pub filters: MetricFilter,
    pub exporters: metrics::Exporters,
}

impl ConfigFile {
    /// Returns the settings of Container Insights, or the defaults if the file has none.
    pub fn insights(&self) -> InsightsConfig {
        self.logs
            .metrics_collected
            .kubernetes
            .clone()
            .unwrap_or_default()
    }

    /// Returns how often Container Insights reports.
    pub fn insights_interval(&self) -> Duration {
        let seconds = self
            .insights()
            .metrics_collection_interval
            .or(self.agent.metrics_collection_interval);
        Duration::from_secs(seconds.map_or(60, NonZeroU32::get).into())
    }

    /// Returns how often GPUs are sampled, if that is more often than they are reported.
    pub fn gpu_interval(&self) -> Option<Duration> {
        let insights = self.insights();
        let seconds = insights.accelerated_compute_gpu_metrics_collection_interval?;
        Some(Duration::from_secs(seconds.get().into()))
            .filter(|interval| insights.has_accelerators() && *interval < self.insights_interval())
    }

    /// Says whether the file asks for custom metrics over OTLP, under `metrics` or under `logs`.
    pub fn has_otlp_metrics(&self) -> bool {
        self.metrics.metrics_collected.otlp.is_some() || self.logs.metrics_collected.otlp.is_some()
    }

    /// Returns the configuration, and the keys in it that are not supported.
    pub fn parse(text: &str) -> anyhow::Result<(Self, Vec<String>)> {
        ensure!(
            text.trim_start().starts_with('{'),
            "it must be one JSON object, with no comments"
        );
        let mut json = serde_json::Deserializer::from_str(text);
        let mut ignored = Vec::new();
        let mut note = |key: serde_ignored::Path| ignored.push(key_name(&key));
        let file = serde_path_to_error::deserialize(serde_ignored::Deserializer::new(
            &mut json, &mut note,
        ));
        let file = file.map_err(|error| match error.inner() {
            cause if cause.is_data() => anyhow!("{error}"),
            cause => anyhow!("it is not valid JSON: {cause}"),
        })?;
        json.end().context("it is not valid JSON")?;
        let json = serde_json::from_str(text).unwrap_or_default();
        Ok(Self::settle(file, ignored, &json))
    }

    /// Does the same for JSON that has been parsed, so its errors name no line.
    pub fn from_value(json: &Value) -> anyhow::Result<(Self, Vec<String>)> {
        let mut ignored = Vec::new();
        let mut note = |key: serde_ignored::Path| ignored.push(key_name(&key));
        let file =
            serde_path_to_error::deserialize(serde_ignored::Deserializer::new(json, &mut note));
        let file = file.map_err(|error| anyhow!("{error}"))?;
        Ok(Self::settle(file, ignored, json))
    }

    /// Moves sections from their older names, and drops the ignored keys that make no difference.
    fn settle(mut self, mut ignored: Vec<String>, json: &Value) -> (Self, Vec<String>) {
        let metrics = &mut self.logs.metrics_collected;
        let older = metrics.app_signals.take();
        metrics.application_signals = metrics.application_signals.take().or(older);
        let spans = &mut self.traces.traces_collected;
        let older = spans.app_signals.take();
        spans.application_signals = spans.application_signals.take().or(older);
        ignored.retain(|key| !inert_keys::is_inert(key, json));
        (self, ignored)
    }
}

/// Reads a configuration file, as [`decode_text`] does.
pub fn read_text(path: &Path) -> anyhow::Result<String> {
    decode_text(fs::File::open(path)?)
}

/// Reads up to 1 MiB of text, which is UTF-8 or else, as Windows saves it, UTF-16 with a byte order
/// mark.
pub fn decode_text(source: impl Read) -> anyhow::Result<String> {
    let mut bytes = Vec::new();
    let mut decoder = DecodeReaderBytesBuilder::new();
    let file = decoder.utf8_passthru(true).strip_bom(true).build(source);
    file.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= MAX_BYTES,
        "it is over the limit of 1 MiB"
    );
    String::from_utf8(bytes).context("it is neither UTF-8, nor UTF-16 with a byte order mark")
}

/// Spells the path of an ignored key as a warning shows it, such as
/// `logs.logs_collected.files.collect_list[0].a`.
pub fn key_name(key: &serde_ignored::Path) -> String {
    use serde_ignored::Path::{Map, NewtypeStruct, NewtypeVariant, Root, Seq, Some};
    match key {
        Root => String::new(),
        Map { parent: Root, key } => key.clone(),
        Map { parent, key } => format!("{}.{key}", key_name(parent)),
        Seq { parent, index } => format!("{}[{index}]", key_name(parent)),
        Some { parent } | NewtypeStruct { parent } | NewtypeVariant { parent } => key_name(parent),
    }
}

/// Treats an empty string as absent, because Helm templates leave one where there is no value.
pub fn non_empty(text: &Option<String>) -> Option<String> {
    text.clone().filter(|text| !text.is_empty())
}

/// Fails unless CloudWatch accepts `name` as the name of a log group.
pub fn check_group_name(name: &str) -> anyhow::Result<()> {
    let legal = name.chars().all(values::is_group_letter);
    ensure!(
        legal && (1..=values::MAX_GROUP_CHARS).contains(&name.len()),
        "{name:?} is not a log group name: use 1 to 512 of A-Z a-z 0-9 - . _ / #"
    );
    Ok(())
}
