//! Makes new nodes differ from their plan, as operators, admission webhooks and user data do.

use std::sync::Arc;

use joiner_model::{Node, Object, Pod, SignedDuration, Taint, keys};

use super::Sim;

/// How the nodes that join from now on differ from what their NodeClaims say.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct NodeSurprises {
    /// Only the nodes of this NodePool differ, if one is named.
    pub pool: Option<String>,
    pub taint: Option<SurpriseTaint>,
    /// The node gets this label, with the value `true`, this long after it appears.
    pub late_label: Option<(String, SignedDuration)>,
    /// Admission removes this label when Joiner registers the node.
    pub lost_label: Option<String>,
    /// The kubelet reserves this many more millicores than estimated.
    pub reserved_cpu: i64,
    /// Admission adds this many millicores to each DaemonSet's pods, in every NodePool.
    pub daemon_sidecar_cpu: i64,
}

/// A taint that no NodePool declares.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct SurpriseTaint {
    pub taint: Taint,
    /// It comes this long after the Node appears.
    pub delay: SignedDuration,
    /// It then stays this long, or for good.
    pub length: Option<SignedDuration>,
}

impl NodeSurprises {
    fn affect(&self, node: &Node) -> bool {
        self.pool.is_none() || self.pool.as_ref() == node.labels.get(keys::NODE_POOL)
    }

    /// Changes what a kubelet reports.
    pub(super) fn shrink(&self, node: &mut Node) {
        if self.affect(node) {
            node.allocatable.cpu -= self.reserved_cpu;
        }
    }

    /// Changes an object that the controller has patched.
    pub(super) fn admit_patched(&self, object: &mut Object) {
        if let (Some(key), Object::Node(node)) = (&self.lost_label, object)
            && self.affect(node)
            && !node.labels.contains_key(keys::INITIALIZED)
        {
            Arc::make_mut(node).labels.remove(key);
        }
    }

    pub(super) fn admit(&self, pod: &mut Pod) {
        if self.daemon_sidecar_cpu > 0 && pod.is_daemon() {
            Arc::make_mut(&mut pod.spec).requests.cpu += self.daemon_sidecar_cpu;
        }
    }
}

impl Sim {
    /// Arranges what will happen to a Node that is about to appear.
    pub(super) fn plan_surprises(&mut self, node: &Node) {
        if !self.surprises.affect(node) {
            return;
        }
        let surprises = self.surprises.clone();
        if let Some(SurpriseTaint {
            taint,
            delay,
            length,
        }) = surprises.taint
        {
            if let Some(length) = length {
                let taint = taint.clone();
                self.edit_node_after(node, delay + length, move |node| {
                    node.taints.retain(|other| *other != taint)
                });
            }
            self.edit_node_after(node, delay, |node| node.taints.push(taint));
        }
        if let Some((key, delay)) = surprises.late_label {
            self.edit_node_after(node, delay, |node| {
                node.labels.insert(key, "true".into());
            });
        }
    }

    fn edit_node_after(
        &mut self,
        node: &Node,
        delay: SignedDuration,
        edit: impl FnOnce(&mut Node) + 'static,
    ) {
        let name = node.name.clone();
        self.after(delay, move |sim| sim.cluster.edit_node(&name, edit));
    }
}
