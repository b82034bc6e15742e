//! What becomes of a read after a call: it is committed, kept, or let go and read again later.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use super::turns::StreamState;
use super::{Collector, Delivery, Failure, Key};
use crate::delivery::pending::{Search, SearchStep};
use crate::delivery::source::SourceContext;
use crate::status::DropReason;

/// Events that are probably bad are tried this far apart, so that a brief fault convicts none.
const CONFIRMATION_PAUSE: Duration = Duration::from_millis(200);

impl Collector {
    /// Takes back a delivery, from which the acknowledged batches have been removed. If nothing is
    /// left of its read, the source's checkpoint moves.
    pub fn delivered(&mut self, delivery: Delivery, outcome: Result<(), Failure>, now: Instant) {
        self.calls.end(delivery.call);
        self.record(&delivery, outcome, now);
        let status = self.status.clone();
        self.settle(&delivery.key, &self.context(&status, now));
    }

    fn record(
        &mut self,
        delivery: &Delivery,
        outcome: Result<(), Failure>,
        now: Instant,
    ) -> Option<()> {
        let state = self.sources.states.get_mut(&delivery.key)?;
        let read = state.pending.as_mut()?;
        let mut parts = read.parts.iter_mut();
        let part = parts.find(|part| part.call == Some(delivery.call))?;
        part.call = None;
        let stream = &part.stream.clone();
        let accepted = delivery.sent - delivery.batches.len();
        if accepted > 0 {
            part.accept(accepted);
            self.backoffs.succeed(stream);
            self.calls.note_acceptance(stream);
            self.acceptances.count(stream);
        }
        let mut has_dropped = false;
        match outcome {
            Ok(()) => {}
            Err(Failure::Invalid) => {
                match part.search(&mut state.suspects, self.acceptances.watch(stream, now)) {
                    SearchStep::Split | SearchStep::Likely { was_last: false } => {
                        self.backoffs.search_on(stream, Duration::ZERO, now);
                    }
                    SearchStep::Likely { was_last: true } => {
                        self.backoffs.search_on(stream, CONFIRMATION_PAUSE, now);
                    }
                    SearchStep::Unknown => self.backoffs.fail(stream, Failure::Invalid, now),
                    SearchStep::Dropped { events } => {
                        self.status.dropped(
                            DropReason::Invalid,
                            events as u64,
                            format_args!(
                                "CloudWatch calls it invalid, and takes others for {stream}"
                            ),
                        );
                        self.backoffs.succeed(stream);
                        has_dropped = true;
                    }
                }
            }
            Err(failure) => self.backoffs.fail(stream, failure, now),
        }
        if accepted > 0 || has_dropped {
            read.progress();
        }
        if accepted > 0 {
            state.note_acceptance(stream, now);
        }
        Some(())
    }

    /// Decides about a source's pending read after any change to it.
    pub(super) fn settle(&mut self, key: &Key, context: &SourceContext) {
        self.set_failing_parts_aside(key, context);
        if let Some(state) = self.sources.states.get(key)
            && let Some(read) = &state.pending
        {
            let is_done = read.parts.is_empty();
            let goes_on = read.is_in_flight()
                || read.waiting().any(|(_, part)| {
                    part.search == Search::Running
                        || self.stream_state(state, &part.stream, context.now)
                            == StreamState::Working
                });
            let mut searches = read.parts.iter().map(|part| part.search);
            let is_kept = goes_on
                || read.has_progressed && !searches.any(|it| it == Search::NeedsOtherEvents);
            if let Some(state) = self.sources.states.get_mut(key) {
                if is_done {
                    state.commit(key, &mut self.sources.checkpoints, context);
                } else if !is_kept {
                    state.rewind(context.now);
                }
            }
        }
        self.requeue(key, context);
    }

    /// Lets go of the largest reads that wait for a failing stream, until they take at most half of
    /// the memory. They are read again, which repeats the part that was delivered but loses nothing.
    pub(super) fn release_stuck_reads(&mut self, context: &SourceContext) {
        let states = self.sources.states.iter();
        let stuck = states.filter(|(_, state)| {
            state.pending.is_some() && !state.is_in_flight() && self.lane(state, context).is_none()
        });
        let mut stuck: Vec<_> = stuck
            .map(|(key, state)| (state.buffered_bytes(), key.clone()))
            .collect();
        stuck.sort_by_key(|(bytes, _)| Reverse(*bytes));
        let mut total: usize = stuck.iter().map(|(bytes, _)| bytes).sum();
        for (bytes, key) in stuck {
            if total <= self.limits.buffer_bytes / 2 {
                return;
            }
            total -= bytes;
            if let Some(state) = self.sources.states.get_mut(&key) {
                state.rewind(context.now);
            }
            self.requeue(&key, context);
        }
    }
}
