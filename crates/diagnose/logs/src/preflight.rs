//! Carries the results of preflight checks, which `joiner-diagnose-preflight` makes, into a
//! diagnosis.

use std::collections::BTreeSet;

use joiner_model::preflight::{CheckResult, CheckStatus};

use crate::Facts;

/// Confirms the causes of failed checks in `facts`. A cause is ruled out only if every check for it
/// has passed.
pub fn apply_check_results(results: &[CheckResult], facts: &mut Facts) {
    let causes = |passed| {
        let chosen = results
            .iter()
            .filter(move |result| (result.status == CheckStatus::Passed) == passed);
        chosen
            .flat_map(|result| &result.causes)
            .collect::<BTreeSet<_>>()
    };
    causes(true)
        .difference(&causes(false))
        .for_each(|id| facts.rule_out(id));
    for result in results
        .iter()
        .filter(|result| result.status == CheckStatus::Failed)
    {
        result
            .causes
            .iter()
            .for_each(|id| facts.confirm(id, &result.message));
    }
}
