//! When a nomination begins, passes to another pod and ends.
//!
//! A plan nominates each pod for a state node, which sets room aside there. The nomination belongs
//! to the pod's shape, not to the pod. When the pod is deleted the nomination falls vacant and the
//! next pod of that shape takes it, so a plan outlives the pods that it was made for. A pod on a
//! node that is leaving holds a nomination for the pod that will replace it. A nomination ends when
//! its pod is bound, wherever that is.
//!
//! This is Karpenter's sense of the word. The engine never writes a pod's `nominatedNodeName`.

use std::sync::Arc;

use joiner_model::annotations::PLANNED_PODS;
use joiner_model::{NodeClaim, Pod};

use super::nominations::Nomination;
use super::pods::PodId;
use super::{Index, PodShape, StateNodeId};
use crate::buffer_pods::is_buffer_pod;

impl Index {
    /// Returns whether room on a node is set aside for pods. Such a node is not empty, whatever
    /// runs on it.
    pub fn is_nominated(&self, node: &StateNodeId) -> bool {
        self.nominations.contains_node(node)
    }

    pub fn nominated_pods(&self, node: &StateNodeId) -> impl Iterator<Item = &Arc<Pod>> + use<'_> {
        self.nominations
            .pods_for(node)
            .filter_map(|id| self.pods.get(id))
    }

    /// Returns the state node that a pod is waiting for.
    pub fn nominated_node(&self, pod: &Pod) -> Option<&StateNodeId> {
        self.nominations
            .get(&pod.id())
            .map(|nomination| &nomination.node)
    }

    /// Nominates pods as a plan says. The plan took the node's vacant nominations for free room, so
    /// those end.
    pub(crate) fn nominate(&mut self, node: &StateNodeId, pods: &[Arc<Pod>]) {
        if pods.iter().all(|pod| is_buffer_pod(pod)) {
            return;
        }
        self.nominations.clear_vacant(node);
        for planned in pods.iter().filter(|pod| !is_buffer_pod(pod)) {
            let id = PodId::from(planned.id());
            self.end_nomination(&id);
            match self.pods.get(&id).filter(|pod| self.needs_room(pod)) {
                Some(pod) => self.begin_nomination(&id, &pod.clone(), node.clone()),
                None => self
                    .nominations
                    .update_vacant(node, PodShape::of(planned), |count| count + 1),
            }
        }
        self.nominations.set_expiry(node, None);
        self.nominations_changed(node);
    }

    /// Brings back the nominations that are stored on a NodeClaim, less those of the pods that have
    /// arrived. They are vacant until [`Self::fill_vacant_nominations`] is called.
    pub(crate) fn restore_nominations(&mut self, claim: &NodeClaim) {
        let id = StateNodeId::Claim(claim.name.clone());
        let Some(mut counts) = PLANNED_PODS
            .read(&claim.annotations)
            .and_then(PodShape::decode_counts)
        else {
            return;
        };
        if claim.deleted.is_some() || self.is_nominated(&id) {
            return;
        }
        let arrived = self
            .node_of(claim)
            .into_iter()
            .flat_map(|node| self.pods_on(&node.name));
        for pod in arrived.filter(|pod| pod.is_movable()) {
            if let Some(count) = counts.get_mut(&PodShape::of(pod)) {
                *count = count.saturating_sub(1);
            }
        }
        for (shape, count) in counts {
            self.nominations.update_vacant(&id, shape, |_| count);
        }
        self.nominations_changed(&id);
    }

    /// Gives vacant nominations to the pods that wait for a plan. Unbound pods are served first.
    pub(crate) fn fill_vacant_nominations(&mut self) {
        if !self.nominations.any_vacant() {
            return;
        }
        let mut waiting: Vec<_> = self.pods.waiting.clone().into_iter().collect();
        waiting.sort_by_key(|(_, pod)| pod.node_name.is_some());
        for (id, pod) in &waiting {
            self.inherit_nomination(id, pod);
        }
    }

    pub(crate) fn release_nominations(&mut self, node: &StateNodeId) {
        self.release_nominations_where(node, |_| true);
    }

    /// Ends a node's vacant nominations, and those of the pods that are picked. Those pods may wait
    /// for a plan again.
    pub(crate) fn release_nominations_where(
        &mut self,
        node: &StateNodeId,
        pick: impl Fn(&Pod) -> bool,
    ) {
        if !self.is_nominated(node) {
            return;
        }
        self.nominations.clear_vacant(node);
        let picked: Vec<_> = self
            .nominated_pods(node)
            .filter(|pod| pick(pod))
            .map(|pod| pod.id())
            .collect();
        for id in picked.into_iter().map(PodId::from) {
            self.nominations.remove(&id);
            self.update_waiting(&id);
        }
        self.nominations_changed(node);
    }

    /// Gives a pod a vacant nomination of its shape, or the nomination of a pod that it replaces,
    /// if there is one.
    pub(super) fn inherit_nomination(&mut self, id: &PodId, pod: &Pod) {
        let nominations = &self.nominations;
        if nominations.get(id).is_some()
            || !(nominations.any_vacant() || nominations.any_predecessor())
        {
            return;
        }
        let shape = PodShape::of(pod);
        // kube-scheduler has tried every node that is open to it before it calls a pod
        // unschedulable.
        let is_usable = |node: &StateNodeId| {
            pod.node_name.is_some() || !pod.unschedulable || !self.is_open_to_scheduler(node)
        };
        let vacancy = nominations
            .nodes_with_vacancy(shape)
            .find(|node| is_usable(node))
            .cloned();
        if let Some(node) = vacancy {
            self.nominations
                .update_vacant(&node, shape, |count| count - 1);
            return self.begin_nomination(id, pod, node);
        }
        if pod.node_name.is_some() {
            return;
        }
        // A replacement that is created before its predecessor is evicted takes over the
        // predecessor's nomination.
        let can_hand_over = |other: &&PodId| {
            self.pods
                .get(other)
                .is_some_and(|other| !self.is_provisionable(other))
                && nominations
                    .get(other)
                    .is_some_and(|nomination| is_usable(&nomination.node))
        };
        let predecessor = nominations.predecessors(shape).find(can_hand_over).cloned();
        if let Some(nomination) = predecessor.and_then(|other| self.nominations.remove(&other)) {
            self.begin_nomination(id, pod, nomination.node);
        }
    }

    /// Ends or vacates a pod's nomination if the pod has no more use for it.
    pub(super) fn review_nomination(&mut self, id: &PodId, pod: &Pod, became_unschedulable: bool) {
        let Some(nomination) = self.nominations.get(id) else {
            return;
        };
        let still_needed =
            self.needs_room(pod) && nomination.for_replacement == pod.node_name.is_some();
        let refused_by_scheduler =
            became_unschedulable && self.is_open_to_scheduler(&nomination.node);
        if still_needed && !refused_by_scheduler {
            self.state_node_changed(&nomination.node.clone());
        } else if pod.is_movable() {
            self.end_nomination(id);
        } else {
            self.vacate_nomination(id);
        }
    }

    /// Keeps a departing pod's room for the next pod of its shape.
    pub(super) fn vacate_nomination(&mut self, id: &PodId) {
        if let Some(nomination) = self.nominations.remove(id) {
            self.nominations
                .update_vacant(&nomination.node, nomination.shape, |count| {
                    count.saturating_add(1)
                });
            self.nominations_changed(&nomination.node);
        }
    }

    fn end_nomination(&mut self, id: &PodId) {
        if let Some(nomination) = self.nominations.remove(id) {
            self.nominations_changed(&nomination.node);
        }
    }

    fn begin_nomination(&mut self, id: &PodId, pod: &Pod, node: StateNodeId) {
        self.state_node_changed(&node);
        let nomination = Nomination {
            node,
            shape: PodShape::of(pod),
            for_replacement: pod.node_name.is_some(),
        };
        self.nominations.insert(id, nomination);
        self.pods.waiting.remove(id);
    }

    fn nominations_changed(&mut self, node: &StateNodeId) {
        self.nominations.remove_node_if_empty(node);
        self.state_node_changed(node);
    }
}
