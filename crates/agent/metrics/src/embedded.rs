//! The listener that the embedded metric format's client libraries write to: a record on each line.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use joiner_agent_base::config::metrics::ServiceAddress;
use joiner_agent_base::config::{MetricFilter, check_group_name};
use joiner_agent_base::context::AgentContext;
use joiner_agent_base::delivery::batch::Destination;
use joiner_agent_base::emf::{MetricSink, NAMESPACE_KEYS};
use joiner_agent_base::listen::{self, ListenAddress, ListenerLimits, RateLimiter, Refusal};
use joiner_agent_base::sync::lock;
use serde::Deserialize;
use serde_json::{Map, Value};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, SemaphorePermit};

const NAME: &str = "emf";
const DEFAULT: ServiceAddress = ServiceAddress { address: ListenAddress::port(25888), tcp: true, udp: true };
const LIMITS: ListenerLimits =
    ListenerLimits { max_bytes: 256 << 10, messages_per_second: 10_000, bytes_per_second: 4 << 20, connections: 1024 };
const READ_BYTES: usize = 2 << 10;
/// For the unfinished lines of all connections together.
const PARTIAL_BYTES: usize = 4 << 20;
/// A line that is begun holds memory, so it must be finished.
const LINE_PATIENCE: Duration = Duration::from_secs(30);
const MAX_GROUPS: usize = 256;
const GROUP_BYTES: usize = 1 << 20;
const ALL_GROUPS_BYTES: usize = 4 << 20;
/// What a group may always queue, however much the denied ones hold.
const ASSURED_BYTES: usize = 16 << 10;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Directive<'a> {
    #[serde(rename = "Namespace")]
    _namespace: &'a str,
    #[serde(default, borrow)]
    dimensions: Vec<Vec<&'a str>>,
    #[serde(borrow)]
    metrics: Vec<Definition<'a>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Definition<'a> {
    name: &'a str,
}

#[derive(Debug, PartialEq)]
pub struct Event {
    pub group: Option<String>,
    pub stream: Option<String>,
    pub millis: Option<i64>,
    /// As it came, unless a filter has changed it. `None` if its namespace is left out.
    pub message: Option<String>,
}

/// Reads a record. One that declares no metrics is a structured log, and passes too.
pub fn parse(line: &[u8], filter: &MetricFilter) -> Result<Event, &'static str> {
    let text = str::from_utf8(line).map_err(|_| "a line is not UTF-8")?;
    let mut root: Map<String, Value> = serde_json::from_str(text).map_err(|_| "a line is not a JSON object")?;
    let metadata = root.get("_aws").unwrap_or(&Value::Null);
    let name = |own: &str, older| {
        metadata[own].as_str().or_else(|| root.get(older)?.as_str()).filter(|name| !name.is_empty()).map(String::from)
    };
    let group = name("LogGroupName", "log_group_name");
    let stream = name("LogStreamName", "log_stream_name");
    group.as_deref().map(check_group_name).transpose().map_err(|_| "a record's log group has an illegal name")?;
    let millis = metadata["Timestamp"].as_i64();
    let namespace = NAMESPACE_KEYS.iter().find_map(|key| root.get(*key)?.as_str());
    let wanted = namespace.is_none_or(|namespace| filter.has_namespace(namespace));
    let directives = match root.get_mut("_aws") {
        Some(metadata) if millis.is_some() => metadata.get_mut("CloudWatchMetrics"),
        Some(_) => return Err("a record's _aws has no Timestamp"),
        None => root.get_mut("CloudWatchMetrics"),
    };
    let changed = match directives {
        Some(directives) => narrow(directives, filter).ok_or("a record's CloudWatchMetrics are malformed")?,
        None => false,
    };
    if changed {
        let is_empty = |directives: &Value| directives.as_array().is_some_and(Vec::is_empty);
        root.retain(|key, value| match key.as_str() {
            "_aws" => !is_empty(&value["CloudWatchMetrics"]),
            key => key != "CloudWatchMetrics" || !is_empty(value),
        });
    }
    let message = wanted.then(|| if changed { Value::Object(root).to_string() } else { text.to_owned() });
    Ok(Event { group, stream, millis, message })
}

/// Takes out the metrics and the sets that are filtered, and returns whether there were any.
fn narrow(directives: &mut Value, filter: &MetricFilter) -> Option<bool> {
    let mut changed = false;
    for mut directive in std::mem::take(directives.as_array_mut()?) {
        let Directive { dimensions, metrics, .. } = Directive::deserialize(directive.as_object()?).ok()?;
        let sets: Vec<_> = dimensions.iter().map(|set| set.iter().all(|key| filter.has_dimension(key))).collect();
        let metrics: Vec<_> = metrics.iter().map(|metric| filter.has_metric(metric.name)).collect();
        let mut emptied = false;
        for (key, kept) in
            [("Dimensions", sets), ("Metrics", metrics)].into_iter().filter(|(_, kept)| kept.contains(&false))
        {
            changed = true;
            emptied = emptied || !kept.contains(&true);
            let mut kept = kept.into_iter();
            directive[key].as_array_mut()?.retain(|_| kept.next() == Some(true));
        }
        directives.as_array_mut()?.extend((!emptied).then_some(directive));
    }
    Some(changed)
}

struct Listener {
    context: AgentContext,
    rate_limiter: Arc<RateLimiter>,
    /// A queue for each group, so that one which IAM denies holds back no other.
    groups: Mutex<HashMap<String, MetricSink>>,
    partial_bytes: Semaphore,
}

