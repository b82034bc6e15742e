//! Prometheus' relabelling.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use joiner_agent_base::config::go_regex;
use regex::Regex;
use serde::Deserialize;

pub type Labels = BTreeMap<String, String>;

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Action {
    #[serde(alias = "Replace")]
    Replace,
    #[serde(alias = "Keep")]
    Keep,
    #[serde(alias = "Drop")]
    Drop,
    KeepEqual,
    DropEqual,
    LabelMap,
    LabelKeep,
    LabelDrop,
    Lowercase,
    Uppercase,
}

/// Matches the whole of a text or nothing.
#[derive(Deserialize)]
#[serde(try_from = "String")]
struct Anchored(Regex);

impl TryFrom<String> for Anchored {
    type Error = regex::Error;

    fn try_from(text: String) -> Result<Self, regex::Error> {
        Regex::new(&format!("^(?s:{})$", go_regex::translate(&text))).map(Self)
    }
}

#[derive(Deserialize)]
pub struct Rule {
    action: Option<Action>,
    #[serde(default)]
    source_labels: Vec<String>,
    separator: Option<String>,
    regex: Option<Anchored>,
    #[serde(default)]
    target_label: String,
    replacement: Option<String>,
}

/// A label with no text is no label.
pub fn set(labels: &mut Labels, key: &str, value: &str) {
    if value.is_empty() {
        labels.remove(key);
    } else if !key.is_empty() {
        labels.insert(key.to_owned(), value.to_owned());
    }
}

/// Returns whether the target or sample is kept.
pub fn apply(rules: &[Rule], labels: &mut Labels) -> bool {
    rules.iter().all(|rule| rule.apply(labels))
}

impl Rule {
    fn apply(&self, labels: &mut Labels) -> bool {
        static ANYTHING: LazyLock<Regex> = LazyLock::new(|| Regex::new("^(?s:(.*))$").expect("the pattern is valid"));
        let regex = self.regex.as_ref().map_or(&*ANYTHING, |own| &own.0);
        let replacement = self.replacement.as_deref().unwrap_or("$1");
        let value = |key: &String| labels.get(key).map_or("", String::as_str);
        let source =
            self.source_labels.iter().map(value).collect::<Vec<_>>().join(self.separator.as_deref().unwrap_or(";"));
        match self.action.unwrap_or(Action::Replace) {
            Action::Keep => return regex.is_match(&source),
            Action::Drop => return !regex.is_match(&source),
            Action::KeepEqual => return source == value(&self.target_label),
            Action::DropEqual => return source != value(&self.target_label),
            Action::Replace if regex.is_match(&source) => {
                set(labels, &regex.replace(&source, &self.target_label), &regex.replace(&source, replacement));
            }
            Action::Replace => {}
            Action::Lowercase => set(labels, &self.target_label, &source.to_lowercase()),
            Action::Uppercase => set(labels, &self.target_label, &source.to_uppercase()),
            Action::LabelKeep => labels.retain(|key, _| regex.is_match(key)),
            Action::LabelDrop => labels.retain(|key, _| !regex.is_match(key)),
            Action::LabelMap => {
                let matching = labels.iter().filter(|(key, _)| regex.is_match(key));
                let copies: Vec<_> =
                    matching.map(|(key, value)| (regex.replace(key, replacement).into(), value.clone())).collect();
                labels.extend(copies);
            }
        }
        true
    }
}
