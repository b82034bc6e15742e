//! Turns the engine's patches into the JSON that the API server takes.

use joiner_k8s_manifests::write;
use joiner_model::{Kind, MetaPatch, NodePatch, Patch, keys};
use serde_json::{Map, Value, json};

/// A patch as the API server takes it.
pub struct Body {
    /// Whether the patch goes to the `status` subresource.
    pub status: bool,
    pub patch: kube::api::Patch<Value>,
}

/// Builds the body of a patch. With a resource `version`, the server refuses the patch if the
/// object has changed since.
pub fn body(kind: Kind, patch: &Patch, version: Option<&str>) -> Body {
    let status = match patch {
        Patch::Meta(meta) => {
            return Body {
                status: false,
                patch: kube::api::Patch::Merge(custom_resource(kind, meta, version)),
            };
        }
        Patch::Node(patch) => {
            return Body {
                status: false,
                patch: kube::api::Patch::Strategic(node(patch, version)),
            };
        }
        Patch::ClaimStatus(status) => write::claim_status(status),
        Patch::PoolStatus(status) => write::pool_status(status),
        Patch::ClassStatus(status) => write::class_status(status),
        Patch::OverlayStatus(conditions) => write::overlay_status(conditions),
        Patch::BufferStatus(status) => write::buffer_status(status),
    };
    // This is a JSON patch, because a merge patch would keep the fields that the new status lacks.
    let precondition = version.map(
        |version| json!({"op": "replace", "path": "/metadata/resourceVersion", "value": version}),
    );
    let steps = precondition
        .into_iter()
        .chain([json!({"op": "add", "path": "/status", "value": status})])
        .collect();
    let steps = serde_json::from_value(steps).expect("these steps are a JSON patch");
    Body {
        status: true,
        patch: kube::api::Patch::Json(steps),
    }
}

fn metadata(patch: &MetaPatch, version: Option<&str>) -> Value {
    let mut metadata = Map::new();
    for (field, changes) in [
        ("labels", &patch.labels),
        ("annotations", &patch.annotations),
    ] {
        if !changes.is_empty() {
            metadata.insert(field.into(), json!(changes));
        }
    }
    metadata.extend(version.map(|version| ("resourceVersion".into(), version.into())));
    metadata.into()
}

/// Custom resources take no strategic merge patch, so the whole list of finalizers is written.
fn custom_resource(kind: Kind, patch: &MetaPatch, version: Option<&str>) -> Value {
    let mut metadata = metadata(patch, version);
    if let Some(present) = patch.finalizer {
        let own = if kind == Kind::NodeClass {
            keys::CLASS_FINALIZER
        } else {
            keys::TERMINATION_FINALIZER
        };
        metadata["finalizers"] = patch
            .other_finalizers
            .iter()
            .map(String::as_str)
            .chain(present.then_some(own))
            .collect();
    }
    json!({"metadata": metadata})
}

fn node(patch: &NodePatch, version: Option<&str>) -> Value {
    let mut body = json!({"metadata": metadata(&patch.meta, version)});
    if let Some(present) = patch.meta.finalizer {
        let field = if present {
            "finalizers"
        } else {
            "$deleteFromPrimitiveList/finalizers"
        };
        body["metadata"][field] = json!([keys::TERMINATION_FINALIZER]);
    }
    if let Some((name, uid)) = &patch.owner {
        body["metadata"]["ownerReferences"] = json!([
            {
                "apiVersion": "karpenter.sh/v1",
                "kind": "NodeClaim",
                "name": name,
                "uid": uid,
                "blockOwnerDeletion": true,
            }
        ]);
    }
    if let Some(taints) = &patch.taints {
        body["spec"]["taints"] = json!(taints);
    }
    if let Some(cordoned) = patch.cordoned {
        body["spec"]["unschedulable"] = cordoned.into();
    }
    body
}
