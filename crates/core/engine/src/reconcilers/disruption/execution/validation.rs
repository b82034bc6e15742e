//! Checking that a command which is being carried out is still safe, since the cluster changes
//! meanwhile.

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_model::{ConditionType, DisruptionReason, Node, ObjectKey, Pod};
use joiner_planner::consolidate::needs_room;

use super::super::blockers::ignores_pod_blockers;
use super::super::evaluator::Evaluator;
use super::{AbortReason, Execution, is_booting};
use crate::buffer_pods::is_buffer_pod;
use crate::cache::{Cache, Index, StateNodeId, awaits_taint, is_landing, is_ready};
use crate::context::Context;
use crate::solve::disruption::keep_pods;

impl Execution {
    /// Brings the plan's pods up to date. Returns why the plan is no longer legal, if that is so.
    pub fn revalidate(&mut self, index: &Index) -> Option<String> {
        let mut snapshot = index.snapshot_for(Vec::new());
        let plan = &mut self.command.plan;
        let real = self
            .command
            .nodes
            .iter()
            .flat_map(|node| index.pods_on(node))
            .filter(|pod| needs_room(&snapshot, pod));
        let buffered = plan
            .nodes
            .iter()
            .flat_map(|node| &node.pods)
            .filter(|pod| is_buffer_pod(pod));
        snapshot.pending = real.chain(buffered).cloned().collect();
        if self.command.reason == DisruptionReason::Empty
            && let Some(pod) = snapshot.pending.first()
        {
            return Some(format!("pod {} has come to it", pod.id()));
        }
        keep_pods(plan, &snapshot.pending);
        joiner_verify::check(&snapshot, plan)
            .first()
            .map(|fault| format!("its plan no longer holds: {fault}"))
    }

    pub fn are_replacements_ready(&self, cache: &Cache) -> Result<bool, AbortReason> {
        let index: &Index = cache;
        let mut awaited = self.replacements.iter().chain(&self.unproven);
        awaited.try_fold(true, |ready, name| {
            let claim = index.claim(name);
            if let Some(verdict) = claim
                .and_then(|claim| claim.status.conditions.get(ConditionType::PodsAccepted))
                .filter(|verdict| verdict.status == Some(false))
            {
                return Err(AbortReason::Failed(format!(
                    "its replacement {name} is of no use: {}",
                    verdict.message
                )));
            }
            let is_usable = |node: &Arc<Node>| {
                let is_open = !is_landing(node) && cache.is_stored(&ObjectKey::node(&node.name));
                is_ready(node)
                    && (is_open || !index.awaits_preemptor(&StateNodeId::Claim(name.clone())))
            };
            match claim.filter(|claim| claim.deleted.is_none()) {
                Some(claim) => Ok(ready
                    && !awaits_taint(claim)
                    && !is_booting(claim)
                    && index.node_of(claim).is_some_and(is_usable)),
                None => Err(AbortReason::Failed(format!(
                    "its replacement {name} did not come up"
                ))),
            }
        })
    }

    pub fn check_blockers(
        &self,
        evaluator: &Evaluator,
        pods_on: impl Fn(&str) -> Vec<Arc<Pod>>,
    ) -> Result<(), AbortReason> {
        for (candidate, claim) in self.remaining(evaluator.index) {
            let pods = if ignores_pod_blockers(self.command.reason, claim) {
                Vec::new()
            } else {
                pods_on(&candidate.node)
            };
            if let Some(blocker) = evaluator
                .index
                .node(&candidate.node)
                .and_then(|node| evaluator.lasting_blocker(claim, node, pods.iter()))
            {
                return Err(AbortReason::ClusterChanged(format!(
                    "{} stays, as {blocker}",
                    candidate.node
                )));
            }
        }
        Ok(())
    }

    /// Makes the last check before the candidates are deleted. The command waits if other nodes
    /// have filled the budget, or if a watch has fallen behind.
    pub fn may_commit(&self, cx: &Context) -> Result<bool, AbortReason> {
        if cx.breaker.cache_is_stale() {
            return Ok(false);
        }
        let evaluator = Evaluator::new(&cx.cache, cx.now, false);
        self.check_blockers(&evaluator, |node| cx.cache.pods_on(node).cloned().collect())?;
        let mut counts = BTreeMap::<_, u32>::new();
        for (candidate, _) in self.remaining(&cx.cache) {
            *counts.entry(&candidate.pool).or_default() += 1;
        }
        for (pool, count) in counts
            .into_iter()
            .filter_map(|(pool, count)| Some((cx.cache.pool(pool)?, count)))
        {
            let allowed = evaluator.allowed(pool, self.command.reason);
            if allowed.ceiling < count {
                return Err(AbortReason::ClusterChanged(allowed.why));
            }
            if allowed.unavailable + count > allowed.ceiling {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
