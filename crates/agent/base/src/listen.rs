//! What every listener shares: its address, its limits, and the count of what it turned away.

pub mod http;
mod tls;

use std::convert::Infallible;
use std::fmt::Display;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::num::NonZeroU32;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use governor::{DefaultDirectRateLimiter, Quota};
use joiner_k8s_server::Connections;
pub use joiner_k8s_server::EvictableStream;
use prometheus_client::metrics::counter::Counter;
use serde::Deserialize;
use tokio::net::{TcpListener, UdpSocket};

use crate::status::AgentStatus;

/// No datagram is longer than this, so none is cut short unnoticed.
const DATAGRAM_BYTES: usize = 65_536;
/// The kernel's receive buffer absorbs bursts. The kernel grants no more than `net.core.rmem_max`.
const RECEIVE_BUFFER_BYTES: usize = 2 << 20;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Where a listener binds: `10.0.0.1:8125`, `[::]:8125`, `localhost:8125`, or `:8125` for the
/// address that `--bind` gives.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct ListenAddress {
    ip: Option<IpAddr>,
    pub port: u16,
}

impl ListenAddress {
    pub const fn port(port: u16) -> Self {
        Self { ip: None, port }
    }

    /// Returns the socket address. `bind` is used if the configuration gave only a port.
    pub fn on(self, bind: IpAddr) -> SocketAddr {
        SocketAddr::new(self.ip.unwrap_or(bind), self.port)
    }
}

impl FromStr for ListenAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parsed = match text.split_once(':') {
            Some(("", port)) => port.parse().ok().map(Self::port),
            Some(("localhost", port)) => port.parse().ok().map(|port| Self {
                ip: Some(Ipv4Addr::LOCALHOST.into()),
                port,
            }),
            _ => text.parse().ok().map(|full: SocketAddr| Self {
                ip: Some(full.ip()),
                port: full.port(),
            }),
        };
        parsed.ok_or_else(|| format!("{text:?} is not an address; write IP:PORT or :PORT"))
    }
}

impl TryFrom<String> for ListenAddress {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

/// How much input one listener accepts.
#[derive(Clone, Copy, Debug)]
pub struct ListenerLimits {
    /// The size of the largest datagram, line or request.
    pub max_bytes: usize,
    pub messages_per_second: u32,
    pub bytes_per_second: u32,
    pub connections: usize,
}

/// The keys of `joiner.listeners`, which replace every listener's default limits.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct ListenerOverrides {
    messages_per_second: Option<NonZeroU32>,
    bytes_per_second: Option<NonZeroU32>,
    connections: Option<std::num::NonZeroU16>,
}

impl ListenerOverrides {
    pub fn apply(self, limits: ListenerLimits) -> ListenerLimits {
        ListenerLimits {
            messages_per_second: self
                .messages_per_second
                .map_or(limits.messages_per_second, NonZeroU32::get),
            bytes_per_second: self
                .bytes_per_second
                .map_or(limits.bytes_per_second, NonZeroU32::get),
            connections: self
                .connections
                .map_or(limits.connections, |count| count.get().into()),
            ..limits
        }
    }
}

/// Why a listener turned input away. It is the `reason` label of
/// `joiner_agent_packets_dropped_total`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Refusal {
    Oversized,
    Malformed,
    Rate,
    Connections,
    /// The input would add a series beyond the limit.
    Series,
    /// A queue or a memory budget is full for the moment.
    Overloaded,
}

impl Refusal {
    pub fn name(self) -> &'static str {
        match self {
            Self::Oversized => "oversized",
            Self::Malformed => "malformed",
            Self::Rate => "rate",
            Self::Connections => "connections",
            Self::Series => "series",
            Self::Overloaded => "overloaded",
        }
    }
}

/// Enforces one listener's limits on sizes, rates and connections, and counts what it admits and
/// refuses.
pub struct RateLimiter {
    name: &'static str,
    pub limits: ListenerLimits,
    messages: DefaultDirectRateLimiter,
    bytes: DefaultDirectRateLimiter,
    received: Counter,
    status: Arc<AgentStatus>,
}

