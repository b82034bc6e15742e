//! `joiner controller`: turns flags into the engine's configuration, connects to the cluster and
//! the cloud, and runs the controller until a signal stops it.

#[cfg(feature = "aws")]
mod aws;
pub(super) mod log;
mod simulated;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::num::NonZeroU32;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use clap::builder::BoolishValueParser;
use joiner_controller::{Cloud, Controller, NotificationWebhook, Stopped, facts};
use joiner_engine::{Config, Job};
use joiner_k8s_client::{Client, Election, Throttle};
use joiner_model::{Catalog, SignedDuration};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use crate::exit::{ExitStatus, ExternalFailure};
use crate::input::{CatalogArgs, ClusterArgs};
use crate::settings::{SettingsArgs, non_empty};

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum CloudKind {
    /// Real machines
    Aws,
    /// Machines and kubelets that only this process imagines, for trying Joiner out
    Simulated,
}

const EXAMPLES: &str = "Examples:
  joiner controller --cluster-name prod --interruption-queue prod
  joiner controller --cluster-name prod --dry-run    # decide and log, but change nothing
  joiner controller --cloud simulated                # on a test cluster, with imagined machines";

/// The arguments of `joiner controller`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Where nodes come from
    #[arg(long, default_value = "aws")]
    cloud: CloudKind,
    /// The name in the tags of this cluster's instances. Required with --cloud aws
    #[arg(long, env, value_name = "NAME")]
    cluster_name: Option<String>,
    /// Decide and log, but take no Lease, receive no message and change nothing
    #[arg(
        long,
        env = "JOINER_DRY_RUN",
        value_name = "BOOL",
        default_value = "false",
        action = clap::ArgAction::Set
    )]
    #[arg(
        num_args = 0..=1,
        default_missing_value = "true",
        value_parser = BoolishValueParser::new()
    )]
    dry_run: bool,
    /// The namespace of the joiner-settings ConfigMap and of the Lease [default: the context's, or
    /// the pod's own]
    #[arg(long, short, value_name = "NAMESPACE")]
    namespace: Option<String>,
    /// The name or URL of the SQS queue of interruption notices
    #[arg(long, env, value_name = "QUEUE")]
    interruption_queue: Option<String>,
    /// Where to post a JSON message about each interruption
    #[arg(long, env, hide_env_values = true, value_name = "URL")]
    notification_webhook: Option<String>,
    /// Launch nothing in a zone that traffic is shifted away from
    #[arg(long, env, value_name = "BOOL", default_value = "false", action = clap::ArgAction::Set)]
    #[arg(
        num_args = 0..=1,
        default_missing_value = "true",
        value_parser = BoolishValueParser::new()
    )]
    enable_zonal_shift: bool,
    /// How often a node class's images are looked up
    #[arg(long, env, default_value = "1m", value_name = "DURATION", value_parser = interval)]
    ami_refresh_interval: SignedDuration,
    /// How often a node class's subnets are looked up. The shorter of the two intervals holds for
    /// both
    #[arg(long, env, default_value = "1m", value_name = "DURATION", value_parser = interval)]
    subnet_refresh_interval: SignedDuration,
    #[command(flatten)]
    cluster: ClusterArgs,
    #[command(flatten)]
    catalog: CatalogArgs,
    #[command(flatten)]
    settings: SettingsArgs,
    #[command(flatten)]
    process: ProcessArgs,
    #[command(flatten)]
    log: log::LogArgs,
    #[cfg(feature = "aws")]
    #[command(flatten)]
    aws: crate::aws::AwsArgs,
    #[command(flatten)]
    simulated: simulated::SimulatedArgs,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "The process")]
