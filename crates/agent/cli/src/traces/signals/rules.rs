//! The user's `keep`, `drop` and `replace` rules.

use globset::GlobSet;
use serde::Deserialize;

use super::dimensions::{Dimension, Dimensions};
use crate::config::values::Names;

#[derive(Clone, Default, Deserialize)]
#[serde(try_from = "Vec<Rule>")]
pub struct Rules(Vec<Rule>);

impl TryFrom<Vec<Rule>> for Rules {
    type Error = String;

    fn try_from(rules: Vec<Rule>) -> Result<Self, String> {
        for (rule, number) in rules.iter().zip(1..) {
            if rule.selectors.is_empty() {
                return Err(format!(r#"rule {number} has no selectors; to select all, match Service with "*""#));
            }
            if rule.action == Action::Replace && rule.replacements.is_empty() {
                return Err(format!("rule {number} is to replace, and has no replacements"));
            }
        }
        Ok(Self(rules))
    }
}

#[derive(Clone, Deserialize)]
#[serde(expecting = "an object")]
struct Rule {
    selectors: Vec<Selector>,
    action: Action,
    #[serde(default)]
    replacements: Vec<Replacement>,
    #[serde(rename = "rule_name")]
    _name: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Action {
    Keep,
    Drop,
    Replace,
}

#[derive(Clone, Deserialize)]
#[serde(expecting = "an object")]
struct Selector {
    dimension: Dimension,
    #[serde(rename = "match")]
    pattern: Pattern,
}

#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
struct Pattern(GlobSet);

impl TryFrom<String> for Pattern {
    type Error = anyhow::Error;

    fn try_from(text: String) -> anyhow::Result<Self> {
        Ok(Self(Names::try_from(vec![text])?.0))
    }
}

#[derive(Clone, Deserialize)]
#[serde(expecting = "an object")]
struct Replacement {
    target_dimension: Dimension,
    value: String,
}

impl Rules {
    fn matching(&self, action: Action, dimensions: &Dimensions) -> impl Iterator<Item = &Rule> {
        let selects = |it: &Selector| dimensions.get(it.dimension).is_some_and(|value| it.pattern.0.is_match(value));
        self.0.iter().filter(move |rule| rule.action == action && rule.selectors.iter().all(selects))
    }

    pub fn keeps(&self, dimensions: &Dimensions) -> bool {
        self.matching(Action::Keep, dimensions).next().is_some()
    }

    /// One `keep` rule drops whatever no such rule selects, and `drop` wins over `keep`.
    pub fn drops(&self, dimensions: &Dimensions) -> bool {
        let unkept = self.0.iter().any(|rule| rule.action == Action::Keep) && !self.keeps(dimensions);
        unkept || self.matching(Action::Drop, dimensions).next().is_some()
    }

    /// Every rule sees the original values, and the last one wins. Returns whether anything was replaced.
    pub fn replace(&self, dimensions: &mut Dimensions) -> bool {
        let replacements: Vec<_> = self.matching(Action::Replace, dimensions).flat_map(|it| &it.replacements).collect();
        replacements.iter().for_each(|it| dimensions.set(it.target_dimension, it.value.clone()));
        !replacements.is_empty()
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
            ("replace", select("*"), "rule 1 is to replace, and has no replacements"),
            ("keep", select(&nested), "glob"),
        ] {
            let outcome = serde_json::from_value::<Rules>(json!([{"action": action, "selectors": selectors}]));
            let error = outcome.err().unwrap().to_string();
            assert!(error.contains(wanted), "{error}");
        }
    }

    #[test]
    fn a_pattern_takes_slashes_and_dots_as_any_other_letter() {
        for (pattern, value) in
            [("*.png", "GET /a/b.png"), ("*", "GET /a/.."), ("GET /a/*", "GET /a/b/."), ("*.a", "b.a")]
        {
            assert!(Pattern::try_from(pattern.to_owned()).unwrap().0.is_match(value), "{pattern}");
        }
    }
}
