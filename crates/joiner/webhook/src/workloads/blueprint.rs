//! The objects of one resource: what its kind supplies, under what its spec says.

use std::collections::BTreeMap;

use joiner_k8s_client::json::{self, entries, items, remove_nulls, text};
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use super::Child;
use crate::calls::MANAGER;
use crate::fields::TextMap;

pub const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
const CONTAINER_FIELDS: [&str; 7] =
    ["command", "envFrom", "imagePullPolicy", "lifecycle", "resources", "securityContext", "workingDir"];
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

/// A ConfigMap that is made and mounted.
pub struct Mounted {
    pub name: String,
    pub volume: &'static str,
    pub path: &'static str,
    pub files: TextMap,
}

pub struct Blueprint {
    pub workload: Child,
    pub component: &'static str,
    /// The resource's, with the defaults filled in.
    pub spec: Value,
    /// Names are the CloudWatch operator's, so that its workloads can be taken over.
    pub container: &'static str,
    pub args: Vec<String>,
    /// These three give way to the spec's of the same name or path.
    pub env: Vec<Value>,
    pub volumes: Vec<Value>,
    pub mounts: Vec<Value>,
    pub config_maps: Vec<Mounted>,
    /// Each with its name and what its `spec` has besides ports and selector.
    pub services: Vec<(String, Value)>,
    pub ports: Vec<Value>,
    /// What else the pods must be replaced for when it changes.
    pub inputs: String,
}

pub fn from_field(name: &str, path: &str) -> Value {
    json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}})
}

/// The spec's own entries, then those of `defaults` whose `key` it lacks.
fn merged(own: &Value, defaults: impl IntoIterator<Item = Value>, key: &str) -> Vec<Value> {
    let identity = |entry: &Value| text(&entry[key]).trim_end_matches('/').to_owned();
    let added = defaults.into_iter().filter(|entry| items(own).all(|known| identity(known) != identity(entry)));
    items(own).cloned().chain(added).collect()
}

impl Blueprint {
    /// `selector` is that of the workload, if it exists: it can never change.
    pub fn objects(&self, owner: &Value, selector: Option<&Value>) -> Vec<(Child, Value)> {
        let name = json::name(owner);
        let own_selector =
            json!({"app.kubernetes.io/name": name, "app.kubernetes.io/component": self.component, MANAGED_BY: MANAGER});
        let selector = selector.unwrap_or(&own_selector);
        let mut parts = Vec::new();
        let account = self.spec["serviceAccount"].as_str().filter(|account| !account.is_empty());
        if account.is_none() {
            parts.push((Child::ServiceAccount, name, json!({})));
        }
        parts.extend(self.config_maps.iter().map(|map| (Child::ConfigMap, &*map.name, json!({"data": map.files}))));
        parts.push((self.workload, name, json!({"spec": self.workload_spec(name, account.unwrap_or(name), selector)})));
        for (name, spec) in self.services.iter().filter(|_| !self.ports.is_empty()) {
            let port = |port: &Value| {
                ["name", "port", "protocol", "targetPort", "appProtocol"].map(|key| (key, port[key].clone()))
            };
            let mut spec = spec.clone();
            spec["ports"] = self.ports.iter().map(|own| json!(BTreeMap::from(port(own)))).collect();
            spec["selector"] = selector.clone();
            parts.push((Child::Service, name, json!({"spec": spec})));
        }
        parts.into_iter().map(|(child, name, body)| (child, self.object(owner, child, name, body))).collect()
    }

    fn object(&self, owner: &Value, child: Child, name: &str, mut object: Value) -> Value {
        let metadata = &owner["metadata"];
        let reference = json!({"apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": metadata["name"],
            "uid": metadata["uid"], "controller": true});
        // The CloudWatch agent finds the exporters' Services by `k8s-app`.
        let labels = json!({MANAGED_BY: MANAGER, "app.kubernetes.io/component": self.component, "k8s-app": name});
        object["apiVersion"] = child.api_version().into();
        object["kind"] = child.kind().into();
        object["metadata"] = json!({"name": name, "labels": labels, "ownerReferences": [reference]});
        remove_nulls(&mut object);
        object
    }

