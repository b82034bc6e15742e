//! Compares two versions of an object, field by field.

use std::collections::BTreeSet;

use serde::Serialize;
use serde_json::Value;
use similar::{ChangeTag, TextDiff};

use super::apply::{LAST_APPLIED, SERVER_METADATA, with_encoded_data};
use super::kinds::{DiffKey, KindRegistry, is_built_in};
use super::{defaults, secrets};

/// The items of two lists are matched by the first of these keys that every item has and no two
/// share.
const ITEM_KEYS: [&str; 5] = ["name", "key", "mountPath", "deviceName", "type"];

/// Whether an object is added, changed or removed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum ObjectAction {
    Add,
    Change,
    Remove,
}

/// One object that differs between the two sides.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct ObjectChange {
    pub action: ObjectAction,
    #[serde(flatten)]
    pub id: DiffKey,
    /// This is empty for an object that is added or removed.
    pub fields: Vec<FieldChange>,
}

/// One field that differs. Secrets are masked, so both values may read the same.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct FieldChange {
    pub path: String,
    pub from: Option<Value>,
    pub to: Option<Value>,
}

impl FieldChange {
    /// If a value has several lines, returns those that differ, marked `-` and `+`, with two lines
    /// of context on each side.
    pub fn changed_lines(&self) -> Option<Vec<(char, String)>> {
        let [from, to] =
            [&self.from, &self.to].map(|side| side.as_ref().map_or(Some(""), Value::as_str));
        let (from, to) = from
            .zip(to)
            .filter(|(from, to)| from.contains('\n') || to.contains('\n'))?;
        let diff = TextDiff::from_lines(from, to);
        let mut lines = Vec::new();
        for group in diff.grouped_ops(2) {
            if !lines.is_empty() {
                lines.push((' ', "...".to_owned()));
            }
            lines.extend(
                group
                    .iter()
                    .flat_map(|step| diff.iter_changes(step))
                    .map(|line| {
                        let sign = match line.tag() {
                            ChangeTag::Delete => '-',
                            ChangeTag::Insert => '+',
                            ChangeTag::Equal => ' ',
                        };
                        (sign, line.value().trim_end().to_owned())
                    }),
            );
        }
        Some(lines)
    }
}

/// Compares two versions of an object. Returns `None` if they mean the same.
pub fn compare(
    kinds: &KindRegistry,
    old: Option<&Value>,
    new: Option<&Value>,
) -> Option<ObjectChange> {
    let id = kinds.id(new.or(old)?)?;
    let Some((old, new)) = old.zip(new) else {
        let action = if new.is_some() {
            ObjectAction::Add
        } else {
            ObjectAction::Remove
        };
        return Some(ObjectChange {
            action,
            id,
            fields: Vec::new(),
        });
    };
    let is_stored = old["metadata"]["uid"].is_string();
    let mut differ = FieldDiffer {
        is_built_in: is_built_in(&id.group),
        is_stored,
        fields: Vec::new(),
    };
    let root = FieldPosition {
        path: String::new(),
        schema_path: id.kind.clone(),
        secret: false,
    };
    differ.values(&root, &prepared(kinds, old), &prepared(kinds, new));
    if differ.fields.is_empty() {
        return None;
    }
    Some(ObjectChange {
        action: ObjectAction::Change,
        id,
        fields: differ.fields,
    })
}

/// Normalizes an object: removes the fields that the API server manages, and fills in its schema's
/// defaults.
fn prepared(kinds: &KindRegistry, object: &Value) -> Value {
    let mut prepared = with_encoded_data(object);
    if let Some(schema) = kinds.schema(object) {
        defaults::fill(&mut prepared, schema);
    }
    let mut remove =
        |parent: &str, key: &str| prepared.pointer_mut(parent)?.as_object_mut()?.remove(key);
    remove("", "status");
    remove("/metadata/annotations", LAST_APPLIED);
    for key in SERVER_METADATA.into_iter().chain(["namespace"]) {
        remove("/metadata", key);
    }
    prepared
}

/// The position of a value within an object.
struct FieldPosition {
    /// The path that is shown to the user.
    path: String,
    /// The kind and the field names, without list indexes. The table of defaults is looked up by
    /// it.
    schema_path: String,
    secret: bool,
}

impl FieldPosition {
    fn field(&self, key: &str, parents: [&Value; 2]) -> Self {
        let is_plain = key
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
        let path = match self.path.as_str() {
            path if !is_plain => format!("{path}[{key:?}]"),
            "" => key.to_owned(),
            path => format!("{path}.{key}"),
        };
        let secret = self.secret || parents.iter().any(|parent| secrets::is_secret(parent, key));
        Self {
            path,
            schema_path: format!("{}.{key}", self.schema_path),
            secret,
        }
    }

    fn item(&self, label: impl std::fmt::Display) -> Self {
        Self {
            path: format!("{}[{label}]", self.path),
            schema_path: self.schema_path.clone(),
            secret: self.secret,
        }
    }
}

