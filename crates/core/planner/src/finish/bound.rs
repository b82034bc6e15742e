//! A cost that no legal plan for the same pods can go below.

use itertools::Itertools;
use rustc_hash::FxHashMap;

use crate::amounts;
use crate::intern::Interner;
use crate::pack::{Good, Order, Supply, bound::safe_prices};
use crate::place::Layout;
use crate::problem::Problem;
use crate::tally::Footprint;

/// Pods with further masks are taken to fit anywhere, which can only lower the bound.
const MOST_MASKS: usize = 40;

/// Only required rules count, and zones, limits and pool weights are ignored.
pub fn lower_bound(layout: &Layout) -> f64 {
    let problem = layout.problem;
    let (masks, orders) = orders(layout);
    let offers = problem.sites.offers.iter().enumerate().filter(|(_, offer)| !offer.is_reserved());
    let goods = offers.map(|(offer, found)| Good {
        offer,
        pool: 0,
        reserved: false,
        space: problem.rooms.legal(offer),
        cost: found.offering.price.max(1e-12),
        burst: None,
    });
    let supply = Supply { goods: &goods.collect_vec(), masks: &masks, draws: &|_, _, _| Some(Vec::new()) };
    let prices = safe_prices(&orders, &supply);
    let total: f64 = prices.iter().map(|(order, price)| price * f64::from(order.count)).sum();

    // Hosts and reservations take pods for nothing.
    let free_rooms = free_rooms(problem).collect_vec();
    let densest = |at: usize| prices.iter().map(|(order, price)| price / order.request[at] as f64).fold(0.0, f64::max);
    let densities = (0..problem.dimensions.len()).map(densest).collect_vec();
    let smallest = |at: usize| prices.iter().map(|(order, _)| order.request[at]).min().unwrap_or(0);
    let smallest = (0..problem.dimensions.len()).map(smallest).collect_vec();
    let absorbed = free_rooms.iter().filter(|(room, _)| amounts::fits(&smallest, room)).map(|(room, count)| {
        room.iter().zip(&densities).map(|(free, density)| *free as f64 * density).fold(total, f64::min) * count
    });
    let relaxed = total - absorbed.sum::<f64>();
    if free_rooms.is_empty() { relaxed.max(own_nodes(&orders, &supply)) } else { relaxed.max(0.0) }
}

/// Each room that costs nothing, and how often it is there.
fn free_rooms<'p>(problem: &'p Problem) -> impl Iterator<Item = (&'p [i64], f64)> {
    let state_nodes = problem
        .state_node_rooms
        .iter()
        .zip(&problem.sites.state_nodes)
        .filter(|(_, state_node)| state_node.state.takes_pods());
    let reserved = problem.sites.offers.iter().enumerate().filter(|(_, offer)| offer.is_reserved());
    let reserved = reserved.map(|(index, offer)| {
        (
            &problem.rooms.legal(index).room[..],
            offer.offering.reservation.as_ref().map_or(1e9, |held| f64::from(held.free_slots)),
        )
    });
    state_nodes.map(|(room, _)| (&room[..], 1.0)).chain(reserved)
}

/// The nodes that one order needs even on its own. This is what counts for a few small pods.
fn own_nodes(orders: &[Order], supply: &Supply) -> f64 {
    let needs = orders.iter().filter_map(|order| {
        let holds = |good: &&Good| {
            supply.masks[order.mask].contains(good.offer) && amounts::fits(order.request, &good.space.room)
        };
        let cheapest = supply.goods.iter().filter(holds).map(|good| good.cost).min_by(f64::total_cmp)?;
        Some(cheapest * f64::from(order.footprint.own_cap().map_or(1, |cap| order.count.div_ceil(cap.most.max(1)))))
    });
    needs.take(200).fold(0.0, f64::max)
}

fn orders<'p>(layout: &Layout<'p, '_>) -> (Vec<crate::problem::SiteSet>, Vec<Order<'p>>) {
    static UNCAPPED: Footprint = Footprint { member_of: Vec::new(), caps: Vec::new(), insists: false, anchored: false };
    let problem = layout.problem;
    let mut placed = vec![0; problem.cohorts.len()];
    layout.members.iter().flatten().for_each(|member| placed[problem.classes[member.class].cohort] += 1);
    let mut masks = Interner::default();
    let mut orders = Vec::<Order>::new();
    let mut places = FxHashMap::default();
    for (cohort, count) in placed.into_iter().enumerate().filter(|(_, count)| *count > 0) {
        let class = problem.last_class(cohort);
        let mask = masks.intern(class.mask).min(MOST_MASKS);
        let cap = problem.footprints[class.footprint].own_cap();
        let footprint = if cap.is_some() { &problem.footprints[class.footprint] } else { &UNCAPPED };
        let place = *places.entry((problem.request_of[cohort], mask, cap)).or_insert_with(|| {
            orders.push(Order { lot: 0, request: problem.request(class), mask, footprint, count: 0 });
            orders.len() - 1
        });
        orders[place].count += count;
    }
    let kept = masks.values().iter().take(MOST_MASKS).map(|mask| problem.masks[*mask].clone());
    (kept.chain([problem.sites.all()]).collect(), orders)
}
