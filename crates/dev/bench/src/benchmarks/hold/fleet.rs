//! Builds a full cluster as Karpenter leaves it, with objects of the size that real ones have.

use std::sync::Arc;

use joiner_catalog::InstanceTypeInputs;
use joiner_k8s_manifests::write::quantities;
use joiner_model::{InstanceType, Object, Settings, Timestamp, keys};
use joiner_sim_memory::{Machine, SimCloud};
use joiner_testbed::objects::{
    apart, daemon_set, deployment, name, node_class, pod_budget, pool, spread,
};
use serde_json::{Value, json};

use super::server::ServedObjects;
use joiner_bench::karpenter::{Launched, condition, hashed_class, hashed_pool, long_ago};

const TYPE: &str = "m6a.4xlarge";
const DAEMONS: usize = 3;
/// Together with the DaemonSets' pods, this many fill a node.
const APP_PODS_ON_A_NODE: usize = 27;
const NAMESPACES: usize = 50;
const REVISIONS: usize = 5;

/// The cluster's pods, kept as templates. Each is a workload's pod as JSON, cut where the pod's own
/// number (`#`) and its node's (`@`) go.
#[derive(Default)]
pub struct PodTemplates {
    nodes: usize,
    /// The template of each pod. Pods are dealt to the nodes round-robin in this order.
    templates: Vec<Arc<Vec<String>>>,
}

impl PodTemplates {
    pub fn count(&self) -> usize {
        self.templates.len()
    }

    pub fn write(&self, number: usize, page: &mut Vec<u8>) {
        for piece in self.templates[number].iter() {
            match piece.as_bytes().split_last() {
                Some((b'#', text)) => {
                    page.extend_from_slice(&[text, format!("{number:06}").as_bytes()].concat())
                }
                Some((b'@', text)) => {
                    page.extend_from_slice(
                        &[text, (number % self.nodes).to_string().as_bytes()].concat(),
                    );
                }
                _ => page.extend_from_slice(piece.as_bytes()),
            }
        }
    }

    fn add(&mut self, pod: &Value, count: usize) {
        let template = Arc::new(
            pod.to_string()
                .split_inclusive(['#', '@'])
                .map(str::to_owned)
                .collect(),
        );
        self.templates.extend(std::iter::repeat_n(template, count));
    }
}

/// Returns the cluster's objects, and the cloud that has its instances.
pub fn build(nodes: usize) -> (ServedObjects, SimCloud) {
    let catalog = Arc::new(joiner_catalog::built_in("us-east-1").expect("a built-in region"));
    let types = joiner_catalog::instance_types(
        &catalog,
        &Default::default(),
        &InstanceTypeInputs::new(&Settings::default()),
    );
    let kind = types
        .iter()
        .find(|kind| kind.name == TYPE)
        .expect("a common type");
    let choice: Vec<_> = types
        .iter()
        .take(59)
        .chain([kind])
        .map(|kind| kind.name.clone())
        .collect();
    let mut store = ServedObjects::default();
    let mut cloud = SimCloud::new(catalog, 1);

    let mut pool = hashed_pool(pool(16));
    pool["metadata"]["annotations"]["joiner.sh/consolidate-adopted"] = "true".into();
    pool["spec"]["disruption"] = json!({"consolidateAfter": "0s"});
    let pool = store.put("nodepools", pool);
    store.put("ec2nodeclasses", hashed_class(node_class()));
    for number in 0..nodes {
        let launched = launched(number, kind);
        let claim = store.put("nodeclaims", managed(launched.claim(&pool, &choice)));
        let node = store.put(
            "nodes",
            managed(reported(launched.node(&claim["metadata"]["uid"]))),
        );
        let driver = json!({
            "name": keys::EBS_DRIVER,
            "nodeID": launched.instance,
            "allocatable": {"count": 25},
        });
        store.put(
            "csinodes",
            json!({"metadata": {"name": launched.node}, "spec": {"drivers": [driver]}}),
        );
        if let Some(Object::Node(node)) = joiner_k8s_manifests::Decoder::default()
            .apply("Node", &node)
            .objects
            .pop()
        {
            cloud.add_machine(Machine::behind(&node, 0.0, Timestamp::now()));
        }
    }
    add_workloads(&mut store, nodes);
    (store, cloud)
}

pub fn node_name(number: usize) -> String {
    format!("ip-{number}.ec2.internal")
}

