//! The step: it routes one event, runs the reconcilers until they come to rest, and returns their
//! actions.

use joiner_model::{ApiResult, Kind, Timestamp};

use crate::cache::Index;
use crate::caller::{Caller, ReconcilerId};
use crate::context::Context;
use crate::interface::{Action, CallId, Config, Event, Metric};
use crate::metrics;
use crate::reconciler::Reconciler;
use crate::reconcilers::{self, Entry};

/// Reconcilers react to each other's edits within a step. A pair that never comes to rest must not
/// hang the controller.
const MAX_ROUNDS: usize = 32;

/// All of the controller's rules and state, without its I/O.
pub struct Engine {
    cx: Context,
    reconcilers: Vec<Entry>,
    started: bool,
}

impl Engine {
    pub fn new(config: Config) -> Self {
        let cx = Context::new(&config);
        let reconcilers = reconcilers::all(&config, cx.mode);
        Self {
            cx,
            reconcilers,
            started: false,
        }
    }

    /// Handles one event, and returns what the shell is to do about it.
    pub fn step(&mut self, now: Timestamp, event: Event) -> Vec<Action> {
        self.advance_time(now);
        self.route(event);
        for node in self.cx.cache.take_removed_nodes() {
            self.cx.drainer.forget(&node);
        }
        if self.started {
            self.reconcile();
        } else {
            self.cx.cache.take_changes();
        }
        let Context {
            cache,
            outbox,
            timers,
            ..
        } = &mut self.cx;
        cache.flush_writes(outbox, timers);
        outbox.take_actions(|key| cache.uid(key).unwrap_or_default())
    }

    /// Returns when to send [`Event::Tick`]. The shell must ask again after every step.
    pub fn next_wake(&self) -> Option<Timestamp> {
        if !self.started {
            return None;
        }
        let enabled = self.reconcilers.iter().filter(|entry| entry.enabled);
        enabled
            .filter_map(|entry| entry.reconciler.next_wake())
            .chain(self.cx.timers.next_wake())
            .chain(self.cx.breaker.next_wake())
            .chain(self.cx.cache.unavailable_offerings().values().copied())
            .min()
    }

    pub fn index(&self) -> &Index {
        &self.cx.cache
    }

    /// Returns every gauge's present value, for a scrape. [`crate::NodeGauges`] has the gauges of
    /// single nodes.
    pub fn gauges(&self) -> Vec<Metric> {
        let mut gauges = metrics::gauges(
            &self.cx.cache,
            self.cx.signals.provisioning.get().unplaced_pods,
        );
        gauges.extend(
            self.reconcilers
                .iter()
                .flat_map(|entry| entry.reconciler.gauges(&self.cx)),
        );
        gauges.extend(self.cx.breaker.gauges());
        gauges
    }

    /// Returns whether a watch has failed or is listing again, so that the cache may lag behind the
    /// cluster.
    pub fn cache_is_stale(&self) -> bool {
        self.cx.breaker.cache_is_stale()
    }

    /// Fires the timers that have expired, and ends whatever lasted only until now.
    fn advance_time(&mut self, now: Timestamp) {
        let cx = &mut self.cx;
        cx.set_time(now);
        while let Some(key) = cx.timers.pop_due() {
            cx.cache.requeue(&key);
            cx.cache
                .send_next_write(&mut cx.outbox, &mut cx.timers, &key);
        }
        let now = cx.now;
        cx.cache.mark_available_where(|_, until| until <= now);
        if cx.breaker.trust_quiet_watches() {
            self.on_watch_recovered();
        }
    }

    fn route(&mut self, event: Event) {
        match event {
            Event::Applied(object) => {
                let key = object.key();
                self.on_watch_event(key.kind);
                self.cx
                    .cache
                    .on_applied(&mut self.cx.outbox, &mut self.cx.timers, key, object);
            }
            Event::Deleted(key) => {
                self.on_watch_event(key.kind);
                self.cx.cache.on_deleted(&mut self.cx.timers, &key);
            }
            Event::WatchFailed(kind) => self.cx.breaker.on_watch_failed(kind),
            Event::ListStarted(kind) => {
                self.cx.breaker.on_list_started(kind);
                self.cx.cache.on_list_started(kind);
            }
            Event::ListDone(kind) => {
                self.cx.breaker.on_list_done(kind);
                self.on_watch_recovered();
                self.cx.cache.on_list_done(&mut self.cx.timers, kind);
            }
            Event::Start => {
                self.started = true;
                self.cx.cache.requeue_all();
            }
            Event::Api(id, result) => self.on_api(id, result),
            Event::Cloud(id, reply) => {
                if let Some((caller, handler)) = self.cx.replies.cloud.take(id) {
                    self.run(caller, |reconciler, cx| handler(reconciler, cx, reply));
                }
            }
            Event::Inquired(id, answer) => {
                if let Some((caller, handler)) = self.cx.replies.inquiries.take(id) {
                    self.run(caller, |reconciler, cx| handler(reconciler, cx, answer));
                }
            }
            Event::JobDone(result) => self.run(result.caller, |reconciler, cx| {
                reconciler.on_job(cx, result.solution)
            }),
            Event::Tick => {}
        }
    }

    fn on_api(&mut self, id: CallId, result: ApiResult) {
        let Context {
            now,
            cache,
            outbox,
            timers,
            drainer,
            ..
        } = &mut self.cx;
        let Some((caller, call)) = outbox.finish_api_call(id) else {
            return;
        };
        match caller {
            Caller::Cache => cache.on_write_result(outbox, timers, id, &call, result),
            Caller::Drainer => drainer.on_result(cache, outbox, *now, call, result),
            Caller::Reconciler(caller) => {
                self.run(caller, |reconciler, cx| reconciler.on_api(cx, call, result))
            }
        }
    }

    fn on_watch_event(&mut self, kind: Kind) {
        if self.cx.breaker.trust_watch(kind) {
            self.on_watch_recovered();
        }
    }

    /// Wakes the drains and the disruption commands, which may have been waiting for the watch.
    fn on_watch_recovered(&mut self) {
        let cx = &mut self.cx;
        cx.drainer.requeue_all(&mut cx.cache);
        for pool in cx.cache.keys(Kind::NodePool) {
            cx.cache.requeue(&pool);
        }
    }

    /// Runs one method of a reconciler, with the answers to its calls addressed to it.
    fn run(&mut self, id: ReconcilerId, method: impl FnOnce(&mut dyn Reconciler, &mut Context)) {
        if let Some(entry) = self.reconcilers.get_mut(id.0).filter(|entry| entry.enabled) {
            self.cx.outbox.reply_to(id);
            method(entry.reconciler.as_mut(), &mut self.cx);
        }
    }

    fn reconcile(&mut self) {
        for round in 0..MAX_ROUNDS {
            let changes = self.cx.cache.take_changes();
            if round > 0 && changes.is_empty() {
                return;
            }
            self.cx
                .drainer
                .retry_blocked_evictions(&mut self.cx.cache, self.cx.now, &changes);
            metrics::time_pods(&mut self.cx, &changes);
            for position in 0..self.reconcilers.len() {
                self.run(ReconcilerId(position), |reconciler, cx| {
                    reconciler.reconcile(cx, &changes)
                });
            }
        }
        self.cx
            .outbox
            .warn("a step did not come to rest; this is a fault in Joiner".to_owned());
    }
}
