//! The disruption job: it searches the candidates for the next command, whose plan has been through
//! [`VerifiedPlan`].
//!
//! A consolidation may remove more nodes than the disruption budget lets go at once. Its first
//! command then launches all the replacements and removes as many nodes as it may. Follow-up
//! commands remove the rest.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use joiner_model::{DisruptionReason, Plan, Pod, Snapshot, Timestamp};
use joiner_planner::consolidate::{
    self, ChurnPenalties, KeepReason, NodeRemoval, RemovalBudgets, RemovalOptions,
    RemovalSimulator, SearchResult,
};
use joiner_verify::Violation;

use super::VerifiedPlan;
use super::search_state::SearchState;
use super::strategy::Strategy;
use crate::buffer_pods::is_buffer_pod;

/// A consolidation may span this many nodes of a NodePool although its budget lets fewer go at
/// once. Otherwise a NodePool of ten nodes with the default budget could never merge two.
const SMALLEST_SPAN: u32 = 4;
/// A consolidation with follow-ups costs more before it costs less, so it must save this share of
/// its nodes' prices.
const MIN_SAVING_WITH_FOLLOW_UPS: f64 = 0.1;

/// What a NodePool's disruption budgets, windows and rate allow for one reason.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AllowedDisruptions {
    /// This many more nodes may start to leave now.
    pub nodes: u32,
    /// The budgets allow this many nodes in all, before those that are leaving or not ready are
    /// taken off.
    pub(crate) ceiling: u32,
    /// This many nodes are being deleted or are not ready. A node that is only tainted so far is
    /// not counted.
    pub(crate) unavailable: u32,
    /// The NodePool's rate allows this many more nodes.
    pub(crate) by_rate: u32,
    /// This names what limits `nodes`, as a clause to put after "it stays, as".
    pub why: String,
}

/// Returns how many nodes of a NodePool one consolidation may remove, including its follow-ups.
fn span(allowed: &AllowedDisruptions) -> u32 {
    if allowed.nodes == 0 {
        0
    } else {
        allowed.nodes.max(SMALLEST_SPAN).min(allowed.by_rate)
    }
}

/// The nodes that may be disrupted for one reason, with their budgets.
#[derive(Debug, Clone)]
pub(crate) struct CandidateSet {
    pub reason: DisruptionReason,
    /// An earlier consolidation has left these nodes for a follow-up.
    pub is_follow_up: bool,
    pub nodes: Vec<String>,
    /// The key is the name of a NodePool.
    pub allowed: BTreeMap<String, AllowedDisruptions>,
}

/// What the job is asked to do.
#[derive(Debug)]
pub(crate) enum DisruptionRequest {
    /// The job tries the sets in order until one yields a command. If `exhaustive`, it tries them
    /// all.
    Search {
        sets: Vec<CandidateSet>,
        exhaustive: bool,
    },
    /// The job plans a running command again, for the same nodes with their pods as they are now.
    Replan { execution: u64, command: Command },
}

/// A decision to remove nodes, with the plan for their pods. It corresponds to Karpenter's
/// disruption `Command`.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Command {
    pub reason: DisruptionReason,
    /// These nodes go now.
    pub nodes: Vec<String>,
    /// The budget keeps these nodes for follow-ups. Their pods will fit the new nodes, where a
    /// later search finds the room.
    pub later: Vec<String>,
    /// The plan places the pods of `nodes`.
    pub plan: Plan,
    /// The saving is in USD an hour, and includes the follow-ups.
    pub saving: f64,
}

/// A request, with all that the job needs to answer it.
#[derive(Debug)]
pub(crate) struct DisruptionProblem {
    pub(crate) now: Timestamp,
    /// The pending pods include the placeholder pods of CapacityBuffers.
    pub(crate) snapshot: Snapshot,
    pub(crate) request: DisruptionRequest,
    pub(crate) churn_penalties: ChurnPenalties,
    pub(crate) search_state: SearchState,
}

/// The commands that the job found, and why it left other nodes alone.
#[derive(Debug, Default)]
pub(crate) struct DisruptionSolution {
    /// This is the id of the execution that asked for a new plan, if the request was not a search.
    pub(crate) execution: Option<u64>,
    pub(crate) commands: Vec<Command>,
    /// This says, for each node that was tried, why it stays.
    pub(crate) refused: BTreeMap<String, (DisruptionReason, KeepReason)>,
    /// Consolidation reached its limit of work before it had tried everything.
    pub(crate) unfinished: bool,
    /// The search for replacements of drifted nodes stopped before it had tried them all.
    pub(crate) replacements_untried: bool,
    /// The nodes that were left for a follow-up can no longer go.
    pub(crate) abandoned: bool,
    /// A plan broke this rule, and was mended.
    pub(crate) fault: Option<Violation>,
    pub(crate) search_state: SearchState,
}

