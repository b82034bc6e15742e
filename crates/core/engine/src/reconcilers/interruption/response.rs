//! Cordons, drains or replaces a node, as its interruption record and the settings ask.
//!
//! The response is worked out afresh each time, so a change of settings applies to notices that
//! came before it. This file also drains the instances of a Capacity Block before the block ends.

use joiner_model::interruption::{GroupMode, MaintenanceCode, MaintenancePolicy, RebalancePolicy};
use joiner_model::{
    ConditionType, Node, NodeClaim, NodePool, ObjectKey, Patch, SignedDuration, Timestamp,
    UnavailableOffering, keys,
};

use super::lifecycle_hooks::LifecycleHooks;
use super::node_or_claim::NodeOrClaim;
use crate::cache::{Cordon, Index, NodeEdit, has_lasting_cordon, is_ready};
use crate::context::Context;
use crate::decision_reason::DecisionReason;
use crate::dry_run::SideEffect;
use crate::interruption_record::{InterruptionRecord, Replace};
use crate::node_claims;
use crate::outbox::Priority;
use crate::time::{later, seconds};

/// A node that is still Ready this long after it should have ended has been spared.
const SPARED_AFTER: SignedDuration = seconds(600);
/// EC2 starts to terminate the instances of a Capacity Block half an hour before the block ends.
const BLOCK_TERMINATES: SignedDuration = seconds(-30 * 60);
/// Their drain starts ten minutes before that.
const BLOCK_DRAIN: SignedDuration = seconds(-10 * 60);

fn pool<'a>(index: &'a Index, object: &NodeOrClaim) -> Option<&'a NodePool> {
    let NodeOrClaim::Claim(claim) = object else {
        return None;
    };
    index.pool(claim.pool()?).map(AsRef::as_ref)
}

pub(super) fn on_rebalance(index: &Index, object: &NodeOrClaim) -> RebalancePolicy {
    pool(index, object)
        .and_then(|pool| pool.settings.on_rebalance)
        .unwrap_or(index.settings().interruption.on_rebalance)
}

pub(super) fn on_maintenance(
    index: &Index,
    object: &NodeOrClaim,
    code: MaintenanceCode,
) -> MaintenancePolicy {
    let own = pool(index, object).and_then(|pool| pool.settings.on_maintenance.get(code));
    own.or(index.settings().interruption.on_maintenance.get(code))
        .unwrap_or_default()
}

/// Requeues every object that has an interruption record, after a change of policy.
pub(super) fn requeue_recorded(cx: &mut Context) {
    let claims = cx
        .cache
        .claims()
        .map(|claim| NodeOrClaim::Claim(claim.clone()));
    let objects = claims.chain(cx.cache.nodes().map(|node| NodeOrClaim::Node(node.clone())));
    let keys: Vec<_> = objects
        .filter(|object| object.record().is_some())
        .map(|object| object.key())
        .collect();
    keys.iter().for_each(|key| cx.cache.requeue(key));
}

pub(super) fn reconcile(cx: &mut Context, hooks: &mut LifecycleHooks, key: &ObjectKey) {
    if !cx.mode.allows(SideEffect::Interruption) {
        return;
    }
    let Some(object) = NodeOrClaim::at(&cx.cache, key) else {
        return;
    };
    if let NodeOrClaim::Claim(claim) = &object
        && claim.deleted.is_none()
        && let Some(deadline) = end_of_block(&cx.cache, claim)
        && cx.timers.is_due(key, later(deadline, BLOCK_DRAIN))
    {
        let reservation_id = claim.labels.get(keys::RESERVATION_ID).cloned();
        cx.cache.mark_unavailable(
            UnavailableOffering {
                reservation_id,
                ..UnavailableOffering::default()
            },
            later(deadline, -BLOCK_TERMINATES),
        );
        terminate(cx, &object, DecisionReason::CapacityBlockExpired, deadline);
    }
    let Some(mut record) = object.record() else {
        return;
    };
    if let NodeOrClaim::Node(node) = &object {
        hooks.forget_finished(cx, node, &mut record);
        forget_end_if_spared(cx, node, &mut record);
    }
    if let Some((record, is_drained)) = carry_out(cx, &object, record)
        && let NodeOrClaim::Node(node) = &object
    {
        hooks.keep_waiting(cx, node, &record, is_drained);
    }
}

/// Returns when EC2 starts to terminate a NodeClaim's instance, if it runs in a Capacity Block.
fn end_of_block(index: &Index, claim: &NodeClaim) -> Option<Timestamp> {
    let id = claim.labels.get(keys::RESERVATION_ID)?;
    let reservations = &index
        .class(&claim.template.node_class)?
        .status
        .capacity_reservations;
    let block = reservations.iter().find(|reservation| {
        reservation.id == *id && reservation.reservation_type == "capacity-block"
    })?;
    Some(later(block.end_time?, BLOCK_TERMINATES))
}

/// Drops the deadline of a Node that has outlived it. A group's stopped instance may be started
/// again, and a failed status check may pass again.
fn forget_end_if_spared(cx: &mut Context, node: &Node, record: &mut InterruptionRecord) {
    let Some(end) = record.end else { return };
    if !is_ready(node) || !record.hooks.is_empty() {
        return;
    }
    let is_back = node
        .conditions
        .get(ConditionType::Ready)
        .is_some_and(|ready| ready.since > end.deadline);
    let is_overdue = |cx: &mut Context| {
        cx.timers.is_due(
            &ObjectKey::node(&node.name),
            later(end.deadline, SPARED_AFTER),
        )
    };
    if (is_back || !end.certain) && is_overdue(cx) {
        record.end = None;
        record.rebalance = None;
    }
}

