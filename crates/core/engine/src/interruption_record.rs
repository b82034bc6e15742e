//! What AWS has announced for an instance, as it is stored in an annotation of its NodeClaim, or of
//! its Node if it has none.

use crate::decision_reason::DecisionReason;
use std::collections::BTreeMap;

use joiner_model::annotations::{INTERRUPTION, json_payload};
use joiner_model::interruption::{Hook, MaintenanceCode};
use joiner_model::{Labels, MetaPatch, NodeClaim, Timestamp};
use serde::{Deserialize, Serialize};

/// The notices that still hold for one instance, and what has been done about them.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct InterruptionRecord {
    /// Only a Node has this, because a NodeClaim whose instance ends is deleted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub end: Option<End>,
    /// The termination lifecycle hooks that wait for the drain.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub hooks: Vec<WaitingHook>,
    /// When the first rebalance recommendation was given.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rebalance: Option<Timestamp>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub maintenance: BTreeMap<MaintenanceCode, Maintenance>,
    /// Maintenance that was announced before this is over.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub maintenance_closed: Option<Timestamp>,
    /// Why the NodeClaim is to be replaced within its NodePool's budgets.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replace: Option<Replace>,
    /// Whether Joiner set the Node's cordon, and so may lift it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub cordoned: bool,
    /// Whether Joiner tainted the Node for a drain, and so may remove that taint.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub draining: bool,
}

/// The time by which an instance's pods must be gone.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct End {
    pub deadline: Timestamp,
    /// Whether the instance is bound to terminate, however long it lingers.
    #[serde(default)]
    pub certain: bool,
}

/// A lifecycle hook that is kept waiting.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct WaitingHook {
    #[serde(flatten)]
    pub hook: Hook,
    /// The hook is completed at this time, whether or not the Node is drained.
    pub until: Timestamp,
}

/// One scheduled event.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Maintenance {
    pub announced: Timestamp,
    pub start: Timestamp,
    /// When the drain must be done. This is later than the start if that came too soon for a drain.
    pub deadline: Timestamp,
}

/// The notices that lead to a replacement within budgets.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Replace {
    Maintenance,
    Rebalance,
}

impl InterruptionRecord {
    /// Reads the annotation. One that is malformed or of another version counts as absent.
    pub fn read(annotations: &Labels) -> Option<Self> {
        INTERRUPTION.read_json(annotations)
    }

    pub fn patch(&self) -> MetaPatch {
        if *self == Self::default() {
            INTERRUPTION.remove()
        } else {
            INTERRUPTION.set(json_payload(self))
        }
    }

    /// Adds a deadline. A later or less certain one never undoes an earlier or more certain one.
    pub fn end_by(&mut self, new: End) {
        let old = self.end.unwrap_or(new);
        self.end = Some(End {
            deadline: old.deadline.min(new.deadline),
            certain: old.certain || new.certain,
        });
    }
}

/// Returns why a NodeClaim should be replaced as a drifted one is: within budgets, and with the
/// replacement first.
pub(crate) fn wants_replacement(claim: &NodeClaim) -> Option<DecisionReason> {
    InterruptionRecord::read(&claim.annotations)?
        .replace
        .map(|why| match why {
            Replace::Maintenance => DecisionReason::ScheduledChange,
            Replace::Rebalance => DecisionReason::RebalanceRecommendation,
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_format_reads_and_writes_back() {
        let text = concat!(
            r#"v1 {"end":{"deadline":"2026-01-01T00:02:00Z","certain":true},"#,
            r#""hooks":[{"group":"g","name":"h","token":"t","until":"2026-01-01T01:00:00Z"}],"#,
            r#""rebalance":"2026-01-01T00:00:00Z","maintenance":{"instance-stop":{"announced":"2026-01-01T00:00:00Z","#,
            r#""start":"2026-01-09T00:00:00Z","deadline":"2026-01-09T00:00:00Z"}},"#,
            r#""maintenanceClosed":"2025-12-01T00:00:00Z","replace":"maintenance","cordoned":true,"draining":true}"#,
        );
        let record =
            InterruptionRecord::read(&[(INTERRUPTION.key.to_owned(), text.to_owned())].into())
                .unwrap();
        assert_eq!(
            record.patch().annotations[INTERRUPTION.key].as_deref(),
            Some(text)
        );
        assert_eq!(
            InterruptionRecord::default().patch().annotations[INTERRUPTION.key],
            None
        );
    }
}