impl DisruptionProblem {
    pub fn run(self, strategy: Strategy) -> DisruptionSolution {
        let Self {
            now,
            mut snapshot,
            request,
            churn_penalties,
            mut search_state,
        } = self;
        let fault = OnceCell::new();
        let verify = |snapshot: &Snapshot, plan: Plan| {
            let verified = VerifiedPlan::packed_by(snapshot, |_| plan);
            if let Some(first) = verified.faults.first() {
                fault.get_or_init(|| first.clone());
            }
            verified.plan
        };
        let method = RemovalOptions {
            pack: strategy.pack,
            verify: &verify,
            max_new_nodes: strategy.max_replacements,
        };
        search_state.renew(&snapshot, now);
        let awaited = settle(&mut snapshot, method);
        let simulator = || RemovalSimulator::new(&snapshot, method, &churn_penalties);
        let mut search = Search {
            snapshot: &snapshot,
            solution: DisruptionSolution {
                search_state,
                ..DisruptionSolution::default()
            },
        };
        match request {
            DisruptionRequest::Search { sets, exhaustive } => {
                for mut set in sets {
                    set.nodes.retain(|node| !awaited.contains(node));
                    let command = search.try_set(&simulator(), &set).ok().flatten();
                    search.solution.commands.extend(command);
                    if !exhaustive && !search.solution.commands.is_empty() {
                        break;
                    }
                }
            }
            DisruptionRequest::Replan { execution, command } => {
                search.solution.execution = Some(execution);
                let command = search.replan(&simulator(), &command).ok().flatten();
                search.solution.commands.extend(command);
            }
        }
        DisruptionSolution {
            fault: fault.get().cloned(),
            ..search.solution
        }
    }
}

/// Places the pending pods in the snapshot, so that no command counts on their room. Returns the
/// state nodes that real pods are about to come to.
pub(crate) fn settle(snapshot: &mut Snapshot, method: RemovalOptions) -> BTreeSet<String> {
    snapshot.pending.retain(|pod| !pod.spec.gated);
    let settled = consolidate::reserve_for_pending(snapshot, method).into_iter();
    settled
        .filter(|(_, pods)| pods.iter().any(|pod| !is_buffer_pod(pod)))
        .map(|(state_node, _)| state_node)
        .collect()
}

struct Search<'a> {
    snapshot: &'a Snapshot,
    solution: DisruptionSolution,
}

/// The plan of a removal is legal, but not while the nodes that are left for later keep their pods.
struct Indivisible;

type Attempt = Result<Option<Command>, Indivisible>;

