//! Pods that require the company of their own kind, while some of them are on a node that is leaving.
//!
//! The planner takes a leaving node for gone, and would let such a group start afresh in any zone. But the group
//! moves one pod at a time, and kube-scheduler sends each successor to the pods that have not left yet. If a
//! disruption budget keeps those until the successor runs, room in another zone is of no use, for ever.

use std::collections::BTreeSet;
use std::sync::Arc;

use joiner_model::{AffinityTerm, NodePhase, Operator, Plan, Pod, PodSpec, Requirement, Snapshot, StateNode, keys};
use rustc_hash::FxHashMap;

/// The packer's plan, with each such group kept in the domains where it runs.
pub(crate) fn plan(snapshot: &Snapshot) -> Plan {
    let leaving = snapshot.state_nodes.iter().any(|state_node| state_node.state == NodePhase::Leaving);
    if !leaving || snapshot.pending.iter().all(|pod| own_terms(pod).next().is_none()) {
        return joiner_planner::plan(snapshot);
    }
    let state_nodes: FxHashMap<_, _> =
        snapshot.state_nodes.iter().map(|state_node| (&state_node.name, &**state_node)).collect();
    let known = snapshot.state_nodes.iter().flat_map(|state_node| &state_node.pods).chain(&snapshot.pending);
    let members = known.filter(|pod| pod.is_movable() && !pod.spec.affinity.is_empty());
    let members: Vec<_> =
        members.map(|pod| (&**pod, pod.node_name.as_ref().and_then(|name| state_nodes.get(name).copied()))).collect();

    let mut tied = snapshot.clone();
    let mut originals = FxHashMap::default();
    let mut specs = FxHashMap::default();
    for pod in tied.pending.iter_mut().filter(|pod| own_terms(pod).next().is_some()) {
        let key = (pod.namespace.clone(), Arc::as_ptr(&pod.spec), pod.node_name.is_some());
        let spec = specs.entry(key).or_insert_with(|| tie(pod, &members)).clone();
        let copy = Arc::new(Pod { spec, ..Pod::clone(pod) });
        originals.insert(Arc::as_ptr(&copy), std::mem::replace(pod, copy));
    }
    let mut plan = joiner_planner::plan(&tied);
    let lists = (plan.nodes.iter_mut().map(|node| &mut node.pods))
        .chain(plan.placements.iter_mut().map(|placement| &mut placement.pods))
        .chain(plan.unplaced.iter_mut().map(|unplaced| &mut unplaced.pods));
    for pod in lists.flatten() {
        if let Some(original) = originals.remove(&Arc::as_ptr(pod)) {
            *pod = original;
        }
    }
    plan
}

/// A host that is leaving takes no pods, so a term on the hostname is beyond help.
fn own_terms(pod: &Pod) -> impl Iterator<Item = &AffinityTerm> {
    let terms = pod.spec.affinity.iter().filter(|term| term.topology_key != keys::HOSTNAME);
    terms.filter(|term| term.selector.matches(&pod.spec.labels))
}

/// `members` come with the host that they run on, if any. A pod that is alone of its kind may go anywhere.
fn tie(pod: &Pod, members: &[(&Pod, Option<&StateNode>)]) -> Arc<PodSpec> {
    let mut spec = PodSpec::clone(&pod.spec);
    for term in own_terms(pod) {
        let group = || {
            members
                .iter()
                .filter(|(other, _)| other.namespace == pod.namespace && term.selector.matches(&other.spec.labels))
        };
        let state_nodes = || group().filter_map(|(_, state_node)| *state_node);
        if state_nodes().any(|state_node| state_node.state == NodePhase::Leaving)
            && group().any(|(other, _)| other.name != pod.name)
        {
            let domains: BTreeSet<_> =
                state_nodes().filter_map(|state_node| state_node.labels.get(&term.topology_key)).collect();
            spec.node_selector.0.push(Requirement::new(&term.topology_key, Operator::In, domains));
        }
    }
    Arc::new(spec)
}