struct ProcessArgs {
    /// The address of the two ports [default: all]
    #[arg(long, env, value_name = "IP")]
    bind_address: Option<IpAddr>,
    /// Serves /metrics. 0 takes any free port
    #[arg(long, env, default_value = "8080", value_name = "PORT")]
    metrics_port: u16,
    /// Serve no metric that has a series for each pod
    #[arg(long, env, value_name = "BOOL", default_value = "false", action = clap::ArgAction::Set)]
    #[arg(
        num_args = 0..=1,
        default_missing_value = "true",
        value_parser = BoolishValueParser::new()
    )]
    disable_cluster_state_observability: bool,
    /// Serves /healthz and /readyz. 0 takes any free port
    #[arg(long, env, default_value = "8081", value_name = "PORT")]
    health_probe_port: u16,
    /// Calls to the API server in a second
    #[arg(long, env, default_value = "200", value_name = "COUNT")]
    kube_client_qps: NonZeroU32,
    /// Calls to the API server after a quiet time, before the rate applies
    #[arg(long, env, default_value = "300", value_name = "COUNT")]
    kube_client_burst: NonZeroU32,
    /// The Lease that the leader holds
    #[arg(
        long,
        env,
        default_value = joiner_k8s_manifests::karpenter::DEFAULT_LEASE,
        value_name = "NAME"
    )]
    leader_election_name: String,
    /// The namespace of the Lease [default: --namespace]
    #[arg(long, env, value_name = "NAMESPACE")]
    leader_election_namespace: Option<String>,
    /// Act without the Lease. Two controllers that do this launch every node twice
    #[arg(long, env, value_name = "BOOL", default_value = "false", action = clap::ArgAction::Set)]
    #[arg(
        num_args = 0..=1,
        default_missing_value = "true",
        value_parser = BoolishValueParser::new()
    )]
    disable_leader_election: bool,
    /// Act although a Karpenter, or another Joiner, seems to run with another Lease
    #[arg(
        long,
        env = "JOINER_IGNORE_RIVALS",
        value_name = "BOOL",
        default_value = "false",
        action = clap::ArgAction::Set
    )]
    #[arg(
        num_args = 0..=1,
        default_missing_value = "true",
        value_parser = BoolishValueParser::new()
    )]
    ignore_rivals: bool,
    #[command(flatten)]
    _unused: UnusedArgs,
}

/// Karpenter's flags that have no effect in Joiner. They are accepted so that Karpenter's command
/// line keeps working.
#[derive(Debug, clap::Args)]
struct UnusedArgs {
    #[arg(
        long = "karpenter-service",
        hide = true,
        num_args = 0..=1,
        action = clap::ArgAction::Append
    )]
    #[arg(
        aliases = ["memory-limit", "cpu-requests", "enable-profiling", "disable-controller-warmup"]
    )]
    #[arg(
        aliases = ["log-error-output-paths"],
        allow_negative_numbers = true
    )]
    _values: Vec<String>,
}

fn interval(text: &str) -> Result<SignedDuration, String> {
    let range = SignedDuration::from_millis(100)..=SignedDuration::from_hours(24 * 365);
    let duration = joiner_model::parse_duration(text).map_err(|error| error.to_string())?;
    if range.contains(&duration) {
        Ok(duration)
    } else {
        Err("expected from 100ms to a year".into())
    }
}

pub fn run(args: Args) -> Result<ExitStatus> {
    args.log.install()?;
    let config = args.engine_config()?;
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(async {
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        let mut stop = std::pin::pin!(async move {
            tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
            tracing::info!("stopping");
        });
        let controller = tokio::select! {
            () = &mut stop => return Ok(()),
            controller = args.controller(config) => controller?,
        };
        controller.run(stop).await.map_err(|stopped| match stopped {
            Stopped::LeaseLost | Stopped::OtherController(_) => {
                anyhow!(stopped).context(ExternalFailure("leader election"))
            }
            Stopped::Fault(_) => {
                anyhow!(stopped).context(ExternalFailure("a task of the controller"))
            }
        })
    });
    // The runtime does not wait for a running planning job: it cannot be interrupted, and its
    // result is no longer needed.
    runtime.shutdown_background();
    result.map(|()| ExitStatus::Success)
}

