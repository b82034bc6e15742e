//! Measures Inferentia and Trainium devices through neuron-monitor.

use std::collections::BTreeMap;

use joiner_agent_base::exposition::Sample;
use joiner_agent_base::host::Host;

use super::{Device, MAX_DEVICES, bounded_entry};
use crate::insights::declarations::{NEURON_CORE, NEURON_DEVICE, NEURON_RUNTIME};
use crate::insights::linux::folders;
use crate::rates::CounterHistory;

const CORES: &str = "aws.amazon.com/neuroncore";
const DEVICES: [&str; 2] = ["aws.amazon.com/neuron", "aws.amazon.com/neurondevice"];
const MEMORY: &str = "neuroncore_memory_usage_";
const MEMORY_PARTS: [&str; 5] = [
    "constants",
    "model_code",
    "model_shared_scratchpad",
    "runtime_memory",
    "tensors",
];

pub fn is_present(host: &Host) -> bool {
    folders(&host.path("/sys/devices/virtual/neuron_device"))
        .next()
        .is_some()
}

/// Collects the samples of one scrape of neuron-monitor, by core, device and runtime.
#[derive(Default)]
pub struct NeuronScrape {
    device_count: usize,
    cores_per_device: usize,
    ultraserver: Option<String>,
    cores: BTreeMap<usize, Device>,
    devices: BTreeMap<usize, Device>,
    runtimes: BTreeMap<String, Device>,
}

fn idle_core() -> Device {
    let mut core = Device::new(&NEURON_CORE, []);
    core.add("neuroncore_utilization", 0.0);
    MEMORY_PARTS
        .iter()
        .chain(&["total"])
        .for_each(|part| core.add(&format!("{MEMORY}{part}"), 0.0));
    core
}

impl NeuronScrape {
    pub fn add_sample(&mut self, sample: &Sample, rates: &mut CounterHistory) {
        if self.ultraserver.is_none() {
            self.ultraserver = sample.label("ultraserver_id").map(str::to_owned);
        }
        self.read(sample, rates);
    }

    /// Adds a sample to its core, device or runtime. The values of runtimes that share a core are
    /// summed. Returns `None` for a sample that cannot be used.
    fn read(&mut self, sample: &Sample, rates: &mut CounterHistory) -> Option<()> {
        let index = |key| {
            sample
                .label(key)?
                .parse::<usize>()
                .ok()
                .filter(|index| *index < MAX_DEVICES)
        };
        let mut increase = || rates.increase((sample.name, &sample.labels), sample.value);
        let is = |key, value| sample.label(key) == Some(value);
        match sample.name {
            "neuron_hardware_info" | "neuron_hardware" => {
                self.device_count = index("neuron_device_count")?;
                self.cores_per_device = index("neuroncore_per_device_count")?;
            }
            "neuroncore_utilization_ratio" => {
                bounded_entry(&mut self.cores, index("neuroncore")?, idle_core)?
                    .add("neuroncore_utilization", sample.value * 100.0);
            }
            "hardware_ecc_events_total" => {
                let device =
                    bounded_entry(&mut self.devices, index("neuron_device_index")?, || {
                        Device::new(&NEURON_DEVICE, [])
                    })?;
                device.add("neurondevice_hw_ecc_events_total", increase()?);
            }
            "execution_errors_total" => self
                .runtime(sample)?
                .add("neuron_execution_errors_total", increase()?),
            "execution_latency_seconds" if is("percentile", "p50") => {
                self.runtime(sample)?
                    .add("neuron_execution_latency", sample.value);
            }
            "neuron_runtime_memory_used_bytes" if is("memory_location", "neuron_device") => {
                self.runtime(sample)?
                    .add("neurondevice_runtime_memory_used_bytes", sample.value);
            }
            name if name
                .strip_prefix(MEMORY)
                .is_some_and(|part| MEMORY_PARTS.contains(&part)) =>
            {
                let core = bounded_entry(&mut self.cores, index("neuroncore")?, idle_core)?;
                core.add(name, sample.value);
                core.add("neuroncore_memory_usage_total", sample.value);
            }
            _ => {}
        }
        Some(())
    }

    fn runtime(&mut self, sample: &Sample) -> Option<&mut Device> {
        let tag = sample.label("runtime_tag").unwrap_or_default();
        bounded_entry(&mut self.runtimes, tag.to_owned(), || {
            Device::new(&NEURON_RUNTIME, [("runtime_tag", tag.to_owned())])
        })
    }

    /// Returns every core, device and runtime. neuron-monitor leaves out the cores that no runtime
    /// uses, but users look for idle cores, so those are added with zeros.
    pub fn devices(mut self) -> Vec<Device> {
        let per_device = self.cores_per_device;
        for index in 0..(self.device_count * per_device).min(MAX_DEVICES) {
            self.cores.entry(index).or_insert_with(idle_core);
        }
        for (index, core) in &mut self.cores {
            core.tags.insert("NeuronCore", format!("core{index}"));
            core.resource_ids.push((CORES, index.to_string()));
            if let Some(device) = index.checked_div(per_device) {
                name_device(core, device);
            }
        }
        for (index, device) in &mut self.devices {
            name_device(device, *index);
            device.resource_ids.extend(
                (index * per_device..(index + 1) * per_device)
                    .map(|core| (CORES, core.to_string())),
            );
        }
        let mut all: Vec<_> = self
            .cores
            .into_values()
            .chain(self.devices.into_values())
            .chain(self.runtimes.into_values())
            .collect();
        for device in &mut all {
            device
                .tags
                .extend(self.ultraserver.clone().map(|id| ("UltraServer", id)));
        }
        all
    }
}

fn name_device(device: &mut Device, index: usize) {
    device.tags.insert("NeuronDevice", format!("device{index}"));
    device
        .resource_ids
        .extend(DEVICES.map(|resource| (resource, index.to_string())));
}
