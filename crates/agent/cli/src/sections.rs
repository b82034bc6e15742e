//! Keeps a bad section of the configuration from stopping the other signals.
//!
//! When the file as a whole is not valid, each section is validated alone, and those that fail are
//! left out. What all signals share, such as the region or the log groups' key, must be valid.

use joiner_agent_base::config::ConfigFile;
use joiner_agent_base::config::traces::asks_for_traces;
use serde_json::{Map, Value};

use crate::args::Component;
use crate::check::validate;

pub const PROMETHEUS: &str = "logs.metrics_collected.prometheus";
const SIGNALS: &str = "logs.metrics_collected.application_signals";
const OLD_SIGNALS: &str = "logs.metrics_collected.app_signals";
const OWN_LOGS: &str = "joiner.logs";
/// These keys of `joiner.logs` apply to the groups of every signal.
const GROUP_KEYS: [&str; 3] = ["retention_in_days", "log_group_class", "kms_key_id"];

/// Each section, with the starts of the keys of those that must not run without it. Metrics without
/// their filters, for one, would run up a bill.
const SECTIONS: [(&str, &[&str]); 14] = [
    ("logs.logs_collected.files", &[]),
    ("logs.logs_collected.journald", &[]),
    ("logs.logs_collected.windows_events", &[]),
    ("logs.metrics_collected.kubernetes", &[]),
    (PROMETHEUS, &[]),
    ("logs.metrics_collected.emf", &[]),
    ("logs.metrics_collected.otlp", &[]),
    (SIGNALS, &[OLD_SIGNALS]),
    (OLD_SIGNALS, &[]),
    ("metrics", &[]),
    ("traces", &[]),
    (OWN_LOGS, &[]),
    ("joiner.metrics", &["metrics", "logs.metrics_collected"]),
    ("joiner.traces", &["traces", SIGNALS, OLD_SIGNALS]),
];

/// A section that is left out, and why.
pub struct BadSection {
    pub key: &'static str,
    pub error: anyhow::Error,
}

impl BadSection {
    pub fn message(&self) -> String {
        format!("{} is left out: {:#}", self.key, self.error)
    }
}

/// Says whether the logs are off, Kubernetes events among them. Without their section they would be
/// sent unfiltered and unredacted.
pub fn stops_logs(bad: &[BadSection]) -> bool {
    bad.iter().any(|section| section.key == OWN_LOGS)
}

/// Says whether a component has anything to do without the `bad` sections. It must not fall back on
/// what it does for a file that never had them.
pub fn still_runs(component: Component, config: &ConfigFile, bad: &[BadSection]) -> bool {
    match component {
        _ if bad.is_empty() => true,
        Component::Logs => !stops_logs(bad),
        Component::Metrics => joiner_agent_metrics::is_configured(config),
        Component::Traces => asks_for_traces(config),
        Component::Cluster => true,
    }
}

/// Returns the object that holds a dotted key, and the key's last part.
fn holder<'a>(
    file: &'a mut Value,
    key: &'static str,
) -> Option<(&'a mut Map<String, Value>, &'static str)> {
    let mut parts = key.split('.');
    let last = parts.next_back()?;
    let holder = parts.try_fold(file, |at, part| at.get_mut(part))?;
    Some((holder.as_object_mut()?, last))
}

fn remove(file: &mut Value, key: &'static str) {
    let Some((holder, last)) = holder(file, key) else {
        return;
    };
    match holder.get_mut(last) {
        Some(Value::Object(own)) if key == OWN_LOGS => {
            own.retain(|key, _| GROUP_KEYS.contains(&key.as_str()))
        }
        _ => drop(holder.remove(last)),
    }
}

/// Validates the file without the sections that `unwanted` picks.
fn without(
    file: &Value,
    unwanted: impl Fn(&str) -> bool,
) -> anyhow::Result<(ConfigFile, Vec<String>)> {
    let mut rest = file.clone();
    for (key, _) in SECTIONS.into_iter().filter(|(key, _)| unwanted(key)) {
        remove(&mut rest, key);
    }
    let (config, ignored) = ConfigFile::from_value(&rest)?;
    validate(&config)?;
    Ok((config, ignored))
}

/// Returns the valid part of a file, its unsupported keys and its bad sections. Returns `None` if
/// the fault is not confined to sections.
pub fn salvage(file: &Value) -> Option<(ConfigFile, Vec<String>, Vec<BadSection>)> {
    without(file, |_| true).ok()?;
    let mut bad = Vec::new();
    let mut left_out = Vec::new();
    for (key, dependents) in SECTIONS {
        if let Err(error) = without(file, |other| other != key) {
            bad.push(BadSection { key, error });
            left_out.push(key);
            left_out.extend(dependents);
        }
    }
    let is_left_out = |key: &str| left_out.iter().any(|start| key.starts_with(start));
    let (config, ignored) = without(file, is_left_out).ok()?;
    (!bad.is_empty()).then_some((config, ignored, bad))
}
