//! Ends the nominations on an open node, because kube-scheduler may place those pods
//! elsewhere.

use joiner_model::{
    ConditionType, Node, NodePhase, ObjectKey, Pod, Resources, SignedDuration, Timestamp,
};

use crate::cache::{Index, StateNodeId};
use crate::context::Context;
use crate::time::{later, seconds};

/// Room on an open node is set aside for this long. kube-scheduler backs off for 10 seconds at
/// most.
const NOMINATION_TTL: SignedDuration = seconds(20);
/// A node's local volumes may appear this long after it is initialized, since their provisioner has
/// to start, prepare the disks and find them.
const LOCAL_VOLUME_WAIT: SignedDuration = seconds(2 * 60);

/// Ends the nominations that a node can no longer honour, or that kube-scheduler has not taken up
/// in time.
pub(super) fn expire_nominations(cx: &mut Context, node: &Node, id: &StateNodeId) {
    let Some(state_node) = cx.cache.state_node(id) else {
        return;
    };
    if state_node.state == NodePhase::Booting {
        return;
    }
    // kube-scheduler preempts a placeholder for the pods that were planned in its room.
    let settings = cx.cache.settings();
    let requests: Resources = (state_node.pods.iter())
        .filter(|pod| !(pod.is_daemon() && settings.is_below_cutoff(&pod.spec)))
        .map(|pod| &pod.spec.requests)
        .sum();
    // Plans put nothing more on a partly read Node, but kube-scheduler may well use it.
    let is_open = state_node.state == NodePhase::Ready
        || (state_node.state == NodePhase::Closed && node.partly_read);
    if !is_open || !requests.fits_in(&state_node.allocatable) {
        return cx.cache.release_nominations(id);
    }
    // The clock does not run for a pod that is still on its old node, because its replacement does
    // not exist yet.
    let is_unbound = |pod: &Pod| pod.node_name.is_none();
    if !cx.cache.nominations.has_vacancy(id)
        && !cx.cache.nominated_pods(id).any(|pod| is_unbound(pod))
    {
        return cx.cache.nominations.set_expiry(id, None);
    }
    let expiry = cx
        .cache
        .nominations
        .expiry(id)
        .unwrap_or(cx.after(NOMINATION_TTL));
    cx.cache.nominations.set_expiry(id, Some(expiry));
    let due = local_volumes_due(&cx.cache, node, id).map_or(expiry, |due| due.max(expiry));
    if cx.timers.is_due(&ObjectKey::node(&node.name), due) {
        cx.cache.release_nominations_where(id, is_unbound);
    }
}

/// Returns until when a node may still get its local volumes, if a nominated pod needs one.
fn local_volumes_due(index: &Index, node: &Node, id: &StateNodeId) -> Option<Timestamp> {
    let conditions = &index.claim_of(node)?.status.conditions;
    let initialized = conditions.true_since(ConditionType::Initialized)?;
    let is_needed = index.nominated_pods(id).any(|pod| {
        pod.volume_claims.iter().any(|claim| {
            let mount = index.storage().mount(&pod.namespace, claim);
            mount.is_ok_and(|mount| mount.needs_free_volume())
        })
    });
    is_needed.then(|| later(initialized, LOCAL_VOLUME_WAIT))
}
