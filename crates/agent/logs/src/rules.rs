//! Which records are shipped, and what is blanked out of them.

use std::borrow::Cow;
use std::collections::BTreeMap;

use globset::GlobSet;
use regex::{NoExpand, Regex};

#[derive(Clone, Debug)]
pub struct Filter {
    pub include: bool,
    pub pattern: Regex,
}

#[derive(Clone, Debug)]
pub struct Redaction {
    pub pattern: Regex,
    pub replacement: String,
}

#[derive(Clone, Debug, Default)]
pub struct Rules {
    pub filters: Vec<Filter>,
    pub redactions: Vec<Redaction>,
}

impl Rules {
    /// The text to ship, if every filter passes it.
    pub fn apply<'a>(&self, text: &'a str) -> Option<Cow<'a, str>> {
        self.filters.iter().all(|filter| filter.pattern.is_match(text) == filter.include).then(|| self.redact(text))
    }

    pub fn redact<'a>(&self, text: &'a str) -> Cow<'a, str> {
        self.redactions.iter().fold(Cow::Borrowed(text), |text, redaction| {
            match redaction.pattern.replace_all(&text, NoExpand(&redaction.replacement)) {
                Cow::Owned(changed) => Cow::Owned(changed),
                Cow::Borrowed(_) => text,
            }
        })
    }
}

/// Which pods' logs are wanted. An empty `include` means all.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    pub include_namespaces: GlobSet,
    pub exclude_namespaces: GlobSet,
    pub include_labels: BTreeMap<String, String>,
    pub exclude_labels: BTreeMap<String, String>,
}

impl Selection {
    pub fn has_namespace(&self, namespace: &str) -> bool {
        (self.include_namespaces.is_empty() || self.include_namespaces.is_match(namespace))
            && !self.exclude_namespaces.is_match(namespace)
    }

    pub fn needs_labels(&self) -> bool {
        !self.include_labels.is_empty() || !self.exclude_labels.is_empty()
    }

    /// A pod needs all the included labels and none of the excluded ones.
    pub fn has_labels(&self, labels: &BTreeMap<String, String>) -> bool {
        let present =
            |(key, value): (&String, &String)| labels.get(key).is_some_and(|own| value == "*" || own == value);
        self.include_labels.iter().all(present) && !self.exclude_labels.iter().any(present)
    }
}
