//! Carrying out one disruption command, as Karpenter's disruption queue does.
//!
//! The candidates are tainted, their pods are read afresh, the replacements are launched and waited
//! for, and the candidates are deleted. Up to that last stage the command can be aborted.
//!
//! Only the taints and the replacements are stored. After a restart the taints are removed again,
//! and the next search finds the replacements as free room. `launch_guard` removes any that stay
//! unused.

mod finish;
mod surge;
mod validation;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use joiner_model::{
    ApiCall, ApiResult, ConditionType, DisruptionReason, NodeClaim, Object, ObjectKey, Pod,
    SignedDuration, Timestamp,
};

use super::candidates::Candidate;
use super::evaluator::Evaluator;
use super::report::describe;
use super::{budget, static_pools};
use crate::cache::{Index, NodeEdit, Trial, awaits_taint, disrupted_taint};
use crate::context::Context;
use crate::decision_reason::DecisionReason;
use crate::join_timeout::JoinTimeout;
use crate::node_claims;
use crate::outbox::Priority;
use crate::solve::disruption::Command;
use crate::time::seconds;

/// kube-scheduler gets this long to see a taint, and to finish the bindings that it had already
/// decided on.
const TAINT_LAG: SignedDuration = seconds(2);
/// Tainting the candidates and reading their pods may take this long.
const PREPARE_LIMIT: SignedDuration = seconds(3 * 60);
/// Launching may take this long, or for as long as the replacements may take to join if that is
/// longer.
const LAUNCH_LIMIT: SignedDuration = seconds(20 * 60);
/// A command is planned again at most this many times because the cluster has changed.
const REPLANS: u8 = 2;

#[derive(Debug, Clone, PartialEq)]
enum CommandStage {
    Tainting,
    /// kube-scheduler is given until this time to notice the taints.
    AwaitingScheduler(Timestamp),
    /// The pods of these nodes are being read from the API server, since the watch may be behind.
    Listing(BTreeSet<String>),
    Replanning,
    Launching,
    /// These pods are their Deployments' only replicas, and the Deployments are being restarted.
    Surging(Vec<Arc<Pod>>),
    Draining,
}

/// What an execution has come to, and so what the reconciler must do with it.
#[derive(Debug, PartialEq)]
pub(super) enum CommandProgress {
    Wait,
    Replan,
    /// The candidates have been deleted, with these pods on them. The command can no longer be
    /// aborted.
    Committed(Vec<Arc<Pod>>),
    Done,
    Abort(AbortReason),
}

/// Why a command is called off.
#[derive(Debug, PartialEq)]
pub(super) enum AbortReason {
    /// The cluster has changed, and may well allow the next try.
    ClusterChanged(String),
    /// The next try would probably fail too.
    Failed(String),
}

/// A command that is being carried out.
#[derive(Debug)]
pub(super) struct Execution {
    pub id: u64,
    pub command: Command,
    pub candidates: Vec<Candidate>,
    pub replacements: Vec<String>,
    /// These NodeClaims exist already and are to get pods, but have yet to show that they can.
    unproven: Vec<String>,
    stage: CommandStage,
    /// The present stage times out at this time.
    limit: Timestamp,
    listed: BTreeMap<String, Vec<Arc<Pod>>>,
    replans: u8,
    /// A call has failed with this message, which aborts the command.
    failure: Option<String>,
}

impl Execution {
    /// Taints the candidates, and counts them against their NodePools' rates.
    pub fn begin(cx: &mut Context, id: u64, command: Command, candidates: Vec<Candidate>) -> Self {
        let reason = command.reason.as_str();
        let plan = describe(&cx.cache, &command, &candidates).message;
        for candidate in &candidates {
            if command.reason != DisruptionReason::Drifted {
                candidate.record_event(
                    cx,
                    "ConsolidationCandidate",
                    &format!("Consolidation candidate: {plan}"),
                );
            }
            budget::spend_rate(cx, &candidate.pool);
            cx.cache.edit_node(
                &candidate.node,
                NodeEdit {
                    add_taints: vec![disrupted_taint()],
                    ..NodeEdit::default()
                },
                Priority::Normal,
            );
            cx.cache.set_claim_condition(
                &candidate.claim,
                ConditionType::DisruptionReason,
                Some(true),
                (reason, &candidate.why),
            );
        }
        let stage = CommandStage::Tainting;
        let limit = cx.after(PREPARE_LIMIT);
        Self {
            id,
            command,
            candidates,
            replacements: Vec::new(),
            unproven: Vec::new(),
            stage,
            limit,
            listed: BTreeMap::new(),
            replans: 0,
            failure: None,
        }
    }

    pub fn is_committed(&self) -> bool {
        self.stage == CommandStage::Draining
    }

    /// Returns whether the candidates' pods are nominated, so that another command cannot count on
    /// the same room.
    pub fn is_planned(&self) -> bool {
        matches!(
            self.stage,
            CommandStage::Launching | CommandStage::Surging(_) | CommandStage::Draining
        )
    }

