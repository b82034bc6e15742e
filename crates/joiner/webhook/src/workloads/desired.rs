//! Builds the objects of one resource from its kind's defaults and its spec, which overrides them.

use std::collections::BTreeMap;

use joiner_k8s_client::json::{self, entries, items, remove_nulls, text};
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use super::OwnedKind;
use crate::calls::MANAGER;
use crate::fields::TextMap;

pub const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
const CONTAINER_FIELDS: [&str; 7] = [
    "command",
    "envFrom",
    "imagePullPolicy",
    "lifecycle",
    "resources",
    "securityContext",
    "workingDir",
];
const POD_FIELDS: [&str; 10] = [
    "affinity",
    "hostNetwork",
    "imagePullSecrets",
    "initContainers",
    "nodeSelector",
    "priorityClassName",
    "shareProcessNamespace",
    "terminationGracePeriodSeconds",
    "tolerations",
    "topologySpreadConstraints",
];

/// A ConfigMap that is created for a resource and mounted in its pods.
pub struct MountedConfigMap {
    pub name: String,
    pub volume: &'static str,
    pub path: &'static str,
    pub files: TextMap,
}

/// Everything that the objects of one resource are built from.
pub struct DesiredWorkloads {
    pub workload: OwnedKind,
    pub component: &'static str,
    /// The resource's spec, with the defaults filled in.
    pub spec: Value,
    /// The container's name. It is the CloudWatch operator's, so that its workloads can be taken
    /// over.
    pub container: &'static str,
    pub args: Vec<String>,
    /// An entry of `env`, `volumes` or `mounts` gives way to one in the spec with the same name or
    /// path.
    pub env: Vec<Value>,
    pub volumes: Vec<Value>,
    pub mounts: Vec<Value>,
    pub config_maps: Vec<MountedConfigMap>,
    /// The name of each Service, and what its `spec` has besides the ports and the selector.
    pub services: Vec<(String, Value)>,
    pub ports: Vec<Value>,
    /// Any other text whose change must restart the pods, such as a certificate.
    pub inputs: String,
}

pub fn from_field(name: &str, path: &str) -> Value {
    json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}})
}

/// Returns the spec's own entries, and then those of `defaults` whose `key` the spec lacks.
fn merged(own: &Value, defaults: impl IntoIterator<Item = Value>, key: &str) -> Vec<Value> {
    let identity = |entry: &Value| text(&entry[key]).trim_end_matches('/').to_owned();
    let added = defaults
        .into_iter()
        .filter(|entry| items(own).all(|known| identity(known) != identity(entry)));
    items(own).cloned().chain(added).collect()
}

impl DesiredWorkloads {
    /// Builds the objects. If the workload exists, `selector` is its selector, which can never
    /// change.
    pub fn objects(&self, owner: &Value, selector: Option<&Value>) -> Vec<(OwnedKind, Value)> {
        let name = json::name(owner);
        let own_selector = json!({
            "app.kubernetes.io/name": name,
            "app.kubernetes.io/component": self.component,
            MANAGED_BY: MANAGER,
        });
        let selector = selector.unwrap_or(&own_selector);
        let mut parts = Vec::new();
        let account = self.spec["serviceAccount"]
            .as_str()
            .filter(|account| !account.is_empty());
        if account.is_none() {
            parts.push((OwnedKind::ServiceAccount, name, json!({})));
        }
        parts.extend(
            self.config_maps
                .iter()
                .map(|map| (OwnedKind::ConfigMap, &*map.name, json!({"data": map.files}))),
        );
        parts.push((
            self.workload,
            name,
            json!({"spec": self.workload_spec(name, account.unwrap_or(name), selector)}),
        ));
        let services = if self.ports.is_empty() {
            &[][..]
        } else {
            &self.services
        };
        for (name, spec) in services {
            let port = |port: &Value| {
                ["name", "port", "protocol", "targetPort", "appProtocol"]
                    .map(|key| (key, port[key].clone()))
            };
            let mut spec = spec.clone();
            spec["ports"] = self
                .ports
                .iter()
                .map(|own| json!(BTreeMap::from(port(own))))
                .collect();
            spec["selector"] = selector.clone();
            parts.push((OwnedKind::Service, name, json!({"spec": spec})));
        }
        parts
            .into_iter()
            .map(|(child, name, body)| (child, self.object(owner, child, name, body)))
            .collect()
    }

    fn object(&self, owner: &Value, child: OwnedKind, name: &str, mut object: Value) -> Value {
        let metadata = &owner["metadata"];
        let reference = json!({
            "apiVersion": owner["apiVersion"],
            "kind": owner["kind"],
            "name": metadata["name"],
            "uid": metadata["uid"],
            "controller": true,
        });
        // The CloudWatch agent finds the exporters' Services by `k8s-app`.
        let labels = json!({
            MANAGED_BY: MANAGER,
            "app.kubernetes.io/component": self.component,
            "k8s-app": name,
        });
        object["apiVersion"] = child.api_version().into();
        object["kind"] = child.kind().into();
        object["metadata"] =
            json!({"name": name, "labels": labels, "ownerReferences": [reference]});
        remove_nulls(&mut object);
        object
    }

