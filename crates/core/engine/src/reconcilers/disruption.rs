//! Disruption: consolidation, drift, expiration and repair, and also static NodePools and
//! CapacityBuffers.
//!
//! Some seconds after a change, a scan evaluates every NodeClaim (`scan`, `candidates`). It deletes
//! the NodeClaims that have expired or are due for repair (`forceful`), and hands the candidates
//! for voluntary disruption to a job (`search`). The job answers with a command, which is carried
//! out (`execution`). The next scan starts from what came of it.

mod assess;
mod blockers;
mod budget;
mod buffers;
mod candidates;
mod churn;
mod drift;
mod evaluator;
mod execution;
mod expiration;
mod forceful;
pub mod forecast;
mod partly_read;
mod repair;
mod report;
mod scan;
mod search;
mod static_pools;
mod workloads;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use joiner_model::metrics::{
    Counter, Gauge, NodePoolsAllowedDisruptions, PlansRejected, VoluntaryDisruptionEligibleNodes,
};
use joiner_model::{
    ApiCall, ApiResult, DisruptionBudget, DisruptionReason, Kind, NodePhase, Pod, SignedDuration,
    Timestamp, UnavailableOffering,
};

pub use self::assess::{Assessment, DisruptionStatus, assess, disruption_statuses};
pub use self::blockers::Blocker;
pub use self::budget::budget_warning;
pub use self::buffers::buffer_pods;
pub use self::drift::{Drift, ReplacementCause};
use self::evaluator::Evaluator;
use self::execution::{AbortReason, CommandProgress, Execution};
pub use self::repair::Repair;
pub use self::static_pools::nodes_for as static_nodes;
use crate::cache::Changes;
use crate::context::Context;
use crate::interface::Metric;
use crate::reconciler::Reconciler;
use crate::signals::CatalogState;
pub use crate::solve::disruption::AllowedDisruptions;
use crate::solve::disruption::{DisruptionProblem, DisruptionRequest};
use crate::solve::search_state::SearchState;
use crate::solve::{Problem, Solution};
pub use crate::static_drift::is_adopted;
use crate::time::seconds;

/// Changes are gathered for this long before a scan. `lastPodEventTime` is stored with the same
/// precision.
const SCAN_INTERVAL: SignedDuration = seconds(10);
/// When a consolidation needs a follow-up command, its replacement nodes are kept this long for it.
const FOLLOW_UP_WAIT: SignedDuration = seconds(15 * 60);
/// A NodePool is left alone for this long after a command has failed. That doubles with each
/// further failure, up to 32 times as long.
const FAILURE_BACKOFF: SignedDuration = seconds(60);
/// No command counts on an offering for this long after a replacement could not get it.
const AVOID_OFFERING_FOR: SignedDuration = seconds(30 * 60);

/// Decides which nodes to remove or replace, and carries that out.
#[derive(Debug, Default)]
pub(crate) struct Disrupter {
    next_scan: Option<Timestamp>,
    scanned_revision: Option<u64>,
    /// Searches have been giving way to provisioning since this time.
    yielding_since: Option<Timestamp>,
    /// A search is running on this revision of the cache.
    searching: Option<u64>,
    executions: Vec<Execution>,
    executions_begun: u64,
    search_state: SearchState,
    churn: churn::ChurnTracker,
    /// Each of these NodeClaims is kept for a follow-up until the time given.
    kept: BTreeMap<String, Timestamp>,
    follow_up: FollowUp,
    /// The key is the name of a NodePool.
    backed_off: BTreeMap<String, PoolBackoff>,
    /// Commands avoid these offerings until the time given. An ordinary mark of unavailability is
    /// too short for that, because the same command would fail again each time the mark expired.
    avoided: BTreeMap<UnavailableOffering, Timestamp>,
    /// For each drifted node that could not be replaced, the cache's revision at the last try.
    refused: BTreeMap<String, u64>,
    /// This has the message of the last event on each node, so that only a change is reported.
    last_event: BTreeMap<String, String>,
    checked_budgets: BTreeMap<String, CheckedBudgets>,
    /// A dry run reported these commands after its last search.
    reported: BTreeSet<String>,
    /// This counts the last scan's candidates for each reason.
    eligible: BTreeMap<DisruptionReason, usize>,
}

/// The nodes that a consolidation could not remove at once. No other consolidation starts before
/// they are gone or `until` has come.
#[derive(Debug, Default)]
struct FollowUp {
    nodes: Vec<String>,
    until: Timestamp,
}

/// How long a NodePool is left alone after its commands have failed.
#[derive(Debug, Default)]
struct PoolBackoff {
    failures: u32,
    until: Timestamp,
}

