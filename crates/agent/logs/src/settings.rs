//! Works out, from the configuration file and the host's names, which logs are read and where they
//! go.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, ensure};
use jiff::tz::TimeZone;
use joiner_agent_base::aws::{self, ClientOptions};
use joiner_agent_base::config::logs::{
    ChannelEntry, CollectList, EntryOutput, EventFormatName, FileEntry, FilterEntry, FilterKind,
    JournalEntry, JournalPriority, RedactEntry,
};
use joiner_agent_base::config::values::{Timezone, check_glob_length};
use joiner_agent_base::config::{ConfigFile, check_group_name, go_regex, non_empty};
use joiner_agent_base::delivery::batch::Destination;
use joiner_agent_base::delivery::cloudwatch::{GroupSettings, LogGroups};
use joiner_agent_base::host::Host;
use regex::Regex;

use crate::files::containers::ContainerSettings;
use crate::files::framing::Multiline;
use crate::files::listing::PathGlob;
use crate::files::plain::{FileInput, StreamName, Wrapping};
use crate::files::timestamps::TimestampFormat;
use crate::journal::JournalInput;
use crate::routes::{Route, compile};
use crate::rules::{LineFilter, LogRules, PodSelection, Redaction};
use crate::windows_events::{ChannelInput, EventFormat};

/// By the CloudWatch agent's default, an indented line continues the one before.
const UNINDENTED: &str = r"^[^\s]";

/// The validated settings of all logs, with their defaults and placeholders filled in.
#[derive(Clone, Debug)]
pub struct LogSettings {
    pub containers: Option<ContainerSettings>,
    pub dataplane: bool,
    pub host: bool,
    pub files: Vec<FileInput>,
    pub journals: Vec<(JournalInput, LogRules)>,
    pub channels: Vec<ChannelInput>,
    pub routes: Vec<Arc<Route>>,
    pub selection: PodSelection,
    pub groups: LogGroups,
    pub access: ClientOptions,
    redactions: Vec<Redaction>,
}

impl LogSettings {
    pub fn new(file: &ConfigFile, host: &Host) -> anyhow::Result<Self> {
        check_group_name(&host.group("application")).context("the cluster's name")?;
        let mut builder = Builder {
            file,
            host,
            logs: Self::without_entries(file, host)?,
            retentions: HashMap::new(),
        };
        let features = &mut builder.logs.groups.features;
        features.insert("/aws/application-signals/data".to_owned(), "AppSignals");
        if file.insights().enhanced_container_insights {
            features.insert(host.group("performance"), "EnhancedEKSContainerInsights");
        }
        let collected = &file.logs.logs_collected;
        builder.logs.files = builder.each("files", &collected.files, Builder::file)?;
        builder.logs.journals = builder.each("journald", &collected.journald, Builder::journal)?;
        builder.logs.channels = builder.each(
            "windows_events",
            &collected.windows_events,
            Builder::channel,
        )?;
        let mut logs = builder.logs;
        logs.routes = compile::routes(&file.joiner.logs, host, &mut logs.groups)?;
        let LogGroups {
            common, by_name, ..
        } = &mut logs.groups;
        for group in own_groups(file, host) {
            by_name.entry(group).or_insert_with(|| common.clone());
        }
        if let Some(containers) = &mut logs.containers {
            containers.routes = logs.routes.clone();
            containers
                .routes
                .retain(|route| route.entry.reads_containers());
        }
        Ok(logs)
    }

