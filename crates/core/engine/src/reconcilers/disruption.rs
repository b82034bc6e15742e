//! Disruption: consolidation, drift, expiry and repair, static pools and buffers.
//!
//! A sweep looks at every claim, some seconds after a change. It removes what has expired or is past repair, and
//! hands the candidates for voluntary disruption to a job, which answers with the first step of a move. The step
//! is carried out, and the next sweep plans again from what came of it.

mod assess;
mod budget;
mod buffers;
mod drift;
pub mod forecast;
mod repair;
mod schedule;
mod static_pools;
mod step;
mod survey;
mod sweep;
mod wear;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use joiner_model::{
    ApiCall, ApiResult, DisruptionReason, Kind, NodeClaim, NodePhase, Pod, SignedDuration, Timestamp,
    UnavailableOffering,
};
use joiner_planner::consolidate::Refusal;

pub use crate::solve::disruption::Allowed;
pub use crate::static_drift::is_adopted;
pub use assess::{Assessment, Standing, assess, standings};
pub use budget::budget_warning;
pub use buffers::buffer_pods;
pub use drift::{Cause, Drift};
pub use repair::Repair;
pub use static_pools::nodes_for as static_nodes;
pub use survey::Blocker;

use crate::cache::{Changes, Index, StateNodeId};
use crate::context::Context;
use crate::interface::{Decision, Metric};
use crate::node_claims;
use crate::reconciler::Reconciler;
use crate::signals::CatalogState;
use crate::solve::disruption::{Recollection, Request, Work};
use crate::solve::{Problem, Solution};
use crate::time::seconds;
use step::{Setback, Step, Turn};
use survey::Survey;

const CONSOLIDATABLE: &str = "Consolidatable";
const DISRUPTION_REASON: &str = "DisruptionReason";

/// How long changes are gathered for a sweep. Pod events are stored to the same precision.
const PACE: SignedDuration = seconds(10);
/// How long a move's next step is waited for, and its replacements are kept for it.
const NEXT_STEP_WAIT: SignedDuration = seconds(15 * 60);
/// How long a pool rests after a step has failed. That doubles with each further failure, up to 32 times.
const REST: SignedDuration = seconds(60);
const AVOIDANCE: SignedDuration = seconds(30 * 60);
/// How many names a message lists.
const NAMES_LISTED: usize = 4;

#[derive(Debug, Default)]
pub(crate) struct Disrupter {
    next_sweep: Option<Timestamp>,
    swept_revision: Option<u64>,
    has_swept: bool,
    /// Since when searches have given way to provisioning.
    yielding_since: Option<Timestamp>,
    searching: bool,
    steps: Vec<Step>,
    steps_begun: u64,
    recollection: Recollection,
    moves: wear::Moves,
    /// By claim: until when it is kept for the next step of its move.
    kept: BTreeMap<String, Timestamp>,
    /// The nodes that the last move has left for later, and until when no other move starts.
    unfinished: (Vec<String>, Timestamp),
    /// By pool: how many steps have failed in a row, and until when it rests.
    resting: BTreeMap<String, (u32, Timestamp)>,
    /// Offerings that a replacement could not get, and until when no move counts on them. Ordinary bars are too short
    /// for that: the same move would fail again each time one lifts.
    avoided: BTreeMap<UnavailableOffering, Timestamp>,
    /// By node: why the last try left it.
    refused: BTreeMap<String, (DisruptionReason, Refusal)>,
    /// By node or pool: what has been said about it, so that only a change is said again.
    said: BTreeMap<String, String>,
    /// What a dry run has last reported.
    reported: BTreeSet<String>,
    eligible: BTreeMap<DisruptionReason, usize>,
}

impl Reconciler for Disrupter {
    fn reconcile(&mut self, cx: &mut Context, changes: &Changes) {
        changes.pod_events.iter().for_each(|pod| note_pod_event(cx, pod));
        let sources = [
            Kind::CapacityBuffer,
            Kind::PodTemplate,
            Kind::Deployment,
            Kind::ReplicaSet,
            Kind::StatefulSet,
            Kind::Settings,
        ];
        if changes.others.iter().any(|key| sources.contains(&key.kind)) {
            buffers::reconcile(cx);
        }
        for mut step in std::mem::take(&mut self.steps) {
            let turn = if changes.is_empty() && step.is_idle(cx.now) { Turn::Wait } else { step.advance(cx) };
            self.take_turn(cx, step, turn);
        }
        if *cx.signals.catalog.get() == CatalogState::Loading {
            return;
        }
        if self.next_sweep.take_if(|due| *due <= cx.now).is_some() {
            self.swept_revision = Some(cx.cache.revision()).filter(|_| !cx.breaker.cache_is_stale());
            if self.swept_revision.is_some() {
                self.sweep(cx);
            }
        }
        if self.swept_revision != Some(cx.cache.revision()) {
            self.sweep_by(cx.after(PACE));
        }
    }

