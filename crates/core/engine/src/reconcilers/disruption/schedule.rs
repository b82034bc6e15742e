//! What a sweep starts, and what becomes of a search's answer.

use std::collections::{BTreeMap, BTreeSet};

use joiner_model::{DisruptionReason, ObjectKey, Plan, SignedDuration};
use joiner_planner::consolidate::Refusal;

use super::step::{self, Step, Target};
use super::survey::Survey;
use super::sweep::{Verdict, candidates};
use super::{DISRUPTION_REASON, Disrupter, PACE, budget, static_pools};
use crate::cache::{Index, StateNodeId, is_tainted};
use crate::context::Context;
use crate::dry_run::SideEffect;
use crate::solve::Problem;
use crate::solve::disruption::{Outcome, Proposal, Request, Task};
use crate::static_drift::stamp_parents;
use crate::time::{later, seconds};

/// How long a search gives way to provisioning, which may never rest in a busy cluster.
const YIELD_LIMIT: SignedDuration = seconds(60);
/// For one sweep or search. More would only crowd out other writes.
const EVENTS: usize = 20;

impl Disrupter {
    pub(super) fn sweep(&mut self, cx: &mut Context) {
        let is_first = !std::mem::replace(&mut self.has_swept, true);
        let is_releasing = self.release_strays(cx);
        self.kept.retain(|_, until| *until > cx.now);
        self.refused.retain(|node, _| cx.cache.node(node).is_some());
        self.said.retain(|name, _| cx.cache.node(name).is_some() || cx.cache.pool(name).is_some());
        let mut survey = Survey::new(&cx.cache, cx.now, true);
        let (left_over, until) = &mut self.unfinished;
        left_over.retain(|node| cx.cache.node(node).is_some_and(|node| !is_tainted(node)) && !survey.is_due(*until));
        let left_over = left_over.clone();
        survey.unfinished = &left_over;
        self.avoided.retain(|_, until| !survey.is_due(*until));
        let verdicts: Vec<_> = cx.cache.claims().filter_map(|claim| survey.verdict(claim)).collect();
        let (tasks, frozen) = self.tasks(&survey, &verdicts, !cx.signals.buffer_pods.get().is_empty());
        survey.next_look().into_iter().for_each(|time| self.sweep_by(time.max(cx.after(seconds(1)))));
        verdicts.iter().for_each(|verdict| verdict.apply(cx));
        stamp_parents(&mut cx.cache);
        self.keep_pools(cx);
        let complaints = verdicts.iter().filter_map(|verdict| {
            Some((&verdict.node.as_ref()?.name, format!("It stays, as {}", verdict.complaint()?)))
        });
        self.tell(cx, "DisruptionBlocked", complaints);
        for (pool, why) in frozen {
            cx.outbox.event(pool, "DisruptionBlocked", format!("Its nodes stay, as {why}"));
        }
        // A new taint could overtake the write that lifts an old one, and the two would break a budget.
        if !(is_first && is_releasing) {
            self.search(cx, tasks);
        }
    }

    /// Takes off the taints and conditions that a controller before this one has left. Returns whether there were any.
    fn release_strays(&self, cx: &mut Context) -> bool {
        if !cx.mode.allows(SideEffect::Disruption) {
            return false;
        }
        let own: BTreeSet<_> = self.steps.iter().flat_map(|step| &step.proposal.nodes).collect();
        let stray = |claim: &std::sync::Arc<joiner_model::NodeClaim>| {
            let node = cx.cache.node_of(claim).filter(|node| claim.deleted.is_none() && node.deleted.is_none())?;
            let marked = is_tainted(node) || claim.status.conditions.get(DISRUPTION_REASON).is_some();
            (marked && !own.contains(&node.name) && !cx.drainer.is_draining(&node.name))
                .then(|| (node.name.clone(), claim.name.clone()))
        };
        let strays: Vec<_> = cx.cache.claims().filter_map(stray).collect();
        strays.iter().for_each(|(node, claim)| step::release(cx, node, claim));
        !strays.is_empty()
    }

    fn keep_pools(&mut self, cx: &mut Context) {
        let replaced = self.steps.iter().flat_map(|step| &step.targets).map(|target| target.claim.clone()).collect();
        for pool in cx.cache.pools().cloned().collect::<Vec<_>>() {
            static_pools::reconcile(cx, &pool, &replaced);
            let revision = format!("{:?} {:?}", pool.disruption.budgets, pool.settings.disruption.only_during.len());
            if self.said.insert(pool.name.clone(), revision.clone()) != Some(revision) {
                budget::budget_warning(&pool, cx.now).into_iter().for_each(|warning| cx.outbox.warn(warning));
            }
        }
    }

