//! What a pod's futile launches mean for its next one.
//!
//! | Futile launches in the last hour | The pod |
//! |---|---|
//! | One | Is planned again at once |
//! | Two | Is held for a while, and then prefers another NodePool. It is not moved voluntarily, so its last launch is kept for a real need |
//! | Three | Is held until the first is an hour old |
//!
//! A pod that is held is left out of plans. kube-scheduler may still place it on a node that exists.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use joiner_model::{Operator, Plan, Pod, PodSpec, Requirement, Selector, Unplaced, Weighted, keys};
use rustc_hash::FxHashMap;

use super::history::Cohort;
use crate::cache::Index;

/// The preference for another NodePool outweighs all of a pod's own, which are at most 100.
const OTHER_POOL_WEIGHT: i32 = 101;

const ALLOWANCE_SPENT: &str =
    "its workload has had three launches for each pod within the hour, and none has helped yet";

/// Describes a cohort's futile launches, as a clause about one of its pods.
fn describe(cohort: &Cohort) -> String {
    let launches = match cohort.launches.len() {
        1 => "a launch for it in the last hour did not help".to_owned(),
        count => format!("{count} launches for it in the last hour did not help"),
    };
    let hold = cohort.held_until.map_or(String::new(), |until| {
        format!(", so there is none until {until:.0}")
    });
    format!("{launches}{hold}; the cause: {}", cohort.cause)
}

impl Index {
    fn cohorts_of(&self, pod: &Pod) -> &[Cohort] {
        if self.launches.history.is_empty() {
            return &[];
        }
        self.launches.history.of(self.workload_key(pod))
    }

    /// Describes the futile launches of a pod's workload, if it has had any within the last hour.
    pub fn futile_launches_of(&self, pod: &Pod) -> Option<String> {
        let cohorts = self.cohorts_of(pod).iter();
        cohorts.max_by_key(|it| it.launches.len()).map(describe)
    }

    /// Returns whether any pod of this one's workload is held.
    pub(crate) fn has_launch_hold(&self, pod: &Pod) -> bool {
        let mut cohorts = self.cohorts_of(pod).iter();
        cohorts.any(|cohort| cohort.held_until.is_some())
    }

    /// Returns why no node should be launched to move a pod that has one.
    pub(crate) fn why_not_to_move(&self, pod: &Pod) -> Option<&str> {
        let mut cohorts = self.cohorts_of(pod).iter();
        Some(&cohorts.find(|it| it.has_one_launch_left())?.cause)
    }

    /// Takes the pods that are held out of a plan's pending pods, and returns them with the reason.
    /// A pod that has one launch left is given a preference for other NodePools, which
    /// [`restore_preferences`] removes from the plan again.
    pub fn hold_back(&self, pending: &mut Vec<Arc<Pod>>) -> Vec<Unplaced> {
        if self.launches.history.is_empty() && self.claims().next().is_none() {
            return Vec::new();
        }
        let mut by_workload = BTreeMap::<_, Vec<usize>>::new();
        for (position, pod) in pending.iter().enumerate() {
            let key = self.workload_key(pod);
            by_workload.entry(key).or_default().push(position);
        }
        let counts = by_workload.iter().map(|(key, pods)| (*key, pods.len()));
        let allowances = self.launch_allowances(&counts.collect());
        let mut held = Vec::new();
        let mut held_positions = BTreeSet::new();
        let mut hold = |pending: &[Arc<Pod>], members: &[usize], reason: String| {
            if !members.is_empty() {
                let pods = members.iter().map(|at| pending[*at].clone()).collect();
                held.push(Unplaced { pods, reason });
                held_positions.extend(members.iter().copied());
            }
        };
        for (key, mut positions) in by_workload {
            let mut cohorts: Vec<_> = self.launches.history.of(key).iter().collect();
            if cohorts.is_empty() && !allowances.contains_key(&key) {
                continue;
            }
            positions.sort_by_key(|position| pending[*position].created);
            let mut rest = positions.as_slice();
            let mut take = |count: usize| {
                let members;
                (members, rest) = rest.split_at(count.min(rest.len()));
                members
            };
            cohorts.retain(|cohort| cohort.has_one_launch_left());
            let mut held_count = 0;
            for cohort in cohorts.iter().filter(|it| it.held_until.is_some()) {
                let members = take(cohort.count as usize);
                held_count += members.len();
                hold(pending, members, describe(cohort));
            }
            if let Some(allowed) = allowances.get(&key) {
                let excess = (positions.len() - allowed).saturating_sub(held_count);
                hold(pending, take(excess), ALLOWANCE_SPENT.to_owned());
            }
            for cohort in cohorts.iter().filter(|it| it.held_until.is_none()) {
                prefer_other_pools(pending, take(cohort.count as usize), cohort);
            }
        }
        let mut positions = 0..;
        pending.retain(|_| {
            positions
                .next()
                .is_some_and(|at| !held_positions.contains(&at))
        });
        held
    }
}

fn prefer_other_pools(pending: &mut [Arc<Pod>], members: &[usize], cohort: &Cohort) {
    let tried = cohort.launches.iter().map(|launch| launch.pool.as_str());
    let preference = Weighted {
        weight: OTHER_POOL_WEIGHT,
        term: Selector(vec![Requirement::new(
            keys::NODE_POOL,
            Operator::NotIn,
            tried,
        )]),
    };
    // Replicas go on sharing one spec, by which the planner groups them.
    let mut specs = FxHashMap::default();
    for position in members {
        let pod = Arc::make_mut(&mut pending[*position]);
        let edited = specs.entry(pod.spec.clone()).or_insert_with(|| {
            let mut spec = PodSpec::clone(&pod.spec);
            spec.preferred_node_terms.push(preference.clone());
            Arc::new(spec)
        });
        pod.spec = edited.clone();
    }
}

/// Gives a plan's pods their own specs back after [`Index::hold_back`].
pub(crate) fn restore_preferences(plan: &mut Plan) {
    let on_new = plan.nodes.iter_mut().flat_map(|node| &mut node.pods);
    let on_existing = plan.placements.iter_mut().flat_map(|it| &mut it.pods);
    for pod in on_new.chain(on_existing) {
        let last = pod.spec.preferred_node_terms.last();
        if last.is_some_and(|preference| preference.weight == OTHER_POOL_WEIGHT) {
            let spec = Arc::make_mut(&mut Arc::make_mut(pod).spec);
            spec.preferred_node_terms.pop();
        }
    }
}
