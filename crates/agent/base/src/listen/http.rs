//! An HTTP server that holds a bounded number of connections and bytes, whatever its clients do.

use std::future::{Ready, ready};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::middleware::AddExtension;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Router};
use axum_server::accept::Accept;
use bytes::Bytes;
use futures::StreamExt;
use http::{HeaderMap, StatusCode, header};
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tower::Layer;

use super::{RateLimiter, Refusal, tcp};

/// A request's body must arrive within this time.
const READ_TIMEOUT: Duration = Duration::from_secs(10);
/// A request's headers may take this long, because gRPC clients connect before they have anything
/// to send, and HTTP clients wait between exports.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
/// A pod that is deleted leaves its connections open, and only TCP keepalive probes find that out.
const KEEPALIVE: Duration = Duration::from_secs(60);
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);
/// Each connection's read buffer has this size. By default it would grow to 400 KiB and stay there.
const BUFFER_BYTES: u32 = 16 << 10;
const HTTP2_WINDOW_BYTES: u32 = 256 << 10;
const HTTP2_STREAMS: u32 = 16;

/// Reads request bodies within a listener's rate limits, and bounds the memory of those being read
/// or worked on.
pub struct BodyReader {
    pub rate_limiter: Arc<RateLimiter>,
    memory: Semaphore,
}

impl BodyReader {
    pub fn new(rate_limiter: Arc<RateLimiter>) -> Self {
        Self {
            memory: Semaphore::new(2 * rate_limiter.limits.max_bytes),
            rate_limiter,
        }
    }

    /// Reads a body, which counts against the listener's memory until the permit is dropped. It
    /// counts a refusal too, so the caller must not.
    pub async fn read(
        &self,
        headers: &HeaderMap,
        body: Body,
    ) -> Result<(Bytes, Option<SemaphorePermit<'_>>), Refusal> {
        let stated = headers
            .get(header::CONTENT_LENGTH)
            .and_then(|length| length.to_str().ok()?.parse().ok());
        stated
            .map(|length| self.rate_limiter.admit(length))
            .transpose()?;
        let mut chunks = body.into_data_stream();
        let mut bytes = Vec::new();
        let mut held = None::<SemaphorePermit>;
        let reading = async {
            while bytes.len() <= self.rate_limiter.limits.max_bytes
                && let Some(chunk) = chunks.next().await
            {
                let chunk = chunk.map_err(|_| (Refusal::Malformed, "the body breaks off"))?;
                let permit = self
                    .memory
                    .try_acquire_many(u32::try_from(chunk.len()).unwrap_or(u32::MAX));
                let permit = permit.map_err(|_| {
                    (
                        Refusal::Overloaded,
                        "too many requests are being read at once",
                    )
                })?;
                match &mut held {
                    Some(held) => held.merge(permit),
                    None => held = Some(permit),
                }
                bytes.extend_from_slice(&chunk);
            }
            Ok(())
        };
        let outcome = timeout(READ_TIMEOUT, reading)
            .await
            .unwrap_or(Err((Refusal::Malformed, "the body is too slow")));
        outcome.map_err(|(refusal, detail)| self.rate_limiter.refuse(refusal, detail))?;
        if stated.is_none() {
            self.rate_limiter.admit(bytes.len())?;
        }
        Ok((bytes.into(), held))
    }
}

/// Turns a refusal into the HTTP status that tells an OTLP client whether to try again.
pub fn refusal_response(refusal: Refusal) -> Response {
    let status = match refusal {
        Refusal::Oversized => {
            return (StatusCode::PAYLOAD_TOO_LARGE, refusal.name()).into_response();
        }
        Refusal::Malformed | Refusal::Series => {
            return (StatusCode::BAD_REQUEST, refusal.name()).into_response();
        }
        Refusal::Rate => StatusCode::TOO_MANY_REQUESTS,
        Refusal::Connections | Refusal::Overloaded => StatusCode::SERVICE_UNAVAILABLE,
    };
    (status, [(header::RETRY_AFTER, "1")], refusal.name()).into_response()
}

#[derive(Clone)]
struct ConnectionLimiter(Arc<RateLimiter>);

impl<S> Accept<TcpStream, S> for ConnectionLimiter {
    type Stream = TcpStream;
    /// The connection's service holds the permit, and so releases it when the connection closes.
    type Service = AddExtension<S, Arc<OwnedSemaphorePermit>>;
    type Future = Ready<io::Result<(TcpStream, Self::Service)>>;

    fn accept(&self, stream: TcpStream, service: S) -> Self::Future {
        let Some(permit) = self.0.connection() else {
            return ready(Err(io::ErrorKind::ConnectionRefused.into()));
        };
        let _ = stream.set_nodelay(true);
        let _ = socket2::SockRef::from(&stream)
            .set_tcp_keepalive(&socket2::TcpKeepalive::new().with_time(KEEPALIVE));
        ready(Ok((stream, Extension(Arc::new(permit)).layer(service))))
    }
}

/// Speaks HTTP/1 and HTTP/2 until `stop`.
pub async fn serve(
    address: SocketAddr,
    rate_limiter: Arc<RateLimiter>,
    routes: Router,
    stop: &CancellationToken,
) -> anyhow::Result<()> {
    let handle = axum_server::Handle::<SocketAddr>::new();
    let server = axum_server::Server::from_listener(tcp(address).await?).handle(handle.clone());
    let mut server = server
        .first_request_timeout(IDLE_TIMEOUT)
        .acceptor(ConnectionLimiter(rate_limiter));
    server
        .http_builder()
        .http1()
        .max_buf_size(BUFFER_BYTES as usize)
        .header_read_timeout(IDLE_TIMEOUT);
    (server.http_builder().http2())
        .initial_connection_window_size(HTTP2_WINDOW_BYTES)
        .max_concurrent_streams(HTTP2_STREAMS)
        .max_header_list_size(BUFFER_BYTES);
    let stopping = async {
        stop.cancelled().await;
        handle.graceful_shutdown(Some(SHUTDOWN_TIMEOUT));
        std::future::pending().await
    };
    tokio::select! {
        outcome = server.serve(routes.into_make_service()) => Ok(outcome?),
        never = stopping => never,
    }
}
