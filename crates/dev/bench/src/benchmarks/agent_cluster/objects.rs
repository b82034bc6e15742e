//! A large cluster, made up an object at a time.
//!
//! Ten pods make a Deployment, with a Service and five ReplicaSets. A pod has two containers and an
//! init container.

use serde_json::{Value, json};

const REPLICAS: usize = 10;
const REVISIONS: usize = 5;
const NAMESPACES: usize = 500;
const TIME: &str = "2026-01-01T00:00:00Z";

/// The size of the cluster, from which every object follows.
#[derive(Clone, Copy)]
pub struct Cluster {
    pub nodes: usize,
    pub pods: usize,
}

pub fn ip(network: u8, number: usize) -> String {
    std::net::Ipv4Addr::from((u32::from(network) << 24) + number as u32).to_string()
}

fn app_name(app: usize) -> String {
    format!("checkout-service-{app}")
}

fn revision_name(app: usize, revision: usize) -> String {
    format!("{}-7d9c5b6f4{revision}", app_name(app))
}

fn pod_name(pod: usize) -> String {
    format!(
        "{}-x{:04}",
        revision_name(pod / REPLICAS, 0),
        pod % REPLICAS
    )
}

fn node_name(node: usize) -> String {
    format!(
        "ip-{}.eu-west-1.compute.internal",
        ip(11, node).replace('.', "-")
    )
}

fn metadata(app: usize, name: &str, owner: Option<(&str, String)>) -> Value {
    let owners =
        owner.map(|(kind, name)| json!([{"kind": kind, "name": name, "controller": true}]));
    let labels =
        json!({"pod-template-hash": "7d9c5b6f40", "kubernetes.io/service-name": app_name(app)});
    json!({
        "name": name,
        "namespace": format!("team-{}", app % NAMESPACES),
        "uid": format!("{:036x}", fastrand::u128(..)),
        "resourceVersion": "1",
        "creationTimestamp": TIME,
        "labels": labels,
        "ownerReferences": owners,
    })
}

fn conditions(kinds: &[&str], status: &str) -> Value {
    kinds
        .iter()
        .map(|kind| json!({"type": kind, "status": status, "lastTransitionTime": TIME}))
        .collect()
}

impl Cluster {
    pub fn count(self, plural: &str) -> usize {
        match plural {
            "nodes" => self.nodes,
            "pods" => self.pods,
            "deployments" | "services" | "endpointslices" => self.pods / REPLICAS,
            "replicasets" => self.pods / REPLICAS * REVISIONS,
            "persistentvolumes" | "persistentvolumeclaims" | "jobs" => self.pods / 30,
            _ => 0,
        }
    }

    pub fn object(self, plural: &str, number: usize) -> Value {
        let own = metadata(number, &app_name(number), None);
        let replicas = |metadata, count| {
            json!({
                "metadata": metadata,
                "spec": {"replicas": count},
                "status": {
                    "replicas": count,
                    "readyReplicas": count,
                    "availableReplicas": count,
                    "conditions": conditions(&["Available", "Progressing"], "True"),
                },
            })
        };
        match plural {
            "nodes" => node(number),
            "pods" => self.pod(number),
            "deployments" => replicas(own, REPLICAS),
            "replicasets" => {
                let app = number / REVISIONS;
                let revision = number % REVISIONS;
                let own = metadata(
                    app,
                    &revision_name(app, revision),
                    Some(("Deployment", app_name(app))),
                );
                replicas(own, if revision == 0 { REPLICAS } else { 0 })
            }
            "services" => {
                json!({
                    "metadata": own,
                    "spec": {
                        "type": "ClusterIP",
                        "clusterIP": ip(12, number),
                        "clusterIPs": [ip(12, number)],
                    },
                })
            }
            "endpointslices" => {
                let endpoint = |pod| {
                    json!({
                        "addresses": [ip(10, pod)],
                        "targetRef": {"kind": "Pod", "name": pod_name(pod)},
                    })
                };
                let endpoints: Value = (number * REPLICAS..).take(REPLICAS).map(endpoint).collect();
                json!({
                    "metadata": metadata(number, &format!("{}-abcde", app_name(number)), None),
                    "endpoints": endpoints,
                })
            }
            _ => {
                json!({
                    "metadata": own,
                    "spec": {"volumeName": format!("pvc-{number:036}")},
                    "status": {"phase": "Bound"},
                })
            }
        }
    }

    fn pod(self, number: usize) -> Value {
        let app = number / REPLICAS;
        let node = number % self.nodes;
        let image =
            |name| format!("111122223333.dkr.ecr.eu-west-1.amazonaws.com/{name}-{app}:1.24.3");
        let container = |name| {
            let env: Value = (0..20)
                .map(|at| json!({"name": format!("SETTING_{at}"), "value": "a value"}))
                .collect();
            let amounts = json!({"cpu": "250m", "memory": "512Mi"});
            json!({
                "name": name,
                "image": image(name),
                "env": env,
                "resources": {"requests": amounts, "limits": amounts},
            })
        };
        let status = |name| {
            json!({
                "name": name,
                "image": image(name),
                "imageID": format!("{}@sha256:{app:064}", image(name)),
                "ready": true,
                "containerID": format!("containerd://{:064x}", fastrand::u128(..)),
                "state": {"running": {"startedAt": TIME}},
            })
        };
        json!({
            "metadata": metadata(
                app,
                &pod_name(number),
                Some(("ReplicaSet", revision_name(app, 0)))
            ),
            "spec": {
                "nodeName": node_name(node),
                "containers": [container("app"), container("proxy")],
                "initContainers": [container("setup")],
            },
            "status": {
                "phase": "Running",
                "qosClass": "Guaranteed",
                "hostIP": ip(11, node),
                "podIPs": [{"ip": ip(10, number)}],
                "startTime": TIME,
                "conditions": conditions(
                    &["Initialized", "Ready", "ContainersReady", "PodScheduled"],
                    "True"
                ),
                "containerStatuses": [status("app"), status("proxy")],
                "initContainerStatuses": [status("setup")],
            },
        })
    }
}

fn node(number: usize) -> Value {
    let amounts = json!({
        "cpu": "16",
        "memory": "64Gi",
        "pods": "110",
        "ephemeral-storage": "80Gi",
        "hugepages-2Mi": "0",
    });
    let system = json!({
        "kernelVersion": "6.12.40",
        "osImage": "Amazon Linux 2023",
        "systemUUID": format!("{number:036}"),
    });
    json!({
        "metadata": {"name": node_name(number), "resourceVersion": "1", "creationTimestamp": TIME},
        "spec": {"providerID": format!("aws:///eu-west-1a/i-{number:017}")},
        "status": {
            "capacity": amounts,
            "allocatable": amounts,
            "nodeInfo": system,
            "conditions": conditions(
                &["Ready", "MemoryPressure", "DiskPressure", "PIDPressure"],
                "False"
            ),
        },
    })
}
