//! Recording Kubernetes events, log lines, decisions and metrics.

use std::time::Duration;

use joiner_model::ObjectKey;

use super::Outbox;
use crate::dry_run::SideEffect;
use crate::interface::{Action, Decision, KubeEvent, Metric};

/// Repeats of an event or a warning are dropped for this long.
const DEDUPE_TIMEOUT: Duration = Duration::from_mins(2);

impl Outbox {
    /// Returns whether this text has not been sent lately. If so, it counts as sent from now on.
    pub fn is_new_message(&mut self, text: String) -> bool {
        self.recent_messages.allows(text, self.now, DEDUPE_TIMEOUT)
    }

    pub fn event(&mut self, object: ObjectKey, reason: &'static str, message: impl Into<String>) {
        self.record_event(object, false, reason, message.into());
    }

    pub fn warning_event(
        &mut self,
        object: ObjectKey,
        reason: &'static str,
        message: impl Into<String>,
    ) {
        self.record_event(object, true, reason, message.into());
    }

    pub fn record_event(
        &mut self,
        object: ObjectKey,
        warning: bool,
        reason: &'static str,
        message: String,
    ) {
        if self.mode.allows(SideEffect::Event)
            && self.is_new_message(format!("{object} {reason} {message}"))
        {
            self.actions.push(Action::Record(KubeEvent {
                object,
                uid: String::new(),
                warning,
                reason,
                message,
            }));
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
        if self.mode.allows(SideEffect::RepeatedDecision)
            || self.is_new_message(decision.message.clone())
        {
            self.decide(decision);
        }
    }

    /// Records a counter's increment or a duration. [`joiner_model::metrics`] has a type for each
    /// metric.
    pub fn measure(&mut self, metric: Metric) {
        self.actions.push(Action::Measure(metric));
    }
}
