//! Carrying out one step of a move: taint, look at the pods afresh, launch, wait, delete; or undo.
//!
//! Only the taint and the replacements are stored. After a restart the taint is taken off again, and the next pass
//! finds the replacements as free room.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use joiner_model::{
    ApiCall, ApiResult, ConsolidationPolicy, DisruptionReason, NodeClaim, Object, ObjectKey, Pod, SignedDuration,
    Timestamp,
};
use joiner_planner::consolidate::needs_room;

use super::survey::{Survey, key_of, surging_workload};
use super::{DISRUPTION_REASON, budget, static_pools};
use crate::cache::{Index, NodeEdit, StateNodeId, disrupted_taint, is_ready};
use crate::context::Context;
use crate::interface::Decision;
use crate::join_timeout::Wait;
use crate::names::{INITIALIZED, is_buffer_pod};
use crate::node_claims;
use crate::outbox::Priority;
use crate::solve::disruption::{Proposal, keep_pods};
use crate::time::seconds;

/// How long kube-scheduler gets to see a taint, and to finish the bindings that it had decided on.
const TAINT_LAG: SignedDuration = seconds(2);
/// The longest that each stage may take.
const PREPARE_LIMIT: SignedDuration = seconds(3 * 60);
/// It grows to the time that the replacements get to join.
const LAUNCH_LIMIT: SignedDuration = seconds(20 * 60);
const SURGE_LIMIT: SignedDuration = seconds(10 * 60);
/// After this long, a slow drain no longer keeps the next consolidation waiting.
const DRAIN_PATIENCE: SignedDuration = seconds(5 * 60);
/// How often a step is planned again because the cluster has moved on.
const REPLANS: u8 = 2;

#[derive(Debug, Clone, PartialEq)]
enum Stage {
    Tainting,
    /// Until this time.
    Cooling(Timestamp),
    /// The nodes whose pods are being read.
    Listing(BTreeSet<String>),
    Replanning,
    Launching,
    /// The lone replicas whose Deployments are restarting.
    Surging(Vec<Arc<Pod>>),
    Draining,
}

/// What a step needs from its owner.
#[derive(Debug, PartialEq)]
pub(super) enum Turn {
    Wait,
    Replan,
    /// Its nodes have been deleted, with these pods on them.
    Committed(Vec<Arc<Pod>>),
    Done,
    Undo(Setback),
}

#[derive(Debug, PartialEq)]
pub(super) enum Setback {
    /// The cluster has changed, and may well allow the next try.
    Overtaken(String),
    /// The next try would likely fail too.
    Failed(String),
}

/// A node that is to go.
#[derive(Debug, Clone)]
pub(super) struct Target {
    pub node: String,
    pub claim: String,
    pub pool: String,
    /// Karpenter's word for why.
    pub word: &'static str,
    pub why: String,
}

impl Target {
    fn tell(&self, cx: &mut Context, reason: &'static str, message: &str) {
        cx.node_event(&StateNodeId::Claim(self.claim.clone()), false, reason, message);
    }
}

#[derive(Debug)]
pub(super) struct Step {
    pub id: u64,
    pub proposal: Proposal,
    pub targets: Vec<Target>,
    pub replacements: Vec<String>,
    stage: Stage,
    limit: Timestamp,
    listed: BTreeMap<String, Vec<Arc<Pod>>>,
    replans: u8,
    /// A call has failed.
    failure: Option<String>,
}

impl Step {
    pub fn begin(cx: &mut Context, id: u64, proposal: Proposal, targets: Vec<Target>) -> Self {
        let reason = proposal.reason.as_str();
        let plan = describe(&cx.cache, &proposal, &targets).message;
        for target in &targets {
            if proposal.reason != DisruptionReason::Drifted {
                target.tell(cx, "ConsolidationCandidate", &format!("Consolidation candidate: {plan}"));
            }
            budget::spend_rate(cx, &target.pool);
            cx.cache.edit_node(
                &target.node,
                NodeEdit { add_taints: vec![disrupted_taint()], ..NodeEdit::default() },
                Priority::Normal,
            );
            cx.cache.set_claim_condition(&target.claim, DISRUPTION_REASON, Some(true), (reason, &target.why));
        }
        let stage = Stage::Tainting;
        let limit = cx.after(PREPARE_LIMIT);
        Self {
            id,
            proposal,
            targets,
            replacements: Vec::new(),
            stage,
            limit,
            listed: BTreeMap::new(),
            replans: 0,
            failure: None,
        }
    }