/// What a NodePool's budgets were when they were last checked for mistakes.
#[derive(Debug, Clone, PartialEq)]
struct CheckedBudgets {
    budgets: Vec<DisruptionBudget>,
    windows: usize,
}

impl Reconciler for Disrupter {
    fn reconcile(&mut self, cx: &mut Context, changes: &Changes) {
        for pod in &changes.pod_events {
            note_pod_event(cx, pod);
        }
        let buffer_sources = [
            Kind::CapacityBuffer,
            Kind::PodTemplate,
            Kind::Deployment,
            Kind::ReplicaSet,
            Kind::StatefulSet,
            Kind::Settings,
        ];
        if changes
            .others
            .iter()
            .any(|key| buffer_sources.contains(&key.kind))
        {
            buffers::reconcile(cx);
        }
        for mut execution in std::mem::take(&mut self.executions) {
            let progress = if changes.is_empty() && execution.is_idle(cx.now) {
                CommandProgress::Wait
            } else {
                execution.advance(cx)
            };
            self.on_progress(cx, execution, progress);
        }
        if *cx.signals.catalog.get() == CatalogState::Loading {
            return;
        }
        if self.next_scan.take_if(|due| *due <= cx.now).is_some() {
            if cx.breaker.cache_is_stale() {
                self.scanned_revision = None;
            } else {
                self.scanned_revision = Some(cx.cache.revision());
                self.scan(cx);
            }
        }
        if self.scanned_revision != Some(cx.cache.revision()) {
            self.scan_by(cx.after(SCAN_INTERVAL));
        }
    }

    fn next_wake(&self) -> Option<Timestamp> {
        self.executions
            .iter()
            .map(Execution::next_wake)
            .chain(self.next_scan)
            .min()
    }

    fn on_job(&mut self, cx: &mut Context, solution: Solution) {
        let Solution::Disruption(mut solution) = solution else {
            return;
        };
        if let Some(fault) = &solution.fault {
            cx.outbox.measure(PlansRejected.increment());
            cx.outbox.warn(format!(
                "a plan for disruption broke a rule and was replaced by a simpler one: {fault}"
            ));
        }
        let Some(id) = solution.execution else {
            return self.on_search(cx, *solution);
        };
        let Some(position) = self
            .executions
            .iter()
            .position(|execution| execution.id == id)
        else {
            return;
        };
        let mut execution = self.executions.remove(position);
        let progress = match (solution.commands.pop(), solution.refused.pop_first()) {
            (Some(command), _) => execution.on_replanned(cx, command),
            (None, Some((_, (_, refusal)))) => {
                CommandProgress::Abort(AbortReason::ClusterChanged(refusal.to_string()))
            }
            (None, None) => CommandProgress::Abort(AbortReason::Failed(
                "no legal plan was found for its pods".to_owned(),
            )),
        };
        self.on_progress(cx, execution, progress);
    }

    fn gauges(&self, cx: &Context) -> Vec<Metric> {
        let evaluator = Evaluator::new(&cx.cache, cx.now, false);
        let mut gauges = Vec::new();
        for reason in DisruptionReason::ALL {
            let eligible = self.eligible.get(&reason).copied().unwrap_or(0) as f64;
            let reason_label = reason.as_str().to_lowercase();
            gauges.push(
                VoluntaryDisruptionEligibleNodes {
                    reason: &reason_label,
                }
                .set(eligible),
            );
            gauges.extend(cx.cache.pools().map(|pool| {
                let allowed = evaluator.allowed(pool, reason).nodes;
                NodePoolsAllowedDisruptions {
                    nodepool: &pool.name,
                    reason: reason.as_str(),
                }
                .set(allowed.into())
            }));
        }
        gauges
    }

    fn on_api(&mut self, _: &mut Context, call: ApiCall, result: ApiResult) {
        for execution in &mut self.executions {
            execution.on_api(&call, &result);
        }
    }
}

impl Disrupter {
    fn scan_by(&mut self, time: Timestamp) {
        self.next_scan = Some(self.next_scan.map_or(time, |due| due.min(time)));
    }

