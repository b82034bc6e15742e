//! Kubernetes events, which only the agent that holds the Lease ships.
//!
//! The position is the resource version of the last acknowledged event. It is kept in a ConfigMap
//! as well as with the checkpoints, because the next agent may run on another node.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::StreamExt;
use jiff::Timestamp;
use joiner_agent_base::delivery::batch::Destination;
use joiner_agent_base::delivery::batcher::Batcher;
use joiner_agent_base::delivery::escaped::Escaped;
use joiner_agent_base::delivery::source::{Backlog, Source, SourceContext};
use joiner_agent_base::host::Host;
use joiner_agent_base::status::AgentStatus;
use joiner_agent_base::sync::lock;
use joiner_k8s_client::{Change, Client, Collection, Election, in_time, json};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::record::{ContainerRecord, RecordWriter, Stream};
use crate::rules::{LogRules, PodSelection};

/// The key of this source in the collector and in the checkpoints.
pub const KEY: &str = "kubernetes events";
/// The name of both the Lease and the ConfigMap.
const NAME: &str = "joiner-agent-events";
const STORE_TOPIC: &str = "the events' position";
const QUEUE_BYTES: usize = 2 << 20;
const PAUSE: Duration = Duration::from_millis(250);
const RETRY: Duration = Duration::from_secs(2);
const LAST_WRITE_LIMIT: Duration = Duration::from_secs(2);

struct QueuedEvent {
    /// This is empty for the entry that marks the end of a list.
    json: String,
    time: Timestamp,
    /// A list is not in order, so only its end has a position.
    position: Option<u64>,
}

impl QueuedEvent {
    fn size(&self) -> usize {
        self.json.len() + size_of::<Self>()
    }
}

#[derive(Default)]
struct Queue {
    events: VecDeque<QueuedEvent>,
    bytes: usize,
}

/// The collector's end of the queue of events.
pub struct EventSource {
    queue: Arc<Mutex<Queue>>,
    writer: RecordWriter,
    rules: LogRules,
    taken: usize,
    acknowledged: watch::Sender<Option<u64>>,
}

/// Watches the API server's events into the queue, and stores how far they have been acknowledged.
pub struct EventWatcher {
    client: Client,
    queue: Arc<Mutex<Queue>>,
    selection: PodSelection,
    checkpoint: u64,
    /// The last position that was acknowledged in this run.
    acknowledged: watch::Receiver<Option<u64>>,
    status: Arc<AgentStatus>,
}

/// Creates both ends of the queue. `checkpoint` is the position that this node has stored.
pub fn channel(
    client: Client,
    host: &Host,
    selection: PodSelection,
    rules: LogRules,
    checkpoint: u64,
    status: Arc<AgentStatus>,
) -> (EventSource, EventWatcher) {
    let queue = Arc::<Mutex<Queue>>::default();
    let (sender, receiver) = watch::channel(None);
    // k8s-event-logger printed events, so queries look for them among the containers' records.
    let destination = Destination::new(&host.group("application"), "kubernetes-events");
    let suffix = Escaped::members(&json!({"kubernetes": {"container_name": "k8s-event-logger"}}));
    let writer = RecordWriter::new(destination, suffix, true);
    let source = EventSource {
        queue: queue.clone(),
        writer,
        rules,
        taken: 0,
        acknowledged: sender,
    };
    (
        source,
        EventWatcher {
            client,
            queue,
            selection,
            checkpoint,
            acknowledged: receiver,
            status,
        },
    )
}

impl Source for EventSource {
    fn poll(&mut self, _: &SourceContext) -> anyhow::Result<Backlog> {
        let bytes = lock(&self.queue).bytes;
        Ok(Backlog {
            at_risk: bytes > QUEUE_BYTES / 2,
            ..Backlog::of(bytes as u64)
        })
    }

    fn read(&mut self, batcher: &mut Batcher, _: &SourceContext) -> anyhow::Result<bool> {
        let queue = lock(&self.queue);
        self.taken = 0;
        while !batcher.is_full()
            && let Some(event) = queue.events.get(self.taken)
        {
            self.taken += 1;
            if !event.json.is_empty() {
                let millis = event.time.as_millisecond();
                let time = &event.time.to_string();
                let log = &self.rules.redact(&event.json);
                self.writer.write(
                    batcher,
                    ContainerRecord {
                        millis,
                        time,
                        stream: Stream::Stdout,
                        partial: false,
                        log,
                    },
                );
            }
        }
        Ok(self.taken < queue.events.len())
    }

    fn commit(&mut self) -> Option<Value> {
        let mut queue = lock(&self.queue);
        let sent: Vec<_> = queue
            .events
            .drain(..std::mem::take(&mut self.taken))
            .collect();
        queue.bytes -= sent.iter().map(QueuedEvent::size).sum::<usize>();
        let position = sent.iter().rev().find_map(|event| event.position)?;
        self.acknowledged.send_replace(Some(position));
        Some(position.into())
    }
}

