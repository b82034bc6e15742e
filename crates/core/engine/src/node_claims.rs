//! Creating NodeClaims from plans, and deleting them. Every reconciler that does either goes
//! through here.

use std::sync::Arc;

use joiner_model::annotations::{LAUNCH_ATTEMPT, PLANNED_PODS};
use joiner_model::metrics::{Counter, NodeClaimsCreated, NodeClaimsDisrupted};
use joiner_model::{
    Labels, MetaPatch, Node, NodeClaim, NodePool, NodeTemplate, ObjectKey, Operator, Patch,
    Placement, PlannedNode, Requirement, Timestamp, keys,
};

use crate::cache::{Index, PodShape, StateNodeId, Trial};
use crate::context::Context;
use crate::decision_reason::DecisionReason;
use crate::dry_run::SideEffect;
use crate::interface::Decision;
use crate::launch_attempt::new_attempts;
use crate::outbox::Priority;
use crate::signals::Registration;

/// With this many urgent calls in flight, a new NodeClaim is no longer urgent, so that it does not
/// hold up cordons.
const URGENT_BACKLOG: usize = 50;
/// Kubernetes uses these letters for generated names, because they spell no words.
const NAME_LETTERS: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";
/// A generated name keeps this much of its prefix.
const NAME_PREFIX_LENGTH: usize = 57;

/// Returns the deadline after which a NodeClaim's pods are deleted, in spite of
/// PodDisruptionBudgets and `do-not-disrupt`.
pub(crate) fn deadline_of(claim: &NodeClaim) -> Option<Timestamp> {
    claim
        .annotations
        .get(keys::TERMINATION_TIMESTAMP)?
        .parse()
        .ok()
}

/// Creates a NodeClaim for each planned node, and nominates the node's pods for it. Returns the
/// names of the NodeClaims that were created.
pub(crate) fn create(
    cx: &mut Context,
    nodes: &[PlannedNode],
    reason: DecisionReason,
    priority: Priority,
) -> Vec<String> {
    if !cx.mode.allows(SideEffect::Write) {
        return Vec::new();
    }
    let planned: Vec<_> = nodes
        .iter()
        .filter_map(|node| {
            let pool = cx.cache.pool(&node.pool)?;
            Some((node, pool.clone(), claim_for(cx, pool, node, reason)))
        })
        .collect();
    let attempts = new_attempts(cx, &Vec::from_iter(planned.iter().map(|(.., claim)| claim)));
    let mut names = Vec::new();
    for ((node, pool, mut claim), attempt) in planned.into_iter().zip(attempts) {
        claim.name = claim_name(cx, &pool.name);
        claim
            .annotations
            .insert(LAUNCH_ATTEMPT.key.to_owned(), attempt.encode());
        let claim = Arc::new(claim);
        names.push(claim.name.clone());
        let id = StateNodeId::Claim(claim.name.clone());
        let priority = if cx.outbox.urgent_calls() < URGENT_BACKLOG {
            priority
        } else {
            Priority::Normal
        };
        cx.cache
            .create_claim(&mut cx.outbox, &mut cx.timers, claim, priority);
        cx.cache.nominate(&id, &node.pods);
        let relaxed = if node.min_values_relaxed {
            "true"
        } else {
            "false"
        };
        cx.outbox.measure(
            NodeClaimsCreated {
                reason: reason.as_str(),
                nodepool: &pool.name,
                min_values_relaxed: relaxed,
            }
            .increment(),
        );
    }
    names
}

/// Nominates pods for state nodes that exist already.
pub(crate) fn nominate(cx: &mut Context, placements: &[Placement]) {
    if !cx.mode.allows(SideEffect::Write) {
        return;
    }
    for placement in placements {
        let Some(id) = cx.cache.state_node_id(&placement.state_node) else {
            continue;
        };
        cx.cache.nominate(&id, &placement.pods);
        // A node that is still booting stores its pods, so that they survive a restart.
        if let StateNodeId::Claim(name) = &id
            && !cx.cache.is_open_to_scheduler(&id)
        {
            let state_node = cx.cache.state_node(&id).unwrap_or_default();
            let planned = PodShape::encode_counts(
                state_node
                    .pods
                    .iter()
                    .filter(|pod| !pod.is_daemon() && !pod.is_static()),
            );
            let patch = PLANNED_PODS.set(planned);
            cx.cache
                .patch(ObjectKey::claim(name), Patch::Meta(patch), Priority::Normal);
        }
    }
}

