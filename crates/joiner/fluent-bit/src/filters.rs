//! What each filter does to a branch.

mod fields;
mod grep;
pub(crate) mod kubernetes;
mod modify;
pub(crate) mod rewrite_tag;

use serde_json::{Value, json};

use crate::accessor;
use crate::branch::Branch;
use crate::document::Section;
use crate::finding::Result;
use crate::flow::Context;

/// The keys that say which tags a filter or an output takes.
pub(crate) const MATCH: &str = "match match_regex";

/// Says whether a filter changes more of a route than its steps, and so cannot stand in an `if`.
pub(crate) fn needs_own_route(filter: &Section) -> bool {
    match filter.plugin().as_deref() {
        Ok("multiline" | "rewrite_tag") => true,
        Ok("kubernetes") => filter.flag("k8s-logging.exclude", false) == Ok(true),
        _ => false,
    }
}

/// Applies any filter but `rewrite_tag`, which makes new branches.
pub(crate) fn apply(filter: &Section, branch: &mut Branch, context: &mut Context) -> Result<()> {
    let (steps, leaves_lines) = match filter.plugin()?.as_str() {
        "kubernetes" => (kubernetes::steps(filter, branch, context)?, true),
        "multiline" => return multiline(filter, branch, context),
        "aws" => (aws(filter)?, true),
        "grep" => (grep::steps(filter)?, grep::tests_only_pods(filter)),
        "modify" => (modify::steps(filter, context)?, false),
        "record_modifier" => (fields::record_modifier(filter, context)?, false),
        "content_modifier" => (fields::content_modifier(filter)?, false),
        "type_converter" => (fields::type_converter(filter)?, false),
        "nest" => (fields::nest(filter)?, false),
        "parser" => (parser(filter, branch, context)?, false),
        // It only prints the records.
        "stdout" => return Ok(()),
        _ => return Err(filter.head().blocker("the agent has no such filter")),
    };
    if !leaves_lines {
        branch.line_key = None;
    }
    branch.extend(steps, filter.head())
}

fn aws(filter: &Section) -> Result<Vec<Value>> {
    const UNKNOWN: &str = "ec2_instance_type vpc_id ami_id account_id tags_enabled";
    filter.allow_only(&[
        "az ec2_instance_id private_ip hostname",
        "imds_version retry_interval_s enable_entity tags_include tags_exclude",
        UNKNOWN,
        MATCH,
    ])?;
    filter.require_off(UNKNOWN)?;
    let mut fields = Value::Null;
    for (key, default, placeholder) in [
        ("az", true, "{availability_zone}"),
        ("ec2_instance_id", true, "{instance_id}"),
        ("private_ip", false, "{ip_address}"),
        ("hostname", false, "{hostname}"),
    ] {
        if filter.flag(key, default)? {
            fields[key] = placeholder.into();
        }
    }
    let step = (!fields.is_null()).then(|| json!({"set": fields}));
    Ok(step.into_iter().collect())
}

fn parser(filter: &Section, branch: &mut Branch, context: &mut Context) -> Result<Vec<Value>> {
    filter.allow_only(&[
        "key_name parser preserve_key reserve_data unescape_key",
        MATCH,
    ])?;
    let key = filter.required("key_name")?;
    let mut names = Vec::new();
    for property in filter.all("parser") {
        names.extend(context.parsers.carry(property)?);
    }
    if names.is_empty() {
        return Err(filter.head().blocker("none of its parsers is defined"));
    }
    branch.has_stream |= names.iter().any(|it| context.parsers.finds_stream(it));
    let keep_others = filter.flag("reserve_data", false)?;
    let (field, keep_field) = match key.text()? {
        // With a record accessor, Fluent Bit treats the parsed field like the others.
        text if text.starts_with('$') => {
            (accessor::field(text, &key.line)?.to_string(), keep_others)
        }
        text => (accessor::top(text), filter.flag("preserve_key", false)?),
    };
    Ok(vec![json!({"parse": {
        "field": field,
        "parsers": names,
        "keep_field": keep_field,
        "keep_others": keep_others,
        "overwrite": false,
    }})])
}

fn multiline(filter: &Section, branch: &mut Branch, context: &mut Context) -> Result<()> {
    filter.allow_only(&[
        "mode multiline.parser multiline.key_content",
        "buffer flush_ms debug_flush emitter_*",
        MATCH,
    ])?;
    // This mode joins the pieces that Docker's own log driver marks, which no file has.
    if filter.text("mode")? == Some("partial_message") {
        return Ok(());
    }
    let key = filter.required("multiline.key_content")?.text()?;
    if branch.multiline.is_some() || branch.line_key.as_deref() != Some(key) {
        return Err(filter.head().blocker(
            "the agent joins lines once, as they are read, and here they have already been \
             joined, parsed, filtered or changed",
        ));
    }
    let mut names = Vec::new();
    for property in filter.all("multiline.parser") {
        names.extend(property.list()?);
    }
    let property = filter.required("multiline.parser")?;
    let findings = &mut context.findings;
    branch.multiline = Some(context.parsers.multiline(&names, property, findings)?);
    Ok(())
}
