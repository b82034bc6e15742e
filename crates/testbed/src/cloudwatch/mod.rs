//! A strict CloudWatch Logs on loopback. It enforces the limits that moto lets pass, and fails on request.

mod service;

use std::net::TcpListener;
use std::sync::{Arc, Mutex, MutexGuard};

use axum::Router;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::{HeaderMap, StatusCode};
use serde_json::json;
use tokio::sync::oneshot;

pub use self::service::{Event, Group, Refusal, Service};

pub struct CloudWatch {
    service: Arc<Mutex<Service>>,
    port: u16,
    _stop: oneshot::Sender<()>,
}

impl CloudWatch {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").expect("a loopback port is free");
        let port = listener.local_addr().expect("a listener has an address").port();
        listener.set_nonblocking(true).expect("the listener can be polled");
        let service = Arc::<Mutex<Service>>::default();
        let routes = Router::new().fallback(answer).layer(DefaultBodyLimit::disable()).with_state(service.clone());
        let (stop, stopped) = oneshot::channel();
        std::thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime.expect("the runtime starts").block_on(async {
                let listener = tokio::net::TcpListener::from_std(listener).expect("the listener is taken over");
                tokio::spawn(axum::serve(listener, routes).into_future());
                let _ = stopped.await;
            });
        });
        Self { service, port, _stop: stop }
    }

    pub fn endpoint(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    /// What it holds and how it behaves. No call is answered while this is held.
    pub fn service(&self) -> MutexGuard<'_, Service> {
        self.service.lock().expect("no call has panicked")
    }
}

async fn answer(State(service): State<Arc<Mutex<Service>>>, headers: HeaderMap, body: Bytes) -> (StatusCode, String) {
    let header = |name: &str| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let action = header("x-amz-target").strip_prefix("Logs_20140328.");
    let action = action.filter(|_| header("content-type") == "application/x-amz-json-1.1").unwrap_or_default();
    let outcome = service.lock().expect("no call has panicked").call(action, header("authorization"), &body);
    match outcome {
        Ok(answer) => (StatusCode::OK, answer.to_string()),
        Err(Refusal { kind, message }) => {
            let status =
                if kind == "ServiceUnavailable" { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::BAD_REQUEST };
            (status, json!({"__type": format!("{kind}Exception"), "message": message}).to_string())
        }
    }
}
