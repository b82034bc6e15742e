//! The last word on each new node: its type and zone, and the alternatives that its NodeClaim lists.

use itertools::Itertools;
use joiner_model::CapacityType;
use rustc_hash::FxHashMap;

use crate::amounts::{CPU, Load};
use crate::place::{Bin, Credits, Layout, Listing};
use crate::problem::{Problem, SiteSet};

/// EC2 needs this many markets to choose from to keep spot interruptions rare.
const SPOT_TYPES: usize = 15;
/// `CreateFleet` is given no more.
const MOST_TYPES: usize = 60;

/// A node's pods, for trying them on other offers.
struct Cargo {
    load: Load,
    allowed: SiteSet,
}

impl Cargo {
    fn of(layout: &Layout, bin: &Bin) -> Self {
        Self { load: layout.load(&bin.contents), allowed: layout.common_sites(&bin.contents) }
    }

    fn fits(&self, problem: &Problem, offer: usize) -> bool {
        self.allowed.contains(offer) && problem.rooms.space(offer).holds(&self.load)
    }

    fn cost(&self, problem: &Problem, offer: usize) -> f64 {
        problem.cost(offer, self.load.total[CPU])
    }

    /// Moves a node to another offer, if `minValues` and the limits allow.
    fn move_to(&self, layout: &mut Layout, place: usize, offer: usize) -> bool {
        let Ok(listing) = Listing::strict(layout.problem, offer, &self.load, &self.allowed) else { return false };
        let moved = layout.budget.exchange(&layout.nodes[place].listing.draws, &listing.draws);
        if moved {
            let contents = std::mem::take(&mut layout.nodes[place].contents);
            layout.nodes[place] = layout.node(listing, contents);
        }
        moved
    }
}

/// Where zones cost the same the packer takes the first, so this deals such nodes out over them.
pub fn even_out_zones(layout: &mut Layout) {
    let problem = layout.problem;
    let offers = &problem.sites.offers;
    let mut in_zone: FxHashMap<&str, f64> = FxHashMap::default();
    for place in 0..layout.nodes.len() {
        let site = layout.nodes[place].site;
        let cargo = Cargo::of(layout, &layout.nodes[place]);
        let own = &offers[site];
        let alike = (offers.partition_point(|offer| offer.cost < own.cost)..offers.len())
            .take_while(|other| offers[*other].cost == own.cost && !layout.nodes[place].prepaid)
            .filter(|other| {
                let found = &offers[*other];
                (found.pool_index, &found.machine.name, found.offering.capacity_type)
                    == (own.pool_index, &own.machine.name, own.offering.capacity_type)
                    && cargo.fits(problem, *other)
            });
        let spent_in = |offer: &usize| in_zone.get(offers[*offer].offering.zone.as_str()).copied().unwrap_or(0.0);
        if let Some(emptiest) = alike.min_by(|a, b| spent_in(a).total_cmp(&spent_in(b))).filter(|other| *other != site)
        {
            cargo.move_to(layout, place, emptiest);
        }
        *in_zone.entry(&offers[layout.nodes[place].site].offering.zone).or_default() += own.cost;
    }
}

/// Turns spot nodes into on-demand ones, the cheapest first, until each pool has its floor.
pub fn keep_on_demand_floors(layout: &mut Layout) {
    let problem = layout.problem;
    let offers = &problem.sites.offers;
    for (index, supply) in
        problem.snapshot.pools.iter().enumerate().filter(|(_, supply)| supply.pool.settings.on_demand_floor > 0)
    {
        let is_spot = |offer: usize| offers[offer].offering.capacity_type == CapacityType::Spot;
        let state_nodes =
            problem.sites.state_nodes.iter().filter(|state_node| state_node.pool.as_ref() == Some(&supply.pool.name));
        let state_nodes = state_nodes
            .filter(|state_node| CapacityType::from_labels(&state_node.labels) != Some(CapacityType::Spot))
            .count();
        let own = layout.nodes.iter().positions(|bin| offers[bin.site].pool_index == index);
        let (spot, firm): (Vec<_>, Vec<_>) = own.partition(|place| is_spot(layout.nodes[*place].site));
        let mut missing = (supply.pool.settings.on_demand_floor as usize).saturating_sub(state_nodes + firm.len());
        for place in spot.into_iter().sorted_by_key(|place| layout.nodes[*place].site).collect_vec() {
            if missing == 0 {
                break;
            }
            let cargo = Cargo::of(layout, &layout.nodes[place]);
            let firm = (0..offers.len()).filter(|offer| offers[*offer].pool_index == index && !is_spot(*offer));
            let mut firm = firm
                .filter(|offer| cargo.fits(problem, *offer))
                .sorted_by(|a, b| cargo.cost(problem, *a).total_cmp(&cargo.cost(problem, *b)));
            missing -= usize::from(firm.any(|offer| cargo.move_to(layout, place, offer)));
        }
    }
}

/// Adds the near-priced types to each listing, as far as the limits have room for the largest.
pub fn list_alternatives(layout: &mut Layout) {
    let problem = layout.problem;
    let offers = &problem.sites.offers;
    let credits = Credits::new(problem.snapshot);
    let margin = 1.0 + problem.snapshot.settings.alternative_margin;
    for place in 0..layout.nodes.len() {
        let cargo = Cargo::of(layout, &layout.nodes[place]);
        let Bin { site, prepaid, listing, .. } = &mut layout.nodes[place];
        let own = &offers[*site];
        let dearest = cargo.cost(problem, *site) * margin;
        let at_least = if listing.short || own.offering.capacity_type == CapacityType::Spot { SPOT_TYPES } else { 1 };
        let is_covered =
            |other: usize| credits.0.iter().all(|credit| !credit.covers(own) || credit.covers(&offers[other]));
        for &other in &problem.families[own.family] {
            let enough = listing.offers.len() >= at_least;
            if listing.offers.len() >= MOST_TYPES || (enough && offers[other].cost > dearest) {
                break;
            }
            let wanted = cargo.fits(problem, other)
                && !listing.offers.contains(&other)
                && (!enough
                    || (cargo.cost(problem, other) <= dearest && (!offers[other].is_exotic() || own.is_exotic())))
                && (!*prepaid || is_covered(other));
            if wanted {
                listing.offers.push(other);
                let draws = problem.meters.draws(offers, &listing.offers);
                if layout.budget.exchange(&listing.draws, &draws) {
                    listing.draws = draws;
                } else {
                    listing.offers.pop();
                }
            }
        }
        listing.offers[1..].sort_unstable();
    }
}