pub(super) fn start(context: &AgentContext) {
    let Some(settings) = &context.config.logs.metrics_collected.emf else { return };
    let ServiceAddress { address, tcp, udp } = settings.service_address.unwrap_or(DEFAULT);
    let rate_limiter = RateLimiter::new(NAME, context.config.joiner.listeners.apply(LIMITS), context.status.clone());
    let address = address.on(context.options.bind);
    let partial_bytes = Semaphore::new(PARTIAL_BYTES);
    let listener =
        Arc::new(Listener { context: context.clone(), rate_limiter, groups: Mutex::default(), partial_bytes });
    if udp {
        let listener = listener.clone();
        context.supervise_until_stop("the UDP listener for embedded metrics", move |_| listener.clone().udp(address));
    }
    if tcp {
        context.supervise_until_stop("the TCP listener for embedded metrics", move |_| listener.clone().tcp(address));
    }
}

impl Listener {
    async fn udp(self: Arc<Self>, address: SocketAddr) -> anyhow::Result<()> {
        let socket = listen::udp(address).await?;
        let handle = |datagram: &[u8], _| {
            datagram.split(|byte| *byte == b'\n').for_each(|line| drop(self.take(line)));
            Ok::<_, &str>(())
        };
        Ok(self.rate_limiter.receive(&socket, handle).await?)
    }

    async fn tcp(self: Arc<Self>, address: SocketAddr) -> anyhow::Result<()> {
        let socket = listen::tcp(address).await?;
        loop {
            let (stream, _, place) = self.rate_limiter.accept(&socket).await;
            // Clients keep their connection for life, and a pod that is gone closes nothing.
            let keepalive = socket2::TcpKeepalive::new().with_time(Duration::from_secs(60));
            let _ = socket2::SockRef::from(&stream).set_tcp_keepalive(&keepalive);
            let listener = self.clone();
            tokio::spawn(async move {
                listener.context.stop.run_until_cancelled(listener.converse(stream)).await;
                drop(place);
            });
        }
    }

    async fn converse(&self, stream: TcpStream) {
        let mut reader = BufReader::with_capacity(READ_BYTES, stream);
        while reader.fill_buf().await.is_ok_and(|waiting| !waiting.is_empty()) {
            let Ok(line) = tokio::time::timeout(LINE_PATIENCE, self.read_line(&mut reader)).await else {
                self.rate_limiter.refuse(Refusal::Malformed, "a line was begun and not finished");
                return;
            };
            let Some((line, _memory)) = line else { continue };
            let sink = self.rate_limiter.admit(line.len()).ok().and_then(|()| self.take(&line));
            // A sender that is faster than CloudWatch is slowed down, and loses nothing.
            if let Some(sink) = sink {
                sink.room().await;
            }
        }
    }

    /// A line that is too long, or that there is no memory for, is skipped and counted.
    async fn read_line(&self, reader: &mut BufReader<TcpStream>) -> Option<(Vec<u8>, SemaphorePermit<'_>)> {
        let mut line = self.partial_bytes.try_acquire_many(0).ok().map(|memory| (Vec::new(), memory));
        let mut size = 0;
        loop {
            let waiting = reader.fill_buf().await.unwrap_or_default();
            let end = memchr::memchr(b'\n', waiting);
            let piece = &waiting[..end.unwrap_or(waiting.len())];
            let ended = end.is_some() || waiting.is_empty();
            size += piece.len();
            line = line.filter(|_| size <= self.rate_limiter.limits.max_bytes).and_then(|(mut text, mut memory)| {
                memory.merge(self.partial_bytes.try_acquire_many(if ended { 0 } else { piece.len() as u32 }).ok()?);
                text.extend_from_slice(piece);
                Some((text, memory))
            });
            let taken = piece.len() + usize::from(end.is_some());
            reader.consume(taken);
            if ended {
                break;
            }
        }
        if line.is_none() && self.rate_limiter.admit(size).is_ok() {
            self.rate_limiter.refuse(Refusal::Overloaded, "unfinished lines take up too much memory");
        }
        line
    }

    /// Returns the queue that took the record.
    fn take(&self, line: &[u8]) -> Option<MetricSink> {
        let AgentContext { host, config, status, .. } = &self.context;
        let line = Some(line.trim_ascii()).filter(|line| !line.is_empty())?;
        let event = parse(line, &config.joiner.metrics.filters)
            .map_err(|why| self.rate_limiter.refuse(Refusal::Malformed, why))
            .ok()?;
        let Some(message) = event.message else {
            status.filtered_events.inc();
            return None;
        };
        let group = event.group.unwrap_or_else(|| host.group(NAME));
        let stream = event
            .stream
            .or_else(|| Some(host.expand(&joiner_agent_base::config::non_empty(&config.logs.log_stream_name)?)));
        let Some(sink) = self.sink(&group) else {
            self.rate_limiter.refuse(Refusal::Overloaded, "too many records wait for CloudWatch");
            return None;
        };
        let destination = Destination::for_metrics(&group, stream.as_ref().unwrap_or(&host.node));
        sink.send_text(&destination, event.millis.unwrap_or_else(super::now_millis), message);
        Some(sink)
    }

    fn sink(&self, group: &str) -> Option<MetricSink> {
        let mut groups = lock(&self.groups);
        if !groups.contains_key(group) {
            if groups.len() >= MAX_GROUPS {
                groups.retain(|_, sink| !sink.close_if_empty());
            }
            if groups.len() >= MAX_GROUPS {
                return None;
            }
            groups.insert(group.to_owned(), self.context.sinks.sink_for_group("embedded metrics", group, GROUP_BYTES));
        }
        let all = || groups.values().map(MetricSink::queued_bytes).sum::<usize>();
        groups.get(group).filter(|sink| sink.queued_bytes() < ASSURED_BYTES || all() < ALL_GROUPS_BYTES).cloned()
    }
}
