//! The keys under `joiner.logs.routes`, which say where logs go and what their records look like.
//!
//! A route reads one kind of input, joins its lines, runs its steps on each record, and sends the
//! result to a log stream. Routes are independent: each one that matches a log gets every record
//! of it, and has a checkpoint of its own.
//!
//! An unknown key is an error here and not a warning, because a misspelt `match` would ship
//! everything.

pub mod field;
pub mod multiline;
pub mod parser;
pub mod pattern;
pub mod step;
pub mod template;

use std::collections::BTreeMap;

use serde::Deserialize;

use self::field::FieldPath;
use self::multiline::MultilineEntry;
use self::pattern::Pattern;
use self::step::Step;
use self::template::NameTemplates;
use super::values::{GroupClass, Names, Retention};

/// One entry of `joiner.logs.routes`. It reads containers, unless it has `files` or `journal`.
///
/// A container that a route matches leaves the default route, unless that route has `copy`. The
/// namespaces, label filters, `containers.filters` and `redact` of `joiner.logs` apply first.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object")]
pub struct RouteEntry {
    /// The name is unique, and part of the keys of the route's checkpoints. It has letters,
    /// digits, `-`, `_` and `.`.
    pub name: String,
    /// The containers that the route takes, which by default are all.
    #[serde(default, rename = "match")]
    pub selector: Selector,
    /// The route leaves out a container that any of these matches.
    #[serde(default)]
    pub exclude: Vec<Selector>,
    /// What the route takes also stays on the default route.
    #[serde(default)]
    pub copy: bool,
    /// Nothing is shipped of a container, or of its stdout or stderr, that opts out with the
    /// annotation `fluentbit.io/exclude[_STREAM][-CONTAINER]`.
    #[serde(default)]
    pub exclude_annotation: bool,
    /// With `false`, that annotation counts only if it covers both streams of a container, as in a
    /// Fluent Bit whose records do not name their stream.
    pub exclude_by_stream: Option<bool>,
    /// The runtime's prefix is left on each line, and partial lines are not joined. A container's
    /// record then begins as `{"log"}`, and otherwise as `{"time", "stream", "_p", "log"}`.
    #[serde(default)]
    pub raw_lines: bool,
    pub files: Option<FilesInput>,
    pub journal: Option<JournalSelector>,
    /// How lines are joined before the steps run. By default containers follow
    /// `containers.join_stack_traces`, and the lines of files are not joined.
    pub multiline: Option<MultilineEntry>,
    /// What is done to each record, in order. Without this key, a container's record is the
    /// default route's, and other records stay as they begin.
    pub steps: Option<Vec<Step>>,
    pub log_group_name: NameTemplates,
    pub log_stream_name: NameTemplates,
    /// Only this field's value is sent: text as it is, and anything else as JSON. A record that
    /// lacks the field is dropped.
    pub log_key: Option<FieldPath>,
    /// CloudWatch is told that the events are in the embedded metric format.
    #[serde(default)]
    pub embedded_metrics: bool,
    /// `false` leaves out the entity that `containers.add_entity` gives a container's logs.
    pub add_entity: Option<bool>,
    pub retention_in_days: Option<Retention>,
    /// This is set only on a group that the agent creates, so it never shortens an existing one's.
    pub initial_retention_in_days: Option<Retention>,
    pub log_group_class: Option<GroupClass>,
}

impl RouteEntry {
    pub fn reads_containers(&self) -> bool {
        self.files.is_none() && self.journal.is_none()
    }
}

/// Picks containers. One must meet every key that is given, and any one name of a list.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "an object")]
pub struct Selector {
    pub namespaces: Option<Names>,
    pub pods: Option<Names>,
    pub containers: Option<Names>,
    /// The name of the link in `/var/log/containers`, which is `POD_NAMESPACE_CONTAINER-ID.log`.
    pub file_names: Option<Names>,
    /// The pod must have all of these. The value `*` matches any.
    pub labels: BTreeMap<String, String>,
    /// The route takes only the records whose text matches, and the others stay on the default
    /// route. This key is only for `match`, where it also serves `files` and a journal's `MESSAGE`.
    pub text: Option<Pattern>,
}

impl Selector {
    /// Says whether it has no key that picks containers. It may still have `text`.
    pub fn takes_every_container(&self) -> bool {
        let names = [
            &self.namespaces,
            &self.pods,
            &self.containers,
            &self.file_names,
        ];
        self.labels.is_empty() && names.into_iter().all(Option::is_none)
    }
}

/// Plain files of the node. Each is a log of its own, whose records begin as `{"log"}`.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object")]
pub struct FilesInput {
    /// Absolute paths, which may have wildcards.
    pub paths: Vec<String>,
    /// Files whose whole paths match one of these are left out. Here `*` also matches `/`.
    #[serde(default)]
    pub exclude: Names,
}

/// Entries of the systemd journal. A record begins with all of its entry's fields, as text.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "an object")]
pub struct JournalSelector {
    /// An entry is taken if any of these fields has any of its values, or if none is listed.
    pub fields: BTreeMap<String, Vec<String>>,
    /// A record's keys lose one leading `_`.
    pub strip_underscores: bool,
    /// A record's keys are in lower case.
    pub lowercase: bool,
}
