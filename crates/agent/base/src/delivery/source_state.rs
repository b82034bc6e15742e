//! What the collector knows of one source: when to poll it, when it is worth a call, and what it
//! has read.

use std::time::{Duration, Instant};

use super::batch::Stream;
use super::batcher::Batcher;
use super::checkpoints::Checkpoints;
use super::pending::PendingRead;
use super::retry::Retry;
use super::source::{Backlog, Source, SourceContext};
use super::suspects::Suspects;

pub const BUSY_POLL: Duration = Duration::from_millis(250);
const IDLE_POLL: Duration = Duration::from_secs(1);
const IDLE_AFTER: Duration = Duration::from_secs(10);
/// These two count bytes of raw log. Records come out about four times as large.
const SMALL_BATCH_BYTES: u64 = 64 << 10;
const FULL_BATCH_BYTES: u64 = 256 << 10;
/// A few are enough to tell whether a source has any stream that works.
const REMEMBERED_STREAMS: usize = 4;

/// Whether a source has enough to send, or has waited long enough, to be worth a call.
#[derive(Clone, Copy, PartialEq)]
pub enum SourceReadiness {
    No,
    IfIdle,
    Now,
}

/// A source, along with its backlog, its unacknowledged read and its timers.
pub struct SourceState {
    pub source: Box<dyn Source>,
    pub backlog: Backlog,
    pub pending: Option<PendingRead>,
    /// The streams that the next read is expected to feed. It waits until one of them may be called.
    pub streams: Vec<Stream>,
    /// The last streams that accepted a call of this source, and when. The latest comes last.
    pub accepted: Vec<(Stream, Instant)>,
    pub suspects: Suspects,
    /// The source is one of the spool's own queues.
    pub is_spool: bool,
    /// The spool was needed for the next events, and did not take them.
    pub lacks_spool: bool,
    /// The source is in a lane, where it waits for a call.
    pub is_queued: bool,
    /// The size of `pending` as the collector's total has it.
    pub counted_bytes: usize,
    /// The number of this source's last turn, counted over all sources. The one that has waited
    /// longest goes first.
    pub last_turn: u64,
    pub behind_since: Option<Instant>,
    pub orphaned_since: Option<Instant>,
    /// The source has been read to its end since the agent was told to stop. What is written after
    /// that is left for the next run.
    pub flushed: bool,
    /// The last read did not reach the end of the source.
    pub more: bool,
    pub next_flush: Instant,
    /// The next read has events that were delivered already, for streams other than `streams`.
    repeats: bool,
    read_retry: Retry,
    read_while_closing: bool,
    /// The counts of the last read. They are added to the metrics only on commit, since a read may
    /// be repeated.
    filtered_events: u64,
    restamped_events: u64,
    next_poll: Instant,
    last_backlog: Instant,
}

impl SourceState {
    pub fn new(source: Box<dyn Source>, now: Instant) -> Self {
        Self {
            source,
            backlog: Backlog::default(),
            pending: None,
            streams: Vec::new(),
            accepted: Vec::new(),
            suspects: Suspects::default(),
            is_spool: false,
            lacks_spool: false,
            is_queued: false,
            counted_bytes: 0,
            last_turn: 0,
            behind_since: None,
            orphaned_since: None,
            flushed: false,
            more: false,
            next_flush: now,
            repeats: false,
            read_retry: Retry::default(),
            read_while_closing: false,
            filtered_events: 0,
            restamped_events: 0,
            next_poll: now,
            last_backlog: now,
        }
    }

    pub fn poll_soon(&mut self, now: Instant) {
        self.next_poll = now;
    }

