//! A NodeClaim's life cycle: launch, registration, initialization and termination.
//!
//! Each step is read off the objects, and starts only once the step before it is stored. What the
//! objects cannot show is kept in memory as a [`State`], and losing that costs only a lookup.
//!
//! | File | Rules |
//! |---|---|
//! | `state` | The states of a NodeClaim, and the table of transitions between them |
//! | `fleet` | Which NodeClaims share a client token, and which instance is whose |
//! | `launch` | Launching exactly one instance for each; the launch timeout |
//! | `launch_reply` | What follows each outcome of a launch; marking offerings unavailable |
//! | `lookup` | Finding the instance of a launch that got no clear reply |
//! | `launched` | Copying a new instance's labels, capacity and provider id to its NodeClaim |
//! | `registration` | Syncing the Node with its NodeClaim; the registration timeout; tagging the instance |
//! | `initialization` | Waiting until the Node can take pods |
//! | `termination` | Draining the Node, terminating the instance and removing the finalizers |

mod fleet;
mod initialization;
mod launch;
mod launch_reply;
mod launched;
mod lookup;
mod registration;
mod state;
mod termination;

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_model::ConditionType::{Initialized, Launched, Ready, Registered};
use joiner_model::annotations::LAUNCH_ATTEMPT;
use joiner_model::cloud::CloudError;
use joiner_model::cloud::request::Request;
use joiner_model::{ConditionType, NodeClaim, ObjectKey, Timestamp};

use self::fleet::SharedFleets;
use self::state::{AmbiguousLaunch, State};
use crate::cache::{Changes, is_foreign};
use crate::context::Context;
use crate::join_timeout::LAUNCH_TIMEOUT;
use crate::outbox::Priority;
use crate::reconciler::Reconciler;
use crate::time::{backoff, later};

/// Takes every NodeClaim from its creation to the removal of its finalizer.
#[derive(Debug, Default)]
pub(crate) struct NodeClaimLifecycle {
    by_claim: BTreeMap<String, Tracker>,
    fleets: SharedFleets,
}

impl Reconciler for NodeClaimLifecycle {
    fn reconcile(&mut self, cx: &mut Context, changes: &Changes) {
        // A launch looks at the other NodeClaims of its fleet, so all are tracked first.
        for name in &changes.claims {
            let claim = cx.cache.claim(name);
            self.fleets.update(name, claim.map(Arc::as_ref));
            if let Some(claim) = claim {
                self.tracker(cx.now, claim);
            } else {
                self.by_claim.remove(name);
            }
        }
        for name in &changes.claims {
            if let Some(claim) = cx.cache.claim(name).cloned() {
                self.reconcile_claim(cx, &claim);
            }
        }
        for name in &changes.nodes {
            if let Some(node) = cx.cache.node(name)
                && node.deleted.is_some()
                && node.finalizer
                && cx.cache.claim_of(node).is_none()
                && !is_foreign(node)
            {
                let node = node.clone();
                termination::finalize_unclaimed_node(cx, &node);
            }
        }
    }
}

impl NodeClaimLifecycle {
    /// Returns a NodeClaim's tracker, which starts afresh if another NodeClaim had the name before.
    fn tracker(&mut self, now: Timestamp, claim: &NodeClaim) -> &mut Tracker {
        let tracker = self
            .by_claim
            .entry(claim.name.clone())
            .or_insert_with(|| Tracker::new(now, claim));
        if tracker.uid.is_empty() {
            tracker.uid.clone_from(&claim.uid);
        } else if tracker.uid != claim.uid {
            *tracker = Tracker::new(now, claim);
        }
        tracker
    }

    fn reconcile_claim(&mut self, cx: &mut Context, claim: &Arc<NodeClaim>) {
        let key = ObjectKey::claim(&claim.name);
        let node = cx.cache.node_of(claim).cloned();
        let tracker = self.tracker(cx.now, claim);
        if claim.deleted.is_some() {
            tracker.terminate(cx, claim, node.as_deref());
        } else if node.as_ref().is_some_and(|node| node.deleted.is_some()) {
            cx.cache.delete(key, Priority::Normal);
        } else if !cx.cache.is_stored(&key) {
            // The NodeClaim is reconciled again when its writes are stored.
        } else if !claim.finalizer {
            cx.cache.set_finalizer(key, true);
        } else if claim.status.provider_id.is_none() {
            self.launch(cx, claim);
        } else {
            tracker.register(cx, claim, node.as_deref());
        }
    }
}

