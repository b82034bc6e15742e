//! A deleted claim's way out: drain, detach, end the instance, drop the finalizers.

use joiner_model::cloud::{CloudCall, CloudReply, ErrorKind, InstanceState, instance_id};
use joiner_model::{MetaPatch, Node, NodeClaim, ObjectKey, SignedDuration, Timestamp};

use super::register::{is_registered, is_unavailable, node_labels};
use super::{Tracker, VISIBLE_WITHIN};
use crate::cache::{NodeEdit, is_ready};
use crate::context::Context;
use crate::drain::is_drainable;
use crate::join_timeout::kept_until;
use crate::names::{DRAINED, INSTANCE_TERMINATING, LAUNCHED, VOLUMES_DETACHED};
use crate::node_claims::{self, capacity_labels, deadline_of};
use crate::outbox::Priority;
use crate::time::{later, seconds};

/// kube-scheduler may still bind a pod for a moment after the taint is set.
const SHORTEST_DRAIN: SignedDuration = seconds(5);
const ENDING_POLL: SignedDuration = seconds(5);
/// How often the instance of a node that is draining but not ready is looked at.
const DEAD_NODE_POLL: SignedDuration = seconds(30);

/// What is known of a claim's instance.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum End {
    #[default]
    NotBegun,
    Running,
    ShuttingDown,
    Gone,
}

impl Tracker {
    pub(super) fn terminate(&mut self, cx: &mut Context, claim: &NodeClaim, node: Option<&Node>) -> Option<CloudCall> {
        if !claim.finalizer {
            return None;
        }
        if self.end == End::NotBegun {
            self.end = End::Running;
            self.failures = 0;
            self.next_call = cx.now;
        }
        // A deletion that the API server takes late must not shorten the period.
        if !self.grace_started && cx.cache.stored_claim(claim).deleted.is_some() {
            self.grace_started = true;
            start_grace_period(cx, claim);
        }
        // No pod gets onto a node that has never lost its first taint.
        let joined = node.filter(|node| is_registered(node) || !is_unavailable(node));
        if let Some(node) = joined {
            cx.cache.taint_for_drain(&node.name, Priority::Normal);
        }
        if !cx.cache.is_stored(&ObjectKey::claim(&claim.name)) || is_held_for_diagnosis(cx, claim) {
            return None;
        }
        let Some(provider_id) = &claim.status.provider_id else { return self.settle_doubt(cx, claim) };
        let id = instance_id(provider_id).map(str::to_owned).filter(|_| self.end != End::Gone);
        if let Some(node) = joined.filter(|node| is_ready(node) || (id.is_some() && self.end == End::Running))
            && !empty(cx, claim, node)
        {
            let id = id.filter(|_| !is_ready(node) && self.may_call(cx, claim))?;
            return Some(CloudCall::DescribeInstance { id });
        }
        let Some(id) = id else {
            finish(cx, claim, node);
            return None;
        };
        if !claim.status.conditions.is_true(INSTANCE_TERMINATING) {
            cx.cache.set_claim_condition(&claim.name, INSTANCE_TERMINATING, Some(true), ("", ""));
            self.next_call = cx.now;
        }
        self.may_call(cx, claim).then_some(match self.end {
            End::ShuttingDown => CloudCall::DescribeInstance { id },
            _ => CloudCall::Terminate { id },
        })
    }

    /// A claim without an instance stays until it is sure that it has none.
    fn settle_doubt(&mut self, cx: &mut Context, claim: &NodeClaim) -> Option<CloudCall> {
        if self.doubt.is_some_and(|doubt| !doubt.is_settled()) {
            return self.may_call(cx, claim).then(|| CloudCall::FindInstance { claim: claim.name.clone() });
        }
        if !self.calling {
            finish(cx, claim, None);
        }
        None
    }

    pub(super) fn on_instance_state(&mut self, cx: &mut Context, claim: &NodeClaim, reply: CloudReply) {
        let state = match reply {
            CloudReply::Terminating(state) => Some(state),
            CloudReply::Instances(found) => found.first().map(|instance| instance.state),
            CloudReply::Failed(error) if error.kind != ErrorKind::NotFound => {
                cx.outbox.warn(format!("cannot end the instance of NodeClaim {}: {error}", claim.name));
                return self.failed(cx);
            }
            _ => None,
        };
        let launched = claim.status.conditions.get(LAUNCHED).map_or(claim.created, |launched| launched.since);
        self.end = match state {
            Some(InstanceState::Terminated) => End::Gone,
            Some(InstanceState::ShuttingDown) => End::ShuttingDown,
            None if later(launched, VISIBLE_WITHIN) <= cx.now => End::Gone,
            _ => self.end,
        };
        let draining = !claim.status.conditions.is_true(INSTANCE_TERMINATING) && self.end == End::Running;
        self.next_call = cx.after(if draining { DEAD_NODE_POLL } else { ENDING_POLL });
    }
}

