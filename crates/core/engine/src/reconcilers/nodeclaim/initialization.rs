//! Initialization: a registered Node is initialized once it is Ready, has lost its startup taints,
//! and reports every resource that its NodeClaim requested.

use joiner_model::ConditionType::{ConsistentStateFound, Initialized};
use joiner_model::{MetaPatch, Node, NodeClaim, ObjectKey, keys, quantity};

use super::set_progress;
use crate::cache::{NodeEdit, is_initialized, is_ready};
use crate::context::Context;
use crate::outbox::Priority;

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
            set_progress(cx, claim, Initialized, None, (reason, &message));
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
