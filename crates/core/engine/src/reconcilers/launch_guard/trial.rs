//! Follows one NodeClaim through its trial, and compares its node with the plan.
//!
//! | The node | What follows |
//! |---|---|
//! | Has a taint that its pods do not tolerate | It is waited for until the join timeout, and is then futile |
//! | Cannot take a nominated pod, even alone | It is futile at once |
//! | Is selected by a DaemonSet that the plan did not expect | Plans learn that. It is futile if the DaemonSet finds no room |
//! | Is deleted before any pod has come, or does not initialize in time | It is futile |
//! | Has had pods when the trial ends | Their earlier futile launches are forgotten |

use std::collections::BTreeMap;

use joiner_model::ConditionType::{Initialized, PodsAccepted};
use joiner_model::annotations::LAUNCHED_FOR;
use joiner_model::{
    CapacityType, DaemonSet, Node, NodeClaim, ObjectKey, Patch, Pod, SignedDuration, Taint,
};
use joiner_planner::consolidate::may_follow;

use crate::cache::{
    StateNodeId, Trial, awaits_taint, has_missed_initialization, has_served, is_initialized,
};
use crate::context::Context;
use crate::futile_launches::{self, Cause, absent_pods};
use crate::join_timeout::JoinTimeout;
use crate::node_claims::deadline_of;
use crate::outbox::Priority;
use crate::signals::CrowdedDaemon;
use crate::time::{later, seconds};

/// A trial goes on for this long after initialization, since taints, labels and DaemonSets may come
/// after the first pods.
const PROBATION: SignedDuration = seconds(10 * 60);
/// A label that a node gets later than this after its launch says nothing about new nodes.
const LATE_LABEL_LIMIT: SignedDuration = seconds(3600);

pub(super) fn review(cx: &mut Context, claim: &NodeClaim) {
    learn_daemon_sets(cx, claim);
    cx.cache.learn_size(claim, cx.now);
    if claim.status.provider_id.is_none() {
        // A launch that got no instance has cost nothing.
        return;
    }
    let Some(trial) = cx.cache.trial_of(claim) else {
        return;
    };
    let conditions = &claim.status.conditions;
    if let Some(verdict) = conditions
        .get(PodsAccepted)
        .filter(|it| it.status == Some(false))
    {
        // An earlier controller reached this verdict, and may have died before it was counted.
        futile_launches::count(cx, claim, &trial.pods, &verdict.message, verdict.since);
    } else if claim.deleted.is_some() {
        review_deleted(cx, claim, &trial);
    } else if has_missed_initialization(claim) {
        let pods = absent_pods(&cx.cache, claim, &trial);
        if pods.is_empty() {
            end(cx, &claim.name);
        } else {
            futile_launches::declare(cx, claim, &pods, &Cause::of_failed_boot(claim));
        }
    } else if let Some(node) = cx.cache.node_of(claim).cloned()
        && !is_waiting_for_taint(cx, claim, &node, &trial)
        && is_initialized(&node)
    {
        review_initialized(cx, claim, &node, &trial);
    }
}

/// Removes the annotation that keeps a NodeClaim on trial.
pub(super) fn end(cx: &mut Context, name: &str) {
    let patch = Patch::Meta(LAUNCHED_FOR.remove());
    cx.cache
        .patch(ObjectKey::claim(name), patch, Priority::Normal);
}

fn review_deleted(cx: &mut Context, claim: &NodeClaim, trial: &Trial) {
    // EC2 does not charge for a spot instance that it takes back within its first hour, and the
    // next launch avoids its spot pool.
    let is_reclaimed = CapacityType::from_labels(&claim.labels) == Some(CapacityType::Spot)
        && deadline_of(claim).is_some();
    let node = cx.cache.node_of(claim);
    let is_still_needed = || {
        let mut waiting = cx.cache.waiting();
        waiting.any(|pod| trial.pods.contains_key(&cx.cache.workload_key(pod)))
    };
    let cause = if has_served(&cx.cache, claim) {
        futile_launches::forgive(cx, claim, trial);
        None
    } else if is_reclaimed {
        None
    } else if !claim.status.conditions.is_true(Initialized) {
        Some(Cause::of_failed_boot(claim))
    } else if let Some(taint) = node.and_then(|node| cx.cache.undeclared_taints(claim, node).next())
    {
        Some(Cause::Taint(taint.clone()))
    } else if trial.replacement {
        Some(Cause::Undone)
    } else {
        is_still_needed().then_some(Cause::Unexplained)
    };
    match cause {
        Some(cause) => futile_launches::declare(cx, claim, &trial.pods, &cause),
        None => {
            cx.cache.launches.judged.insert(claim.name.clone());
        }
    }
}

