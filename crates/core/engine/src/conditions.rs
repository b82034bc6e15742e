//! Building status conditions in the way that Karpenter writes them.

use joiner_model::{Condition, Conditions, Timestamp};

use crate::names::READY;

/// Builds a condition. `why` is its reason and its message; an empty reason is replaced by the condition's type.
pub(crate) fn condition(
    now: Timestamp,
    generation: i64,
    kind: impl AsRef<str>,
    status: Option<bool>,
    why: (&str, &str),
) -> Condition {
    let kind = kind.as_ref();
    let (reason, message) = why;
    Condition {
        kind: kind.to_owned(),
        status,
        reason: if reason.is_empty() { kind } else { reason }.to_owned(),
        message: message.to_owned(),
        since: now,
        observed_generation: generation,
    }
}

/// Sets `Ready` from the conditions that it depends on.
pub(crate) fn set_ready(now: Timestamp, generation: i64, conditions: &mut Conditions, dependents: &[impl AsRef<str>]) {
    let with = |status| {
        let found = dependents.iter().filter_map(|kind| conditions.get(kind)).filter(|found| found.status == status);
        let word = if status.is_some() { "False" } else { "Unknown" };
        found.map(|found| format!("{}={word} ({})", found.kind, found.message)).collect::<Vec<_>>().join(", ")
    };
    let failed = with(Some(false));
    let unknown = with(None);
    let (status, why) = match (failed.as_str(), unknown.as_str()) {
        ("", "") => (Some(true), ("", "")),
        ("", unknown) => (None, ("ReconcilingDependents", unknown)),
        (failed, _) => (Some(false), ("UnhealthyDependents", failed)),
    };
    conditions.set(condition(now, generation, READY, status, why));
}
