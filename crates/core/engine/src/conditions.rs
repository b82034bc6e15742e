//! Building status conditions in the way that Karpenter writes them.

use joiner_model::{Condition, ConditionType, Conditions, Timestamp};

/// Builds a condition. `why` is its reason and its message; an empty reason is replaced by the
/// condition's type.
pub(crate) fn condition(
    now: Timestamp,
    generation: i64,
    kind: ConditionType,
    status: Option<bool>,
    why: (&str, &str),
) -> Condition {
    let (reason, message) = why;
    Condition {
        kind: kind.to_string(),
        status,
        reason: if reason.is_empty() {
            kind.as_str()
        } else {
            reason
        }
        .to_owned(),
        message: message.to_owned(),
        since: now,
        observed_generation: generation,
    }
}

/// Sets `Ready` from the conditions that it depends on.
pub(crate) fn set_ready(
    now: Timestamp,
    generation: i64,
    conditions: &mut Conditions,
    dependents: &[ConditionType],
) {
    let with = |status| {
        let found = dependents
            .iter()
            .filter_map(|kind| conditions.get(kind))
            .filter(|found| found.status == status);
        let word = if status.is_some() { "False" } else { "Unknown" };
        found
            .map(|found| format!("{}={word} ({})", found.kind, found.message))
            .collect::<Vec<_>>()
            .join(", ")
    };
    let failed = with(Some(false));
    let unknown = with(None);
    let (status, why) = match (failed.as_str(), unknown.as_str()) {
        ("", "") => (Some(true), ("", "")),
        ("", unknown) => (None, ("ReconcilingDependents", unknown)),
        (failed, _) => (Some(false), ("UnhealthyDependents", failed)),
    };
    conditions.set(condition(
        now,
        generation,
        ConditionType::Ready,
        status,
        why,
    ));
}
