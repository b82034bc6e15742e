//! Predicts the object that `kubectl apply` would leave. Fields that other managers have set in the
//! stored object are kept.

use joiner_apimachinery::json;
use serde_json::{Map, Value, json};

pub(super) const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

/// The metadata fields that the API server manages.
pub(super) const SERVER_METADATA: [&str; 8] = [
    "creationTimestamp",
    "deletionGracePeriodSeconds",
    "deletionTimestamp",
    "generation",
    "managedFields",
    "resourceVersion",
    "selfLink",
    "uid",
];

/// Returns the stored object `old` as it would be after the manifest `new` is applied.
pub fn applied(old: &Value, new: &Value) -> Value {
    let mut new = with_encoded_data(new);
    let old_metadata = &old["metadata"];
    if let Some(owned) = last_applied(old).or_else(|| managed_by_applier(old, &new)) {
        keep_others(old, &mut new, &with_encoded_data(&owned));
    }
    if let Some(metadata) = new["metadata"].as_object_mut() {
        let kept = SERVER_METADATA
            .iter()
            .filter_map(|key| Some(((*key).to_owned(), old_metadata.get(key)?.clone())));
        metadata.extend(kept);
    }
    if let Some((object, status)) = new.as_object_mut().zip(old.get("status")) {
        object.insert("status".to_owned(), status.clone());
    }
    new
}

/// Moves a Secret's `stringData` into `data`, as the API server does.
pub(super) fn with_encoded_data(object: &Value) -> Value {
    use base64::prelude::{BASE64_STANDARD, Engine};
    let mut object = object.clone();
    let is_secret = object["kind"] == "Secret";
    if let Some(fields) = object
        .as_object_mut()
        .filter(|fields| is_secret && fields.get("stringData").is_some_and(Value::is_object))
        && let Some(Value::Object(plain)) = fields.remove("stringData")
        && let Some(data) = fields.entry("data").or_insert(json!({})).as_object_mut()
    {
        let encoded = |value: Value| {
            BASE64_STANDARD.encode(value.as_str().map_or(value.to_string(), str::to_owned))
        };
        data.extend(
            plain
                .into_iter()
                .map(|(key, value)| (key, encoded(value).into())),
        );
    }
    object
}

fn last_applied(object: &Value) -> Option<Value> {
    serde_json::from_str(object["metadata"]["annotations"][LAST_APPLIED].as_str()?).ok()
}

/// Returns the fields owned by whoever applies the manifest. That is taken to be the field manager
/// that owns most of the manifest's fields.
fn managed_by_applier(object: &Value, manifest: &Value) -> Option<Value> {
    let entries = object["metadata"]["managedFields"]
        .as_array()?
        .iter()
        .filter(|it| it["subresource"].is_null());
    entries
        .map(|entry| field_tree(&entry["fieldsV1"]))
        .max_by_key(|owned| overlap(owned, manifest))
}

/// Converts a `managedFields` set to the shape of an object. Lists and atomic maps become leaves.
fn field_tree(set: &Value) -> Value {
    let members = json::entries(set);
    let fields: Map<_, _> = members
        .filter_map(|(key, inner)| Some((key.strip_prefix("f:")?.to_owned(), field_tree(inner))))
        .collect();
    if fields.is_empty() {
        Value::Bool(true)
    } else {
        fields.into()
    }
}

fn overlap(owned: &Value, manifest: &Value) -> usize {
    let members = json::entries(owned);
    members
        .filter_map(|(key, inner)| Some(1 + overlap(inner, manifest.get(key)?)))
        .sum()
}

/// Copies to `new` the fields of `old` that the applier does not own.
fn keep_others(old: &Value, new: &mut Value, owned: &Value) {
    let Some((old, new)) = old.as_object().zip(new.as_object_mut()) else {
        return;
    };
    for (key, value) in old {
        match (new.get_mut(key), &owned[key]) {
            (None, Value::Null) => {
                new.insert(key.clone(), value.clone());
            }
            (Some(inner), owned @ (Value::Null | Value::Object(_))) => {
                keep_others(value, inner, owned)
            }
            (None, owned @ Value::Object(_)) => {
                let mut rest = json!({});
                keep_others(value, &mut rest, owned);
                if rest != json!({}) {
                    new.insert(key.clone(), rest);
                }
            }
            _ => {}
        }
    }
}
