//! Moves: some hosts go, and their pods are packed into the room on the others and onto new nodes.
//!
//! Every move is judged by a real plan for its pods. Plans are dear, so hosts are ranked by how much of their price
//! their pods use, sets that failed are remembered, and a pass ends after a fixed amount of work.

mod memory;
mod search;
mod shortlist;
mod trial;
mod worth;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use joiner_model::{NodePhase, Plan, Pod, Snapshot, StateNode};

pub use memory::Memory;
pub use search::consolidate;
pub use trial::{Judge, Refusal};

/// How many hosts are tried for each one that a replacement may take.
const REPLACEMENT_ROUNDS: usize = 8;

/// Hosts to remove, and where their pods go.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Move {
    /// The least used first.
    pub removed: Vec<String>,
    /// For [`without`] those hosts.
    pub plan: Plan,
    /// USD an hour, with node costs, surcharges and commitments.
    pub saving: f64,
    /// What it had to save to be worth its evictions.
    pub toll: f64,
}

/// What a pass found.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Finding {
    pub found: Option<Move>,
    /// Hosts that were tried alone, or that spoiled a set.
    pub refused: BTreeMap<String, Refusal>,
    /// The pass ran out of work, so another may find more although nothing has changed.
    pub unfinished: bool,
}

/// By pool: how many hosts one move may remove. A pool that is not listed gives none.
pub type Quotas = BTreeMap<String, u32>;

/// By namespace and owner's name: how many times dearer than usual an eviction of its pods is.
pub type Wear = BTreeMap<(String, String), f64>;

/// How moves are made.
#[derive(Debug, Clone, Copy)]
pub struct Method {
    pub pack: fn(&Snapshot) -> Plan,
    /// The most nodes that one consolidation may buy.
    pub max_new_nodes: usize,
}

impl Default for Method {
    fn default() -> Self {
        Self { pack: crate::plan, max_new_nodes: usize::MAX }
    }
}

/// Whether a move must find room for this pod. One below the priority cutoff is left to take what it can get.
pub fn needs_room(snapshot: &Snapshot, pod: &Pod) -> bool {
    pod.is_movable() && snapshot.settings.priority_cutoff.is_none_or(|cutoff| pod.spec.priority >= cutoff)
}

/// The cluster with these hosts leaving, and their pods as the only pending ones.
pub fn without(snapshot: &Snapshot, removed: &[String]) -> Snapshot {
    let removed: BTreeSet<_> = removed.iter().collect();
    let mut after = Snapshot { pending: Vec::new(), ..snapshot.clone() };
    for state_node in after.state_nodes.iter_mut().filter(|state_node| removed.contains(&state_node.name)) {
        let state_node = Arc::make_mut(state_node);
        state_node.state = NodePhase::Leaving;
        after.pending.extend(std::mem::take(&mut state_node.pods).into_iter().filter(|pod| needs_room(snapshot, pod)));
    }
    after
}

/// Puts the pending pods on the hosts that have room for them, so that no move counts on that room.
/// Returns those hosts' names, each with the pods that it got.
pub fn settle(snapshot: &mut Snapshot, method: Method) -> BTreeMap<String, Vec<Arc<Pod>>> {
    let mut settled: BTreeMap<_, Vec<_>> = BTreeMap::new();
    if snapshot.pending.is_empty() {
        return settled;
    }
    let mut frozen = snapshot.clone();
    frozen.pools.iter_mut().for_each(|supply| supply.blocked = Some(String::new()));
    for placement in (method.pack)(&frozen).placements {
        settled.entry(placement.state_node).or_default().extend(placement.pods);
    }
    for state_node in &mut snapshot.state_nodes {
        if let Some(pods) = settled.get(&state_node.name) {
            Arc::make_mut(state_node).pods.extend(pods.iter().cloned());
        }
    }
    snapshot.pending.clear();
    settled
}

/// Removes as many of `state_nodes` as the quotas allow, in their order, whatever that costs.
///
/// Their pods are kept off the rest of `state_nodes` where that can be done, so that they move only once.
pub fn replace(judge: &Judge, state_nodes: &[String], quotas: &Quotas) -> Finding {
    let mut finding = Finding::default();
    let doomed: BTreeSet<_> = state_nodes.iter().map(String::as_str).collect();
    let mut most = usize::MAX;
    for _ in 0..REPLACEMENT_ROUNDS {
        let untried = state_nodes.iter().filter(|name| !finding.refused.contains_key(*name));
        let mut set = within(quotas, untried.filter_map(|name| judge.state_node(name)));
        set.truncate(most);
        if set.is_empty() {
            return finding;
        }
        match judge.replace(&set, &doomed).or_else(|_| judge.replace(&set, &BTreeSet::new())) {
            Ok(found) => return Finding { found: Some(found), ..finding },
            // A limit may leave room for a few of them at a time.
            Err(culprits) if set.len() > 1 && (culprits.is_empty() || culprits.len() == set.len()) => {
                most = set.len() / 4 + 1
            }
            Err(culprits) => finding.refused.extend(culprits),
        }
    }
    Finding { unfinished: true, ..finding }
}

/// Removes those of `state_nodes` that run nothing, as far as the quotas and the pools' on-demand floors allow.
pub fn remove_empty(judge: &Judge, state_nodes: &[String], quotas: &Quotas) -> Finding {
    let mut finding = Finding::default();
    let mut spare = judge.above_floors();
    let mut empty: Vec<_> = state_nodes
        .iter()
        .filter_map(|name| judge.state_node(name))
        .filter(|state_node| judge.pods(state_node).next().is_none())
        .collect();
    empty.sort_by(|a, b| judge.cost(b).total_cmp(&judge.cost(a)));
    empty.retain(|state_node| {
        let may_go = spare.take(state_node);
        finding.refused.extend((!may_go).then(|| (state_node.name.clone(), Refusal::OnDemandFloor)));
        may_go
    });
    let set = within(quotas, empty.into_iter());
    let removed = set.iter().map(|state_node| state_node.name.clone()).collect();
    finding.found = (!set.is_empty()).then(|| Move { removed, saving: judge.saving(&set, &[]), ..Move::default() });
    finding
}

/// The first of `state_nodes` that the quotas allow.
fn within<'a>(quotas: &Quotas, state_nodes: impl Iterator<Item = &'a StateNode>) -> Vec<&'a StateNode> {
    let mut left = quotas.clone();
    let allowed = |state_node: &&StateNode| {
        let quota = state_node.pool.as_ref().and_then(|pool| left.get_mut(pool)).filter(|quota| **quota > 0);
        quota.map(|quota| *quota -= 1).is_some()
    };
    state_nodes.filter(allowed).collect()
}
