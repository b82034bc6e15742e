//! Initialization: a registered Node is initialized once it is Ready, has lost its startup taints,
//! and reports every resource that its NodeClaim requested.
//!
//! A Node that is not initialized within the join timeout no longer counts as room, so its pods get
//! another. It is deleted once it has been diagnosed, unless pods run on it.

use joiner_model::ConditionType::{ConsistentStateFound, Initialized, JoinFailed};
use joiner_model::{MetaPatch, Node, NodeClaim, ObjectKey, SignedDuration, keys, quantity};

use super::set_progress;
use crate::cache::{NodeEdit, StateNodeId, has_missed_initialization, is_initialized, is_ready};
use crate::context::Context;
use crate::decision_reason::DecisionReason;
use crate::join_timeout::JoinTimeout;
use crate::node_claims;
use crate::outbox::Priority;
use crate::time::{later, seconds};

/// A Node that has missed its timeout is left as it is for at most this long, while it is diagnosed.
const DIAGNOSIS_WAIT: SignedDuration = seconds(3 * 60);
/// A deletion is put off by this long while the cache may lack pods.
const STALE_CACHE_RETRY: SignedDuration = seconds(30);

/// Labels the Node as initialized when it is. The NodeClaim's condition follows once that label is
/// stored.
pub(super) fn initialize(cx: &mut Context, claim: &NodeClaim, node: &Node) {
    let has_condition = claim.status.conditions.is_true(Initialized);
    if is_initialized(node) {
        if !has_condition {
            set_progress(cx, claim, Initialized, Some(true), ("", ""));
            check_consistency(cx, claim, node);
        }
    } else if let Some((reason, message)) = why_not_initialized(claim, node) {
        if !has_condition {
            wait_or_give_up(cx, claim, reason, &message);
        }
    } else {
        let meta = MetaPatch::default().label(keys::INITIALIZED, Some("true"));
        cx.cache.edit_node(
            &node.name,
            NodeEdit {
                meta,
                ..NodeEdit::default()
            },
            Priority::Normal,
        );
    }
}

fn wait_or_give_up(cx: &mut Context, claim: &NodeClaim, reason: &str, message: &str) {
    let key = ObjectKey::claim(&claim.name);
    // The timeout starts at the registration, which may have been noted in this very step.
    let Some(claim) = cx.cache.claim(&claim.name).cloned() else {
        return;
    };
    let timeout = JoinTimeout::of(&cx.cache, &claim);
    if !cx.timers.is_due(&key, timeout.end()) {
        return set_progress(cx, &claim, Initialized, None, (reason, message));
    }
    let why = format!(
        "its node did not initialize within {:#}: {message}",
        timeout.limit
    );
    if !has_missed_initialization(&claim) {
        let text = format!("Its pods get another node, as {why}");
        cx.outbox
            .warning_event(key.clone(), "InitializationTimeout", text);
    }
    set_progress(cx, &claim, Initialized, Some(false), (reason, message));
    cx.cache
        .release_nominations(&StateNodeId::Claim(claim.name.clone()));
    let is_diagnosed = claim.status.conditions.is_true(JoinFailed)
        || cx.timers.is_due(&key, later(timeout.end(), DIAGNOSIS_WAIT));
    if cx.breaker.cache_is_stale() {
        cx.timers.requeue_at(key, cx.after(STALE_CACHE_RETRY));
    } else if is_diagnosed && node_claims::is_unused(&cx.cache, &claim) {
        node_claims::discard(cx, &claim, DecisionReason::InitializationTimeout, &why);
    }
}

/// Returns the reason and message for the `Initialized` condition, or `None` if nothing is left to
/// wait for.
fn why_not_initialized(claim: &NodeClaim, node: &Node) -> Option<(&'static str, String)> {
    if !is_ready(node) {
        return Some(("NodeNotReady", "Node status is NotReady".to_owned()));
    }
    let startup = &claim.template.startup_taints;
    if let Some(taint) = node
        .taints
        .iter()
        .find(|taint| startup.iter().any(|own| own.is_same_as(taint)))
    {
        return Some((
            "StartupTaintsExist",
            format!("Startup taint {taint} still exists"),
        ));
    }
    if let Some(taint) = node.taints.iter().find(|taint| taint.is_transient()) {
        return Some((
            "KnownEphemeralTaintsExist",
            format!("Taint {taint} still exists"),
        ));
    }
    let (missing, _) = claim
        .requests
        .iter()
        .find(|(name, _)| node.allocatable.get(name) == 0)?;
    Some((
        "ResourceNotRegistered",
        format!("Resource {missing} was requested but not registered"),
    ))
}

/// Warns if the Node has less than 90% of the expected capacity of a resource that the NodeClaim
/// requested.
fn check_consistency(cx: &mut Context, claim: &NodeClaim, node: &Node) {
    let is_short = |name: &str| node.capacity.get(name) < claim.status.capacity.get(name) / 10 * 9;
    let Some((name, _)) = claim.requests.iter().find(|(name, _)| is_short(name)) else {
        return cx.cache.set_claim_condition(
            &claim.name,
            ConsistentStateFound,
            Some(true),
            ("", ""),
        );
    };
    let found = quantity::format(name, node.capacity.get(name));
    let expected = quantity::format(name, claim.status.capacity.get(name));
    let message = format!("expected {expected} of resource {name}, but found {found}");
    cx.cache.set_claim_condition(
        &claim.name,
        ConsistentStateFound,
        Some(false),
        ("ConsistencyCheckFailed", &message),
    );
    cx.outbox.warning_event(
        ObjectKey::claim(&claim.name),
        "FailedConsistencyCheck",
        message,
    );
}
