//! What the collector puts in the spool: logs that are about to be lost, and batches that would
//! hold up their source's other streams. It drops the oldest logs only when there is no room left.

use std::time::{Duration, Instant};

use super::{Collector, Key, Sources};
use crate::delivery::pending::{Part, Search};
use crate::delivery::source::SourceContext;
use crate::delivery::source_state::SourceState;
use crate::status::DropReason;

/// Logs that are at risk may wait this long for a slow but working CloudWatch.
const PATIENCE: Duration = Duration::from_secs(5);
/// A stream that has accepted nothing for this long may be in an outage without knowing it.
const ACCEPTANCE_LASTS: Duration = Duration::from_secs(60);
/// Spooling a read waits for the disk, so a step does only a few, and then sends again.
const READS_IN_A_STEP: usize = 4;

impl Collector {
    /// Takes up some more of the batches that an earlier run left. Returns whether any remain.
    pub(super) fn resume_spool(&mut self, context: &SourceContext) -> bool {
        let Some(spool) = self.spool.as_mut().filter(|spool| !spool.is_resumed()) else {
            return false;
        };
        for key in spool.resume_some() {
            self.wake_spool_queue(key, context);
        }
        true
    }

    /// Makes a source of the spool's queue for one stream, or tells that source of a new batch.
    fn wake_spool_queue(&mut self, key: Key, context: &SourceContext) {
        let Some(spool) = &self.spool else { return };
        let Sources {
            states,
            checkpoints,
        } = &mut self.sources;
        let state = states
            .entry(key.clone())
            .or_insert_with(|| SourceState::new(Box::new(spool.queue(key.clone())), context.now));
        state.is_spool = true;
        state.flushed = false;
        state.more |= state.pending.is_some();
        state.poll_soon(context.now);
        state.poll(&key, checkpoints, context);
        self.requeue(&key, context);
    }

    fn is_endangered(&self, state: &SourceState, now: Instant) -> bool {
        let is_over = |since: Option<Instant>| since.is_some_and(|since| now - since > PATIENCE);
        let is_stalled = || {
            let last_accepted = state.accepted.last().map(|(_, at)| *at);
            self.has_given_up
                || state.streams.iter().any(|it| self.backoffs.is_failing(it))
                || is_over(
                    state
                        .behind_since
                        .map(|since| last_accepted.unwrap_or(since).max(since)),
                )
        };
        let is_hopeless = || {
            state.backlog.expendable && state.streams.iter().any(|it| self.backoffs.is_refused(it))
        };
        (is_over(state.orphaned_since) || state.backlog.at_risk && is_stalled() && !is_hopeless())
            && (state.pending.is_some() || state.may_read(now))
            && !state.is_in_flight()
    }

    pub(super) fn find_endangered(&mut self, context: &SourceContext) {
        let states = &self.sources.states;
        let mut endangered: Vec<_> = states
            .iter()
            .filter(|(_, state)| self.spool.is_some() && self.is_endangered(state, context.now))
            .collect();
        // If the spool is nearly full, the quietest containers get what is left.
        endangered.sort_by_key(|(_, state)| state.backlog.bytes);
        self.endangered = endangered.into_iter().map(|(key, _)| key.clone()).collect();
        self.holds_too_much = self.orphaned_bytes() > self.limits.orphaned_bytes;
        let is_needed = states.values().any(|it| it.lacks_spool && it.has_work());
        if let Some(spool) = self.spool.as_mut().filter(|_| !is_needed) {
            spool.forget_failures();
        }
    }

    fn orphaned_bytes(&self) -> u64 {
        let states = self.sources.states.values();
        states.map(|state| state.backlog.orphaned_bytes).sum()
    }

    /// Spools a read of the first few sources that are about to lose logs. Returns whether there is
    /// more to do.
    pub(super) fn spool_endangered(&mut self, context: &SourceContext) -> bool {
        let mut reads = 0;
        while let Some(key) = self.endangered.pop_front() {
            let state = self.sources.states.get(&key);
            if state.is_some_and(|state| self.is_endangered(state, context.now)) {
                reads += usize::from(self.spool_one_read(key, context));
            }
            if reads == READS_IN_A_STEP {
                return true;
            }
        }
        self.holds_too_much = self.holds_too_much && self.drop_excess(context).is_some();
        self.holds_too_much
    }

