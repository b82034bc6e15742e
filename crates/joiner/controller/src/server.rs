//! Serves `/healthz`, `/readyz` and `/metrics`. The main loop itself answers each, so a loop that
//! hangs fails its probes.

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use joiner_k8s_server::Server;
use prometheus_client::encoding::prometheus_text::CONTENT_TYPE;
use tokio::net::TcpListener;
use tokio::sync::{mpsc, oneshot};

use crate::metrics::Scrape;

/// What an HTTP handler asks the main loop.
pub enum LoopQuery {
    /// Asks for the kinds that have not been listed yet.
    Unlisted(oneshot::Sender<Vec<&'static str>>),
    Scrape(oneshot::Sender<Scrape>),
}

type QuerySender = mpsc::Sender<LoopQuery>;

pub async fn serve_probes(listener: TcpListener, sender: QuerySender) {
    serve(
        listener,
        Router::new()
            .route("/healthz", get(health))
            .route("/readyz", get(readiness)),
        sender,
    )
    .await;
}

/// Passes every probe, for a process that has no other work.
pub async fn serve_passing_probes(listener: TcpListener) -> std::io::Result<()> {
    let pass = get(async || "ok");
    let routes = Router::new()
        .route("/healthz", pass.clone())
        .route("/readyz", pass);
    Server::new(listener, routes).serve().await
}

pub async fn serve_metrics(listener: TcpListener, sender: QuerySender) {
    serve(
        listener,
        Router::new().route("/metrics", get(metrics)),
        sender,
    )
    .await;
}

async fn serve(listener: TcpListener, routes: Router<QuerySender>, sender: QuerySender) {
    if let Err(error) = Server::new(listener, routes.with_state(sender))
        .serve()
        .await
    {
        tracing::error!(%error, "an HTTP server stopped");
    }
}

async fn ask<T>(
    sender: &QuerySender,
    query: fn(oneshot::Sender<T>) -> LoopQuery,
) -> Result<T, StatusCode> {
    let (answer, answered) = oneshot::channel();
    sender
        .send(query(answer))
        .await
        .map_err(|_| StatusCode::SERVICE_UNAVAILABLE)?;
    answered.await.map_err(|_| StatusCode::SERVICE_UNAVAILABLE)
}

async fn health(State(sender): State<QuerySender>) -> Result<&'static str, StatusCode> {
    ask(&sender, LoopQuery::Unlisted).await.map(|_| "ok")
}

async fn readiness(State(sender): State<QuerySender>) -> Result<(StatusCode, String), StatusCode> {
    let unlisted = ask(&sender, LoopQuery::Unlisted).await?;
    Ok(if unlisted.is_empty() {
        (StatusCode::OK, "ok".into())
    } else {
        (
            StatusCode::SERVICE_UNAVAILABLE,
            format!("not listed yet: {}", unlisted.join(", ")),
        )
    })
}

async fn metrics(State(sender): State<QuerySender>) -> Result<impl IntoResponse, StatusCode> {
    let scrape = ask(&sender, LoopQuery::Scrape).await?;
    let text = tokio::task::spawn_blocking(|| scrape.text())
        .await
        .map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    Ok(([(header::CONTENT_TYPE, CONTENT_TYPE)], text))
}
