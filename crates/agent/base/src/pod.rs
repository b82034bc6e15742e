//! What metrics and traces need to know of a pod on this node.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use crate::fields::{self, condition, items, quantity};

#[derive(Debug, Default, Deserialize)]
#[serde(from = "Value")]
pub struct LocalPod {
    pub namespace: String,
    pub name: String,
    /// The uid in the API server.
    pub uid: String,
    /// The uid in the names of its cgroups and log folders. For a static pod, that is the hash of its manifest.
    pub node_uid: String,
    pub ip: String,
    pub labels: BTreeMap<String, String>,
    /// The image of each container that has a status, by the container's name.
    pub images: BTreeMap<String, ContainerImage>,
    /// Its workload, such as a Deployment.
    pub owner: Option<Owner>,
    /// Its direct owner, such as a ReplicaSet.
    pub controller: Option<Owner>,
    pub phase: String,
    pub ready: bool,
    pub scheduled: bool,
    pub has_unknown_condition: bool,
    pub host_network: bool,
    /// Those under `prometheus.io/`, and others that are short.
    pub annotations: Vec<(Box<str>, Box<str>)>,
    pub containers: Vec<Container>,
    /// Pod-level resources, which take the place of the containers' sums.
    pub resources: Resources,
}

/// The image that a container runs, as the kubelet reports it.
#[derive(Debug)]
pub struct ContainerImage {
    pub image: String,
    /// The `imageID` without its scheme. It is empty until the image has been pulled.
    pub hash: String,
}

#[derive(Debug, PartialEq)]
pub struct Owner {
    pub kind: String,
    pub name: String,
}