impl Search<'_> {
    fn try_set(&mut self, simulator: &RemovalSimulator, set: &CandidateSet) -> Attempt {
        let budgets = |size: fn(&AllowedDisruptions) -> u32| {
            set.allowed
                .iter()
                .map(|(pool, allowed)| (pool.clone(), size(allowed)))
                .collect::<RemovalBudgets>()
        };
        let at_once = budgets(|allowed| allowed.nodes);
        let finding = match set.reason {
            DisruptionReason::Empty => consolidate::remove_empty(simulator, &set.nodes, &at_once),
            DisruptionReason::Drifted => consolidate::replace(simulator, &set.nodes, &at_once),
            DisruptionReason::Underutilized if set.is_follow_up => {
                return self.follow_up(simulator, &set.nodes, &at_once);
            }
            DisruptionReason::Underutilized => {
                let spans = budgets(span);
                let finding = consolidate::consolidate(
                    simulator,
                    &set.nodes,
                    &spans,
                    &mut self.solution.search_state.memory,
                );
                match self.first_command(set.reason, finding, &at_once) {
                    Ok(found)
                        if found
                            .as_ref()
                            .is_none_or(|found| self.is_worth_follow_ups(found)) =>
                    {
                        return Ok(found);
                    }
                    // The budget alone sets the size of the second try. A whole consolidation may
                    // be legal although its first command is not.
                    _ => {
                        // Resuming the first search would only find the same consolidation again,
                        // for ever.
                        self.solution.unfinished = false;
                        consolidate::consolidate(
                            simulator,
                            &set.nodes,
                            &at_once,
                            &mut self.solution.search_state.memory,
                        )
                    }
                }
            }
        };
        self.first_command(set.reason, finding, &at_once)
    }

    /// Goes on with the nodes that an earlier command left: all together, or else any one of them.
    fn follow_up(
        &mut self,
        simulator: &RemovalSimulator,
        nodes: &[String],
        at_once: &RemovalBudgets,
    ) -> Attempt {
        let singles = nodes.chunks(1).filter(|_| nodes.len() > 1);
        let sets = std::iter::once(nodes).chain(singles);
        for found in sets.filter_map(|set| simulator.complete(set).ok()) {
            let finding = SearchResult {
                found: Some(found),
                ..SearchResult::default()
            };
            match self.first_command(DisruptionReason::Underutilized, finding, at_once) {
                Err(Indivisible) => {}
                attempt => return attempt,
            }
        }
        self.solution.abandoned = true;
        Ok(None)
    }

    fn is_worth_follow_ups(&self, command: &Command) -> bool {
        let is_removed =
            |name: &String| command.nodes.contains(name) || command.later.contains(name);
        let prices = || {
            self.snapshot
                .state_nodes
                .iter()
                .filter(|state_node| is_removed(&state_node.name))
                .filter_map(|state_node| state_node.price)
        };
        // With binding off, kube-scheduler shares the pods out over several new nodes in its own
        // way, and the pods of the follow-ups no longer fit.
        let lands_as_planned = self.snapshot.settings.bind_pods || command.plan.nodes.len() <= 1;
        command.later.is_empty()
            || (lands_as_planned
                && command.saving >= MIN_SAVING_WITH_FOLLOW_UPS * prices().sum::<f64>())
    }

    /// Turns what the planner found into a command for as many of its nodes as may go at once.
    fn first_command(
        &mut self,
        reason: DisruptionReason,
        finding: SearchResult,
        at_once: &RemovalBudgets,
    ) -> Attempt {
        self.solution.unfinished |= finding.unfinished && reason == DisruptionReason::Underutilized;
        self.solution.replacements_untried |=
            finding.unfinished && reason == DisruptionReason::Drifted;
        self.solution.refused.extend(
            finding
                .refused
                .into_iter()
                .map(|(node, refusal)| (node, (reason, refusal))),
        );
        let Some(found) = finding.found else {
            return Ok(None);
        };
        let pools: BTreeMap<_, _> = self
            .snapshot
            .state_nodes
            .iter()
            .filter_map(|state_node| Some((&state_node.name, state_node.pool.as_ref()?)))
            .collect();
        let mut left = at_once.clone();
        let goes_now = |node: &&String| {
            let quota = pools
                .get(node)
                .and_then(|pool| left.get_mut(*pool))
                .filter(|quota| **quota > 0);
            let Some(quota) = quota else { return false };
            *quota -= 1;
            true
        };
        let nodes = found.removed.iter().filter(goes_now).cloned().collect();
        self.propose(reason, found, nodes).map(Some)
    }

    fn replan(&mut self, simulator: &RemovalSimulator, old: &Command) -> Attempt {
        let all = [&old.nodes[..], &old.later].concat();
        let result = if old.reason == DisruptionReason::Drifted {
            simulator.evacuate(&all)
        } else {
            simulator.consolidate(&all)
        };
        match result {
            Ok(found) => self.propose(old.reason, found, old.nodes.clone()).map(Some),
            Err(refusal) => {
                self.solution.refused.extend(
                    old.nodes
                        .first()
                        .map(|node| (node.clone(), (old.reason, refusal))),
                );
                Ok(None)
            }
        }
    }

    /// Cuts a verified plan down to the pods of `nodes`.
    fn propose(
        &self,
        reason: DisruptionReason,
        found: NodeRemoval,
        nodes: Vec<String>,
    ) -> Result<Command, Indivisible> {
        let (mut later, mut plan) = (found.removed, found.plan);
        later.retain(|node| !nodes.contains(node));
        if !later.is_empty() {
            let after = consolidate::without(self.snapshot, &nodes);
            keep_pods(&mut plan, &after.pending);
            if !joiner_verify::check(&after, &plan).is_empty() {
                return Err(Indivisible);
            }
        }
        Ok(Command {
            reason,
            nodes,
            later,
            plan,
            saving: found.saving,
        })
    }
}

/// Replaces a plan's pods by their versions in `pods`, and drops the pods that are not there and
/// the nodes that are left empty.
pub(crate) fn keep_pods(plan: &mut Plan, pods: &[Arc<Pod>]) {
    let by_name: BTreeMap<_, _> = pods
        .iter()
        .map(|pod| ((&pod.namespace, &pod.name), pod))
        .collect();
    let keep = |planned: &mut Vec<Arc<Pod>>| {
        *planned = planned
            .iter()
            .filter_map(|pod| by_name.get(&(&pod.namespace, &pod.name)).copied().cloned())
            .collect();
        !planned.is_empty()
    };
    plan.nodes.retain_mut(|node| keep(&mut node.pods));
    plan.placements
        .retain_mut(|placement| keep(&mut placement.pods));
}
