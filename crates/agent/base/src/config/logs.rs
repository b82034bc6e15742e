//! The keys of the configuration file under `logs` and `joiner.logs`.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::charset::Charset;
use super::routes::RouteEntry;
use super::routes::parser::ParserEntry;
use super::values::{ConfigRegex, GroupClass, Names, Retention, Timezone};
use super::{Credentials, InsightsConfig, metrics, traces};

/// The keys under `logs`.
#[derive(Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct LogsSection {
    pub force_flush_interval: Option<u32>,
    pub concurrency: Option<std::num::NonZeroU8>,
    pub endpoint_override: Option<String>,
    pub credentials: Credentials,
    pub log_stream_name: Option<String>,
    pub logs_collected: LogsCollected,
    pub metrics_collected: MetricsCollected,
}

/// The keys under `logs.metrics_collected`, for the metrics that reach CloudWatch as log events.
#[derive(Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct MetricsCollected {
    pub kubernetes: Option<InsightsConfig>,
    pub prometheus: Option<metrics::Prometheus>,
    pub emf: Option<metrics::Emf>,
    pub otlp: Option<traces::Otlp>,
    pub application_signals: Option<traces::SignalsConfig>,
    /// This older name counts only in a file that lacks the newer one.
    pub(super) app_signals: Option<traces::SignalsConfig>,
}

/// The keys under `logs.logs_collected`, which add to the logs that are read by default.
#[derive(Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct LogsCollected {
    pub files: Option<CollectList<FileEntry>>,
    pub journald: Option<CollectList<JournalEntry>>,
    pub windows_events: Option<CollectList<ChannelEntry>>,
}

/// An object whose `collect_list` names files, journal units or event channels.
#[derive(Deserialize)]
#[serde(expecting = "an object")]
pub struct CollectList<T> {
    pub collect_list: Vec<T>,
}

/// The keys that every `collect_list` entry has, which say where its logs go.
pub struct EntryOutput<'a> {
    pub group: Option<&'a str>,
    pub stream: Option<&'a str>,
    pub retention: Option<Retention>,
    pub class: Option<GroupClass>,
    pub filters: &'a [FilterEntry],
}

// This macro adds the shared keys to an entry. `#[serde(flatten)]` would hide unknown keys and the
// place of an error.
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
            filters: Vec<FilterEntry>,
        }

        impl $name {
            pub fn output(&self) -> EntryOutput<'_> {
                let group = self.log_group_name.as_deref();
                let stream = self.log_stream_name.as_deref();
                EntryOutput { group, stream, retention: self.retention_in_days, class: self.log_group_class, filters: &self.filters }
            }
        }
    };
}

entry!(FileEntry {
    file_path: String,
    blacklist: Option<ConfigRegex>,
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
    priority: Option<JournalPriority>,
});

entry!(ChannelEntry {
    event_name: String,
    #[serde(default)]
    event_levels: Vec<EventLevel>,
    #[serde(default)]
    event_ids: Vec<u16>,
    event_format: Option<EventFormatName>,
});

/// A syslog priority. The order gives each its number.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum JournalPriority {
    Emerg,
    Alert,
    Crit,
    Err,
    Warning,
    Notice,
    Info,
    Debug,
}

/// The level of a Windows event, with the number that Windows gives it.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum EventLevel {
    Critical = 1,
    Error,
    Warning,
    Information,
    Verbose,
}

/// The values of `event_format`.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum EventFormatName {
    Xml,
    Text,
}

/// One of an entry's `filters`: a pattern that a record must match, or must not.
#[derive(Deserialize)]
#[serde(expecting = "an object")]
pub struct FilterEntry {
    #[serde(rename = "type")]
    pub kind: FilterKind,
    pub expression: ConfigRegex,
}

/// Whether a filter keeps or drops the records that match it.
#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FilterKind {
    Include,
    Exclude,
}

/// The keys under `joiner.logs`.
#[derive(Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct JoinerLogs {
    pub retention_in_days: Option<Retention>,
    pub log_group_class: Option<GroupClass>,
    pub kms_key_id: Option<String>,
    pub include_namespaces: Names,
    pub exclude_namespaces: Names,
    pub redact: Vec<RedactEntry>,
    pub containers: ContainersSection,
    pub dataplane: Toggle,
    pub host: Toggle,
    pub routes: Vec<RouteEntry>,
    pub parsers: BTreeMap<String, ParserEntry>,
}

/// A pattern whose matches are replaced in every record.
#[derive(Deserialize)]
#[serde(expecting = "an object")]
pub struct RedactEntry {
    pub expression: ConfigRegex,
    pub replacement: Option<String>,
}

/// The keys under `joiner.logs.containers`.
#[derive(Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct ContainersSection {
    pub enabled: Option<bool>,
    /// `false` sends nothing to the group `application` by default, so that only routes do.
    pub default_route: Option<bool>,
    pub include_labels: BTreeMap<String, String>,
    pub exclude_labels: BTreeMap<String, String>,
    pub filters: Vec<FilterEntry>,
    pub join_stack_traces: Option<bool>,
    pub parse_json: Option<bool>,
    pub add_labels: bool,
    pub add_entity: Option<bool>,
}

/// An object that only turns a group of logs on or off.
#[derive(Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct Toggle {
    pub enabled: Option<bool>,
    /// This replaces `enabled` on Windows nodes, which share the file with Linux nodes.
    pub windows: Option<bool>,
}

impl Toggle {
    pub fn is_on(&self, windows: bool) -> bool {
        let own = self.windows.filter(|_| windows);
        own.or(self.enabled).unwrap_or(true)
    }
}
