//! Reads the deadline for a node's drain that a dump carries in its annotations. The audit reads it
//! by itself, and does not take the engine's word for it.

use std::collections::BTreeMap;

use joiner_model::annotations::INTERRUPTION;
use joiner_model::{Labels, Timestamp, keys};
use serde::Deserialize;

/// The parts of `joiner.sh/interruption` that set a deadline.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Notices {
    end: Option<Notice>,
    hooks: Vec<Notice>,
    maintenance: BTreeMap<String, Notice>,
}

#[derive(Deserialize)]
struct Notice {
    #[serde(alias = "until")]
    deadline: Timestamp,
}

pub fn stored_deadline(annotations: &Labels) -> Option<Timestamp> {
    let notices: Notices = INTERRUPTION.read_json(annotations).unwrap_or_default();
    let termination = annotations.get(keys::TERMINATION_TIMESTAMP);
    (notices.end.into_iter())
        .chain(notices.hooks)
        .chain(notices.maintenance.into_values())
        .map(|notice| notice.deadline)
        .chain(termination.and_then(|time| time.parse().ok()))
        .min()
}
