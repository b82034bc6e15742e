//! What removing nodes saves, and the minimum saving that makes their evictions worthwhile.

use std::collections::BTreeSet;

use joiner_model::{ConsolidationPolicy, NodePool, PlannedNode, Pod, Snapshot, StateNode, keys};

use super::simulate::{RemovalSimulator, label, pool_nodes};
use crate::place::CommitmentBalances;

/// Under the `Balanced` policy, evicting a share of a pool's pods must save at least this multiple
/// of that share of its cost.
const BALANCE: f64 = 0.5;

impl RemovalSimulator<'_> {
    /// Returns what a node costs in USD an hour, before commitments.
    pub(super) fn cost(&self, state_node: &StateNode) -> f64 {
        let extras = self.facts(state_node).map_or(0.0, |facts| {
            let burst =
                label(state_node, keys::INSTANCE_TYPE).and_then(|name| facts.bursts.get(name));
            let requested = || {
                state_node
                    .pods
                    .iter()
                    .fold(0, |sum: i64, pod| sum.saturating_add(pod.spec.requests.cpu))
            };
            facts.pool.settings.node_cost + burst.map_or(0.0, |burst| burst.cost(requested()))
        });
        state_node.price.unwrap_or(0.0) + extras
    }

    /// Returns what replacing `set` by `bought` saves in USD an hour, after commitments.
    pub(super) fn saving(&self, set: &[&StateNode], bought: &[PlannedNode]) -> f64 {
        let before: f64 = set.iter().map(|state_node| self.cost(state_node)).sum();
        let after: f64 = bought
            .iter()
            .map(|node| node.offering.price + node.extras.node_cost + node.extras.burst_surcharge)
            .sum();
        let commitments = &self.snapshot.settings.commitments;
        if commitments.is_empty() {
            return before - after;
        }
        let gone: BTreeSet<_> = set.iter().map(|state_node| &state_node.name).collect();
        let state_nodes = || {
            self.snapshot
                .state_nodes
                .iter()
                .map(|state_node| &**state_node)
        };
        let covered_before =
            CommitmentBalances::unspent(commitments).pay_state_nodes(state_nodes());
        let mut balances = CommitmentBalances::unspent(commitments);
        let covered_after = balances
            .pay_state_nodes(state_nodes().filter(|state_node| !gone.contains(&state_node.name)))
            + bought
                .iter()
                .map(|node| balances.pay(&node.instance_type, &node.offering))
                .sum::<f64>();
        (before - covered_before) - (after - covered_after)
    }

    /// Returns the least that removing a node must save. It is the highest of the pool's minimum
    /// for each pod, its minimum share of the node's cost, and what the `Balanced` policy asks.
    pub(super) fn min_saving(&self, state_node: &StateNode) -> f64 {
        let Some(facts) = self.facts(state_node) else {
            return 0.0;
        };
        let settings = &facts.pool.settings.disruption;
        let mut weight = 0.0;
        let mut penalized_weight = 0.0;
        for pod in self.pods(state_node) {
            let owner = if self.churn_penalties.is_empty() {
                None
            } else {
                pod.owner.as_ref()
            };
            let penalty = owner.and_then(|owner| {
                self.churn_penalties
                    .get(&(pod.namespace.clone(), owner.name.clone()))
            });
            weight += eviction_weight(pod);
            penalized_weight += eviction_weight(pod) * penalty.unwrap_or(&1.0);
        }
        (settings.min_saving_per_pod * penalized_weight)
            .max(settings.min_saving_share * self.cost(state_node))
            .max(BALANCE * facts.cost_per_weight * weight)
    }
}

/// Returns the disruption cost of evicting a pod, which is 1 for an ordinary pod. Its priority and
/// deletion cost count on Karpenter's scale.
fn eviction_weight(pod: &Pod) -> f64 {
    let raised = f64::from(pod.spec.deletion_cost) / f64::from(1 << 27)
        + f64::from(pod.spec.priority) / f64::from(1 << 25);
    (1.0 + raised).clamp(0.1, 10.0)
}

pub(super) fn cost_per_weight(snapshot: &Snapshot, pool: &NodePool) -> f64 {
    if pool.disruption.policy != ConsolidationPolicy::Balanced {
        return 0.0;
    }
    let cost: f64 = pool_nodes(snapshot, pool)
        .filter_map(|state_node| state_node.price)
        .sum();
    let pods = pool_nodes(snapshot, pool)
        .flat_map(|state_node| &state_node.pods)
        .filter(|pod| pod.is_movable());
    cost / pods.map(|pod| eviction_weight(pod)).sum::<f64>().max(1.0)
}
