//! Compares EC2's list of instances with the NodeClaims, and garbage collects whichever has lost
//! the other.
//!
//! - A NodeClaim whose instance is not listed is deleted, unless it is under five minutes old or
//!   its Node is Ready.
//! - A leaked instance, which has a NodePool's tag but no NodeClaim, is terminated once it is 30
//!   seconds old.
//!
//! The breaker stops both when too many seem lost at once, since the list or the cache is then more
//! likely wrong.

use std::collections::BTreeSet;

use joiner_model::cloud::{Instance, instance_id, request};
use joiner_model::{
    CapacityType, ConditionType, MetaPatch, NodeClaim, ObjectKey, Patch, SignedDuration, Timestamp,
    keys,
};
use rustc_hash::FxHashSet;

use super::GarbageCollector;
use crate::breaker::Missing;
use crate::cache::{NodeEdit, is_ready};
use crate::context::Context;
use crate::decision_reason::DecisionReason;
use crate::dry_run::SideEffect;
use crate::interface::Decision;
use crate::launch_attempt::LaunchAttempt;
use crate::node_claims;
use crate::outbox::Priority;
use crate::time::{later, seconds};

/// A younger instance may belong to a NodeClaim that the watch has yet to show.
const MIN_LEAKED_AGE: SignedDuration = seconds(30);
/// A younger instance may be missing from a list only because it is new.
const LISTED_WITHIN: SignedDuration = seconds(5 * 60);

/// Acts on a complete list of the cluster's instances, which was asked for at `asked`.
pub(super) fn garbage_collect(cx: &mut Context, mut instances: Vec<Instance>, asked: Timestamp) {
    instances.retain(|instance| !instance.state.is_ending());
    let may_collect = cx.mode.allows(SideEffect::GarbageCollection);
    if may_collect {
        cx.breaker.count_missing_nodes(&cx.cache, &mut cx.outbox);
        delete_claims_without_instance(cx, &instances, asked);
    }
    let total = instances.len();
    let awaited_tokens: BTreeSet<_> = cx
        .cache
        .claims()
        .filter(|claim| claim.status.provider_id.is_none())
        .filter_map(|claim| Some(LaunchAttempt::of(claim)?.token))
        .collect();
    let mut leaked = Vec::new();
    for instance in instances {
        if let Some(claim) = cx.cache.claim_by_instance(&instance.id).cloned() {
            relabel_if_reservation_ended(cx, &claim, &instance);
            cx.cache.set_instance(instance);
        } else if may_collect && is_leaked(cx, &instance, &awaited_tokens, asked) {
            leaked.push(instance);
        }
    }
    if cx.breaker.allows_collection(
        &cx.cache,
        &mut cx.outbox,
        Missing::Claims,
        leaked.len(),
        total,
    ) {
        for instance in leaked {
            remove_leaked_instance(cx, instance);
        }
    }
}

fn delete_claims_without_instance(cx: &mut Context, instances: &[Instance], asked: Timestamp) {
    let listed: FxHashSet<_> = instances
        .iter()
        .map(|instance| instance.id.as_str())
        .collect();
    let unlisted: Vec<_> = cx
        .cache
        .claims()
        .filter(|claim| is_unlisted(claim, &listed, asked))
        .cloned()
        .collect();
    let total = cx.cache.claims().count();
    if !cx.breaker.allows_collection(
        &cx.cache,
        &mut cx.outbox,
        Missing::Instances,
        unlisted.len(),
        total,
    ) {
        return;
    }
    for claim in unlisted {
        // A Ready Node shows that its instance runs. The breaker has still counted it as a sign of
        // a wrong list.
        if !cx.cache.node_of(&claim).is_some_and(|node| is_ready(node)) {
            node_claims::terminate(cx, &claim.name, DecisionReason::GarbageCollected, None);
            report(
                cx,
                format!("delete {}: its instance is gone", claim.name),
                vec![claim.name.clone()],
            );
        }
    }
}

fn is_unlisted(claim: &NodeClaim, listed: &FxHashSet<&str>, asked: Timestamp) -> bool {
    let launched = || {
        let condition = claim.status.conditions.get(ConditionType::Launched);
        condition.map_or(claim.created, |launched| launched.since)
    };
    claim.deleted.is_none()
        && claim
            .status
            .provider_id
            .as_deref()
            .and_then(instance_id)
            .is_some_and(|id| !listed.contains(id))
        && later(launched(), LISTED_WITHIN) <= asked
}

fn is_leaked(
    cx: &Context,
    instance: &Instance,
    awaited_tokens: &BTreeSet<String>,
    asked: Timestamp,
) -> bool {
    // A NodeClaim that has no provider id yet will find this instance by one of these tags.
    let tagged_claim = instance.claim().and_then(|name| cx.cache.claim(name));
    let is_awaited = tagged_claim.is_some_and(|claim| claim.status.provider_id.is_none())
        || instance
            .fleet_token()
            .is_some_and(|token| awaited_tokens.contains(token));
    instance.pool().is_some() && !is_awaited && later(instance.launched, MIN_LEAKED_AGE) <= asked
}

/// Terminates a leaked instance, unless its Node may run pods. Such a Node is only deleted, so that
/// its finalizer drains it, and a later list shows the instance again.
fn remove_leaked_instance(cx: &mut Context, instance: Instance) {
    let mut removed = Vec::new();
    if let Some(node) = cx.cache.node_by_instance(&instance.id).cloned() {
        cx.cache
            .delete(ObjectKey::node(&node.name), Priority::Normal);
        removed.push(node.name.clone());
        if node.finalizer && is_ready(&node) {
            if node.deleted.is_none() {
                report(
                    cx,
                    format!("drain {}: it has no NodeClaim", node.name),
                    removed,
                );
            }
            return;
        }
    }
    report(
        cx,
        format!("terminate {}: it has no NodeClaim", instance.id),
        removed,
    );
    cx.call_cloud(
        request::terminate_instance(instance.id),
        |_: &mut GarbageCollector, cx, reply| {
            if let Err(error) = reply {
                cx.outbox.warn(format!(
                    "cannot end an instance that has no NodeClaim: {error}"
                ));
            }
        },
    );
}

fn report(cx: &mut Context, message: String, removed: Vec<String>) {
    cx.outbox.decide(Decision {
        reason: DecisionReason::GarbageCollected,
        message,
        removed,
        ..Decision::default()
    });
}

/// Labels a reserved NodeClaim and its Node as on-demand once the instance has outlived its
/// capacity reservation.
fn relabel_if_reservation_ended(cx: &mut Context, claim: &NodeClaim, instance: &Instance) {
    if instance.reservation_id.is_some()
        || CapacityType::from_labels(&claim.labels) != Some(CapacityType::Reserved)
    {
        return;
    }
    let of_reservation = [
        keys::RESERVATION_ID,
        keys::RESERVATION_TYPE,
        keys::RESERVATION_INTERRUPTIBLE,
    ];
    let on_demand =
        MetaPatch::default().label(keys::CAPACITY_TYPE, Some(CapacityType::OnDemand.as_str()));
    let meta = of_reservation
        .into_iter()
        .fold(on_demand, |meta, key| meta.label(key, None));
    if let Some(node) = cx.cache.node_of(claim).map(|node| node.name.clone()) {
        cx.cache.edit_node(
            &node,
            NodeEdit {
                meta: meta.clone(),
                ..NodeEdit::default()
            },
            Priority::Normal,
        );
    }
    cx.cache.patch(
        ObjectKey::claim(&claim.name),
        Patch::Meta(meta),
        Priority::Normal,
    );
}
