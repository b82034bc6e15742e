//! Reads the kubelet's `/stats/summary`. On Windows it supplies every measurement, and on Linux the
//! containers' file systems.

use jiff::Timestamp;
use serde::Deserialize;

use super::usage::{DeviceUsage, FilesystemSize, Measurements, ResourceUsage, UsageMeter, sum};
use crate::rates::CounterHistory;

/// The fields that are needed of the kubelet's answer.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct StatsSummary {
    node: Stats,
    pods: Option<Vec<Stats>>,
}

/// The statistics of the node, a pod or a container.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Stats {
    name: String,
    pod_ref: PodReference,
    start_time: Option<String>,
    cpu: CpuStats,
    memory: MemoryStats,
    network: NetworkStats,
    #[serde(alias = "rootfs")]
    fs: FsStats,
    containers: Option<Vec<Stats>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PodReference {
    uid: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct CpuStats {
    time: Option<Timestamp>,
    usage_core_nano_seconds: Option<f64>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct MemoryStats {
    time: Option<Timestamp>,
    usage_bytes: Option<f64>,
    working_set_bytes: Option<f64>,
    rss_bytes: Option<f64>,
    page_faults: Option<f64>,
    major_page_faults: Option<f64>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NetworkStats {
    time: Option<Timestamp>,
    interfaces: Option<Vec<InterfaceStats>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct InterfaceStats {
    name: String,
    rx_bytes: Option<f64>,
    rx_errors: Option<f64>,
    tx_bytes: Option<f64>,
    tx_errors: Option<f64>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct FsStats {
    capacity_bytes: Option<f64>,
    used_bytes: Option<f64>,
    available_bytes: Option<f64>,
    inodes: Option<f64>,
    inodes_free: Option<f64>,
}

/// Converts a sample's time. Rates use the kubelet's own times, because its samples may be many
/// seconds old.
fn seconds(time: Option<Timestamp>) -> f64 {
    time.map_or(f64::NAN, |time| time.as_millisecond() as f64 / 1e3)
}

impl Stats {
    fn values(&self, owner: &str, rates: &mut CounterHistory) -> Measurements {
        let identity = (owner, &self.name, &self.start_time);
        let mut meter = UsageMeter::new(rates, identity, seconds(self.cpu.time));
        meter.counter(
            "cpu_usage_total",
            self.cpu.usage_core_nano_seconds.map(|nanos| nanos / 1e6),
        );
        let mut values = meter.values;
        let memory = &self.memory;
        let mut meter = UsageMeter::new(rates, identity, seconds(memory.time));
        meter.gauge("memory_usage", memory.usage_bytes);
        meter.gauge("memory_working_set", memory.working_set_bytes);
        meter.gauge("memory_rss", memory.rss_bytes);
        meter.counter("memory_pgfault", memory.page_faults);
        meter.counter("memory_pgmajfault", memory.major_page_faults);
        meter.add(
            "memory_failures_total",
            ["memory_pgfault", "memory_pgmajfault"],
        );
        values.append(&mut meter.values);
        values
    }

    fn interfaces(&self, owner: &str, rates: &mut CounterHistory) -> Vec<DeviceUsage> {
        let interface = |interface: &InterfaceStats| {
            let mut meter =
                UsageMeter::new(rates, (owner, &interface.name), seconds(self.network.time));
            meter.counter("network_rx_bytes", interface.rx_bytes);
            meter.counter("network_rx_errors", interface.rx_errors);
            meter.counter("network_tx_bytes", interface.tx_bytes);
            meter.counter("network_tx_errors", interface.tx_errors);
            meter.add(
                "network_total_bytes",
                ["network_rx_bytes", "network_tx_bytes"],
            );
            meter.into_device(&interface.name)
        };
        self.network
            .interfaces
            .iter()
            .flatten()
            .map(interface)
            .collect()
    }

    fn filesystem(&self) -> Option<DeviceUsage> {
        let FsStats {
            capacity_bytes,
            used_bytes,
            available_bytes,
            inodes,
            inodes_free,
        } = self.fs;
        let capacity = capacity_bytes?;
        let used = used_bytes?;
        let available = available_bytes?;
        Some(
            FilesystemSize {
                capacity,
                used,
                available,
                inodes: inodes.zip(inodes_free),
            }
            .into_device(""),
        )
    }

    fn usage(&self, owner: &str, rates: &mut CounterHistory) -> ResourceUsage {
        let values = self.values(owner, rates);
        let interfaces = self.interfaces(owner, rates);
        ResourceUsage {
            values,
            interfaces,
            filesystems: self.filesystem().into_iter().collect(),
            ..Default::default()
        }
    }
}

impl StatsSummary {
    /// Returns the usage of the node and its pods. A pod's usage is the sum of its containers'
    /// rates, because the pod's own counters fall when a container ends.
    pub fn usage(&self, rates: &mut CounterHistory) -> ResourceUsage {
        let mut node = self.node.usage("node", rates);
        for pod in self.pods.iter().flatten() {
            let uid = &pod.pod_ref.uid;
            let mut usage = ResourceUsage {
                interfaces: pod.interfaces(uid, rates),
                ..Default::default()
            };
            let containers = pod.containers.iter().flatten();
            usage.children = containers
                .map(|container| (container.name.clone(), container.usage(uid, rates)))
                .collect();
            usage.values = sum(usage.children.values().map(|container| &container.values));
            node.children.insert(uid.clone(), usage);
        }
        node
    }

    /// Adds the containers' file systems, which cgroups do not show, and the node's if none could
    /// be measured.
    pub fn add_filesystems(&self, node: &mut ResourceUsage) {
        if node.filesystems.is_empty() {
            node.filesystems.extend(self.node.filesystem());
        }
        for pod in self.pods.iter().flatten() {
            let Some(usage) = node.children.get_mut(&pod.pod_ref.uid) else {
                continue;
            };
            for container in pod.containers.iter().flatten() {
                if let Some(usage) = usage.children.get_mut(&container.name) {
                    let on_disk = |layer| DeviceUsage {
                        name: node.container_device.clone(),
                        ..layer
                    };
                    usage
                        .filesystems
                        .extend(container.filesystem().map(on_disk));
                }
            }
        }
    }
}
