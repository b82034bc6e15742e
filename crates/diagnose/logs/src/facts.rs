//! What is known from configuration and from the API, as opposed to logs.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::Milestone;

/// The name under which an archive of evidence holds its [`Facts`], as JSON.
pub const FACTS_FILE: &str = "facts.json";

/// Settles between the causes that share one sign.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase", tag = "apiVersion", rename = "joiner.sh/v1")]
pub struct Facts {
    /// `None` leaves it to the logs.
    pub windows: Option<bool>,
    /// The node should have joined by now, so evidence with no error in it is no good news.
    pub overdue: bool,
    /// By the id of a cause, what in the configuration shows it.
    pub confirmed: BTreeMap<String, String>,
    pub ruled_out: BTreeSet<String>,
    /// How far EC2 and the API say that the node came, and when.
    pub reached: BTreeMap<Milestone, Option<Timestamp>>,
}

impl Facts {
    pub fn confirm(&mut self, id: &str, why: impl Into<String>) {
        self.ruled_out.remove(id);
        self.confirmed.insert(id.to_owned(), why.into());
    }

    /// One check that fails outweighs another that passes.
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
        other.confirmed.iter().for_each(|(id, why)| self.confirm(id, why));
    }
}
