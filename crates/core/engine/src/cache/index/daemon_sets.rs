//! Which DaemonSets belong on a node, and whether the node is still waiting for their pods.

use std::sync::Arc;

use joiner_model::{DaemonSet, Effect, Labels, Pod, Taint};

use super::{Index, StateNodeId};

/// Returns whether a new node should stay cordoned. With binding off, a cordon still keeps other
/// pods from taking the room of DaemonSet pods.
pub(crate) fn needs_cordon(index: &Index, id: &StateNodeId) -> bool {
    index.settings().bind_pods || awaits_daemon(index, id)
}

/// Returns whether a DaemonSet that belongs on a node, and fits there, has no pod on it yet.
pub(crate) fn awaits_daemon(index: &Index, id: &StateNodeId) -> bool {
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
    index.daemon_sets().any(|set| {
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
