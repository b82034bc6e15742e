//! The kinds of resource, each with the fields that Joiner sets and compares.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use serde_json::Value;

#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Resource {
    Queue(Queue),
    Rule(Rule),
    Role(Role),
    AccessEntry(AccessEntry),
    PodIdentity(PodIdentity),
    /// The account's service-linked role for spot. Others rely on it too, so it is never deleted.
    SpotRole,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Queue {
    pub name: String,
    pub retention_seconds: u32,
    pub delay_seconds: u32,
    pub visibility_seconds: u32,
    pub max_message_bytes: u32,
    /// With SQS's own key. EventBridge cannot write under the KMS key that AWS manages.
    pub encrypted: bool,
    pub policy: Value,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct Rule {
    pub name: String,
    pub pattern: Value,
    pub enabled: bool,
    /// By id.
    pub targets: BTreeMap<String, Target>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Target {
    pub arn: String,
    /// The target gets something other than the event as it is.
    pub rewrites_input: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Role {
    pub name: String,
    pub trust: Value,
    /// ARNs.
    pub managed_policies: BTreeSet<String>,
    /// By name.
    pub inline_policies: BTreeMap<String, Value>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct AccessEntry {
    pub role_arn: String,
    /// `EC2_LINUX` or `EC2_WINDOWS`.
    #[serde(rename = "type")]
    pub kind: String,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PodIdentity {
    pub namespace: String,
    pub service_account: String,
    pub role_arn: String,
}

const SPOT_ROLE: &str = "AWSServiceRoleForEC2Spot";
pub const SPOT_SERVICE: &str = "spot.amazonaws.com";

impl Resource {
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Queue(_) => "queue",
            Self::Rule(_) => "rule",
            Self::Role(_) => "role",
            Self::AccessEntry(_) => "access-entry",
            Self::PodIdentity(_) => "pod-identity",
            Self::SpotRole => "service-linked-role",
        }
    }

    /// Unique among those of its kind.
    pub fn name(&self) -> String {
        match self {
            Self::Queue(Queue { name, .. }) | Self::Rule(Rule { name, .. }) | Self::Role(Role { name, .. }) => {
                name.clone()
            }
            Self::AccessEntry(entry) => role_name(&entry.role_arn).to_owned(),
            Self::PodIdentity(identity) => format!("{}/{}", identity.namespace, identity.service_account),
            Self::SpotRole => SPOT_ROLE.to_owned(),
        }
    }

    /// The name of the role that EKS ties this resource to.
    pub(crate) fn role(&self) -> Option<&str> {
        match self {
            Self::AccessEntry(AccessEntry { role_arn, .. }) | Self::PodIdentity(PodIdentity { role_arn, .. }) => {
                Some(role_name(role_arn))
            }
            _ => None,
        }
    }

    pub(crate) fn is_same_as(&self, other: &Self) -> bool {
        self.kind() == other.kind() && self.name() == other.name()
    }
}

fn role_name(arn: &str) -> &str {
    arn.rsplit('/').next().unwrap_or(arn)
}
