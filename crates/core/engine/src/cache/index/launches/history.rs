//! Counts the futile launches of each pod over the last hour.
//!
//! The pods of a workload take each other's place, and their owner may recreate them at any time.
//! So they are counted and not named: "two pods of this workload have had three futile launches".
//! A launch is taken to be for the pods with the most futile launches, among those that were free
//! when it began. Ten launches that fail side by side thus count once for each of ten pods, and ten
//! in a row would count ten times for one.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use joiner_model::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::time::{later, seconds};

/// No pod has more than this many futile launches within [`WINDOW`].
pub(super) const MAX_FUTILE_LAUNCHES: usize = 3;
pub(super) const WINDOW: SignedDuration = seconds(3600);
/// The last launch that a pod is allowed waits this long, so that a brief outage does not use it up.
const PAUSE: SignedDuration = seconds(5 * 60);
/// Pods whose launches fail within this time of each other share a cohort, which bounds the number
/// of cohorts.
const MERGE_WITHIN: SignedDuration = seconds(5 * 60);
/// Their launches must also have begun within this time. Launches that began further apart may have
/// been for the same pod, which a cohort would count as two.
const BEGUN_WITHIN: SignedDuration = seconds(15);
/// A cause is cut to this many characters.
const MAX_CAUSE_LENGTH: usize = 240;

/// A hash that the pods of one workload share for as long as they need the same of a node.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct WorkloadKey(pub(super) u64);

/// One launch that did not help its pods.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct FutileLaunch {
    /// The launch was found to be futile at this time.
    pub at: Timestamp,
    pub pool: String,
    /// These were the generations of the NodePool and its EC2NodeClass.
    pub generations: [i64; 2],
}

/// Pods of one workload that have had the same futile launches.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Cohort {
    pub workload: WorkloadKey,
    pub count: u32,
    /// The oldest comes first.
    pub launches: Vec<FutileLaunch>,
    /// This is why the last launch was futile.
    pub cause: String,
    /// The last launch began at this time.
    began: Timestamp,
    /// A launch that began before this time cannot have been for these pods.
    free_since: Timestamp,
    /// While this is set, nothing is launched for these pods.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub held_until: Option<Timestamp>,
}

impl Cohort {
    fn hold(&self) -> Option<Timestamp> {
        match self.launches.len().checked_sub(MAX_FUTILE_LAUNCHES) {
            Some(oldest) => Some(later(self.launches[oldest].at, WINDOW)),
            None if self.has_one_launch_left() => Some(later(self.launches.last()?.at, PAUSE)),
            None => None,
        }
    }

    /// Returns whether the pods have at most one launch left.
    pub fn has_one_launch_left(&self) -> bool {
        self.launches.len() + 1 >= MAX_FUTILE_LAUNCHES
    }

    /// Takes in a cohort that is nearly the same. The later of each two times holds, so that no
    /// launch is forgotten early.
    fn absorb(&mut self, other: &Self) -> bool {
        let is_like = |(own, other): (&FutileLaunch, &FutileLaunch)| {
            (&own.pool, own.generations) == (&other.pool, other.generations)
        };
        let may_merge = self.launches.len() == other.launches.len()
            && self.launches.iter().zip(&other.launches).all(is_like)
            && self.began.duration_since(other.began).abs() < BEGUN_WITHIN
            && self.free_since.duration_since(other.free_since).abs() < MERGE_WITHIN;
        if may_merge {
            for (own, other) in self.launches.iter_mut().zip(&other.launches) {
                own.at = own.at.max(other.at);
            }
            self.count = self.count.saturating_add(other.count);
            self.cause.clone_from(&other.cause);
            self.free_since = self.free_since.min(other.free_since);
            self.held_until = self.hold();
        }
        may_merge
    }
}

/// The cohorts of every workload that has had a futile launch within the last hour.
#[derive(Debug, Default, Clone, PartialEq)]
pub(super) struct LaunchHistory(BTreeMap<WorkloadKey, Vec<Cohort>>);

impl LaunchHistory {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn of(&self, key: WorkloadKey) -> &[Cohort] {
        self.0.get(&key).map_or(&[], Vec::as_slice)
    }

