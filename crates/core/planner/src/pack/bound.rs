//! Prices for pods that no node can undercut. Their sum is a true lower bound, however rough the relaxation was.

use itertools::Itertools;

use super::batch::{Batch, Item, Profile};
use super::prices::weigh;
use super::relaxation::relax;
use super::rows::{Row, rows};
use super::simplex::dot;
use super::{Order, Supply};
use crate::amounts;

const BOUND_TOLERANCE: f64 = 0.001;

/// The orders that some good holds, each with its price: no good's legal filling is worth more than the good costs.
/// There must be at most 64 masks.
pub fn safe_prices<'p>(orders: &[Order<'p>], supply: &Supply<'_, 'p>) -> Vec<(Order<'p>, f64)> {
    let batch = Batch::new(orders, supply);
    let stock = batch.items.iter().map(|item| item.order.count).enumerate().collect_vec();
    let mut rows = rows(&batch, &stock);
    rows.iter_mut().for_each(|row| row.whole = false);
    let most_of = |profile: &Profile, row: &Row, fit: f64| {
        let room = &batch.kind_of(profile).space.room;
        if fit < 1.0 && !row.items.iter().any(|item| amounts::fits(batch.items[*item].order.request, room)) {
            return 0.0;
        }
        let fit = if row.items.len() == 1 { fit.floor() } else { fit };
        fit.min(row.per_node.map_or(row.demand, |_| most_on_a_node(&batch, row)))
    };
    let relaxation = relax(&batch, &rows, &most_of, BOUND_TOLERANCE);

    let tariffs = batch.profiles.iter().zip(&relaxation.worth);
    let tariffs =
        tariffs.map(|(profile, worth)| Tariff::new(&batch, profile, worth, &rows, &relaxation.duals)).collect_vec();
    let mut prices = Vec::new();
    for (index, row) in rows.iter().enumerate() {
        for item in row.items.iter().map(|item| &batch.items[*item]) {
            let each = tariffs.iter().filter(|tariff| tariff.takes(item)).map(|tariff| {
                tariff.scale * (weigh(tariff.worth, item.order.request) + tariff.premiums[index] * stake(row, item))
            });
            prices.push((item.order, each.fold(f64::INFINITY, f64::min)));
        }
    }
    prices
}

/// What one profile could charge: a pod's room and its row's premium, scaled so that no filling passes the cost.
struct Tariff<'t> {
    bits: u64,
    room: &'t [i64],
    worth: &'t [f64],
    /// By row.
    premiums: Vec<f64>,
    scale: f64,
}

impl<'t> Tariff<'t> {
    fn new(batch: &'t Batch, profile: &Profile, worth: &'t [f64], rows: &[Row], duals: &[f64]) -> Self {
        let kind = batch.kind_of(profile);
        let mut tariff = Self { bits: profile.takes, room: &kind.space.room, worth, premiums: Vec::new(), scale: 0.0 };
        let mut most = weigh(worth, tariff.room);
        for (row, dual) in rows.iter().zip(duals) {
            let premium = Some(dual - dot(worth, &row.size)).filter(|premium| *premium > 1e-6 * dual).unwrap_or(0.0);
            if premium > 0.0 {
                let taken = row.items.iter().map(|item| &batch.items[*item]).filter(|item| tariff.takes(item));
                most += premium * most_of_row(row, taken, tariff.room);
            }
            tariff.premiums.push(premium);
        }
        tariff.scale = if most > 0.0 { kind.cost / most } else { 0.0 };
        tariff
    }

    fn takes(&self, item: &Item) -> bool {
        item.bit & self.bits != 0 && amounts::fits(item.order.request, self.room)
    }
}

fn own_limit(item: &Item) -> u32 {
    item.order.footprint.own_cap().map_or(u32::MAX, |cap| cap.most).min(item.order.count)
}

fn most_on_a_node(batch: &Batch, row: &Row) -> f64 {
    row.items.iter().map(|item| f64::from(own_limit(&batch.items[*item]))).sum()
}

/// A pod's part in its row's premium: one for a place under a cap, and else by its size.
fn stake(row: &Row, item: &Item) -> f64 {
    if row.per_node.is_some() { 1.0 } else { item.bulk / row.bulk }
}

/// The stakes on one node: no more fit than each item's own limit allows, nor than of a pod smaller than them all.
fn most_of_row<'i>(row: &Row, items: impl Iterator<Item = &'i Item<'i>>, room: &[i64]) -> f64 {
    let mut by_limits = 0.0;
    let mut highest = 0.0f64;
    let mut smallest = room.to_vec();
    for item in items {
        by_limits += stake(row, item) * f64::from(own_limit(item));
        highest = highest.max(stake(row, item));
        smallest.iter_mut().zip(item.order.request).for_each(|(least, amount)| *least = *amount.min(least));
    }
    f64::min(by_limits, highest * f64::from(amounts::copies(&smallest, room)))
}
