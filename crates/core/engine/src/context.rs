//! The parts that every reconciler works with.

use std::any::Any;

use joiner_model::cloud::CloudError;
use joiner_model::cloud::request::Request;
use joiner_model::join::{Inquiry, Texts};
use joiner_model::{ApiError, ObjectKey, SignedDuration, Timestamp};

use crate::breaker::Breaker;
use crate::cache::{Cache, StateNodeId};
use crate::drain::{DrainContext, Drainer};
use crate::dry_run::RunMode;
use crate::interface::Config;
use crate::outbox::Outbox;
use crate::random::SplitMix64;
use crate::replies::Replies;
use crate::signals::Signals;
use crate::time::later;
use crate::timers::Timers;

/// What reconcilers share. It holds no reconciler's state, and its methods only put two or more
/// parts together.
pub(crate) struct Context {
    pub now: Timestamp,
    pub cluster_name: String,
    pub mode: RunMode,
    pub cache: Cache,
    pub outbox: Outbox,
    pub replies: Replies<Context>,
    pub timers: Timers,
    pub signals: Signals,
    pub drainer: Drainer,
    pub breaker: Breaker,
    pub random: SplitMix64,
}

impl Context {
    pub fn new(config: &Config) -> Self {
        let mode = RunMode::of(config);
        Self {
            now: Timestamp::default(),
            cluster_name: config.cluster_name.clone(),
            mode,
            cache: Cache::new(config, mode),
            outbox: Outbox::new(mode),
            replies: Replies::default(),
            timers: Timers::default(),
            signals: Signals::default(),
            drainer: Drainer::new(mode),
            breaker: Breaker::default(),
            random: SplitMix64::new(config.seed),
        }
    }

    /// Tells every part the time of a new step. The engine's time never runs backwards, even if the
    /// shell's does.
    pub fn set_time(&mut self, now: Timestamp) {
        self.now = self.now.max(now);
        self.cache.set_time(self.now);
        self.outbox.set_time(self.now);
        self.timers.set_time(self.now);
        self.breaker.set_time(self.now);
    }

    pub fn after(&self, wait: SignedDuration) -> Timestamp {
        later(self.now, wait)
    }

    /// Calls the cloud. `on_reply` later gets the reconciler that made the call, and the call's own
    /// type of reply. In a dry run it never runs for a call that would change something.
    pub fn call_cloud<R: Any, T: 'static>(
        &mut self,
        request: Request<T>,
        on_reply: impl FnOnce(&mut R, &mut Self, Result<T, CloudError>) + Send + Sync + 'static,
    ) {
        let Request { call, reader } = request;
        if let Some((id, caller)) = self.outbox.send_cloud_call(call) {
            self.replies
                .cloud
                .insert(id, caller, move |reconciler, cx, reply| {
                    on_reply(reconciler, cx, reader.read(reply))
                });
        }
    }

    /// Asks the API server about failed joins. `on_reply` later gets the reconciler that asked, and
    /// the reply.
    pub fn inquire<R: Any>(
        &mut self,
        inquiry: Inquiry,
        on_reply: impl FnOnce(&mut R, &mut Self, Result<Texts, ApiError>) + Send + Sync + 'static,
    ) {
        let (id, caller) = self.outbox.send_inquiry(inquiry);
        self.replies.inquiries.insert(id, caller, on_reply);
    }

    /// Takes the next step in draining a node, and returns whether the drain is done. See
    /// [`Drainer::drain`].
    pub fn drain(&mut self, node: &str, deadline: Option<Timestamp>) -> bool {
        let mut cx = DrainContext {
            now: self.now,
            cache: &mut self.cache,
            outbox: &mut self.outbox,
            timers: &mut self.timers,
            planning_displaced: self.signals.provisioning.get().planning_displaced,
            pods_are_stale: self.breaker.pods_are_stale(),
        };
        self.drainer.drain(&mut cx, node, deadline)
    }

    /// Records an event on a Node and on its NodeClaim, or on whichever of them exists.
    pub fn node_event(
        &mut self,
        id: &StateNodeId,
        warning: bool,
        reason: &'static str,
        message: &str,
    ) {
        let (claim, node) = self.cache.claim_and_node(id);
        let keys = [
            claim.map(|claim| ObjectKey::claim(&claim.name)),
            node.map(|node| ObjectKey::node(&node.name)),
        ];
        for key in keys.into_iter().flatten() {
            self.outbox
                .record_event(key, warning, reason, message.to_owned());
        }
    }
}
