//! Evaluating each NodeClaim: its `Drifted` and `Consolidatable` conditions, whether it must go at
//! once, and whether it is a candidate for voluntary disruption.

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_model::{ConditionType, DisruptionReason, Labels, Node, NodeClaim, NodePool, ObjectKey};

use super::blockers::{Blocker, ignores_pod_blockers};
use super::drift::{Drift, ReplacementCause};
use super::evaluator::Evaluator;
use super::expiration::Expiration;
use super::repair::Repair;
use crate::cache::{StateNodeId, is_tainted};
use crate::context::Context;
use crate::decision_reason::DecisionReason;

/// A node that may be disrupted for one reason, budgets aside.
#[derive(Debug, Clone)]
pub(super) struct Candidate {
    pub node: String,
    pub claim: String,
    pub pool: String,
    /// This is Karpenter's word for the reason, as metrics and decisions show it.
    pub decision_reason: DecisionReason,
    pub why: String,
}

impl Candidate {
    pub fn record_event(&self, cx: &mut Context, reason: &'static str, message: &str) {
        cx.node_event(
            &StateNodeId::Claim(self.claim.clone()),
            false,
            reason,
            message,
        );
    }
}

/// What a scan finds out about one NodeClaim.
pub(super) struct Evaluation {
    pub claim: Arc<NodeClaim>,
    pub node: Option<Arc<Node>>,
    pub pool: Arc<NodePool>,
    pub drift: Option<Drift>,
    pub cause: Option<ReplacementCause>,
    pub repair: Option<Repair>,
    /// The NodeClaim is older than its `expireAfter`, and goes now whatever the budgets say.
    pub expired: bool,
    pub empty: bool,
    /// This keeps the NodeClaim from having the `Consolidatable` condition.
    pub not_consolidatable: Option<Blocker>,
    /// This keeps the NodeClaim from being replaced for its `cause`.
    pub replacement_blocker: Option<Blocker>,
    pub consolidation_blocker: Option<Blocker>,
    missing_annotations: Labels,
}

impl Evaluator<'_> {
    /// Returns `None` for a NodeClaim that is being deleted, or whose NodePool is gone.
    pub fn evaluate(&self, claim: &Arc<NodeClaim>) -> Option<Evaluation> {
        let pool = self
            .index
            .pool(claim.pool()?)
            .filter(|pool| pool.deleted.is_none())?;
        let node = self.index.node_of(claim);
        if claim.deleted.is_some() || node.is_some_and(|node| node.deleted.is_some()) {
            return None;
        }
        let drift = self.drift(claim, pool);
        let cause = self.cause(claim, pool, drift.clone());
        let not_consolidatable = self.not_consolidatable(claim, pool);
        let blocker = |reason| match node {
            Some(node) => self.blocker(claim, node, ignores_pod_blockers(reason, claim)),
            None => Some(Blocker::NotInitialized),
        };
        let is_left_over = node.is_some_and(|node| self.follow_up_nodes.contains(&node.name));
        let waiting = not_consolidatable.clone().filter(|not_consolidatable| {
            !(is_left_over && matches!(not_consolidatable, Blocker::TooSoon(_)))
        });
        let pod_blocker = || self.pod_blocker(node?, pool);
        Some(Evaluation {
            replacement_blocker: if cause.is_some() {
                blocker(DisruptionReason::Drifted)
            } else {
                None
            },
            consolidation_blocker: waiting
                .or_else(pod_blocker)
                .or_else(|| blocker(DisruptionReason::Underutilized)),
            repair: node.and_then(|node| self.repair(node, pool)),
            expired: self.is_expired(claim, pool, Expiration::Forceful),
            empty: node.is_some_and(|node| self.is_empty(node)),
            missing_annotations: self
                .desired
                .get(pool.name.as_str())
                .map(|desired| desired.missing_on(claim))
                .unwrap_or_default(),
            claim: claim.clone(),
            node: node.cloned(),
            pool: pool.clone(),
            drift,
            cause,
            not_consolidatable,
        })
    }
}

