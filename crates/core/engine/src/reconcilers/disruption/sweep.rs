//! One look at every claim: its conditions are kept, forced removals are made, and the rest become candidates.

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_model::{DisruptionReason, Labels, Node, NodeClaim, NodePool, ObjectKey};

use super::CONSOLIDATABLE;
use super::drift::{Cause, Drift};
use super::repair::Repair;
use super::step::Target;
use super::survey::{Blocker, Survey};
use crate::cache::is_tainted;
use crate::context::Context;
use crate::names::DRIFTED;

/// What a sweep finds about one claim.
pub(super) struct Verdict {
    pub claim: Arc<NodeClaim>,
    pub node: Option<Arc<Node>>,
    pub pool: Arc<NodePool>,
    pub drift: Option<Drift>,
    pub cause: Option<Cause>,
    pub repair: Option<Repair>,
    /// It goes now, whatever the budgets say.
    pub expired: bool,
    pub empty: bool,
    /// What keeps it from being `Consolidatable`.
    pub unripe: Option<Blocker>,
    /// What keeps it from being replaced for its cause, and from being consolidated.
    pub against_replacing: Option<Blocker>,
    pub against_consolidating: Option<Blocker>,
    missing_stamp: Labels,
}

impl Survey<'_> {
    /// `None` for a claim that is leaving, or whose pool is gone.
    pub fn verdict(&self, claim: &Arc<NodeClaim>) -> Option<Verdict> {
        let pool = self.index.pool(claim.pool()?).filter(|pool| pool.deleted.is_none())?;
        let node = self.index.node_of(claim);
        if claim.deleted.is_some() || node.is_some_and(|node| node.deleted.is_some()) {
            return None;
        }
        let drift = self.drift(claim, pool);
        let cause = self.cause(claim, pool, drift.clone());
        let unripe = self.unripe(claim, pool);
        let blocker = |reason| match node {
            Some(node) => self.blocker(claim, node, super::passes_pods(reason, claim)),
            None => Some(Blocker::NotInitialized),
        };
        let is_left_over = node.is_some_and(|node| self.unfinished.contains(&node.name));
        let waiting = unripe.clone().filter(|unripe| !(is_left_over && matches!(unripe, Blocker::TooSoon(_))));
        let unsettled = || self.unsettled(node?, pool);
        Some(Verdict {
            against_replacing: cause.as_ref().and_then(|_| blocker(DisruptionReason::Drifted)),
            against_consolidating: waiting.or_else(unsettled).or_else(|| blocker(DisruptionReason::Underutilized)),
            repair: node.and_then(|node| self.repair(node, pool)),
            expired: !pool.settings.disruption.gentle_expiry && self.is_expired(claim),
            empty: node.is_some_and(|node| self.is_empty(node)),
            missing_stamp: self
                .current
                .get(pool.name.as_str())
                .map(|current| current.missing_on(claim))
                .unwrap_or_default(),
            claim: claim.clone(),
            node: node.cloned(),
            pool: pool.clone(),
            drift,
            cause,
            unripe,
        })
    }
}

impl Verdict {
    /// The node as one that may go for this reason, budgets aside.
    pub fn target(&self, reason: DisruptionReason) -> Option<Target> {
        let consolidatable = self.against_consolidating.is_none();
        let (word, why) = match reason {
            DisruptionReason::Drifted => {
                let cause = self.cause.as_ref().filter(|_| self.against_replacing.is_none())?;
                (cause.word(), cause.to_string())
            }
            DisruptionReason::Empty if consolidatable && self.empty => ("empty", reason.to_string()),
            // An empty node may hold a buffer's room, which could be had for less.
            DisruptionReason::Underutilized if consolidatable => ("underutilized", reason.to_string()),
            _ => return None,
        };
        let node = self.node.as_ref().filter(|node| !is_tainted(node) && !self.is_forced())?;
        Some(Target {
            node: node.name.clone(),
            claim: self.claim.name.clone(),
            pool: self.pool.name.clone(),
            word,
            why,
        })
    }

    fn is_forced(&self) -> bool {
        self.expired || matches!(self.repair, Some(Repair::Due(_)))
    }

    /// Writes what was found to the claim, and removes it if it has expired or is past repair.
    pub fn apply(&self, cx: &mut Context) {
        let claim = &self.claim;
        let name = self.claim.name.as_str();
        if !self.missing_stamp.is_empty() {
            cx.cache.annotate(ObjectKey::claim(name), self.missing_stamp.clone());
        }
        let drifted = self.drift.as_ref().map(|drift| (drift.reason, drift.message.as_str()));
        let consolidatable = self.unripe.is_none().then_some((CONSOLIDATABLE, ""));
        for (kind, why) in [(DRIFTED, drifted), (CONSOLIDATABLE, consolidatable)] {
            let present =
                claim.status.conditions.get(kind).map(|present| (present.reason.as_str(), present.message.as_str()));
            match why {
                _ if why == present => {}
                Some(why) => cx.cache.set_claim_condition(name, kind, Some(true), why),
                None => cx.cache.edit_claim_status(name, |status| status.conditions.remove(kind)),
            }
        }
        match &self.repair {
            Some(due @ Repair::Due(_)) => super::remove(cx, claim, "unhealthy", Some(cx.now), &due.to_string()),
            _ if self.expired => super::remove(cx, claim, "expired", None, &Cause::Expiry.to_string()),
            Some(halted @ Repair::Halted(..)) => {
                cx.outbox.warning_event(ObjectKey::claim(name), "NodeRepairBlocked", halted.to_string())
            }
            _ => {}
        }
    }

    /// Why it stays, if that is something that its owner may want to change.
    pub fn complaint(&self) -> Option<&Blocker> {
        let lasting = |blocker: &&Blocker| {
            matches!(
                blocker,
                Blocker::Annotated
                    | Blocker::ProtectedPod(_)
                    | Blocker::ProtectedUntil(..)
                    | Blocker::PodDisruptionBudget(_)
                    | Blocker::TwoPodBudgets(_)
            )
        };
        [&self.against_replacing, &self.against_consolidating].into_iter().flatten().find(lasting)
    }
}

/// The candidates for one reason by pool, those first that should go first.
pub(super) fn candidates(verdicts: &[Verdict], reason: DisruptionReason) -> BTreeMap<&str, Vec<(&Verdict, Target)>> {
    let mut by_pool = BTreeMap::<_, Vec<_>>::new();
    for (verdict, target) in verdicts.iter().filter_map(|verdict| Some((verdict, verdict.target(reason)?))) {
        by_pool.entry(verdict.pool.name.as_str()).or_default().push((verdict, target));
    }
    for members in by_pool.values_mut() {
        members.sort_by_key(|(verdict, _)| {
            (verdict.cause.as_ref().map(Cause::rank), !verdict.empty, verdict.claim.created)
        });
    }
    by_pool
}
