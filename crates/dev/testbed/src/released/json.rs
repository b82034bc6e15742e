//! Reads the keys of a JSON document, and the fields of a JSON schema.

use serde_json::Value;

use super::Interface;

/// What is below these keys is the user's own data or a message, and no part of the interface.
const FREE_FORM: [&str; 6] = ["from", "to", "gaps", "labels", "refusedBy", "spot"];
/// Programs compare the values of these keys with fixed words.
const ENUMERATIONS: [&str; 10] = [
    "action",
    "apiVersion",
    "check",
    "confidence",
    "milestone",
    "outcome",
    "severity",
    "stage",
    "state",
    "status",
];

impl Interface {
    /// The path of every key in `document`, with the type of its value.
    pub fn of_json(name: &str, document: &Value) -> Self {
        let mut interface = Self::default();
        interface.add_value(name, "", document);
        interface
    }

    fn add_value(&mut self, path: &str, key: &str, value: &Value) {
        let kind = match value {
            // A later release may know a value where this one knew none.
            Value::Null => return self.add(path, []),
            Value::Bool(_) => "boolean",
            Value::Number(_) => "number",
            Value::String(_) => "string",
            Value::Array(_) => "array",
            Value::Object(_) => "object",
        };
        self.add(path, [kind.to_owned()]);
        match value {
            Value::String(word) if ENUMERATIONS.contains(&key) => self.add(path, [word.clone()]),
            Value::Array(items) => {
                for item in items {
                    self.add_value(&format!("{path}[]"), key, item);
                }
            }
            Value::Object(members) if !FREE_FORM.contains(&key) => {
                for (key, member) in members {
                    self.add_value(&format!("{path}.{key}"), key, member);
                }
            }
            _ => {}
        }
    }

    /// Adds the path of every field that `schema` describes, with its types, choices and default.
    pub fn add_schema(&mut self, path: &str, schema: &Value) {
        let words = |keyword: &str| match &schema[keyword] {
            Value::Null => Vec::new(),
            Value::Array(items) => items.iter().map(plain_text).collect(),
            one => vec![plain_text(one)],
        };
        self.add(path, words("type"));
        self.add(
            path,
            words("enum").iter().map(|choice| format!("takes {choice}")),
        );
        self.add(
            path,
            schema
                .get("default")
                .map(|default| format!("default {default}")),
        );
        for (key, field) in schema["properties"].as_object().into_iter().flatten() {
            self.add_schema(&format!("{path}.{key}"), field);
        }
        for (keyword, step) in [("items", "[]"), ("additionalProperties", ".*")] {
            if schema[keyword].is_object() {
                self.add_schema(&format!("{path}{step}"), &schema[keyword]);
            }
        }
    }
}

fn plain_text(value: &Value) -> String {
    value
        .as_str()
        .map_or_else(|| value.to_string(), str::to_owned)
}
