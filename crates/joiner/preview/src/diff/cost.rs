//! The cost of each side of a diff, and the pods that the change makes unschedulable.
//!
//! Both sides are planned from scratch, so that the change is the only difference between them.

use std::collections::{BTreeMap, HashSet};

use joiner_engine::Index;
use joiner_model::{DaemonSet, Object, Plan, PlannedNode, Pod, keys};
use serde::Serialize;

use super::side::{DiffSide, node_of, runs_on, workload_of};
use crate::ClusterDemand;

/// Pods of one workload that would be unschedulable for the same reason.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct UnschedulablePods {
    pub pods: Vec<String>,
    pub reason: String,
}

/// The cost of a DaemonSet that is new, or whose requests or node selection change.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DaemonSetCost {
    pub name: String,
    pub nodes: usize,
    /// The plan's cost with the change, less its cost without. It is zero while the pods fit in
    /// spare capacity.
    pub hourly_cost: f64,
    /// The price of the share of each node that its pods request.
    pub hourly_share: f64,
}

/// Plans all of a side's pods, as if its NodePools had no nodes yet.
pub(super) fn plan(side: &DiffSide) -> Plan {
    ClusterDemand::of(&mut side.without_nodes().index()).plan()
}

/// Returns the pods that only the change makes unschedulable. Replicas are interchangeable, so for
/// each workload only the increase counts.
pub(super) fn newly_unschedulable(
    index: &Index,
    before: &Plan,
    after: &Plan,
) -> Vec<UnschedulablePods> {
    let group = |pod: &Pod| {
        workload_of(index, pod)
            .map_or_else(|| pod.id(), |it| format!("{}/{}", it.namespace, it.name))
    };
    let mut excused = BTreeMap::<_, usize>::new();
    before
        .unplaced
        .iter()
        .flat_map(|left| &left.pods)
        .for_each(|pod| *excused.entry(group(pod)).or_default() += 1);
    let mut is_new = |pod: &Pod| match excused.get_mut(&group(pod)) {
        Some(left) if *left > 0 => {
            *left -= 1;
            false
        }
        _ => true,
    };
    let groups = after.unplaced.iter().map(|left| UnschedulablePods {
        pods: left
            .pods
            .iter()
            .filter(|pod| is_new(pod))
            .map(|pod| pod.id())
            .collect(),
        reason: left.reason.clone(),
    });
    groups.filter(|group| !group.pods.is_empty()).collect()
}

pub(super) fn unschedulable_ids(groups: &[UnschedulablePods]) -> HashSet<&str> {
    groups
        .iter()
        .flat_map(|group| &group.pods)
        .map(String::as_str)
        .collect()
}

/// Returns the DaemonSets of `after` that are new, or whose requests or node selection differ from
/// `before`.
pub(super) fn resized<'a>(before: &Index, after: &'a Index) -> Vec<&'a DaemonSet> {
    let is_as_before = |set: &DaemonSet| {
        let Some(Object::DaemonSet(old)) = before.get(&Object::DaemonSet(set.clone()).key()) else {
            return false;
        };
        let [old, new] = [&old.spec, &set.spec].map(|it| {
            (
                &it.requests,
                &it.node_selector,
                &it.node_terms,
                &it.tolerations,
            )
        });
        old == new
    };
    after
        .daemon_sets()
        .filter(|set| !is_as_before(set))
        .collect()
}

pub(super) fn daemon_set_cost(
    set: &DaemonSet,
    before: &Index,
    after: &DiffSide,
    planned: &Plan,
) -> DaemonSetCost {
    let key = Object::DaemonSet(set.clone()).key();
    let index = after.index();
    let others = after
        .objects
        .iter()
        .filter(|object| object.key() != key)
        .cloned();
    let without = plan(&after.with(others.chain(before.get(&key))));
    let runs_it =
        |node: &&PlannedNode| node_of(&index, node).is_some_and(|node| runs_on(set, &node));
    let share = |node: &PlannedNode| {
        let part = |resource| {
            set.spec.requests.get(resource) as f64 / node.allocatable.get(resource).max(1) as f64
        };
        node.offering.price * part(keys::CPU).max(part(keys::MEMORY))
    };
    let shares: Vec<_> = planned.nodes.iter().filter(runs_it).map(share).collect();
    DaemonSetCost {
        name: format!("{}/{}", set.namespace, set.name),
        nodes: shares.len(),
        hourly_cost: rounded(planned.hourly_cost() - without.hourly_cost()),
        hourly_share: rounded(shares.iter().sum()),
    }
}

/// Rounds away the floating-point error of a sum, and turns -0 into 0.
pub(super) fn rounded(dollars: f64) -> f64 {
    (dollars * 1e6).round() / 1e6 + 0.0
}
