//! The job that finds the next move, off the loop.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use joiner_model::{DisruptionReason, Plan, Pod, PoolSupply, SignedDuration, Snapshot, Timestamp};
use joiner_planner::consolidate::{self, Finding, Judge, Memory, Method, Move, Quotas, Refusal, Wear};
use joiner_verify::Fault;

use super::strategy::Strategy;
use crate::names::is_buffer_pod;
use crate::time::{later, seconds};

/// A consolidation may span this many nodes of a pool although its budget lets fewer go at once. Otherwise a pool
/// of ten nodes with the default budget could never merge two.
const SMALLEST_SPAN: u32 = 4;
/// A move of several steps costs more before it costs less, so it must save this share of its nodes' prices.
const LEAST_SAVING_IN_STEPS: f64 = 0.1;
/// How long a set that failed is left untried, whatever has changed unnoticed.
const MEMORY_SPAN: SignedDuration = seconds(30 * 60);

/// What a pool allows for one reason.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Allowed {
    /// How many more nodes may start to leave now.
    pub nodes: u32,
    /// The same without the rate, and before the nodes that are leaving or not ready are taken off.
    pub(crate) ceiling: u32,
    /// The nodes that are being deleted or not ready, without those that are only tainted so far.
    pub(crate) lost: u32,
    /// What the rate leaves.
    pub(crate) by_rate: u32,
    /// What sets the number. Reads on from "it stays, as".
    pub why: String,
}

/// How many nodes of a pool one consolidation may take, over all its steps.
fn span(allowed: &Allowed) -> u32 {
    if allowed.nodes == 0 { 0 } else { allowed.nodes.max(SMALLEST_SPAN).min(allowed.by_rate) }
}

/// Nodes that may go for one reason.
#[derive(Debug, Clone)]
pub(crate) struct Task {
    pub reason: DisruptionReason,
    /// They are what a move has left for later.
    pub finishing: bool,
    pub nodes: Vec<String>,
    /// By pool.
    pub allowed: BTreeMap<String, Allowed>,
}

#[derive(Debug)]
pub(crate) enum Request {
    /// In order, until one has a move; in a dry run, all of them.
    Search { tasks: Vec<Task>, exhaustive: bool },
    /// The same nodes, with their pods as they are now.
    Again { step: u64, proposal: Proposal },
}

/// The first step of a move.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Proposal {
    pub reason: DisruptionReason,
    /// The nodes that go now.
    pub nodes: Vec<String>,
    /// Those that the budget keeps for later. Their pods will fit the new nodes, where a later pass finds room.
    pub later: Vec<String>,
    /// For the pods of `nodes`.
    pub plan: Plan,
    /// USD an hour, of the whole move.
    pub saving: f64,
}

/// What passes hand on to each other.
#[derive(Debug, Default)]
pub(crate) struct Recollection {
    pub memory: Memory,
    /// The snapshot that the memory began with, without its hosts.
    basis: Snapshot,
    /// Counted only where limits apply.
    state_nodes: usize,
    until: Timestamp,
}

impl Recollection {
    fn renew(&mut self, snapshot: &Snapshot, now: Timestamp) {
        let limited = !snapshot.settings.cluster_limits.is_empty()
            || snapshot.pools.iter().any(|supply| !supply.pool.limits.is_empty());
        let state_nodes = if limited { snapshot.state_nodes.len() } else { 0 };
        let old = &self.basis;
        let holds = (&old.settings, &old.unavailable_offerings, &old.daemon_sets)
            == (&snapshot.settings, &snapshot.unavailable_offerings, &snapshot.daemon_sets)
            && old.pools.len() == snapshot.pools.len()
            && old.pools.iter().zip(&snapshot.pools).all(|(old, new)| is_same_supply(old, new));
        if !holds {
            let basis =
                Snapshot { state_nodes: Vec::new(), pending: Vec::new(), storage: Arc::default(), ..snapshot.clone() };
            *self = Self { memory: Memory::default(), basis, state_nodes, until: later(now, MEMORY_SPAN) };
        } else if now >= self.until || state_nodes < self.state_nodes {
            self.memory.forget_failures();
            self.until = later(now, MEMORY_SPAN);
        }
        self.state_nodes = state_nodes;
    }
}

fn is_same_supply(old: &PoolSupply, new: &PoolSupply) -> bool {
    let a = &old.pool;
    let b = &new.pool;
    (Arc::ptr_eq(&old.types, &new.types) || old.types == new.types)
        && old.blocked == new.blocked
        && (&a.template, &a.limits, &a.settings, &a.disruption, a.weight, a.replicas)
            == (&b.template, &b.limits, &b.settings, &b.disruption, b.weight, b.replicas)
}