impl Evaluation {
    /// Returns the node as a candidate for this reason, if it is one.
    pub fn candidate(&self, reason: DisruptionReason) -> Option<Candidate> {
        let consolidatable = self.consolidation_blocker.is_none();
        let (decision_reason, why) = match reason {
            DisruptionReason::Drifted if self.replacement_blocker.is_none() => {
                let cause = self.cause.as_ref()?;
                (cause.decision_reason(), cause.to_string())
            }
            DisruptionReason::Empty if consolidatable && self.empty => {
                (DecisionReason::Empty, reason.to_string())
            }
            // An empty node counts too, because it may hold a CapacityBuffer's room that could be
            // had for less.
            DisruptionReason::Underutilized if consolidatable => {
                (DecisionReason::Underutilized, reason.to_string())
            }
            _ => return None,
        };
        let node = self
            .node
            .as_ref()
            .filter(|node| !is_tainted(node) && !self.is_forced())?;
        Some(Candidate {
            node: node.name.clone(),
            claim: self.claim.name.clone(),
            pool: self.pool.name.clone(),
            decision_reason,
            why,
        })
    }

    fn is_forced(&self) -> bool {
        self.expired || matches!(self.repair, Some(Repair::Due(_)))
    }

    /// Writes the `Drifted` and `Consolidatable` conditions, and any annotations that the NodeClaim
    /// lacks.
    pub fn write_to_claim(&self, cx: &mut Context) {
        let claim = &self.claim;
        let name = self.claim.name.as_str();
        if !self.missing_annotations.is_empty() {
            cx.cache
                .annotate(ObjectKey::claim(name), self.missing_annotations.clone());
        }
        let drifted = self
            .drift
            .as_ref()
            .map(|drift| (drift.reason.as_str(), drift.message.as_str()));
        let consolidatable = if self.not_consolidatable.is_none() {
            Some((ConditionType::Consolidatable.as_str(), ""))
        } else {
            None
        };
        for (kind, why) in [
            (ConditionType::Drifted, drifted),
            (ConditionType::Consolidatable, consolidatable),
        ] {
            let present = claim
                .status
                .conditions
                .get(kind)
                .map(|present| (present.reason.as_str(), present.message.as_str()));
            match why {
                _ if why == present => {}
                Some(why) => cx.cache.set_claim_condition(name, kind, Some(true), why),
                None => cx
                    .cache
                    .edit_claim_status(name, |status| status.conditions.remove(kind)),
            }
        }
    }

    /// Returns why the node stays, if that is something that its owner may want to change.
    pub fn reportable_blocker(&self) -> Option<&Blocker> {
        let lasting = |blocker: &&Blocker| {
            matches!(
                blocker,
                Blocker::DoNotDisruptNode
                    | Blocker::ProtectedPod(_)
                    | Blocker::ProtectedUntil(..)
                    | Blocker::PodDisruptionBudget(_)
                    | Blocker::MovesAsOne { .. }
                    | Blocker::MultiplePdbs(_)
                    | Blocker::FutileLaunches(..)
            )
        };
        [&self.replacement_blocker, &self.consolidation_blocker]
            .into_iter()
            .flatten()
            .find(lasting)
    }
}

/// Returns each NodePool's candidates for one reason, in the order in which they should go.
pub(super) fn candidates_by_pool(
    evaluations: &[Evaluation],
    reason: DisruptionReason,
) -> BTreeMap<&str, Vec<(&Evaluation, Candidate)>> {
    let mut by_pool = BTreeMap::<_, Vec<_>>::new();
    for (evaluation, candidate) in evaluations
        .iter()
        .filter_map(|evaluation| Some((evaluation, evaluation.candidate(reason)?)))
    {
        by_pool
            .entry(evaluation.pool.name.as_str())
            .or_default()
            .push((evaluation, candidate));
    }
    for members in by_pool.values_mut() {
        members.sort_by_key(|(evaluation, _)| {
            (
                evaluation.cause.as_ref().map(ReplacementCause::rank),
                !evaluation.empty,
                evaluation.claim.created,
            )
        });
    }
    by_pool
}
