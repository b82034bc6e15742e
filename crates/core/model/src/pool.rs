//! NodePools and NodeOverlays.

use jiff::{SignedDuration, Timestamp};

use crate::{Conditions, Disruption, Labels, Limits, PoolSettings, Requirement, Resources, Selector, Taint};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct NodePool {
    pub name: String,
    pub uid: String,
    pub generation: i64,
    pub annotations: Labels,
    pub deleted: Option<Timestamp>,
    pub template: NodeTemplate,
    pub disruption: Disruption,
    pub limits: Limits,
    pub weight: u32,
    /// Set on a static pool.
    pub replicas: Option<u64>,
    pub settings: PoolSettings,
    pub status: PoolStatus,
}

/// What a pool hands down to each of its claims.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct NodeTemplate {
    pub labels: Labels,
    pub annotations: Labels,
    /// The name of the EC2NodeClass.
    pub node_class: String,
    /// With [`crate::keys::canonical`] keys.
    pub requirements: Vec<Requirement>,
    pub taints: Vec<Taint>,
    pub startup_taints: Vec<Taint>,
    pub expire_after: Period,
    pub termination_grace_period: Period,
}

/// A duration with the user's spelling of it, which is written back unchanged.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Period {
    /// `None` when it is unset or `Never`.
    pub length: Option<SignedDuration>,
    /// Empty when it is unset.
    pub text: String,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct PoolStatus {
    pub resources: Resources,
    pub nodes: i64,
    pub node_class_observed_generation: i64,
    pub conditions: Conditions,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct NodeOverlay {
    pub name: String,
    pub generation: i64,
    pub selector: Selector,
    pub price: Option<PriceChange>,
    pub capacity: Resources,
    pub weight: u32,
    pub conditions: Conditions,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum PriceChange {
    Set(f64),
    Add(f64),
    Percent(f64),
}
