//! Buying exactly one machine for a claim.
//!
//! The client token is stored on the claim before any call uses it. It is replaced only when the cloud says that
//! it bought nothing, or when look-ups have found nothing for as long as a new instance can stay unseen.

use std::sync::Arc;

use joiner_model::cloud::{CloudCall, CloudError, Instance, Launch, LaunchOutcome};
use joiner_model::{
    CapacityType, InstanceType, Labels, MetaPatch, NodeClaim, ObjectKey, Patch, SignedDuration, UnavailableOffering,
    keys,
};

use super::register::set_progress;
use super::{Doubt, Tracker};
use crate::context::Context;
use crate::join_timeout::LAUNCH_TIMEOUT;
use crate::names::{FORMAT, INITIALIZED, LAUNCH_ATTEMPT, LAUNCHED, READY, REGISTERED};
use crate::node_claims::{self, give_up};
use crate::outbox::Priority;
use crate::signals::{CatalogState, InsufficientCapacity};
use crate::time::{later, seconds};

/// How long an offering that had no capacity is left alone.
const UNAVAILABLE_FOR: SignedDuration = seconds(3 * 60);
const LOOK_UP_INTERVAL: SignedDuration = seconds(5);

fn token_of(claim: &NodeClaim) -> Option<&str> {
    claim.annotations.get(LAUNCH_ATTEMPT)?.strip_prefix(FORMAT)?.strip_prefix(' ')
}

impl Tracker {
    pub(super) fn launch(&mut self, cx: &mut Context, claim: &Arc<NodeClaim>) -> Option<CloudCall> {
        let key = ObjectKey::claim(&claim.name);
        if self.calling {
            return None;
        }
        if *cx.signals.catalog.get() == CatalogState::Loading {
            cx.timers.requeue_at(key, cx.after(seconds(1)));
            return None;
        }
        if cx.timers.is_due(&key, later(later(self.first_seen, LAUNCH_TIMEOUT), self.waited)) {
            give_up(cx, claim, "launch_timeout", "it was not launched within 5 minutes");
            return None;
        }
        if !self.may_call(cx, claim) {
            return None;
        }
        let token = token_of(claim).filter(|_| !self.doubt.is_some_and(|doubt| doubt.token_lost));
        match (self.doubt, token) {
            (Some(doubt), _) if doubt.looked.is_none() || (token.is_none() && !doubt.is_settled()) => {
                Some(CloudCall::FindInstance { claim: claim.name.clone() })
            }
            (_, None) => {
                self.start_attempt(cx, claim);
                None
            }
            (doubt, Some(token)) => {
                self.request = self.request.take().filter(|_| doubt.is_some()).or_else(|| request(cx, claim, token));
                self.request.clone().map(CloudCall::Launch)
            }
        }
    }

    fn start_attempt(&mut self, cx: &mut Context, claim: &NodeClaim) {
        self.doubt = None;
        self.request = None;
        let patch = MetaPatch::default().annotate(LAUNCH_ATTEMPT, Some(&node_claims::new_launch_attempt(cx)));
        cx.cache.patch(ObjectKey::claim(&claim.name), Patch::Meta(patch), Priority::Normal);
    }

    pub(super) fn on_launch(&mut self, cx: &mut Context, claim: &NodeClaim, outcome: LaunchOutcome) {
        match outcome {
            LaunchOutcome::Launched { instance, unavailable_offerings } => {
                mark_all_unavailable(cx, unavailable_offerings);
                self.adopt(cx, claim, *instance);
            }
            LaunchOutcome::NoCapacity { unavailable_offerings, error, token_spent } => {
                self.doubt.take_if(|_| token_spent);
                let asked = self.request.take().filter(|_| unavailable_offerings.is_empty());
                // With nothing barred, the next plan would ask for the same again.
                mark_all_unavailable(
                    cx,
                    asked.map_or(unavailable_offerings, |request| unavailable_offerings_for(&request)),
                );
                count_failure(cx, claim, &error);
                set_progress(cx, claim, LAUNCHED, None, ("LaunchFailed", &error.to_string()));
                lack_capacity(cx, claim, &error.to_string());
            }
            LaunchOutcome::Refused { error, token_spent } => {
                if token_spent {
                    self.start_attempt(cx, claim);
                }
                self.retry(cx, claim, &error);
            }
            LaunchOutcome::Unknown(error) => {
                self.doubt = Some(Doubt::new(cx.now));
                self.retry(cx, claim, &error);
            }
            LaunchOutcome::TokenMismatch => {
                let since = self.doubt.map_or(cx.now, |doubt| doubt.since);
                self.doubt = Some(Doubt { token_lost: true, ..Doubt::new(since) });
            }
        }
    }

