//! The `modify` filter.

use serde_json::{Value, json};

use crate::accessor::{self, beginning_with, top};
use crate::document::{Property, Section, pod_name_warning};
use crate::expression::Expression;
use crate::finding::Result;
use crate::flow::Context;

const RULES: &str = "set add add_if_not_present remove remove_wildcard remove_regex rename \
                     hard_rename copy hard_copy";

pub(super) fn steps(filter: &Section, context: &mut Context) -> Result<Vec<Value>> {
    // The order of a record's keys means nothing to CloudWatch, so the moves need no step.
    filter.allow_only(&[RULES, "condition move_to_start move_to_end", super::MATCH])?;
    let is_rule = |it: &&Property| RULES.split_whitespace().any(|key| key == it.key);
    let mut steps = Vec::new();
    for property in filter.properties.iter().filter(is_rule) {
        steps.push(rule(property)?);
        context.findings.extend(pod_name_warning(property));
    }
    let conditions = filter.all("condition").map(condition);
    let conditions = conditions.collect::<Result<Vec<_>>>()?;
    let when = match conditions.as_slice() {
        [] => return Ok(steps),
        [only] => only.clone(),
        all => json!({"all": all}),
    };
    Ok(vec![json!({"if": {"when": when, "then": steps}})])
}

fn rule(property: &Property) -> Result<Value> {
    let words = property.modify_words()?;
    let key = property.key.as_str();
    if !matches!(key, "set" | "add" | "add_if_not_present") {
        property.text()?;
    }
    Ok(match (key, words.as_slice()) {
        ("set", [key, value]) => json!({"set": {top(key): Property::to_template(value)}}),
        ("add" | "add_if_not_present", [key, value]) => {
            json!({"add": {top(key): Property::to_template(value)}})
        }
        ("remove", [key]) => json!({"remove": [top(key)]}),
        ("remove_wildcard", [prefix]) => json!({"remove": [beginning_with(prefix)]}),
        ("remove_regex", [expression]) => json!({"remove": [keys_matching(expression, property)?]}),
        ("rename" | "copy", [from, to]) => json!({key: {"from": top(from), "to": top(to)}}),
        ("hard_rename" | "hard_copy", [from, to]) => {
            let step = key.trim_start_matches("hard_");
            json!({step: {"from": top(from), "to": top(to), "overwrite": true}})
        }
        _ => {
            let message = "this rule has too many or too few words";
            return Err(property.line.blocker(message));
        }
    })
}

fn keys_matching(expression: &str, property: &Property) -> Result<String> {
    let expression = Expression::read(expression, &property.line)?;
    Ok(format!("/{}/", expression.source))
}

fn condition(property: &Property) -> Result<Value> {
    property.text()?;
    let line = &property.line;
    let words = property.modify_words()?;
    let (name, arguments) = words.split_first().ok_or_else(|| property.unsupported())?;
    let exists = |key: &str| -> Result<Value> {
        Ok(json!({"field": accessor::field(key, line)?.to_string()}))
    };
    let has_value = |key: &str, test: &str, value: &str| -> Result<Value> {
        let mut condition = exists(key)?;
        condition[test] = value.into();
        condition["is_text"] = true.into();
        Ok(condition)
    };
    let equals = |key: &str, value: &str| has_value(key, "equals", value);
    let matches = |key: &str, expression: &str| {
        has_value(key, "matches", &Expression::read(expression, line)?.source)
    };
    Ok(match (name.to_lowercase().as_str(), arguments) {
        ("key_exists", [key]) => exists(key)?,
        ("key_does_not_exist", [key]) => json!({"not": exists(key)?}),
        ("a_key_matches", [keys]) => json!({"field": keys_matching(keys, property)?}),
        ("no_key_matches", [keys]) => json!({"not": {"field": keys_matching(keys, property)?}}),
        ("key_value_equals", [key, value]) => equals(key, value)?,
        ("key_value_does_not_equal", [key, value]) => {
            json!({"all": [exists(key)?, {"not": equals(key, value)?}]})
        }
        ("key_value_matches", [key, expression]) => matches(key, expression)?,
        ("key_value_does_not_match", [key, expression]) => {
            json!({"all": [exists(key)?, {"not": matches(key, expression)?}]})
        }
        _ => return Err(line.blocker("the agent has no such condition")),
    })
}
