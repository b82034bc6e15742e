//! The actions of the current step, and the calls that wait for an answer.
//!
//! Calls, jobs, events, logs and metrics share one queue, because the shell must see them in the
//! order in which they were made. This file has the calls and jobs, and `recorder` has the rest.

mod recorder;

use joiner_apimachinery::Mute;
use joiner_model::cloud::CloudCall;
use joiner_model::join::Inquiry;
use joiner_model::{ApiCall, ObjectKey, Timestamp};
use rustc_hash::FxHashMap;

use crate::caller::{Caller, ReconcilerId};
use crate::dry_run::{RunMode, SideEffect};
use crate::interface::{Action, CallId};
use crate::solve::{Job, Problem};

/// An urgent call goes ahead of those that are waiting for the API server's rate limit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Priority {
    Normal,
    Urgent,
}

/// Collects what a step asks the shell to do. A call that a dry run may not make is dropped and
/// never answered.
pub(crate) struct Outbox {
    now: Timestamp,
    mode: RunMode,
    actions: Vec<Action>,
    /// The reconciler that is running. It receives the answers to the calls that it makes.
    reconciler: ReconcilerId,
    last_call: u64,
    api_calls: FxHashMap<CallId, (Caller, ApiCall, Priority)>,
    urgent_calls: usize,
    /// The events and warnings that have been sent lately.
    recent_messages: Mute<String, Timestamp>,
}

impl Outbox {
    pub fn new(mode: RunMode) -> Self {
        Self {
            now: Timestamp::default(),
            mode,
            actions: Vec::new(),
            reconciler: ReconcilerId::default(),
            last_call: 0,
            api_calls: FxHashMap::default(),
            urgent_calls: 0,
            recent_messages: Mute::default(),
        }
    }

    pub fn set_time(&mut self, now: Timestamp) {
        self.now = now;
    }

    /// Addresses the answers to the following calls and jobs to this reconciler.
    pub fn reply_to(&mut self, reconciler: ReconcilerId) {
        self.reconciler = reconciler;
    }

    /// Makes a call about a pod or a workload. Other objects are changed through the cache, which
    /// retries its writes.
    pub fn call_api(&mut self, call: ApiCall) {
        self.call_api_as(Caller::Reconciler(self.reconciler), call, Priority::Normal);
    }

    pub fn call_api_as(&mut self, caller: Caller, call: ApiCall, priority: Priority) -> CallId {
        let id = self.next_call();
        if self.mode.allows(SideEffect::ApiCall(&call)) {
            let urgent = priority == Priority::Urgent;
            self.urgent_calls += usize::from(urgent);
            self.api_calls.insert(id, (caller, call.clone(), priority));
            self.actions.push(Action::Api { id, call, urgent });
        }
        id
    }

    /// Queues a call to the cloud, unless a dry run forbids it. Reconcilers use
    /// `Context::call_cloud`, which also takes the handler for the reply.
    pub fn send_cloud_call(&mut self, call: CloudCall) -> Option<(CallId, ReconcilerId)> {
        if !self.mode.allows(SideEffect::CloudCall(&call)) {
            return None;
        }
        let id = self.next_call();
        self.actions.push(Action::Cloud { id, call });
        Some((id, self.reconciler))
    }

    /// Queues an inquiry. Reconcilers use `Context::inquire`, which also takes the handler for the
    /// reply.
    pub fn send_inquiry(&mut self, inquiry: Inquiry) -> (CallId, ReconcilerId) {
        let id = self.next_call();
        self.actions.push(Action::Inquire { id, inquiry });
        (id, self.reconciler)
    }

    /// Has a planning problem solved off the loop.
    pub fn solve(&mut self, problem: Problem) {
        self.actions
            .push(Action::Run(Job::new(self.reconciler, problem)));
    }

    fn next_call(&mut self) -> CallId {
        self.last_call += 1;
        CallId(self.last_call)
    }

    /// Returns how many urgent API calls are waiting for an answer.
    pub fn urgent_calls(&self) -> usize {
        self.urgent_calls
    }

    /// Forgets an API call that has been answered, and returns it with its caller.
    pub fn finish_api_call(&mut self, id: CallId) -> Option<(Caller, ApiCall)> {
        let (caller, call, priority) = self.api_calls.remove(&id)?;
        self.urgent_calls -= usize::from(priority == Priority::Urgent);
        Some((caller, call))
    }

    /// Ends a step. Events are recorded by the name of their object, and get its uid from `uid_of`
    /// here.
    pub fn take_actions(&mut self, uid_of: impl Fn(&ObjectKey) -> String) -> Vec<Action> {
        for action in &mut self.actions {
            if let Action::Record(event) = action {
                event.uid = uid_of(&event.object);
            }
        }
        std::mem::take(&mut self.actions)
    }
}
