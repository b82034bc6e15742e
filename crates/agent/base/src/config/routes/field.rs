//! How a route names the fields of a record.

use std::fmt;
use std::str::FromStr;

use serde::Deserialize;

use super::pattern::Pattern;

/// Paths are followed by recursion, so their length needs a bound.
const MAX_KEYS: usize = 32;

/// The keys that lead to a field, written with dots between them, as in `kubernetes.labels.app`.
/// Any key may stand in brackets instead, as in `kubernetes.labels['app.kubernetes.io/name']`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct FieldPath(Vec<String>);

impl FieldPath {
    /// Returns the path of a field at the top of the record.
    pub fn top(key: &str) -> Self {
        Self(vec![key.to_owned()])
    }

    /// Returns the path of the field `key` inside this one.
    pub fn join(mut self, key: &str) -> Self {
        self.0.push(key.to_owned());
        self
    }

    /// Returns the keys, of which there is at least one.
    #[inline]
    pub fn keys(&self) -> &[String] {
        &self.0
    }
}

impl FromStr for FieldPath {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let error = || format!("{text:?} is not a field; write a.b, or a['b.c']");
        let mut keys = Vec::new();
        let mut rest = text;
        while keys.is_empty() || !rest.is_empty() {
            let (key, after) = match rest.strip_prefix("['") {
                Some(quoted) => quoted.split_once("']").ok_or_else(error)?,
                None => {
                    let dot = if keys.is_empty() { "" } else { "." };
                    let plain = rest.strip_prefix(dot).ok_or_else(error)?;
                    plain.split_at(plain.find(['.', '[']).unwrap_or(plain.len()))
                }
            };
            if key.is_empty() || keys.len() == MAX_KEYS {
                return Err(error());
            }
            keys.push(key.to_owned());
            rest = after;
        }
        Ok(Self(keys))
    }
}

impl TryFrom<String> for FieldPath {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for FieldPath {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        for (index, key) in self.0.iter().enumerate() {
            if key.contains(['.', '[', '*', '/']) {
                write!(out, "['{key}']")?;
            } else {
                write!(out, "{}{key}", if index == 0 { "" } else { "." })?;
            }
        }
        Ok(())
    }
}

/// Picks fields of one object. It is a path, a path that ends in `*` for the keys that begin so,
/// or `/EXPRESSION/` for the keys at the top that match.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct FieldSelector {
    /// The keys that lead to the object, and none for the record itself.
    pub parent: Vec<String>,
    key: KeyTest,
}

#[derive(Clone, Debug)]
enum KeyTest {
    Is(String),
    BeginsWith(String),
    Matches(Pattern),
}

impl FieldSelector {
    /// Says whether the field `key` of the parent is picked.
    #[inline]
    pub fn picks(&self, key: &str) -> bool {
        match &self.key {
            KeyTest::Is(wanted) => key == wanted,
            KeyTest::BeginsWith(prefix) => key.starts_with(prefix),
            KeyTest::Matches(pattern) => pattern.is_match(key),
        }
    }
}

impl TryFrom<String> for FieldSelector {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let slashed = text
            .strip_prefix('/')
            .and_then(|rest| rest.strip_suffix('/'));
        if let Some(expression) = slashed {
            return Ok(Self {
                parent: Vec::new(),
                key: KeyTest::Matches(expression.parse()?),
            });
        }
        // After brackets, the star belongs to the key inside them.
        let path = text
            .strip_suffix("']*")
            .map_or_else(|| text.clone(), |head| format!("{head}*']"));
        let FieldPath(mut parent) = path.parse()?;
        let last = parent.pop().unwrap_or_default();
        let key = match last.strip_suffix('*') {
            Some(prefix) if text.ends_with('*') => KeyTest::BeginsWith(prefix.to_owned()),
            _ => KeyTest::Is(last),
        };
        Ok(Self { parent, key })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_are_read_and_written_back() {
        for (text, keys) in [
            ("log", vec!["log"]),
            ("a.b['c.d/e'].f", vec!["a", "b", "c.d/e", "f"]),
            ("['a.b']['*']", vec!["a.b", "*"]),
        ] {
            let path: FieldPath = text.parse().unwrap();
            assert_eq!(path.keys(), keys);
            assert_eq!(path.to_string(), text);
        }
        for text in ["", ".a", "a.", "a..b", "a[b]", "a['b", "a['b']c", "a['']"] {
            assert!(text.parse::<FieldPath>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_star_picks_by_prefix_only_outside_brackets() {
        let picks = |text: &str, key| FieldSelector::try_from(text.to_owned()).unwrap().picks(key);
        assert!(picks("a.b*", "bc") && picks("*", "x") && picks("a['b.']*", "b.c"));
        assert!(!picks("a['b*']", "bc") && picks("a['b*']", "b*") && !picks("b", "bc"));
        assert!(picks("/^[A-Z]/", "Up") && !picks("/^[A-Z]/", "down"));
    }
}
