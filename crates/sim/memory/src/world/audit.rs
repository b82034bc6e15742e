//! Checks each of the controller's actions against its safety rules. It judges by the true state of
//! the cluster, and not by the controller's own view of it.
//!
//! The rules are that do-not-disrupt, PodDisruptionBudgets and disruption budgets are respected,
//! that no instance is terminated before its node is drained, that no pod is bound to a node that
//! it does not match, and that no NodeClaim gets two instances or another's. `launch_audit` has the
//! rule against launch loops.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::tz::TimeZone;
use joiner_engine::Decision;
use joiner_model::interruption::NoticeKind;
use joiner_model::{
    DisruptionReason, DoNotDisrupt, Effect, Node, NodeClaim, NodePool, Object, Pod, SignedDuration,
    Taint, Timestamp, Window, keys,
};

use super::Sim;
use super::stored_deadline::stored_deadline;
use crate::BootStage;
use crate::cluster::{WatchEvent, is_ready};
use crate::scheduler::{matches_node_affinity, tolerates};
use crate::time::later;

/// A pod that must be gone by a deadline may be deleted this much earlier than its own grace period
/// requires.
const DEADLINE_MARGIN: SignedDuration = SignedDuration::from_secs(5);
/// The engine may take this long to notice that a node is out of service or that a budget has
/// become active.
const NOTICE_DELAY: SignedDuration = SignedDuration::from_secs(10);

/// What the audit has to remember between the controller's actions.
#[derive(Default)]
pub struct Audit {
    /// The instances that an interruption notice has set a deadline for.
    interrupted: BTreeSet<String>,
    /// The deadlines that were set before the simulation began, by the provider ID of each instance.
    stored_deadlines: BTreeMap<String, Timestamp>,
    /// The provider ID of each NodeClaim.
    instances: BTreeMap<String, String>,
    /// The first NodeClaim that had each provider ID.
    owners: BTreeMap<String, String>,
    /// For each NodeClaim whose node is tainted for disruption, the state of its pool at that time.
    tainted: BTreeMap<String, PoolWhenTainted>,
}

/// The state of a NodePool at the time when one of its nodes was tainted for disruption.
struct PoolWhenTainted {
    pool: Arc<NodePool>,
    time: Timestamp,
    /// The number of the pool's initialized nodes.
    nodes: u32,
    /// How many of those were out of service, including the newly tainted one.
    out: u32,
}

impl Audit {
    /// Forgets the disruptions of a controller that has crashed. The next controller lifts their
    /// taints, and they do not count against the budget of the disruptions that it begins.
    pub fn forget_removals(&mut self) {
        self.tainted.clear();
    }

    /// Takes in the deadline that a loaded Node or NodeClaim carries. The simulated cloud never sent
    /// the notice behind it.
    pub fn note_stored_deadline(&mut self, object: &Object) {
        let (annotations, provider_id) = match object {
            Object::Node(node) => (&node.annotations, &node.provider_id),
            Object::NodeClaim(claim) => (&claim.annotations, &claim.status.provider_id),
            _ => return,
        };
        if let Some((id, deadline)) = provider_id.clone().zip(stored_deadline(annotations)) {
            let earliest = self.stored_deadlines.entry(id).or_insert(deadline);
            *earliest = deadline.min(*earliest);
        }
    }

    pub fn is_interrupted(&self, instance_id: &str) -> bool {
        self.interrupted.contains(instance_id)
    }

    pub fn note(&mut self, instance_id: &str, kind: &NoticeKind) {
        if !matches!(
            kind,
            NoticeKind::Rebalance | NoticeKind::MaintenanceClosed | NoticeKind::GroupLaunching(_)
        ) {
            self.interrupted.insert(instance_id.to_owned());
        }
    }
}

fn is_protected(pod: &Pod, now: Timestamp) -> bool {
    match pod.spec.do_not_disrupt {
        DoNotDisrupt::None => false,
        DoNotDisrupt::Always => true,
        DoNotDisrupt::For(length) => pod
            .started
            .is_some_and(|started| now < later(started, length)),
    }
}

fn has_disrupted_taint(node: &Node) -> bool {
    node.taints
        .iter()
        .any(|taint| taint.key == keys::DISRUPTED_TAINT)
}

fn grace_deadline(claim: &NodeClaim) -> Option<Timestamp> {
    Some(later(
        claim.deleted?,
        claim.template.termination_grace_period.length?,
    ))
}

