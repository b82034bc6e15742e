//! Knows the defaults that the API server fills in, and the different ways to write one value, so
//! that a diff shows neither as a change.

use std::sync::LazyLock;

use joiner_apimachinery::json;
use joiner_model::{SignedDuration, keys, quantity};
use serde::Deserialize;
use serde_json::{Map, Value};

/// The contents of `defaults.json`. An entry names a field by the end of its schema path, which
/// starts with the kind and has no list indexes.
#[derive(Deserialize)]
struct DefaultsTable {
    /// The default values of Kubernetes' built-in kinds.
    defaults: Map<String, Value>,
    /// The fields that the API server or a controller assigns when a manifest leaves them out.
    assigned: Vec<String>,
}

static TABLE: LazyLock<DefaultsTable> = LazyLock::new(|| {
    serde_json::from_str(include_str!("defaults.json")).expect("defaults.json is valid")
});

const QUANTITIES: [&str; 9] = [
    ".limits.",
    ".requests.",
    ".hard.",
    ".capacity.",
    "Reserved.",
    ".overhead.",
    ".sizeLimit",
    ".volumeSize",
    ".divisor",
];
const DURATIONS: [&str; 4] = [
    ".consolidateAfter",
    ".expireAfter",
    ".terminationGracePeriod",
    ".budgets.duration",
];

/// Fills in the defaults of a CustomResourceDefinition's schema, as the server does.
pub fn fill(value: &mut Value, schema: &Value) {
    match value {
        Value::Array(items) => items
            .iter_mut()
            .for_each(|item| fill(item, &schema["items"])),
        Value::Object(fields) => {
            for (key, property) in json::entries(&schema["properties"]) {
                if let Some(default) = property.get("default") {
                    fields.entry(key).or_insert_with(|| default.clone());
                }
            }
            for (key, field) in fields {
                fill(
                    field,
                    schema["properties"]
                        .get(key)
                        .unwrap_or(&schema["additionalProperties"]),
                );
            }
        }
        _ => {}
    }
}

pub fn is_assigned(schema_path: &str) -> bool {
    TABLE.assigned.iter().any(|end| schema_path.ends_with(end))
}

/// Whether a field of a built-in kind has its default value. `parent` is the object that holds the
/// field.
pub fn is_default(schema_path: &str, value: &Value, parent: &Value) -> bool {
    match schema_path.rsplit('.').next().unwrap_or_default() {
        "imagePullPolicy" => *value == pull_policy(json::text(&parent["image"])),
        "targetPort" => *value == parent["port"],
        "serviceAccount" => *value == parent["serviceAccountName"],
        "apiGroup" if *value == "" => true,
        _ => TABLE
            .defaults
            .iter()
            .any(|(end, default)| default == value && schema_path.ends_with(end)),
    }
}

/// Whether the value is one that templates write when they have none. The API server replaces it
/// with the default.
pub fn is_blank(schema_path: &str, value: &Value) -> bool {
    *value == "" || (*value == 0 && schema_path.ends_with(".targetPort"))
}

fn pull_policy(image: &str) -> &'static str {
    let name = image.rsplit('/').next().unwrap_or_default();
    if name.ends_with(":latest") || !name.contains(':') {
        "Always"
    } else {
        "IfNotPresent"
    }
}

/// Whether an empty object here differs from a missing one. An empty selector selects everything,
/// and an empty `emptyDir` or `subresources.status` turns something on.
pub fn counts_when_empty(schema_path: &str) -> bool {
    let is_selector =
        schema_path.to_lowercase().ends_with("selector") && !schema_path.ends_with(".nodeSelector");
    is_selector
        || schema_path.ends_with(".emptyDir")
        || schema_path.ends_with(".subresources.status")
}

/// Whether two values are the same quantity or duration, such as `1000m` and `1`.
pub fn mean_the_same(schema_path: &str, old: &Value, new: &Value) -> bool {
    let text = |value: &Value| {
        value
            .as_str()
            .map_or_else(|| value.to_string(), str::to_owned)
    };
    if QUANTITIES.iter().any(|part| schema_path.contains(part)) {
        let amount = |value| quantity::parse(keys::CPU, &text(value)).ok();
        return amount(old).is_some_and(|old| Some(old) == amount(new));
    }
    let length = |value| text(value).parse::<SignedDuration>().ok();
    DURATIONS.iter().any(|end| schema_path.ends_with(end))
        && length(old).is_some_and(|old| Some(old) == length(new))
}
