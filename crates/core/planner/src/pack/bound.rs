//! Dual-feasible prices for pods: no node holds pods that are worth more than it costs.
//!
//! The sum of such prices is a true lower bound on the cost of a plan, however roughly the linear
//! program was solved.

use itertools::Itertools;

use super::batch::{BinProfile, Item, PackingBatch};
use super::column_generation::solve_lp;
use super::prices::value_of;
use super::rows::{DemandRow, rows};
use super::simplex::dot;
use super::{OfferSet, PodGroup};
use crate::resources;

const BOUND_TOLERANCE: f64 = 0.001;

/// Returns each pod group that fits some offer, with a dual-feasible price for one of its pods.
/// There must be at most 64 masks.
pub fn feasible_prices<'p>(
    pod_groups: &[PodGroup<'p>],
    offer_set: &OfferSet<'_, 'p>,
) -> Vec<(PodGroup<'p>, f64)> {
    let batch = PackingBatch::new(pod_groups, offer_set);
    let unpacked = batch
        .items
        .iter()
        .map(|item| item.pod_group.count)
        .enumerate()
        .collect_vec();
    let mut rows = rows(&batch, &unpacked);
    rows.iter_mut().for_each(|row| row.whole = false);
    let most_of = |profile: &BinProfile, row: &DemandRow, fit: f64| {
        let room = &batch.bin_type_of(profile).space.room;
        if fit < 1.0
            && !row
                .items
                .iter()
                .any(|item| resources::fits(batch.items[*item].pod_group.request, room))
        {
            return 0.0;
        }
        let fit = if row.items.len() == 1 {
            fit.floor()
        } else {
            fit
        };
        fit.min(
            row.per_node
                .map_or(row.demand, |_| most_on_a_node(&batch, row)),
        )
    };
    let solution = solve_lp(&batch, &rows, &most_of, BOUND_TOLERANCE);

    let by_profile = batch.profiles.iter().zip(&solution.resource_prices);
    let by_profile = by_profile
        .map(|(profile, resource_prices)| {
            ProfilePrices::new(&batch, profile, resource_prices, &rows, &solution.duals)
        })
        .collect_vec();
    let mut prices = Vec::new();
    for (index, row) in rows.iter().enumerate() {
        for item in row.items.iter().map(|item| &batch.items[*item]) {
            let each = by_profile
                .iter()
                .filter(|charges| charges.accepts(item))
                .map(|charges| {
                    charges.scale
                        * (value_of(charges.resource_prices, item.pod_group.request)
                            + charges.premiums[index] * premium_weight(row, item))
                });
            prices.push((item.pod_group, each.fold(f64::INFINITY, f64::min)));
        }
    }
    prices
}

/// What one profile could charge a pod: the value of its room plus its row's premium, scaled so
/// that no legal filling is worth more than the node costs.
struct ProfilePrices<'t> {
    bits: u64,
    room: &'t [i64],
    resource_prices: &'t [f64],
    /// For each row, how far its dual price exceeds the value of the room that its average pod
    /// takes.
    premiums: Vec<f64>,
    scale: f64,
}

impl<'t> ProfilePrices<'t> {
    fn new(
        batch: &'t PackingBatch,
        profile: &BinProfile,
        resource_prices: &'t [f64],
        rows: &[DemandRow],
        duals: &[f64],
    ) -> Self {
        let bin_type = batch.bin_type_of(profile);
        let mut charges = Self {
            bits: profile.feasible_masks,
            room: &bin_type.space.room,
            resource_prices,
            premiums: Vec::new(),
            scale: 0.0,
        };
        let mut most = value_of(resource_prices, charges.room);
        for (row, dual) in rows.iter().zip(duals) {
            let premium = Some(dual - dot(resource_prices, &row.size))
                .filter(|premium| *premium > 1e-6 * dual)
                .unwrap_or(0.0);
            if premium > 0.0 {
                let taken = row
                    .items
                    .iter()
                    .map(|item| &batch.items[*item])
                    .filter(|item| charges.accepts(item));
                most += premium * most_of_row(row, taken, charges.room);
            }
            charges.premiums.push(premium);
        }
        charges.scale = if most > 0.0 {
            bin_type.cost / most
        } else {
            0.0
        };
        charges
    }

    fn accepts(&self, item: &Item) -> bool {
        item.bit & self.bits != 0 && resources::fits(item.pod_group.request, self.room)
    }
}

fn own_limit(item: &Item) -> u32 {
    item.pod_group
        .hostname_rules
        .own_cap()
        .map_or(u32::MAX, |cap| cap.most)
        .min(item.pod_group.count)
}

fn most_on_a_node(batch: &PackingBatch, row: &DemandRow) -> f64 {
    row.items
        .iter()
        .map(|item| f64::from(own_limit(&batch.items[*item])))
        .sum()
}

/// Returns a pod's weight in its row's premium. It is 1 if a hostname cap limits the row, and
/// otherwise goes by the pod's size.
fn premium_weight(row: &DemandRow, item: &Item) -> f64 {
    if row.per_node.is_some() {
        1.0
    } else {
        item.cost_share / row.cost_share
    }
}

/// Returns an upper bound on the weights of a row's pods on one node. No more fit than each item's
/// own limit allows, nor than would fit of a pod that is smaller than all of them.
fn most_of_row<'i>(
    row: &DemandRow,
    items: impl Iterator<Item = &'i Item<'i>>,
    room: &[i64],
) -> f64 {
    let mut by_limits = 0.0;
    let mut highest = 0.0f64;
    let mut smallest = room.to_vec();
    for item in items {
        by_limits += premium_weight(row, item) * f64::from(own_limit(item));
        highest = highest.max(premium_weight(row, item));
        smallest
            .iter_mut()
            .zip(item.pod_group.request)
            .for_each(|(least, amount)| *least = *amount.min(least));
    }
    f64::min(
        by_limits,
        highest * f64::from(resources::copies(&smallest, room)),
    )
}
