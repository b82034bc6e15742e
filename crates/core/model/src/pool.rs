//! Karpenter's NodePool and NodeOverlay, cut down to what decisions need.

use jiff::{SignedDuration, Timestamp};

use crate::{
    Conditions, Disruption, Labels, Limits, PoolSettings, Requirement, Resources, Selector, Taint,
};

/// The rules for a group of nodes: what may be launched, how much of it, and when it may be
/// disrupted.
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
    /// Only a static NodePool has this fixed number of nodes.
    pub replicas: Option<u64>,
    pub settings: PoolSettings,
    pub status: PoolStatus,
}

/// What a NodePool hands down to each of its NodeClaims.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct NodeTemplate {
    pub labels: Labels,
    pub annotations: Labels,
    /// The name of the EC2NodeClass.
    pub node_class: String,
    /// Their keys are [`crate::keys::canonical`].
    pub requirements: Vec<Requirement>,
    pub taints: Vec<Taint>,
    pub startup_taints: Vec<Taint>,
    pub expire_after: Period,
    pub termination_grace_period: Period,
}

/// A duration with the user's spelling of it, which is written back unchanged.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Period {
    /// This is `None` when the duration is unset or `Never`.
    pub length: Option<SignedDuration>,
    /// This is empty when the duration is unset.
    pub text: String,
}

/// A NodePool's `status`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct PoolStatus {
    pub resources: Resources,
    pub nodes: i64,
    pub node_class_observed_generation: i64,
    pub conditions: Conditions,
}

/// A correction to the price or capacity of the instance types that it selects.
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

/// A NodeOverlay's `price` or `priceAdjustment`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum PriceChange {
    Set(f64),
    Add(f64),
    Percent(f64),
}