/// Cordons a NodeClaim's Node ahead of other writes, and deletes the NodeClaim.
pub(super) fn terminate(
    cx: &mut Context,
    object: &NodeOrClaim,
    reason: DecisionReason,
    deadline: Timestamp,
) {
    if let Some(node) = object.node(&cx.cache) {
        cx.cache.edit_node(
            &node.name,
            NodeEdit {
                cordon: Some(Cordon::Set),
                ..NodeEdit::taint_for_drain()
            },
            Priority::Urgent,
        );
    }
    if matches!(object, NodeOrClaim::Claim(claim) if claim.deleted.is_none()) {
        cx.node_event(
            &object.id(),
            true,
            "TerminatingOnInterruption",
            "An interruption ends this node",
        );
    }
    node_claims::terminate(cx, &object.key().name, reason, Some(deadline));
}

/// What a record and the settings ask for at this moment.
#[derive(Default)]
struct Response {
    cordon: bool,
    replace: Option<Replace>,
    drain: bool,
    deadline: Option<Timestamp>,
}

impl Response {
    fn drain_by(&mut self, deadline: Timestamp) {
        self.drain = true;
        self.deadline = Some(
            self.deadline
                .map_or(deadline, |earlier| earlier.min(deadline)),
        );
    }

    fn of(cx: &mut Context, object: &NodeOrClaim, record: &InterruptionRecord) -> Self {
        let mut response = Self::default();
        let has_claim = matches!(object, NodeOrClaim::Claim(_));
        if record.rebalance.is_some() {
            match on_rebalance(&cx.cache, object) {
                RebalancePolicy::Cordon => response.cordon = true,
                RebalancePolicy::Replace if has_claim => {
                    response.replace = Some(Replace::Rebalance)
                }
                RebalancePolicy::Replace => response.drain = true,
                RebalancePolicy::Ignore => {}
            }
        }
        let lead = cx.cache.settings().interruption.maintenance_lead;
        for (code, maintenance) in &record.maintenance {
            match on_maintenance(&cx.cache, object, *code) {
                MaintenancePolicy::Ignore => {}
                MaintenancePolicy::Replace
                    if !cx
                        .timers
                        .is_due(&object.key(), later(maintenance.start, -lead)) =>
                {
                    response.replace = has_claim.then_some(Replace::Maintenance);
                }
                MaintenancePolicy::Replace | MaintenancePolicy::Drain => {
                    response.drain_by(maintenance.deadline)
                }
            }
        }
        let hooks = record.hooks.iter().map(|waiting| waiting.until);
        hooks
            .chain(record.end.map(|end| end.deadline))
            .for_each(|deadline| response.drain_by(deadline));
        match object.mode(&cx.cache) {
            GroupMode::Drain => Self {
                cordon: response.cordon || response.drain,
                ..response
            },
            GroupMode::CordonOnly => Self {
                cordon: response.cordon || response.drain,
                ..Self::default()
            },
            GroupMode::DryRun | GroupMode::Off => Self::default(),
        }
    }
}

/// Stores the record and acts on it. For a Node without a NodeClaim, it returns the record as
/// stored, and whether everything that can be done for the Node's pods is done.
pub(super) fn carry_out(
    cx: &mut Context,
    object: &NodeOrClaim,
    mut record: InterruptionRecord,
) -> Option<(InterruptionRecord, bool)> {
    let response = Response::of(cx, object, &record);
    let node = object.node(&cx.cache);
    let can_cordon = node.as_ref().is_some_and(|node| !has_lasting_cordon(node));
    let cordon = match (response.cordon, record.cordoned) {
        (true, _) if can_cordon => Some(Cordon::Set),
        (false, true) => Some(Cordon::Lift),
        _ => None,
    };
    record.cordoned = response.cordon && (record.cordoned || can_cordon);
    record.replace = response.replace;
    let node = match object {
        NodeOrClaim::Node(node) => node,
        NodeOrClaim::Claim(claim) => {
            match (response.deadline, node) {
                (Some(deadline), _) => {
                    terminate(cx, object, DecisionReason::ScheduledChange, deadline)
                }
                (None, Some(node)) if claim.deleted.is_none() => {
                    cx.cache.edit_node(
                        &node.name,
                        NodeEdit {
                            cordon,
                            ..NodeEdit::default()
                        },
                        Priority::Normal,
                    );
                }
                _ => {}
            }
            cx.cache
                .patch(object.key(), Patch::Meta(record.patch()), Priority::Normal);
            return None;
        }
    };
    if record.draining && !response.drain {
        cx.drainer.cancel(&mut cx.cache, &node.name);
    }
    record.draining = response.drain;
    let mut edit = NodeEdit {
        cordon,
        ..if response.drain {
            NodeEdit::taint_for_drain()
        } else {
            NodeEdit::default()
        }
    };
    edit.meta.annotations = record.patch().annotations;
    cx.cache.edit_node(
        &node.name,
        edit,
        if response.cordon {
            Priority::Urgent
        } else {
            Priority::Normal
        },
    );
    let is_done = if response.drain {
        cx.drain(&node.name, response.deadline)
    } else {
        cx.cache.is_stored(&object.key())
    };
    Some((record, is_done))
}