    pub fn is_committed(&self) -> bool {
        self.stage == Stage::Draining
    }

    /// Whether its pods have their room, so that another move cannot count on it too.
    pub fn is_planned(&self) -> bool {
        matches!(self.stage, Stage::Launching | Stage::Surging(_) | Stage::Draining)
    }

    pub fn next_wake(&self) -> Timestamp {
        if let Stage::Cooling(until) = self.stage { until.min(self.limit) } else { self.limit }
    }

    /// Whether only a change in the index can take it further.
    pub fn is_idle(&self, now: Timestamp) -> bool {
        now < self.next_wake() && self.failure.is_none() && !matches!(self.stage, Stage::Tainting | Stage::Listing(_))
    }

    pub fn advance(&mut self, cx: &mut Context) -> Turn {
        let claim = |target: &Target| cx.cache.claim(&target.claim);
        if self.is_committed() {
            return if cx.now < self.limit && self.targets.iter().any(|target| claim(target).is_some()) {
                Turn::Wait
            } else {
                Turn::Done
            };
        }
        if let Some(gone) = self.targets.iter().find(|target| claim(target).is_none_or(|claim| claim.deleted.is_some()))
            && !self.is_planned()
        {
            return Turn::Undo(Setback::Overtaken(format!("{} is leaving for another reason", gone.node)));
        }
        let booting = self.replacements.iter().filter_map(|name| cx.cache.claim(name)).filter(|it| is_booting(it));
        self.limit = booting.map(|claim| Wait::of(&cx.cache, claim).end()).fold(self.limit, Timestamp::max);
        if let Some(failure) = self.failure.take().or_else(|| (cx.now >= self.limit).then(|| self.delay().to_owned())) {
            return Turn::Undo(Setback::Failed(failure));
        }
        self.next_stage(cx).unwrap_or_else(Turn::Undo)
    }

