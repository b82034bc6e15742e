//! Replaces `${NAME}` and `${NAME:-DEFAULT}` in values.

use super::{Property, Section};
use crate::Variable;

// These characters, from Unicode's private area, mark what differs from node to node. They pass
// through the splitting of values like any other text.
pub(super) const NODE_NAME: char = '\u{e000}';
pub(super) const NODE_ADDRESS: char = '\u{e001}';
pub(super) const POD_NAME: char = '\u{e002}';

/// A value may name a long variable many times, so its length needs a bound.
const MAX_VALUE_BYTES: usize = 64 << 10;

type LookUp<'a> = &'a dyn Fn(&str) -> Option<Variable>;

pub(super) fn expand(section: &mut Section, look_up: LookUp) {
    for property in &mut section.properties {
        expand_value(property, look_up);
    }
    for processor in &mut section.processors {
        expand(processor, look_up);
    }
}

fn expand_value(property: &mut Property, look_up: LookUp) {
    let mut expanded = String::new();
    let mut rest = property.value.as_str();
    while let Some((before, after)) = rest.split_once("${")
        && let Some((reference, after)) = after.split_once('}')
    {
        let (name, default) = reference.split_once(":-").unwrap_or((reference, ""));
        expanded += before;
        match look_up(name) {
            None => expanded += default,
            Some(Variable::Text(text)) if text.is_empty() => expanded += default,
            Some(Variable::Text(text)) if expanded.len() + text.len() <= MAX_VALUE_BYTES => {
                expanded += &text;
            }
            Some(Variable::NodeName) => expanded.push(NODE_NAME),
            Some(Variable::NodeAddress) => expanded.push(NODE_ADDRESS),
            Some(Variable::PodName) => expanded.push(POD_NAME),
            Some(Variable::Text(_) | Variable::Hidden) => property.hidden = Some(name.to_owned()),
        }
        rest = after;
    }
    property.value = expanded + rest;
}
