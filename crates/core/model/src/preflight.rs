//! The input and the results of the checks that an EC2NodeClass gets before anything is launched
//! from it.

use std::sync::Arc;

use serde::Serialize;

use crate::{InstanceType, NodeClass, NodePool};

/// An EC2NodeClass to check, with what the checks need to know about its use.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct PreflightSubject {
    pub class: Arc<NodeClass>,
    /// The NodePools that refer to the class.
    pub pools: Vec<Arc<NodePool>>,
    /// Every instance type that the class could launch, before the NodePools narrow them down.
    pub types: Arc<Vec<InstanceType>>,
}

/// The result of one preflight check.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CheckResult {
    /// The check's name, such as `node-access`.
    pub check: &'static str,
    pub status: CheckStatus,
    /// The ids, such as `A1`, of the causes of a failed join that the check is about. A failure
    /// shows them, a warning suspects them and a pass rules them out. Otherwise they stay open.
    pub causes: Vec<&'static str>,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fix: Option<String>,
    /// The missing IAM permission that stopped the check.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub permission: Option<String>,
}

/// How a check came out. The gravest sorts first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum CheckStatus {
    Failed,
    /// The check found something doubtful, or only has advice.
    Warning,
    #[default]
    NotChecked,
    Passed,
}
