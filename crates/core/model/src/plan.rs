//! The planner's answer to a snapshot.

use std::sync::Arc;

use crate::{Labels, Offering, Pod, Resources};

/// Each pending pod of the snapshot is in it exactly once.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Plan {
    pub nodes: Vec<PlannedNode>,
    pub placements: Vec<Placement>,
    pub unplaced: Vec<Unplaced>,
    /// USD an hour. No legal plan that places the same pods has a lower [`Plan::hourly_cost`].
    pub lower_bound: f64,
    pub warnings: Vec<String>,
}

impl Plan {
    /// The sum of the new instances' prices.
    pub fn hourly_cost(&self) -> f64 {
        self.nodes.iter().fold(0.0, |sum, node| sum + node.offering.price)
    }
}

/// A node to buy.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct PlannedNode {
    /// `<pool>-<n>`, counting from 1 and passing over the names of hosts.
    pub name: String,
    pub pool: String,
    pub instance_type: String,
    pub offering: Offering,
    /// The types to list on its NodeClaim, best first, so `instance_type` leads. In this zone and capacity type,
    /// the plan stays legal whichever of them EC2 gives.
    pub alternatives: Vec<String>,
    /// The value picked for each label that the pool's requirements leave open and the machine does not decide.
    pub chosen_labels: Labels,
    /// Its alternatives fall short of the pool's `minValues`, which the `BestEffort` policy allows.
    pub min_values_relaxed: bool,
    pub allocatable: Resources,
    /// Of its pods and its DaemonSets together.
    pub requests: Resources,
    pub extras: CostAdjustments,
    pub pods: Vec<Arc<Pod>>,
}

/// What a node costs or saves beside its price, in USD an hour.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct CostAdjustments {
    /// The pool's own cost for each node.
    pub node_cost: f64,
    pub burst_surcharge: f64,
    /// The part of the price that a Savings Plan or Reserved Instance has paid.
    pub committed: f64,
}

impl CostAdjustments {
    pub fn net(&self) -> f64 {
        self.node_cost + self.burst_surcharge - self.committed
    }
}

/// Pods that fit a host of the snapshot.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Placement {
    pub state_node: String,
    pub pods: Vec<Arc<Pod>>,
}

/// Pods of one workload that have no node, for one reason.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Unplaced {
    pub pods: Vec<Arc<Pod>>,
    pub reason: String,
}
