//! Where each pod is filed, and whether it waits for a plan.

use std::sync::Arc;

use joiner_model::{DoNotDisrupt, Phase, Pod, keys};

use super::{Index, PodId, StateNodeId, is_tainted};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Exit {
    #[default]
    Staying,
    /// It has the disruption taint. Whoever set that plans for its pods, and may yet change their mind.
    Tainted,
    /// Its pods need room elsewhere. With a deadline, even those that ask not to be disrupted.
    Emptying { deadline: bool },
}

pub(super) fn repels_widely(pod: &Pod) -> bool {
    pod.spec.anti_affinity.iter().any(|term| term.topology_key != keys::HOSTNAME)
}

impl Index {
    pub(super) fn apply_pod(&mut self, pod: Arc<Pod>) {
        let id = PodId::from(pod.id());
        match self.pods.get(&id) {
            Some(old) if *old == pod => return,
            Some(old) if old.uid != pod.uid => self.remove_pod(&id),
            _ => {}
        }
        let old = self.pods.insert(id.clone(), pod.clone());
        self.wide_repellers += usize::from(repels_widely(&pod));
        self.wide_repellers -= usize::from(old.as_deref().is_some_and(repels_widely));
        if let Some(old) = old.as_ref().filter(|old| old.node_name != pod.node_name) {
            self.unfile_pod(&id, old);
        }
        self.revision += 1;
        match &pod.node_name {
            Some(node) => {
                self.pods_by_node.entry(node.clone()).or_default().insert(id.clone(), pod.clone());
                self.machine_changed(&StateNodeId::Node(node.clone()));
                self.note_transitions(old.as_deref(), &pod);
            }
            None => drop(self.unbound.insert(id.clone(), pod.clone())),
        }
        let just_refused = pod.unschedulable && old.is_some_and(|old| !old.unschedulable);
        self.review_seat(&id, &pod, just_refused);
        if pod.node_name.is_none() && self.needs_room(&pod) {
            self.find_seat(&id, &pod);
        }
        self.update_waiting(&id);
    }

    pub(super) fn remove_pod(&mut self, id: &str) {
        let Some((id, pod)) = self.pods.remove_entry(id) else { return };
        self.revision += 1;
        self.wide_repellers -= usize::from(repels_widely(&pod));
        self.unfile_pod(&id, &pod);
        self.vacate_seat(&id);
        self.waiting.remove(&id);
        if pod.node_name.is_some() && pod.is_movable() {
            self.changes.pod_events.push(pod);
        }
    }

    fn unfile_pod(&mut self, id: &PodId, pod: &Pod) {
        let Some(node) = &pod.node_name else {
            self.unbound.remove(id);
            return;
        };
        if let Some(pods) = self.pods_by_node.get_mut(node) {
            pods.remove(id);
            if pods.is_empty() {
                self.pods_by_node.remove(node);
            }
        }
        self.machine_changed(&StateNodeId::Node(node.clone()));
    }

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

    fn exit_of(&self, node: &str) -> Exit {
        self.nodes.get(node).map_or(Exit::Staying, |entry| entry.exit)
    }

    /// Whether the pod, or the one that will succeed it, has yet to find a node.
    pub(super) fn needs_room(&self, pod: &Pod) -> bool {
        let Some(node) = &pod.node_name else { return pod.is_movable() };
        // A StatefulSet makes the successor only once the pod is gone.
        let succeeded_late = !pod.is_finished() && pod.owner.as_ref().is_some_and(|owner| owner.kind == "StatefulSet");
        self.exit_of(node) != Exit::Staying && (pod.is_movable() || succeeded_late)
    }

    pub(super) fn wants_plan(&self, pod: &Pod) -> bool {
        self.needs_room(pod)
            && match pod.node_name.as_ref().map(|node| self.exit_of(node)) {
                None => pod.unschedulable && !pod.nominated && !pod.spec.gated,
                Some(Exit::Emptying { deadline }) => deadline || pod.spec.do_not_disrupt != DoNotDisrupt::Always,
                Some(_) => false,
            }
    }

    pub(crate) fn is_waiting(&self, id: &str) -> bool {
        self.waiting.contains_key(id)
    }

    pub(super) fn update_waiting(&mut self, id: &PodId) {
        match self.pods.get(id).filter(|pod| self.wants_plan(pod) && !self.seats.holds(id)) {
            Some(pod) => {
                if self.waiting.insert(id.clone(), pod.clone()).is_none_or(|old| old.spec != pod.spec) {
                    let news =
                        if pod.node_name.is_some() { &mut self.changes.displaced } else { &mut self.changes.waiting };
                    *news = true;
                }
            }
            None => drop(self.waiting.remove(id)),
        }
    }

    /// Counts a node's pods as in need of room, or no longer.
    pub(crate) fn set_draining(&mut self, node: &str, draining: bool) {
        if let Some(entry) = self.nodes.get_mut(node).filter(|entry| entry.draining != draining) {
            entry.draining = draining;
            self.update_exit(node);
        }
    }

    pub(super) fn update_exit(&mut self, name: &str) {
        let Some(entry) = self.nodes.get(name) else { return };
        let doomed = self.claim_of(&entry.node).filter(|claim| claim.deleted.is_some());
        let exit = if doomed.is_some() || entry.node.deleted.is_some() || entry.draining {
            Exit::Emptying {
                deadline: doomed.is_none_or(|claim| claim.annotations.contains_key(keys::TERMINATION_TIMESTAMP)),
            }
        } else if is_tainted(&entry.node) {
            Exit::Tainted
        } else {
            Exit::Staying
        };
        let Some(entry) = self.nodes.get_mut(name).filter(|entry| entry.exit != exit) else { return };
        entry.exit = exit;
        self.machine_changed(&StateNodeId::Node(name.to_owned()));
        if let Some(id) = self.state_node_id(name).filter(|_| exit != Exit::Staying) {
            self.release_seats(&id);
        }
        self.refile_pods_on(name);
    }

    pub(super) fn refile_pods_on(&mut self, node: &str) {
        for (id, pod) in self.pods_by_node.get(node).cloned().unwrap_or_default() {
            self.review_seat(&id, &pod, false);
            self.update_waiting(&id);
        }
    }
}