    fn without_entries(file: &ConfigFile, host: &Host) -> anyhow::Result<Self> {
        let own = &file.joiner.logs;
        let redaction = |rule: &RedactEntry| Redaction {
            pattern: rule.expression.0.clone(),
            replacement: rule
                .replacement
                .clone()
                .unwrap_or_else(|| "[REDACTED]".to_owned()),
        };
        let redactions: Vec<_> = own.redact.iter().map(redaction).collect();
        let selection = PodSelection {
            include_namespaces: own.include_namespaces.0.clone(),
            exclude_namespaces: own.exclude_namespaces.0.clone(),
            include_labels: own.containers.include_labels.clone(),
            exclude_labels: own.containers.exclude_labels.clone(),
        };
        let dataplane = own.dataplane.is_on(host.windows);
        let containers = ContainerSettings {
            selection: selection.clone(),
            application: own.containers.default_route.unwrap_or(true),
            dataplane,
            routes: Vec::new(),
            rules: rules(&own.containers.filters, &redactions),
            join_stack_traces: own.containers.join_stack_traces.unwrap_or(true),
            parse_json: own.containers.parse_json.unwrap_or(true),
            add_labels: own.containers.add_labels,
            entities: None,
        };
        let common = GroupSettings {
            retention_days: own.retention_in_days.and_then(|retention| retention.0),
            initial_retention_days: None,
            class: own.log_group_class.map(|class| class.name().to_owned()),
            kms_key_id: non_empty(&own.kms_key_id),
        };
        let endpoint = non_empty(&file.logs.endpoint_override);
        endpoint
            .as_deref()
            .map(aws::endpoint_url)
            .transpose()
            .context("logs.endpoint_override")?;
        non_empty(&file.traces.endpoint_override)
            .as_deref()
            .map(aws::endpoint_url)
            .transpose()
            .context("traces.endpoint_override")?;
        let role_arn = non_empty(&file.logs.credentials.role_arn)
            .or_else(|| non_empty(&file.agent.credentials.role_arn));
        Ok(Self {
            containers: own.containers.enabled.unwrap_or(true).then_some(containers),
            dataplane,
            host: own.host.is_on(host.windows),
            files: Vec::new(),
            journals: Vec::new(),
            channels: Vec::new(),
            routes: Vec::new(),
            selection,
            groups: LogGroups {
                common,
                ..Default::default()
            },
            access: ClientOptions { endpoint, role_arn },
            redactions,
        })
    }

    /// Says whether pods' labels or annotations decide which logs are shipped.
    pub fn needs_pods(&self) -> bool {
        let mut routes = self.containers.iter().flat_map(|settings| &settings.routes);
        self.selection.needs_labels() || routes.any(|route| route.needs_pods())
    }

    /// Returns rules that apply the redactions and filter nothing.
    pub fn redacting(&self) -> LogRules {
        rules(&[], &self.redactions)
    }
}

/// Lists the groups that the agent writes to without a route. A route's template may fit their names
/// too, and its retention would then delete their history.
fn own_groups(file: &ConfigFile, host: &Host) -> impl Iterator<Item = String> {
    let of_cluster = [
        "application",
        "dataplane",
        "emf",
        "host",
        "otlp",
        "performance",
        "prometheus",
        "statsd",
    ];
    let of_account = ["/aws/application-signals/data", "/aws/cwagent"];
    let prometheus = file.logs.metrics_collected.prometheus.as_ref();
    let stated = prometheus.and_then(|settings| non_empty(&settings.log_group_name));
    (of_cluster.map(|name| host.group(name)).into_iter())
        .chain(of_account.map(String::from))
        .chain(stated.map(|name| host.expand(&name)))
}

fn rules(filters: &[FilterEntry], redactions: &[Redaction]) -> LogRules {
    let filter = |filter: &FilterEntry| LineFilter {
        include: filter.kind == FilterKind::Include,
        pattern: filter.expression.0.clone(),
    };
    LogRules {
        filters: filters.iter().map(filter).collect(),
        redactions: redactions.to_vec(),
    }
}

/// Checks a path of the node, which may have wildcards.
pub(crate) fn path_glob(
    host: &Host,
    path: &str,
    blacklist: Option<Regex>,
) -> anyhow::Result<PathGlob> {
    ensure!(
        path.starts_with(['/', '\\']) || path.get(1..2) == Some(":"),
        "{path:?} is not an absolute path"
    );
    check_glob_length(path)?;
    let mut glob = PathGlob::new(&host.path(path), blacklist)?;
    glob.root = host.root.clone();
    Ok(glob)
}

fn multiline(start: &str, timestamps: Option<&TimestampFormat>) -> anyhow::Result<Multiline> {
    let mut start = start.to_owned();
    for placeholder in ["{timestamp_format}", "{datetime_format}"] {
        if start.contains(placeholder) {
            start = start.replace(
                placeholder,
                timestamps
                    .context("it needs a timestamp_format")?
                    .pattern
                    .as_str(),
            );
        }
    }
    Ok(Multiline::StartPattern(regex::bytes::Regex::new(
        &go_regex::translate(&start),
    )?))
}

struct Builder<'a> {
    file: &'a ConfigFile,
    host: &'a Host,
    logs: LogSettings,
    /// The retention that entries have stated so far, by log group.
    retentions: HashMap<String, u32>,
}

