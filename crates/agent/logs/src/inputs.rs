//! What is read on a node: Container Insights' own inputs, and those that the configuration adds.

use std::time::Instant;

use joiner_agent_base::config::charset::Charset;
use joiner_agent_base::delivery::batch::Destination;
use joiner_agent_base::delivery::collector::Collector;
use joiner_agent_base::host::Host;
use joiner_agent_base::pod_cache::PodCache;
use regex::Regex;

use crate::files::containers::ContainerDiscovery;
use crate::files::framing::Multiline;
use crate::files::plain::{FileInput, PlainFileDiscovery, StreamName, Wrapping};
use crate::files::pool::FilePool;
use crate::journal::{self, JournalInput, JournalSource};
use crate::routes::files::RoutedFileDiscovery;
use crate::settings::LogSettings;
use crate::windows_events::{ChannelInput, EventFormat};

/// Gives the collector the node's containers, plain files, and journal or event channels.
pub fn add_node_inputs(
    collector: &mut Collector,
    host: &Host,
    logs: &LogSettings,
    pods: Option<PodCache>,
    now: Instant,
) {
    let pool = FilePool::default();
    if let Some(settings) = &logs.containers {
        collector.add_discovery(ContainerDiscovery::new(
            host.clone(),
            settings.clone(),
            pods,
            pool.clone(),
        ));
    }
    for route in &logs.routes {
        if route.entry.files.is_some() {
            collector.add_discovery(RoutedFileDiscovery::new(
                host.clone(),
                route.clone(),
                logs.redacting(),
                pool.clone(),
            ));
        }
    }
    let files = default_files(host, logs)
        .into_iter()
        .chain(logs.files.iter().cloned())
        .collect();
    collector.add_discovery(PlainFileDiscovery::new(host.clone(), files, pool));
    if host.windows {
        #[cfg(windows)]
        add_channels(collector, host, logs, now);
    } else {
        add_journals(collector, host, logs, now);
    }
}

fn add_journals(collector: &mut Collector, host: &Host, logs: &LogSettings, now: Instant) {
    let own = [
        (logs.dataplane, JournalInput::Dataplane),
        (logs.host, JournalInput::Host),
    ];
    let routes = logs.routes.iter().map(|route| {
        let reads_journal = route.entry.journal.is_some();
        (reads_journal, JournalInput::Route(route.clone()))
    });
    let own = own
        .into_iter()
        .chain(routes)
        .filter(|(wanted, _)| *wanted)
        .map(|(_, input)| (input, logs.redacting()));
    for (input, rules) in own.chain(logs.journals.iter().cloned()) {
        let key = match &input {
            JournalInput::Dataplane => "journal/dataplane".to_owned(),
            JournalInput::Host => "journal/host".to_owned(),
            JournalInput::Units {
                units, destination, ..
            } => format!("journal/{} to {destination}", units.join(",")),
            JournalInput::Route(route) => route.key("journal"),
        };
        let position = collector.sources.checkpoints.get(&key);
        collector.sources.add(
            key,
            JournalSource::new(host.clone(), input, rules, position),
            now,
        );
    }
}

#[cfg(windows)]
fn add_channels(collector: &mut Collector, host: &Host, logs: &LogSettings, now: Instant) {
    use joiner_agent_base::delivery::escaped::Escaped;

    use crate::windows_events::ChannelSource;
    use crate::windows_events::api::EventLog;

    for input in default_channels(host, logs)
        .into_iter()
        .chain(logs.channels.iter().cloned())
    {
        let key = format!("channel/{} to {}", input.channel, input.destination);
        let log = EventLog::new(&input.channel);
        let bookmark = collector.sources.checkpoints.get(&key);
        collector.sources.add(
            key,
            ChannelSource::new(log, input, Escaped::members(&host.instance), bookmark),
            now,
        );
    }
}

/// Returns the Windows event channels that Container Insights reads without being asked.
pub fn default_channels(host: &Host, logs: &LogSettings) -> Vec<ChannelInput> {
    let channels = [
        (
            logs.dataplane,
            "EKS",
            "dataplane",
            "windows.kubelet.kubeproxy.service",
        ),
        (logs.host, "System", "host", "windows.system.events"),
    ];
    let input = |(_, channel, group, stream): (bool, &str, &str, &str)| ChannelInput {
        channel: channel.to_owned(),
        destination: Destination::new(&host.group(group), &format!("{}.{stream}", host.node)),
        levels: Vec::new(),
        ids: Vec::new(),
        format: EventFormat::Json,
        rules: logs.redacting(),
    };
    channels
        .into_iter()
        .filter(|(wanted, ..)| *wanted)
        .map(input)
        .collect()
}

/// Returns the plain files that Container Insights reads without being asked.
fn default_files(host: &Host, logs: &LogSettings) -> Vec<FileInput> {
    let input = |path: &str, blacklist: Option<&str>, group, stream, wrapping| {
        let blacklist = blacklist.and_then(|pattern| Regex::new(pattern).ok());
        let pattern = crate::settings::path_glob(host, path, blacklist).ok()?;
        let charset = Charset::default();
        let group = host.group(group);
        let rules = logs.redacting();
        Some(FileInput {
            pattern,
            charset,
            group,
            stream,
            wrapping,
            multiline: Multiline::None,
            timestamps: None,
            rules,
        })
    };
    let fixed = |stream: &str| StreamName::Fixed(format!("{}{stream}", host.node));
    let mut inputs = Vec::new();
    if host.windows && logs.dataplane {
        let each = || StreamName::ForEachFile {
            prefix: format!("{}-dataplane.tail.C.", host.node),
            separator: ".",
        };
        let cni = fixed("-dataplane.tail.C.ProgramData.Amazon.EKS.logs.vpc-bridge");
        inputs.extend([
            input(
                r"C:\ProgramData\containerd\root\*.log",
                None,
                "dataplane",
                each(),
                Wrapping::Log,
            ),
            input(
                r"C:\ProgramData\Amazon\EKS\logs\*.log",
                Some("^vpc-"),
                "dataplane",
                each(),
                Wrapping::Log,
            ),
            input(
                r"C:\ProgramData\Amazon\EKS\logs\vpc-*.log",
                None,
                "dataplane",
                cni,
                Wrapping::Log,
            ),
        ]);
    }
    if host.windows && logs.host {
        let stream = fixed(".windows.ec2launch");
        inputs.push(input(
            r"C:\ProgramData\Amazon\EC2Launch\log\*.log",
            None,
            "host",
            stream,
            Wrapping::Log,
        ));
    }
    // Where there is a journal, these files only repeat it.
    if !host.windows && logs.host && journal::last_modified(host).is_none() {
        let file = |name| {
            input(
                &format!("/var/log/{name}"),
                None,
                "host",
                fixed(&format!(".host.{name}")),
                Wrapping::Syslog,
            )
        };
        inputs.extend(["dmesg", "messages", "secure"].map(file));
    }
    inputs.into_iter().flatten().collect()
}