    fn retry(&mut self, cx: &mut Context, claim: &NodeClaim, error: &CloudError) {
        self.failed(cx);
        count_failure(cx, claim, error);
        cx.outbox.warn(format!("cannot launch for pool {}: {error}", claim.pool().unwrap_or_default()));
        set_progress(cx, claim, LAUNCHED, None, ("LaunchFailed", &error.to_string()));
    }

    pub(super) fn on_found(&mut self, cx: &mut Context, claim: &NodeClaim, found: Vec<Instance>) {
        if let Some(instance) = found.into_iter().min_by_key(|instance| (instance.state.is_ending(), instance.launched))
        {
            return self.adopt(cx, claim, instance);
        }
        if let Some(doubt) = &mut self.doubt {
            doubt.looked = Some(cx.now);
            if doubt.token_lost || claim.deleted.is_some() || token_of(claim).is_none() {
                self.next_call = cx.after(LOOK_UP_INTERVAL);
            }
        }
    }

    /// Stores the labels before the provider id, since that is what lets the node register with them.
    fn adopt(&mut self, cx: &mut Context, claim: &NodeClaim, instance: Instance) {
        self.doubt = None;
        self.request = None;
        self.failures = 0;
        self.next_call = cx.now;
        let types = cx.cache.types_of_claim(claim);
        let machine = types.as_ref().and_then(|types| types.get(&instance.instance_type));
        let labels = instance_labels(&instance, machine).into_iter().map(|(key, value)| (key, Some(value)));
        let mut patch = MetaPatch { labels: labels.collect(), ..MetaPatch::default() };
        // A claim that someone wrote may lack the label that marks its node as ours.
        patch = patch.label(keys::NODE_CLASS, Some(&claim.template.node_class));
        let of_class = || cx.cache.class(&claim.template.node_class)?.status.instance_profile.clone();
        patch =
            patch.annotate(keys::INSTANCE_PROFILE_NAME, instance.instance_profile.clone().or_else(of_class).as_deref());
        if machine.is_some_and(|machine| machine.capacity_overlaid) {
            patch = patch.annotate(keys::CAPACITY_OVERLAY_APPLIED, Some("true"));
        }
        cx.cache.patch(ObjectKey::claim(&claim.name), Patch::Meta(patch), Priority::Normal);
        cx.cache.edit_claim_status(&claim.name, |status| {
            status.provider_id = Some(instance.provider_id());
            status.image_id = Some(instance.image_id.clone()).filter(|id| !id.is_empty());
            if let Some(machine) = machine {
                status.capacity = machine.capacity.clone();
                status.allocatable = machine.allocatable.clone();
            }
        });
        set_progress(cx, claim, LAUNCHED, Some(true), ("", ""));
        for pending in [REGISTERED, INITIALIZED] {
            set_progress(cx, claim, pending, None, ("NodeNotFound", "Node not registered with cluster"));
        }
        if instance.state.is_ending() {
            node_claims::terminate(cx, &claim.name, "instance_terminated", None);
        }
        cx.cache.set_instance(instance);
    }
}

