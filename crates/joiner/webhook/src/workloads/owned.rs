//! Describes the objects that a resource owns, and takes them over from the CloudWatch operator.

use joiner_k8s_client::Collection;
use joiner_k8s_client::json::items;
use serde_json::{Value, json};

use crate::calls::MANAGER;

/// The CloudWatch operator's name among an object's field managers.
const OPERATOR: &str = "manager";

/// The kinds of object that are made for a resource.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum OwnedKind {
    ServiceAccount,
    ConfigMap,
    Service,
    DaemonSet,
    Deployment,
    StatefulSet,
}

impl OwnedKind {
    pub const ALL: [Self; 6] = [
        Self::ServiceAccount,
        Self::ConfigMap,
        Self::Service,
        Self::DaemonSet,
        Self::Deployment,
        Self::StatefulSet,
    ];

    pub fn kind(self) -> &'static str {
        [
            "ServiceAccount",
            "ConfigMap",
            "Service",
            "DaemonSet",
            "Deployment",
            "StatefulSet",
        ][self as usize]
    }

    pub fn is_workload(self) -> bool {
        self >= Self::DaemonSet
    }

    pub fn api_version(self) -> &'static str {
        if self.is_workload() { "apps/v1" } else { "v1" }
    }

    pub fn collection(self, namespace: &str) -> Collection {
        let group = if self.is_workload() { "apps" } else { "" };
        let plural = self.kind().to_lowercase() + "s";
        Collection::new(group, "v1", self.kind(), &plural).in_namespace(namespace)
    }
}

pub fn is_owned(object: &Value, resource: &Value) -> bool {
    items(&object["metadata"]["ownerReferences"])
        .any(|owner| owner["uid"] == resource["metadata"]["uid"])
}

/// Returns values that change whenever the object does. For a kind with a generation, a change of
/// the status does not count.
pub fn revision(object: &Value) -> [&Value; 2] {
    let metadata = &object["metadata"];
    [
        &metadata["uid"],
        metadata
            .get("generation")
            .unwrap_or(&metadata["resourceVersion"]),
    ]
}

/// Returns a patch that makes the CloudWatch operator's fields ours, so that an apply removes those
/// that are no longer wanted.
pub fn takeover(object: &Value) -> Option<Value> {
    let metadata = &object["metadata"];
    let mut managers: Vec<_> = items(&metadata["managedFields"]).cloned().collect();
    if managers.iter().any(|entry| entry["manager"] == MANAGER) {
        return None;
    }
    let entry = managers
        .iter_mut()
        .find(|entry| entry["manager"] == OPERATOR && entry["subresource"].is_null())?;
    entry["manager"] = MANAGER.into();
    entry["operation"] = "Apply".into();
    Some(json!({
        "metadata": {"resourceVersion": metadata["resourceVersion"], "managedFields": managers},
    }))
}