impl EventWatcher {
    /// Watches whenever this agent holds the Lease, until `flushed` is cancelled. Then it stores
    /// the position and releases the Lease.
    pub async fn lead(self, identity: String, flushed: CancellationToken) {
        let namespace = self.client.default_namespace().to_owned();
        let election = Election {
            client: self.client.clone(),
            namespace,
            name: NAME.to_owned(),
            identity,
        };
        while let Some(leadership) = flushed.run_until_cancelled(election.clone().win()).await {
            tracing::info!("this agent now ships the cluster's events");
            let work = async {
                let position = self
                    .stored_position()
                    .await
                    .max(self.acknowledged.borrow().unwrap_or(self.checkpoint));
                tokio::join!(self.follow(position), self.keep_storing());
            };
            tokio::select! {
                () = work => {}
                () = leadership.lost() => continue,
                () = flushed.cancelled() => {}
            }
            let position = *self.acknowledged.borrow();
            if let Some(position) = position {
                let _ = timeout(LAST_WRITE_LIMIT, self.store(position)).await;
            }
            let _ = timeout(LAST_WRITE_LIMIT, leadership.release()).await;
        }
    }

    /// Queues every event that is newer than `position`.
    pub async fn follow(&self, mut position: u64) {
        let mut changes = pin!(joiner_k8s_client::watch(
            self.client.clone(),
            Collection::new("", "v1", "Event", "events")
        ));
        // During a list, this is the newest resource version seen so far.
        let mut newest: Option<u64> = None;
        while let Some(change) = changes.next().await {
            match change {
                Change::ListStarted => newest = Some(position),
                Change::ListDone => {
                    position = newest.take().unwrap_or(position);
                    self.push(QueuedEvent {
                        json: String::new(),
                        time: Timestamp::now(),
                        position: Some(position),
                    })
                    .await;
                    self.status.resolve_problem(NAME);
                }
                Change::Applied(event) => {
                    self.status.resolve_problem(NAME);
                    let version: Option<u64> = event["metadata"]["resourceVersion"]
                        .as_str()
                        .and_then(|text| text.parse().ok());
                    match (&mut newest, version) {
                        (Some(_), Some(version)) if version <= position => continue,
                        (Some(newest), Some(version)) => *newest = version.max(*newest),
                        (_, version) => position = version.unwrap_or(position),
                    }
                    self.accept(event, newest.is_none().then_some(position))
                        .await;
                }
                Change::Deleted(_) => {}
                Change::Failed(error) => self
                    .status
                    .report_problem(NAME, format_args!("cannot watch events: {error}")),
            }
        }
    }

    async fn accept(&self, mut event: Value, position: Option<u64>) {
        if !self.selection.has_namespace(json::namespace(&event)) {
            self.status.filtered_events.inc();
            return;
        }
        if let Some(metadata) = event["metadata"].as_object_mut() {
            metadata.remove("managedFields");
        }
        let times = [
            "/series/lastObservedTime",
            "/lastTimestamp",
            "/eventTime",
            "/metadata/creationTimestamp",
        ];
        let time = times
            .iter()
            .find_map(|path| json::time(event.pointer(path)?));
        self.push(QueuedEvent {
            json: json::sorted(event).to_string(),
            time: time.unwrap_or_else(Timestamp::now),
            position,
        })
        .await;
    }

    async fn push(&self, event: QueuedEvent) {
        while lock(&self.queue).bytes > QUEUE_BYTES {
            sleep(PAUSE).await;
        }
        let mut queue = lock(&self.queue);
        queue.bytes += event.size();
        queue.events.push_back(event);
    }

    fn config_maps(&self) -> Api<ConfigMap> {
        Api::default_namespaced(self.client.clone())
    }

    async fn stored_position(&self) -> u64 {
        loop {
            match in_time(self.config_maps().get_opt(NAME)).await {
                Ok(found) => {
                    return found
                        .and_then(|map| map.data?.get("resourceVersion")?.parse().ok())
                        .unwrap_or(0);
                }
                Err(error) => {
                    self.report(&error);
                    if error.is_forbidden() {
                        return 0;
                    }
                }
            }
            sleep(RETRY).await;
        }
    }

    async fn keep_storing(&self) {
        let mut acknowledged = self.acknowledged.clone();
        acknowledged.mark_unchanged();
        while acknowledged.changed().await.is_ok() {
            let Some(position) = *acknowledged.borrow_and_update() else {
                continue;
            };
            if !self.store(position).await {
                acknowledged.mark_changed();
                sleep(RETRY).await;
            }
        }
        std::future::pending().await
    }

    async fn store(&self, position: u64) -> bool {
        let data = json!({"version": "1", "resourceVersion": position.to_string()});
        let map = Patch::Apply(json!({
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": NAME},
            "data": data,
        }));
        let outcome = in_time(self.config_maps().patch(
            NAME,
            &PatchParams::apply("joiner-agent").force(),
            &map,
        ))
        .await;
        outcome
            .inspect(|_| self.status.resolve_problem(STORE_TOPIC))
            .inspect_err(|error| self.report(error))
            .is_ok()
    }

    fn report(&self, error: &joiner_k8s_client::Error) {
        let message =
            format!("cannot use the ConfigMap {NAME}; a new pod may send events again: {error}");
        self.status.report_problem(STORE_TOPIC, message);
    }
}
