//! What the cluster agent keeps of a pod. It takes under a kilobyte, since replicas share all that
//! comes from their template.

use std::mem::swap;
use std::net::IpAddr;
use std::sync::Arc;

use joiner_agent_base::lookup::Workload;
use joiner_agent_base::pod::LocalPod;
use joiner_k8s_client::json::{self, condition_status, items, text, unix_seconds};
use joiner_k8s_client::pod::{self, ContainerState};
use serde_json::Value;

use crate::container_id::ContainerIdDigest;
use crate::interner::{InternedStr, Interner};

/// The fields that the replicas of a workload have in common.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct PodTemplate {
    pub workload: Workload,
    pub owner: OwnerReference,
    pub priority_class: InternedStr,
    pub qos_class: InternedStr,
    pub host_network: bool,
    /// The ports that lead from the node's address to this pod.
    pub host_ports: Box<[u16]>,
    pub containers: Box<[ContainerSpec]>,
    /// The name of each volume that has a PersistentVolumeClaim, with the name of the claim.
    pub claims: Box<[(InternedStr, InternedStr)]>,
}

/// A pod's direct owner. The names are empty if the pod has none.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct OwnerReference {
    pub kind: InternedStr,
    pub name: InternedStr,
    pub is_controller: bool,
}

/// The names of resources, with their quantities as written.
pub type Quantities = Box<[(InternedStr, InternedStr)]>;

/// What is kept of a container's spec.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct ContainerSpec {
    pub name: InternedStr,
    pub init: bool,
    pub image: InternedStr,
    pub requests: Quantities,
    pub limits: Quantities,
}

/// The part of a container's status that replicas tend to have in common.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct SharedContainerStatus {
    pub name: InternedStr,
    pub init: bool,
    pub image: InternedStr,
    pub image_id: InternedStr,
    /// The container's ID without its digest.
    id_start: InternedStr,
    pub ready: bool,
    pub current: Option<ContainerState>,
    pub reason: InternedStr,
    /// The reason and the exit code with which the container last terminated.
    pub last_termination: Option<(InternedStr, i64)>,
}

/// The status of one container of one pod.
pub struct ContainerStatus {
    pub shared: Arc<SharedContainerStatus>,
    digest: ContainerIdDigest,
    pub restarts: u32,
}

impl ContainerStatus {
    pub fn id(&self) -> String {
        self.digest.after(&self.shared.id_start)
    }
}

/// The part of a pod's status that many pods have in common.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct SharedPodStatus {
    pub phase: InternedStr,
    pub reason: InternedStr,
    pub ready: InternedStr,
    pub scheduled: InternedStr,
    /// The pod's `PodName` in Container Insights. It is set only while the pod is Pending and no
    /// node reports it.
    pub unscheduled_name: Option<InternedStr>,
}

/// One pod of the cluster. Times are in seconds since 1970.
pub struct CompactPod {
    pub uid: Box<str>,
    pub template: Arc<PodTemplate>,
    pub node: InternedStr,
    pub host_ip: InternedStr,
    pub ips: Box<[IpAddr]>,
    pub status: Arc<SharedPodStatus>,
    pub created: Option<i64>,
    pub started: Option<i64>,
    pub completed: Option<i64>,
    pub deleted: Option<i64>,
    pub containers: Box<[ContainerStatus]>,
}

/// Reads objects into records whose common parts are shared.
#[derive(Default)]
pub struct Interners {
    pub names: Interner<str>,
    templates: Interner<PodTemplate>,
    states: Interner<SharedContainerStatus>,
    pod_statuses: Interner<SharedPodStatus>,
}

impl Interners {
    pub fn name(&mut self, value: &Value) -> InternedStr {
        self.names.get(text(value))
    }

    pub fn sweep(&mut self) {
        self.templates.sweep();
        self.states.sweep();
        self.pod_statuses.sweep();
        self.names.sweep();
    }

    pub fn pod(&mut self, pod: &Value) -> CompactPod {
        let metadata = &pod["metadata"];
        let status = &pod["status"];
        let ends = items(&status["containerStatuses"])
            .map(|own| unix_seconds(&own["state"]["terminated"]["finishedAt"]));
        let unscheduled = pod::node_name(pod).is_empty() && status["phase"] == "Pending";
        let shared_status = SharedPodStatus {
            phase: self.name(&status["phase"]),
            reason: self.name(&status["reason"]),
            ready: self.names.get(condition_status(pod, "Ready")),
            scheduled: self.names.get(condition_status(pod, "PodScheduled")),
            unscheduled_name: if unscheduled {
                Some(self.names.get(LocalPod::read(pod).metric_name(true)))
            } else {
                None
            },
        };
        CompactPod {
            uid: text(&metadata["uid"]).into(),
            template: self.template(pod),
            node: self.name(&pod["spec"]["nodeName"]),
            host_ip: self.name(&status["hostIP"]),
            ips: items(&status["podIPs"])
                .filter_map(|entry| text(&entry["ip"]).parse().ok())
                .collect(),
            status: self.pod_statuses.get(shared_status),
            created: unix_seconds(&metadata["creationTimestamp"]),
            started: unix_seconds(&status["startTime"]),
            completed: ends.max().flatten(),
            deleted: unix_seconds(&metadata["deletionTimestamp"]),
            containers: pod::container_statuses(pod)
                .map(|(status, init)| self.container_status(status, init))
                .collect(),
        }
    }

