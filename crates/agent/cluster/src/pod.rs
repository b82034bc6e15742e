//! What is kept of a pod: under a kilobyte, since replicas share all that comes from their template.

use std::mem::swap;
use std::net::IpAddr;
use std::sync::Arc;

use joiner_agent_base::lookup::Workload;
use joiner_k8s_client::json::{self, condition_status, items, text, unix_seconds};
use joiner_k8s_client::pod::{self, ContainerState};
use serde_json::Value;

use crate::container_id::Digest;
use crate::interner::{Interner, Name};

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Template {
    pub workload: Workload,
    pub owner: Owner,
    pub priority_class: Name,
    pub qos_class: Name,
    pub host_network: bool,
    /// The ports that lead from the node's address to this pod.
    pub host_ports: Box<[u16]>,
    pub containers: Box<[Container]>,
    /// Volumes' names, with their claims'.
    pub claims: Box<[(Name, Name)]>,
}

/// Empty for a pod without one.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Owner {
    pub kind: Name,
    pub name: Name,
    pub is_controller: bool,
}

/// Resources' names, with their quantities as written.
pub type Amounts = Box<[(Name, Name)]>;

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Container {
    pub name: Name,
    pub init: bool,
    pub image: Name,
    pub requests: Amounts,
    pub limits: Amounts,
}

/// The part of a container's status that replicas tend to have in common.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct State {
    pub name: Name,
    pub init: bool,
    pub image: Name,
    pub image_id: Name,
    /// Its ID without the digest.
    id_start: Name,
    pub ready: bool,
    pub stage: Option<ContainerState>,
    pub reason: Name,
    /// The reason and exit code of the run before.
    pub last_end: Option<(Name, i64)>,
}

pub struct Run {
    pub state: Arc<State>,
    digest: Digest,
    pub restarts: u32,
}

impl Run {
    pub fn id(&self) -> String {
        self.digest.after(&self.state.id_start)
    }
}

/// The part of a pod's status that many have in common.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Standing {
    pub phase: Name,
    pub reason: Name,
    pub ready: Name,
    pub scheduled: Name,
    /// Its `PodName` in Container Insights, while it is Pending and no node reports it.
    pub unscheduled_name: Option<Name>,
}

pub struct Pod {
    pub uid: Box<str>,
    pub template: Arc<Template>,
    pub node: Name,
    pub host_ip: Name,
    pub ips: Box<[IpAddr]>,
    pub standing: Arc<Standing>,
    pub created: Option<i64>,
    pub started: Option<i64>,
    pub completed: Option<i64>,
    pub deleted: Option<i64>,
    pub runs: Box<[Run]>,
}

#[derive(Default)]
pub struct Shared {
    pub names: Interner<str>,
    templates: Interner<Template>,
    states: Interner<State>,
    standings: Interner<Standing>,
}

impl Shared {
    pub fn name(&mut self, value: &Value) -> Name {
        self.names.get(text(value))
    }

    pub fn sweep(&mut self) {
        self.templates.sweep();
        self.states.sweep();
        self.standings.sweep();
        self.names.sweep();
    }

    pub fn pod(&mut self, pod: &Value) -> Pod {
        let metadata = &pod["metadata"];
        let status = &pod["status"];
        let ends =
            items(&status["containerStatuses"]).map(|own| unix_seconds(&own["state"]["terminated"]["finishedAt"]));
        let unscheduled = pod::node_name(pod).is_empty() && status["phase"] == "Pending";
        let standing = Standing {
            phase: self.name(&status["phase"]),
            reason: self.name(&status["reason"]),
            ready: self.names.get(condition_status(pod, "Ready")),
            scheduled: self.names.get(condition_status(pod, "PodScheduled")),
            unscheduled_name: unscheduled
                .then(|| self.names.get(joiner_agent_base::pod::LocalPod::read(pod).metric_name(true))),
        };
        Pod {
            uid: text(&metadata["uid"]).into(),
            template: self.template(pod),
            node: self.name(&pod["spec"]["nodeName"]),
            host_ip: self.name(&status["hostIP"]),
            ips: items(&status["podIPs"]).filter_map(|entry| text(&entry["ip"]).parse().ok()).collect(),
            standing: self.standings.get(standing),
            created: unix_seconds(&metadata["creationTimestamp"]),
            started: unix_seconds(&status["startTime"]),
            completed: ends.max().flatten(),
            deleted: unix_seconds(&metadata["deletionTimestamp"]),
            runs: pod::container_statuses(pod).map(|(status, init)| self.run(status, init)).collect(),
        }
    }

