//! The CloudWatch agent's JSON, as far as it is supported, and the `joiner` section that adds to it.

pub mod charset;
pub mod go_regex;
mod metric_filter;
pub mod metrics;
pub mod signal_rules;
pub mod traces;
pub mod values;

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Read};
use std::num::NonZeroU32;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::Deserialize;

use self::charset::Charset;
use self::values::{GroupClass, Names, Pattern, Retention, Timezone};

pub use self::metric_filter::MetricFilter;

const MAX_BYTES: u64 = 1 << 20;

#[derive(Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct ConfigFile {
    pub agent: Agent,
    pub logs: Logs,
    pub metrics: metrics::MetricsSection,
    pub traces: traces::Traces,
    pub joiner: Joiner,
}

#[derive(Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct Agent {
    pub region: Option<String>,
    pub debug: bool,
    pub omit_hostname: bool,
    pub metrics_collection_interval: Option<NonZeroU32>,
    pub credentials: Credentials,
}

#[derive(Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct Credentials {
    pub role_arn: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct Logs {
    pub force_flush_interval: Option<u32>,
    pub concurrency: Option<std::num::NonZeroU8>,
    pub endpoint_override: Option<String>,
    pub credentials: Credentials,
    pub log_stream_name: Option<String>,
    pub logs_collected: Collected,
    pub metrics_collected: MetricsCollected,
}

#[derive(Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct MetricsCollected {
    pub kubernetes: Option<InsightsConfig>,
    pub prometheus: Option<metrics::Prometheus>,
    pub emf: Option<metrics::Emf>,
    #[serde(alias = "app_signals")]
    pub application_signals: Option<traces::SignalsConfig>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct InsightsConfig {
    pub cluster_name: Option<String>,
    pub enhanced_container_insights: bool,
    pub metrics_collection_interval: Option<NonZeroU32>,
    pub accelerated_compute_metrics: Option<bool>,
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

#[derive(Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct Collected {
    pub files: Option<List<FileEntry>>,
    pub journald: Option<List<JournalEntry>>,
    pub windows_events: Option<List<ChannelEntry>>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
pub struct List<T> {
    pub collect_list: Vec<T>,
}

/// The keys that every `collect_list` entry has.
pub struct Output<'a> {
    pub group: Option<&'a str>,
    pub stream: Option<&'a str>,
    pub retention: Option<Retention>,
    pub class: Option<GroupClass>,
    pub filters: &'a [Filter],
}

