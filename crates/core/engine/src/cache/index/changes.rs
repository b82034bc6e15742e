//! The work queue of the reconcilers: what has changed, gone or come due since they last ran.

use std::collections::BTreeSet;
use std::sync::Arc;

use joiner_model::{Kind, ObjectKey, Pod};

use super::{Index, StateNodeId};

/// What one round of reconcilers has to look at.
#[derive(Debug, Default)]
pub(crate) struct Changes {
    /// A node is also listed when its NodeClaim, or a pod or a volume on it, has changed.
    pub nodes: BTreeSet<String>,
    /// A NodeClaim is also listed when its node is.
    pub claims: BTreeSet<String>,
    pub pools: BTreeSet<String>,
    pub classes: BTreeSet<String>,
    /// These are the objects of every other kind, except pods.
    pub others: BTreeSet<ObjectKey>,
    /// These NodePools have gained or lost a node, or capacity.
    pub usage: BTreeSet<String>,
    /// These pods were bound to a node, or finished, began to terminate or vanished there.
    /// DaemonSet pods are left out.
    pub pod_events: Vec<Arc<Pod>>,
    pub pods_bound: Vec<Arc<Pod>>,
    pub pods_started: Vec<Arc<Pod>>,
    /// An unbound pod began to wait for a plan.
    pub unbound_pod_waits: bool,
    /// A pod on a node that is being drained began to wait for a plan.
    pub displaced_pod_waits: bool,
    /// Something happened that may help a pod that could not be placed.
    pub supply: bool,
}

impl Changes {
    pub fn is_empty(&self) -> bool {
        [
            &self.nodes,
            &self.claims,
            &self.pools,
            &self.classes,
            &self.usage,
        ]
        .iter()
        .all(|names| names.is_empty())
            && [&self.pod_events, &self.pods_bound, &self.pods_started]
                .iter()
                .all(|pods| pods.is_empty())
            && self.others.is_empty()
            && !(self.unbound_pod_waits || self.displaced_pod_waits || self.supply)
    }
}

impl Index {
    pub(crate) fn take_changes(&mut self) -> Changes {
        std::mem::take(&mut self.changes)
    }

    /// Lists an object among the changes, so that it is reconciled again.
    pub(crate) fn requeue(&mut self, key: &ObjectKey) {
        match key.kind {
            Kind::Pod => {}
            Kind::Node => self.requeue_state_node(&StateNodeId::Node(key.name.clone())),
            Kind::NodeClaim => self.requeue_state_node(&StateNodeId::Claim(key.name.clone())),
            Kind::NodePool => {
                self.changes.pools.insert(key.name.clone());
            }
            Kind::NodeClass => {
                self.changes.classes.insert(key.name.clone());
            }
            _ => {
                self.changes.others.insert(key.clone());
            }
        }
    }

    /// Replaces the changes with every object there is, as a controller that has just started
    /// needs.
    pub(crate) fn requeue_all(&mut self) {
        let unbound_pod_waits = self.waiting().any(|pod| pod.node_name.is_none());
        let displaced_pod_waits = self.waiting().any(|pod| pod.node_name.is_some());
        self.changes = Changes {
            nodes: self.nodes().map(|node| node.name.clone()).collect(),
            claims: self.claims().map(|claim| claim.name.clone()).collect(),
            pools: self.pools.keys().cloned().collect(),
            classes: self.classes.keys().cloned().collect(),
            others: self.objects.keys().cloned().collect(),
            unbound_pod_waits,
            displaced_pod_waits,
            supply: true,
            ..Changes::default()
        };
    }

    /// Notes that pods which could not be placed are worth planning again.
    pub(crate) fn supply_changed(&mut self) {
        self.revision += 1;
        self.changes.supply = true;
    }

    /// Requeues a state node, and has it built afresh for the next snapshot.
    pub(super) fn state_node_changed(&mut self, id: &StateNodeId) {
        self.revision += 1;
        let (claim, node) = self.nodes.names_of(id);
        self.nodes.invalidate(claim.as_deref(), node.as_deref());
        self.changes.claims.extend(claim);
        self.changes.nodes.extend(node);
    }

    fn requeue_state_node(&mut self, id: &StateNodeId) {
        let (claim, node) = self.nodes.names_of(id);
        self.changes.claims.extend(claim);
        self.changes.nodes.extend(node);
    }
}
