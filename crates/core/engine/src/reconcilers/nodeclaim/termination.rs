//! Termination of a deleted NodeClaim: drain its Node, wait for the volumes to detach, terminate
//! the instance, and remove the finalizers.
//!
//! A `terminationGracePeriod` sets a deadline after which neither pods nor volumes are waited for.
//! Neither are they waited for on a Node that is not Ready and whose instance is shutting down or
//! gone.

use joiner_model::ConditionType::{Drained, InstanceTerminating, Launched, VolumesDetached};
use joiner_model::cloud::{CloudError, ErrorKind, InstanceState, instance_id, request};
use joiner_model::metrics::{
    Counter, NodeClaimsTerminated, NodeClaimsTerminationDuration, NodesTerminated,
    NodesTerminationDuration, Timer,
};
use joiner_model::{MetaPatch, Node, NodeClaim, ObjectKey, SignedDuration, Timestamp, keys};

use super::registration::{has_unregistered_taint, is_registered};
use super::state::{LifecycleEvent, State, VISIBLE_WITHIN};
use super::{Tracker, label};
use crate::cache::{NodeEdit, is_ready};
use crate::context::Context;
use crate::drain::is_drainable;
use crate::join_timeout::kept_until;
use crate::node_claims::{self, deadline_of};
use crate::outbox::Priority;
use crate::time::{later, seconds};

/// A drain lasts at least this long, because kube-scheduler may still bind a pod for a moment after
/// the taint is set.
const MIN_DRAIN_TIME: SignedDuration = seconds(5);
/// An instance that is being terminated is polled this often.
const TERMINATION_POLL: SignedDuration = seconds(5);
/// The instance of a Node that is draining but not Ready is polled this often, in case it is gone
/// already.
const NOT_READY_POLL: SignedDuration = seconds(30);

impl Tracker {
    /// Takes the next step for a deleted NodeClaim.
    pub(super) fn terminate(&mut self, cx: &mut Context, claim: &NodeClaim, node: Option<&Node>) {
        if !claim.finalizer {
            return;
        }
        if !self.state.is_deleted() {
            self.calls.reset(cx.now);
        }
        self.state.apply(
            LifecycleEvent::Deleted {
                has_instance: claim.status.provider_id.is_some(),
            },
            cx.now,
        );
        // The period starts at the stored deletion time, so a deletion that the API server takes
        // late does not shorten it.
        if !self.grace_period_started && cx.cache.stored_claim(claim).deleted.is_some() {
            self.grace_period_started = true;
            start_grace_period(cx, claim);
        }
        // A Node that has never lost its `unregistered` taint has no pods to drain.
        let joined_node = node.filter(|node| is_registered(node) || !has_unregistered_taint(node));
        if let Some(node) = joined_node {
            cx.cache.taint_for_drain(&node.name, Priority::Normal);
        }
        if !cx.cache.is_stored(&ObjectKey::claim(&claim.name)) || is_held_for_diagnosis(cx, claim) {
            return;
        }
        let Some(provider_id) = &claim.status.provider_id else {
            return self.finalize_unlaunched(cx, claim);
        };
        let id = if self.state == State::Terminated {
            None
        } else {
            instance_id(provider_id)
        };
        let may_still_run = id.is_some() && self.state == State::Terminating;
        if let Some(node) = joined_node
            && (is_ready(node) || may_still_run)
            && !drain_and_detach(cx, claim, node)
        {
            if let Some(id) = id
                && !is_ready(node)
                && self.calls.is_ready(cx, claim)
            {
                self.poll_instance(cx, claim, id);
            }
            return;
        }
        match id {
            Some(id) => self.terminate_instance(cx, claim, id),
            None => remove_finalizers(cx, claim, node),
        }
    }

    /// Keeps a NodeClaim without a provider id until it is certain that it has no instance.
    fn finalize_unlaunched(&mut self, cx: &mut Context, claim: &NodeClaim) {
        if self
            .state
            .ambiguous_launch()
            .is_some_and(|launch| !launch.launched_nothing())
        {
            if self.calls.is_ready(cx, claim) {
                self.find_instance(cx, claim);
            }
        } else if !self.calls.in_flight {
            remove_finalizers(cx, claim, None);
        }
    }