/// `None` if the claim must wait for its class, or has been deleted for want of anything to launch.
fn request(cx: &mut Context, claim: &Arc<NodeClaim>, token: &str) -> Option<Arc<Launch>> {
    let name = &claim.template.node_class;
    let class = cx.cache.class(name).cloned();
    if let Some(problem) = cx.cache.class_problem(name) {
        let failing = |ready: &joiner_model::Condition| ready.status == Some(false);
        if class.is_none_or(|class| class.deleted.is_some() || class.status.conditions.get(READY).is_some_and(failing))
        {
            let message = format!("EC2NodeClass {name} {problem}");
            cx.outbox.warning_event(ObjectKey::claim(&claim.name), "NodeClassNotReady", message);
            node_claims::terminate(cx, &claim.name, "nodeclass_not_ready", None);
        } else {
            cx.timers.requeue_at(ObjectKey::claim(&claim.name), cx.after(seconds(1)));
        }
        return None;
    }
    let candidates = cx.cache.launch_candidates(claim, true);
    if candidates.is_empty() {
        lack_capacity(cx, claim, "none of its instance types can be had just now");
        return None;
    }
    Some(Arc::new(Launch { claim: claim.clone(), class: class?, token: token.to_owned(), candidates }))
}

fn lack_capacity(cx: &mut Context, claim: &NodeClaim, why: &str) {
    let message = format!("NodeClaim {} event: {why}", claim.name);
    cx.outbox.warning_event(ObjectKey::claim(&claim.name), "InsufficientCapacityError", message);
    node_claims::terminate(cx, &claim.name, "insufficient_capacity", None);
    cx.signals.insufficient_capacity.publish(InsufficientCapacity);
}

fn mark_all_unavailable(cx: &mut Context, unavailable_offerings: Vec<UnavailableOffering>) {
    let until = cx.after(UNAVAILABLE_FOR);
    for unavailable in unavailable_offerings {
        cx.cache.mark_unavailable(unavailable, until);
    }
}

fn unavailable_offerings_for(request: &Launch) -> Vec<UnavailableOffering> {
    let offered =
        request.candidates.iter().flat_map(|candidate| candidate.offerings.iter().map(move |o| (candidate, o)));
    let unavailable_offerings = offered.map(|(candidate, offering)| UnavailableOffering {
        instance_type: Some(candidate.instance_type.clone()),
        zone: Some(offering.zone.clone()),
        capacity_type: Some(offering.capacity_type),
        ..UnavailableOffering::default()
    });
    unavailable_offerings.collect()
}

fn count_failure(cx: &mut Context, claim: &NodeClaim, error: &CloudError) {
    let labels = [("reason", error.code.as_str()), ("nodepool", claim.pool().unwrap_or_default())];
    cx.outbox.count("karpenter_cloudprovider_instance_launch_failures_total", &labels);
}

fn instance_labels(instance: &Instance, machine: Option<&InstanceType>) -> Labels {
    let mut labels = machine.map(|machine| machine.labels.clone()).unwrap_or_default();
    let reservation = instance.reservation_id.as_ref().filter(|_| instance.capacity_type == CapacityType::Reserved);
    let offering = machine.into_iter().flat_map(|machine| &machine.offerings).find(|offering| {
        offering.zone == instance.zone && offering.reservation.as_ref().map(|held| &held.id) == reservation
    });
    labels
        .extend(offering.into_iter().flat_map(|offering| offering.labels()).map(|(k, v)| (k.to_owned(), v.to_owned())));
    let facts = [
        (keys::INSTANCE_TYPE, Some(instance.instance_type.clone())),
        (keys::ZONE, Some(instance.zone.clone())),
        (keys::CAPACITY_TYPE, Some(instance.capacity_type.to_string())),
        (keys::RESERVATION_ID, reservation.cloned()),
        (keys::PLACEMENT_GROUP_ID, instance.placement_group_id.clone()),
        (keys::PLACEMENT_PARTITION, instance.placement_partition.map(|partition| partition.to_string())),
    ];
    labels.extend(facts.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))));
    labels
}
