//! The kinds of AWS resource that Joiner manages, each with the fields that it sets and compares.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use serde_json::Value;

/// One AWS resource, either as it should be or as it is.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(untagged)]
pub enum InfraResource {
    Queue(Queue),
    Rule(EventRule),
    Role(IamRole),
    AccessEntry(AccessEntry),
    PodIdentity(PodIdentity),
    /// The account's service-linked role for spot. Others rely on it too, so it is never deleted.
    SpotRole,
}

/// The SQS queue of interruption notices.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Queue {
    pub name: String,
    pub retention_seconds: u32,
    pub delay_seconds: u32,
    pub visibility_seconds: u32,
    pub max_message_bytes: u32,
    /// The queue is encrypted with SQS's own key. EventBridge cannot write to a queue that uses the
    /// AWS managed KMS key.
    pub encrypted: bool,
    pub policy: Value,
}

/// An EventBridge rule that sends one kind of event to the queue.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct EventRule {
    pub name: String,
    pub pattern: Value,
    pub enabled: bool,
    /// The targets, by their ids.
    pub targets: BTreeMap<String, RuleTarget>,
}

/// Where an EventBridge rule sends its events.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RuleTarget {
    pub arn: String,
    /// The target gets something other than the event as it is.
    pub rewrites_input: bool,
}

/// An IAM role, with its trust policy and its permissions.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct IamRole {
    pub name: String,
    pub trust: Value,
    /// The ARNs of the attached policies.
    pub managed_policies: BTreeSet<String>,
    /// The inline policies, by their names.
    pub inline_policies: BTreeMap<String, Value>,
    /// The ARN of the permissions boundary. Where none is wanted, any that the role has stays.
    pub permissions_boundary: Option<String>,
}

/// An EKS access entry, which lets a role's instances join as nodes.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct AccessEntry {
    pub role_arn: String,
    /// The type is `EC2_LINUX` or `EC2_WINDOWS`.
    #[serde(rename = "type")]
    pub kind: String,
}

/// An EKS Pod Identity association, which gives a ServiceAccount a role.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PodIdentity {
    pub namespace: String,
    pub service_account: String,
    pub role_arn: String,
}

const SPOT_ROLE: &str = "AWSServiceRoleForEC2Spot";
pub const SPOT_SERVICE: &str = "spot.amazonaws.com";

impl InfraResource {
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

    /// Returns a name that is unique among the resources of this kind.
    pub fn name(&self) -> String {
        match self {
            Self::Queue(Queue { name, .. })
            | Self::Rule(EventRule { name, .. })
            | Self::Role(IamRole { name, .. }) => name.clone(),
            Self::AccessEntry(entry) => role_name(&entry.role_arn).to_owned(),
            Self::PodIdentity(identity) => {
                format!("{}/{}", identity.namespace, identity.service_account)
            }
            Self::SpotRole => SPOT_ROLE.to_owned(),
        }
    }

    /// Returns the name of the role that EKS ties this resource to.
    pub(crate) fn role(&self) -> Option<&str> {
        match self {
            Self::AccessEntry(AccessEntry { role_arn, .. })
            | Self::PodIdentity(PodIdentity { role_arn, .. }) => Some(role_name(role_arn)),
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
