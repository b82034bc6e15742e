//! What tests of the controller on a real control plane share.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::{Arc, Mutex};

use futures::StreamExt;
use joiner_cluster::{Access, Change, Collection};
use joiner_model::quantity;
use joiner_testbed::{Cluster, ControlPlane, eventually};
use serde_json::{Value, json};

pub const ZONE: &str = "topology.kubernetes.io/zone";
pub const HOSTNAME: &str = "kubernetes.io/hostname";

/// The four programs, with Joiner's CRDs.
pub fn start() -> Cluster {
    Cluster::new(ControlPlane::start(), env!("CARGO_BIN_EXE_joiner"))
}

pub fn list_of(items: impl IntoIterator<Item = Value>) -> String {
    json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter(items)}).to_string()
}

pub fn node_class() -> Value {
    let by_tag = json!([{"tags": {"karpenter.sh/discovery": "test"}}]);
    json!({
        "apiVersion": "karpenter.k8s.aws/v1", "kind": "EC2NodeClass", "metadata": {"name": "default"},
        "spec": {
            "role": "node", "amiSelectorTerms": [{"alias": "al2023@latest"}],
            "subnetSelectorTerms": by_tag, "securityGroupSelectorTerms": by_tag,
        },
    })
}

/// On-demand machines of at most `max_cpu` cores in three zones, which are never consolidated.
pub fn pool(max_cpu: u32) -> Value {
    let one_of = |key: &str, values: &[&str]| json!({"key": key, "operator": "In", "values": values});
    let requirements = [
        one_of("kubernetes.io/arch", &["amd64"]),
        one_of("karpenter.sh/capacity-type", &["on-demand"]),
        one_of("karpenter.k8s.aws/instance-category", &["c", "m", "r"]),
        one_of(ZONE, &["us-east-1a", "us-east-1b", "us-east-1c"]),
        json!({"key": "karpenter.k8s.aws/instance-cpu", "operator": "Lt", "values": [(max_cpu + 1).to_string()]}),
    ];
    let class = json!({"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": "default"});
    json!({
        "apiVersion": "karpenter.sh/v1", "kind": "NodePool", "metadata": {"name": "default"},
        "spec": {
            "template": {"spec": {"nodeClassRef": class, "requirements": requirements}},
            "disruption": {"consolidateAfter": "Never"},
        },
    })
}

fn workload(kind: &str, app: &str, cpu: &str, memory: &str) -> Value {
    let container =
        json!({"name": "main", "image": "example.com/app", "resources": {"requests": {"cpu": cpu, "memory": memory}}});
    let template = json!({"metadata": {"labels": {"app": app}}, "spec": {"containers": [container]}});
    json!({"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": app}, "spec": {"selector": selector(app), "template": template}})
}

fn selector(app: &str) -> Value {
    json!({"matchLabels": {"app": app}})
}

pub fn deployment(app: &str, replicas: usize, cpu: &str, memory: &str) -> Value {
    let mut deployment = workload("Deployment", app, cpu, memory);
    deployment["spec"]["replicas"] = replicas.into();
    deployment
}

pub fn daemon_set(app: &str) -> Value {
    workload("DaemonSet", app, "100m", "128Mi")
}

/// Its pods must spread evenly over the three zones.
pub fn spread(mut deployment: Value) -> Value {
    let own = deployment["spec"]["selector"].clone();
    let rule = json!({"maxSkew": 1, "topologyKey": ZONE, "whenUnsatisfiable": "DoNotSchedule", "labelSelector": own});
    deployment["spec"]["template"]["spec"]["topologySpreadConstraints"] = json!([rule]);
    deployment
}

/// No two of its pods may share a node.
pub fn apart(mut deployment: Value) -> Value {
    let term = json!({"topologyKey": HOSTNAME, "labelSelector": deployment["spec"]["selector"]});
    deployment["spec"]["template"]["spec"]["affinity"] =
        json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}});
    deployment
}

pub fn pod_budget(app: &str, max_unavailable: usize) -> Value {
    let spec = json!({"maxUnavailable": max_unavailable, "selector": selector(app)});
    json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": app}, "spec": spec})
}

pub fn name(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap()
}

pub fn pods_of(cluster: &Cluster, app: &str) -> Vec<Value> {
    cluster.list(&format!("/api/v1/pods?labelSelector=app%3D{app}"))
}

/// How many of an app's pods are in each domain of a node label.
pub fn counts_by(cluster: &Cluster, app: &str, key: &str) -> BTreeMap<String, usize> {
    let (nodes, mut counts) = (cluster.nodes(), BTreeMap::new());
    for pod in pods_of(cluster, app) {
        let node = nodes.iter().find(|node| pod["spec"]["nodeName"] == name(node)).unwrap();
        *counts.entry(node["metadata"]["labels"][key].as_str().unwrap().to_owned()).or_default() += 1;
    }
    counts
}

/// Counts the objects that match after every single change, so that no moment escapes it.
pub struct Census {
    /// The lowest and the highest count so far.
    range: Arc<Mutex<Option<(usize, usize)>>>,
    _runtime: tokio::runtime::Runtime,
}

impl Census {
    pub fn start(cluster: &Cluster, collection: Collection, matches: fn(&Value) -> bool) -> Self {
        let (range, runtime) = (Arc::new(Mutex::new(None)), tokio::runtime::Runtime::new().unwrap());
        let (seen, access) = (range.clone(), Access { kubeconfig: Some(cluster.kubeconfig()), context: None });
        runtime.spawn(async move {
            let mut changes = pin!(joiner_cluster::watch(access.connect().await.unwrap(), collection));
            let (mut objects, mut listed) = (BTreeMap::new(), false);
            while let Some(change) = changes.next().await {
                match change {
                    Change::Applied(object) => drop(objects.insert(name(&object).to_owned(), matches(&object))),
                    Change::Deleted(object) => drop(objects.remove(name(&object))),
                    Change::ListDone => listed = true,
                    Change::ListStarted | Change::Failed(_) => {}
                }
                if listed {
                    let count = objects.values().filter(|matches| **matches).count();
                    let mut range = seen.lock().unwrap();
                    *range = Some(range.map_or((count, count), |(low, high)| (count.min(low), count.max(high))));
                }
            }
        });
        eventually("the census to begin", || *range.lock().unwrap());
        Self { range, _runtime: runtime }
    }

    /// Of the Ready pods of an app.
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
        amounts[resource].as_str().map_or(0, |text| quantity::parse(resource, text).unwrap())
    };
    let pods = cluster.list("/api/v1/pods");
    for node in cluster.nodes() {
        let own: Vec<&Value> = pods.iter().filter(|pod| pod["spec"]["nodeName"] == name(&node)).collect();
        let room = &node["status"]["allocatable"];
        assert!(own.len() as i64 <= amount(room, "pods"), "too many pods on {}", name(&node));
        for resource in ["cpu", "memory"] {
            let used: i64 =
                own.iter().map(|pod| amount(&pod["spec"]["containers"][0]["resources"]["requests"], resource)).sum();
            assert!(used <= amount(room, resource), "too much {resource} on {}", name(&node));
        }
    }
}
