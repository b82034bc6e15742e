//! Ends the trial of a launch that did not help the pods that it was for.
//!
//! Such a launch is counted against those pods, its cause is named in a condition and an event, and
//! its node is removed if nothing uses it. The reconciler `launch_guard` finds most of them as they
//! happen. [`allows_plan`] finds the rest, whatever their cause, at the moment when a plan would buy
//! another node for the same pods.

mod cause;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use joiner_model::ConditionType::{Initialized, PodsAccepted};
use joiner_model::annotations::LAUNCHED_FOR;
use joiner_model::{Node, NodeClaim, ObjectKey, Plan, Timestamp};

pub(crate) use self::cause::Cause;
use crate::cache::{
    FutileLaunch, Index, StateNodeId, Trial, WorkloadKey, awaits_taint, has_served, is_initialized,
    is_tainted,
};
use crate::context::Context;
use crate::decision_reason::DecisionReason;
use crate::dry_run::SideEffect;
use crate::node_claims;

/// Returns the pods of a trial whose workloads have no pod on the node.
pub(crate) fn absent_pods(
    index: &Index,
    claim: &NodeClaim,
    trial: &Trial,
) -> BTreeMap<WorkloadKey, u32> {
    let mut pods = trial.pods.clone();
    let node = index.node_of(claim).into_iter();
    for pod in node
        .flat_map(|node| index.pods_on(&node.name))
        .filter(|pod| pod.deleted.is_none())
    {
        pods.remove(&index.workload_key(pod));
    }
    pods
}

/// Counts a futile launch against its pods, and ends its trial. Returns whether the launch before it
/// failed in the same way.
pub(crate) fn count(
    cx: &mut Context,
    claim: &NodeClaim,
    pods: &BTreeMap<WorkloadKey, u32>,
    cause: &str,
    at: Timestamp,
) -> bool {
    cx.cache.launches.judged.insert(claim.name.clone());
    let Some(pool) = claim.pool().and_then(|pool| cx.cache.pool(pool)) else {
        return false;
    };
    let launch = FutileLaunch {
        at,
        pool: pool.name.clone(),
        generations: cx.cache.generations_of(pool),
    };
    cx.cache
        .count_futile_launch(pods, claim.created, &launch, cause)
}

/// Forgets the futile launches of the pods that a launch has helped. A workload that has no pod on
/// the node and still has pods without one was not among them.
pub(crate) fn forgive(cx: &mut Context, claim: &NodeClaim, trial: &Trial) {
    if !cx.cache.has_futile_launches() {
        return;
    }
    let absent = absent_pods(&cx.cache, claim, trial);
    let mut helped = trial.pods.clone();
    if !absent.is_empty() {
        let unbound = cx.cache.unbound().map(|pod| cx.cache.workload_key(pod));
        for key in unbound.filter(|key| absent.contains_key(key)) {
            helped.remove(&key);
        }
    }
    cx.cache.count_useful_launch(&helped, claim.created);
}

/// Declares a launch futile for these pods, and does all that follows from that.
pub(crate) fn declare(
    cx: &mut Context,
    claim: &NodeClaim,
    pods: &BTreeMap<WorkloadKey, u32>,
    cause: &Cause,
) {
    let text = cause.to_string();
    // A controller that was down learns of a deletion late, perhaps after the pods' next launch.
    let at = claim.deleted.map_or(cx.now, |deleted| deleted.min(cx.now));
    let is_repeat = count(cx, claim, pods, &text, at);
    let has_served = has_served(&cx.cache, claim);
    cx.cache.set_claim_condition(
        &claim.name,
        PodsAccepted,
        Some(false),
        (cause.reason(), &text),
    );
    let message = format!("The launch did not help its pods: {text}");
    let pool = claim.pool().and_then(|pool| cx.cache.pool(pool)).cloned();
    let of_pool = pool.iter().map(|pool| ObjectKey::pool(&pool.name));
    for key in of_pool.chain([ObjectKey::claim(&claim.name)]) {
        cx.outbox.warning_event(key, "FutileLaunch", &message);
    }
    cx.outbox.warn(format!(
        "a launch from NodePool {} did not help its pods: {text}",
        claim.pool().unwrap_or_default()
    ));
    if let Cause::Taint(taint) = cause {
        let id = StateNodeId::Claim(claim.name.clone());
        cx.cache
            .release_nominations_where(&id, |pod| !pod.spec.tolerates(taint));
        // One node may be tainted for a fault of its own, which says nothing about its NodePool.
        let is_spared = |peer: &Arc<NodeClaim>| {
            peer.pool() == claim.pool()
                && peer.created >= claim.created
                && peer.status.conditions.is_true(Initialized)
                && (cx.cache.node_of(peer))
                    .is_some_and(|node| !node.taints.iter().any(|it| it.is_same_as(taint)))
        };
        let was_waited_out = awaits_taint(claim) && claim.deleted.is_none();
        let lasts = is_repeat && was_waited_out && !cx.cache.claims().any(is_spared);
        if let Some(pool) = pool.filter(|_| lasts) {
            cx.cache.learn_taint(&pool, taint, cx.now);
        }
    }
    let may_remove = match cause {
        // Whoever found these causes removes the node.
        Cause::NotJoined | Cause::NotInitialized(_) | Cause::Undone => false,
        // Somebody may have closed or emptied the node to look into it, unless that keeps happening.
        Cause::Cordoned | Cause::NotReady => is_repeat,
        _ => is_repeat || !has_served,
    };
    if may_remove && node_claims::is_unused(&cx.cache, claim) {
        node_claims::discard(cx, claim, DecisionReason::FutileLaunch, &text);
    }
}