    fn workload_spec(&self, name: &str, account: &str, selector: &Value) -> Value {
        let spec = &self.spec;
        let with = |own: &Value, added: &Value| -> Map<_, _> {
            entries(own)
                .chain(entries(added))
                .map(|(key, value)| (key.clone(), value.clone()))
                .collect()
        };
        let metadata = json!({
            "labels": with(&spec["podLabels"], selector),
            "annotations": with(
                &spec["podAnnotations"],
                &json!({"observability.joiner.sh/inputs": self.digest()})
            ),
        });
        let mut own = json!({
            "selector": {"matchLabels": selector},
            "template": {"metadata": metadata, "spec": self.pod(account)},
        });
        // An empty strategy is left out, since a later apply would not fill in its defaults.
        let stated = |field: &str| {
            json!(Some(&spec[field]).filter(|strategy| entries(strategy).next().is_some()))
        };
        match self.workload {
            OwnedKind::Deployment => {
                own["replicas"] = spec["replicas"].clone();
                own["strategy"] = stated("deploymentUpdateStrategy");
            }
            OwnedKind::StatefulSet => {
                own["replicas"] = spec["replicas"].clone();
                own["serviceName"] = name.into();
                own["podManagementPolicy"] = "Parallel".into();
                own["volumeClaimTemplates"] = spec["volumeClaimTemplates"].clone();
            }
            _ => own["updateStrategy"] = stated("updateStrategy"),
        }
        own
    }

    fn digest(&self) -> String {
        let files: Vec<_> = self.config_maps.iter().map(|map| &map.files).collect();
        let digest = Sha256::digest(json!([files, self.inputs]).to_string());
        digest
            .iter()
            .take(8)
            .map(|byte| format!("{byte:02x}"))
            .collect()
    }

    fn pod(&self, account: &str) -> Value {
        let spec = &self.spec;
        let maps = || self.config_maps.iter();
        let mounts = maps()
            .map(|map| json!({"name": map.volume, "mountPath": map.path}))
            .chain(self.mounts.clone());
        let mounts = merged(&spec["volumeMounts"], mounts, "mountPath");
        let volumes =
            maps().map(|map| json!({"name": map.volume, "configMap": {"name": map.name}}));
        let is_mounted =
            |volume: &Value| mounts.iter().any(|mount| mount["name"] == volume["name"]);
        let volumes = merged(
            &spec["volumes"],
            volumes.chain(self.volumes.clone()).filter(is_mounted),
            "name",
        );
        let port = |port: &Value| {
            let number = if port["targetPort"].as_u64().is_some_and(|target| target > 0) {
                "targetPort"
            } else {
                "port"
            };
            json!({
                "name": port["name"], "containerPort": port[number],
                "protocol": port["protocol"], "hostPort": port["hostPort"],
            })
        };
        let mut container = json!({
            "name": self.container,
            "image": spec["image"],
            "args": self.args,
            "env": merged(&spec["env"], self.env.clone(), "name"),
            "ports": self.ports.iter().map(port).collect::<Value>(),
            "volumeMounts": mounts,
        });
        CONTAINER_FIELDS
            .into_iter()
            .for_each(|field| container[field] = spec[field].clone());
        let containers: Value = std::iter::once(container)
            .chain(items(&spec["additionalContainers"]).cloned())
            .collect();
        let mut pod = json!({
            "serviceAccountName": account,
            "securityContext": spec["podSecurityContext"],
            "dnsPolicy": if spec["hostNetwork"] == true {
                "ClusterFirstWithHostNet"
            } else { "ClusterFirst" },
            "containers": containers,
            "volumes": volumes,
        });
        POD_FIELDS
            .into_iter()
            .for_each(|field| pod[field] = spec[field].clone());
        pod
    }
}

/// Returns `defaults`, with each field replaced that the resource states.
pub fn spec_over(resource: &Value, mut defaults: Value) -> Value {
    let is_stated = |value: &Value| !value.is_null() && value != "" && *value != json!({});
    for (field, value) in entries(&resource["spec"]).filter(|(_, value)| is_stated(value)) {
        defaults[field] = value.clone();
    }
    defaults
}

/// Returns the spec's ports. Each gets a protocol, which is part of a port's identity.
pub fn stated_ports(spec: &Value) -> Vec<Value> {
    let with_protocol = |port: &Value| {
        let mut own = json!({"protocol": "TCP"});
        json_patch::merge(&mut own, port);
        own
    };
    items(&spec["ports"])
        .filter(|port| port.is_object())
        .map(with_protocol)
        .collect()
}
