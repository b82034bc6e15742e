//! What the API server fills in, and the several ways to write one value.

use std::sync::LazyLock;

use joiner_model::{SignedDuration, keys, quantity};
use serde::Deserialize;
use serde_json::{Map, Value};

/// A field is named by the end of its path, which starts with the kind and leaves out the places in lists.
#[derive(Deserialize)]
struct Table {
    /// Of Kubernetes' own kinds.
    defaults: Map<String, Value>,
    /// What the server or a controller sets where a manifest is silent.
    assigned: Vec<String>,
}

static TABLE: LazyLock<Table> =
    LazyLock::new(|| serde_json::from_str(include_str!("defaults.json")).expect("defaults.json is valid"));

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
const DURATIONS: [&str; 4] = [".consolidateAfter", ".expireAfter", ".terminationGracePeriod", ".budgets.duration"];

/// Fills in the defaults of a CustomResourceDefinition's schema, as the server does.
pub fn fill(value: &mut Value, schema: &Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| fill(item, &schema["items"])),
        Value::Object(fields) => {
            for (key, property) in schema["properties"].as_object().into_iter().flatten() {
                if let Some(default) = property.get("default") {
                    fields.entry(key).or_insert_with(|| default.clone());
                }
            }
            for (key, field) in fields {
                fill(field, schema["properties"].get(key).unwrap_or(&schema["additionalProperties"]));
            }
        }
        _ => {}
    }
}

pub fn is_assigned(route: &str) -> bool {
    TABLE.assigned.iter().any(|end| route.ends_with(end))
}

/// Whether a field of one of Kubernetes' own kinds says no more than its absence. `parent` holds the field.
pub fn is_default(route: &str, value: &Value, parent: &Value) -> bool {
    match route.rsplit('.').next().unwrap_or_default() {
        "imagePullPolicy" => *value == pull_policy(parent["image"].as_str().unwrap_or_default()),
        "targetPort" => *value == parent["port"],
        "serviceAccount" => *value == parent["serviceAccountName"],
        "apiGroup" if *value == "" => true,
        _ => TABLE.defaults.iter().any(|(end, default)| default == value && route.ends_with(end)),
    }
}

/// Templates write these where they have no value, and the server then fills in the default.
pub fn is_blank(route: &str, value: &Value) -> bool {
    *value == "" || (*value == 0 && route.ends_with(".targetPort"))
}

fn pull_policy(image: &str) -> &'static str {
    let name = image.rsplit('/').next().unwrap_or_default();
    if name.ends_with(":latest") || !name.contains(':') { "Always" } else { "IfNotPresent" }
}

/// An empty selector selects everything, and an empty `emptyDir` or `subresources.status` turns something on.
pub fn counts_when_empty(route: &str) -> bool {
    let is_selector = route.to_lowercase().ends_with("selector") && !route.ends_with(".nodeSelector");
    is_selector || route.ends_with(".emptyDir") || route.ends_with(".subresources.status")
}

pub fn mean_the_same(route: &str, old: &Value, new: &Value) -> bool {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    if QUANTITIES.iter().any(|part| route.contains(part)) {
        let amount = |value| quantity::parse(keys::CPU, &text(value)).ok();
        return amount(old).is_some_and(|old| Some(old) == amount(new));
    }
    let length = |value| text(value).parse::<SignedDuration>().ok();
    DURATIONS.iter().any(|end| route.ends_with(end)) && length(old).is_some_and(|old| Some(old) == length(new))
}
