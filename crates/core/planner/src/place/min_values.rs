//! The instance types that a NodeClaim must list to meet its pool's `minValues`.

use joiner_model::Requirement;
use rustc_hash::FxHashSet;

use crate::limits::LimitUsage;
use crate::problem::{SchedulingProblem, TargetSet};
use crate::resources::NodeLoad;

/// The instance types that a new node's NodeClaim lists.
#[derive(Debug, Clone, Default)]
pub struct InstanceTypeOptions {
    /// The offer to buy comes first, and the alternatives follow.
    pub offers: Vec<usize>,
    /// What the NodeClaim uses of the limits.
    pub limit_usage: LimitUsage,
    /// The list falls short of `minValues`, which only the `BestEffort` policy allows.
    pub min_values_relaxed: bool,
}

impl InstanceTypeOptions {
    /// Lists `offer`, and as many of the `allowed` offers that hold `load` as `minValues` calls
    /// for. `Err` is the requirement that cannot be met.
    pub fn meeting_min_values<'a>(
        problem: &SchedulingProblem<'a>,
        offer: usize,
        load: &NodeLoad,
        allowed: &TargetSet,
    ) -> Result<Self, &'a Requirement> {
        Self::among(problem, offer, |other| {
            allowed.contains(other) && problem.node_shapes.space(other).holds(load)
        })
    }

    /// Does what [`Self::meeting_min_values`] does, with the offers that `fits` accepts.
    pub fn among<'a>(
        problem: &SchedulingProblem<'a>,
        offer: usize,
        fits: impl Fn(usize) -> bool,
    ) -> Result<Self, &'a Requirement> {
        let offers = &problem.targets.offers;
        let own = &offers[offer];
        let mut listed = vec![offer];
        let varies_by_type = |rule: &&Requirement| {
            own.instance_type.labels.contains_key(&rule.key) && !own.is_reserved()
        };
        for rule in own
            .pool
            .template
            .requirements
            .iter()
            .filter(|rule| rule.min_values.is_some())
            .filter(varies_by_type)
        {
            let wanted = rule.min_values.unwrap_or(0) as usize;
            let mut values: FxHashSet<_> = listed
                .iter()
                .filter_map(|listed| offers[*listed].label(&rule.key))
                .collect();
            let mut others = (problem.claim_groups[own.claim_group].iter().copied())
                .filter(|other| fits(*other));
            while values.len() < wanted {
                let other = others.next().ok_or(rule)?;
                if offers[other]
                    .label(&rule.key)
                    .is_some_and(|value| values.insert(value))
                {
                    listed.push(other);
                }
            }
        }
        Ok(Self {
            limit_usage: problem.limits.limit_usage(offers, &listed),
            offers: listed,
            min_values_relaxed: false,
        })
    }

    /// Lists `offer` alone, without regard to `minValues`.
    pub fn single(problem: &SchedulingProblem, offer: usize) -> Self {
        Self {
            offers: vec![offer],
            limit_usage: problem
                .limits
                .limit_usage(&problem.targets.offers, &[offer]),
            min_values_relaxed: true,
        }
    }
}