    fn cohorts(&self) -> impl Iterator<Item = &Cohort> {
        self.0.values().flatten()
    }

    /// Lists the cohorts that a NodePool stores. A cohort stays where its first launch was, so that
    /// counting another takes a single write.
    pub fn stored_on<'a>(&'a self, pool: &'a str) -> impl Iterator<Item = &'a Cohort> {
        self.cohorts().filter(move |it| is_stored_on(it, pool))
    }

    pub fn replace_stored(&mut self, pool: &str, cohorts: Vec<Cohort>) {
        self.retain(|cohort| !is_stored_on(cohort, pool));
        for cohort in cohorts.into_iter().filter(|it| is_stored_on(it, pool)) {
            self.0.entry(cohort.workload).or_default().push(cohort);
        }
    }

    /// Returns the cause of a NodePool's latest futile launch, unless its pods have had a later one.
    pub fn last_cause_in(&self, pool: &str) -> Option<&str> {
        let lasts = self
            .cohorts()
            .filter_map(|cohort| Some((cohort.launches.last()?, cohort.cause.as_str())));
        let (_, cause) = lasts
            .filter(|(launch, _)| launch.pool == pool)
            .max_by_key(|(launch, _)| launch.at)?;
        Some(cause)
    }

    /// Removes and returns up to `count` pods that a launch of this time can have been for.
    pub fn take(&mut self, key: WorkloadKey, mut count: u32, launched: Timestamp) -> Vec<Cohort> {
        let Some(cohorts) = self.0.get_mut(&key) else {
            return Vec::new();
        };
        cohorts.sort_by_key(|cohort| Reverse(cohort.launches.len()));
        let mut taken = Vec::new();
        for cohort in cohorts.iter_mut() {
            let share = count.min(cohort.count);
            if share > 0
                && cohort.free_since <= launched
                && cohort.launches.len() < MAX_FUTILE_LAUNCHES
            {
                count -= share;
                cohort.count -= share;
                taken.push(Cohort {
                    count: share,
                    ..cohort.clone()
                });
            }
        }
        cohorts.retain(|cohort| cohort.count > 0);
        if cohorts.is_empty() {
            self.0.remove(&key);
        }
        taken
    }

    /// Counts a futile launch for `count` pods. Returns whether the launch before it had the same
    /// NodePool and cause.
    pub fn count(
        &mut self,
        key: WorkloadKey,
        count: u32,
        launched: Timestamp,
        launch: &FutileLaunch,
        cause: &str,
    ) -> bool {
        let cause: String = cause.chars().take(MAX_CAUSE_LENGTH).collect();
        let mut struck = self.take(key, count, launched);
        let is_repeat = struck.iter().any(|cohort| {
            cohort.cause == cause
                && cohort
                    .launches
                    .last()
                    .is_some_and(|it| it.pool == launch.pool)
        });
        // The API server cuts a NodeClaim's creation time to the second.
        let free_since = Timestamp::from_second(launch.at.as_second()).unwrap_or(launch.at);
        struck.push(Cohort {
            workload: key,
            count: count - struck.iter().map(|cohort| cohort.count).sum::<u32>(),
            launches: Vec::new(),
            cause: String::new(),
            began: launched,
            free_since,
            held_until: None,
        });
        for mut cohort in struck.into_iter().filter(|cohort| cohort.count > 0) {
            cohort.launches.push(launch.clone());
            cohort.cause.clone_from(&cause);
            cohort.began = launched;
            cohort.free_since = free_since;
            cohort.held_until = cohort.hold();
            let cohorts = self.0.entry(key).or_default();
            if !cohorts.iter_mut().any(|other| other.absorb(&cohort)) {
                cohorts.push(cohort);
            }
        }
        is_repeat
    }

    /// Forgets the launches that are an hour old or no longer stand, and ends the holds that are
    /// over. Returns whether anything changed.
    pub fn review(&mut self, now: Timestamp, stands: impl Fn(&FutileLaunch) -> bool) -> bool {
        let mut changed = false;
        self.retain(|cohort| {
            let before = (cohort.launches.len(), cohort.held_until);
            cohort
                .launches
                .retain(|launch| later(launch.at, WINDOW) > now && stands(launch));
            cohort.held_until = cohort.hold().filter(|until| *until > now);
            changed |= before != (cohort.launches.len(), cohort.held_until);
            !cohort.launches.is_empty()
        });
        changed
    }

