//! Reads the sources in turns, within one memory budget, and moves their checkpoints on
//! acknowledgement.
//!
//! The collector is synchronous and is told the time. [`Collector::step`] hands out batches to
//! send, and [`Collector::delivered`] takes the outcome back. Four times a second a step goes round
//! all sources. Any other step, and any outcome, costs the same however many sources there are.
//!
//! Trouble stays in its scope. A source whose streams work is delivered within its flush interval
//! and five seconds, whatever happens to the others:
//!
//! | What is shared | How |
//! |---|---|
//! | Pauses | Only a stream that has failed waits: `backoffs` |
//! | Calls in flight | Working, new and failing streams take turns, and a call that hangs gives up its place: `calls`, `turns` |
//! | Memory | A failed read is let go, and what cannot be takes at most half: `outcomes` |
//! | The spool | Each stream has a queue, and each group a share: `spool`, `spooling` |

mod outcomes;
mod spooling;
mod turns;

use std::collections::{BTreeMap, VecDeque};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::Value;

use self::turns::Lanes;
use super::backoffs::Backoffs;
pub use super::backoffs::Failure;
use super::batch::{BatchSet, Stream};
use super::calls::{CallId, Calls};
use super::checkpoints::Checkpoints;
use super::source::{Source, SourceContext};
use super::source_state::{BUSY_POLL, SourceState};
use super::spool::Spool;
use super::suspects::Acceptances;
use crate::status::AgentStatus;

/// This long after the start, every source that still exists has been found again. The checkpoints
/// of the others are removed.
const FORGET_UNCLAIMED_AFTER: Duration = Duration::from_secs(3600);

/// The limits on the calls, memory and disk space that delivery may use.
#[derive(Clone, Debug)]
pub struct DeliveryLimits {
    /// The number of calls that may be in flight at once, not counting those that are overdue.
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

type Key = Arc<str>;

/// The sources that are being read, by their keys. A source's key also names its checkpoint.
pub struct Sources {
    states: BTreeMap<Key, SourceState>,
    pub checkpoints: Checkpoints,
}

impl Sources {
    pub fn has(&self, key: &str) -> bool {
        self.states.contains_key(key)
    }

    pub fn add(&mut self, key: String, source: impl Source + 'static, now: Instant) {
        self.states
            .insert(key.into(), SourceState::new(Box::new(source), now));
    }
}

/// Batches of one source for one stream, to be sent one after the other. Each is taken off the
/// front when it is acknowledged.
pub struct Delivery {
    key: Key,
    call: CallId,
    sent: usize,
    pub batches: BatchSet,
}

/// Decides which source is read next, and what happens to its batches after a call.
pub struct Collector {
    pub sources: Sources,
    discoveries: Vec<Box<dyn Discovery>>,
    limits: DeliveryLimits,
    lanes: Lanes,
    calls: Calls,
    backoffs: Backoffs,
    acceptances: Acceptances,
    spool: Option<Spool>,
    /// The sources that are about to lose logs, in the order in which they are spooled.
    endangered: VecDeque<Key>,
    /// The size of all pending reads.
    buffered_bytes: usize,
    /// Deleted files were over their allowance at the last round.
    holds_too_much: bool,
    status: Arc<AgentStatus>,
    closing: bool,
    has_given_up: bool,
    next_round: Instant,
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
        Self {
            sources: Sources {
                states: BTreeMap::new(),
                checkpoints: Checkpoints::open(state.as_deref(), status.clone()),
            },
            discoveries: Vec::new(),
            lanes: Lanes::default(),
            calls: Calls::new(limits.calls),
            backoffs: Backoffs::default(),
            acceptances: Acceptances::default(),
            spool: state.map(|state| Spool::open(&state, limits.spool_bytes, status.clone())),
            endangered: VecDeque::new(),
            buffered_bytes: 0,
            holds_too_much: false,
            limits,
            status,
            closing: false,
            has_given_up: false,
            next_round: now,
            forget_at: Some(now + FORGET_UNCLAIMED_AFTER),
        }
    }

    pub fn add_discovery(&mut self, discovery: impl Discovery + 'static) {
        self.discoveries.push(Box::new(discovery));
    }