impl Builder<'_> {
    fn each<E, T>(
        &mut self,
        kind: &str,
        list: &Option<CollectList<E>>,
        build: impl Fn(&mut Self, &E) -> anyhow::Result<T>,
    ) -> anyhow::Result<Vec<T>> {
        let entries = list.iter().flat_map(|list| &list.collect_list).enumerate();
        let place = |index| format!("logs.logs_collected.{kind}.collect_list[{index}]");
        entries
            .map(|(index, entry)| build(self, entry).with_context(|| place(index)))
            .collect()
    }

    fn file(&mut self, entry: &FileEntry) -> anyhow::Result<FileInput> {
        let path = &entry.file_path;
        let blacklist = entry.blacklist.clone().map(|pattern| pattern.0);
        let pattern = path_glob(self.host, path, blacklist).context("file_path")?;
        let zone = if matches!(entry.timezone, Some(Timezone::Utc)) {
            TimeZone::UTC
        } else {
            TimeZone::system()
        };
        let timestamps = entry
            .timestamp_format
            .as_ref()
            .map(|format| TimestampFormat::new(format, zone));
        let timestamps = timestamps.transpose().context("timestamp_format")?;
        let start = entry
            .multi_line_start_pattern
            .as_deref()
            .unwrap_or(UNINDENTED);
        let multiline =
            multiline(start, timestamps.as_ref()).context("multi_line_start_pattern")?;
        // As in the CloudWatch agent, the default log group is the path up to its last dot.
        let stem = path
            .rsplit_once('.')
            .map_or(path.as_str(), |(stem, _)| stem);
        let (group, stream, rules) = self.output(
            &entry.output(),
            &stem.replace('\\', "/").replace([':', '*', '?', ' '], "_"),
        )?;
        let stream = if entry.publish_multi_logs {
            StreamName::ForEachFile {
                prefix: format!("{stream}_"),
                separator: "_",
            }
        } else {
            StreamName::Fixed(stream)
        };
        let charset = entry.encoding.unwrap_or_default();
        Ok(FileInput {
            pattern,
            charset,
            group,
            stream,
            wrapping: Wrapping::None,
            multiline,
            timestamps,
            rules,
        })
    }

    fn journal(&mut self, entry: &JournalEntry) -> anyhow::Result<(JournalInput, LogRules)> {
        let (group, stream, rules) = self.output(&entry.output(), "journald")?;
        let max_priority = entry.priority.unwrap_or(JournalPriority::Info) as u8;
        Ok((
            JournalInput::Units {
                units: entry.units.clone(),
                max_priority,
                destination: Destination::new(&group, &stream),
            },
            rules,
        ))
    }

    fn channel(&mut self, entry: &ChannelEntry) -> anyhow::Result<ChannelInput> {
        let (group, stream, rules) =
            self.output(&entry.output(), &entry.event_name.replace(' ', "_"))?;
        Ok(ChannelInput {
            channel: entry.event_name.clone(),
            destination: Destination::new(&group, &stream),
            levels: entry
                .event_levels
                .iter()
                .map(|level| *level as u8)
                .collect(),
            ids: entry.event_ids.clone(),
            format: if matches!(entry.event_format, Some(EventFormatName::Text)) {
                EventFormat::Text
            } else {
                EventFormat::Xml
            },
            rules,
        })
    }

    /// Returns the group, the stream and the rules, and notes the group's settings.
    fn output(
        &mut self,
        output: &EntryOutput,
        default_group: &str,
    ) -> anyhow::Result<(String, String, LogRules)> {
        let group = self.host.expand(output.group.unwrap_or(default_group));
        check_group_name(&group).context("log_group_name")?;
        let stream = self.host.expand(
            output
                .stream
                .or(self.file.logs.log_stream_name.as_deref())
                .unwrap_or("{instance_id}"),
        );
        ensure!(!stream.is_empty(), "log_stream_name is empty");
        let LogGroups {
            common, by_name, ..
        } = &mut self.logs.groups;
        let settings = by_name
            .entry(group.clone())
            .or_insert_with(|| common.clone());
        if let Some(days) = output.retention.and_then(|retention| retention.0) {
            let earlier = self.retentions.insert(group.clone(), days);
            ensure!(
                earlier.is_none_or(|earlier| earlier == days),
                "retention_in_days differs from an earlier entry's for {group}"
            );
            settings.retention_days = Some(days);
        }
        settings.class = output
            .class
            .map(|class| class.name().to_owned())
            .or(settings.class.take());
        Ok((group, stream, rules(output.filters, &self.logs.redactions)))
    }
}
