//! `/healthz`, `/readyz` and `/metrics`. The loop itself answers each, so a loop that hangs fails its probes.

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use prometheus_client::encoding::prometheus_text::CONTENT_TYPE;
use tokio::net::TcpListener;
use tokio::sync::{mpsc, oneshot};

use crate::metrics::Scrape;

pub enum Question {
    /// Answered with the kinds that have not been listed yet.
    Unlisted(oneshot::Sender<Vec<&'static str>>),
    Scrape(oneshot::Sender<Scrape>),
}

type Asker = mpsc::Sender<Question>;

pub async fn serve_probes(listener: TcpListener, asker: Asker) {
    serve(listener, Router::new().route("/healthz", get(health)).route("/readyz", get(readiness)), asker).await;
}

pub async fn serve_metrics(listener: TcpListener, asker: Asker) {
    serve(listener, Router::new().route("/metrics", get(metrics)), asker).await;
}

async fn serve(listener: TcpListener, routes: Router<Asker>, asker: Asker) {
    if let Err(error) = axum::serve(listener, routes.with_state(asker)).await {
        tracing::error!(%error, "an HTTP server stopped");
    }
}

async fn ask<T>(asker: &Asker, question: fn(oneshot::Sender<T>) -> Question) -> Result<T, StatusCode> {
    let (answer, answered) = oneshot::channel();
    asker.send(question(answer)).await.map_err(|_| StatusCode::SERVICE_UNAVAILABLE)?;
    answered.await.map_err(|_| StatusCode::SERVICE_UNAVAILABLE)
}

async fn health(State(asker): State<Asker>) -> Result<&'static str, StatusCode> {
    ask(&asker, Question::Unlisted).await.map(|_| "ok")
}

async fn readiness(State(asker): State<Asker>) -> Result<(StatusCode, String), StatusCode> {
    let unlisted = ask(&asker, Question::Unlisted).await?;
    Ok(if unlisted.is_empty() {
        (StatusCode::OK, "ok".into())
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, format!("not listed yet: {}", unlisted.join(", ")))
    })
}

async fn metrics(State(asker): State<Asker>) -> Result<impl IntoResponse, StatusCode> {
    let scrape = ask(&asker, Question::Scrape).await?;
    let text = tokio::task::spawn_blocking(|| scrape.text()).await.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    Ok(([(header::CONTENT_TYPE, CONTENT_TYPE)], text))
}
