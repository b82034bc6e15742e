//! The regular expressions of routes.
//!
//! Configurations that come from Fluent Bit look ahead and behind, which only a backtracking
//! matcher can do. An expression without such parts runs in linear time. One with them gets a
//! limited number of steps, and does not match if it uses them up.

use std::str::FromStr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use fancy_regex::{Captures, Regex, RegexBuilder};
use serde::Deserialize;

/// Each step may scan the rest of the text, so a long text gets fewer of them.
const LONG_TEXT_BYTES: usize = 16 << 10;
const STEPS: usize = 50_000;
const STEPS_IN_LONG_TEXT: usize = 1000;

/// A regular expression, in the syntax of Rust's `regex` with Oniguruma's look-around,
/// back-references and escapes. As in Fluent Bit, `^` and `$` match at every line of the text.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Pattern(Arc<Compiled>);

#[derive(Debug)]
struct Compiled {
    /// This serves a short text of one line. There `^` anchors the search, which is much faster.
    usual: Regex,
    /// These serve a short text of several lines, and a long text.
    others: [OnceLock<Option<Regex>>; 2],
    gave_up: AtomicBool,
    source: String,
}

fn compile(source: &str, lines: bool, steps: usize) -> Result<Regex, String> {
    RegexBuilder::new(source)
        .oniguruma_mode(true)
        .ignore_numbered_groups_when_named_groups_exist(true)
        .multi_line(lines)
        .backtrack_limit(steps)
        .build()
        .map_err(|error| format!("{source:?} is not a regular expression: {error}"))
}

impl Pattern {
    pub fn is_match(&self, text: &str) -> bool {
        self.try_match(text).unwrap_or(false)
    }

    /// Returns `None` if the search was given up.
    pub fn try_match(&self, text: &str) -> Option<bool> {
        self.search(text, |regex| regex.is_match(text).ok())
    }

    pub fn captures<'t>(&self, text: &'t str) -> Option<Captures<'t, str>> {
        self.search(text, |regex| regex.captures(text).ok())?
    }

    /// Returns the number and the name of each named group.
    pub fn groups(&self) -> impl Iterator<Item = (usize, &str)> {
        let names = self.0.usual.capture_names().enumerate();
        names.filter_map(|(number, name)| Some((number, name?)))
    }

    fn search<T>(&self, text: &str, run: impl FnOnce(&Regex) -> Option<T>) -> Option<T> {
        let Compiled { source, others, .. } = &*self.0;
        let other = |index: usize, steps| {
            others[index]
                .get_or_init(|| compile(source, true, steps).ok())
                .as_ref()
        };
        let regex = if text.len() > LONG_TEXT_BYTES {
            other(1, STEPS_IN_LONG_TEXT)
        } else if memchr::memchr(b'\n', text.as_bytes()).is_some() {
            other(0, STEPS)
        } else {
            Some(&self.0.usual)
        };
        let outcome = regex.and_then(run);
        if outcome.is_none() && !self.0.gave_up.swap(true, Ordering::Relaxed) {
            tracing::warn!(
                "the expression {source:?} backtracks too much on some records, and is taken not \
                 to match them"
            );
        }
        outcome
    }
}

impl FromStr for Pattern {
    type Err = String;

    fn from_str(source: &str) -> Result<Self, String> {
        Ok(Self(Arc::new(Compiled {
            usual: compile(source, false, STEPS)?,
            others: Default::default(),
            gave_up: AtomicBool::new(false),
            source: source.to_owned(),
        })))
    }
}

impl TryFrom<String> for Pattern {
    type Error = String;

    fn try_from(source: String) -> Result<Self, String> {
        source.parse()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_as_in_fluent_bit() {
        for (source, text, matches) in [
            (r"^F\s(?![\[]).*", "F  at x", true),
            (r"^F\s(?![\[]).*", "F [info]", false),
            (r"^((?!host|unit).)*$", "_PID", true),
            (r"^((?!host|unit).)*$", "systemd_unit", false),
            (r"^\<\d+\>$", "first\n<13>\nlast", true),
            (r#"^{"a"\/"#, r#"{"a"/"#, true),
        ] {
            let pattern: Pattern = source.parse().unwrap();
            assert_eq!(pattern.is_match(text), matches, "{source} on {text}");
        }
    }

    #[test]
    fn an_exponential_search_is_given_up() {
        let pattern: Pattern = r"^(a|a(?=a)|aa)+\1(?!a)$".parse().unwrap();
        assert!(!pattern.is_match(&format!("{}!", "a".repeat(200))));
        assert!(pattern.0.gave_up.load(Ordering::Relaxed));
        assert!(pattern.is_match("aa"));
    }
}
