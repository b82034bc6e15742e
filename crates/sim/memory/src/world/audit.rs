//! Holds each of the controller's acts against what it promises, by the true state and not by its own view of it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::tz::TimeZone;
use joiner_engine::Decision;
use joiner_model::interruption::NoticeKind;
use joiner_model::{
    DisruptionReason, DoNotDisrupt, Effect, Node, NodeClaim, NodePool, Object, Pod, SignedDuration, Taint, Timestamp,
    Window, keys,
};

use super::Sim;
use crate::Stage;
use crate::cluster::{Change, is_ready};
use crate::scheduler::{suits, tolerates};
use crate::time::later;

/// How early a pod may go, beyond its own grace period, to be gone by a deadline.
const DEADLINE_MARGIN: SignedDuration = SignedDuration::from_secs(5);
/// How long the engine may take to hear that a node is out of service.
const NEWS_DELAY: SignedDuration = SignedDuration::from_secs(10);

#[derive(Default)]
pub struct Audit {
    /// Instances that the cloud has set a deadline for.
    doomed: BTreeSet<String>,
    /// The instance that each claim has had.
    instances: BTreeMap<String, String>,
    /// By claim.
    fenced: BTreeMap<String, Fencing>,
}

/// How a pool stood when one of its nodes was tainted for removal.
struct Fencing {
    pool: Arc<NodePool>,
    time: Timestamp,
    nodes: u32,
    /// Of those, the ones out of service, this one included.
    out: u32,
}

impl Audit {
    /// A removal dies with its controller. The next one lifts the taint, and need not wait for that to begin another.
    pub fn forget_removals(&mut self) {
        self.fenced.clear();
    }

    pub fn note(&mut self, instance_id: &str, kind: &NoticeKind) {
        if !matches!(kind, NoticeKind::Rebalance | NoticeKind::MaintenanceClosed | NoticeKind::GroupLaunching(_)) {
            self.doomed.insert(instance_id.to_owned());
        }
    }
}

fn is_protected(pod: &Pod, now: Timestamp) -> bool {
    match pod.spec.do_not_disrupt {
        DoNotDisrupt::None => false,
        DoNotDisrupt::Always => true,
        DoNotDisrupt::For(length) => pod.started.is_some_and(|started| now < later(started, length)),
    }
}

fn is_fenced(node: &Node) -> bool {
    node.taints.iter().any(|taint| taint.key == keys::DISRUPTED_TAINT)
}

fn grace_deadline(claim: &NodeClaim) -> Option<Timestamp> {
    Some(later(claim.deleted?, claim.template.termination_grace_period.length?))
}

/// The tightest budget. One whose window has only just opened does not count yet.
fn allowed(pool: &NodePool, reason: DisruptionReason, nodes: u32, now: Timestamp) -> Option<u32> {
    let zone = pool.settings.disruption.time_zone.clone().unwrap_or(TimeZone::UTC);
    let moments = [now, now.checked_sub(NEWS_DELAY).unwrap_or(now)];
    let is_open = |window: Window| moments.iter().all(|moment| window.is_open(*moment, &zone));
    let budgets = pool.disruption.budgets.iter().filter(|budget| budget.covers(reason));
    budgets.filter(|it| it.window().is_none_or(|window| window.is_ok_and(is_open))).map(|it| it.nodes.of(nodes)).min()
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

    /// A removal is decided long after it began, with the taint, so the budget is judged as of then.
    pub(super) fn audit_decision(&mut self, decision: &Decision) {
        let reason = DisruptionReason::ALL.into_iter().find(|it| it.as_str().eq_ignore_ascii_case(decision.reason));
        for claim in &decision.removed {
            let Some((reason, Fencing { pool, time, nodes, out })) = reason.zip(self.audit.fenced.get(claim)) else {
                continue;
            };
            if let Some(allowed) = allowed(pool, reason, *nodes, *time).filter(|allowed| allowed < out) {
                self.violation(format!("{claim} ({reason}) made {out} nodes out of service; the budget is {allowed}"));
            }
        }
    }

    fn note_fencing(&mut self, node: &Node) -> Option<()> {
        let claim = self.cluster.claim_of(node).filter(|claim| claim.deleted.is_none())?;
        let pool = self.cluster.pool(claim.pool()?)?.clone();
        let peers = || {
            self.cluster.claims().filter(|it| it.pool() == claim.pool() && it.status.conditions.is_true("Initialized"))
        };
        let out = peers().filter(|it| it.name == claim.name || self.is_out_of_service(it)).count() as u32;
        self.audit
            .fenced
            .insert(claim.name.clone(), Fencing { pool, time: self.now, nodes: peers().count() as u32, out });
        Some(())
    }

    /// It counts against a budget, and the engine must know that.
    fn is_out_of_service(&self, claim: &NodeClaim) -> bool {
        let Some(node) = claim.status.node_name.as_ref().and_then(|name| self.cluster.node(name)) else { return false };
        let is_known = |since: Timestamp| later(since, NEWS_DELAY) <= self.now;
        let fenced = is_fenced(node) && self.audit.fenced.contains_key(&claim.name);
        let unready = node.conditions.get("Ready").is_some_and(|it| it.status != Some(true) && is_known(it.since));
        (unready || fenced || claim.deleted.is_some_and(is_known))
            && self.machine_of(node).is_some_and(|machine| machine.stage != Stage::Off)
    }

    pub(super) fn audit_change(&mut self, change: &Change) {
        match (&change.old, &change.new) {
            (Some(Object::Node(old)), Some(Object::Node(new))) if is_fenced(new) && !is_fenced(old) => {
                self.note_fencing(new);
            }
            (_, Some(Object::NodeClaim(claim))) => {
                let Some(id) = &claim.status.provider_id else { return };
                if self.audit.instances.insert(claim.name.clone(), id.clone()).is_some_and(|old| old != *id) {
                    self.violation(format!("claim {} was given a second instance", claim.name));
                }
            }
            (Some(Object::NodeClaim(claim)), None) => {
                self.audit.instances.remove(&claim.name);
                self.audit.fenced.remove(&claim.name);
            }
            _ => {}
        }
    }
}
