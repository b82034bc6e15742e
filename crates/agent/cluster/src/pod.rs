//! What is kept of a pod: under a kilobyte, since replicas share all that comes from their template.

use std::mem::swap;
use std::net::IpAddr;
use std::sync::Arc;

use joiner_agent_base::fields::{self, condition, items, seconds, text};
use joiner_agent_base::lookup::Workload;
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

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Stage {
    Waiting,
    Running,
    Terminated,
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
    pub stage: Option<Stage>,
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
        let ends = items(&status["containerStatuses"]).map(|own| seconds(&own["state"]["terminated"]["finishedAt"]));
        let unscheduled = text(&pod["spec"]["nodeName"]).is_empty() && status["phase"] == "Pending";
        let standing = Standing {
            phase: self.name(&status["phase"]),
            reason: self.name(&status["reason"]),
            ready: self.names.get(condition(pod, "Ready")),
            scheduled: self.names.get(condition(pod, "PodScheduled")),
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
            created: seconds(&metadata["creationTimestamp"]),
            started: seconds(&status["startTime"]),
            completed: ends.max().flatten(),
            deleted: seconds(&metadata["deletionTimestamp"]),
            runs: both(&status["containerStatuses"], &status["initContainerStatuses"])
                .map(|(status, init)| self.run(status, init))
                .collect(),
        }
    }

    fn template(&mut self, pod: &Value) -> Arc<Template> {
        let spec = &pod["spec"];
        let owner = fields::owner(pod).unwrap_or(&Value::Null);
        let (kind, name) = fields::workload(pod);
        let containers = || both(&spec["containers"], &spec["initContainers"]);
        let ports = containers().flat_map(|(container, _)| items(&container["ports"]));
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
            containers: containers().map(|(container, init)| self.container(container, init)).collect(),
            claims: claims
                .map(|volume| (self.name(&volume["name"]), self.name(&volume["persistentVolumeClaim"]["claimName"])))
                .collect(),
        };
        self.templates.get(template)
    }

    fn container(&mut self, container: &Value, init: bool) -> Container {
        let [requests, limits] = ["requests", "limits"].map(|side| {
            let amounts = container["resources"][side].as_object().into_iter().flatten();
            amounts.map(|(resource, amount)| (self.names.get(resource.as_str()), self.name(amount))).collect()
        });
        Container { name: self.name(&container["name"]), init, image: self.name(&container["image"]), requests, limits }
    }

    fn run(&mut self, status: &Value, init: bool) -> Run {
        let stages = [("waiting", Stage::Waiting), ("running", Stage::Running), ("terminated", Stage::Terminated)];
        let stage = stages.into_iter().find(|(key, _)| status["state"][key].is_object());
        let last = &status["lastState"]["terminated"];
        let (id_start, digest) = Digest::split(text(&status["containerID"]));
        let state = State {
            name: self.name(&status["name"]),
            init,
            image: self.name(&status["image"]),
            image_id: self.name(&status["imageID"]),
            id_start: self.names.get(id_start),
            ready: status["ready"] == true,
            stage: stage.map(|(_, stage)| stage),
            reason: self.name(stage.map_or(&Value::Null, |(key, _)| &status["state"][key]["reason"])),
            last_end: last["exitCode"].as_i64().map(|code| (self.name(&last["reason"]), code)),
        };
        let restarts = status["restartCount"].as_u64().and_then(|count| count.try_into().ok()).unwrap_or(0);
        Run { state: self.states.get(state), digest, restarts }
    }
}

/// The items of two lists, each with whether it is of init containers.
fn both<'a>(main: &'a Value, init: &'a Value) -> impl Iterator<Item = (&'a Value, bool)> {
    items(main).map(|item| (item, false)).chain(items(init).map(|item| (item, true)))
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
        if self.is_in("Succeeded") || self.is_in("Failed") {
            return Vec::new();
        }
        let Template { host_network, host_ports, .. } = &*self.template;
        let own = self.ips.iter().filter(|_| !host_network).map(|ip| (*ip, None));
        let of_the_node = self.ips.iter().copied().filter(|_| *host_network).chain(self.host_ip.parse());
        own.chain(of_the_node.flat_map(|ip| host_ports.iter().map(move |port| (ip, Some(*port))))).collect()
    }
}
