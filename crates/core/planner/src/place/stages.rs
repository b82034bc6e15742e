//! The order of buying: what is paid for already, then each weight of pool from the heaviest down.

use std::cmp::Reverse;

use itertools::Itertools;
use joiner_model::CapacityType;

use super::commitments::Credits;
use super::layout::Layout;
use super::listing::Listing;
use crate::limits::{Draws, RemainingLimits};
use crate::pack::{self, Good, Order, Packing, Supply};
use crate::problem::Offer;

/// Meters count in whole numbers, and commitments in dollars.
const MICROS: f64 = 1e6;

pub fn buy(layout: &mut Layout) {
    let problem = layout.problem;
    let offers = &problem.sites.offers;
    let weights =
        problem.snapshot.pools.iter().map(|supply| supply.pool.weight).sorted_by_key(|weight| Reverse(*weight));
    let weights = weights.dedup().collect_vec();
    for &weight in &weights {
        stage(layout, &|offer| offer.pool.weight == weight && offer.is_reserved(), None);
    }
    let has_spot = offers.iter().any(|offer| offer.offering.capacity_type == CapacityType::Spot);
    let mut credits = Credits::new(problem.snapshot);
    for (index, &weight) in (0..credits.0.len()).cartesian_product(&weights) {
        let credit = &credits.0[index];
        let before = layout.nodes.len();
        // Where all is on demand, such a plan pays for whatever is bought.
        if credit.left > 0.0 && (has_spot || !credit.covers_any_type()) {
            let usage = |offer: &Offer| (credit.usage(offer.offering.price) * MICROS).round() as i64;
            let allowance = Allowance { left: (credit.left * MICROS).round() as i64, usage: &usage };
            stage(layout, &|offer| offer.pool.weight == weight && credit.covers(offer), Some(allowance));
        }
        for node in &mut layout.nodes[before..] {
            node.prepaid = true;
            credits.pay(&offers[node.site].machine.name, offers[node.site].offering);
        }
    }
    for &weight in &weights {
        stage(layout, &|offer| offer.pool.weight == weight && !offer.is_reserved(), None);
    }
}

/// A meter for the length of one stage.
#[derive(Clone, Copy)]
struct Allowance<'u> {
    left: i64,
    usage: &'u dyn Fn(&Offer) -> i64,
}

fn stage(layout: &mut Layout, includes: &dyn Fn(&Offer) -> bool, allowance: Option<Allowance>) {
    let problem = layout.problem;
    let offers = problem.sites.offers.iter().positions(includes).collect_vec();
    if offers.is_empty() {
        return;
    }
    let lots = layout.waiting.iter().positions(|waiting| *waiting > 0).collect_vec();
    layout.top_up(&lots);
    let order = |lot: usize| {
        let found = layout.lots[lot];
        let count = layout.waiting[lot];
        Order {
            lot,
            request: layout.request(lot),
            mask: found.mask,
            footprint: &problem.footprints[found.footprint],
            count,
        }
    };
    let orders = lots.into_iter().map(order).filter(|order| order.count > 0).collect_vec();
    let mut budget = layout.budget.clone();
    let extra = allowance.map(|allowance| (budget.add_meter(allowance.left), allowance.usage));
    let draws = |offer: usize, load: &_, mask: usize| -> Option<Draws> {
        let mut draws = Listing::strict(problem, offer, load, &problem.masks[mask]).ok()?.draws;
        draws.extend(extra.map(|(meter, usage)| (meter, usage(&problem.sites.offers[offer]))));
        Some(draws)
    };
    let goods = goods(layout, &offers);
    let supply = |goods| Supply { goods, masks: problem.masks.values(), draws: &draws };
    let mut packing = pack::pack(&orders, &supply(&goods), budget.clone());
    // A commitment has run its course when it is spent; a limit is spent well only if the most pods fit under it.
    if packing.ran_out && allowance.is_none() {
        let sparing = sparing(layout, &goods, &budget);
        packing = better(packing, pack::pack(&orders, &supply(&sparing), budget), layout);
    }
    for node in packing.nodes {
        let load = layout.load(&node.contents);
        let allowed = layout.common_sites(&node.contents);
        // Pods that each leave enough types open may not do so together. They wait for the general path.
        let listing = Listing::strict(problem, node.offer, &load, &allowed);
        if let Some(listing) = listing.ok().filter(|listing| layout.budget.affords(&listing.draws)) {
            layout.budget.spend(&listing.draws);
            node.contents.iter().for_each(|(lot, count)| layout.waiting[*lot] -= count);
            layout.nodes.push(layout.node(listing, node.contents));
        }
    }
}

fn goods<'p>(layout: &Layout<'p, '_>, offers: &[usize]) -> Vec<Good<'p>> {
    let problem = layout.problem;
    let good = |&offer: &usize| {
        let found = &problem.sites.offers[offer];
        Good {
            offer,
            pool: found.pool_index,
            reserved: found.is_reserved(),
            space: problem.rooms.space(offer),
            cost: found.cost,
            burst: found.machine.burst.map(|burst| (burst, problem.rooms.overhead(offer).cpu)),
        }
    };
    offers.iter().map(good).collect()
}

/// The same goods, priced mostly by how much of a limit they use up.
fn sparing<'p>(layout: &Layout, goods: &[Good<'p>], budget: &RemainingLimits) -> Vec<Good<'p>> {
    let problem = layout.problem;
    let dearest = goods.iter().map(|good| good.cost).fold(0.0, f64::max);
    let shares = goods.iter().map(|good| budget.share(&problem.meters.draws(&problem.sites.offers, &[good.offer])));
    let shares = shares.collect_vec();
    let largest = shares.iter().copied().filter(|share| *share <= 1.0).fold(f64::MIN_POSITIVE, f64::max);
    let reprice = |(good, share): (&Good<'p>, f64)| Good {
        cost: good.cost + 20.0 * dearest * (share / largest).min(2.0),
        ..*good
    };
    goods.iter().zip(shares).map(reprice).collect()
}

/// More pods, else less money.
fn better(first: Packing, second: Packing, layout: &Layout) -> Packing {
    let pods =
        |packing: &Packing| packing.nodes.iter().flat_map(|node| &node.contents).map(|(_, count)| count).sum::<u32>();
    let cost =
        |packing: &Packing| packing.nodes.iter().map(|node| layout.problem.sites.offers[node.offer].cost).sum::<f64>();
    if (pods(&second), -cost(&second)) > (pods(&first), -cost(&first)) { second } else { first }
}
