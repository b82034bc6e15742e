//! What the disrupter would do after a change of pools and classes, for `joiner diff`.

use std::sync::Arc;

use joiner_model::cloud::{Instance, instance_id};
use joiner_model::{DisruptionReason, NodeClaim, NodePool, Object, SignedDuration, Timestamp, keys};

use super::budget;
use super::drift::{Cause, changed_paths};
use super::survey::{Blocker, Survey};
use crate::cache::Index;
use crate::names::DRIFTED;
use crate::static_drift::{CLASS_DRIFT, Current, POOL_DRIFT};
use crate::time::{later, seconds};

/// How long a pool's budgets may allow nothing before a roll counts as stuck, and how many changes of them.
const PATIENCE: SignedDuration = seconds(366 * 24 * 3600);
const MOST_WAITS: u32 = 2000;

/// A claim that a sweep would mark for replacement.
#[derive(Debug, Clone)]
pub struct Outdated {
    pub claim: Arc<NodeClaim>,
    /// That of the `Drifted` condition, or `DaemonSetDoesNotFit`.
    pub reason: &'static str,
    /// Where the pool or the class differs from what the claim was launched with, such as `NodePool taints`.
    pub fields: Vec<String>,
    pub message: String,
    /// What would keep it for now.
    pub blocker: Option<Blocker>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Pace {
    pub most_at_once: u32,
    pub starts: Timestamp,
    pub ends: Timestamp,
}

/// Gives the claims of `after` what a controller that ran on `before` would know of them: their stamps, and their
/// instances' networks as far as their classes tell.
pub fn carry_over(before: &Index, after: &mut Index) {
    for claim in before.claims() {
        let pool = claim.pool().and_then(|pool| before.pool(pool));
        let Some(current) = pool.and_then(|pool| Current::of(before, pool)) else { continue };
        let mut stamped = NodeClaim::clone(claim);
        stamped.annotations.extend(current.missing_on(claim));
        after.apply(Object::NodeClaim(Arc::new(stamped)));
        instance(before, claim).into_iter().for_each(|instance| after.set_instance(instance));
    }
}

/// The class says nothing about a machine that has drifted from it already.
fn instance(index: &Index, claim: &NodeClaim) -> Option<Instance> {
    let status = &index.class(&claim.template.node_class)?.status;
    let id = instance_id(claim.status.provider_id.as_ref()?).filter(|_| !claim.status.conditions.is_true(DRIFTED))?;
    let in_zone: Vec<_> = status.subnets.iter().filter(|it| claim.labels.get(keys::ZONE) == Some(&it.zone)).collect();
    Some(Instance {
        id: id.to_owned(),
        subnet_id: if let [only] = in_zone[..] { only.id.clone() } else { String::new() },
        security_group_ids: status.security_groups.iter().map(|group| group.id.clone()).collect(),
        ..Instance::default()
    })
}

/// Without the claims that go for a notice or for their age alone.
pub fn outdated(index: &Index, now: Timestamp) -> Vec<Outdated> {
    let survey = Survey::new(index, now, false);
    let outdated = |claim: &Arc<NodeClaim>| {
        let verdict = survey.verdict(claim)?;
        let (reason, message) = match (verdict.drift, verdict.cause) {
            (Some(drift), _) => (drift.reason, drift.message),
            (None, Some(cause @ Cause::DaemonSet(_))) => ("DaemonSetDoesNotFit", cause.to_string()),
            _ => return None,
        };
        let current = survey.current.get(verdict.pool.name.as_str());
        let fields = current.filter(|_| [POOL_DRIFT, CLASS_DRIFT].contains(&reason)).map(|it| fields(claim, it));
        let blocker = verdict.against_replacing.filter(|it| !matches!(it, Blocker::Held | Blocker::NotInitialized));
        Some(Outdated { claim: claim.clone(), reason, fields: fields.unwrap_or_default(), message, blocker })
    };
    index.claims().filter_map(outdated).collect()
}

fn fields(claim: &NodeClaim, current: &Current) -> Vec<String> {
    let old = current.stamp_of(claim);
    let new = &current.stamp;
    let mut fields = Vec::new();
    for (kind, old, new) in [("NodePool", &old.pool, &new.pool), ("EC2NodeClass", &old.class, &new.class)] {
        let paths = old.iter().zip(new).flat_map(|(old, new)| changed_paths(old, new));
        fields.extend(paths.map(|path| format!("{kind} {path}")));
    }
    fields
}

/// Plays a pool's budgets, windows and rate forward, with nodes that each take `each` to replace. The error says what
/// stops the roll for good.
pub fn pace(index: &Index, now: Timestamp, pool: &NodePool, nodes: u32, each: SignedDuration) -> Result<Pace, String> {
    let mut pool = pool.clone();
    let mut left = nodes;
    let mut time = now;
    let mut waits = 0;
    let mut pace = Pace { most_at_once: 0, starts: now, ends: now };
    while left > 0 {
        let survey = Survey::new(index, time, false);
        let allowed = survey.allowed(&pool, DisruptionReason::Drifted);
        let wave = left.min(allowed.ceiling).min(allowed.by_rate);
        if wave == 0 {
            waits += 1;
            let next = survey.next_look().filter(|next| *next < later(pace.ends, PATIENCE) && waits < MOST_WAITS);
            time = next.ok_or(allowed.why)?;
            continue;
        }
        pool.annotations.extend(budget::spent(&pool, time, wave));
        pace.starts = if left == nodes { time } else { pace.starts };
        left -= wave;
        time = later(time, each);
        waits = 0;
        pace.most_at_once = pace.most_at_once.max(wave);
        pace.ends = time;
    }
    Ok(pace)
}
