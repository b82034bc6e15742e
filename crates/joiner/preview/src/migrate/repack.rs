//! Estimates what consolidation would save once every NodePool lets Joiner repack the nodes that
//! Karpenter launched.
//!
//! Disruption budgets only set the pace, so they are ignored.

use std::collections::BTreeSet;
use std::sync::Arc;

use joiner_engine::disruption::{buffer_pods, disruption_statuses};
use joiner_engine::{Index, VerifiedPlan};
use joiner_model::{
    NodePhase, Object, PlannedNode, SignedDuration, Snapshot, StateNode, Timestamp,
};
use joiner_planner::consolidate::{
    ChurnPenalties, NodeRemoval, RemovalBudgets, RemovalSimulator, SearchCache, consolidate,
    remove_empty, reserve_for_pending,
};
use serde::Serialize;

/// Each consolidation pass does a bounded amount of work, so this limit bounds the whole estimate.
const MAX_PASSES: usize = 40;

/// What consolidating the existing nodes would save, and how much it would disrupt.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RepackEstimate {
    /// The number of nodes that NodePools have now.
    pub nodes: usize,
    /// Their price, in USD an hour.
    pub hourly_cost: f64,
    pub hourly_saving: f64,
    pub removed_nodes: Vec<String>,
    pub launched_nodes: usize,
    pub evicted_pods: BTreeSet<String>,
    /// The nodes that may not be consolidated.
    pub blocked_nodes: Vec<BlockedNode>,
    /// Whether the search finished. If it did not, more could be saved.
    pub complete: bool,
}

/// A node that may not be consolidated, and why.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct BlockedNode {
    pub node: String,
    pub reason: String,
}

/// Makes every NodePool consolidate its adopted nodes, without waiting for `consolidateAfter`.
pub(super) fn opt_in(records: &mut [Object]) {
    for record in records {
        if let Object::NodePool(pool) = record {
            let pool = Arc::make_mut(pool);
            pool.settings.disruption.consolidate_adopted = true;
            pool.disruption.consolidate_after = pool
                .disruption
                .consolidate_after
                .map(|_| SignedDuration::ZERO);
        }
    }
}

/// Runs consolidation on a snapshot until it finds nothing more. Returns `None` if no NodePool has
/// a node.
pub(super) fn estimate(index: &Index, now: Timestamp) -> Option<RepackEstimate> {
    let mut repack = RepackEstimate::default();
    let mut candidates = Vec::new();
    for status in disruption_statuses(index, now) {
        let Some(node) = index.node_of(&status.claim).map(|node| node.name.clone()) else {
            continue;
        };
        match status.blocker {
            Some(blocker) => repack.blocked_nodes.push(BlockedNode {
                node,
                reason: blocker.to_string(),
            }),
            None => candidates.push(node),
        }
    }
    let mut snapshot = index.snapshot();
    let in_pools: Vec<_> = snapshot
        .state_nodes
        .iter()
        .filter(|state_node| state_node.pool.is_some() && state_node.state != NodePhase::Leaving)
        .collect();
    repack.nodes = in_pools.len();
    repack.hourly_cost = in_pools
        .iter()
        .filter_map(|state_node| state_node.price)
        .fold(0.0, |sum, price| sum + price);
    snapshot.pending.retain(|pod| !pod.spec.gated);
    snapshot.pending.extend(buffer_pods(index));
    reserve_for_pending(&mut snapshot, VerifiedPlan::for_removals());

    let budgets: RemovalBudgets = index
        .pools()
        .map(|pool| (pool.name.clone(), u32::MAX))
        .collect();
    let churn_penalties = ChurnPenalties::new();
    let mut memory = SearchCache::default();
    for _ in 0..MAX_PASSES {
        let simulator =
            RemovalSimulator::new(&snapshot, VerifiedPlan::for_removals(), &churn_penalties);
        let mut finding = remove_empty(&simulator, &candidates, &budgets);
        if finding.found.is_none() {
            finding = consolidate(&simulator, &candidates, &budgets, &mut memory);
        }
        repack.complete = finding.found.is_none() && !finding.unfinished;
        if repack.complete {
            break;
        }
        if let Some(found) = finding.found {
            candidates.retain(|node| !found.removed.contains(node));
            repack.carry_out(index, &mut snapshot, found);
        }
    }
    if repack.nodes > 0 { Some(repack) } else { None }
}

impl RepackEstimate {
    fn carry_out(&mut self, index: &Index, snapshot: &mut Snapshot, found: NodeRemoval) {
        let (gone, kept): (Vec<_>, _) = std::mem::take(&mut snapshot.state_nodes)
            .into_iter()
            .partition(|state_node| found.removed.contains(&state_node.name));
        snapshot.state_nodes = kept;
        let evicted = gone
            .iter()
            .flat_map(|state_node| index.pods_on(&state_node.name))
            .filter(|pod| pod.is_movable());
        self.evicted_pods.extend(evicted.map(|pod| pod.id()));
        for placement in found.plan.placements {
            if let Some(state_node) = snapshot
                .state_nodes
                .iter_mut()
                .find(|state_node| state_node.name == placement.state_node)
            {
                Arc::make_mut(state_node).pods.extend(placement.pods);
            }
        }
        self.launched_nodes += found.plan.nodes.len();
        for node in found.plan.nodes {
            let state_node = launched(snapshot, node);
            snapshot.state_nodes.push(Arc::new(state_node));
        }
        self.hourly_saving += found.saving;
        self.removed_nodes.extend(found.removed);
    }
}

/// Returns a replacement node for the snapshot. It counts for limits and topology spread, but takes
/// no more pods.
fn launched(snapshot: &Snapshot, node: PlannedNode) -> StateNode {
    let supply = snapshot
        .pools
        .iter()
        .find(|supply| supply.pool.name == node.pool);
    let instance_type = supply.and_then(|supply| {
        supply
            .types
            .iter()
            .find(|instance_type| instance_type.name == node.instance_type)
    });
    let labels = supply
        .zip(instance_type)
        .map(|(supply, instance_type)| node.labels(&supply.pool, instance_type))
        .unwrap_or_default();
    StateNode {
        labels,
        state: NodePhase::Closed,
        capacity: instance_type
            .map(|instance_type| instance_type.capacity.clone())
            .unwrap_or_default(),
        allocatable: node.allocatable,
        price: Some(node.offering.price),
        pods: node.pods,
        pool: Some(node.pool),
        name: node.name,
        ..StateNode::default()
    }
}

#[cfg(test)]
mod tests {
    use joiner_model::{InstanceType, NodePool, NodeTemplate, Offering, PoolSupply, keys};

    use super::*;

    #[test]
    fn a_launched_node_counts_for_spreads_over_its_zone_id_and_node_class() {
        let template = NodeTemplate {
            node_class: "private".to_owned(),
            ..NodeTemplate::default()
        };
        let pool = Arc::new(NodePool {
            template,
            ..NodePool::default()
        });
        let supply = PoolSupply {
            pool,
            types: Arc::new(vec![InstanceType::default()]),
            blocked: None,
        };
        let snapshot = Snapshot {
            pools: vec![supply],
            ..Snapshot::default()
        };
        let offering = Offering {
            zone_id: Some("use1-az1".to_owned()),
            ..Offering::default()
        };
        let labels = launched(
            &snapshot,
            PlannedNode {
                offering,
                ..PlannedNode::default()
            },
        )
        .labels;
        assert_eq!(labels[keys::ZONE_ID], "use1-az1");
        assert_eq!(labels[keys::NODE_CLASS], "private");
    }
}