    /// Returns the batches to deliver, and how long to wait for an outcome before the next step.
    pub fn step(&mut self, now: Instant) -> (Vec<Delivery>, Duration) {
        let status = self.status.clone();
        let context = &self.context(&status, now);
        if now >= self.next_round {
            self.next_round = now + BUSY_POLL;
            self.go_round(context);
        }
        let mut has_more = self.resume_spool(context);
        has_more |= self.spool_endangered(context);
        let mut deliveries = Vec::new();
        has_more |= self.take_turns(context, &mut deliveries);
        status.buffered_bytes.set(self.buffered_bytes as i64);
        status.record_heartbeat();
        let wait = if has_more {
            Duration::ZERO
        } else {
            self.next_round - now
        };
        (deliveries, wait)
    }

    /// Sends each line as soon as it is seen from now on, because the node may be gone any moment.
    pub fn hurry(&mut self, now: Instant) {
        self.limits.flush_interval = Duration::ZERO;
        self.next_round = now;
        for state in self.sources.states.values_mut() {
            state.next_flush = now;
            state.poll_soon(now);
        }
    }

    /// Starts the last flush. Each source is read to its end once, including any record that is
    /// still incomplete.
    pub fn close(&mut self, now: Instant) {
        self.closing = true;
        self.hurry(now);
    }

    /// Stops waiting for the calls in flight, and spools whatever would otherwise be lost when this
    /// process ends.
    pub fn give_up(&mut self, now: Instant) {
        self.closing = true;
        self.has_given_up = true;
        self.calls.clear();
        let states = self.sources.states.values_mut();
        let reads = states.filter_map(|state| state.pending.as_mut());
        for part in reads.flat_map(|read| &mut read.parts) {
            part.call = None;
        }
        let status = self.status.clone();
        let context = &self.context(&status, now);
        self.find_endangered(context);
        while self.spool_endangered(context) {}
        self.measure(now);
    }

    /// Says whether everything had been acknowledged as of the last step.
    pub fn is_drained(&self) -> bool {
        let mut states = self.sources.states.values();
        self.calls.is_empty()
            && self.spool.as_ref().is_none_or(Spool::is_resumed)
            && !self.lanes.has_waiting()
            && states.all(SourceState::is_drained)
    }

    /// Says whether all that is left waits for streams that are denied, so that a last flush has
    /// nothing to gain from more time.
    pub fn has_only_denied_left(&self, now: Instant) -> bool {
        let is_denied = |stream: &Stream| self.backoffs.is_denied(stream, now);
        let waits_in_vain = |state: &SourceState| match &state.pending {
            Some(read) => read.waiting().all(|(_, part)| is_denied(&part.stream)),
            None => !state.streams.is_empty() && state.streams.iter().all(is_denied),
        };
        let states = self.sources.states.values();
        let mut left = states.filter(|state| !state.is_drained()).peekable();
        self.calls.is_empty()
            && self.spool.as_ref().is_none_or(Spool::is_resumed)
            && left.peek().is_some()
            && left.all(waits_in_vain)
    }

    fn context<'a>(&self, status: &'a AgentStatus, now: Instant) -> SourceContext<'a> {
        SourceContext {
            now,
            closing: self.closing,
            status,
        }
    }

    /// Does all that takes a look at every source.
    fn go_round(&mut self, context: &SourceContext) {
        self.discover(context);
        self.poll(context);
        // The last flush would otherwise find out anew, stream after stream, that a group is denied.
        if !self.closing {
            self.backoffs.forget_old(context.now);
        }
        self.acceptances.forget_old(context.now);
        self.release_stuck_reads(context);
        self.find_endangered(context);
        self.fill_lanes(context);
        self.measure(context.now);
    }

    fn discover(&mut self, context: &SourceContext) {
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
            state.poll(key, checkpoints, context);
            let over = state.backlog.ended && !state.has_work();
            if over && !state.is_spool {
                checkpoints.set(key, &Value::Null);
            }
            !over
        });
    }

    fn measure(&mut self, now: Instant) {
        let states = || self.sources.states.values();
        self.buffered_bytes = states().map(|state| state.counted_bytes).sum();
        let oldest = states().filter_map(|state| state.behind_since).min();
        self.status
            .lag_seconds
            .set(oldest.map_or(0, |since| (now - since).as_secs() as i64));
        self.status
            .lag_bytes
            .set(states().map(|state| state.backlog.bytes as i64).sum());
        self.status
            .sources
            .set(states().filter(|state| !state.is_spool).count() as i64);
    }
}
