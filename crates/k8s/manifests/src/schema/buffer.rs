//! The schema of a CapacityBuffer.

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Condition, Quantities, rules};

/// The only strategy that Joiner acts on.
pub const ACTIVE_CAPACITY: &str = "buffer.x-k8s.io/active-capacity";

/// Room to keep for pods that do not exist yet.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = rules(&[
    ("!(has(self.podTemplateRef) && has(self.scalableRef))", "podTemplateRef and scalableRef exclude each other"),
    ("has(self.replicas) || has(self.limits) || !has(self.podTemplateRef)", "podTemplateRef needs replicas or limits"),
])))]
pub struct BufferSpec {
    /// How the room is kept. The default keeps running nodes.
    #[schemars(extend("default" = ACTIVE_CAPACITY))]
    pub provisioning_strategy: Option<String>,
    /// A PodTemplate of this namespace that gives the pods' shape.
    pub pod_template_ref: Option<TemplateRef>,
    /// A workload of this namespace that gives the pods' shape.
    pub scalable_ref: Option<ScalableRef>,
    /// How many pods to keep room for.
    pub replicas: Option<u32>,
    /// The same as a percentage of the workload's replicas, rounded up. The larger of the two counts.
    pub percentage: Option<u32>,
    /// Caps on the requests of these pods together.
    pub limits: Option<Quantities>,
}

/// A reference to a PodTemplate.
#[derive(Debug, Deserialize, JsonSchema)]
#[schemars(description = "")]
pub struct TemplateRef {
    /// The PodTemplate's name.
    #[schemars(length(min = 1))]
    pub name: String,
}

/// A reference to a workload.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(description = "")]
pub struct ScalableRef {
    /// Such as apps.
    pub api_group: Option<String>,
    /// Such as Deployment.
    #[schemars(length(min = 1))]
    pub kind: String,
    /// The workload's name.
    #[schemars(length(min = 1))]
    pub name: String,
}

/// The room that is being kept.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BufferStatus {
    /// The PodTemplate in use.
    pub pod_template_ref: Option<TemplateRef>,
    /// That PodTemplate's generation.
    pub pod_template_generation: Option<i64>,
    /// For how many pods.
    pub replicas: Option<u32>,
    /// The strategy in use.
    pub provisioning_strategy: Option<String>,
    /// ReadyForProvisioning and Provisioning.
    pub conditions: Option<Vec<Condition>>,
}
