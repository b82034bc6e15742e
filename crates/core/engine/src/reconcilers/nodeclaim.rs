//! A claim's life: launch, registration, initialization and termination.
//!
//! Each step is read off the objects, and starts only once the step before it is stored. What is kept in memory
//! saves calls; losing it costs a look-up and nothing else.

mod launch;
mod register;
mod terminate;

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_model::cloud::{CloudCall, CloudReply, Launch};
use joiner_model::{NodeClaim, ObjectKey, SignedDuration, Timestamp};

use crate::cache::{Changes, is_foreign};
use crate::context::Context;
use crate::names::LAUNCH_ATTEMPT;
use crate::outbox::Priority;
use crate::reconciler::Reconciler;
use crate::time::{backoff, seconds};

/// How long EC2 may take to show a new instance. Garbage collection finds any that take longer.
const VISIBLE_WITHIN: SignedDuration = seconds(60);

#[derive(Debug, Default)]
pub(crate) struct Lifecycle {
    by_claim: BTreeMap<String, Tracker>,
    /// The claim for which a call about an instance was made.
    callers: BTreeMap<String, String>,
}

/// One claim's dealings with the cloud.
#[derive(Debug, Default)]
struct Tracker {
    /// Empty until the claim is stored.
    uid: String,
    first_seen: Timestamp,
    calling: bool,
    failures: u32,
    next_call: Timestamp,
    /// For the rate limit, in launches.
    waited: SignedDuration,
    doubt: Option<Doubt>,
    /// The last launch, which is repeated unchanged while its outcome is in doubt.
    request: Option<Arc<Launch>>,
    node_missing_since: Option<Timestamp>,
    end: terminate::End,
    grace_started: bool,
}

/// A launch may have bought a machine that nobody has seen.
#[derive(Debug, Clone, Copy)]
struct Doubt {
    since: Timestamp,
    /// When the last look-up that found nothing was answered.
    looked: Option<Timestamp>,
    /// The token cannot be used again, so only a look-up can settle it.
    token_lost: bool,
}

impl Doubt {
    fn new(since: Timestamp) -> Self {
        Self { since, looked: None, token_lost: false }
    }

    fn is_settled(&self) -> bool {
        self.looked.is_some_and(|looked| looked.duration_since(self.since) >= VISIBLE_WITHIN)
    }
}

impl Tracker {
    fn new(now: Timestamp, claim: &NodeClaim) -> Self {
        // A claim that this process has just made has no uid yet.
        let inherited = !claim.uid.is_empty() && claim.annotations.contains_key(LAUNCH_ATTEMPT);
        Self { first_seen: now, doubt: inherited.then(|| Doubt::new(now)), ..Self::default() }
    }

    fn may_call(&self, cx: &mut Context, claim: &NodeClaim) -> bool {
        !self.calling && cx.timers.is_due(&ObjectKey::claim(&claim.name), self.next_call)
    }

    fn failed(&mut self, cx: &Context) {
        self.failures += 1;
        self.next_call = cx.after(backoff(self.failures));
    }
}

impl Reconciler for Lifecycle {
    fn reconcile(&mut self, cx: &mut Context, changes: &Changes) {
        for name in &changes.claims {
            match cx.cache.claim(name).cloned() {
                Some(claim) => self.advance(cx, &claim),
                None => drop(self.by_claim.remove(name)),
            }
        }
        for name in &changes.nodes {
            let unclaimed =
                cx.cache.node(name).filter(|node| node.deleted.is_some() && cx.cache.claim_of(node).is_none());
            if let Some(node) = unclaimed.filter(|node| node.finalizer && !is_foreign(node)).cloned() {
                terminate::release_unclaimed(cx, &node);
            }
        }
    }

    fn on_cloud(&mut self, cx: &mut Context, call: CloudCall, reply: CloudReply) {
        let name = match &call {
            CloudCall::Launch(launch) => Some(launch.claim.name.clone()),
            CloudCall::FindInstance { claim } => Some(claim.clone()),
            CloudCall::DescribeInstance { id } | CloudCall::Terminate { id } | CloudCall::TagInstance { id, .. } => {
                self.callers.remove(id)
            }
            _ => None,
        };
        let found = name.and_then(|name| Some((self.by_claim.get_mut(&name)?, cx.cache.claim(&name)?.clone())));
        let Some((tracker, claim)) = found else { return };
        tracker.calling = false;
        cx.cache.requeue(&ObjectKey::claim(&claim.name));
        match (call, reply) {
            (CloudCall::Launch(_), CloudReply::Launch { outcome, waited }) => {
                tracker.waited = tracker.waited.saturating_add(waited);
                tracker.on_launch(cx, &claim, outcome);
            }
            (CloudCall::FindInstance { .. }, CloudReply::Instances(found)) => tracker.on_found(cx, &claim, found),
            (CloudCall::TagInstance { .. }, reply) => tracker.on_tagged(cx, &claim, &reply),
            (CloudCall::DescribeInstance { .. } | CloudCall::Terminate { .. }, reply) => {
                tracker.on_instance_state(cx, &claim, reply);
            }
            (call, reply) => {
                if let CloudReply::Failed(error) = reply {
                    cx.outbox.warn(format!("cannot launch or find the instance of NodeClaim {}: {error}", claim.name));
                }
                if matches!(call, CloudCall::Launch(_)) {
                    tracker.doubt = Some(Doubt::new(cx.now));
                }
                tracker.failed(cx);
            }
        }
    }
}

impl Lifecycle {
    fn advance(&mut self, cx: &mut Context, claim: &Arc<NodeClaim>) {
        let key = ObjectKey::claim(&claim.name);
        let tracker = self.by_claim.entry(claim.name.clone()).or_insert_with(|| Tracker::new(cx.now, claim));
        if tracker.uid != claim.uid {
            if !tracker.uid.is_empty() {
                *tracker = Tracker::new(cx.now, claim);
            }
            tracker.uid.clone_from(&claim.uid);
        }
        let node = cx.cache.node_of(claim).cloned();
        let call = if claim.deleted.is_some() {
            tracker.terminate(cx, claim, node.as_deref())
        } else if node.as_ref().is_some_and(|node| node.deleted.is_some()) {
            return cx.cache.delete(key, Priority::Normal);
        } else if !cx.cache.is_stored(&key) {
            return;
        } else if !claim.finalizer {
            return cx.cache.set_finalizer(key, true);
        } else if claim.status.provider_id.is_none() {
            tracker.launch(cx, claim)
        } else {
            tracker.register(cx, claim, node.as_deref())
        };
        let Some(call) = call else { return };
        if let CloudCall::DescribeInstance { id } | CloudCall::Terminate { id } | CloudCall::TagInstance { id, .. } =
            &call
        {
            self.callers.insert(id.clone(), claim.name.clone());
        }
        tracker.calling = true;
        cx.outbox.call_cloud(call);
    }
}
