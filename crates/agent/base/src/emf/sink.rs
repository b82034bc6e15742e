//! Queues of finished EMF records, which the collector delivers like any source of logs.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::Value;

use super::EmfRecord;
use crate::config::MetricFilter;
use crate::delivery::batch::{Destination, MAX_MESSAGE_BYTES};
use crate::delivery::batcher::Batcher;
use crate::delivery::collector::{Discovery, Sources};
use crate::delivery::escaped::Escaped;
use crate::delivery::source::{Backlog, Source, SourceContext};
use crate::status::{AgentStatus, DropReason};
use crate::sync::lock;

const PAUSE: Duration = Duration::from_millis(100);
/// [`MetricSink::room`] waits this long for the collector, which spools a full queue if it cannot
/// send it.
const STALL_TIMEOUT: Duration = Duration::from_secs(5);
/// A sender is no longer slowed down for a group that it named once this many calls have failed.
const FUTILE_AFTER_FAILURES: u32 = 3;

struct QueuedEvent {
    destination: Arc<Destination>,
    millis: i64,
    message: Box<str>,
}

impl QueuedEvent {
    fn size(&self) -> usize {
        self.message.len() + size_of::<Self>()
    }
}

#[derive(Default)]
struct Queue {
    events: VecDeque<QueuedEvent>,
    bytes: usize,
    /// The collector has read this many events, and they are not yet acknowledged.
    taken: usize,
    /// This many reads in a row were not delivered.
    failures: u32,
    /// [`MetricSink::room`] has timed out, and nothing has been delivered since.
    stalled: bool,
    closed: bool,
}

/// Creates each [`MetricSink`], and lets the collector discover them as sources.
#[derive(Clone)]
pub struct MetricSinks {
    sinks: Arc<Mutex<Vec<MetricSink>>>,
    /// What is queued in all the sinks for groups that senders named.
    named_bytes: Arc<AtomicUsize>,
    filter: Arc<MetricFilter>,
    status: Arc<AgentStatus>,
}

impl MetricSinks {
    pub fn new(filter: MetricFilter, status: Arc<AgentStatus>) -> Self {
        Self {
            sinks: Arc::default(),
            named_bytes: Arc::default(),
            filter: Arc::new(filter),
            status,
        }
    }

    /// Returns the sink called `name`, and creates it on first use. Each has its own limit and its
    /// own retries.
    pub fn sink(&self, name: &'static str, limit_bytes: usize) -> MetricSink {
        let mut sinks = lock(&self.sinks);
        let found = sinks.iter().find(|sink| *sink.key == *name).cloned();
        found.unwrap_or_else(|| sinks.push_mut(self.create(name, None, limit_bytes)).clone())
    }

    /// Creates a sink for a log group that a sender named. IAM may deny that group for ever, so its
    /// records are not spooled in an outage.
    pub fn sink_for_group(
        &self,
        name: &'static str,
        group: &str,
        limit_bytes: usize,
    ) -> MetricSink {
        let sink = self.create(name, Some(group), limit_bytes);
        lock(&self.sinks).push_mut(sink).clone()
    }

    /// Returns the size of the records in all the sinks of [`MetricSinks::sink_for_group`].
    pub fn bytes_for_groups(&self) -> usize {
        self.named_bytes.load(Ordering::Relaxed)
    }

    fn create(&self, name: &'static str, group: Option<&str>, limit_bytes: usize) -> MetricSink {
        MetricSink {
            name,
            key: group.map_or(name.into(), |group| format!("{name} for {group}").into()),
            named_bytes: group.map(|_| self.named_bytes.clone()),
            limit_bytes,
            queue: Arc::default(),
            filter: self.filter.clone(),
            status: self.status.clone(),
        }
    }
}

impl Discovery for MetricSinks {
    fn discover(&mut self, sources: &mut Sources, context: &SourceContext) {
        let mut sinks = lock(&self.sinks);
        sinks.retain(|sink| !lock(&sink.queue).closed);
        for sink in sinks.iter() {
            if !sources.has(&sink.key) {
                sources.add(sink.key.to_string(), SinkSource(sink.clone()), context.now);
            }
        }
    }
}

/// A bounded queue of records on their way to CloudWatch. Clones share the queue.
#[derive(Clone)]
pub struct MetricSink {
    name: &'static str,
    key: Arc<str>,
    /// If a sender named this sink's group, the total that its records count towards.
    named_bytes: Option<Arc<AtomicUsize>>,
    limit_bytes: usize,
    queue: Arc<Mutex<Queue>>,
    filter: Arc<MetricFilter>,
    status: Arc<AgentStatus>,
}

impl MetricSink {
    pub fn filter(&self) -> &MetricFilter {
        &self.filter
    }

    /// Filters and queues a record. It never waits: with no room, the record is counted and
    /// dropped.
    pub fn send(&self, destination: &Arc<Destination>, record: EmfRecord) {
        let millis = record.millis;
        match record.encode(&self.filter) {
            Some(message) => self.send_text(destination, millis, message),
            None => {
                self.status.filtered_events.inc();
            }
        }
    }

