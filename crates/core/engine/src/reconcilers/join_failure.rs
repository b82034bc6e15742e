//! Why a claim's node did not join.
//!
//! A claim that is late is looked at now and then, and once more when it is deleted. Its instance is not ended until
//! that last look is over. The record is stored before the claim says `JoinFailed`, so a controller that dies in
//! between only looks again.

mod announce;
mod backoff;
mod dossier;
mod keep;
mod ledger;
mod look;
mod record;

use std::collections::BTreeMap;

pub use announce::EVENT_REASONS;
pub use dossier::Dossier;
use joiner_diagnose_logs::{Diagnosis, Stage, UNKNOWN};
use joiner_model::cloud::{CloudCall, CloudReply};
use joiner_model::join::{JOIN_FAILED, JoinSettings, Texts};
use joiner_model::{ApiError, Kind, NodeClaim, ObjectKey, SignedDuration, Timestamp};
pub use record::{Group, Record, Shape, TALLY_DAYS, Tally};

use crate::cache::{Changes, Index, is_initialized};
use crate::context::Context;
use crate::interface::{CallId, Metric};
use crate::join_timeout::{Wait, is_windows};
use crate::names::{INITIALIZED, INSTANCE_TERMINATING, LAUNCHED, REGISTERED};
use crate::node_claims::give_up;
use crate::reconciler::Reconciler;
use crate::time::{later, seconds};

/// The longest that a deleted claim waits for its turn to be looked at.
const TURN_PATIENCE: SignedDuration = seconds(120);
const RECORD_PATIENCE: SignedDuration = seconds(15);

#[derive(Debug, Default)]
pub(crate) struct Verdicts {
    /// For each claim that is not initialized.
    cases: BTreeMap<String, Case>,
    settings: JoinSettings,
    looks: look::Looks,
    ledger: ledger::Ledger,
    streaks: backoff::Streaks,
}

#[derive(Debug, Default)]
struct Case {
    last_look: Option<Timestamp>,
    /// What it found, in case the next look finds less.
    earlier: Option<Diagnosis>,
    /// When it was first seen deleted.
    deleted: Option<Timestamp>,
    phase: Phase,
}

#[derive(Debug, Default)]
enum Phase {
    #[default]
    Open,
    Recording(Box<Conclusion>),
    Closed,
}

#[derive(Debug)]
struct Conclusion {
    record: Record,
    /// When it is announced even if it is not stored.
    until: Timestamp,
    /// The machine is given up before its time.
    early: bool,
    /// It is Joiner that ends the machine, and the machine still runs.
    worth_keeping: bool,
}

fn gauges(index: &Index) -> Vec<Metric> {
    let backed_off = index.classes().filter_map(|class| {
        let backoff = class.backoff().filter(|backoff| backoff.until.is_some())?;
        Some(Metric::gauge(
            "joiner_nodeclass_backed_off",
            &[("nodeclass", &class.name), ("cause", &backoff.cause)],
            1.0,
        ))
    });
    backed_off.chain([Metric::gauge("joiner_failed_machines_kept", &[], keep::kept(index) as f64)]).collect()
}

impl Reconciler for Verdicts {
    fn reconcile(&mut self, cx: &mut Context, changes: &Changes) {
        // A new timeout holds for the claims that are waiting already.
        let resettled = self.settings != cx.cache.settings().join;
        if resettled || !changes.classes.is_empty() {
            self.cases.keys().for_each(|name| cx.cache.requeue(&ObjectKey::claim(name)));
        }
        if resettled {
            self.settings = cx.cache.settings().join.clone();
            cx.cache.keys(Kind::NodeClass).iter().for_each(|class| self.streaks.review(cx, &class.name));
        }
        changes.classes.iter().for_each(|name| self.streaks.review(cx, name));
        for name in &changes.claims {
            let mut case = self.cases.remove(name);
            match cx.cache.claim(name).cloned() {
                Some(claim) if !claim.status.conditions.is_true(INITIALIZED) => {
                    let mut case = case.take().unwrap_or_default();
                    self.advance(cx, &claim, &mut case);
                    let holds = claim.deleted.is_some() && !matches!(case.phase, Phase::Closed);
                    self.cases.insert(name.clone(), case);
                    if holds {
                        cx.signals.awaiting_diagnosis.publish(name, true);
                        continue;
                    }
                }
                claim => {
                    self.looks.end(cx, name);
                    claim.into_iter().filter(|_| case.is_some()).for_each(|claim| self.joined(cx, &claim));
                }
            }
            cx.signals.awaiting_diagnosis.publish(name, false);
        }
        self.ledger.flush(cx);
    }

    fn next_wake(&self) -> Option<Timestamp> {
        self.ledger.next_wake()
    }

    fn gauges(&self, cx: &Context) -> Vec<Metric> {
        gauges(&cx.cache)
    }

    fn on_inquiry(&mut self, cx: &mut Context, id: CallId, answer: Result<Texts, ApiError>) {
        if !self.ledger.is_asking(id) {
            return self.looks.on_inquiry(cx, id, answer.unwrap_or_default());
        }
        self.ledger.on_answer(cx, answer);
        let recording = self.cases.iter().filter(|(_, case)| matches!(case.phase, Phase::Recording(_)));
        recording.for_each(|(name, _)| cx.cache.requeue(&ObjectKey::claim(name)));
    }

    fn on_cloud(&mut self, cx: &mut Context, call: CloudCall, reply: CloudReply) {
        self.looks.on_cloud(cx, call, reply);
    }
}