fn launched(number: usize, kind: &InstanceType) -> Launched {
    Launched {
        claim: format!("default-{number}"),
        node: node_name(number),
        instance: format!("i-{:017x}", number + (1 << 60)),
        zone: ["us-east-1a", "us-east-1b", "us-east-1c"][number % 3].to_owned(),
        labels: kind.labels.clone(),
        capacity: quantities(&kind.capacity),
        allocatable: quantities(&kind.allocatable),
    }
}

/// Adds the images and conditions that a kubelet reports.
fn reported(mut node: Value) -> Value {
    let image = |number: usize| {
        let names = [
            format!("registry.example.com/app-{number}@sha256:{number:064x}"),
            format!("app-{number}:1.0"),
        ];
        json!({"names": names, "sizeBytes": 123_456_789})
    };
    node["status"]["images"] = (0..30).map(image).collect();
    let pressures = ["MemoryPressure", "DiskPressure", "PIDPressure"].map(|kind| {
        json!({
            "type": kind,
            "status": "False",
            "reason": format!("KubeletHasNo{kind}"),
            "lastTransitionTime": long_ago(),
            "message": format!("kubelet has no {kind}"),
        })
    });
    node["status"]["conditions"]
        .as_array_mut()
        .expect("conditions")
        .extend(pressures);
    node
}

/// Adds `managedFields` that name every field.
fn managed(mut object: Value) -> Value {
    fn fields(value: &Value) -> Value {
        match value {
            Value::Object(members) => members
                .iter()
                .map(|(key, member)| (format!("f:{key}"), fields(member)))
                .collect(),
            Value::Array(items) => items.first().map_or(json!({}), fields),
            _ => json!({}),
        }
    }
    let entry = json!({
        "manager": "trial",
        "operation": "Update",
        "fieldsType": "FieldsV1",
        "fieldsV1": fields(&object),
    });
    object["metadata"]["managedFields"] = json!([entry]);
    object
}

fn add_workloads(store: &mut ServedObjects, nodes: usize) {
    store.pods.nodes = nodes;
    for number in 0..NAMESPACES {
        store.put(
            "namespaces",
            json!({"metadata": {"name": format!("team-{number}")}}),
        );
    }
    for number in 0..DAEMONS {
        let set = store.put(
            "daemonsets",
            fleshed_out(daemon_set(&format!("daemon-{number}")), number),
        );
        store.pods.add(&running(&set), nodes);
    }
    let replicas = nodes.min(APP_PODS_ON_A_NODE * 5);
    for number in 0..nodes * APP_PODS_ON_A_NODE / replicas {
        let app = deployment(&format!("app-{number}"), replicas, "570m", "2Gi");
        let app = match number % 10 {
            0 => apart(app),
            1..=3 => spread(app),
            _ => app,
        };
        let app = store.put("deployments", fleshed_out(app, number));
        let mut budget = pod_budget(name(&app), 1);
        budget["metadata"]["namespace"] = app["metadata"]["namespace"].clone();
        budget["status"] = json!({
            "disruptionsAllowed": 1,
            "currentHealthy": replicas,
            "desiredHealthy": replicas - 1,
            "expectedPods": replicas,
        });
        store.put("poddisruptionbudgets", budget);
        let sets: Vec<_> = (0..REVISIONS)
            .map(|age| store.put("replicasets", replica_set(&app, age)))
            .collect();
        let mut pod = running(&sets[0]);
        if number % 20 == 19 {
            // As in a StatefulSet, no two of these pods have the same labels.
            pod["metadata"]["labels"]["apps.kubernetes.io/pod-index"] = "#".into();
        }
        store.pods.add(&pod, replicas);
    }
}

