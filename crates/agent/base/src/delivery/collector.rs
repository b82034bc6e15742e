//! Reads the sources in turns, within one memory budget, and moves their checkpoints on
//! acknowledgement.
//!
//! The collector is synchronous and is told the time. [`Collector::step`] hands out batches to
//! send, and [`Collector::delivered`] takes the outcome back.
//!
//! Logs are lost only when a file is truncated or deleted before the agent has it open, when
//! CloudWatch rejects them for good, or when both the spool and the allowance for deleted files are
//! used up. Each case is counted.

mod spooling;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::Value;

use super::batch::BatchSet;
use super::checkpoints::Checkpoints;
use super::source::{Source, SourceContext};
use super::source_state::{BUSY_POLL, Retry, SourceReadiness, SourceState, size};
use super::spool::Spool;
use crate::status::{AgentStatus, DropReason};

/// Jitter can make a pause up to twice this long.
const LONGEST_OUTAGE_PAUSE: Duration = Duration::from_millis(2500);
const LONGEST_REFUSAL_PAUSE: Duration = Duration::from_secs(10);
const INVALID_ATTEMPTS: u32 = 3;
/// This long after the start, every source that still exists has been found again. The checkpoints
/// of the others are removed.
const FORGET_UNCLAIMED_AFTER: Duration = Duration::from_secs(3600);
const SPOOL: &str = "spool";

/// The limits on the calls, memory and disk space that delivery may use.
#[derive(Clone, Debug)]
pub struct DeliveryLimits {
    /// The number of calls that may be in flight at once.
    pub calls: usize,
    /// The memory for batches that are not yet acknowledged.
    pub buffer_bytes: usize,
    pub spool_bytes: u64,
    /// The allowance for deleted files, which take up the node's disk for as long as the agent
    /// holds them open.
    pub orphaned_bytes: u64,
    /// A source with only a little to send makes at most one call in this time.
    pub flush_interval: Duration,
}

/// Finds sources as they appear.
pub trait Discovery: Send {
    fn discover(&mut self, sources: &mut Sources, context: &SourceContext);
}

/// The sources that are being read, by their keys. A source's key also names its checkpoint.
pub struct Sources {
    states: BTreeMap<String, SourceState>,
    pub checkpoints: Checkpoints,
}

impl Sources {
    pub fn has(&self, key: &str) -> bool {
        self.states.contains_key(key)
    }

    pub fn add(&mut self, key: String, source: impl Source + 'static, now: Instant) {
        self.states
            .insert(key, SourceState::new(Box::new(source), now));
    }
}

/// The batches of one source that are being sent. Each is taken off the front when it is
/// acknowledged.
pub struct Delivery {
    key: String,
    pub batches: BatchSet,
}

/// Why a call failed, which decides whether one source or all of them back off.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Failure {
    /// Every call would fail, because of throttling, an outage or a lack of credentials.
    Unavailable,
    /// This log group is refused, but calls for other groups may still pass.
    Refused,
    /// CloudWatch objects to the batch itself.
    Invalid,
}

/// Decides which source is read next, and what happens to its batches after a call.
pub struct Collector {
    pub sources: Sources,
    discoveries: Vec<Box<dyn Discovery>>,
    limits: DeliveryLimits,
    spool: Option<Spool>,
    spool_retry: Retry,
    /// The backoff for failures that affect every source.
    outage: Retry,
    status: Arc<AgentStatus>,
    closing: bool,
    turns: u64,
    next_discovery: Instant,
    forget_at: Option<Instant>,
}

impl Collector {
    /// Creates a collector. Without a `state` folder, nothing is stored or resumed.
    pub fn new(
        state: Option<PathBuf>,
        limits: DeliveryLimits,
        status: Arc<AgentStatus>,
        now: Instant,
    ) -> Self {
        let checkpoints = Checkpoints::open(state.as_deref(), status.clone());
        let mut sources = Sources {
            states: BTreeMap::new(),
            checkpoints,
        };
        let spool = state.map(|state| Spool::open(&state, limits.spool_bytes, status.clone()));
        if let Some(spool) = &spool {
            sources.add(SPOOL.to_owned(), spool.clone(), now);
        }
        Self {
            sources,
            discoveries: Vec::new(),
            limits,
            spool,
            spool_retry: Retry::default(),
            outage: Retry::default(),
            status,
            closing: false,
            turns: 0,
            next_discovery: now,
            forget_at: Some(now + FORGET_UNCLAIMED_AFTER),
        }
    }

