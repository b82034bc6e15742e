//! Converts Nodes.

use std::sync::Arc;

use joiner_model::{Condition, Conditions, Node, Object, Taint, keys};
use k8s_openapi::api::core::v1 as core;

use super::fields::{self, non_empty, variant};
use super::{Converted, ObjectReader, ResourceList};
use crate::problem::{Result, each};

pub fn node(mut source: ObjectReader) -> Result<Converted> {
    let core::Node {
        metadata,
        spec,
        status,
    } = source.parse()?;
    let spec = spec.unwrap_or_default();
    let status = status.unwrap_or_default();
    let capacity = ResourceList::read("status.capacity", status.capacity)?;
    let allocatable = ResourceList::read("status.allocatable", status.allocatable)?;
    let or_else = |own: &ResourceList, other: &ResourceList| {
        if own.is_empty() {
            other.resources()
        } else {
            own.resources()
        }
    };
    let mut conditions: Vec<_> = status
        .conditions
        .into_iter()
        .flatten()
        .map(condition)
        .collect();
    if conditions.is_empty() && !source.is_stored() {
        // Whoever writes a Node by hand means one that takes pods.
        conditions.push(Condition {
            kind: "Ready".to_owned(),
            status: Some(true),
            ..Condition::default()
        });
    }
    Ok(Converted::Plain(Object::Node(Arc::new(Node {
        name: source.name.to_owned(),
        created: fields::time(metadata.creation_timestamp.as_ref()).unwrap_or_default(),
        deleted: fields::time(metadata.deletion_timestamp.as_ref()),
        finalizer: fields::has_finalizer(&metadata, keys::TERMINATION_FINALIZER),
        uid: metadata.uid.unwrap_or_default(),
        resource_version: metadata.resource_version.unwrap_or_default(),
        labels: metadata.labels.unwrap_or_default(),
        annotations: fields::annotations(metadata.annotations),
        provider_id: non_empty(spec.provider_id),
        cordoned: spec.unschedulable == Some(true),
        taints: each("spec.taints", spec.taints, taint)?,
        capacity: or_else(&capacity, &allocatable),
        allocatable: or_else(&allocatable, &capacity),
        conditions: Conditions(conditions),
        partly_read: false,
    }))))
}

fn taint(taint: core::Taint) -> Result<Taint> {
    Ok(Taint {
        effect: variant("effect", &taint.effect)?,
        key: taint.key,
        value: taint.value.unwrap_or_default(),
    })
}

fn condition(condition: core::NodeCondition) -> Condition {
    Condition {
        kind: condition.type_,
        status: fields::condition_status(&condition.status),
        reason: condition.reason.unwrap_or_default(),
        message: condition.message.unwrap_or_default(),
        since: fields::time(condition.last_transition_time.as_ref()).unwrap_or_default(),
        observed_generation: 0,
    }
}
