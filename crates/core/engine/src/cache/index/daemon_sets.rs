//! Which DaemonSets belong on a node, and whether the node is still waiting for their pods.

use std::sync::Arc;

use joiner_model::{DaemonSet, Effect, Labels, Pod, Taint};

use super::{Index, StateNodeId};

/// Without binding, a cordon still keeps the DaemonSets' room for them.
pub(crate) fn needs_cordon(index: &Index, machine: &StateNodeId) -> bool {
    index.settings().bind_pods || awaits_daemon(index, machine)
}

/// Whether a DaemonSet that belongs on a machine, and fits there, has no pod bound to it yet.
pub(crate) fn awaits_daemon(index: &Index, machine: &StateNodeId) -> bool {
    let Some(state_node) = index.state_node(machine) else { return false };
    let mut free = state_node.allocatable.clone();
    state_node
        .pods
        .iter()
        .filter(|pod| pod.node_name.as_ref() == Some(&state_node.name))
        .for_each(|pod| free -= &pod.spec.requests);
    index.daemon_sets().any(|set| {
        let is_its_own = |pod: &Arc<Pod>| {
            pod.is_daemon()
                && pod.namespace == set.namespace
                && pod.owner.as_ref().is_some_and(|owner| owner.name == set.name)
        };
        daemon_runs_on(set, &state_node.labels, &state_node.taints)
            && set.spec.requests.fits_in(&free)
            && !state_node.pods.iter().any(is_its_own)
    })
}

/// Whether a DaemonSet makes a pod for a node with these labels and taints.
pub fn daemon_runs_on(DaemonSet { spec, .. }: &DaemonSet, labels: &Labels, taints: &[Taint]) -> bool {
    spec.node_selector.matches(labels)
        && (spec.node_terms.is_empty() || spec.node_terms.iter().any(|term| term.matches(labels)))
        && taints.iter().all(|taint| taint.effect == Effect::PreferNoSchedule || spec.tolerates(taint))
}
