//! Writes pods and DaemonSets.

use joiner_model::keys;
use serde_json::{Value, json};

use super::{
    OVERHEAD_MILLICORES, Reader, TIME, node_selector, non_empty, quantities, without_nulls,
};
use crate::case::{Amounts, Case, InlineDisk, Node, Pod, PodTerm, RequestStyle, Spread, Template};

const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";
const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";

impl Case {
    pub(crate) fn pod(&self, pod: &Pod, reader: Reader) -> Value {
        let owner = format!(
            "{}-{}",
            self.name,
            pod.template
                .labels
                .get("app")
                .map_or("none", String::as_str)
        );
        self.owned_pod(pod, "ReplicaSet", &owner, reader)
    }

    pub(super) fn daemon_pod(&self, daemon: &Pod, node: &Node, reader: Reader) -> Value {
        let pod = Pod {
            name: format!("{}-{}", daemon.name, node.name),
            node: Some(node.name.clone()),
            ..daemon.clone()
        };
        self.owned_pod(&pod, "DaemonSet", &daemon.name, reader)
    }

    pub(super) fn daemon_set(&self, daemon: &Pod) -> Value {
        let Template {
            namespace, labels, ..
        } = &daemon.template;
        without_nulls(json!({
            "apiVersion": "apps/v1", "kind": "DaemonSet",
            "metadata": {"name": daemon.name, "namespace": namespace},
            "spec": {
                "selector": {"matchLabels": labels},
                "template": {"metadata": {"labels": labels}, "spec": self.pod_spec(daemon, Reader::Joiner)},
            },
        }))
    }

    fn owned_pod(&self, pod: &Pod, kind: &str, owner: &str, reader: Reader) -> Value {
        let owner = json!({"apiVersion": "apps/v1", "kind": kind, "name": owner, "uid": owner, "controller": true});
        let mut object = json!({
            "apiVersion": "v1", "kind": "Pod",
            "metadata": {
                "name": pod.name, "namespace": pod.template.namespace, "labels": pod.template.labels,
                "ownerReferences": [owner], "deletionTimestamp": pod.terminating.then_some(TIME),
            },
        });
        object["spec"] = self.pod_spec(pod, reader);
        without_nulls(object)
    }

    fn pod_spec(&self, pod: &Pod, reader: Reader) -> Value {
        let template = &pod.template;
        let tolerations = template.tolerations.iter().map(|it| {
            let operator = if it.value.is_some() {
                "Equal"
            } else {
                "Exists"
            };
            json!({"key": it.key, "operator": operator, "value": it.value, "effect": it.effect})
        });
        let spreads = template
            .spreads
            .iter()
            .map(|spread| self.spread(spread, reader));
        let preferred = non_empty(template.preferred_node_term.clone())
            .map(|term| json!([{"weight": 10, "preference": {"matchExpressions": term}}]));
        let node_affinity = (preferred.is_some() || !template.node_terms.is_empty())
            .then(|| json!({REQUIRED: node_selector(&template.node_terms), PREFERRED: preferred}));
        let mut spec = json!({
            "nodeName": pod.node,
            "priorityClassName": template.priority_class,
            "hostNetwork": template.host_network.then_some(true),
            "nodeSelector": template.node_selector,
            "tolerations": non_empty(tolerations.collect()),
            "topologySpreadConstraints": non_empty(spreads.collect()),
            "affinity": {
                "nodeAffinity": node_affinity,
                "podAffinity": self.pod_affinity(&template.affinity, reader),
                "podAntiAffinity": self.pod_affinity(&template.anti_affinity, reader),
            },
            "volumes": non_empty(volumes(pod)),
            "resourceClaims": template.devices.as_ref().map(|_| json!([{"name": "device", "resourceClaimName": pod.name}])),
        });
        add_containers(&mut spec, template);
        spec
    }

