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

use super::checkpoints::Checkpoints;
use super::lane::{BUSY_POLL, Lane, Readiness, Retry, size};
use super::parcel::Parcel;
use super::source::{Source, Turn};
use super::spool::Spool;
use crate::status::Status;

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
pub struct Limits {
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
    fn discover(&mut self, sources: &mut Sources, turn: &Turn);
}

pub struct Sources {
    lanes: BTreeMap<String, Lane>,
    pub checkpoints: Checkpoints,
}

impl Sources {
    pub fn has(&self, key: &str) -> bool {
        self.lanes.contains_key(key)
    }

    pub fn add(&mut self, key: String, source: impl Source + 'static, now: Instant) {
        self.lanes.insert(key, Lane::new(Box::new(source), now));
    }
}

/// A parcel on its way. Batches are taken off its front as they are acknowledged.
pub struct Delivery {
    key: String,
    pub parcel: Parcel,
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
    limits: Limits,
    spool: Option<Spool>,
    spool_retry: Retry,
    outage: Retry,
    status: Arc<Status>,
    closing: bool,
    turns: u64,
    next_discovery: Instant,
    forget_at: Option<Instant>,
}

impl Collector {
    /// Without a state folder nothing is stored or resumed.
    pub fn new(state: Option<PathBuf>, limits: Limits, status: Arc<Status>, now: Instant) -> Self {
        let checkpoints = Checkpoints::open(state.as_deref(), status.clone());
        let mut sources = Sources { lanes: BTreeMap::new(), checkpoints };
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
        let turn = Turn { now, closing: self.closing, status: &status };
        self.discover(&turn);
        self.poll(&turn);
        let mut moved = self.rescue(&turn);
        let mut deliveries = Vec::new();
        for (key, readiness) in self.ready(&turn) {
            if self.may_call(readiness, now) {
                moved |= self.take_turn(key, &turn, &mut deliveries);
            }
        }
        self.measure(now);
        (deliveries, if moved { Duration::ZERO } else { BUSY_POLL })
    }

    pub fn delivered(&mut self, delivery: Delivery, outcome: Result<(), Failure>, now: Instant) {
        let Delivery { key, mut parcel } = delivery;
        let Some(lane) = self.sources.lanes.get_mut(&key) else { return };
        lane.in_flight = None;
        match outcome {
            Ok(()) => (self.outage, lane.retry) = Default::default(),
            Err(Failure::Unavailable) => {
                self.outage.fail(now, LONGEST_OUTAGE_PAUSE);
                lane.retry.fail(now, LONGEST_OUTAGE_PAUSE);
            }
            Err(failure) => {
                self.outage = Retry::default();
                lane.retry.fail(now, LONGEST_REFUSAL_PAUSE);
                lane.invalid_attempts += u32::from(failure == Failure::Invalid);
            }
        }
        if outcome == Err(Failure::Invalid)
            && lane.invalid_attempts >= INVALID_ATTEMPTS
            && let Some(batch) = parcel.pop_front()
        {
            let detail = format!("CloudWatch calls their batch for {} invalid", batch.destination.log_stream_name);
            self.status.dropped("invalid", batch.events as u64, detail);
            lane.invalid_attempts = 0;
        }
        if parcel.is_empty() {
            let status = self.status.clone();
            self.commit(&key, &Turn { now, closing: self.closing, status: &status });
        } else {
            lane.put_back(parcel);
        }
    }

    /// From now on each source is read to its end once, whatever is still incomplete included.
    pub fn close(&mut self, now: Instant) {
        self.closing = true;
        self.next_discovery = now;
        self.sources.lanes.values_mut().for_each(|lane| lane.poll_soon(now));
    }

