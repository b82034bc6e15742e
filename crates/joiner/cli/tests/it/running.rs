//! Helpers for the tests that run the controller on a real control plane.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::{Arc, Mutex};

use futures::StreamExt;
use joiner_k8s_client::{Access, Change, Collection};
use joiner_model::quantity;
pub use joiner_testbed::objects::*;
use joiner_testbed::{Cluster, ControlPlane, eventually};
use serde_json::Value;

/// Starts etcd, kube-apiserver, kube-scheduler and kube-controller-manager, and installs Joiner's
/// CRDs.
pub fn start() -> Cluster {
    Cluster::new(ControlPlane::start(), env!("CARGO_BIN_EXE_joiner"))
}

pub fn pods_of(cluster: &Cluster, app: &str) -> Vec<Value> {
    cluster.list(&format!("/api/v1/pods?labelSelector=app%3D{app}"))
}

/// Counts an app's pods for each value of a node label.
pub fn counts_by(cluster: &Cluster, app: &str, key: &str) -> BTreeMap<String, usize> {
    let nodes = cluster.nodes();
    let mut counts = BTreeMap::new();
    for pod in pods_of(cluster, app) {
        let node = nodes
            .iter()
            .find(|node| pod["spec"]["nodeName"] == name(node))
            .unwrap();
        *counts
            .entry(node["metadata"]["labels"][key].as_str().unwrap().to_owned())
            .or_default() += 1;
    }
    counts
}

/// Counts the matching objects after every watch event, so that no brief state is missed.
pub struct WatchedCount {
    /// The lowest and the highest count so far.
    range: Arc<Mutex<Option<(usize, usize)>>>,
    _runtime: tokio::runtime::Runtime,
}

impl WatchedCount {
    pub fn start(cluster: &Cluster, collection: Collection, matches: fn(&Value) -> bool) -> Self {
        let range = Arc::new(Mutex::new(None));
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let seen = range.clone();
        let access = Access {
            kubeconfig: Some(cluster.kubeconfig()),
            context: None,
        };
        runtime.spawn(async move {
            let mut changes = pin!(joiner_k8s_client::watch(
                access.connect().await.unwrap(),
                collection
            ));
            let mut objects = BTreeMap::new();
            let mut listed = false;
            while let Some(change) = changes.next().await {
                match change {
                    Change::Applied(object) => {
                        objects.insert(name(&object).to_owned(), matches(&object));
                    }
                    Change::Deleted(object) => {
                        objects.remove(name(&object));
                    }
                    Change::ListDone => listed = true,
                    Change::ListStarted | Change::Failed(_) => {}
                }
                if listed {
                    let count = objects.values().filter(|matches| **matches).count();
                    let mut range = seen.lock().unwrap();
                    *range = Some(range.map_or((count, count), |(low, high)| {
                        (count.min(low), count.max(high))
                    }));
                }
            }
        });
        eventually("the count to begin", || *range.lock().unwrap());
        Self {
            range,
            _runtime: runtime,
        }
    }

    /// Watches the number of an app's Ready pods.
    pub fn of_app(cluster: &Cluster, app: &str) -> Self {
        let pods = Collection::new("", "v1", "Pod", "pods").with_labels(&format!("app={app}"));
        Self::start(cluster, pods, joiner_testbed::is_ready)
    }

    pub fn lowest(&self) -> usize {
        self.range.lock().unwrap().unwrap().0
    }

    pub fn highest(&self) -> usize {
        self.range.lock().unwrap().unwrap().1
    }
}

/// A real kubelet would refuse the pods that do not fit.
pub fn assert_no_node_is_overfull(cluster: &Cluster) {
    let amount = |amounts: &Value, resource| {
        amounts[resource]
            .as_str()
            .map_or(0, |text| quantity::parse(resource, text).unwrap())
    };
    let pods = cluster.list("/api/v1/pods");
    for node in cluster.nodes() {
        let own: Vec<&Value> = pods
            .iter()
            .filter(|pod| pod["spec"]["nodeName"] == name(&node))
            .collect();
        let room = &node["status"]["allocatable"];
        assert!(
            own.len() as i64 <= amount(room, "pods"),
            "too many pods on {}",
            name(&node)
        );
        for resource in ["cpu", "memory"] {
            let used: i64 = own
                .iter()
                .map(|pod| {
                    amount(
                        &pod["spec"]["containers"][0]["resources"]["requests"],
                        resource,
                    )
                })
                .sum();
            assert!(
                used <= amount(room, resource),
                "too much {resource} on {}",
                name(&node)
            );
        }
    }
}
