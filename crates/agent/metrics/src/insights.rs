//! Collects Container Insights for one node.
//!
//! ```text
//! /proc, cgroups or the kubelet ──> ResourceUsage ─┐
//! exporters, NVML, sysfs ─────────> Device ────────┼─> InsightsReport ──> EMF records
//! the Node, its pods, their Services ──────────────┘
//! ```

pub mod declarations;
pub mod devices;
pub mod kernel;
pub mod linux;
mod report;
mod slow_read;
mod states;
pub mod summary;
pub mod usage;

use std::sync::Arc;
use std::time::Instant;

use anyhow::Context as _;
use futures::future::{OptionFuture, join3};
use joiner_agent_base::context::AgentContext;
use joiner_agent_base::delivery::batch::Destination;
use joiner_agent_base::emf::EmfRecord;
use joiner_agent_base::pod::LocalPod;
use serde_json::Value;

use self::devices::DeviceCollector;
use self::linux::LinuxSampler;
use self::slow_read::SlowRead;
use self::summary::StatsSummary;
use self::usage::ResourceUsage;
use crate::kubernetes;
use crate::rates::CounterHistory;

pub use self::report::InsightsReport;
pub use super::kubernetes::PodServices;

const TOPIC: &str = "Container Insights";
const SUMMARY_TOPIC: &str = "containers' file systems";
const CGROUPS_TOPIC: &str = "pods' cgroups";
const QUEUE_BYTES: usize = 2 << 20;

pub async fn start(context: &AgentContext) -> anyhow::Result<()> {
    if context.pods.is_none() {
        tracing::warn!(
            "without --kubeconfig or --kubelet-url, Container Insights has no metrics of pods"
        );
    }
    context.status.expect_data(
        TOPIC,
        context.config.insights_interval() * crate::clock::STALE_AFTER_INTERVALS,
    );
    context.supervise_until_stop(TOPIC, |context| InsightsCollector::new(context).run());
    Ok(())
}

/// Samples the node at each interval, and sends its records.
struct InsightsCollector {
    context: AgentContext,
    linux: LinuxSampler,
    devices: DeviceCollector,
    rates: CounterHistory,
    services: PodServices,
    node: Value,
    summary_read: SlowRead<Option<StatsSummary>>,
    node_read: SlowRead<Option<Value>>,
    services_read: SlowRead<PodServices>,
    started: Instant,
}

impl InsightsCollector {
    fn new(context: AgentContext) -> Self {
        let linux = LinuxSampler::new(context.host.clone());
        let started = Instant::now();
        Self {
            context,
            linux,
            devices: DeviceCollector::default(),
            rates: CounterHistory::default(),
            services: PodServices::default(),
            node: Value::Null,
            summary_read: SlowRead::default(),
            node_read: SlowRead::default(),
            services_read: SlowRead::default(),
            started,
        }
    }

    async fn run(mut self) -> anyhow::Result<()> {
        let interval = self.context.config.insights_interval();
        let once = self.context.options.once;
        self.collect(false).await?;
        let mut ticks = crate::clock::sample_timer(interval, once);
        loop {
            tokio::select! {
                biased;
                _ = ticks.tick() => {}
                () = self.devices.keep_sampling_gpus(&self.context) => {}
            }
            self.collect(true).await?;
            self.context
                .status
                .mark_fresh(TOPIC, interval * crate::clock::STALE_AFTER_INTERVALS);
            if once {
                return Ok(());
            }
        }
    }

