//! Which source gets the next call.

use std::collections::VecDeque;
use std::time::Instant;

use super::{Collector, Delivery, Key};
use crate::delivery::batch::Stream;
use crate::delivery::calls::{Lane, SMALL_CALL_BYTES};
use crate::delivery::source::SourceContext;
use crate::delivery::source_state::{SourceReadiness, SourceState};

/// A step ends after this many turns that made no call, as when all that was read was filtered out.
/// The calls that it has prepared would otherwise wait.
const IDLE_TURNS_IN_A_STEP: usize = 8;

/// The sources that wait for a call, in a queue for each [`Lane`].
#[derive(Default)]
pub(super) struct Lanes {
    queues: [VecDeque<Key>; Lane::ALL.len()],
    /// The lane whose turn it is.
    next: usize,
    turns: u64,
}

impl Lanes {
    pub(super) fn has_waiting(&self) -> bool {
        self.queues.iter().any(|queue| !queue.is_empty())
    }
}

/// Whether a stream may be called now. The best comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum StreamState {
    Working,
    /// It may be called, within the share of failing streams.
    Failing,
    Paused,
}

impl Collector {
    pub(super) fn stream_state(
        &self,
        state: &SourceState,
        stream: &Stream,
        now: Instant,
    ) -> StreamState {
        let is_proven = state.is_proven();
        if !self.backoffs.allows(stream, now) || !self.calls.group_has_room(stream, is_proven, now)
        {
            StreamState::Paused
        } else if self.backoffs.is_failing(stream) || self.calls.group_hangs(stream, is_proven, now)
        {
            StreamState::Failing
        } else {
            StreamState::Working
        }
    }

    /// Returns the lane that a source belongs in, or `None` if it has nothing that may be sent now.
    pub(super) fn lane(&self, state: &SourceState, context: &SourceContext) -> Option<Lane> {
        let of_stream = |stream: &Stream| self.stream_state(state, stream, context.now);
        let (best, if_working) = match &state.pending {
            Some(read) => {
                let waiting = read.waiting().map(|(_, part)| of_stream(&part.stream));
                (waiting.min()?, Lane::Started)
            }
            None => {
                let lane = match state.readiness(context) {
                    SourceReadiness::No => return None,
                    SourceReadiness::IfIdle => Lane::IfIdle,
                    SourceReadiness::Now if !state.is_proven() => Lane::New,
                    SourceReadiness::Now => Lane::Working,
                };
                let best = state.streams.iter().map(of_stream).min();
                (best.unwrap_or(StreamState::Working), lane)
            }
        };
        match best {
            StreamState::Working => Some(if_working),
            StreamState::Failing => Some(Lane::Failing),
            StreamState::Paused => None,
        }
    }

    /// Queues every source that is worth a call, starting with the one that has waited longest. Of
    /// the failing ones, those that failed least often go first, since they are likeliest to pass.
    pub(super) fn fill_lanes(&mut self, context: &SourceContext) {
        let mut ready = Vec::new();
        for (key, state) in &self.sources.states {
            if let Some(lane) = self.lane(state, context) {
                let failures = state.streams.iter().map(|it| self.backoffs.failures(it));
                ready.push((
                    (failures.min().unwrap_or(0), state.last_turn),
                    lane,
                    key.clone(),
                ));
            }
        }
        ready.sort_by_key(|(order, ..)| *order);
        self.lanes.queues.iter_mut().for_each(VecDeque::clear);
        let states = &mut self.sources.states;
        states.values_mut().for_each(|it| it.is_queued = false);
        for (_, lane, key) in ready {
            self.push(lane, key);
        }
    }

    fn push(&mut self, lane: Lane, key: Key) {
        if let Some(state) = self.sources.states.get_mut(&key)
            && !std::mem::replace(&mut state.is_queued, true)
        {
            self.lanes.queues[lane as usize].push_back(key);
        }
    }

    fn pop(&mut self, lane: Lane) -> Option<Key> {
        let key = self.lanes.queues[lane as usize].pop_front()?;
        if let Some(state) = self.sources.states.get_mut(&key) {
            state.is_queued = false;
        }
        Some(key)
    }

    /// Brings the total of memory and the lanes up to date after a change to one source.
    pub(super) fn requeue(&mut self, key: &Key, context: &SourceContext) {
        let Some(state) = self.sources.states.get_mut(key) else {
            return;
        };
        self.buffered_bytes -= state.counted_bytes;
        state.counted_bytes = state.buffered_bytes();
        self.buffered_bytes += state.counted_bytes;
        if let Some(lane) = self.lane(&self.sources.states[key], context) {
            self.push(lane, key.clone());
        }
    }

