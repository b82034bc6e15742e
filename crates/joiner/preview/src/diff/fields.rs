//! Compares two versions of an object, field by field.

use std::collections::BTreeSet;

use joiner_diagnose_logs::MASK;
use serde::Serialize;
use serde_json::Value;
use similar::{ChangeTag, TextDiff};

use super::apply::{LAST_APPLIED, SERVER_METADATA, with_encoded_data};
use super::defaults;
use super::exposure::{Exposure, ShownValues};
use super::kinds::{DiffKey, KindRegistry, is_built_in};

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

/// One field that differs. What is not plainly harmless is masked, so both values may read the same.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct FieldChange {
    pub path: String,
    pub from: Option<Value>,
    pub to: Option<Value>,
    /// Whether some of either value is masked.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub masked: bool,
    /// If a value has several lines, those that differ, marked `-` and `+`, with their context.
    #[serde(skip)]
    pub lines: Vec<(char, String)>,
}

/// Compares the real lines of two texts, so that a change within a masked line is not missed, and
/// returns the shown ones that stand in their places.
fn changed_lines(real: [Option<&Value>; 2], shown: [Option<&Value>; 2]) -> Vec<(char, String)> {
    fn lines(value: Option<&Value>) -> Option<Vec<&str>> {
        let text = value.map_or(Some(""), Value::as_str)?;
        Some(text.split_inclusive('\n').collect())
    }
    let ([Some(old), Some(new)], [Some(from), Some(to)]) = (real.map(lines), shown.map(lines))
    else {
        return Vec::new();
    };
    if from.len().max(to.len()) <= 1 {
        return Vec::new();
    }
    let diff = TextDiff::from_slices(&old, &new);
    let mut changed = Vec::new();
    for group in diff.grouped_ops(2) {
        if !changed.is_empty() {
            changed.push((' ', "...".to_owned()));
        }
        for line in group.iter().flat_map(|step| diff.iter_changes(step)) {
            let (sign, real, shown, at) = match line.tag() {
                ChangeTag::Delete => ('-', &old, &from, line.old_index()),
                ChangeTag::Insert => ('+', &new, &to, line.new_index()),
                ChangeTag::Equal => (' ', &new, &to, line.new_index()),
            };
            let text = at.filter(|_| real.len() == shown.len()).map(|at| shown[at]);
            changed.push((sign, text.unwrap_or(MASK).trim_end().to_owned()));
        }
    }
    changed
}

/// Compares two versions of an object. Returns `None` if they mean the same.
pub fn compare(
    kinds: &KindRegistry,
    old: Option<&Value>,
    new: Option<&Value>,
    shown: ShownValues,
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
        exposure: Exposure::of(&id, shown),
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
    exposure: Exposure,
}

impl FieldPosition {
    fn field(&self, key: &str, parents: [&Value; 2]) -> Self {
        let shown = self.exposure.key(key);
        let is_plain = shown
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
        let path = match self.path.as_str() {
            path if !is_plain => format!("{path}[{shown:?}]"),
            "" => shown.to_owned(),
            path => format!("{path}.{shown}"),
        };
        Self {
            path,
            schema_path: format!("{}.{key}", self.schema_path),
            exposure: self.exposure.field(key, &parents),
        }
    }

    fn item(&self, label: impl std::fmt::Display) -> Self {
        Self {
            path: format!("{}[{label}]", self.path),
            schema_path: self.schema_path.clone(),
            exposure: self.exposure,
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
            (Value::Object(_) | Value::Array(_), _) if position.exposure.is_opaque() => {
                self.record_if_parts_differ(position, Some(old), Some(new))
            }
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
            Some(Value::Object(_) | Value::Array(_)) if position.exposure.is_opaque() => {
                self.record_if_parts_differ(position, old, new)
            }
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
        let Some((key, (old_labels, new_labels))) = ITEM_KEYS
            .iter()
            .find_map(|key| Some((key, labels(old, key).zip(labels(new, key))?)))
        else {
            return self.by_position(position, old, new);
        };
        let item_at = |at: usize, label: &str| match position.exposure.shows_label(key, label) {
            true => position.item(label),
            false => position.item(at),
        };
        for (at, (label, item)) in old_labels.iter().zip(old).enumerate() {
            match new_labels.iter().position(|other| other == label) {
                Some(other) => self.values(&item_at(at, label), item, &new[other]),
                None => self.record(&item_at(at, label), Some(item), None),
            }
        }
        for (at, (label, item)) in new_labels.iter().zip(new).enumerate() {
            if !old_labels.contains(label) {
                self.record(&item_at(at, label), None, Some(item));
            }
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

    /// Records one change for a whole map or list, unless it differs only in its defaults, its
    /// order or the like.
    fn record_if_parts_differ(
        &mut self,
        position: &FieldPosition,
        old: Option<&Value>,
        new: Option<&Value>,
    ) {
        let open = FieldPosition {
            path: String::new(),
            schema_path: position.schema_path.clone(),
            exposure: Exposure::OPEN,
        };
        let recorded = self.fields.len();
        match old.zip(new) {
            Some((old, new)) => self.values(&open, old, new),
            None => self.one_side(&open, old, new),
        }
        if self.fields.len() > recorded {
            self.fields.truncate(recorded);
            self.record(position, old, new);
        }
    }

    fn record(&mut self, position: &FieldPosition, old: Option<&Value>, new: Option<&Value>) {
        let [from, to] = [old, new].map(|value| value.map(|value| position.exposure.show(value)));
        let shown = [from.as_ref(), to.as_ref()];
        self.fields.push(FieldChange {
            path: position.path.clone(),
            masked: shown != [old, new],
            lines: changed_lines([old, new], shown),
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
