//! Records Kubernetes Events.

use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client};

use crate::{Error, in_time};

/// Longer messages are cut.
const MESSAGE_BYTES: usize = 4096;

/// An Event to record about an object.
#[derive(Debug, Clone)]
pub struct NewEvent {
    pub object: ObjectReference,
    pub warning: bool,
    pub reason: String,
    pub message: String,
}

/// Creates the Event in the core API group, which is the one that Karpenter's RBAC allows.
pub async fn record(client: &Client, component: &str, new_event: NewEvent) -> Result<(), Error> {
    let NewEvent {
        object,
        warning,
        reason,
        mut message,
    } = new_event;
    message.truncate(message.floor_char_boundary(MESSAGE_BYTES));
    let api = Api::namespaced(
        client.clone(),
        object.namespace.as_deref().unwrap_or("default"),
    );
    let now = Some(Time(Timestamp::now()));
    let event = Event {
        metadata: ObjectMeta {
            generate_name: object.name.as_ref().map(|name| format!("{name}-")),
            ..Default::default()
        },
        involved_object: object,
        type_: Some(if warning { "Warning" } else { "Normal" }.into()),
        reason: Some(reason),
        message: Some(message),
        count: Some(1),
        first_timestamp: now.clone(),
        last_timestamp: now,
        source: Some(EventSource {
            component: Some(component.into()),
            host: None,
        }),
        reporting_component: Some(component.into()),
        ..Default::default()
    };
    in_time(api.create(&PostParams::default(), &event)).await?;
    Ok(())
}