    pub fn poll(&mut self, key: &str, checkpoints: &mut Checkpoints, context: &SourceContext) {
        let now = context.now;
        if now < self.next_poll {
            return;
        }
        match self.source.poll(context) {
            Ok(backlog) => self.backlog = backlog,
            Err(error) => self.report(key, &error, context),
        }
        if let Some(position) = self.source.take_unsaved_position() {
            checkpoints.set(key, &position);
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
        // A busy source is due at once, which means at the collector's next round.
        self.next_poll = if now - self.last_backlog < IDLE_AFTER {
            now
        } else {
            now + IDLE_POLL
        };
    }

    fn report(&self, key: &str, error: &anyhow::Error, context: &SourceContext) {
        context.status.report_problem(
            key,
            format_args!("cannot read {key}, and will try again: {error:#}"),
        );
    }

    pub fn has_work(&self) -> bool {
        self.pending.is_some() || self.backlog.bytes > 0
    }

    /// Says whether all that this run is to send has been acknowledged.
    pub fn is_drained(&self) -> bool {
        self.pending.is_none() && (self.flushed || !self.has_work())
    }

    /// Says whether CloudWatch has ever accepted a call of this source.
    pub fn is_proven(&self) -> bool {
        !self.accepted.is_empty()
    }

    pub fn is_in_flight(&self) -> bool {
        self.pending.as_ref().is_some_and(PendingRead::is_in_flight)
    }

    pub fn may_read(&self, now: Instant) -> bool {
        self.backlog.bytes > 0
            && !self.backlog.blocked
            && !self.flushed
            && self.read_retry.allows(now)
    }

    /// Says whether the source is worth a read. One that has sent nothing for a flush interval
    /// sends at once, so that a quiet container's line is not kept waiting.
    pub fn readiness(&self, context: &SourceContext) -> SourceReadiness {
        let urgent = context.closing
            || self.more
            || self.backlog.orphaned_bytes > 0
            || context.now >= self.next_flush;
        if !self.may_read(context.now) {
            SourceReadiness::No
        } else if urgent || self.backlog.bytes >= FULL_BATCH_BYTES {
            SourceReadiness::Now
        } else if self.backlog.bytes >= SMALL_BATCH_BYTES {
            SourceReadiness::IfIdle
        } else {
            SourceReadiness::No
        }
    }

    /// Reads up to about `limit` bytes of events into `pending`, unless something is there already.
    /// If the source fails, `pending` stays empty.
    pub fn read(&mut self, key: &str, limit: usize, context: &SourceContext) {
        if self.pending.is_some() {
            return;
        }
        let mut batcher = Batcher::new(jiff::Timestamp::now().as_millisecond())
            .with_clock_skew(context.status.clock_skew_seconds.get())
            .limited_to(limit);
        match self.source.read(&mut batcher, context) {
            Ok(more) => self.more = more,
            Err(error) => {
                self.report(key, &error, context);
                self.read_retry.fail(context.now, IDLE_AFTER);
                self.flushed = context.closing;
                return;
            }
        }
        context.status.resolve_problem(key);
        self.read_retry = Retry::default();
        self.filtered_events = batcher.filtered;
        self.restamped_events = batcher.restamped;
        self.read_while_closing = context.closing;
        let mut read = PendingRead::new(batcher.finish());
        let failed_before = |stream| self.streams.contains(stream);
        if self.repeats && read.parts.iter().any(|part| failed_before(&part.stream)) {
            for part in &mut read.parts {
                part.is_held = !self.streams.contains(&part.stream);
            }
        }
        self.expect_streams_of(&read);
        self.pending = Some(read);
    }

    fn expect_streams_of(&mut self, read: &PendingRead) {
        if !read.parts.is_empty() {
            let streams = read.waiting().map(|(_, part)| part.stream.clone());
            self.streams = streams.collect();
        }
    }

    pub fn note_acceptance(&mut self, stream: &Stream, now: Instant) {
        self.accepted.retain(|(known, _)| known != stream);
        if self.accepted.len() == REMEMBERED_STREAMS {
            self.accepted.remove(0);
        }
        self.accepted.push((stream.clone(), now));
    }

    /// Moves the source past its last read, and stores its checkpoint.
    pub fn commit(&mut self, key: &str, checkpoints: &mut Checkpoints, context: &SourceContext) {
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
        if self.is_proven() {
            self.streams = self.accepted.iter().map(|(it, _)| it.clone()).collect();
        }
        self.pending = None;
        self.suspects = Suspects::default();
        self.repeats = false;
        self.lacks_spool = false;
        if let Some(position) = self.source.commit() {
            checkpoints.set(key, &position);
        }
        self.poll_soon(context.now);
        self.poll(key, checkpoints, context);
    }

    /// Lets go of the pending read, which is read again as soon as one of its streams may be called.
    pub fn rewind(&mut self, now: Instant) {
        if let Some(read) = self.pending.take() {
            self.expect_streams_of(&read);
            self.repeats |= read.has_progressed;
            self.next_flush = now;
            self.source.rewind();
        }
    }

    pub fn buffered_bytes(&self) -> usize {
        self.pending.as_ref().map_or(0, PendingRead::bytes)
    }
}
