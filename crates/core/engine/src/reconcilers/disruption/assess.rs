//! What the disruption reconciler would do with a node, for `joiner explain` and `joiner migrate`.

use std::sync::Arc;

use joiner_model::{DisruptionReason, NodeClaim, Plan, Snapshot, Timestamp};
use joiner_planner::consolidate::{ChurnPenalties, KeepReason, NodeRemoval, RemovalSimulator};

use super::blockers::Blocker;
use super::drift::{Drift, ReplacementCause};
use super::evaluator::Evaluator;
use super::expiration::expires_at;
use super::repair::Repair;
use super::{budget_warning, buffer_pods, static_pools};
use crate::cache::Index;
use crate::solve::disruption::{
    AllowedDisruptions, CandidateSet, DisruptionProblem, DisruptionRequest, settle,
};
use crate::solve::{Strategy, VerifiedPlan};

/// Everything that bears on whether one node is disrupted.
#[derive(Debug, Clone)]
pub struct Assessment {
    pub drift: Option<Drift>,
    /// The node is to be replaced for this cause, whatever that costs.
    pub cause: Option<ReplacementCause>,
    pub repair: Option<Repair>,
    pub expires: Option<Timestamp>,
    /// The node has expired, and goes at once whatever the budgets say.
    pub expired: bool,
    /// The node's removal would count against the budget for this reason.
    pub reason: DisruptionReason,
    pub allowed: AllowedDisruptions,
    pub blocker: Option<Blocker>,
    /// This says where the node's pods would go if it went alone, or why they have nowhere to go.
    pub evacuation: Result<NodeRemoval, KeepReason>,
    /// This says why single-node consolidation would not remove the node, if that is so.
    pub refusal: Option<KeepReason>,
    /// This is the multi-node consolidation that a search would choose now, if the node is part of
    /// it.
    pub together: Option<NodeRemoval>,
    /// This points out a likely mistake in the NodePool's budgets.
    pub warning: Option<String>,
}

/// Returns `None` for a NodeClaim that is being deleted, or whose NodePool is gone. Only the
/// controller knows the evictions of the last hours, so no churn penalty is applied here.
pub fn assess(index: &Index, now: Timestamp, claim: &Arc<NodeClaim>) -> Option<Assessment> {
    let evaluator = Evaluator::new(index, now, true);
    let evaluation = evaluator.evaluate(claim)?;
    let mut snapshot = index.snapshot();
    snapshot.pending.extend(buffer_pods(index));
    let awaited = settle(&mut snapshot, VerifiedPlan::for_removals());
    let churn_penalties = ChurnPenalties::new();
    let simulator =
        RemovalSimulator::new(&snapshot, VerifiedPlan::for_removals(), &churn_penalties);
    let alone = [evaluation
        .node
        .as_ref()
        .map_or(&claim.name, |node| &node.name)
        .clone()];
    let mut evacuation = simulator.evacuate(&alone);
    let (reason, blocker) = match (&evaluation.cause, evaluation.empty) {
        (Some(_), _) => (
            DisruptionReason::Drifted,
            evaluation.replacement_blocker.clone(),
        ),
        (None, true) => (
            DisruptionReason::Empty,
            evaluation.consolidation_blocker.clone(),
        ),
        (None, false) => (
            DisruptionReason::Underutilized,
            evaluation.consolidation_blocker.clone(),
        ),
    };
    if evaluation.pool.replicas.is_some() && evaluation.cause.is_some() {
        evacuation = match static_pools::nodes_for(index, &evaluation.pool, 1) {
            Ok(nodes) => Ok(NodeRemoval {
                plan: Plan {
                    nodes,
                    ..Default::default()
                },
                ..NodeRemoval::default()
            }),
            Err(reason) => Err(KeepReason::NoReplacement(reason)),
        };
    }
    let refusal = if evaluation.cause.is_none() {
        simulator.consolidate(&alone).err()
    } else {
        None
    };
    let together = if refusal.is_some() && blocker.is_none() {
        next_consolidation(&evaluator, &snapshot, &simulator)
    } else {
        None
    };
    let blocker = if blocker.is_none() && awaited.contains(&alone[0]) {
        Some(Blocker::Nominated)
    } else {
        blocker
    };
    Some(Assessment {
        expires: expires_at(claim),
        allowed: evaluator.allowed(&evaluation.pool, reason),
        blocker,
        together: together.filter(|found| found.removed.contains(&alone[0])),
        warning: budget_warning(&evaluation.pool, now),
        drift: evaluation.drift,
        cause: evaluation.cause,
        repair: evaluation.repair,
        expired: evaluation.expired,
        reason,
        evacuation,
        refusal,
    })
}

/// A NodeClaim's drift, and what keeps it from being consolidated.
#[derive(Debug, Clone)]
pub struct DisruptionStatus {
    pub claim: Arc<NodeClaim>,
    pub drift: Option<Drift>,
    pub blocker: Option<Blocker>,
}

/// Returns the status of every NodeClaim that is not being deleted. Unlike [`assess`], it plans
/// nothing.
pub fn disruption_statuses(index: &Index, now: Timestamp) -> Vec<DisruptionStatus> {
    let evaluator = Evaluator::new(index, now, false);
    let evaluations = index.claims().filter_map(|claim| evaluator.evaluate(claim));
    evaluations
        .map(|it| DisruptionStatus {
            claim: it.claim,
            drift: it.drift,
            blocker: it.consolidation_blocker,
        })
        .collect()
}

/// Returns what the controller's own search would propose once the nodes that are due for
/// replacement are gone.
fn next_consolidation(
    evaluator: &Evaluator,
    snapshot: &Snapshot,
    simulator: &RemovalSimulator,
) -> Option<NodeRemoval> {
    let index = evaluator.index;
    let reason = DisruptionReason::Underutilized;
    let evaluations = index
        .claims()
        .filter_map(|claim| evaluator.evaluate(claim))
        .filter(|evaluation| evaluation.cause.is_none());
    let set = CandidateSet {
        reason,
        is_follow_up: false,
        nodes: evaluations
            .filter_map(|evaluation| Some(evaluation.candidate(reason)?.node))
            .collect(),
        allowed: index
            .pools()
            .map(|pool| (pool.name.clone(), evaluator.allowed(pool, reason)))
            .collect(),
    };
    let problem = DisruptionProblem {
        now: evaluator.now,
        snapshot: snapshot.clone(),
        request: DisruptionRequest::Search {
            sets: vec![set],
            exhaustive: false,
        },
        churn_penalties: ChurnPenalties::new(),
        search_state: Default::default(),
    };
    let command = problem.run(Strategy::default()).commands.pop()?;
    simulator
        .evacuate(&[command.nodes, command.later].concat())
        .ok()
}
