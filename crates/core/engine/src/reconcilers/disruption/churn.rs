//! The churn penalty, which grows with how often consolidation has moved a workload lately.
//!
//! Each further move of the workload must save more. That bounds the evictions of a workload whose
//! replica count swings, and it ends a consolidation that kube-scheduler keeps undoing.

use std::collections::BTreeMap;

use joiner_model::{Kind, Object, ObjectKey, Pod, Timestamp};
use joiner_planner::consolidate::ChurnPenalties;

use super::workloads::{key_of, workload_of};
use crate::cache::Index;

/// A workload's pods may be moved this many times, on average, without a penalty.
const FREE_MOVES: f64 = 1.0;
/// Each further move multiplies the minimum saving by this.
const GROWTH: f64 = 8.0;
const HALF_LIFE_SECONDS: f64 = 24.0 * 3600.0;
const FORGOTTEN_BELOW: f64 = 0.001;

/// Counts the evictions that consolidation has caused. The counts decay over time.
#[derive(Debug, Default)]
pub(super) struct ChurnTracker {
    /// This has each workload's evictions per replica. A Deployment keeps its count through its
    /// rollouts.
    by_workload: BTreeMap<ObjectKey, f64>,
    as_of: Timestamp,
}

impl ChurnTracker {
    pub fn count(&mut self, index: &Index, pod: &Pod, now: Timestamp) {
        self.decay(now);
        let (key, replicas) = match (workload_of(index, pod), &pod.owner) {
            (Some(workload), _) => (key_of(workload), workload.replicas),
            // The size of a workload of another kind is unknown, so each of its pods counts for
            // little.
            (None, Some(owner)) => (ObjectKey::new(Kind::Pod, &pod.namespace, &owner.name), 4),
            (None, None) => return,
        };
        *self.by_workload.entry(key).or_default() += 1.0 / f64::from(replicas.max(1));
    }

    /// Returns the factor by which each workload's minimum saving is multiplied.
    pub fn churn_penalties(&mut self, index: &Index, now: Timestamp) -> ChurnPenalties {
        self.decay(now);
        let churned = self
            .by_workload
            .iter()
            .filter(|(_, moves)| **moves > FREE_MOVES);
        let mut churn_penalties: ChurnPenalties = churned
            .map(|(key, moves)| {
                (
                    (key.namespace.clone(), key.name.clone()),
                    GROWTH.powf(moves - FREE_MOVES),
                )
            })
            .collect();
        if self.by_workload.is_empty() {
            return churn_penalties;
        }
        // Pods name their ReplicaSet as their owner, so each ReplicaSet gets its Deployment's
        // penalty.
        for object in index.objects(Kind::ReplicaSet) {
            if let Object::Workload(set) = object
                && let Some(factor) = set.owner.as_ref().and_then(|owner| {
                    churn_penalties.get(&(set.namespace.clone(), owner.name.clone()))
                })
            {
                churn_penalties.insert((set.namespace.clone(), set.name.clone()), *factor);
            }
        }
        churn_penalties
    }

    fn decay(&mut self, now: Timestamp) {
        if now > self.as_of {
            let kept =
                0.5_f64.powf(now.duration_since(self.as_of).as_secs_f64() / HALF_LIFE_SECONDS);
            for moves in self.by_workload.values_mut() {
                *moves *= kept;
            }
            self.by_workload
                .retain(|_, moves| *moves >= FORGOTTEN_BELOW);
            self.as_of = now;
        }
    }
}