    fn template(&mut self, pod: &Value) -> Arc<Template> {
        let spec = &pod["spec"];
        let owner = json::owner(pod).unwrap_or(&Value::Null);
        let (kind, name) = pod::workload(pod);

        let ports = pod::containers(pod).flat_map(|(container, _)| items(&container["ports"]));
        let claims = items(&spec["volumes"]).filter(|volume| volume["persistentVolumeClaim"].is_object());
        let template = Template {
            workload: Workload {
                name: name.into(),
                namespace: text(&pod["metadata"]["namespace"]).into(),
                kind: kind.into(),
            },
            owner: Owner {
                kind: self.name(&owner["kind"]),
                name: self.name(&owner["name"]),
                is_controller: owner["controller"] == true,
            },
            priority_class: self.name(&spec["priorityClassName"]),
            qos_class: self.name(&pod["status"]["qosClass"]),
            host_network: spec["hostNetwork"] == true,
            host_ports: ports.filter_map(|port| port["hostPort"].as_u64()?.try_into().ok()).collect(),
            containers: pod::containers(pod).map(|(container, init)| self.container(container, init)).collect(),
            claims: claims
                .map(|volume| (self.name(&volume["name"]), self.name(&volume["persistentVolumeClaim"]["claimName"])))
                .collect(),
        };
        self.templates.get(template)
    }

    fn container(&mut self, container: &Value, init: bool) -> Container {
        let [requests, limits] = ["requests", "limits"].map(|side| {
            let amounts = json::entries(&container["resources"][side]);
            amounts.map(|(resource, amount)| (self.names.get(resource.as_str()), self.name(amount))).collect()
        });
        Container { name: self.name(&container["name"]), init, image: self.name(&container["image"]), requests, limits }
    }

    fn run(&mut self, status: &Value, init: bool) -> Run {
        let stage = ContainerState::read(status);
        let last = &status["lastState"]["terminated"];
        let (id_start, digest) = Digest::split(text(&status["containerID"]));
        let state = State {
            name: self.name(&status["name"]),
            init,
            image: self.name(&status["image"]),
            image_id: self.name(&status["imageID"]),
            id_start: self.names.get(id_start),
            ready: status["ready"] == true,
            stage: stage.map(|(stage, _)| stage),
            reason: self.name(stage.map_or(&Value::Null, |(_, details)| &details["reason"])),
            last_end: last["exitCode"].as_i64().map(|code| (self.name(&last["reason"]), code)),
        };
        let restarts = json::count(&status["restartCount"]);
        Run { state: self.states.get(state), digest, restarts }
    }
}

impl Pod {
    /// Keeps its allocations where it can: new ones would land among those of a listing's pages, and pin them.
    pub fn update(&mut self, mut new: Self) {
        if self.uid == new.uid && self.ips == new.ips && self.runs.len() == new.runs.len() {
            self.runs.swap_with_slice(&mut new.runs);
            swap(&mut self.runs, &mut new.runs);
            swap(&mut self.uid, &mut new.uid);
            swap(&mut self.ips, &mut new.ips);
        }
        *self = new;
    }

    pub fn is_in(&self, phase: &str) -> bool {
        *self.standing.phase == *phase
    }

    /// Each address that leads here, with a port where the address is the node's. A finished pod has given them back.
    pub fn addresses(&self) -> Vec<(IpAddr, Option<u16>)> {
        if pod::is_terminal(&self.standing.phase) {
            return Vec::new();
        }
        let Template { host_network, host_ports, .. } = &*self.template;
        let no_ips: &[IpAddr] = &[];
        let own_ips = if *host_network { no_ips } else { &self.ips };
        let node_ips = if *host_network { &self.ips } else { no_ips };
        let own = own_ips.iter().map(|ip| (*ip, None));
        let of_the_node = node_ips.iter().copied().chain(self.host_ip.parse());
        own.chain(of_the_node.flat_map(|ip| host_ports.iter().map(move |port| (ip, Some(*port))))).collect()
    }
}
