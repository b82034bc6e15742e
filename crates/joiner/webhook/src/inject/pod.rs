//! Declares the fields of a pod that injection reads. The lists that it adds to are kept as they
//! came, so that no field is lost.

use joiner_k8s_client::json::items;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::fields::TextMap;

const OS: &str = "kubernetes.io/os";

/// A pod in an admission request. It parses only what injection needs, since every new pod waits
/// for it.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct IncomingPod {
    pub metadata: Metadata,
    pub spec: Spec,
}

/// The pod's `metadata`.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub name: String,
    pub generate_name: String,
    pub labels: TextMap,
    pub annotations: TextMap,
    pub owner_references: Vec<Owner>,
}

/// One of the pod's `ownerReferences`.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Owner {
    pub api_version: String,
    pub kind: String,
    pub name: String,
    pub uid: String,
    pub controller: bool,
}

/// The pod's `spec`.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    pub containers: Vec<Container>,
    pub init_containers: Vec<Container>,
    pub volumes: Vec<Named>,
    pub node_name: String,
    pub priority_class_name: String,
    pub host_network: bool,
    pub security_context: Value,
    /// The pod-level resources.
    pub resources: Value,
    node_selector: TextMap,
    affinity: Value,
    os: Named,
}

/// A field of which only the name matters.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct Named {
    pub name: String,
}

/// A container or an init container.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Container {
    pub name: String,
    pub image: String,
    pub env: Vec<Variable>,
    pub env_from: Vec<Value>,
    pub volume_mounts: Vec<Value>,
    pub security_context: Value,
}

/// An environment variable.
#[derive(Debug, Clone, Default, PartialEq, Deserialize, Serialize)]
pub struct Variable {
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value: Option<String>,
    /// This holds `valueFrom`, and any field that a later release of Kubernetes adds.
    #[serde(flatten)]
    pub source: Map<String, Value>,
}

impl IncomingPod {
    pub fn owner(&self) -> Option<&Owner> {
        let owners = &self.metadata.owner_references;
        owners
            .iter()
            .find(|owner| owner.controller)
            .or(owners.first())
    }

    /// Returns the kind and name of the pod's workload.
    pub fn workload(&self) -> Option<(&str, &str)> {
        let Owner { kind, name, .. } = self.owner()?;
        Some(joiner_k8s_client::pod::workload_of(kind, name, |key| {
            self.metadata.labels.get(key).map(String::as_str)
        }))
    }

    pub fn is_for_windows(&self) -> bool {
        let spec = &self.spec;
        let required =
            &spec.affinity["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
        let asks_for_it = |rule: &Value| {
            rule["key"] == OS
                && rule["operator"] == "In"
                && items(&rule["values"]).all(|value| value == "windows")
        };
        let terms = items(&required["nodeSelectorTerms"])
            .map(|term| items(&term["matchExpressions"]).any(asks_for_it));
        spec.os.name == "windows"
            || spec.node_selector.get(OS).is_some_and(|os| os == "windows")
            || terms.reduce(|a, b| a && b) == Some(true)
    }

    pub fn is_infrastructure(&self) -> bool {
        self.spec.host_network || self.spec.priority_class_name.starts_with("system-")
    }
}
