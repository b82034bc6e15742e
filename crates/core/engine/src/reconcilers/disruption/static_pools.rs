//! Static NodePools, which have `spec.replicas` nodes whatever pods there are.

use std::collections::BTreeSet;
use std::sync::Arc;

use joiner_model::{
    AffinityTerm, ConditionType, Labels, NodeClaim, NodePhase, NodePool, ObjectKey, PlannedNode,
    Pod, PodSpec, Requirement, Resources, Selector, Spread, Toleration, keys,
};

use super::evaluator::Evaluator;
use super::forceful;
use crate::cache::Index;
use crate::context::Context;
use crate::decision_reason::DecisionReason;
use crate::interface::Decision;
use crate::node_claims;
use crate::outbox::Priority;
use crate::solve::VerifiedPlan;

/// One scan launches or removes at most this many nodes of a NodePool.
const MAX_PER_SCAN: usize = 200;
const PLACEHOLDER: &str = "joiner.sh/static-node";

/// Returns a pod that stands for one node of the NodePool. Such pods never share a node, and spread
/// over zones where they can.
fn placeholder(pool: &NodePool) -> Pod {
    let labels = Labels::from([(PLACEHOLDER.to_owned(), pool.name.clone())]);
    let selector = Selector::from_labels(&labels);
    let spec = PodSpec {
        labels,
        requests: Resources {
            pods: 1,
            ..Resources::default()
        },
        node_selector: Selector(vec![Requirement::equals(keys::NODE_POOL, &pool.name)]),
        tolerations: vec![Toleration::default()],
        spread: vec![Spread {
            topology_key: keys::ZONE.to_owned(),
            selector: selector.clone(),
            required: false,
            ..Spread::default()
        }],
        anti_affinity: vec![AffinityTerm {
            topology_key: keys::HOSTNAME.to_owned(),
            selector,
            ..AffinityTerm::default()
        }],
        priority: i32::MAX,
        ..PodSpec::default()
    };
    Pod {
        namespace: PLACEHOLDER.to_owned(),
        spec: Arc::new(spec),
        ..Pod::default()
    }
}

/// Plans up to `count` more nodes of the NodePool's cheapest instance type that holds its
/// DaemonSets. The error says why not even one can be launched.
pub fn nodes_for(index: &Index, pool: &NodePool, count: usize) -> Result<Vec<PlannedNode>, String> {
    let pod = placeholder(pool);
    let pending = (0..count.min(MAX_PER_SCAN)).map(|number| {
        Arc::new(Pod {
            name: format!("{}-{number}", pool.name),
            ..pod.clone()
        })
    });
    let mut snapshot = index.snapshot_for(pending.collect());
    snapshot
        .pools
        .retain(|supply| supply.pool.name == pool.name);
    for supply in &mut snapshot.pools {
        Arc::make_mut(&mut supply.pool).replicas = None;
    }
    for state_node in snapshot.state_nodes.iter_mut().filter(|state_node| {
        state_node.pool.as_ref() == Some(&pool.name) && state_node.state != NodePhase::Leaving
    }) {
        Arc::make_mut(state_node).pods.push(Arc::new(pod.clone()));
    }
    let mut plan = VerifiedPlan::of(&snapshot).plan;
    for node in &mut plan.nodes {
        node.pods.clear();
        node.requests -= &pod.spec.requests;
    }
    let reason = plan
        .unplaced
        .pop()
        .map(|left| left.reason)
        .unwrap_or_default();
    if plan.nodes.is_empty() {
        Err(reason)
    } else {
        Ok(plan.nodes)
    }
}

/// Brings a NodePool to its number of nodes. `replaced` names the NodeClaims that have a
/// replacement, or are about to get one.
pub(super) fn reconcile(cx: &mut Context, pool: &NodePool, replaced: &BTreeSet<String>) {
    let Some(replicas) = pool.replicas else {
        return;
    };
    if pool.deleted.is_some() {
        return;
    }
    if !cx.cache.settings().gates.static_capacity {
        return cx.outbox.warn(format!(
            "NodePool {} has replicas, which need the feature gate StaticCapacity",
            pool.name
        ));
    }
    let members = cx
        .cache
        .claims()
        .filter(|claim| claim.pool() == Some(&pool.name) && claim.deleted.is_none());
    let (leaving, staying): (Vec<_>, Vec<_>) = members
        .cloned()
        .partition(|claim| replaced.contains(&claim.name));
    let wanted = usize::try_from(replicas).unwrap_or(usize::MAX);
    match wanted.checked_sub(staying.len() + leaving.len()) {
        Some(0) => {}
        Some(missing) => scale_up(cx, pool, missing),
        None => scale_down(cx, pool, staying, wanted),
    }
}

fn scale_up(cx: &mut Context, pool: &NodePool, missing: usize) {
    match nodes_for(&cx.cache, pool, missing) {
        Ok(nodes) => {
            let cost_change = nodes.iter().map(|node| node.offering.price).sum();
            let message = format!(
                "launch {} of the replicas of NodePool {}",
                nodes.len(),
                pool.name
            );
            let launched =
                node_claims::create(cx, &nodes, DecisionReason::Provisioned, Priority::Normal);
            cx.outbox.decide_recurring(Decision {
                reason: DecisionReason::Provisioned,
                message,
                launched,
                cost_change,
                ..Decision::default()
            });
        }
        Err(reason) => {
            let message = format!(
                "NodePool {} lacks {missing} of its replicas: {reason}",
                pool.name
            );
            cx.outbox.warning_event(
                ObjectKey::pool(&pool.name),
                "NoCompatibleInstanceTypes",
                message.clone(),
            );
            cx.outbox.warn(message);
        }
    }
}

/// Deletes the NodeClaims that cost least to lose. No budget applies, just as with any other
/// deletion that a user asks for.
fn scale_down(cx: &mut Context, pool: &NodePool, mut claims: Vec<Arc<NodeClaim>>, wanted: usize) {
    let evaluator = Evaluator::new(&cx.cache, cx.now, false);
    claims.sort_by_cached_key(|claim| {
        let node = cx.cache.node_of(claim);
        let pods = || {
            node.into_iter()
                .flat_map(|node| cx.cache.pods_on(&node.name))
        };
        let protected =
            node.is_some_and(|node| evaluator.lasting_blocker(claim, node, pods()).is_some());
        let conditions = &claim.status.conditions;
        let movable = pods().filter(|pod| pod.is_movable()).count();
        (
            protected,
            conditions.is_true(ConditionType::Initialized),
            movable > 0,
            !conditions.is_true(ConditionType::Drifted),
            movable,
            claim.created,
        )
    });
    claims.truncate(claims.len().saturating_sub(wanted).min(MAX_PER_SCAN));
    for claim in claims {
        forceful::remove(
            cx,
            &claim,
            DecisionReason::Deprovisioned,
            None,
            &format!("NodePool {} has more nodes than replicas", pool.name),
        );
    }
}