    pub fn add_discovery(&mut self, discovery: impl Discovery + 'static) {
        self.discoveries.push(Box::new(discovery));
    }

    /// Returns the batches to deliver, and how long to wait for an outcome before the next step.
    pub fn step(&mut self, now: Instant) -> (Vec<Delivery>, Duration) {
        let status = self.status.clone();
        let context = SourceContext {
            now,
            closing: self.closing,
            status: &status,
        };
        self.discover(&context);
        self.poll(&context);
        let mut moved = self.spool_at_risk(&context);
        let mut deliveries = Vec::new();
        for (key, readiness) in self.ready(&context) {
            if self.may_call(readiness, now) {
                moved |= self.take_turn(key, &context, &mut deliveries);
            }
        }
        self.measure(now);
        (deliveries, if moved { Duration::ZERO } else { BUSY_POLL })
    }

    /// Takes back a delivery, from which the acknowledged batches have been removed. If none is
    /// left, the source's checkpoint moves.
    pub fn delivered(&mut self, delivery: Delivery, outcome: Result<(), Failure>, now: Instant) {
        let Delivery { key, mut batches } = delivery;
        let Some(state) = self.sources.states.get_mut(&key) else {
            return;
        };
        state.in_flight = None;
        match outcome {
            Ok(()) => {
                self.outage = Retry::default();
                state.retry = Retry::default();
            }
            Err(Failure::Unavailable) => {
                self.outage.fail(now, LONGEST_OUTAGE_PAUSE);
                state.retry.fail(now, LONGEST_OUTAGE_PAUSE);
            }
            Err(failure) => {
                self.outage = Retry::default();
                state.retry.fail(now, LONGEST_REFUSAL_PAUSE);
                state.invalid_attempts += u32::from(failure == Failure::Invalid);
            }
        }
        if outcome == Err(Failure::Invalid)
            && state.invalid_attempts >= INVALID_ATTEMPTS
            && let Some(batch) = batches.pop_front()
        {
            let detail = format!(
                "CloudWatch calls their batch for {} invalid",
                batch.destination.log_stream_name
            );
            self.status
                .dropped(DropReason::Invalid, batch.events as u64, detail);
            state.invalid_attempts = 0;
        }
        if batches.is_empty() {
            let status = self.status.clone();
            self.commit(
                &key,
                &SourceContext {
                    now,
                    closing: self.closing,
                    status: &status,
                },
            );
        } else {
            state.put_back(batches);
        }
    }

    /// Starts the last flush. Each source is read to its end once, including any record that is
    /// still incomplete.
    pub fn close(&mut self, now: Instant) {
        self.closing = true;
        self.next_discovery = now;
        self.sources
            .states
            .values_mut()
            .for_each(|state| state.poll_soon(now));
    }

    /// Stops waiting for the calls in flight, and spools whatever would otherwise be lost when this
    /// process ends.
    pub fn give_up(&mut self, now: Instant) {
        for state in self
            .sources
            .states
            .values_mut()
            .filter(|state| state.in_flight.is_some())
        {
            state.in_flight = None;
            state.source.rewind();
        }
        self.outage.fail(now, LONGEST_OUTAGE_PAUSE);
        let status = self.status.clone();
        while self.spool_at_risk(&SourceContext {
            now,
            closing: true,
            status: &status,
        }) {}
    }

    /// Says whether everything had been acknowledged as of the last step.
    pub fn is_drained(&self) -> bool {
        self.sources
            .states
            .values()
            .all(|state| state.in_flight.is_none() && (state.flushed || !state.has_work()))
    }

    fn discover(&mut self, context: &SourceContext) {
        if context.now < self.next_discovery {
            return;
        }
        self.next_discovery = context.now + BUSY_POLL;
        self.discoveries
            .iter_mut()
            .for_each(|discovery| discovery.discover(&mut self.sources, context));
        let Sources {
            states,
            checkpoints,
        } = &mut self.sources;
        checkpoints.retry_if_failed();
        if self.forget_at.take_if(|at| context.now >= *at).is_some() {
            let unclaimed: Vec<_> = checkpoints
                .keys()
                .filter(|key| !states.contains_key(*key))
                .map(String::from)
                .collect();
            unclaimed
                .iter()
                .for_each(|key| checkpoints.set(key, &Value::Null));
        }
    }

