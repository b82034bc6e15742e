//! Converts NodeClaims, and the part of their spec that a NodePool's template also has.

use std::sync::Arc;

use joiner_model::{
    ClaimStatus, NodeClaim, NodeTemplate, Object, Period, Requirement, Taint, keys, parse_duration,
};

use super::fields::{self, non_empty, variant, with_placeholder_hint};
use super::{Converted, ObjectReader, ResourceList, selector};
use crate::problem::{Result, Under, each, fail};
use crate::resource::KARPENTER_AWS;
use crate::schema;

pub fn claim(mut source: ObjectReader) -> Result<Converted> {
    let schema::Manifest::<schema::ClaimSpec, schema::ClaimStatus> {
        metadata,
        mut spec,
        status,
        ..
    } = source.parse()?;
    let requests = spec
        .resources
        .take()
        .and_then(|resources| resources.requests);
    let foreign = class_group(&spec) != KARPENTER_AWS;
    let pool = metadata
        .owner_references
        .iter()
        .flatten()
        .find(|owner| owner.kind == "NodePool");
    let claim = NodeClaim {
        name: source.name.to_owned(),
        pool_uid: pool.map(|pool| pool.uid.clone()),
        created: fields::time(metadata.creation_timestamp.as_ref()).unwrap_or_default(),
        deleted: fields::time(metadata.deletion_timestamp.as_ref()),
        finalizer: fields::has_finalizer(&metadata, keys::TERMINATION_FINALIZER),
        other_finalizers: fields::other_finalizers(&metadata, keys::TERMINATION_FINALIZER),
        uid: metadata.uid.unwrap_or_default(),
        resource_version: metadata.resource_version.unwrap_or_default(),
        generation: metadata.generation.unwrap_or_default(),
        labels: metadata.labels.unwrap_or_default(),
        annotations: fields::annotations(metadata.annotations),
        requests: ResourceList::read("spec.resources.requests", requests)?.resources(),
        template: template(spec).under("spec")?,
        status: self::status(status.unwrap_or_default()).under("status")?,
        partly_read: false,
    };
    Ok(if foreign {
        Converted::ForeignClaim(Box::new(claim))
    } else {
        Converted::Plain(Object::NodeClaim(Arc::new(claim)))
    })
}

fn status(status: schema::ClaimStatus) -> Result<ClaimStatus> {
    Ok(ClaimStatus {
        node_name: non_empty(status.node_name),
        provider_id: non_empty(status.provider_id),
        image_id: non_empty(status.image_id),
        capacity: ResourceList::read("capacity", status.capacity)?.resources(),
        allocatable: ResourceList::read("allocatable", status.allocatable)?.resources(),
        last_pod_event: status.last_pod_event_time.map(|time| time.0),
        conditions: fields::conditions(status.conditions),
    })
}

pub fn class_group(spec: &schema::ClaimSpec) -> &str {
    spec.node_class_ref
        .as_ref()
        .and_then(|class| class.group.as_deref())
        .unwrap_or(KARPENTER_AWS)
}

/// Converts a claim's spec. The caller adds the labels and annotations.
pub fn template(spec: schema::ClaimSpec) -> Result<NodeTemplate> {
    Ok(NodeTemplate {
        node_class: spec
            .node_class_ref
            .and_then(|class| non_empty(class.name))
            .unwrap_or_else(|| "default".to_owned()),
        requirements: requirements(spec.requirements)?,
        taints: each("taints", spec.taints, taint)?,
        startup_taints: each("startupTaints", spec.startup_taints, taint)?,
        expire_after: period(
            "expireAfter",
            spec.expire_after
                .unwrap_or_else(|| schema::DEFAULT_EXPIRY.to_owned()),
        )?,
        termination_grace_period: period(
            "terminationGracePeriod",
            spec.termination_grace_period.unwrap_or_default(),
        )?,
        ..NodeTemplate::default()
    })
}

pub fn requirements(written: Option<schema::Requirements>) -> Result<Vec<Requirement>> {
    each("requirements", written.map(|list| list.0), |written| {
        let requirement = selector::requirement(
            keys::canonical(&written.key),
            &written.operator,
            written.values,
        )?;
        Ok(Requirement {
            min_values: written.min_values,
            ..requirement
        })
    })
}

fn taint(taint: schema::Taint) -> Result<Taint> {
    Ok(Taint {
        effect: variant("effect", &taint.effect)?,
        key: taint.key,
        value: taint.value.unwrap_or_default(),
    })
}

pub fn period(field: &str, text: String) -> Result<Period> {
    if text.is_empty() || text == "Never" {
        return Ok(Period { length: None, text });
    }
    match parse_duration(&text) {
        Ok(length) => Ok(Period {
            length: Some(length),
            text,
        }),
        Err(expected) => fail(
            field,
            with_placeholder_hint(format!("{expected}, not {text:?}")),
        ),
    }
}