    fn next_wake(&self) -> Option<Timestamp> {
        self.steps.iter().map(Step::next_wake).chain(self.next_sweep).min()
    }

    fn on_job(&mut self, cx: &mut Context, solution: Solution) {
        let Solution::Disruption(mut outcome) = solution else { return };
        if let Some(fault) = &outcome.fault {
            cx.outbox.count("joiner_plans_rejected_total", &[]);
            cx.outbox.warn(format!("a plan for disruption broke a rule and was replaced by a simpler one: {fault}"));
        }
        let Some(id) = outcome.step else { return self.on_search(cx, *outcome) };
        let Some(position) = self.steps.iter().position(|step| step.id == id) else { return };
        let mut step = self.steps.remove(position);
        let turn = match (outcome.proposals.pop(), outcome.refused.pop_first()) {
            (Some(proposal), _) => step.on_replanned(cx, proposal),
            (None, Some((_, (_, refusal)))) => Turn::Undo(Setback::Overtaken(refusal.to_string())),
            (None, None) => Turn::Undo(Setback::Failed("no legal plan was found for its pods".to_owned())),
        };
        self.take_turn(cx, step, turn);
    }

    fn gauges(&self, cx: &Context) -> Vec<Metric> {
        let survey = Survey::new(&cx.cache, cx.now, false);
        let mut gauges = Vec::new();
        for reason in DisruptionReason::ALL {
            let eligible = self.eligible.get(&reason).copied().unwrap_or(0) as f64;
            let word = reason.as_str().to_lowercase();
            gauges.push(Metric::gauge("karpenter_voluntary_disruption_eligible_nodes", &[("reason", &word)], eligible));
            gauges.extend(cx.cache.pools().map(|pool| {
                let labels = [("nodepool", pool.name.as_str()), ("reason", reason.as_str())];
                Metric::gauge(
                    "karpenter_nodepools_allowed_disruptions",
                    &labels,
                    survey.allowed(pool, reason).nodes.into(),
                )
            }));
        }
        gauges
    }

    fn on_api(&mut self, _: &mut Context, call: ApiCall, result: ApiResult) {
        self.steps.iter_mut().for_each(|step| step.on_api(&call, &result));
    }
}

impl Disrupter {
    fn sweep_by(&mut self, time: Timestamp) {
        self.next_sweep = Some(self.next_sweep.map_or(time, |due| due.min(time)));
    }

    fn take_turn(&mut self, cx: &mut Context, step: Step, turn: Turn) {
        match turn {
            Turn::Wait => {}
            Turn::Replan => self.replan(cx, &step),
            Turn::Committed(pods) => {
                self.resting.retain(|pool, _| step.targets.iter().all(|target| target.pool != *pool));
                if step.proposal.reason == DisruptionReason::Underutilized {
                    pods.iter().for_each(|pod| self.moves.count(&cx.cache, pod, cx.now));
                }
            }
            Turn::Done => {
                let unfinished = step.replacements.iter().filter(|_| !step.proposal.later.is_empty());
                self.kept.extend(unfinished.map(|claim| (claim.clone(), cx.after(NEXT_STEP_WAIT))));
                if step.proposal.reason == DisruptionReason::Underutilized {
                    self.unfinished = (step.proposal.later, cx.after(NEXT_STEP_WAIT));
                }
                return self.sweep_by(cx.after(PACE));
            }
            Turn::Undo(Setback::Overtaken(why)) => return step.undo(cx, &why),
            Turn::Undo(Setback::Failed(why)) => {
                self.learn_from_failure(cx, &step);
                return step.undo(cx, &why);
            }
        }
        self.steps.push(step);
    }

