//! What a NodeClaim may be launched as when EC2 has none of the planned type: the other instance
//! types that it lists, and the other zones.

use itertools::Itertools;
use joiner_model::{Pod, Snapshot};
use rustc_hash::{FxHashMap, FxHashSet};

use super::new_nodes::NewNodes;
use crate::place::{Bin, CommitmentBalances, DraftPlan};
use crate::problem::Offer;

/// EC2 needs this many instance types to choose from to keep spot interruptions rare.
const SPOT_TYPES: usize = 15;
/// An on-demand fleet takes its types in order, and seldom gets past the first few.
const ON_DEMAND_TYPES: usize = 8;
/// A `CreateFleet` request is given no more instance types than this.
const MOST_TYPES: usize = 60;

/// Adds instance types to each NodeClaim, as far as the limits have room for the largest of them.
/// Returns for each node the prices of the cheapest types that it could be, if it is spot.
pub fn list_alternatives(nodes: &mut NewNodes) -> Vec<Vec<f64>> {
    let draft = &mut *nodes.draft;
    let problem = draft.problem;
    let offers = &problem.targets.offers;
    let settings = &problem.snapshot.settings;
    let balances = CommitmentBalances::new(problem.snapshot);
    let mut spot_prices = vec![Vec::new(); draft.nodes.len()];
    for (position, (needs, prices)) in nodes.needs.iter().zip(&mut spot_prices).enumerate() {
        let Bin {
            target,
            prepaid,
            options,
            ..
        } = &mut draft.nodes[position];
        let own = &offers[*target];
        let own_cost = needs.cost(problem, *target);
        // Every type up to `similar_cost` is listed. Those up to `fallback_cost` only fill the list
        // to `wanted_types`.
        let mut similar_cost = own_cost * (1.0 + settings.alternative_margin);
        let (wanted_types, fallback_cost) = if options.min_values_relaxed {
            (SPOT_TYPES, f64::INFINITY)
        } else if own.is_spot() {
            let on_demand_cost = needs.on_demand_cost(problem, *target);
            similar_cost = similar_cost.min(on_demand_cost);
            (SPOT_TYPES, on_demand_cost)
        } else {
            (ON_DEMAND_TYPES, own_cost * (1.0 + settings.fallback_margin))
        };
        let is_covered = |other: usize| {
            balances
                .0
                .iter()
                .all(|balance| !balance.covers(own) || balance.covers(&offers[other]))
        };
        // A cheaper spot type was passed over to keep the spot shares, and EC2 would prefer it.
        let lowest_cost = if own.is_spot() { own_cost } else { 0.0 };
        let mut is_listing = true;
        for &other in &problem.claim_groups[own.claim_group] {
            let highest_cost = if options.offers.len() < wanted_types {
                fallback_cost.max(similar_cost)
            } else {
                similar_cost
            };
            is_listing &= options.offers.len() < MOST_TYPES && offers[other].cost <= highest_cost;
            let is_pricing = own.is_spot() && prices.len() < SPOT_TYPES;
            if !is_listing && !is_pricing {
                break;
            }
            if !needs.fits(problem, other) {
                continue;
            }
            prices.extend(is_pricing.then_some(offers[other].offering.price));
            let wanted = is_listing
                && !options.offers.contains(&other)
                && (lowest_cost..=highest_cost).contains(&needs.cost(problem, other))
                && (options.min_values_relaxed || !offers[other].is_exotic() || own.is_exotic())
                && (!*prepaid || is_covered(other));
            if wanted {
                options.offers.push(other);
                let limit_usage = problem.limits.limit_usage(offers, &options.offers);
                if draft
                    .remaining_limits
                    .exchange(&options.limit_usage, &limit_usage)
                {
                    options.limit_usage = limit_usage;
                } else {
                    options.offers.pop();
                }
            }
        }
        options.offers[1..].sort_unstable();
    }
    spot_prices
}

/// Works out the other zones in which a spot node may be launched.
pub struct FallbackZones<'a> {
    /// The zones in which each pool may buy spot, by the pool's index.
    by_pool: FxHashMap<usize, Vec<&'a str>>,
    /// The shapes with a pod that a topology rule counts in its zone, even if the rule is another
    /// pod's.
    counted_shapes: FxHashSet<usize>,
}

impl<'a> FallbackZones<'a> {
    pub fn new(draft: &DraftPlan<'_, 'a>) -> Self {
        let problem = draft.problem;
        let offers = &problem.targets.offers;
        let mut by_pool: FxHashMap<_, Vec<_>> = FxHashMap::default();
        if !daemon_sets_mind_zone(problem.snapshot) {
            let firsts = problem
                .claim_groups
                .iter()
                .filter_map(|group| group.first());
            for offer in firsts
                .map(|first| &offers[*first])
                .filter(|offer| offer.is_spot())
            {
                let zones = by_pool.entry(offer.pool_index).or_default();
                if !zones.contains(&offer.offering.zone.as_str()) {
                    zones.push(offer.offering.zone.as_str());
                }
            }
        }
        let counted = draft.pods_by_shape.iter().positions(|members| {
            members
                .iter()
                .any(|member| problem.classes[member.class].has_domain_rules)
        });
        Self {
            by_pool,
            counted_shapes: counted.collect(),
        }
    }

    pub fn of<'p>(
        &self,
        bin: &Bin,
        own: &Offer,
        mut pods: impl Iterator<Item = &'p Pod>,
    ) -> Vec<String> {
        let is_counted = |(shape, _): &(usize, u32)| self.counted_shapes.contains(shape);
        if !own.is_spot() || bin.contents.iter().any(is_counted) || pods.any(Pod::minds_zone) {
            return Vec::new();
        }
        let zones = self.by_pool.get(&own.pool_index).into_iter().flatten();
        let others = zones.filter(|zone| **zone != own.offering.zone);
        others.map(|zone| (*zone).to_owned()).sorted().collect()
    }
}

/// In another zone, such a DaemonSet might take room that the plan gave to pods.
fn daemon_sets_mind_zone(snapshot: &Snapshot) -> bool {
    snapshot.daemon_sets.iter().any(|set| set.spec.minds_zone())
}