/// Returns how many nodes the tightest active budget allows. One whose window has only just opened
/// does not count yet.
fn allowed(pool: &NodePool, reason: DisruptionReason, nodes: u32, now: Timestamp) -> Option<u32> {
    let zone = pool
        .settings
        .disruption
        .time_zone
        .clone()
        .unwrap_or(TimeZone::UTC);
    let moments = [now, now.checked_sub(NOTICE_DELAY).unwrap_or(now)];
    let is_open = |window: Window| moments.iter().all(|moment| window.is_open(*moment, &zone));
    let budgets = pool
        .disruption
        .budgets
        .iter()
        .filter(|budget| budget.covers(reason));
    budgets
        .filter(|it| it.window().is_none_or(|window| window.is_ok_and(is_open)))
        .map(|it| it.nodes.of(nodes))
        .min()
}

impl Sim {
    pub(super) fn violation(&mut self, text: String) {
        self.log.violations.push((self.now, text));
    }

    /// Returns whether the node is lost anyway, or must be empty within `margin`. Its pods are then
    /// unprotected.
    fn is_forced(&self, node: &Node, margin: SignedDuration) -> bool {
        let is_unhealthy =
            |it: &joiner_model::Condition| it.kind.ends_with("Ready") && it.status != Some(true);
        let deadline = self
            .cluster
            .claim_of(node)
            .and_then(|claim| grace_deadline(claim));
        let stored = (node.provider_id.as_ref()).and_then(|id| self.audit.stored_deadlines.get(id));
        let deadline = deadline.into_iter().chain(stored.copied()).min();
        self.machine_of(node)
            .is_none_or(|machine| self.audit.interrupted.contains(&machine.instance.id))
            || !self.kubelets.is_alive(&node.name)
            || node.conditions.0.iter().any(is_unhealthy)
            || deadline.is_some_and(|deadline| {
                deadline <= later(self.now, margin.saturating_add(DEADLINE_MARGIN))
            })
    }

    /// Checks the eviction or deletion of a pod. The API server has already checked an eviction
    /// against PodDisruptionBudgets, but a deletion bypasses them.
    pub(super) fn audit_removal(&mut self, pod: &Pod, evicted: bool) {
        let Some(node) = pod
            .node_name
            .as_ref()
            .and_then(|name| self.cluster.node(name))
        else {
            return;
        };
        if pod.deleted.is_some()
            || pod.is_finished()
            || self.is_forced(node, pod.spec.termination_grace)
        {
            return;
        }
        if is_protected(pod, self.now) {
            self.violation(format!(
                "pod {} was removed against do-not-disrupt",
                pod.id()
            ));
        } else if !evicted && self.budgets.check_eviction(&self.workloads, pod).is_err() {
            self.violation(format!(
                "pod {} was deleted past its PodDisruptionBudget",
                pod.id()
            ));
        }
    }

    /// Checks that an instance is terminated only after its node is drained.
    pub(super) fn audit_termination(&mut self, instance_id: &str) {
        let machine = self.cloud.machine(instance_id);
        let Some(node) = machine.and_then(|machine| self.cluster.node(&machine.node_name)) else {
            return;
        };
        let disrupted = Taint::new(keys::DISRUPTED_TAINT, Effect::NoSchedule);
        let stranded = self
            .cluster
            .pods_on(&node.name)
            .find(|pod| pod.is_movable() && !pod.spec.tolerates(&disrupted));
        if let Some(pod) = stranded
            && !self.is_forced(node, SignedDuration::ZERO)
        {
            self.violation(format!(
                "node {} was terminated under pod {}",
                node.name,
                pod.id()
            ));
        }
    }

    /// Checks a binding against the node's labels and taints. Room and spread are not checked,
    /// since they can change while the call is on its way.
    pub(super) fn audit_binding(&mut self, pod: &Pod, name: &str) {
        let Some(node) = self
            .cluster
            .node(name)
            .filter(|node| is_ready(node) && node.deleted.is_none())
        else {
            return;
        };
        let mut open = (**node).clone();
        open.taints.retain(|taint| {
            ![
                keys::UNSCHEDULABLE_TAINT,
                keys::DISRUPTED_TAINT,
                keys::LANDING_TAINT,
            ]
            .contains(&taint.key.as_str())
        });
        if !matches_node_affinity(&pod.spec, &node.labels) || !tolerates(&pod.spec, &open) {
            self.violation(format!(
                "pod {} was bound to node {name}, which does not suit it",
                pod.id()
            ));
        }
    }

