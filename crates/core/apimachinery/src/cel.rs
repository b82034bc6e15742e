//! Validation rules for CRDs, in the Common Expression Language (CEL).

use serde_json::{Value, json};

/// Builds a value for `x-kubernetes-validations`. Each rule comes with the message for an object
/// that breaks it.
pub fn rules(rules: &[(&str, &str)]) -> Value {
    rules
        .iter()
        .map(|(rule, message)| json!({"rule": rule, "message": message}))
        .collect()
}
