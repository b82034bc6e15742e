//! Launches exactly one instance for a NodeClaim, and marks the offerings that had no capacity as
//! unavailable.
//!
//! The client token is stored on the NodeClaim before any call uses it. It is replaced only when
//! the cloud says that it launched nothing, or when lookups have found nothing for as long as a new
//! instance can stay unseen.
//!
//! After an insufficient capacity error, each unavailable offering is left out of plans for three
//! minutes. If nothing was launched, the NodeClaim is deleted and its pods are planned again at
//! once.

use std::sync::Arc;

use joiner_model::annotations::LAUNCH_ATTEMPT;
use joiner_model::cloud::{CloudError, Instance, Launch, LaunchOutcome, LaunchResult, request};
use joiner_model::metrics::{Counter, InstanceLaunchFailures};
use joiner_model::{
    ConditionType, MetaPatch, NodeClaim, ObjectKey, Patch, SignedDuration, UnavailableOffering,
};

use super::state::LifecycleEvent;
use super::{Tracker, launched, set_progress};
use crate::context::Context;
use crate::decision_reason::DecisionReason;
use crate::node_claims::{self, give_up};
use crate::outbox::Priority;
use crate::signals::{CatalogState, InsufficientCapacity};
use crate::time::{later, seconds};

/// An offering that had no capacity stays unavailable for this long, as in Karpenter.
const UNAVAILABLE_OFFERING_TTL: SignedDuration = seconds(3 * 60);
/// While only lookups can settle an ambiguous launch, one is made this often.
const LOOKUP_INTERVAL: SignedDuration = seconds(5);

fn client_token(claim: &NodeClaim) -> Option<&str> {
    LAUNCH_ATTEMPT
        .read(&claim.annotations)
        .filter(|token| !token.is_empty())
}

impl Tracker {
    /// Takes the next step for a NodeClaim that has no provider id.
    pub(super) fn launch(&mut self, cx: &mut Context, claim: &Arc<NodeClaim>) {
        self.state.apply(LifecycleEvent::HasNoInstance, cx.now);
        let key = ObjectKey::claim(&claim.name);
        if self.calls.in_flight {
            return;
        }
        if *cx.signals.catalog.get() == CatalogState::Loading {
            return cx.timers.requeue_at(key, cx.after(seconds(1)));
        }
        if cx.timers.is_due(&key, self.launch_deadline) {
            return give_up(
                cx,
                claim,
                DecisionReason::LaunchTimeout,
                "it was not launched within 5 minutes",
            );
        }
        if claim.partly_read && client_token(claim).is_none() {
            let message = "Not launched, as the NodeClaim could be read only in part";
            return cx.outbox.warning_event(key, "PartlyRead", message);
        }
        if !self.calls.is_ready(cx, claim) {
            return;
        }
        let ambiguous = self.state.ambiguous_launch();
        let token = if ambiguous.is_some_and(|launch| launch.token_is_lost) {
            None
        } else {
            client_token(claim)
        };
        // The same token is safe to use after one lookup. A new token must wait until no instance
        // can still show.
        if let Some(launch) = ambiguous
            && (launch.last_lookup.is_none() || (token.is_none() && !launch.launched_nothing()))
        {
            return self.find_instance(cx, claim);
        }
        let Some(token) = token else {
            return self.replace_token(cx, claim);
        };
        let repeated = ambiguous.and_then(|launch| launch.request.clone());
        let Some(launch) = repeated.or_else(|| prepare_launch(cx, claim, token)) else {
            return;
        };
        self.state
            .apply(LifecycleEvent::LaunchSent(launch.clone()), cx.now);
        self.call(
            cx,
            claim,
            request::launch(launch.clone()),
            move |tracker, cx, claim, reply| {
                tracker.on_launch_reply(cx, claim, launch, reply);
            },
        );
    }

