//! The settings that the agent gives its log groups.

use std::cmp::Reverse;
use std::collections::HashMap;

use regex::Regex;

/// The retention, class and encryption key that the agent sets on a log group.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct GroupSettings {
    pub retention_days: Option<u32>,
    /// The retention of a group that the agent creates, unless `retention_days` is set.
    pub initial_retention_days: Option<u32>,
    pub class: Option<String>,
    pub kms_key_id: Option<String>,
}

/// The groups that one template can name.
#[derive(Clone, Debug)]
pub struct GroupPattern {
    pub names: Regex,
    /// How much of the template is not a placeholder.
    pub fixed_bytes: usize,
    pub settings: GroupSettings,
}

/// The settings of every log group that the agent writes to.
#[derive(Clone, Debug, Default)]
pub struct LogGroups {
    /// These apply to each group that is neither named nor matched.
    pub common: GroupSettings,
    pub by_name: HashMap<String, GroupSettings>,
    /// For groups whose names come from a template. The match with the most fixed text counts, and
    /// of equals the first.
    pub by_pattern: Vec<GroupPattern>,
    /// For each group, the AWS product that its records belong to. AWS's own agent names that in
    /// `User-Agent`.
    pub features: HashMap<String, &'static str>,
}

impl LogGroups {
    pub fn settings(&self, group: &str) -> &GroupSettings {
        let matched = || {
            let patterns = self.by_pattern.iter();
            patterns
                .filter(|pattern| pattern.names.is_match(group))
                .min_by_key(|pattern| Reverse(pattern.fixed_bytes))
                .map(|pattern| &pattern.settings)
        };
        self.by_name
            .get(group)
            .or_else(matched)
            .unwrap_or(&self.common)
    }
}