/// Deletes the replacement of a move that will not be made, unless other pods have come to it.
pub(crate) fn remove_replacement(cx: &mut Context, claim: &NodeClaim) {
    if !node_claims::is_unused(&cx.cache, claim) {
        return;
    }
    if let Some(trial) = cx.cache.trial_of(claim) {
        declare(cx, claim, &trial.pods, &Cause::Undone);
    }
    let reason = DecisionReason::DisruptionUndone;
    node_claims::terminate(cx, &claim.name, reason, None);
}

/// Judges the launches whose pods a plan would buy other nodes for. Returns whether the plan may
/// still be carried out. `revision` is that of the launch history when the plan's pods were chosen.
pub(crate) fn allows_plan(cx: &mut Context, plan: &Plan, revision: u64) -> bool {
    if plan.nodes.is_empty() || !cx.mode.allows(SideEffect::Write) {
        return true;
    }
    let pods = || plan.nodes.iter().flat_map(|node| &node.pods);
    let samples: BTreeMap<_, _> = pods()
        .map(|pod| (cx.cache.workload_key(pod), pod))
        .collect();
    let used: BTreeSet<_> = plan.placements.iter().map(|it| &it.state_node).collect();
    let passed_over = |claim: &Arc<NodeClaim>| {
        let node = cx.cache.node_of(claim)?;
        if used.contains(&node.name) || !may_have_failed(&cx.cache, claim, node) {
            return None;
        }
        let mut pods = absent_pods(&cx.cache, claim, &cx.cache.trial_of(claim)?);
        let id = StateNodeId::Claim(claim.name.clone());
        for pod in cx.cache.nominated_pods(&id) {
            pods.remove(&cx.cache.workload_key(pod));
        }
        let mut cause = None;
        pods.retain(|key, _| {
            let found = samples.get(key).and_then(|pod| {
                let is_idle =
                    !has_served(&cx.cache, claim) && cx.cache.nominated_pods(&id).next().is_none();
                Cause::of_closed_node(node)
                    .or_else(|| Cause::of_misfit(&cx.cache, claim, node, pod))
                    .or(is_idle.then_some(Cause::Unexplained))
            });
            let failed = found.is_some();
            cause = cause.take().or(found);
            failed
        });
        Some((claim.clone(), pods, cause?))
    };
    for (claim, pods, cause) in cx
        .cache
        .claims()
        .filter_map(passed_over)
        .collect::<Vec<_>>()
    {
        declare(cx, &claim, &pods, &cause);
    }
    cx.cache.launches.revision == revision || !pods().any(|pod| cx.cache.has_launch_hold(pod))
}

/// Rules out, cheaply, the nodes that are still starting, on their way out, or at work.
fn may_have_failed(index: &Index, claim: &NodeClaim, node: &Node) -> bool {
    let is_restricted = || {
        Cause::of_closed_node(node).is_some()
            || index.undeclared_taints(claim, node).next().is_some()
    };
    claim.deleted.is_none()
        && LAUNCHED_FOR.is_present(&claim.annotations)
        && is_initialized(node)
        && !is_tainted(node)
        && !awaits_taint(claim)
        && (!index.pods_on(&node.name).any(|pod| pod.is_movable()) || is_restricted())
}
