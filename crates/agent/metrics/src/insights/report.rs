//! Builds the records of Container Insights from the measurements and from Kubernetes' objects.

mod builder;
mod resources;

use std::sync::Arc;

use joiner_agent_base::config::InsightsConfig;
use joiner_agent_base::emf::EmfRecord;
use joiner_agent_base::host::Host;
use joiner_agent_base::pod::{Container, LocalPod, ResourceList};
use joiner_k8s_client::pod::ContainerState;
use serde_json::Value;

use self::builder::RecordBuilder;
use super::declarations::MetricLevel;
use super::devices::Device;
use super::states;
use super::usage::{DeviceUsage, ResourceUsage, percent, sum};
use crate::kubernetes::PodServices;
use crate::rates::CounterHistory;

/// Each entry has a resource, the metric of its usage, and the factor from Kubernetes' unit to the
/// metric's.
const RESOURCES: [(&str, &str, f64); 2] = [
    ("cpu", "cpu_usage_total", 1000.0),
    ("memory", "memory_working_set", 1.0),
];

/// All that is known of a node at one time, from which its records are built.
pub struct InsightsReport<'a> {
    pub host: &'a Host,
    pub settings: &'a InsightsConfig,
    /// The Node object, or null if it has not been read.
    pub node: &'a Value,
    pub pods: &'a [Arc<LocalPod>],
    pub services: &'a PodServices,
    pub usage: &'a ResourceUsage,
    pub millis: i64,
}

/// Returns the value of a record's `container_status`.
fn state_name(state: Option<ContainerState>) -> &'static str {
    match state {
        None => "Unknown",
        Some(ContainerState::Waiting) => "Waiting",
        Some(ContainerState::Running) => "Running",
        Some(ContainerState::Terminated) => "Terminated",
    }
}

fn share(part: Option<f64>, whole: Option<f64>) -> Option<f64> {
    Some(percent(part?, whole?))
}

