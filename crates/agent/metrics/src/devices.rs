//! GPUs, Neuron devices, EFAs and NVMe volumes: found by looking, and attributed to the pods that hold them.

pub mod efa;
mod exporters;
pub mod gpu;
pub mod holders;
pub mod neuron;
pub mod volumes;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use joiner_agent_base::context::AgentContext;
use joiner_agent_base::pod::LocalPod;

use self::exporters::Exporter;
use self::holders::{Holder, Holders};
use crate::insights::catalog::Family;
use crate::rates::Rates;

const HOLDERS_TOPIC: &str = "devices' pods";
const GPU_TOPIC: &str = "GPU metrics";
const NEURON_TOPIC: &str = "Neuron metrics";
/// An exporter's page cannot make the agent hold more.
const MAX_DEVICES: usize = 1024;

/// One reading of one device.
#[derive(Debug)]
pub struct Device {
    pub family: &'static Family,
    pub tags: BTreeMap<&'static str, String>,
    /// By the metric's name without its level.
    pub values: BTreeMap<String, f64>,
    /// The resources and ids under which the kubelet may have handed it out.
    pub claims: Vec<(&'static str, String)>,
    pub holders: BTreeSet<Holder>,
}

impl Device {
    fn new(family: &'static Family, tags: impl IntoIterator<Item = (&'static str, String)>) -> Self {
        let (values, claims, holders) = Default::default();
        Self { family, tags: tags.into_iter().collect(), values, claims, holders }
    }

    fn add(&mut self, name: &str, value: f64) {
        *self.values.entry(name.to_owned()).or_default() += value;
    }
}

/// The entry for `key`, unless it would be one too many.
fn entry<K: Ord, V>(map: &mut BTreeMap<K, V>, key: K, new: impl FnOnce() -> V) -> Option<&mut V> {
    (map.len() < MAX_DEVICES || map.contains_key(&key)).then(|| map.entry(key).or_insert_with(new))
}

#[derive(Default)]
pub struct Devices {
    nvml: gpu::Library,
    adapters: efa::Adapters,
}

impl Devices {
    /// Whatever fails is reported, and costs only its own devices.
    pub async fn read(
        &mut self,
        context: &AgentContext,
        pods: &[Arc<LocalPod>],
        rates: &mut Rates,
        started: Instant,
    ) -> Vec<Device> {
        let settings = context.config.insights();
        if context.host.windows || !settings.enhanced_container_insights {
            return Vec::new();
        }
        let mut devices = Vec::new();
        if settings.has_accelerators() {
            devices.extend(self.adapters.read(&context.host, rates, started.elapsed().as_secs_f64()).await);
            devices.extend(reported(context, GPU_TOPIC, self.gpus(context, pods).await));
            devices.extend(reported(context, NEURON_TOPIC, neuron_devices(context, pods, rates).await));
        }
        if !devices.is_empty() {
            let holders = reported(context, HOLDERS_TOPIC, Holders::ask(&context.host).await);
            devices.iter_mut().for_each(|device| holders.attribute(device));
        }
        for driver in &volumes::DRIVERS {
            let Some(exporter) = Exporter::find(driver.profile, pods) else { continue };
            let mut found = volumes::Page::new(driver);
            // These drivers serve metrics only if they were told to.
            if exporter.scrape(|sample| found.take(&sample, rates)).await.is_ok() {
                devices.extend(found.devices());
            }
        }
        devices.retain(|device| !device.values.is_empty());
        devices
    }

    /// dcgm-exporter comes first, as it alone knows the tensor cores.
    async fn gpus(&mut self, context: &AgentContext, pods: &[Arc<LocalPod>]) -> anyhow::Result<Vec<Device>> {
        let stated = context.config.joiner.metrics.exporters.dcgm.as_ref().map(Exporter::at);
        let mut scraped = Ok(Vec::new());
        if let Some(exporter) = stated.or_else(|| Exporter::find(exporters::DCGM, pods)) {
            let mut page = gpu::Page::default();
            scraped = exporter.scrape(|sample| page.take(&sample)).await.map(|()| page.devices());
        }
        if scraped.as_ref().is_ok_and(|devices| !devices.is_empty()) || !gpu::is_present(&context.host) {
            return scraped;
        }
        self.nvml.read(&context.host).await.map_err(|error| match scraped {
            Ok(_) => error.context("this node has NVIDIA GPUs, no dcgm-exporter reports them, and NVML failed"),
            Err(first) => error.context(format!("{first:#}; NVML failed too")),
        })
    }
}

async fn neuron_devices(
    context: &AgentContext,
    pods: &[Arc<LocalPod>],
    rates: &mut Rates,
) -> anyhow::Result<Vec<Device>> {
    let stated = context.config.joiner.metrics.exporters.neuron.as_ref().map(Exporter::at);
    let Some(exporter) = stated.or_else(|| Exporter::find(exporters::NEURON, pods)) else {
        anyhow::ensure!(!neuron::is_present(&context.host), "this node has Neuron devices, but runs no neuron-monitor");
        return Ok(Vec::new());
    };
    let mut page = neuron::Page::default();
    exporter.scrape(|sample| page.take(&sample, rates)).await?;
    Ok(page.devices())
}

fn reported<T: Default>(context: &AgentContext, topic: &str, outcome: anyhow::Result<T>) -> T {
    match &outcome {
        Ok(_) => context.status.resolve_problem(topic),
        Err(error) => context.status.report_problem(topic, format_args!("{topic} are missing: {error:#}")),
    }
    outcome.unwrap_or_default()
}
