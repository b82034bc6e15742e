//! The user's `keep`, `drop` and `replace` rules for Application Signals, and the dimensions that
//! they name.

use globset::GlobSet;
use serde::Deserialize;

use super::values::Names;

/// The rules in the order of the file. Each has been checked to select something.
#[derive(Clone, Default, Deserialize)]
#[serde(try_from = "Vec<SignalRule>")]
pub struct SignalRules(pub Vec<SignalRule>);

impl TryFrom<Vec<SignalRule>> for SignalRules {
    type Error = String;

    fn try_from(rules: Vec<SignalRule>) -> Result<Self, String> {
        for (rule, number) in rules.iter().zip(1..) {
            if rule.selectors.is_empty() {
                return Err(format!(
                    r#"rule {number} has no selectors; to select all, match Service with "*""#
                ));
            }
            if rule.action == RuleAction::Replace && rule.replacements.is_empty() {
                return Err(format!(
                    "rule {number} is to replace, and has no replacements"
                ));
            }
        }
        Ok(Self(rules))
    }
}

/// An action for the data points whose dimensions match all of the selectors.
#[derive(Clone, Deserialize)]
#[serde(expecting = "an object")]
pub struct SignalRule {
    pub selectors: Vec<DimensionSelector>,
    pub action: RuleAction,
    #[serde(default)]
    pub replacements: Vec<Replacement>,
    #[serde(rename = "rule_name")]
    _name: Option<String>,
}

/// What a rule does with the data points that it selects.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RuleAction {
    Keep,
    Drop,
    Replace,
}

/// A pattern that the value of one dimension must match.
#[derive(Clone, Deserialize)]
#[serde(expecting = "an object")]
pub struct DimensionSelector {
    pub dimension: Dimension,
    #[serde(rename = "match")]
    pub pattern: GlobPattern,
}

/// A pattern in which `*` matches any text.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct GlobPattern(pub GlobSet);

impl TryFrom<String> for GlobPattern {
    type Error = anyhow::Error;

    fn try_from(text: String) -> anyhow::Result<Self> {
        Ok(Self(Names::try_from(vec![text])?.0))
    }
}

/// The new value that a `replace` rule gives one dimension.
#[derive(Clone, Deserialize)]
#[serde(expecting = "an object")]
pub struct Replacement {
    pub target_dimension: Dimension,
    pub value: String,
}

/// A dimension of the metrics of Application Signals.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub enum Dimension {
    Service,
    Operation,
    Environment,
    RemoteService,
    RemoteOperation,
    RemoteEnvironment,
    RemoteResourceType,
    #[serde(alias = "RemoteTarget")]
    RemoteResourceIdentifier,
}

/// For each dimension, in order: its name in CloudWatch, and the span attribute that carries it.
const NAMES: [(&str, &str); 8] = [
    ("Service", "aws.local.service"),
    ("Operation", "aws.local.operation"),
    ("Environment", "aws.local.environment"),
    ("RemoteService", "aws.remote.service"),
    ("RemoteOperation", "aws.remote.operation"),
    ("RemoteEnvironment", "aws.remote.environment"),
    ("RemoteResourceType", "aws.remote.resource.type"),
    ("RemoteResourceIdentifier", "aws.remote.resource.identifier"),
];

impl Dimension {
    pub const ALL: [Self; 8] = [
        Self::Service,
        Self::Operation,
        Self::Environment,
        Self::RemoteService,
        Self::RemoteOperation,
        Self::RemoteEnvironment,
        Self::RemoteResourceType,
        Self::RemoteResourceIdentifier,
    ];

    #[inline]
    pub fn name(self) -> &'static str {
        NAMES[self as usize].0
    }

    #[inline]
    pub fn attribute(self) -> &'static str {
        NAMES[self as usize].1
    }

    #[inline]
    pub fn is_remote(self) -> bool {
        !matches!(self, Self::Service | Self::Operation | Self::Environment)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_rule_that_cannot_be_meant_is_refused() {
        let select = |pattern: &str| json!([{"dimension": "Operation", "match": pattern}]);
        let nested = "{a,".repeat(300) + &"}".repeat(300);
        for (action, selectors, wanted) in [
            ("drop", json!([]), "rule 1 has no selectors"),
            (
                "replace",
                select("*"),
                "rule 1 is to replace, and has no replacements",
            ),
            ("keep", select(&nested), "glob"),
        ] {
            let outcome = serde_json::from_value::<SignalRules>(
                json!([{"action": action, "selectors": selectors}]),
            );
            let error = outcome.err().unwrap().to_string();
            assert!(error.contains(wanted), "{error}");
        }
    }

    #[test]
    fn a_pattern_takes_slashes_and_dots_as_any_other_letter() {
        for (pattern, value) in [
            ("*.png", "GET /a/b.png"),
            ("*", "GET /a/.."),
            ("GET /a/*", "GET /a/b/."),
            ("*.a", "b.a"),
        ] {
            assert!(
                GlobPattern::try_from(pattern.to_owned())
                    .unwrap()
                    .0
                    .is_match(value),
                "{pattern}"
            );
        }
    }
}
