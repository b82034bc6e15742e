//! A strict CloudWatch Logs on loopback. It enforces the limits that moto lets pass, and fails on
//! request.

pub mod emf;
mod service;

use std::sync::{Arc, Mutex, MutexGuard};

use axum::Router;
use axum::body::Bytes;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header::DATE};
use axum::response::IntoResponse;
use serde_json::json;

pub use self::service::{Entity, ErrorReply, Event, Group, Service};
use crate::Loopback;

/// A running stand-in for CloudWatch Logs. It stops when it is dropped.
pub struct CloudWatch {
    service: Arc<Mutex<Service>>,
    server: Loopback,
}

impl CloudWatch {
    pub fn start() -> Self {
        let service = Arc::<Mutex<Service>>::default();
        Self {
            server: Loopback::serve(Router::new().fallback(answer).with_state(service.clone())),
            service,
        }
    }

    pub fn endpoint(&self) -> String {
        self.server.endpoint()
    }

    /// Locks the stand-in's data and settings. No call is answered while the guard is held.
    pub fn service(&self) -> MutexGuard<'_, Service> {
        self.service.lock().expect("no call has panicked")
    }
}

async fn answer(
    State(service): State<Arc<Mutex<Service>>>,
    headers: HeaderMap,
    body: Bytes,
) -> impl IntoResponse {
    let header = |name: &str| {
        headers
            .get(name)
            .and_then(|value| value.to_str().ok())
            .unwrap_or_default()
    };
    let action = header("x-amz-target").strip_prefix("Logs_20140328.");
    let is_json = header("content-type") == "application/x-amz-json-1.1";
    let action = if is_json {
        action.unwrap_or_default()
    } else {
        ""
    };
    let embedded = header("x-amzn-logs-format") == "json/emf";
    let mut service = service.lock().expect("no call has panicked");
    service.user_agents.insert(header("user-agent").to_owned());
    let outcome = service
        .authenticate(header("authorization"), header("x-amz-date"))
        .and_then(|()| service.call(action, header("authorization"), embedded, &body));
    let date = service
        .now()
        .strftime("%a, %d %b %Y %H:%M:%S GMT")
        .to_string();
    let (status, body) = match outcome {
        Ok(answer) => (StatusCode::OK, answer.to_string()),
        Err(ErrorReply { kind, message }) => {
            let status = if kind == "ServiceUnavailable" {
                StatusCode::SERVICE_UNAVAILABLE
            } else {
                StatusCode::BAD_REQUEST
            };
            (
                status,
                json!({"__type": format!("{kind}Exception"), "message": message}).to_string(),
            )
        }
    };
    (status, [(DATE, date)], body)
}
