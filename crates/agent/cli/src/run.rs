//! `joiner-agent run`: starts the collector and the components, and flushes them at the end.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, bail, ensure};
use joiner_agent_base::config::ConfigFile;
use joiner_agent_base::config::traces::TracesCollected;
use joiner_agent_base::context::AgentContext;
use joiner_agent_base::delivery::cloudwatch::{self, CloudWatch};
use joiner_agent_base::delivery::collector::{Collector, DeliveryLimits};
use joiner_agent_base::delivery::pipeline::{self, LogSink, Shutdown};
use joiner_agent_base::host::Host;
use joiner_agent_base::status::AgentStatus;
use joiner_agent_base::{aws, health};
use joiner_agent_logs::settings::LogSettings;
use joiner_agent_logs::{inputs, kubernetes_events};
use joiner_agent_metrics::prometheus;
use joiner_agent_metrics::prometheus::config::PrometheusConfig;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use crate::args::{Component, RunArgs};
use crate::check::Loaded;
use crate::exit::Exit;
use crate::sections::{self, BadSection};
use crate::{startup, state_dir};

/// This much of the memory budget goes to the program, the state of each source, and the batches
/// that are being built.
const RESERVED_MIB: usize = 44;
const DEFAULT_CALLS: usize = 4;
const DEFAULT_FLUSH_SECONDS: u32 = 5;
const FIRST_PODS_TIMEOUT: Duration = Duration::from_secs(5);
const COMPONENTS_TIMEOUT: Duration = Duration::from_secs(3);
const REPORT_AGAIN: Duration = Duration::from_secs(20);
const POLL: Duration = Duration::from_millis(100);

