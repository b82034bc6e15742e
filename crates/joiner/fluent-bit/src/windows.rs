//! Fluent Bit on Windows nodes.
//!
//! All nodes share the agent's configuration, and a route cannot read Windows events. So only what
//! Container Insights sets up there is carried over, for which the agent has inputs of its own.

use std::collections::BTreeMap;

use serde_json::json;

use crate::Conversion;
use crate::document::{self, Item, Kind, Section};
use crate::finding::{Finding, Result, Severity};

/// The values that Container Insights gives each key that says what is sent, and where. A `*` at a
/// value's end stands for any rest.
const STOCK: [(&str, &[&str]); 12] = [
    (
        "name",
        &["tail", "winlog", "aws", "kubernetes", "cloudwatch_logs"],
    ),
    ("tag", &["application.*", "dataplane.tail.*"]),
    ("match", &["application.*", "dataplane.*", "winlog.*"]),
    (
        "path",
        &[
            r"c:\var\log\containers\*",
            r"c:\programdata\containerd\*",
            r"c:\programdata\amazon\*",
        ],
    ),
    ("channels", &["eks", "system"]),
    ("merge_log_key", &["log_processed"]),
    ("keep_log", &["on"]),
    ("k8s-logging.exclude", &["off"]),
    ("labels", &["off"]),
    ("annotations", &["off"]),
    ("log_group_name", &["/aws/containerinsights/*"]),
    ("log_stream_prefix", &["${host_name}-"]),
];
/// The other keys that Container Insights sets.
const OTHER_KEYS: &str = "exclude_path path_key parser db skip_long_lines rotate_wait \
    refresh_interval read_from_head interval_sec az ec2_instance_id imds_version enable_entity \
    kube_* merge_log k8s-logging.parser use_kubelet kubelet_* buffer_size use_pod_association \
    region endpoint log_stream_name auto_create_group extra_user_agent add_entity";

/// Converts the configuration of a Fluent Bit on Windows, from the text of each mounted file.
pub fn convert_windows(files: &BTreeMap<&str, &str>) -> Conversion {
    let mut findings = Vec::new();
    for (path, text) in files {
        let checked = document::items(path, text).map(|items| {
            let sections = items.into_iter().filter_map(|item| match item {
                Item::Section(section) => Some(section),
                _ => None,
            });
            sections
                .filter_map(|it| check(&it).err())
                .flatten()
                .collect()
        });
        findings.extend(checked.unwrap_or_else(|blockers| blockers));
    }
    findings.push(Finding {
        severity: Severity::Note,
        line: None,
        message: "containers on Windows nodes take the same routes as those on Linux".into(),
    });
    let on = json!({"windows": true});
    Conversion {
        config: json!({"joiner": {"logs": {"dataplane": on, "host": on}}}),
        findings,
    }
}

fn check(section: &Section) -> Result<()> {
    if !matches!(section.kind, Kind::Input | Kind::Filter | Kind::Output) {
        return Ok(());
    }
    for (key, allowed) in STOCK {
        let Some(property) = section.get(key) else {
            continue;
        };
        for value in property.list()? {
            let value = value.to_lowercase().replace(r"\\", r"\");
            let is_it = |it: &&str| {
                it.strip_suffix('*')
                    .map_or(*it == value, |it| value.starts_with(it))
            };
            if !allowed.iter().any(is_it) {
                let message = "on Windows only Container Insights' own settings are carried over";
                return Err(property.line.blocker(message));
            }
        }
    }
    section.allow_only(&[OTHER_KEYS, &STOCK.map(|(key, _)| key).join(" ")])
}
