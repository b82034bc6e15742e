//! Evaluates what IAM policies allow. Conditions are not evaluated, so a statement with a condition
//! gives `Maybe`.

use serde_json::Value;

use crate::RolePolicies;

/// An answer that may be uncertain. The variants are ordered so that `min` means "and", and `max`
/// means "or".
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Tristate {
    No,
    Maybe,
    Yes,
}

impl Tristate {
    fn of(holds: bool) -> Self {
        if holds { Self::Yes } else { Self::No }
    }

    fn not(self) -> Self {
        match self {
            Self::No => Self::Yes,
            Self::Maybe => Self::Maybe,
            Self::Yes => Self::No,
        }
    }
}

/// An API call to evaluate against policies.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct IamRequest<'a> {
    pub action: &'a str,
    /// This is `None` if the resource is unknown. Only `*` is then sure to cover it.
    pub resource: Option<&'a str>,
    /// For a resource-based policy, these are the ARNs or the service that make the call.
    pub principals: &'a [&'a str],
    /// Assume that the conditions of an `Allow` hold, and that those of a `Deny` do not.
    pub trusts_conditions: bool,
}

impl RolePolicies {
    pub(super) fn allow(&self, action: &str, resource: Option<&str>) -> Tristate {
        let request = IamRequest {
            action,
            resource,
            ..IamRequest::default()
        };
        let bounded = self
            .boundary
            .as_ref()
            .map_or(Tristate::Yes, |boundary| request.is_allowed_by([boundary]));
        request.is_allowed_by(&self.documents).min(bounded)
    }
}

impl IamRequest<'_> {
    pub fn is_allowed_by<'a>(&self, documents: impl IntoIterator<Item = &'a Value>) -> Tristate {
        let mut allowed = Tristate::No;
        let mut denied = Tristate::No;
        for statement in documents
            .into_iter()
            .flat_map(|document| one_or_many(&document["Statement"]))
        {
            let allows = statement["Effect"] == "Allow";
            let conditions = match statement["Condition"]
                .as_object()
                .is_some_and(|all| !all.is_empty())
            {
                false => Tristate::Yes,
                true if self.trusts_conditions => Tristate::of(allows),
                true => Tristate::Maybe,
            };
            let so_far = if allows { &mut allowed } else { &mut denied };
            *so_far = self.is_covered_by(statement).min(conditions).max(*so_far);
        }
        allowed.min(denied.not())
    }

    fn is_covered_by(&self, statement: &Value) -> Tristate {
        let action = self.action.to_lowercase();
        let actions = element(statement, "Action", |pattern| {
            Tristate::of(is_like(&pattern.to_lowercase(), &action))
        });
        let resources = element(statement, "Resource", |pattern| match self.resource {
            _ if pattern == "*" => Tristate::Yes,
            Some(arn) if !pattern.contains("${") => Tristate::of(is_like(pattern, arn)),
            _ => Tristate::Maybe,
        });
        let principals = element(statement, "Principal", |name| {
            Tristate::of(name == "*" || self.principals.contains(&name))
        });
        actions.min(resources).min(principals)
    }
}

/// Whether the element `name`, or its `Not` form, covers a request. A statement that has neither
/// does.
fn element(statement: &Value, name: &str, covers: impl Fn(&str) -> Tristate) -> Tristate {
    let any = |value: &Value| {
        let lists: Vec<_> = value
            .as_object()
            .map_or(vec![value], |by_kind| by_kind.values().collect());
        lists
            .into_iter()
            .flat_map(one_or_many)
            .filter_map(Value::as_str)
            .map(&covers)
            .max()
            .unwrap_or(Tristate::No)
    };
    match (statement.get(name), statement.get(format!("Not{name}"))) {
        (Some(value), _) => any(value),
        (None, Some(value)) => any(value).not(),
        (None, None) => Tristate::Yes,
    }
}

pub(super) fn one_or_many(value: &Value) -> &[Value] {
    match value {
        Value::Null => &[],
        Value::Array(items) => items,
        one => std::slice::from_ref(one),
    }
}

/// Matches with IAM's wildcards `*` and `?`. At worst, the time is proportional to the product of
/// the two lengths.
fn is_like(pattern: &str, text: &str) -> bool {
    let pattern = pattern.as_bytes();
    let text = text.as_bytes();
    let mut at = 0;
    let mut read = 0;
    let mut last_star = None;
    while read < text.len() {
        match (pattern.get(at), last_star) {
            (Some(b'*'), _) => {
                at += 1;
                last_star = Some((at, read));
            }
            (Some(byte), _) if *byte == b'?' || *byte == text[read] => {
                at += 1;
                read += 1;
            }
            // On a mismatch, the last `*` takes one more byte.
            (_, Some((after, from))) => {
                at = after;
                read = from + 1;
                last_star = Some((at, read));
            }
            (_, None) => return false,
        }
    }
    pattern[at..].iter().all(|byte| *byte == b'*')
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::Tristate::{Maybe, No, Yes};
    use super::*;

    #[test]
    fn wildcards_match_as_in_iam() {
        for (pattern, text, wanted) in [
            ("logs:*", "logs:PutLogEvents", true),
            ("*:Put*s", "logs:PutLogEvents", true),
            ("a*b*c", "abxbcc", true),
            ("a?c", "abc", true),
            ("a*", "a", true),
            ("a*b", "abc", false),
            ("", "a", false),
        ] {
            assert_eq!(is_like(pattern, text), wanted, "{pattern} {text}");
        }
    }

    #[test]
    fn a_denial_or_a_boundary_outweighs_an_allowance() {
        let all = json!({"Effect": "Allow", "Action": "LOGS:put*", "Resource": "*"});
        let when = json!({"StringEquals": {"aws:SourceVpc": "vpc-1"}});
        for (statements, boundary, wanted) in [
            (all.clone(), None, Yes),
            (
                json!([{"Effect": "Allow", "NotAction": "iam:*", "Resource": "arn:*"}]),
                None,
                Yes,
            ),
            (
                json!([{"Effect": "Allow", "Action": "logs:*", "NotResource": "arn:group"}]),
                None,
                No,
            ),
            (
                json!([{"Effect": "Allow", "Action": "logs:*", "Resource": "arn:${aws:userid}"}]),
                None,
                Maybe,
            ),
            (
                json!([all, {"Effect": "Deny", "Action": "*", "Resource": "*"}]),
                None,
                No,
            ),
            (
                json!([all, {"Effect": "Deny", "Action": "*", "Resource": "*", "Condition": when}]),
                None,
                Maybe,
            ),
            (
                all.clone(),
                Some(json!({"Statement": {"Effect": "Allow", "Action": "s3:*", "Resource": "*"}})),
                No,
            ),
            (json!("nonsense"), None, No),
        ] {
            let policies = RolePolicies {
                documents: vec![json!({"Statement": statements})],
                boundary,
            };
            assert_eq!(
                policies.allow("logs:PutLogEvents", Some("arn:group")),
                wanted,
                "{policies:?}"
            );
        }
    }
}