    /// After a shortage the next move goes elsewhere at once. After any other failure the pools rest.
    fn learn_from_failure(&mut self, cx: &Context, step: &Step) {
        let is_cause = |unavailable: &&UnavailableOffering| {
            step.proposal.plan.nodes.iter().any(|node| {
                let class = cx.cache.pool(&node.pool).map_or("", |pool| &pool.template.node_class);
                node.alternatives.iter().any(|name| unavailable.covers(class, name, &node.offering))
            })
        };
        let shortages: Vec<_> = cx.cache.unavailable_offerings().keys().filter(is_cause).collect();
        self.avoided.extend(shortages.iter().map(|unavailable| ((*unavailable).clone(), cx.after(AVOIDANCE))));
        let pools: BTreeSet<_> =
            step.targets.iter().filter(|_| shortages.is_empty()).map(|target| &target.pool).collect();
        for pool in pools {
            let (failures, until) = self.resting.entry(pool.clone()).or_default();
            *until = cx.after(REST * (1 << (*failures).min(5)));
            *failures += 1;
        }
    }

    /// Has a step planned again, on a snapshot in which its nodes still have their pods.
    fn replan(&mut self, cx: &mut Context, step: &Step) {
        let mut work =
            self.work(cx, Request::Again { step: step.id, proposal: step.proposal.clone() }, Recollection::default());
        for state_node in
            work.snapshot.state_nodes.iter_mut().filter(|state_node| step.proposal.nodes.contains(&state_node.name))
        {
            let state_node = Arc::make_mut(state_node);
            state_node.state = NodePhase::Closed;
            state_node.pods = cx.cache.pods_on(&state_node.name).filter(|pod| !pod.is_finished()).cloned().collect();
        }
        cx.outbox.solve(Problem::Disruption(Box::new(work)));
    }

    fn work(&mut self, cx: &Context, request: Request, recollection: Recollection) -> Work {
        let mut snapshot = cx.cache.snapshot();
        snapshot.pending.extend(cx.signals.buffer_pods.get().iter().cloned());
        snapshot.unavailable_offerings.extend(self.avoided.keys().cloned());
        Work { now: cx.now, snapshot, request, wear: self.moves.wear(&cx.cache, cx.now), recollection }
    }
}

/// Restarts the wait of `consolidateAfter`. A CronJob's pods do not, or a frequent one would keep a node for ever.
fn note_pod_event(cx: &mut Context, pod: &Pod) {
    let job = pod.owner.as_ref().and_then(|owner| cx.cache.workload(&pod.namespace, owner));
    if job.and_then(|job| job.owner.as_ref()).is_some_and(|owner| owner.kind == "CronJob") {
        return;
    }
    // Rounding up spares a write for each pod, and never lets a node go early.
    let rounded = Timestamp::from_second((cx.now.as_second() / PACE.as_secs() + 1) * PACE.as_secs()).ok();
    let claim = pod.node_name.as_ref().and_then(|node| cx.cache.claim_of(cx.cache.node(node)?));
    if let Some(name) = claim
        .filter(|claim| claim.deleted.is_none() && claim.status.last_pod_event < rounded)
        .map(|claim| claim.name.clone())
    {
        cx.cache.edit_claim_status(&name, |status| status.last_pod_event = rounded);
    }
}

/// With a `terminationGracePeriod` a drain has an end, so drift does not wait for PodDisruptionBudgets and protected pods.
fn passes_pods(reason: DisruptionReason, claim: &NodeClaim) -> bool {
    reason == DisruptionReason::Drifted && claim.template.termination_grace_period.length.is_some()
}

/// Deletes a claim with no budget and no replacement first.
fn remove(cx: &mut Context, claim: &NodeClaim, reason: &'static str, deadline: Option<Timestamp>, why: &str) {
    let message = format!("remove {}: {why}", claim.name);
    let cost_change = -price_of(&cx.cache, &claim.name);
    node_claims::terminate(cx, &claim.name, reason, deadline);
    cx.outbox.decide_recurring(Decision {
        reason,
        message,
        removed: vec![claim.name.clone()],
        cost_change,
        ..Decision::default()
    });
}

fn price_of(index: &Index, claim: &str) -> f64 {
    index.state_node(&StateNodeId::Claim(claim.to_owned())).and_then(|state_node| state_node.price).unwrap_or(0.0)
}

fn list(names: &[String]) -> String {
    match names.split_at_checked(NAMES_LISTED) {
        Some((first, rest)) if !rest.is_empty() => format!("{} and {} more", first.join(", "), rest.len()),
        _ => names.join(", "),
    }
}
