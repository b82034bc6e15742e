//! Runs `joiner webhook`, which replaces the CloudWatch operator. It injects OpenTelemetry
//! auto-instrumentation into pods, turns the operator's resources into workloads, and keeps its own
//! certificates.
//!
//! Every replica serves admission and renews the certificates. Only the one that holds the Lease
//! writes workloads.

mod admission;
mod cache;
mod calls;
mod certificates;
mod events;
mod fields;
pub mod inject;
pub mod instrumentation;
pub mod kinds;
mod language;
mod metrics;
mod reflector;
mod restarts;
mod selection;
mod settings;
mod variables;
mod workloads;

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::routing::get;
use joiner_k8s_client::{Client, Election};
use joiner_k8s_server::Server;
use k8s_openapi::jiff::Timestamp;
use prometheus_client::encoding::prometheus_text::CONTENT_TYPE;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use self::cache::ClusterCache;
use self::certificates::ServingCertificate;
pub use self::certificates::{CertificateSpec, Certificates, IssuedSecret};
use self::events::Events;
pub use self::kinds::crds;
pub use self::language::Language;
use self::metrics::Metrics;
pub use self::selection::{AutoAnnotationConfig, AutoMonitorConfig};
pub use self::settings::{InjectionSettings, LanguageSettings};
pub use self::workloads::Images;
use self::workloads::WorkloadReconciler;

/// The server runs on for this long after it is told to stop. The API server still calls it for a
/// moment, and a pod that is missed stays uninstrumented.
const SHUTDOWN_DELAY: Duration = Duration::from_secs(3);
/// An API server without HTTP/2 opens a connection for each pod that it admits at once.
const ADMISSION_CONNECTIONS: usize = 512;

/// Everything that the webhook needs to run.
pub struct Webhook {
    pub client: Client,
    pub settings: InjectionSettings,
    pub certificates: Certificates,
    pub exporter_secret: Option<IssuedSecret>,
    /// The default images of the workloads. With `None`, no resource is turned into a workload.
    pub images: Option<Images>,
    pub election: Option<Election>,
    pub admission: TcpListener,
    pub probes: TcpListener,
    pub metrics: TcpListener,
}

struct WebhookState {
    settings: InjectionSettings,
    cache: ClusterCache,
    served: Arc<ServingCertificate>,
    events: Events,
    metrics: Metrics,
    started: Timestamp,
}

impl WebhookState {
    fn is_ready(&self) -> bool {
        self.served.get().is_some() && self.cache.is_listed()
    }
}

impl Webhook {
    /// Runs until `stop`. It fails only on a folder without a usable certificate, or a listener
    /// that breaks.
    pub async fn run(self, stop: CancellationToken) -> anyhow::Result<()> {
        let Self {
            client,
            settings,
            certificates,
            exporter_secret,
            images,
            election,
            admission,
            probes,
            metrics,
        } = self;
        let cache = ClusterCache::watch(&client, &settings);
        let events = Events::start(client.clone());
        let served = Arc::default();
        let started = Timestamp::now();
        let shared = Arc::new(WebhookState {
            settings,
            cache,
            served,
            events,
            metrics: Metrics::new(),
            started,
        });
        if let Certificates::Folder(folder) = &certificates {
            certificates::serve_from(&shared, folder)?;
        }
        let (publish, in_use) = watch::channel(String::new());
        let leader_tasks = LeaderTasks {
            client: &client,
            shared: &shared,
            images: images.as_ref(),
            tls: exporter_secret
                .as_ref()
                .map(|secret| (secret.name.as_str(), in_use)),
        };
        let exporters = async {
            match &exporter_secret {
                Some(secret) => secret.keep_for_exporters(&client, &shared, &publish).await,
                None => pending().await,
            }
        };
        let until_stopped = async {
            tokio::join!(leader_tasks.lead(election, &stop), async {
                stop.cancelled().await;
                tokio::time::sleep(SHUTDOWN_DELAY).await
            })
        };
        tokio::select! {
            outcome = serve_admission(admission, shared.clone()) => outcome?,
            outcome = Server::new(probes, probe_routes(shared.clone())).serve() => outcome?,
            outcome = Server::new(metrics, metric_routes(shared.clone())).serve() => outcome?,
            () = certificates.keep(&client, &shared) => {}
            () = exporters => {}
            _ = until_stopped => {}
        }
        Ok(())
    }
}

/// The work that only the leader does.
struct LeaderTasks<'a> {
    client: &'a Client,
    shared: &'a WebhookState,
    images: Option<&'a Images>,
    tls: Option<(&'a str, watch::Receiver<String>)>,
}

impl LeaderTasks<'_> {
    async fn lead(&self, election: Option<Election>, stop: &CancellationToken) {
        let needs_lease = self.images.is_some() || self.restarts();
        let (true, Some(election)) = (needs_lease, election) else {
            stop.run_until_cancelled(self.work()).await;
            return;
        };
        while let Some(leadership) = stop.run_until_cancelled(election.clone().win()).await {
            tracing::info!("this replica now leads");
            tokio::select! {
                biased;
                () = leadership.lost() => tracing::warn!("the Lease was lost"),
                () = stop.cancelled() => {}
                () = self.work() => {}
            }
            let _ = tokio::time::timeout(SHUTDOWN_DELAY, leadership.release()).await;
        }
    }

    fn restarts(&self) -> bool {
        self.shared.settings.selection.restart_pods && !self.shared.settings.selection.dry_run
    }

    async fn work(&self) {
        let reconcile = async {
            if let Some(images) = self.images {
                WorkloadReconciler::new(self.client, self.shared, images, self.tls.clone())
                    .run()
                    .await;
            }
        };
        let restart = async {
            if self.restarts() {
                restarts::restart_workloads(self.client, self.shared).await;
            }
        };
        tokio::join!(reconcile, restart);
    }
}

async fn serve_admission(listener: TcpListener, shared: Arc<WebhookState>) -> std::io::Result<()> {
    let tls = rustls::ServerConfig::builder_with_provider(
        rustls::crypto::aws_lc_rs::default_provider().into(),
    );
    let tls = tls
        .with_safe_default_protocol_versions()
        .map_err(std::io::Error::other)?
        .with_no_client_auth()
        .with_cert_resolver(shared.served.clone());
    Server::new(listener, admission::routes(shared))
        .with_connections(ADMISSION_CONNECTIONS)
        .serve_tls(tls)
        .await
}

fn probe_routes(shared: Arc<WebhookState>) -> Router {
    let readiness = async |State(shared): State<Arc<WebhookState>>| match (
        shared.served.get(),
        shared.cache.is_listed(),
    ) {
        (None, _) => (StatusCode::SERVICE_UNAVAILABLE, "no certificate yet"),
        (_, false) => (StatusCode::SERVICE_UNAVAILABLE, "not listed yet"),
        _ => (StatusCode::OK, "ok"),
    };
    Router::new()
        .route("/healthz", get(async || "ok"))
        .route("/readyz", get(readiness))
        .with_state(shared)
}

fn metric_routes(shared: Arc<WebhookState>) -> Router {
    let page = async |State(shared): State<Arc<WebhookState>>| {
        let text = shared
            .metrics
            .text()
            .map_err(|_| StatusCode::INTERNAL_SERVER_ERROR);
        text.map(|text| ([(header::CONTENT_TYPE, CONTENT_TYPE)], text))
    };
    Router::new()
        .route("/metrics", get(page))
        .with_state(shared)
}
