//! `joiner-agent run`: puts the parts together.

use std::fs::{self, TryLockError};
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use joiner_cluster::{Access, Client};
use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use crate::args::{Part, RunArgs};
use crate::config::Logs;
use crate::config::file::File;
use crate::host::Host;
use crate::logs::cloudwatch::{self, CloudWatch};
use crate::logs::collector::{Collector, Limits};
use crate::logs::pipeline::{self, Shutdown, Sink};
use crate::logs::pods::Pods;
use crate::logs::{events, inputs};
use crate::status::Status;
use crate::{Exit, aws, health, identity};

/// Of the memory budget: the program, what it knows of each source, and the one parcel that is being built.
const RESERVED_MIB: usize = 44;
const DEFAULT_CALLS: usize = 4;
const DEFAULT_FLUSH_SECONDS: u32 = 5;
const FIRST_PODS_PATIENCE: Duration = Duration::from_secs(5);
const LOCK_PATIENCE: Duration = Duration::from_secs(40);
const POLL: Duration = Duration::from_millis(100);

pub async fn run(args: &RunArgs, file: &File, stop: CancellationToken) -> anyhow::Result<Exit> {
    let (node_logs, cluster) = (args.only.contains(&Part::Logs), args.only.contains(&Part::Cluster));
    ensure!(!(args.once && cluster), "--once is for node logs; events have no end");
    let access = Access { kubeconfig: args.kubeconfig.clone(), context: args.context.clone() };
    let client = connect(&access, cluster).await?;
    let host = identity::find(args, file, client.as_ref()).await?;
    let logs = Logs::new(file, &host)?;
    let status = Arc::new(Status::default());
    if let Some(address) = args.listen {
        let listener =
            tokio::net::TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
        tokio::spawn(axum::serve(listener, health::routes(status.clone())).into_future());
    }
    let sink = sink(args, &host, &logs, &status).await?;
    let state = (!args.dry_run).then(|| args.state_dir.join(if node_logs { "logs" } else { "cluster" }));
    let _lock = match &state {
        Some(folder) => lock(folder).await?,
        None => None,
    };
    let mut collector = Collector::new(state, limits(args, file), status.clone(), Instant::now());
    if node_logs {
        let pods = follow_pods(args, &access, client.as_ref(), &host, &status).await?;
        ensure!(pods.is_some() || !logs.selection.needs_labels(), "label filters need --kubeconfig or --kubelet-url");
        inputs::add_node_inputs(&mut collector, &host, &logs, pods, Instant::now());
    }
    let flushed = CancellationToken::new();
    let leader = client.filter(|_| cluster).and_then(|client| {
        let position = collector.sources.checkpoints.get(events::KEY).unwrap_or_default();
        let (source, watcher) =
            events::channel(client, &host, (logs.selection.clone(), logs.redacting()), position, status.clone());
        collector.sources.add(events::KEY.to_owned(), source, Instant::now());
        follow_events(watcher, args, &flushed)
    });
    tracing::info!(cluster = host.cluster, node = host.node, region = host.region, "started");

    let shutdown = Shutdown { stop, grace: Duration::from_secs(args.shutdown_seconds.into()), once: args.once };
    let runtime = Handle::current();
    let outcome = tokio::task::spawn_blocking(move || pipeline::run(collector, &sink, &runtime, &shutdown)).await?;
    flushed.cancel();
    if let Some(leader) = leader {
        leader.await?;
    }
    match outcome {
        Ok(true) => Ok(Exit::Success),
        Ok(false) => {
            tracing::error!("stopped with {} bytes of logs unsent; the next run resumes there", status.lag_bytes.get());
            Ok(Exit::ServiceFailed)
        }
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(Exit::Success),
        Err(error) => Err(error).context("cannot print records"),
    }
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

async fn sink(args: &RunArgs, host: &Host, logs: &Logs, status: &Arc<Status>) -> anyhow::Result<Sink> {
    if args.dry_run {
        return Ok(Sink::Stdout);
    }
    let client = aws::Client::new(cloudwatch::SERVICE, &host.region, &logs.access).await?;
    Ok(Sink::CloudWatch(Arc::new(CloudWatch::new(client, logs.groups.clone(), status.clone()))))
}

fn limits(args: &RunArgs, file: &File) -> Limits {
    Limits {
        calls: file.logs.concurrency.map_or(DEFAULT_CALLS, |calls| calls.get().into()),
        buffer_bytes: (usize::from(args.memory_mib) - RESERVED_MIB) << 20,
        spool_bytes: u64::from(args.spool_mib) << 20,
        orphaned_bytes: u64::from(args.hold_mib) << 20,
        flush_interval: Duration::from_secs(file.logs.force_flush_interval.unwrap_or(DEFAULT_FLUSH_SECONDS).into()),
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

async fn follow_pods(
    args: &RunArgs,
    access: &Access,
    client: Option<&Client>,
    host: &Host,
    status: &Arc<Status>,
) -> anyhow::Result<Option<Pods>> {
    let pods = Pods::default();
    match (&args.kubelet_url, client) {
        (Some(url), _) => {
            // The kubelet takes the same token and, on EKS, has a certificate from the same authority.
            let mut config = if client.is_some() { access.config().await? } else { kube::Config::new(url.clone()) };
            (config.cluster_url, config.tls_server_name) = (url.clone(), None);
            let kubelet = Client::try_from(config);
            tokio::spawn(pods.clone().poll(kubelet.context("--kubelet-url")?, status.clone()))
        }
        (None, Some(client)) => tokio::spawn(pods.clone().watch(client.clone(), host.node.clone(), status.clone())),
        (None, None) => return Ok(None),
    };
    let started = Instant::now();
    while !pods.is_current() && started.elapsed() < FIRST_PODS_PATIENCE {
        tokio::time::sleep(POLL).await;
    }
    Ok(Some(pods))
}

/// Returns the task that must be let finish, if there is one.
fn follow_events(watcher: events::EventWatcher, args: &RunArgs, flushed: &CancellationToken) -> Option<JoinHandle<()>> {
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
