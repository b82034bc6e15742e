//! Ends the nominations on an open node, because kube-scheduler may place those pods
//! elsewhere.

use joiner_model::{Node, NodePhase, ObjectKey, Pod, Resources, SignedDuration};

use crate::cache::StateNodeId;
use crate::context::Context;
use crate::time::seconds;

/// Room on an open node is set aside for this long. kube-scheduler backs off for 10 seconds at
/// most.
const NOMINATION_TTL: SignedDuration = seconds(20);

/// Ends the nominations that a node can no longer honour, or that kube-scheduler has not taken up
/// in time.
pub(super) fn expire_nominations(cx: &mut Context, node: &Node, id: &StateNodeId) {
    let Some(state_node) = cx.cache.state_node(id) else {
        return;
    };
    if state_node.state == NodePhase::Booting {
        return;
    }
    let requests: Resources = state_node.pods.iter().map(|pod| &pod.spec.requests).sum();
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
    if cx.timers.is_due(&ObjectKey::node(&node.name), expiry) {
        cx.cache.release_nominations_where(id, is_unbound);
    }
}
