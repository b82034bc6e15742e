//! What the collector knows of one source: when to poll it, when it is worth a call, and its
//! retries.

use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

use super::batch::BatchSet;
use super::batcher::Batcher;
use super::source::{Backlog, Source, SourceContext};

pub const BUSY_POLL: Duration = Duration::from_millis(250);
const IDLE_POLL: Duration = Duration::from_secs(1);
const IDLE_AFTER: Duration = Duration::from_secs(10);
/// These two count bytes of raw log. Records come out about four times as large.
const SMALL_BATCH_BYTES: u64 = 64 << 10;
const FULL_BATCH_BYTES: u64 = 256 << 10;

/// Whether a source has enough to send, or has waited long enough, to be worth a call.
#[derive(Clone, Copy, PartialEq)]
pub enum SourceReadiness {
    No,
    /// The source is read only while no other call is in flight. In the steady state that keeps one
    /// small batch unacknowledged, which bounds what a crash repeats. On a slow link the batches
    /// grow until they are full, and are then sent in parallel.
    IfIdle,
    Now,
}

/// An exponential backoff, whose pause grows with each failure in a row.
#[derive(Default)]
pub struct Retry(Option<(ExponentialBackoff, Instant)>);

impl Retry {
    pub fn fail(&mut self, now: Instant, longest: Duration) {
        let delays = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(100))
            .with_max_delay(longest);
        let (delays, at) = self
            .0
            .get_or_insert_with(|| (delays.without_max_times().with_jitter().build(), now));
        // Calls that were in flight together fail together, and count as one failure.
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

/// A source, along with its backlog, its call in flight and its timers.
pub struct SourceState {
    pub source: Box<dyn Source>,
    pub backlog: Backlog,
    /// The size in bytes of the batches that are being delivered.
    pub in_flight: Option<usize>,
    /// The number of batches that the last read gave.
    batch_count: usize,
    /// The undelivered batches of a read that was delivered in part. They are kept, because reading
    /// again would repeat the delivered part.
    pub remainder: BatchSet,
    pub retry: Retry,
    pub invalid_attempts: u32,
    /// The number of this source's last turn, counted over all sources. The one that has waited
    /// longest goes first.
    pub last_turn: u64,
    pub behind_since: Option<Instant>,
    pub orphaned_since: Option<Instant>,
    /// The source has been read to its end since the agent was told to stop. What is written after
    /// that is left for the next run.
    pub flushed: bool,
    read_while_closing: bool,
    /// The last read did not reach the end of the source.
    more: bool,
    /// The counts of the last read. They are added to the metrics only on commit, since a read may
    /// be repeated.
    filtered_events: u64,
    restamped_events: u64,
    next_poll: Instant,
    last_backlog: Instant,
    next_flush: Instant,
}

impl SourceState {
    pub fn new(source: Box<dyn Source>, now: Instant) -> Self {
        Self {
            source,
            backlog: Backlog::default(),
            in_flight: None,
            batch_count: 0,
            remainder: BatchSet::new(),
            retry: Retry::default(),
            invalid_attempts: 0,
            last_turn: 0,
            behind_since: None,
            orphaned_since: None,
            flushed: false,
            read_while_closing: false,
            more: false,
            filtered_events: 0,
            restamped_events: 0,
            next_poll: now,
            last_backlog: now,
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
            self.last_backlog = now;
        }
        self.behind_since = if self.backlog.bytes > 0 {
            self.behind_since.or(Some(now))
        } else {
            None
        };
        self.orphaned_since = if self.backlog.orphaned_bytes > 0 {
            self.orphaned_since.or(Some(now))
        } else {
            None
        };
        self.next_poll = now
            + if now - self.last_backlog < IDLE_AFTER {
                BUSY_POLL
            } else {
                IDLE_POLL
            };
    }

    fn report(&self, key: &str, error: &anyhow::Error, context: &SourceContext) {
        context.status.report_problem(
            key,
            format_args!("cannot read {key}, and will try again: {error:#}"),
        );
    }

    pub fn has_work(&self) -> bool {
        self.in_flight.is_none() && (self.backlog.bytes > 0 || !self.remainder.is_empty())
    }

    /// Says whether the source is worth a call. One that has sent nothing for a flush interval
    /// sends at once, so that a quiet container's line is not kept waiting.
    pub fn readiness(&self, context: &SourceContext) -> SourceReadiness {
        let urgent = context.closing
            || self.more
            || self.backlog.orphaned_bytes > 0
            || context.now >= self.next_flush;
        if !self.has_work() || self.flushed || !self.retry.allows(context.now) {
            SourceReadiness::No
        } else if urgent || self.backlog.bytes >= FULL_BATCH_BYTES {
            SourceReadiness::Now
        } else if self.backlog.bytes >= SMALL_BATCH_BYTES {
            SourceReadiness::IfIdle
        } else {
            SourceReadiness::No
        }
    }

    /// Returns the next batches, of which there may be none. Returns `None` if the source failed.
    pub fn read(&mut self, key: &str, context: &SourceContext) -> Option<BatchSet> {
        if !self.remainder.is_empty() {
            return Some(std::mem::take(&mut self.remainder));
        }
        let mut batcher = Batcher::new(jiff::Timestamp::now().as_millisecond());
        match self.source.read(&mut batcher, context) {
            Ok(more) => {
                context.status.resolve_problem(key);
                self.more = more;
                self.filtered_events = batcher.filtered;
                self.restamped_events = batcher.restamped;
                let batches = batcher.finish();
                self.batch_count = batches.len();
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

    pub fn set_next_flush(&mut self, next_flush: Instant) {
        self.next_flush = next_flush;
    }

    /// Moves the source past its last read, and returns the checkpoint to store.
    pub fn commit(&mut self, context: &SourceContext) -> Option<serde_json::Value> {
        context
            .status
            .filtered_events
            .inc_by(std::mem::take(&mut self.filtered_events));
        context
            .status
            .restamped_events
            .inc_by(std::mem::take(&mut self.restamped_events));
        if !self.more {
            self.behind_since = None;
            self.flushed = self.read_while_closing;
        }
        self.invalid_attempts = 0;
        self.poll_soon(context.now);
        self.source.commit()
    }

    /// Takes back the batches that were not delivered. If that is all of them, they are dropped and
    /// the source is read again.
    pub fn put_back(&mut self, rest: BatchSet) {
        if rest.len() < self.batch_count {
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
