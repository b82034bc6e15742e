//! Acts on the outcome of a launch, and marks the offerings that failed as unavailable.
//!
//! A NodeClaim that got no instance goes on with the offerings that it has left. If it has none, it
//! is deleted and its pods are planned again at once. Any other error is retried with backoff.

use std::collections::BTreeSet;
use std::sync::Arc;

use joiner_model::cloud::{CloudError, ErrorKind, Instance, Launch, LaunchOutcome, LaunchResult};
use joiner_model::metrics::{Counter, InstanceLaunchFailures};
use joiner_model::{
    ConditionType, Kind, NodeClaim, ObjectKey, SignedDuration, UnavailableOffering,
};

use super::fleet::{Member, instance_in_slot};
use super::launch::strictest_claim;
use super::state::{LifecycleEvent, State};
use super::{NodeClaimLifecycle, set_progress};
use crate::context::Context;
use crate::decision_reason::DecisionReason;
use crate::node_claims;
use crate::signals::InsufficientCapacity;
use crate::time::{later, seconds};

/// An offering that had no capacity stays unavailable for this long, as in Karpenter.
const UNAVAILABLE_OFFERING_TTL: SignedDuration = seconds(3 * 60);
/// An instance type that EC2 refused for a class stays unavailable for this long.
const REFUSED_TYPE_TTL: SignedDuration = seconds(30 * 60);
/// A denial that let no type through may be about the whole class, and mended at any moment.
const DENIED_TYPE_TTL: SignedDuration = seconds(10 * 60);
/// This paces a NodeClaim that finds one offering after another unavailable.
const NEXT_OFFERING_DELAY: SignedDuration = seconds(1);

impl NodeClaimLifecycle {
    pub(super) fn on_launch_reply(
        &mut self,
        cx: &mut Context,
        members: Vec<Member>,
        launch: Arc<Launch>,
        reply: Result<LaunchResult, CloudError>,
    ) {
        let LaunchResult { outcome, waited } = match reply {
            Ok(result) => result,
            Err(error) => {
                for Member { claim, .. } in &members {
                    let tracker = self.tracker(cx.now, claim);
                    let lost = LifecycleEvent::ReplyLost(launch.clone());
                    tracker.state.apply(lost, cx.now);
                    tracker.on_call_failed(cx, claim, &error);
                }
                return;
            }
        };
        for member in &members {
            let tracker = self.tracker(cx.now, &member.claim);
            tracker.launch_deadline = later(tracker.launch_deadline, waited);
        }
        match outcome {
            LaunchOutcome::Launched {
                instances,
                unavailable_offerings,
            } => {
                let is_explained = !unavailable_offerings.is_empty();
                mark_unavailable(cx, unavailable_offerings, None);
                self.hand_out(cx, members, &instances, is_explained);
            }
            LaunchOutcome::NoCapacity {
                mut unavailable_offerings,
                error,
                token_spent,
            } => {
                // Unless something that was asked for is marked, the same would be asked again.
                if !covers_any(&unavailable_offerings, &launch) {
                    unavailable_offerings.extend(all_offerings(&launch));
                }
                let was_refused =
                    (unavailable_offerings.iter()).any(|mark| mark.as_unusable_type().is_some());
                mark_unavailable(cx, unavailable_offerings, Some(&error));
                self.on_no_capacity(cx, members, &error, token_spent, was_refused);
            }
            LaunchOutcome::Refused { error, token_spent } => {
                if token_spent {
                    self.replace_tokens(cx, &members);
                }
                self.retry_later(cx, &members, &error);
            }
            LaunchOutcome::Unknown { error, sent } => {
                let repeat = Arc::new(Launch {
                    sent_before: sent,
                    ..Arc::unwrap_or_clone(launch)
                });
                for member in &members {
                    let lost = LifecycleEvent::ReplyLost(repeat.clone());
                    self.tracker(cx.now, &member.claim)
                        .state
                        .apply(lost, cx.now);
                }
                self.retry_later(cx, &members, &error);
            }
            LaunchOutcome::TokenMismatch => {
                for member in &members {
                    let tracker = self.tracker(cx.now, &member.claim);
                    tracker.state.apply(LifecycleEvent::TokenMismatch, cx.now);
                }
            }
        }
    }

    /// Gives each NodeClaim the instance in its slot. Those that are left over form a new fleet,
    /// which waits a moment unless a shortage explains why they got none.
    fn hand_out(
        &mut self,
        cx: &mut Context,
        members: Vec<Member>,
        instances: &[Instance],
        is_explained: bool,
    ) {
        let mut left_over = Vec::new();
        for member in members {
            let slot = member.attempt.as_ref().map_or(0, |attempt| attempt.slot);
            let tracker = self.tracker(cx.now, &member.claim);
            if let Some(instance) = instance_in_slot(cx, instances, slot) {
                tracker.on_instance_found(cx, &member.claim, instance);
                continue;
            }
            if !is_explained {
                tracker.calls.back_off(cx);
            }
            left_over.push(member);
        }
        self.replace_tokens(cx, &left_over);
    }

