//! The limit on a listener's connections and requests.
//!
//! A full listener closes the connection that has been idle longest. If it refused the new one,
//! whoever holds connections open could fail the kubelet's probes, and so have the pod killed.

use std::collections::BTreeMap;
use std::future::{Ready, ready};
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use axum::Extension;
use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::middleware::{AddExtension, Next};
use axum::response::{IntoResponse, Response};
use axum_server::accept::Accept;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};
use tower::Layer;

/// A pod that is deleted leaves its connections open, and only TCP keepalive probes find that out.
const KEEPALIVE: Duration = Duration::from_secs(60);
/// With HTTP/2, the limit on connections alone would leave a hundred times as many requests.
const REQUESTS: usize = 1024;

/// The open connections of one listener. Clones share them.
#[derive(Clone)]
pub struct Connections(Arc<Shared>);

struct Shared {
    limit: usize,
    on_full: Box<dyn Fn() + Send + Sync>,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    open: BTreeMap<u64, Entry>,
    accepted: u64,
    requests: usize,
}

struct Entry {
    /// The requests that are being answered.
    requests: usize,
    last_used: Instant,
    evicted: CancellationToken,
}

impl Connections {
    /// Calls `on_full` for each connection that is closed for lack of room.
    pub fn new(limit: usize, on_full: Box<dyn Fn() + Send + Sync>) -> Self {
        Self(Arc::new(Shared {
            limit,
            on_full,
            table: Mutex::default(),
        }))
    }

    fn table(&self) -> MutexGuard<'_, Table> {
        self.0.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes a socket in, unless the listener is full and all of its connections are busy.
    pub fn admit(&self, stream: TcpStream) -> Option<EvictableStream> {
        let evicted = CancellationToken::new();
        let connection = self.make_room(evicted.clone())?;
        let _ = stream.set_nodelay(true);
        let _ = socket2::SockRef::from(&stream)
            .set_tcp_keepalive(&socket2::TcpKeepalive::new().with_time(KEEPALIVE));
        Some(EvictableStream {
            stream,
            connection,
            evicted: Box::pin(evicted.cancelled_owned()),
        })
    }

    fn make_room(&self, evicted: CancellationToken) -> Option<Connection> {
        let mut table = self.table();
        if table.open.len() >= self.0.limit {
            (self.0.on_full)();
            let idle = table.open.iter().filter(|(_, entry)| entry.requests == 0);
            let oldest = *idle.min_by_key(|(_, entry)| entry.last_used)?.0;
            table.open.remove(&oldest)?.evicted.cancel();
        }
        table.accepted += 1;
        let id = table.accepted;
        let entry = Entry {
            requests: 0,
            last_used: Instant::now(),
            evicted,
        };
        table.open.insert(id, entry);
        Some(Connection {
            connections: self.clone(),
            id,
        })
    }
}

impl<S> Accept<TcpStream, S> for Connections {
    type Stream = EvictableStream;
    type Service = AddExtension<S, Connection>;
    type Future = Ready<io::Result<(Self::Stream, Self::Service)>>;

    fn accept(&self, stream: TcpStream, service: S) -> Self::Future {
        let Some(stream) = self.admit(stream) else {
            return ready(Err(io::ErrorKind::ConnectionRefused.into()));
        };
        let service = Extension(stream.connection.clone()).layer(service);
        ready(Ok((stream, service)))
    }
}

/// Names one of a listener's connections. Each of its requests carries this.
#[derive(Clone)]
pub struct Connection {
    connections: Connections,
    id: u64,
}

/// Keeps a connection from being evicted while a request of it is answered.
pub struct Busy(Connection);

impl Busy {
    fn new(connection: Connection) -> Option<Self> {
        let mut table = connection.connections.table();
        if table.requests >= REQUESTS {
            return None;
        }
        table.open.get_mut(&connection.id)?.requests += 1;
        table.requests += 1;
        drop(table);
        Some(Self(connection))
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        let mut table = self.0.connections.table();
        table.requests -= 1;
        if let Some(entry) = table.open.get_mut(&self.0.id) {
            entry.requests -= 1;
            entry.last_used = Instant::now();
        }
    }
}

pub async fn track_request(
    Extension(connection): Extension<Connection>,
    request: Request,
    next: Next,
) -> Response {
    match Busy::new(connection) {
        Some(_busy) => next.run(request).await,
        None => (
            StatusCode::SERVICE_UNAVAILABLE,
            [(header::RETRY_AFTER, "1")],
        )
            .into_response(),
    }
}

/// A connection's socket, which fails once the connection is evicted.
pub struct EvictableStream {
    stream: TcpStream,
    connection: Connection,
    evicted: Pin<Box<WaitForCancellationFutureOwned>>,
}

impl EvictableStream {
    /// Marks the connection as busy with one message of a protocol other than HTTP.
    pub fn busy(&self) -> Option<Busy> {
        Busy::new(self.connection.clone())
    }

    fn socket(self: Pin<&mut Self>, context: &mut Context) -> io::Result<Pin<&mut TcpStream>> {
        let this = self.get_mut();
        match this.evicted.as_mut().poll(context) {
            Poll::Ready(()) => Err(io::ErrorKind::ConnectionAborted.into()),
            Poll::Pending => Ok(Pin::new(&mut this.stream)),
        }
    }
}

impl Drop for EvictableStream {
    fn drop(&mut self) {
        let Connection { connections, id } = &self.connection;
        connections.table().open.remove(id);
    }
}

impl AsyncRead for EvictableStream {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        self.socket(context)?.poll_read(context, buffer)
    }
}

impl AsyncWrite for EvictableStream {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.socket(context)?.poll_write(context, bytes)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        self.socket(context)?.poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.socket(context)?.poll_flush(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.socket(context)?.poll_shutdown(context)
    }
}
