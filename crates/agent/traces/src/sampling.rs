//! Proxies and signs the two X-Ray calls by which SDKs get their sampling rules.
//!
//! Any pod can reach this port, so only a request's body is passed on. The agent chooses the path
//! and the headers.

use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use bytes::Bytes;
use http::{HeaderMap, StatusCode, header};
use joiner_agent_base::listen::http::{BodyReader, refusal_response};
use joiner_agent_base::listen::{ListenerLimits, Refusal};
use serde::de::IgnoredAny;
use serde_json::json;

use crate::xray::XRayExporter;

/// The rate is low, because an SDK asks only every ten seconds.
pub const LIMITS: ListenerLimits = ListenerLimits {
    max_bytes: 256 << 10,
    messages_per_second: 200,
    bytes_per_second: 4 << 20,
    connections: 512,
};
/// Each pair has a path and its IAM action.
const CALLS: [(&str, &str); 2] = [
    ("/GetSamplingRules", "GetSamplingRules"),
    ("/SamplingTargets", "GetSamplingTargets"),
];
const CALLS_AT_ONCE: usize = 16;

struct SigningProxy {
    body_reader: BodyReader,
    xray: Arc<XRayExporter>,
    calls: tokio::sync::Semaphore,
}

/// Builds the routes of the two calls. Any other request is refused.
pub fn routes(body_reader: BodyReader, xray: Arc<XRayExporter>) -> Router {
    let proxy = Arc::new(SigningProxy {
        body_reader,
        xray,
        calls: tokio::sync::Semaphore::new(CALLS_AT_ONCE),
    });
    let routes = CALLS.into_iter().fold(Router::new(), |routes, call| {
        let proxy = proxy.clone();
        let forward = async move |headers: HeaderMap, body: Body| {
            proxy
                .forward(call, &headers, body)
                .await
                .unwrap_or_else(refusal_response)
        };
        routes.route(call.0, post(forward))
    });
    routes.fallback(async move || {
        proxy.body_reader.rate_limiter.refuse(
            Refusal::Malformed,
            "only GetSamplingRules and GetSamplingTargets are signed",
        );
        (
            StatusCode::FORBIDDEN,
            "only POST /GetSamplingRules and POST /SamplingTargets are served here\n",
        )
    })
}

impl SigningProxy {
    async fn forward(
        &self,
        (path, action): (&str, &str),
        headers: &HeaderMap,
        body: Body,
    ) -> Result<Response, Refusal> {
        let (body, _held) = self.body_reader.read(headers, body).await?;
        let body = if body.is_empty() {
            Bytes::from_static(b"{}")
        } else {
            body
        };
        if !body.trim_ascii().starts_with(b"{")
            || serde_json::from_slice::<IgnoredAny>(&body).is_err()
        {
            return Err(self
                .body_reader
                .rate_limiter
                .refuse(Refusal::Malformed, "the body is not a JSON object"));
        }
        let client = self.xray.client.as_ref().ok_or(Refusal::Overloaded)?;
        let _permit = self.calls.acquire().await;
        let json = [(header::CONTENT_TYPE, "application/json")];
        // An error's text may quote the signed request or name the role, so pods get only its code.
        let (status, code) = match self.xray.call(client, action, path, body).await {
            Ok(answer) => match answer.error {
                None => return Ok((json, answer.body).into_response()),
                Some(error) => (answer.status, error.code),
            },
            Err(error) => (StatusCode::BAD_GATEWAY, error.code),
        };
        let error = json!({
            "__type": format!("{code}Exception"),
            "message": "see the log of this node's joiner-agent",
        });
        Ok((status, json, error.to_string()).into_response())
    }
}