impl Verdicts {
    fn joined(&mut self, cx: &mut Context, claim: &NodeClaim) {
        cx.cache.edit_claim_status(&claim.name, |status| status.conditions.remove(JOIN_FAILED));
        self.ledger.joined(cx, Shape::of(claim));
        self.streaks.joined(cx, claim);
    }

    fn advance(&mut self, cx: &mut Context, claim: &NodeClaim, case: &mut Case) {
        let is_over = [JOIN_FAILED, INSTANCE_TERMINATING].iter().any(|kind| claim.status.conditions.is_true(kind));
        if is_over || (claim.deleted.is_some() && cx.cache.node_of(claim).is_some_and(|node| is_initialized(node))) {
            self.looks.end(cx, &claim.name);
            case.phase = Phase::Closed;
        }
        if matches!(case.phase, Phase::Open) {
            self.inquire(cx, claim, case);
        }
        if let Phase::Recording(conclusion) = &case.phase
            && (!self.ledger.awaits(&conclusion.record)
                || cx.timers.is_due(&ObjectKey::claim(&claim.name), conclusion.until))
        {
            self.close(cx, claim, conclusion);
            case.phase = Phase::Closed;
        }
    }

    fn inquire(&mut self, cx: &mut Context, claim: &NodeClaim, case: &mut Case) {
        let key = ObjectKey::claim(&claim.name);
        let wait = Wait::of(&cx.cache, claim);
        let deleted = claim.deleted.map(|_| *case.deleted.get_or_insert(cx.now));
        // A node that has registered is never given up, so its verdict cannot wait for that.
        let registered = claim.status.conditions.is_true(REGISTERED);
        let is_last = deleted.is_some() || (registered && cx.timers.is_due(&key, wait.end()));
        let under_way = self.looks.is_under_way(&claim.name);
        if !is_last && !under_way && !wait.next_look(case.last_look).is_some_and(|time| cx.timers.is_due(&key, time)) {
            return;
        }
        let passed_over =
            !under_way && deleted.is_some_and(|since| cx.timers.is_due(&key, later(since, TURN_PATIENCE)));
        let Some(mut dossier) =
            (if passed_over { Some(Dossier::default()) } else { self.looks.poll(cx, claim, is_last) })
        else {
            return;
        };
        let ended = deleted.unwrap_or(cx.now);
        let node = cx.cache.node_of(claim).cloned();
        dossier.add_claim(claim);
        node.iter().for_each(|node| dossier.add_node(node));
        dossier.facts.windows.get_or_insert(is_windows(&cx.cache, claim));
        dossier.facts.overdue = wait.late() <= ended;
        let diagnosis = better_of(dossier.diagnose(), case.earlier.take());
        let is_doomed = node.is_none() && diagnosis.is_hopeless();
        let runs = dossier.runs;
        let launched = claim.status.conditions.is_true(LAUNCHED);
        let may_end = cx.cache.settings().join.end_early && !cx.breaker.cache_is_stale();
        let early = !is_last && is_doomed && launched && may_end;
        if !is_last && !early {
            announce::so_far(cx, claim, &diagnosis);
            case.last_look = Some(cx.now);
            case.earlier = Some(diagnosis);
            return wait.next_look(case.last_look).into_iter().for_each(|time| cx.timers.requeue_at(key.clone(), time));
        }
        // Much looks wrong for a while in a boot that goes on to work.
        let has_failed = |stage| dossier.facts.overdue || is_doomed || (stage == Stage::Launch && !runs);
        if !diagnosis.causes.first().is_some_and(|first| has_failed(first.stage)) {
            case.phase = Phase::Closed;
            return;
        }
        let record = Record::new(cx.now, &cx.cluster_name, claim, &dossier, diagnosis);
        self.ledger.failed(cx, record.clone());
        // A launch that failed is tried anew at once.
        let until = if launched { cx.after(RECORD_PATIENCE) } else { cx.now };
        let worth_keeping = runs && node.is_none() && (early || wait.end() <= ended);
        case.phase = Phase::Recording(Box::new(Conclusion { record, until, early, worth_keeping }));
    }

    fn close(&mut self, cx: &mut Context, claim: &NodeClaim, conclusion: &Conclusion) {
        let Conclusion { record, early, worth_keeping, .. } = conclusion;
        let is_absent = cx.cache.node_of(claim).is_none();
        if is_absent && !claim.status.conditions.is_true(REGISTERED) {
            // First, so that the pods are not planned for the same class again.
            self.streaks.failed(cx, claim, &record.cause);
        }
        if *early && claim.deleted.is_none() && is_absent {
            give_up(cx, claim, "join_failed", &format!("its node cannot join, for cause {}", record.cause));
        }
        if let Some(instance) = record.instance.as_ref().filter(|_| *worth_keeping && is_absent) {
            keep::keep_if_room(cx, claim, instance);
        }
        announce::verdict(cx, claim, record);
    }
}

/// A source that failed this time must not turn a known cause into an unknown one.
fn better_of(new: Diagnosis, earlier: Option<Diagnosis>) -> Diagnosis {
    // These are what is said of a machine that shows no error.
    let is_vague =
        |diagnosis: &Diagnosis| diagnosis.causes.first().is_some_and(|it| [UNKNOWN, "W5"].contains(&&*it.id));
    let stands = |earlier: &Diagnosis| !earlier.causes.is_empty() && !is_vague(earlier) && earlier.stage >= new.stage;
    earlier.filter(|earlier| is_vague(&new) && stands(earlier)).unwrap_or(new)
}