/// Runs the agent until `stop` is cancelled or, with `--once`, until everything has been shipped.
/// Bad sections are left out, and are fatal only if no component is left.
pub async fn run(
    mut args: RunArgs,
    loaded: Loaded,
    stop: CancellationToken,
) -> anyhow::Result<Exit> {
    let Loaded {
        file: mut config,
        mut bad_sections,
        cluster_name,
        ..
    } = loaded;
    args.cluster_name = args.cluster_name.or(cluster_name);
    if args.only.is_empty() {
        args.only = default_components(&args, &config);
    } else if args.config.is_none() && args.only.contains(&Component::Traces) {
        config.traces.traces_collected = TracesCollected::all();
        config.logs.metrics_collected.application_signals = Some(Default::default());
    }
    bad_sections.extend(drop_bad_prometheus(&args, &mut config));
    args.events &= !sections::stops_logs(&bad_sections);
    args.only
        .retain(|component| sections::still_runs(*component, &config, &bad_sections));
    if args.only.is_empty() {
        let messages: Vec<_> = bad_sections.iter().map(BadSection::message).collect();
        bail!("there is nothing to ship: {}", messages.join("; "));
    }
    let is_whole = bad_sections.is_empty();
    let endless = args
        .only
        .iter()
        .any(|component| matches!(component, Component::Traces | Component::Cluster));
    ensure!(
        !(args.once && endless),
        "--once is for a node's logs and metrics; events and traces have no end"
    );
    let args = &args;
    let context = startup::context(args, config, CancellationToken::new()).await?;
    tokio::spawn(crate::node_shutdown::stop_after(
        stop.clone(),
        context.clone(),
    ));
    let AgentContext {
        config,
        host,
        status,
        ..
    } = &context;
    keep_reporting(bad_sections, status.clone());
    let mut logs = LogSettings::new(config, host)?;
    if let Some(containers) = &mut logs.containers
        && config.joiner.logs.containers.add_entity.unwrap_or(true)
    {
        containers.entities = Some(context.entities.clone());
    }
    if let Some(address) = args.listen {
        health::start(address, status.clone()).await?;
    }
    let sink = sink(args, host, &logs, status).await?;
    let state = if args.dry_run {
        None
    } else {
        Some(args.state_dir.join(state_dir::folder_name(&args.only)))
    };
    let _lock = match &state {
        Some(folder) => state_dir::lock(folder).await?,
        None => None,
    };
    let mut collector = Collector::new(state, limits(args, config), status.clone(), Instant::now());
    collector.add_discovery(context.sinks.clone());
    if let Some(pods) = &context.pods {
        let started = Instant::now();
        while !pods.is_current() && started.elapsed() < FIRST_PODS_TIMEOUT {
            tokio::time::sleep(POLL).await;
        }
    }
    if args.only.contains(&Component::Logs) {
        let pods = context.pods.clone();
        ensure!(
            pods.is_some() || !logs.needs_pods(),
            "exclude_annotation and label filters need --kubeconfig or --kubelet-url"
        );
        inputs::add_node_inputs(&mut collector, host, &logs, pods, Instant::now());
    }
    let flushed = CancellationToken::new();
    let mut leader = None;
    if args.events
        && args.only.contains(&Component::Cluster)
        && let Some(client) = context.kubernetes.clone()
    {
        let position = collector
            .sources
            .checkpoints
            .get(kubernetes_events::KEY)
            .unwrap_or_default();
        let (source, watcher) = kubernetes_events::channel(
            client,
            host,
            logs.selection.clone(),
            logs.redacting(),
            position,
            status.clone(),
        );
        collector
            .sources
            .add(kubernetes_events::KEY.to_owned(), source, Instant::now());
        leader = follow_events(watcher, args, &flushed);
    }
    start_components(&context, &args.only).await?;
    tracing::info!(
        cluster = host.cluster,
        node = host.node,
        region = host.region,
        "started"
    );

    let grace = Duration::from_secs(args.shutdown_seconds.into());
    let outcome = deliver(&context, collector, sink, stop, grace).await?;
    flushed.cancel();
    if let Some(leader) = leader {
        leader.await?;
    }
    match outcome {
        Ok(true) if args.once && !is_whole => Ok(Exit::BadInput),
        Ok(true) if args.once && status.task_failures.get() > 0 => Ok(Exit::ServiceFailed),
        Ok(true) => Ok(Exit::Success),
        Ok(false) => {
            tracing::error!(
                "stopped with {} bytes of logs unsent; the next run resumes there",
                status.lag_bytes.get()
            );
            Ok(Exit::ServiceFailed)
        }
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(Exit::Success),
        Err(error) => Err(error).context("cannot print records"),
    }
}

/// Turns Prometheus off if a component would scrape, and its own file is missing or not valid.
fn drop_bad_prometheus(args: &RunArgs, config: &mut ConfigFile) -> Option<BadSection> {
    let section = &mut config.logs.metrics_collected.prometheus;
    let scrapes = |component: &_| matches!(component, Component::Metrics | Component::Cluster);
    let settings = section.as_ref().filter(|_| args.only.iter().any(scrapes))?;
    let error = PrometheusConfig::read(&settings.prometheus_config_path).err()?;
    *section = None;
    let key = sections::PROMETHEUS;
    Some(BadSection { key, error })
}

/// Shows the bad sections in `/readyz` from now on. A problem expires unless it is repeated.
fn keep_reporting(bad_sections: Vec<BadSection>, status: Arc<AgentStatus>) {
    let report = move || {
        for section in &bad_sections {
            status.report_problem(section.key, section.message());
        }
    };
    report();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(REPORT_AGAIN).await;
            report();
        }
    });
}

fn default_components(args: &RunArgs, config: &ConfigFile) -> Vec<Component> {
    let mut components = vec![Component::Logs];
    if !args.once && joiner_agent_base::config::traces::asks_for_traces(config) {
        components.push(Component::Traces);
    }
    if joiner_agent_metrics::is_configured(config) {
        components.push(Component::Metrics);
    }
    components
}

