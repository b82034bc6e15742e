//! A section of the configuration, and the ways in which Fluent Bit reads its values.

use super::variables::{NODE_ADDRESS, NODE_NAME, POD_NAME};
use crate::finding::{Line, Result};

/// The keys that any plugin may have, and that change neither records nor where they go.
const TUNING: &str = "name alias log_level log_suppress_interval mem_buf_limit storage.* threaded \
                      thread.* tls tls.* net.* ipv6 retry_limit workers";

/// What a section is, by its header.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Service,
    Input,
    Filter,
    Output,
    Parser,
    MultilineParser,
    Other,
}

/// One plugin, parser or block of settings.
#[derive(Debug, Clone)]
pub(crate) struct Section {
    pub kind: Kind,
    pub line: Line,
    pub properties: Vec<Property>,
    /// The filters that YAML attaches to this input or output alone.
    pub processors: Vec<Section>,
}

/// One key with its value. A key may repeat within its section.
#[derive(Debug, Clone)]
pub(crate) struct Property {
    /// The key is in lower case.
    pub key: String,
    pub line: Line,
    pub(super) value: String,
    /// The name of a variable in the value that could not be replaced.
    pub(super) hidden: Option<String>,
}

impl Section {
    pub fn new(kind: Kind, line: Line) -> Self {
        Self {
            kind,
            line,
            properties: Vec::new(),
            processors: Vec::new(),
        }
    }

    pub(super) fn push(&mut self, key: &str, value: &str, line: Line) {
        self.properties.push(Property {
            key: key.to_lowercase(),
            line,
            value: value.to_owned(),
            hidden: None,
        });
    }

    pub fn all<'a>(&'a self, key: &str) -> impl Iterator<Item = &'a Property> {
        self.properties.iter().filter(move |it| it.key == key)
    }

    /// Returns the last value of a key. One that is empty, as after an unset variable, is none.
    pub fn get(&self, key: &str) -> Option<&Property> {
        let is_set = |it: &&Property| !it.value.is_empty() || it.hidden.is_some();
        self.all(key).last().filter(is_set)
    }

    pub fn required(&self, key: &str) -> Result<&Property> {
        let missing = || self.head().blocker(format!("this section has no {key}"));
        self.get(key).ok_or_else(missing)
    }

    pub fn text(&self, key: &str) -> Result<Option<&str>> {
        self.get(key).map(Property::text).transpose()
    }

    pub fn flag(&self, key: &str, default: bool) -> Result<bool> {
        self.get(key).map_or(Ok(default), Property::flag)
    }

    /// Returns the name of the plugin, in lower case.
    pub fn plugin(&self) -> Result<String> {
        Ok(self.required("name")?.text()?.to_lowercase())
    }

    /// Returns the line that says best which section this is.
    pub fn head(&self) -> &Line {
        self.get("name").map_or(&self.line, |name| &name.line)
    }

    /// Blocks each key that is not listed. The lists have spaces between their keys, and a `*` at a
    /// key's end stands for any rest.
    pub fn allow_only(&self, lists: &[&str]) -> Result<()> {
        let is_listed = |key: &str| {
            let listed = lists.iter().chain([&TUNING]);
            let mut listed = listed.flat_map(|list| list.split_whitespace());
            listed.any(|it| {
                it.strip_suffix('*')
                    .map_or(it == key, |it| key.starts_with(it))
            })
        };
        let unknown = self.properties.iter().filter(|it| !is_listed(&it.key));
        let blockers: Vec<_> = unknown.flat_map(Property::unsupported).collect();
        if blockers.is_empty() {
            Ok(())
        } else {
            Err(blockers)
        }
    }

    /// Blocks if one of these switches is on. The list has spaces between its keys.
    pub fn require_off(&self, keys: &str) -> Result<()> {
        for property in keys.split_whitespace().filter_map(|key| self.get(key)) {
            if property.flag()? {
                return Err(property.unsupported());
            }
        }
        Ok(())
    }
}

impl Property {
    pub fn unsupported(&self) -> Vec<crate::Finding> {
        self.line.blocker("the agent has nothing like this setting")
    }

    /// Returns the value, which must be the same on every node.
    pub fn text(&self) -> Result<&str> {
        let value = self.marked_text()?;
        if value.contains([NODE_NAME, NODE_ADDRESS, POD_NAME]) {
            return Err(self.line.blocker("this value differs from node to node"));
        }
        Ok(value)
    }

    /// Returns the value with a mark for each part that differs from node to node. Only
    /// [`Self::to_template`] makes sense of those.
    pub fn marked_text(&self) -> Result<&str> {
        match &self.hidden {
            None => Ok(&self.value),
            Some(name) => Err(self.line.blocker(format!(
                "the value of the variable {name} is not in the input, or is secret"
            ))),
        }
    }

    /// Returns the value as one of the agent's templates.
    pub fn template(&self) -> Result<String> {
        self.marked_text().map(Self::to_template)
    }

    /// Turns a part of a [marked text](Self::marked_text) into one of the agent's templates.
    pub fn to_template(text: &str) -> String {
        text.replace('{', "{{")
            .replace('}', "}}")
            .replace([NODE_NAME, POD_NAME], "{hostname}")
            .replace(NODE_ADDRESS, "{ip_address}")
    }

    pub(super) fn has_pod_name(&self) -> bool {
        self.value.contains(POD_NAME)
    }

    pub fn flag(&self) -> Result<bool> {
        match self.text()?.to_lowercase().as_str() {
            "on" | "true" | "yes" => Ok(true),
            "off" | "false" | "no" => Ok(false),
            _ => Err(self.line.blocker("this is neither On nor Off")),
        }
    }

    /// Splits the value at its commas.
    pub fn list(&self) -> Result<Vec<&str>> {
        let entries = self.text()?.split(',').map(str::trim);
        Ok(entries.filter(|entry| !entry.is_empty()).collect())
    }

    /// Splits the marked text at its spaces, as most plugins do. A word may stand in double quotes.
    pub fn words(&self) -> Result<Vec<String>> {
        Ok(split(self.marked_text()?, &['"'], &[]))
    }

    /// Splits the marked text as the `modify` filter does. It also takes single quotes, and reads
    /// two backslashes between quotes as one.
    pub fn modify_words(&self) -> Result<Vec<String>> {
        Ok(split(self.marked_text()?, &['"', '\''], &['\\']))
    }
}

/// Splits at spaces. Between quotes, a backslash escapes the quote and the characters `escaped`.
fn split(text: &str, quotes: &[char], escaped: &[char]) -> Vec<String> {
    let mut words = Vec::new();
    let mut rest = text.chars().peekable();
    while let Some(first) = rest.find(|it| *it != ' ') {
        let mut word = String::new();
        if quotes.contains(&first) {
            while let Some(next) = rest.next().filter(|it| *it != first) {
                let is_escaped = |it: &char| next == '\\' && (*it == first || escaped.contains(it));
                word.push(rest.next_if(is_escaped).unwrap_or(next));
            }
        } else {
            word.push(first);
            word.extend(rest.by_ref().take_while(|it| *it != ' '));
        }
        words.push(word);
    }
    words
}
