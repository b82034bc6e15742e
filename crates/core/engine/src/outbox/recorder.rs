//! Recording Kubernetes events, log lines, decisions and metrics.

use joiner_model::{ObjectKey, SignedDuration, Timestamp};
use rustc_hash::FxHashMap;

use super::Outbox;
use crate::dry_run::SideEffect;
use crate::interface::{Action, Decision, KubeEvent, Metric, MetricValue};
use crate::time::{later, seconds};

/// Repeats of an event or a warning are dropped for this long.
const DEDUPE_TIMEOUT: SignedDuration = seconds(120);

/// Remembers which messages have been sent lately.
#[derive(Debug, Default)]
pub(super) struct Deduplicator {
    muted_until: FxHashMap<String, Timestamp>,
    last_pruned: Timestamp,
}

impl Deduplicator {
    fn is_new(&mut self, text: String, now: Timestamp) -> bool {
        if later(self.last_pruned, DEDUPE_TIMEOUT) <= now {
            self.muted_until.retain(|_, until| *until > now);
            self.last_pruned = now;
        }
        let is_new = self.muted_until.get(&text).is_none_or(|until| *until <= now);
        if is_new {
            self.muted_until.insert(text, later(now, DEDUPE_TIMEOUT));
        }
        is_new
    }
}

impl Outbox {
    /// Returns whether this text has not been sent lately. If so, it counts as sent from now on.
    pub fn is_new_message(&mut self, text: String) -> bool {
        self.deduplicator.is_new(text, self.now)
    }

    pub fn event(&mut self, object: ObjectKey, reason: &'static str, message: impl Into<String>) {
        self.record_event(object, false, reason, message.into());
    }

    pub fn warning_event(&mut self, object: ObjectKey, reason: &'static str, message: impl Into<String>) {
        self.record_event(object, true, reason, message.into());
    }

    pub fn record_event(&mut self, object: ObjectKey, warning: bool, reason: &'static str, message: String) {
        if self.mode.allows(SideEffect::Event) && self.is_new_message(format!("{object} {reason} {message}")) {
            self.actions.push(Action::Record(KubeEvent { object, uid: String::new(), warning, reason, message }));
        }
    }

    /// Writes a warning to the controller's log.
    pub fn warn(&mut self, message: String) {
        if self.is_new_message(message.clone()) {
            self.actions.push(Action::Warn(message));
        }
    }

    pub fn decide(&mut self, decision: Decision) {
        self.actions.push(Action::Decided(decision));
    }

    /// Reports a decision that would be reached again for as long as nothing acts on it.
    pub fn decide_recurring(&mut self, decision: Decision) {
        if self.mode.allows(SideEffect::RepeatedDecision) || self.is_new_message(decision.message.clone()) {
            self.decide(decision);
        }
    }

    pub fn measure(&mut self, name: &'static str, labels: &[(&'static str, &str)], value: MetricValue) {
        self.actions.push(Action::Measure(Metric::new(name, labels, value)));
    }

    /// Adds one to a counter.
    pub fn count(&mut self, name: &'static str, labels: &[(&'static str, &str)]) {
        self.measure(name, labels, MetricValue::Count(1));
    }

    /// Observes the time from `start` until now in a histogram.
    pub fn time_since(&mut self, name: &'static str, labels: &[(&'static str, &str)], start: Timestamp) {
        self.measure(name, labels, MetricValue::Seconds(self.now.duration_since(start).as_secs_f64().max(0.0)));
    }
}