    /// A refusal of instance types is always followed by a pause, in case EC2 refuses every type.
    fn on_no_capacity(
        &mut self,
        cx: &mut Context,
        members: Vec<Member>,
        error: &CloudError,
        token_spent: bool,
        was_refused: bool,
    ) {
        let has_more = strictest_claim(cx, &members)
            .is_some_and(|claim| !cx.cache.launch_candidates(&claim, true).is_empty());
        let mut need_token = Vec::new();
        for member in members {
            let claim = &member.claim;
            let tracker = self.tracker(cx.now, claim);
            let event = if token_spent {
                LifecycleEvent::TokenSpent
            } else {
                LifecycleEvent::NoCapacity
            };
            tracker.state.apply(event, cx.now);
            report_failure(cx, claim, error);
            if !has_more && !was_refused {
                delete_for_insufficient_capacity(cx, &claim.name, &error.to_string());
                continue;
            }
            if was_refused || tracker.calls.failures > 0 {
                tracker.calls.not_before = cx.after(NEXT_OFFERING_DELAY);
            }
            tracker.calls.failures = 1;
            // The next launch has other parameters, which EC2 may not accept with the old token.
            if tracker.state == State::Launching {
                need_token.push(member);
            }
        }
        self.replace_tokens(cx, &need_token);
    }

    fn retry_later(&mut self, cx: &mut Context, members: &[Member], error: &CloudError) {
        for Member { claim, .. } in members {
            self.tracker(cx.now, claim).calls.back_off(cx);
            cx.outbox.warn(format!(
                "cannot launch for pool {}: {error}",
                claim.pool().unwrap_or_default()
            ));
            report_failure(cx, claim, error);
        }
    }
}

pub(super) fn delete_for_insufficient_capacity(cx: &mut Context, name: &str, why: &str) {
    let message = format!("NodeClaim {name} event: {why}");
    cx.outbox
        .warning_event(ObjectKey::claim(name), "InsufficientCapacityError", message);
    node_claims::terminate(cx, name, DecisionReason::InsufficientCapacity, None);
    cx.signals
        .insufficient_capacity
        .publish(InsufficientCapacity);
}

/// `error` is why nothing was launched, if nothing was.
fn mark_unavailable(cx: &mut Context, marks: Vec<UnavailableOffering>, error: Option<&CloudError>) {
    let refused_for = match error.map(|error| error.kind) {
        Some(ErrorKind::Denied) => DENIED_TYPE_TTL,
        _ => REFUSED_TYPE_TTL,
    };
    let refused = marks.iter().filter_map(|mark| mark.as_unusable_type());
    if let Some((class, _)) = refused.clone().next() {
        let types: BTreeSet<_> = refused.map(|(_, name)| name).collect();
        let message = format!(
            "EC2 refuses to launch {} with this class, so other types are used for \
             {refused_for:#}{}",
            Vec::from_iter(types).join(", "),
            error.map(|error| format!(": {error}")).unwrap_or_default()
        );
        let key = ObjectKey::global(Kind::NodeClass, class);
        cx.outbox
            .warning_event(key, "InstanceTypeUnusable", message);
    }
    for mark in marks {
        let lasts = match mark.as_unusable_type() {
            Some(_) => refused_for,
            None => UNAVAILABLE_OFFERING_TTL,
        };
        let until = cx.after(lasts);
        cx.cache.mark_unavailable(mark, until);
    }
}

fn covers_any(marks: &[UnavailableOffering], launch: &Launch) -> bool {
    launch.candidates.iter().any(|candidate| {
        candidate.offerings.iter().any(|offering| {
            (marks.iter())
                .any(|mark| mark.covers(&launch.class.name, &candidate.instance_type, offering))
        })
    })
}

fn all_offerings(launch: &Launch) -> impl Iterator<Item = UnavailableOffering> {
    launch.candidates.iter().flat_map(|candidate| {
        (candidate.offerings.iter()).map(|offering| UnavailableOffering {
            instance_type: Some(candidate.instance_type.clone()),
            zone: Some(offering.zone.clone()),
            capacity_type: Some(offering.capacity_type),
            ..UnavailableOffering::default()
        })
    })
}

fn report_failure(cx: &mut Context, claim: &NodeClaim, error: &CloudError) {
    let failure = InstanceLaunchFailures {
        reason: &error.code,
        nodepool: claim.pool().unwrap_or_default(),
    };
    cx.outbox.measure(failure.increment());
    let message = error.to_string();
    let why = ("LaunchFailed", message.as_str());
    set_progress(cx, claim, ConditionType::Launched, None, why);
}
