//! Parses JSON into types, with errors that name the field, and converts the small values that many
//! kinds have.

use std::collections::BTreeMap;
use std::fmt::Write;

use joiner_model::{Condition, Conditions, IntOrPercent, Labels, Owner, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use serde::de::{DeserializeOwned, IntoDeserializer, value};
use serde_ignored::Path;
use serde_json::Value;

use super::ObjectReader;
use crate::problem::{Result, fail, has_placeholder};
use crate::{InputProblem, schema};

impl ObjectReader<'_> {
    pub fn parse<T: DeserializeOwned>(&mut self) -> Result<T> {
        self.parse_from(self.object)
    }

    /// Reads a rewritten copy of the object, and warns of fields that `T` does not have.
    pub fn parse_from<T: DeserializeOwned>(&mut self, object: &Value) -> Result<T> {
        // An API server has checked what it stores, and may be newer than these types.
        let checked = self.is_stored();
        let mut warn = |path: Path| {
            if !checked {
                let field = field_path(&path);
                if !field.starts_with("status.") {
                    self.warnings
                        .push(InputProblem::at(field, "unknown field, ignored"));
                }
            }
        };
        read(object, &mut warn)
    }

    /// Says whether the object comes from an API server rather than from an author.
    pub fn is_stored(&self) -> bool {
        self.object["metadata"]["uid"].is_string()
            && self.object["metadata"]["resourceVersion"].is_string()
    }

    pub fn warn(&mut self, field: impl std::fmt::Display, message: impl std::fmt::Display) {
        self.warnings.push(InputProblem::at(field, message));
    }

    pub fn is_version(&self, version: &str) -> bool {
        self.object["apiVersion"]
            .as_str()
            .and_then(|text| text.split_once('/'))
            .is_some_and(|(_, own)| own == version)
    }
}

/// Parses a value, and passes the path of each unknown field to `unknown`. That callback is not
/// generic, so that each of the many Kubernetes types is compiled for one deserializer only.
pub fn read<T: DeserializeOwned>(value: &Value, mut unknown: &mut dyn FnMut(Path)) -> Result<T> {
    serde_path_to_error::deserialize(serde_ignored::Deserializer::new(value, &mut unknown)).map_err(
        |error| {
            let field = error.path().to_string();
            let message = without_secret(&field, in_plain_words(&error.inner().to_string()));
            Box::new(InputProblem::at(field.trim_start_matches('.'), message))
        },
    )
}

/// Drops the quoted value from serde's message if the field is one that people put passwords in.
fn without_secret(field: &str, message: String) -> String {
    let is_private = |part| {
        [
            "env",
            "args",
            "command",
            "httpHeaders",
            "userData",
            "annotations",
        ]
        .contains(&part)
    };
    match message.rsplit_once(", expected ") {
        Some((_, expected)) if field.split(['.', '[']).any(is_private) => {
            format!("expected {expected}")
        }
        _ => message,
    }
}

/// Rewords serde's message for someone who does not know Rust's types.
fn in_plain_words(message: &str) -> String {
    let mut plain = message
        .trim_start_matches("invalid type: ")
        .trim_start_matches("invalid value: ")
        .to_owned();
    for (rust, words) in [
        ("i32", "a whole number below 2^31"),
        ("i64", "a whole number"),
    ] {
        plain = plain.replace(&format!("expected {rust}"), &format!("expected {words}"));
    }
    plain = plain.replace(
        "expected u32",
        "expected a whole number that is not negative",
    );
    let is_scalar = ["integer", "floating point", "boolean"]
        .iter()
        .any(|kind| plain.starts_with(kind));
    if is_scalar && plain.ends_with("expected a string") {
        plain += "; put it in quotes";
    }
    with_placeholder_hint(plain)
}

pub fn with_placeholder_hint(message: String) -> String {
    if has_placeholder(&message) {
        message + "; fill in the placeholder"
    } else {
        message
    }
}

