//! Records an Event for each skipped injection. That happens in the background, so that it never
//! delays admission.

use std::time::{Duration, Instant};

use joiner_k8s_client::{Client, Mute, NewEvent};
use k8s_openapi::api::core::v1::ObjectReference;
use tokio::sync::mpsc;

use crate::inject::pod::IncomingPod;
use crate::inject::{Skip, SkipReason};

const QUEUE: usize = 1000;
/// The same Event is recorded at most once in this time, since all of a workload's pods are skipped
/// for the same reason.
const MUTE_PERIOD: Duration = Duration::from_secs(60);

/// The queue of Events to record.
pub struct Events(mpsc::Sender<NewEvent>);

impl Events {
    pub fn start(client: Client) -> Self {
        let (queue, mut queued) = mpsc::channel::<NewEvent>(QUEUE);
        tokio::spawn(async move {
            let mut mute = Mute::default();
            while let Some(new_event) = queued.recv().await {
                if !is_due(&mut mute, &new_event, Instant::now()) {
                    continue;
                }
                let ObjectReference {
                    namespace,
                    kind,
                    name,
                    ..
                } = new_event.object.clone();
                tracing::info!(
                    namespace,
                    kind,
                    name,
                    reason = new_event.reason,
                    "{}",
                    new_event.message
                );
                if let Err(error) =
                    joiner_k8s_client::record(&client, "joiner-webhook", new_event).await
                {
                    tracing::warn!(namespace, name, %error, "cannot record an Event");
                }
            }
        });
        Self(queue)
    }

    /// Queues the Event for a skip. A new pod has no uid yet, and often no name, so the Event is
    /// about its owner if it has one.
    pub fn report(&self, namespace: &str, pod: &IncomingPod, Skip { reason, message }: Skip) {
        let own_name = if pod.metadata.name.is_empty() {
            pod.metadata.generate_name.trim_end_matches('-')
        } else {
            &pod.metadata.name
        };
        let (api_version, kind, name) = pod.owner().map_or(("v1", "Pod", own_name), |owner| {
            (&owner.api_version, &owner.kind, &owner.name)
        });
        let object = ObjectReference {
            api_version: Some(api_version.into()),
            kind: Some(kind.into()),
            namespace: Some(namespace.into()),
            name: Some(name.into()),
            uid: pod.owner().map(|owner| owner.uid.clone()),
            ..ObjectReference::default()
        };
        let warning = !matches!(reason, SkipReason::AlreadyInstrumented | SkipReason::DryRun);
        // If the queue is full the Event is lost, but the skip is still counted and returned as a
        // warning.
        let _ = self.0.try_send(NewEvent {
            object,
            warning,
            reason: reason.as_str().into(),
            message,
        });
    }
}

/// The namespace, kind and name of an Event's object, and its message.
type EventKey = ([Option<String>; 3], String);

fn is_due(mute: &mut Mute<EventKey>, new_event: &NewEvent, now: Instant) -> bool {
    let ObjectReference {
        namespace,
        kind,
        name,
        ..
    } = new_event.object.clone();
    mute.allows(
        ([namespace, kind, name], new_event.message.clone()),
        now,
        MUTE_PERIOD,
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_is_not_repeated_within_a_minute_of_itself() {
        let start = Instant::now();
        let mut mute = Mute::default();
        let due = [("a", 0), ("b", 59), ("b", 61), ("a", 61), ("b", 119)].map(|(name, second)| {
            let object = ObjectReference {
                name: Some(name.into()),
                ..ObjectReference::default()
            };
            let new_event = NewEvent {
                object,
                warning: true,
                reason: "DryRun".into(),
                message: "same".into(),
            };
            is_due(&mut mute, &new_event, start + Duration::from_secs(second))
        });
        assert_eq!(due, [true, true, false, true, true]);
    }
}
