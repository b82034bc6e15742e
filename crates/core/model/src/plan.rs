//! The planner's answer to a snapshot.

use std::sync::Arc;

use crate::{Labels, Offering, PlanWarning, Pod, Resources};

/// The nodes to launch, and where each pod goes. Each pending pod of the snapshot is in it exactly
/// once.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Plan {
    pub nodes: Vec<PlannedNode>,
    pub placements: Vec<Placement>,
    pub unplaced: Vec<Unplaced>,
    /// No legal plan that places the same pods has a [`Plan::hourly_cost`] below this, in USD an
    /// hour.
    pub lower_bound: f64,
    /// How much of the cost, in USD an hour, is for keeping the pools' [`crate::SpotShares`].
    pub spot_shares_cost: f64,
    pub warnings: Vec<PlanWarning>,
}

impl Plan {
    /// Lists the pods that get a node, whether it is new or not.
    pub fn placed_pods(&self) -> impl Iterator<Item = &Arc<Pod>> {
        let on_new_nodes = self.nodes.iter().flat_map(|node| &node.pods);
        on_new_nodes.chain(self.placements.iter().flat_map(|placement| &placement.pods))
    }

    /// Returns the sum of the new instances' prices.
    pub fn hourly_cost(&self) -> f64 {
        self.nodes
            .iter()
            .fold(0.0, |sum, node| sum + node.offering.price)
    }
}

/// A node to launch, with the pods that it is for.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct PlannedNode {
    /// The name is `<pool>-<n>`, where `n` counts from 1 and skips the names of existing nodes.
    pub name: String,
    pub pool: String,
    pub instance_type: String,
    pub offering: Offering,
    /// The instance types to list on its NodeClaim, best first, so `instance_type` leads. In this
    /// zone and capacity type, the plan stays legal whichever of them EC2 launches.
    pub alternatives: Vec<String>,
    /// The other zones in which it may be launched if its own has no capacity. Only a spot node whose
    /// pods do not mind the zone has any.
    pub fallback_zones: Vec<String>,
    /// For a spot node, the prices of the 15 cheapest types that hold its pods, listed or not.
    pub spot_prices: Vec<f64>,
    /// The value picked for each label that the NodePool's requirements leave open and the instance
    /// does not decide.
    pub chosen_labels: Labels,
    /// Whether its alternatives fall short of the NodePool's `minValues`, which the `BestEffort`
    /// policy allows.
    pub min_values_relaxed: bool,
    pub allocatable: Resources,
    /// The requests of its pods and its DaemonSets together.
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

/// Pods that fit on a node that the snapshot already has.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Placement {
    pub state_node: String,
    pub pods: Vec<Arc<Pod>>,
}

/// Pods of one workload that get no node, all for the same reason.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Unplaced {
    pub pods: Vec<Arc<Pod>>,
    pub reason: String,
}