    /// Stops waiting for the calls that are out, and spools whatever would otherwise go with this process.
    pub fn give_up(&mut self, now: Instant) {
        for lane in self.sources.lanes.values_mut().filter(|lane| lane.in_flight.is_some()) {
            lane.in_flight = None;
            lane.source.rewind();
        }
        self.outage.fail(now, LONGEST_OUTAGE_PAUSE);
        let status = self.status.clone();
        while self.rescue(&Turn { now, closing: true, status: &status }) {}
    }

    /// Whether, as of the last step, everything has been acknowledged.
    pub fn is_drained(&self) -> bool {
        self.sources.lanes.values().all(|lane| lane.in_flight.is_none() && (lane.flushed || !lane.has_work()))
    }

    fn discover(&mut self, turn: &Turn) {
        if turn.now < self.next_discovery {
            return;
        }
        self.next_discovery = turn.now + BUSY_POLL;
        self.discoveries.iter_mut().for_each(|discovery| discovery.discover(&mut self.sources, turn));
        let Sources { lanes, checkpoints } = &mut self.sources;
        checkpoints.retry_if_failed();
        if self.forget_at.take_if(|at| turn.now >= *at).is_some() {
            let unclaimed: Vec<_> =
                checkpoints.keys().filter(|key| !lanes.contains_key(*key)).map(String::from).collect();
            unclaimed.iter().for_each(|key| checkpoints.set(key, &Value::Null));
        }
    }

    fn poll(&mut self, turn: &Turn) {
        let Sources { lanes, checkpoints } = &mut self.sources;
        lanes.retain(|key, lane| {
            lane.poll(key, turn);
            let over = lane.backlog.ended && lane.in_flight.is_none() && !lane.has_work();
            if over {
                checkpoints.set(key, &Value::Null);
            }
            !over
        });
    }

    fn ready(&self, turn: &Turn) -> Vec<(String, Readiness)> {
        let lanes = self.sources.lanes.iter().map(|(key, lane)| (lane.last_turn, key, lane.readiness(turn)));
        let mut ready: Vec<_> = lanes.filter(|(.., readiness)| *readiness != Readiness::No).collect();
        ready.sort_by_key(|(last_turn, ..)| *last_turn);
        ready.into_iter().map(|(_, key, readiness)| (key.clone(), readiness)).collect()
    }

    fn may_call(&self, readiness: Readiness, now: Instant) -> bool {
        let calls = self.sources.lanes.values().filter(|lane| lane.in_flight.is_some()).count();
        let most = if readiness == Readiness::Now && !self.outage.is_failing() { self.limits.calls } else { 1 };
        calls < most && self.outage.allows(now) && (calls == 0 || self.buffered_bytes() < self.limits.buffer_bytes)
    }

    fn buffered_bytes(&self) -> usize {
        self.sources.lanes.values().map(Lane::buffered_bytes).sum()
    }

    /// Returns whether the lane moved on without a call, as it does when all it read was filtered out.
    fn take_turn(&mut self, key: String, turn: &Turn, deliveries: &mut Vec<Delivery>) -> bool {
        self.turns += 1;
        self.shed_remainders();
        let Some(lane) = self.sources.lanes.get_mut(&key) else { return false };
        lane.last_turn = self.turns;
        let Some(parcel) = lane.read(&key, turn) else { return false };
        if parcel.is_empty() {
            self.commit(&key, turn);
            return true;
        }
        lane.rest_until(turn.now + self.limits.flush_interval);
        lane.in_flight = Some(size(&parcel));
        deliveries.push(Delivery { key, parcel });
        false
    }

    /// When remainders alone fill the budget, repeating their delivered parts is the lesser evil.
    fn shed_remainders(&mut self) {
        let lanes = &mut self.sources.lanes;
        while lanes.values().map(|lane| size(&lane.remainder)).sum::<usize>() > self.limits.buffer_bytes {
            let Some(lane) = lanes.values_mut().max_by_key(|lane| size(&lane.remainder)) else { return };
            lane.remainder.clear();
            lane.source.rewind();
        }
    }

