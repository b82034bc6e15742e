//! Karpenter's NodeClaim, cut down to what decisions need.

use jiff::Timestamp;

use crate::{Conditions, Labels, NodeTemplate, Resources, keys};

/// A request for one instance, which then stands for that instance until it is terminated.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct NodeClaim {
    pub name: String,
    pub uid: String,
    pub resource_version: String,
    pub generation: i64,
    pub labels: Labels,
    pub annotations: Labels,
    pub created: Timestamp,
    pub deleted: Option<Timestamp>,
    /// Whether it carries the termination finalizer.
    pub finalizer: bool,
    pub other_finalizers: Vec<String>,
    /// The uid of the NodePool that owns it.
    pub pool_uid: Option<String>,
    /// The spec. The template's labels and annotations are empty, because a NodeClaim has them in
    /// its own metadata.
    pub template: NodeTemplate,
    pub requests: Resources,
    pub status: ClaimStatus,
    /// Whether a field could not be read, and was left out.
    pub partly_read: bool,
}

impl NodeClaim {
    pub fn pool(&self) -> Option<&str> {
        self.labels.get(keys::NODE_POOL).map(String::as_str)
    }
}

/// A NodeClaim's `status`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ClaimStatus {
    pub node_name: Option<String>,
    pub provider_id: Option<String>,
    pub image_id: Option<String>,
    pub capacity: Resources,
    pub allocatable: Resources,
    pub last_pod_event: Option<Timestamp>,
    pub conditions: Conditions,
}
