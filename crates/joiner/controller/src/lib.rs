//! The shell that runs the engine in a cluster: watches in, actions out. It has no rules of its own.

mod calls;
mod driver;
pub mod facts;
pub mod inquiry;
mod metrics;
mod outside;
mod patch;
mod rivals;
mod server;
mod watches;
mod webhook;

use std::sync::Arc;

use joiner_engine::{Config, Engine, Job, JobResult};
use joiner_k8s_client::{Client, Election, Throttle};
use joiner_model::cloud::{CloudCall, CloudReply};
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
pub use webhook::Webhook;

#[async_trait::async_trait]
pub trait Cloud: Send + Sync {
    fn name(&self) -> &'static str;

    /// Many calls run at once, and any may be dropped halfway.
    async fn call(&self, call: CloudCall) -> CloudReply;
}

pub struct Controller {
    pub config: Config,
    /// It must not retry by itself: a budget refuses an eviction with the status of an overloaded server.
    pub client: Client,
    pub throttle: Throttle,
    pub cloud: Arc<dyn Cloud>,
    /// Where the settings' ConfigMap is.
    pub namespace: String,
    pub election: Option<Election>,
    /// The name of the Leases by which other controllers are found. `None` acts whatever else runs.
    pub rival_lease: Option<String>,
    pub webhook: Option<Webhook>,
    /// [`Job::run`], except in a benchmark.
    pub work: fn(Job) -> JobResult,
    pub probes: TcpListener,
    pub metrics: TcpListener,
}

/// Why a controller ended without being asked to.
#[derive(Debug, thiserror::Error)]
pub enum Stopped {
    #[error("the Lease was lost")]
    LeaseLost,
    #[error("another controller has appeared: {0}")]
    Rival(String),
    #[error("{0}")]
    Fault(String),
}

impl Controller {
    /// Runs until `stop`. The engine's steps take this future's own thread, so give it one that has no other work.
    pub async fn run(self, stop: impl Future<Output = ()>) -> Result<(), Stopped> {
        let Self { config, client, throttle, cloud, namespace, election, rival_lease, webhook, work, probes, metrics } =
            self;
        let (asker, questions) = mpsc::channel(16);
        let mut servers = JoinSet::new();
        servers.spawn(server::serve_probes(probes, asker.clone()));
        servers.spawn(server::serve_metrics(metrics, asker));
        let own_lease = election.as_ref().map(|own| (own.namespace.clone(), own.name.clone()));
        let rivals = rival_lease.map(|name| (rivals::Rivals::new(own_lease, config.cluster_name.clone()), name));
        let watches = watches::Watches::start(&client, &namespace, &config.settings, rivals);
        let outside = outside::Outside { client, namespace, throttle, cloud, webhook, work };
        driver::Driver::new(Engine::new(config), watches, outside, election).run(questions, stop).await
    }
}