impl Args {
    async fn controller(&self, mut config: Config) -> Result<Controller> {
        let webhook = non_empty(&self.notification_webhook)
            .map(|url| NotificationWebhook::new(&url))
            .transpose();
        let webhook = webhook.map_err(|error| anyhow!("--notification-webhook: {error}"))?;
        let mut access = self.cluster.access().config().await?;
        access.default_retry = false;
        let namespace = self
            .namespace
            .clone()
            .unwrap_or_else(|| access.default_namespace.clone());
        let ca_bundle = facts::ca_bundle(&access);
        let server = access.cluster_url.host().unwrap_or_default().to_owned();
        let client = Client::try_from(access).context("no usable kubeconfig")?;

        let probes = listen(
            self.process.bind_address,
            "--health-probe-port",
            self.process.health_probe_port,
        )
        .await?;
        let metrics = listen(
            self.process.bind_address,
            "--metrics-port",
            self.process.metrics_port,
        )
        .await?;
        let may_bind = facts::may_bind(&client)
            .await
            .context(server)
            .context(ExternalFailure::KUBERNETES)?;
        // A dry run shows what a controller that may bind pods would do.
        config.binding_denied = !may_bind && !self.dry_run;
        if config.binding_denied {
            tracing::warn!(
                "RBAC does not allow pods/binding, so plans leave slack for kube-scheduler and \
                 cost more"
            );
        }
        let cloud = self.open_cloud(&client, ca_bundle, &mut config).await?;
        let health_probe_port = probes.local_addr()?.port();
        let metrics_port = metrics.local_addr()?.port();
        let version = env!("CARGO_PKG_VERSION");
        tracing::info!(
            version,
            dry_run = self.dry_run,
            health_probe_port,
            metrics_port,
            "listening"
        );
        Ok(Controller {
            election: if self.dry_run {
                None
            } else {
                self.process.election(&client, &namespace)
            },
            contested_lease: if self.dry_run || self.process.ignore_rivals {
                None
            } else {
                Some(self.process.leader_election_name.clone())
            },
            throttle: Throttle::new(self.process.kube_client_qps, self.process.kube_client_burst),
            config,
            client,
            cloud,
            namespace,
            webhook,
            work: Job::run,
            probes,
            metrics,
            has_pod_series: !self.process.disable_cluster_state_observability,
        })
    }

    fn engine_config(&self) -> Result<Config> {
        let name = non_empty(&self.cluster_name);
        let (cluster_name, catalog) = match self.cloud {
            CloudKind::Aws => {
                ensure!(
                    self.catalog.file.is_none(),
                    "--catalog is for --cloud simulated: AWS has its own prices"
                );
                (
                    name.context("--cloud aws needs --cluster-name or CLUSTER_NAME")?,
                    Catalog::default(),
                )
            }
            CloudKind::Simulated => (
                name.unwrap_or_else(|| "simulated".into()),
                self.catalog.load()?,
            ),
        };
        let mut settings = self.settings.settings();
        settings.cluster_name = cluster_name.clone();
        settings.dry_run = self.dry_run;
        settings.interruption.queue = non_empty(&self.interruption_queue);
        settings.interruption.zonal_shift = self.enable_zonal_shift;
        Ok(Config {
            cluster_name,
            settings: Arc::new(settings),
            catalog: Arc::new(catalog),
            seed: fastrand::u64(..),
            dry_run: self.dry_run,
            class_refresh: Some(self.ami_refresh_interval.min(self.subnet_refresh_interval)),
            ..Config::default()
        })
    }

    /// Connects to the chosen cloud. With AWS, this also sets the catalogue in `config`.
    async fn open_cloud(
        &self,
        client: &Client,
        ca_bundle: Option<String>,
        config: &mut Config,
    ) -> Result<Arc<dyn Cloud>> {
        match self.cloud {
            CloudKind::Simulated => self.simulated.open(client, config).await,
            #[cfg(feature = "aws")]
            CloudKind::Aws => aws::open(self, client, ca_bundle, config).await,
            #[cfg(not(feature = "aws"))]
            CloudKind::Aws => {
                drop(ca_bundle);
                anyhow::bail!(
                    "this joiner was built without the aws feature; try --cloud simulated"
                )
            }
        }
    }
}

/// Listens on `port`. Without an `address`, it listens on all addresses, by IPv6 if it can. `flag`
/// names the port in the error.
pub(super) async fn listen(address: Option<IpAddr>, flag: &str, port: u16) -> Result<TcpListener> {
    let all = vec![Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()];
    let addresses = address.map_or(all, |address| vec![address]);
    let addresses: Vec<_> = addresses
        .into_iter()
        .map(|address| SocketAddr::new(address, port))
        .collect();
    TcpListener::bind(&addresses[..])
        .await
        .with_context(|| format!("cannot listen on {flag} {port}"))
}

impl ProcessArgs {
    fn election(&self, client: &Client, namespace: &str) -> Option<Election> {
        if self.disable_leader_election {
            return None;
        }
        let host = std::env::var("HOSTNAME").unwrap_or_else(|_| "joiner".into());
        Some(Election {
            client: client.clone(),
            namespace: non_empty(&self.leader_election_namespace)
                .unwrap_or_else(|| namespace.to_owned()),
            name: self.leader_election_name.clone(),
            identity: format!("{host}_{:016x}", fastrand::u64(..)),
        })
    }
}
