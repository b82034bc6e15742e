//! Applies Prometheus's `relabel_configs` and `metric_relabel_configs`.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use joiner_agent_base::config::go_regex;
use regex::Regex;
use serde::Deserialize;

/// The labels of a target or a sample.
pub type Labels = BTreeMap<String, String>;

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum RelabelAction {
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

/// A regular expression that must match the whole text, as Prometheus's do.
#[derive(Deserialize)]
#[serde(try_from = "String")]
struct AnchoredRegex(Regex);

impl TryFrom<String> for AnchoredRegex {
    type Error = regex::Error;

    fn try_from(text: String) -> Result<Self, regex::Error> {
        Regex::new(&format!("^(?s:{})$", go_regex::translate(&text))).map(Self)
    }
}

/// One step of relabelling.
#[derive(Deserialize)]
pub struct RelabelConfig {
    action: Option<RelabelAction>,
    #[serde(default)]
    source_labels: Vec<String>,
    separator: Option<String>,
    regex: Option<AnchoredRegex>,
    #[serde(default)]
    target_label: String,
    replacement: Option<String>,
}

/// Sets a label. As in Prometheus, an empty value removes it.
pub fn set(labels: &mut Labels, key: &str, value: &str) {
    if value.is_empty() {
        labels.remove(key);
    } else if !key.is_empty() {
        labels.insert(key.to_owned(), value.to_owned());
    }
}

/// Applies the rules in order, and returns whether the target or sample is kept.
pub fn apply(rules: &[RelabelConfig], labels: &mut Labels) -> bool {
    rules.iter().all(|rule| rule.apply(labels))
}

impl RelabelConfig {
    fn apply(&self, labels: &mut Labels) -> bool {
        static ANYTHING: LazyLock<Regex> =
            LazyLock::new(|| Regex::new("^(?s:(.*))$").expect("the pattern is valid"));
        let regex = self.regex.as_ref().map_or(&*ANYTHING, |own| &own.0);
        let replacement = self.replacement.as_deref().unwrap_or("$1");
        let value = |key: &String| labels.get(key).map_or("", String::as_str);
        let source = self
            .source_labels
            .iter()
            .map(value)
            .collect::<Vec<_>>()
            .join(self.separator.as_deref().unwrap_or(";"));
        match self.action.unwrap_or(RelabelAction::Replace) {
            RelabelAction::Keep => return regex.is_match(&source),
            RelabelAction::Drop => return !regex.is_match(&source),
            RelabelAction::KeepEqual => return source == value(&self.target_label),
            RelabelAction::DropEqual => return source != value(&self.target_label),
            RelabelAction::Replace if regex.is_match(&source) => {
                set(
                    labels,
                    &regex.replace(&source, &self.target_label),
                    &regex.replace(&source, replacement),
                );
            }
            RelabelAction::Replace => {}
            RelabelAction::Lowercase => set(labels, &self.target_label, &source.to_lowercase()),
            RelabelAction::Uppercase => set(labels, &self.target_label, &source.to_uppercase()),
            RelabelAction::LabelKeep => labels.retain(|key, _| regex.is_match(key)),
            RelabelAction::LabelDrop => labels.retain(|key, _| !regex.is_match(key)),
            RelabelAction::LabelMap => {
                let matching = labels.iter().filter(|(key, _)| regex.is_match(key));
                let copies: Vec<_> = matching
                    .map(|(key, value)| (regex.replace(key, replacement).into(), value.clone()))
                    .collect();
                labels.extend(copies);
            }
        }
        true
    }
}
