//! The scan, which evaluates every NodeClaim and gathers the candidates for voluntary disruption.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use joiner_model::{ConditionType, DisruptionReason, NodeClaim, ObjectKey};

use super::candidates::{Evaluation, candidates_by_pool};
use super::drift::ReplacementCause;
use super::evaluator::Evaluator;
use super::{
    CheckedBudgets, Disrupter, FollowUp, SCAN_INTERVAL, budget, execution, forceful, static_pools,
};
use crate::cache::{StateNodeId, is_tainted};
use crate::context::Context;
use crate::dry_run::SideEffect;
use crate::signals::CrowdedDaemon;
use crate::solve::disruption::CandidateSet;
use crate::static_drift::annotate_parents;
use crate::time::seconds;

/// One scan or search records at most this many events of a kind. More would only crowd out other
/// writes.
const MAX_EVENTS: usize = 20;

impl Disrupter {
    pub(super) fn scan(&mut self, cx: &mut Context) {
        self.release_stale_taints(cx);
        self.kept.retain(|_, until| *until > cx.now);
        self.refused.retain(|node, _| cx.cache.node(node).is_some());
        self.last_event
            .retain(|node, _| cx.cache.node(node).is_some());
        self.checked_budgets
            .retain(|pool, _| cx.cache.pool(pool).is_some());
        let mut evaluator = Evaluator::new(&cx.cache, cx.now, true);
        let FollowUp {
            nodes: left_over,
            until,
        } = &mut self.follow_up;
        left_over.retain(|node| {
            cx.cache.node(node).is_some_and(|node| !is_tainted(node)) && !evaluator.is_due(*until)
        });
        let left_over = left_over.clone();
        evaluator.follow_up_nodes = &left_over;
        self.avoided.retain(|_, until| !evaluator.is_due(*until));
        let evaluations: Vec<_> = cx
            .cache
            .claims()
            .filter_map(|claim| evaluator.evaluate(claim))
            .collect();
        // A new taint could overtake the write that removes an old one, and the two together would
        // break a budget.
        let paused: BTreeSet<_> = cx.cache.pools_losing_a_taint().collect();
        if !paused.is_empty() {
            self.scan_by(cx.after(SCAN_INTERVAL));
        }
        let (sets, frozen) = self.candidate_sets(
            &evaluator,
            &evaluations,
            &paused,
            !cx.signals.buffer_pods.get().is_empty(),
        );
        let crowded: Vec<_> = evaluations
            .iter()
            .filter(|it| matches!(it.cause, Some(ReplacementCause::DaemonSet(_))))
            .filter_map(|it| {
                let pod = evaluator.crowded_daemon(&it.claim, it.node.as_ref()?)?;
                Some(CrowdedDaemon {
                    claim: it.claim.name.clone(),
                    pod: Arc::new(pod.clone()),
                })
            })
            .collect();
        if let Some(time) = evaluator.next_change() {
            self.scan_by(time.max(cx.after(seconds(1))));
        }
        for crowded in crowded {
            cx.cache.requeue(&ObjectKey::claim(&crowded.claim));
            cx.signals.crowded_daemons.publish(crowded);
        }
        for evaluation in &evaluations {
            evaluation.write_to_claim(cx);
            forceful::repair_or_expire(cx, evaluation);
        }
        annotate_parents(&mut cx.cache);
        self.reconcile_pools(cx);
        let blocked = evaluations.iter().filter_map(|evaluation| {
            Some((
                &evaluation.node.as_ref()?.name,
                format!("It stays, as {}", evaluation.reportable_blocker()?),
            ))
        });
        self.report_changes(cx, "DisruptionBlocked", blocked);
        for (pool, why) in frozen {
            cx.outbox.event(
                pool,
                "DisruptionBlocked",
                format!("Its nodes stay, as {why}"),
            );
        }
        self.search(cx, sets);
    }

    /// Removes the disruption taints and conditions that no running command accounts for, as after
    /// a restart.
    fn release_stale_taints(&self, cx: &mut Context) {
        if !cx.mode.allows(SideEffect::Disruption) {
            return;
        }
        let own: BTreeSet<_> = self
            .executions
            .iter()
            .flat_map(|execution| &execution.command.nodes)
            .collect();
        let stale = |claim: &Arc<NodeClaim>| {
            let node = cx
                .cache
                .node_of(claim)
                .filter(|node| claim.deleted.is_none() && node.deleted.is_none())?;
            let marked = is_tainted(node)
                || claim
                    .status
                    .conditions
                    .get(ConditionType::DisruptionReason)
                    .is_some();
            if !marked || own.contains(&node.name) || cx.drainer.is_draining(&node.name) {
                return None;
            }
            Some((node.name.clone(), claim.name.clone()))
        };
        let stale_nodes: Vec<_> = cx.cache.claims().filter_map(stale).collect();
        for (node, claim) in &stale_nodes {
            execution::release(cx, node, claim);
        }
    }

