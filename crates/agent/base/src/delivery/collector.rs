//! Gives sources their turns, within one memory budget, and moves their checkpoints on acknowledgement.
//!
//! It is synchronous and is told the time. `step` hands out parcels; `delivered` takes the outcome back.
//!
//! Logs are lost only when a file is truncated or deleted before the agent has it open, when CloudWatch rejects them
//! for good, or when both the spool and the allowance for deleted files are used up. Each case is counted.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::Value;

use super::batch::BatchSet;
use super::checkpoints::Checkpoints;
use super::source::{Source, SourceContext};
use super::source_state::{BUSY_POLL, Readiness, Retry, SourceState, size};
use super::spool::Spool;
use crate::status::AgentStatus;

/// Jitter adds up to as much again.
const LONGEST_OUTAGE_PAUSE: Duration = Duration::from_millis(2500);
const LONGEST_REFUSAL_PAUSE: Duration = Duration::from_secs(10);
const INVALID_ATTEMPTS: u32 = 3;
/// How long a deleted file may wait for a slow but working CloudWatch before it is spooled.
const ORPHAN_PATIENCE: Duration = Duration::from_secs(5);
/// By then every source that still exists has been found again.
const FORGET_UNCLAIMED_AFTER: Duration = Duration::from_secs(3600);
const SPOOL: &str = "spool";

#[derive(Clone, Debug)]
pub struct DeliveryLimits {
    pub calls: usize,
    /// For batches that are not yet acknowledged.
    pub buffer_bytes: usize,
    pub spool_bytes: u64,
    /// Deleted files take up the node's disk for as long as they are held open.
    pub orphaned_bytes: u64,
    pub flush_interval: Duration,
}

/// Finds sources as they appear.
pub trait Discovery: Send {
    fn discover(&mut self, sources: &mut Sources, context: &SourceContext);
}

pub struct Sources {
    states: BTreeMap<String, SourceState>,
    pub checkpoints: Checkpoints,
}

impl Sources {
    pub fn has(&self, key: &str) -> bool {
        self.states.contains_key(key)
    }

    pub fn add(&mut self, key: String, source: impl Source + 'static, now: Instant) {
        self.states.insert(key, SourceState::new(Box::new(source), now));
    }
}

