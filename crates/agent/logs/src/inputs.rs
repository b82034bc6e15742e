//! What is read on a node: Container Insights' own inputs, and those that the configuration adds.

use std::time::Instant;

use joiner_agent_base::config::charset::Charset;
use joiner_agent_base::delivery::batch::Destination;
use joiner_agent_base::delivery::collector::Collector;
use joiner_agent_base::host::Host;
use joiner_agent_base::pod_cache::PodCache;
use regex::Regex;

use crate::files::containers::Containers;
use crate::files::framing::Joining;
use crate::files::listing::Pattern;
use crate::files::plain::{FileInput, PlainFiles, StreamName, Wrapping};
use crate::files::segment::InflaterPermit;
use crate::journal::{self, JournalSource, Route};
use crate::settings::LogSettings;
use crate::windows_events::{ChannelInput, EventFormat};

pub fn add_node_inputs(
    collector: &mut Collector,
    host: &Host,
    logs: &LogSettings,
    pods: Option<PodCache>,
    now: Instant,
) {
    let permit = InflaterPermit::default();
    if let Some(settings) = &logs.containers {
        collector.add_discovery(Containers::new(host.clone(), settings.clone(), pods, permit.clone()));
    }
    let files = own_files(host, logs).into_iter().chain(logs.files.iter().cloned()).collect();
    collector.add_discovery(PlainFiles::new(host.clone(), files, permit));
    if host.windows {
        #[cfg(windows)]
        add_channels(collector, host, logs, now);
    } else {
        add_journals(collector, host, logs, now);
    }
}

fn add_journals(collector: &mut Collector, host: &Host, logs: &LogSettings, now: Instant) {
    let own = [(logs.dataplane, Route::Dataplane), (logs.host, Route::Host)];
    let own = own.into_iter().filter(|(wanted, _)| *wanted).map(|(_, route)| (route, logs.redacting()));
    for (route, rules) in own.chain(logs.journals.iter().cloned()) {
        let key = match &route {
            Route::Dataplane => "journal/dataplane".to_owned(),
            Route::Host => "journal/host".to_owned(),
            Route::Units { units, destination, .. } => format!("journal/{} to {destination}", units.join(",")),
        };
        let position = collector.sources.checkpoints.get(&key);
        collector.sources.add(key, JournalSource::new(host.clone(), route, rules, position), now);
    }
}

#[cfg(windows)]
fn add_channels(collector: &mut Collector, host: &Host, logs: &LogSettings, now: Instant) {
    use joiner_agent_base::delivery::escaped::Escaped;

    use crate::windows_events::ChannelSource;
    use crate::windows_events::api::EventLog;

    for input in own_channels(host, logs).into_iter().chain(logs.channels.iter().cloned()) {
        let key = format!("channel/{} to {}", input.channel, input.destination);
        let log = EventLog::new(&input.channel);
        let bookmark = collector.sources.checkpoints.get(&key);
        collector.sources.add(key, ChannelSource::new(log, input, Escaped::members(&host.instance), bookmark), now);
    }
}

pub fn own_channels(host: &Host, logs: &LogSettings) -> Vec<ChannelInput> {
    let channels = [
        (logs.dataplane, "EKS", "dataplane", "windows.kubelet.kubeproxy.service"),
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
    channels.into_iter().filter(|(wanted, ..)| *wanted).map(input).collect()
}

fn own_files(host: &Host, logs: &LogSettings) -> Vec<FileInput> {
    let input = |path: &str, blacklist: Option<&str>, group, stream, wrapping| {
        let blacklist = blacklist.and_then(|pattern| Regex::new(pattern).ok());
        let pattern = Pattern::new(&host.path(path), blacklist).ok()?;
        let charset = Charset::default();
        let group = host.group(group);
        let rules = logs.redacting();
        Some(FileInput { pattern, charset, group, stream, wrapping, joining: Joining::None, timestamps: None, rules })
    };
    let fixed = |stream: &str| StreamName::Fixed(format!("{}{stream}", host.node));
    let mut inputs = Vec::new();
    if host.windows && logs.dataplane {
        let each = || StreamName::ForEachFile { prefix: format!("{}-dataplane.tail.C.", host.node), separator: "." };
        let cni = fixed("-dataplane.tail.C.ProgramData.Amazon.EKS.logs.vpc-bridge");
        inputs.extend([
            input(r"C:\ProgramData\containerd\root\*.log", None, "dataplane", each(), Wrapping::Log),
            input(r"C:\ProgramData\Amazon\EKS\logs\*.log", Some("^vpc-"), "dataplane", each(), Wrapping::Log),
            input(r"C:\ProgramData\Amazon\EKS\logs\vpc-*.log", None, "dataplane", cni, Wrapping::Log),
        ]);
    }
    if host.windows && logs.host {
        let stream = fixed(".windows.ec2launch");
        inputs.push(input(r"C:\ProgramData\Amazon\EC2Launch\log\*.log", None, "host", stream, Wrapping::Log));
    }
    // Where there is a journal, these files only repeat it.
    if !host.windows && logs.host && journal::last_modified(host).is_none() {
        let file =
            |name| input(&format!("/var/log/{name}"), None, "host", fixed(&format!(".host.{name}")), Wrapping::Syslog);
        inputs.extend(["dmesg", "messages", "secure"].map(file));
    }
    inputs.into_iter().flatten().collect()
}
