//! Finds the fields, requirements and settings that Karpenter honours in this cluster and Joiner
//! would not.

use std::sync::Arc;

use joiner_apimachinery::json;
use joiner_engine::Index;
use joiner_model::{NodeClass, NodePool, keys};
use serde_json::Value;

use super::Severity::{Blocker, Note, Warning};
use super::version::CRDS;
use super::{Installation, MigrationFinding, items, kind, list_first_few, name, of_kind, text};

const KNOWN_GATES: [&str; 6] = [
    "ReservedCapacity",
    "NodeRepair",
    "SpotToSpotConsolidation",
    "NodeOverlay",
    "StaticCapacity",
    "CapacityBuffer",
];
const WITHOUT_EFFECT: [&str; 1] = ["enable-profiling"];

pub(super) fn objects(
    objects: &[Value],
    unread: &[String],
    index: &Index,
) -> Vec<MigrationFinding> {
    let unreadable = |why: &String| {
        MigrationFinding::new(Blocker, "unreadable", why)
            .with_step("mend it: Joiner would leave it out")
    };
    let mut findings: Vec<_> = unread.iter().map(unreadable).collect();
    findings.extend(
        objects
            .iter()
            .filter_map(|object| unknown_fields(object, index)),
    );
    for pool in of_kind(objects, "NodePool") {
        findings.extend(
            match (
                text(&pool["spec"]["template"]["spec"]["nodeClassRef"]["group"]),
                name(pool),
            ) {
                ("karpenter.k8s.aws" | "", name) => index
                    .pool(name)
                    .and_then(|pool| unmet_requirement(index, pool)),
                ("eks.amazonaws.com", name) => Some(MigrationFinding::new(
                    Note,
                    "foreign-pool",
                    format!("NodePool {name} is EKS Auto Mode's, and is left alone"),
                )),
                (group, name) => Some(
                    MigrationFinding::new(
                        Blocker,
                        "foreign-pool",
                        format!(
                            "NodePool {name} has a node class of {group}, which Joiner does not \
                             run"
                        ),
                    )
                    .with_step("move its pods to a pool with an EC2NodeClass"),
                ),
            },
        );
    }
    findings
}

/// Reports the fields that Joiner's CRDs lack. Those CRDs replace Karpenter's, and the API server
/// then drops such fields.
fn unknown_fields(object: &Value, index: &Index) -> Option<MigrationFinding> {
    let crd = CRDS
        .iter()
        .find(|crd| crd["spec"]["names"]["kind"] == kind(object))?;
    let mut unknown = Vec::new();
    let schema = &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"];
    walk("spec", &object["spec"], schema, &mut unknown);
    // The schema accepts any key under `kubelet`, so the decoded record is what shows which keys
    // were understood. A class that could not be read has a placeholder without selector terms,
    // which is skipped.
    let is_own = |class: &&Arc<NodeClass>| {
        kind(object) == "EC2NodeClass" && !class.spec.subnet_selector_terms.is_empty()
    };
    if let Some(class) = index.class(name(object)).filter(is_own) {
        let read = serde_json::to_value(&class.spec.kubelet).unwrap_or_default();
        let is_empty =
            |value: &Value| *value == serde_json::json!({}) || *value == serde_json::json!([]);
        let written =
            json::entries(&object["spec"]["kubelet"]).filter(|(_, value)| !is_empty(value));
        unknown.extend(
            written
                .filter(|(key, _)| read.get(key).is_none())
                .map(|(key, _)| format!("spec.kubelet.{key}")),
        );
    }
    if unknown.is_empty() {
        return None;
    }
    unknown.sort();
    unknown.dedup();
    let message = format!(
        "{} {} sets {}, which Joiner does not have",
        kind(object),
        name(object),
        unknown.join(", ")
    );
    Some(
        MigrationFinding::new(Blocker, "unknown-field", message)
            .with_step("do without it, or stay with Karpenter"),
    )
}

fn walk(path: &str, value: &Value, schema: &Value, unknown: &mut Vec<String>) {
    match (value, schema["properties"].as_object()) {
        (Value::Array(list), _) => list
            .iter()
            .for_each(|item| walk(&format!("{path}[]"), item, &schema["items"], unknown)),
        (Value::Object(fields), Some(known)) => {
            for (key, field) in fields {
                match known.get(key) {
                    Some(schema) => walk(&format!("{path}.{key}"), field, schema, unknown),
                    None => unknown.push(format!("{path}.{key}")),
                }
            }
        }
        _ => {}
    }
}

/// Reports a requirement that no instance type meets, such as one on a label that is newer than
/// Joiner.
fn unmet_requirement(index: &Index, pool: &Arc<NodePool>) -> Option<MigrationFinding> {
    let types = index.supply_of(pool).types;
    let about_types = pool
        .template
        .requirements
        .iter()
        .filter(|rule| rule.key.starts_with(keys::INSTANCE_PREFIX));
    let unmet = about_types
        .into_iter()
        .find(|rule| !types.is_empty() && !types.iter().any(|it| rule.matches(&it.labels)))?;
    let message = format!(
        "NodePool {} requires {unmet}, which no instance type meets in Joiner",
        pool.name
    );
    Some(
        MigrationFinding::new(Blocker, "unmet-requirement", message)
            .with_step("for a new type, try --from-account; else change the pool"),
    )
}

pub(super) fn settings(karpenter: &Installation) -> Vec<MigrationFinding> {
    let mut findings = Vec::new();
    let mut add = |severity, message: String| {
        findings.push(MigrationFinding::new(severity, "setting", message))
    };
    let gates = ["feature-gates", "aws-feature-gates"]
        .into_iter()
        .filter_map(|flag| karpenter.option(flag));
    for (gate, on) in gates
        .flat_map(|list| list.split(','))
        .filter_map(|pair| pair.split_once('='))
    {
        if on.trim().eq_ignore_ascii_case("true") && !KNOWN_GATES.contains(&gate.trim()) {
            add(
                Warning,
                format!(
                    "the feature gate {} is on, and Joiner does not have it",
                    gate.trim()
                ),
            );
        }
    }
    if karpenter
        .option("ignore-dra-requests")
        .is_some_and(|on| on.eq_ignore_ascii_case("false"))
    {
        add(
            Warning,
            "IGNORE_DRA_REQUESTS is off, and Joiner plans only the resource claims for whole NVIDIA and Neuron devices"
                .to_owned(),
        );
    }
    if karpenter.option("scheduler-config").is_some() {
        add(
            Warning,
            "SCHEDULER_CONFIG is set, and Joiner has no default spread constraints".to_owned(),
        );
    }
    for flag in WITHOUT_EFFECT
        .into_iter()
        .filter(|flag| joiner_k8s_manifests::karpenter::has_switch(&karpenter.container, flag))
    {
        add(Note, format!("--{flag} has no effect in Joiner"));
    }
    let left = super::values::not_carried(karpenter);
    if !left.is_empty() || items(&karpenter.container["envFrom"]).len() > 0 {
        let what = if left.is_empty() {
            "envFrom".to_owned()
        } else {
            list_first_few(&left)
        };
        let message = format!("the chart values leave out {what}, as variables may hold secrets");
        findings.push(
            MigrationFinding::new(Warning, "setting", message)
                .with_step("keep controller.env and controller.envFrom in your own values"),
        );
    }
    findings
}
