//! Converts selectors, affinities, topology spread constraints and tolerations.

use joiner_model::{
    AffinityTerm, Labels, Operator, PodSpec, Requirement, Selector, Spread, Toleration, Weighted,
    keys,
};
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use super::fields::{count, either, non_empty, variant};
use crate::admission::add_new;
use crate::problem::{Result, Under, each, fail};

const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";

pub fn requirement(
    key: &str,
    written_operator: &str,
    values: Option<Vec<String>>,
) -> Result<Requirement> {
    let operator = variant("operator", written_operator)?;
    let values = values.unwrap_or_default();
    match operator {
        Operator::In if values.is_empty() => fail("values", "In needs at least one value"),
        Operator::Gt | Operator::Lt | Operator::Gte | Operator::Lte if values.len() != 1 => fail(
            "values",
            format_args!("{written_operator} needs exactly one whole number"),
        ),
        _ => Ok(Requirement {
            key: key.to_owned(),
            operator,
            values,
            min_values: None,
        }),
    }
}

/// An absent selector selects nothing, and an empty one everything.
pub fn label_selector(field: &str, selector: Option<LabelSelector>) -> Result<Selector> {
    let Some(selector) = selector else {
        return Ok(Selector::nothing());
    };
    let mut all = Selector::from_labels(&selector.match_labels.unwrap_or_default());
    let expressions = each(
        "matchExpressions",
        selector.match_expressions,
        |expression| requirement(&expression.key, &expression.operator, expression.values),
    );
    all.0.extend(expressions.under(field)?);
    Ok(all)
}

pub fn node_labels(labels: Option<Labels>) -> Selector {
    Selector(
        labels
            .iter()
            .flatten()
            .map(|(key, value)| Requirement::equals(keys::canonical(key), value))
            .collect(),
    )
}

pub fn node_terms(selector: Option<core::NodeSelector>) -> Result<Vec<Selector>> {
    match selector {
        Some(selector) if selector.node_selector_terms.is_empty() => {
            fail("nodeSelectorTerms", "needs a term")
        }
        selector => each(
            "nodeSelectorTerms",
            selector.map(|selector| selector.node_selector_terms),
            node_term,
        ),
    }
}

fn node_term(term: core::NodeSelectorTerm) -> Result<Selector> {
    let mut all = each("matchExpressions", term.match_expressions, |expression| {
        requirement(
            keys::canonical(&expression.key),
            &expression.operator,
            expression.values,
        )
    })?;
    // The node's name is the only field that can be matched.
    all.extend(each("matchFields", term.match_fields, |field| {
        requirement(keys::NODE_NAME, &field.operator, field.values)
    })?);
    Ok(if all.is_empty() {
        Selector::nothing()
    } else {
        Selector(all)
    })
}

/// Adds the affinities to `spec`, whose labels must be set already.
pub fn affinity(affinity: core::Affinity, spec: &mut PodSpec) -> Result<()> {
    if let Some(node) = affinity.node_affinity {
        spec.node_terms = node_terms(node.required_during_scheduling_ignored_during_execution)
            .under(format_args!("nodeAffinity.{REQUIRED}"))?;
        spec.preferred_node_terms = each(
            PREFERRED,
            node.preferred_during_scheduling_ignored_during_execution,
            |it| {
                Ok(Weighted {
                    weight: it.weight,
                    term: node_term(it.preference).under("preference")?,
                })
            },
        )
        .under("nodeAffinity")?;
    }
    if let Some(pods) = affinity.pod_affinity {
        let (required, preferred) = pod_terms(
            pods.required_during_scheduling_ignored_during_execution,
            pods.preferred_during_scheduling_ignored_during_execution,
            &spec.labels,
        )
        .under("podAffinity")?;
        spec.affinity = required;
        spec.preferred_affinity = preferred;
    }
    if let Some(pods) = affinity.pod_anti_affinity {
        let (required, preferred) = pod_terms(
            pods.required_during_scheduling_ignored_during_execution,
            pods.preferred_during_scheduling_ignored_during_execution,
            &spec.labels,
        )
        .under("podAntiAffinity")?;
        spec.anti_affinity = required;
        spec.preferred_anti_affinity = preferred;
    }
    Ok(())
}

