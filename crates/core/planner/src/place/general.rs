//! Buys room for a single pod, with every rule checked exactly. Slower and dearer than the packer, never wrong.

use std::cmp::Reverse;

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::layout::{Bin, Contents, Layout, merge};
use super::listing::Listing;
use crate::amounts::{self, Amounts};
use crate::limits::Draws;

/// Older nodes have mostly grown as far as they can.
const NODES_TRIED_FOR_GROWTH: usize = 12;
/// The next size of a family costs twice as much.
const GROWTH_FACTOR: f64 = 2.1;

/// A node to add, or to put in the place of a smaller one.
pub struct Change {
    replaces: Option<usize>,
    node: Bin,
}

impl Change {
    /// Returns the node's place in the layout.
    pub fn apply(self, layout: &mut Layout) -> usize {
        layout.budget.spend(&self.node.listing.draws);
        let Some(place) = self.replaces else {
            layout.nodes.push(self.node);
            return layout.nodes.len() - 1;
        };
        let old = std::mem::replace(&mut layout.nodes[place], self.node);
        layout.budget.refund(&old.listing.draws);
        place
    }
}

/// The most room, in each dimension, of the offers that the budget still covers. Once a limit is reached, this spares
/// each pod that is left a look at every offer. It holds only until the budget changes.
#[derive(Default)]
pub struct Reach(FxHashMap<(usize, Draws), Amounts>);

impl Reach {
    /// Whether an offer of the lot's mask might hold one more of its pods than `replaced` does.
    fn may_hold(&mut self, layout: &Layout, lot: usize, replaced: Option<&Bin>) -> bool {
        let problem = layout.problem;
        let mask = layout.lots[lot].mask;
        if layout.budget.is_unlimited() {
            return true;
        }
        let refund = replaced.map(|bin| bin.listing.draws.clone()).unwrap_or_default();
        let most = self.0.entry((mask, refund)).or_insert_with_key(|(_, refund)| {
            let mut budget = layout.budget.clone();
            let mut most = vec![0; problem.dimensions.len()];
            budget.refund(refund);
            for offer in problem.sites.offers_in(&problem.masks[mask]) {
                let room = &problem.rooms.space(offer).room;
                if !amounts::fits(room, &most) && budget.affords(&problem.meters.draws(&problem.sites.offers, &[offer]))
                {
                    most.iter_mut().zip(room).for_each(|(most, room)| *most = *room.max(most));
                }
            }
            most
        });
        let used = |at: usize| replaced.map_or(0, |bin| problem.rooms.space(bin.site).room[at] - bin.free[at]);
        layout.request(lot).iter().enumerate().all(|(at, wanted)| *wanted <= most[at] - used(at))
    }
}

/// `welcomes` says whether the pod's affinity on the hostname holds on a node, or on a fresh one.
pub fn make_room(
    layout: &Layout,
    reach: &mut Reach,
    lot: usize,
    welcomes: &dyn Fn(Option<&Bin>) -> bool,
) -> Option<Change> {
    let problem = layout.problem;
    let fresh =
        (welcomes(None) && reach.may_hold(layout, lot, None)).then(|| cheapest(layout, vec![(lot, 1)], None)).flatten();
    let footprint = &problem.footprints[layout.lots[lot].footprint];
    let mask = &problem.masks[layout.lots[lot].mask];
    let weight = |bin: &Bin| problem.sites.offers[bin.site].pool.weight;
    let growable = layout.nodes.iter().enumerate().rev().filter(|(_, bin)| {
        let family = &problem.families[problem.sites.offers[bin.site].family];
        !bin.prepaid
            && bin.tally.allows(footprint) > 0
            && welcomes(Some(bin))
            && family.iter().any(|offer| mask.contains(*offer))
    });
    let grown = growable
        .take(NODES_TRIED_FOR_GROWTH)
        .filter(|(_, bin)| reach.may_hold(layout, lot, Some(bin)))
        .find_map(|(place, bin)| {
            let mut contents = bin.contents.clone();
            merge(&mut contents, lot, 1);
            let node = cheapest(layout, contents, Some(bin))?;
            let worthwhile = fresh.as_ref().is_none_or(|fresh| {
                weight(&node) >= weight(fresh)
                    && layout.cost(&node) <= GROWTH_FACTOR * layout.cost(bin) + layout.cost(fresh)
            });
            worthwhile.then_some(Change { replaces: Some(place), node })
        });
    grown.or(fresh.map(|node| Change { replaces: None, node }))
}

/// The cheapest node of the heaviest pool that holds the contents and can be afforded.
fn cheapest(layout: &Layout, contents: Contents, replaced: Option<&Bin>) -> Option<Bin> {
    let problem = layout.problem;
    let offers = &problem.sites.offers;
    let load = layout.load(&contents);
    let allowed = layout.common_sites(&contents);
    let mut budget = layout.budget.clone();
    replaced.iter().for_each(|bin| budget.refund(&bin.listing.draws));
    let holding = problem.sites.offers_in(&allowed).filter(|offer| problem.rooms.space(*offer).holds(&load));
    let holding = holding.sorted_by_key(|offer| (!offers[*offer].is_reserved(), Reverse(offers[*offer].pool.weight)));
    let affordable = holding.map(|offer| Listing::short(problem, offer)).filter(|alone| budget.affords(&alone.draws));
    let mut short = None;
    for alone in affordable {
        match Listing::strict(problem, alone.offers[0], &load, &allowed) {
            Ok(listing) if budget.affords(&listing.draws) => return Some(layout.node(listing, contents)),
            _ => short = short.or(Some(alone)),
        }
    }
    // Growing a node is no reason to give up on minValues.
    let may_fall_short =
        problem.snapshot.settings.min_values_best_effort && replaced.is_none_or(|bin| bin.listing.short);
    short.filter(|_| may_fall_short).map(|listing| layout.node(listing, contents))
}
