//! Writes a case as Kubernetes objects.

mod pod;
mod storage;

use joiner_model::keys;
use serde_json::{Value, json};

use crate::case::{
    Amounts, Case, FOREIGN_DEVICES, NAMESPACES, NVIDIA_DEVICES, Node, Operator, Pool, RACK,
    Requirement, TOPOLOGY_KEYS, TRACKED_DRIVER,
};

const DEVICE_API: &str = "resource.k8s.io/v1";
const STORAGE_API: &str = "storage.k8s.io/v1";
const TIME: &str = "2026-01-01T00:00:00Z";
const OVERHEAD_MILLICORES: i64 = 250;

/// Who the objects are written for.
#[derive(Clone, Copy, PartialEq)]
pub enum Reader {
    Joiner,
    /// The scheduler sees many cases at once. Each gets topology keys of its own, so the nodes and
    /// pods of the others are in none of its domains. No filter treats a key specially.
    Scheduler,
}

/// Returns the objects that all cases have in common.
pub fn common() -> Vec<Value> {
    let namespaces = NAMESPACES.map(|name| {
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": {"tier": name}}})
    });
    let priorities = [("low", 10), ("high", 1000)].map(|(name, value)| {
        json!({"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": name}, "value": value})
    });
    let device_classes = [NVIDIA_DEVICES, FOREIGN_DEVICES].map(|name| {
        let selector = json!({"cel": {"expression": format!("device.driver == '{name}'")}});
        json!({"apiVersion": DEVICE_API, "kind": "DeviceClass", "metadata": {"name": name}, "spec": {"selectors": [selector]}})
    });
    let others = [
        json!({
            "apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "sandbox"},
            "handler": "sandbox", "overhead": {"podFixed": {"cpu": format!("{OVERHEAD_MILLICORES}m")}},
        }),
        json!({
            "apiVersion": STORAGE_API, "kind": "CSIDriver", "metadata": {"name": TRACKED_DRIVER},
            "spec": {"storageCapacity": true},
        }),
    ];
    [namespaces, priorities, device_classes, others].concat()
}

impl Case {
    /// Returns the whole cluster as Joiner reads it.
    pub fn manifests(&self) -> Vec<Value> {
        let mut objects = common();
        objects.extend(self.pools.iter().map(pool));
        objects.extend(self.daemons.iter().map(|daemon| self.daemon_set(daemon)));
        objects.extend(self.standing_objects(Reader::Joiner));
        objects.extend(self.pending().map(|pod| self.pod(pod, Reader::Joiner)));
        objects
    }

    /// Returns all that kube-scheduler looks at, but for the pending pods.
    pub(crate) fn standing_objects(&self, reader: Reader) -> Vec<Value> {
        let mut objects = self.storage_objects();
        let has_volumes = self
            .pods
            .iter()
            .any(|pod| !pod.claims.is_empty() || pod.template.disk.is_some());
        let resource_claims = self.resource_claims();
        for node in &self.nodes {
            objects.push(self.node(node, reader));
            objects.extend(
                self.daemons_on(node)
                    .map(|daemon| self.daemon_pod(daemon, node, reader)),
            );
            objects.extend(has_volumes.then(|| storage::csi_node(node)));
            if !resource_claims.is_empty() {
                objects.extend(
                    node.devices
                        .iter()
                        .map(|(driver, count)| resource_slice(node, driver, *count)),
                );
            }
        }
        objects.extend(resource_claims);
        let running = self.pods.iter().filter(|pod| pod.node.is_some());
        objects.extend(running.map(|pod| self.pod(pod, reader)));
        objects
    }

    fn topology_key(&self, key: &str, reader: Reader) -> String {
        match reader {
            Reader::Joiner => key.to_owned(),
            Reader::Scheduler => format!("{}.{key}", self.name),
        }
    }

    fn node(&self, node: &Node, reader: Reader) -> Value {
        let mut labels = node.labels.clone();
        labels.extend(
            TOPOLOGY_KEYS.iter().filter_map(|key| {
                Some((self.topology_key(key, reader), node.label(key)?.to_owned()))
            }),
        );
        // kube-scheduler goes by the taint alone.
        let deleted = (node.leaving && reader == Reader::Joiner).then_some(TIME);
        let mut capacity = node.allocatable;
        capacity.0[0] = node.cpus * 1000;
        json!({
            "apiVersion": "v1", "kind": "Node",
            "metadata": without_nulls(json!({"name": node.name, "labels": labels, "deletionTimestamp": deleted})),
            "spec": {"unschedulable": node.cordoned, "taints": node.taints},
            "status": {
                "capacity": quantities(capacity),
                "allocatable": quantities(node.allocatable),
                "conditions": [{"type": "Ready", "status": "True"}],
            },
        })
    }

