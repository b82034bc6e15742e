//! A listener's limits, applied to the HTTP server that all of Joiner's ports share.

use std::net::SocketAddr;
use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::{HeaderMap, StatusCode, header};
use joiner_k8s_server::{BodyBudget, BodyError, Server};
use tokio::sync::SemaphorePermit;
use tokio_util::sync::CancellationToken;

use super::{RateLimiter, Refusal, tcp};
use crate::config::traces::Tls;

/// Reads request bodies within a listener's rate limits, and bounds the memory of those being read
/// or worked on.
pub struct BodyReader {
    pub rate_limiter: Arc<RateLimiter>,
    memory: BodyBudget,
}

impl BodyReader {
    pub fn new(rate_limiter: Arc<RateLimiter>) -> Self {
        Self {
            memory: BodyBudget::new(rate_limiter.limits.max_bytes),
            rate_limiter,
        }
    }

    /// Reads a body, which counts against the listener's memory until the permit is dropped. It
    /// counts a refusal too, so the caller must not.
    pub async fn read(
        &self,
        headers: &HeaderMap,
        body: Body,
    ) -> Result<(Bytes, SemaphorePermit<'_>), Refusal> {
        let stated = headers
            .get(header::CONTENT_LENGTH)
            .and_then(|length| length.to_str().ok()?.parse().ok());
        stated
            .map(|length| self.rate_limiter.admit(length))
            .transpose()?;
        let refuse = |error| {
            let refusal = match error {
                BodyError::TooLarge(_) => Refusal::Oversized,
                BodyError::Broken | BodyError::TooSlow => Refusal::Malformed,
                BodyError::NoMemory => Refusal::Overloaded,
            };
            self.rate_limiter.refuse(refusal, error)
        };
        let outcome = self.memory.read(body).await;
        match (stated, &outcome) {
            (None, Ok((bytes, _))) => self.rate_limiter.admit(bytes.len())?,
            (None, Err(BodyError::TooLarge(limit))) => self.rate_limiter.admit(limit + 1)?,
            _ => {}
        }
        outcome.map_err(refuse)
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

/// Speaks HTTP/1 and HTTP/2 until `stop`.
pub async fn serve(
    address: SocketAddr,
    rate_limiter: Arc<RateLimiter>,
    routes: Router,
    stop: &CancellationToken,
) -> anyhow::Result<()> {
    serve_with(address, rate_limiter, routes, None, stop).await
}

/// Does the same, over TLS if there are files for that. They are read once.
pub async fn serve_with(
    address: SocketAddr,
    rate_limiter: Arc<RateLimiter>,
    routes: Router,
    tls: Option<&Tls>,
    stop: &CancellationToken,
) -> anyhow::Result<()> {
    let tls = tls.map(super::tls::server_config).transpose()?;
    let server = Server::new(tcp(address).await?, routes)
        .with_connections(rate_limiter.limits.connections)
        .on_full(move || rate_limiter.refuse_connection())
        .until(stop);
    Ok(match tls {
        Some(tls) => server.serve_tls(tls).await,
        None => server.serve().await,
    }?)
}
