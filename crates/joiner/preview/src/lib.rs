//! The answers of `joiner explain`, `joiner diff` and `joiner migrate check`.
//!
//! Each builds an index of the cluster and asks the engine's own logic, so a preview agrees with
//! what the controller would do. Nothing here does I/O.

mod demand;
pub mod diff;
pub mod migrate;
mod node;
mod pod;
mod static_nodes;

use joiner_model::{Plan, PlannedNode, Pod};
use serde::Serialize;

pub use demand::ClusterDemand;
pub use node::{DisruptionState, NodeReport, explain_node};
pub use pod::{PodReport, PodState, explain_pod};

/// The node that a plan puts a pod on.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PlannedPlacement {
    pub pod: String,
    /// The name of an existing node, of a NodeClaim that is starting, or that the plan gives a new
    /// node.
    pub node: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub new: Option<NewNode>,
}

/// A node that would have to be launched.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NewNode {
    pub node_pool: String,
    pub instance_type: String,
    pub zone: String,
    pub capacity_type: &'static str,
    pub hourly_cost: f64,
}

impl NewNode {
    fn of(node: &PlannedNode) -> Self {
        Self {
            node_pool: node.pool.clone(),
            instance_type: node.instance_type.clone(),
            zone: node.offering.zone.clone(),
            capacity_type: node.offering.capacity_type.as_str(),
            hourly_cost: node.offering.price,
        }
    }
}

impl PlannedPlacement {
    /// Describes the node in words: its name, or for a new node what would be launched.
    pub fn place(&self) -> String {
        let Some(NewNode {
            node_pool,
            instance_type,
            zone,
            capacity_type,
            hourly_cost,
        }) = &self.new
        else {
            return self.node.clone();
        };
        format!(
            "a new {capacity_type} {instance_type} of pool {node_pool} in {zone} \
             (${hourly_cost:.4} an hour)"
        )
    }
}

/// Returns where a plan puts the pods that `pick` accepts, sorted by pod name.
fn destinations(plan: &Plan, pick: impl Fn(&Pod) -> bool) -> Vec<PlannedPlacement> {
    let on_state_nodes = plan
        .placements
        .iter()
        .map(|placement| (&placement.state_node, None, &placement.pods));
    let on_new = plan
        .nodes
        .iter()
        .map(|node| (&node.name, Some(node), &node.pods));
    let mut found = Vec::new();
    for (name, new, pods) in on_state_nodes.chain(on_new) {
        let picked = pods.iter().filter(|pod| pick(pod));
        found.extend(picked.map(|pod| PlannedPlacement {
            pod: pod.id(),
            node: name.clone(),
            new: new.map(NewNode::of),
        }));
    }
    found.sort_by(|a, b| a.pod.cmp(&b.pod));
    found
}
