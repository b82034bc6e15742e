//! Measures NVIDIA GPUs, through dcgm-exporter or through the driver's management library, NVML.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use joiner_agent_base::exposition::Sample;
use joiner_agent_base::host::Host;
use nvml_wrapper::Nvml;
use nvml_wrapper::enum_wrappers::device::TemperatureSensor;
use tokio::task::JoinHandle;

use super::pod_resources::ContainerRef;
use super::{Device, bounded_entry};
use crate::insights::declarations::GPU;
use crate::insights::linux::folders;
use crate::insights::usage::percent;

const RESOURCE: &str = "nvidia.com/gpu";
const MIB: f64 = 1_048_576.0;
const LIBRARY: &str = "libnvidia-ml.so.1";
const LIBRARY_FOLDERS: [&str; 4] = [
    "/usr/lib64",
    "/usr/lib/x86_64-linux-gnu",
    "/usr/lib/aarch64-linux-gnu",
    "/run/nvidia/driver/usr/lib64",
];
const TIMEOUT: Duration = Duration::from_secs(15);

/// Says whether the node has an NVIDIA GPU. The PCI bus shows one even before its driver is loaded.
pub fn is_present(host: &Host) -> bool {
    let bus = host.path("/sys/bus/pci/devices");
    let starts = |device: &str, file, start| {
        std::fs::read_to_string(bus.join(device).join(file))
            .is_ok_and(|text| text.starts_with(start))
    };
    folders(&bus)
        .any(|device| starts(&device, "vendor", "0x10de") && starts(&device, "class", "0x03"))
}

fn new_device(name: &str, uuid: &str, index: &str) -> Device {
    let mut device = Device::new(
        &GPU,
        [("GpuDevice", name.to_owned()), ("UUID", uuid.to_owned())],
    );
    // The device plugin allocates GPUs by UUID or by index, depending on its configuration.
    device.resource_ids = vec![(RESOURCE, uuid.to_owned()), (RESOURCE, index.to_owned())];
    device
}

/// Collects the samples of one scrape of dcgm-exporter, by device and Multi-Instance GPU (MIG)
/// instance.
#[derive(Default)]
pub struct DcgmScrape(BTreeMap<(String, String), Device>);

impl DcgmScrape {
    pub fn add_sample(&mut self, sample: &Sample) {
        let (name, scale) = match sample.name {
            "DCGM_FI_DEV_GPU_UTIL" => ("gpu_utilization", 1.0),
            "DCGM_FI_DEV_FB_USED_PERCENT" => ("gpu_memory_utilization", 100.0),
            "DCGM_FI_DEV_FB_USED" => ("gpu_memory_used", MIB),
            "DCGM_FI_DEV_FB_FREE" => ("gpu_memory_free", MIB),
            "DCGM_FI_DEV_FB_RESERVED" => ("gpu_memory_reserved", MIB),
            "DCGM_FI_DEV_FB_TOTAL" => ("gpu_memory_total", MIB),
            "DCGM_FI_DEV_GPU_TEMP" => ("gpu_temperature", 1.0),
            "DCGM_FI_DEV_POWER_USAGE" => ("gpu_power_draw", 1.0),
            // The CloudWatch agent calls this a percentage, but leaves it as a ratio.
            "DCGM_FI_PROF_PIPE_TENSOR_ACTIVE" => ("gpu_tensor_core_utilization", 1.0),
            _ => return,
        };
        let label = |key| sample.label(key).unwrap_or_default();
        let key = (label("device").to_owned(), label("GPU_I_ID").to_owned());
        let Some(device) = bounded_entry(&mut self.0, key, || {
            new_device(label("device"), label("UUID"), label("gpu"))
        }) else {
            return;
        };
        // A shared GPU's samples are repeated for each of its pods.
        device.values.insert(name.to_owned(), sample.value * scale);
        if !label("pod").is_empty() && device.containers.len() < super::MAX_DEVICES {
            let [namespace, pod, container] =
                ["namespace", "pod", "container"].map(|key| label(key).to_owned());
            device.containers.insert(ContainerRef {
                namespace,
                pod,
                container,
            });
        }
    }

    pub fn devices(self) -> Vec<Device> {
        self.0.into_values().map(complete).collect()
    }
}

/// Derives the total memory and its utilization, which NVIDIA's default counters lack.
fn complete(mut device: Device) -> Device {
    let values = &mut device.values;
    let free = values.remove("gpu_memory_free");
    let reserved = values.remove("gpu_memory_reserved").unwrap_or(0.0);
    let Some(used) = values.get("gpu_memory_used").copied() else {
        return device;
    };
    if let Some(total) = values
        .get("gpu_memory_total")
        .copied()
        .or(free.map(|free| free + used + reserved))
    {
        values.insert("gpu_memory_total".to_owned(), total);
        values
            .entry("gpu_memory_utilization".to_owned())
            .or_insert(percent(used, total));
    }
    device
}

/// Reads GPUs through NVML. The library is opened anew for each sample, so that the agent never
/// blocks a GPU reset or a driver upgrade.
#[derive(Default)]
pub struct NvmlReader {
    /// The call that is under way. A call into a hung driver never returns, so no second one is
    /// started beside it.
    reading: Option<JoinHandle<anyhow::Result<Vec<Device>>>>,
}

impl NvmlReader {
    pub async fn read(&mut self, host: &Host) -> anyhow::Result<Vec<Device>> {
        let on_node = LIBRARY_FOLDERS
            .iter()
            .map(|folder| host.path(folder).join(LIBRARY))
            .find(|path| path.exists());
        let reading = self.reading.get_or_insert_with(|| {
            tokio::task::spawn_blocking(move || read_all(on_node.unwrap_or_else(|| LIBRARY.into())))
        });
        let outcome = tokio::time::timeout(TIMEOUT, reading)
            .await
            .context("the driver does not answer")?;
        self.reading = None;
        outcome?
    }
}

fn read_all(library: PathBuf) -> anyhow::Result<Vec<Device>> {
    let nvml = Nvml::builder().lib_path(library.as_os_str()).init()?;
    // One GPU that has fallen off the bus does not hide the others.
    Ok((0..nvml.device_count()?)
        .filter_map(|index| read_one(&nvml, index).ok())
        .collect())
}

fn read_one(nvml: &Nvml, index: u32) -> anyhow::Result<Device> {
    let gpu = nvml.device_by_index(index)?;
    #[cfg(target_os = "linux")]
    let minor = gpu.minor_number().unwrap_or(index);
    #[cfg(not(target_os = "linux"))]
    let minor = index;
    let mut device = new_device(&format!("nvidia{minor}"), &gpu.uuid()?, &index.to_string());
    let memory = gpu.memory_info().ok();
    for (name, value) in [
        (
            "gpu_utilization",
            gpu.utilization_rates().ok().map(|rates| rates.gpu.into()),
        ),
        (
            "gpu_memory_used",
            memory.as_ref().map(|memory| memory.used as f64),
        ),
        (
            "gpu_memory_total",
            memory.as_ref().map(|memory| memory.total as f64),
        ),
        (
            "gpu_temperature",
            gpu.temperature(TemperatureSensor::Gpu).ok().map(f64::from),
        ),
        (
            "gpu_power_draw",
            gpu.power_usage()
                .ok()
                .map(|milliwatts| f64::from(milliwatts) / 1e3),
        ),
    ] {
        device
            .values
            .extend(value.map(|value| (name.to_owned(), value)));
    }
    Ok(complete(device))
}
