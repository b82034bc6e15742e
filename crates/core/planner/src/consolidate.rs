//! Consolidation and replacement: which nodes can be removed, with their pods packed onto the other
//! nodes and onto new ones.
//!
//! As in Karpenter, each removal is judged by simulating the scheduling of its pods. Unlike there,
//! several nodes may be replaced by several. Simulations are expensive, so nodes are ranked by how
//! much of their price their pods use, sets that failed are remembered, and a pass ends after a
//! fixed amount of work.

mod followers;
mod keep_reason;
mod replicas;
mod resource_prices;
mod safeguards;
mod savings;
mod screen;
mod search;
mod search_cache;
mod shortlist;
mod simulate;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use joiner_model::{NodePhase, Plan, Pod, Snapshot, StateNode};

pub use followers::may_follow;
pub use keep_reason::KeepReason;
pub use search::consolidate;
pub use search_cache::SearchCache;
pub use simulate::RemovalSimulator;

use crate::capacity_mix::NodeCapacity;

/// How many sets of nodes one call of [`replace`] tries before it gives up.
const REPLACEMENT_ROUNDS: usize = 8;

/// Nodes to remove, and where their pods go.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct NodeRemoval {
    /// The names of the nodes, with the least used first.
    pub removed: Vec<String>,
    /// The plan for their pods, on the snapshot that [`without`] gives for those nodes.
    pub plan: Plan,
    /// The saving in USD an hour, which counts node costs, burst surcharges and commitments.
    pub saving: f64,
    /// The least that the removal must save to be worth its evictions.
    pub min_saving: f64,
}

/// The result of one pass over the candidates.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct SearchResult {
    pub found: Option<NodeRemoval>,
    /// Why each node stays that was tried alone, or that made a larger set fail.
    pub refused: BTreeMap<String, KeepReason>,
    /// The pass ran out of work, so another pass may find more although nothing has changed.
    pub unfinished: bool,
}

/// How many nodes of each pool one removal may take, by the pools' disruption budgets. A pool that
/// is not listed allows none.
pub type RemovalBudgets = BTreeMap<String, u32>;

/// By namespace and owner name, how many times more than usual it costs to evict a workload's pods.
/// The caller raises it for workloads that were moved recently.
pub type ChurnPenalties = BTreeMap<(String, String), f64>;

/// How the pods of removed nodes are planned.
#[derive(Clone, Copy)]
pub struct RemovalOptions<'a> {
    pub pack: fn(&Snapshot) -> Plan,
    /// This makes a legal plan of the packer's. Every plan that is returned has been through it,
    /// but not the many with which a search only compares sets of nodes.
    pub verify: &'a dyn Fn(&Snapshot, Plan) -> Plan,
    /// The most nodes that one consolidation may buy.
    pub max_new_nodes: usize,
}

impl RemovalOptions<'_> {
    fn plan(&self, snapshot: &Snapshot) -> Plan {
        (self.verify)(snapshot, (self.pack)(snapshot))
    }
}

impl Default for RemovalOptions<'_> {
    /// These options take the packer's plans on trust.
    fn default() -> Self {
        Self {
            pack: crate::plan,
            verify: &|_, plan| plan,
            max_new_nodes: usize::MAX,
        }
    }
}

/// Returns whether a removal must find room for this pod. A pod below the priority cutoff has to
/// take whatever room is left.
pub fn needs_room(snapshot: &Snapshot, pod: &Pod) -> bool {
    pod.is_movable() && !snapshot.settings.is_below_cutoff(&pod.spec)
}

/// Returns the cluster with these nodes leaving, and with their pods as the only pending ones.
pub fn without(snapshot: &Snapshot, removed: &[String]) -> Snapshot {
    let removed: BTreeSet<_> = removed.iter().collect();
    let mut after = Snapshot {
        pending: Vec::new(),
        ..snapshot.clone()
    };
    for state_node in after
        .state_nodes
        .iter_mut()
        .filter(|state_node| removed.contains(&state_node.name))
    {
        let state_node = Arc::make_mut(state_node);
        state_node.state = NodePhase::Leaving;
        after.pending.extend(
            std::mem::take(&mut state_node.pods)
                .into_iter()
                .filter(|pod| needs_room(snapshot, pod)),
        );
    }
    after
}

