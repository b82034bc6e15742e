//! Measures the real bill: what the nodes cost once every pod of a scenario runs, beside the cost
//! that `joiner plan` gave.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use joiner_testbed::{Cluster, eventually_within, until};
use serde::Serialize;
use serde_json::{Value, json};

const LIMIT: Duration = Duration::from_secs(1200);

/// A scenario, and the conditions under which its bill is measured.
#[derive(Debug, Clone, Default, clap::Args)]
pub struct BillRun {
    /// A manifest that both kubectl and `joiner plan` read. Its pods must come from Deployments or
    /// stand alone.
    pub scenario: String,
    /// A catalogue to use in place of the built-in one.
    #[arg(long, value_name = "FILE")]
    pub catalog: Option<String>,
    /// Leave all binding to kube-scheduler.
    #[arg(long)]
    pub binding_off: bool,
    /// Start the controller before the pods exist, so that it plans them as they come.
    #[arg(long)]
    pub live: bool,
    /// Further flags of the controller.
    #[arg(last = true)]
    pub flags: Vec<String>,
}

/// The planned and the real cost of a scenario.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Bill {
    pub pods: usize,
    pub planned_nodes: usize,
    pub planned_hourly_cost: f64,
    pub hourly_cost: f64,
    /// The time from the start of the controller until every pod ran.
    pub seconds: f64,
    /// The nodes with their pods, in the form that a plan has.
    pub nodes: Vec<Value>,
    /// This is always empty, since every pod runs. It lets a checker of plans read a bill too.
    unschedulable: [(); 0],
}

impl Bill {
    pub fn ratio(&self) -> f64 {
        self.hourly_cost / self.planned_hourly_cost
    }
}

impl BillRun {
    /// Runs the scenario. Nodes become ready in random order, and consolidation is held back, so
    /// that it does not correct a bad placement.
    pub fn measure(&self, cluster: &Cluster) -> Bill {
        let settings = cluster.folder().join("settings.json");
        let data = json!({"bind-pods": (!self.binding_off).to_string()});
        let config_map = json!({
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": "joiner-settings"},
            "data": data,
        });
        std::fs::write(&settings, config_map.to_string()).expect("the settings are written");
        let settings = settings.to_string_lossy();
        let catalog: Vec<&str> = self
            .catalog
            .iter()
            .flat_map(|file| ["--catalog", file])
            .collect();
        let files = ["-f", &settings, "-f", &self.scenario];

        let planned = cluster
            .joiner(&["plan", "-o", "json"])
            .args(files)
            .args(&catalog)
            .output()
            .expect("joiner runs");
        assert!(
            planned.status.success(),
            "not every pod has a place:\n{}",
            String::from_utf8_lossy(&planned.stderr)
        );
        let plan: Value = serde_json::from_slice(&planned.stdout).expect("a plan is JSON");
        let planned_nodes = plan["nodes"].as_array().expect("a plan has nodes");
        let pods = planned_nodes
            .iter()
            .filter_map(|node| node["pods"].as_array())
            .map(Vec::len)
            .sum();

        let mut flags = [
            &["--disable-leader-election", "--simulated-jitter=500"],
            &catalog[..],
        ]
        .concat();
        flags.extend(self.flags.iter().map(String::as_str));
        let start = || (Instant::now(), cluster.simulated(&flags));
        let early = if self.live { Some(start()) } else { None };
        cluster.kubectl(&[&["apply", "--server-side"], &files[..]].concat());
        for pool in cluster.kubectl(&["get", "nodepools", "-o", "name"]).lines() {
            let no_disruption = r#"{"spec": {"disruption": {"budgets": [{"nodes": "0"}]}}}"#;
            cluster.kubectl(&["patch", pool, "--type=merge", "--patch", no_disruption]);
        }
        until("kube-scheduler to try every pod", || {
            let tried = |pod: &&Value| pod["status"]["conditions"].is_array();
            cluster.workload_pods().iter().filter(tried).count() == pods
        });
        let (began, _controller) = early.unwrap_or_else(start);
        eventually_within(LIMIT, "every pod to run", || {
            // Listing every pod is work for the API server, so a large scenario is polled less
            // often.
            std::thread::sleep(Duration::from_millis(pods as u64 * 2));
            cluster.is_settled_with(pods).then_some(())
        });
        // The bill would be too low if other pods had taken the room of the DaemonSets' pods.
        until("every DaemonSet's pods to run", || {
            let is_complete = |set: &Value| {
                set["status"]["numberReady"] == set["status"]["desiredNumberScheduled"]
            };
            cluster
                .list("/apis/apps/v1/daemonsets")
                .iter()
                .all(is_complete)
        });
        Bill {
            pods,
            planned_nodes: planned_nodes.len(),
            planned_hourly_cost: plan["hourlyCost"].as_f64().expect("a plan has a cost"),
            hourly_cost: cluster.hourly_cost(),
            seconds: began.elapsed().as_secs_f64(),
            nodes: placement(cluster),
            unschedulable: [],
        }
    }
}

fn placement(cluster: &Cluster) -> Vec<Value> {
    let mut by_node = BTreeMap::<String, Vec<String>>::new();
    let mut counts = BTreeMap::<String, usize>::new();
    for pod in cluster.workload_pods() {
        let text = |pointer| {
            pod.pointer(pointer)
                .and_then(Value::as_str)
                .unwrap_or_default()
        };
        let namespace = text("/metadata/namespace");
        // A ReplicaSet is named after its Deployment and a hash.
        let name = match text("/metadata/ownerReferences/0/name").rsplit_once('-') {
            Some((deployment, _)) => {
                let count = counts
                    .entry(format!("{namespace}/{deployment}"))
                    .or_default();
                *count += 1;
                format!("{deployment}-{}", *count - 1)
            }
            None => text("/metadata/name").to_owned(),
        };
        by_node
            .entry(text("/spec/nodeName").to_owned())
            .or_default()
            .push(format!("{namespace}/{name}"));
    }
    let describe = |node: Value| {
        let name = node["metadata"]["name"].as_str().unwrap_or_default();
        let labels = &node["metadata"]["labels"];
        json!({
            "name": name,
            "nodePool": labels["karpenter.sh/nodepool"],
            "instanceType": labels["node.kubernetes.io/instance-type"],
            "zone": labels["topology.kubernetes.io/zone"],
            "capacityType": labels["karpenter.sh/capacity-type"],
            "pods": by_node.remove(name).unwrap_or_default(),
        })
    };
    cluster.nodes().into_iter().map(describe).collect()
}
