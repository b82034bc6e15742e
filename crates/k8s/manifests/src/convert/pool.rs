//! Converts NodePools and NodeOverlays.

use std::sync::Arc;

use joiner_model::{
    ConsolidationPolicy, Disruption, DisruptionBudget, DisruptionReason, Kubelet, NodeOverlay,
    NodePool, NodeTemplate, Object, PoolStatus, PriceChange, Requirement, Selector, keys,
};
use serde_json::Value;

use super::claim::{self, period};
use super::{Converted, ObjectReader, ResourceList, class, fields, settings};
use crate::problem::{Result, Under, each, fail, has_placeholder, suggestion};
use crate::resource::KARPENTER_AWS;
use crate::schema;

/// A NodePool whose node class has not been looked up yet.
#[derive(Debug)]
pub struct PoolDraft {
    pub record: NodePool,
    /// The API group of its node class.
    pub class_group: String,
    /// A v1beta1 pool's own kubelet settings.
    pub kubelet: Option<Kubelet>,
}

pub fn pool(mut source: ObjectReader) -> Result<Converted> {
    let mut object = source.object.clone();
    let kubelet = if source.is_version("v1beta1") {
        upgrade(&mut source, &mut object)?
    } else {
        None
    };
    let schema::Manifest::<schema::PoolSpec, schema::PoolStatus> {
        metadata,
        spec,
        status,
        ..
    } = source.parse_from(&object)?;
    let class_group = claim::class_group(&spec.template.spec).to_owned();
    if spec.template.spec.resources.is_some() {
        source.warn("spec.template.spec.resources", "unknown field, ignored");
    }
    let template = template(spec.template).under("spec.template")?;
    warn_of_requirements(&mut source, "spec.template.spec", &template.requirements);
    let disruption = spec
        .disruption
        .map(disruption)
        .transpose()
        .under("spec.disruption")?
        .unwrap_or_default();
    for (index, budget) in disruption.budgets.iter().enumerate() {
        if let Some(Err(error)) = budget.window() {
            let field = format!("spec.disruption.budgets[{index}].schedule");
            source.warn(
                field,
                format_args!("{error}; the budget allows no disruption"),
            );
        }
    }
    let annotations = fields::annotations(metadata.annotations);
    let record = NodePool {
        name: source.name.to_owned(),
        uid: metadata.uid.unwrap_or_default(),
        generation: metadata.generation.unwrap_or_default(),
        deleted: fields::time(metadata.deletion_timestamp.as_ref()),
        settings: settings::pool_settings(&mut source, &annotations, &template.annotations),
        annotations,
        template,
        disruption,
        limits: ResourceList::read("spec.limits", spec.limits)?.into_map(),
        weight: spec.weight.unwrap_or(0),
        replicas: spec.replicas,
        status: self::status(status.unwrap_or_default())?,
    };
    Ok(Converted::Pool(Box::new(PoolDraft {
        record,
        class_group,
        kubelet,
    })))
}

/// Rewrites a v1beta1 pool as v1, and returns the kubelet settings that v1 has in the node class.
fn upgrade(source: &mut ObjectReader, pool: &mut Value) -> Result<Option<Kubelet>> {
    let mut take =
        |parent: &str, field: &str| pool.pointer_mut(parent)?.as_object_mut()?.remove(field);
    take("/spec/template/spec/nodeClassRef", "apiVersion");
    take("/spec/template/spec", "resources");
    let kubelet = take("/spec/template/spec", "kubelet");
    let expiry = take("/spec/disruption", "expireAfter");
    if let (Some(expiry), Some(Value::Object(spec))) =
        (expiry, pool.pointer_mut("/spec/template/spec"))
    {
        spec.insert("expireAfter".to_owned(), expiry);
    }
    if let Some(policy) = pool
        .pointer_mut("/spec/disruption/consolidationPolicy")
        .filter(|it| *it == "WhenUnderutilized")
    {
        *policy = "WhenEmptyOrUnderutilized".into();
    }
    kubelet
        .map(|kubelet| class::kubelet(source, "spec.template.spec.kubelet", kubelet))
        .transpose()
}

fn template(template: schema::Template) -> Result<NodeTemplate> {
    let metadata = template.metadata.unwrap_or_default();
    Ok(NodeTemplate {
        labels: metadata
            .labels
            .into_iter()
            .flatten()
            .map(|(key, value)| (key, value.0))
            .collect(),
        annotations: metadata.annotations.unwrap_or_default(),
        ..claim::template(template.spec).under("spec")?
    })
}

fn warn_of_requirements(source: &mut ObjectReader, parent: &str, requirements: &[Requirement]) {
    for (index, Requirement { key, values, .. }) in requirements.iter().enumerate() {
        let field = format!("{parent}.requirements[{index}]");
        if let Some(placeholder) = values
            .iter()
            .chain([key])
            .find(|text| has_placeholder(text))
        {
            source.warn(
                &field,
                format_args!("{placeholder} is a placeholder that was not filled in"),
            );
        }
        let name = key
            .strip_prefix(KARPENTER_AWS)
            .and_then(|rest| rest.strip_prefix('/'));
        if let Some(name) = name.filter(|name| !schema::AWS_LABELS.contains(name)) {
            let hint = suggestion(name, schema::AWS_LABELS.iter().copied());
            source.warn(
                format_args!("{field}.key"),
                format_args!("no node has the label {key}{hint}"),
            );
        }
    }
}

