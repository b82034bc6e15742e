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
use serde::de::DeserializeOwned;

use super::index::Index;
use super::lookup::{self, Answer, MAX_ADDRESSES, Pods, Question, Services};
use super::series::Page;
use super::table::Key;
use crate::API_VERSION;
use crate::listen::{Gate, Limits, Refusal};
use crate::parts::Context;
use crate::status::lock;
use crate::traces::server::{Door, refusal_response};

const LIMITS: Limits =
    Limits { max_bytes: 1 << 20, messages_per_second: 5000, bytes_per_second: 32 << 20, connections: 512 };
const TEXT_FORMAT: &str = "text/plain; version=0.0.4; charset=utf-8";

#[derive(Clone)]
struct Server {
    index: Arc<Mutex<Index>>,
    door: Arc<Door>,
}

pub async fn serve(context: Context, address: SocketAddr, index: Arc<Mutex<Index>>) -> anyhow::Result<()> {
    let gate = Gate::new("cluster", context.file.joiner.listeners.apply(LIMITS), context.status.clone());
    let server = Server { index, door: Arc::new(Door::new(gate.clone())) };
    let routes = Router::new()
        .route("/readyz", get(async || "ok"))
        .route("/metrics", get(metrics))
        .route(lookup::ROUTE, post(workloads))
        .route(lookup::SERVICES_ROUTE, post(services))
        .layer(middleware::from_fn_with_state(server.clone(), once_listed));
    crate::traces::server::serve(address, gate, routes.with_state(server), &context.stop).await
}

/// Part of the cluster would pass for all of it, so nothing is answered before the first listing ends.
async fn once_listed(State(server): State<Server>, request: Request, next: Next) -> Response {
    let awaited = lock(&server.index).awaited();
    let mut response = match awaited.is_empty() {
        true => next.run(request).await,
        false => (StatusCode::SERVICE_UNAVAILABLE, format!("not listed yet: {}", awaited.join(", "))).into_response(),
    };
    // Thousands of nodes ask now and then. Their idle connections would take more memory than the index.
    response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    response
}

impl Server {
    async fn read<T: DeserializeOwned>(&self, request: Request, count: fn(&T) -> usize) -> Result<T, Refusal> {
        let ((head, body), gate) = (request.into_parts(), &self.door.gate);
        let (bytes, _memory) = self.door.read(&head.headers, body).await?;
        let question =
            serde_json::from_slice(&bytes).map_err(|_| gate.refuse(Refusal::Malformed, "not the expected JSON"))?;
        if count(&question) > MAX_ADDRESSES {
            return Err(gate.refuse(Refusal::Oversized, format_args!("the limit is {MAX_ADDRESSES} entries")));
        }
        Ok(question)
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

async fn workloads(State(server): State<Server>, request: Request) -> Result<Json<Answer>, Refused> {
    let Question { addresses } = server.read(request, |question: &Question| question.addresses.len()).await?;
    let index = lock(&server.index);
    let known = addresses.into_iter().filter_map(|address| index.workload_at(&address).map(|found| (address, found)));
    Ok(Json(Answer { api_version: API_VERSION.into(), workloads: known.collect() }))
}

async fn services(State(server): State<Server>, request: Request) -> Result<Json<Services>, Refused> {
    let Pods { pods } = server.read(request, |question: &Pods| question.pods.len()).await?;
    let index = lock(&server.index);
    let known = pods.into_iter().filter_map(|pod| {
        let (namespace, name) = pod.split_once('/')?;
        let services = index.services_of(&Key::new(namespace, name));
        (!services.is_empty()).then_some((pod, services))
    });
    Ok(Json(Services { api_version: API_VERSION.into(), services: known.collect() }))
}

async fn metrics(State(server): State<Server>, headers: HeaderMap) -> Result<Response, Refused> {
    server.door.gate.admit(0)?;
    let accepted = headers.get(header::ACCEPT_ENCODING).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let gzip = accepted.split(',').any(|coding| coding.trim() == "gzip");
    let encoder = gzip.then(|| GzEncoder::new(Vec::new(), Compression::fast()));
    let scrape = Scrape { index: server.index, page: Page::default(), encoder };
    let pieces = futures::stream::try_unfold(scrape, async |mut scrape| {
        // A fast reader never makes this wait, and the watches share its thread.
        tokio::task::yield_now().await;
        io::Result::Ok(scrape.next()?.map(|piece| (Bytes::from(piece), scrape)))
    });
    let coding = gzip.then_some([(header::CONTENT_ENCODING, "gzip")]);
    Ok(([(header::CONTENT_TYPE, TEXT_FORMAT)], coding, Body::from_stream(pieces)).into_response())
}

struct Scrape {
    index: Arc<Mutex<Index>>,
    page: Page,
    encoder: Option<GzEncoder<Vec<u8>>>,
}

impl Scrape {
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
