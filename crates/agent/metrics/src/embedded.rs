//! Listens for the client libraries of the embedded metric format (EMF), which send one record on
//! each line over TCP or UDP, or one in a whole datagram.

mod queues;
mod record;

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use joiner_agent_base::config::metrics::ServiceAddress;
use joiner_agent_base::context::AgentContext;
use joiner_agent_base::delivery::batch::Destination;
use joiner_agent_base::emf::MetricSink;
use joiner_agent_base::listen::{
    self, EvictableStream, ListenAddress, ListenerLimits, RateLimiter, Refusal,
};
use joiner_agent_base::sync::lock;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::sync::{Semaphore, SemaphorePermit};

use self::queues::GroupQueues;
pub use self::record::{ReceivedRecord, parse};

const NAME: &str = "emf";
pub const DEFAULT: ServiceAddress = ServiceAddress {
    address: ListenAddress::port(25888),
    tcp: true,
    udp: true,
};
const LIMITS: ListenerLimits = ListenerLimits {
    max_bytes: 256 << 10,
    messages_per_second: 10_000,
    bytes_per_second: 4 << 20,
    connections: 1024,
};
const READ_BYTES: usize = 2 << 10;
/// The unfinished lines of all connections together may take this much memory.
const PARTIAL_BYTES: usize = 4 << 20;
/// An unfinished line holds memory, so a client must finish it within this time.
const LINE_TIMEOUT: Duration = Duration::from_secs(30);

struct EmfListener {
    context: AgentContext,
    rate_limiter: Arc<RateLimiter>,
    groups: Mutex<GroupQueues>,
    partial_bytes: Semaphore,
}

pub(super) fn start(context: &AgentContext) {
    let Some(settings) = &context.config.logs.metrics_collected.emf else {
        return;
    };
    let ServiceAddress { address, tcp, udp } = settings.service_address.unwrap_or(DEFAULT);
    let rate_limiter = RateLimiter::new(
        NAME,
        context.config.joiner.listeners.apply(LIMITS),
        context.status.clone(),
    );
    let address = address.on(context.options.bind);
    let partial_bytes = Semaphore::new(PARTIAL_BYTES);
    let listener = Arc::new(EmfListener {
        context: context.clone(),
        rate_limiter,
        groups: Mutex::new(GroupQueues::new(context.sinks.clone())),
        partial_bytes,
    });
    if udp {
        let listener = listener.clone();
        context.supervise_until_stop("the UDP listener for embedded metrics", move |_| {
            listener.clone().udp(address)
        });
    }
    if tcp {
        context.supervise_until_stop("the TCP listener for embedded metrics", move |_| {
            listener.clone().tcp(address)
        });
    }
}

impl EmfListener {
    async fn udp(self: Arc<Self>, address: SocketAddr) -> anyhow::Result<()> {
        let socket = listen::udp(address).await?;
        let handle = |datagram: &[u8], _| {
            for line in record::on_one_line(datagram).split(|byte| *byte == b'\n') {
                self.enqueue(line);
            }
            Ok::<_, &str>(())
        };
        Ok(self.rate_limiter.receive(&socket, handle).await?)
    }

    async fn tcp(self: Arc<Self>, address: SocketAddr) -> anyhow::Result<()> {
        let socket = listen::tcp(address).await?;
        let handle = |stream| {
            let listener = self.clone();
            tokio::spawn(async move {
                let reading = listener.read_connection(stream);
                listener.context.stop.run_until_cancelled(reading).await;
            });
        };
        match self.rate_limiter.clone().accept_each(&socket, handle).await {}
    }

    async fn read_connection(&self, stream: EvictableStream) {
        let mut reader = BufReader::with_capacity(READ_BYTES, stream);
        while reader
            .fill_buf()
            .await
            .is_ok_and(|waiting| !waiting.is_empty())
        {
            let _busy = reader.get_ref().busy();
            let Ok(line) = tokio::time::timeout(LINE_TIMEOUT, self.read_line(&mut reader)).await
            else {
                self.rate_limiter
                    .refuse(Refusal::Malformed, "a line was begun and not finished");
                return;
            };
            let Some((line, _memory)) = line else {
                continue;
            };
            let sink = self
                .rate_limiter
                .admit(line.len())
                .ok()
                .and_then(|()| self.enqueue(&line));
            // A sender that is faster than CloudWatch is slowed down, and loses nothing.
            if let Some(sink) = sink {
                sink.room().await;
            }
        }
    }

    /// Reads one line. A line that is too long, or for which there is no memory, is skipped and
    /// counted.
    async fn read_line(
        &self,
        reader: &mut BufReader<EvictableStream>,
    ) -> Option<(Vec<u8>, SemaphorePermit<'_>)> {
        let mut line = self
            .partial_bytes
            .try_acquire_many(0)
            .ok()
            .map(|memory| (Vec::new(), memory));
        let mut size = 0;
        loop {
            let waiting = reader.fill_buf().await.unwrap_or_default();
            let end = memchr::memchr(b'\n', waiting);
            let piece = &waiting[..end.unwrap_or(waiting.len())];
            let ended = end.is_some() || waiting.is_empty();
            size += piece.len();
            if size > self.rate_limiter.limits.max_bytes {
                line = None;
            }
            line = line.and_then(|(mut text, mut memory)| {
                memory.merge(
                    self.partial_bytes
                        .try_acquire_many(if ended { 0 } else { piece.len() as u32 })
                        .ok()?,
                );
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
            self.rate_limiter.refuse(
                Refusal::Overloaded,
                "unfinished lines take up too much memory",
            );
        }
        line
    }

    /// Parses a record and queues it, and returns the queue if it did.
    fn enqueue(&self, line: &[u8]) -> Option<MetricSink> {
        let AgentContext {
            host,
            config,
            status,
            ..
        } = &self.context;
        let line = Some(line.trim_ascii()).filter(|line| !line.is_empty())?;
        let event = parse(line, &config.joiner.metrics.filters)
            .map_err(|why| self.rate_limiter.refuse(Refusal::Malformed, why))
            .ok()?;
        let Some(message) = event.message else {
            status.filtered_events.inc();
            return None;
        };
        let group = event.group.unwrap_or_else(|| host.group(NAME));
        let stream = event.stream.or_else(|| {
            Some(host.expand(&joiner_agent_base::config::non_empty(
                &config.logs.log_stream_name,
            )?))
        });
        let Some(sink) = lock(&self.groups).sink(&group) else {
            self.rate_limiter
                .refuse(Refusal::Overloaded, "too many records wait for CloudWatch");
            return None;
        };
        let destination = Destination::for_metrics(&group, stream.as_ref().unwrap_or(&host.node));
        sink.send_text(
            &destination,
            event.millis.unwrap_or_else(crate::clock::now_millis),
            message,
        );
        Some(sink)
    }
}