#[derive(Debug)]
pub(crate) struct Work {
    pub(crate) now: Timestamp,
    /// With buffers' pods among the pending ones.
    pub(crate) snapshot: Snapshot,
    pub(crate) request: Request,
    pub(crate) wear: Wear,
    pub(crate) recollection: Recollection,
}

#[derive(Debug, Default)]
pub(crate) struct Outcome {
    /// The step that asked, if this was no search.
    pub(crate) step: Option<u64>,
    pub(crate) proposals: Vec<Proposal>,
    /// By node.
    pub(crate) refused: BTreeMap<String, (DisruptionReason, Refusal)>,
    /// Consolidation ran out of work.
    pub(crate) unfinished: bool,
    pub(crate) replacements_untried: bool,
    /// What a move had left for later can no longer go.
    pub(crate) abandoned: bool,
    /// Of a plan that was given up for a simpler one.
    pub(crate) fault: Option<Fault>,
    pub(crate) recollection: Recollection,
}

impl Work {
    pub fn run(self, strategy: Strategy) -> Outcome {
        let Self { now, mut snapshot, request, wear, mut recollection } = self;
        let method = Method { pack: strategy.pack, max_new_nodes: strategy.max_replacements };
        recollection.renew(&snapshot, now);
        let awaited = settle(&mut snapshot, method);
        let mut search =
            Search { snapshot: &snapshot, wear: &wear, outcome: Outcome { recollection, ..Outcome::default() } };
        match request {
            Request::Search { tasks, exhaustive } => {
                for mut task in tasks {
                    task.nodes.retain(|node| !awaited.contains(node));
                    search.with_fallback(method, |search, judge| search.try_task(judge, &task));
                    if !exhaustive && !search.outcome.proposals.is_empty() {
                        break;
                    }
                }
            }
            Request::Again { step, proposal } => {
                search.outcome.step = Some(step);
                search.with_fallback(method, |search, judge| search.try_again(judge, &proposal));
            }
        }
        search.outcome
    }
}

/// Gives the pending pods their room. Returns the hosts that real pods are about to come to.
pub(crate) fn settle(snapshot: &mut Snapshot, method: Method) -> BTreeSet<String> {
    snapshot.pending.retain(|pod| !pod.spec.gated);
    let settled = consolidate::settle(snapshot, method).into_iter();
    settled.filter(|(_, pods)| pods.iter().any(|pod| !is_buffer_pod(pod))).map(|(state_node, _)| state_node).collect()
}

struct Search<'a> {
    snapshot: &'a Snapshot,
    wear: &'a Wear,
    outcome: Outcome,
}

type Attempt = Result<Option<Proposal>, Box<Fault>>;

