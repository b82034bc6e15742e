//! The keys under `joiner.logs.parsers`, which turn text into fields.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::pattern::Pattern;

/// A named parser, for `parse` steps and the annotation `fluentbit.io/parser`.
///
/// These need no entry, and an entry replaces them: `json` and `logfmt`, which read no time; and
/// `docker`, `cri`, `nginx`, `apache`, `apache2`, `apache_error`, `syslog-rfc3164`,
/// `syslog-rfc3164-local` and `syslog-rfc5424`, which give the fields of Fluent Bit's.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object")]
pub struct ParserEntry {
    pub format: ParserFormat,
    /// For the format `regex`. Each named group becomes a field, unless it is empty.
    pub regex: Option<Pattern>,
    /// Empty groups become fields too.
    #[serde(default)]
    pub keep_empty: bool,
    /// The types of the fields that `regex` or `logfmt` finds, which are otherwise text.
    #[serde(default)]
    pub types: BTreeMap<String, FieldType>,
    /// The event gets its time from the field `time_key`, in these strptime directives. `%L` and
    /// `%f` are a second's fraction. A time that cannot be read is removed, except from JSON.
    pub time_format: Option<String>,
    /// The default is `time`.
    pub time_key: Option<String>,
    /// The offset from UTC of times that state none, such as `-0500`. The default is UTC.
    pub time_offset: Option<String>,
    /// The field stays in the record after its time has been read.
    #[serde(default)]
    pub keep_time: bool,
}

/// The syntax that a parser reads.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ParserFormat {
    /// The text is one JSON object.
    Json,
    /// The text is `key=value` pairs. A key alone is `true`.
    Logfmt,
    Regex,
}

/// What the text of a parsed field is turned into. As in Fluent Bit, text that is no
/// number becomes 0, and text that is no boolean stays text.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FieldType {
    String,
    Integer,
    Float,
    Bool,
    /// The text is a hexadecimal integer.
    Hex,
}