    fn terminate_instance(&mut self, cx: &mut Context, claim: &NodeClaim, id: &str) {
        if !claim.status.conditions.is_true(InstanceTerminating) {
            cx.cache
                .set_claim_condition(&claim.name, InstanceTerminating, Some(true), ("", ""));
            self.calls.not_before = cx.now;
        }
        if !self.calls.is_ready(cx, claim) {
            return;
        }
        if self.state == State::ShuttingDown {
            return self.poll_instance(cx, claim, id);
        }
        self.call(
            cx,
            claim,
            request::terminate_instance(id.to_owned()),
            |tracker, cx, claim, reply| {
                tracker.on_instance_state(cx, claim, reply.map(Some));
            },
        );
    }

    fn poll_instance(&mut self, cx: &mut Context, claim: &NodeClaim, id: &str) {
        self.call(
            cx,
            claim,
            request::describe_instance(id.to_owned()),
            |tracker, cx, claim, reply| {
                tracker.on_instance_state(
                    cx,
                    claim,
                    reply.map(|found| found.map(|instance| instance.state)),
                );
            },
        );
    }

    /// Takes in the instance's state, which is `None` if EC2 does not list the instance.
    fn on_instance_state(
        &mut self,
        cx: &mut Context,
        claim: &NodeClaim,
        reply: Result<Option<InstanceState>, CloudError>,
    ) {
        let state = match reply {
            Ok(state) => state,
            Err(error) if error.kind == ErrorKind::NotFound => None,
            Err(error) => {
                cx.outbox.warn(format!(
                    "cannot end the instance of NodeClaim {}: {error}",
                    claim.name
                ));
                return self.calls.back_off(cx);
            }
        };
        let launched = claim
            .status
            .conditions
            .get(Launched)
            .map_or(claim.created, |launched| launched.since);
        match state {
            Some(InstanceState::Terminated) => {
                self.state.apply(LifecycleEvent::InstanceGone, cx.now)
            }
            Some(InstanceState::ShuttingDown) => self
                .state
                .apply(LifecycleEvent::InstanceShuttingDown, cx.now),
            // An instance that EC2 does not list is gone, unless it may be too new to show.
            None if later(launched, VISIBLE_WITHIN) <= cx.now => {
                self.state.apply(LifecycleEvent::InstanceGone, cx.now)
            }
            Some(_) | None => {}
        }
        let is_draining = !claim.status.conditions.is_true(InstanceTerminating)
            && self.state == State::Terminating;
        self.calls.not_before = cx.after(if is_draining {
            NOT_READY_POLL
        } else {
            TERMINATION_POLL
        });
    }
}

/// Whether a deleted NodeClaim's instance must be left running, because its failed join is still
/// being diagnosed or because it is kept for inspection.
fn is_held_for_diagnosis(cx: &mut Context, claim: &NodeClaim) -> bool {
    cx.signals.awaiting_diagnosis.contains(&claim.name)
        || kept_until(claim)
            .is_some_and(|until| !cx.timers.is_due(&ObjectKey::claim(&claim.name), until))
}

fn start_grace_period(cx: &mut Context, claim: &NodeClaim) {
    if let (Some(deleted), Some(grace)) = (
        claim.deleted,
        claim.template.termination_grace_period.length,
    ) {
        let deadline = later(deleted, grace);
        node_claims::set_deadline(cx, claim, deadline);
        let earliest = deadline_of(claim).map_or(deadline, |stored| stored.min(deadline));
        let message = format!("All pods will be deleted by {earliest}");
        cx.outbox.warning_event(
            ObjectKey::claim(&claim.name),
            "TerminationGracePeriodExpiring",
            message,
        );
    }
}

