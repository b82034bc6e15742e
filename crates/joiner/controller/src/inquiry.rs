//! Asks the API server about a node that has not joined, and stores the records of failed joins.
//! `joiner diagnose` uses the same code.

use joiner_engine::join_failure::EVENT_REASONS;
use joiner_k8s_client::json::text;
use joiner_k8s_client::{Client, Collection, Error, in_time};
use joiner_model::LabelChanges;
use joiner_model::join::{Inquiry, RECORDS, Texts};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use kube::api::{ObjectMeta, Patch, PatchParams, PostParams};
use serde_json::{Value, json};

/// Only this many of the latest lines of each source are kept.
const MAX_LINES: usize = 50;

pub async fn answer(client: &Client, namespace: &str, inquiry: &Inquiry) -> Result<Texts, Error> {
    match inquiry {
        Inquiry::Evidence {
            claim,
            instance_id,
            node,
        } => Ok(evidence(client, claim, instance_id, node.as_deref()).await),
        Inquiry::Records(changes) => {
            records(Api::namespaced(client.clone(), namespace), changes).await
        }
    }
}

async fn records(api: Api<ConfigMap>, changes: &LabelChanges) -> Result<Texts, Error> {
    if changes.is_empty() {
        return Ok(in_time(api.get_opt(RECORDS))
            .await?
            .and_then(|stored| stored.data)
            .unwrap_or_default());
    }
    let patch = Patch::Merge(json!({"data": changes}));
    let stored = match in_time(api.patch(RECORDS, &PatchParams::default(), &patch)).await {
        Err(error) if error.code() == Some(404) => {
            let data = changes
                .iter()
                .filter_map(|(key, text)| Some((key.clone(), text.clone()?)))
                .collect();
            let metadata = ObjectMeta {
                name: Some(RECORDS.into()),
                ..Default::default()
            };
            let new = ConfigMap {
                metadata,
                data: Some(data),
                ..Default::default()
            };
            in_time(api.create(&PostParams::default(), &new)).await?
        }
        other => other?,
    };
    Ok(stored.data.unwrap_or_default())
}

async fn evidence(client: &Client, claim: &str, instance_id: &str, node: Option<&str>) -> Texts {
    let warnings = Collection::new("", "v1", "Event", "events").with_fields("type=Warning");
    let requests = Collection::new(
        "certificates.k8s.io",
        "v1",
        "CertificateSigningRequest",
        "certificatesigningrequests",
    );
    let mut events = Vec::new();
    let mut csrs = Vec::new();
    // The pods that a node needs in order to become Ready are in kube-system.
    let namespaces: &[&str] = if node.is_some() {
        &["default", "kube-system"]
    } else {
        &["default"]
    };
    for namespace in namespaces {
        list(client, &warnings.clone().in_namespace(namespace), |event| {
            events.extend(event_line(&event, claim, node))
        })
        .await;
    }
    list(client, &requests, |request| {
        csrs.extend(request_line(&request, instance_id, node))
    })
    .await;
    let latest = |(source, mut lines): (&str, Vec<String>)| {
        lines.sort();
        (!lines.is_empty()).then(|| {
            (
                source.to_owned(),
                lines[lines.len().saturating_sub(MAX_LINES)..].concat(),
            )
        })
    };
    [("events", events), ("csrs", csrs)]
        .into_iter()
        .filter_map(latest)
        .collect()
}

async fn list(client: &Client, collection: &Collection, each: impl FnMut(Value)) {
    if let Err(error) = joiner_k8s_client::list(client, collection, each).await {
        tracing::debug!(%error, "a source of evidence cannot be read");
    }
}

fn event_line(event: &Value, claim: &str, node: Option<&str>) -> Option<String> {
    let about = &event["involvedObject"];
    let reason = text(&event["reason"]);
    let is_about = |kind: &str, name: &str| about["kind"] == kind && about["name"] == name;
    let of_node = |node: &str| {
        is_about("Node", node)
            || event["source"]["host"] == node
            || (about["kind"] == "DaemonSet" && reason == "FailedCreate")
    };
    let time = event["lastTimestamp"]
        .as_str()
        .unwrap_or(text(&event["metadata"]["creationTimestamp"]));
    let is_relevant = is_about("NodeClaim", claim) || node.is_some_and(of_node);
    // The controller's own events about a failed join are conclusions, not evidence.
    if !is_relevant || EVENT_REASONS.contains(&reason) {
        return None;
    }
    Some(format!(
        "{time} Event Warning {reason} {}/{}: {}\n",
        text(&about["kind"]),
        text(&about["name"]),
        text(&event["message"])
    ))
}

/// Describes a CertificateSigningRequest if it is this instance's. EKS names the instance in the
/// requester's session, whatever user it is mapped to.
fn request_line(request: &Value, instance_id: &str, node: Option<&str>) -> Option<String> {
    let spec = &request["spec"];
    let metadata = &request["metadata"];
    let user = text(&spec["username"]);
    let is_own = node.is_some_and(|node| user.strip_prefix("system:node:") == Some(node))
        || !instance_id.is_empty()
            && (user.contains(instance_id) || spec["extra"].to_string().contains(instance_id));
    let state = request["status"]["conditions"][0]["type"]
        .as_str()
        .unwrap_or("Pending");
    let time = text(&metadata["creationTimestamp"]);
    let name = text(&metadata["name"]);
    is_own.then(|| {
        format!(
            "{time} CSR {name} {} {user} {state}\n",
            text(&spec["signerName"])
        )
    })
}
