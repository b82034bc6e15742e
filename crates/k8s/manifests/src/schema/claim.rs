//! The schema of a NodeClaim.

use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    Condition, DURATION, DURATION_OR_NEVER, QUALIFIED_NAME, Quantities, Requirements, Time, rules,
};

pub const DEFAULT_EXPIRY: &str = "720h";

/// The node to launch.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClaimSpec {
    /// The node class that says how the machine is set up.
    #[schemars(required)]
    pub node_class_ref: Option<ClassRef>,
    /// What the machine must be, as conditions on its labels.
    #[schemars(required)]
    pub requirements: Option<Requirements>,
    /// What it must have room for.
    pub resources: Option<ClaimResources>,
    /// Taints that the node keeps.
    pub taints: Option<Vec<Taint>>,
    /// Taints that an agent removes once the node is fit for use. Pods need not tolerate them.
    pub startup_taints: Option<Vec<Taint>>,
    /// The age at which the node is replaced, or Never.
    #[schemars(pattern(DURATION_OR_NEVER), extend("default" = DEFAULT_EXPIRY))]
    pub expire_after: Option<String>,
    /// The longest that a drain may take, after which pods are deleted whatever protects them. Unset is no limit.
    #[schemars(pattern(DURATION))]
    pub termination_grace_period: Option<String>,
}

/// A reference to a node class.
#[derive(Debug, Deserialize, JsonSchema)]
#[schemars(description = "")]
pub struct ClassRef {
    /// Its API group: karpenter.k8s.aws.
    #[schemars(required, pattern("^[^/]+$"))]
    pub group: Option<String>,
    /// Its kind: EC2NodeClass.
    #[schemars(required, length(min = 1))]
    pub kind: Option<String>,
    /// Its name.
    #[schemars(required, length(min = 1))]
    pub name: Option<String>,
}

/// The resources that a NodeClaim asks for.
#[derive(Debug, Deserialize, JsonSchema)]
#[schemars(description = "")]
pub struct ClaimResources {
    /// The requests of its planned pods and its DaemonSets together.
    pub requests: Option<Quantities>,
}

/// A taint of a NodeClaim or a NodePool.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(description = "")]
pub struct Taint {
    /// What a toleration names.
    #[schemars(pattern(QUALIFIED_NAME))]
    pub key: String,
    /// What a toleration with the operator Equal must match.
    #[schemars(pattern(QUALIFIED_NAME))]
    pub value: Option<String>,
    /// What happens to pods that do not tolerate it.
    #[schemars(extend("enum" = ["NoSchedule", "PreferNoSchedule", "NoExecute"]))]
    pub effect: String,
    /// When it was put on the node.
    pub time_added: Option<Time>,
}

/// What has become of the claim.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClaimStatus {
    /// The Node, once it has registered.
    pub node_name: Option<String>,
    /// The instance, as aws:///ZONE/ID.
    #[serde(rename = "providerID")]
    pub provider_id: Option<String>,
    /// The image that it booted.
    #[serde(rename = "imageID")]
    pub image_id: Option<String>,
    /// The resources that the machine is expected to have.
    pub capacity: Option<Quantities>,
    /// The part of them that pods can use.
    pub allocatable: Option<Quantities>,
    /// When a pod last came to the node or left it.
    pub last_pod_event_time: Option<Time>,
    /// Launched, Registered and Initialized make it Ready. Others say why it may be disrupted, and how far that is.
    pub conditions: Option<Vec<Condition>>,
}

pub(super) fn immutable_claim() -> serde_json::Value {
    rules(&[("self == oldSelf", "a NodeClaim's spec cannot be changed")])
}
