//! The NodeClaims that share a client token, and the calls that are made for them together.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use joiner_model::cloud::request::Request;
use joiner_model::cloud::{CloudError, Instance};
use joiner_model::{NodeClaim, ObjectKey};

use super::NodeClaimLifecycle;
use crate::context::Context;
use crate::launch_attempt::LaunchAttempt;

/// A NodeClaim, with the launch attempt that it had when its fleet was looked at.
#[derive(Debug, Clone)]
pub(super) struct Member {
    pub claim: Arc<NodeClaim>,
    pub attempt: Option<LaunchAttempt>,
}

impl Member {
    fn of(claim: &Arc<NodeClaim>) -> Self {
        Self {
            claim: claim.clone(),
            attempt: LaunchAttempt::of(claim),
        }
    }
}

/// The NodeClaims that still want an instance from one client token.
pub(super) struct Fleet {
    /// These are in the order of their slots.
    pub members: Vec<Member>,
}

impl Fleet {
    /// Returns the client token if it may be sent. It may not once a slot has lost its NodeClaim,
    /// because the fleet would then launch an instance that nobody takes.
    pub fn usable_token(&self) -> Option<&str> {
        let is_in_place = |(slot, member): (usize, &Member)| {
            let place = member.attempt.as_ref().map(|it| (it.slot, it.size));
            place == Some((slot, self.members.len()))
        };
        let first = self.members.first()?.attempt.as_ref()?;
        let is_whole = self.members.iter().enumerate().all(is_in_place);
        is_whole.then_some(&first.token)
    }
}

/// An index of the NodeClaims that want an instance from a shared fleet.
#[derive(Debug, Default)]
pub(super) struct SharedFleets {
    by_token: BTreeMap<String, BTreeSet<String>>,
    token_by_claim: BTreeMap<String, String>,
}

fn shared_token(claim: &NodeClaim) -> Option<String> {
    if claim.deleted.is_some() || claim.status.provider_id.is_some() {
        return None;
    }
    let attempt = LaunchAttempt::of(claim)?;
    attempt.is_shared().then_some(attempt.token)
}

impl SharedFleets {
    pub fn update(&mut self, name: &str, claim: Option<&NodeClaim>) {
        if let Some(old) = self.token_by_claim.remove(name)
            && let Some(names) = self.by_token.get_mut(&old)
        {
            names.remove(name);
            if names.is_empty() {
                self.by_token.remove(&old);
            }
        }
        if let Some(token) = claim.and_then(shared_token) {
            let names = self.by_token.entry(token.clone()).or_default();
            names.insert(name.to_owned());
            self.token_by_claim.insert(name.to_owned(), token);
        }
    }

    pub fn fleet_of(&self, cx: &Context, claim: &Arc<NodeClaim>) -> Fleet {
        let token = shared_token(claim);
        let names = token.as_ref().and_then(|token| self.by_token.get(token));
        // The index is brought up to date once a round, and a NodeClaim may have left since.
        let peers = (names.into_iter().flatten())
            .filter_map(|name| cx.cache.claim(name))
            .filter(|peer| peer.name != claim.name && shared_token(peer) == token);
        let mut members: Vec<_> = peers.chain([claim]).map(Member::of).collect();
        members.sort_by_key(|member| member.attempt.as_ref().map(|attempt| attempt.slot));
        Fleet { members }
    }
}

/// Returns the instance for a slot, given all that its fleet launched. An instance that some
/// NodeClaim has already is never handed out again.
pub(super) fn instance_in_slot(cx: &Context, all: &[Instance], slot: usize) -> Option<Instance> {
    let mut by_id: Vec<_> = all.iter().collect();
    by_id.sort_by_key(|instance| &instance.id);
    let instance = *by_id.get(slot)?;
    let is_free = cx.cache.claim_by_instance(&instance.id).is_none();
    is_free.then(|| instance.clone())
}

impl NodeClaimLifecycle {
    /// Makes one call for several NodeClaims. `on_reply` gets those that still exist by then.
    pub(super) fn call_for<T: 'static>(
        &mut self,
        cx: &mut Context,
        members: Vec<Member>,
        request: Request<T>,
        on_reply: impl FnOnce(&mut Self, &mut Context, Vec<Member>, Result<T, CloudError>)
        + Send
        + Sync
        + 'static,
    ) {
        for member in &members {
            self.tracker(cx.now, &member.claim).calls.in_flight = true;
        }
        cx.call_cloud(request, move |lifecycle: &mut Self, cx, reply| {
            let mut present = Vec::new();
            for Member { claim, attempt } in members {
                if let Some(tracker) = lifecycle.by_claim.get_mut(&claim.name)
                    && let Some(claim) = cx.cache.claim(&claim.name).cloned()
                {
                    tracker.calls.in_flight = false;
                    cx.cache.requeue(&ObjectKey::claim(&claim.name));
                    present.push(Member { claim, attempt });
                }
            }
            on_reply(lifecycle, cx, present, reply);
        });
    }
}