impl InsightsReport<'_> {
    /// Returns the records of the node, its interfaces, disks and file systems. Without `has_pods`,
    /// the pods are not known, so the values that depend on them are left out.
    pub fn node_records(&self, has_pods: bool) -> Vec<EmfRecord> {
        let mut builder = self.start_record(MetricLevel::Node, "", None, None);
        self.put_usage(&mut builder, self.usage);
        for (resource, ..) in RESOURCES {
            builder.put(&format!("{resource}_limit"), self.capacity(resource));
        }
        if has_pods {
            self.put_reservations(&mut builder);
        }
        if self.settings.enhanced_container_insights {
            builder.put_all("", &states::of_node(self.node));
        }
        let mut records = vec![self.finish(builder)];
        self.add_device_usage(&mut records, self.usage, |kind| {
            self.start_record(MetricLevel::Node, kind, None, None)
        });
        records
    }

    /// Returns the records of a pod, its interfaces and its containers. `counts` remembers the
    /// restart counts from one report to the next.
    pub fn pod_records(&self, pod: &LocalPod, counts: &mut CounterHistory) -> Vec<EmfRecord> {
        let nothing = ResourceUsage::default();
        let usage = self.usage.children.get(&pod.node_uid).unwrap_or(&nothing);
        let restarts = |container: &Container| {
            counts.increase((&pod.node_uid, &container.name), container.restarts.into())
        };
        let restarts: Vec<_> = pod.containers.iter().map(restarts).collect();
        let mut builder = self.start_record(MetricLevel::Pod, "", Some(pod), None);
        builder.record.text("pod_status", &pod.phase);
        builder.put(
            "number_of_container_restarts",
            restarts.iter().copied().sum::<Option<f64>>(),
        );
        builder.put_all("", &states::counts(pod));
        if self.settings.enhanced_container_insights {
            builder.put_all("", &states::of_pod(pod));
        }
        if !pod.is_terminal() {
            self.put_usage(&mut builder, usage);
            self.put_pod_resources(&mut builder, pod, usage);
        }
        let mut records = vec![self.finish(builder)];
        self.add_device_usage(&mut records, usage, |kind| {
            self.start_record(MetricLevel::Pod, kind, Some(pod), None)
        });
        for (container, restarts) in pod.containers.iter().zip(restarts) {
            let Some(usage) = usage.children.get(&container.name) else {
                continue;
            };
            let builder = |kind: &str| {
                self.start_record(MetricLevel::Container, kind, Some(pod), Some(container))
            };
            records.push(self.container_record(builder(""), container, usage, restarts));
            self.add_device_usage(&mut records, usage, builder);
        }
        records
    }

    fn container_record(
        &self,
        mut builder: RecordBuilder,
        container: &Container,
        usage: &ResourceUsage,
        restarts: Option<f64>,
    ) -> EmfRecord {
        self.put_usage(&mut builder, usage);
        for (resource, used, scale) in RESOURCES {
            let amount =
                |amounts: &ResourceList| amounts.get(resource).map(|amount| whole(amount * scale));
            let limit = amount(&container.resources.limits);
            let used = usage.values.get(used).copied();
            builder.put(
                &format!("{resource}_request"),
                amount(&container.resources.requests),
            );
            builder.put(&format!("{resource}_limit"), limit);
            builder.put(
                &format!("{resource}_utilization_over_container_limit"),
                share(used, limit),
            );
        }
        (builder
            .record
            .text("container_status", state_name(container.state)))
        .text("container_status_reason", &container.reason)
        .text("container_last_termination_reason", &container.last_reason)
        .number("number_of_container_restarts", restarts.unwrap_or(f64::NAN));
        self.finish(builder)
    }

    /// Returns a device's records: one for the node, and one for each pod and container that it is
    /// allocated to.
    pub fn device_records(&self, device: &Device) -> Vec<EmfRecord> {
        let mut builders = vec![self.start_record(MetricLevel::Node, device.kind.name, None, None)];
        let mut counted = Vec::new();
        for assigned in &device.containers {
            let is_it = |pod: &&Arc<LocalPod>| {
                pod.namespace == assigned.namespace && pod.name == assigned.pod
            };
            let Some(pod) = self
                .pods
                .iter()
                .find(is_it)
                .filter(|pod| !pod.is_terminal())
            else {
                continue;
            };
            if !counted.contains(&&pod.uid) {
                counted.push(&pod.uid);
                builders.push(self.start_record(
                    MetricLevel::Pod,
                    device.kind.name,
                    Some(pod),
                    None,
                ));
            }
            if let Some(container) = pod
                .containers
                .iter()
                .find(|container| container.name == assigned.container)
            {
                builders.push(self.start_record(
                    MetricLevel::Container,
                    device.kind.name,
                    Some(pod),
                    Some(container),
                ));
            }
        }
        let finish = |mut builder: RecordBuilder| {
            for (name, value) in &device.values {
                let metric = builder.level.metric(name);
                builder.record.number(&metric, device.reading(name, *value));
            }
            for (key, value) in &device.tags {
                builder.record.text(key, value);
            }
            if !self.settings.disable_metric_extraction {
                device.kind.declare(&mut builder.record, builder.level);
            }
            builder.record
        };
        builders.into_iter().map(finish).collect()
    }

    fn put_usage(&self, builder: &mut RecordBuilder, usage: &ResourceUsage) {
        builder.put_all("", &usage.values);
        builder.put_all(
            "",
            &sum(usage.interfaces.iter().map(|interface| &interface.values)),
        );
        for (resource, used, _) in RESOURCES {
            builder.put(
                &format!("{resource}_utilization"),
                share(usage.values.get(used).copied(), self.capacity(resource)),
            );
        }
    }

    /// Adds a record for each network interface, disk and file system in `usage`.
    fn add_device_usage(
        &self,
        records: &mut Vec<EmfRecord>,
        usage: &ResourceUsage,
        start: impl Fn(&str) -> RecordBuilder,
    ) {
        let kinds = [
            ("Net", "interface", "interface_", &usage.interfaces),
            ("DiskIO", "device", "", &usage.disks),
            ("FS", "device", "", &usage.filesystems),
        ];
        for (kind, key, prefix, parts) in kinds {
            for DeviceUsage { name, values } in parts.iter().filter(|part| !part.values.is_empty())
            {
                let mut builder = start(kind);
                builder
                    .record
                    .text(key, name)
                    .text("fstype", if kind == "FS" { "vfs" } else { "" });
                builder.put_all(prefix, values);
                records.push(self.finish(builder));
            }
        }
    }
}

/// Rounds an amount. Kubernetes counts whole millicores and bytes, which a float may miss slightly.
fn whole(amount: f64) -> f64 {
    amount.round()
}
