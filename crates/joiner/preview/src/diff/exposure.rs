//! Decides how much of a value a diff shows. A diff is often posted in public, so the fields that
//! are safe are listed, and every other place is taken to hold secrets.

use std::sync::LazyLock;

use joiner_diagnose_logs::{MASK, is_plain_name, is_secret_name, mask, sounds_secret};
use joiner_k8s_manifests::InputProblem;
use serde::Deserialize;
use serde_json::Value;

use super::free_text;
use super::kinds::DiffKey;

/// The contents of `exposure.json`.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct SafeFields {
    /// The API groups whose fields the other lists describe.
    groups: Vec<String>,
    /// The fields whose own text is safe. Each field within them is looked up in its turn.
    fields: Vec<String>,
    field_endings: Vec<String>,
    /// The fields that are safe with all that they hold.
    trees: Vec<String>,
    tree_endings: Vec<String>,
}

static SAFE: LazyLock<SafeFields> = LazyLock::new(|| {
    serde_json::from_str(include_str!("exposure.json")).expect("exposure.json is valid")
});

/// The maps whose keys Kubernetes or AWS treats as names.
const NAMED_MAPS: [&str; 5] = ["annotations", "binaryData", "data", "stringData", "tags"];

/// Which values a diff shows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ShownValues {
    Harmless,
    AllButSecrets,
}

/// The sort of place in an object that a value stands in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Place {
    /// A field that is listed as safe, as are all the fields above it.
    SafeField,
    /// Within a field that is safe as a whole.
    SafeTree,
    /// The top of an object of an unknown kind.
    UnknownKind,
    /// One of [`NAMED_MAPS`]. Its keys are safe, and its values are free-form.
    NamedMap,
    /// Users write here what they like, so only a plainly harmless value is shown.
    FreeForm,
    /// A free-form place whose name hints at a secret. Not even the keys within it are shown.
    Suspect,
    /// The top of a Secret, or its metadata.
    SecretObject,
    /// A Secret's data or annotations, whose keys are safe. Tools copy the data to annotations.
    SecretMap,
    /// What a Secret holds. No flag shows it.
    Secret,
}

/// How much may be shown of the value at one position.
#[derive(Debug, Clone, Copy)]
pub(super) struct Exposure {
    place: Place,
    shown: ShownValues,
}

fn is_secret_object(object: &Value) -> bool {
    let kind = object["kind"].as_str();
    kind.is_some_and(|kind| kind.eq_ignore_ascii_case("Secret"))
}

impl Exposure {
    /// For a comparison whose result is only counted.
    pub const OPEN: Self = Self {
        place: Place::SafeTree,
        shown: ShownValues::AllButSecrets,
    };

    /// Returns the exposure of a whole object.
    pub fn of(id: &DiffKey, shown: ShownValues) -> Self {
        let place = if id.kind.eq_ignore_ascii_case("Secret") {
            Place::SecretObject
        } else if SAFE.groups.contains(&id.group) {
            Place::SafeField
        } else {
            Place::UnknownKind
        };
        Self { place, shown }
    }

    /// Returns the exposure of a field. `parents` are the versions of the object that holds it.
    pub fn field(self, key: &str, parents: &[&Value]) -> Self {
        let is_in = |names: &[String], endings: &[String]| {
            names.iter().any(|name| name == key) || endings.iter().any(|end| key.ends_with(end))
        };
        let is_named_map = NAMED_MAPS.contains(&key);
        let is_text = || parents.iter().any(|parent| parent[key].is_string());
        let place = match self.place {
            Place::SecretMap | Place::Secret => Place::Secret,
            Place::SecretObject => match key {
                "metadata" => Place::SecretObject,
                "apiVersion" | "finalizers" | "immutable" | "type" => Place::SafeField,
                "labels" => Place::NamedMap,
                _ if is_named_map => Place::SecretMap,
                _ => Place::Secret,
            },
            // Some kinds wrap whole manifests.
            _ if (is_named_map || key == "metadata")
                && parents.iter().any(|parent| is_secret_object(parent)) =>
            {
                Place::Secret
            }
            Place::Suspect => Place::Suspect,
            Place::SafeField | Place::SafeTree if is_text() && is_secret_name(key) => {
                Place::Suspect
            }
            Place::SafeTree => Place::SafeTree,
            Place::SafeField if is_named_map => Place::NamedMap,
            Place::SafeField if is_in(&SAFE.trees, &SAFE.tree_endings) => Place::SafeTree,
            Place::SafeField if is_in(&SAFE.fields, &SAFE.field_endings) => Place::SafeField,
            Place::UnknownKind if key == "apiVersion" || key == "metadata" => Place::SafeField,
            _ if is_suspect(key, parents) => Place::Suspect,
            _ => Place::FreeForm,
        };
        Self { place, ..self }
    }

