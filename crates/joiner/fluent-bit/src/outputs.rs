//! The `cloudwatch_logs` output, and the older `cloudwatch`.

use joiner_agent_base::config::values::Retention;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::accessor::{self, top};
use crate::branch::Branch;
use crate::document::{Property, Section, pod_name_warning};
use crate::filters::MATCH;
use crate::finding::Result;
use crate::flow::Context;

const SHARED_KEYS: &str = "region endpoint log_group_name log_stream_name log_stream_prefix \
    log_key log_format auto_create_group log_retention_days role_arn extra_user_agent sts_endpoint \
    external_id";

/// What an output does with its records.
#[derive(PartialEq)]
pub(crate) enum Target {
    CloudWatch,
    /// It only prints or counts them.
    Nowhere,
    Elsewhere,
}

pub(crate) fn target(output: &Section) -> Target {
    match output.plugin().as_deref() {
        Ok("cloudwatch_logs" | "cloudwatch") => Target::CloudWatch,
        Ok("null" | "stdout" | "counter" | "flowcounter" | "prometheus_exporter") => {
            Target::Nowhere
        }
        _ => Target::Elsewhere,
    }
}

/// Returns the keys of a route that say where its records go.
pub(crate) fn route_keys(
    output: &Section,
    branch: &mut Branch,
    context: &mut Context,
) -> Result<Value> {
    let is_older = output.plugin()? == "cloudwatch";
    let (groups, streams) = if is_older {
        older_names(output, branch)?
    } else {
        names(output, branch)?
    };
    if let Some(role) = output.get("role_arn") {
        return Err(role.line.blocker(
            "a route has no role of its own; logs.credentials.role_arn is for all logs and \
             embedded metrics",
        ));
    }
    context
        .findings
        .extend(output.properties.iter().filter_map(pod_name_warning));
    let one_or_many = |mut names: Vec<String>| match names.len() {
        1 => json!(names.pop()),
        _ => json!(names),
    };
    let mut keys = json!({
        "log_group_name": one_or_many(groups),
        "log_stream_name": one_or_many(streams),
    });
    if let Some(key) = output.text("log_key")? {
        keys["log_key"] = top(key).into();
    }
    if output.text("log_format")? == Some("json/emf") {
        keys["embedded_metrics"] = true.into();
    }
    if branch.reads_containers() && !output.flag("add_entity", false)? {
        keys["add_entity"] = false.into();
    }
    // Fluent Bit sets these only on groups that it creates. The older plugin tries to create every
    // group, and sets its retention even if it exists.
    if output.flag("auto_create_group", false)? {
        if let Some(class) = output.text("log_group_class")? {
            keys["log_group_class"] = class.to_uppercase().into();
        }
        if let Some(days) = retention(output)? {
            let key = if is_older {
                "retention_in_days"
            } else {
                "initial_retention_in_days"
            };
            keys[key] = days;
        }
    }
    Ok(keys)
}

fn retention(output: &Section) -> Result<Option<Value>> {
    let Some(property) = output.get("log_retention_days") else {
        return Ok(None);
    };
    let days = json!(property.text()?.parse::<u32>().ok());
    if days == 0 {
        return Ok(None);
    }
    if Retention::deserialize(&days).is_err() {
        return Err(property.line.blocker("CloudWatch has no such retention"));
    }
    Ok(Some(days))
}

/// Returns the templates of the group and of the stream, each with its fallback last.
fn names(output: &Section, branch: &mut Branch) -> Result<(Vec<String>, Vec<String>)> {
    output.allow_only(&[
        "log_group_template log_stream_template log_group_class add_entity auto_retry_requests",
        SHARED_KEYS,
        MATCH,
    ])?;
    let group = output.required("log_group_name")?.template()?;
    let stream = match output.get("log_stream_name") {
        Some(name) => name.template()?,
        None => output.required("log_stream_prefix")?.template()? + &branch.tag.template(),
    };
    let mut with_template = |key, fallback| -> Result<Vec<String>> {
        let Some(property) = output.get(key) else {
            return Ok(vec![fallback]);
        };
        let pieces = accessor::template(property.marked_text()?, &property.line)?;
        Ok(vec![branch.template(&pieces, &property.line)?, fallback])
    };
    Ok((
        with_template("log_group_template", group)?,
        with_template("log_stream_template", stream)?,
    ))
}

fn older_names(output: &Section, branch: &mut Branch) -> Result<(Vec<String>, Vec<String>)> {
    output.allow_only(&[
        "default_log_group_name default_log_stream_name auto_create_stream",
        SHARED_KEYS,
        MATCH,
    ])?;
    let tag = branch.tag.template();
    let mut with_default = |key, default: &str| -> Result<Vec<String>> {
        let property = output.required(key)?;
        let text = property.marked_text()?;
        let pieces = accessor::older_template(text, &property.line)?;
        let mut names = vec![branch.template(&pieces, &property.line)?];
        if text.contains("$(") {
            let own = output.get(&format!("default_{key}"));
            names.push(own.map_or(Ok(default.to_owned()), Property::template)?);
        }
        Ok(names)
    };
    let groups = with_default("log_group_name", "fluentbit-default")?;
    let streams = match output.get("log_stream_prefix") {
        Some(prefix) => vec![prefix.template()? + &tag],
        None => with_default("log_stream_name", "/fluentbit-default")?,
    };
    Ok((groups, streams))
}

/// Adds the region and the endpoint to the configuration. The agent has one of each.
pub(crate) fn connect(outputs: &[&Section], config: &mut Value, context: &mut Context) {
    let mut region = context.shipper.region;
    let mut endpoint = None;
    for output in outputs {
        // A region that is not known is nearly always the cluster's own, from `AWS_REGION`.
        if let Some(property) = output.get("region")
            && let Ok(own) = property.text()
            && own != *region.get_or_insert(own)
        {
            let message = "the agent sends all logs to one region, which is the cluster's";
            context.findings.extend(property.line.blocker(message));
        }
        match output.text("endpoint") {
            Ok(own) if own == *endpoint.get_or_insert(own) => {}
            Ok(_) => {
                let line = output.get("endpoint").map_or(output.head(), |it| &it.line);
                let message = "the agent sends all logs to one endpoint, and the outputs differ";
                context.findings.extend(line.blocker(message));
            }
            Err(blockers) => context.findings.extend(blockers),
        }
    }
    if let (None, Some(region)) = (context.shipper.region, region) {
        config["agent"]["region"] = region.into();
    }
    if let Some(host) = endpoint.flatten() {
        let scheme = if host.contains("://") { "" } else { "https://" };
        config["logs"]["endpoint_override"] = format!("{scheme}{host}").into();
    }
}
