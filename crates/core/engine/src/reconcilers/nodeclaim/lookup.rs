//! Settles an ambiguous launch by looking for the instances that carry its tag.

use joiner_model::cloud::request::{self, Request};
use joiner_model::cloud::{CloudError, Instance};
use joiner_model::{NodeClaim, SignedDuration};

use super::fleet::{Member, instance_in_slot};
use super::state::LifecycleEvent;
use super::{NodeClaimLifecycle, Tracker, launched};
use crate::context::Context;
use crate::launch_attempt::LaunchAttempt;
use crate::time::seconds;

/// While only lookups can settle an ambiguous launch, one is made this often.
pub(super) const LOOKUP_INTERVAL: SignedDuration = seconds(5);

fn lookup(claim: &NodeClaim, attempt: Option<&LaunchAttempt>) -> Request<Vec<Instance>> {
    match attempt.filter(|attempt| attempt.is_shared()) {
        Some(attempt) => request::find_fleet(attempt.token.clone()),
        None => request::find_instance(claim.name.clone()),
    }
}

impl NodeClaimLifecycle {
    /// Makes one lookup for members of one fleet.
    pub(super) fn find_instances(&mut self, cx: &mut Context, members: Vec<Member>) {
        let Some(first) = members.first() else { return };
        let request = lookup(&first.claim, first.attempt.as_ref());
        self.call_for(cx, members, request, |lifecycle, cx, members, reply| {
            for Member { claim, attempt } in members {
                let tracker = lifecycle.tracker(cx.now, &claim);
                tracker.on_lookup(cx, &claim, attempt.as_ref(), &reply);
            }
        });
    }
}

impl Tracker {
    /// Makes a lookup for a deleted NodeClaim, which no longer keeps step with its fleet.
    pub(super) fn find_instance(&mut self, cx: &mut Context, claim: &NodeClaim) {
        let attempt = LaunchAttempt::of(claim);
        let request = lookup(claim, attempt.as_ref());
        self.call(cx, claim, request, move |tracker, cx, claim, reply| {
            tracker.on_lookup(cx, claim, attempt.as_ref(), &reply);
        });
    }

    fn on_lookup(
        &mut self,
        cx: &mut Context,
        claim: &NodeClaim,
        attempt: Option<&LaunchAttempt>,
        reply: &Result<Vec<Instance>, CloudError>,
    ) {
        let found = match reply {
            Ok(found) => found,
            Err(error) => return self.on_call_failed(cx, claim, error),
        };
        self.state.apply(LifecycleEvent::NothingFound, cx.now);
        // A lookup that is late enough to prove that nothing was launched shows every instance.
        let all_show = self
            .state
            .ambiguous_launch()
            .is_some_and(|launch| launch.launched_nothing());
        let own = match attempt.filter(|attempt| attempt.is_shared()) {
            Some(attempt) if found.len() >= attempt.size || all_show => {
                instance_in_slot(cx, found, attempt.slot)
            }
            // An instance that does not show yet may sort before those that do.
            Some(_) => None,
            None => (found.iter())
                .min_by_key(|instance| (instance.state.is_ending(), instance.launched))
                .cloned(),
        };
        match own {
            Some(instance) => self.on_instance_found(cx, claim, instance),
            None if claim.deleted.is_some() => self.calls.not_before = cx.after(LOOKUP_INTERVAL),
            None => {}
        }
    }

    pub(super) fn on_instance_found(
        &mut self,
        cx: &mut Context,
        claim: &NodeClaim,
        instance: Instance,
    ) {
        self.state.apply(LifecycleEvent::InstanceFound, cx.now);
        self.calls.reset(cx.now);
        launched::record_instance(cx, claim, instance);
    }

    pub(super) fn on_call_failed(
        &mut self,
        cx: &mut Context,
        claim: &NodeClaim,
        error: &CloudError,
    ) {
        cx.outbox.warn(format!(
            "cannot launch or find the instance of NodeClaim {}: {error}",
            claim.name
        ));
        self.calls.back_off(cx);
    }
}
