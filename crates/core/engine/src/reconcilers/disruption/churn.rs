//! The churn penalty, which grows with how often consolidation has moved a workload lately.
//!
//! Each further move of the workload must save more. That bounds the evictions of a workload whose
//! replica count swings, and it ends a consolidation that kube-scheduler keeps undoing. The counts
//! are stored on NodePools, or each restart would allow such a move again.

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_model::annotations::RECENT_MOVES;
use joiner_model::{Kind, NodePool, Object, ObjectKey, Pod, Timestamp};
use joiner_planner::consolidate::ChurnPenalties;

use super::workloads::workload_of;
use crate::cache::Index;
use crate::context::Context;

/// A workload's pods may be moved this many times, on average, without a penalty.
const FREE_MOVES: f64 = 1.0;
/// Each further move multiplies the minimum saving by this.
const GROWTH: f64 = 8.0;
const HALF_LIFE_SECONDS: f64 = 24.0 * 3600.0;
const FORGOTTEN_BELOW: f64 = 0.001;
/// Only this many of the highest counts are stored, which keeps within the size of annotations.
const MOST_STORED: usize = 300;

/// The namespace and the name of a workload.
type WorkloadName = (String, String);

/// Counts the evictions that consolidation has caused. The counts decay over time.
#[derive(Debug, Default)]
pub(super) struct ChurnTracker {
    /// This has each workload's evictions per replica. A Deployment keeps its count through its
    /// rollouts.
    by_workload: BTreeMap<WorkloadName, f64>,
    /// This is `None` until the stored counts have been read.
    as_of: Option<Timestamp>,
}

impl ChurnTracker {
    /// Counts the evictions of a consolidation, and stores all counts on a NodePool that it concerns.
    pub fn record(&mut self, cx: &mut Context, pool: &str, pods: &[Arc<Pod>]) {
        self.update(&cx.cache, cx.now);
        pods.iter().for_each(|pod| self.count(&cx.cache, pod));
        let mut counts: Vec<_> = self.by_workload.iter().collect();
        counts.sort_by(|(_, a), (_, b)| b.total_cmp(a));
        let entries = counts.iter().take(MOST_STORED);
        let entries =
            entries.map(|((namespace, name), moves)| format!("{namespace}/{name}={moves:.4}"));
        let words: Vec<_> = [cx.now.as_second().to_string()]
            .into_iter()
            .chain(entries)
            .collect();
        cx.cache
            .annotate(ObjectKey::pool(pool), [RECENT_MOVES.entry(words.join(" "))]);
    }

    fn count(&mut self, index: &Index, pod: &Pod) {
        let (name, replicas) = match (workload_of(index, pod), &pod.owner) {
            (Some(workload), _) => (&workload.name, workload.replicas),
            // The size of a workload of another kind is unknown, so each of its pods counts for
            // little.
            (None, Some(owner)) => (&owner.name, 4),
            (None, None) => return,
        };
        let key = (pod.namespace.clone(), name.clone());
        *self.by_workload.entry(key).or_default() += 1.0 / f64::from(replicas.max(1));
    }

    /// Returns the factor by which each workload's minimum saving is multiplied.
    pub fn churn_penalties(&mut self, index: &Index, now: Timestamp) -> ChurnPenalties {
        self.update(index, now);
        let churned = self
            .by_workload
            .iter()
            .filter(|(_, moves)| **moves > FREE_MOVES);
        let mut churn_penalties: ChurnPenalties = churned
            .map(|(key, moves)| (key.clone(), GROWTH.powf(moves - FREE_MOVES)))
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

    /// Brings the counts up to the present. The first call reads those that are stored.
    fn update(&mut self, index: &Index, now: Timestamp) {
        match self.as_of.replace(now) {
            Some(then) => {
                let kept = share_kept(then, now);
                self.by_workload
                    .values_mut()
                    .for_each(|moves| *moves *= kept);
            }
            // Each NodePool has all the counts of its own last move, so the highest is the latest.
            None => {
                for (workload, moves) in
                    index.pools().filter_map(|pool| stored(pool, now)).flatten()
                {
                    let highest = self.by_workload.entry(workload).or_default();
                    *highest = highest.max(moves);
                }
            }
        }
        self.by_workload
            .retain(|_, moves| *moves >= FORGOTTEN_BELOW);
    }
}

fn share_kept(then: Timestamp, now: Timestamp) -> f64 {
    0.5_f64.powf(now.duration_since(then).as_secs_f64().max(0.0) / HALF_LIFE_SECONDS)
}

/// Returns what is left by now of the counts on a NodePool. A malformed entry is passed over.
fn stored(pool: &NodePool, now: Timestamp) -> Option<Vec<(WorkloadName, f64)>> {
    let mut words = RECENT_MOVES.read(&pool.annotations)?.split(' ');
    let kept = share_kept(
        Timestamp::from_second(words.next()?.parse().ok()?).ok()?,
        now,
    );
    let entry = |word: &str| {
        let (workload, moves) = word.rsplit_once('=')?;
        let (namespace, name) = workload.split_once('/')?;
        let moves = moves.parse().ok().filter(|moves: &f64| moves.is_finite())?;
        Some(((namespace.to_owned(), name.to_owned()), moves * kept))
    };
    Some(words.filter_map(entry).collect())
}
