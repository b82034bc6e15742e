//! Saying what was found: on the claim, in an event and in a metric.

use joiner_diagnose_logs::{Confidence, Diagnosis, UNKNOWN};
use joiner_model::join::JOIN_FAILED;
use joiner_model::{NodeClaim, ObjectKey};

use super::Record;
use crate::context::Context;

/// The reasons of the events, which are no evidence themselves.
pub const EVENT_REASONS: [&str; 2] = ["JoinLate", JOIN_FAILED];

/// What is known of a claim that is still being waited for.
pub(super) fn so_far(cx: &mut Context, claim: &NodeClaim, diagnosis: &Diagnosis) {
    let Some((reason, message)) = wording(claim, diagnosis) else {
        return cx.cache.edit_claim_status(&claim.name, |status| status.conditions.remove(JOIN_FAILED));
    };
    if claim.status.conditions.get(JOIN_FAILED).is_none_or(|known| known.reason != reason) {
        cx.outbox.warning_event(ObjectKey::claim(&claim.name), EVENT_REASONS[0], &message);
    }
    cx.cache.set_claim_condition(&claim.name, JOIN_FAILED, None, (reason, &message));
}

pub(super) fn verdict(cx: &mut Context, claim: &NodeClaim, record: &Record) {
    let Some((reason, message)) = wording(claim, &record.diagnosis) else { return };
    cx.cache.set_claim_condition(&claim.name, JOIN_FAILED, Some(true), (reason, &message));
    cx.outbox.warning_event(ObjectKey::claim(&claim.name), JOIN_FAILED, message);
    let labels = [
        ("cause", record.cause.as_str()),
        ("stage", record.diagnosis.causes[0].stage.as_str()),
        ("nodepool", &record.node_pool),
        ("nodeclass", &record.shape.node_class),
    ];
    cx.outbox.count("joiner_join_failures_total", &labels);
}

/// A condition's reason and message.
fn wording<'a>(claim: &NodeClaim, diagnosis: &'a Diagnosis) -> Option<(&'a str, String)> {
    let (first, others) = diagnosis.causes.split_first()?;
    let mut message = format!("{}: {}.", first.id, first.title.trim_end_matches('.'));
    if first.confidence == Confidence::Possible && !others.is_empty() {
        let ids: Vec<_> = others.iter().map(|other| other.id.as_str()).collect();
        message += &format!(" It may also be {}.", ids.join(", "));
    }
    message.extend(first.evidence.first().map(|line| format!(" Evidence: {line}.")));
    message += &format!(" Fix: {}. See `joiner diagnose {}`", first.fix.trim_end_matches('.'), claim.name);
    Some((if first.id == UNKNOWN { "Unknown" } else { &first.id }, message))
}