fn pod_terms(
    required: Option<Vec<core::PodAffinityTerm>>,
    preferred: Option<Vec<core::WeightedPodAffinityTerm>>,
    own: &Labels,
) -> Result<(Vec<AffinityTerm>, Vec<Weighted<AffinityTerm>>)> {
    let weighted = |it: core::WeightedPodAffinityTerm| {
        Ok(Weighted {
            weight: it.weight,
            term: pod_term(it.pod_affinity_term, own).under("podAffinityTerm")?,
        })
    };
    Ok((
        each(REQUIRED, required, |term| pod_term(term, own))?,
        each(PREFERRED, preferred, weighted)?,
    ))
}

fn pod_term(term: core::PodAffinityTerm, own: &Labels) -> Result<AffinityTerm> {
    let mut selector = label_selector("labelSelector", term.label_selector)?;
    merge_own_labels(&mut selector, Operator::In, term.match_label_keys, own);
    merge_own_labels(
        &mut selector,
        Operator::NotIn,
        term.mismatch_label_keys,
        own,
    );
    let namespace_selector = term
        .namespace_selector
        .map(|it| label_selector("namespaceSelector", Some(it)));
    Ok(AffinityTerm {
        topology_key: topology_key(&term.topology_key)?,
        selector,
        namespaces: term.namespaces.unwrap_or_default(),
        namespace_selector: namespace_selector.transpose()?,
    })
}

pub fn spread(spread: core::TopologySpreadConstraint, own: &Labels) -> Result<Spread> {
    let mut selector = label_selector("labelSelector", spread.label_selector)?;
    merge_own_labels(&mut selector, Operator::In, spread.match_label_keys, own);
    // kube-scheduler counts no pod for a spread whose selector is empty.
    if selector.0.is_empty() {
        selector = Selector::nothing();
    }
    let honors = |field, policy: Option<String>, default| {
        policy.map_or(Ok(default), |policy| {
            either(field, &policy, "Honor", "Ignore")
        })
    };
    if spread.max_skew < 1 {
        return fail("maxSkew", "must be at least 1");
    }
    let when = Some(spread.when_unsatisfiable.as_str())
        .filter(|when| !when.is_empty())
        .unwrap_or("DoNotSchedule");
    Ok(Spread {
        topology_key: topology_key(&spread.topology_key)?,
        selector,
        max_skew: count("maxSkew", spread.max_skew)?,
        min_domains: count("minDomains", spread.min_domains.unwrap_or(1))?.max(1),
        required: either("whenUnsatisfiable", when, "DoNotSchedule", "ScheduleAnyway")?,
        honor_node_affinity: honors("nodeAffinityPolicy", spread.node_affinity_policy, true)?,
        honor_taints: honors("nodeTaintsPolicy", spread.node_taints_policy, false)?,
    })
}

fn topology_key(key: &str) -> Result<String> {
    if key.is_empty() {
        fail("topologyKey", "is missing")
    } else {
        Ok(keys::canonical(key).to_owned())
    }
}

/// Applies `matchLabelKeys` or `mismatchLabelKeys`. A key that the pod has no label for is ignored.
/// Newer API servers have merged the keys already.
fn merge_own_labels(
    selector: &mut Selector,
    operator: Operator,
    keys: Option<Vec<String>>,
    own: &Labels,
) {
    let merged: Vec<_> = keys
        .iter()
        .flatten()
        .filter_map(|key| Some(Requirement::new(key, operator, [own.get(key)?])))
        .collect();
    add_new(&mut selector.0, &merged);
}

pub fn tolerations(tolerations: Option<Vec<core::Toleration>>) -> Result<Vec<Toleration>> {
    let convert = |toleration: core::Toleration| {
        let any_value = match non_empty(toleration.operator).as_deref() {
            // Comparing a taint's value is an alpha feature. Dropping the toleration is safe, since
            // the pod then fits fewer nodes.
            Some("Gt" | "Lt") => return Ok(None),
            operator => either("operator", operator.unwrap_or("Equal"), "Exists", "Equal")?,
        };
        Ok(Some(Toleration {
            key: non_empty(toleration.key),
            value: if any_value {
                None
            } else {
                Some(toleration.value.unwrap_or_default())
            },
            effect: non_empty(toleration.effect)
                .map(|effect| variant("effect", &effect))
                .transpose()?,
        }))
    };
    Ok(each("tolerations", tolerations, convert)?
        .into_iter()
        .flatten()
        .collect())
}
