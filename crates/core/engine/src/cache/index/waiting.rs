//! Which pods wait for a plan.
//!
//! A pod waits if kube-scheduler has marked it unschedulable, or if its node is being drained, and
//! it is not nominated for any node. The provisioner plans for exactly these pods.

use std::sync::Arc;

use joiner_model::{DoNotDisrupt, Phase, Pod, keys};

use super::nodes::Departure;
use super::pods::PodId;
use super::{Index, StateNodeId, is_tainted};

impl Index {
    pub(super) fn apply_pod(&mut self, pod: Arc<Pod>) {
        let id = PodId::from(pod.id());
        match self.pods.get(&id) {
            Some(old) if *old == pod => return,
            Some(old) if old.uid != pod.uid => self.remove_pod(&id),
            _ => {}
        }
        let old = self.pods.insert(&id, &pod);
        self.revision += 1;
        if let Some(old) = old.as_ref().filter(|old| old.node_name != pod.node_name) {
            self.node_of_pod_changed(old);
        }
        self.node_of_pod_changed(&pod);
        if pod.node_name.is_some() {
            self.note_transitions(old.as_deref(), &pod);
        }
        let became_unschedulable = pod.unschedulable && old.is_some_and(|old| !old.unschedulable);
        self.review_nomination(&id, &pod, became_unschedulable);
        if pod.node_name.is_none() && self.needs_room(&pod) {
            self.inherit_nomination(&id, &pod);
        }
        self.update_waiting(&id);
    }

    pub(super) fn remove_pod(&mut self, id: &str) {
        let Some((id, pod)) = self.pods.remove(id) else {
            return;
        };
        self.revision += 1;
        self.node_of_pod_changed(&pod);
        self.vacate_nomination(&id);
        if pod.node_name.is_some() && pod.is_movable() {
            self.changes.pod_events.push(pod);
        }
    }

    fn node_of_pod_changed(&mut self, pod: &Pod) {
        if let Some(node) = &pod.node_name {
            self.state_node_changed(&StateNodeId::Node(node.clone()));
        }
    }

    /// Lists a bound pod among the changes if it has just arrived, started or begun to leave.
    fn note_transitions(&mut self, old: Option<&Pod>, pod: &Arc<Pod>) {
        if old.is_some_and(|old| old.node_name.is_some() && old.is_movable()) != pod.is_movable() {
            self.changes.pod_events.push(pod.clone());
        }
        if old.is_some_and(|old| old.node_name.is_none()) {
            self.changes.pods_bound.push(pod.clone());
        }
        if old.is_some_and(|old| old.phase == Phase::Pending) && pod.phase == Phase::Running {
            self.changes.pods_started.push(pod.clone());
        }
    }

    pub(super) fn departure_of(&self, node: &str) -> Departure {
        self.nodes
            .node_entry(node)
            .map_or(Departure::Staying, |entry| entry.departure)
    }

    /// Returns whether the pod, or the pod that will replace it, has yet to find a node.
    pub(super) fn needs_room(&self, pod: &Pod) -> bool {
        let Some(node) = &pod.node_name else {
            return pod.is_movable();
        };
        // A StatefulSet creates the replacement only once the pod is gone, so a terminating pod
        // still needs room.
        let is_replaced_late = !pod.is_finished()
            && pod
                .owner
                .as_ref()
                .is_some_and(|owner| owner.kind == "StatefulSet");
        self.departure_of(node) != Departure::Staying && (pod.is_movable() || is_replaced_late)
    }

    /// Returns whether it is the provisioner's job to find room for the pod.
    pub(super) fn is_provisionable(&self, pod: &Pod) -> bool {
        if !self.needs_room(pod) {
            return false;
        }
        match pod.node_name.as_ref().map(|node| self.departure_of(node)) {
            // A pod with a `nominatedNodeName` is about to get its room by preemption.
            None => pod.unschedulable && pod.nominated_node.is_none() && !pod.spec.gated,
            Some(Departure::Draining { has_deadline }) => {
                has_deadline || pod.spec.do_not_disrupt != DoNotDisrupt::Always
            }
            Some(Departure::Staying | Departure::Tainted) => false,
        }
    }

    pub(crate) fn is_waiting(&self, pod: &Pod) -> bool {
        self.pods.waiting.contains_key(pod.id().as_str())
    }

    pub(super) fn update_waiting(&mut self, id: &PodId) {
        let waits =
            |pod: &&Arc<Pod>| self.is_provisionable(pod) && self.nominations.get(id).is_none();
        let Some(pod) = self.pods.get(id).filter(waits).cloned() else {
            self.pods.waiting.remove(id);
            return;
        };
        // An update that leaves the spec alone, such as a new status, starts no new batch.
        if self
            .pods
            .waiting
            .insert(id.clone(), pod.clone())
            .is_some_and(|old| old.spec == pod.spec)
        {
            return;
        }
        if pod.node_name.is_some() {
            self.changes.displaced_pod_waits = true;
        } else {
            self.changes.unbound_pod_waits = true;
        }
    }

    /// Notes that a drain has begun, so that the node's pods need room elsewhere, or that it was
    /// called off.
    pub(crate) fn set_draining(&mut self, node: &str, draining: bool) {
        if let Some(entry) = self
            .nodes
            .node_entry_mut(node)
            .filter(|entry| entry.draining != draining)
        {
            entry.draining = draining;
            self.update_departure(node);
        }
    }

    pub(super) fn update_departure(&mut self, name: &str) {
        let Some(entry) = self.nodes.node_entry(name) else {
            return;
        };
        let deleted_claim = self
            .claim_of(&entry.node)
            .filter(|claim| claim.deleted.is_some());
        let departure = if deleted_claim.is_some() || entry.node.deleted.is_some() || entry.draining
        {
            let has_deadline = deleted_claim
                .is_none_or(|claim| claim.annotations.contains_key(keys::TERMINATION_TIMESTAMP));
            Departure::Draining { has_deadline }
        } else if is_tainted(&entry.node) {
            Departure::Tainted
        } else {
            Departure::Staying
        };
        let Some(entry) = self
            .nodes
            .node_entry_mut(name)
            .filter(|entry| entry.departure != departure)
        else {
            return;
        };
        entry.departure = departure;
        self.state_node_changed(&StateNodeId::Node(name.to_owned()));
        if departure != Departure::Staying
            && let Some(id) = self.state_node_id(name)
        {
            self.release_nominations(&id);
        }
        self.review_pods_on(name);
    }

    /// Decides afresh, for each pod on a node, whether it keeps its nomination and whether it waits
    /// for a plan.
    pub(super) fn review_pods_on(&mut self, node: &str) {
        for (id, pod) in self.pods.on_node(node).cloned().unwrap_or_default() {
            self.review_nomination(&id, &pod, false);
            self.update_waiting(&id);
        }
    }
}
