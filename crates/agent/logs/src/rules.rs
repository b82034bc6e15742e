//! Which records are shipped, and what is redacted from them.

use std::borrow::Cow;
use std::collections::BTreeMap;

use globset::GlobSet;
use regex::{NoExpand, Regex};

/// A pattern that a record must match if `include` is set, and otherwise must not.
#[derive(Clone, Debug)]
pub struct LineFilter {
    pub include: bool,
    pub pattern: Regex,
}

/// A pattern whose every match is replaced.
#[derive(Clone, Debug)]
pub struct Redaction {
    pub pattern: Regex,
    pub replacement: String,
}

/// The filters and redactions of one input.
#[derive(Clone, Debug, Default)]
pub struct LogRules {
    pub filters: Vec<LineFilter>,
    pub redactions: Vec<Redaction>,
}

impl LogRules {
    /// Returns the redacted text, or `None` if a filter drops it.
    pub fn apply<'a>(&self, text: &'a str) -> Option<Cow<'a, str>> {
        let passes = self
            .filters
            .iter()
            .all(|filter| filter.pattern.is_match(text) == filter.include);
        if passes {
            Some(self.redact(text))
        } else {
            None
        }
    }

    pub fn redact<'a>(&self, text: &'a str) -> Cow<'a, str> {
        self.redactions
            .iter()
            .fold(Cow::Borrowed(text), |text, redaction| {
                match redaction
                    .pattern
                    .replace_all(&text, NoExpand(&redaction.replacement))
                {
                    Cow::Owned(changed) => Cow::Owned(changed),
                    Cow::Borrowed(_) => text,
                }
            })
    }
}

/// Which pods' logs are wanted. An empty `include` includes all.
#[derive(Clone, Debug, Default)]
pub struct PodSelection {
    pub include_namespaces: GlobSet,
    pub exclude_namespaces: GlobSet,
    pub include_labels: BTreeMap<String, String>,
    pub exclude_labels: BTreeMap<String, String>,
}

impl PodSelection {
    pub fn has_namespace(&self, namespace: &str) -> bool {
        (self.include_namespaces.is_empty() || self.include_namespaces.is_match(namespace))
            && !self.exclude_namespaces.is_match(namespace)
    }

    pub fn needs_labels(&self) -> bool {
        !self.include_labels.is_empty() || !self.exclude_labels.is_empty()
    }

    /// Says whether a pod has all of the included labels and none of the excluded ones.
    pub fn has_labels(&self, labels: &BTreeMap<String, String>) -> bool {
        let present = |label| has_label(labels, label);
        self.include_labels.iter().all(present) && !self.exclude_labels.iter().any(present)
    }
}

/// Says whether a pod has a label with this value, where `*` is any value.
pub fn has_label(labels: &BTreeMap<String, String>, (key, value): (&String, &String)) -> bool {
    labels
        .get(key)
        .is_some_and(|own| value == "*" || own == value)
}
