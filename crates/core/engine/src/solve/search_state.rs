//! The memory that consolidation keeps between searches, and when it must be forgotten.

use std::sync::Arc;

use joiner_model::{PoolSupply, SignedDuration, Snapshot, Timestamp};
use joiner_planner::consolidate::SearchCache;

use crate::time::{later, seconds};

/// A set of nodes that could not be consolidated is tried again after this long, in case something
/// has changed unnoticed.
const MEMORY_SPAN: SignedDuration = seconds(30 * 60);

/// What one search hands on to the next, so that it need not try the same sets of nodes again.
#[derive(Debug, Default)]
pub(crate) struct SearchState {
    pub memory: SearchCache,
    /// The memory began with this snapshot. Its state nodes and pods are left out.
    basis: Snapshot,
    /// The state nodes are counted only where limits apply, because losing one then makes room for
    /// a launch.
    state_nodes: usize,
    until: Timestamp,
}

impl SearchState {
    /// Forgets whatever a change of the cluster, or the passing of time, may have made untrue.
    pub fn renew(&mut self, snapshot: &Snapshot, now: Timestamp) {
        let limited = !snapshot.settings.cluster_limits.is_empty()
            || snapshot
                .pools
                .iter()
                .any(|supply| !supply.pool.limits.is_empty());
        let state_nodes = if limited {
            snapshot.state_nodes.len()
        } else {
            0
        };
        let old = &self.basis;
        let holds = (&old.settings, &old.unavailable_offerings, &old.daemon_sets)
            == (
                &snapshot.settings,
                &snapshot.unavailable_offerings,
                &snapshot.daemon_sets,
            )
            && old.pools.len() == snapshot.pools.len()
            && old
                .pools
                .iter()
                .zip(&snapshot.pools)
                .all(|(old, new)| is_same_supply(old, new));
        if !holds {
            let basis = Snapshot {
                state_nodes: Vec::new(),
                pending: Vec::new(),
                storage: Arc::default(),
                ..snapshot.clone()
            };
            *self = Self {
                memory: SearchCache::default(),
                basis,
                state_nodes,
                until: later(now, MEMORY_SPAN),
            };
        } else if now >= self.until || state_nodes < self.state_nodes {
            self.memory.forget_failures();
            self.until = later(now, MEMORY_SPAN);
        }
        self.state_nodes = state_nodes;
    }
}

fn is_same_supply(old: &PoolSupply, new: &PoolSupply) -> bool {
    let a = &old.pool;
    let b = &new.pool;
    (Arc::ptr_eq(&old.types, &new.types) || old.types == new.types)
        && old.blocked == new.blocked
        && (
            &a.template,
            &a.limits,
            &a.settings,
            &a.disruption,
            a.weight,
            a.replicas,
        ) == (
            &b.template,
            &b.limits,
            &b.settings,
            &b.disruption,
            b.weight,
            b.replicas,
        )
}
