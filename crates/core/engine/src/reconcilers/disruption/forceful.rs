//! Forceful disruption: expiration, repair and scaling down a static NodePool.

use joiner_model::{NodeClaim, Timestamp};

use super::report::price_of;
use crate::context::Context;
use crate::interface::Decision;
use crate::node_claims;

/// Deletes a NodeClaim without asking any budget, and without launching a replacement first.
pub(super) fn remove(
    cx: &mut Context,
    claim: &NodeClaim,
    reason: &'static str,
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
