//! Whether a plan is legal. This crate shares types with the planner, and no logic.
//!
//! kube-scheduler is the judge of whether a pod fits a node, and only required rules are checked. A rule that the
//! hosts broke before the plan is not the plan's fault. The time taken grows with the pods, the nodes and their
//! alternatives, and the pods that each distinct selector matches.

mod binder;
mod census;
mod domains;
mod fault;
mod fit;
mod place;
mod purchase;
mod topology;

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_model::{NodePhase, Plan, PlannedNode, Pod, Snapshot, StateNode};
use rustc_hash::{FxHashMap, FxHashSet};

pub use binder::Binder;
pub use fault::{Fault, Rule};

use census::{Census, Standing};
use fit::{Load, Room};
use place::Place;

/// The pods that a plan puts on each host.
type Arrivals<'a> = BTreeMap<&'a str, Vec<&'a Pod>>;

/// Every rule that `plan` breaks.
pub fn check(snapshot: &Snapshot, plan: &Plan) -> Vec<Fault> {
    let mut faults = Vec::new();
    check_names(snapshot, plan, &mut faults);
    let mut arrivals = Arrivals::new();
    for placement in &plan.placements {
        arrivals.entry(&placement.state_node).or_default().extend(placement.pods.iter().map(Arc::as_ref));
    }
    check_state_nodes(snapshot, &arrivals, &mut faults);
    let bought = purchase::check(snapshot, &plan.nodes, &mut faults);
    let repels = |state_node: &Arc<StateNode>| state_node.pods.iter().any(|pod| !pod.spec.anti_affinity.is_empty());
    let entangled = snapshot.pending.iter().any(|pod| topology::keys_of(&pod.spec).next().is_some())
        || snapshot.daemon_sets.iter().any(|daemon| !daemon.spec.anti_affinity.is_empty())
        || snapshot.state_nodes.iter().any(repels);
    if entangled {
        topology::check(snapshot, &final_state(snapshot, &arrivals, &bought), &mut faults);
    }
    faults.dedup();
    faults
}

/// Every rule that forbids binding `pod` to `state_node` now. For several in a row, use a [`Binder`].
pub fn check_binding(snapshot: &Snapshot, state_node: &str, pod: &Pod) -> Vec<Fault> {
    Binder::new(snapshot).faults(state_node, pod)
}

/// Each pending pod is there once, and no two nodes share a name.
fn check_names<'a>(snapshot: &'a Snapshot, plan: &'a Plan, faults: &mut Vec<Fault>) {
    let key = |pod: &'a Pod| (&pod.namespace, &pod.name);
    let mut times: FxHashMap<_, usize> = snapshot.pending.iter().map(|pod| (key(pod), 0)).collect();
    let lists = (plan.nodes.iter().map(|node| &node.pods))
        .chain(plan.placements.iter().map(|placement| &placement.pods))
        .chain(plan.unplaced.iter().map(|unplaced| &unplaced.pods));
    for pod in lists.flatten() {
        match times.get_mut(&key(pod)) {
            Some(times) => *times += 1,
            None => faults.push(Fault::of_pod(pod, Rule::UnknownPod)),
        }
    }
    if times.values().any(|times| *times != 1) {
        let wrong = snapshot.pending.iter().map(|pod| (pod, times[&key(pod)])).filter(|(_, times)| *times != 1);
        faults.extend(wrong.map(|(pod, times)| Fault::of_pod(pod, Rule::NotOnce(times))));
    }
    let mut names: FxHashSet<_> = snapshot.state_nodes.iter().map(|state_node| &state_node.name).collect();
    let repeated = plan.nodes.iter().filter(|node| !names.insert(&node.name));
    faults.extend(repeated.map(|node| Fault::of_node(&node.name, Rule::NameTaken)));
}

fn check_state_nodes(snapshot: &Snapshot, arrivals: &Arrivals, faults: &mut Vec<Fault>) {
    let state_nodes: FxHashMap<_, _> =
        snapshot.state_nodes.iter().map(|state_node| (state_node.name.as_str(), state_node)).collect();
    for (name, pods) in arrivals {
        match state_nodes.get(name) {
            None => faults.push(Fault::of_node(name, Rule::UnknownStateNode)),
            Some(state_node) if !state_node.state.takes_pods() => {
                faults.push(Fault::of_node(name, Rule::StateNodeClosed))
            }
            Some(state_node) => {
                let load = Load::new(&snapshot.storage, Place::of(state_node), pods.iter().copied(), faults);
                load.check(Place::of(state_node), &Room::of(snapshot, state_node, |_| true), faults);
            }
        }
    }
}

/// A pod that runs already can only break a rule by repelling a new one, or where a new one's rules look: spreads in
/// their own namespace, affinities in any.
fn residents_that_matter<'a>(
    placed: impl Iterator<Item = &'a Pod>,
    bought: &[(Place<'a>, &'a PlannedNode)],
) -> impl Fn(&Pod) -> bool {
    let mut everywhere = false;
    let mut namespaces = FxHashSet::default();
    for pod in placed.chain(bought.iter().flat_map(|(_, node)| node.pods.iter().map(Arc::as_ref))) {
        everywhere |= !pod.spec.affinity.is_empty() || !pod.spec.anti_affinity.is_empty();
        namespaces.extend((!pod.spec.spread.is_empty()).then_some(pod.namespace.as_str()));
    }
    move |pod| everywhere || !pod.spec.anti_affinity.is_empty() || namespaces.contains(pod.namespace.as_str())
}

fn final_state<'a>(
    snapshot: &'a Snapshot,
    arrivals: &Arrivals<'a>,
    bought: &[(Place<'a>, &'a PlannedNode)],
) -> Census<'a> {
    let mut census = Census::new(&snapshot.namespaces);
    let matters = residents_that_matter(arrivals.values().flatten().copied(), bought);
    for state_node in snapshot.state_nodes.iter().filter(|state_node| state_node.state != NodePhase::Leaving) {
        let place = census.add_place(Place::of(state_node));
        let residents = state_node.pods.iter().filter(|pod| matters(pod));
        residents.for_each(|pod| census.add_pod(place, pod, Standing::of_resident(pod)));
        fit::awaited_daemons(snapshot, state_node, |_| true).for_each(|daemon| census.add_daemon(place, daemon));
        arrivals
            .get(state_node.name.as_str())
            .into_iter()
            .flatten()
            .for_each(|pod| census.add_pod(place, pod, Standing::New));
    }
    for (new, node) in bought {
        let place = census.add_place(*new);
        let daemons = snapshot.daemon_sets.iter().filter(|daemon| new.runs(&daemon.spec));
        daemons.for_each(|daemon| census.add_daemon(place, daemon));
        node.pods.iter().for_each(|pod| census.add_pod(place, pod, Standing::New));
    }
    census
}