/// Deletes a NodeClaim, which drains its node and terminates its instance. Of all the deadlines
/// that a NodeClaim is given, the earliest holds.
pub(crate) fn terminate(
    cx: &mut Context,
    name: &str,
    reason: DecisionReason,
    deadline: Option<Timestamp>,
) {
    if !cx.mode.allows(SideEffect::Write) {
        return;
    }
    let Some(claim) = cx.cache.claim(name).cloned() else {
        return;
    };
    if let Some(node) = cx.cache.node_of(&claim).map(|node| node.name.clone()) {
        cx.cache.taint_for_drain(
            &node,
            if deadline.is_some() {
                Priority::Urgent
            } else {
                Priority::Normal
            },
        );
    }
    if let Some(deadline) = deadline {
        set_deadline(cx, &claim, deadline);
    }
    if claim.deleted.is_none() {
        cx.cache.delete(ObjectKey::claim(name), Priority::Normal);
        let nodepool = claim.pool().unwrap_or_default();
        let capacity_type = claim
            .labels
            .get(keys::CAPACITY_TYPE)
            .map_or("", String::as_str);
        cx.outbox.measure(
            NodeClaimsDisrupted {
                reason: reason.as_str(),
                nodepool,
                capacity_type,
            }
            .increment(),
        );
    }
}

/// Stores when a NodeClaim's pods must be gone, unless it has an earlier deadline.
pub(crate) fn set_deadline(cx: &mut Context, claim: &NodeClaim, deadline: Timestamp) {
    let deadline = Timestamp::from_second(deadline.as_second()).unwrap_or(deadline);
    if deadline_of(claim).is_none_or(|set| deadline < set) {
        let patch =
            MetaPatch::default().annotate(keys::TERMINATION_TIMESTAMP, Some(&deadline.to_string()));
        cx.cache.patch(
            ObjectKey::claim(&claim.name),
            Patch::Meta(patch),
            Priority::Normal,
        );
    }
}

/// Deletes a NodeClaim whose node has not joined in time, or never will, and counts that against
/// its NodePool.
pub(crate) fn give_up(cx: &mut Context, claim: &NodeClaim, reason: DecisionReason, why: &str) {
    report_registration(cx, claim, false);
    discard(cx, claim, reason, why);
}

/// Returns whether a NodeClaim can be deleted without harm: no pod runs on its node or waits for it,
/// and nobody has asked that it stay.
pub(crate) fn is_unused(index: &Index, claim: &NodeClaim) -> bool {
    let is_protected = |annotations: &Labels| {
        annotations
            .get(keys::DO_NOT_DISRUPT)
            .is_some_and(|value| value == "true")
    };
    let is_in_use = |node: &Arc<Node>| {
        is_protected(&node.annotations) || index.pods_on(&node.name).any(|pod| pod.is_movable())
    };
    let id = StateNodeId::Claim(claim.name.clone());
    claim.deleted.is_none()
        && !is_protected(&claim.annotations)
        && index.nominated_pods(&id).next().is_none()
        && !index.node_of(claim).is_some_and(is_in_use)
}

/// Deletes a NodeClaim that is of no use, and reports why.
pub(crate) fn discard(cx: &mut Context, claim: &NodeClaim, reason: DecisionReason, why: &str) {
    terminate(cx, &claim.name, reason, None);
    let message = format!("delete {}: {why}", claim.name);
    cx.outbox.decide(Decision {
        reason,
        message,
        removed: vec![claim.name.clone()],
        ..Decision::default()
    });
}

/// Reports whether a NodeClaim's node registered, for its NodePool's `NodeRegistrationHealthy`
/// condition.
pub(crate) fn report_registration(cx: &mut Context, claim: &NodeClaim, succeeded: bool) {
    let Some(pool) = claim.pool().filter(|pool| cx.cache.pool(pool).is_some()) else {
        return;
    };
    cx.signals.registrations.publish(Registration {
        pool: pool.to_owned(),
        succeeded,
    });
    cx.cache.requeue(&ObjectKey::pool(pool));
}

