//! Workloads, and the budgets and buffers that refer to them.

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
    /// Pods of an older revision are still being replaced.
    pub rolling_out: bool,
    /// A restart would make each new pod Ready before it takes an old one away.
    pub surges: bool,
}

/// A PodDisruptionBudget.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct PodDisruptionBudget {
    pub namespace: String,
    pub name: String,
    pub selector: Selector,
    pub min_available: Option<crate::IntOrPercent>,
    pub max_unavailable: Option<crate::IntOrPercent>,
    /// `unhealthyPodEvictionPolicy: AlwaysAllow`.
    pub always_allow_unhealthy: bool,
    /// From its status.
    pub disruptions_allowed: u32,
}

/// Spare room, kept for pods that do not exist yet.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct CapacityBuffer {
    pub namespace: String,
    pub name: String,
    pub generation: i64,
    /// A `PodTemplate` or a workload, in the buffer's namespace.
    pub source: Owner,
    pub replicas: Option<u32>,
    pub percentage: Option<u32>,
    pub limits: Limits,
    pub status: BufferStatus,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct BufferStatus {
    pub replicas: Option<u32>,
    pub conditions: Conditions,
}
