//! Runs the `joiner` binary against a real control plane.

use std::fs;
use std::ops::{Deref, DerefMut};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};

use joiner_apimachinery::json::is_deleting;
use serde_json::Value;

use crate::{ControlPlane, Process, aws_variables, eventually, has_condition, http_get, until};

/// A control plane with Joiner's CRDs.
pub struct Cluster {
    plane: ControlPlane,
    joiner: PathBuf,
    controllers: AtomicUsize,
}

impl Deref for Cluster {
    type Target = ControlPlane;

    fn deref(&self) -> &ControlPlane {
        &self.plane
    }
}

impl DerefMut for Cluster {
    fn deref_mut(&mut self) -> &mut ControlPlane {
        &mut self.plane
    }
}

impl Cluster {
    /// Installs the CRDs that the binary at the path `joiner` prints.
    pub fn new(plane: ControlPlane, joiner: impl Into<PathBuf>) -> Self {
        let cluster = Self {
            plane,
            joiner: joiner.into(),
            controllers: AtomicUsize::new(0),
        };
        let crds = cluster.joiner(&["crds"]).output().expect("joiner runs");
        cluster.install_crds(&String::from_utf8_lossy(&crds.stdout));
        cluster
    }

    /// Prepares `joiner ARGS` as this cluster's administrator, with no other cluster or AWS account
    /// in reach.
    pub fn joiner(&self, args: &[&str]) -> Command {
        let mut command = Command::new(&self.joiner);
        command
            .args(args)
            .env_clear()
            .env("KUBECONFIG", self.kubeconfig())
            .envs(aws_variables("http://127.0.0.1:9"));
        command
    }

    /// Prepares `joiner controller ARGS`, to serve on free loopback ports.
    pub fn controller_command(&self, args: &[&str]) -> Command {
        let mut command = self.joiner(&["controller"]);
        command.args(args).envs([
            ("BIND_ADDRESS", "127.0.0.1"),
            ("METRICS_PORT", "0"),
            ("HEALTH_PROBE_PORT", "0"),
        ]);
        command
    }

    /// Starts `joiner controller ARGS` with these variables. It may not be ready yet.
    pub fn controller(&self, args: &[&str], variables: &[(&str, &str)]) -> Controller {
        let mut command = self.controller_command(args);
        command
            .env("LOG_LEVEL", "debug")
            .envs(variables.iter().copied());
        let log = self.folder().join(format!(
            "joiner-{}.log",
            self.controllers.fetch_add(1, Ordering::Relaxed)
        ));
        Controller::start(&mut command, &log)
    }

    /// Starts a controller on the simulated cloud. All that are started on one cluster share its
    /// instances.
    pub fn simulated(&self, args: &[&str]) -> Controller {
        let state = format!("--simulated-state={}", self.state_file().display());
        self.controller(&[&["--cloud=simulated", &state], args].concat(), &[])
    }

    pub fn state_file(&self) -> PathBuf {
        self.folder().join("simulated.json")
    }

    /// Returns the simulated cloud's instances, including terminated ones.
    pub fn machines(&self) -> Vec<Value> {
        let state = read_json(&self.state_file()).unwrap_or_default();
        state["machines"]
            .as_object()
            .into_iter()
            .flat_map(|machines| machines.values().cloned())
            .collect()
    }

    /// Returns the simulated instances that are being paid for.
    pub fn running_machines(&self) -> Vec<Value> {
        self.machines()
            .into_iter()
            .filter(|machine| !machine["billedFrom"].is_null())
            .collect()
    }

    /// Returns what the simulated instances cost, in USD an hour.
    pub fn hourly_cost(&self) -> f64 {
        self.running_machines()
            .iter()
            .filter_map(|machine| machine["price"].as_f64())
            .sum()
    }

    pub fn nodes(&self) -> Vec<Value> {
        self.list("/api/v1/nodes")
    }

    pub fn claims(&self) -> Vec<Value> {
        self.list("/apis/karpenter.sh/v1/nodeclaims")
    }

    /// Returns the pods of all namespaces, except those of DaemonSets.
    pub fn workload_pods(&self) -> Vec<Value> {
        let mut pods = self.list("/api/v1/pods");
        pods.retain(|pod| pod["metadata"]["ownerReferences"][0]["kind"] != "DaemonSet");
        pods
    }

    /// Whether there are exactly `count` workload pods, all Ready, and no node is coming or going.
    pub fn is_settled_with(&self, count: usize) -> bool {
        let all_ready = |objects: &[Value]| objects.iter().all(is_ready);
        let claims = self.claims();
        all_ready(&claims) && claims.len() == self.running_machines().len() && {
            let pods = self.workload_pods();
            pods.len() == count && all_ready(&pods)
        }
    }
}

/// Whether a pod, Node or NodeClaim is Ready and not being deleted.
pub fn is_ready(object: &Value) -> bool {
    has_condition(object, "Ready") && !is_deleting(object)
}

fn read_json(path: &Path) -> Option<Value> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

fn log_lines(process: &Process) -> Vec<Value> {
    process
        .log()
        .lines()
        .filter_map(|line| serde_json::from_str(line).ok())
        .collect()
}

/// A running `joiner controller`. Dropping it kills it, and prints its log if the test is failing.
pub struct Controller {
    process: Process,
    probes: u16,
    metrics: u16,
}

impl Controller {
    /// Starts the command, and waits until the controller listens.
    pub fn start(command: &mut Command, log: &Path) -> Self {
        let mut process = Process::spawn(command, log);
        let (probes, metrics) = eventually("the controller to listen", || {
            assert!(
                process.exit_status().is_none(),
                "the controller ended:\n{}",
                process.log()
            );
            let port = |line: &Value, name: &str| u16::try_from(line[name].as_u64()?).ok();
            log_lines(&process)
                .iter()
                .find_map(|line| port(line, "health_probe_port").zip(port(line, "metrics_port")))
        });
        Self {
            process,
            probes,
            metrics,
        }
    }

    /// Returns the status and body of `/healthz` or `/readyz`.
    pub fn probe(&self, path: &str) -> Option<(u16, String)> {
        http_get(self.probes, path)
    }

    pub fn wait_until_ready(&self) {
        until("the controller to be ready", || {
            matches!(self.probe("/readyz"), Some((200, _)))
        });
    }

    /// Returns whether the controller holds the Lease. One that has ended does not.
    pub fn leads(&self) -> bool {
        let leading = |line: &str| {
            line.starts_with("leader_election_master_status") && line.ends_with(" 1.0")
        };
        http_get(self.metrics, "/metrics").is_some_and(|(_, text)| text.lines().any(leading))
    }

    pub fn metrics(&self) -> String {
        http_get(self.metrics, "/metrics")
            .expect("the controller serves metrics")
            .1
    }

    /// Returns the sum of a metric over all its labels.
    pub fn metric(&self, name: &str) -> f64 {
        let text = self.metrics();
        let samples = text.lines().filter(|line| {
            line.strip_prefix(name)
                .is_some_and(|rest| rest.starts_with(['{', ' ']))
        });
        samples
            .filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok())
            .sum()
    }

    /// Returns the controller's log so far, with one JSON object for each line.
    pub fn log_lines(&self) -> Vec<Value> {
        log_lines(&self.process)
    }
}

impl Deref for Controller {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Controller {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}

impl Drop for Controller {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!(
                "the end of the controller's log:\n{}",
                self.process.log_tail(150)
            );
        }
    }
}
