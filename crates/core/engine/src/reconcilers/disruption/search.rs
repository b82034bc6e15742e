//! Starting a search for a disruption command, and starting the command that it finds.

use std::collections::BTreeMap;

use joiner_model::{DisruptionReason, Plan, SignedDuration, Timestamp};
use joiner_planner::consolidate::KeepReason;

use super::candidates::Candidate;
use super::evaluator::Evaluator;
use super::execution::Execution;
use super::report::describe;
use super::{Disrupter, SCAN_INTERVAL, static_pools};
use crate::cache::Index;
use crate::context::Context;
use crate::dry_run::SideEffect;
use crate::solve::Problem;
use crate::solve::disruption::{CandidateSet, Command, DisruptionRequest, DisruptionSolution};
use crate::time::{later, seconds};

/// A search gives way to provisioning for at most this long, since provisioning may never rest in a
/// busy cluster.
const YIELD_LIMIT: SignedDuration = seconds(60);

impl Disrupter {
    /// Starts a job that searches the candidates, unless other plans are still being made.
    pub(super) fn search(&mut self, cx: &mut Context, mut sets: Vec<CandidateSet>) {
        let is_static = |set: &mut CandidateSet| {
            set.allowed.keys().any(|pool| {
                cx.cache
                    .pool(pool)
                    .is_some_and(|pool| pool.replicas.is_some())
            })
        };
        for set in sets.extract_if(.., is_static).collect::<Vec<_>>() {
            self.replace_static(cx, &set);
        }
        if sets.is_empty() {
            self.yielding_since = None;
            return self.reported.clear();
        }
        let yields = cx.signals.provisioning.get().is_busy()
            && cx.now < later(*self.yielding_since.get_or_insert(cx.now), YIELD_LIMIT);
        if yields || self.searching.is_some() || !self.executions.iter().all(Execution::is_planned)
        {
            return self.scan_by(cx.after(SCAN_INTERVAL));
        }
        self.searching = Some(cx.cache.revision());
        self.yielding_since = None;
        let search_state = std::mem::take(&mut self.search_state);
        let problem = self.problem(
            cx,
            DisruptionRequest::Search {
                sets,
                exhaustive: !cx.mode.allows(SideEffect::Disruption),
            },
            search_state,
        );
        cx.outbox.solve(Problem::Disruption(Box::new(problem)));
    }

    /// Replaces the drifted nodes of a static NodePool one for one, whatever their pods need.
    fn replace_static(&mut self, cx: &mut Context, set: &CandidateSet) {
        let Some((pool, allowed)) = set
            .allowed
            .first_key_value()
            .and_then(|(pool, allowed)| Some((cx.cache.pool(pool)?, allowed)))
        else {
            return;
        };
        if !cx.cache.settings().gates.static_capacity {
            return;
        }
        match static_pools::nodes_for(&cx.cache, pool, set.nodes.len().min(allowed.nodes as usize))
        {
            Ok(new) => {
                let nodes = set.nodes.iter().take(new.len()).cloned().collect();
                let plan = Plan {
                    nodes: new,
                    ..Plan::default()
                };
                self.begin(
                    cx,
                    Command {
                        reason: set.reason,
                        nodes,
                        later: Vec::new(),
                        plan,
                        saving: 0.0,
                    },
                );
            }
            Err(reason) => {
                let messages = set.nodes.iter().map(|node| {
                    (
                        node,
                        format!("It stays, as {}", KeepReason::NoReplacement(reason.clone())),
                    )
                });
                self.report_changes(cx, "DisruptionBlocked", messages);
            }
        }
    }

    pub(super) fn on_search(&mut self, cx: &mut Context, solution: DisruptionSolution) {
        let revision = self.searching.take().unwrap_or_default();
        self.search_state = solution.search_state;
        if solution.abandoned {
            self.follow_up.nodes.clear();
            self.scan_by(cx.after(SCAN_INTERVAL));
        }
        // A search tries only a few drifted nodes. Searches go on until each has been tried on the
        // cluster as it is now.
        let mut learnt = false;
        for (node, (reason, _)) in &solution.refused {
            learnt |= *reason == DisruptionReason::Drifted
                && self.refused.insert(node.clone(), revision) != Some(revision);
        }
        if solution.unfinished || (solution.replacements_untried && learnt) {
            self.scan_by(cx.after(SCAN_INTERVAL));
        }
        for (event, drifted) in [("DisruptionBlocked", true), ("Unconsolidatable", false)] {
            let refused = solution
                .refused
                .iter()
                .filter(|(_, (reason, _))| (*reason == DisruptionReason::Drifted) == drifted);
            self.report_changes(
                cx,
                event,
                refused.map(|(node, (_, refusal))| (node, format!("It stays, as {refusal}"))),
            );
        }
        let reported = std::mem::take(&mut self.reported);
        for command in solution.commands {
            if cx.mode.allows(SideEffect::Disruption) {
                self.begin(cx, command);
            } else if let Some(candidates) = self.confirm(&cx.cache, cx.now, &command) {
                let decision = describe(&cx.cache, &command, &candidates);
                self.reported.insert(decision.message.clone());
                if !reported.contains(&decision.message) {
                    cx.outbox.decide(decision);
                }
            }
        }
    }

    fn begin(&mut self, cx: &mut Context, mut command: Command) {
        let Some(candidates) = self.confirm(&cx.cache, cx.now, &command) else {
            return self.scan_by(cx.after(SCAN_INTERVAL));
        };
        if !cx.mode.allows(SideEffect::Disruption) {
            return cx
                .outbox
                .decide_recurring(describe(&cx.cache, &command, &candidates));
        }
        command.nodes = candidates
            .iter()
            .map(|candidate| candidate.node.clone())
            .collect();
        self.executions_begun += 1;
        self.executions.push(Execution::begin(
            cx,
            self.executions_begun,
            command,
            candidates,
        ));
    }

    /// Returns the nodes of a command that may still go, now that its job is back. A consolidation
    /// needs them all.
    fn confirm(&self, index: &Index, now: Timestamp, command: &Command) -> Option<Vec<Candidate>> {
        let mut evaluator = Evaluator::new(index, now, true);
        evaluator.follow_up_nodes = &self.follow_up.nodes;
        let mut left = BTreeMap::new();
        let confirmed = |node: &String| {
            let evaluation = evaluator.evaluate(index.claim_of(index.node(node)?)?)?;
            let candidate = evaluation.candidate(command.reason)?;
            let left = left
                .entry(candidate.pool.clone())
                .or_insert_with(|| evaluator.allowed(&evaluation.pool, command.reason).nodes);
            *left = left.checked_sub(1)?;
            Some(candidate)
        };
        let candidates: Vec<_> = command.nodes.iter().filter_map(confirmed).collect();
        let needed = if command.reason == DisruptionReason::Underutilized {
            command.nodes.len()
        } else {
            1
        };
        if candidates.len() >= needed {
            Some(candidates)
        } else {
            None
        }
    }
}
