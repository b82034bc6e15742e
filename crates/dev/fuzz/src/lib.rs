//! The agent's parsers as fuzz targets, each with samples. A parser must not panic, and what it
//! yields must pass the strict validators of the stand-ins for AWS.

mod logs;
mod metrics;
#[cfg(test)]
mod mutations;
mod traces;

use joiner_agent_base::config::ConfigFile;
use joiner_agent_base::host::Host;
use joiner_agent_logs::settings::LogSettings;

/// One parser, with the inputs that fuzzing starts from.
pub struct Target {
    pub name: &'static str,
    pub seeds: fn() -> Vec<Vec<u8>>,
    /// Returns whether the input yielded anything.
    pub run: fn(&[u8]) -> bool,
}

pub const ALL: &[Target] = &[
    Target {
        name: "config",
        seeds: || texts(&[CONFIG]),
        run: config,
    },
    logs::LINES,
    logs::TIMESTAMPS,
    logs::WINDOWS_EVENTS,
    logs::STATE,
    metrics::KERNEL,
    metrics::KUBELET,
    metrics::EXPOSITION,
    metrics::SCRAPING,
    metrics::STATSD,
    metrics::EMBEDDED,
    traces::DATAGRAMS,
    traces::SPANS,
    traces::STACKS,
    traces::SIGNALS,
];

const CONFIG: &str = r#"{"agent":{"region":"us-east-1"},
"logs":{"logs_collected":{"files":{"collect_list":[{"file_path":"/var/log/**.log","timestamp_format":"%Y-%m-%d %z",
"multi_line_start_pattern":"{timestamp_format}","log_group_name":"{cluster_name}","retention_in_days":7}]}},
"metrics_collected":{"kubernetes":{},"application_signals":{"limiter":{"rotation_interval":"1h"},
"rules":[{"action":"drop","selectors":[{"dimension":"Operation","match":"GET {a,b}*"}]}]}}},
"traces":{"traces_collected":{"xray":{"bind_address":"[::1]:2000"}}},"joiner":{"logs":{"exclude_namespaces":["k*"]}}}"#;

fn texts(samples: &[&str]) -> Vec<Vec<u8>> {
    samples
        .iter()
        .map(|text| text.as_bytes().to_vec())
        .collect()
}

fn host() -> Host {
    Host {
        cluster: "c".into(),
        node: "n".into(),
        region: "r".into(),
        ..Default::default()
    }
}

fn config(bytes: &[u8]) -> bool {
    ConfigFile::parse(&String::from_utf8_lossy(bytes))
        .is_ok_and(|(file, _)| LogSettings::new(&file, &host()).is_ok())
}
