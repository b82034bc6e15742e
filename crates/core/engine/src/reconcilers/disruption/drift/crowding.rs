//! Finds the DaemonSet pods that lack room on their node, for which the node is replaced.

use std::sync::Arc;

use joiner_model::{Node, NodeClaim, NodePhase, Pod, Resources, SignedDuration};

use super::super::evaluator::Evaluator;
use crate::cache::{StateNodeId, is_initialized};
use crate::time::{later, seconds};

/// A preemptor may start this long before the DaemonSet controller has replaced its victim.
const RECREATION_LAG: SignedDuration = seconds(15);

/// Returns whether a pod has taken the room of a DaemonSet's pod by its higher priority. The owner
/// of those priorities wants that, and it would happen on a replacement too.
fn has_preempted(pod: &Pod, daemon: &Pod) -> bool {
    pod.spec.priority > daemon.spec.priority
        && !pod.is_daemon()
        && pod
            .started
            .is_none_or(|started| later(started, RECREATION_LAG) >= daemon.created)
}

impl<'a> Evaluator<'a> {
    /// Returns a DaemonSet's pod that kube-scheduler has given up on, because the node's other pods
    /// have its room.
    pub fn crowded_daemon(&self, claim: &NodeClaim, node: &Node) -> Option<&'a Pod> {
        if !is_initialized(node) {
            return None;
        }
        let waiting = self.stuck_daemons.get(node.name.as_str())?;
        let state_node = self
            .index
            .state_node(&StateNodeId::Claim(claim.name.clone()))
            .filter(|state_node| state_node.state != NodePhase::Booting)?;
        // Plans keep no room for a DaemonSet below the cutoff, so a replacement would have none.
        let cutoff = self.index.settings().priority_cutoff.unwrap_or(i32::MIN);
        waiting.iter().copied().find(|daemon| {
            let counts = |pod: &&Arc<Pod>| pod.deleted.is_none() && !has_preempted(pod, daemon);
            let others = state_node.pods.iter().filter(counts);
            let used: Resources = others.map(|pod| &pod.spec.requests).sum();
            let mut free = state_node.allocatable.clone();
            free -= &used;
            let is_short = |(name, amount): (&str, i64)| {
                amount > free.get(name) && state_node.allocatable.get(name) > 0
            };
            daemon.spec.priority >= cutoff && daemon.spec.requests.iter().any(is_short)
        })
    }
}
