//! Snapshots of the cluster for the planner and the verifier. A snapshot shares every state node
//! that has not changed.

use std::collections::BTreeSet;
use std::sync::Arc;

use joiner_model::{Pod, Snapshot, StateNode};

use super::Index;
use super::pods::has_wide_anti_affinity;

impl Index {
    /// Takes a snapshot in which every pod that needs room and is not nominated is pending.
    pub fn snapshot(&self) -> Snapshot {
        let unbound = self
            .pods
            .unbound()
            .iter()
            .filter(|(id, pod)| pod.is_movable() && self.nominations.get(id).is_none());
        let displaced = self.waiting().filter(|pod| pod.node_name.is_some());
        // As in the controller, displaced pods have the first claim on room.
        let pending = displaced.chain(unbound.map(|(_, pod)| pod));
        self.snapshot_for(pending.cloned().collect())
    }

    /// Takes a snapshot with these pending pods. Its state nodes include the pods that are
    /// nominated for them.
    pub fn snapshot_for(&self, pending: Vec<Arc<Pod>>) -> Snapshot {
        let nodes = self
            .nodes
            .node_entries()
            .map(|entry| self.planned_state_node(&entry.built, None, Some(&entry.node)));
        let without_node = self
            .nodes
            .claim_entries()
            .filter(|entry| self.node_of(&entry.claim).is_none());
        let claims = without_node
            .map(|entry| self.planned_state_node(&entry.built, Some(&entry.claim), None));
        Snapshot {
            pools: self.pools().map(|pool| self.supply_of(pool)).collect(),
            unavailable_offerings: self.unavailable_offerings().keys().cloned().collect(),
            pending,
            ..self.snapshot_of(nodes.chain(claims).collect())
        }
    }

    /// Takes a snapshot of what kube-scheduler would see when it made these bindings, which is only
    /// the bound pods. Nodes other than the targets are left out unless a spread or an affinity can
    /// involve them.
    pub(crate) fn snapshot_for_binding(&self, bindings: &[(String, Arc<Pod>)]) -> Snapshot {
        let depends_on_other_nodes = |pod: &Pod| {
            has_wide_anti_affinity(pod)
                || !pod.spec.affinity.is_empty()
                || pod.spec.spread.iter().any(|spread| spread.required)
        };
        let needs_all = self.pods.any_has_wide_anti_affinity()
            || bindings.iter().any(|(_, pod)| depends_on_other_nodes(pod));
        let targets: BTreeSet<_> = bindings.iter().map(|(node, _)| node).collect();
        let entries = self
            .nodes
            .node_entries()
            .filter(|entry| needs_all || targets.contains(&entry.node.name));
        let state_nodes = entries.map(|entry| {
            self.actual_state_node(&entry.built, None, Some(&entry.node))
                .clone()
        });
        self.snapshot_of(state_nodes.collect())
    }

    pub(super) fn snapshot_of(&self, state_nodes: Vec<Arc<StateNode>>) -> Snapshot {
        Snapshot {
            settings: self.settings.clone(),
            daemon_sets: self
                .daemon_sets()
                .map(|set| self.with_lessons(set))
                .collect(),
            namespaces: self.objects.namespaces().clone(),
            storage: self.objects.storage().clone(),
            devices: self.objects.devices().clone(),
            state_nodes,
            ..Snapshot::default()
        }
    }
}
