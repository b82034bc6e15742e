//! Masks secrets in the values that a diff shows.

use joiner_diagnose_logs::{MASK, is_secret_name, mask};
use serde_json::Value;

/// Whether everything under this key of `parent` is secret, whatever it looks like.
pub fn is_secret(parent: &Value, key: &str) -> bool {
    let names_secret = |name: &Value| name.as_str().is_some_and(is_secret_name);
    match key {
        "data" | "stringData" => parent["kind"] == "Secret",
        "value" => names_secret(&parent["name"]) || names_secret(&parent["key"]),
        _ => (parent[key].is_string() || parent[key].is_number()) && is_secret_name(key),
    }
}

/// Returns the value with its secrets masked. If `secret` is set, all of it is masked.
pub fn shown(value: &Value, secret: bool) -> Value {
    match value {
        Value::Object(fields) => fields
            .iter()
            .map(|(key, field)| (key.clone(), shown(field, secret || is_secret(value, key))))
            .collect(),
        Value::Array(items) => {
            let is_secret_flag = |item: &Value| {
                item.as_str()
                    .is_some_and(|it| it.starts_with('-') && is_secret_name(it))
            };
            let after_flag = std::iter::once(false).chain(items.iter().map(is_secret_flag));
            items
                .iter()
                .zip(after_flag)
                .map(|(item, after_flag)| shown(item, secret || after_flag))
                .collect()
        }
        _ if secret => MASK.into(),
        Value::String(text) => mask(text).into(),
        _ => value.clone(),
    }
}
