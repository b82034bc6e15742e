//! Measures GPUs, Neuron devices, Elastic Fabric Adapters and NVMe volumes. They are detected
//! without configuration, and each is attributed to the containers that it is assigned to.

pub mod efa;
mod exporters;
pub mod gpu;
pub mod neuron;
pub mod pod_resources;
pub mod volumes;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use joiner_agent_base::context::AgentContext;
use joiner_agent_base::emf::MetricValue;
use joiner_agent_base::pod::LocalPod;

use self::exporters::DeviceExporter;
use self::pod_resources::{ContainerRef, DeviceAllocations};
use crate::insights::declarations::DeviceKind;
use crate::rates::CounterHistory;

const ALLOCATIONS_TOPIC: &str = "devices' pods";
const GPU_TOPIC: &str = "GPU metrics";
const NEURON_TOPIC: &str = "Neuron metrics";
/// This bounds the memory that an exporter's answer can make the agent use.
const MAX_DEVICES: usize = 1024;

type Samples = BTreeMap<String, Vec<f64>>;

/// The measurements of one device at one time.
#[derive(Debug)]
pub struct Device {
    pub kind: &'static DeviceKind,
    pub tags: BTreeMap<&'static str, String>,
    /// The values by metric name, without the prefix `node_`, `pod_` or `container_`.
    pub values: BTreeMap<String, f64>,
    /// Earlier values of the same interval, if the device is sampled more often than it is reported.
    pub samples: Samples,
    /// The pairs of extended resource and device id under which the kubelet may have allocated the
    /// device.
    pub resource_ids: Vec<(&'static str, String)>,
    pub containers: BTreeSet<ContainerRef>,
}

impl Device {
    fn new(
        kind: &'static DeviceKind,
        tags: impl IntoIterator<Item = (&'static str, String)>,
    ) -> Self {
        Self {
            kind,
            tags: tags.into_iter().collect(),
            values: BTreeMap::new(),
            samples: Samples::new(),
            resource_ids: Vec::new(),
            containers: BTreeSet::new(),
        }
    }

    /// Returns a metric's value, which is a distribution if it has been sampled more than once.
    pub fn reading(&self, name: &str, value: f64) -> MetricValue {
        let Some(earlier) = self.samples.get(name) else {
            return value.into();
        };
        let mut all: Vec<_> = earlier.iter().copied().chain([value]).collect();
        all.sort_by(f64::total_cmp);
        let equal = all.chunk_by(|one, next| one == next);
        MetricValue::Distribution {
            buckets: equal.map(|same| (same[0], same.len() as f64)).collect(),
            sum: all.iter().sum(),
            min: all[0],
            max: all[all.len() - 1],
        }
    }

    fn add(&mut self, name: &str, value: f64) {
        *self.values.entry(name.to_owned()).or_default() += value;
    }
}

/// Returns the map's entry for `key`, or `None` if a new one would exceed [`MAX_DEVICES`].
fn bounded_entry<K: Ord, V>(
    map: &mut BTreeMap<K, V>,
    key: K,
    new: impl FnOnce() -> V,
) -> Option<&mut V> {
    if map.len() >= MAX_DEVICES && !map.contains_key(&key) {
        return None;
    }
    Some(map.entry(key).or_insert_with(new))
}

/// Finds and measures all of a node's devices, and keeps what that needs between samples.
#[derive(Default)]
pub struct DeviceCollector {
    nvml: gpu::NvmlReader,
    adapters: efa::EfaReader,
    /// What the GPUs have shown since the last report, by their tags.
    gpu_samples: BTreeMap<BTreeMap<&'static str, String>, Samples>,
}

impl DeviceCollector {
    /// Measures every device. A source that fails is reported, and only its own devices are
    /// missing.
    pub async fn read(
        &mut self,
        context: &AgentContext,
        pods: &[Arc<LocalPod>],
        rates: &mut CounterHistory,
        started: Instant,
    ) -> Vec<Device> {
        let settings = context.config.insights();
        if context.host.windows || !settings.enhanced_container_insights {
            return Vec::new();
        }
        let mut devices = Vec::new();
        if settings.has_accelerators() {
            devices.extend(
                self.adapters
                    .read(&context.host, rates, started.elapsed().as_secs_f64())
                    .await,
            );
            let mut samples = std::mem::take(&mut self.gpu_samples);
            let gpus: Vec<Device> = reported(context, GPU_TOPIC, self.gpus(context, pods).await);
            devices.extend(gpus.into_iter().map(|gpu| Device {
                samples: samples.remove(&gpu.tags).unwrap_or_default(),
                ..gpu
            }));
            devices.extend(reported(
                context,
                NEURON_TOPIC,
                neuron_devices(context, pods, rates).await,
            ));
        }
        if !devices.is_empty() {
            let allocations = reported(
                context,
                ALLOCATIONS_TOPIC,
                DeviceAllocations::fetch(&context.host).await,
            );
            for device in &mut devices {
                allocations.attribute(device);
            }
        }
        for driver in &volumes::DRIVERS {
            let Some(exporter) = DeviceExporter::find(driver.signature, pods) else {
                continue;
            };
            let mut found = volumes::VolumeScrape::new(driver);
            // A failure is not reported, because these drivers serve metrics only if that is
            // switched on.
            if exporter
                .scrape(|sample| found.add_sample(&sample, rates))
                .await
                .is_ok()
            {
                devices.extend(found.devices());
            }
        }
        devices.retain(|device| !device.values.is_empty());
        devices
    }

