//! Queues of finished EMF records, which the collector delivers like any source of logs.

use std::collections::VecDeque;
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
/// Each log stream takes a call, and a source makes one call at a time. This limit keeps a queue's
/// turn short.
const STREAMS_IN_A_TURN: usize = 16;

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
    /// [`MetricSink::room`] has timed out, and nothing has been delivered since.
    stalled: bool,
    closed: bool,
}

/// Creates each [`MetricSink`], and lets the collector discover them as sources.
#[derive(Clone)]
pub struct MetricSinks {
    sinks: Arc<Mutex<Vec<MetricSink>>>,
    filter: Arc<MetricFilter>,
    status: Arc<AgentStatus>,
}

impl MetricSinks {
    pub fn new(filter: MetricFilter, status: Arc<AgentStatus>) -> Self {
        Self {
            sinks: Arc::default(),
            filter: Arc::new(filter),
            status,
        }
    }

    /// Returns the sink called `name`, and creates it on first use. Each has its own limit and its
    /// own retries.
    pub fn sink(&self, name: &'static str, limit_bytes: usize) -> MetricSink {
        let mut sinks = lock(&self.sinks);
        let found = sinks
            .iter()
            .find(|sink| sink.name == name && sink.group.is_none())
            .cloned();
        found.unwrap_or_else(|| {
            let filter = self.filter.clone();
            let status = self.status.clone();
            sinks
                .push_mut(MetricSink {
                    name,
                    group: None,
                    limit_bytes,
                    queue: Arc::default(),
                    filter,
                    status,
                })
                .clone()
        })
    }

    /// Creates a sink for a log group that a sender named. IAM may deny that group for ever, so its
    /// records are never spooled.
    pub fn sink_for_group(
        &self,
        name: &'static str,
        group: &str,
        limit_bytes: usize,
    ) -> MetricSink {
        let group = Some(group.into());
        let filter = self.filter.clone();
        let status = self.status.clone();
        lock(&self.sinks)
            .push_mut(MetricSink {
                name,
                group,
                limit_bytes,
                queue: Arc::default(),
                filter,
                status,
            })
            .clone()
    }
}

impl Discovery for MetricSinks {
    fn discover(&mut self, sources: &mut Sources, context: &SourceContext) {
        let mut sinks = lock(&self.sinks);
        sinks.retain(|sink| !lock(&sink.queue).closed);
        for sink in sinks.iter() {
            let key = sink.group.as_ref().map_or(sink.name.to_owned(), |group| {
                format!("{} for {group}", sink.name)
            });
            if !sources.has(&key) {
                sources.add(
                    key,
                    SinkSource {
                        sink: sink.clone(),
                        taken: 0,
                    },
                    context.now,
                );
            }
        }
    }
}

/// A bounded queue of records on their way to CloudWatch. Clones share the queue.
#[derive(Clone)]
pub struct MetricSink {
    name: &'static str,
    group: Option<Arc<str>>,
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
        queue.events.push_back(event);
    }

    /// Waits until the queue is at most half full, unless delivery has stalled. Code that makes
    /// many records at once calls this between them.
    pub async fn room(&self) {
        let is_over_half_full = || {
            let queue = lock(&self.queue);
            queue.bytes > self.limit_bytes / 2 && !queue.stalled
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

    /// Closes the queue if it is empty, and returns whether it did. Nothing more may be sent to a
    /// closed queue.
    pub fn close_if_empty(&self) -> bool {
        let mut queue = lock(&self.queue);
        queue.closed = queue.events.is_empty();
        queue.closed
    }
}

/// The collector's view of one sink.
struct SinkSource {
    sink: MetricSink,
    taken: usize,
}

impl Source for SinkSource {
    fn poll(&mut self, _: &SourceContext) -> anyhow::Result<Backlog> {
        let queue = lock(&self.sink.queue);
        let at_risk = self.sink.group.is_none() && queue.bytes > self.sink.limit_bytes / 4;
        Ok(Backlog {
            at_risk,
            expendable: true,
            ended: queue.closed,
            ..Backlog::of(queue.bytes as u64)
        })
    }

    fn read(&mut self, batcher: &mut Batcher, _: &SourceContext) -> anyhow::Result<bool> {
        let queue = lock(&self.sink.queue);
        let mut message = Escaped::default();
        let mut streams = Vec::new();
        self.taken = 0;
        while !batcher.is_full()
            && let Some(event) = queue.events.get(self.taken)
        {
            if !streams.contains(&&event.destination) {
                if streams.len() == STREAMS_IN_A_TURN {
                    break;
                }
                streams.push(&event.destination);
            }
            message.clear();
            message.push(&event.message);
            batcher.push(
                &event.destination,
                event.millis,
                &message,
                &Escaped::default(),
            );
            self.taken += 1;
        }
        Ok(self.taken < queue.events.len())
    }

    fn commit(&mut self) -> Option<Value> {
        let mut queue = lock(&self.sink.queue);
        let taken = std::mem::take(&mut self.taken).min(queue.events.len());
        let sent: usize = queue.events.drain(..taken).map(|event| event.size()).sum();
        queue.bytes -= sent;
        queue.stalled = false;
        None
    }
}
