//! Writes objects to the API server as plain JSON.

use joiner_k8s_client::json::text;
use joiner_k8s_client::{Client, Collection, Error, in_time};
use kube::api::{DeleteParams, Patch, PatchParams, Preconditions};
use serde_json::Value;

/// The webhook's name as a field manager.
pub const MANAGER: &str = "joiner-webhook";

pub async fn patch(
    client: &Client,
    collection: &Collection,
    name: &str,
    patch: &Patch<&Value>,
) -> Result<Value, Error> {
    let force = matches!(patch, Patch::Apply(_));
    let params = PatchParams {
        field_manager: Some(MANAGER.into()),
        force,
        ..PatchParams::default()
    };
    send(client, collection.requests().patch(name, &params, patch)).await
}

pub async fn patch_status(
    client: &Client,
    collection: &Collection,
    name: &str,
    status: &Value,
) -> Result<Value, Error> {
    let params = PatchParams::apply(MANAGER);
    let body = serde_json::json!({"status": status});
    send(
        client,
        collection
            .requests()
            .patch_subresource("status", name, &params, &Patch::Merge(body)),
    )
    .await
}

/// Deletes this very object, and spares another that has taken its name since.
pub async fn delete(
    client: &Client,
    collection: &Collection,
    object: &Value,
) -> Result<Value, Error> {
    let metadata = &object["metadata"];
    let same = Preconditions {
        uid: Some(text(&metadata["uid"]).into()),
        resource_version: None,
    };
    let params = DeleteParams::background().preconditions(same);
    send(
        client,
        collection
            .requests()
            .delete(text(&metadata["name"]), &params),
    )
    .await
}

async fn send(
    client: &Client,
    request: Result<http::Request<Vec<u8>>, kube::core::request::Error>,
) -> Result<Value, Error> {
    in_time(client.request(request.map_err(kube::Error::BuildRequest)?)).await
}