    fn poll(&mut self, context: &SourceContext) {
        let Sources {
            states,
            checkpoints,
        } = &mut self.sources;
        states.retain(|key, state| {
            state.poll(key, context);
            let over = state.backlog.ended && state.in_flight.is_none() && !state.has_work();
            if over {
                checkpoints.set(key, &Value::Null);
            }
            !over
        });
    }

    /// Lists the sources that are worth a call, starting with the one that has waited longest.
    fn ready(&self, context: &SourceContext) -> Vec<(String, SourceReadiness)> {
        let states = self
            .sources
            .states
            .iter()
            .map(|(key, state)| (state.last_turn, key, state.readiness(context)));
        let mut ready: Vec<_> = states
            .filter(|(.., readiness)| *readiness != SourceReadiness::No)
            .collect();
        ready.sort_by_key(|(last_turn, ..)| *last_turn);
        ready
            .into_iter()
            .map(|(_, key, readiness)| (key.clone(), readiness))
            .collect()
    }

    fn may_call(&self, readiness: SourceReadiness, now: Instant) -> bool {
        let calls = self
            .sources
            .states
            .values()
            .filter(|state| state.in_flight.is_some())
            .count();
        let most = if readiness == SourceReadiness::Now && !self.outage.is_failing() {
            self.limits.calls
        } else {
            1
        };
        calls < most
            && self.outage.allows(now)
            && (calls == 0 || self.buffered_bytes() < self.limits.buffer_bytes)
    }

    fn buffered_bytes(&self) -> usize {
        self.sources
            .states
            .values()
            .map(SourceState::buffered_bytes)
            .sum()
    }

    /// Reads one source. Returns whether it moved on without a call, as it does when all that it
    /// read was filtered out.
    fn take_turn(
        &mut self,
        key: String,
        context: &SourceContext,
        deliveries: &mut Vec<Delivery>,
    ) -> bool {
        self.turns += 1;
        self.discard_remainders_over_budget();
        let Some(state) = self.sources.states.get_mut(&key) else {
            return false;
        };
        state.last_turn = self.turns;
        let Some(batches) = state.read(&key, context) else {
            return false;
        };
        if batches.is_empty() {
            self.commit(&key, context);
            return true;
        }
        state.set_next_flush(context.now + self.limits.flush_interval);
        state.in_flight = Some(size(&batches));
        deliveries.push(Delivery { key, batches });
        false
    }

    /// If the rests of partly delivered reads alone exceed the memory budget, discards the largest.
    /// Its source is read again, which repeats the part that was delivered but loses nothing.
    fn discard_remainders_over_budget(&mut self) {
        let states = &mut self.sources.states;
        while states
            .values()
            .map(|state| size(&state.remainder))
            .sum::<usize>()
            > self.limits.buffer_bytes
        {
            let Some(state) = states
                .values_mut()
                .max_by_key(|state| size(&state.remainder))
            else {
                return;
            };
            state.remainder.clear();
            state.source.rewind();
        }
    }

    fn commit(&mut self, key: &str, context: &SourceContext) {
        let Sources {
            states,
            checkpoints,
        } = &mut self.sources;
        let Some(state) = states.get_mut(key) else {
            return;
        };
        if let Some(position) = state.commit(context) {
            checkpoints.set(key, &position);
        }
        state.poll(key, context);
    }

    fn measure(&self, now: Instant) {
        let states = || self.sources.states.values();
        let oldest = states().filter_map(|state| state.behind_since).min();
        self.status
            .lag_seconds
            .set(oldest.map_or(0, |since| (now - since).as_secs() as i64));
        self.status
            .lag_bytes
            .set(states().map(|state| state.backlog.bytes as i64).sum());
        self.status.buffered_bytes.set(self.buffered_bytes() as i64);
        self.status
            .sources
            .set((states().count() - usize::from(self.spool.is_some())) as i64);
        self.status.record_heartbeat();
    }
}
