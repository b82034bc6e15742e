//! The smaller filters that add, remove and move fields.

use serde_json::{Value, json};

use super::MATCH;
use crate::accessor::{self, beginning_with, top};
use crate::document::{Property, Section, pod_name_warning};
use crate::finding::Result;
use crate::flow::Context;

pub(super) fn record_modifier(filter: &Section, context: &mut Context) -> Result<Vec<Value>> {
    filter.allow_only(&["record remove_key allowlist_key whitelist_key", MATCH])?;
    let mut steps = Vec::new();
    let kept = filter
        .all("allowlist_key")
        .chain(filter.all("whitelist_key"));
    if let Some(keys) = in_any_case(filter.all("remove_key"))? {
        steps.push(json!({"remove": [keys]}));
    } else if let Some(keys) = in_any_case(kept)? {
        steps.push(json!({"keep": [keys]}));
    }
    for record in filter.all("record") {
        context.findings.extend(pod_name_warning(record));
        match record.words()?.as_slice() {
            [key, value] => steps.push(json!({"set": {top(key): Property::to_template(value)}})),
            _ => return Err(record.line.blocker("a Record has one key and one value")),
        }
    }
    Ok(steps)
}

/// Returns a selector for keys that may end in `*`. This filter ignores their case.
fn in_any_case<'a>(keys: impl Iterator<Item = &'a Property>) -> Result<Option<String>> {
    let mut alternatives = Vec::new();
    for key in keys {
        let key = key.text()?;
        alternatives.push(match key.strip_suffix('*') {
            Some(prefix) => regex::escape(prefix) + ".*",
            None => regex::escape(key),
        });
    }
    let selector = || format!("/(?i)^(?:{})$/", alternatives.join("|"));
    Ok((!alternatives.is_empty()).then(selector))
}

pub(super) fn nest(filter: &Section) -> Result<Vec<Value>> {
    filter.allow_only(&[
        "operation wildcard nest_under nested_under add_prefix prefix_with remove_prefix",
        MATCH,
    ])?;
    let under = match filter.get("nested_under") {
        Some(under) => under,
        None => filter.required("nest_under")?,
    };
    let mut step = json!({});
    for (key, written) in [
        ("add_prefix", "prefix_with"),
        ("add_prefix", "add_prefix"),
        ("remove_prefix", "remove_prefix"),
    ] {
        if let Some(prefix) = filter.text(written)? {
            step[key] = prefix.into();
        }
    }
    let operation = filter.required("operation")?;
    let name = operation.text()?;
    match name {
        "lift" => step["field"] = top(under.text()?).into(),
        "nest" => {
            let selector = |wildcard: &Property| {
                let key = wildcard.text()?;
                Ok(key.strip_suffix('*').map_or(top(key), beginning_with))
            };
            let fields = filter.all("wildcard").map(selector);
            step["fields"] = fields.collect::<Result<Vec<_>>>()?.into();
            step["under"] = top(under.text()?).into();
        }
        _ => return Err(operation.unsupported()),
    }
    Ok(vec![json!({name: step})])
}

/// Converts the rules of `type_converter` that make text of a whole number.
pub(super) fn type_converter(filter: &Section) -> Result<Vec<Value>> {
    filter.allow_only(&["int_key uint_key", MATCH])?;
    let step = |rule: &Property| {
        rule.text()?;
        match rule.words()?.as_slice() {
            [from, to, kind] if kind == "string" || kind == "str" => {
                let from = accessor::field(from, &rule.line)?;
                Ok(json!({"set": {top(to): format!("{{record.{from}}}")}}))
            }
            _ => Err(rule.unsupported()),
        }
    };
    let rules = filter.all("int_key").chain(filter.all("uint_key"));
    rules.map(step).collect()
}

pub(super) fn content_modifier(processor: &Section) -> Result<Vec<Value>> {
    processor.allow_only(&["action context key value"])?;
    if let Some(context) = processor.get("context")
        && !["body", "message", "record"].contains(&context.text()?)
    {
        return Err(context.unsupported());
    }
    let key = top(processor.required("key")?.text()?);
    let value = || processor.required("value");
    let action = processor.required("action")?;
    Ok(vec![match action.text()? {
        "insert" => json!({"add": {key: value()?.template()?}}),
        "upsert" => json!({"set": {key: value()?.template()?}}),
        "delete" => json!({"remove": [key]}),
        "rename" => {
            json!({"rename": {"from": key, "to": top(value()?.text()?), "overwrite": true}})
        }
        _ => return Err(action.unsupported()),
    }])
}
