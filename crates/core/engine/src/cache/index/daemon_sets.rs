//! Which DaemonSets belong on a node, and whether the node is still waiting for their pods.

use std::sync::Arc;

use joiner_model::{DaemonSet, Effect, Labels, Node, Pod, Taint, keys};

use super::{Index, StateNodeId};

/// Returns whether a new node should be held for its planned pods. With binding off, that still
/// keeps other pods from taking the room of DaemonSet pods.
pub(crate) fn needs_landing(index: &Index, id: &StateNodeId) -> bool {
    index.settings().bind_pods || awaits_daemon(index, id)
}

/// Returns whether a DaemonSet that belongs on a node, and fits there, has no pod on it yet.
pub(crate) fn awaits_daemon(index: &Index, id: &StateNodeId) -> bool {
    awaits_daemon_where(index, id, |_| true)
}

/// Returns whether the landing taint would be all that keeps such a DaemonSet's pod off the node.
pub(crate) fn blocks_daemon(index: &Index, id: &StateNodeId, node: &Node) -> bool {
    let landing = Taint::new(keys::LANDING_TAINT, Effect::NoSchedule);
    let mut others = node.taints.clone();
    others.retain(|taint| taint.key != landing.key);
    awaits_daemon_where(index, id, |set| {
        !set.spec.tolerates(&landing) && daemon_runs_on(set, &node.labels, &others)
    })
}

fn awaits_daemon_where(index: &Index, id: &StateNodeId, pick: impl Fn(&DaemonSet) -> bool) -> bool {
    let Some(state_node) = index.state_node(id) else {
        return false;
    };
    let mut free = state_node.allocatable.clone();
    for pod in state_node
        .pods
        .iter()
        .filter(|pod| pod.node_name.as_ref() == Some(&state_node.name))
    {
        free -= &pod.spec.requests;
    }
    index.daemon_sets().filter(|set| pick(set)).any(|set| {
        let belongs_to_set = |pod: &Arc<Pod>| {
            pod.is_daemon()
                && pod.namespace == set.namespace
                && pod
                    .owner
                    .as_ref()
                    .is_some_and(|owner| owner.name == set.name)
        };
        daemon_runs_on(set, &state_node.labels, &state_node.taints)
            && set.spec.requests.fits_in(&free)
            && !state_node.pods.iter().any(belongs_to_set)
    })
}

/// Returns whether a DaemonSet creates a pod for a node with these labels and taints.
pub fn daemon_runs_on(
    DaemonSet { spec, .. }: &DaemonSet,
    labels: &Labels,
    taints: &[Taint],
) -> bool {
    spec.node_selector.matches(labels)
        && (spec.node_terms.is_empty() || spec.node_terms.iter().any(|term| term.matches(labels)))
        && taints
            .iter()
            .all(|taint| taint.effect == Effect::PreferNoSchedule || spec.tolerates(taint))
}
