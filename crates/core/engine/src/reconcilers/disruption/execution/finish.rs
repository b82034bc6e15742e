//! The two ends of a command: deleting its candidates, or calling it off.

use joiner_model::metrics::{
    Counter, VoluntaryDisruptionDecisions, VoluntaryDisruptionQueueFailures,
};
use joiner_model::{ConsolidationPolicy, DisruptionReason, SignedDuration};

use super::super::report::{describe, list_names};
use super::{CommandProgress, CommandStage, Execution, release};
use crate::context::Context;
use crate::decision_reason::DecisionReason;
use crate::futile_launches;
use crate::interface::Decision;
use crate::node_claims;
use crate::time::seconds;

/// After this long, a slow drain no longer keeps the next consolidation waiting.
const DRAIN_WAIT: SignedDuration = seconds(5 * 60);

impl Execution {
    /// Deletes the candidates, which drains them.
    pub(super) fn commit(&mut self, cx: &mut Context) -> CommandProgress {
        let decision = Decision {
            launched: self.replacements.clone(),
            ..describe(&cx.cache, &self.command, &self.candidates)
        };
        let going: Vec<_> = self
            .remaining(&cx.cache)
            .map(|(candidate, _)| candidate.clone())
            .collect();
        let pods = going
            .iter()
            .flat_map(|candidate| cx.cache.pods_on(&candidate.node))
            .filter(|pod| pod.is_movable())
            .cloned()
            .collect();
        for candidate in &going {
            let pool = cx.cache.pool(&candidate.pool);
            if self.command.reason == DisruptionReason::Underutilized
                && pool.is_some_and(|pool| pool.disruption.policy == ConsolidationPolicy::Balanced)
            {
                candidate.record_event(
                    cx,
                    "ConsolidationApproved",
                    &format!("Consolidation approved: {}", decision.message),
                );
            }
            candidate.record_event(
                cx,
                "DisruptionTerminating",
                &format!("Disrupting Node: {}", self.command.reason),
            );
            node_claims::terminate(cx, &candidate.claim, candidate.decision_reason, None);
        }
        let kind = if self.replacements.is_empty() {
            "delete"
        } else {
            "replace"
        };
        let decisions = VoluntaryDisruptionDecisions {
            decision: kind,
            reason: self.decision_reason().as_str(),
            consolidation_type: self.consolidation_type(),
        };
        cx.outbox.measure(decisions.increment());
        cx.outbox.decide(decision);
        self.stage = CommandStage::Draining;
        self.limit = cx.after(DRAIN_WAIT);
        CommandProgress::Committed(pods)
    }

    /// Calls the command off. A replacement stays only if other pods have come to it.
    pub fn abort(&self, cx: &mut Context, why: &str) {
        for candidate in self
            .remaining(&cx.cache)
            .map(|(candidate, _)| candidate.clone())
            .collect::<Vec<_>>()
        {
            release(cx, &candidate.node, &candidate.claim);
            let is_drift = self.command.reason == DisruptionReason::Drifted;
            let event = if is_drift {
                "DisruptionBlocked"
            } else {
                "ConsolidationRejected"
            };
            candidate.record_event(cx, event, &format!("Disruption was called off: {why}"));
        }
        for name in &self.replacements {
            if let Some(claim) = cx.cache.claim(name).cloned() {
                futile_launches::remove_replacement(cx, &claim);
            }
        }
        let failures = VoluntaryDisruptionQueueFailures {
            reason: self.decision_reason().as_str(),
            consolidation_type: self.consolidation_type(),
        };
        cx.outbox.measure(failures.increment());
        let message = format!("keep {} after all: {why}", list_names(&self.command.nodes));
        cx.outbox.decide(Decision {
            reason: DecisionReason::Undone,
            message,
            ..Decision::default()
        });
    }

    fn consolidation_type(&self) -> &'static str {
        match (
            self.command.reason,
            self.candidates.len() + self.command.later.len(),
        ) {
            (DisruptionReason::Empty, _) => "empty",
            (DisruptionReason::Drifted, _) => "",
            (DisruptionReason::Underutilized, 1) => "single",
            (DisruptionReason::Underutilized, _) => "multi",
        }
    }
}
