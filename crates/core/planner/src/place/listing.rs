//! The types that a NodeClaim has to list to meet its pool's `minValues`.

use joiner_model::Requirement;
use rustc_hash::FxHashSet;

use crate::amounts::Load;
use crate::limits::Draws;
use crate::problem::{Problem, SiteSet};

#[derive(Debug, Clone, Default)]
pub struct Listing {
    /// The offer to buy, then those that `minValues` calls for.
    pub offers: Vec<usize>,
    pub draws: Draws,
    /// There are too few for `minValues`.
    pub short: bool,
}

impl Listing {
    /// Lists what holds `load` among `allowed`. `Err` is the requirement that cannot be met.
    pub fn strict<'a>(
        problem: &Problem<'a>,
        offer: usize,
        load: &Load,
        allowed: &SiteSet,
    ) -> Result<Self, &'a Requirement> {
        let offers = &problem.sites.offers;
        let own = &offers[offer];
        let mut listed = vec![offer];
        let varies_by_type = |rule: &&Requirement| own.machine.labels.contains_key(&rule.key) && !own.is_reserved();
        for rule in
            own.pool.template.requirements.iter().filter(|rule| rule.min_values.is_some()).filter(varies_by_type)
        {
            let wanted = rule.min_values.unwrap_or(0) as usize;
            let mut values: FxHashSet<_> =
                listed.iter().filter_map(|listed| offers[*listed].label(&rule.key)).collect();
            let mut others = (problem.families[own.family].iter().copied())
                .filter(|other| allowed.contains(*other) && problem.rooms.space(*other).holds(load));
            while values.len() < wanted {
                let other = others.next().ok_or(rule)?;
                if offers[other].label(&rule.key).is_some_and(|value| values.insert(value)) {
                    listed.push(other);
                }
            }
        }
        Ok(Self { draws: problem.meters.draws(offers, &listed), offers: listed, short: false })
    }

    pub fn short(problem: &Problem, offer: usize) -> Self {
        Self { offers: vec![offer], draws: problem.meters.draws(&problem.sites.offers, &[offer]), short: true }
    }
}