/// Puts the pending pods on the existing nodes that have room for them, so that no removal counts
/// on that room. Returns the names of those nodes, each with the pods that it got.
pub fn reserve_for_pending(
    snapshot: &mut Snapshot,
    options: RemovalOptions,
) -> BTreeMap<String, Vec<Arc<Pod>>> {
    let mut reserved: BTreeMap<_, Vec<_>> = BTreeMap::new();
    if snapshot.pending.is_empty() {
        return reserved;
    }
    let mut frozen = snapshot.clone();
    frozen
        .pools
        .iter_mut()
        .for_each(|supply| supply.blocked = Some(String::new()));
    for placement in options.plan(&frozen).placements {
        reserved
            .entry(placement.state_node)
            .or_default()
            .extend(placement.pods);
    }
    for state_node in &mut snapshot.state_nodes {
        if let Some(pods) = reserved.get(&state_node.name) {
            Arc::make_mut(state_node).pods.extend(pods.iter().cloned());
        }
    }
    snapshot.pending.clear();
    reserved
}

/// Removes as many of `state_nodes` as the disruption budgets allow, in their order and whatever
/// that costs. Drift uses this.
///
/// Their pods are kept off the rest of `state_nodes` where possible, so that they move only once.
pub fn replace(
    simulator: &RemovalSimulator,
    state_nodes: &[String],
    allowed_disruptions: &RemovalBudgets,
) -> SearchResult {
    let stranding = state_nodes.iter().filter_map(|name| {
        let state_node = simulator.state_node(name)?;
        Some((name.clone(), simulator.stranding.keep_reason(state_node)?))
    });
    let mut result = SearchResult {
        refused: stranding.collect(),
        ..SearchResult::default()
    };
    let to_replace: BTreeSet<_> = state_nodes.iter().map(String::as_str).collect();
    let mut most = usize::MAX;
    for _ in 0..REPLACEMENT_ROUNDS {
        let untried = state_nodes
            .iter()
            .filter(|name| !result.refused.contains_key(*name));
        let mut set = within(
            allowed_disruptions,
            untried.filter_map(|name| simulator.state_node(name)),
        );
        set.truncate(most);
        if set.is_empty() {
            return result;
        }
        match simulator
            .replace(&set, &to_replace)
            .or_else(|_| simulator.replace(&set, &BTreeSet::new()))
        {
            Ok(found) => {
                return SearchResult {
                    found: Some(found),
                    ..result
                };
            }
            // No single node is to blame. A limit may still leave room to replace a few at a time.
            Err(blocking)
                if set.len() > 1 && (blocking.is_empty() || blocking.len() == set.len()) =>
            {
                most = set.len() / 4 + 1
            }
            Err(blocking) => result.refused.extend(blocking),
        }
    }
    SearchResult {
        unfinished: true,
        ..result
    }
}

/// Removes those of `state_nodes` that are empty, as far as the disruption budgets and the pools'
/// on-demand floors allow.
pub fn remove_empty(
    simulator: &RemovalSimulator,
    state_nodes: &[String],
    allowed_disruptions: &RemovalBudgets,
) -> SearchResult {
    let mut result = SearchResult::default();
    let mut mixes = simulator.mixes.clone();
    let mut empty: Vec<_> = state_nodes
        .iter()
        .filter_map(|name| simulator.state_node(name))
        .filter(|state_node| simulator.pods(state_node).next().is_none())
        .collect();
    empty.sort_by(|a, b| simulator.cost(b).total_cmp(&simulator.cost(a)));
    empty.retain(|state_node| {
        let pool = state_node.pool.as_deref();
        let own = NodeCapacity::of_state_node(state_node);
        let Some(mix) = pool.and_then(|pool| mixes.get_mut(pool)) else {
            return true;
        };
        // Spot nodes are not counted out, because a budget may keep them.
        if own.is_spot || !mix.has_spot() {
            return true;
        }
        mix.remove(own);
        let may_go = !mix.is_below_floor();
        if !may_go {
            mix.add(own);
            result
                .refused
                .insert(state_node.name.clone(), KeepReason::OnDemandFloor);
        }
        may_go
    });
    let set = within(allowed_disruptions, empty.into_iter());
    let removed = set
        .iter()
        .map(|state_node| state_node.name.clone())
        .collect();
    if !set.is_empty() {
        result.found = Some(NodeRemoval {
            removed,
            saving: simulator.saving(&set, &[]),
            ..NodeRemoval::default()
        });
    }
    result
}

/// Returns the first of `state_nodes` that the disruption budgets allow.
fn within<'a>(
    allowed_disruptions: &RemovalBudgets,
    state_nodes: impl Iterator<Item = &'a StateNode>,
) -> Vec<&'a StateNode> {
    let mut left = allowed_disruptions.clone();
    let allowed = |state_node: &&StateNode| match state_node
        .pool
        .as_ref()
        .and_then(|pool| left.get_mut(pool))
    {
        Some(allowed) if *allowed > 0 => {
            *allowed -= 1;
            true
        }
        _ => false,
    };
    state_nodes.filter(allowed).collect()
}
