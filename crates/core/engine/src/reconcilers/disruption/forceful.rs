//! Forceful disruption: expiration, repair and scaling down a static NodePool.

use joiner_model::{NodeClaim, ObjectKey, Timestamp};

use super::candidates::Evaluation;
use super::drift::ReplacementCause;
use super::repair::Repair;
use super::report::price_of;
use crate::context::Context;
use crate::decision_reason::DecisionReason;
use crate::interface::Decision;
use crate::node_claims;

/// Deletes a NodeClaim that is due for repair or older than its `expireAfter`.
pub(super) fn repair_or_expire(cx: &mut Context, evaluation: &Evaluation) {
    let claim = &evaluation.claim;
    match &evaluation.repair {
        Some(due @ Repair::Due(_)) => remove(
            cx,
            claim,
            DecisionReason::Unhealthy,
            Some(cx.now),
            &due.to_string(),
        ),
        _ if evaluation.expired => remove(
            cx,
            claim,
            DecisionReason::Expired,
            None,
            &ReplacementCause::Expiry.to_string(),
        ),
        Some(halted @ Repair::Halted(..)) => cx.outbox.warning_event(
            ObjectKey::claim(&claim.name),
            "NodeRepairBlocked",
            halted.to_string(),
        ),
        _ => {}
    }
}

/// Deletes a NodeClaim without asking any budget, and without launching a replacement first.
pub(super) fn remove(
    cx: &mut Context,
    claim: &NodeClaim,
    reason: DecisionReason,
    deadline: Option<Timestamp>,
    why: &str,
) {
    let message = format!("remove {}: {why}", claim.name);
    let cost_change = -price_of(&cx.cache, &claim.name);
    node_claims::terminate(cx, &claim.name, reason, deadline);
    cx.outbox.decide_recurring(Decision {
        reason,
        message,
        removed: vec![claim.name.clone()],
        cost_change,
        ..Decision::default()
    });
}
