//! The last word on each new node's zone and capacity type.

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::new_nodes::NewNodes;
use crate::capacity_mix::CapacityMix;

/// Spreads nodes over the zones in which they cost the same. The packer always takes the first such
/// zone.
pub fn even_out_zones(nodes: &mut NewNodes) {
    let problem = nodes.draft.problem;
    let offers = &problem.targets.offers;
    let mut in_zone: FxHashMap<&str, f64> = FxHashMap::default();
    for position in 0..nodes.needs.len() {
        let (bin, needs) = (&nodes.draft.nodes[position], &nodes.needs[position]);
        let target = bin.target;
        let own = &offers[target];
        let alike = (offers.partition_point(|offer| offer.cost < own.cost)..offers.len())
            .take_while(|other| offers[*other].cost == own.cost && !bin.prepaid)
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
            nodes.move_to(position, emptiest);
        }
        *in_zone
            .entry(&offers[nodes.draft.nodes[position].target].offering.zone)
            .or_default() += own.cost;
    }
}

/// Turns spot nodes into on-demand ones, the cheapest first, until each pool has its on-demand
/// floor.
pub fn keep_on_demand_floors(nodes: &mut NewNodes) {
    let problem = nodes.draft.problem;
    let offers = &problem.targets.offers;
    let targets = nodes.draft.nodes.iter().map(|bin| bin.target);
    let spot = (targets.zip(0..)).filter(|(target, _)| offers[*target].is_spot());
    for (target, position) in spot.sorted() {
        let own = &offers[target];
        let mix = nodes.mixes.get(own.pool.name.as_str());
        if !mix.is_some_and(CapacityMix::is_below_floor) {
            continue;
        }
        let needs = &nodes.needs[position];
        let not_spot = (0..offers.len())
            .filter(|offer| {
                offers[*offer].pool_index == own.pool_index && !offers[*offer].is_spot()
            })
            .filter(|offer| needs.fits(problem, *offer))
            .sorted_by(|a, b| needs.cost(problem, *a).total_cmp(&needs.cost(problem, *b)));
        for offer in not_spot {
            if nodes.move_to(position, offer) {
                break;
            }
        }
    }
}
