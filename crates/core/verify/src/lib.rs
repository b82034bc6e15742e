//! Checks that a plan is legal before anything is launched or evicted for it.
//!
//! This crate shares types with the planner but no logic, on purpose, so that a mistake in one is
//! caught by the other. A pod fits a node if kube-scheduler's filters would accept it, and only
//! required rules are checked. A rule that the running pods already broke is not held against the
//! plan.
//!
//! The time taken grows with the pods, with the nodes and their alternative types, and with the
//! pods that each distinct selector matches.

mod binding;
mod binding_round;
mod claims;
mod domains;
mod fit;
mod new_nodes;
mod node_view;
mod pod_index;
mod topology;
mod violation;

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_model::{NodePhase, Plan, PlannedNode, Pod, Preemptors, Snapshot, StateNode};
use rustc_hash::{FxHashMap, FxHashSet};

pub use binding::BindingChecker;
pub use binding_round::BindingRound;
pub use violation::{Rule, Violation};

use fit::{NodeRoom, PodLoad};
use node_view::NodeView;
use pod_index::{PodIndex, Presence};

/// The pods that a plan puts on each existing node, by the node's name.
type PodsByNode<'a> = BTreeMap<&'a str, Vec<&'a Pod>>;

/// Returns every rule that `plan` breaks.
pub fn check(snapshot: &Snapshot, plan: &Plan) -> Vec<Violation> {
    let snapshot = &*snapshot.after_moving(plan.placed_pods());
    let mut violations = Vec::new();
    check_names(snapshot, plan, &mut violations);
    let mut placed = PodsByNode::new();
    for placement in &plan.placements {
        placed
            .entry(&placement.state_node)
            .or_default()
            .extend(placement.pods.iter().map(Arc::as_ref));
    }
    check_state_nodes(snapshot, &placed, &mut violations);
    let bought = new_nodes::check(snapshot, &plan.nodes, &mut violations);
    claims::check(snapshot, &placed, &bought, &mut violations);
    let has_anti_affinity = |state_node: &Arc<StateNode>| {
        state_node
            .pods
            .iter()
            .any(|pod| !pod.spec.anti_affinity.is_empty())
    };
    let has_topology_rules = snapshot
        .pending
        .iter()
        .any(|pod| topology::keys_of(&pod.spec).next().is_some())
        || snapshot
            .daemon_sets
            .iter()
            .any(|daemon| !daemon.spec.anti_affinity.is_empty())
        || snapshot.state_nodes.iter().any(has_anti_affinity);
    if has_topology_rules {
        topology::check(
            snapshot,
            &final_state(snapshot, &placed, &bought),
            &mut violations,
        );
    }
    violations.dedup();
    violations
}

/// Returns every rule that forbids binding `pod` to `state_node` now. To check several bindings in
/// a row, use a [`BindingChecker`].
pub fn check_binding(snapshot: &Snapshot, state_node: &str, pod: &Pod) -> Vec<Violation> {
    BindingChecker::new(snapshot).violations(state_node, pod)
}

/// Checks that each pending pod is in the plan exactly once, and that no two nodes share a name.
fn check_names<'a>(snapshot: &'a Snapshot, plan: &'a Plan, violations: &mut Vec<Violation>) {
    let key = |pod: &'a Pod| (&pod.namespace, &pod.name);
    let mut times: FxHashMap<_, usize> = snapshot.pending.iter().map(|pod| (key(pod), 0)).collect();
    let lists = (plan.nodes.iter().map(|node| &node.pods))
        .chain(plan.placements.iter().map(|placement| &placement.pods))
        .chain(plan.unplaced.iter().map(|unplaced| &unplaced.pods));
    for pod in lists.flatten() {
        match times.get_mut(&key(pod)) {
            Some(times) => *times += 1,
            None => violations.push(Violation::of_pod(pod, Rule::UnknownPod)),
        }
    }
    if times.values().any(|times| *times != 1) {
        let wrong = snapshot
            .pending
            .iter()
            .map(|pod| (pod, times[&key(pod)]))
            .filter(|(_, times)| *times != 1);
        violations.extend(wrong.map(|(pod, times)| Violation::of_pod(pod, Rule::NotOnce(times))));
    }
    let mut names: FxHashSet<_> = snapshot
        .state_nodes
        .iter()
        .map(|state_node| &state_node.name)
        .collect();
    let repeated = plan.nodes.iter().filter(|node| !names.insert(&node.name));
    violations.extend(repeated.map(|node| Violation::of_node(&node.name, Rule::NameTaken)));
}