    pub fn next_wake(&self) -> Timestamp {
        if let CommandStage::AwaitingScheduler(until) = self.stage {
            until.min(self.limit)
        } else {
            self.limit
        }
    }

    /// Returns whether only a change in the cache can take the execution further.
    pub fn is_idle(&self, now: Timestamp) -> bool {
        now < self.next_wake()
            && self.failure.is_none()
            && !matches!(
                self.stage,
                CommandStage::Tainting | CommandStage::Listing(_)
            )
    }

    pub fn advance(&mut self, cx: &mut Context) -> CommandProgress {
        let claim = |candidate: &Candidate| cx.cache.claim(&candidate.claim);
        if self.is_committed() {
            return if cx.now < self.limit
                && self
                    .candidates
                    .iter()
                    .any(|candidate| claim(candidate).is_some())
            {
                CommandProgress::Wait
            } else {
                CommandProgress::Done
            };
        }
        if let Some(gone) = self
            .candidates
            .iter()
            .find(|candidate| claim(candidate).is_none_or(|claim| claim.deleted.is_some()))
            && !self.is_planned()
        {
            return CommandProgress::Abort(AbortReason::ClusterChanged(format!(
                "{} is leaving for another reason",
                gone.node
            )));
        }
        let booting = self
            .replacements
            .iter()
            .filter_map(|name| cx.cache.claim(name))
            .filter(|it| is_booting(it));
        self.limit = booting
            .map(|claim| JoinTimeout::of(&cx.cache, claim).end())
            .fold(self.limit, Timestamp::max);
        if let Some(failure) = self.failure.take() {
            return CommandProgress::Abort(AbortReason::Failed(failure));
        }
        if cx.now >= self.limit {
            return CommandProgress::Abort(AbortReason::Failed(self.timeout_message().to_owned()));
        }
        self.next_stage(cx).unwrap_or_else(CommandProgress::Abort)
    }

