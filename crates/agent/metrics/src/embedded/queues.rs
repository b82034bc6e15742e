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

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::time::{Duration, Instant};

    use joiner_agent_base::config::MetricFilter;
    use joiner_agent_base::delivery::batch::Destination;
    use joiner_agent_base::delivery::collector::{Collector, DeliveryLimits, Failure};
    use joiner_agent_base::status::{AgentStatus, DropReason};

    use super::*;

    #[test]
    fn a_new_group_takes_its_room_from_failing_ones_and_their_loss_is_counted() {
        const RECORD_BYTES: usize = 5000;
        let status = Arc::<AgentStatus>::default();
        let sinks = MetricSinks::new(MetricFilter::default(), status.clone());
        let mut queues = GroupQueues::new(sinks.clone());
        let mut send = |group: &str| {
            let destination = Destination::for_metrics(group, "s");
            let sink = queues.sink(group);
            sink.map(|sink| sink.send_text(&destination, 0, "x".repeat(RECORD_BYTES)))
                .is_some()
        };
        assert!((0..MAX_GROUPS).all(|number| send(&format!("denied-{number}"))));

        let limits = DeliveryLimits {
            calls: 4,
            buffer_bytes: usize::MAX,
            spool_bytes: 0,
            orphaned_bytes: 0,
            flush_interval: Duration::ZERO,
        };
        let now = Instant::now();
        let mut collector = Collector::new(None, limits, status.clone(), now);
        collector.add_discovery(sinks.clone());
        for _ in 0..MAX_GROUPS {
            for delivery in collector.step(now).0 {
                collector.delivered(delivery, Err(Failure::Refused), now);
            }
        }

        let before = sinks.bytes_for_groups();
        assert!(!send("denied-0"));
        assert!((0..100).all(|_| send("healthy")));
        assert!(sinks.bytes_for_groups() <= before);
        assert_eq!(status.dropped_events(DropReason::QueueFull), 101);
    }
}