    /// Scales static NodePools, and warns about budgets that look wrong when they are first seen or
    /// edited.
    fn reconcile_pools(&mut self, cx: &mut Context) {
        let replaced = self
            .executions
            .iter()
            .flat_map(|execution| &execution.candidates)
            .map(|candidate| candidate.claim.clone())
            .collect();
        for pool in cx.cache.pools().cloned().collect::<Vec<_>>() {
            static_pools::reconcile(cx, &pool, &replaced);
            let budgets = CheckedBudgets {
                budgets: pool.disruption.budgets.clone(),
                windows: pool.settings.disruption.only_during.len(),
            };
            if self
                .checked_budgets
                .insert(pool.name.clone(), budgets.clone())
                != Some(budgets)
                && let Some(warning) = budget::budget_warning(&pool, cx.now)
            {
                cx.outbox.warn(warning);
            }
        }
    }

    /// Records an event on each node whose message differs from its last one.
    pub(super) fn report_changes<'a>(
        &mut self,
        cx: &mut Context,
        reason: &'static str,
        messages: impl Iterator<Item = (&'a String, String)>,
    ) {
        let news: Vec<_> = messages
            .filter(|(node, message)| self.last_event.get(*node) != Some(message))
            .take(MAX_EVENTS)
            .collect();
        for (node, message) in news {
            cx.node_event(&StateNodeId::Node(node.clone()), false, reason, &message);
            self.last_event.insert(node.clone(), message);
        }
    }

    /// Returns the candidates in the order in which they are tried: empty nodes, then drifted
    /// nodes, then underutilized nodes. Drifted nodes get a set for each NodePool, so that one
    /// NodePool's trouble holds up no other.
    ///
    /// It also returns the NodePools whose candidates a budget of zero holds back, each with the
    /// reason.
    fn candidate_sets(
        &mut self,
        evaluator: &Evaluator,
        evaluations: &[Evaluation],
        paused_pools: &BTreeSet<&str>,
        buffered: bool,
    ) -> (Vec<CandidateSet>, Vec<(ObjectKey, String)>) {
        let replacements: BTreeSet<_> = self
            .executions
            .iter()
            .flat_map(|execution| &execution.replacements)
            .collect();
        let consolidating = self
            .executions
            .iter()
            .any(|execution| execution.command.reason == DisruptionReason::Underutilized);
        let mut sets = Vec::new();
        let mut frozen = Vec::new();
        for reason in DisruptionReason::ALL {
            let by_pool = candidates_by_pool(evaluations, reason);
            self.eligible
                .insert(reason, by_pool.values().map(Vec::len).sum());
            let is_follow_up =
                reason == DisruptionReason::Underutilized && !evaluator.follow_up_nodes.is_empty();
            // Only one consolidation runs at a time.
            if consolidating && reason == DisruptionReason::Underutilized {
                continue;
            }
            let blank = CandidateSet {
                reason,
                is_follow_up,
                nodes: Vec::new(),
                allowed: BTreeMap::new(),
            };
            let mut set = blank.clone();
            for (name, mut members) in by_pool {
                let is_kept = |claim: &String| {
                    replacements.contains(claim)
                        || self
                            .kept
                            .get(claim)
                            .is_some_and(|until| !evaluator.is_due(*until))
                };
                let is_for_emptiness = |evaluation: &Evaluation| {
                    reason == DisruptionReason::Underutilized && evaluation.empty && !buffered
                };
                members.retain(|(evaluation, candidate)| {
                    !is_kept(&candidate.claim) && !is_for_emptiness(evaluation)
                });
                members.retain(|(_, candidate)| {
                    !is_follow_up || evaluator.follow_up_nodes.contains(&candidate.node)
                });
                let is_backed_off = reason != DisruptionReason::Empty
                    && self
                        .backed_off
                        .get(name)
                        .is_some_and(|backoff| !evaluator.is_due(backoff.until));
                if is_backed_off || paused_pools.contains(name) {
                    continue;
                }
                let Some((first, _)) = members.first() else {
                    continue;
                };
                let allowed = evaluator.allowed(&first.pool, reason);
                if allowed.ceiling == 0 {
                    frozen.push((ObjectKey::pool(name), allowed.why.clone()));
                }
                if allowed.nodes == 0 {
                    continue;
                }
                // Nodes that could not be replaced take turns, so that none keeps another from being
                // tried.
                if reason == DisruptionReason::Drifted {
                    members.sort_by_key(|(_, candidate)| self.refused.get(&candidate.node));
                }
                set.nodes
                    .extend(members.into_iter().map(|(_, candidate)| candidate.node));
                set.allowed.insert(name.to_owned(), allowed);
                if reason == DisruptionReason::Drifted {
                    sets.push(std::mem::replace(&mut set, blank.clone()));
                }
            }
            if !set.nodes.is_empty() {
                sets.push(set);
            }
        }
        (sets, frozen)
    }
}