    /// Samples the GPUs between two reports, if the configuration asks for that. It never returns.
    pub async fn keep_sampling_gpus(&mut self, context: &AgentContext) {
        let Some(interval) = context.config.gpu_interval() else {
            return std::future::pending().await;
        };
        loop {
            tokio::time::sleep(interval).await;
            let pods = crate::kubernetes::pods(context);
            // The next report meets a failure too, and names it.
            for gpu in self.gpus(context, &pods).await.unwrap_or_default() {
                if let Some(samples) = bounded_entry(&mut self.gpu_samples, gpu.tags, Samples::new)
                {
                    for (name, value) in gpu.values {
                        samples.entry(name).or_default().push(value);
                    }
                }
            }
        }
    }

    /// Measures the GPUs. dcgm-exporter is preferred to NVML, because only it reports the tensor
    /// cores.
    async fn gpus(
        &mut self,
        context: &AgentContext,
        pods: &[Arc<LocalPod>],
    ) -> anyhow::Result<Vec<Device>> {
        let stated = context
            .config
            .joiner
            .metrics
            .exporters
            .dcgm
            .as_ref()
            .map(DeviceExporter::at);
        let mut scraped = Ok(Vec::new());
        if let Some(exporter) = stated.or_else(|| DeviceExporter::find(exporters::DCGM, pods)) {
            let mut page = gpu::DcgmScrape::default();
            scraped = exporter
                .scrape(|sample| page.add_sample(&sample))
                .await
                .map(|()| page.devices());
        }
        if scraped.as_ref().is_ok_and(|devices| !devices.is_empty())
            || !gpu::is_present(&context.host)
        {
            return scraped;
        }
        self.nvml
            .read(&context.host)
            .await
            .map_err(|error| match scraped {
                Ok(_) => error.context(
                    "this node has NVIDIA GPUs, no dcgm-exporter reports them, and NVML failed",
                ),
                Err(first) => error.context(format!("{first:#}; NVML failed too")),
            })
    }
}

async fn neuron_devices(
    context: &AgentContext,
    pods: &[Arc<LocalPod>],
    rates: &mut CounterHistory,
) -> anyhow::Result<Vec<Device>> {
    let stated = context
        .config
        .joiner
        .metrics
        .exporters
        .neuron
        .as_ref()
        .map(DeviceExporter::at);
    let Some(exporter) = stated.or_else(|| DeviceExporter::find(exporters::NEURON, pods)) else {
        anyhow::ensure!(
            !neuron::is_present(&context.host),
            "this node has Neuron devices, but runs no neuron-monitor"
        );
        return Ok(Vec::new());
    };
    let mut page = neuron::NeuronScrape::default();
    exporter
        .scrape(|sample| page.add_sample(&sample, rates))
        .await?;
    Ok(page.devices())
}

/// Opens or closes the problem `topic`, and returns an empty value in place of an error.
fn reported<T: Default>(context: &AgentContext, topic: &str, outcome: anyhow::Result<T>) -> T {
    match &outcome {
        Ok(_) => context.status.resolve_problem(topic),
        Err(error) => context
            .status
            .report_problem(topic, format_args!("{topic} are missing: {error:#}")),
    }
    outcome.unwrap_or_default()
}
