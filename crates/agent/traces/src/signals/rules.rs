//! Applies the user's `keep`, `drop` and `replace` rules.

use joiner_agent_base::config::signal_rules::{
    DimensionSelector, RuleAction, SignalRule, SignalRules,
};

use super::dimensions::Dimensions;

fn matching<'a>(
    rules: &'a SignalRules,
    action: RuleAction,
    dimensions: &Dimensions,
) -> impl Iterator<Item = &'a SignalRule> {
    let selects = |it: &DimensionSelector| {
        dimensions
            .get(it.dimension)
            .is_some_and(|value| it.pattern.0.is_match(value))
    };
    rules
        .0
        .iter()
        .filter(move |rule| rule.action == action && rule.selectors.iter().all(selects))
}

/// Says whether a `keep` rule selects the series.
pub fn keeps(rules: &SignalRules, dimensions: &Dimensions) -> bool {
    matching(rules, RuleAction::Keep, dimensions)
        .next()
        .is_some()
}

/// Says whether the series is dropped. Once there is any `keep` rule, whatever none of them selects
/// is dropped. A `drop` rule wins over a `keep` rule.
pub fn drops(rules: &SignalRules, dimensions: &Dimensions) -> bool {
    let unkept =
        rules.0.iter().any(|rule| rule.action == RuleAction::Keep) && !keeps(rules, dimensions);
    unkept
        || matching(rules, RuleAction::Drop, dimensions)
            .next()
            .is_some()
}

/// Applies the `replace` rules, and returns whether any did something. Every rule is matched
/// against the original values, and the last one wins.
pub fn replace(rules: &SignalRules, dimensions: &mut Dimensions) -> bool {
    let replacements: Vec<_> = matching(rules, RuleAction::Replace, dimensions)
        .flat_map(|it| &it.replacements)
        .collect();
    replacements
        .iter()
        .for_each(|it| dimensions.set(it.target_dimension, it.value.clone()));
    !replacements.is_empty()
}