#[derive(Debug, Default)]
pub struct Container {
    pub name: String,
    /// The two parts of `containerd://ID`.
    pub runtime: String,
    pub id: String,
    pub role: ContainerRole,
    pub resources: Resources,
    pub ports: Vec<Port>,
    pub restarts: u32,
    pub state: ContainerState,
    /// Of waiting or of termination.
    pub reason: String,
    /// Why the run before this one ended.
    pub last_reason: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ContainerRole {
    #[default]
    Main,
    /// An init container that keeps running.
    Sidecar,
    Init,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ContainerState {
    #[default]
    Unknown,
    Waiting,
    Running,
    Terminated,
}

#[derive(Debug)]
pub struct Port {
    pub name: String,
    pub number: u16,
    pub protocol: String,
}

/// In cores, bytes or devices.
#[derive(Debug, Default)]
pub struct Resources {
    pub requests: ResourceList,
    pub limits: ResourceList,
}

#[derive(Debug, Default)]
pub struct ResourceList(Vec<(Box<str>, f64)>);

impl ResourceList {
    pub fn read(amounts: &Value) -> Self {
        let amount = |value: &Value| value.as_f64().or_else(|| quantity(value.as_str()?));
        let entries = amounts.as_object().into_iter().flatten();
        Self(entries.filter_map(|(name, value)| Some((name.as_str().into(), amount(value)?))).collect())
    }

    pub fn get(&self, resource: &str) -> Option<f64> {
        self.0.iter().find(|(name, _)| **name == *resource).map(|(_, amount)| *amount)
    }
}

fn text(value: &Value) -> String {
    fields::text(value).to_owned()
}

impl Resources {
    fn read(resources: &Value) -> Self {
        Self { requests: ResourceList::read(&resources["requests"]), limits: ResourceList::read(&resources["limits"]) }
    }
}

impl Container {
    fn read(spec: &Value, statuses: &Value, role: ContainerRole) -> Self {
        let status = items(statuses).find(|status| status["name"] == spec["name"]).unwrap_or(&Value::Null);
        let states = [
            ("running", ContainerState::Running),
            ("waiting", ContainerState::Waiting),
            ("terminated", ContainerState::Terminated),
        ];
        let (key, state) = states.into_iter().find(|(key, _)| status["state"][key].is_object()).unwrap_or_default();
        let port = |port: &Value| {
            let number = port["containerPort"].as_u64()?.try_into().ok()?;
            let protocol = port["protocol"].as_str();
            Some(Port { name: text(&port["name"]), number, protocol: protocol.unwrap_or("TCP").to_owned() })
        };
        let (runtime, id) = fields::text(&status["containerID"]).split_once("://").unwrap_or_default();
        Self {
            name: text(&spec["name"]),
            runtime: runtime.to_owned(),
            id: id.to_owned(),
            role: if role == ContainerRole::Init && spec["restartPolicy"] == "Always" {
                ContainerRole::Sidecar
            } else {
                role
            },
            resources: Resources::read(&spec["resources"]),
            ports: items(&spec["ports"]).filter_map(port).collect(),
            restarts: status["restartCount"].as_u64().and_then(|count| count.try_into().ok()).unwrap_or(0),
            state,
            reason: text(&status["state"][key]["reason"]),
            last_reason: text(&status["lastState"]["terminated"]["reason"]),
        }
    }
}

fn images(pod_status: &Value) -> BTreeMap<String, ContainerImage> {
    let lists = ["containerStatuses", "initContainerStatuses", "ephemeralContainerStatuses"];
    let image = |status: &Value| {
        let hash = fields::text(&status["imageID"]).rsplit("://").next().unwrap_or_default().to_owned();
        (text(&status["name"]), ContainerImage { image: text(&status["image"]), hash })
    };
    lists.iter().flat_map(|list| items(&pod_status[list])).map(image).collect()
}

impl From<Value> for LocalPod {
    fn from(pod: Value) -> Self {
        Self::read(&pod)
    }
}

impl LocalPod {
    pub fn read(pod: &Value) -> Self {
        const SHORT: usize = 128;
        let metadata = &pod["metadata"];
        let spec = &pod["spec"];
        let status = &pod["status"];
        let conditions = ["Ready", "PodScheduled"].map(|kind| condition(pod, kind));
        let (kind, workload) = fields::workload(pod);
        let lists = [
            ("containers", "containerStatuses", ContainerRole::Main),
            ("initContainers", "initContainerStatuses", ContainerRole::Init),
        ];
        let containers = lists.into_iter().flat_map(|(list, statuses, role)| {
            items(&spec[list]).map(move |container| Container::read(container, &status[statuses], role))
        });
        let annotations = metadata["annotations"].as_object().into_iter().flatten().filter_map(|(key, value)| {
            let value = value.as_str().filter(|value| value.len() <= SHORT || key.starts_with("prometheus.io/"))?;
            Some((key.as_str().into(), value.into()))
        });
        Self {
            namespace: text(&metadata["namespace"]),
            name: text(&metadata["name"]),
            uid: text(&metadata["uid"]),
            ip: text(&status["podIP"]),
            labels: Deserialize::deserialize(&metadata["labels"]).unwrap_or_default(),
            images: images(status),
            node_uid: text(metadata["annotations"].get("kubernetes.io/config.mirror").unwrap_or(&metadata["uid"])),
            owner: (kind != "Pod").then(|| Owner { kind: kind.to_owned(), name: workload.to_owned() }),
            controller: fields::owner(pod)
                .map(|owner| Owner { kind: text(&owner["kind"]), name: text(&owner["name"]) }),
            phase: text(&status["phase"]),
            ready: conditions[0] == "True",
            scheduled: conditions[1] == "True",
            has_unknown_condition: conditions.contains(&"Unknown"),
            host_network: spec["hostNetwork"] == true,
            annotations: annotations.collect(),
            containers: containers.collect(),
            resources: Resources::read(&spec["resources"]),
        }
    }

    /// Its Deployment, DaemonSet, StatefulSet, Job or CronJob, or else the pod itself.
    pub fn workload(&self) -> &str {
        self.owner.as_ref().map_or(&self.name, |owner| &owner.name)
    }

    /// `PodName`, by the CloudWatch agent's rules. Unless names are `full`, Jobs and kube-proxy's pods are lumped.
    pub fn metric_name(&self, full: bool) -> &str {
        const KUBE_PROXY: &str = "kube-proxy";
        match self.owner.as_ref().map(|owner| (owner.kind.as_str(), owner.name.as_str())) {
            Some(("Job", name)) if !full => name.split(['.', '-']).next().unwrap_or(name),
            Some(("Deployment" | "Rollout" | "ReplicaSet" | "ReplicationController", name)) => name,
            Some(("DaemonSet" | "Job" | "CronJob", name)) => name,
            _ if !full && self.name.starts_with(KUBE_PROXY) => KUBE_PROXY,
            _ => &self.name,
        }
    }

    pub fn is_terminal(&self) -> bool {
        matches!(self.phase.as_str(), "Succeeded" | "Failed")
    }

    /// The containers that run for as long as the pod does.
    pub fn long_running_containers(&self) -> impl Iterator<Item = &Container> {
        self.containers.iter().filter(|container| container.role != ContainerRole::Init)
    }

    pub fn request(&self, resource: &str) -> Option<f64> {
        let stated = self.long_running_containers().filter_map(|container| container.resources.requests.get(resource));
        self.resources.requests.get(resource).or(stated.reduce(|a, b| a + b))
    }

    /// A pod has no limit if any of its containers has none.
    pub fn limit(&self, resource: &str) -> Option<f64> {
        let sum = || self.long_running_containers().map(|container| container.resources.limits.get(resource)).sum();
        self.resources.limits.get(resource).or_else(sum).filter(|limit| *limit > 0.0)
    }
}