    /// Records an event on each node for which the message is a new one.
    fn tell<'a>(
        &mut self,
        cx: &mut Context,
        reason: &'static str,
        messages: impl Iterator<Item = (&'a String, String)>,
    ) {
        let news: Vec<_> =
            messages.filter(|(node, message)| self.said.get(*node) != Some(message)).take(EVENTS).collect();
        for (node, message) in news {
            cx.node_event(&StateNodeId::Node(node.clone()), false, reason, &message);
            self.said.insert(node.clone(), message);
        }
    }

    /// Empty nodes first, then drift pool by pool, so that one pool's trouble holds up no other, then consolidation.
    /// Also gives the pools whose candidates a budget of zero holds back, each with why.
    fn tasks(
        &mut self,
        survey: &Survey,
        verdicts: &[Verdict],
        buffered: bool,
    ) -> (Vec<Task>, Vec<(ObjectKey, String)>) {
        let replacements: BTreeSet<_> = self.steps.iter().flat_map(|step| &step.replacements).collect();
        let consolidating = self.steps.iter().any(|step| step.proposal.reason == DisruptionReason::Underutilized);
        let mut tasks = Vec::new();
        let mut frozen = Vec::new();
        for reason in DisruptionReason::ALL {
            let by_pool = candidates(verdicts, reason);
            self.eligible.insert(reason, by_pool.values().map(Vec::len).sum());
            let finishing = reason == DisruptionReason::Underutilized && !survey.unfinished.is_empty();
            let blank = Task { reason, finishing, nodes: Vec::new(), allowed: BTreeMap::new() };
            let mut task = blank.clone();
            for (name, mut members) in
                by_pool.into_iter().filter(|_| !(consolidating && reason == DisruptionReason::Underutilized))
            {
                let is_kept = |claim: &String| {
                    replacements.contains(claim) || self.kept.get(claim).is_some_and(|until| !survey.is_due(*until))
                };
                let is_for_emptiness =
                    |verdict: &Verdict| reason == DisruptionReason::Underutilized && verdict.empty && !buffered;
                members.retain(|(verdict, target)| !is_kept(&target.claim) && !is_for_emptiness(verdict));
                members.retain(|(_, target)| !finishing || survey.unfinished.contains(&target.node));
                let rests = reason != DisruptionReason::Empty
                    && self.resting.get(name).is_some_and(|(_, until)| !survey.is_due(*until));
                let allowed =
                    members.first().filter(|_| !rests).map(|(verdict, _)| survey.allowed(&verdict.pool, reason));
                frozen.extend(
                    allowed.iter().filter(|it| it.ceiling == 0).map(|it| (ObjectKey::pool(name), it.why.clone())),
                );
                let Some(allowed) = allowed.filter(|allowed| allowed.nodes > 0) else { continue };
                // Nodes that could not be replaced last time must not keep the others from being tried.
                members.sort_by_key(|(_, target)| {
                    self.refused.get(&target.node).is_some_and(|(last, _)| *last == DisruptionReason::Drifted)
                });
                task.nodes.extend(members.into_iter().map(|(_, target)| target.node));
                task.allowed.insert(name.to_owned(), allowed);
                if reason == DisruptionReason::Drifted {
                    tasks.push(std::mem::replace(&mut task, blank.clone()));
                }
            }
            tasks.extend((!task.nodes.is_empty()).then_some(task));
        }
        (tasks, frozen)
    }

    fn search(&mut self, cx: &mut Context, mut tasks: Vec<Task>) {
        let is_static = |task: &mut Task| {
            task.allowed.keys().any(|pool| cx.cache.pool(pool).is_some_and(|pool| pool.replicas.is_some()))
        };
        for task in tasks.extract_if(.., is_static).collect::<Vec<_>>() {
            self.replace_static(cx, &task);
        }
        if tasks.is_empty() {
            self.yielding_since = None;
            return self.reported.clear();
        }
        let yields = cx.signals.provisioning.get().is_busy()
            && cx.now < later(*self.yielding_since.get_or_insert(cx.now), YIELD_LIMIT);
        if yields || self.searching || !self.steps.iter().all(Step::is_planned) {
            return self.sweep_by(cx.after(PACE));
        }
        self.searching = true;
        self.yielding_since = None;
        let recollection = std::mem::take(&mut self.recollection);
        let work =
            self.work(cx, Request::Search { tasks, exhaustive: !cx.mode.allows(SideEffect::Disruption) }, recollection);
        cx.outbox.solve(Problem::Disruption(Box::new(work)));
    }