impl RateLimiter {
    /// `name` is the `listener` label of `joiner_agent_packets_{received,dropped}_total`.
    pub fn new(name: &'static str, limits: ListenerLimits, status: Arc<AgentStatus>) -> Arc<Self> {
        let positive = |count: u32| NonZeroU32::new(count).unwrap_or(NonZeroU32::MIN);
        let limiter = |rate, burst| {
            governor::RateLimiter::direct(
                Quota::per_second(positive(rate)).allow_burst(positive(burst)),
            )
        };
        let largest = u32::try_from(limits.max_bytes).unwrap_or(u32::MAX);
        Arc::new(Self {
            name,
            limits,
            messages: limiter(limits.messages_per_second, limits.messages_per_second),
            bytes: limiter(
                limits.bytes_per_second,
                limits.bytes_per_second.max(largest),
            ),
            received: status.packets_received(name),
            status,
        })
    }

    /// Counts a message, and says whether it may be parsed. It counts a refusal too, so the caller
    /// must not.
    pub fn admit(&self, bytes: usize) -> Result<(), Refusal> {
        self.received.inc();
        if bytes > self.limits.max_bytes {
            return Err(self.refuse(
                Refusal::Oversized,
                format_args!("the limit is {} bytes", self.limits.max_bytes),
            ));
        }
        let size = NonZeroU32::new(bytes as u32).unwrap_or(NonZeroU32::MIN);
        if self.messages.check().is_err() || !matches!(self.bytes.check_n(size), Ok(Ok(()))) {
            let ListenerLimits {
                messages_per_second: messages,
                bytes_per_second: bytes,
                ..
            } = self.limits;
            let detail =
                format_args!("the limit is {messages} messages and {bytes} bytes a second");
            return Err(self.refuse(Refusal::Rate, detail));
        }
        Ok(())
    }

    /// Counts a dropped message. `detail` is logged at most once a minute, and must not quote the
    /// message.
    pub fn refuse(&self, refusal: Refusal, detail: impl Display) -> Refusal {
        self.status
            .packet_dropped(self.name, refusal.name(), detail);
        refusal
    }

    /// Gives `handle` each datagram that is within the limits. If `handle` fails, the datagram is
    /// counted as malformed.
    pub async fn receive<Error: Display>(
        &self,
        socket: &UdpSocket,
        mut handle: impl FnMut(&[u8], SocketAddr) -> Result<(), Error>,
    ) -> io::Result<()> {
        let mut buffer = vec![0; DATAGRAM_BYTES];
        loop {
            let (size, sender) = socket.recv_from(&mut buffer).await?;
            if self.admit(size).is_ok()
                && let Err(error) = handle(&buffer[..size], sender)
            {
                self.refuse(Refusal::Malformed, error);
            }
        }
    }

    /// Gives `handle` each connection, for ever. Like an HTTP port, a full listener closes the
    /// connection that has been idle longest.
    pub async fn accept_each(
        self: Arc<Self>,
        listener: &TcpListener,
        mut handle: impl FnMut(EvictableStream),
    ) -> Infallible {
        let limit = self.limits.connections;
        let connections = Connections::new(limit, Box::new(move || self.refuse_connection()));
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(ACCEPT_RETRY).await;
                continue;
            };
            if let Some(stream) = connections.admit(stream) {
                handle(stream);
            }
        }
    }

    /// Counts a connection that was closed for lack of room.
    fn refuse_connection(&self) {
        self.refuse(
            Refusal::Connections,
            format_args!("the limit is {}", self.limits.connections),
        );
    }
}

/// Turns `0.0.0.0` into `::` on a node whose address is IPv6, where neither the kubelet nor pods
/// could reach it otherwise. That takes IPv4 too.
fn in_nodes_family(mut address: SocketAddr) -> SocketAddr {
    let is_ipv6 = std::env::var("HOST_IP").is_ok_and(|ip| ip.parse::<Ipv6Addr>().is_ok());
    if is_ipv6 && address.ip() == Ipv4Addr::UNSPECIFIED {
        address.set_ip(Ipv6Addr::UNSPECIFIED.into());
    }
    address
}

pub async fn udp(address: SocketAddr) -> anyhow::Result<UdpSocket> {
    let address = in_nodes_family(address);
    let socket = UdpSocket::bind(address)
        .await
        .with_context(|| format!("cannot listen on UDP {address}"))?;
    let _ = socket2::SockRef::from(&socket).set_recv_buffer_size(RECEIVE_BUFFER_BYTES);
    Ok(socket)
}

pub async fn tcp(address: SocketAddr) -> anyhow::Result<TcpListener> {
    let address = in_nodes_family(address);
    TcpListener::bind(address)
        .await
        .with_context(|| format!("cannot listen on TCP {address}"))
}
