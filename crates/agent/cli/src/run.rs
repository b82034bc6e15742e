//! `joiner-agent run`: puts the parts together.

use std::fs::{self, TryLockError};
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, bail, ensure};
use joiner_agent_base::config::ConfigFile;
use joiner_agent_base::context::{AgentContext, RunOptions};
use joiner_agent_base::delivery::cloudwatch::{self, CloudWatch};
use joiner_agent_base::delivery::collector::{Collector, DeliveryLimits};
use joiner_agent_base::delivery::pipeline::{self, LogSink, Shutdown};
use joiner_agent_base::emf::MetricSinks;
use joiner_agent_base::entity::EntityStore;
use joiner_agent_base::host::Host;
use joiner_agent_base::pod_cache::PodCache;
use joiner_agent_base::status::AgentStatus;
use joiner_agent_base::{aws, health, listen};
use joiner_agent_logs::settings::LogSettings;
use joiner_agent_logs::{inputs, kubernetes_events};
use joiner_k8s_client::{Access, Client};
use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::args::{Component, PodSource, RunArgs};
use crate::exit::Exit;
use crate::identity;

/// Of the memory budget: the program, what it knows of each source, and the one parcel that is being built.
const RESERVED_MIB: usize = 44;
const DEFAULT_CALLS: usize = 4;
const DEFAULT_FLUSH_SECONDS: u32 = 5;
const FIRST_PODS_PATIENCE: Duration = Duration::from_secs(5);
const PARTS_PATIENCE: Duration = Duration::from_secs(3);
const LOCK_PATIENCE: Duration = Duration::from_secs(40);
const POLL: Duration = Duration::from_millis(100);

pub async fn run(mut args: RunArgs, config: ConfigFile, stop: CancellationToken) -> anyhow::Result<Exit> {
    if args.only.is_empty() {
        args.only = default_parts(&args, &config);
    }
    let endless = args.only.iter().any(|part| matches!(part, Component::Traces | Component::Cluster));
    ensure!(!(args.once && endless), "--once is for a node's logs and metrics; events and traces have no end");
    let args = &args;
    let context = context(args, config, stop).await?;
    let AgentContext { config, host, status, .. } = &context;
    let mut logs = LogSettings::new(config, host)?;
    if let Some(containers) = &mut logs.containers {
        containers.entities =
            config.joiner.logs.containers.add_entity.unwrap_or(true).then(|| context.entities.clone());
    }
    if let Some(address) = args.listen {
        tokio::spawn(axum::serve(listen::tcp(address).await?, health::routes(status.clone())).into_future());
    }
    let sink = sink(args, host, &logs, status).await?;
    let state = (!args.dry_run).then(|| args.state_dir.join(state_folder(&args.only)));
    let _lock = match &state {
        Some(folder) => lock(folder).await?,
        None => None,
    };
    let mut collector = Collector::new(state, limits(args, config), status.clone(), Instant::now());
    collector.add_discovery(context.sinks.clone());
    if let Some(pods) = &context.pods {
        let started = Instant::now();
        while !pods.is_current() && started.elapsed() < FIRST_PODS_PATIENCE {
            tokio::time::sleep(POLL).await;
        }
    }
    if args.only.contains(&Component::Logs) {
        let pods = context.pods.clone();
        ensure!(pods.is_some() || !logs.selection.needs_labels(), "label filters need --kubeconfig or --kubelet-url");
        inputs::add_node_inputs(&mut collector, host, &logs, pods, Instant::now());
    }
    let flushed = CancellationToken::new();
    let leader =
        context.kubernetes.clone().filter(|_| args.events && args.only.contains(&Component::Cluster)).and_then(
            |client| {
                let position = collector.sources.checkpoints.get(kubernetes_events::KEY).unwrap_or_default();
                let (source, watcher) = kubernetes_events::channel(
                    client,
                    host,
                    logs.selection.clone(),
                    logs.redacting(),
                    position,
                    status.clone(),
                );
                collector.sources.add(kubernetes_events::KEY.to_owned(), source, Instant::now());
                follow_events(watcher, args, &flushed)
            },
        );
    start_parts(&context, &args.only).await?;
    tracing::info!(cluster = host.cluster, node = host.node, region = host.region, "started");

    let grace = Duration::from_secs(args.shutdown_seconds.into());
    let outcome = deliver(&context, collector, sink, grace).await?;
    flushed.cancel();
    if let Some(leader) = leader {
        leader.await?;
    }
    match outcome {
        Ok(true) if args.once && status.task_failures.get() > 0 => Ok(Exit::ServiceFailed),
        Ok(true) => Ok(Exit::Success),
        Ok(false) => {
            tracing::error!("stopped with {} bytes of logs unsent; the next run resumes there", status.lag_bytes.get());
            Ok(Exit::ServiceFailed)
        }
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(Exit::Success),
        Err(error) => Err(error).context("cannot print records"),
    }
}

