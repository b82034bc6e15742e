//! A route's `steps`, which filter and reshape each record.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::field::{FieldPath, FieldSelector};
use super::pattern::Pattern;
use super::template::Template;
use crate::config::values::Names;

/// One step, written as an object with a single key, such as `{"remove": ["_p"]}`. A step does
/// nothing to a record that lacks its field. One that writes a field makes the objects above it.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    Parse(ParseStep),
    AddKubernetes(KubernetesStep),
    /// Drops the record unless the condition holds.
    Include(Condition),
    /// Drops the record if the condition holds.
    Exclude(Condition),
    /// Removes the fields that any of these picks.
    Remove(Vec<FieldSelector>),
    /// Removes all fields but those that any of these picks, and the objects above them.
    Keep(Vec<FieldSelector>),
    Rename(Transfer),
    Copy(Transfer),
    /// Sets fields to text. A field is left alone if a placeholder of its template has no value.
    Set(BTreeMap<FieldPath, Template>),
    /// Does the same as `set`, but only for the fields that the record lacks.
    Add(BTreeMap<FieldPath, Template>),
    /// Does the same as `set` for `{vars.NAME}`, which are not part of the record.
    Let(BTreeMap<String, Template>),
    Capture(CaptureStep),
    Nest(NestStep),
    Lift(LiftStep),
    If(IfStep),
}

/// Parses the text of a field. A record whose text no parser accepts stays as it is.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "an object")]
pub struct ParseStep {
    /// The default is `log`.
    pub field: FieldPath,
    /// The parsers to try, in order. With none, the text is read as a JSON object.
    pub parsers: Vec<String>,
    /// The parsers that a pod may name with `fluentbit.io/parser[_STREAM][-CONTAINER]`, such as
    /// `["*"]`. One that it names is used in place of `parsers`.
    pub annotation_parsers: Names,
    /// The parsed fields become an object here, unless there are none. By default they go to the
    /// top of the record.
    pub into: Option<FieldPath>,
    /// `field` stays in the record, which is the default.
    pub keep_field: bool,
    /// The record's other fields stay, which is the default.
    pub keep_others: bool,
    /// A parsed field replaces one of the same name at the top, which is the default.
    pub overwrite: bool,
    /// Newlines are cut off the ends of the parsed fields' text, though not of nested fields'.
    pub trim: bool,
}

impl Default for ParseStep {
    fn default() -> Self {
        Self {
            field: FieldPath::top("log"),
            parsers: Vec::new(),
            annotation_parsers: Names::default(),
            into: None,
            keep_field: true,
            keep_others: true,
            overwrite: true,
            trim: false,
        }
    }
}

/// Sets the field `kubernetes` to what the default route gives it.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "an object")]
pub struct KubernetesStep {
    /// It has `labels` too, if the pod has any.
    pub labels: bool,
    /// It has `annotations` too, if the pod has any.
    pub annotations: bool,
}

/// Moves or copies a field.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object")]
pub struct Transfer {
    pub from: FieldPath,
    pub to: FieldPath,
    /// A field that is at `to` already is replaced. By default the step then does nothing.
    #[serde(default)]
    pub overwrite: bool,
}

/// Stores the groups of a match as `{vars.NAME}` and `{vars.0}` to `{vars.9}`. An expression with
/// named groups numbers only those. Without a match nothing changes.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object")]
pub struct CaptureStep {
    pub value: Template,
    pub matches: Pattern,
}

/// Moves fields into a new object, if the record has any of them.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object")]
pub struct NestStep {
    pub fields: Vec<FieldSelector>,
    pub under: FieldPath,
    /// Each moved key loses this prefix, and then gains `add_prefix`.
    #[serde(default)]
    pub remove_prefix: String,
    #[serde(default)]
    pub add_prefix: String,
}

/// Replaces an object by its fields, which go to the top of the record and replace those there.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object")]
pub struct LiftStep {
    pub field: FieldPath,
    /// Each moved key loses this prefix, and then gains `add_prefix`.
    #[serde(default)]
    pub remove_prefix: String,
    #[serde(default)]
    pub add_prefix: String,
}

/// Runs one list of steps or another.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object")]
pub struct IfStep {
    pub when: Condition,
    pub then: Vec<Step>,
    #[serde(default, rename = "else")]
    pub otherwise: Vec<Step>,
}

/// A test of a record. Every key that is given must hold.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "an object")]
pub struct Condition {
    /// The record has this field. With a wildcard, one such field must pass the tests below.
    pub field: Option<FieldSelector>,
    /// This text is tested in place of a field. All its placeholders must have values.
    pub value: Option<Template>,
    /// The field is text, and not a number or anything else.
    pub is_text: bool,
    /// The field is this text, or a number or a boolean that is written so.
    pub equals: Option<String>,
    /// The field is text, a number or a boolean that matches.
    pub matches: Option<Pattern>,
    pub all: Vec<Condition>,
    pub any: Option<Vec<Condition>>,
    pub not: Option<Box<Condition>>,
}
