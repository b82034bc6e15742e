//! Checks of a node class before anything is launched from it: what is checked, and what comes out.

use std::sync::Arc;

use serde::Serialize;

use crate::{InstanceType, NodeClass, NodePool};

/// The condition that sums up a class's checks. `Ready` does not depend on it.
pub const CONDITION: &str = "PreflightPassed";

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Subject {
    pub class: Arc<NodeClass>,
    /// Those that name the class.
    pub pools: Vec<Arc<NodePool>>,
    /// All that the class could launch, before the pools narrow that down.
    pub types: Arc<Vec<InstanceType>>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CheckResult {
    /// Such as `node-access`.
    pub check: &'static str,
    pub status: CheckStatus,
    /// Ids such as `A1`: the causes that a failure shows, a warning suspects, a pass rules out, or that stay open.
    pub causes: Vec<&'static str>,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fix: Option<String>,
    /// The one whose lack stopped the check.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub permission: Option<String>,
}

/// Gravest first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum CheckStatus {
    Failed,
    /// Doubtful, or only advice.
    Warning,
    #[default]
    NotChecked,
    Passed,
}