    fn timeout_message(&self) -> &'static str {
        match self.stage {
            CommandStage::Launching => {
                "its replacements, or room in its budget, did not come in time"
            }
            CommandStage::Surging(_) => {
                "the successor of a lone replica did not become Ready in time"
            }
            _ => "its nodes could not be tainted and read in time",
        }
    }

    fn next_stage(&mut self, cx: &mut Context) -> Result<CommandProgress, AbortReason> {
        let is_stored = |candidate: &Candidate| {
            cx.cache.is_stored(&ObjectKey::node(&candidate.node))
                && cx.cache.is_stored(&ObjectKey::pool(&candidate.pool))
        };
        match &self.stage {
            CommandStage::Tainting if self.candidates.iter().all(is_stored) => {
                self.stage = CommandStage::AwaitingScheduler(cx.after(TAINT_LAG))
            }
            CommandStage::AwaitingScheduler(until) if *until <= cx.now => {
                let nodes: BTreeSet<_> = self.command.nodes.iter().cloned().collect();
                for node in &nodes {
                    cx.outbox.call_api(ApiCall::ListPods { node: node.clone() });
                }
                self.stage = CommandStage::Listing(nodes);
            }
            CommandStage::Listing(awaited) if awaited.is_empty() => return self.on_pods_listed(cx),
            CommandStage::Launching
                if self.are_replacements_ready(&cx.cache)? && self.may_commit(cx)? =>
            {
                return Ok(self.surge(cx));
            }
            CommandStage::Surging(pods)
                if pods.iter().all(|pod| is_gone(&cx.cache, pod)) && self.may_commit(cx)? =>
            {
                return Ok(self.commit(cx));
            }
            _ => {}
        }
        Ok(CommandProgress::Wait)
    }

    pub fn on_api(&mut self, call: &ApiCall, result: &ApiResult) {
        match (call, result, &mut self.stage) {
            (ApiCall::ListPods { node }, _, CommandStage::Listing(awaited))
                if awaited.contains(node) =>
            {
                awaited.remove(node);
                let pod = |object: &Object| {
                    if let Object::Pod(pod) = object {
                        Some(pod.clone())
                    } else {
                        None
                    }
                };
                self.listed.extend(
                    result
                        .iter()
                        .map(|objects| (node.clone(), objects.iter().filter_map(pod).collect())),
                );
            }
            (ApiCall::Restart { workload, .. }, Err(error), CommandStage::Surging(pods))
                if pods.iter().any(|pod| pod.namespace == workload.namespace) =>
            {
                self.failure = Some(format!("{workload} cannot be restarted: {error}"));
            }
            _ => {}
        }
    }

    fn on_pods_listed(&mut self, cx: &mut Context) -> Result<CommandProgress, AbortReason> {
        let listed = std::mem::take(&mut self.listed);
        self.check_blockers(&Evaluator::new(&cx.cache, cx.now, false), |node| {
            listed.get(node).cloned().unwrap_or_default()
        })?;
        let is_indexed = |pod: &Arc<Pod>| {
            cx.cache
                .pod(&pod.namespace, &pod.name)
                .is_some_and(|known| known.uid == pod.uid && known.node_name == pod.node_name)
        };
        if listed.len() < self.candidates.len()
            || !listed
                .values()
                .flatten()
                .filter(|pod| pod.is_movable())
                .all(is_indexed)
        {
            // A read has failed or the watch is behind, so the pods are read again in a moment.
            self.stage = CommandStage::AwaitingScheduler(cx.after(TAINT_LAG));
            return Ok(CommandProgress::Wait);
        }
        self.launch(cx)
    }

    pub fn on_replanned(&mut self, cx: &mut Context, command: Command) -> CommandProgress {
        self.command = command;
        self.launch(cx).unwrap_or_else(CommandProgress::Abort)
    }

    /// Nominates the pods and creates the replacements, or asks for a new plan if the old one no
    /// longer holds.
    fn launch(&mut self, cx: &mut Context) -> Result<CommandProgress, AbortReason> {
        if let Some(pool) = self
            .candidates
            .first()
            .and_then(|candidate| cx.cache.pool(&candidate.pool))
            .filter(|pool| pool.replicas.is_some())
        {
            let nodes = static_pools::nodes_for(&cx.cache, pool, self.candidates.len())
                .map_err(AbortReason::Failed)?;
            if nodes.len() < self.candidates.len() {
                return Err(AbortReason::ClusterChanged(
                    "its pool cannot launch a replacement for each node".to_owned(),
                ));
            }
            self.command.plan.nodes = nodes;
        } else if let Some(problem) = self.revalidate(&cx.cache) {
            if self.command.reason == DisruptionReason::Empty || self.replans == REPLANS {
                return Err(AbortReason::ClusterChanged(problem));
            }
            self.replans += 1;
            self.stage = CommandStage::Replanning;
            return Ok(CommandProgress::Replan);
        }
        // A restart creates a pod of another shape, so a nomination for the old pod would only
        // block the room.
        let surging = self.surging(&cx.cache);
        let mut plan = self.command.plan.clone();
        let lists = plan.nodes.iter_mut().map(|node| &mut node.pods).chain(
            plan.placements
                .iter_mut()
                .map(|placement| &mut placement.pods),
        );
        for pods in lists {
            pods.retain(|pod| !surging.iter().any(|(lone, _)| lone == pod));
        }
        let targets = self.command.plan.placements.iter();
        self.unproven = targets
            .filter_map(|it| {
                cx.cache
                    .claim_and_node(&cx.cache.state_node_id(&it.state_node)?)
                    .0
            })
            .filter(|claim| is_booting(claim) || awaits_taint(claim))
            .map(|claim| claim.name.clone())
            .collect();
        node_claims::nominate(cx, &plan.placements);
        self.replacements =
            node_claims::create(cx, &plan.nodes, self.decision_reason(), Priority::Normal);
        for (name, node) in self.replacements.iter().zip(&self.command.plan.nodes) {
            // The replacement is also for the pods that a restart will bring.
            if !surging.is_empty() {
                let trial = Trial::annotation(&cx.cache, &node.pods, true);
                cx.cache.annotate(ObjectKey::claim(name), trial);
            }
            cx.outbox.event(
                ObjectKey::claim(name),
                "DisruptionLaunching",
                format!("Launching NodeClaim: {}", self.command.reason),
            );
            cx.outbox.event(
                ObjectKey::claim(name),
                "DisruptionWaitingReadiness",
                "Waiting on readiness to continue disruption",
            );
        }
        self.stage = CommandStage::Launching;
        self.limit = cx.after(LAUNCH_LIMIT);
        self.next_stage(cx)
    }

    /// Returns the candidates that nothing else has deleted meanwhile.
    pub fn remaining<'a>(
        &'a self,
        index: &'a Index,
    ) -> impl Iterator<Item = (&'a Candidate, &'a Arc<NodeClaim>)> {
        self.candidates.iter().filter_map(|candidate| {
            Some((
                candidate,
                index
                    .claim(&candidate.claim)
                    .filter(|claim| claim.deleted.is_none())?,
            ))
        })
    }

    fn decision_reason(&self) -> DecisionReason {
        self.candidates
            .first()
            .map(|candidate| candidate.decision_reason)
            .unwrap_or_default()
    }
}

/// Removes the disruption taint and condition, which gives a node back to kube-scheduler.
pub(super) fn release(cx: &mut Context, node: &str, claim: &str) {
    cx.drainer.cancel(&mut cx.cache, node);
    cx.cache.edit_claim_status(claim, |status| {
        status.conditions.remove(ConditionType::DisruptionReason)
    });
}

fn is_booting(claim: &NodeClaim) -> bool {
    !claim.status.conditions.is_true(ConditionType::Initialized)
}

fn is_gone(index: &Index, pod: &Pod) -> bool {
    index
        .pod(&pod.namespace, &pod.name)
        .is_none_or(|present| present.uid != pod.uid || !present.is_movable())
}
