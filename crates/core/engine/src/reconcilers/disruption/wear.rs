//! How often consolidation has moved each workload lately.
//!
//! Each further move must save more. That bounds the evictions of a workload whose replica count swings, and ends
//! a move that kube-scheduler keeps undoing.

use std::collections::BTreeMap;

use joiner_model::{Kind, Object, ObjectKey, Pod, Timestamp};
use joiner_planner::consolidate::Wear;

use super::survey::{key_of, workload_of};
use crate::cache::Index;

/// How many times a workload's pods may be moved, on average, at the usual price.
const FREE_MOVES: f64 = 1.0;
/// What each move beyond those multiplies the price by.
const GROWTH: f64 = 8.0;
const HALF_LIFE_SECONDS: f64 = 24.0 * 3600.0;
const FORGOTTEN_BELOW: f64 = 0.001;

#[derive(Debug, Default)]
pub(super) struct Moves {
    /// Evictions for each replica. A Deployment keeps them through its rollouts.
    by_workload: BTreeMap<ObjectKey, f64>,
    as_of: Timestamp,
}

impl Moves {
    pub fn count(&mut self, index: &Index, pod: &Pod, now: Timestamp) {
        self.fade(now);
        let (key, replicas) = match (workload_of(index, pod), &pod.owner) {
            (Some(workload), _) => (key_of(workload), workload.replicas),
            // The size of a workload of another kind is unknown, so each of its pods counts for little.
            (None, Some(owner)) => (ObjectKey::new(Kind::Pod, &pod.namespace, &owner.name), 4),
            (None, None) => return,
        };
        *self.by_workload.entry(key).or_default() += 1.0 / f64::from(replicas.max(1));
    }

    pub fn wear(&mut self, index: &Index, now: Timestamp) -> Wear {
        self.fade(now);
        let worn = self.by_workload.iter().filter(|(_, moves)| **moves > FREE_MOVES);
        let mut wear: Wear = worn
            .map(|(key, moves)| ((key.namespace.clone(), key.name.clone()), GROWTH.powf(moves - FREE_MOVES)))
            .collect();
        for object in index.objects(Kind::ReplicaSet).filter(|_| !self.by_workload.is_empty()) {
            if let Object::Workload(set) = object
                && let Some(factor) =
                    set.owner.as_ref().and_then(|owner| wear.get(&(set.namespace.clone(), owner.name.clone())))
            {
                wear.insert((set.namespace.clone(), set.name.clone()), *factor);
            }
        }
        wear
    }

    fn fade(&mut self, now: Timestamp) {
        if now > self.as_of {
            let kept = 0.5_f64.powf(now.duration_since(self.as_of).as_secs_f64() / HALF_LIFE_SECONDS);
            self.by_workload.values_mut().for_each(|moves| *moves *= kept);
            self.by_workload.retain(|_, moves| *moves >= FORGOTTEN_BELOW);
            self.as_of = now;
        }
    }
}
