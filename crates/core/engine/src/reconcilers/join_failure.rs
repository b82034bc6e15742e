//! Finds out why a NodeClaim's Node did not join the cluster.
//!
//! Evidence about a late NodeClaim is gathered now and then, and once more when it is deleted. Its
//! instance is not terminated until that last attempt is over. A NodeClaim whose failure is certain
//! is deleted before its timeout. The record of a failure is stored before the NodeClaim says
//! `JoinFailed`, so a controller that dies in between only diagnoses it again.
//!
//! | File | Job |
//! |---|---|
//! | `gather`, `evidence` | Asking the cloud and the API server; putting their answers together |
//! | `announce` | The `JoinFailed` condition, events and metrics |
//! | `record`, `store` | The stored form of a failure; writing it to a ConfigMap |
//! | `backoff` | Pausing launches from an EC2NodeClass that keeps failing |
//! | `failing_types` | Leaving out one instance type that keeps failing |
//! | `keep` | Keeping a failed instance running for inspection |

mod announce;
mod backoff;
mod evidence;
mod failing_types;
mod gather;
mod keep;
mod record;
mod store;

use std::collections::BTreeMap;

pub use announce::EVENT_REASONS;
pub use evidence::JoinEvidence;
use joiner_diagnose_logs::{Diagnosis, Stage, UNKNOWN};
use joiner_model::ConditionType::{
    Initialized, InstanceTerminating, JoinFailed, Launched, Registered,
};
use joiner_model::join::{JoinSettings, Texts};
use joiner_model::metrics::{FailedMachinesKept, Gauge, Metric, NodeClassBackedOff};
use joiner_model::{ApiError, Kind, NodeClaim, ObjectKey, SignedDuration, Timestamp};
pub use record::{JoinFailureRecord, JoinTally, LaunchShape, TALLY_DAYS, TallyGroup};

use crate::cache::{Changes, is_initialized};
use crate::context::Context;
use crate::decision_reason::DecisionReason;
use crate::join_timeout::{JoinTimeout, is_windows};
use crate::node_claims::give_up;
use crate::reconciler::Reconciler;
use crate::time::{later, seconds};

/// A deleted NodeClaim waits at most this long for its turn to have evidence gathered.
const MAX_WAIT_FOR_TURN: SignedDuration = seconds(120);
/// A failure is announced after this long even if its record is not stored yet.
const MAX_WAIT_FOR_RECORD: SignedDuration = seconds(15);

/// Diagnoses the NodeClaims that are late to join.
#[derive(Debug, Default)]
pub(crate) struct JoinFailureReconciler {
    /// The diagnosis of each NodeClaim that is not initialized.
    by_claim: BTreeMap<String, ClaimDiagnosis>,
    settings: JoinSettings,
    gatherer: gather::EvidenceGatherer,
    store: store::JoinFailureStore,
    streaks: backoff::Streaks,
}

/// How far the diagnosis of one NodeClaim has come.
#[derive(Debug, Default)]
struct ClaimDiagnosis {
    /// When the last attempt to gather evidence ended.
    last_attempt: Option<Timestamp>,
    /// What that attempt found, in case the next one finds less.
    earlier: Option<Diagnosis>,
    /// When the NodeClaim was first seen deleted.
    deleted: Option<Timestamp>,
    phase: DiagnosisPhase,
}

/// The phases of a diagnosis.
#[derive(Debug, Default)]
enum DiagnosisPhase {
    /// The NodeClaim may still join, or evidence is still being gathered.
    #[default]
    Open,
    /// The join has failed, and the record of that is being stored.
    Recording(Box<Conclusion>),
    /// Nothing is left to do.
    Closed,
}

/// A failed join, and what is to be done once its record is stored.
#[derive(Debug)]
struct Conclusion {
    record: JoinFailureRecord,
    /// When the failure is announced even if the record is not stored.
    until: Timestamp,
    /// Whether the NodeClaim is deleted before its timeout.
    early: bool,
    /// Whether the instance still runs and it is Joiner that gave up on it, so that it may be kept
    /// for inspection.
    worth_keeping: bool,
}

