//! The HTTP server behind every port of every Joiner process: probes, metrics, admission and OTLP.
//!
//! Those ports are open to the whole cluster. The server holds a bounded number of connections,
//! requests and bytes whatever its clients do, and clients that only hold connections open keep no
//! other out.

mod bodies;
mod connections;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum_server::tls_rustls::{RustlsAcceptor, RustlsConfig};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

pub use self::bodies::{BodyBudget, BodyError};
pub use self::connections::{Busy, Connections, EvictableStream};

/// The connections of a port for probes or metrics, which only a kubelet and a few scrapers call.
const FEW_CONNECTIONS: usize = 64;
/// A request's headers may take this long, because gRPC clients connect before they have anything
/// to send, and HTTP clients wait between requests.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);
/// Each connection's read buffer has this size. By default it would grow to 400 KiB and stay there.
const BUFFER_BYTES: u32 = 16 << 10;
const HTTP2_WINDOW_BYTES: u32 = 256 << 10;
/// Clients such as the API server send this many before they have heard the server's limit.
const HTTP2_STREAMS: u32 = 100;

/// One listener, which speaks HTTP/1 and HTTP/2.
pub struct Server {
    listener: TcpListener,
    routes: Router,
    connections: usize,
    on_full: Box<dyn Fn() + Send + Sync>,
    stop: CancellationToken,
}

impl Server {
    /// Creates a server with room for probes and scrapes.
    pub fn new(listener: TcpListener, routes: Router) -> Self {
        Self {
            listener,
            routes,
            connections: FEW_CONNECTIONS,
            on_full: Box::new(|| {}),
            stop: CancellationToken::new(),
        }
    }

    pub fn with_connections(mut self, connections: usize) -> Self {
        self.connections = connections;
        self
    }

    /// Has `count` called for each connection that is closed for lack of room.
    pub fn on_full(mut self, count: impl Fn() + Send + Sync + 'static) -> Self {
        self.on_full = Box::new(count);
        self
    }

    /// Makes the server end when `stop` is cancelled, after a short wait for open requests.
    pub fn until(mut self, stop: &CancellationToken) -> Self {
        self.stop = stop.clone();
        self
    }

    pub async fn serve(self) -> io::Result<()> {
        let (server, routes, stopping) = self.prepare();
        tokio::select! {
            outcome = server.serve(routes.into_make_service()) => outcome,
            never = stopping => never,
        }
    }

    pub async fn serve_tls(self, mut tls: rustls::ServerConfig) -> io::Result<()> {
        tls.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        let tls = RustlsAcceptor::new(RustlsConfig::from_config(Arc::new(tls)));
        let (server, routes, stopping) = self.prepare();
        let server = server.map(|connections| tls.acceptor(connections));
        tokio::select! {
            outcome = server.serve(routes.into_make_service()) => outcome,
            never = stopping => never,
        }
    }

    /// Returns the server, its routes, and a future that shuts it down and never ends.
    fn prepare(
        self,
    ) -> (
        axum_server::Server<SocketAddr, Connections>,
        Router,
        impl Future<Output = io::Result<()>>,
    ) {
        let handle = axum_server::Handle::<SocketAddr>::new();
        let mut server = axum_server::Server::from_listener(self.listener)
            .handle(handle.clone())
            .first_request_timeout(IDLE_TIMEOUT)
            .acceptor(Connections::new(self.connections, self.on_full));
        let builder = server.http_builder();
        builder
            .http1()
            .max_buf_size(BUFFER_BYTES as usize)
            .header_read_timeout(IDLE_TIMEOUT);
        builder
            .http2()
            .initial_connection_window_size(HTTP2_WINDOW_BYTES)
            .max_concurrent_streams(HTTP2_STREAMS)
            .max_header_list_size(BUFFER_BYTES);
        let stop = self.stop;
        let stopping = async move {
            stop.cancelled().await;
            handle.graceful_shutdown(Some(SHUTDOWN_TIMEOUT));
            std::future::pending().await
        };
        let track = axum::middleware::from_fn(connections::track_request);
        (server, self.routes.layer(track), stopping)
    }
}