impl Search<'_> {
    fn with_fallback(&mut self, method: Method, attempt: impl Fn(&mut Self, &Judge) -> Attempt) {
        for method in [method, Method { pack: joiner_planner::plan_pod_by_pod, ..method }] {
            match attempt(self, &Judge::new(self.snapshot, method, self.wear)) {
                Ok(proposal) => return self.outcome.proposals.extend(proposal),
                Err(fault) => self.outcome.fault = Some(*fault),
            }
        }
    }

    fn try_task(&mut self, judge: &Judge, task: &Task) -> Attempt {
        let quotas = |size: fn(&Allowed) -> u32| {
            task.allowed.iter().map(|(pool, allowed)| (pool.clone(), size(allowed))).collect::<Quotas>()
        };
        let at_once = quotas(|allowed| allowed.nodes);
        let finding = match task.reason {
            DisruptionReason::Empty => consolidate::remove_empty(judge, &task.nodes, &at_once),
            DisruptionReason::Drifted => consolidate::replace(judge, &task.nodes, &at_once),
            DisruptionReason::Underutilized if task.finishing => {
                let sets = [&task.nodes[..]].into_iter().chain(task.nodes.chunks(1).filter(|_| task.nodes.len() > 1));
                let found = sets.into_iter().find_map(|nodes| judge.complete(nodes).ok());
                self.outcome.abandoned = found.is_none();
                Finding { found, ..Finding::default() }
            }
            DisruptionReason::Underutilized => {
                let spans = quotas(span);
                let finding =
                    consolidate::consolidate(judge, &task.nodes, &spans, &mut self.outcome.recollection.memory);
                match self.first_step(task.reason, finding, &at_once) {
                    Ok(found) if found.as_ref().is_none_or(|found| self.is_worth_its_steps(found)) => return Ok(found),
                    Err(fault) if spans == at_once => return Err(fault),
                    // The whole move may also be legal where its first step alone is not.
                    _ => {
                        // Going on with that pass would only find the same move again, for ever.
                        self.outcome.unfinished = false;
                        consolidate::consolidate(judge, &task.nodes, &at_once, &mut self.outcome.recollection.memory)
                    }
                }
            }
        };
        self.first_step(task.reason, finding, &at_once)
    }

    fn is_worth_its_steps(&self, proposal: &Proposal) -> bool {
        let is_removed = |name: &String| proposal.nodes.contains(name) || proposal.later.contains(name);
        let prices = || {
            self.snapshot
                .state_nodes
                .iter()
                .filter(|state_node| is_removed(&state_node.name))
                .filter_map(|state_node| state_node.price)
        };
        // Without binding, kube-scheduler shares the pods out over several new nodes in its own way, and the later steps
        // no longer fit.
        let lands_as_planned = self.snapshot.settings.bind_pods || proposal.plan.nodes.len() <= 1;
        proposal.later.is_empty()
            || (lands_as_planned && proposal.saving >= LEAST_SAVING_IN_STEPS * prices().sum::<f64>())
    }

    fn first_step(&mut self, reason: DisruptionReason, finding: Finding, at_once: &Quotas) -> Attempt {
        self.outcome.unfinished |= finding.unfinished && reason == DisruptionReason::Underutilized;
        self.outcome.replacements_untried |= finding.unfinished && reason == DisruptionReason::Drifted;
        self.outcome.refused.extend(finding.refused.into_iter().map(|(node, refusal)| (node, (reason, refusal))));
        let Some(found) = finding.found else { return Ok(None) };
        let pools: BTreeMap<_, _> = self
            .snapshot
            .state_nodes
            .iter()
            .filter_map(|state_node| Some((&state_node.name, state_node.pool.as_ref()?)))
            .collect();
        let mut left = at_once.clone();
        let goes_now = |node: &&String| {
            let quota = pools.get(node).and_then(|pool| left.get_mut(*pool)).filter(|quota| **quota > 0);
            quota.map(|quota| *quota -= 1).is_some()
        };
        let nodes = found.removed.iter().filter(goes_now).cloned().collect();
        self.propose(reason, found, nodes).map(Some)
    }

    fn try_again(&mut self, judge: &Judge, old: &Proposal) -> Attempt {
        let all = [&old.nodes[..], &old.later].concat();
        let verdict =
            if old.reason == DisruptionReason::Drifted { judge.evacuate(&all) } else { judge.consolidate(&all) };
        match verdict {
            Ok(found) => self.propose(old.reason, found, old.nodes.clone()).map(Some),
            Err(refusal) => {
                self.outcome.refused.extend(old.nodes.first().map(|node| (node.clone(), (old.reason, refusal))));
                Ok(None)
            }
        }
    }

    /// Cuts a move down to the pods of `nodes`, and checks that.
    fn propose(&self, reason: DisruptionReason, found: Move, nodes: Vec<String>) -> Result<Proposal, Box<Fault>> {
        let Move { removed, mut plan, saving, .. } = found;
        let after = consolidate::without(self.snapshot, &nodes);
        keep_pods(&mut plan, &after.pending);
        if let Some(fault) = joiner_verify::check(&after, &plan).into_iter().next() {
            return Err(Box::new(fault));
        }
        let later = removed.into_iter().filter(|node| !nodes.contains(node)).collect();
        Ok(Proposal { reason, nodes, later, plan, saving })
    }
}

/// Leaves in a plan only the pods that are among `pods`, as they are there, and only the nodes that get any.
pub(crate) fn keep_pods(plan: &mut Plan, pods: &[Arc<Pod>]) {
    let by_name: BTreeMap<_, _> = pods.iter().map(|pod| ((&pod.namespace, &pod.name), pod)).collect();
    let keep = |planned: &mut Vec<Arc<Pod>>| {
        *planned =
            planned.iter().filter_map(|pod| by_name.get(&(&pod.namespace, &pod.name)).copied().cloned()).collect();
        !planned.is_empty()
    };
    plan.nodes.retain_mut(|node| keep(&mut node.pods));
    plan.placements.retain_mut(|placement| keep(&mut placement.pods));
}