fn default_parts(args: &RunArgs, config: &ConfigFile) -> Vec<Component> {
    let traces = !args.once && joiner_agent_base::config::traces::asks_for_traces(config);
    let wanted = [
        (Component::Logs, true),
        (Component::Traces, traces),
        (Component::Metrics, joiner_agent_metrics::is_configured(config)),
    ];
    wanted.into_iter().filter_map(|(part, wanted)| wanted.then_some(part)).collect()
}

async fn start_parts(context: &AgentContext, parts: &[Component]) -> anyhow::Result<()> {
    if parts.contains(&Component::Metrics) {
        joiner_agent_metrics::start(context).await?;
    }
    if parts.contains(&Component::Cluster) {
        context.start_component("cluster", joiner_agent_cluster::start).await?;
    }
    if parts.contains(&Component::Traces) {
        context.start_component("traces", joiner_agent_traces::start).await?;
    }
    Ok(())
}

/// Agents that run different parts may share `--state-dir`.
fn state_folder(parts: &[Component]) -> &'static str {
    let folders = [(Component::Logs, "logs"), (Component::Cluster, "cluster"), (Component::Metrics, "metrics")];
    folders.into_iter().find(|(part, _)| parts.contains(part)).map_or("traces", |(_, folder)| folder)
}

async fn context(args: &RunArgs, config: ConfigFile, stop: CancellationToken) -> anyhow::Result<AgentContext> {
    let access = Access { kubeconfig: args.kubeconfig.clone(), context: args.context.clone() };
    let kubernetes = connect(&access, args.only.contains(&Component::Cluster)).await?;
    let host = identity::find(args, &config, kubernetes.as_ref()).await?;
    let status = Arc::new(AgentStatus::default());
    let kubelet = match &args.kubelet_url {
        Some(url) => Some(kubelet(url, kubernetes.is_some().then_some(&access)).await.context("--kubelet-url")?),
        None => None,
    };
    let on_a_node = args.only.iter().any(|part| *part != Component::Cluster) && !host.node.is_empty();
    let asked = kubelet.clone().filter(|_| args.pods_from != Some(PodSource::Api));
    let pods = on_a_node.then(|| follow_pods(asked, kubernetes.clone(), &host, &status)).flatten();
    let entities = EntityStore::new(&config, &host);
    let sinks = MetricSinks::new(config.joiner.metrics.filters.clone(), status.clone());
    let options = Arc::new(RunOptions {
        once: args.once,
        dry_run: args.dry_run,
        bind: args.bind,
        cluster_agent_url: args.cluster_agent_url.clone(),
        cluster_listen: args.cluster_listen,
    });
    let config = Arc::new(config);
    let host = Arc::new(host);
    let tasks = TaskTracker::new();
    Ok(AgentContext { options, config, host, status, sinks, kubernetes, kubelet, pods, entities, stop, tasks })
}

/// Runs the collector until the last flush, which waits a little for the parts' last records.
async fn deliver(
    context: &AgentContext,
    collector: Collector,
    sink: LogSink,
    grace: Duration,
) -> anyhow::Result<io::Result<bool>> {
    let flush = CancellationToken::new();
    let finished = CancellationToken::new();
    let for_parts = PARTS_PATIENCE.min(grace / 5);
    let shutdown = Shutdown { stop: flush.clone(), grace: grace - for_parts, finish: finished.clone() };
    let runtime = Handle::current();
    let mut collecting = tokio::task::spawn_blocking(move || pipeline::run(collector, &sink, &runtime, &shutdown));
    context.tasks.close();
    let once = async {
        if context.options.once {
            context.tasks.wait().await;
            finished.cancel();
        }
        std::future::pending::<()>().await;
    };
    tokio::select! {
        outcome = &mut collecting => return Ok(outcome?),
        () = context.stop.cancelled() => {}
        () = once => {}
    }
    let deadline = tokio::time::Instant::now() + grace;
    let _ = tokio::time::timeout(for_parts, context.tasks.wait()).await;
    flush.cancel();
    let outcome = collecting.await?;
    let _ = tokio::time::timeout_at(deadline, context.tasks.wait()).await;
    Ok(outcome)
}