/// Returns a NodeClaim that still needs its name and its launch attempt.
fn claim_for(
    cx: &Context,
    pool: &NodePool,
    node: &PlannedNode,
    reason: DecisionReason,
) -> NodeClaim {
    let mut annotations = pool.template.annotations.clone();
    annotations.extend(crate::static_drift::claim_annotations(&cx.cache, pool));
    annotations.insert(
        keys::MIN_VALUES_RELAXED.to_owned(),
        node.min_values_relaxed.to_string(),
    );
    annotations.extend([PLANNED_PODS.entry(PodShape::encode_counts(&node.pods))]);
    let replaces = reason != DecisionReason::Provisioned;
    annotations.extend(Trial::annotation(&cx.cache, &node.pods, replaces));
    if node.offering.price_overlaid {
        annotations.insert(keys::PRICE_OVERLAY_APPLIED.to_owned(), "true".to_owned());
    }
    NodeClaim {
        labels: claim_labels(pool, node),
        annotations,
        created: cx.now,
        finalizer: true,
        pool_uid: Some(pool.uid.clone()).filter(|uid| !uid.is_empty()),
        template: NodeTemplate {
            labels: Labels::new(),
            annotations: Labels::new(),
            requirements: claim_requirements(pool, node),
            ..pool.template.clone()
        },
        requests: node.requests.clone(),
        ..NodeClaim::default()
    }
}

fn claim_name(cx: &mut Context, pool: &str) -> String {
    let prefix: String = pool.chars().take(NAME_PREFIX_LENGTH).collect();
    loop {
        let suffix = cx
            .random
            .draw()
            .to_le_bytes()
            .map(|byte| NAME_LETTERS[usize::from(byte) % NAME_LETTERS.len()]);
        let name = format!(
            "{}-{}",
            prefix.trim_end_matches('.'),
            String::from_utf8_lossy(&suffix[..5])
        );
        if cx.cache.state_node_id(&name).is_none() {
            return name;
        }
    }
}

/// Returns the NodePool's labels, and the first allowed value of each custom label that the plan
/// left open.
fn claim_labels(pool: &NodePool, node: &PlannedNode) -> Labels {
    let own = pool
        .template
        .requirements
        .iter()
        .filter(|wanted| !keys::is_set_by_instance(&wanted.key));
    let listed = own.filter(|wanted| wanted.operator == Operator::In);
    let mut labels: Labels = listed
        .filter_map(|wanted| Some((wanted.key.clone(), wanted.values.first()?.clone())))
        .collect();
    labels.extend(pool.node_labels(&node.chosen_labels));
    labels
}

/// Returns the NodePool's requirements, narrowed to the instance types and the offering that the
/// plan is legal for.
fn claim_requirements(pool: &NodePool, node: &PlannedNode) -> Vec<Requirement> {
    let types = if node.alternatives.is_empty() {
        std::slice::from_ref(&node.instance_type)
    } else {
        &node.alternatives
    };
    // A launch tries the first zone before the others.
    let zones = [&node.offering.zone]
        .into_iter()
        .chain(&node.fallback_zones);
    let mut requirements = vec![
        Requirement::new(keys::INSTANCE_TYPE, Operator::In, types),
        Requirement::new(keys::ZONE, Operator::In, zones),
        Requirement::equals(keys::CAPACITY_TYPE, node.offering.capacity_type.as_str()),
    ];
    requirements.extend(
        node.offering
            .reservation
            .iter()
            .map(|held| Requirement::equals(keys::RESERVATION_ID, &held.id)),
    );
    requirements.extend(
        node.chosen_labels
            .iter()
            .map(|(key, value)| Requirement::equals(key, value)),
    );
    let narrowed: Vec<_> = requirements
        .iter()
        .map(|requirement| requirement.key.clone())
        .collect();
    for wanted in &pool.template.requirements {
        let min_values = if node.min_values_relaxed {
            None
        } else {
            wanted.min_values
        };
        if wanted.key == keys::INSTANCE_TYPE {
            requirements[0].min_values = requirements[0]
                .min_values
                .max(min_values.filter(|n| *n as usize <= types.len()));
        } else if !narrowed.contains(&wanted.key) {
            requirements.push(Requirement {
                min_values,
                ..wanted.clone()
            });
        }
    }
    requirements
}