fn check_state_nodes(snapshot: &Snapshot, placed: &PodsByNode, violations: &mut Vec<Violation>) {
    let state_nodes: FxHashMap<_, _> = snapshot
        .state_nodes
        .iter()
        .map(|state_node| (state_node.name.as_str(), state_node))
        .collect();
    let preemptors = Preemptors::of(snapshot);
    for (name, pods) in placed {
        match state_nodes.get(name) {
            None => violations.push(Violation::of_node(name, Rule::UnknownNode)),
            Some(state_node) if !state_node.state.takes_pods() => {
                violations.push(Violation::of_node(name, Rule::NodeClosed))
            }
            Some(state_node) => {
                let load = PodLoad::new(
                    &snapshot.storage,
                    NodeView::of(state_node),
                    pods.iter().copied(),
                    violations,
                );
                let room = room_for(snapshot, &preemptors, state_node, pods);
                load.check(NodeView::of(state_node), &room, violations);
            }
        }
    }
}

/// Returns the room on an existing node. It includes that of placeholder DaemonSets if all of the
/// pods would preempt them.
fn room_for<'a>(
    snapshot: &'a Snapshot,
    preemptors: &Preemptors,
    state_node: &'a StateNode,
    pods: &[&Pod],
) -> NodeRoom<'a> {
    let settings = &snapshot.settings;
    let mut room = NodeRoom::of(snapshot, state_node, |_| true);
    if pods.iter().all(|pod| preemptors.includes(pod)) {
        let running = state_node.pods.iter().filter(|pod| pod.is_daemon());
        let awaited = fit::awaited_daemons(snapshot, state_node, |_| true);
        (running.map(|pod| &pod.spec))
            .chain(awaited.map(|daemon| &daemon.spec))
            .filter(|spec| settings.is_below_cutoff(spec))
            .for_each(|spec| room.preempt(spec));
    }
    room
}

/// Returns a filter for the running pods that topology rules need to see.
///
/// A running pod matters only if it has anti-affinity, or if a planned pod's rule can count it. A
/// spread counts pods in its own namespace, and an affinity or anti-affinity in any.
fn running_pods_that_matter<'a>(
    placed: impl Iterator<Item = &'a Pod>,
    bought: &[(NodeView<'a>, &'a PlannedNode)],
) -> impl Fn(&Pod) -> bool {
    let mut everywhere = false;
    let mut namespaces = FxHashSet::default();
    for pod in placed.chain(
        bought
            .iter()
            .flat_map(|(_, node)| node.pods.iter().map(Arc::as_ref)),
    ) {
        everywhere |= !pod.spec.affinity.is_empty() || !pod.spec.anti_affinity.is_empty();
        if !pod.spec.spread.is_empty() {
            namespaces.insert(pod.namespace.as_str());
        }
    }
    move |pod| {
        everywhere
            || !pod.spec.anti_affinity.is_empty()
            || namespaces.contains(pod.namespace.as_str())
    }
}

/// Indexes the pods as they will be once the plan is carried out.
fn final_state<'a>(
    snapshot: &'a Snapshot,
    placed: &PodsByNode<'a>,
    bought: &[(NodeView<'a>, &'a PlannedNode)],
) -> PodIndex<'a> {
    let mut index = PodIndex::new(&snapshot.namespaces);
    let matters = running_pods_that_matter(placed.values().flatten().copied(), bought);
    index.leaving = (snapshot.state_nodes.iter())
        .filter(|state_node| state_node.state == NodePhase::Leaving)
        .map(|state_node| (state_node.name.as_str(), NodeView::of(state_node)))
        .collect();
    for state_node in snapshot
        .state_nodes
        .iter()
        .filter(|state_node| !state_node.is_vacated())
    {
        let position = index.add_node(NodeView::of(state_node));
        let running = state_node.pods.iter().filter(|pod| matters(pod));
        running.for_each(|pod| index.add_pod(position, pod, Presence::of_running(pod)));
        fit::awaited_daemons(snapshot, state_node, |_| true)
            .for_each(|daemon| index.add_daemon(position, daemon));
        placed
            .get(state_node.name.as_str())
            .into_iter()
            .flatten()
            .for_each(|pod| index.add_pod(position, pod, Presence::Planned));
    }
    for (new, node) in bought {
        let position = index.add_node(*new);
        let daemons = snapshot
            .daemon_sets
            .iter()
            .filter(|daemon| new.runs(&daemon.spec));
        daemons.for_each(|daemon| index.add_daemon(position, daemon));
        node.pods
            .iter()
            .for_each(|pod| index.add_pod(position, pod, Presence::Planned));
    }
    index
}