    fn commit(&mut self, key: &str, turn: &Turn) {
        let Sources { lanes, checkpoints } = &mut self.sources;
        let Some(lane) = lanes.get_mut(key) else { return };
        if let Some(position) = lane.commit(turn) {
            checkpoints.set(key, &position);
        }
        lane.poll(key, turn);
    }

    /// Spools one parcel of each lane that is about to lose logs. Returns whether there was any.
    fn rescue(&mut self, turn: &Turn) -> bool {
        let endangered = |lane: &Lane| {
            let stalled = self.outage.is_failing() || lane.retry.is_failing() && !lane.backlog.expendable;
            let overdue = lane.orphaned_since.is_some_and(|since| turn.now - since > ORPHAN_PATIENCE);
            lane.has_work() && !lane.flushed && (overdue || stalled && lane.backlog.at_risk)
        };
        let mut keys: Vec<_> = self.sources.lanes.iter().filter(|(_, lane)| endangered(lane)).collect();
        // If the spool is nearly full, the quietest containers get what is left.
        keys.sort_by_key(|(_, lane)| lane.backlog.bytes);
        let keys: Vec<_> = keys.into_iter().map(|(key, _)| key.clone()).collect();
        let mut moved = false;
        for key in keys {
            moved |= self.spool_retry.allows(turn.now) && self.spool_parcel(&key, turn);
        }
        moved || self.spool_retry.is_failing() && self.drop_excess(turn)
    }

    fn spool_parcel(&mut self, key: &str, turn: &Turn) -> bool {
        let (Some(spool), Some(lane)) = (&self.spool, self.sources.lanes.get_mut(key)) else { return false };
        let Some(mut parcel) = lane.read(key, turn) else { return false };
        while let Some(batch) = parcel.front() {
            if let Err(error) = spool.store(batch) {
                self.status.problem("spooling", format_args!("{error:#}; deleted files are held open instead"));
                self.spool_retry.fail(turn.now, LONGEST_OUTAGE_PAUSE);
                lane.put_back(parcel);
                return false;
            }
            parcel.pop_front();
        }
        self.status.resolved("spooling");
        self.spool_retry = Retry::default();
        self.commit(key, turn);
        if let Some(spool) = self.sources.lanes.get_mut(SPOOL) {
            spool.flushed = false;
            spool.poll_soon(turn.now);
            spool.poll(SPOOL, turn);
        }
        true
    }

    /// Past the allowance for deleted files, the lane that holds most gives up its oldest logs.
    fn drop_excess(&mut self, turn: &Turn) -> bool {
        let lanes = &mut self.sources.lanes;
        if lanes.values().map(|lane| lane.backlog.orphaned_bytes).sum::<u64>() <= self.limits.orphaned_bytes {
            return false;
        }
        let loudest = lanes.iter_mut().max_by_key(|(_, lane)| lane.backlog.orphaned_bytes);
        let Some((key, lane)) = loudest.filter(|(_, lane)| lane.has_work()) else { return false };
        let Some(parcel) = lane.read(key, turn) else { return false };
        let key = key.clone();
        let events = parcel.iter().map(|batch| batch.events as u64).sum();
        self.status.dropped(
            "spool_full",
            events,
            format_args!("{key} has been deleted and there is no room to keep it"),
        );
        self.commit(&key, turn);
        true
    }

    fn measure(&self, now: Instant) {
        let lanes = || self.sources.lanes.values();
        let oldest = lanes().filter_map(|lane| lane.behind_since).min();
        self.status.lag_seconds.set(oldest.map_or(0, |since| (now - since).as_secs() as i64));
        self.status.lag_bytes.set(lanes().map(|lane| lane.backlog.bytes as i64).sum());
        self.status.buffered_bytes.set(self.buffered_bytes() as i64);
        self.status.sources.set((lanes().count() - usize::from(self.spool.is_some())) as i64);
        self.status.beat();
    }
}
