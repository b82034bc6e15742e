//! Evaluates an IAM identity policy, by "Policy evaluation logic" in the IAM User Guide.
//!
//! It panics on any element that it does not know, so that no policy passes by being misread.

use serde_json::Value;

use super::Access;

pub fn allows(policy: &Value, access: &Access) -> bool {
    let statements = policy["Statement"]
        .as_array()
        .expect("a list of statements");
    let effects: Vec<_> = statements
        .iter()
        .filter(|one| applies(one, access))
        .map(|one| &one["Effect"])
        .collect();
    !effects.is_empty() && effects.iter().all(|effect| *effect == "Allow")
}

fn applies(statement: &Value, access: &Access) -> bool {
    let entries = |value: &Value| value.as_object().cloned().unwrap_or_default();
    let known = ["Sid", "Effect", "Action", "Resource", "Condition"];
    assert!(
        entries(statement)
            .keys()
            .all(|key| known.contains(&key.as_str())),
        "{statement}"
    );
    let action = access.action.to_lowercase();
    texts(&statement["Action"])
        .iter()
        .any(|pattern| is_like(&pattern.to_lowercase(), &action))
        && texts(&statement["Resource"])
            .iter()
            .any(|pattern| is_arn_like(pattern, &access.resource))
        && entries(&statement["Condition"])
            .iter()
            .all(|(operator, keys)| {
                entries(keys)
                    .iter()
                    .all(|(key, wanted)| holds(operator, &texts(wanted), access.context.get(key)))
            })
}

fn holds(operator: &str, wanted: &[&str], given: Option<&Vec<String>>) -> bool {
    let is_listed = |value: &String| wanted.contains(&value.as_str());
    match (operator, given.map(Vec::as_slice).unwrap_or_default()) {
        ("ForAllValues:StringEquals", values) => values.iter().all(is_listed),
        ("StringEqualsIfExists", []) => true,
        ("StringEquals" | "StringLike", []) => false,
        ("StringEquals" | "StringEqualsIfExists", [value]) => is_listed(value),
        ("StringLike", [value]) => wanted.iter().any(|pattern| is_like(pattern, value)),
        (_, values) => panic!("{operator} is not known for {values:?}"),
    }
}

fn texts(value: &Value) -> Vec<&str> {
    let items = value
        .as_array()
        .map_or(std::slice::from_ref(value), Vec::as_slice);
    items
        .iter()
        .map(|item| item.as_str().expect("text"))
        .collect()
}

/// A wildcard does not reach from one of an ARN's six fields into the next.
fn is_arn_like(pattern: &str, arn: &str) -> bool {
    let [pattern, arn] = [pattern, arn].map(|text| text.splitn(6, ':').collect::<Vec<_>>());
    pattern == ["*"]
        || pattern.len() == arn.len()
            && pattern
                .iter()
                .zip(arn)
                .all(|(part, field)| is_like(part, field))
}

fn is_like(pattern: &str, text: &str) -> bool {
    assert!(!pattern.contains(['?', '$']), "{pattern}");
    super::resources::matches(pattern, text)
}
