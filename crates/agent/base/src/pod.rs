//! What logs, metrics and traces need to know of a pod on this node.

use std::collections::BTreeMap;

use joiner_k8s_client::json::{self, condition_status, items, text};
use joiner_k8s_client::pod::{self, ContainerState};
use serde::Deserialize;
use serde_json::Value;

/// A pod on this node, reduced to the fields that the agent uses.
#[derive(Debug, Default, Deserialize)]
#[serde(from = "Value")]
pub struct LocalPod {
    pub namespace: String,
    pub name: String,
    /// The uid in the API server.
    pub uid: String,
    /// The uid in the names of its cgroups and log folders. For a static pod, that is the hash of
    /// its manifest.
    pub node_uid: String,
    pub ip: String,
    pub labels: BTreeMap<String, String>,
    /// The image of each container that has a status, by the container's name.
    pub images: BTreeMap<String, ContainerImage>,
    /// The pod's workload, such as a Deployment.
    pub owner: Option<Owner>,
    /// The pod's direct owner, such as a ReplicaSet.
    pub controller: Option<Owner>,
    pub phase: String,
    pub ready: bool,
    pub scheduled: bool,
    pub has_unknown_condition: bool,
    pub host_network: bool,
    pub priority: i64,
    /// The pod is being deleted through the API.
    pub deleting: bool,
    /// How long the pod may take to stop.
    pub grace_seconds: Option<u64>,
    pub annotations: Vec<(Box<str>, Box<str>)>,
    pub containers: Vec<Container>,
    /// Pod-level resources, which replace the sums of the containers' resources.
    pub resources: ResourceRequirements,
}

/// The image that a container runs, as the kubelet reports it.
#[derive(Debug)]
pub struct ContainerImage {
    pub image: String,
    /// The `imageID` without its scheme. It is empty until the image has been pulled.
    pub hash: String,
}

/// The kind and name of an object that owns a pod.
#[derive(Debug, PartialEq)]
pub struct Owner {
    pub kind: String,
    pub name: String,
}

/// One container of a [`LocalPod`], with its spec and its status together.
#[derive(Debug, Default)]
pub struct Container {
    pub name: String,
    /// `runtime` and `id` are the two parts of `containerd://ID`.
    pub runtime: String,
    pub id: String,
    pub role: ContainerRole,
    pub resources: ResourceRequirements,
    pub ports: Vec<Port>,
    pub restarts: u32,
    /// This is `None` until the kubelet has reported one.
    pub state: Option<ContainerState>,
    /// Why the container is waiting or has terminated.
    pub reason: String,
    /// Why the run before this one ended.
    pub last_reason: String,
}

/// Whether a container is an ordinary one, a sidecar or an init container.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ContainerRole {
    #[default]
    Main,
    /// An init container that keeps running.
    Sidecar,
    Init,
}

/// A port that a container declares.
#[derive(Debug)]
pub struct Port {
    pub name: String,
    pub number: u16,
    pub protocol: String,
}

/// The requests and limits of a container or a pod.
#[derive(Debug, Default)]
pub struct ResourceRequirements {
    pub requests: ResourceList,
    pub limits: ResourceList,
}

/// Amounts by the name of their resource, in cores, bytes or devices.
#[derive(Debug, Default)]
pub struct ResourceList(Vec<(Box<str>, f64)>);

impl ResourceList {
    pub fn read(amounts: &Value) -> Self {
        Self(
            json::entries(amounts)
                .filter_map(|(name, value)| Some((name.as_str().into(), json::amount(value)?)))
                .collect(),
        )
    }

    pub fn get(&self, resource: &str) -> Option<f64> {
        self.0
            .iter()
            .find(|(name, _)| **name == *resource)
            .map(|(_, amount)| *amount)
    }
}

fn owned_text(value: &Value) -> String {
    text(value).to_owned()
}

impl ResourceRequirements {
    fn read(resources: &Value) -> Self {
        Self {
            requests: ResourceList::read(&resources["requests"]),
            limits: ResourceList::read(&resources["limits"]),
        }
    }
}

impl Container {
    fn read(pod: &Value, spec: &Value, init: bool) -> Self {
        let status = pod::container_status(pod, text(&spec["name"]), init).unwrap_or(&Value::Null);
        let state = ContainerState::read(status);
        let role = match init {
            false => ContainerRole::Main,
            true if pod::is_sidecar(spec) => ContainerRole::Sidecar,
            true => ContainerRole::Init,
        };
        let port = |port: &Value| {
            let number = port["containerPort"].as_u64()?.try_into().ok()?;
            let protocol = port["protocol"].as_str();
            Some(Port {
                name: owned_text(&port["name"]),
                number,
                protocol: protocol.unwrap_or("TCP").to_owned(),
            })
        };
        let (runtime, id) = text(&status["containerID"])
            .split_once("://")
            .unwrap_or_default();
        Self {
            name: owned_text(&spec["name"]),
            runtime: runtime.to_owned(),
            id: id.to_owned(),
            role,
            resources: ResourceRequirements::read(&spec["resources"]),
            ports: items(&spec["ports"]).filter_map(port).collect(),
            restarts: json::count(&status["restartCount"]),
            state: state.map(|(state, _)| state),
            reason: state.map_or_else(String::new, |(_, details)| owned_text(&details["reason"])),
            last_reason: owned_text(&status["lastState"]["terminated"]["reason"]),
        }
    }
}

