//! Launches exactly one instance for each NodeClaim.
//!
//! A client token is stored on every NodeClaim of its fleet before any call uses it. A NodeClaim's
//! token is replaced only when it is known to have launched nothing for that NodeClaim: no call has
//! used it, or the cloud has said so, or lookups have found nothing for as long as a new instance
//! can stay unseen.

use std::sync::Arc;

use joiner_model::annotations::LAUNCH_ATTEMPT;
use joiner_model::cloud::{Launch, request};
use joiner_model::{ConditionType, MetaPatch, NodeClaim, ObjectKey, Patch};

use super::fleet::Member;
use super::launch_reply::delete_for_insufficient_capacity;
use super::lookup::LOOKUP_INTERVAL;
use super::state::{LifecycleEvent, State};
use super::{NodeClaimLifecycle, Tracker};
use crate::cache::StateNodeId;
use crate::context::Context;
use crate::decision_reason::DecisionReason;
use crate::launch_attempt::{LaunchAttempt, new_attempts};
use crate::node_claims::{self, give_up};
use crate::outbox::Priority;
use crate::signals::CatalogState;
use crate::time::{later, seconds};

/// What a NodeClaim without an instance needs next.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Next {
    Lookup,
    NewToken,
    Send,
}

impl Tracker {
    /// Returns whether a NodeClaim that has no provider id may take a step now. One that has run
    /// out of time is deleted.
    fn is_ready_to_launch(&mut self, cx: &mut Context, claim: &NodeClaim) -> bool {
        self.state.apply(LifecycleEvent::HasNoInstance, cx.now);
        let key = ObjectKey::claim(&claim.name);
        if self.calls.in_flight {
            return false;
        }
        if *cx.signals.catalog.get() == CatalogState::Loading {
            cx.timers.requeue_at(key, cx.after(seconds(1)));
            return false;
        }
        if cx.timers.is_due(&key, self.launch_deadline) {
            let why = "it was not launched within 5 minutes";
            give_up(cx, claim, DecisionReason::LaunchTimeout, why);
            return false;
        }
        if claim.partly_read && LaunchAttempt::of(claim).is_none() {
            let message = "Not launched, as the NodeClaim could be read only in part";
            cx.outbox.warning_event(key, "PartlyRead", message);
            return false;
        }
        self.calls.is_ready(cx, claim)
    }

    fn next(&self, token_is_usable: bool) -> Option<Next> {
        Some(match &self.state {
            _ if self.calls.in_flight => return None,
            State::Launching if token_is_usable => Next::Send,
            State::Launching => Next::NewToken,
            // The same token is safe to use after one lookup. A new token must wait until no
            // instance can still show.
            State::Ambiguous(launch) if launch.last_lookup.is_none() => Next::Lookup,
            State::Ambiguous(launch) if token_is_usable && !launch.token_is_lost => Next::Send,
            State::Ambiguous(launch) if launch.launched_nothing() => Next::NewToken,
            State::Ambiguous(_) => Next::Lookup,
            _ => return None,
        })
    }
}

impl NodeClaimLifecycle {
    /// Takes the next step for a NodeClaim that has no provider id, together with those of its
    /// fleet that need the same step.
    pub(super) fn launch(&mut self, cx: &mut Context, claim: &Arc<NodeClaim>) {
        if !self.tracker(cx.now, claim).is_ready_to_launch(cx, claim) {
            return;
        }
        let fleet = self.fleets.fleet_of(cx, claim);
        let token = fleet.usable_token().map(str::to_owned);
        let next_of = |name: &str| self.by_claim.get(name)?.next(token.is_some());
        let next = next_of(&claim.name);
        let (members, others): (Vec<_>, Vec<_>) =
            (fleet.members.into_iter()).partition(|member| next_of(&member.claim.name) == next);
        let is_stored = |member: &Member| {
            member.claim.finalizer && cx.cache.is_stored(&ObjectKey::claim(&member.claim.name))
        };
        let all_are_ready = others.is_empty() && members.iter().all(is_stored);
        let key = ObjectKey::claim(&claim.name);
        let ambiguous = self.tracker(cx.now, claim).state.ambiguous_launch();
        match (next, token) {
            (Some(Next::Lookup), _) => {
                let last = ambiguous.and_then(|launch| launch.last_lookup);
                if last.is_none_or(|last| cx.timers.is_due(&key, later(last, LOOKUP_INTERVAL))) {
                    self.find_instances(cx, members);
                }
            }
            (Some(Next::NewToken), _) => self.replace_tokens(cx, &members),
            (Some(Next::Send), Some(token)) if all_are_ready => {
                let earlier = ambiguous.and_then(|launch| launch.request.clone());
                let repeated = earlier.filter(|launch| launch.token == token);
                if let Some(launch) = repeated.or_else(|| prepare_launch(cx, &members, token)) {
                    self.send(cx, members, launch);
                }
            }
            // The last member to be ready sends the launch. This notices one that never will be.
            _ => cx.timers.requeue_at(key, cx.after(seconds(1))),
        }
    }

