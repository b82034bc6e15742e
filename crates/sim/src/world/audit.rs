//! Holds each of the controller's acts against what it promises, by the true state and not by its own view of it.

use std::collections::{BTreeMap, BTreeSet};

use joiner_model::interruption::NoticeKind;
use joiner_model::{Effect, Node, NodeClaim, Object, Pod, Protection, SignedDuration, Taint, Timestamp, keys};

use super::Sim;
use crate::cluster::{Change, is_ready};
use crate::scheduler::{suits, tolerates};
use crate::time::later;

/// How early a pod may go, beyond its own grace period, to be gone by a deadline.
const DEADLINE_MARGIN: SignedDuration = SignedDuration::from_secs(5);

#[derive(Default)]
pub struct Audit {
    /// Instances that the cloud has set a deadline for.
    doomed: BTreeSet<String>,
    /// The instance that each claim has had.
    instances: BTreeMap<String, String>,
}

impl Audit {
    pub fn note(&mut self, instance_id: &str, kind: &NoticeKind) {
        if !matches!(kind, NoticeKind::Rebalance | NoticeKind::MaintenanceClosed | NoticeKind::GroupLaunching(_)) {
            self.doomed.insert(instance_id.to_owned());
        }
    }
}

fn is_protected(pod: &Pod, now: Timestamp) -> bool {
    match pod.spec.protection {
        Protection::None => false,
        Protection::Always => true,
        Protection::For(length) => pod.started.is_some_and(|started| now < later(started, length)),
    }
}

fn grace_deadline(claim: &NodeClaim) -> Option<Timestamp> {
    Some(later(claim.deleted?, claim.template.termination_grace_period.length?))
}

impl Sim {
    pub(super) fn violation(&mut self, text: String) {
        self.log.violations.push((self.now, text));
    }

    /// Whether the node is lost anyway, or must be empty within `margin`.
    fn is_forced(&self, node: &Node, margin: SignedDuration) -> bool {
        let is_unhealthy = |it: &joiner_model::Condition| it.kind.ends_with("Ready") && it.status != Some(true);
        let deadline = self.cluster.claim_of(node).and_then(|claim| grace_deadline(claim));
        self.machine_of(node).is_none_or(|machine| self.audit.doomed.contains(&machine.instance.id))
            || !self.kubelets.is_alive(&node.name)
            || node.conditions.0.iter().any(is_unhealthy)
            || deadline.is_some_and(|deadline| deadline <= later(self.now, margin.saturating_add(DEADLINE_MARGIN)))
    }

    /// An eviction has passed the disruption budgets already; a deletion passes over them.
    pub(super) fn audit_removal(&mut self, pod: &Pod, evicted: bool) {
        let Some(node) = pod.node_name.as_ref().and_then(|name| self.cluster.node(name)) else { return };
        if pod.deleted.is_some() || pod.is_finished() || self.is_forced(node, pod.spec.termination_grace) {
            return;
        }
        if is_protected(pod, self.now) {
            self.violation(format!("pod {} was removed against do-not-disrupt", pod.id()));
        } else if !evicted && self.budgets.check_eviction(&self.workloads, pod).is_err() {
            self.violation(format!("pod {} was deleted past its PodDisruptionBudget", pod.id()));
        }
    }

    pub(super) fn audit_termination(&mut self, instance_id: &str) {
        let machine = self.cloud.machine(instance_id);
        let Some(node) = machine.and_then(|machine| self.cluster.node(&machine.node_name)) else { return };
        let disrupted = Taint::new(keys::DISRUPTED_TAINT, Effect::NoSchedule);
        let stranded = self.cluster.pods_on(&node.name).find(|pod| pod.is_movable() && !pod.spec.tolerates(&disrupted));
        if let Some(pod) = stranded.filter(|_| !self.is_forced(node, SignedDuration::ZERO)) {
            self.violation(format!("node {} was terminated under pod {}", node.name, pod.id()));
        }
    }

    /// Room and spread can change while a binding is on its way, so only what cannot is held against it.
    pub(super) fn audit_binding(&mut self, pod: &Pod, name: &str) {
        let Some(node) = self.cluster.node(name).filter(|node| is_ready(node) && node.deleted.is_none()) else {
            return;
        };
        let mut open = (**node).clone();
        open.taints.retain(|taint| ![keys::UNSCHEDULABLE_TAINT, keys::DISRUPTED_TAINT].contains(&taint.key.as_str()));
        if !suits(&pod.spec, &node.labels) || !tolerates(&pod.spec, &open) {
            self.violation(format!("pod {} was bound to node {name}, which does not suit it", pod.id()));
        }
    }

    pub(super) fn audit_change(&mut self, change: &Change) {
        match (&change.old, &change.new) {
            (_, Some(Object::NodeClaim(claim))) => {
                let Some(id) = &claim.status.provider_id else { return };
                if self.audit.instances.insert(claim.name.clone(), id.clone()).is_some_and(|old| old != *id) {
                    self.violation(format!("claim {} was given a second instance", claim.name));
                }
            }
            (Some(Object::NodeClaim(claim)), None) => drop(self.audit.instances.remove(&claim.name)),
            _ => {}
        }
    }
}
