//! The order in which scheduling classes are assigned.

use std::cmp::Reverse;

use super::draft::DraftPlan;
use crate::problem::{RuleKind, SchedulingClass, is_below_cutoff};
use crate::resources::{CPU, MEMORY};

/// When a class is served. Pods with the fewest choices go first, and pods that depend on others
/// after those.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Turn {
    /// The pods must share a node with pods that already run.
    TiedToRunning,
    /// The pods fit only existing nodes, or need a domain to themselves.
    FewChoices,
    /// Other pods' rules count them, and they have none of their own.
    Counted,
    Leaders,
    Followers,
    Ordinary,
    /// The pods have affinity on a key that is wider than a node.
    WideAffinity,
    BelowCutoff,
}

impl Turn {
    pub fn of(draft: &DraftPlan, class: &SchedulingClass) -> Self {
        let problem = draft.problem;
        let has = |kind| has_rule(class, kind);
        let mut offers = problem.targets.offers_in(&problem.masks[class.mask]);
        let replica_group = &problem.replica_groups[class.replica_group];
        if is_below_cutoff(problem.snapshot, replica_group) {
            Self::BelowCutoff
        } else if draft.bundles.is_tied_to_running(problem, class) {
            Self::TiedToRunning
        } else if !class.hostname_affinity.is_empty() {
            Self::Followers
        } else if has(RuleKind::Affinity) {
            Self::WideAffinity
        } else if offers.next().is_none() || (class.has_domain_rules && has(RuleKind::AntiAffinity))
        {
            Self::FewChoices
        } else if class.has_domain_rules && class.rules.is_empty() {
            Self::Counted
        } else if class.is_bundled {
            Self::Leaders
        } else {
            Self::Ordinary
        }
    }
}

fn has_rule(class: &SchedulingClass, kind: RuleKind) -> bool {
    class.rules.iter().any(|rule| rule.kind == kind)
}

/// Returns the sort key of a class. Within a turn, large pods go before small ones.
pub fn sort_key(draft: &DraftPlan, class: &SchedulingClass) -> impl Ord + use<> {
    let request = draft.problem.request(class);
    let choices = if class.has_domain_rules && has_rule(class, RuleKind::Affinity) {
        class.partitions.len()
    } else {
        0
    };
    let only_prefers = (class.hostname_affinity.iter()).all(|(rule, _)| !rule.required);
    (
        Turn::of(draft, class),
        only_prefers,
        !draft.second_try.stranded.contains(class.replica_group),
        choices,
        Reverse(request[CPU]),
        Reverse(request[MEMORY]),
    )
}
