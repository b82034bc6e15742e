//! Finds what keeps a new node tainted until a DaemonSet of the old stack runs on it. Once that
//! DaemonSet is removed, no new node would ever take a pod.

use std::collections::BTreeSet;

use joiner_apimachinery::json::entries;
use serde_json::Value;

use super::Severity::Blocker;
use super::container::describe;
use super::stack::OldStack;
use super::{MigrationFinding, items, kind, name, namespace_or_default, of_kind, text};

/// A taint controller's configuration is small, and other files are not worth parsing.
const MAX_CONFIG_BYTES: usize = 64 << 10;

pub(super) fn findings(stack: &OldStack, objects: &[Value]) -> Vec<MigrationFinding> {
    let workloads = stack.programs.iter().map(|it| it.container.object);
    let daemon_sets: Vec<_> = workloads.filter(|it| kind(it) == "DaemonSet").collect();
    let others: Vec<_> = of_kind(objects, "DaemonSet").collect();
    let finding = |daemon_set: &&Value| {
        let mut waiting = BTreeSet::new();
        for pool in of_kind(objects, "NodePool") {
            for taint in items(&pool["spec"]["template"]["spec"]["startupTaints"]) {
                // Of `fluent-bit` and `fluent-bit-audit`, a taint waits for the longer one.
                let named = others.iter().filter(|it| names(taint, it));
                let longest = named.map(|it| name(it).len()).max();
                if names(taint, daemon_set) && longest == Some(name(daemon_set).len()) {
                    let key = text(&taint["key"]);
                    waiting.insert(format!(
                        "the startup taint {key} of NodePool {}",
                        name(pool)
                    ));
                }
            }
        }
        let maps = of_kind(objects, "ConfigMap").filter(|map| lists(map, daemon_set));
        waiting.extend(maps.map(|map| format!("the list `daemonsets` in {}", describe(map))));
        if waiting.is_empty() {
            return None;
        }
        let message = format!(
            "without {}, new nodes would stay tainted; it is awaited by {}",
            describe(daemon_set),
            Vec::from_iter(waiting).join(", and by ")
        );
        let steps = [
            "take it out of each of them; a changed pool replaces its nodes, within its budgets",
            "to wait for Joiner's agent instead, name DaemonSet joiner-agent there once it runs",
        ];
        let finding = MigrationFinding::new(Blocker, "startup-taint", message);
        Some(steps.into_iter().fold(finding, MigrationFinding::with_step))
    };
    daemon_sets.iter().filter_map(finding).collect()
}

/// Whether a taint's key or value has the DaemonSet's name as whole words, as in
/// `nidhogg.uswitch.com/logging.fluent-bit` or `example.com/fluent-bit-not-ready`.
fn names(taint: &Value, daemon_set: &Value) -> bool {
    let wanted = name(daemon_set);
    let has_name = |text: &str| {
        text.match_indices(wanted).any(|(at, _)| {
            let is_word = |letter: char| letter.is_ascii_alphanumeric();
            !text[..at].ends_with(is_word) && !text[at + wanted.len()..].starts_with(is_word)
        })
    };
    !wanted.is_empty() && (has_name(text(&taint["key"])) || has_name(text(&taint["value"])))
}

/// Whether a ConfigMap lists the DaemonSet as Nidhogg's does. Nidhogg taints new nodes by itself,
/// with or without a startup taint.
fn lists(map: &Value, daemon_set: &Value) -> bool {
    let files = entries(&map["data"]).map(|(_, file)| text(file));
    let mut candidates = files.filter(|file| {
        file.len() <= MAX_CONFIG_BYTES
            && file.contains("daemonsets")
            && file.contains(name(daemon_set))
    });
    candidates.any(|file| {
        let config: Value = serde_saphyr::from_str(file).unwrap_or_default();
        items(&config["daemonsets"]).any(|entry| {
            let stated = daemon_set["metadata"]["namespace"].is_string();
            entry["name"] == name(daemon_set)
                && (!stated || entry["namespace"] == namespace_or_default(daemon_set))
        })
    })
}