/// Node logs never reach for `~/.kube/config`, which may name any cluster.
async fn connect(access: &Access, required: bool) -> anyhow::Result<Option<Client>> {
    let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
    if required || access.kubeconfig.is_some() || access.context.is_some() {
        return Ok(Some(access.connect().await?));
    }
    if !is_set("KUBECONFIG") && !is_set("KUBERNETES_SERVICE_HOST") {
        return Ok(None);
    }
    let warn = |error: &_| tracing::warn!("going on without Kubernetes, so records lack their pods' details: {error}");
    Ok(access.connect().await.inspect_err(warn).ok())
}

async fn sink(args: &RunArgs, host: &Host, logs: &LogSettings, status: &Arc<AgentStatus>) -> anyhow::Result<LogSink> {
    if args.dry_run {
        return Ok(LogSink::Stdout);
    }
    let client = aws::Client::new(cloudwatch::SERVICE, &host.region, &logs.access).await?;
    Ok(LogSink::CloudWatch(Arc::new(CloudWatch::new(client, logs.groups.clone(), status.clone()))))
}

fn limits(args: &RunArgs, config: &ConfigFile) -> DeliveryLimits {
    DeliveryLimits {
        calls: config.logs.concurrency.map_or(DEFAULT_CALLS, |calls| calls.get().into()),
        buffer_bytes: (usize::from(args.memory_mib) - RESERVED_MIB) << 20,
        spool_bytes: u64::from(args.spool_mib) << 20,
        orphaned_bytes: u64::from(args.hold_mib) << 20,
        flush_interval: Duration::from_secs(config.logs.force_flush_interval.unwrap_or(DEFAULT_FLUSH_SECONDS).into()),
    }
}

/// Waits out a predecessor's last flush. A folder that cannot be written is reported with the checkpoints.
async fn lock(folder: &Path) -> anyhow::Result<Option<fs::File>> {
    let Ok(file) = fs::create_dir_all(folder).and_then(|()| fs::File::create(folder.join("lock"))) else {
        return Ok(None);
    };
    let started = Instant::now();
    if matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
        tracing::warn!("waiting for another joiner-agent to leave {}", folder.display());
        while matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
            if started.elapsed() > LOCK_PATIENCE {
                bail!("another joiner-agent is using {}; stop it, or pass another --state-dir", folder.display());
            }
            tokio::time::sleep(POLL).await;
        }
    }
    Ok(Some(file))
}

/// The kubelet takes the API server's token and, on EKS, has a certificate from the same authority.
async fn kubelet(url: &http::Uri, access: Option<&Access>) -> anyhow::Result<Client> {
    let mut config = match access {
        Some(access) => access.config().await?,
        None => kube::Config::new(url.clone()),
    };
    config.cluster_url = url.clone();
    config.tls_server_name = None;
    Ok(Client::try_from(config)?)
}

fn follow_pods(
    kubelet: Option<Client>,
    api: Option<Client>,
    host: &Host,
    status: &Arc<AgentStatus>,
) -> Option<PodCache> {
    let pods = PodCache::default();
    match kubelet {
        Some(kubelet) => tokio::spawn(pods.clone().poll(kubelet, status.clone())),
        None => tokio::spawn(pods.clone().watch(api?, host.node.clone(), status.clone())),
    };
    Some(pods)
}

/// Returns the task that must be let finish, if there is one.
fn follow_events(
    watcher: kubernetes_events::EventWatcher,
    args: &RunArgs,
    flushed: &CancellationToken,
) -> Option<JoinHandle<()>> {
    if args.dry_run {
        tokio::spawn(async move { watcher.follow(0).await });
        return None;
    }
    // The same for a restarted container, which so need not wait for its own Lease to run out.
    let folder = std::path::absolute(&args.state_dir).unwrap_or_default();
    let pod = ["HOSTNAME", "COMPUTERNAME"].into_iter().find_map(|name| std::env::var(name).ok()).unwrap_or_default();
    let identity = format!("{pod}_{:08x}", xxhash_rust::xxh3::xxh3_64(folder.as_os_str().as_encoded_bytes()) as u32);
    Some(tokio::spawn(watcher.lead(identity, flushed.clone())))
}
