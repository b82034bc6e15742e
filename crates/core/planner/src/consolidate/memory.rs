//! What earlier passes have tried in vain.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{Hash, Hasher};

use joiner_model::{NodePhase, Resources, Snapshot, StateNode};
use rustc_hash::FxHasher;

use super::shortlist::Shortlist;

/// With more hosts than this gaining room, every set is worth another try.
const MAX_GROWN: usize = 64;

/// Start afresh when pools, prices or DaemonSets change. Changes of hosts and their pods are noticed here.
#[derive(Debug, Clone, Default)]
pub struct Memory {
    state_nodes: BTreeMap<String, Seen>,
    /// Each sorted by name.
    failed: BTreeSet<Vec<String>>,
    /// Where in its list of sets an unfinished pass stopped.
    pub(super) resume: usize,
    pub(super) shortlist: Shortlist,
}

#[derive(Debug, Clone)]
struct Seen {
    pods: u64,
    free: Resources,
}

impl Seen {
    fn of(state_node: &StateNode) -> Self {
        let mut hasher = FxHasher::default();
        let mut free =
            if state_node.state == NodePhase::Ready { state_node.allocatable.clone() } else { Resources::default() };
        for pod in &state_node.pods {
            free -= &pod.spec.requests;
            (&pod.name, &pod.spec.requests, pod.is_movable()).hash(&mut hasher);
        }
        Self { pods: hasher.finish(), free }
    }
}

impl Memory {
    /// Has every set tried again.
    pub fn forget_failures(&mut self) {
        self.failed.clear();
    }

    /// Forgets the sets that may fare better now: a host's pods have changed, or one of them fits new room.
    pub(super) fn refresh(&mut self, snapshot: &Snapshot) {
        let now: BTreeMap<_, _> =
            snapshot.state_nodes.iter().map(|state_node| (state_node.name.clone(), Seen::of(state_node))).collect();
        let has_grown = |(name, seen): &(&String, &Seen)| {
            seen.free.pods > 0 && self.state_nodes.get(*name).is_none_or(|before| !seen.free.fits_in(&before.free))
        };
        let grown: Vec<_> = now.iter().filter(has_grown).collect();
        let is_unstirred = |state_node: &&std::sync::Arc<StateNode>| {
            let fits_new_room = |requests: &Resources| {
                grown.iter().any(|(name, seen)| **name != state_node.name && requests.fits_in(&seen.free))
            };
            self.state_nodes.get(&state_node.name).is_some_and(|before| before.pods == now[&state_node.name].pods)
                && !state_node.pods.iter().any(|pod| pod.is_movable() && fits_new_room(&pod.spec.requests))
        };
        let state_nodes = snapshot.state_nodes.iter().filter(|_| grown.len() <= MAX_GROWN);
        let unstirred: BTreeSet<_> = state_nodes.filter(is_unstirred).map(|state_node| &state_node.name).collect();
        self.failed.retain(|set| set.iter().all(|name| unstirred.contains(name)));
        self.state_nodes = now;
        self.shortlist.refresh(snapshot);
    }

    pub(super) fn has_failed(&self, set: &[&StateNode]) -> bool {
        self.failed.contains(&sorted(set.iter().map(|state_node| state_node.name.clone()).collect()))
    }

    /// Keeps later passes from proposing these hosts together, until something changes for them.
    pub fn note_failure(&mut self, state_nodes: Vec<String>) {
        self.failed.insert(sorted(state_nodes));
    }
}

fn sorted(mut names: Vec<String>) -> Vec<String> {
    names.sort_unstable();
    names
}
