//! The agent's own HTTP endpoints: `/healthz`, `/readyz` and `/metrics`.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use axum::{Json, Router};
use joiner_k8s_client::json::sorted;
use joiner_k8s_server::Server;
use serde_json::{Value, json};

use crate::status::AgentStatus;

const STUCK_AFTER: Duration = Duration::from_secs(120);

/// Binds `address`, and serves the endpoints until the process ends.
pub async fn start(address: SocketAddr, status: Arc<AgentStatus>) -> anyhow::Result<()> {
    let listener = crate::listen::tcp(address).await?;
    tokio::spawn(Server::new(listener, routes(status)).serve());
    Ok(())
}

fn routes(status: Arc<AgentStatus>) -> Router {
    Router::new()
        .route("/healthz", get(live))
        .route("/readyz", get(ready))
        .route("/metrics", get(metrics))
        .with_state(status)
}

/// Fails only if the collector is stuck. A restart would fix neither CloudWatch nor IAM, and would
/// lose the deleted files that the agent holds open.
async fn live(State(status): State<Arc<AgentStatus>>) -> (StatusCode, Json<Value>) {
    report(&status, status.since_last_heartbeat() < STUCK_AFTER)
}

async fn ready(State(status): State<Arc<AgentStatus>>) -> (StatusCode, Json<Value>) {
    report(
        &status,
        status.since_last_heartbeat() < STUCK_AFTER
            && status.problems().is_empty()
            && status.stale().is_empty(),
    )
}

fn report(status: &AgentStatus, passes: bool) -> (StatusCode, Json<Value>) {
    let body = json!({
        "apiVersion": crate::API_VERSION,
        "lagBytes": status.lag_bytes.get(),
        "lagSeconds": status.lag_seconds.get(),
        "droppedEvents": status.all_dropped_events.get(),
        "lostBytes": status.lost_bytes.get(),
        "problems": status.problems(),
        "staleSeconds": status.stale(),
    });
    (
        if passes {
            StatusCode::OK
        } else {
            StatusCode::SERVICE_UNAVAILABLE
        },
        Json(sorted(body)),
    )
}

async fn metrics(State(status): State<Arc<AgentStatus>>) -> Result<impl IntoResponse, StatusCode> {
    let text = status
        .exposition()
        .map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    Ok((
        [(
            header::CONTENT_TYPE,
            "application/openmetrics-text; version=1.0.0; charset=utf-8",
        )],
        text,
    ))
}