    fn shows_all(self) -> bool {
        self.shown == ShownValues::AllButSecrets && self.place != Place::Secret
    }

    /// Whether a map or a list here is compared as one value, because its keys may be secret too.
    pub fn is_opaque(self) -> bool {
        matches!(self.place, Place::Suspect | Place::Secret) && !self.shows_all()
    }

    /// Returns a key of the map at this position as a path may show it.
    pub fn key(self, key: &str) -> &str {
        let has_safe_keys = matches!(
            self.place,
            Place::SafeTree | Place::NamedMap | Place::SecretMap
        );
        if has_safe_keys || self.shows_all() || is_plain_name(key) {
            key
        } else {
            MASK
        }
    }

    /// Whether a path may name an item of the list at this position by the value of its `field`.
    pub fn shows_label(self, field: &str, label: &str) -> bool {
        matches!(self.place, Place::SafeField | Place::SafeTree)
            || self.shows_all()
            || field != "key" && is_plain_name(label)
    }

    /// Returns the value with all that may not be shown replaced by [`MASK`]. A text that is shown
    /// in part keeps its number of lines.
    pub fn show(self, value: &Value) -> Value {
        let is_secret = matches!(self.place, Place::Secret | Place::SecretMap);
        match value {
            Value::Null => Value::Null,
            _ if is_secret => MASK.into(),
            Value::Bool(_) => value.clone(),
            _ if self.is_opaque() => MASK.into(),
            Value::Object(fields) => fields
                .iter()
                .map(|(key, field)| (self.key(key), self.field(key, &[value]).show(field)))
                .collect(),
            Value::Array(items) => self.show_items(items),
            _ if self.place == Place::SecretObject => MASK.into(),
            Value::String(text) if free_text::quotes_secret_object(text) => MASK.into(),
            _ if self.shows_all() => value.clone(),
            Value::String(text) if self.is_safe() => mask(text).into(),
            Value::String(text) => free_text::harmless_parts(text).into(),
            Value::Number(number) if self.is_safe() || free_text::is_small(number) => value.clone(),
            Value::Number(_) => MASK.into(),
        }
    }

    fn is_safe(self) -> bool {
        matches!(self.place, Place::SafeField | Place::SafeTree)
    }

    /// Shows a list. It may be a command's arguments, where a flag says what the next one is.
    fn show_items(self, items: &[Value]) -> Value {
        let takes_secret = |item: &Value| {
            !self.is_safe()
                && !self.shows_all()
                && item.as_str().is_some_and(free_text::takes_secret)
        };
        let follows_flag = std::iter::once(false).chain(items.iter().map(takes_secret));
        let show = |(item, is_hidden)| match is_hidden {
            true => MASK.into(),
            false => self.show(item),
        };
        items.iter().zip(follows_flag).map(show).collect()
    }
}

/// Whether the key hints at a secret, or the name does that stands beside a `value`.
fn is_suspect(key: &str, parents: &[&Value]) -> bool {
    let names = parents.iter().flat_map(|it| [&it["name"], &it["key"]]);
    sounds_secret(key) || key == "value" && names.filter_map(Value::as_str).any(sounds_secret)
}

/// Describes a problem with the input. Its message may quote the value that is wrong, and its field
/// may be a piece of a value that a missing quote has turned into a key.
pub fn problem_text(problem: &InputProblem, shown: ShownValues) -> String {
    // A syntax error has no field, and may be in a Secret.
    let place = match problem.field.is_empty() {
        true if problem.object.is_empty() => Place::Secret,
        _ => Place::SafeField,
    };
    let mut exposure = Exposure { place, shown };
    let mut steps = Vec::new();
    for step in problem.field.split_terminator('.') {
        let key = step.split('[').next().unwrap_or_default();
        steps.push(if exposure.key(key) == key { step } else { MASK });
        exposure = exposure.field(key, &[]);
    }
    let message = if exposure.shows_all() {
        problem.message.clone()
    } else if exposure.is_safe() {
        mask(&problem.message).into_owned()
    } else {
        free_text::without_quotations(&problem.message, exposure.place == Place::Suspect)
    };
    let shown = InputProblem {
        field: steps.join("."),
        message,
        ..problem.clone()
    };
    shown.to_string()
}