/// Returns whether the Node's pods and volumes are gone, or may no longer be waited for.
fn drain_and_detach(cx: &mut Context, claim: &NodeClaim, node: &Node) -> bool {
    if claim.status.conditions.is_true(InstanceTerminating) {
        return true;
    }
    let key = ObjectKey::node(&node.name);
    let deadline = deadline_of(claim);
    if node.finalizer {
        cx.cache.delete(key.clone(), Priority::Normal);
    }
    // The Node's deletion is stored after its taint, however long that write takes.
    let tainted = claim.deleted.max(node.deleted);
    let earliest_end =
        later(tainted.unwrap_or(cx.now), MIN_DRAIN_TIME).min(deadline.unwrap_or(Timestamp::MAX));
    if !claim.status.conditions.is_true(Drained) {
        if !(cx.drain(&node.name, deadline) && cx.timers.is_due(&key, earliest_end)) {
            cx.cache
                .set_claim_condition(&claim.name, Drained, None, ("Draining", "Draining"));
            return false;
        }
        cx.cache
            .set_claim_condition(&claim.name, Drained, Some(true), ("", ""));
    }
    let attachments = awaited_attachments(cx, node).join(", ");
    let (status, reason) = if attachments.is_empty() {
        (Some(true), "")
    } else if deadline.is_some_and(|deadline| cx.timers.is_due(&key, deadline)) {
        (Some(false), "TerminationGracePeriodElapsed")
    } else {
        let message = format!("Awaiting deletion of bound VolumeAttachments ({attachments})");
        cx.outbox.event(key, "AwaitingVolumeDetachment", message);
        (None, "AwaitingVolumeDetachment")
    };
    cx.cache
        .set_claim_condition(&claim.name, VolumesDetached, status, (reason, reason));
    status.is_some()
}

/// Returns the VolumeAttachments to wait for. Those of pods that a drain leaves on the Node are
/// never detached.
fn awaited_attachments(cx: &Context, node: &Node) -> Vec<String> {
    let staying = cx
        .cache
        .pods_on(&node.name)
        .filter(|pod| !is_drainable(pod, cx.now));
    let claims = staying.flat_map(|pod| {
        pod.volume_claims
            .iter()
            .map(|claim| format!("{}/{claim}", pod.namespace))
    });
    let kept: Vec<_> = claims
        .filter_map(|claim| cx.cache.storage().claims.get(&claim)?.volume_name.as_ref())
        .collect();
    cx.cache
        .attachments_on(&node.name)
        .filter(|attachment| {
            attachment
                .volume_name
                .as_ref()
                .is_some_and(|volume| !kept.contains(&volume))
        })
        .map(|attachment| attachment.name.clone())
        .collect()
}

/// Deletes the Node, and removes the NodeClaim's finalizer once that is stored.
fn remove_finalizers(cx: &mut Context, claim: &NodeClaim, node: Option<&Node>) {
    let now = cx.now;
    let since = |deleted: Option<Timestamp>| now.duration_since(deleted.unwrap_or(now));
    let nodepool = label(claim, keys::NODE_POOL);
    let zone = label(claim, keys::ZONE);
    if let Some(node) = node {
        if node.finalizer {
            cx.outbox
                .measure(NodesTerminated { nodepool, zone }.increment());
            cx.outbox
                .measure(NodesTerminationDuration { nodepool }.observe(since(node.deleted)));
        }
        cx.cache
            .delete(ObjectKey::node(&node.name), Priority::Normal);
        remove_node_finalizer(cx, node);
        if !cx.cache.is_stored(&ObjectKey::node(&node.name)) {
            return;
        }
    }
    cx.cache.set_finalizer(ObjectKey::claim(&claim.name), false);
    let capacity_type = label(claim, keys::CAPACITY_TYPE);
    cx.outbox.measure(
        NodeClaimsTerminated {
            nodepool,
            capacity_type,
            zone,
        }
        .increment(),
    );
    cx.outbox
        .measure(NodeClaimsTerminationDuration { nodepool }.observe(since(claim.deleted)));
}

/// Drains a deleted Node whose NodeClaim is gone, and removes its finalizer. Garbage collection
/// terminates its instance.
pub(super) fn finalize_unclaimed_node(cx: &mut Context, node: &Node) {
    if !is_ready(node) || cx.drain(&node.name, None) {
        remove_node_finalizer(cx, node);
    }
}

fn remove_node_finalizer(cx: &mut Context, node: &Node) {
    let meta = MetaPatch {
        finalizer: Some(false),
        ..MetaPatch::default()
    };
    cx.cache.edit_node(
        &node.name,
        NodeEdit {
            meta,
            ..NodeEdit::default()
        },
        Priority::Normal,
    );
}
