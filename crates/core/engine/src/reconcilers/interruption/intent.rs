//! Decides what a notice asks for, and stores that.
//!
//! A spot interruption warning deletes the NodeClaim at once, with a deadline two minutes after the
//! notice by which its pods must be gone. So does the interruption of a capacity reservation. A
//! stop, a termination, hibernation or a failed status check leaves no time at all. A Node without
//! a NodeClaim gets the same deadline in its interruption record.
//!
//! Rebalance recommendations, scheduled maintenance and lifecycle hooks only go into the record,
//! because what follows from them depends on settings that may change. `response` acts on the
//! record.

use joiner_model::interruption::{
    GroupMode, MaintenancePolicy, Notice, NoticeKind, RebalancePolicy,
};
use joiner_model::{ConditionType, SignedDuration, Timestamp};

use super::announce::{announce, reason};
use super::deadline::end_of;
use super::node_or_claim::NodeOrClaim;
use super::response;
use super::spot_pools::SpotPools;
use crate::cache::Index;
use crate::context::Context;
use crate::dry_run::SideEffect;
use crate::interruption_record::{End, InterruptionRecord, Maintenance, WaitingHook};
use crate::node_claims::deadline_of;
use crate::time::seconds;

/// A drain gets this long even for maintenance that should have started.
const SHORTEST_MAINTENANCE_DRAIN: SignedDuration = seconds(300);

/// The change in Kubernetes that a notice asks for.
enum Intent {
    Terminate(Timestamp),
    Store(InterruptionRecord),
}

/// Returns what the notice asks for beyond what is stored already.
fn intent(cx: &Context, object: &NodeOrClaim, notice: &Notice) -> Option<Intent> {
    if object.mode(&cx.cache) == GroupMode::Off {
        return None;
    }
    if let NodeOrClaim::Claim(claim) = object {
        if let Some(End { deadline, .. }) = end_of(notice) {
            let has_deadline = deadline_of(claim).is_some_and(|set| set <= deadline.max(cx.now));
            let is_known = claim.deleted.is_some()
                && (has_deadline
                    || claim
                        .status
                        .conditions
                        .is_true(ConditionType::InstanceTerminating));
            return if is_known {
                None
            } else {
                Some(Intent::Terminate(deadline))
            };
        }
        if claim.deleted.is_some() && notice.kind == NoticeKind::Rebalance {
            return None;
        }
    }
    let old = object.record().unwrap_or_default();
    let mut record = old.clone();
    merge(
        cx,
        &mut record,
        notice,
        matches!(object, NodeOrClaim::Node(_)),
    );
    (record != old).then_some(Intent::Store(record))
}

/// Adds a notice to a record in such a way that a repeated or late notice changes nothing.
fn merge(cx: &Context, record: &mut InterruptionRecord, notice: &Notice, has_no_claim: bool) {
    let settings = &cx.cache.settings().interruption;
    match &notice.kind {
        NoticeKind::Rebalance => {
            record.rebalance.get_or_insert(notice.time);
        }
        NoticeKind::Maintenance { code, start } => {
            let is_old =
                |known: &Maintenance| known.start == *start || known.announced > notice.time;
            if record.maintenance_closed < Some(notice.time)
                && !record.maintenance.get(code).is_some_and(is_old)
            {
                let deadline = cx.after(SHORTEST_MAINTENANCE_DRAIN).max(*start);
                record.maintenance.insert(
                    *code,
                    Maintenance {
                        announced: notice.time,
                        start: *start,
                        deadline,
                    },
                );
            }
        }
        NoticeKind::MaintenanceClosed => {
            record
                .maintenance
                .retain(|_, known| known.announced > notice.time);
            record.maintenance_closed = record.maintenance_closed.max(Some(notice.time));
        }
        NoticeKind::GroupTerminating(hook) if has_no_claim && settings.answers_hook(&hook.name) => {
            if record
                .hooks
                .iter()
                .all(|known| known.hook.name != hook.name)
            {
                record.hooks.push(WaitingHook {
                    hook: hook.clone(),
                    until: cx.after(settings.hook_limit),
                });
            }
        }
        _ => {
            if let Some(end) = end_of(notice) {
                record.end_by(end);
            }
        }
    }
}

/// Whether the notice's message can be deleted without losing anything.
pub(super) fn is_stored(cx: &Context, object: &NodeOrClaim, notice: &Notice) -> bool {
    object.mode(&cx.cache) == GroupMode::DryRun || intent(cx, object, notice).is_none()
}

/// Announces a notice and stores what it asks for, unless that is stored already.
pub(super) fn handle_notice(
    cx: &mut Context,
    spot_pools: &mut SpotPools,
    object: &NodeOrClaim,
    notice: &Notice,
) {
    let is_ignored = is_ignored(&cx.cache, object, &notice.kind);
    let intent = intent(cx, object, notice);
    // The interruption of a NodeClaim that is deleted already still shows that its spot pool is
    // short of capacity.
    if intent.is_some() || matches!(object, NodeOrClaim::Claim(_)) && end_of(notice).is_some() {
        spot_pools.mark_unavailable(cx, object, notice, is_ignored);
    }
    let Some(intent) = intent else { return };
    let dry_run =
        !cx.mode.allows(SideEffect::Interruption) || object.mode(&cx.cache) == GroupMode::DryRun;
    if !dry_run
        || cx
            .outbox
            .is_new_message(format!("{} {}", notice.instance_id, reason(&notice.kind)))
    {
        announce(cx, object, notice, is_ignored, dry_run);
    }
    if dry_run {
        return;
    }
    match intent {
        Intent::Terminate(deadline) => {
            response::terminate(cx, object, reason(&notice.kind), deadline)
        }
        Intent::Store(record) => {
            response::carry_out(cx, object, record);
        }
    }
}

fn is_ignored(index: &Index, object: &NodeOrClaim, kind: &NoticeKind) -> bool {
    match kind {
        NoticeKind::Rebalance => response::on_rebalance(index, object) == RebalancePolicy::Ignore,
        NoticeKind::Maintenance { code, .. } => {
            response::on_maintenance(index, object, *code) == MaintenancePolicy::Ignore
        }
        other => *other == NoticeKind::MaintenanceClosed,
    }
}
