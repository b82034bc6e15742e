//! The calls in flight, and each kind of traffic's share of them.
//!
//! A call that hangs must not keep its place from others. So one that is overdue no longer counts
//! against the limit, and its group is treated as failing until the group accepts a later call.
//! A source's first call may hang in creating its stream, so it says nothing to proven sources:
//! those that have had a call accepted.

use std::time::{Duration, Instant};

use super::batch::Stream;
use super::pending::Part;

pub const OVERDUE_AFTER: Duration = Duration::from_secs(1);
/// A retry, or a read that memory is short for, ends at this many bytes of events.
pub const SMALL_CALL_BYTES: usize = 64 << 10;
/// This many calls may be in flight beyond the limit, in the place of overdue ones.
const OVERDUE_CALLS: usize = 60;
/// A group that answers none of this many overdue calls gets no more. The same number is kept from
/// new and failing streams.
const GROUP_SHARE: usize = 16;

/// A queue of sources that wait for a call. The lanes take turns.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lane {
    /// The source has been read, and has batches left for a stream that works.
    Started,
    /// The source has had a call accepted, and its stream works.
    Working,
    /// The source has not had a call accepted yet.
    New,
    /// The source's stream has failed, or its group hangs.
    Failing,
    /// The source has a small batch, which is sent only while no other call is in flight. In the
    /// steady state that keeps one small batch unacknowledged, which bounds what a crash repeats.
    /// On a slow link the batches grow until they are full, and are then sent in parallel.
    IfIdle,
}

impl Lane {
    pub const ALL: [Self; 5] = [
        Self::Started,
        Self::Working,
        Self::New,
        Self::Failing,
        Self::IfIdle,
    ];
}

/// Tells one call from the others.
#[derive(Clone, Copy, PartialEq)]
pub struct CallId(u64);

struct Call {
    id: CallId,
    stream: Stream,
    lane: Lane,
    started: Instant,
    bytes: usize,
    is_proven: bool,
    /// Its group has accepted another call since this one started.
    overtaken: bool,
}

impl Call {
    fn is_overdue(&self, now: Instant) -> bool {
        now - self.started >= OVERDUE_AFTER
    }
}

/// The calls that have started and not ended.
pub struct Calls {
    limit: usize,
    in_flight: Vec<Call>,
    started: u64,
}

impl Calls {
    pub fn new(limit: usize) -> Self {
        Self {
            limit,
            in_flight: Vec::new(),
            started: 0,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.in_flight.is_empty()
    }

    /// Says whether every call in flight is overdue.
    pub fn is_idle(&self, now: Instant) -> bool {
        self.in_flight.iter().all(|call| call.is_overdue(now))
    }

    /// Says whether a call of this lane may start. New and failing streams leave a place for those
    /// that work, and failing ones take at most half.
    pub fn has_room(&self, lane: Lane, now: Instant) -> bool {
        let within = |lanes: &[Lane], most: usize| {
            let counts = |call: &&Call| lanes.contains(&call.lane) && !call.is_overdue(now);
            self.in_flight.iter().filter(counts).count() < most.max(1)
        };
        let beyond_limit = self.in_flight.len().saturating_sub(self.limit);
        let for_unproven = || {
            within(&[Lane::New, Lane::Failing], self.limit.saturating_sub(1))
                && beyond_limit < OVERDUE_CALLS - GROUP_SHARE
        };
        within(&Lane::ALL, self.limit)
            && beyond_limit < OVERDUE_CALLS
            && match lane {
                Lane::Started | Lane::Working => true,
                Lane::New => for_unproven(),
                Lane::Failing => for_unproven() && within(&[Lane::Failing], self.limit / 2),
                Lane::IfIdle => self.is_idle(now),
            }
    }

    /// Large calls count against the limit even when they are overdue, because a slow link gets no
    /// faster from more of them.
    pub fn has_room_for_large(&self) -> bool {
        let is_large = |call: &&Call| call.bytes > 2 * SMALL_CALL_BYTES;
        self.in_flight.iter().filter(is_large).count() < self.limit
    }

    /// Returns how far small reads may go over the memory budget, because overdue calls hold it.
    pub fn memory_on_loan(&self, now: Instant) -> usize {
        let overdue = self.in_flight.iter().filter(|call| call.is_overdue(now));
        let bytes: usize = overdue.map(|call| call.bytes).sum();
        bytes.min(OVERDUE_CALLS * SMALL_CALL_BYTES)
    }

    /// Says whether the stream's group seems to hang, to a source that is proven or not.
    pub fn group_hangs(&self, stream: &Stream, is_proven: bool, now: Instant) -> bool {
        self.unanswered(stream, is_proven, now) > 0
    }

    pub fn group_has_room(&self, stream: &Stream, is_proven: bool, now: Instant) -> bool {
        self.unanswered(stream, is_proven, now) < GROUP_SHARE
    }

    fn unanswered(&self, stream: &Stream, is_proven: bool, now: Instant) -> usize {
        let hangs = |call: &&Call| {
            !call.overtaken
                && (call.is_proven || !is_proven)
                && call.is_overdue(now)
                && call.stream.group() == stream.group()
        };
        self.in_flight.iter().filter(hangs).count()
    }

    pub fn start(&mut self, part: &Part, lane: Lane, is_proven: bool, now: Instant) -> CallId {
        self.started += 1;
        let id = CallId(self.started);
        self.in_flight.push(Call {
            id,
            stream: part.stream.clone(),
            lane,
            started: now,
            bytes: part.bytes(),
            is_proven,
            overtaken: false,
        });
        id
    }

    pub fn end(&mut self, id: CallId) {
        self.in_flight.retain(|call| call.id != id);
    }

    /// Notes that the stream's group has accepted a call, and so does not hang as a whole.
    pub fn note_acceptance(&mut self, stream: &Stream) {
        for call in &mut self.in_flight {
            call.overtaken |= call.stream.group() == stream.group();
        }
    }

    pub fn clear(&mut self) {
        self.in_flight.clear();
    }
}