    /// Starts as many calls as may be. Returns whether it stopped early.
    pub(super) fn take_turns(
        &mut self,
        context: &SourceContext,
        deliveries: &mut Vec<Delivery>,
    ) -> bool {
        let mut idle_turns = 0;
        while let Some((lane, key)) = self.next_turn(context) {
            match self.take_turn(lane, &key, context) {
                Some(delivery) => deliveries.push(delivery),
                None => idle_turns += 1,
            }
            self.settle(&key, context);
            if idle_turns == IDLE_TURNS_IN_A_STEP {
                return true;
            }
        }
        false
    }

    fn next_turn(&mut self, context: &SourceContext) -> Option<(Lane, Key)> {
        // Outcomes since the last round may have changed where the first of a queue belongs.
        for lane in Lane::ALL {
            while let Some(key) = self.lanes.queues[lane as usize].front() {
                let state = self.sources.states.get(key);
                let right = state.and_then(|state| self.lane(state, context));
                if right == Some(lane) {
                    break;
                }
                if let (Some(key), Some(right)) = (self.pop(lane), right) {
                    self.push(right, key);
                }
            }
        }
        let loan = self.calls.memory_on_loan(context.now);
        let is_within_budget = self.buffered_bytes < self.limits.buffer_bytes.saturating_add(loan);
        // Over the budget, what has been read goes first. After that one read at a time goes on, so
        // that memory which is stuck stops nobody. A failing stream would only add to that memory.
        let has_memory = |lane: Lane| {
            is_within_budget
                || self.lanes.queues[Lane::Started as usize].is_empty()
                    && self.calls.is_idle(context.now)
                    && (lane != Lane::Failing || self.calls.is_empty())
        };
        let may_go = |lane: &Lane| {
            let first = self.lanes.queues[*lane as usize].front();
            let state = first.and_then(|key| self.sources.states.get(key));
            state.is_some_and(|state| has_memory(*lane) || state.pending.is_some())
                && self.calls.has_room(*lane, context.now)
        };
        let lanes = Lane::ALL.into_iter().cycle().skip(self.lanes.next);
        let lane = lanes.take(Lane::ALL.len()).find(may_go)?;
        self.lanes.next = lane as usize + 1;
        Some((lane, self.pop(lane)?))
    }

    /// Reads the source unless it has been read, and starts a call for one of its streams.
    fn take_turn(&mut self, lane: Lane, key: &Key, context: &SourceContext) -> Option<Delivery> {
        let now = context.now;
        self.lanes.turns += 1;
        let state = self.sources.states.get_mut(key)?;
        state.last_turn = self.lanes.turns;
        if state.pending.is_none() {
            // A retry is read again each time, so it is kept cheap. A suspect needs other events
            // beside it.
            let is_retry = state.suspects.is_empty()
                && !state.streams.is_empty()
                && state.streams.iter().all(|it| self.backoffs.is_failing(it));
            // A first call is sent twice if its stream has yet to be created.
            let is_small = is_retry
                || lane == Lane::New
                || self.buffered_bytes >= self.limits.buffer_bytes
                || !self.calls.has_room_for_large();
            let limit = if is_small {
                SMALL_CALL_BYTES
            } else {
                usize::MAX
            };
            state.read(key, limit, context);
            if !state.pending.as_ref()?.parts.is_empty() {
                state.next_flush = now + self.limits.flush_interval;
            }
            self.set_failing_parts_aside(key, context);
        }
        let state = &self.sources.states[key];
        let is_proven = state.is_proven();
        let waiting = state.pending.as_ref()?.waiting();
        let ranked = waiting.map(|(place, part)| {
            let failures = self.backoffs.failures(&part.stream);
            (self.stream_state(state, &part.stream, now), failures, place)
        });
        let (best, _, place) = ranked.min()?;
        // Only the read has shown which streams it feeds. If they fail, it waits in their lane.
        if best == StreamState::Paused || best == StreamState::Failing && lane != Lane::Failing {
            return None;
        }
        let part = &mut self.sources.states.get_mut(key)?.pending.as_mut()?.parts[place];
        let call = self.calls.start(part, lane, is_proven, now);
        self.backoffs.start(&part.stream, now);
        part.call = Some(call);
        let batches = part.to_send();
        Some(Delivery {
            key: key.clone(),
            call,
            sent: batches.len(),
            batches,
        })
    }
}
