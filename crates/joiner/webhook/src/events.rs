//! Skips become Events, after the pod has had its answer.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use joiner_k8s_client::{Client, Occurrence};
use k8s_openapi::api::core::v1::ObjectReference;
use tokio::sync::mpsc;

use crate::inject::pod::Pod;
use crate::inject::{Reason, Skip};

const QUEUE: usize = 1000;
/// A workload's pods are all skipped for the same reason, and once in this time says so.
const QUIET: Duration = Duration::from_secs(60);

pub struct Events(mpsc::Sender<Occurrence>);

impl Events {
    pub fn start(client: Client) -> Self {
        let (queue, mut queued) = mpsc::channel::<Occurrence>(QUEUE);
        tokio::spawn(async move {
            let mut said = HashSet::new();
            let mut since = Instant::now();
            while let Some(occurrence) = queued.recv().await {
                if since.elapsed() > QUIET {
                    said = HashSet::new();
                    since = Instant::now();
                }
                let ObjectReference { namespace, kind, name, .. } = occurrence.object.clone();
                if !said.insert((namespace.clone(), kind.clone(), name.clone(), occurrence.message.clone())) {
                    continue;
                }
                tracing::info!(namespace, kind, name, reason = occurrence.reason, "{}", occurrence.message);
                if let Err(error) = joiner_k8s_client::record(&client, "joiner-webhook", occurrence).await {
                    tracing::warn!(namespace, name, %error, "cannot record an Event");
                }
            }
        });
        Self(queue)
    }

    /// A pod has no uid yet, and often no name, so the Event is about its owner if it has one.
    pub fn report(&self, namespace: &str, pod: &Pod, Skip { reason, message }: Skip) {
        let own_name = if pod.metadata.name.is_empty() {
            pod.metadata.generate_name.trim_end_matches('-')
        } else {
            &pod.metadata.name
        };
        let (api_version, kind, name) =
            pod.owner().map_or(("v1", "Pod", own_name), |owner| (&owner.api_version, &owner.kind, &owner.name));
        let object = ObjectReference {
            api_version: Some(api_version.into()),
            kind: Some(kind.into()),
            namespace: Some(namespace.into()),
            name: Some(name.into()),
            uid: pod.owner().map(|owner| owner.uid.clone()),
            ..ObjectReference::default()
        };
        let warning = !matches!(reason, Reason::AlreadyInstrumented | Reason::DryRun);
        // With the queue full, the skip is still counted and returned as a warning.
        let _ = self.0.try_send(Occurrence { object, warning, reason: format!("{reason:?}"), message });
    }
}