fn fleshed_out(mut workload: Value, number: usize) -> Value {
    workload["metadata"]["namespace"] = format!("team-{}", number % NAMESPACES).into();
    let count = workload["spec"]["replicas"].clone();
    if count.is_number() {
        workload["status"] = json!({
            "observedGeneration": 1,
            "replicas": count,
            "updatedReplicas": count,
            "readyReplicas": count,
            "availableReplicas": count,
        });
    }
    let template = &mut workload["spec"]["template"];
    for label in ["name", "instance", "version", "component"] {
        template["metadata"]["labels"][format!("app.kubernetes.io/{label}")] =
            format!("{label}-{number}").into();
    }
    template["metadata"]["annotations"] = json!({"checksum/config": format!("{number:064x}")});
    let tolerate = |key| {
        json!({
            "key": key,
            "operator": "Exists",
            "effect": "NoExecute",
            "tolerationSeconds": 300,
        })
    };
    template["spec"]["tolerations"] = json!(
        [
            "node.kubernetes.io/not-ready",
            "node.kubernetes.io/unreachable"
        ]
        .map(tolerate)
    );
    let token = json!({"serviceAccountToken": {"expirationSeconds": 3607, "path": "token"}});
    template["spec"]["volumes"] =
        json!([{"name": "kube-api-access", "projected": {"sources": [token]}}]);
    let container = &mut template["spec"]["containers"][0];
    let variable = |index| {
        json!({
            "name": format!("SETTING_{index}"),
            "value": format!("https://service-{index}.example.com/path"),
        })
    };
    container["env"] = (0..20).map(variable).collect();
    container["ports"] = json!([{"name": "http", "containerPort": 8080, "protocol": "TCP"}]);
    container["volumeMounts"] = json!([
        {"name": "kube-api-access", "mountPath": "/var/run/secrets/kubernetes.io/serviceaccount"}
    ]);
    for probe in ["livenessProbe", "readinessProbe"] {
        container[probe] = json!({
            "httpGet": {"path": "/healthz", "port": 8080},
            "periodSeconds": 10,
            "failureThreshold": 3,
        });
    }
    workload
}

fn owned_by(owner: &Value, name: &str) -> Value {
    let reference = json!({
        "apiVersion": "apps/v1",
        "kind": owner["kind"],
        "name": owner["metadata"]["name"],
        "uid": owner["metadata"]["uid"],
        "controller": true,
    });
    json!({
        "name": name,
        "namespace": owner["metadata"]["namespace"],
        "ownerReferences": [reference],
    })
}

/// Builds one of a Deployment's ReplicaSets. Only the one of age 0 has pods.
fn replica_set(deployment: &Value, age: usize) -> Value {
    let metadata = owned_by(deployment, &format!("{}-{age:010x}", name(deployment)));
    let mut set = json!({"kind": "ReplicaSet", "metadata": metadata, "spec": deployment["spec"]});
    set["spec"]["template"]["metadata"]["labels"]["pod-template-hash"] =
        format!("{age:010x}").into();
    if age > 0 {
        set["spec"]["replicas"] = 0.into();
    }
    managed(set)
}

fn running(owner: &Value) -> Value {
    let mut pod = owner["spec"]["template"].clone();
    json_patch::merge(
        &mut pod["metadata"],
        &owned_by(owner, &format!("{}-#", name(owner))),
    );
    let identity = json!({
        "uid": "00000000-0000-4000-8000-000000#",
        "resourceVersion": "1",
        "creationTimestamp": long_ago(),
    });
    json_patch::merge(&mut pod["metadata"], &identity);
    pod["spec"]["nodeName"] = "ip-@.ec2.internal".into();
    let container = json!({
        "name": "main",
        "image": "example.com/app",
        "imageID": format!("sha256:{:064x}", 1),
        "containerID": format!("containerd://{:058x}#", 1),
        "ready": true,
        "started": true,
        "restartCount": 0,
        "state": {"running": {"startedAt": long_ago()}},
    });
    let conditions = [
        "PodReadyToStartContainers",
        "Initialized",
        "Ready",
        "ContainersReady",
        "PodScheduled",
    ];
    pod["status"] = json!({
        "phase": "Running",
        "qosClass": "Burstable",
        "startTime": long_ago(),
        "podIP": "10.0.0.1",
        "conditions": conditions.map(|kind| condition(kind, "")),
        "containerStatuses": [container],
    });
    managed(pod)
}

/// Builds a Pending pod that needs a node to itself. Every second one must also spread over zones.
pub fn unschedulable(number: usize) -> Value {
    let plain = deployment("new", 1, "12", "8Gi");
    let mut pod = if number.is_multiple_of(2) {
        plain
    } else {
        spread(plain)
    }["spec"]["template"]
        .take();
    json_patch::merge(
        &mut pod["metadata"],
        &json!({"name": format!("new-{number}"), "namespace": "team-0"}),
    );
    let refusal = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable"});
    pod["status"] = json!({"phase": "Pending", "conditions": [refusal]});
    pod
}
