//! A route's `multiline`, which says how lines are joined into records.

use serde::Deserialize;

use super::pattern::Pattern;

/// How the lines of one stream are joined, with a newline between them.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MultilineEntry {
    /// `"none"`: each line is a record.
    None,
    /// `"stack_traces"`: those of Java, .NET, Node, Python and Go, as on the default route.
    StackTraces,
    /// `{"start": EXPRESSION}`: a line that does not match belongs to the record before.
    Start(Pattern),
    /// `{"rules": [...]}`: a state machine, like Fluent Bit's `MULTILINE_PARSER`.
    Rules(Vec<MultilineRule>),
}

/// One transition between states.
///
/// A line continues the open record if a rule from that record's state matches it, and the first
/// such rule gives the next state. Any other line begins a record, in the state that the first
/// matching rule from `start_state` gives. If there is none, the line is a record by itself. A rule
/// from `start_state` never continues a record, and a record that a later line has led to a state
/// with such a rule is complete.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object")]
pub struct MultilineRule {
    pub from: Vec<String>,
    pub matches: Pattern,
    pub to: String,
}
