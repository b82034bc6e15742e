//! The step.

use joiner_model::Timestamp;

use crate::classes::Classes;
use crate::context::{Caller, Context, Part};
use crate::disruption::Disrupter;
use crate::interruption::Interruptions;
use crate::job::Outcome;
use crate::landing::Landing;
use crate::lifecycle::Lifecycle;
use crate::pools::Pools;
use crate::provision::Provisioner;
use crate::sweep::Sweeper;
use crate::verdict::{self, Verdicts};
use crate::{Action, Config, Event, Index, Metric, metrics};

/// Parts react to each other's edits within a step. One that never comes to rest must not hang the controller.
const MAX_ROUNDS: usize = 32;

pub struct Engine {
    cx: Context,
    parts: Parts,
    started: bool,
}

#[derive(Default)]
struct Parts {
    interruptions: Interruptions,
    sweeper: Sweeper,
    classes: Classes,
    verdicts: Verdicts,
    lifecycle: Lifecycle,
    landing: Landing,
    provisioner: Provisioner,
    disrupter: Disrupter,
    pools: Pools,
}

impl Parts {
    fn of(&mut self, caller: Caller) -> Option<&mut dyn Part> {
        Some(match caller {
            Caller::Writes | Caller::Drain => return None,
            Caller::Classes => &mut self.classes,
            Caller::Verdict => &mut self.verdicts,
            Caller::Lifecycle => &mut self.lifecycle,
            Caller::Landing => &mut self.landing,
            Caller::Sweeper => &mut self.sweeper,
            Caller::Disruption => &mut self.disrupter,
            Caller::Interruption => &mut self.interruptions,
        })
    }
}

impl Engine {
    pub fn new(config: Config) -> Self {
        let parts = Parts { classes: Classes::new(&config), ..Parts::default() };
        Self { cx: Context::new(config), parts, started: false }
    }

    pub fn step(&mut self, now: Timestamp, event: Event) -> Vec<Action> {
        self.cx.advance(now);
        self.take_in(event);
        if self.started {
            self.reconcile();
        } else {
            self.cx.index.take_changes();
        }
        self.cx.take_actions()
    }

    /// When to send [`Event::Tick`]. Ask again after every step.
    pub fn next_wake(&self) -> Option<Timestamp> {
        let Parts { interruptions, sweeper, classes, verdicts, lifecycle, landing, provisioner, disrupter, pools } =
            &self.parts;
        let parts: [&dyn Part; 9] =
            [interruptions, sweeper, classes, verdicts, lifecycle, landing, provisioner, disrupter, pools];
        parts.iter().filter_map(|part| part.next_wake()).chain(self.cx.next_wake()).min().filter(|_| self.started)
    }

    pub fn index(&self) -> &Index {
        &self.cx.index
    }

    /// Every gauge's present value, for a scrape. [`crate::NodeGauges`] has those of single nodes.
    pub fn gauges(&self) -> Vec<Metric> {
        let mut gauges = metrics::gauges(&self.cx.index, self.parts.provisioner.unplaced());
        gauges.extend(verdict::gauges(&self.cx.index));
        gauges.extend(self.parts.disrupter.gauges(&self.cx));
        gauges.extend(self.cx.breaker.gauges());
        gauges
    }

    /// Whether a watch has failed or is listing again.
    pub fn is_blind(&self) -> bool {
        self.cx.breaker.is_blind()
    }

    fn take_in(&mut self, event: Event) {
        let cx = &mut self.cx;
        let parts = &mut self.parts;
        match event {
            Event::Applied(object) => cx.watched(object),
            Event::Deleted(key) => {
                cx.watch_works(key.kind);
                cx.removed(&key);
            }
            Event::WatchFailed(kind) => cx.watch_failed(kind),
            Event::ListStarted(kind) => cx.list_started(kind),
            Event::ListDone(kind) => cx.list_done(kind),
            Event::Start => {
                self.started = true;
                cx.index.touch_all();
            }
            Event::Api(id, result) => match cx.answered_api(id) {
                Some((Caller::Writes, call)) => cx.on_write_result(id, &call, result),
                Some((Caller::Drain, call)) => cx.on_drain_result(call, result),
                Some((caller, call)) => {
                    if let Some(part) = parts.of(caller) {
                        part.on_api(cx, call, result);
                    }
                }
                None => {}
            },
            Event::Cloud(id, reply) => {
                if let Some((caller, call)) = cx.answered_cloud(id)
                    && let Some(part) = parts.of(caller)
                {
                    part.on_cloud(cx, call, reply);
                }
            }
            Event::Inquired(id, answer) => parts.verdicts.on_inquiry(cx, id, answer),
            Event::JobDone(result) => match result.0 {
                Outcome::Provision(packed) => parts.provisioner.on_job(cx, *packed),
                Outcome::Disrupt(outcome) => parts.disrupter.on_job(cx, *outcome),
            },
            Event::Tick => {}
        }
    }

    fn reconcile(&mut self) {
        let cx = &mut self.cx;
        let parts = &mut self.parts;
        for round in 0..MAX_ROUNDS {
            let changes = cx.index.take_changes();
            if round > 0 && changes.is_empty() {
                return;
            }
            cx.heed_budgets(&changes);
            metrics::time_pods(cx, &changes);
            parts.interruptions.reconcile(cx, &changes);
            parts.sweeper.reconcile(cx, &changes);
            // Seats are restored before anything is planned, and a drain learns of the plan that it has to wait for.
            parts.landing.restore(cx, &changes);
            parts.provisioner.reconcile(cx, &changes);
            if !cx.dry_run {
                parts.classes.reconcile(cx, &changes);
                // A deleted claim is held for its verdict before its instance can be ended.
                parts.verdicts.reconcile(cx, &changes);
                parts.lifecycle.reconcile(cx, &changes);
                parts.landing.reconcile(cx, &changes);
                parts.pools.reconcile(cx, &changes);
            }
            parts.disrupter.reconcile(cx, &changes);
        }
        cx.warn("a step did not come to rest; this is a fault in Joiner".to_owned());
    }
}