// `#[serde(flatten)]` would hide unknown keys and the place of an error.
macro_rules! entry {
    ($name:ident { $($(#[$attribute:meta])* $field:ident: $type:ty,)* }) => {
        #[derive(Deserialize)]
        #[serde(expecting = "an object")]
        pub struct $name {
            $($(#[$attribute])* pub $field: $type,)*
            log_group_name: Option<String>,
            log_stream_name: Option<String>,
            retention_in_days: Option<Retention>,
            log_group_class: Option<GroupClass>,
            #[serde(default)]
            filters: Vec<Filter>,
        }

        impl $name {
            pub fn output(&self) -> Output<'_> {
                let group = self.log_group_name.as_deref();
                let stream = self.log_stream_name.as_deref();
                Output { group, stream, retention: self.retention_in_days, class: self.log_group_class, filters: &self.filters }
            }
        }
    };
}

entry!(FileEntry {
    file_path: String,
    blacklist: Option<Pattern>,
    multi_line_start_pattern: Option<String>,
    timestamp_format: Option<String>,
    timezone: Option<Timezone>,
    encoding: Option<Charset>,
    #[serde(default)]
    publish_multi_logs: bool,
});

entry!(JournalEntry {
    #[serde(default)]
    units: Vec<String>,
    priority: Option<Priority>,
});

entry!(ChannelEntry {
    event_name: String,
    #[serde(default)]
    event_levels: Vec<Level>,
    #[serde(default)]
    event_ids: Vec<u16>,
    event_format: Option<Format>,
});

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Priority {
    Emerg,
    Alert,
    Crit,
    Err,
    Warning,
    Notice,
    Info,
    Debug,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Level {
    Critical = 1,
    Error,
    Warning,
    Information,
    Verbose,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    Xml,
    Text,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
pub struct Filter {
    #[serde(rename = "type")]
    pub kind: FilterKind,
    pub expression: Pattern,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FilterKind {
    Include,
    Exclude,
}

#[derive(Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct Joiner {
    pub logs: JoinerLogs,
    pub metrics: JoinerMetrics,
    pub traces: traces::JoinerTraces,
    pub listeners: crate::listen::ListenerOverrides,
}

#[derive(Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct JoinerMetrics {
    pub filters: MetricFilter,
    pub exporters: metrics::Exporters,
}

#[derive(Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct JoinerLogs {
    pub retention_in_days: Option<Retention>,
    pub log_group_class: Option<GroupClass>,
    pub kms_key_id: Option<String>,
    pub include_namespaces: Names,
    pub exclude_namespaces: Names,
    pub redact: Vec<Redact>,
    pub containers: Containers,
    pub dataplane: Switch,
    pub host: Switch,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
pub struct Redact {
    pub expression: Pattern,
    pub replacement: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct Containers {
    pub enabled: Option<bool>,
    pub include_labels: BTreeMap<String, String>,
    pub exclude_labels: BTreeMap<String, String>,
    pub filters: Vec<Filter>,
    pub join_stack_traces: Option<bool>,
    pub parse_json: Option<bool>,
    pub add_labels: bool,
    pub add_entity: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct Switch {
    pub enabled: Option<bool>,
}

impl ConfigFile {
    /// The settings of Container Insights, with defaults where there are none.
    pub fn insights(&self) -> InsightsConfig {
        self.logs.metrics_collected.kubernetes.clone().unwrap_or_default()
    }

    /// How often Container Insights reports.
    pub fn insights_interval(&self) -> Duration {
        let seconds = self.insights().metrics_collection_interval.or(self.agent.metrics_collection_interval);
        Duration::from_secs(seconds.map_or(60, NonZeroU32::get).into())
    }

    /// Returns the file, and the keys in it that are not supported.
    pub fn read(path: &Path) -> anyhow::Result<(Self, Vec<String>)> {
        Self::parse(&read_text(path)?)
    }

    pub fn parse(text: &str) -> anyhow::Result<(Self, Vec<String>)> {
        ensure!(text.trim_start().starts_with('{'), "it must be one JSON object, with no comments");
        let mut json = serde_json::Deserializer::from_str(text);
        let mut ignored = Vec::new();
        let mut note = |key: serde_ignored::Path| ignored.push(key_name(&key));
        let file = serde_path_to_error::deserialize(serde_ignored::Deserializer::new(&mut json, &mut note));
        let file = file.map_err(|error| match error.inner() {
            cause if cause.is_data() => anyhow!("{error}"),
            cause => anyhow!("it is not valid JSON: {cause}"),
        })?;
        json.end().context("it is not valid JSON")?;
        Ok((file, ignored))
    }
}

/// `-` is standard input.
pub fn read_text(path: &Path) -> anyhow::Result<String> {
    let source: Box<dyn Read> = if path == "-" { Box::new(io::stdin()) } else { Box::new(fs::File::open(path)?) };
    let mut bytes = Vec::new();
    let mut decoder = DecodeReaderBytesBuilder::new();
    let file = decoder.utf8_passthru(true).strip_bom(true).build(source);
    file.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "it is over the limit of 1 MiB");
    String::from_utf8(bytes).context("it is neither UTF-8, nor UTF-16 with a byte order mark")
}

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

/// Helm templates leave empty strings where there is no value.
pub fn non_empty(text: &Option<String>) -> Option<String> {
    text.clone().filter(|text| !text.is_empty())
}

pub fn check_group_name(name: &str) -> anyhow::Result<()> {
    let legal = name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-._/#".contains(letter));
    ensure!(
        legal && (1..=512).contains(&name.len()),
        "{name:?} is not a log group name: use 1 to 512 of A-Z a-z 0-9 - . _ / #"
    );
    Ok(())
}
