//! Carries out the engine's calls to the Kubernetes API.

use joiner_k8s_client::json::{is_deleting, items};
use joiner_k8s_client::{Client, Collection, Error, in_time};
use joiner_k8s_manifests::{Resource, write};
use joiner_model::{ApiCall, ApiError, Kind, ObjectKey};
use kube::api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions};
use kube::core::request::Error as BuildError;
use serde_json::{Value, json};

use crate::patch;

const FIELD_MANAGER: &str = "joiner";

pub fn collection(resource: &Resource) -> Collection {
    Collection::new(
        resource.group,
        resource.version,
        resource.kind,
        resource.plural,
    )
}

fn requests(key: &ObjectKey) -> kube::core::Request {
    let all = collection(Resource::of(key.kind));
    if key.namespace.is_empty() {
        all
    } else {
        all.in_namespace(&key.namespace)
    }
    .requests()
}

/// Returns the verb and kind of a call, for metrics.
pub fn describe(call: &ApiCall) -> (&'static str, Kind) {
    match call {
        ApiCall::CreateClaim(_) => ("CREATE", Kind::NodeClaim),
        ApiCall::Patch { key, .. } | ApiCall::Restart { workload: key, .. } => ("PATCH", key.kind),
        ApiCall::Delete { key, .. } => ("DELETE", key.kind),
        ApiCall::Bind { .. } | ApiCall::Evict { .. } => ("CREATE", Kind::Pod),
        ApiCall::ListPods { .. } => ("LIST", Kind::Pod),
    }
}

/// Sends a call, and returns the objects in its response.
pub async fn send(client: &Client, call: &ApiCall) -> Result<Vec<Value>, Error> {
    let post = PostParams {
        field_manager: Some(FIELD_MANAGER.into()),
        ..Default::default()
    };
    let patching = PatchParams {
        field_manager: Some(FIELD_MANAGER.into()),
        ..Default::default()
    };
    let on_pod = |subresource, pod: &ObjectKey, body: Value| {
        requests(pod).create_subresource(subresource, &pod.name, &post, body.to_string().into())
    };
    let request: Result<_, BuildError> = match call {
        ApiCall::ListPods { node } => return pods_on(client, node).await,
        ApiCall::CreateClaim(claim) => requests(&ObjectKey::claim(&claim.name))
            .create(&post, write::claim(claim).to_string().into()),
        ApiCall::Patch {
            key,
            patch,
            resource_version,
        } => match patch::body(key.kind, patch, resource_version.as_deref()) {
            patch::Body {
                status: true,
                patch,
            } => requests(key).patch_subresource("status", &key.name, &patching, &patch),
            patch::Body {
                status: false,
                patch,
            } => requests(key).patch(&key.name, &patching, &patch),
        },
        ApiCall::Delete { key, uid, grace } => {
            let grace_period_seconds =
                grace.map(|grace| u32::try_from(grace.as_secs().max(0)).unwrap_or(u32::MAX));
            requests(key).delete(
                &key.name,
                &DeleteParams {
                    grace_period_seconds,
                    ..only_uid(uid)
                },
            )
        }
        ApiCall::Bind { pod, uid, node } => {
            let metadata = json!({"name": pod.name, "uid": uid});
            let target = json!({"kind": "Node", "name": node});
            on_pod(
                "binding",
                pod,
                json!({
                    "apiVersion": "v1",
                    "kind": "Binding",
                    "metadata": metadata,
                    "target": target,
                }),
            )
        }
        ApiCall::Evict { pod, uid } => {
            let metadata = json!({"name": pod.name});
            let options = only_uid(uid);
            let eviction = json!({
                "apiVersion": "policy/v1",
                "kind": "Eviction",
                "metadata": metadata,
                "deleteOptions": options,
            });
            on_pod("eviction", pod, eviction)
        }
        ApiCall::Restart { workload, at } => {
            let metadata =
                json!({"annotations": {"kubectl.kubernetes.io/restartedAt": format!("{at:.0}")}});
            let patch = Patch::Merge(json!({"spec": {"template": {"metadata": metadata}}}));
            requests(workload).patch(&workload.name, &patching, &patch)
        }
    };
    let answer: Value =
        in_time(client.request(request.map_err(kube::Error::BuildRequest)?)).await?;
    let is_stored = answer["kind"] == describe(call).1.as_str() && !is_gone(&answer);
    Ok(if is_stored { vec![answer] } else { Vec::new() })
}

async fn pods_on(client: &Client, node: &str) -> Result<Vec<Value>, Error> {
    let mut pods = Vec::new();
    let bound = collection(Resource::of(Kind::Pod)).with_fields(&format!("spec.nodeName={node}"));
    joiner_k8s_client::list(client, &bound, |pod| pods.push(pod))
        .await
        .map(|()| pods)
}

/// Limits a deletion to one uid, which spares a successor of the same name.
fn only_uid(uid: &str) -> DeleteParams {
    let preconditions = (!uid.is_empty()).then(|| Preconditions {
        uid: Some(uid.to_owned()),
        resource_version: None,
    });
    DeleteParams {
        preconditions,
        ..Default::default()
    }
}

/// Whether a response shows an object that has just been removed, which the server also returns.
fn is_gone(object: &Value) -> bool {
    is_deleting(object) && items(&object["metadata"]["finalizers"]).len() == 0
}

pub fn classify(error: Error) -> ApiError {
    let message = error.to_string();
    match error.code() {
        Some(404) => ApiError::NotFound,
        Some(409) => ApiError::Conflict,
        Some(403) => ApiError::Forbidden(message),
        Some(429) => ApiError::TooManyRequests(message),
        Some(400 | 422) => ApiError::Invalid(message),
        _ => ApiError::Failed(message),
    }
}