/// Writes a path as `serde_path_to_error` does.
fn field_path(path: &Path) -> String {
    match path {
        Path::Root => String::new(),
        Path::Seq { parent, index } => format!("{}[{index}]", field_path(parent)),
        Path::Map { parent, key } => {
            let mut text = field_path(parent);
            let _ = write!(text, "{}{key}", if text.is_empty() { "" } else { "." });
            text
        }
        Path::Some { parent }
        | Path::NewtypeStruct { parent }
        | Path::NewtypeVariant { parent } => field_path(parent),
    }
}

/// Parses a variant of one of the model's enums, whose names are those of Kubernetes.
pub fn variant<T: DeserializeOwned>(field: &str, name: &str) -> Result<T> {
    T::deserialize(name.into_deserializer()).or_else(|error: value::Error| fail(field, error))
}

/// For a field that allows two values, says whether it holds the first.
pub fn either(field: &str, text: &str, first: &str, second: &str) -> Result<bool> {
    if text == first || text == second {
        return Ok(text == first);
    }
    fail(
        field,
        format_args!("expected {first} or {second}, not {text:?}"),
    )
}

pub fn required<T>(field: &str, value: Option<T>) -> Result<T> {
    value.map_or_else(|| fail(field, "is missing"), Ok)
}

pub fn count(field: &str, number: i32) -> Result<u32> {
    u32::try_from(number).or_else(|_| fail(field, format_args!("{number} is negative")))
}

pub fn int_or_percent(field: &str, text: &str) -> Result<IntOrPercent> {
    let parsed = match text.strip_suffix('%') {
        Some(percent) => percent
            .parse()
            .ok()
            .filter(|percent| *percent <= 100)
            .map(IntOrPercent::Percent),
        None if !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit()) => {
            Some(IntOrPercent::Count(text.parse().unwrap_or(u32::MAX)))
        }
        None => None,
    };
    parsed.map_or_else(
        || {
            fail(
                field,
                format_args!("expected a count or a percentage, not {text:?}"),
            )
        },
        Ok,
    )
}

pub fn non_empty(text: Option<String>) -> Option<String> {
    text.filter(|text| !text.is_empty())
}

/// Converts a time, since k8s-openapi has its own, older version of jiff.
pub fn time(time: Option<&Time>) -> Option<Timestamp> {
    Timestamp::from_second(time?.0.as_second()).ok()
}

pub fn owner(metadata: &ObjectMeta) -> Option<Owner> {
    let owners = metadata.owner_references.as_deref()?;
    let owner = owners
        .iter()
        .find(|owner| owner.controller == Some(true))
        .or(owners.first())?;
    Some(Owner {
        kind: owner.kind.clone(),
        name: owner.name.clone(),
    })
}

pub fn other_finalizers(metadata: &ObjectMeta, name: &str) -> Vec<String> {
    metadata
        .finalizers
        .iter()
        .flatten()
        .filter(|finalizer| *finalizer != name)
        .cloned()
        .collect()
}

pub fn has_finalizer(metadata: &ObjectMeta, name: &str) -> bool {
    metadata
        .finalizers
        .iter()
        .flatten()
        .any(|finalizer| finalizer == name)
}

/// Returns the annotations without kubectl's copy of the whole object.
pub fn annotations(annotations: Option<BTreeMap<String, String>>) -> Labels {
    let mut annotations = annotations.unwrap_or_default();
    annotations.remove("kubectl.kubernetes.io/last-applied-configuration");
    annotations
}

pub fn condition_status(status: &str) -> Option<bool> {
    match status {
        "True" => Some(true),
        "False" => Some(false),
        _ => None,
    }
}

pub fn conditions(conditions: Option<Vec<schema::Condition>>) -> Conditions {
    let convert = |condition: schema::Condition| Condition {
        kind: condition.kind,
        status: condition_status(&condition.status),
        reason: condition.reason.unwrap_or_default(),
        message: condition.message.unwrap_or_default(),
        since: condition
            .last_transition_time
            .map(|time| time.0)
            .unwrap_or_default(),
        observed_generation: condition.observed_generation.unwrap_or_default(),
    };
    Conditions(conditions.into_iter().flatten().map(convert).collect())
}