impl Reconciler for JoinFailureReconciler {
    fn reconcile(&mut self, cx: &mut Context, changes: &Changes) {
        // A changed timeout also applies to the NodeClaims that are waiting already.
        let settings_changed = self.settings != cx.cache.settings().join;
        if settings_changed || !changes.classes.is_empty() {
            self.by_claim
                .keys()
                .for_each(|name| cx.cache.requeue(&ObjectKey::claim(name)));
        }
        if settings_changed {
            self.settings = cx.cache.settings().join.clone();
            cx.cache
                .keys(Kind::NodeClass)
                .iter()
                .for_each(|class| self.streaks.review(cx, &class.name));
        }
        changes
            .classes
            .iter()
            .for_each(|name| self.streaks.review(cx, name));
        for name in &changes.claims {
            let holds_instance = self.reconcile_claim(cx, name);
            cx.signals.awaiting_diagnosis.publish(name, holds_instance);
        }
        self.store.flush(cx);
    }

    fn next_wake(&self) -> Option<Timestamp> {
        self.store.next_wake()
    }

    fn gauges(&self, cx: &Context) -> Vec<Metric> {
        let mut gauges = Vec::new();
        for class in cx.cache.classes() {
            if let Some(backoff) = class.backoff().filter(|backoff| backoff.until.is_some()) {
                gauges.push(
                    NodeClassBackedOff {
                        nodeclass: &class.name,
                        cause: &backoff.cause,
                    }
                    .set_flag(true),
                );
            }
        }
        gauges.push(FailedMachinesKept.set(keep::kept(&cx.cache) as f64));
        gauges
    }
}

impl JoinFailureReconciler {
    /// Returns whether the NodeClaim is deleted and its instance is still needed for the diagnosis.
    fn reconcile_claim(&mut self, cx: &mut Context, name: &str) -> bool {
        let state = self.by_claim.remove(name);
        match cx.cache.claim(name).cloned() {
            Some(claim) if !claim.status.conditions.is_true(Initialized) => {
                let mut state = state.unwrap_or_default();
                self.advance(cx, &claim, &mut state);
                let holds_instance =
                    claim.deleted.is_some() && !matches!(state.phase, DiagnosisPhase::Closed);
                self.by_claim.insert(name.to_owned(), state);
                holds_instance
            }
            claim => {
                self.gatherer.end(cx, name);
                if let Some(claim) = claim
                    && state.is_some()
                {
                    self.joined(cx, &claim);
                }
                false
            }
        }
    }

    fn on_records_stored(&mut self, cx: &mut Context, reply: Result<Texts, ApiError>) {
        self.store.on_answer(cx, reply);
        for (name, state) in &self.by_claim {
            if matches!(state.phase, DiagnosisPhase::Recording(_)) {
                cx.cache.requeue(&ObjectKey::claim(name));
            }
        }
    }

    fn joined(&mut self, cx: &mut Context, claim: &NodeClaim) {
        cx.cache
            .edit_claim_status(&claim.name, |status| status.conditions.remove(JoinFailed));
        self.store.joined(cx, LaunchShape::of(claim));
        self.streaks.joined(cx, claim);
    }

    fn advance(&mut self, cx: &mut Context, claim: &NodeClaim, state: &mut ClaimDiagnosis) {
        let is_over = [JoinFailed, InstanceTerminating]
            .iter()
            .any(|kind| claim.status.conditions.is_true(kind));
        if is_over
            || (claim.deleted.is_some()
                && cx
                    .cache
                    .node_of(claim)
                    .is_some_and(|node| is_initialized(node)))
        {
            self.gatherer.end(cx, &claim.name);
            state.phase = DiagnosisPhase::Closed;
        }
        if matches!(state.phase, DiagnosisPhase::Open) {
            self.diagnose(cx, claim, state);
        }
        if let DiagnosisPhase::Recording(conclusion) = &state.phase
            && (!self.store.awaits(&conclusion.record)
                || cx
                    .timers
                    .is_due(&ObjectKey::claim(&claim.name), conclusion.until))
        {
            self.close(cx, claim, conclusion);
            state.phase = DiagnosisPhase::Closed;
        }
    }

