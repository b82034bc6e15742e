//! What the disruption reconciler would do after a change of NodePools and EC2NodeClasses, for
//! `joiner diff`.

use std::sync::Arc;

use joiner_model::cloud::{Instance, instance_id};
use joiner_model::{
    ConditionType, DisruptionReason, DriftReason, NodeClaim, NodePool, Object, SignedDuration,
    Timestamp, keys,
};

use super::blockers::Blocker;
use super::budget;
use super::drift::{ReplacementCause, changed_paths};
use super::evaluator::Evaluator;
use crate::cache::Index;
use crate::static_drift::DesiredSpec;
use crate::time::{later, seconds};

/// A replacement counts as stuck once the budgets have allowed nothing for this long, or through
/// this many of their changes.
const STUCK_AFTER: SignedDuration = seconds(366 * 24 * 3600);
const MAX_WAITS: u32 = 2000;

/// A NodeClaim that a scan would mark for replacement.
#[derive(Debug, Clone)]
pub struct Outdated {
    pub claim: Arc<NodeClaim>,
    pub reason: OutdatedReason,
    /// These fields differ from what the NodeClaim was launched with. An example is `NodePool
    /// taints`.
    pub fields: Vec<String>,
    pub message: String,
    /// This would keep the NodeClaim for now.
    pub blocker: Option<Blocker>,
}

/// Why a NodeClaim would be replaced.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OutdatedReason {
    Drift(DriftReason),
    DaemonSetDoesNotFit,
}

impl OutdatedReason {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Drift(reason) => reason.as_str(),
            Self::DaemonSetDoesNotFit => "DaemonSetDoesNotFit",
        }
    }
}

/// How fast a NodePool's budgets would let its nodes be replaced.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Pace {
    pub most_at_once: u32,
    pub starts: Timestamp,
    pub ends: Timestamp,
}

/// Gives the NodeClaims of `after` what a controller that ran on `before` would know of them. That
/// is their launch specs, and their instances' networks as far as their EC2NodeClasses tell.
pub fn carry_over(before: &Index, after: &mut Index) {
    for claim in before.claims() {
        let pool = claim.pool().and_then(|pool| before.pool(pool));
        let Some(desired) = pool.and_then(|pool| DesiredSpec::of(before, pool)) else {
            continue;
        };
        let mut annotated = NodeClaim::clone(claim);
        annotated.annotations.extend(desired.missing_on(claim));
        after.apply(Object::NodeClaim(Arc::new(annotated)));
        if let Some(instance) = presumed_instance(before, claim) {
            after.set_instance(instance);
        }
    }
}

/// Guesses a NodeClaim's subnet and security groups from its EC2NodeClass, which says nothing about
/// a NodeClaim that has already drifted.
fn presumed_instance(index: &Index, claim: &NodeClaim) -> Option<Instance> {
    let status = &index.class(&claim.template.node_class)?.status;
    if claim.status.conditions.is_true(ConditionType::Drifted) {
        return None;
    }
    let id = instance_id(claim.status.provider_id.as_ref()?)?;
    let in_zone: Vec<_> = status
        .subnets
        .iter()
        .filter(|it| claim.labels.get(keys::ZONE) == Some(&it.zone))
        .collect();
    Some(Instance {
        id: id.to_owned(),
        subnet_id: if let [only] = in_zone[..] {
            only.id.clone()
        } else {
            String::new()
        },
        security_group_ids: status
            .security_groups
            .iter()
            .map(|group| group.id.clone())
            .collect(),
        ..Instance::default()
    })
}

/// Returns the NodeClaims that would be replaced, except those that go only for a notice from AWS
/// or for their age.
pub fn outdated(index: &Index, now: Timestamp) -> Vec<Outdated> {
    let evaluator = Evaluator::new(index, now, false);
    let outdated = |claim: &Arc<NodeClaim>| {
        let evaluation = evaluator.evaluate(claim)?;
        let (reason, message) = match (evaluation.drift, evaluation.cause) {
            (Some(drift), _) => (OutdatedReason::Drift(drift.reason), drift.message),
            (None, Some(cause @ ReplacementCause::DaemonSet(_))) => {
                (OutdatedReason::DaemonSetDoesNotFit, cause.to_string())
            }
            _ => return None,
        };
        let desired = evaluator.desired.get(evaluation.pool.name.as_str());
        let is_static = matches!(
            reason,
            OutdatedReason::Drift(DriftReason::NodePoolDrifted | DriftReason::NodeClassDrift)
        );
        let fields = match desired {
            Some(desired) if is_static => changed_fields(claim, desired),
            _ => Vec::new(),
        };
        let blocker = evaluation
            .replacement_blocker
            .filter(|it| !matches!(it, Blocker::Nominated | Blocker::NotInitialized));
        Some(Outdated {
            claim: claim.clone(),
            reason,
            fields,
            message,
            blocker,
        })
    };
    index.claims().filter_map(outdated).collect()
}

fn changed_fields(claim: &NodeClaim, desired: &DesiredSpec) -> Vec<String> {
    let old = desired.launched_with(claim);
    let new = &desired.spec;
    let mut fields = Vec::new();
    for (kind, old, new) in [
        ("NodePool", &old.pool, &new.pool),
        ("EC2NodeClass", &old.class, &new.class),
    ] {
        let paths = old
            .iter()
            .zip(new)
            .flat_map(|(old, new)| changed_paths(old, new));
        fields.extend(paths.map(|path| format!("{kind} {path}")));
    }
    fields
}

/// Plays a NodePool's budgets, windows and rate forward, for nodes that take `each` to replace. The
/// error says what stops the replacement for good.
pub fn pace(
    index: &Index,
    now: Timestamp,
    pool: &NodePool,
    nodes: u32,
    each: SignedDuration,
) -> Result<Pace, String> {
    let mut pool = pool.clone();
    let mut left = nodes;
    let mut time = now;
    let mut waits = 0;
    let mut pace = Pace {
        most_at_once: 0,
        starts: now,
        ends: now,
    };
    while left > 0 {
        let evaluator = Evaluator::new(index, time, false);
        let allowed = evaluator.allowed(&pool, DisruptionReason::Drifted);
        let wave = left.min(allowed.ceiling).min(allowed.by_rate);
        if wave == 0 {
            waits += 1;
            let next = evaluator
                .next_change()
                .filter(|next| *next < later(pace.ends, STUCK_AFTER) && waits < MAX_WAITS);
            time = next.ok_or(allowed.why)?;
            continue;
        }
        pool.annotations.extend(budget::spent(&pool, time, wave));
        if left == nodes {
            pace.starts = time;
        }
        left -= wave;
        time = later(time, each);
        waits = 0;
        pace.most_at_once = pace.most_at_once.max(wave);
        pace.ends = time;
    }
    Ok(pace)
}