/// Walks two versions of an object together, and collects the fields that differ.
struct FieldDiffer {
    is_built_in: bool,
    is_stored: bool,
    fields: Vec<FieldChange>,
}

impl FieldDiffer {
    fn values(&mut self, position: &FieldPosition, old: &Value, new: &Value) {
        let are_objects = |items: &[Value]| items.iter().all(Value::is_object);
        match (old, new) {
            _ if old == new => {}
            (Value::Object(_), Value::Object(_)) => self.objects(position, old, new),
            (Value::Array(old), Value::Array(new)) if are_objects(old) && are_objects(new) => {
                self.lists(position, old, new)
            }
            _ if defaults::mean_the_same(&position.schema_path, old, new) => {}
            _ => self.record(position, Some(old), Some(new)),
        }
    }

    fn objects(&mut self, position: &FieldPosition, old: &Value, new: &Value) {
        let keys: BTreeSet<_> = [old, new]
            .into_iter()
            .filter_map(Value::as_object)
            .flat_map(|it| it.keys())
            .collect();
        for key in keys {
            let position = position.field(key, [old, new]);
            match (
                old.get(key).filter(|it| !it.is_null()),
                new.get(key).filter(|it| !it.is_null()),
            ) {
                (Some(blank), Some(value)) | (Some(value), Some(blank))
                    if defaults::is_blank(&position.schema_path, blank)
                        && self.is_default(&position, value, [old, new]) => {}
                (Some(old), Some(new)) => self.values(&position, old, new),
                (Some(_), None)
                    if self.is_stored && defaults::is_assigned(&position.schema_path) => {}
                (Some(value), None) | (None, Some(value))
                    if self.is_default(&position, value, [old, new]) => {}
                (old, new) => self.one_side(&position, old, new),
            }
        }
    }

    /// Whether the value is the field's default. A default that depends on a sibling field is
    /// checked against both sides.
    fn is_default(&self, position: &FieldPosition, value: &Value, parents: [&Value; 2]) -> bool {
        self.is_built_in
            && parents
                .iter()
                .any(|parent| defaults::is_default(&position.schema_path, value, parent))
    }

    /// Compares a field that only one side has. An object is compared field by field, because it
    /// may hold nothing but defaults.
    fn one_side(&mut self, position: &FieldPosition, old: Option<&Value>, new: Option<&Value>) {
        match old.or(new) {
            Some(Value::Object(fields))
                if !(fields.is_empty() && defaults::counts_when_empty(&position.schema_path)) =>
            {
                self.objects(
                    position,
                    old.unwrap_or(&Value::Null),
                    new.unwrap_or(&Value::Null),
                );
            }
            Some(Value::Array(items)) if items.iter().all(Value::is_object) => {
                let [old, new] =
                    [old, new].map(|side| if side.is_some() { &items[..] } else { &[] });
                self.lists(position, old, new);
            }
            Some(_) => self.record(position, old, new),
            None => {}
        }
    }

    fn lists(&mut self, position: &FieldPosition, old: &[Value], new: &[Value]) {
        let Some((old_labels, new_labels)) = ITEM_KEYS
            .iter()
            .find_map(|key| labels(old, key).zip(labels(new, key)))
        else {
            return self.by_position(position, old, new);
        };
        for (label, item) in old_labels.iter().zip(old) {
            match new_labels.iter().position(|other| other == label) {
                Some(at) => self.values(&position.item(label), item, &new[at]),
                None => self.record(&position.item(label), Some(item), None),
            }
        }
        for (label, item) in new_labels
            .iter()
            .zip(new)
            .filter(|(label, _)| !old_labels.contains(label))
        {
            self.record(&position.item(label), None, Some(item));
        }
        let order = |own: &[&str], other: &[&str]| {
            own.iter()
                .filter(|it| other.contains(it))
                .copied()
                .collect()
        };
        let before: Value = order(&old_labels, &new_labels);
        let after: Value = order(&new_labels, &old_labels);
        if before != after && position.schema_path.ends_with(".initContainers") {
            self.record(position, Some(&before), Some(&after));
        }
    }

    fn by_position(&mut self, position: &FieldPosition, old: &[Value], new: &[Value]) {
        for at in 0..old.len().max(new.len()) {
            match (old.get(at), new.get(at)) {
                (Some(old), Some(new)) => self.values(&position.item(at), old, new),
                (old, new) => self.record(&position.item(at), old, new),
            }
        }
    }

    fn record(&mut self, position: &FieldPosition, old: Option<&Value>, new: Option<&Value>) {
        let [from, to] =
            [old, new].map(|value| value.map(|value| secrets::shown(value, position.secret)));
        self.fields.push(FieldChange {
            path: position.path.clone(),
            from,
            to,
        });
    }
}

fn labels<'a>(items: &'a [Value], key: &str) -> Option<Vec<&'a str>> {
    let labels: Vec<_> = items
        .iter()
        .map(|item| item[key].as_str())
        .collect::<Option<_>>()?;
    let are_unique = labels.iter().collect::<BTreeSet<_>>().len() == labels.len();
    if are_unique { Some(labels) } else { None }
}
