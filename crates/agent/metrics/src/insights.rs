//! Container Insights for one node.
//!
//! ```text
//! /proc, cgroups or the kubelet ──> Usage ──┐
//! exporters, NVML, sysfs ─────────> Device ─┼─> Report ──> records, declared by the catalog
//! the Node, its pods, their Services ───────┘
//! ```

pub mod catalog;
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

use self::linux::Linux;
use self::summary::Summary;
use self::usage::Usage;
use crate::devices::Devices;
use crate::rates::Rates;
use crate::surroundings;

pub use self::report::Report;
pub use super::surroundings::Services;

const TOPIC: &str = "Container Insights";
const SUMMARY_TOPIC: &str = "containers' file systems";
const CGROUPS_TOPIC: &str = "pods' cgroups";
const QUEUE_BYTES: usize = 2 << 20;

pub async fn start(context: &AgentContext) -> anyhow::Result<()> {
    if context.pods.is_none() {
        tracing::warn!("without --kubeconfig or --kubelet-url, Container Insights has no metrics of pods");
    }
    context.status.expect_data(TOPIC, context.config.insights_interval() * super::PATIENCE);
    context.supervise_until_stop(TOPIC, |context| Collector::new(context).run());
    Ok(())
}

struct Collector {
    context: AgentContext,
    linux: Linux,
    devices: Devices,
    rates: Rates,
    services: Services,
    node: Value,
    started: Instant,
}

impl Collector {
    fn new(context: AgentContext) -> Self {
        let linux = Linux::new(context.host.clone());
        let started = Instant::now();
        let (devices, rates, services, node) = Default::default();
        Self { context, linux, devices, rates, services, node, started }
    }

    async fn run(mut self) -> anyhow::Result<()> {
        let interval = self.context.config.insights_interval();
        let once = self.context.options.once;
        self.collect(false).await?;
        let mut ticks = super::later_samples(interval, once);
        loop {
            ticks.tick().await;
            self.collect(true).await?;
            self.context.status.mark_fresh(TOPIC, interval * super::PATIENCE);
            if once {
                return Ok(());
            }
        }
    }

    /// The first sample only starts the counters.
    async fn collect(&mut self, sends: bool) -> anyhow::Result<()> {
        let context = self.context.clone();
        let settings = context.config.insights();
        let pods = surroundings::pods(&context);
        let millis = super::now_millis();
        let usage = self.measure(&pods).await?;
        if sends {
            self.look_around(&pods).await;
        }
        let host = &*context.host;
        let node = &self.node;
        let services = &self.services;
        let report = Report { host, settings: &settings, node, pods: &pods, services, usage: &usage, millis };
        let sink = context.sinks.sink(TOPIC, QUEUE_BYTES);
        let destination = Destination::for_metrics(&host.group("performance"), &host.node);
        let has_pods = context.pods.as_ref().is_some_and(|known| known.is_current() || !pods.is_empty());
        let send = |records: Vec<EmfRecord>| {
            records.into_iter().filter(|_| sends).for_each(|record| sink.send(&destination, record));
            sink.room()
        };
        send(report.node_records(has_pods)).await;
        for pod in &pods {
            send(report.pod_records(pod, &mut self.rates)).await;
        }
        // Last, as an exporter may keep the agent waiting.
        for device in self.devices.read(&context, &pods, &mut self.rates, self.started).await {
            send(report.device_records(&device)).await;
        }
        self.rates.sweep();
        Ok(())
    }

    /// While the API server is away, the Node's size and names still hold. Its conditions may not.
    async fn look_around(&mut self, pods: &[Arc<LocalPod>]) {
        match surroundings::node(&self.context).await {
            Some(node) => self.node = node,
            None => drop(self.node.pointer_mut("/status/conditions").map(Value::take)),
        }
        if self.context.config.insights().tag_service.unwrap_or(true) {
            self.services.refresh(&self.context, pods).await;
        }
    }

    async fn measure(&mut self, pods: &[Arc<LocalPod>]) -> anyhow::Result<Usage> {
        let AgentContext { host, status, config, .. } = &self.context;
        if host.windows {
            return Ok(summary(&self.context).await?.usage(&mut self.rates));
        }
        let mut usage = self.linux.measure(pods, &mut self.rates, self.started.elapsed().as_secs_f64())?;
        if usage.children.is_empty() && pods.iter().any(|pod| pod.phase == "Running") {
            let root = host.path("/sys/fs/cgroup");
            status.report_problem(
                CGROUPS_TOPIC,
                format_args!("no pod's cgroup is under {}; is it the node's?", root.display()),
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
                Err(error) => {
                    status.report_problem(SUMMARY_TOPIC, format_args!("{SUMMARY_TOPIC} are not measured: {error:#}"))
                }
            }
        }
        Ok(usage)
    }
}

async fn summary(context: &AgentContext) -> anyhow::Result<Summary> {
    let kubelet = context.kubelet.as_ref().context("on Windows it needs --kubelet-url")?;
    surroundings::get(kubelet, "/stats/summary").await.context("cannot get the kubelet's /stats/summary")
}
