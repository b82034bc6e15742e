//! What is known about a machine's future, as stored on its claim, or on its node if it has none.

use std::collections::BTreeMap;

use joiner_model::interruption::{Hook, MaintenanceCode};
use joiner_model::{Labels, MetaPatch, NodeClaim, Timestamp};
use serde::{Deserialize, Serialize};

/// `v1`, a space, and the record as JSON.
const ANNOTATION: &str = "joiner.sh/interruption";
const VERSION: &str = "v1 ";

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct Record {
    /// Only on a node: a claim that ends is deleted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub end: Option<End>,
    /// Termination hooks that wait for the drain.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub hooks: Vec<WaitingHook>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rebalance: Option<Timestamp>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub maintenance: BTreeMap<MaintenanceCode, Maintenance>,
    /// Maintenance that was announced before this is over.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub maintenance_closed: Option<Timestamp>,
    /// Why the claim is to be replaced within its pool's budgets.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replace: Option<Replace>,
    /// The node's cordon is Joiner's to lift.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub cordoned: bool,
    /// Likewise its taint.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub draining: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct End {
    pub deadline: Timestamp,
    /// The machine is bound to end, however long it lingers.
    #[serde(default)]
    pub certain: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct WaitingHook {
    #[serde(flatten)]
    pub hook: Hook,
    /// It is completed then, drained or not.
    pub until: Timestamp,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Maintenance {
    pub announced: Timestamp,
    pub start: Timestamp,
    /// Later than the start where that came too soon for a drain.
    pub deadline: Timestamp,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Replace {
    Maintenance,
    Rebalance,
}

impl Record {
    /// One that cannot be read counts as none.
    pub fn read(annotations: &Labels) -> Option<Self> {
        serde_json::from_str(annotations.get(ANNOTATION)?.strip_prefix(VERSION)?).ok()
    }

    pub fn patch(&self) -> MetaPatch {
        let text = serde_json::to_string(self).ok().filter(|_| *self != Self::default());
        MetaPatch::default().annotate(ANNOTATION, text.map(|json| format!("{VERSION}{json}")).as_deref())
    }

    /// A later or weaker end never undoes an earlier or stronger one.
    pub fn end_by(&mut self, new: End) {
        let old = self.end.unwrap_or(new);
        self.end = Some(End { deadline: old.deadline.min(new.deadline), certain: old.certain || new.certain });
    }
}

/// Why a claim should be replaced as a drifted one is: replacement first, and within budgets.
pub(crate) fn wants_replacement(claim: &NodeClaim) -> Option<&'static str> {
    Record::read(&claim.annotations)?.replace.map(|why| match why {
        Replace::Maintenance => "scheduled_change",
        Replace::Rebalance => "rebalance_recommendation",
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
        let record = Record::read(&[(ANNOTATION.to_owned(), text.to_owned())].into()).unwrap();
        assert_eq!(record.patch().annotations[ANNOTATION].as_deref(), Some(text));
        assert_eq!(Record::default().patch().annotations[ANNOTATION], None);
    }
}