    /// Takes one sample, and sends its records if `publish` is set. The first sample is not sent,
    /// because rates need a previous one.
    async fn collect(&mut self, publish: bool) -> anyhow::Result<()> {
        let context = self.context.clone();
        let settings = context.config.insights();
        let pods = kubernetes::pods(&context);
        let millis = crate::clock::now_millis();
        let mut usage = self.measure(&pods).await?;
        self.ask_servers(&pods, &mut usage).await;
        let host = &*context.host;
        let node = &self.node;
        let services = &self.services;
        let report = InsightsReport {
            host,
            settings: &settings,
            node,
            pods: &pods,
            services,
            usage: &usage,
            millis,
        };
        let sink = context.sinks.sink(TOPIC, QUEUE_BYTES);
        let destination = Destination::for_metrics(&host.group("performance"), &host.node);
        let has_pods = context
            .pods
            .as_ref()
            .is_some_and(|known| known.is_current() || !pods.is_empty());
        let send = |records: Vec<EmfRecord>| {
            if publish {
                for record in records {
                    sink.send(&destination, record);
                }
            }
            sink.room()
        };
        send(report.node_records(has_pods)).await;
        for pod in &pods {
            send(report.pod_records(pod, &mut self.rates)).await;
        }
        // Devices come last, because a slow exporter must not delay the other records.
        for device in self
            .devices
            .read(&context, &pods, &mut self.rates, self.started)
            .await
        {
            send(report.device_records(&device)).await;
        }
        self.rates.evict_unseen();
        Ok(())
    }

    /// Asks the kubelet for the containers' file systems, and reads the Node and the pods' Services
    /// again. None of them holds up what the kernel has told for more than a moment.
    async fn ask_servers(&mut self, pods: &[Arc<LocalPod>], usage: &mut ResourceUsage) {
        let context = &self.context;
        let settings = context.config.insights();
        let deadline =
            slow_read::deadline(context.config.insights_interval(), context.options.once);
        let wants_filesystems = !context.host.windows
            && context.kubelet.is_some()
            && (settings.enhanced_container_insights || usage.filesystems.is_empty());
        let wants_services = settings.tag_service.unwrap_or(true);
        let summary = OptionFuture::from(wants_filesystems.then(|| {
            let read = filesystems_summary(context.clone());
            self.summary_read.next(read, deadline)
        }));
        let services = OptionFuture::from(wants_services.then(|| {
            let (context, pods) = (context.clone(), pods.to_vec());
            let mut services = PodServices(self.services.0.clone());
            let read = async move {
                services.refresh(&context, &pods).await;
                services
            };
            self.services_read.next(read, deadline)
        }));
        let owned = context.clone();
        let node = (self.node_read).next(async move { kubernetes::node(&owned).await }, deadline);
        let (summary, services, node) = join3(summary, services, node).await;
        if let Some(summary) = summary.flatten().flatten() {
            summary.add_filesystems(usage);
        }
        if let Some(services) = services.flatten() {
            self.services = services;
        }
        // While the API server cannot be reached, the Node's capacity and labels are still true,
        // but its conditions may not be.
        if let Some(node) = node.flatten() {
            self.node = node;
        } else if let Some(conditions) = self.node.pointer_mut("/status/conditions") {
            *conditions = Value::Null;
        }
    }

    async fn measure(&mut self, pods: &[Arc<LocalPod>]) -> anyhow::Result<ResourceUsage> {
        let AgentContext { host, status, .. } = &self.context;
        if host.windows {
            return Ok(summary(&self.context).await?.usage(&mut self.rates));
        }
        let usage =
            self.linux
                .measure(pods, &mut self.rates, self.started.elapsed().as_secs_f64())?;
        if usage.children.is_empty() && pods.iter().any(|pod| pod.phase == "Running") {
            let root = host.path("/sys/fs/cgroup");
            status.report_problem(
                CGROUPS_TOPIC,
                format_args!(
                    "no pod's cgroup is under {}; is it the node's?",
                    root.display()
                ),
            );
        } else {
            status.resolve_problem(CGROUPS_TOPIC);
        }
        Ok(usage)
    }
}

async fn filesystems_summary(context: AgentContext) -> Option<StatsSummary> {
    let outcome = summary(&context).await;
    match &outcome {
        Ok(_) => context.status.resolve_problem(SUMMARY_TOPIC),
        Err(error) => context.status.report_problem(
            SUMMARY_TOPIC,
            format_args!("{SUMMARY_TOPIC} are not measured: {error:#}"),
        ),
    }
    outcome.ok()
}

async fn summary(context: &AgentContext) -> anyhow::Result<StatsSummary> {
    let kubelet = context
        .kubelet
        .as_ref()
        .context("on Windows it needs --kubelet-url")?;
    kubernetes::get(kubelet, "/stats/summary")
        .await
        .context("cannot get the kubelet's /stats/summary")
}