    fn delay(&self) -> &'static str {
        match self.stage {
            Stage::Launching => "its replacements, or room in its budget, did not come in time",
            Stage::Surging(_) => "the successor of a lone replica did not become Ready in time",
            _ => "its nodes could not be tainted and read in time",
        }
    }

    fn next_stage(&mut self, cx: &mut Context) -> Result<Turn, Setback> {
        let is_stored = |target: &Target| {
            cx.cache.is_stored(&ObjectKey::node(&target.node)) && cx.cache.is_stored(&ObjectKey::pool(&target.pool))
        };
        match &self.stage {
            Stage::Tainting if self.targets.iter().all(is_stored) => self.stage = Stage::Cooling(cx.after(TAINT_LAG)),
            Stage::Cooling(until) if *until <= cx.now => {
                let nodes: BTreeSet<_> = self.proposal.nodes.iter().cloned().collect();
                for node in &nodes {
                    cx.outbox.call_api(ApiCall::ListPods { node: node.clone() });
                }
                self.stage = Stage::Listing(nodes);
            }
            Stage::Listing(awaited) if awaited.is_empty() => return self.look_afresh(cx),
            Stage::Launching if self.are_replacements_ready(&cx.cache)? && self.may_go_on(cx)? => {
                return Ok(self.surge(cx));
            }
            Stage::Surging(pods) if pods.iter().all(|pod| is_gone(&cx.cache, pod)) && self.may_go_on(cx)? => {
                return Ok(self.commit(cx));
            }
            _ => {}
        }
        Ok(Turn::Wait)
    }

    pub fn on_api(&mut self, call: &ApiCall, result: &ApiResult) {
        match (call, result, &mut self.stage) {
            (ApiCall::ListPods { node }, _, Stage::Listing(awaited)) if awaited.contains(node) => {
                awaited.remove(node);
                let pod = |object: &Object| if let Object::Pod(pod) = object { Some(pod.clone()) } else { None };
                self.listed
                    .extend(result.iter().map(|objects| (node.clone(), objects.iter().filter_map(pod).collect())));
            }
            (ApiCall::Restart { workload, .. }, Err(error), Stage::Surging(pods))
                if pods.iter().any(|pod| pod.namespace == workload.namespace) =>
            {
                self.failure = Some(format!("{workload} cannot be restarted: {error}"));
            }
            _ => {}
        }
    }

    fn look_afresh(&mut self, cx: &mut Context) -> Result<Turn, Setback> {
        let listed = std::mem::take(&mut self.listed);
        self.check_blockers(&Survey::new(&cx.cache, cx.now, false), |node| {
            listed.get(node).cloned().unwrap_or_default()
        })?;
        let is_indexed = |pod: &Arc<Pod>| {
            cx.cache
                .pod(&pod.namespace, &pod.name)
                .is_some_and(|known| known.uid == pod.uid && known.node_name == pod.node_name)
        };
        if listed.len() < self.targets.len()
            || !listed.values().flatten().filter(|pod| pod.is_movable()).all(is_indexed)
        {
            // A read has failed, or the watch is behind.
            self.stage = Stage::Cooling(cx.after(TAINT_LAG));
            return Ok(Turn::Wait);
        }
        self.launch(cx)
    }

    pub fn on_replanned(&mut self, cx: &mut Context, proposal: Proposal) -> Turn {
        self.proposal = proposal;
        self.launch(cx).unwrap_or_else(Turn::Undo)
    }

    fn launch(&mut self, cx: &mut Context) -> Result<Turn, Setback> {
        if let Some(pool) =
            self.targets.first().and_then(|target| cx.cache.pool(&target.pool)).filter(|pool| pool.replicas.is_some())
        {
            let nodes = static_pools::nodes_for(&cx.cache, pool, self.targets.len()).map_err(Setback::Failed)?;
            if nodes.len() < self.targets.len() {
                return Err(Setback::Overtaken("its pool cannot launch a replacement for each node".to_owned()));
            }
            self.proposal.plan.nodes = nodes;
        } else if let Some(problem) = self.refit(&cx.cache) {
            if self.proposal.reason == DisruptionReason::Empty || self.replans == REPLANS {
                return Err(Setback::Overtaken(problem));
            }
            self.replans += 1;
            self.stage = Stage::Replanning;
            return Ok(Turn::Replan);
        }
        // A restart makes a successor of another class, for which a seat would only block the room.
        let surging = self.surging(&cx.cache);
        let mut plan = self.proposal.plan.clone();
        let lists = plan
            .nodes
            .iter_mut()
            .map(|node| &mut node.pods)
            .chain(plan.placements.iter_mut().map(|placement| &mut placement.pods));
        lists.for_each(|pods| pods.retain(|pod| !surging.iter().any(|(lone, _)| lone == pod)));
        node_claims::nominate(cx, &plan.placements);
        self.replacements = node_claims::create(cx, &plan.nodes, self.word(), Priority::Normal);
        for name in &self.replacements {
            cx.outbox.event(
                ObjectKey::claim(name),
                "DisruptionLaunching",
                format!("Launching NodeClaim: {}", self.proposal.reason),
            );
            cx.outbox.event(
                ObjectKey::claim(name),
                "DisruptionWaitingReadiness",
                "Waiting on readiness to continue disruption",
            );
        }
        self.stage = Stage::Launching;
        self.limit = cx.after(LAUNCH_LIMIT);
        self.next_stage(cx)
    }

    /// Brings the plan's pods up to date. Returns why it is no longer legal, if that is so.
    fn refit(&mut self, index: &Index) -> Option<String> {
        let mut snapshot = index.snapshot_for(Vec::new());
        let plan = &mut self.proposal.plan;
        let real =
            self.proposal.nodes.iter().flat_map(|node| index.pods_on(node)).filter(|pod| needs_room(&snapshot, pod));
        let buffered = plan.nodes.iter().flat_map(|node| &node.pods).filter(|pod| is_buffer_pod(pod));
        snapshot.pending = real.chain(buffered).cloned().collect();
        if let Some(pod) = snapshot.pending.first().filter(|_| self.proposal.reason == DisruptionReason::Empty) {
            return Some(format!("pod {} has come to it", pod.id()));
        }
        keep_pods(plan, &snapshot.pending);
        joiner_verify::check(&snapshot, plan).first().map(|fault| format!("its plan no longer holds: {fault}"))
    }

    fn are_replacements_ready(&self, index: &Index) -> Result<bool, Setback> {
        self.replacements.iter().try_fold(true, |ready, name| {
            match index.claim(name).filter(|claim| claim.deleted.is_none()) {
                Some(claim) => {
                    Ok(ready && !is_booting(claim) && index.node_of(claim).is_some_and(|node| is_ready(node)))
                }
                None => Err(Setback::Failed(format!("its replacement {name} did not come up"))),
            }
        })
    }

    /// The targets that nothing else has removed meanwhile.
    fn remaining<'a>(&'a self, index: &'a Index) -> impl Iterator<Item = (&'a Target, &'a Arc<NodeClaim>)> {
        self.targets
            .iter()
            .filter_map(|target| Some((target, index.claim(&target.claim).filter(|claim| claim.deleted.is_none())?)))
    }

    fn check_blockers(&self, survey: &Survey, pods_on: impl Fn(&str) -> Vec<Arc<Pod>>) -> Result<(), Setback> {
        for (target, claim) in self.remaining(survey.index) {
            let pods = if super::passes_pods(self.proposal.reason, claim) { Vec::new() } else { pods_on(&target.node) };
            if let Some(blocker) =
                survey.index.node(&target.node).and_then(|node| survey.lasting_blocker(claim, node, pods.iter()))
            {
                return Err(Setback::Overtaken(format!("{} stays, as {blocker}", target.node)));
            }
        }
        Ok(())
    }

    /// The last look before the point of no return. A budget that others have filled is waited for, and so is a watch
    /// that has fallen behind.
    fn may_go_on(&self, cx: &Context) -> Result<bool, Setback> {
        if cx.breaker.cache_is_stale() {
            return Ok(false);
        }
        let survey = Survey::new(&cx.cache, cx.now, false);
        self.check_blockers(&survey, |node| cx.cache.pods_on(node).cloned().collect())?;
        let mut counts = BTreeMap::<_, u32>::new();
        self.remaining(&cx.cache).for_each(|(target, _)| *counts.entry(&target.pool).or_default() += 1);
        for (pool, count) in counts.into_iter().filter_map(|(pool, count)| Some((cx.cache.pool(pool)?, count))) {
            let allowed = survey.allowed(pool, self.proposal.reason);
            if allowed.ceiling < count {
                return Err(Setback::Overtaken(allowed.why));
            }
            if allowed.lost + count > allowed.ceiling {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn surging(&self, index: &Index) -> Vec<(Arc<Pod>, ObjectKey)> {
        let on_targets =
            self.remaining(index).flat_map(|(target, claim)| index.pods_on(&target.node).map(move |pod| (claim, pod)));
        on_targets
            .filter_map(|(claim, pod)| Some((pod.clone(), key_of(surging_workload(index, claim, pod)?))))
            .collect()
    }

    /// A rolling update starts a lone replica's successor, and stops the replica once that is Ready.
    fn surge(&mut self, cx: &mut Context) -> Turn {
        let (pods, workloads): (Vec<_>, BTreeSet<_>) = self.surging(&cx.cache).into_iter().unzip();
        if pods.is_empty() {
            return self.commit(cx);
        }
        for workload in workloads {
            cx.outbox.call_api(ApiCall::Restart { workload, at: cx.now });
        }
        self.stage = Stage::Surging(pods);
        self.limit = cx.after(SURGE_LIMIT);
        Turn::Wait
    }

    fn commit(&mut self, cx: &mut Context) -> Turn {
        let decision =
            Decision { launched: self.replacements.clone(), ..describe(&cx.cache, &self.proposal, &self.targets) };
        let going: Vec<_> = self.remaining(&cx.cache).map(|(target, _)| target.clone()).collect();
        let pods = going
            .iter()
            .flat_map(|target| cx.cache.pods_on(&target.node))
            .filter(|pod| pod.is_movable())
            .cloned()
            .collect();
        for target in &going {
            let pool = cx.cache.pool(&target.pool).filter(|_| self.proposal.reason == DisruptionReason::Underutilized);
            if pool.is_some_and(|pool| pool.disruption.policy == ConsolidationPolicy::Balanced) {
                target.tell(cx, "ConsolidationApproved", &format!("Consolidation approved: {}", decision.message));
            }
            target.tell(cx, "DisruptionTerminating", &format!("Disrupting Node: {}", self.proposal.reason));
            node_claims::terminate(cx, &target.claim, target.word, None);
        }
        let kind = if self.replacements.is_empty() { "delete" } else { "replace" };
        let labels = [("decision", kind), ("reason", self.word()), ("consolidation_type", self.consolidation_type())];
        cx.outbox.count("karpenter_voluntary_disruption_decisions_total", &labels);
        cx.outbox.decide(decision);
        self.stage = Stage::Draining;
        self.limit = cx.after(DRAIN_PATIENCE);
        Turn::Committed(pods)
    }

    /// Replacements that are up stay, as room that the next pass may use or remove.
    pub fn undo(&self, cx: &mut Context, why: &str) {
        for target in self.remaining(&cx.cache).map(|(target, _)| target.clone()).collect::<Vec<_>>() {
            release(cx, &target.node, &target.claim);
            let is_drift = self.proposal.reason == DisruptionReason::Drifted;
            let event = if is_drift { "DisruptionBlocked" } else { "ConsolidationRejected" };
            target.tell(cx, event, &format!("Disruption was called off: {why}"));
        }
        for name in &self.replacements {
            let booting = cx.cache.claim(name).is_some_and(|claim| is_booting(claim));
            if booting && cx.cache.nominated_pods(&StateNodeId::Claim(name.clone())).next().is_none() {
                node_claims::terminate(cx, name, "disruption_undone", None);
            }
        }
        let labels = [("reason", self.word()), ("consolidation_type", self.consolidation_type())];
        cx.outbox.count("karpenter_voluntary_disruption_queue_failures_total", &labels);
        let message = format!("keep {} after all: {why}", super::list(&self.proposal.nodes));
        cx.outbox.decide(Decision { reason: "undone", message, ..Decision::default() });
    }

    fn word(&self) -> &'static str {
        self.targets.first().map_or("", |target| target.word)
    }

    fn consolidation_type(&self) -> &'static str {
        match (self.proposal.reason, self.targets.len() + self.proposal.later.len()) {
            (DisruptionReason::Empty, _) => "empty",
            (DisruptionReason::Drifted, _) => "",
            (DisruptionReason::Underutilized, 1) => "single",
            (DisruptionReason::Underutilized, _) => "multi",
        }
    }
}

