//! Applies the user's `keep`, `drop` and `replace` rules.

use joiner_agent_base::config::signal_rules::{DimensionSelector, RuleAction, SignalRule, SignalRules};

use super::dimensions::Dimensions;

fn matching<'a>(
    rules: &'a SignalRules,
    action: RuleAction,
    dimensions: &Dimensions,
) -> impl Iterator<Item = &'a SignalRule> {
    let selects =
        |it: &DimensionSelector| dimensions.get(it.dimension).is_some_and(|value| it.pattern.0.is_match(value));
    rules.0.iter().filter(move |rule| rule.action == action && rule.selectors.iter().all(selects))
}

pub fn keeps(rules: &SignalRules, dimensions: &Dimensions) -> bool {
    matching(rules, RuleAction::Keep, dimensions).next().is_some()
}

/// One `keep` rule drops whatever no such rule selects, and `drop` wins over `keep`.
pub fn drops(rules: &SignalRules, dimensions: &Dimensions) -> bool {
    let unkept = rules.0.iter().any(|rule| rule.action == RuleAction::Keep) && !keeps(rules, dimensions);
    unkept || matching(rules, RuleAction::Drop, dimensions).next().is_some()
}

/// Every rule sees the original values, and the last one wins. Returns whether anything was replaced.
pub fn replace(rules: &SignalRules, dimensions: &mut Dimensions) -> bool {
    let replacements: Vec<_> =
        matching(rules, RuleAction::Replace, dimensions).flat_map(|it| &it.replacements).collect();
    replacements.iter().for_each(|it| dimensions.set(it.target_dimension, it.value.clone()));
    !replacements.is_empty()
}