    /// Returns whether the source was read. If all of that was spooled, it is queued for more.
    fn spool_one_read(&mut self, key: Key, context: &SourceContext) -> bool {
        let (Some(spool), Some(state)) = (&self.spool, self.sources.states.get_mut(&key)) else {
            return false;
        };
        let is_paused =
            |stream| spool.is_paused(stream, self.backoffs.is_refused(stream), context.now);
        if !state.streams.is_empty() && state.streams.iter().all(is_paused) {
            state.lacks_spool = true;
            return false;
        }
        state.read(&key, usize::MAX, context);
        self.spool_parts(&key, |_, _, _| true, context);
        let read = self.sources.states[&key].pending.as_ref();
        let is_spooled = read.is_some_and(|read| read.parts.is_empty());
        self.settle(&key, context);
        if is_spooled {
            self.endangered.push_back(key);
        }
        true
    }

    /// Spools the batches of a failing stream if the source has another that works, or later events
    /// that could show who is to blame. The spool's queue for the stream then does the retrying.
    pub(super) fn set_failing_parts_aside(&mut self, key: &Key, context: &SourceContext) {
        let holds_others_up = |collector: &Self, state: &SourceState, part: &Part| {
            let backoffs = &collector.backoffs;
            let has_working_stream = || {
                state.accepted.iter().any(|(stream, at)| {
                    !backoffs.is_failing(stream)
                        && (context.now - *at < ACCEPTANCE_LASTS
                            || backoffs.is_refused(&part.stream))
                })
            };
            part.search == Search::NeedsOtherEvents && state.more
                || !state.is_spool && backoffs.is_failing(&part.stream) && has_working_stream()
        };
        self.spool_parts(key, holds_others_up, context);
    }

    /// Moves the chosen parts of the source's pending read to the spool, as far as that takes them.
    fn spool_parts(
        &mut self,
        key: &Key,
        is_chosen: impl Fn(&Self, &SourceState, &Part) -> bool,
        context: &SourceContext,
    ) -> Option<()> {
        let state = self.sources.states.get(key)?;
        let parts = state.pending.as_ref()?.parts.iter().enumerate();
        let chosen: Vec<_> = parts
            .filter(|(_, part)| {
                part.call.is_none() && !part.is_held && is_chosen(self, state, part)
            })
            .map(|(place, _)| place)
            .collect();
        let spool = self.spool.as_mut().filter(|_| !chosen.is_empty())?;
        let state = self.sources.states.get_mut(key)?;
        let read = state.pending.as_mut()?;
        let mut queues = Vec::new();
        for place in chosen {
            let part = &mut read.parts[place];
            let is_refused = self.backoffs.is_refused(&part.stream);
            while let Some(batch) = part.batches.front() {
                let Some(queue) = spool.store(batch, is_refused, context.now) else {
                    state.lacks_spool = true;
                    break;
                };
                queues.push(queue);
                part.pop_spooled();
            }
        }
        if !queues.is_empty() {
            read.progress();
        }
        for queue in queues {
            self.wake_spool_queue(queue, context);
        }
        Some(())
    }

    /// If deleted files exceed their allowance, drops the oldest logs of the source that holds the
    /// most, unless the spool has room for them. Returns `None` if it dropped nothing.
    fn drop_excess(&mut self, context: &SourceContext) -> Option<()> {
        if self.orphaned_bytes() <= self.limits.orphaned_bytes {
            return None;
        }
        let states = self.sources.states.iter_mut();
        let (key, state) = states
            .max_by_key(|(_, state)| state.backlog.orphaned_bytes)
            .filter(|(_, state)| state.lacks_spool && !state.is_in_flight())?;
        let key = key.clone();
        state.read(&key, usize::MAX, context);
        self.status.dropped(
            DropReason::SpoolFull,
            state.pending.as_ref()?.events() as u64,
            format_args!("{key} has been deleted and there is no room to keep it"),
        );
        let before = state.backlog.orphaned_bytes;
        state.commit(&key, &mut self.sources.checkpoints, context);
        state.lacks_spool = state.backlog.orphaned_bytes > 0;
        let has_moved = state.backlog.orphaned_bytes != before;
        self.requeue(&key, context);
        has_moved.then_some(())
    }
}
