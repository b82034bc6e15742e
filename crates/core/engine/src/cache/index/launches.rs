//! What is known about launches that did not help, and how that changes the next plans.
//!
//! | File | Job |
//! |---|---|
//! | `trial` | The pods that a NodeClaim was launched for, until it is known whether it helped them |
//! | `history` | Counting the futile launches of each pod |
//! | `allowance` | Bounding the launches of a whole workload, with those still on trial |
//! | `holds` | Keeping pods out of plans, or away from a NodePool, for their futile launches |
//! | `lessons` | The taints and DaemonSets that a NodePool's nodes turn out to get |
//! | `sizes` | The instance types that turn out smaller than estimated |
//!
//! Nothing here reads the time. The reconciler `launch_guard` ends holds and lessons when they are
//! due, so a command that is given a dump sees what the controller saw.

mod allowance;
mod history;
mod holds;
mod lessons;
mod sizes;
mod trial;

use std::collections::{BTreeMap, BTreeSet};

use joiner_model::annotations::{FUTILE_LAUNCHES, json_payload};
use joiner_model::{NodePool, Timestamp};
use serde::{Deserialize, Serialize};

use self::history::{Cohort, LaunchHistory};
pub(crate) use self::history::{FutileLaunch, WorkloadKey};
pub(crate) use self::holds::restore_preferences;
use self::lessons::Lessons;
pub(crate) use self::trial::{Trial, awaits_taint, has_missed_initialization, has_served};
use super::Index;

/// A NodePool stores at most this many cohorts, which keeps its annotations far below the API
/// server's limit. The rest are kept only in memory.
const MAX_STORED_COHORTS: usize = 150;

/// The futile launches of the last hour, and what has been learned about each NodePool.
#[derive(Debug, Default)]
pub(crate) struct LaunchIndex {
    history: LaunchHistory,
    lessons: BTreeMap<String, Lessons>,
    /// The trials of these NodeClaims are over, although their annotations may not say so yet.
    pub judged: BTreeSet<String>,
    /// The controller leads, so this index is newer than any NodePool that a watch may bring.
    pub is_authoritative: bool,
    /// This grows whenever the history or the lessons change.
    pub revision: u64,
}

/// The payload of a NodePool's `joiner.sh/futile-launches`.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct StoredLaunches {
    /// These are the cohorts whose first futile launch was from this NodePool.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pods: Vec<Cohort>,
    #[serde(flatten)]
    lessons: Lessons,
}

impl Index {
    /// Reads what a NodePool has stored.
    pub(super) fn load_launches(&mut self, name: &str) {
        if self.launches.is_authoritative {
            return;
        }
        let stored: StoredLaunches = self
            .pool(name)
            .and_then(|pool| FUTILE_LAUNCHES.read_json(&pool.annotations))
            .unwrap_or_default();
        self.launches.history.replace_stored(name, stored.pods);
        let old = self
            .launches
            .lessons
            .insert(name.to_owned(), stored.lessons.clone());
        if old.unwrap_or_default() != stored.lessons {
            self.recall_sizes();
            self.lessons_changed();
        }
    }

    /// Returns the payload that a NodePool should store, if it has anything to store.
    pub(crate) fn launches_to_store(&self, pool: &str) -> Option<String> {
        let mut pods: Vec<_> = self.launches.history.stored_on(pool).cloned().collect();
        pods.sort_by_key(|cohort| std::cmp::Reverse(cohort.launches.len()));
        pods.truncate(MAX_STORED_COHORTS);
        let lessons = self.launches.lessons.get(pool).cloned().unwrap_or_default();
        (!pods.is_empty() || lessons != Lessons::default())
            .then(|| json_payload(&StoredLaunches { pods, lessons }))
    }

    /// Returns the reason and message of a NodePool's `LaunchesEffective` condition, if that is
    /// False.
    pub(crate) fn launch_trouble(&self, pool: &str) -> Option<(&'static str, String)> {
        if let Some(lesson) = self.describe_learned_taints(pool) {
            return Some(("UndeclaredTaint", lesson));
        }
        let cause = self.launches.history.last_cause_in(pool)?;
        Some((
            "FutileLaunch",
            format!("A launch of the last hour did not help its pods: {cause}"),
        ))
    }

    /// Returns the generations of a NodePool and its EC2NodeClass. An edit of either may be the
    /// fix, so it voids all that is held against the NodePool's launches.
    pub(crate) fn generations_of(&self, pool: &NodePool) -> [i64; 2] {
        let class = self.class(&pool.template.node_class);
        [pool.generation, class.map_or(0, |class| class.generation)]
    }

    /// Counts a futile launch against the pods that it was for. Returns whether an earlier launch
    /// for any of them failed in the same way.
    pub(crate) fn count_futile_launch(
        &mut self,
        pods: &BTreeMap<WorkloadKey, u32>,
        launched: Timestamp,
        launch: &FutileLaunch,
        cause: &str,
    ) -> bool {
        let mut is_repeat = false;
        for (key, count) in pods {
            let history = &mut self.launches.history;
            is_repeat |= history.count(*key, *count, launched, launch, cause);
        }
        self.history_changed();
        is_repeat
    }

    pub(crate) fn has_futile_launches(&self) -> bool {
        !self.launches.history.is_empty()
    }

    /// Forgets the futile launches of pods that a later launch has helped.
    pub(crate) fn count_useful_launch(
        &mut self,
        pods: &BTreeMap<WorkloadKey, u32>,
        launched: Timestamp,
    ) {
        let mut changed = false;
        for (key, count) in pods {
            changed |= !self
                .launches
                .history
                .take(*key, *count, launched)
                .is_empty();
        }
        if changed {
            self.history_changed();
        }
    }

    /// Ends whatever has expired or been voided, and returns when that is next to be done.
    pub(crate) fn review_launches(&mut self, now: Timestamp) -> Option<Timestamp> {
        let generations: BTreeMap<_, _> = self
            .pools()
            .map(|pool| (pool.name.clone(), self.generations_of(pool)))
            .collect();
        let stands =
            |launch: &FutileLaunch| generations.get(&launch.pool) == Some(&launch.generations);
        if self.launches.history.review(now, stands) {
            self.history_changed();
        }
        let next_lesson = self.review_lessons(now, &generations);
        let next_changes = [self.launches.history.next_change(), next_lesson];
        next_changes.into_iter().flatten().min()
    }

    fn history_changed(&mut self) {
        self.launches.revision += 1;
        self.supply_changed();
    }

    fn lessons_changed(&mut self) {
        self.nodes.invalidate_all();
        self.history_changed();
    }
}