fn start_grace_period(cx: &mut Context, claim: &NodeClaim) {
    if let (Some(deleted), Some(grace)) = (claim.deleted, claim.template.termination_grace_period.length) {
        let deadline = later(deleted, grace);
        node_claims::set_deadline(cx, claim, deadline);
        let message =
            format!("All pods will be deleted by {}", deadline_of(claim).map_or(deadline, |set| set.min(deadline)));
        cx.outbox.warning_event(ObjectKey::claim(&claim.name), "TerminationGracePeriodExpiring", message);
    }
}

/// Returns whether the node's pods and volumes are gone, or may no longer be waited for.
fn empty(cx: &mut Context, claim: &NodeClaim, node: &Node) -> bool {
    if claim.status.conditions.is_true(INSTANCE_TERMINATING) {
        return true;
    }
    let key = ObjectKey::node(&node.name);
    let deadline = deadline_of(claim);
    if node.finalizer {
        cx.cache.delete(key.clone(), Priority::Normal);
    }
    let earliest = later(claim.deleted.unwrap_or(cx.now), SHORTEST_DRAIN).min(deadline.unwrap_or(Timestamp::MAX));
    if !claim.status.conditions.is_true(DRAINED) {
        if !(cx.drain(&node.name, deadline) && cx.timers.is_due(&key, earliest)) {
            cx.cache.set_claim_condition(&claim.name, DRAINED, None, ("Draining", "Draining"));
            return false;
        }
        cx.cache.set_claim_condition(&claim.name, DRAINED, Some(true), ("", ""));
    }
    let (status, reason) = match awaited_attachments(cx, node).join(", ").as_str() {
        "" => (Some(true), ""),
        _ if deadline.is_some_and(|deadline| cx.timers.is_due(&key, deadline)) => {
            (Some(false), "TerminationGracePeriodElapsed")
        }
        names => {
            cx.outbox.event(
                key,
                "AwaitingVolumeDetachment",
                format!("Awaiting deletion of bound VolumeAttachments ({names})"),
            );
            (None, "AwaitingVolumeDetachment")
        }
    };
    cx.cache.set_claim_condition(&claim.name, VOLUMES_DETACHED, status, (reason, reason));
    status.is_some()
}

/// The volumes of pods that stay to the end are never detached.
fn awaited_attachments(cx: &Context, node: &Node) -> Vec<String> {
    let staying = cx.cache.pods_on(&node.name).filter(|pod| !is_drainable(pod, cx.now));
    let claims = staying.flat_map(|pod| pod.volume_claims.iter().map(|claim| format!("{}/{claim}", pod.namespace)));
    let kept: Vec<_> = claims.filter_map(|claim| cx.cache.storage().claims.get(&claim)?.volume_name.as_ref()).collect();
    let awaited =
        cx.cache.attachments_on(&node.name).filter(|a| a.volume_name.as_ref().is_some_and(|v| !kept.contains(&v)));
    awaited.map(|attachment| attachment.name.clone()).collect()
}

fn finish(cx: &mut Context, claim: &NodeClaim, node: Option<&Node>) {
    if let Some(node) = node {
        if node.finalizer {
            cx.outbox.count("karpenter_nodes_terminated_total", &node_labels(claim));
            cx.outbox.time_since(
                "karpenter_nodes_termination_duration_seconds",
                &node_labels(claim)[..1],
                node.deleted.unwrap_or(cx.now),
            );
        }
        cx.cache.delete(ObjectKey::node(&node.name), Priority::Normal);
        release(cx, node);
        if !cx.cache.is_stored(&ObjectKey::node(&node.name)) {
            return;
        }
    }
    cx.cache.set_finalizer(ObjectKey::claim(&claim.name), false);
    let [pool, capacity_type] = capacity_labels(claim);
    let labels = [pool, capacity_type, node_labels(claim)[1]];
    cx.outbox.count("karpenter_nodeclaims_terminated_total", &labels);
    cx.outbox.time_since(
        "karpenter_nodeclaims_termination_duration_seconds",
        &labels[..1],
        claim.deleted.unwrap_or(cx.now),
    );
}

/// A deleted node whose claim is gone is only drained. Garbage collection ends its instance.
pub(super) fn release_unclaimed(cx: &mut Context, node: &Node) {
    if !is_ready(node) || cx.drain(&node.name, None) {
        release(cx, node);
    }
}

fn release(cx: &mut Context, node: &Node) {
    let meta = MetaPatch { finalizer: Some(false), ..MetaPatch::default() };
    cx.cache.edit_node(&node.name, NodeEdit { meta, ..NodeEdit::default() }, Priority::Normal);
}

/// Whether a deleted claim's instance must be left running for now.
fn is_held_for_diagnosis(cx: &mut Context, claim: &NodeClaim) -> bool {
    cx.signals.awaiting_diagnosis.contains(&claim.name)
        || kept_until(claim).is_some_and(|until| !cx.timers.is_due(&ObjectKey::claim(&claim.name), until))
}