fn images(pod_status: &Value) -> BTreeMap<String, ContainerImage> {
    let lists = [
        "containerStatuses",
        "initContainerStatuses",
        "ephemeralContainerStatuses",
    ];
    let image = |status: &Value| {
        let hash = text(&status["imageID"])
            .rsplit("://")
            .next()
            .unwrap_or_default()
            .to_owned();
        (
            owned_text(&status["name"]),
            ContainerImage {
                image: owned_text(&status["image"]),
                hash,
            },
        )
    };
    lists
        .iter()
        .flat_map(|list| items(&pod_status[list]))
        .map(image)
        .collect()
}

impl From<Value> for LocalPod {
    fn from(pod: Value) -> Self {
        Self::read(&pod)
    }
}

impl LocalPod {
    pub fn read(pod: &Value) -> Self {
        let metadata = &pod["metadata"];
        let spec = &pod["spec"];
        let status = &pod["status"];
        let conditions = ["Ready", "PodScheduled"].map(|kind| condition_status(pod, kind));
        let (kind, workload) = pod::workload(pod);
        let containers =
            pod::containers(pod).map(|(container, init)| Container::read(pod, container, init));
        let annotations = json::entries(&metadata["annotations"])
            .filter_map(|(key, value)| Some((key.as_str().into(), value.as_str()?.into())));
        Self {
            namespace: owned_text(&metadata["namespace"]),
            name: owned_text(&metadata["name"]),
            uid: owned_text(&metadata["uid"]),
            ip: owned_text(&status["podIP"]),
            labels: Deserialize::deserialize(&metadata["labels"]).unwrap_or_default(),
            images: images(status),
            node_uid: pod::static_uid(pod).unwrap_or(json::uid(pod)).to_owned(),
            owner: if kind == "Pod" {
                None
            } else {
                Some(Owner {
                    kind: kind.to_owned(),
                    name: workload.to_owned(),
                })
            },
            controller: json::owner(pod).map(|owner| Owner {
                kind: owned_text(&owner["kind"]),
                name: owned_text(&owner["name"]),
            }),
            phase: owned_text(&status["phase"]),
            ready: conditions[0] == "True",
            scheduled: conditions[1] == "True",
            has_unknown_condition: conditions.contains(&"Unknown"),
            host_network: spec["hostNetwork"] == true,
            priority: spec["priority"].as_i64().unwrap_or_default(),
            deleting: json::is_deleting(pod),
            grace_seconds: spec["terminationGracePeriodSeconds"].as_u64(),
            annotations: annotations.collect(),
            containers: containers.collect(),
            resources: ResourceRequirements::read(&spec["resources"]),
        }
    }

    /// Returns the name of the pod's Deployment, DaemonSet, StatefulSet, Job or CronJob, or else
    /// its own.
    pub fn workload(&self) -> &str {
        self.owner.as_ref().map_or(&self.name, |owner| &owner.name)
    }

    /// Returns the `PodName` dimension, by the CloudWatch agent's rules. Unless names are `full`,
    /// Jobs that share a first word share a name, and so do kube-proxy's pods.
    pub fn metric_name(&self, full: bool) -> &str {
        const KUBE_PROXY: &str = "kube-proxy";
        match self
            .owner
            .as_ref()
            .map(|owner| (owner.kind.as_str(), owner.name.as_str()))
        {
            Some(("Job", name)) if !full => name.split(['.', '-']).next().unwrap_or(name),
            Some(("Deployment" | "Rollout" | "ReplicaSet" | "ReplicationController", name)) => name,
            Some(("DaemonSet" | "Job" | "CronJob", name)) => name,
            _ if !full && self.name.starts_with(KUBE_PROXY) => KUBE_PROXY,
            _ => &self.name,
        }
    }

    pub fn is_terminal(&self) -> bool {
        pod::is_terminal(&self.phase)
    }

    /// Iterates over the containers that run for as long as the pod does.
    pub fn long_running_containers(&self) -> impl Iterator<Item = &Container> {
        self.containers
            .iter()
            .filter(|container| container.role != ContainerRole::Init)
    }

    pub fn request(&self, resource: &str) -> Option<f64> {
        let stated = self
            .long_running_containers()
            .filter_map(|container| container.resources.requests.get(resource));
        self.resources
            .requests
            .get(resource)
            .or(stated.reduce(|a, b| a + b))
    }

    /// A pod has no limit if any of its containers has none.
    pub fn limit(&self, resource: &str) -> Option<f64> {
        let sum = || {
            self.long_running_containers()
                .map(|container| container.resources.limits.get(resource))
                .sum()
        };
        self.resources
            .limits
            .get(resource)
            .or_else(sum)
            .filter(|limit| *limit > 0.0)
    }
}
