//! What the collector does for logs that are about to be lost: it spools them to disk, and drops
//! the oldest only when there is no room left.

use std::time::Duration;

use super::{Collector, LONGEST_OUTAGE_PAUSE, SPOOL};
use crate::delivery::source::SourceContext;
use crate::delivery::source_state::{Retry, SourceState};
use crate::status::DropReason;

/// A deleted file may wait this long for a slow but working CloudWatch before it is spooled.
const ORPHAN_TIMEOUT: Duration = Duration::from_secs(5);

impl Collector {
    /// Spools one read of each source that is about to lose logs. Returns whether any source moved
    /// on.
    pub(super) fn spool_at_risk(&mut self, context: &SourceContext) -> bool {
        let endangered = |state: &SourceState| {
            let stalled =
                self.outage.is_failing() || state.retry.is_failing() && !state.backlog.expendable;
            let overdue = state
                .orphaned_since
                .is_some_and(|since| context.now - since > ORPHAN_TIMEOUT);
            state.has_work() && !state.flushed && (overdue || stalled && state.backlog.at_risk)
        };
        let mut keys: Vec<_> = self
            .sources
            .states
            .iter()
            .filter(|(_, state)| endangered(state))
            .collect();
        // If the spool is nearly full, the quietest containers get what is left.
        keys.sort_by_key(|(_, state)| state.backlog.bytes);
        let keys: Vec<_> = keys.into_iter().map(|(key, _)| key.clone()).collect();
        let mut moved = false;
        for key in keys {
            if self.spool_retry.allows(context.now) {
                moved |= self.spool_one_read(&key, context);
            }
        }
        moved || self.spool_retry.is_failing() && self.drop_excess(context)
    }

    fn spool_one_read(&mut self, key: &str, context: &SourceContext) -> bool {
        let (Some(spool), Some(state)) = (&self.spool, self.sources.states.get_mut(key)) else {
            return false;
        };
        let Some(mut batches) = state.read(key, context) else {
            return false;
        };
        while let Some(batch) = batches.front() {
            if let Err(error) = spool.store(batch) {
                self.status.report_problem(
                    "spooling",
                    format_args!("{error:#}; deleted files are held open instead"),
                );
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

    /// If deleted files exceed their allowance, drops the oldest logs of the source that holds the
    /// most.
    fn drop_excess(&mut self, context: &SourceContext) -> bool {
        let states = &mut self.sources.states;
        if states
            .values()
            .map(|state| state.backlog.orphaned_bytes)
            .sum::<u64>()
            <= self.limits.orphaned_bytes
        {
            return false;
        }
        let loudest = states
            .iter_mut()
            .max_by_key(|(_, state)| state.backlog.orphaned_bytes);
        let Some((key, state)) = loudest.filter(|(_, state)| state.has_work()) else {
            return false;
        };
        let Some(batches) = state.read(key, context) else {
            return false;
        };
        let key = key.clone();
        let events = batches.iter().map(|batch| batch.events as u64).sum();
        self.status.dropped(
            DropReason::SpoolFull,
            events,
            format_args!("{key} has been deleted and there is no room to keep it"),
        );
        self.commit(&key, context);
        true
    }
}
