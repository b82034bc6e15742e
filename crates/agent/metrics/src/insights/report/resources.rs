//! Adds what pods request and limit to the records, measured against the node's capacity.

use joiner_agent_base::pod::{LocalPod, ResourceList};
use joiner_k8s_client::pod::ContainerState;

use super::builder::RecordBuilder;
use super::{InsightsReport, RESOURCES, share, whole};
use crate::insights::usage::{ResourceUsage, percent};

const NEURON_CORES: &str = "aws.amazon.com/neuroncore";
const NEURON_DEVICES: [&str; 2] = ["aws.amazon.com/neuron", "aws.amazon.com/neurondevice"];
const ACCELERATORS: [(&str, &str); 3] = [
    ("gpu", "nvidia.com/gpu"),
    ("neuroncore", NEURON_CORES),
    ("efa", "vpc.amazonaws.com/efa"),
];

impl InsightsReport<'_> {
    pub(super) fn put_reservations(&self, builder: &mut RecordBuilder) {
        let pods = || {
            self.pods
                .iter()
                .map(|pod| &**pod)
                .filter(|pod| !pod.is_terminal())
        };
        let running = || pods().filter(|pod| pod.phase == "Running");
        let containers = pods()
            .flat_map(LocalPod::long_running_containers)
            .filter(|container| container.state == Some(ContainerState::Running));
        builder.put("number_of_running_pods", running().count() as f64);
        builder.put("number_of_running_containers", containers.count() as f64);
        for (resource, _, scale) in RESOURCES {
            let requested = pods()
                .filter_map(|pod| pod.request(resource))
                .map(|amount| whole(amount * scale))
                .sum();
            builder.put(&format!("{resource}_request"), Some(requested));
            builder.put(
                &format!("{resource}_reserved_capacity"),
                share(Some(requested), self.capacity(resource)),
            );
        }
        for (name, resource, limit) in self.accelerators() {
            let requested: f64 = pods().map(|pod| self.devices_of(pod, resource)).sum();
            builder.put(&format!("{name}_limit"), limit);
            builder.put(&format!("{name}_request"), requested);
            builder.put(
                &format!("{name}_usage_total"),
                running()
                    .map(|pod| self.devices_of(pod, resource))
                    .sum::<f64>(),
            );
            builder.put(
                &format!("{name}_reserved_capacity"),
                percent(requested, limit),
            );
            builder.put(
                &format!("{name}_unreserved_capacity"),
                percent((limit - requested).max(0.0), limit),
            );
            builder.put(
                &format!("{name}_available_capacity"),
                (limit - requested).max(0.0),
            );
        }
    }

    pub(super) fn put_pod_resources(
        &self,
        builder: &mut RecordBuilder,
        pod: &LocalPod,
        usage: &ResourceUsage,
    ) {
        for (resource, used, scale) in RESOURCES {
            let capacity = self.capacity(resource);
            // A pod cannot use more than its node has, so its requests and limits are capped at
            // that.
            let scaled = |amount: f64| whole(amount * scale).min(capacity.unwrap_or(f64::INFINITY));
            let request = pod.request(resource).filter(|amount| *amount > 0.0);
            let limit = pod.limit(resource);
            let request = request.map(scaled);
            let limit = limit.map(scaled);
            let used = usage.values.get(used).copied();
            builder.put(&format!("{resource}_request"), request);
            builder.put(
                &format!("{resource}_reserved_capacity"),
                share(request, capacity),
            );
            builder.put(&format!("{resource}_limit"), limit);
            builder.put(
                &format!("{resource}_utilization_over_pod_limit"),
                share(used, limit),
            );
        }
        for (name, resource, capacity) in self.accelerators() {
            let devices = self.devices_of(pod, resource);
            if devices > 0.0 {
                builder.put(&format!("{name}_request"), devices);
                builder.put(&format!("{name}_limit"), devices);
                builder.put(
                    &format!("{name}_usage_total"),
                    if pod.phase == "Running" { devices } else { 0.0 },
                );
                builder.put(
                    &format!("{name}_reserved_capacity"),
                    percent(devices, capacity),
                );
            }
        }
    }

    /// Returns the node's capacity in the metric's unit. On Windows it is not measured, and comes
    /// from the Node.
    pub(super) fn capacity(&self, resource: &str) -> Option<f64> {
        let (.., scale) = RESOURCES.into_iter().find(|(name, ..)| *name == resource)?;
        let measured = self
            .usage
            .values
            .get(format!("{resource}_limit").as_str())
            .copied();
        measured.or_else(|| Some(self.advertised(resource)? * scale))
    }

    /// Returns a resource's amount in the Node's `status.capacity`.
    fn advertised(&self, resource: &str) -> Option<f64> {
        ResourceList::read(&self.node["status"]["capacity"])
            .get(resource)
            .filter(|amount| *amount > 0.0)
    }

    /// Returns the metric prefix, resource name and capacity of each kind of accelerator that the
    /// node has.
    fn accelerators(&self) -> impl Iterator<Item = (&str, &str, f64)> {
        let kinds: &[_] = if self.settings.has_accelerators() {
            &ACCELERATORS
        } else {
            &[]
        };
        kinds
            .iter()
            .filter_map(|&(name, resource)| Some((name, resource, self.advertised(resource)?)))
    }

    /// Returns how many devices of a resource the pod has. Whole Neuron devices are counted as
    /// their cores.
    fn devices_of(&self, pod: &LocalPod, resource: &str) -> f64 {
        let amount = |resource| {
            pod.long_running_containers()
                .filter_map(|one| one.resources.limits.get(resource))
                .fold(0.0, |a, b| a + b)
        };
        let in_cores = |device| {
            Some(amount(device) * self.advertised(NEURON_CORES)? / self.advertised(device)?)
        };
        if resource != NEURON_CORES {
            return amount(resource);
        }
        amount(resource) + NEURON_DEVICES.into_iter().filter_map(in_cores).sum::<f64>()
    }
}