/// Gives a node back to kube-scheduler.
pub(super) fn release(cx: &mut Context, node: &str, claim: &str) {
    cx.drainer.cancel(&mut cx.cache, node);
    cx.cache.edit_claim_status(claim, |status| status.conditions.remove(DISRUPTION_REASON));
}

fn is_booting(claim: &NodeClaim) -> bool {
    !claim.status.conditions.is_true(INITIALIZED)
}

fn is_gone(index: &Index, pod: &Pod) -> bool {
    index.pod(&pod.namespace, &pod.name).is_none_or(|present| present.uid != pod.uid || !present.is_movable())
}

pub(super) fn describe(index: &Index, proposal: &Proposal, targets: &[Target]) -> Decision {
    let Proposal { reason, nodes, later, plan, saving } = proposal;
    let types: Vec<_> = plan.nodes.iter().map(|node| node.instance_type.clone()).collect();
    let mut message = match &types[..] {
        [] => format!("remove {}", super::list(nodes)),
        _ => format!("replace {} with {}", super::list(nodes), super::list(&types)),
    };
    let pods = nodes.iter().flat_map(|node| index.pods_on(node)).filter(|pod| pod.is_movable()).count();
    message += &match reason {
        DisruptionReason::Drifted => targets.first().map_or(String::new(), |target| format!(": {}", target.why)),
        DisruptionReason::Empty => format!(": no pod needs it, which saves ${saving:.4} an hour"),
        _ if later.is_empty() => {
            format!(": saves ${saving:.4} an hour for {pods} evictions, ${:.4} each", saving / pods.max(1) as f64)
        }
        _ => format!(", with {} to follow: saves ${saving:.4} an hour in the end", super::list(later)),
    };
    let removed: Vec<_> = targets.iter().map(|target| target.claim.clone()).collect();
    let cost_change = plan.hourly_cost() - removed.iter().map(|claim| super::price_of(index, claim)).sum::<f64>();
    Decision {
        reason: targets.first().map_or("", |target| target.word),
        message,
        launched: Vec::new(),
        removed,
        cost_change,
    }
}