    /// Checks a disruption against the pool's budgets. The decision is reported long after the node
    /// was tainted, so the budget is judged as of the taint.
    pub(super) fn audit_decision(&mut self, decision: &Decision) {
        let reason = DisruptionReason::ALL
            .into_iter()
            .find(|it| it.as_str().eq_ignore_ascii_case(decision.reason.as_str()));
        for claim in &decision.removed {
            let Some((
                reason,
                PoolWhenTainted {
                    pool,
                    time,
                    nodes,
                    out,
                },
            )) = reason.zip(self.audit.tainted.get(claim))
            else {
                continue;
            };
            if let Some(allowed) =
                allowed(pool, reason, *nodes, *time).filter(|allowed| allowed < out)
            {
                self.violation(format!(
                    "{claim} ({reason}) made {out} nodes out of service; the budget is {allowed}"
                ));
            }
        }
    }

    fn note_disrupted_taint(&mut self, node: &Node) -> Option<()> {
        let claim = self
            .cluster
            .claim_of(node)
            .filter(|claim| claim.deleted.is_none())?;
        let pool = self.cluster.pool(claim.pool()?)?.clone();
        // As in Karpenter, the Node's label decides. The NodeClaim's condition is written after it.
        let is_initialized = |peer: &NodeClaim| {
            let node = (peer.status.node_name.as_ref()).and_then(|name| self.cluster.node(name));
            peer.status.conditions.is_true("Initialized")
                || node.is_some_and(|node| node.labels.contains_key(keys::INITIALIZED))
        };
        let peers =
            || (self.cluster.claims()).filter(|it| it.pool() == claim.pool() && is_initialized(it));
        let out = peers()
            .filter(|it| it.name == claim.name || self.is_out_of_service(it))
            .count() as u32;
        self.audit.tainted.insert(
            claim.name.clone(),
            PoolWhenTainted {
                pool,
                time: self.now,
                nodes: peers().count() as u32,
                out,
            },
        );
        Some(())
    }

    /// Returns whether the node counts against a disruption budget, and has done so for long enough
    /// that the engine must know.
    fn is_out_of_service(&self, claim: &NodeClaim) -> bool {
        let Some(node) = claim
            .status
            .node_name
            .as_ref()
            .and_then(|name| self.cluster.node(name))
        else {
            return false;
        };
        let is_known = |since: Timestamp| later(since, NOTICE_DELAY) <= self.now;
        // The taint of an interruption can overtake one that was decided on before it.
        let machine = self.machine_of(node);
        let is_interrupted = machine.is_some_and(|it| self.audit.is_interrupted(&it.instance.id));
        let tainted = has_disrupted_taint(node)
            && (self.audit.tainted.get(&claim.name))
                .is_some_and(|it| !is_interrupted || is_known(it.time));
        let unready = node
            .conditions
            .get("Ready")
            .is_some_and(|it| it.status != Some(true) && is_known(it.since));
        (unready || tainted || claim.deleted.is_some_and(is_known))
            && machine.is_some_and(|machine| machine.stage != BootStage::Off)
    }

    pub(super) fn audit_change(&mut self, change: &WatchEvent) {
        match (&change.old, &change.new) {
            (Some(Object::Node(old)), Some(Object::Node(new)))
                if has_disrupted_taint(new) && !has_disrupted_taint(old) =>
            {
                self.note_disrupted_taint(new);
            }
            (_, Some(Object::NodeClaim(claim))) => {
                let Some(id) = &claim.status.provider_id else {
                    return;
                };
                if self
                    .audit
                    .instances
                    .insert(claim.name.clone(), id.clone())
                    .is_some_and(|old| old != *id)
                {
                    self.violation(format!("claim {} was given a second instance", claim.name));
                }
                let first = self.audit.owners.entry(id.clone());
                if *first.or_insert_with(|| claim.name.clone()) != claim.name {
                    self.violation(format!("claim {} was given another's instance", claim.name));
                }
            }
            (Some(Object::NodeClaim(claim)), None) => {
                self.audit.instances.remove(&claim.name);
                self.audit.tainted.remove(&claim.name);
            }
            _ => {}
        }
    }
}
