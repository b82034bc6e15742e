//! Receives OTLP over gRPC and over HTTP. Every OTLP port serves both transports.

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use bytes::{Buf, BufMut, Bytes};
use flate2::bufread::MultiGzDecoder;
use http::{StatusCode, header};
use joiner_agent_base::listen::http::{BodyReader, refusal_response};
use joiner_agent_base::listen::{ListenerLimits, Refusal};
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTracePartialSuccess, ExportTraceServiceResponse,
};
use prost::Message;
use serde_json::json;
use tokio::sync::{Semaphore, SemaphorePermit};
use tonic::codec::{Codec, CompressionEncoding, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::{Code, Status};

use crate::custom_metrics::CustomMetrics;
use crate::otlp::Encoding;
use crate::signals::ApplicationSignals;
use crate::spans::SpanExporter;

/// This is gRPC's usual message limit. It applies both before and after decompression.
const MAX_BYTES: usize = 4 << 20;
pub const LIMITS: ListenerLimits = ListenerLimits {
    max_bytes: MAX_BYTES,
    messages_per_second: 5000,
    bytes_per_second: 128 << 20,
    connections: 512,
};
/// This many requests are decompressed and processed at once. They share a thread, so more would
/// only take memory.
const MAX_CONCURRENT_REQUESTS: usize = 2;
const PERMIT_TIMEOUT: Duration = Duration::from_secs(5);
const REJECTION: &str = "malformed or too large; see the log of this node's joiner-agent";

/// The destination of a route's requests.
#[derive(Clone)]
pub enum OtlpHandler {
    Spans(Arc<SpanExporter>),
    Metrics(Arc<ApplicationSignals>),
    /// Two sections of the configuration may name one port, and each gets every metric.
    CustomMetrics(Vec<Arc<CustomMetrics>>),
}

/// The state that the routes of one port share.
struct OtlpReceiver {
    body_reader: BodyReader,
    permits: Semaphore,
}

/// Builds the HTTP route and the gRPC route of each handler.
pub fn routes(body_reader: BodyReader, handlers: Vec<OtlpHandler>) -> Router {
    let receiver = Arc::new(OtlpReceiver {
        body_reader,
        permits: Semaphore::new(MAX_CONCURRENT_REQUESTS),
    });
    handlers.into_iter().fold(Router::new(), |routes, handler| {
        let (path, service) = match handler {
            OtlpHandler::Spans(_) => ("/v1/traces", "trace.v1.TraceService"),
            OtlpHandler::Metrics(_) | OtlpHandler::CustomMetrics(_) => {
                ("/v1/metrics", "metrics.v1.MetricsService")
            }
        };
        let for_http = (receiver.clone(), handler.clone());
        let for_grpc = (receiver.clone(), handler);
        let http = async move |request| {
            for_http
                .0
                .http(&for_http.1, request)
                .await
                .unwrap_or_else(refusal_response)
        };
        let grpc = async move |request| {
            for_grpc
                .0
                .grpc(&for_grpc.1, request)
                .await
                .unwrap_or_else(|refusal| status(refusal).into_http())
        };
        routes.route(path, post(http)).route(
            &format!("/opentelemetry.proto.collector.{service}/Export"),
            post(grpc),
        )
    })
}

impl OtlpReceiver {
    async fn http(&self, handler: &OtlpHandler, request: Request) -> Result<Response, Refusal> {
        let (head, body) = request.into_parts();
        let (body, _held) = self.body_reader.read(&head.headers, body).await?;
        let header = |name| {
            head.headers
                .get(name)
                .and_then(|value| value.to_str().ok())
                .map(str::to_ascii_lowercase)
        };
        let content_type = header(header::CONTENT_TYPE);
        let compression = header(header::CONTENT_ENCODING);
        let encoding = match content_type
            .as_deref()
            .and_then(|text| text.split(';').next())
            .map(str::trim)
        {
            Some("application/x-protobuf") => Some(Encoding::Protobuf),
            Some("application/json") => Some(Encoding::Json),
            _ => None,
        };
        let (Some(encoding), None | Some("" | "identity" | "gzip")) =
            (encoding, compression.as_deref())
        else {
            const SUPPORTED: &str =
                "OTLP is application/x-protobuf or application/json, plain or in gzip";
            self.body_reader
                .rate_limiter
                .refuse(Refusal::Malformed, SUPPORTED);
            return Ok((StatusCode::UNSUPPORTED_MEDIA_TYPE, SUPPORTED).into_response());
        };
        let _permit = self.permit().await?;
        let body = if compression.as_deref() == Some("gzip") {
            self.inflate(&body)?
        } else {
            body
        };
        let rejected = self.handle(handler, encoding, &body).await?;
        if encoding == Encoding::Protobuf {
            return Ok((
                [(header::CONTENT_TYPE, "application/x-protobuf")],
                answer(rejected),
            )
                .into_response());
        }
        let key = if matches!(handler, OtlpHandler::Spans(_)) {
            "rejectedSpans"
        } else {
            "rejectedDataPoints"
        };
        let partial =
            json!({"partialSuccess": {key: rejected.to_string(), "errorMessage": REJECTION}});
        Ok(axum::Json(if rejected == 0 { json!({}) } else { partial }).into_response())
    }

    async fn grpc(
        self: &Arc<Self>,
        handler: &OtlpHandler,
        request: Request,
    ) -> Result<Response, Refusal> {
        let (head, body) = request.into_parts();
        let (body, _held) = self.body_reader.read(&head.headers, body).await?;
        let _permit = self.permit().await?;
        let mut decoded = false;
        let grpc = tonic::server::Grpc::new(RawCodec).max_decoding_message_size(MAX_BYTES);
        let export = tower::service_fn(|request: tonic::Request<Bytes>| {
            decoded = true;
            let receiver = self.clone();
            let handler = handler.clone();
            async move {
                let outcome = receiver
                    .handle(&handler, Encoding::Protobuf, &request.into_inner())
                    .await;
                outcome
                    .map(|rejected| tonic::Response::new(answer(rejected)))
                    .map_err(status)
            }
        });
        let mut grpc = grpc.accept_compressed(CompressionEncoding::Gzip);
        let response = grpc
            .unary(export, Request::from_parts(head, Body::from(body)))
            .await;
        if !decoded {
            let code = Status::from_header_map(response.headers()).map(|status| status.code());
            let is_large = matches!(code, Some(Code::OutOfRange | Code::ResourceExhausted));
            self.body_reader.rate_limiter.refuse(
                if is_large {
                    Refusal::Oversized
                } else {
                    Refusal::Malformed
                },
                "gRPC cannot unpack it",
            );
        }
        Ok(response.map(Body::new))
    }

    /// Waits until fewer than [`MAX_CONCURRENT_REQUESTS`] are being processed.
    async fn permit(&self) -> Result<SemaphorePermit<'_>, Refusal> {
        let permit = tokio::time::timeout(PERMIT_TIMEOUT, self.permits.acquire())
            .await
            .ok()
            .and_then(Result::ok);
        permit.ok_or_else(|| {
            self.body_reader.rate_limiter.refuse(
                Refusal::Overloaded,
                "earlier requests are still being worked on",
            )
        })
    }

    fn inflate(&self, body: &[u8]) -> Result<Bytes, Refusal> {
        let mut plain = Vec::new();
        match MultiGzDecoder::new(body)
            .take(MAX_BYTES as u64 + 1)
            .read_to_end(&mut plain)
        {
            Ok(..=MAX_BYTES) => Ok(plain.into()),
            Ok(_) => Err(self
                .body_reader
                .rate_limiter
                .refuse(Refusal::Oversized, "it unpacks to over 4 MiB")),
            Err(_) => Err(self
                .body_reader
                .rate_limiter
                .refuse(Refusal::Malformed, "it is not gzip")),
        }
    }

    /// Passes a request to its handler, and returns how many spans or data points were rejected.
    async fn handle(
        &self,
        handler: &OtlpHandler,
        encoding: Encoding,
        request: &[u8],
    ) -> Result<usize, Refusal> {
        let outcome = match handler {
            OtlpHandler::Spans(spans) => spans.export(encoding, request).await,
            OtlpHandler::Metrics(signals) => signals.export(encoding, request).await,
            OtlpHandler::CustomMetrics(sections) => {
                let exports = sections.iter().map(|one| one.export(encoding, request));
                let rejected = futures::future::try_join_all(exports).await;
                rejected.map(|counts| counts.into_iter().max().unwrap_or_default())
            }
        };
        outcome.map_err(|refusal| {
            let detail = match refusal {
                Refusal::Overloaded => {
                    "segments come faster than X-Ray takes them; clients are asked to retry"
                }
                Refusal::Oversized => "it has too many parts",
                _ => "it is not an OTLP request",
            };
            self.body_reader.rate_limiter.refuse(refusal, detail)
        })
    }
}

