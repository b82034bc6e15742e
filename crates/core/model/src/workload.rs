//! Workloads, and the PodDisruptionBudgets and CapacityBuffers that refer to them.

use std::sync::Arc;

use crate::{Conditions, Limits, Owner, PodSpec, Selector};

/// A Deployment, ReplicaSet, StatefulSet or Job.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Workload {
    pub kind: String,
    pub namespace: String,
    pub name: String,
    pub owner: Option<Owner>,
    pub replicas: u32,
    pub template: Arc<PodSpec>,
    /// Whether pods of an older revision are still being replaced.
    pub rolling_out: bool,
    /// Whether a restart would make each new pod Ready before it takes an old one away.
    pub surges: bool,
}

/// A limit on how many of the selected pods may be evicted at once.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct PodDisruptionBudget {
    pub namespace: String,
    pub name: String,
    pub selector: Selector,
    pub min_available: Option<crate::IntOrPercent>,
    pub max_unavailable: Option<crate::IntOrPercent>,
    /// Whether its `unhealthyPodEvictionPolicy` is `AlwaysAllow`.
    pub always_allow_unhealthy: bool,
    /// The value of `status.disruptionsAllowed`.
    pub disruptions_allowed: u32,
    /// Whether a field could not be read, and was left out.
    pub partly_read: bool,
}

/// Spare room that is kept for pods that do not exist yet.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct CapacityBuffer {
    pub namespace: String,
    pub name: String,
    pub generation: i64,
    /// The PodTemplate or workload, in the buffer's namespace, whose pods the room is for.
    pub source: Owner,
    pub replicas: Option<u32>,
    pub percentage: Option<u32>,
    pub limits: Limits,
    pub status: BufferStatus,
}

/// A CapacityBuffer's `status`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct BufferStatus {
    pub replicas: Option<u32>,
    pub conditions: Conditions,
}
