//! Reports a diagnosis in the NodeClaim's `JoinFailed` condition, in an event and in a metric.

use joiner_diagnose_logs::{Confidence, Diagnosis, UNKNOWN};
use joiner_model::ConditionType::JoinFailed;
use joiner_model::metrics::{Counter, JoinFailures};
use joiner_model::{NodeClaim, ObjectKey};

use super::JoinFailureRecord;
use crate::context::Context;

/// The reasons of the events that this file records. Such events must not be taken as evidence.
pub const EVENT_REASONS: [&str; 2] = [LATE_EVENT, FAILED_EVENT];
const LATE_EVENT: &str = "JoinLate";
const FAILED_EVENT: &str = JoinFailed.as_str();

/// Reports what is known so far about a NodeClaim that may still join.
pub(super) fn late(cx: &mut Context, claim: &NodeClaim, diagnosis: &Diagnosis) {
    let Some((reason, message)) = wording(claim, diagnosis) else {
        return cx
            .cache
            .edit_claim_status(&claim.name, |status| status.conditions.remove(JoinFailed));
    };
    if claim
        .status
        .conditions
        .get(JoinFailed)
        .is_none_or(|known| known.reason != reason)
    {
        cx.outbox
            .warning_event(ObjectKey::claim(&claim.name), LATE_EVENT, &message);
    }
    cx.cache
        .set_claim_condition(&claim.name, JoinFailed, None, (reason, &message));
}

/// Reports that a join has failed.
pub(super) fn failed(cx: &mut Context, claim: &NodeClaim, record: &JoinFailureRecord) {
    let Some((reason, message)) = wording(claim, &record.diagnosis) else {
        return;
    };
    cx.cache
        .set_claim_condition(&claim.name, JoinFailed, Some(true), (reason, &message));
    cx.outbox
        .warning_event(ObjectKey::claim(&claim.name), FAILED_EVENT, message);
    let failures = JoinFailures {
        cause: &record.cause,
        stage: record.diagnosis.causes[0].stage.as_str(),
        nodepool: &record.node_pool,
        nodeclass: &record.shape.node_class,
    };
    cx.outbox.measure(failures.increment());
}

/// Returns the reason and message for the condition, or `None` if the diagnosis has no cause.
fn wording<'a>(claim: &NodeClaim, diagnosis: &'a Diagnosis) -> Option<(&'a str, String)> {
    let (first, others) = diagnosis.causes.split_first()?;
    let mut message = format!("{}: {}.", first.id, first.title.trim_end_matches('.'));
    if first.confidence == Confidence::Possible && !others.is_empty() {
        let ids: Vec<_> = others.iter().map(|other| other.id.as_str()).collect();
        message += &format!(" It may also be {}.", ids.join(", "));
    }
    message.extend(
        first
            .evidence
            .first()
            .map(|line| format!(" Evidence: {line}.")),
    );
    message += &format!(
        " Fix: {}. See `joiner diagnose {}`",
        first.fix.trim_end_matches('.'),
        claim.name
    );
    Some((
        if first.id == UNKNOWN {
            "Unknown"
        } else {
            &first.id
        },
        message,
    ))
}
