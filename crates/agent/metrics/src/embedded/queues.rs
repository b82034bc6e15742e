//! A queue for each log group that senders name, all within one budget of memory.
//!
//! IAM may deny any number of those groups, whose queues then never drain. So a group that is not
//! known to fail takes the room that it needs from those that are.

use std::collections::HashMap;

use joiner_agent_base::emf::{MetricSink, MetricSinks};

const MAX_GROUPS: usize = 1024;
const GROUP_BYTES: usize = 1 << 20;
const ALL_GROUPS_BYTES: usize = 4 << 20;
/// A group that is not known to fail may queue this much, even if no other has room to give.
const GUARANTEED_BYTES: usize = 4 << 10;

/// The queues, by their log groups.
pub(super) struct GroupQueues {
    sinks: MetricSinks,
    by_group: HashMap<String, MetricSink>,
}

impl GroupQueues {
    pub(super) fn new(sinks: MetricSinks) -> Self {
        Self {
            sinks,
            by_group: HashMap::new(),
        }
    }

    /// Returns the group's queue, unless there is no room for another record of it.
    pub(super) fn sink(&mut self, group: &str) -> Option<MetricSink> {
        if !self.by_group.contains_key(group) {
            if self.by_group.len() >= MAX_GROUPS {
                self.close_some()?;
            }
            let sink = self
                .sinks
                .sink_for_group("embedded metrics", group, GROUP_BYTES);
            self.by_group.insert(group.to_owned(), sink);
        }
        let sink = self.by_group.get(group)?;
        let has_room = self.sinks.bytes_for_groups() < ALL_GROUPS_BYTES
            || !sink.is_failing()
                && (self.halve_largest_failing() || sink.queued_bytes() < GUARANTEED_BYTES);
        has_room.then(|| sink.clone())
    }

    fn failing(&self) -> impl Iterator<Item = &MetricSink> {
        self.by_group.values().filter(|sink| sink.is_failing())
    }

    /// Returns whether that made any room.
    fn halve_largest_failing(&self) -> bool {
        let largest = self.failing().max_by_key(|sink| sink.queued_bytes());
        let largest = largest.filter(|sink| sink.queued_bytes() > 0);
        largest
            .inspect(|sink| sink.shrink_to(sink.queued_bytes() / 2))
            .is_some()
    }

    /// Closes the empty queues, or else the failing one that has least to lose.
    fn close_some(&mut self) -> Option<()> {
        self.by_group.retain(|_, sink| !sink.close_if_empty());
        if self.by_group.len() >= MAX_GROUPS {
            self.failing()
                .min_by_key(|sink| sink.queued_bytes())?
                .shrink_to(0);
            self.by_group.retain(|_, sink| !sink.close_if_empty());
        }
        Some(())
    }
}