/// A parcel on its way. Batches are taken off its front as they are acknowledged.
pub struct Delivery {
    key: String,
    pub batches: BatchSet,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Failure {
    /// Throttling, an outage, no credentials: every call would fail.
    Unavailable,
    /// Calls for other groups may still pass.
    Refused,
    /// CloudWatch objects to the batch itself.
    Invalid,
}

pub struct Collector {
    pub sources: Sources,
    discoveries: Vec<Box<dyn Discovery>>,
    limits: DeliveryLimits,
    spool: Option<Spool>,
    spool_retry: Retry,
    outage: Retry,
    status: Arc<AgentStatus>,
    closing: bool,
    turns: u64,
    next_discovery: Instant,
    forget_at: Option<Instant>,
}

impl Collector {
    /// Without a state folder nothing is stored or resumed.
    pub fn new(state: Option<PathBuf>, limits: DeliveryLimits, status: Arc<AgentStatus>, now: Instant) -> Self {
        let checkpoints = Checkpoints::open(state.as_deref(), status.clone());
        let mut sources = Sources { states: BTreeMap::new(), checkpoints };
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

    /// Returns the parcels to deliver, and how long to wait for an outcome before the next step.
    pub fn step(&mut self, now: Instant) -> (Vec<Delivery>, Duration) {
        let status = self.status.clone();
        let context = SourceContext { now, closing: self.closing, status: &status };
        self.discover(&context);
        self.poll(&context);
        let mut moved = self.rescue(&context);
        let mut deliveries = Vec::new();
        for (key, readiness) in self.ready(&context) {
            if self.may_call(readiness, now) {
                moved |= self.take_turn(key, &context, &mut deliveries);
            }
        }
        self.measure(now);
        (deliveries, if moved { Duration::ZERO } else { BUSY_POLL })
    }

    pub fn delivered(&mut self, delivery: Delivery, outcome: Result<(), Failure>, now: Instant) {
        let Delivery { key, mut batches } = delivery;
        let Some(state) = self.sources.states.get_mut(&key) else { return };
        state.in_flight = None;
        match outcome {
            Ok(()) => (self.outage, state.retry) = Default::default(),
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
            let detail = format!("CloudWatch calls their batch for {} invalid", batch.destination.log_stream_name);
            self.status.dropped("invalid", batch.events as u64, detail);
            state.invalid_attempts = 0;
        }
        if batches.is_empty() {
            let status = self.status.clone();
            self.commit(&key, &SourceContext { now, closing: self.closing, status: &status });
        } else {
            state.put_back(batches);
        }
    }

    /// From now on each source is read to its end once, whatever is still incomplete included.
    pub fn close(&mut self, now: Instant) {
        self.closing = true;
        self.next_discovery = now;
        self.sources.states.values_mut().for_each(|state| state.poll_soon(now));
    }

    /// Stops waiting for the calls that are out, and spools whatever would otherwise go with this process.
    pub fn give_up(&mut self, now: Instant) {
        for state in self.sources.states.values_mut().filter(|state| state.in_flight.is_some()) {
            state.in_flight = None;
            state.source.rewind();
        }
        self.outage.fail(now, LONGEST_OUTAGE_PAUSE);
        let status = self.status.clone();
        while self.rescue(&SourceContext { now, closing: true, status: &status }) {}
    }

    /// Whether, as of the last step, everything has been acknowledged.
    pub fn is_drained(&self) -> bool {
        self.sources.states.values().all(|state| state.in_flight.is_none() && (state.flushed || !state.has_work()))
    }

    fn discover(&mut self, context: &SourceContext) {
        if context.now < self.next_discovery {
            return;
        }
        self.next_discovery = context.now + BUSY_POLL;
        self.discoveries.iter_mut().for_each(|discovery| discovery.discover(&mut self.sources, context));
        let Sources { states, checkpoints } = &mut self.sources;
        checkpoints.retry_if_failed();
        if self.forget_at.take_if(|at| context.now >= *at).is_some() {
            let unclaimed: Vec<_> =
                checkpoints.keys().filter(|key| !states.contains_key(*key)).map(String::from).collect();
            unclaimed.iter().for_each(|key| checkpoints.set(key, &Value::Null));
        }
    }

    fn poll(&mut self, context: &SourceContext) {
        let Sources { states, checkpoints } = &mut self.sources;
        states.retain(|key, state| {
            state.poll(key, context);
            let over = state.backlog.ended && state.in_flight.is_none() && !state.has_work();
            if over {
                checkpoints.set(key, &Value::Null);
            }
            !over
        });
    }

    fn ready(&self, context: &SourceContext) -> Vec<(String, Readiness)> {
        let states = self.sources.states.iter().map(|(key, state)| (state.last_turn, key, state.readiness(context)));
        let mut ready: Vec<_> = states.filter(|(.., readiness)| *readiness != Readiness::No).collect();
        ready.sort_by_key(|(last_turn, ..)| *last_turn);
        ready.into_iter().map(|(_, key, readiness)| (key.clone(), readiness)).collect()
    }

    fn may_call(&self, readiness: Readiness, now: Instant) -> bool {
        let calls = self.sources.states.values().filter(|state| state.in_flight.is_some()).count();
        let most = if readiness == Readiness::Now && !self.outage.is_failing() { self.limits.calls } else { 1 };
        calls < most && self.outage.allows(now) && (calls == 0 || self.buffered_bytes() < self.limits.buffer_bytes)
    }

    fn buffered_bytes(&self) -> usize {
        self.sources.states.values().map(SourceState::buffered_bytes).sum()
    }

    /// Returns whether the lane moved on without a call, as it does when all it read was filtered out.
    fn take_turn(&mut self, key: String, context: &SourceContext, deliveries: &mut Vec<Delivery>) -> bool {
        self.turns += 1;
        self.shed_remainders();
        let Some(state) = self.sources.states.get_mut(&key) else { return false };
        state.last_turn = self.turns;
        let Some(batches) = state.read(&key, context) else { return false };
        if batches.is_empty() {
            self.commit(&key, context);
            return true;
        }
        state.rest_until(context.now + self.limits.flush_interval);
        state.in_flight = Some(size(&batches));
        deliveries.push(Delivery { key, batches });
        false
    }

    /// When remainders alone fill the budget, repeating their delivered parts is the lesser evil.
    fn shed_remainders(&mut self) {
        let states = &mut self.sources.states;
        while states.values().map(|state| size(&state.remainder)).sum::<usize>() > self.limits.buffer_bytes {
            let Some(state) = states.values_mut().max_by_key(|state| size(&state.remainder)) else { return };
            state.remainder.clear();
            state.source.rewind();
        }
    }

    fn commit(&mut self, key: &str, context: &SourceContext) {
        let Sources { states, checkpoints } = &mut self.sources;
        let Some(state) = states.get_mut(key) else { return };
        if let Some(position) = state.commit(context) {
            checkpoints.set(key, &position);
        }
        state.poll(key, context);
    }

    /// Spools one parcel of each lane that is about to lose logs. Returns whether there was any.
    fn rescue(&mut self, context: &SourceContext) -> bool {
        let endangered = |state: &SourceState| {
            let stalled = self.outage.is_failing() || state.retry.is_failing() && !state.backlog.expendable;
            let overdue = state.orphaned_since.is_some_and(|since| context.now - since > ORPHAN_PATIENCE);
            state.has_work() && !state.flushed && (overdue || stalled && state.backlog.at_risk)
        };
        let mut keys: Vec<_> = self.sources.states.iter().filter(|(_, state)| endangered(state)).collect();
        // If the spool is nearly full, the quietest containers get what is left.
        keys.sort_by_key(|(_, state)| state.backlog.bytes);
        let keys: Vec<_> = keys.into_iter().map(|(key, _)| key.clone()).collect();
        let mut moved = false;
        for key in keys {
            moved |= self.spool_retry.allows(context.now) && self.spool_parcel(&key, context);
        }
        moved || self.spool_retry.is_failing() && self.drop_excess(context)
    }

    fn spool_parcel(&mut self, key: &str, context: &SourceContext) -> bool {
        let (Some(spool), Some(state)) = (&self.spool, self.sources.states.get_mut(key)) else { return false };
        let Some(mut batches) = state.read(key, context) else { return false };
        while let Some(batch) = batches.front() {
            if let Err(error) = spool.store(batch) {
                self.status.report_problem("spooling", format_args!("{error:#}; deleted files are held open instead"));
                self.spool_retry.fail(context.now, LONGEST_OUTAGE_PAUSE);
                state.put_back(batches);
                return false;
            }
            batches.pop_front();
        }
        self.status.resolve_problem("spooling");
        self.spool_retry = Retry::default();
        self.commit(key, context);
        if let Some(spool) = self.sources.states.get_mut(SPOOL) {
            spool.flushed = false;
            spool.poll_soon(context.now);
            spool.poll(SPOOL, context);
        }
        true
    }

    /// Past the allowance for deleted files, the lane that holds most gives up its oldest logs.
    fn drop_excess(&mut self, context: &SourceContext) -> bool {
        let states = &mut self.sources.states;
        if states.values().map(|state| state.backlog.orphaned_bytes).sum::<u64>() <= self.limits.orphaned_bytes {
            return false;
        }
        let loudest = states.iter_mut().max_by_key(|(_, state)| state.backlog.orphaned_bytes);
        let Some((key, state)) = loudest.filter(|(_, state)| state.has_work()) else { return false };
        let Some(batches) = state.read(key, context) else { return false };
        let key = key.clone();
        let events = batches.iter().map(|batch| batch.events as u64).sum();
        self.status.dropped(
            "spool_full",
            events,
            format_args!("{key} has been deleted and there is no room to keep it"),
        );
        self.commit(&key, context);
        true
    }

    fn measure(&self, now: Instant) {
        let states = || self.sources.states.values();
        let oldest = states().filter_map(|state| state.behind_since).min();
        self.status.lag_seconds.set(oldest.map_or(0, |since| (now - since).as_secs() as i64));
        self.status.lag_bytes.set(states().map(|state| state.backlog.bytes as i64).sum());
        self.status.buffered_bytes.set(self.buffered_bytes() as i64);
        self.status.sources.set((states().count() - usize::from(self.spool.is_some())) as i64);
        self.status.beat();
    }
}