    fn template(&mut self, pod: &Value) -> Arc<PodTemplate> {
        let spec = &pod["spec"];
        let owner = json::owner(pod).unwrap_or(&Value::Null);
        let (kind, name) = pod::workload(pod);

        let ports = pod::containers(pod).flat_map(|(container, _)| items(&container["ports"]));
        let claims =
            items(&spec["volumes"]).filter(|volume| volume["persistentVolumeClaim"].is_object());
        let template = PodTemplate {
            workload: Workload {
                name: name.into(),
                namespace: text(&pod["metadata"]["namespace"]).into(),
                kind: kind.into(),
            },
            owner: OwnerReference {
                kind: self.name(&owner["kind"]),
                name: self.name(&owner["name"]),
                is_controller: owner["controller"] == true,
            },
            priority_class: self.name(&spec["priorityClassName"]),
            qos_class: self.name(&pod["status"]["qosClass"]),
            host_network: spec["hostNetwork"] == true,
            host_ports: ports
                .filter_map(|port| port["hostPort"].as_u64()?.try_into().ok())
                .collect(),
            containers: pod::containers(pod)
                .map(|(container, init)| self.container(container, init))
                .collect(),
            claims: claims
                .map(|volume| {
                    (
                        self.name(&volume["name"]),
                        self.name(&volume["persistentVolumeClaim"]["claimName"]),
                    )
                })
                .collect(),
        };
        self.templates.get(template)
    }

    fn container(&mut self, container: &Value, init: bool) -> ContainerSpec {
        let [requests, limits] = ["requests", "limits"].map(|side| {
            let amounts = json::entries(&container["resources"][side]);
            amounts
                .map(|(resource, amount)| (self.names.get(resource.as_str()), self.name(amount)))
                .collect()
        });
        ContainerSpec {
            name: self.name(&container["name"]),
            init,
            image: self.name(&container["image"]),
            requests,
            limits,
        }
    }

    fn container_status(&mut self, status: &Value, init: bool) -> ContainerStatus {
        let current = ContainerState::read(status);
        let last = &status["lastState"]["terminated"];
        let (id_start, digest) = ContainerIdDigest::split(text(&status["containerID"]));
        let state = SharedContainerStatus {
            name: self.name(&status["name"]),
            init,
            image: self.name(&status["image"]),
            image_id: self.name(&status["imageID"]),
            id_start: self.names.get(id_start),
            ready: status["ready"] == true,
            current: current.map(|(current, _)| current),
            reason: self.name(current.map_or(&Value::Null, |(_, details)| &details["reason"])),
            last_termination: last["exitCode"]
                .as_i64()
                .map(|code| (self.name(&last["reason"]), code)),
        };
        let restarts = json::count(&status["restartCount"]);
        ContainerStatus {
            shared: self.states.get(state),
            digest,
            restarts,
        }
    }
}

impl CompactPod {
    /// Replaces the record, and keeps its old allocations where it can. New ones would lie among
    /// the short-lived pages of a relist, and keep that memory from being returned.
    pub fn update(&mut self, mut new: Self) {
        if self.uid == new.uid
            && self.ips == new.ips
            && self.containers.len() == new.containers.len()
        {
            self.containers.swap_with_slice(&mut new.containers);
            swap(&mut self.containers, &mut new.containers);
            swap(&mut self.uid, &mut new.uid);
            swap(&mut self.ips, &mut new.ips);
        }
        *self = new;
    }

    pub fn is_in(&self, phase: &str) -> bool {
        *self.status.phase == *phase
    }

    /// Returns each address that leads to this pod, with a port if the address is the node's. A pod
    /// that has ended has none.
    pub fn addresses(&self) -> Vec<(IpAddr, Option<u16>)> {
        if pod::is_terminal(&self.status.phase) {
            return Vec::new();
        }
        let PodTemplate {
            host_network,
            host_ports,
            ..
        } = &*self.template;
        let no_ips: &[IpAddr] = &[];
        let own_ips = if *host_network { no_ips } else { &self.ips };
        let node_ips = if *host_network { &self.ips } else { no_ips };
        let own = own_ips.iter().map(|ip| (*ip, None));
        let of_the_node = node_ips.iter().copied().chain(self.host_ip.parse());
        own.chain(of_the_node.flat_map(|ip| host_ports.iter().map(move |port| (ip, Some(*port)))))
            .collect()
    }
}