    /// Queues a finished log event, unfiltered.
    pub fn send_text(&self, destination: &Arc<Destination>, millis: i64, message: String) {
        if message.len() > MAX_MESSAGE_BYTES {
            return self.status.dropped_often(
                DropReason::TooLarge,
                self.name,
                "a record is over CloudWatch's limit of 1 MB",
            );
        }
        let event = QueuedEvent {
            destination: destination.clone(),
            millis,
            message: message.into(),
        };
        let mut queue = lock(&self.queue);
        if queue.bytes >= self.limit_bytes {
            return self.status.dropped_often(
                DropReason::QueueFull,
                self.name,
                "records come faster than they can be sent",
            );
        }
        queue.bytes += event.size();
        if let Some(total) = &self.named_bytes {
            total.fetch_add(event.size(), Ordering::Relaxed);
        }
        queue.events.push_back(event);
    }

    /// Waits until the queue is at most half full, unless delivery has stalled. Code that makes
    /// many records at once calls this between them.
    pub async fn room(&self) {
        let is_over_half_full = || {
            let queue = lock(&self.queue);
            // A sender that waited for one failing group would hold back its records for others.
            let is_futile = queue.stalled
                || queue.failures >= FUTILE_AFTER_FAILURES && self.named_bytes.is_some();
            queue.bytes > self.limit_bytes / 2 && !is_futile
        };
        let started = tokio::time::Instant::now();
        while is_over_half_full() {
            tokio::time::sleep(PAUSE).await;
            if started.elapsed() > STALL_TIMEOUT {
                lock(&self.queue).stalled = true;
            }
        }
    }

    pub fn queued_bytes(&self) -> usize {
        lock(&self.queue).bytes
    }

    /// Says whether the last attempt to deliver its records failed.
    pub fn is_failing(&self) -> bool {
        lock(&self.queue).failures > 0
    }

    /// Drops and counts the newest records until at most `bytes` are left, to make room for those
    /// of another sink.
    pub fn shrink_to(&self, bytes: usize) {
        let mut queue = lock(&self.queue);
        while queue.bytes > bytes
            && let Some(event) = queue.events.pop_back()
        {
            self.release(&mut queue, event.size());
            self.status.dropped_often(
                DropReason::QueueFull,
                self.name,
                "their log group fails, and others need the room",
            );
        }
        queue.events.shrink_to_fit();
        queue.taken = queue.taken.min(queue.events.len());
    }

    /// Closes the queue if it is empty, and returns whether it did. Nothing more may be sent to a
    /// closed queue.
    pub fn close_if_empty(&self) -> bool {
        let mut queue = lock(&self.queue);
        queue.closed = queue.events.is_empty();
        queue.closed
    }

    fn release(&self, queue: &mut Queue, bytes: usize) {
        queue.bytes -= bytes;
        if let Some(total) = &self.named_bytes {
            total.fetch_sub(bytes, Ordering::Relaxed);
        }
    }
}

/// The collector's view of one sink.
struct SinkSource(MetricSink);

impl Source for SinkSource {
    fn poll(&mut self, context: &SourceContext) -> anyhow::Result<Backlog> {
        let sink = &self.0;
        let queue = lock(&sink.queue);
        let is_short_of_time = context.closing || queue.bytes > sink.limit_bytes / 4;
        Ok(Backlog {
            at_risk: sink.named_bytes.is_none() && is_short_of_time,
            expendable: true,
            ended: queue.closed,
            ..Backlog::of(queue.bytes as u64)
        })
    }

    fn read(&mut self, batcher: &mut Batcher, _: &SourceContext) -> anyhow::Result<bool> {
        let mut queue = lock(&self.0.queue);
        let mut message = Escaped::default();
        queue.taken = 0;
        while !batcher.is_full()
            && let Some(event) = queue.events.get(queue.taken)
        {
            message.clear();
            message.push(&event.message);
            batcher.push(
                &event.destination,
                event.millis,
                &message,
                &Escaped::default(),
            );
            queue.taken += 1;
        }
        Ok(queue.taken < queue.events.len())
    }

    fn commit(&mut self) -> Option<Value> {
        let mut queue = lock(&self.0.queue);
        let taken = std::mem::take(&mut queue.taken);
        let sent = queue.events.drain(..taken).map(|event| event.size()).sum();
        self.0.release(&mut queue, sent);
        queue.stalled = false;
        queue.failures = 0;
        None
    }

    fn rewind(&mut self) {
        let mut queue = lock(&self.0.queue);
        queue.taken = 0;
        queue.failures = queue.failures.saturating_add(1);
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_sender_waits_through_one_failed_call_but_not_through_many() {
        let sinks = MetricSinks::new(MetricFilter::default(), Arc::default());
        let sink = sinks.sink_for_group("records", "g", 1000);
        sink.send_text(&Destination::for_metrics("g", "s"), 0, "x".repeat(600));
        let mut source = SinkSource(sink.clone());
        source.rewind();
        assert!(sink.room().now_or_never().is_none());
        (1..FUTILE_AFTER_FAILURES).for_each(|_| source.rewind());
        assert!(sink.room().now_or_never().is_some());
    }
}
