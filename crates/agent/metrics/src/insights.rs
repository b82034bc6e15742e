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
mod states;
pub mod summary;
pub mod usage;

use std::sync::Arc;
use std::time::Instant;

use anyhow::Context as _;
use joiner_agent_base::context::AgentContext;
use joiner_agent_base::delivery::batch::Destination;
use joiner_agent_base::emf::EmfRecord;
use joiner_agent_base::pod::LocalPod;
use serde_json::Value;

use self::devices::DeviceCollector;
use self::linux::LinuxSampler;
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
            started,
        }
    }

    async fn run(mut self) -> anyhow::Result<()> {
        let interval = self.context.config.insights_interval();
        let once = self.context.options.once;
        self.collect(false).await?;
        let mut ticks = crate::clock::sample_timer(interval, once);
        loop {
            ticks.tick().await;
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
        let usage = self.measure(&pods).await?;
        if publish {
            self.refresh_from_kubernetes(&pods).await;
        }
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

    /// Reads the Node and the pods' Services again. While the API server cannot be reached, the
    /// Node's capacity and labels are still true, but its conditions may not be, so they are
    /// dropped.
    async fn refresh_from_kubernetes(&mut self, pods: &[Arc<LocalPod>]) {
        match kubernetes::node(&self.context).await {
            Some(node) => self.node = node,
            None => {
                if let Some(conditions) = self.node.pointer_mut("/status/conditions") {
                    *conditions = Value::Null;
                }
            }
        }
        if self.context.config.insights().tag_service.unwrap_or(true) {
            self.services.refresh(&self.context, pods).await;
        }
    }

    async fn measure(&mut self, pods: &[Arc<LocalPod>]) -> anyhow::Result<ResourceUsage> {
        let AgentContext {
            host,
            status,
            config,
            ..
        } = &self.context;
        if host.windows {
            return Ok(summary(&self.context).await?.usage(&mut self.rates));
        }
        let mut usage =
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
        if self.context.kubelet.is_some()
            && (config.insights().enhanced_container_insights || usage.filesystems.is_empty())
        {
            match summary(&self.context).await {
                Ok(summary) => {
                    summary.add_filesystems(&mut usage);
                    status.resolve_problem(SUMMARY_TOPIC);
                }
                Err(error) => status.report_problem(
                    SUMMARY_TOPIC,
                    format_args!("{SUMMARY_TOPIC} are not measured: {error:#}"),
                ),
            }
        }
        Ok(usage)
    }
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
