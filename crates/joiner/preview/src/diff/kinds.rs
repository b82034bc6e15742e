//! Identifies objects, so that the two sides of a diff can be matched, and holds the schemas of
//! custom resources.

use std::collections::{HashMap, HashSet};
use std::fmt;

use joiner_apimachinery::json::{self, text};
use serde::Serialize;
use serde_json::Value;

use super::prune::Pruner;

/// The built-in kinds that are cluster-scoped, besides those whose names start with `Cluster`.
const CLUSTER_SCOPED_KINDS: [&str; 22] = [
    "APIService",
    "CSIDriver",
    "CSINode",
    "CertificateSigningRequest",
    "CustomResourceDefinition",
    "DeviceClass",
    "FlowSchema",
    "IngressClass",
    "MutatingAdmissionPolicy",
    "MutatingAdmissionPolicyBinding",
    "MutatingWebhookConfiguration",
    "Namespace",
    "Node",
    "PersistentVolume",
    "PriorityClass",
    "PriorityLevelConfiguration",
    "RuntimeClass",
    "StorageClass",
    "ValidatingAdmissionPolicy",
    "ValidatingAdmissionPolicyBinding",
    "ValidatingWebhookConfiguration",
    "VolumeAttachment",
];

/// What identifies an object on both sides of a diff. The API version is not part of it.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct DiffKey {
    pub kind: String,
    /// This is empty for the core group.
    pub group: String,
    pub namespace: Option<String>,
    pub name: String,
}

impl fmt::Display for DiffKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.namespace {
            Some(namespace) => write!(f, "{} {namespace}/{}", self.kind, self.name),
            None => write!(f, "{} {}", self.kind, self.name),
        }
    }
}

/// What is known about kinds: which are cluster-scoped, and the schemas of custom resources.
pub struct KindRegistry {
    namespace: String,
    /// The schemas, by `apiVersion` and kind.
    schemas: HashMap<(String, String), Value>,
    /// The API server's OpenAPI documents, by `apiVersion`.
    served: HashMap<String, Value>,
    /// The group and kind of each resource that was found to be cluster-scoped.
    cluster_scoped: HashSet<(String, String)>,
}

impl KindRegistry {
    /// Creates a registry in which objects that name no namespace belong to `namespace`.
    pub fn new(namespace: &str) -> Self {
        Self {
            namespace: namespace.to_owned(),
            schemas: HashMap::new(),
            served: HashMap::new(),
            cluster_scoped: HashSet::new(),
        }
    }

    /// Records the schema and scope of a CustomResourceDefinition. Any other object is ignored.
    pub fn learn(&mut self, object: &Value) {
        if object["kind"] != "CustomResourceDefinition" {
            return;
        }
        let spec = &object["spec"];
        let kind = text(&spec["names"]["kind"]);
        for version in json::items(&spec["versions"]) {
            let api_version = format!("{}/{}", text(&spec["group"]), text(&version["name"]));
            self.schemas.insert(
                (api_version, kind.to_owned()),
                version["schema"]["openAPIV3Schema"].clone(),
            );
        }
        if spec["scope"] == "Cluster" {
            self.set_cluster_scoped(text(&spec["group"]), kind);
        }
    }

    /// Records the API server's OpenAPI v3 document of an `apiVersion`.
    pub fn learn_served(&mut self, api_version: &str, document: Value) {
        self.served.insert(api_version.to_owned(), document);
    }

    /// Drops the fields of a manifest that the API server would not store, and returns their paths.
    /// Nothing is dropped if the kind's schema is not known.
    pub fn prune(&self, manifest: &mut Value, stored: &Value) -> Vec<String> {
        let served = self.served.get(text(&manifest["apiVersion"]));
        match (self.schema(manifest), served) {
            (Some(schema), _) => Pruner::custom(schema, manifest, stored),
            (None, Some(document)) => Pruner::served(document, manifest, stored),
            (None, None) => Vec::new(),
        }
    }

    /// Records that a kind is cluster-scoped.
    pub fn set_cluster_scoped(&mut self, group: &str, kind: &str) {
        self.cluster_scoped
            .insert((group.to_owned(), kind.to_owned()));
    }

    /// Identifies an object. Returns `None` for a document that is not a Kubernetes object.
    pub fn id(&self, object: &Value) -> Option<DiffKey> {
        let kind = object["kind"].as_str()?.to_owned();
        let metadata = &object["metadata"];
        let group = object["apiVersion"]
            .as_str()?
            .split_once('/')
            .map_or("", |(group, _)| group)
            .to_owned();
        let is_cluster_scoped = self.cluster_scoped.contains(&(group.clone(), kind.clone()))
            || is_built_in(&group)
                && (kind.starts_with("Cluster") || CLUSTER_SCOPED_KINDS.contains(&kind.as_str()));
        let namespace = metadata["namespace"]
            .as_str()
            .filter(|name| !name.is_empty())
            .unwrap_or(&self.namespace);
        let name = metadata["name"]
            .as_str()
            .or(metadata["generateName"].as_str())?
            .to_owned();
        let namespace = if is_cluster_scoped {
            None
        } else {
            Some(namespace.to_owned())
        };
        Some(DiffKey {
            kind,
            group,
            namespace,
            name,
        })
    }

    pub(super) fn schema(&self, object: &Value) -> Option<&Value> {
        self.schemas.get(&(
            text(&object["apiVersion"]).to_owned(),
            text(&object["kind"]).to_owned(),
        ))
    }
}

pub(super) fn is_built_in(group: &str) -> bool {
    !group.contains('.') || group.ends_with(".k8s.io")
}

pub fn is_node_or_claim(object: &Value) -> bool {
    object["kind"] == "Node" || object["kind"] == "NodeClaim"
}

/// Whether the cluster makes such an object by itself, so that nobody applies or removes it.
pub fn is_cluster_managed(object: &Value) -> bool {
    let mut owners = json::items(&object["metadata"]["ownerReferences"]);
    let is_running = object["kind"] == "Pod"
        && object["spec"]["nodeName"].is_string()
        && object["status"].is_object();
    let kept_by_cluster = ["CSINode", "Event", "VolumeAttachment"]
        .iter()
        .any(|kind| object["kind"] == *kind);
    is_node_or_claim(object)
        || is_running
        || kept_by_cluster
        || owners.any(|owner| owner["controller"] == true)
}