    /// Stores a new client token. The caller must know that the old one launched nothing.
    fn replace_token(&mut self, cx: &mut Context, claim: &NodeClaim) {
        self.state.apply(LifecycleEvent::TokenSpent, cx.now);
        let patch = MetaPatch::default().annotate(
            LAUNCH_ATTEMPT.key,
            Some(&node_claims::new_launch_attempt(cx)),
        );
        cx.cache.patch(
            ObjectKey::claim(&claim.name),
            Patch::Meta(patch),
            Priority::Normal,
        );
    }

    fn on_launch_reply(
        &mut self,
        cx: &mut Context,
        claim: &NodeClaim,
        launch: Arc<Launch>,
        reply: Result<LaunchResult, CloudError>,
    ) {
        let LaunchResult { outcome, waited } = match reply {
            Ok(result) => result,
            Err(error) => {
                self.state.apply(LifecycleEvent::ReplyLost(launch), cx.now);
                return self.on_call_failed(cx, claim, &error);
            }
        };
        self.launch_deadline = later(self.launch_deadline, waited);
        match outcome {
            LaunchOutcome::Launched {
                instance,
                unavailable_offerings,
            } => {
                mark_unavailable(cx, unavailable_offerings);
                self.on_instance_found(cx, claim, *instance);
            }
            LaunchOutcome::NoCapacity {
                mut unavailable_offerings,
                error,
                token_spent,
            } => {
                self.state.apply(
                    if token_spent {
                        LifecycleEvent::TokenSpent
                    } else {
                        LifecycleEvent::NoCapacity
                    },
                    cx.now,
                );
                // If nothing were marked unavailable, the next plan would ask for the same
                // offerings again.
                if unavailable_offerings.is_empty() {
                    unavailable_offerings = all_offerings(&launch);
                }
                mark_unavailable(cx, unavailable_offerings);
                count_failure(cx, claim, &error);
                set_progress(
                    cx,
                    claim,
                    ConditionType::Launched,
                    None,
                    ("LaunchFailed", &error.to_string()),
                );
                delete_for_insufficient_capacity(cx, claim, &error.to_string());
            }
            LaunchOutcome::Refused { error, token_spent } => {
                if token_spent {
                    self.replace_token(cx, claim);
                }
                self.retry_later(cx, claim, &error);
            }
            LaunchOutcome::Unknown { error, sent } => {
                let repeat = Launch {
                    sent_before: sent,
                    ..Arc::unwrap_or_clone(launch)
                };
                self.state
                    .apply(LifecycleEvent::ReplyLost(Arc::new(repeat)), cx.now);
                self.retry_later(cx, claim, &error);
            }
            LaunchOutcome::TokenMismatch => self.state.apply(LifecycleEvent::TokenMismatch, cx.now),
        }
    }

    fn retry_later(&mut self, cx: &mut Context, claim: &NodeClaim, error: &CloudError) {
        self.calls.back_off(cx);
        count_failure(cx, claim, error);
        cx.outbox.warn(format!(
            "cannot launch for pool {}: {error}",
            claim.pool().unwrap_or_default()
        ));
        set_progress(
            cx,
            claim,
            ConditionType::Launched,
            None,
            ("LaunchFailed", &error.to_string()),
        );
    }

    fn on_call_failed(&mut self, cx: &mut Context, claim: &NodeClaim, error: &CloudError) {
        cx.outbox.warn(format!(
            "cannot launch or find the instance of NodeClaim {}: {error}",
            claim.name
        ));
        self.calls.back_off(cx);
    }

    /// Looks for an instance that carries the NodeClaim's tag, to settle an ambiguous launch.
    pub(super) fn find_instance(&mut self, cx: &mut Context, claim: &NodeClaim) {
        self.call(
            cx,
            claim,
            request::find_instance(claim.name.clone()),
            |tracker, cx, claim, reply| match reply {
                Ok(found) => tracker.on_lookup(cx, claim, found),
                Err(error) => tracker.on_call_failed(cx, claim, &error),
            },
        );
    }

