//! Keeps consolidation from gathering a workload's replicas on one node.
//!
//! A plan parts replicas as far as the free room allows. Where it allows nothing, the removal would
//! buy its saving with the workload's availability.

use std::collections::BTreeSet;
use std::sync::Arc;

use itertools::Itertools;
use joiner_model::{NodePhase, Plan, PlannedNode, Pod, Snapshot, StateNode};
use rustc_hash::{FxHashMap, FxHashSet};

use super::KeepReason;
use super::followers::admits;
use super::simulate::RemovalSimulator;
use crate::problem::{Workload, is_replica, workload_of};

/// The nodes that have a replica of each workload, but for those that are leaving.
pub(super) type ReplicaHomes<'a> = FxHashMap<Workload<'a>, Vec<&'a str>>;

fn replica_homes(snapshot: &Snapshot) -> ReplicaHomes<'_> {
    let mut homes = ReplicaHomes::default();
    for node in (snapshot.state_nodes.iter()).filter(|node| node.state != NodePhase::Leaving) {
        let replicas = (node.pods.iter()).filter(|pod| pod.is_movable() && is_replica(pod));
        for pod in replicas {
            let nodes = homes.entry(workload_of(pod)).or_default();
            if nodes.last() != Some(&node.name.as_str()) {
                nodes.push(&node.name);
            }
        }
    }
    homes
}

/// A workload that was on several nodes, and that a plan leaves on one.
pub(super) struct Gathering<'p> {
    pod: &'p Pod,
    /// The removed node that the pod comes from.
    from: &'p str,
    /// The existing or new node that would have all replicas.
    on: &'p str,
}

impl RemovalSimulator<'_> {
    /// Returns the workloads that a removal gathers although another node would be left that they
    /// may run on, whatever room it has.
    pub(super) fn gatherings<'p>(
        &self,
        set: &[&'p StateNode],
        plan: &'p Plan,
    ) -> Vec<Gathering<'p>> {
        let existing = (plan.placements.iter()).map(|it| (it.state_node.as_str(), &it.pods));
        let new = plan.nodes.iter().map(|it| (it.name.as_str(), &it.pods));
        let origins = self.homes(set);
        let moves = existing.chain(new).flat_map(|(on, pods)| {
            let origins = &origins;
            let replicas = pods.iter().filter(|pod| is_replica(pod));
            replicas.filter_map(move |pod| {
                let from = origins.get(&Arc::as_ptr(pod))?.name.as_str();
                Some((workload_of(pod), Gathering { pod, from, on }))
            })
        });
        let removed: FxHashSet<_> = set.iter().map(|node| node.name.as_str()).collect();
        let homes = (self.replica_homes).get_or_init(|| replica_homes(self.snapshot));
        let gathering = |(workload, mut moves): (Workload<'p>, Vec<Gathering<'p>>)| {
            let staying = || {
                let all = homes.get(&workload).into_iter().flatten().copied();
                all.filter(|name| !removed.contains(name))
            };
            let before = moves.iter().map(|it| it.from).chain(staying()).all_equal();
            let after = moves.iter().map(|it| it.on).chain(staying()).all_equal();
            moves.pop().filter(|_| after && !before)
        };
        let could_be_parted = |found: &Gathering| {
            let mut staying = self.snapshot.state_nodes.iter().filter(|node| {
                node.state.takes_pods()
                    && node.name != found.on
                    && !removed.contains(node.name.as_str())
            });
            let mut new = plan.nodes.iter().filter(|node| node.name != found.on);
            staying.any(|node| suits(node, found.pod))
                || new.any(|node| (self.launched(node)).is_some_and(|it| suits(&it, found.pod)))
        };
        (moves.into_group_map().into_iter())
            .filter_map(gathering)
            .filter(could_be_parted)
            .sorted_by_key(|found| (&found.pod.namespace, &found.pod.name))
            .collect()
    }

    /// Returns, for each workload that a removal gathers, a node that keeps it apart by staying.
    pub(super) fn keeping_replicas_apart(&self, set: &[&StateNode], plan: &Plan) -> Vec<String> {
        let each = self.gatherings(set, plan).into_iter();
        each.map(|found| found.from.to_owned()).collect()
    }

    /// Returns the existing nodes on which a removal gathers a workload.
    pub(super) fn gathering_nodes(&self, set: &[&StateNode], plan: &Plan) -> BTreeSet<&str> {
        let each = self.gatherings(set, plan).into_iter();
        each.filter_map(|found| Some(self.state_node(found.on)?.name.as_str()))
            .collect()
    }

    /// Returns as much of a planned node as `suits` looks at.
    fn launched(&self, node: &PlannedNode) -> Option<StateNode> {
        let facts = self.pools.get(node.pool.as_str())?;
        Some(StateNode {
            labels: node.labels(facts.pool, facts.instance_type(&node.instance_type)?),
            taints: facts.pool.template.taints.clone(),
            allocatable: node.allocatable.clone(),
            ..StateNode::default()
        })
    }
}

impl Gathering<'_> {
    pub fn keep_reason(&self) -> KeepReason {
        KeepReason::GathersReplicas { pod: self.pod.id() }
    }
}

fn suits(node: &StateNode, pod: &Pod) -> bool {
    pod.spec.requests.fits_in(&node.allocatable) && admits(node, pod)
}