/// Encodes the response. Those for spans and for metrics have the same protobuf encoding.
fn answer(rejected: usize) -> Bytes {
    let mut response = ExportTraceServiceResponse::default();
    if rejected > 0 {
        response.partial_success = Some(ExportTracePartialSuccess {
            rejected_spans: rejected as i64,
            error_message: REJECTION.to_owned(),
        });
    }
    response.encode_to_vec().into()
}

fn status(refusal: Refusal) -> Status {
    let code = match refusal {
        Refusal::Oversized => Code::ResourceExhausted,
        Refusal::Malformed | Refusal::Series => Code::InvalidArgument,
        Refusal::Rate | Refusal::Connections | Refusal::Overloaded => Code::Unavailable,
    };
    Status::new(code, refusal.name())
}

/// A gRPC codec that leaves messages encoded, so that [`crate::otlp`] can decode them piece by
/// piece.
struct RawCodec;

impl Codec for RawCodec {
    type Encode = Bytes;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for RawCodec {
    type Item = Bytes;
    type Error = Status;

    fn encode(&mut self, message: Bytes, out: &mut EncodeBuf) -> Result<(), Status> {
        out.put(message);
        Ok(())
    }
}

impl Decoder for RawCodec {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, message: &mut DecodeBuf) -> Result<Option<Bytes>, Status> {
        Ok(Some(message.copy_to_bytes(message.remaining())))
    }
}
