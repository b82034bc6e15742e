//! What is known about a node from its configuration and from the API server, as opposed to its
//! logs.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::Milestone;

/// The name under which an archive of evidence holds its [`Facts`], as JSON.
pub const FACTS_FILE: &str = "facts.json";

/// Knowledge that decides between causes with the same log signature.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(
    default,
    rename_all = "camelCase",
    tag = "apiVersion",
    rename = "joiner.sh/v1"
)]
pub struct Facts {
    /// Whether the node runs Windows. With `None`, the logs decide.
    pub windows: Option<bool>,
    /// The node should have joined by now, so logs without an error still mean a failure.
    pub overdue: bool,
    /// The causes that the configuration confirms, by id, each with what confirms it.
    pub confirmed: BTreeMap<String, String>,
    /// The ids of the causes that the configuration rules out.
    pub ruled_out: BTreeSet<String>,
    /// The milestones that EC2 and the API server report, with their times.
    pub reached: BTreeMap<Milestone, Option<Timestamp>>,
}

impl Facts {
    pub fn confirm(&mut self, id: &str, why: impl Into<String>) {
        self.ruled_out.remove(id);
        self.confirmed.insert(id.to_owned(), why.into());
    }

    /// Rules a cause out, unless it is confirmed: a check that fails outweighs another that passes.
    pub fn rule_out(&mut self, id: &str) {
        if !self.confirmed.contains_key(id) {
            self.ruled_out.insert(id.to_owned());
        }
    }

    pub fn merge(&mut self, other: &Facts) {
        self.windows = other.windows.or(self.windows);
        self.overdue |= other.overdue;
        self.reached.extend(&other.reached);
        other.ruled_out.iter().for_each(|id| self.rule_out(id));
        other
            .confirmed
            .iter()
            .for_each(|(id, why)| self.confirm(id, why));
    }
}
