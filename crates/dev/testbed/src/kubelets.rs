//! Kubelets that really run Joiner's own pods, as processes on loopback.

mod container;

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use joiner_apimachinery::json::{is_deleting, text};
use k8s_openapi::jiff::Timestamp;
use nix::sys::signal::Signal;
use reqwest::Method;
use serde_json::{Value, json};

use self::container::ContainerProcess;
use crate::{ControlPlane, Process, eventually, has_condition};

const HEARTBEAT: Duration = Duration::from_secs(5);

/// The kubelets of some Linux nodes that are in no NodePool. They act only during [`Self::until`]
/// and [`Self::run`].
pub struct Kubelets<'a> {
    plane: &'a ControlPlane,
    /// The folder of `joiner` and `joiner-agent`, which stand for the images of those names.
    programs: PathBuf,
    nodes: BTreeMap<String, Ipv4Addr>,
    /// The running containers, by the pod's UID.
    containers: BTreeMap<String, ContainerProcess>,
    heartbeat: Option<Instant>,
}

impl<'a> Kubelets<'a> {
    pub fn new(plane: &'a ControlPlane, joiner: &Path, names: &[&str]) -> Self {
        let programs = joiner
            .parent()
            .expect("a program lies in a folder")
            .to_owned();
        assert!(
            programs.join("joiner-agent").exists(),
            "build joiner-agent too, as `cargo test --workspace` does"
        );
        let nodes = names
            .iter()
            .map(|name| ((*name).to_owned(), loopback_address()))
            .collect();
        let kubelets = Self {
            plane,
            programs,
            nodes,
            containers: BTreeMap::new(),
            heartbeat: None,
        };
        for (name, address) in &kubelets.nodes {
            let labels = json!({"kubernetes.io/os": "linux", "kubernetes.io/hostname": name});
            let room = json!({"cpu": "4", "memory": "8Gi", "pods": "30"});
            let addresses = json!([{"type": "InternalIP", "address": address}]);
            let node = json!({
                "metadata": {"name": name, "labels": labels},
                "spec": {"taints": [{"key": "CriticalAddonsOnly", "effect": "NoSchedule"}]},
                "status": {"capacity": room, "allocatable": room, "addresses": addresses},
            });
            plane.send(Method::POST, "/api/v1/nodes", &node);
        }
        kubelets
    }

    pub fn address(&self, node: &str) -> Ipv4Addr {
        self.nodes[node]
    }

    /// Returns where a path of a node's file system is on this machine.
    pub fn host_path(&self, node: &str, path: &str) -> PathBuf {
        self.plane
            .folder()
            .join("nodes")
            .join(node)
            .join(path.trim_start_matches('/'))
    }

    /// Returns what the running pods whose names start with `prefix` have printed.
    pub fn logs(&self, prefix: &str) -> String {
        let own = self
            .containers
            .values()
            .filter(|container| container.name.starts_with(prefix));
        own.map(|container| container.process.log()).collect()
    }

    /// Sends a GET to the port of this name of each running pod, and joins the answers.
    pub fn get(&self, port: &str, path: &str) -> String {
        self.containers
            .values()
            .filter_map(|container| Some(container.get(port, path)?.1))
            .collect()
    }

    pub fn running(&self) -> usize {
        self.containers.len()
    }

    /// Keeps starting and stopping pods until `holds`. A container that ends by itself fails the
    /// test.
    #[track_caller]
    pub fn until(&mut self, what: &str, mut holds: impl FnMut(&Self) -> bool) {
        crate::until(what, || {
            self.sync();
            holds(self)
        });
    }

    /// Keeps starting and stopping pods while a command runs. Returns its exit code and all that it
    /// printed.
    #[track_caller]
    pub fn run(&mut self, command: &mut Command) -> (Option<i32>, String) {
        let log = self
            .plane
            .folder()
            .join(format!("command-{}.log", fastrand::u64(..)));
        let mut process = Process::spawn(command, &log);
        let status = eventually(
            &format!("{} to end", command.get_program().display()),
            || {
                self.sync();
                process.exit_status()
            },
        );
        (status.code(), process.log())
    }

    fn sync(&mut self) {
        if self.heartbeat.is_none_or(|last| last.elapsed() > HEARTBEAT) {
            self.heartbeat = Some(Instant::now());
            let ready =
                json!({"type": "Ready", "status": "True", "lastHeartbeatTime": Timestamp::now()});
            for name in self.nodes.keys() {
                let patch = json!({"status": {"conditions": [ready]}});
                self.plane.send(
                    Method::PATCH,
                    &format!("/api/v1/nodes/{name}/status"),
                    &patch,
                );
            }
        }
        for pod in self.plane.list("/api/v1/pods") {
            if self.nodes.contains_key(text(&pod["spec"]["nodeName"])) {
                self.sync_pod(&pod);
            }
        }
    }

    fn sync_pod(&mut self, pod: &Value) {
        let [uid, namespace, name] =
            ["uid", "namespace", "name"].map(|key| text(&pod["metadata"][key]));
        let path = format!("/api/v1/namespaces/{namespace}/pods/{name}");
        if is_deleting(pod) {
            if let Some(container) = self.containers.get_mut(uid) {
                if !std::mem::replace(&mut container.stopping, true) {
                    container.process.signal(Signal::SIGTERM);
                }
                if container.process.exit_status().is_none() {
                    return;
                }
            }
            self.containers.remove(uid);
            self.plane
                .send(Method::DELETE, &path, &json!({"gracePeriodSeconds": 0}));
            return;
        }
        if !self.containers.contains_key(uid) {
            let Some(container) = ContainerProcess::start(self, pod) else {
                return;
            };
            self.containers.insert(uid.to_owned(), container);
        }
        let container = self.containers.get_mut(uid).expect("it was started");
        assert!(
            container.process.exit_status().is_none(),
            "{name} has ended"
        );
        if !has_condition(pod, "Ready") && container.passes_its_probes() {
            let ready =
                json!({"type": "Ready", "status": "True", "lastTransitionTime": Timestamp::now()});
            let status = json!({"status": {"phase": "Running", "conditions": [ready]}});
            self.plane
                .send(Method::PATCH, &format!("{path}/status"), &status);
        }
    }
}

/// Picks a random loopback address. With one of its own, each pod can have the ports that its
/// manifest names.
fn loopback_address() -> Ipv4Addr {
    Ipv4Addr::new(
        127,
        fastrand::u8(1..255),
        fastrand::u8(..),
        fastrand::u8(1..255),
    )
}
