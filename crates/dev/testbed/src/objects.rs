//! Builders of the Kubernetes objects that tests and benchmarks apply to a real API server.

pub use joiner_apimachinery::json::name;
use serde_json::{Value, json};

pub const ZONE: &str = "topology.kubernetes.io/zone";
pub const HOSTNAME: &str = "kubernetes.io/hostname";

pub fn list_of(items: impl IntoIterator<Item = Value>) -> String {
    json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter(items)}).to_string()
}

pub fn node_class() -> Value {
    let by_tag = json!([{"tags": {"karpenter.sh/discovery": "test"}}]);
    json!({
        "apiVersion": "karpenter.k8s.aws/v1",
        "kind": "EC2NodeClass",
        "metadata": {"name": "default"},
        "spec": {
            "role": "node",
            "amiSelectorTerms": [{"alias": "al2023@latest"}],
            "subnetSelectorTerms": by_tag,
            "securityGroupSelectorTerms": by_tag,
        },
    })
}

/// Builds a NodePool of on-demand instances with at most `max_cpu` cores in three zones, which are
/// never consolidated.
pub fn pool(max_cpu: u32) -> Value {
    let one_of =
        |key: &str, values: &[&str]| json!({"key": key, "operator": "In", "values": values});
    let requirements = [
        one_of("kubernetes.io/arch", &["amd64"]),
        one_of("karpenter.sh/capacity-type", &["on-demand"]),
        one_of("karpenter.k8s.aws/instance-category", &["c", "m", "r"]),
        one_of(ZONE, &["us-east-1a", "us-east-1b", "us-east-1c"]),
        json!({
            "key": "karpenter.k8s.aws/instance-cpu",
            "operator": "Lt",
            "values": [(max_cpu + 1).to_string()],
        }),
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
    let container = json!({
        "name": "main",
        "image": "example.com/app",
        "resources": {"requests": {"cpu": cpu, "memory": memory}},
    });
    let template =
        json!({"metadata": {"labels": {"app": app}}, "spec": {"containers": [container]}});
    json!({
        "apiVersion": "apps/v1",
        "kind": kind,
        "metadata": {"name": app},
        "spec": {"selector": selector(app), "template": template},
    })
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

/// Makes a Deployment's pods spread evenly over zones.
pub fn spread(mut deployment: Value) -> Value {
    let own = deployment["spec"]["selector"].clone();
    let rule = json!({
        "maxSkew": 1,
        "topologyKey": ZONE,
        "whenUnsatisfiable": "DoNotSchedule",
        "labelSelector": own,
    });
    deployment["spec"]["template"]["spec"]["topologySpreadConstraints"] = json!([rule]);
    deployment
}

/// Gives a Deployment's pods a required anti-affinity, so that no two share a node.
pub fn apart(mut deployment: Value) -> Value {
    let term = json!({"topologyKey": HOSTNAME, "labelSelector": deployment["spec"]["selector"]});
    deployment["spec"]["template"]["spec"]["affinity"] =
        json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}});
    deployment
}

pub fn pod_budget(app: &str, max_unavailable: usize) -> Value {
    let spec = json!({"maxUnavailable": max_unavailable, "selector": selector(app)});
    json!({
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": {"name": app},
        "spec": spec,
    })
}
