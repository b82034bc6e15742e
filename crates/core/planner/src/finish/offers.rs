//! The last word on each new node's zone and capacity type.

use itertools::Itertools;
use joiner_model::StateNode;
use rustc_hash::FxHashMap;

use super::pod_needs::PodNeeds;
use crate::capacity_mix::{CapacityMixes, NodeCapacity, scaled_mixes};
use crate::place::DraftPlan;

/// Spreads nodes over the zones in which they cost the same. The packer always takes the first such
/// zone.
pub fn even_out_zones(draft: &mut DraftPlan) {
    let problem = draft.problem;
    let offers = &problem.targets.offers;
    let mut in_zone: FxHashMap<&str, f64> = FxHashMap::default();
    for position in 0..draft.nodes.len() {
        let target = draft.nodes[position].target;
        let needs = PodNeeds::of(draft, &draft.nodes[position].contents);
        let own = &offers[target];
        let alike = (offers.partition_point(|offer| offer.cost < own.cost)..offers.len())
            .take_while(|other| offers[*other].cost == own.cost && !draft.nodes[position].prepaid)
            .filter(|other| {
                let found = &offers[*other];
                (
                    found.pool_index,
                    &found.instance_type.name,
                    found.offering.capacity_type,
                ) == (
                    own.pool_index,
                    &own.instance_type.name,
                    own.offering.capacity_type,
                ) && needs.fits(problem, *other)
            });
        let spent_in = |offer: &usize| {
            in_zone
                .get(offers[*offer].offering.zone.as_str())
                .copied()
                .unwrap_or(0.0)
        };
        if let Some(emptiest) = alike
            .min_by(|a, b| spent_in(a).total_cmp(&spent_in(b)))
            .filter(|other| *other != target)
        {
            needs.move_to(draft, position, emptiest);
        }
        *in_zone
            .entry(&offers[draft.nodes[position].target].offering.zone)
            .or_default() += own.cost;
    }
}

/// Returns the pools' capacity with the new nodes. It is empty if none of those is spot, because
/// nothing depends on it then. `scale` weighs the existing nodes.
pub fn planned_mixes<'a>(
    draft: &DraftPlan<'_, 'a>,
    scale: impl Fn(&StateNode) -> f64,
) -> CapacityMixes<'a> {
    let offers = &draft.problem.targets.offers;
    let bought = || draft.nodes.iter().map(|bin| &offers[bin.target]);
    if !bought().any(|offer| offer.is_spot()) {
        return CapacityMixes::default();
    }
    let mut mixes = scaled_mixes(draft.problem.snapshot, scale);
    for offer in bought() {
        if let Some(mix) = mixes.get_mut(offer.pool.name.as_str()) {
            mix.add(NodeCapacity::of_offer(offer));
        }
    }
    mixes
}

/// Turns spot nodes into on-demand ones, the cheapest first, until each pool has its on-demand
/// floor.
pub fn keep_on_demand_floors(draft: &mut DraftPlan) {
    let problem = draft.problem;
    let offers = &problem.targets.offers;
    let mut mixes = planned_mixes(draft, |_| 1.0);
    let spot = draft
        .nodes
        .iter()
        .positions(|bin| offers[bin.target].is_spot());
    for position in spot.sorted_by_key(|position| draft.nodes[*position].target) {
        let own = &offers[draft.nodes[position].target];
        let mix = mixes.get_mut(own.pool.name.as_str());
        let Some(mix) = mix.filter(|mix| mix.is_below_floor()) else {
            continue;
        };
        let needs = PodNeeds::of(draft, &draft.nodes[position].contents);
        let mut not_spot = (0..offers.len())
            .filter(|offer| {
                offers[*offer].pool_index == own.pool_index && !offers[*offer].is_spot()
            })
            .filter(|offer| needs.fits(problem, *offer))
            .sorted_by(|a, b| needs.cost(problem, *a).total_cmp(&needs.cost(problem, *b)));
        if let Some(offer) = not_spot.find(|offer| needs.move_to(draft, position, *offer)) {
            mix.remove(NodeCapacity::of_offer(own));
            mix.add(NodeCapacity::of_offer(&offers[offer]));
        }
    }
}
