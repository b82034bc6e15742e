//! From what was measured, and what Kubernetes says, to the records of Container Insights.

use std::sync::Arc;

use joiner_agent_base::config::InsightsConfig;
use joiner_agent_base::emf::{EmfFormat, EmfRecord};
use joiner_agent_base::host::Host;
use joiner_agent_base::pod::{Container, LocalPod, ResourceList};
use joiner_k8s_client::json::text;
use joiner_k8s_client::pod::ContainerState;
use serde_json::{Value, json};

use super::catalog::Level;
use super::states;
use super::usage::{Part, Usage, Values, percent, sum};
use crate::devices::Device;
use crate::rates::Rates;
use crate::surroundings::Services;

/// Each resource, the value that is its use, and how many of the metric's units make one of Kubernetes'.
const RESOURCES: [(&str, &str, f64); 2] = [("cpu", "cpu_usage_total", 1000.0), ("memory", "memory_working_set", 1.0)];
const NEURON_CORES: &str = "aws.amazon.com/neuroncore";
const NEURON_DEVICES: [&str; 2] = ["aws.amazon.com/neuron", "aws.amazon.com/neurondevice"];
const ACCELERATORS: [(&str, &str); 3] =
    [("gpu", "nvidia.com/gpu"), ("neuroncore", NEURON_CORES), ("efa", "vpc.amazonaws.com/efa")];

/// A node at one moment.
pub struct Report<'a> {
    pub host: &'a Host,
    pub settings: &'a InsightsConfig,
    /// The Node object, or null.
    pub node: &'a Value,
    pub pods: &'a [Arc<LocalPod>],
    pub services: &'a Services,
    pub usage: &'a Usage,
    pub millis: i64,
}

/// A record whose numbers are named after its level.
struct Draft {
    record: EmfRecord,
    level: Level,
}

impl Draft {
    fn put(&mut self, name: &str, value: impl Into<Option<f64>>) {
        if let Some(value) = value.into() {
            self.record.number(&self.level.metric(name), value);
        }
    }

    fn put_all(&mut self, prefix: &str, values: &Values) {
        values.iter().for_each(|(name, value)| self.put(&format!("{prefix}{name}"), *value));
    }
}

fn share(part: Option<f64>, whole: Option<f64>) -> Option<f64> {
    Some(percent(part?, whole?))
}

