//! What `--cluster-listen` serves: the `kube_*` series and the lookups of node agents.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use axum::body::{Body, Bytes};
use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use flate2::Compression;
use flate2::write::GzEncoder;
use joiner_agent_base::API_VERSION;
use joiner_agent_base::context::AgentContext;
use joiner_agent_base::listen::http::{BodyReader, refusal_response};
use joiner_agent_base::listen::{ListenerLimits, RateLimiter, Refusal};
use joiner_agent_base::lookup::{
    self, MAX_ADDRESSES, ServicesRequest, ServicesResponse, WorkloadsRequest, WorkloadsResponse,
};
use joiner_agent_base::sync::lock;
use serde::de::DeserializeOwned;

use crate::index::ClusterIndex;
use crate::metrics_page::SeriesCursor;
use crate::table::ObjectKey;

const LIMITS: ListenerLimits = ListenerLimits {
    max_bytes: 1 << 20,
    messages_per_second: 5000,
    bytes_per_second: 32 << 20,
    connections: 512,
};
const TEXT_FORMAT: &str = "text/plain; version=0.0.4; charset=utf-8";

#[derive(Clone)]
struct ServerState {
    index: Arc<Mutex<ClusterIndex>>,
    body_reader: Arc<BodyReader>,
}

pub async fn serve(
    context: AgentContext,
    address: SocketAddr,
    index: Arc<Mutex<ClusterIndex>>,
) -> anyhow::Result<()> {
    let rate_limiter = RateLimiter::new(
        "cluster",
        context.config.joiner.listeners.apply(LIMITS),
        context.status.clone(),
    );
    let server = ServerState {
        index,
        body_reader: Arc::new(BodyReader::new(rate_limiter.clone())),
    };
    let routes = Router::new()
        .route("/readyz", get(async || "ok"))
        .route("/metrics", get(metrics))
        .route(lookup::WORKLOADS_ROUTE, post(workloads))
        .route(lookup::SERVICES_ROUTE, post(services))
        .layer(middleware::from_fn_with_state(server.clone(), once_listed));
    joiner_agent_base::listen::http::serve(
        address,
        rate_limiter,
        routes.with_state(server),
        &context.stop,
    )
    .await
}

/// Answers 503 until the first list has ended, because a part of the cluster would be taken for all
/// of it.
async fn once_listed(State(server): State<ServerState>, request: Request, next: Next) -> Response {
    let awaited = lock(&server.index).awaited();
    let mut response = if awaited.is_empty() {
        next.run(request).await
    } else {
        (
            StatusCode::SERVICE_UNAVAILABLE,
            format!("not listed yet: {}", awaited.join(", ")),
        )
            .into_response()
    };
    // Thousands of nodes ask only occasionally, and their idle connections would take more memory
    // than the index.
    response
        .headers_mut()
        .insert(header::CONNECTION, HeaderValue::from_static("close"));
    response
}

impl ServerState {
    async fn read<T: DeserializeOwned>(
        &self,
        request: Request,
        count: fn(&T) -> usize,
    ) -> Result<T, Refusal> {
        let (head, body) = request.into_parts();
        let rate_limiter = &self.body_reader.rate_limiter;
        let (bytes, _memory) = self.body_reader.read(&head.headers, body).await?;
        let parsed = serde_json::from_slice(&bytes)
            .map_err(|_| rate_limiter.refuse(Refusal::Malformed, "not the expected JSON"))?;
        if count(&parsed) > MAX_ADDRESSES {
            return Err(rate_limiter.refuse(
                Refusal::Oversized,
                format_args!("the limit is {MAX_ADDRESSES} entries"),
            ));
        }
        Ok(parsed)
    }
}

struct Refused(Refusal);

impl From<Refusal> for Refused {
    fn from(refusal: Refusal) -> Self {
        Self(refusal)
    }
}

impl IntoResponse for Refused {
    fn into_response(self) -> Response {
        refusal_response(self.0)
    }
}

async fn workloads(
    State(server): State<ServerState>,
    request: Request,
) -> Result<Json<WorkloadsResponse>, Refused> {
    let WorkloadsRequest { addresses } = server
        .read(request, |parsed: &WorkloadsRequest| parsed.addresses.len())
        .await?;
    let index = lock(&server.index);
    let known = addresses
        .into_iter()
        .filter_map(|address| index.workload_at(&address).map(|found| (address, found)));
    Ok(Json(WorkloadsResponse {
        api_version: API_VERSION.into(),
        workloads: known.collect(),
    }))
}

async fn services(
    State(server): State<ServerState>,
    request: Request,
) -> Result<Json<ServicesResponse>, Refused> {
    let ServicesRequest { pods } = server
        .read(request, |parsed: &ServicesRequest| parsed.pods.len())
        .await?;
    let index = lock(&server.index);
    let known = pods.into_iter().filter_map(|pod| {
        let (namespace, name) = pod.split_once('/')?;
        let services = index.services_of(&ObjectKey::new(namespace, name));
        (!services.is_empty()).then_some((pod, services))
    });
    Ok(Json(ServicesResponse {
        api_version: API_VERSION.into(),
        services: known.collect(),
    }))
}

async fn metrics(
    State(server): State<ServerState>,
    headers: HeaderMap,
) -> Result<Response, Refused> {
    server.body_reader.rate_limiter.admit(0)?;
    let accepted = headers
        .get(header::ACCEPT_ENCODING)
        .and_then(|value| value.to_str().ok())
        .unwrap_or_default();
    let gzip = accepted.split(',').any(|coding| coding.trim() == "gzip");
    let encoder = if gzip {
        Some(GzEncoder::new(Vec::new(), Compression::fast()))
    } else {
        None
    };
    let scrape = SeriesStream {
        index: server.index,
        page: SeriesCursor::default(),
        encoder,
    };
    let pieces = futures::stream::try_unfold(scrape, async |mut scrape| {
        // The watches share this thread, and a fast reader would otherwise never let them run.
        tokio::task::yield_now().await;
        io::Result::Ok(scrape.next()?.map(|piece| (Bytes::from(piece), scrape)))
    });
    let coding = gzip.then_some([(header::CONTENT_ENCODING, "gzip")]);
    Ok((
        [(header::CONTENT_TYPE, TEXT_FORMAT)],
        coding,
        Body::from_stream(pieces),
    )
        .into_response())
}

struct SeriesStream {
    index: Arc<Mutex<ClusterIndex>>,
    page: SeriesCursor,
    encoder: Option<GzEncoder<Vec<u8>>>,
}

impl SeriesStream {
    fn next(&mut self) -> io::Result<Option<Vec<u8>>> {
        let text = self.page.next(&lock(&self.index));
        match (text, &mut self.encoder) {
            (Some(text), Some(encoder)) => {
                encoder.write_all(text.as_bytes())?;
                Ok(Some(std::mem::take(encoder.get_mut())))
            }
            (Some(text), None) => Ok(Some(text.into_bytes())),
            (None, encoder) => encoder.take().map(GzEncoder::finish).transpose(),
        }
    }
}
