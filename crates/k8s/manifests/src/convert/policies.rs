//! Converts the kinds that affect other objects' pods: Namespaces, LimitRanges, PriorityClasses,
//! RuntimeClasses, PodDisruptionBudgets and CapacityBuffers.

use std::sync::Arc;

use joiner_model::{BufferStatus, CapacityBuffer, Object, Owner, PodDisruptionBudget};
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::node::v1::RuntimeClass;
use k8s_openapi::api::policy::v1 as policy;
use k8s_openapi::api::scheduling::v1::PriorityClass;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use super::{Converted, ObjectReader, ResourceList, fields, selector};
use crate::admission::{AdmissionRule, PriorityClassSettings, RuntimeClassSettings};
use crate::problem::{Result, Under, each, fail};
use crate::schema;

pub fn namespace(mut source: ObjectReader) -> Result<Converted> {
    let core::Namespace { metadata, .. } = source.parse()?;
    let mut labels = metadata.labels.unwrap_or_default();
    labels.insert(
        "kubernetes.io/metadata.name".to_owned(),
        source.name.to_owned(),
    );
    Ok(Converted::Plain(Object::Namespace {
        name: source.name.to_owned(),
        labels,
    }))
}

pub fn limit_range(mut source: ObjectReader) -> Result<Converted> {
    let core::LimitRange { spec, .. } = source.parse()?;
    let defaults = each("spec.limits", spec.map(|spec| spec.limits), |item| {
        let mut requests = ResourceList::default();
        if item.type_ == "Container" {
            // The API server takes a default request from the first of these that is set.
            for (field, amounts) in [
                ("defaultRequest", item.default_request),
                ("default", item.default),
                ("max", item.max),
                ("min", item.min),
            ] {
                requests.fill_from(&ResourceList::read(field, amounts)?);
            }
        }
        Ok(requests)
    })?;
    let mut requests = ResourceList::default();
    defaults.iter().for_each(|item| requests.fill_from(item));
    Ok(Converted::Admission(AdmissionRule::DefaultRequests(
        requests,
    )))
}

pub fn priority_class(mut source: ObjectReader) -> Result<Converted> {
    let PriorityClass {
        value,
        global_default,
        preemption_policy,
        ..
    } = source.parse()?;
    Ok(Converted::Admission(AdmissionRule::Priority(
        PriorityClassSettings {
            value,
            global_default: global_default == Some(true),
            never_preempts: preemption_policy.is_some_and(|policy| policy == "Never"),
        },
    )))
}

pub fn runtime_class(mut source: ObjectReader) -> Result<Converted> {
    let RuntimeClass {
        overhead,
        scheduling,
        ..
    } = source.parse()?;
    let scheduling = scheduling.unwrap_or_default();
    Ok(Converted::Admission(AdmissionRule::Runtime(
        RuntimeClassSettings {
            overhead: ResourceList::read(
                "overhead.podFixed",
                overhead.and_then(|overhead| overhead.pod_fixed),
            )?,
            node_selector: selector::node_labels(scheduling.node_selector),
            tolerations: selector::tolerations(scheduling.tolerations).under("scheduling")?,
        },
    )))
}

pub fn pod_disruption_budget(mut source: ObjectReader) -> Result<Converted> {
    let policy::PodDisruptionBudget {
        metadata,
        spec,
        status,
    } = source.parse()?;
    let spec = spec.unwrap_or_default();
    let int_or_percent = |field, written: Option<IntOrString>| {
        let text = written.map(|written| match written {
            IntOrString::Int(count) => count.to_string(),
            IntOrString::String(text) => text,
        });
        text.map(|text| fields::int_or_percent(field, &text))
            .transpose()
    };
    // The Eviction API refuses while the status lags behind the spec.
    let status = status.filter(|status| status.observed_generation >= metadata.generation);
    Ok(Converted::Plain(Object::PodDisruptionBudget(Arc::new(
        PodDisruptionBudget {
            namespace: source.namespace.to_owned(),
            name: source.name.to_owned(),
            selector: selector::label_selector("spec.selector", spec.selector)?,
            min_available: int_or_percent("spec.minAvailable", spec.min_available)?,
            max_unavailable: int_or_percent("spec.maxUnavailable", spec.max_unavailable)?,
            always_allow_unhealthy: spec.unhealthy_pod_eviction_policy.as_deref()
                == Some("AlwaysAllow"),
            disruptions_allowed: status
                .and_then(|status| status.disruptions_allowed.try_into().ok())
                .unwrap_or(0),
            partly_read: false,
        },
    ))))
}

pub fn capacity_buffer(mut source: ObjectReader) -> Result<Converted> {
    let schema::Manifest::<schema::BufferSpec, schema::BufferStatus> {
        metadata,
        spec,
        status,
        ..
    } = source.parse()?;
    if spec
        .provisioning_strategy
        .is_some_and(|strategy| strategy != schema::ACTIVE_CAPACITY)
    {
        return Ok(Converted::Skipped);
    }
    let owner = match (spec.pod_template_ref, spec.scalable_ref) {
        (Some(template), None) => Owner {
            kind: "PodTemplate".to_owned(),
            name: template.name,
        },
        (None, Some(scalable)) => Owner {
            kind: scalable.kind,
            name: scalable.name,
        },
        _ => return fail("spec", "needs either podTemplateRef or scalableRef"),
    };
    let status = status.unwrap_or_default();
    Ok(Converted::Plain(Object::CapacityBuffer(Arc::new(
        CapacityBuffer {
            namespace: source.namespace.to_owned(),
            name: source.name.to_owned(),
            generation: metadata.generation.unwrap_or_default(),
            source: owner,
            replicas: spec.replicas,
            percentage: spec.percentage,
            limits: ResourceList::read("spec.limits", spec.limits)?.into_map(),
            status: BufferStatus {
                replicas: status.replicas,
                conditions: fields::conditions(status.conditions),
            },
        },
    ))))
}
