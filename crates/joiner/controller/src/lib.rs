//! The shell that runs the engine in a cluster. It feeds the engine watch events and carries out
//! its actions, and has no rules of its own.

mod calls;
mod driver;
mod executor;
pub mod facts;
pub mod inquiry;
mod metrics;
mod other_controllers;
mod patch;
mod server;
mod watches;
mod webhook;

use std::sync::Arc;

use joiner_engine::{Config, Engine, Job, JobResult};
use joiner_k8s_client::{Client, Election, Throttle};
use joiner_model::cloud::{CloudCall, CloudReply};
pub use server::serve_passing_probes;
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
pub use webhook::NotificationWebhook;

/// A cloud provider, real or simulated.
#[async_trait::async_trait]
pub trait Cloud: Send + Sync {
    fn name(&self) -> &'static str;

    /// Answers a call. Many calls run at once, and any may be dropped halfway.
    async fn call(&self, call: CloudCall) -> CloudReply;
}

/// Everything that a controller needs in order to run.
pub struct Controller {
    pub config: Config,
    /// The client must not retry by itself, because a PodDisruptionBudget refuses an eviction with
    /// the same status as an overloaded server.
    pub client: Client,
    pub throttle: Throttle,
    pub cloud: Arc<dyn Cloud>,
    /// The namespace of Joiner's ConfigMaps.
    pub namespace: String,
    pub election: Option<Election>,
    /// The name of the Leases by which other controllers are found. With `None`, this one acts
    /// whatever else runs.
    pub contested_lease: Option<String>,
    pub webhook: Option<NotificationWebhook>,
    /// The function that runs a planning job. It is [`Job::run`], except in a benchmark.
    pub work: fn(Job) -> JobResult,
    pub probes: TcpListener,
    pub metrics: TcpListener,
    /// Whether the metrics include a series for each pod.
    pub has_pod_series: bool,
}

/// Why a controller ended without being asked to.
#[derive(Debug, thiserror::Error)]
pub enum Stopped {
    #[error("the Lease was lost")]
    LeaseLost,
    #[error("another controller has appeared: {0}")]
    OtherController(String),
    #[error("{0}")]
    Fault(String),
}

impl Controller {
    /// Runs until `stop`. The engine's steps take this future's own thread, so give it one that has
    /// no other work.
    pub async fn run(self, stop: impl Future<Output = ()>) -> Result<(), Stopped> {
        let Self {
            config,
            client,
            throttle,
            cloud,
            namespace,
            election,
            contested_lease,
            webhook,
            work,
            probes,
            metrics,
            has_pod_series,
        } = self;
        let (sender, queries) = mpsc::channel(16);
        let mut servers = JoinSet::new();
        servers.spawn(server::serve_probes(probes, sender.clone()));
        servers.spawn(server::serve_metrics(metrics, sender));
        let own_lease = election
            .as_ref()
            .map(|own| (own.namespace.clone(), own.name.clone()));
        let others = contested_lease.map(|name| {
            (
                other_controllers::OtherControllers::new(own_lease, config.cluster_name.clone()),
                name,
            )
        });
        let watches = watches::Watches::start(&client, &namespace, &config.settings, others);
        let executor = executor::Executor {
            client,
            namespace,
            throttle,
            cloud,
            webhook,
            work,
        };
        driver::Driver::new(
            Engine::new(config),
            watches,
            executor,
            election,
            has_pod_series,
        )
        .run(queries, stop)
        .await
    }
}
