//! The settings that the agent gives its log groups.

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

/// The settings of every log group that the agent writes to.
#[derive(Clone, Debug, Default)]
pub struct LogGroups {
    /// These apply to each group that is neither named nor matched.
    pub common: GroupSettings,
    pub by_name: HashMap<String, GroupSettings>,
    /// For groups whose names come from a template. The first match counts.
    pub by_pattern: Vec<(Regex, GroupSettings)>,
    /// For each group, the AWS product that its records belong to. AWS's own agent names that in
    /// `User-Agent`.
    pub features: HashMap<String, &'static str>,
}

impl LogGroups {
    pub fn settings(&self, group: &str) -> &GroupSettings {
        let matched = || {
            let mut patterns = self.by_pattern.iter();
            patterns.find_map(|(pattern, settings)| pattern.is_match(group).then_some(settings))
        };
        self.by_name
            .get(group)
            .or_else(matched)
            .unwrap_or(&self.common)
    }
}
