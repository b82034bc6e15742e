//! What the disrupter makes of one node, for people.

use joiner_model::{DisruptionReason, NodeClaim, Snapshot, Timestamp};
use joiner_planner::consolidate::{Judge, Method, Move, Refusal, Wear};

use super::drift::{Cause, Drift};
use super::repair::Repair;
use super::survey::{Blocker, Survey};
use super::{budget_warning, buffer_pods, static_pools};
use crate::cache::Index;
use crate::solve::Strategy;
use crate::solve::disruption::{Allowed, Request, Task, Work, settle};
use crate::time::later;

#[derive(Debug, Clone)]
pub struct Assessment {
    pub drift: Option<Drift>,
    /// Why it is to be replaced, whatever that costs.
    pub cause: Option<Cause>,
    pub repair: Option<Repair>,
    pub expires: Option<Timestamp>,
    /// It goes at once, past every budget.
    pub expired: bool,
    /// The budget that its removal would come under.
    pub reason: DisruptionReason,
    pub allowed: Allowed,
    pub blocker: Option<Blocker>,
    /// Where its pods would go if it went alone, or why they cannot.
    pub evacuation: Result<Move, Refusal>,
    /// Why consolidation would not remove it alone, if that is so.
    pub refusal: Option<Refusal>,
    /// The consolidation that a pass would choose now, if this node is part of it.
    pub together: Option<Move>,
    pub warning: Option<String>,
}

/// `None` for a claim that is leaving, or whose pool is gone. The evictions of the last hours are not known here.
pub fn assess(index: &Index, now: Timestamp, claim: &std::sync::Arc<NodeClaim>) -> Option<Assessment> {
    let survey = Survey::new(index, now, true);
    let verdict = survey.verdict(claim)?;
    let mut snapshot = index.snapshot();
    snapshot.pending.extend(buffer_pods(index));
    let awaited = settle(&mut snapshot, Method::default());
    let wear = Wear::new();
    let judge = Judge::new(&snapshot, Method::default(), &wear);
    let alone = [verdict.node.as_ref().map_or(&claim.name, |node| &node.name).clone()];
    let mut evacuation = judge.evacuate(&alone);
    let (reason, blocker) = match (&verdict.cause, verdict.empty) {
        (Some(_), _) => (DisruptionReason::Drifted, verdict.against_replacing.clone()),
        (None, true) => (DisruptionReason::Empty, verdict.against_consolidating.clone()),
        (None, false) => (DisruptionReason::Underutilized, verdict.against_consolidating.clone()),
    };
    if verdict.pool.replicas.is_some() && verdict.cause.is_some() {
        evacuation = match static_pools::nodes_for(index, &verdict.pool, 1) {
            Ok(nodes) => Ok(Move { plan: joiner_model::Plan { nodes, ..Default::default() }, ..Move::default() }),
            Err(reason) => Err(Refusal::NoReplacement(reason)),
        };
    }
    let refusal = verdict.cause.is_none().then(|| judge.consolidate(&alone).err()).flatten();
    let together =
        (refusal.is_some() && blocker.is_none()).then(|| next_consolidation(&survey, &snapshot, &judge)).flatten();
    Some(Assessment {
        expires: claim.template.expire_after.length.map(|age| later(claim.created, age)),
        allowed: survey.allowed(&verdict.pool, reason),
        blocker: blocker.or_else(|| awaited.contains(&alone[0]).then_some(Blocker::Held)),
        together: together.filter(|found| found.removed.contains(&alone[0])),
        warning: budget_warning(&verdict.pool, now),
        drift: verdict.drift,
        cause: verdict.cause,
        repair: verdict.repair,
        expired: verdict.expired,
        reason,
        evacuation,
        refusal,
    })
}

/// A claim's drift, and what keeps it from being consolidated.
#[derive(Debug, Clone)]
pub struct Standing {
    pub claim: std::sync::Arc<NodeClaim>,
    pub drift: Option<Drift>,
    pub blocker: Option<Blocker>,
}

/// Of every claim that is not leaving. Unlike [`assess`], it plans nothing.
pub fn standings(index: &Index, now: Timestamp) -> Vec<Standing> {
    let survey = Survey::new(index, now, false);
    let verdicts = index.claims().filter_map(|claim| survey.verdict(claim));
    verdicts.map(|it| Standing { claim: it.claim, drift: it.drift, blocker: it.against_consolidating }).collect()
}

/// What the controller's own search would propose, once the nodes that are due for replacement are gone.
fn next_consolidation(survey: &Survey, snapshot: &Snapshot, judge: &Judge) -> Option<Move> {
    let index = survey.index;
    let reason = DisruptionReason::Underutilized;
    let verdicts = index.claims().filter_map(|claim| survey.verdict(claim)).filter(|verdict| verdict.cause.is_none());
    let task = Task {
        reason,
        finishing: false,
        nodes: verdicts.filter_map(|verdict| Some(verdict.target(reason)?.node)).collect(),
        allowed: index.pools().map(|pool| (pool.name.clone(), survey.allowed(pool, reason))).collect(),
    };
    let work = Work {
        now: survey.now,
        snapshot: snapshot.clone(),
        request: Request::Search { tasks: vec![task], exhaustive: false },
        wear: Wear::new(),
        recollection: Default::default(),
    };
    let proposal = work.run(Strategy::default()).proposals.pop()?;
    judge.evacuate(&[proposal.nodes, proposal.later].concat()).ok()
}
