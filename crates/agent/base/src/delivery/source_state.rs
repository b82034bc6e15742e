//! One source's place in the collector: when it is polled, when it is worth a call, and its retries.

use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

use super::batch::{BatchSet, Batcher};
use super::source::{Backlog, Source, SourceContext};

pub const BUSY_POLL: Duration = Duration::from_millis(250);
const IDLE_POLL: Duration = Duration::from_secs(1);
const IDLE_AFTER: Duration = Duration::from_secs(10);
/// Bytes of raw log. Records come out about four times as large.
const WORTH_A_CALL: u64 = 64 << 10;
const FILLS_A_CALL: u64 = 256 << 10;

#[derive(Clone, Copy, PartialEq)]
pub enum Readiness {
    No,
    /// Sent only while no other call is out. In the steady state that keeps one small batch unacknowledged, and so
    /// bounds what a crash repeats; on a slow link the batches grow until they are full, and then go in parallel.
    IfIdle,
    Now,
}

/// A pause that grows with each failure in a row.
#[derive(Default)]
pub struct Retry(Option<(ExponentialBackoff, Instant)>);

impl Retry {
    pub fn fail(&mut self, now: Instant, longest: Duration) {
        let delays = ExponentialBuilder::new().with_min_delay(Duration::from_millis(100)).with_max_delay(longest);
        let (delays, at) = self.0.get_or_insert_with(|| (delays.without_max_times().with_jitter().build(), now));
        // Calls that were out together fail together, and count once.
        if now >= *at {
            *at = now + delays.next().unwrap_or(longest);
        }
    }

    pub fn is_failing(&self) -> bool {
        self.0.is_some()
    }

    pub fn allows(&self, now: Instant) -> bool {
        self.0.as_ref().is_none_or(|(_, at)| now >= *at)
    }
}

pub struct SourceState {
    pub source: Box<dyn Source>,
    pub backlog: Backlog,
    /// The bytes of the parcel that is being delivered.
    pub in_flight: Option<usize>,
    /// How many batches the last read gave.
    batches: usize,
    /// The rest of a parcel that was delivered in part. Reading it again would repeat that part.
    pub remainder: BatchSet,
    pub retry: Retry,
    pub invalid_attempts: u32,
    /// Counts turns over all lanes: the lane that has waited longest goes first.
    pub last_turn: u64,
    pub behind_since: Option<Instant>,
    pub orphaned_since: Option<Instant>,
    /// Has been read to its end since the agent was told to stop. What is written after that is left.
    pub flushed: bool,
    read_while_closing: bool,
    /// The last read left more behind.
    more: bool,
    counts: (u64, u64),
    next_poll: Instant,
    last_news: Instant,
    next_flush: Instant,
}

impl SourceState {
    pub fn new(source: Box<dyn Source>, now: Instant) -> Self {
        Self {
            source,
            backlog: Backlog::default(),
            in_flight: None,
            batches: 0,
            remainder: BatchSet::new(),
            retry: Retry::default(),
            invalid_attempts: 0,
            last_turn: 0,
            behind_since: None,
            orphaned_since: None,
            flushed: false,
            read_while_closing: false,
            more: false,
            counts: (0, 0),
            next_poll: now,
            last_news: now,
            next_flush: now,
        }
    }

    pub fn poll_soon(&mut self, now: Instant) {
        self.next_poll = now;
    }

    pub fn poll(&mut self, key: &str, context: &SourceContext) {
        let now = context.now;
        if now < self.next_poll {
            return;
        }
        match self.source.poll(context) {
            Ok(backlog) => self.backlog = backlog,
            Err(error) => self.report(key, &error, context),
        }
        if self.backlog.bytes > 0 {
            self.last_news = now;
        }
        self.behind_since = (self.backlog.bytes > 0).then(|| self.behind_since.unwrap_or(now));
        self.orphaned_since = (self.backlog.orphaned_bytes > 0).then(|| self.orphaned_since.unwrap_or(now));
        self.next_poll = now + if now - self.last_news < IDLE_AFTER { BUSY_POLL } else { IDLE_POLL };
    }

    fn report(&self, key: &str, error: &anyhow::Error, context: &SourceContext) {
        context.status.report_problem(key, format_args!("cannot read {key}, and will try again: {error:#}"));
    }

    pub fn has_work(&self) -> bool {
        self.in_flight.is_none() && (self.backlog.bytes > 0 || !self.remainder.is_empty())
    }

    /// A lane that has been silent for a flush interval sends at once, so a quiet container's line is not kept waiting.
    pub fn readiness(&self, context: &SourceContext) -> Readiness {
        let urgent = context.closing || self.more || self.backlog.orphaned_bytes > 0 || context.now >= self.next_flush;
        if !self.has_work() || self.flushed || !self.retry.allows(context.now) {
            Readiness::No
        } else if urgent || self.backlog.bytes >= FILLS_A_CALL {
            Readiness::Now
        } else if self.backlog.bytes >= WORTH_A_CALL {
            Readiness::IfIdle
        } else {
            Readiness::No
        }
    }

    /// The next parcel, which may be empty; `None` if the source failed.
    pub fn read(&mut self, key: &str, context: &SourceContext) -> Option<BatchSet> {
        if !self.remainder.is_empty() {
            return Some(std::mem::take(&mut self.remainder));
        }
        let mut batcher = Batcher::new(jiff::Timestamp::now().as_millisecond());
        match self.source.read(&mut batcher, context) {
            Ok(more) => {
                context.status.resolve_problem(key);
                self.more = more;
                self.counts = (batcher.filtered, batcher.restamped);
                let batches = batcher.finish();
                self.batches = batches.len();
                self.read_while_closing = context.closing;
                Some(batches)
            }
            Err(error) => {
                self.report(key, &error, context);
                self.retry.fail(context.now, IDLE_AFTER);
                self.flushed = context.closing;
                None
            }
        }
    }

    pub fn rest_until(&mut self, next_flush: Instant) {
        self.next_flush = next_flush;
    }

    pub fn commit(&mut self, context: &SourceContext) -> Option<serde_json::Value> {
        let (filtered, restamped) = std::mem::take(&mut self.counts);
        context.status.filtered_events.inc_by(filtered);
        context.status.restamped_events.inc_by(restamped);
        if !self.more {
            self.behind_since = None;
            self.flushed = self.read_while_closing;
        }
        self.invalid_attempts = 0;
        self.poll_soon(context.now);
        self.source.commit()
    }

    /// Takes back what was not delivered.
    pub fn put_back(&mut self, rest: BatchSet) {
        if rest.len() < self.batches {
            self.remainder = rest;
        } else {
            self.source.rewind();
        }
    }

    pub fn buffered_bytes(&self) -> usize {
        self.in_flight.unwrap_or(0) + size(&self.remainder)
    }
}

pub fn size(batches: &BatchSet) -> usize {
    batches.iter().map(|batch| batch.body.len()).sum()
}
