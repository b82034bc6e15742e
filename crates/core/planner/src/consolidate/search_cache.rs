//! Remembers between consolidation passes which sets of nodes have failed, so that they are not
//! simulated again until something changes for them.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{Hash, Hasher};

use joiner_model::{NodePhase, Resources, Snapshot, StateNode};
use rustc_hash::FxHasher;

use super::shortlist::Shortlist;

/// If more nodes than this have gained room, every set is worth another try.
const MAX_GROWN: usize = 64;

/// What earlier passes have learned.
///
/// The caller must start a new one when pools, prices or DaemonSets change. Changes to nodes and
/// their pods are noticed here.
#[derive(Debug, Clone, Default)]
pub struct SearchCache {
    state_nodes: BTreeMap<String, NodeDigest>,
    /// The sets of node names that could not be removed. Each set is sorted.
    failed: BTreeSet<Vec<String>>,
    /// The position in its list of sets at which an unfinished pass stopped.
    pub(super) resume: usize,
    pub(super) shortlist: Shortlist,
}

/// A node as the last pass saw it: a hash of its pods, and its free resources.
#[derive(Debug, Clone)]
struct NodeDigest {
    pods: u64,
    free: Resources,
}

impl NodeDigest {
    fn of(state_node: &StateNode) -> Self {
        let mut hasher = FxHasher::default();
        let mut free = if state_node.state == NodePhase::Ready {
            state_node.allocatable.clone()
        } else {
            Resources::default()
        };
        for pod in &state_node.pods {
            free -= &pod.spec.requests;
            (&pod.name, &pod.spec.requests, pod.is_movable()).hash(&mut hasher);
        }
        Self {
            pods: hasher.finish(),
            free,
        }
    }
}

impl SearchCache {
    /// Makes the next pass try every set again.
    pub fn forget_failures(&mut self) {
        self.failed.clear();
    }

    /// Forgets the failed sets that may succeed now, because a node's pods have changed or one of
    /// them fits room that has opened elsewhere.
    pub(super) fn refresh(&mut self, snapshot: &Snapshot) {
        let now: BTreeMap<_, _> = snapshot
            .state_nodes
            .iter()
            .map(|state_node| (state_node.name.clone(), NodeDigest::of(state_node)))
            .collect();
        let has_grown = |(name, seen): &(&String, &NodeDigest)| {
            seen.free.pods > 0
                && self
                    .state_nodes
                    .get(*name)
                    .is_none_or(|before| !seen.free.fits_in(&before.free))
        };
        let grown: Vec<_> = now.iter().filter(has_grown).collect();
        let is_unchanged = |state_node: &&std::sync::Arc<StateNode>| {
            let fits_new_room = |requests: &Resources| {
                grown
                    .iter()
                    .any(|(name, seen)| **name != state_node.name && requests.fits_in(&seen.free))
            };
            self.state_nodes
                .get(&state_node.name)
                .is_some_and(|before| before.pods == now[&state_node.name].pods)
                && !state_node
                    .pods
                    .iter()
                    .any(|pod| pod.is_movable() && fits_new_room(&pod.spec.requests))
        };
        let mut unchanged = BTreeSet::new();
        if grown.len() <= MAX_GROWN {
            unchanged.extend(
                snapshot
                    .state_nodes
                    .iter()
                    .filter(is_unchanged)
                    .map(|state_node| &state_node.name),
            );
        }
        self.failed
            .retain(|set| set.iter().all(|name| unchanged.contains(name)));
        self.state_nodes = now;
        self.shortlist.refresh(snapshot);
    }

    pub(super) fn has_failed(&self, set: &[&StateNode]) -> bool {
        self.failed.contains(&sorted(
            set.iter()
                .map(|state_node| state_node.name.clone())
                .collect(),
        ))
    }

    /// Keeps later passes from proposing these nodes together, until something changes for them.
    pub fn note_failure(&mut self, state_nodes: Vec<String>) {
        self.failed.insert(sorted(state_nodes));
    }
}

fn sorted(mut names: Vec<String>) -> Vec<String> {
    names.sort_unstable();
    names
}