fn disruption(disruption: schema::Disruption) -> Result<Disruption> {
    let default = Disruption::default();
    let after = disruption
        .consolidate_after
        .map(|text| period("consolidateAfter", text))
        .transpose()?;
    Ok(Disruption {
        policy: match disruption.consolidation_policy {
            Some(schema::Policy::WhenEmpty) => ConsolidationPolicy::WhenEmpty,
            Some(schema::Policy::Balanced) => ConsolidationPolicy::Balanced,
            Some(schema::Policy::WhenEmptyOrUnderutilized) | None => {
                ConsolidationPolicy::WhenEmptyOrUnderutilized
            }
        },
        consolidate_after: after.map_or(default.consolidate_after, |after| after.length),
        budgets: if disruption.budgets.is_some() {
            each("budgets", disruption.budgets, budget)?
        } else {
            default.budgets
        },
    })
}

fn budget(budget: schema::Budget) -> Result<DisruptionBudget> {
    let reason = |reason| match reason {
        schema::Reason::Empty => DisruptionReason::Empty,
        schema::Reason::Drifted => DisruptionReason::Drifted,
        schema::Reason::Underutilized => DisruptionReason::Underutilized,
    };
    let schedule = match (
        budget.schedule,
        period("duration", budget.duration.unwrap_or_default())?.length,
    ) {
        (Some(cron), Some(length)) => Some((cron, length)),
        (None, None) => None,
        _ => return fail("", "schedule and duration go together"),
    };
    Ok(DisruptionBudget {
        nodes: budget
            .nodes
            .map(|nodes| fields::int_or_percent("nodes", &nodes))
            .transpose()?
            .unwrap_or_default(),
        reasons: budget.reasons.into_iter().flatten().map(reason).collect(),
        schedule,
    })
}

fn status(status: schema::PoolStatus) -> Result<PoolStatus> {
    let mut resources = ResourceList::read("status.resources", status.resources)?.resources();
    resources.set(keys::NODES, 0);
    Ok(PoolStatus {
        resources,
        nodes: status.nodes.unwrap_or(0),
        node_class_observed_generation: status.node_class_observed_generation.unwrap_or(0),
        conditions: fields::conditions(status.conditions),
    })
}

pub fn overlay(mut source: ObjectReader) -> Result<Converted> {
    let schema::Manifest::<schema::OverlaySpec, schema::OverlayStatus> {
        metadata,
        spec,
        status,
        ..
    } = source.parse()?;
    let requirements = claim::requirements(Some(spec.requirements)).under("spec")?;
    warn_of_requirements(&mut source, "spec", &requirements);
    let capacity = ResourceList::read("spec.capacity", spec.capacity)?.resources();
    if let Some((name, _)) = capacity
        .iter()
        .find(|(name, _)| !capacity.extended.contains_key(*name))
    {
        return fail(
            format_args!("spec.capacity.{name}"),
            "an overlay can only add extended resources",
        );
    }
    Ok(Converted::Plain(Object::NodeOverlay(Arc::new(
        NodeOverlay {
            name: source.name.to_owned(),
            generation: metadata.generation.unwrap_or_default(),
            selector: Selector(requirements),
            price: price_change(spec.price, spec.price_adjustment)?,
            capacity,
            weight: spec.weight.unwrap_or(0),
            conditions: fields::conditions(status.and_then(|status| status.conditions)),
        },
    ))))
}

fn price_change(price: Option<String>, adjustment: Option<String>) -> Result<Option<PriceChange>> {
    let number = |text: &str, least: f64| {
        text.parse()
            .ok()
            .filter(|number| (least..=1e9).contains(number))
    };
    let (change, field, expected) = match (price, adjustment) {
        (None, None) => return Ok(None),
        (Some(_), Some(_)) => return fail("spec", "price and priceAdjustment exclude each other"),
        (Some(price), None) => (
            number(&price, 0.0).map(PriceChange::Set),
            "spec.price",
            "USD an hour, such as 0.25",
        ),
        (None, Some(text)) => {
            let change = match text.strip_suffix('%') {
                Some(percent) => number(percent, -100.0).map(PriceChange::Percent),
                None => number(&text, -1e9).map(PriceChange::Add),
            };
            let has_sign = text.starts_with(['+', '-']);
            (
                if has_sign { change } else { None },
                "spec.priceAdjustment",
                "a change such as +0.05 or -20%",
            )
        }
    };
    change.map_or_else(
        || fail(field, format_args!("expected {expected}")),
        |change| Ok(Some(change)),
    )
}
