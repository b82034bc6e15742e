//! Writes records as the JSON that the API server takes. Each status function returns the whole
//! value of an object's `status`.

use joiner_model::{
    BufferStatus, ClaimStatus, Condition, Conditions, Node, NodeClaim, NodeClassStatus, PoolStatus,
    Resources, Timestamp, keys,
};
use serde_json::{Value, json};

use crate::resource::KARPENTER_AWS;

const MAX_REASON_CHARS: usize = 1024;
const MAX_MESSAGE_CHARS: usize = 32_768;

/// Writes the metadata and spec of a NodeClaim that is to be created.
pub fn claim(claim: &NodeClaim) -> Value {
    let template = &claim.template;
    let finalizers: Vec<_> = (claim.other_finalizers.iter().map(String::as_str))
        .chain(claim.finalizer.then_some(keys::TERMINATION_FINALIZER))
        .collect();
    let owners = claim
        .pool()
        .zip(claim.pool_uid.as_ref().filter(|uid| !uid.is_empty()))
        .map(|(name, uid)| {
            json!([{
                "apiVersion": "karpenter.sh/v1", "kind": "NodePool",
                "name": name, "uid": uid, "blockOwnerDeletion": true,
            }])
        });
    let mut spec = without_blanks(json!({
        "nodeClassRef": {
            "group": KARPENTER_AWS,
            "kind": "EC2NodeClass",
            "name": template.node_class,
        },
        "resources": {"requests": quantities(&claim.requests)},
        "taints": template.taints,
        "startupTaints": template.startup_taints,
        "expireAfter": template.expire_after.text,
        "terminationGracePeriod": template.termination_grace_period.text,
    }));
    spec["requirements"] = json!(template.requirements);
    let metadata = without_blanks(json!({
        "name": claim.name,
        "labels": claim.labels,
        "annotations": claim.annotations,
        "finalizers": finalizers,
        "ownerReferences": owners,
    }));
    json!({
        "apiVersion": "karpenter.sh/v1",
        "kind": "NodeClaim",
        "metadata": metadata,
        "spec": spec,
    })
}

pub fn claim_status(status: &ClaimStatus) -> Value {
    without_blanks(json!({
        "nodeName": status.node_name,
        "providerID": status.provider_id,
        "imageID": status.image_id,
        "capacity": quantities(&status.capacity),
        "allocatable": quantities(&status.allocatable),
        "lastPodEventTime": status.last_pod_event.map(time),
        "conditions": conditions(&status.conditions),
    }))
}

pub fn pool_status(status: &PoolStatus) -> Value {
    let mut resources = quantities(&status.resources);
    // Dashboards and `kubectl get -o wide` read these even of an empty pool.
    for name in [keys::CPU, keys::MEMORY, keys::PODS, keys::EPHEMERAL_STORAGE] {
        if resources[name].is_null() {
            resources[name] = json!("0");
        }
    }
    resources[keys::NODES] = json!(status.nodes.to_string());
    without_blanks(json!({
        "resources": resources,
        "nodes": status.nodes,
        "nodeClassObservedGeneration": status.node_class_observed_generation,
        "conditions": conditions(&status.conditions),
    }))
}

pub fn class_status(status: &NodeClassStatus) -> Value {
    let mut value = json!(status);
    value["conditions"] = conditions(&status.conditions);
    without_blanks(value)
}

pub fn overlay_status(status: &Conditions) -> Value {
    json!({"conditions": conditions(status)})
}

pub fn buffer_status(status: &BufferStatus) -> Value {
    without_blanks(json!({
        "replicas": status.replicas,
        "provisioningStrategy": crate::schema::ACTIVE_CAPACITY,
        "conditions": conditions(&status.conditions),
    }))
}

/// Writes a Node's status as a kubelet reports it.
pub fn node_status(node: &Node) -> Value {
    let condition = |condition: &Condition| {
        json!({
            "type": condition.kind,
            "status": condition_status(condition.status),
            "reason": condition.reason,
            "message": condition.message,
            "lastTransitionTime": time(condition.since),
        })
    };
    json!({
        "capacity": quantities(&node.capacity),
        "allocatable": quantities(&node.allocatable),
        "conditions": node.conditions.0.iter().map(condition).collect::<Value>(),
    })
}

pub fn quantities(resources: &Resources) -> Value {
    json!(resources.to_quantities())
}

/// Writes the conditions of a custom resource. Reasons and messages are cut to fit the schema, so
/// that no text can make a write fail.
pub fn conditions(conditions: &Conditions) -> Value {
    let condition = |condition: &Condition| {
        json!({
            "type": condition.kind,
            "status": condition_status(condition.status),
            "reason": reason(condition),
            "message": condition.message.chars().take(MAX_MESSAGE_CHARS).collect::<String>(),
            "lastTransitionTime": time(condition.since),
            "observedGeneration": condition.observed_generation,
        })
    };
    conditions.0.iter().map(condition).collect()
}

fn reason(condition: &Condition) -> String {
    let letters = condition
        .reason
        .chars()
        .skip_while(|c| !c.is_ascii_alphabetic());
    let reason: String = letters
        .filter(|c| c.is_ascii_alphanumeric() || *c == '_')
        .take(MAX_REASON_CHARS)
        .collect();
    match condition.status {
        _ if !reason.is_empty() => reason,
        Some(_) => condition.kind.clone(),
        None => "AwaitingReconciliation".to_owned(),
    }
}

fn condition_status(status: Option<bool>) -> &'static str {
    status.map_or("Unknown", |holds| if holds { "True" } else { "False" })
}

/// Kubernetes keeps whole seconds.
fn time(at: Timestamp) -> String {
    format!("{at:.0}")
}

/// Removes the top-level fields that are null or empty.
fn without_blanks(mut object: Value) -> Value {
    if let Some(fields) = object.as_object_mut() {
        fields.retain(|_, value| match value {
            Value::Null => false,
            Value::String(text) => !text.is_empty(),
            Value::Array(items) => !items.is_empty(),
            Value::Object(inner) => !inner.is_empty(),
            _ => true,
        });
    }
    object
}
