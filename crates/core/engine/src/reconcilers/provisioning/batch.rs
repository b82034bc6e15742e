//! Batching: waiting for more pods before planning, as Karpenter's batcher does.

use joiner_model::{SignedDuration, Timestamp, Unplaced};

use crate::time::later;

/// The state of one kind of batch, from its first pod to its plan.
#[derive(Debug, Default)]
pub(super) struct PodBatch {
    pub window: Option<BatchWindow>,
    /// A job is planning for the batch.
    pub running: bool,
    /// The cluster changed under the last plan, so that some of its pods had to be planned again.
    pub overtaken: bool,
    /// The last plan found no room for this many pods.
    pub unplaced: usize,
    /// These pods were left out of the running job, for their futile launches.
    pub held: Vec<Unplaced>,
    /// This was the revision of the launch history when they were chosen.
    pub history_revision: u64,
    /// This was the index's revision when the last plan was begun.
    pub planned_revision: u64,
    /// The pods without room are planned again at this time, even if no new pod comes.
    pub recheck: Option<Timestamp>,
}

/// The time during which a batch gathers pods.
#[derive(Debug, Clone, Copy)]
pub(super) struct BatchWindow {
    /// The window closes at this time unless another pod comes first.
    idle_end: Timestamp,
    /// The window closes at this time however many pods come.
    max_end: Timestamp,
}

impl PodBatch {
    /// Opens the window, or keeps it open for `idle` more. It stays open for `max` at most.
    pub fn extend(&mut self, now: Timestamp, idle: SignedDuration, max: SignedDuration) {
        let max_end = self
            .window
            .map_or(Timestamp::MAX, |window| window.max_end)
            .min(later(now, max));
        self.window = Some(BatchWindow {
            idle_end: later(now, idle),
            max_end,
        });
    }

    /// Returns when the next job is to start. Only one runs at a time.
    pub fn due(&self) -> Option<Timestamp> {
        if self.running {
            return None;
        }
        self.window
            .map(|window| window.idle_end.min(window.max_end))
            .into_iter()
            .chain(self.recheck)
            .min()
    }

    pub fn is_busy(&self) -> bool {
        self.running || self.window.is_some()
    }
}
