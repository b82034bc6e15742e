//! Reports a notice in an event, a metric, a decision and the notification webhook.

use joiner_model::cloud::request;
use joiner_model::interruption::{Notice, NoticeKind, Notification};
use joiner_model::metrics::{Counter, InterruptionInstanceStatusUnhealthy};

use super::calls::{Purpose, call};
use super::deadline::end_of;
use super::node_or_claim::NodeOrClaim;
use crate::context::Context;
use crate::decision_reason::DecisionReason;
use crate::interface::Decision;

/// Returns the reason that metrics and decisions give for a notice. It is Karpenter's word, if
/// Karpenter has one.
pub(super) fn reason(kind: &NoticeKind) -> DecisionReason {
    words(kind).0
}

/// Returns the reason for metrics, the reason for the event, and what happens to the instance.
fn words(kind: &NoticeKind) -> (DecisionReason, &'static str, &'static str) {
    match kind {
        NoticeKind::Spot { .. } => (
            DecisionReason::SpotInterrupted,
            "SpotInterrupted",
            "is reclaimed by the spot market",
        ),
        NoticeKind::Reservation => (
            DecisionReason::CapacityReservationInterrupted,
            "CapacityReservationInstanceInterrupted",
            "loses its reservation",
        ),
        NoticeKind::Rebalance => (
            DecisionReason::RebalanceRecommendation,
            "SpotRebalanceRecommendation",
            "is likely to be reclaimed",
        ),
        NoticeKind::Stopped => (
            DecisionReason::InstanceStopped,
            "InstanceStopping",
            "is stopping",
        ),
        NoticeKind::Terminated => (
            DecisionReason::InstanceTerminated,
            "InstanceTerminating",
            "is terminating",
        ),
        NoticeKind::Maintenance { .. } => (
            DecisionReason::ScheduledChange,
            "InstanceUnhealthy",
            "is due for maintenance",
        ),
        NoticeKind::MaintenanceClosed => (
            DecisionReason::ScheduledChange,
            "MaintenanceClosed",
            "is not due for maintenance any more",
        ),
        NoticeKind::Impaired { system: false } => (
            DecisionReason::InstanceStatus,
            "InstanceUnhealthy",
            "fails its status check",
        ),
        NoticeKind::Impaired { system: true } => (
            DecisionReason::SystemStatus,
            "InstanceUnhealthy",
            "fails its host's status check",
        ),
        NoticeKind::GroupTerminating(_) => (
            DecisionReason::GroupTerminating,
            "InstanceTerminating",
            "is ended by its group",
        ),
        NoticeKind::GroupLaunching(_) => (
            DecisionReason::GroupLaunching,
            "InstanceLaunching",
            "is started by its group",
        ),
    }
}

/// Returns Karpenter's name for the part of an instance's status that shows such a notice.
fn status_category(kind: &NoticeKind) -> Option<&'static str> {
    match kind {
        NoticeKind::Impaired { system: false } => Some("InstanceStatus"),
        NoticeKind::Impaired { system: true } => Some("SystemStatus"),
        NoticeKind::Maintenance { .. } => Some("EventStatus"),
        _ => None,
    }
}

pub(super) fn announce(
    cx: &mut Context,
    object: &NodeOrClaim,
    notice: &Notice,
    is_ignored: bool,
    dry_run: bool,
) {
    let (reason, event, happening) = words(&notice.kind);
    let deadline = match notice.kind {
        NoticeKind::Maintenance { start, .. } => Some(start),
        _ => end_of(notice).map(|end| end.deadline),
    };
    let node = object
        .node(&cx.cache)
        .map_or_else(|| object.key().name, |node| node.name.clone());
    let when = deadline
        .filter(|deadline| *deadline > cx.now)
        .map(|deadline| format!(" at {deadline}"))
        .unwrap_or_default();
    let aside = if dry_run { " (dry run)" } else { "" };
    let text = format!(
        "Instance {} of node {node} {happening}{when}{aside}",
        notice.instance_id
    );
    cx.node_event(&object.id(), !is_ignored, event, &text);
    if let Some(category) = status_category(&notice.kind) {
        cx.outbox
            .measure(InterruptionInstanceStatusUnhealthy { category }.increment());
    }
    if is_ignored {
        return;
    }
    let is_removed = end_of(notice).is_some()
        && matches!(object, NodeOrClaim::Claim(claim) if claim.deleted.is_none());
    let removed = if is_removed {
        vec![object.key().name]
    } else {
        Vec::new()
    };
    cx.outbox.decide(Decision {
        reason,
        message: text.clone(),
        removed,
        ..Decision::default()
    });
    let instance_id = notice.instance_id.clone();
    let time = notice.time;
    let notification = Notification {
        text,
        kind: reason.to_string(),
        instance_id,
        node,
        time,
        deadline,
        dry_run,
    };
    call(
        cx,
        Purpose::Notify,
        request::notify(notification),
        |_, _, _| {},
    );
}