/// What the controller remembers about one NodeClaim.
#[derive(Debug)]
struct Tracker {
    /// This is empty until the API server has stored the NodeClaim.
    uid: String,
    state: State,
    calls: CallPacer,
    /// When the launch times out. Time spent waiting for EC2's rate limit moves it back.
    launch_deadline: Timestamp,
    /// Whether the `terminationGracePeriod` has been turned into a deadline and announced.
    grace_period_started: bool,
}

impl Tracker {
    fn new(now: Timestamp, claim: &NodeClaim) -> Self {
        // A NodeClaim that this process has just created has no uid yet. Any other one that has a
        // client token may have been launched by an earlier controller.
        let is_inherited = !claim.uid.is_empty() && LAUNCH_ATTEMPT.is_present(&claim.annotations);
        Self {
            uid: claim.uid.clone(),
            state: if is_inherited {
                State::Ambiguous(AmbiguousLaunch::new(now))
            } else {
                State::Launching
            },
            calls: CallPacer::default(),
            launch_deadline: later(now, LAUNCH_TIMEOUT),
            grace_period_started: false,
        }
    }

    /// Calls the cloud about a NodeClaim. `on_reply` runs only if the NodeClaim still exists by
    /// then.
    fn call<T: 'static>(
        &mut self,
        cx: &mut Context,
        claim: &NodeClaim,
        request: Request<T>,
        on_reply: impl FnOnce(&mut Self, &mut Context, &NodeClaim, Result<T, CloudError>)
        + Send
        + Sync
        + 'static,
    ) {
        self.calls.in_flight = true;
        let name = claim.name.clone();
        cx.call_cloud(
            request,
            move |lifecycle: &mut NodeClaimLifecycle, cx, reply| {
                let Some(tracker) = lifecycle.by_claim.get_mut(&name) else {
                    return;
                };
                let Some(claim) = cx.cache.claim(&name).cloned() else {
                    return;
                };
                tracker.calls.in_flight = false;
                cx.cache.requeue(&ObjectKey::claim(&name));
                on_reply(tracker, cx, &claim, reply);
            },
        );
    }
}

/// Allows one cloud call at a time for a NodeClaim, and backs off after failures.
#[derive(Debug, Default)]
struct CallPacer {
    in_flight: bool,
    failures: u32,
    not_before: Timestamp,
}

impl CallPacer {
    /// Returns whether a call may be made now. If it is too early, the NodeClaim is requeued for
    /// later.
    fn is_ready(&self, cx: &mut Context, claim: &NodeClaim) -> bool {
        !self.in_flight
            && cx
                .timers
                .is_due(&ObjectKey::claim(&claim.name), self.not_before)
    }

    fn back_off(&mut self, cx: &Context) {
        self.failures += 1;
        self.not_before = cx.after(backoff(self.failures));
    }

    fn reset(&mut self, now: Timestamp) {
        self.failures = 0;
        self.not_before = now;
    }
}

/// Sets `Launched`, `Registered` or `Initialized`, and then `Ready`, which is True once all three
/// are.
fn set_progress(
    cx: &mut Context,
    claim: &NodeClaim,
    kind: ConditionType,
    status: Option<bool>,
    why: (&str, &str),
) {
    cx.cache.set_claim_condition(&claim.name, kind, status, why);
    let Some(conditions) = cx
        .cache
        .claim(&claim.name)
        .map(|claim| &claim.status.conditions)
    else {
        return;
    };
    let pending = [Launched, Registered, Initialized]
        .into_iter()
        .filter(|kind| !conditions.is_true(*kind));
    let pending = pending
        .map(|kind| format!("{kind}=Unknown"))
        .collect::<Vec<_>>()
        .join(", ");
    if pending.is_empty() {
        cx.cache
            .set_claim_condition(&claim.name, Ready, Some(true), ("", ""));
    } else {
        cx.cache.set_claim_condition(
            &claim.name,
            Ready,
            None,
            ("ReconcilingDependents", &pending),
        );
    }
}

/// Returns a label's value, or the empty text that metrics use for a missing one.
fn label<'a>(claim: &'a NodeClaim, key: &str) -> &'a str {
    claim.labels.get(key).map_or("", String::as_str)
}