async fn start_components(context: &AgentContext, components: &[Component]) -> anyhow::Result<()> {
    if components.contains(&Component::Metrics) {
        joiner_agent_metrics::start(context).await?;
    }
    if components.contains(&Component::Cluster) {
        context
            .start_component("cluster", joiner_agent_cluster::start)
            .await?;
        let config = &context.config;
        if config.logs.metrics_collected.prometheus.is_some()
            || config.insights().kueue_container_insights
        {
            context
                .start_component("prometheus", prometheus::start_for_cluster)
                .await?;
        }
    }
    let signals = joiner_agent_traces::Signals {
        traces: components.contains(&Component::Traces),
        custom_metrics: components.contains(&Component::Metrics)
            && context.config.has_otlp_metrics()
            && !context.options.once,
    };
    if signals.traces || signals.custom_metrics {
        let start =
            async move |context: &AgentContext| joiner_agent_traces::start(context, signals).await;
        context.start_component("traces", start).await?;
    }
    Ok(())
}

/// Runs the collector until its last flush, which waits a little for the components' last records.
async fn deliver(
    context: &AgentContext,
    collector: Collector,
    sink: LogSink,
    signal: CancellationToken,
    grace: Duration,
) -> anyhow::Result<io::Result<bool>> {
    let flush = CancellationToken::new();
    let finished = CancellationToken::new();
    let for_components = COMPONENTS_TIMEOUT.min(grace / 5);
    let shutdown = Shutdown {
        hurry: signal,
        stop: flush.clone(),
        grace: grace - for_components,
        finish: finished.clone(),
    };
    let runtime = Handle::current();
    let mut collecting =
        tokio::task::spawn_blocking(move || pipeline::run(collector, &sink, &runtime, &shutdown));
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
    let _ = tokio::time::timeout(for_components, context.tasks.wait()).await;
    flush.cancel();
    let outcome = collecting.await?;
    let _ = tokio::time::timeout_at(deadline, context.tasks.wait()).await;
    Ok(outcome)
}

async fn sink(
    args: &RunArgs,
    host: &Host,
    logs: &LogSettings,
    status: &Arc<AgentStatus>,
) -> anyhow::Result<LogSink> {
    if args.dry_run {
        return Ok(LogSink::Stdout);
    }
    let client = aws::Client::new(cloudwatch::SERVICE, &host.region, &logs.access).await?;
    Ok(LogSink::CloudWatch(Arc::new(CloudWatch::new(
        client,
        logs.groups.clone(),
        status.clone(),
    ))))
}

fn limits(args: &RunArgs, config: &ConfigFile) -> DeliveryLimits {
    DeliveryLimits {
        calls: config
            .logs
            .concurrency
            .map_or(DEFAULT_CALLS, |calls| calls.get().into()),
        buffer_bytes: (usize::from(args.memory_mib) - RESERVED_MIB) << 20,
        spool_bytes: u64::from(args.spool_mib) << 20,
        orphaned_bytes: u64::from(args.hold_mib) << 20,
        flush_interval: Duration::from_secs(
            config
                .logs
                .force_flush_interval
                .unwrap_or(DEFAULT_FLUSH_SECONDS)
                .into(),
        ),
    }
}

/// Starts the watch of Kubernetes events. Returns the task to wait for at the end, unless this is a
/// dry run.
fn follow_events(
    watcher: kubernetes_events::EventWatcher,
    args: &RunArgs,
    flushed: &CancellationToken,
) -> Option<JoinHandle<()>> {
    if args.dry_run {
        tokio::spawn(async move { watcher.follow(0).await });
        return None;
    }
    // A restarted container gets the same identity, so it need not wait for its own Lease to
    // expire.
    let folder = std::path::absolute(&args.state_dir).unwrap_or_default();
    let pod = crate::identity::pod_name();
    let identity = format!(
        "{pod}_{:08x}",
        xxhash_rust::xxh3::xxh3_64(folder.as_os_str().as_encoded_bytes()) as u32
    );
    Some(tokio::spawn(watcher.lead(identity, flushed.clone())))
}
