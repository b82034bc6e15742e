//! Regular expressions, from Onigmo's Ruby syntax to the agent's.

use std::sync::LazyLock;

use joiner_agent_base::config::routes::pattern::Pattern;
use regex::{Captures, Regex};

use crate::document::Property;
use crate::finding::{Line, Result};

/// Finds the groups that set flags. An escape is passed over, so that `\(` opens no group.
static FLAGS: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\\.|(\(\?[imx-]+[:)])").expect("the pattern is valid"));

/// A regular expression that the agent accepts.
#[derive(Debug, Clone)]
pub(crate) struct Expression {
    pub source: String,
    pub pattern: Pattern,
}

impl Expression {
    /// Reads `EXPRESSION` or `/EXPRESSION/FLAGS`.
    pub fn read(written: &str, line: &Line) -> Result<Self> {
        let slashed = written.strip_prefix('/').and_then(|it| it.rsplit_once('/'));
        let ruby = match slashed {
            Some((inside, "")) => inside.to_owned(),
            Some((inside, flags)) if flags.chars().all(|flag| "imx".contains(flag)) => {
                format!("(?{flags}){inside}")
            }
            _ => written.to_owned(),
        };
        // In Ruby the flag `m` lets a dot match a newline.
        let source = FLAGS.replace_all(&ruby, |found: &Captures| match found.get(1) {
            Some(group) => group.as_str().replace('m', "s"),
            None => found[0].to_owned(),
        });
        Self::new(source.into_owned(), line)
    }

    pub fn of(property: &Property) -> Result<Self> {
        Self::read(property.text()?, &property.line)
    }

    /// Takes an expression that is in the agent's syntax already.
    pub fn new(source: String, line: &Line) -> Result<Self> {
        match source.parse() {
            Ok(pattern) => Ok(Self { source, pattern }),
            Err(_) => Err(line.blocker("the agent cannot read this regular expression")),
        }
    }

    /// Returns the text that a named group takes from `text`.
    pub fn group<'t>(&self, name: &str, text: &'t str) -> Option<&'t str> {
        Some(self.pattern.captures(text)?.name(name)?.as_str())
    }
}
