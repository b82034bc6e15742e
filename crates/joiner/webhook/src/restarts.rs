//! Implements `restartPods`, which rolls the workloads whose selected languages have changed.
//!
//! An annotation on each workload records the languages that its pods were last started with.

use std::time::Duration;

use joiner_k8s_client::json::{self, text};
use joiner_k8s_client::{Client, Collection, Error};
use k8s_openapi::jiff::Timestamp;
use kube::api::Patch;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::inject::pod::IncomingPod;
use crate::inject::{self, PodContext};
use crate::selection::SelectionTarget;
use crate::{WebhookState, calls};

const RECORDED: &str = "instrumentation.joiner.sh/selected";
const RESTARTED: &str = "cloudwatch.aws.amazon.com/restartedAt";
const KINDS: [(&str, &str); 3] = [
    ("Deployment", "deployments"),
    ("DaemonSet", "daemonsets"),
    ("StatefulSet", "statefulsets"),
];
/// The pause before each pass. It also lets webhook replicas with an older selection leave before
/// any pod is replaced.
const PAUSE: Duration = Duration::from_secs(10);
const PERIOD: Duration = Duration::from_secs(120);

pub async fn restart_workloads(client: &Client, shared: &WebhookState) {
    loop {
        sleep(PAUSE).await;
        if !shared.is_ready() {
            continue;
        }
        for (kind, plural) in KINDS {
            if let Err(error) =
                restart(client, shared, Collection::new("apps", "v1", kind, plural)).await
            {
                tracing::warn!(%error, "cannot list {plural}");
            }
        }
        sleep(PERIOD).await;
    }
}

async fn restart(
    client: &Client,
    shared: &WebhookState,
    collection: Collection,
) -> Result<(), Error> {
    let mut due = Vec::new();
    joiner_k8s_client::list(client, &collection, |workload| {
        due.extend(change(shared, &workload).map(|patch| (json::namespaced_name(&workload), patch)))
    })
    .await?;
    for ((namespace, name), patch) in due {
        match calls::patch(
            client,
            &collection.clone().in_namespace(&namespace),
            &name,
            &Patch::Merge(&patch),
        )
        .await
        {
            Ok(_) if patch["spec"].is_null() => {}
            Ok(_) => tracing::info!(
                namespace,
                name,
                "restarted a workload whose instrumentation has changed"
            ),
            Err(error) => tracing::warn!(namespace, name, %error, "cannot restart a workload"),
        }
    }
    Ok(())
}

/// Returns the patch that a workload needs, if its languages differ from the recorded ones.
fn change(shared: &WebhookState, workload: &Value) -> Option<Value> {
    let metadata = &workload["metadata"];
    let pod = IncomingPod::deserialize(&workload["spec"]["template"]).ok()?;
    let namespace = text(&metadata["namespace"]);
    let created = text(&metadata["creationTimestamp"]);
    let context = PodContext {
        name: namespace.into(),
        namespace: shared.cache.namespace(namespace),
        ..Default::default()
    };
    let served_since = shared.cache.served_since(namespace, &pod.metadata.labels);
    let selected = |is_behind_a_service| {
        let kind = text(&workload["kind"]);
        let name = text(&metadata["name"]);
        let is_infrastructure =
            pod.is_infrastructure() || namespace == shared.settings.agent_namespace;
        let target = SelectionTarget {
            namespace,
            kind,
            name,
            is_infrastructure,
            is_behind_a_service,
        };
        inject::selected(&pod, &context, &shared.settings, target).join(",")
    };
    let wanted = selected(served_since.is_some());
    let recorded = metadata["annotations"][RECORDED].as_str();
    if wanted == recorded.unwrap_or_default() {
        return None;
    }
    // A workload that is newer than this process had its pods injected with what was selected when
    // it was created.
    let is_new = recorded.is_none()
        && created
            .parse()
            .is_ok_and(|created: Timestamp| created > shared.started);
    let has_it = is_new && wanted == selected(served_since.is_some_and(|since| *since <= *created));
    let mut patch = json!({
        "metadata": {"annotations": {RECORDED: Some(wanted).filter(|wanted| !wanted.is_empty())}},
    });
    if !has_it {
        patch["spec"]["template"]["metadata"]["annotations"][RESTARTED] =
            format!("{:.0}", Timestamp::now()).into();
    }
    Some(patch)
}
