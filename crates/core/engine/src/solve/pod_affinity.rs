//! Keeping pods that have a required pod affinity for each other together while one of their nodes
//! is leaving.
//!
//! The planner takes a leaving node for gone, and would let such a group start afresh in any zone.
//! But the group moves one pod at a time, and kube-scheduler sends each replacement to the pods
//! that have not left yet. If a PodDisruptionBudget keeps those until the replacement runs, a node
//! in another zone would never be used.

use std::collections::BTreeSet;
use std::sync::Arc;

use joiner_model::{
    AffinityTerm, NodePhase, Operator, Plan, Pod, PodSpec, Requirement, Snapshot, StateNode, keys,
};
use rustc_hash::FxHashMap;

/// Runs the planner with each such group pinned to the topology domains in which it runs.
pub(crate) fn plan(snapshot: &Snapshot) -> Plan {
    let leaving = snapshot
        .state_nodes
        .iter()
        .any(|state_node| state_node.state == NodePhase::Leaving);
    if !leaving
        || snapshot
            .pending
            .iter()
            .all(|pod| self_affinity_terms(pod).next().is_none())
    {
        return joiner_planner::plan(snapshot);
    }
    let state_nodes: FxHashMap<_, _> = snapshot
        .state_nodes
        .iter()
        .map(|state_node| (&state_node.name, &**state_node))
        .collect();
    let known = snapshot
        .state_nodes
        .iter()
        .flat_map(|state_node| &state_node.pods)
        .chain(&snapshot.pending);
    let members = known.filter(|pod| pod.is_movable() && !pod.spec.affinity.is_empty());
    let members: Vec<_> = members
        .map(|pod| {
            (
                &**pod,
                pod.node_name
                    .as_ref()
                    .and_then(|name| state_nodes.get(name).copied()),
            )
        })
        .collect();

    let mut pinned = snapshot.clone();
    let mut originals = FxHashMap::default();
    let mut specs = FxHashMap::default();
    for pod in pinned
        .pending
        .iter_mut()
        .filter(|pod| self_affinity_terms(pod).next().is_some())
    {
        let key = (
            pod.namespace.clone(),
            Arc::as_ptr(&pod.spec),
            pod.node_name.is_some(),
        );
        let spec = specs
            .entry(key)
            .or_insert_with(|| pin_to_current_domains(pod, &members))
            .clone();
        let copy = Arc::new(Pod {
            spec,
            ..Pod::clone(pod)
        });
        originals.insert(Arc::as_ptr(&copy), std::mem::replace(pod, copy));
    }
    let mut plan = joiner_planner::plan(&pinned);
    // The plan must name the real pods, not the pinned copies.
    let lists = (plan.nodes.iter_mut().map(|node| &mut node.pods))
        .chain(
            plan.placements
                .iter_mut()
                .map(|placement| &mut placement.pods),
        )
        .chain(plan.unplaced.iter_mut().map(|unplaced| &mut unplaced.pods));
    for pod in lists.flatten() {
        if let Some(original) = originals.remove(&Arc::as_ptr(pod)) {
            *pod = original;
        }
    }
    plan
}

/// Returns the pod's required affinity terms that select the pod itself. A term on the hostname is
/// left out, because a node that is leaving takes no pods and nothing can help that term.
fn self_affinity_terms(pod: &Pod) -> impl Iterator<Item = &AffinityTerm> {
    let terms = pod
        .spec
        .affinity
        .iter()
        .filter(|term| term.topology_key != keys::HOSTNAME);
    terms.filter(|term| term.selector.matches(&pod.spec.labels))
}

/// Returns the pod's spec with a node selector for the domains of its group. `members` are the pods
/// that have an affinity, each with its node if it has one. A pod that is alone in its group may go
/// anywhere.
fn pin_to_current_domains(pod: &Pod, members: &[(&Pod, Option<&StateNode>)]) -> Arc<PodSpec> {
    let mut spec = PodSpec::clone(&pod.spec);
    for term in self_affinity_terms(pod) {
        let group = || {
            members.iter().filter(|(other, _)| {
                other.namespace == pod.namespace && term.selector.matches(&other.spec.labels)
            })
        };
        let state_nodes = || group().filter_map(|(_, state_node)| *state_node);
        if state_nodes().any(|state_node| state_node.state == NodePhase::Leaving)
            && group().any(|(other, _)| other.name != pod.name)
        {
            let domains: BTreeSet<_> = state_nodes()
                .filter_map(|state_node| state_node.labels.get(&term.topology_key))
                .collect();
            spec.node_selector
                .0
                .push(Requirement::new(&term.topology_key, Operator::In, domains));
        }
    }
    Arc::new(spec)
}
