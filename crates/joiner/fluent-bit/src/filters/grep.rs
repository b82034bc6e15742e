//! The `grep` filter.

use joiner_agent_base::config::routes::field::FieldPath;
use serde_json::{Value, json};

use super::MATCH;
use crate::accessor;
use crate::document::{Property, Section};
use crate::expression::Expression;
use crate::finding::Result;

fn rules(filter: &Section) -> impl Iterator<Item = &Property> {
    let is_rule = |it: &&Property| it.key == "regex" || it.key == "exclude";
    filter.properties.iter().filter(is_rule)
}

fn read(rule: &Property) -> Result<(FieldPath, Expression)> {
    let Some((field, expression)) = rule.text()?.split_once(' ') else {
        return Err(rule.line.blocker("a rule has a field and an expression"));
    };
    Ok((
        accessor::field(field, &rule.line)?,
        Expression::read(expression.trim_start(), &rule.line)?,
    ))
}

/// Returns the test that a field is text which matches. In Fluent Bit no number matches.
pub(super) fn condition(field: &FieldPath, expression: &Expression) -> Value {
    let mut condition = json!({"field": field.to_string(), "matches": expression.source});
    if !is_about_pod(field) {
        condition["is_text"] = true.into();
    }
    condition
}

/// Says whether a field is the same for every line of a container.
pub(super) fn is_about_pod(field: &FieldPath) -> bool {
    field.keys().first().is_some_and(|key| key == "kubernetes")
}

pub(super) fn tests_only_pods(filter: &Section) -> bool {
    rules(filter).all(|rule| read(rule).is_ok_and(|(field, _)| is_about_pod(&field)))
}

pub(super) fn steps(filter: &Section) -> Result<Vec<Value>> {
    filter.allow_only(&["regex exclude logical_op", MATCH])?;
    let mut tests = Vec::new();
    for rule in rules(filter) {
        let (field, expression) = read(rule)?;
        let step = match rule.key.as_str() {
            "regex" => "include",
            _ => "exclude",
        };
        tests.push((step, condition(&field, &expression)));
    }
    let operator = filter.text("logical_op")?.unwrap_or_default();
    let joined = match operator.to_lowercase().as_str() {
        "and" => "all",
        "or" => "any",
        _ => {
            // The first `Regex` decides either way, so the rules after it never count.
            let first = tests.iter().position(|(step, _)| *step == "include");
            tests.truncate(first.map_or(tests.len(), |at| at + 1));
            let steps = tests.into_iter().map(|(step, test)| json!({step: test}));
            return Ok(steps.collect());
        }
    };
    let (steps, tests): (Vec<_>, Vec<_>) = tests.into_iter().unzip();
    match steps.first() {
        None => Ok(Vec::new()),
        Some(&first) if steps.iter().all(|step| *step == first) => {
            Ok(vec![json!({first: {joined: tests}})])
        }
        Some(_) => {
            let line = &filter.required("logical_op")?.line;
            Err(line.blocker("this cannot join Regex with Exclude"))
        }
    }
}