    fn spread(&self, spread: &Spread, reader: Reader) -> Value {
        json!({
            "topologyKey": self.topology_key(&spread.key, reader),
            "labelSelector": {"matchExpressions": spread.selector.requirements},
            "matchLabelKeys": non_empty(spread.selector.same.clone()),
            "maxSkew": spread.max_skew,
            "minDomains": spread.min_domains,
            "nodeAffinityPolicy": spread.ignores_affinity.then_some("Ignore"),
            "nodeTaintsPolicy": spread.honors_taints.then_some("Honor"),
            "whenUnsatisfiable": if spread.preferred { "ScheduleAnyway" } else { "DoNotSchedule" },
        })
    }

    fn pod_affinity(&self, terms: &[PodTerm], reader: Reader) -> Option<Value> {
        let write = |term: &PodTerm| {
            json!({
                "topologyKey": self.topology_key(&term.key, reader),
                "labelSelector": {"matchExpressions": term.selector.requirements},
                "matchLabelKeys": non_empty(term.selector.same.clone()),
                "mismatchLabelKeys": non_empty(term.selector.different.clone()),
                "namespaces": non_empty(term.namespaces.clone()),
                "namespaceSelector": term.namespace_selector.as_ref().map(|it| json!({"matchExpressions": it})),
            })
        };
        let required = terms.iter().filter(|term| !term.preferred).map(write);
        let preferred = terms.iter().filter(|term| term.preferred);
        let preferred = preferred.map(|term| json!({"weight": 10, "podAffinityTerm": write(term)}));
        (!terms.is_empty()).then(|| json!({REQUIRED: non_empty(required.collect()), PREFERRED: non_empty(preferred.collect())}))
    }
}

/// Writes the containers so that the pod's requests come to the template's total.
fn add_containers(spec: &mut Value, template: &Template) {
    let [cpu, memory, gpus, _] = template.requests.0;
    let only_cpu = |cpu| json!({"requests": quantities(Amounts([cpu, 0, 0, 0]))});
    let init = |cpu| json!({"name": "init", "image": "app", "resources": only_cpu(cpu)});
    let own_cpu = match template.request_style {
        None | Some(RequestStyle::LimitsOnly) => cpu,
        Some(RequestStyle::InitContainer) => {
            spec["initContainers"] = json!([init(cpu)]);
            cpu / 2
        }
        Some(RequestStyle::Sidecar) => {
            spec["initContainers"] = json!([init(cpu / 2)]);
            spec["initContainers"][0]["restartPolicy"] = json!("Always");
            cpu - cpu / 2
        }
        Some(RequestStyle::PodLevel) => {
            spec["resources"] = only_cpu(cpu);
            cpu / 2
        }
        Some(RequestStyle::Overhead) => {
            spec["runtimeClassName"] = json!("sandbox");
            cpu - OVERHEAD_MILLICORES
        }
    };
    let own = quantities(Amounts([own_cpu, memory, gpus, 0]));
    let mut resources = match template.request_style {
        Some(RequestStyle::LimitsOnly) => json!({"limits": own}),
        _ => json!({"requests": own}),
    };
    if gpus > 0 {
        resources["limits"][keys::NVIDIA_GPU] = json!(gpus.to_string());
    }
    // On the host's network, the API server takes the host port from the container port.
    let ports = template.ports.iter().map(|port| {
        json!({
            "containerPort": port.number, "protocol": port.protocol,
            "hostPort": (!template.host_network).then_some(port.number),
            "hostIP": (!template.host_network).then_some(&port.address),
        })
    });
    spec["containers"] = json!([{"name": "main", "image": "app", "resources": resources, "ports": non_empty(ports.collect())}]);
}

fn volumes(pod: &Pod) -> Vec<Value> {
    let claims = pod
        .claims
        .iter()
        .map(|claim| json!({"name": claim, "persistentVolumeClaim": {"claimName": claim}}));
    let disk = pod.template.disk.as_ref().map(|disk| match disk {
        InlineDisk::Ebs { id } => json!({"name": "disk", "awsElasticBlockStore": {"volumeID": id}}),
        InlineDisk::Iscsi { id, read_only } => {
            let iqn = format!("iqn.2026-01.com.example:{id}");
            json!({"name": "disk", "iscsi": {"targetPortal": "127.0.0.1", "iqn": iqn, "lun": 0, "readOnly": read_only}})
        }
    });
    claims.chain(disk).collect()
}
