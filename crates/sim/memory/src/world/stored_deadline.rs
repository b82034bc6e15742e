//! Reads what a dump's annotations say that AWS has announced: the deadline for a node's drain, and
//! the lifecycle hooks that wait for it. The audit does not take the engine's word for these.

use std::collections::BTreeMap;

use joiner_model::annotations::INTERRUPTION;
use joiner_model::interruption::Hook;
use joiner_model::{Labels, Timestamp, keys};
use serde::Deserialize;

/// The parts of `joiner.sh/interruption` that set a deadline.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Notices {
    end: Option<Notice>,
    hooks: Vec<WaitingHook>,
    maintenance: BTreeMap<String, Notice>,
}

#[derive(Deserialize)]
struct Notice {
    deadline: Timestamp,
}

#[derive(Deserialize)]
struct WaitingHook {
    #[serde(flatten)]
    hook: Hook,
    until: Timestamp,
}

pub fn waiting_hooks(annotations: &Labels) -> Vec<Hook> {
    let notices: Notices = INTERRUPTION.read_json(annotations).unwrap_or_default();
    notices.hooks.into_iter().map(|it| it.hook).collect()
}

pub fn stored_deadline(annotations: &Labels) -> Option<Timestamp> {
    let notices: Notices = INTERRUPTION.read_json(annotations).unwrap_or_default();
    let termination = annotations.get(keys::TERMINATION_TIMESTAMP);
    (notices.end.into_iter())
        .chain(notices.maintenance.into_values())
        .map(|notice| notice.deadline)
        .chain(notices.hooks.iter().map(|hook| hook.until))
        .chain(termination.and_then(|time| time.parse().ok()))
        .min()
}