impl Report<'_> {
    pub fn node_records(&self, has_pods: bool) -> Vec<EmfRecord> {
        let mut draft = self.draft(Level::Node, "", None, None);
        self.put_usage(&mut draft, self.usage);
        for (resource, ..) in RESOURCES {
            draft.put(&format!("{resource}_limit"), self.capacity(resource));
        }
        if has_pods {
            self.put_reservations(&mut draft);
        }
        if self.settings.enhanced_container_insights {
            draft.put_all("", &states::of_node(self.node));
        }
        let mut records = vec![self.finish(draft)];
        self.add_parts(&mut records, self.usage, |kind| self.draft(Level::Node, kind, None, None));
        records
    }

    fn put_reservations(&self, draft: &mut Draft) {
        let pods = || self.pods.iter().map(|pod| &**pod).filter(|pod| !pod.is_terminal());
        let running = || pods().filter(|pod| pod.phase == "Running");
        let containers = pods()
            .flat_map(LocalPod::long_running_containers)
            .filter(|container| container.state == Some(ContainerState::Running));
        draft.put("number_of_running_pods", running().count() as f64);
        draft.put("number_of_running_containers", containers.count() as f64);
        for (resource, _, scale) in RESOURCES {
            let requested = pods().filter_map(|pod| pod.request(resource)).map(|amount| whole(amount * scale)).sum();
            draft.put(&format!("{resource}_request"), Some(requested));
            draft.put(&format!("{resource}_reserved_capacity"), share(Some(requested), self.capacity(resource)));
        }
        for (name, resource, limit) in self.accelerators() {
            let requested: f64 = pods().map(|pod| self.devices_of(pod, resource)).sum();
            draft.put(&format!("{name}_limit"), limit);
            draft.put(&format!("{name}_request"), requested);
            draft.put(&format!("{name}_usage_total"), running().map(|pod| self.devices_of(pod, resource)).sum::<f64>());
            draft.put(&format!("{name}_reserved_capacity"), percent(requested, limit));
            draft.put(&format!("{name}_unreserved_capacity"), percent((limit - requested).max(0.0), limit));
            draft.put(&format!("{name}_available_capacity"), (limit - requested).max(0.0));
        }
    }

    /// The pod's, its interfaces' and its containers'. `counts` remembers restarts from one report to the next.
    pub fn pod_records(&self, pod: &LocalPod, counts: &mut Rates) -> Vec<EmfRecord> {
        let nothing = Usage::default();
        let usage = self.usage.children.get(&pod.node_uid).unwrap_or(&nothing);
        let restarts =
            |container: &Container| counts.increase((&pod.node_uid, &container.name), container.restarts.into());
        let restarts: Vec<_> = pod.containers.iter().map(restarts).collect();
        let mut draft = self.draft(Level::Pod, "", Some(pod), None);
        draft.record.text("pod_status", &pod.phase);
        draft.put("number_of_container_restarts", restarts.iter().copied().sum::<Option<f64>>());
        draft.put_all("", &states::counts(pod));
        if self.settings.enhanced_container_insights {
            draft.put_all("", &states::of_pod(pod, &restarts));
        }
        if !pod.is_terminal() {
            self.put_usage(&mut draft, usage);
            self.put_pod_resources(&mut draft, pod, usage);
        }
        let mut records = vec![self.finish(draft)];
        self.add_parts(&mut records, usage, |kind| self.draft(Level::Pod, kind, Some(pod), None));
        for (container, restarts) in pod.containers.iter().zip(restarts) {
            let Some(usage) = usage.children.get(&container.name) else { continue };
            let draft = |kind: &str| self.draft(Level::Container, kind, Some(pod), Some(container));
            records.push(self.container_record(draft(""), container, usage, restarts));
            self.add_parts(&mut records, usage, draft);
        }
        records
    }

    fn put_pod_resources(&self, draft: &mut Draft, pod: &LocalPod, usage: &Usage) {
        for (resource, used, scale) in RESOURCES {
            let capacity = self.capacity(resource);
            // A pod can have no more than its node.
            let scaled = |amount: f64| whole(amount * scale).min(capacity.unwrap_or(f64::INFINITY));
            let request = pod.request(resource).filter(|amount| *amount > 0.0);
            let limit = pod.limit(resource);
            let request = request.map(scaled);
            let limit = limit.map(scaled);
            let used = usage.values.get(used).copied();
            draft.put(&format!("{resource}_request"), request);
            draft.put(&format!("{resource}_reserved_capacity"), share(request, capacity));
            draft.put(&format!("{resource}_limit"), limit);
            draft.put(&format!("{resource}_utilization_over_pod_limit"), share(used, limit));
        }
        for (name, resource, capacity) in self.accelerators() {
            let devices = self.devices_of(pod, resource);
            if devices > 0.0 {
                draft.put(&format!("{name}_request"), devices);
                draft.put(&format!("{name}_limit"), devices);
                draft.put(&format!("{name}_usage_total"), if pod.phase == "Running" { devices } else { 0.0 });
                draft.put(&format!("{name}_reserved_capacity"), percent(devices, capacity));
            }
        }
    }

    fn container_record(
        &self,
        mut draft: Draft,
        container: &Container,
        usage: &Usage,
        restarts: Option<f64>,
    ) -> EmfRecord {
        self.put_usage(&mut draft, usage);
        for (resource, used, scale) in RESOURCES {
            let amount = |amounts: &ResourceList| amounts.get(resource).map(|amount| whole(amount * scale));
            let limit = amount(&container.resources.limits);
            let used = usage.values.get(used).copied();
            draft.put(&format!("{resource}_request"), amount(&container.resources.requests));
            draft.put(&format!("{resource}_limit"), limit);
            draft.put(&format!("{resource}_utilization_over_container_limit"), share(used, limit));
        }
        (draft.record.text("container_status", &format!("{:?}", container.state)))
            .text("container_status_reason", &container.reason)
            .text("container_last_termination_reason", &container.last_reason)
            .number("number_of_container_restarts", restarts.unwrap_or(f64::NAN));
        self.finish(draft)
    }

    /// One for the node, and one for each pod and container that holds the device.
    pub fn device_records(&self, device: &Device) -> Vec<EmfRecord> {
        let mut drafts = vec![self.draft(Level::Node, device.family.name, None, None)];
        let mut counted = Vec::new();
        for holder in &device.holders {
            let is_it = |pod: &&Arc<LocalPod>| pod.namespace == holder.namespace && pod.name == holder.pod;
            let Some(pod) = self.pods.iter().find(is_it).filter(|pod| !pod.is_terminal()) else { continue };
            if !counted.contains(&&pod.uid) {
                counted.push(&pod.uid);
                drafts.push(self.draft(Level::Pod, device.family.name, Some(pod), None));
            }
            if let Some(container) = pod.containers.iter().find(|container| container.name == holder.container) {
                drafts.push(self.draft(Level::Container, device.family.name, Some(pod), Some(container)));
            }
        }
        let finish = |mut draft: Draft| {
            device.values.iter().for_each(|(name, value)| draft.put(name, *value));
            for (key, value) in &device.tags {
                draft.record.text(key, value);
            }
            if !self.settings.disable_metric_extraction {
                device.family.declare(&mut draft.record, draft.level);
            }
            draft.record
        };
        drafts.into_iter().map(finish).collect()
    }

    fn put_usage(&self, draft: &mut Draft, usage: &Usage) {
        draft.put_all("", &usage.values);
        draft.put_all("", &sum(usage.interfaces.iter().map(|interface| &interface.values)));
        for (resource, used, _) in RESOURCES {
            draft.put(
                &format!("{resource}_utilization"),
                share(usage.values.get(used).copied(), self.capacity(resource)),
            );
        }
    }

    fn add_parts(&self, records: &mut Vec<EmfRecord>, usage: &Usage, start: impl Fn(&str) -> Draft) {
        let kinds = [
            ("Net", "interface", "interface_", &usage.interfaces),
            ("DiskIO", "device", "", &usage.disks),
            ("FS", "device", "", &usage.filesystems),
        ];
        for (kind, key, prefix, parts) in kinds {
            for Part { name, values } in parts.iter().filter(|part| !part.values.is_empty()) {
                let mut draft = start(kind);
                draft.record.text(key, name).text("fstype", if kind == "FS" { "vfs" } else { "" });
                draft.put_all(prefix, values);
                records.push(self.finish(draft));
            }
        }
    }

    /// In the metric's unit. Windows has it from the Node alone.
    fn capacity(&self, resource: &str) -> Option<f64> {
        let (.., scale) = RESOURCES.into_iter().find(|(name, ..)| *name == resource)?;
        let measured = self.usage.values.get(format!("{resource}_limit").as_str()).copied();
        measured.or_else(|| Some(self.advertised(resource)? * scale))
    }

    fn advertised(&self, resource: &str) -> Option<f64> {
        ResourceList::read(&self.node["status"]["capacity"]).get(resource).filter(|amount| *amount > 0.0)
    }

    /// The name, resource and capacity of each kind that the node has.
    fn accelerators(&self) -> impl Iterator<Item = (&str, &str, f64)> {
        let kinds = ACCELERATORS.into_iter().filter(|_| self.settings.has_accelerators());
        kinds.filter_map(|(name, resource)| Some((name, resource, self.advertised(resource)?)))
    }

    /// A pod may ask for whole Neuron devices, which are counted in cores.
    fn devices_of(&self, pod: &LocalPod, resource: &str) -> f64 {
        let amount = |resource| {
            pod.long_running_containers().filter_map(|one| one.resources.limits.get(resource)).fold(0.0, |a, b| a + b)
        };
        let in_cores = |device| Some(amount(device) * self.advertised(NEURON_CORES)? / self.advertised(device)?);
        amount(resource)
            + NEURON_DEVICES.into_iter().filter(|_| resource == NEURON_CORES).filter_map(in_cores).sum::<f64>()
    }

    fn draft(&self, level: Level, kind: &str, pod: Option<&LocalPod>, container: Option<&Container>) -> Draft {
        let host = self.host;
        let mut record = EmfRecord::new(EmfFormat::Insights, "ContainerInsights", self.millis);
        let provider =
            text(&self.node["spec"]["providerID"]).strip_prefix("aws:///").and_then(|id| id.rsplit('/').next());
        (record.text("Type", &format!("{}{kind}", level.name())).text("ClusterName", &host.cluster))
            .text("NodeName", &host.node)
            .text("InstanceId", host.instance.id.as_deref().or(provider).unwrap_or(&host.node))
            .text("InstanceType", text(&self.node["metadata"]["labels"]["node.kubernetes.io/instance-type"]))
            .text("OperatingSystem", if host.windows { "windows" } else { "" })
            .json("Sources", json!([if host.windows { "kubelet" } else { "/proc" }, "pod", "calculated"]));
        let mut about = json!({"host": host.node});
        if let Some(pod) = pod {
            self.name_pod(&mut record, &mut about, pod);
        }
        if let Some(container) = container {
            record.text("ContainerName", &container.name);
            about["container_name"] = json!(container.name);
            about[if container.runtime.is_empty() { "containerd" } else { &container.runtime }] =
                json!({"container_id": container.id});
        }
        record.json("kubernetes", about);
        Draft { record, level }
    }

    fn name_pod(&self, record: &mut EmfRecord, about: &mut Value, pod: &LocalPod) {
        let settings = self.settings;
        let service = self.services.of(pod).first().filter(|_| settings.tag_service.unwrap_or(true));
        (record.text("Namespace", &pod.namespace).text("PodName", pod.metric_name(settings.keeps_full_names())))
            .text("FullPodName", if settings.enhanced_container_insights { &pod.name } else { "" })
            .text("Service", service.map_or("", String::as_str));
        let owners = pod.owner.as_ref().map(|owner| json!([{"owner_kind": owner.kind, "owner_name": owner.name}]));
        for (key, value) in [
            ("namespace_name", Some(json!(pod.namespace))),
            ("pod_name", Some(json!(pod.name))),
            ("pod_id", Some(json!(pod.node_uid))),
            ("labels", (!pod.labels.is_empty()).then(|| json!(pod.labels))),
            ("pod_owners", owners),
            ("service_name", service.map(|service| json!(service))),
        ] {
            if let Some(value) = value {
                about[key] = value;
            }
        }
    }

    fn finish(&self, Draft { mut record, level }: Draft) -> EmfRecord {
        if !self.settings.disable_metric_extraction {
            level.declare(&mut record, self.settings.enhanced_container_insights);
        }
        record
    }
}

/// Kubernetes' amounts are whole millicores and bytes, which floats can miss by a hair.
fn whole(amount: f64) -> f64 {
    amount.round()
}