    fn send(&mut self, cx: &mut Context, members: Vec<Member>, launch: Arc<Launch>) {
        for member in &members {
            let sent = LifecycleEvent::LaunchSent(launch.clone());
            self.tracker(cx.now, &member.claim)
                .state
                .apply(sent, cx.now);
        }
        let request = request::launch(launch.clone());
        self.call_for(
            cx,
            members,
            request,
            move |lifecycle, cx, members, reply| {
                lifecycle.on_launch_reply(cx, members, launch, reply);
            },
        );
    }

    /// Stores new client tokens. The caller must know that the old one launched nothing for these
    /// NodeClaims.
    pub(super) fn replace_tokens(&mut self, cx: &mut Context, members: &[Member]) {
        let mut claims = Vec::new();
        for Member { claim, .. } in members {
            let tracker = self.tracker(cx.now, claim);
            tracker.state.apply(LifecycleEvent::TokenSpent, cx.now);
            if claim.deleted.is_none() {
                claims.push(&**claim);
            }
        }
        for (claim, attempt) in claims.iter().zip(new_attempts(cx, &claims)) {
            let patch = MetaPatch::default().annotate(LAUNCH_ATTEMPT.key, Some(&attempt.encode()));
            cx.cache.patch(
                ObjectKey::claim(&claim.name),
                Patch::Meta(patch),
                Priority::Normal,
            );
        }
    }
}

/// Returns a NodeClaim that stands for all members, since any instance of the fleet may go to any
/// of them. It has the largest of their requests, and keeps to its zone if one of them must.
pub(super) fn strictest_claim(cx: &Context, members: &[Member]) -> Option<NodeClaim> {
    let minds_zone = |member: &&Member| {
        let id = StateNodeId::Claim(member.claim.name.clone());
        cx.cache.nominated_pods(&id).any(|pod| pod.minds_zone())
    };
    let chosen = members.iter().find(minds_zone).or(members.first())?;
    let mut claim = NodeClaim::clone(&chosen.claim);
    for member in members {
        claim.requests.raise_to(&member.claim.requests);
    }
    Some(claim)
}

/// Builds a launch. Returns `None` if the NodeClaims must wait for their EC2NodeClass, or if there
/// is nothing to launch, in which case they are deleted.
fn prepare_launch(cx: &mut Context, members: &[Member], token: String) -> Option<Arc<Launch>> {
    let claim = strictest_claim(cx, members)?;
    let names = members.iter().map(|member| &member.claim.name);
    let class_name = &claim.template.node_class;
    let class = cx.cache.class(class_name).cloned();
    if let Some(problem) = cx.cache.class_problem(class_name) {
        let is_certainly_fatal = class.is_none_or(|class| {
            class.deleted.is_some() || class.status.conditions.is_false(ConditionType::Ready)
        });
        for name in names {
            let key = ObjectKey::claim(name);
            if is_certainly_fatal {
                let message = format!("EC2NodeClass {class_name} {problem}");
                cx.outbox.warning_event(key, "NodeClassNotReady", message);
                node_claims::terminate(cx, name, DecisionReason::NodeClassNotReady, None);
            } else {
                cx.timers.requeue_at(key, cx.after(seconds(1)));
            }
        }
        return None;
    }
    let candidates = cx.cache.launch_candidates(&claim, true);
    if candidates.is_empty() {
        for name in names {
            let why = "none of its instance types can be had just now";
            delete_for_insufficient_capacity(cx, name, why);
        }
        return None;
    }
    Some(Arc::new(Launch {
        peers: names.filter(|name| **name != claim.name).cloned().collect(),
        claim: Arc::new(claim),
        class: class?,
        token,
        candidates,
        sent_before: None,
    }))
}