    fn workload_spec(&self, name: &str, account: &str, selector: &Value) -> Value {
        let spec = &self.spec;
        let with = |own: &Value, added: &Value| -> Map<_, _> {
            entries(own).chain(entries(added)).map(|(key, value)| (key.clone(), value.clone())).collect()
        };
        let metadata = json!({
            "labels": with(&spec["podLabels"], selector),
            "annotations": with(&spec["podAnnotations"], &json!({"observability.joiner.sh/inputs": self.digest()})),
        });
        let mut own = json!({"selector": {"matchLabels": selector}, "template": {"metadata": metadata, "spec": self.pod(account)}});
        // An empty strategy would not be defaulted on a later apply.
        let stated = |field: &str| json!(Some(&spec[field]).filter(|strategy| entries(strategy).next().is_some()));
        match self.workload {
            Child::Deployment => {
                (own["replicas"], own["strategy"]) = (spec["replicas"].clone(), stated("deploymentUpdateStrategy"))
            }
            Child::StatefulSet => {
                (own["replicas"], own["serviceName"]) = (spec["replicas"].clone(), name.into());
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
        digest.iter().take(8).map(|byte| format!("{byte:02x}")).collect()
    }

    fn pod(&self, account: &str) -> Value {
        let spec = &self.spec;
        let maps = || self.config_maps.iter();
        let mounts = maps().map(|map| json!({"name": map.volume, "mountPath": map.path})).chain(self.mounts.clone());
        let mounts = merged(&spec["volumeMounts"], mounts, "mountPath");
        let volumes = maps().map(|map| json!({"name": map.volume, "configMap": {"name": map.name}}));
        let is_mounted = |volume: &Value| mounts.iter().any(|mount| mount["name"] == volume["name"]);
        let volumes = merged(&spec["volumes"], volumes.chain(self.volumes.clone()).filter(is_mounted), "name");
        let port = |port: &Value| {
            let number =
                if port["targetPort"].as_u64().is_some_and(|target| target > 0) { "targetPort" } else { "port" };
            json!({"name": port["name"], "containerPort": port[number], "protocol": port["protocol"], "hostPort": port["hostPort"]})
        };
        let mut container = json!({
            "name": self.container,
            "image": spec["image"],
            "args": self.args,
            "env": merged(&spec["env"], self.env.clone(), "name"),
            "ports": self.ports.iter().map(port).collect::<Value>(),
            "volumeMounts": mounts,
        });
        CONTAINER_FIELDS.into_iter().for_each(|field| container[field] = spec[field].clone());
        let mut pod = json!({
            "serviceAccountName": account,
            "securityContext": spec["podSecurityContext"],
            "dnsPolicy": if spec["hostNetwork"] == true { "ClusterFirstWithHostNet" } else { "ClusterFirst" },
            "containers": std::iter::once(container).chain(items(&spec["additionalContainers"]).cloned()).collect::<Value>(),
            "volumes": volumes,
        });
        POD_FIELDS.into_iter().for_each(|field| pod[field] = spec[field].clone());
        pod
    }
}

/// `defaults`, with each field replaced that the resource states.
pub fn spec_over(resource: &Value, mut defaults: Value) -> Value {
    let is_stated = |value: &Value| !value.is_null() && value != "" && *value != json!({});
    for (field, value) in entries(&resource["spec"]).filter(|(_, value)| is_stated(value)) {
        defaults[field] = value.clone();
    }
    defaults
}

/// The spec's ports, each with a protocol, which is part of a port's identity.
pub fn stated_ports(spec: &Value) -> Vec<Value> {
    let with_protocol = |port: &Value| {
        let mut own = json!({"protocol": "TCP"});
        json_patch::merge(&mut own, port);
        own
    };
    items(&spec["ports"]).filter(|port| port.is_object()).map(with_protocol).collect()
}