    fn on_progress(&mut self, cx: &mut Context, execution: Execution, progress: CommandProgress) {
        match progress {
            CommandProgress::Wait => {}
            CommandProgress::Replan => self.replan(cx, &execution),
            CommandProgress::Committed(pods) => {
                self.backed_off.retain(|pool, _| {
                    execution
                        .candidates
                        .iter()
                        .all(|candidate| candidate.pool != *pool)
                });
                if execution.command.reason == DisruptionReason::Underutilized
                    && let Some(first) = execution.candidates.first()
                {
                    self.churn.record(cx, &first.pool, &pods);
                }
            }
            CommandProgress::Done => {
                let until = cx.after(FOLLOW_UP_WAIT);
                if !execution.command.later.is_empty() {
                    self.kept.extend(
                        execution
                            .replacements
                            .iter()
                            .map(|claim| (claim.clone(), until)),
                    );
                }
                if execution.command.reason == DisruptionReason::Underutilized {
                    self.follow_up = FollowUp {
                        nodes: execution.command.later,
                        until,
                    };
                }
                return self.scan_by(cx.after(SCAN_INTERVAL));
            }
            CommandProgress::Abort(AbortReason::ClusterChanged(why)) => {
                return execution.abort(cx, &why);
            }
            CommandProgress::Abort(AbortReason::Failed(why)) => {
                self.learn_from_failure(cx, &execution);
                return execution.abort(cx, &why);
            }
        }
        self.executions.push(execution);
    }

    /// After insufficient capacity, the next command avoids the offering and may start at once.
    /// After any other failure, the candidates' NodePools are backed off.
    fn learn_from_failure(&mut self, cx: &Context, execution: &Execution) {
        let is_cause = |unavailable: &&UnavailableOffering| {
            execution.command.plan.nodes.iter().any(|node| {
                let class = cx
                    .cache
                    .pool(&node.pool)
                    .map_or("", |pool| &pool.template.node_class);
                node.alternatives
                    .iter()
                    .any(|name| unavailable.covers(class, name, &node.offering))
            })
        };
        let shortages: Vec<_> = cx
            .cache
            .unavailable_offerings()
            .keys()
            .filter(is_cause)
            .collect();
        self.avoided.extend(
            shortages
                .iter()
                .map(|unavailable| ((*unavailable).clone(), cx.after(AVOID_OFFERING_FOR))),
        );
        if !shortages.is_empty() {
            return;
        }
        let pools: BTreeSet<_> = execution
            .candidates
            .iter()
            .map(|candidate| &candidate.pool)
            .collect();
        for pool in pools {
            let PoolBackoff { failures, until } = self.backed_off.entry(pool.clone()).or_default();
            *until = cx.after(FAILURE_BACKOFF * (1 << (*failures).min(5)));
            *failures += 1;
        }
    }

    /// Has a command planned again, on a snapshot in which its candidates still have their pods.
    fn replan(&mut self, cx: &mut Context, execution: &Execution) {
        let mut problem = self.problem(
            cx,
            DisruptionRequest::Replan {
                execution: execution.id,
                command: execution.command.clone(),
            },
            SearchState::default(),
        );
        for state_node in problem
            .snapshot
            .state_nodes
            .iter_mut()
            .filter(|state_node| execution.command.nodes.contains(&state_node.name))
        {
            let state_node = Arc::make_mut(state_node);
            state_node.state = NodePhase::Closed;
            state_node.pods = cx
                .cache
                .pods_on(&state_node.name)
                .filter(|pod| !pod.is_finished())
                .cloned()
                .collect();
        }
        cx.outbox.solve(Problem::Disruption(Box::new(problem)));
    }

    fn problem(
        &mut self,
        cx: &Context,
        request: DisruptionRequest,
        search_state: SearchState,
    ) -> DisruptionProblem {
        let mut snapshot = cx.cache.snapshot();
        snapshot
            .pending
            .extend(cx.signals.buffer_pods.get().iter().cloned());
        snapshot
            .unavailable_offerings
            .extend(self.avoided.keys().cloned());
        DisruptionProblem {
            now: cx.now,
            snapshot,
            request,
            churn_penalties: self.churn.churn_penalties(&cx.cache, cx.now),
            search_state,
        }
    }
}

/// Updates `lastPodEventTime`, which restarts the wait of `consolidateAfter`. The pods of a CronJob
/// do not count, or a frequent CronJob would keep a node for ever.
fn note_pod_event(cx: &mut Context, pod: &Pod) {
    let job = pod
        .owner
        .as_ref()
        .and_then(|owner| cx.cache.workload(&pod.namespace, owner));
    if job
        .and_then(|job| job.owner.as_ref())
        .is_some_and(|owner| owner.kind == "CronJob")
    {
        return;
    }
    // Rounding up saves a write for each pod, and never lets a node go early.
    let rounded = Timestamp::from_second(
        (cx.now.as_second() / SCAN_INTERVAL.as_secs() + 1) * SCAN_INTERVAL.as_secs(),
    )
    .ok();
    let claim = pod
        .node_name
        .as_ref()
        .and_then(|node| cx.cache.claim_of(cx.cache.node(node)?));
    if let Some(name) = claim
        .filter(|claim| claim.deleted.is_none() && claim.status.last_pod_event < rounded)
        .map(|claim| claim.name.clone())
    {
        cx.cache
            .edit_claim_status(&name, |status| status.last_pod_event = rounded);
    }
}