/// Waits out a taint that keeps the planned pods away, as if the NodePool had declared it among its
/// `startupTaints`. Returns whether there is such a taint.
fn is_waiting_for_taint(cx: &mut Context, claim: &NodeClaim, node: &Node, trial: &Trial) -> bool {
    let Some(taint) = obstructing_taint(cx, claim, node, trial) else {
        if awaits_taint(claim) {
            cx.cache
                .edit_claim_status(&claim.name, |status| status.conditions.remove(PodsAccepted));
        }
        return false;
    };
    let key = ObjectKey::claim(&claim.name);
    let timeout = JoinTimeout::of(&cx.cache, claim);
    let cause = Cause::Taint(taint);
    if cx.timers.is_due(&key, timeout.end()) {
        let pods = absent_pods(&cx.cache, claim, trial);
        futile_launches::declare(cx, claim, &pods, &cause);
        return true;
    }
    let message = format!(
        "Its pods wait for up to {:#}, as {cause}. If the taint is meant to pass, list it in \
         startupTaints",
        timeout.limit
    );
    if !awaits_taint(claim) {
        cx.outbox.warning_event(key, cause.reason(), &message);
        cx.outbox.warn(format!(
            "pods wait for a new node of NodePool {}, as {cause}",
            claim.pool().unwrap_or_default()
        ));
    }
    cx.cache
        .set_claim_condition(&claim.name, PodsAccepted, None, (cause.reason(), &message));
    true
}

/// Returns an undeclared taint that keeps the planned pods off a node. A taint that comes after the
/// first pods is no part of starting up.
fn obstructing_taint(cx: &Context, claim: &NodeClaim, node: &Node, trial: &Trial) -> Option<Taint> {
    let mut taints = cx.cache.undeclared_taints(claim, node).peekable();
    let first = (*taints.peek()?).clone();
    if awaits_taint(claim) {
        // Nominations come and go meanwhile, so only pods that have arrived end the wait early.
        return (!absent_pods(&cx.cache, claim, trial).is_empty()).then_some(first);
    }
    if has_served(&cx.cache, claim) {
        return None;
    }
    let id = StateNodeId::Claim(claim.name.clone());
    let buffers = cx.signals.buffer_pods.get().iter();
    let pods: Vec<_> = buffers
        .filter(|pod| trial.pods.contains_key(&cx.cache.workload_key(pod)))
        .chain(cx.cache.nominated_pods(&id))
        .collect();
    match taints.find(|taint| pods.iter().any(|pod| !pod.spec.tolerates(taint))) {
        Some(taint) => Some(taint.clone()),
        // The pods' owner may be about to create them again.
        None => (pods.is_empty() && !trial.replacement).then_some(first),
    }
}

fn review_initialized(cx: &mut Context, claim: &NodeClaim, node: &Node, trial: &Trial) {
    let has_served = has_served(&cx.cache, claim);
    if !has_served
        && Cause::of_closed_node(node).is_none()
        && reject_misfits(cx, claim, node, trial)
    {
        return;
    }
    let Some(initialized) = claim.status.conditions.true_since(Initialized) else {
        return;
    };
    let key = ObjectKey::claim(&claim.name);
    if !cx.timers.is_due(&key, later(initialized, PROBATION)) {
        return;
    }
    if has_served {
        futile_launches::forgive(cx, claim, trial);
    } else if cx
        .cache
        .is_nominated(&StateNodeId::Claim(claim.name.clone()))
    {
        return;
    } else if trial.replacement {
        // A restart has undone the move, and no later one has used the room.
        futile_launches::remove_replacement(cx, claim);
    }
    if cx.cache.trial_of(claim).is_some() {
        end(cx, &claim.name);
    }
}