    /// Returns when [`Self::review`] will next change something.
    pub fn next_change(&self) -> Option<Timestamp> {
        let changes = self.cohorts().flat_map(|cohort| {
            let expiries = cohort.launches.iter().map(|it| later(it.at, WINDOW));
            expiries.chain(cohort.held_until)
        });
        changes.min()
    }

    fn retain(&mut self, mut keep: impl FnMut(&mut Cohort) -> bool) {
        self.0.retain(|_, cohorts| {
            cohorts.retain_mut(&mut keep);
            !cohorts.is_empty()
        });
    }
}

fn is_stored_on(cohort: &Cohort, pool: &str) -> bool {
    cohort.launches.first().is_some_and(|it| it.pool == pool)
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: WorkloadKey = WorkloadKey(7);

    fn at(minute: i64) -> Timestamp {
        Timestamp::from_second(minute * 60).unwrap()
    }

    /// Counts launches, each given by its pods and the minutes at which it began and failed.
    fn after(launches: &[(u32, i64, i64)]) -> LaunchHistory {
        let mut history = LaunchHistory::default();
        for (pods, began, failed) in launches {
            let launch = FutileLaunch {
                at: at(*failed),
                pool: "default".to_owned(),
                generations: [1, 1],
            };
            history.count(KEY, *pods, at(*began), &launch, "a taint");
        }
        history
    }

    /// Returns the pods, the futile launches and the hold of each cohort.
    fn summary(history: &LaunchHistory) -> Vec<(u32, usize, Option<Timestamp>)> {
        let cohorts = history.of(KEY).iter();
        let mut rows: Vec<_> = cohorts
            .map(|it| (it.count, it.launches.len(), it.held_until))
            .collect();
        rows.sort_unstable();
        rows
    }

    #[test]
    fn launches_side_by_side_count_once_for_each_pod() {
        let history = after(&[(1, 0, 3), (2, 0, 3), (1, 1, 4), (1, 2, 5)]);
        assert_eq!(
            summary(&history),
            [(1, 1, None), (1, 1, None), (3, 1, None)]
        );
    }

    #[test]
    fn three_launches_in_a_row_hold_only_their_own_pods_until_the_first_is_an_hour_old() {
        let mut history = after(&[(3, 0, 1), (1, 1, 2), (1, 8, 9)]);
        assert_eq!(summary(&history), [(1, 3, Some(at(61))), (2, 1, None)]);
        assert!(!history.review(at(60), |_| true));
        assert!(history.review(at(61), |_| true));
        assert_eq!(summary(&history), [(1, 2, None)]);
        assert_eq!(history.next_change(), Some(at(62)));
    }

    #[test]
    fn only_a_later_launch_that_helps_clears_a_pod() {
        let mut history = after(&[(1, 0, 3), (1, 3, 6)]);
        assert!(history.take(KEY, 1, at(5)).is_empty());
        assert_eq!(history.take(KEY, 5, at(11)).len(), 1);
        assert!(history.is_empty());
    }

    #[test]
    fn the_first_format_reads_and_writes_back() {
        let text = concat!(
            r#"{"workload":7,"count":1,"launches":["#,
            r#"{"at":"1970-01-01T00:01:00Z","pool":"default","generations":[1,1]},"#,
            r#"{"at":"1970-01-01T00:02:00Z","pool":"default","generations":[1,1]}],"#,
            r#""cause":"a taint","began":"1970-01-01T00:01:00Z","#,
            r#""freeSince":"1970-01-01T00:02:00Z","heldUntil":"1970-01-01T00:07:00Z"}"#,
        );
        let history = after(&[(1, 0, 1), (1, 1, 2)]);
        assert_eq!(serde_json::to_string(&history.of(KEY)[0]).unwrap(), text);
        assert_eq!(
            history.of(KEY),
            [serde_json::from_str::<Cohort>(text).unwrap()]
        );
    }
}
