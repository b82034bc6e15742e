//! What is carried over from one program of the old stack, and how the programs' shares are joined.

use serde_json::Value;

use super::MigrationFinding;
use super::Severity::Blocker;
use super::container::Container;

pub(super) const NOT_FOUND: &str = "config-not-found";
const CONFLICT: &str = "config-conflict";

/// Settings that one file applies to several signals, each with a section that it applies to. Joined
/// into one file, they would also apply to the other programs' sections.
const SHARED_SETTINGS: [(&str, &[&str]); 6] = [
    (
        "/agent/credentials/role_arn",
        &["/logs", "/metrics", "/traces", "/joiner/logs"],
    ),
    ("/agent/omit_hostname", &["/metrics/metrics_collected"]),
    ("/logs/credentials/role_arn", &["/logs", "/joiner/logs"]),
    ("/logs/endpoint_override", &["/logs", "/joiner/logs"]),
    ("/traces/credentials/role_arn", &["/traces"]),
    ("/traces/endpoint_override", &["/traces"]),
];

/// The equivalent of a program's configuration, and what stands in its way.
#[derive(Debug, Default)]
pub(super) struct Carried {
    /// A part of the agent's JSON. It is null if the configuration could not be read.
    pub config: Value,
    /// The chart values that it needs, beside `agent.config`.
    pub values: Value,
    pub findings: Vec<MigrationFinding>,
}

impl Carried {
    /// Reports a program whose configuration is not in the input.
    pub fn not_found(container: &Container) -> Self {
        let missing = container.missing_config_maps();
        let (why, step) = if missing.is_empty() {
            (
                "it is in no ConfigMap".to_owned(),
                "write its equivalent as agent.config, and check that with --with-values",
            )
        } else {
            (
                format!("the input lacks the ConfigMap {}", missing.join(", ")),
                "add it to the input, or allow listing configmaps",
            )
        };
        let message = format!(
            "the configuration of {} cannot be carried over: {why}",
            container.workload()
        );
        let finding = MigrationFinding::new(Blocker, NOT_FOUND, message);
        Self::blocked(finding.with_step(step))
    }

    pub fn blocked(finding: MigrationFinding) -> Self {
        Self {
            findings: vec![finding],
            ..Self::default()
        }
    }

    /// Joins the shares of several programs, each under its name. One agent has one configuration,
    /// so a setting on which they differ is a blocker.
    pub fn join(parts: Vec<(String, Self)>) -> Self {
        let mut all = Self::default();
        for (name, part) in &parts {
            let mut differing = Vec::new();
            merge(&mut all.config, &part.config, "", &mut differing);
            merge(&mut all.values, &part.values, "", &mut differing);
            all.findings.extend_from_slice(&part.findings);
            let conflicts = differing.iter().map(|pointer| conflict(name, pointer));
            all.findings.extend(conflicts);
        }
        for (name, Self { config, .. }) in &parts {
            for (setting, sections) in SHARED_SETTINGS {
                let applies = sections.iter().any(|it| config.pointer(it).is_some());
                // An empty text and `omit_hostname: true` are the same as no value.
                let joined = all.config.pointer(setting);
                let is_set = joined.is_some_and(|it| it != "" && it != true);
                if applies && is_set && config.pointer(setting).is_none() {
                    all.findings.push(conflict(name, setting));
                }
            }
        }
        all
    }
}

fn conflict(name: &str, pointer: &str) -> MigrationFinding {
    let key = pointer.trim_start_matches('/').replace('/', ".");
    let message = format!(
        "{name} differs from the rest of the stack in {key}, and Joiner's agents share one \
         configuration"
    );
    MigrationFinding::new(Blocker, CONFLICT, message).with_step("make them agree")
}

/// Adds `more` to `all`. Lists are appended to, without repeats. Of two values that differ the first
/// stays, and its JSON pointer goes to `differing`.
pub(super) fn merge(all: &mut Value, more: &Value, pointer: &str, differing: &mut Vec<String>) {
    match (all, more) {
        (_, Value::Null) => {}
        (all @ Value::Null, _) => *all = more.clone(),
        (Value::Object(all), Value::Object(more)) => {
            for (key, value) in more {
                let entry = all.entry(key).or_insert(Value::Null);
                merge(entry, value, &format!("{pointer}/{key}"), differing);
            }
        }
        (Value::Array(all), Value::Array(more)) => {
            let new: Vec<_> = more.iter().filter(|it| !all.contains(it)).collect();
            all.extend(new.into_iter().cloned());
        }
        // What one program reads is read, whether or not the others do.
        (Value::Bool(all), Value::Bool(more)) if pointer.ends_with("/enabled") => *all |= more,
        // A shorter wait before sending suits everybody.
        (all, _) if pointer.ends_with("/force_flush_interval") => {
            if more.as_u64() < all.as_u64() {
                *all = more.clone();
            }
        }
        (all, _) if all == more => {}
        _ => differing.push(pointer.to_owned()),
    }
}

/// Adds `more` to `all`, where the caller knows that they set nothing differently.
pub(super) fn add(all: &mut Value, more: &Value) {
    merge(all, more, "", &mut Vec::new());
}