    /// A static pool's node is replaced by one like it, whatever its pods need.
    fn replace_static(&mut self, cx: &mut Context, task: &Task) {
        let Some((pool, allowed)) =
            task.allowed.first_key_value().and_then(|(pool, allowed)| Some((cx.cache.pool(pool)?, allowed)))
        else {
            return;
        };
        if !cx.cache.settings().gates.static_capacity {
            return;
        }
        match static_pools::nodes_for(&cx.cache, pool, task.nodes.len().min(allowed.nodes as usize)) {
            Ok(new) => {
                let nodes = task.nodes.iter().take(new.len()).cloned().collect();
                let plan = Plan { nodes: new, ..Plan::default() };
                self.begin(cx, Proposal { reason: task.reason, nodes, later: Vec::new(), plan, saving: 0.0 });
            }
            Err(reason) => {
                let messages = task
                    .nodes
                    .iter()
                    .map(|node| (node, format!("It stays, as {}", Refusal::NoReplacement(reason.clone()))));
                self.tell(cx, "DisruptionBlocked", messages);
            }
        }
    }

    pub(super) fn on_search(&mut self, cx: &mut Context, outcome: Outcome) {
        self.searching = false;
        self.recollection = outcome.recollection;
        if outcome.abandoned {
            self.unfinished.0.clear();
            self.sweep_by(cx.after(PACE));
        }
        let learnt = outcome.refused.keys().any(|node| !self.refused.contains_key(node));
        if outcome.unfinished || (outcome.replacements_untried && learnt) {
            self.sweep_by(cx.after(PACE));
        }
        for (event, drifted) in [("DisruptionBlocked", true), ("Unconsolidatable", false)] {
            let refused =
                outcome.refused.iter().filter(|(_, (reason, _))| (*reason == DisruptionReason::Drifted) == drifted);
            self.tell(cx, event, refused.map(|(node, (_, refusal))| (node, format!("It stays, as {refusal}"))));
        }
        self.refused.extend(outcome.refused);
        let reported = std::mem::take(&mut self.reported);
        for proposal in outcome.proposals {
            if cx.mode.allows(SideEffect::Disruption) {
                self.begin(cx, proposal);
            } else if let Some(targets) = self.confirm(&cx.cache, cx.now, &proposal) {
                let decision = step::describe(&cx.cache, &proposal, &targets);
                self.reported.insert(decision.message.clone());
                if !reported.contains(&decision.message) {
                    cx.outbox.decide(decision);
                }
            }
        }
    }

    fn begin(&mut self, cx: &mut Context, mut proposal: Proposal) {
        let Some(targets) = self.confirm(&cx.cache, cx.now, &proposal) else { return self.sweep_by(cx.after(PACE)) };
        if !cx.mode.allows(SideEffect::Disruption) {
            return cx.outbox.decide_recurring(step::describe(&cx.cache, &proposal, &targets));
        }
        proposal.nodes = targets.iter().map(|target| target.node.clone()).collect();
        self.steps_begun += 1;
        self.steps.push(Step::begin(cx, self.steps_begun, proposal, targets));
    }

    /// Those nodes of a proposal that may still go, now that its job is back. A consolidation needs them all.
    fn confirm(&self, index: &Index, now: joiner_model::Timestamp, proposal: &Proposal) -> Option<Vec<Target>> {
        let mut survey = Survey::new(index, now, true);
        survey.unfinished = &self.unfinished.0;
        let mut left = BTreeMap::new();
        let confirmed = |node: &String| {
            let verdict = survey.verdict(index.claim_of(index.node(node)?)?)?;
            let target = verdict.target(proposal.reason)?;
            let left =
                left.entry(target.pool.clone()).or_insert_with(|| survey.allowed(&verdict.pool, proposal.reason).nodes);
            *left = left.checked_sub(1)?;
            Some(target)
        };
        let targets: Vec<_> = proposal.nodes.iter().filter_map(confirmed).collect();
        let needed = if proposal.reason == DisruptionReason::Underutilized { proposal.nodes.len() } else { 1 };
        (targets.len() >= needed).then_some(targets)
    }
}