    /// Returns a ResourceClaim for each pod that has devices. That of a running pod is allocated.
    fn resource_claims(&self) -> Vec<Value> {
        let mut taken = std::collections::BTreeMap::new();
        let mut claims = Vec::new();
        for pod in &self.pods {
            let Some((class, count)) = &pod.template.devices else {
                continue;
            };
            let request =
                json!({"name": "device", "exactly": {"deviceClassName": class, "count": count}});
            let mut claim = json!({
                "apiVersion": DEVICE_API, "kind": "ResourceClaim",
                "metadata": {"name": pod.name, "namespace": pod.template.namespace},
                "spec": {"devices": {"requests": [request]}},
            });
            if let Some(node) = &pod.node {
                let next = taken.entry((node, class)).or_insert(0);
                let result = |index| json!({"request": "device", "driver": class, "pool": node, "device": format!("device{index}")});
                let results: Vec<_> = (*next..*next + count).map(result).collect();
                *next += count;
                let on_node = Requirement::new(crate::case::NODE_NAME, Operator::In, &[node]);
                claim["status"] = json!({"allocation": {"devices": {"results": results}, "nodeSelector": node_selector(&[vec![on_node]])}});
            }
            claims.push(claim);
        }
        claims
    }
}

fn pool(pool: &Pool) -> Value {
    let mut requirements = pool.requirements.clone();
    if !pool.racks.is_empty() {
        requirements.push(Requirement {
            values: pool.racks.clone(),
            ..Requirement::new(RACK, Operator::In, &[])
        });
    }
    let class = json!({"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": "default"});
    without_nulls(json!({
        "apiVersion": "karpenter.sh/v1", "kind": "NodePool", "metadata": {"name": pool.name},
        "spec": {
            "weight": pool.weight,
            "limits": {"nodes": pool.node_limit, "cpu": pool.cpu_limit},
            "template": {
                "metadata": {"labels": pool.labels},
                "spec": {"nodeClassRef": class, "requirements": requirements, "taints": pool.taints},
            },
        },
    }))
}

fn resource_slice(node: &Node, driver: &str, count: usize) -> Value {
    let devices: Vec<_> = (0..count)
        .map(|index| json!({"name": format!("device{index}")}))
        .collect();
    json!({
        "apiVersion": DEVICE_API, "kind": "ResourceSlice",
        "metadata": {"name": format!("{}-{driver}", node.name)},
        "spec": {
            "driver": driver, "nodeName": node.name, "devices": devices,
            "pool": {"name": node.name, "generation": 1, "resourceSliceCount": 1},
        },
    })
}

fn quantities(amounts: Amounts) -> Value {
    let named = Amounts::NAMES
        .into_iter()
        .zip(amounts.0)
        .filter(|(_, amount)| *amount > 0);
    named
        .map(|(name, amount)| {
            (
                name,
                format!("{amount}{}", if name == keys::CPU { "m" } else { "" }),
            )
        })
        .collect()
}

/// Returns a NodeSelector, or null if there are no terms.
fn node_selector(terms: &[Vec<Requirement>]) -> Value {
    let term = |term: &Vec<Requirement>| {
        let (fields, labels): (Vec<_>, Vec<_>) =
            term.iter().partition(|it| it.key == crate::case::NODE_NAME);
        json!({"matchExpressions": non_empty(labels), "matchFields": non_empty(fields)})
    };
    let terms = non_empty(terms.iter().map(term).collect());
    without_nulls(json!(
        terms.map(|terms| json!({"nodeSelectorTerms": terms}))
    ))
}

fn non_empty<T>(items: Vec<T>) -> Option<Vec<T>> {
    (!items.is_empty()).then_some(items)
}

fn without_nulls(value: Value) -> Value {
    match value {
        Value::Object(fields) => {
            let set = fields.into_iter().filter(|(_, field)| !field.is_null());
            set.map(|(name, field)| (name, without_nulls(field)))
                .collect()
        }
        Value::Array(items) => items.into_iter().map(without_nulls).collect(),
        other => other,
    }
}