/// Declares the launch futile for the nominated pods that the node cannot take even alone. Returns
/// whether there are any.
fn reject_misfits(cx: &mut Context, claim: &NodeClaim, node: &Node, trial: &Trial) -> bool {
    let id = StateNodeId::Claim(claim.name.clone());
    let mut causes = BTreeMap::new();
    for pod in cx.cache.nominated_pods(&id) {
        causes
            .entry(cx.cache.workload_key(pod))
            .or_insert_with(|| Cause::of_misfit(&cx.cache, claim, node, pod));
    }
    let mut pods = trial.pods.clone();
    pods.retain(|key, _| causes.get(key).is_some_and(Option::is_some));
    let Some(cause) = pods.keys().find_map(|key| causes.remove(key)?) else {
        return false;
    };
    // A pod that must be near a misfit has been helped no more than the misfit.
    let (leaders, others): (Vec<_>, Vec<_>) = (cx.cache.nominated_pods(&id))
        .partition(|pod| pods.contains_key(&cx.cache.workload_key(pod)));
    let followers = (others.into_iter())
        .filter(|pod| leaders.iter().any(|leader| may_follow(pod, leader)))
        .map(|pod| cx.cache.workload_key(pod));
    pods.extend(followers.filter_map(|key| Some((key, *trial.pods.get(&key)?))));
    let misfits: Vec<_> = (cx.cache.nominated_pods(&id))
        .filter(|pod| pods.contains_key(&cx.cache.workload_key(pod)))
        .map(|pod| pod.id())
        .collect();
    cx.cache
        .release_nominations_where(&id, |pod| misfits.contains(&pod.id()));
    futile_launches::declare(cx, claim, &pods, &cause);
    true
}

/// Learns the DaemonSets that take more of a young node than its plan knew.
pub(super) fn learn_daemon_sets(cx: &mut Context, claim: &NodeClaim) {
    if claim.deleted.is_some() || later(claim.created, LATE_LABEL_LIMIT) < cx.now {
        return;
    }
    let Some(node) = cx.cache.node_of(claim).filter(|node| is_initialized(node)) else {
        return;
    };
    let by_label = cx.cache.unplanned_daemon_sets(claim, node).into_iter();
    let mut found: Vec<_> = by_label.map(|set| (set.clone(), None)).collect();
    // A pod that is enlarged later, as by an autoscaler, says nothing about the next node.
    if !has_served(&cx.cache, claim) {
        let enlarged = cx.cache.enlarged_daemons(node);
        found.extend(enlarged.map(|(set, pod)| (set.clone(), Some(pod.clone()))));
    }
    for (set, pod) in found {
        learn_daemon_set(cx, claim, &set, pod.as_deref());
    }
}

fn learn_daemon_set(cx: &mut Context, claim: &NodeClaim, set: &DaemonSet, enlarged: Option<&Pod>) {
    if cx.cache.learn_daemon_set(claim, set, enlarged, cx.now) {
        let how = match enlarged {
            Some(_) => "has pods that request more than its template",
            None => "selects the nodes by a label that their NodePool does not declare",
        };
        let message = format!(
            "DaemonSet {}/{} {how}, so plans now keep room for that",
            set.namespace, set.name
        );
        let pool = ObjectKey::pool(claim.pool().unwrap_or_default());
        cx.outbox.event(pool, "UnplannedDaemonSet", message);
    }
}

/// Learns the real requests of a DaemonSet's pod that finds no room. A node on trial is futile,
/// because it has to be replaced already.
pub(super) fn on_crowded_daemon(cx: &mut Context, CrowdedDaemon { claim, pod }: &CrowdedDaemon) {
    let claim = cx.cache.claim(claim).cloned();
    let Some((claim, set)) = claim.zip(cx.cache.daemon_set_of(pod).cloned()) else {
        return;
    };
    if !pod.spec.requests.fits_in(&set.spec.requests) {
        learn_daemon_set(cx, &claim, &set, Some(pod));
    }
    if let Some(trial) = cx.cache.trial_of(&claim) {
        let cause = Cause::DaemonSet(format!("{}/{}", set.namespace, set.name));
        futile_launches::declare(cx, &claim, &trial.pods, &cause);
    }
}