    /// Gathers evidence if that is due, and concludes from it if this is the last chance or the
    /// failure is certain.
    fn diagnose(&mut self, cx: &mut Context, claim: &NodeClaim, state: &mut ClaimDiagnosis) {
        let key = ObjectKey::claim(&claim.name);
        let timeout = JoinTimeout::of(&cx.cache, claim);
        let deleted = claim.deleted.map(|_| *state.deleted.get_or_insert(cx.now));
        // A registered NodeClaim is never deleted for being late, so its diagnosis cannot wait for
        // a deletion.
        let registered = claim.status.conditions.is_true(Registered);
        let is_last = deleted.is_some() || (registered && cx.timers.is_due(&key, timeout.end()));
        let under_way = self.gatherer.is_under_way(&claim.name);
        if !is_last
            && !under_way
            && !timeout
                .next_diagnosis(state.last_attempt)
                .is_some_and(|time| cx.timers.is_due(&key, time))
        {
            return;
        }
        let gave_up_waiting = !under_way
            && deleted.is_some_and(|since| cx.timers.is_due(&key, later(since, MAX_WAIT_FOR_TURN)));
        let evidence = if gave_up_waiting {
            Some(JoinEvidence::default())
        } else {
            self.gatherer.poll(cx, claim, is_last)
        };
        let Some(mut evidence) = evidence else { return };
        let ended = deleted.unwrap_or(cx.now);
        let node = cx.cache.node_of(claim).cloned();
        evidence.add_claim(claim);
        if let Some(node) = &node {
            evidence.add_node(node);
        }
        evidence
            .facts
            .windows
            .get_or_insert(is_windows(&cx.cache, claim));
        evidence.facts.overdue = timeout.late() <= ended;
        let diagnosis = better_of(evidence.diagnose(), state.earlier.take());
        let is_doomed = node.is_none() && diagnosis.is_certainly_fatal();
        let runs = evidence.runs;
        let launched = claim.status.conditions.is_true(Launched);
        let may_end = cx.cache.settings().join.end_early && !cx.breaker.cache_is_stale();
        let early = !is_last && is_doomed && launched && may_end;
        if !is_last && !early {
            announce::late(cx, claim, &diagnosis);
            state.last_attempt = Some(cx.now);
            state.earlier = Some(diagnosis);
            if let Some(time) = timeout.next_diagnosis(state.last_attempt) {
                cx.timers.requeue_at(key, time);
            }
            return;
        }
        // Much looks wrong for a while in a boot that goes on to work, so an early deletion alone
        // is no failure.
        let has_failed =
            |stage| evidence.facts.overdue || is_doomed || (stage == Stage::Launch && !runs);
        if !diagnosis
            .causes
            .first()
            .is_some_and(|first| has_failed(first.stage))
        {
            state.phase = DiagnosisPhase::Closed;
            return;
        }
        let record = JoinFailureRecord::new(cx.now, &cx.cluster_name, claim, &evidence, diagnosis);
        self.store.failed(cx, record.clone());
        // The record of a failed launch is not waited for, so that the launch is tried again at
        // once.
        let until = if launched {
            cx.after(MAX_WAIT_FOR_RECORD)
        } else {
            cx.now
        };
        let worth_keeping = runs && node.is_none() && (early || timeout.end() <= ended);
        state.phase = DiagnosisPhase::Recording(Box::new(Conclusion {
            record,
            until,
            early,
            worth_keeping,
        }));
    }

    fn close(&mut self, cx: &mut Context, claim: &NodeClaim, conclusion: &Conclusion) {
        let Conclusion {
            record,
            early,
            worth_keeping,
            ..
        } = conclusion;
        let is_absent = cx.cache.node_of(claim).is_none();
        if is_absent && !claim.status.conditions.is_true(Registered) {
            // The back-off comes first, so that the pods are not planned for the same class again.
            self.streaks.failed(cx, claim, &record.cause);
        }
        if *early && claim.deleted.is_none() && is_absent {
            give_up(
                cx,
                claim,
                DecisionReason::JoinFailed,
                &format!("its node cannot join, for cause {}", record.cause),
            );
        }
        if let Some(instance) = &record.instance
            && *worth_keeping
            && is_absent
        {
            keep::keep_if_room(cx, claim, instance);
        }
        announce::failed(cx, claim, record);
    }
}

/// Picks a diagnosis. A source that failed this time must not turn a known cause into an unknown
/// one.
fn better_of(new: Diagnosis, earlier: Option<Diagnosis>) -> Diagnosis {
    // These two causes are reported for an instance that shows no error.
    let is_vague = |diagnosis: &Diagnosis| {
        diagnosis
            .causes
            .first()
            .is_some_and(|it| [UNKNOWN, "W5"].contains(&&*it.id))
    };
    let stands = |earlier: &Diagnosis| {
        !earlier.causes.is_empty() && !is_vague(earlier) && earlier.stage >= new.stage
    };
    earlier
        .filter(|earlier| is_vague(&new) && stands(earlier))
        .unwrap_or(new)
}