    fn on_lookup(&mut self, cx: &mut Context, claim: &NodeClaim, found: Vec<Instance>) {
        let best = found
            .into_iter()
            .min_by_key(|instance| (instance.state.is_ending(), instance.launched));
        if let Some(instance) = best {
            return self.on_instance_found(cx, claim, instance);
        }
        self.state.apply(LifecycleEvent::NothingFound, cx.now);
        // A launch that can be repeated with its token is repeated at once. Otherwise another
        // lookup follows.
        if let Some(launch) = self.state.ambiguous_launch()
            && (launch.token_is_lost || claim.deleted.is_some() || client_token(claim).is_none())
        {
            self.calls.not_before = cx.after(LOOKUP_INTERVAL);
        }
    }

    fn on_instance_found(&mut self, cx: &mut Context, claim: &NodeClaim, instance: Instance) {
        self.state.apply(LifecycleEvent::InstanceFound, cx.now);
        self.calls.reset(cx.now);
        launched::record_instance(cx, claim, instance);
    }
}

/// Builds a launch. Returns `None` if the NodeClaim must wait for its EC2NodeClass, or if there is
/// nothing to launch, in which case the NodeClaim is deleted.
fn prepare_launch(cx: &mut Context, claim: &Arc<NodeClaim>, token: &str) -> Option<Arc<Launch>> {
    let name = &claim.template.node_class;
    let class = cx.cache.class(name).cloned();
    if let Some(problem) = cx.cache.class_problem(name) {
        let is_certainly_fatal = class.is_none_or(|class| {
            class.deleted.is_some() || class.status.conditions.is_false(ConditionType::Ready)
        });
        if is_certainly_fatal {
            let message = format!("EC2NodeClass {name} {problem}");
            cx.outbox
                .warning_event(ObjectKey::claim(&claim.name), "NodeClassNotReady", message);
            node_claims::terminate(cx, &claim.name, DecisionReason::NodeClassNotReady, None);
        } else {
            cx.timers
                .requeue_at(ObjectKey::claim(&claim.name), cx.after(seconds(1)));
        }
        return None;
    }
    let candidates = cx.cache.launch_candidates(claim, true);
    if candidates.is_empty() {
        delete_for_insufficient_capacity(
            cx,
            claim,
            "none of its instance types can be had just now",
        );
        return None;
    }
    let token = token.to_owned();
    Some(Arc::new(Launch {
        claim: claim.clone(),
        class: class?,
        token,
        candidates,
        sent_before: None,
    }))
}

fn delete_for_insufficient_capacity(cx: &mut Context, claim: &NodeClaim, why: &str) {
    let message = format!("NodeClaim {} event: {why}", claim.name);
    cx.outbox.warning_event(
        ObjectKey::claim(&claim.name),
        "InsufficientCapacityError",
        message,
    );
    node_claims::terminate(cx, &claim.name, DecisionReason::InsufficientCapacity, None);
    cx.signals
        .insufficient_capacity
        .publish(InsufficientCapacity);
}

fn mark_unavailable(cx: &mut Context, offerings: Vec<UnavailableOffering>) {
    let until = cx.after(UNAVAILABLE_OFFERING_TTL);
    for offering in offerings {
        cx.cache.mark_unavailable(offering, until);
    }
}

fn all_offerings(launch: &Launch) -> Vec<UnavailableOffering> {
    let mut offerings = Vec::new();
    for candidate in &launch.candidates {
        offerings.extend(
            candidate
                .offerings
                .iter()
                .map(|offering| UnavailableOffering {
                    instance_type: Some(candidate.instance_type.clone()),
                    zone: Some(offering.zone.clone()),
                    capacity_type: Some(offering.capacity_type),
                    ..UnavailableOffering::default()
                }),
        );
    }
    offerings
}

fn count_failure(cx: &mut Context, claim: &NodeClaim, error: &CloudError) {
    let nodepool = claim.pool().unwrap_or_default();
    cx.outbox.measure(
        InstanceLaunchFailures {
            reason: &error.code,
            nodepool,
        }
        .increment(),
    );
}
