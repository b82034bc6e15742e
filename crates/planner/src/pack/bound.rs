//! Prices for pods that no node can undercut. Their sum is a true lower bound, however rough the relaxation was.

use itertools::Itertools;

use super::batch::{Batch, Item};
use super::prices::weigh;
use super::relaxation::relax;
use super::rows::{Row, rows};
use super::simplex::dot;
use super::{Order, Supply};
use crate::amounts;

/// The orders that some good holds, each with its price: no good's legal filling is worth more than the good costs.
/// There must be at most 64 masks.
pub fn safe_prices<'p>(orders: &[Order<'p>], supply: &Supply<'_, 'p>) -> Vec<(Order<'p>, f64)> {
    let batch = Batch::new(orders, supply);
    let stock = batch.items.iter().map(|item| item.order.count).enumerate().collect_vec();
    let mut rows = rows(&batch, &stock);
    rows.iter_mut().for_each(|row| row.whole = false);
    let most_of = |row: &Row, fit: f64| {
        let fit = if row.items.len() == 1 { fit.floor() } else { fit };
        fit.min(row.per_node.map_or(row.demand, |_| most_on_a_node(&batch, row)))
    };
    let relaxation = relax(&batch, &rows, &|_| true, &most_of);

    let mut prices = vec![f64::INFINITY; batch.items.len()];
    for (profile, worth) in batch.profiles.iter().zip(&relaxation.worth) {
        let kind = batch.kind_of(profile);
        let fits = |item: &&usize| {
            let found = &batch.items[**item];
            found.bit & profile.takes != 0 && amounts::fits(found.order.request, &kind.space.room)
        };
        // Here a pod is worth its room, and its row's premium. All that fits is worth at most `most`.
        let premiums = rows.iter().zip(&relaxation.duals).map(|(row, dual)| (dual - dot(worth, &row.size)).max(0.0));
        let premiums = premiums.collect_vec();
        let mut most = weigh(worth, &kind.space.room);
        for (row, premium) in rows.iter().zip(&premiums).filter(|(_, premium)| **premium > 0.0) {
            most +=
                premium * most_of_row(row.items.iter().filter(fits).map(|item| &batch.items[*item]), &kind.space.room);
        }
        let scale = if most > 0.0 { kind.cost / most } else { 0.0 };
        for (row, premium) in rows.iter().zip(&premiums) {
            for &item in row.items.iter().filter(fits) {
                prices[item] = prices[item].min(scale * (weigh(worth, batch.items[item].order.request) + premium));
            }
        }
    }
    batch.items.iter().map(|item| item.order).zip(prices).collect()
}

fn own_limit(item: &Item) -> u32 {
    item.order.footprint.own_cap().map_or(u32::MAX, |cap| cap.most).min(item.order.count)
}

fn most_on_a_node(batch: &Batch, row: &Row) -> f64 {
    row.items.iter().map(|item| f64::from(own_limit(&batch.items[*item]))).sum()
}

/// No more of these fit than each one's own limit allows, nor than would fit of a pod smaller than them all.
fn most_of_row<'i>(items: impl Iterator<Item = &'i Item<'i>>, room: &[i64]) -> f64 {
    let (mut by_limits, mut smallest) = (0.0, room.to_vec());
    for item in items {
        by_limits += f64::from(own_limit(item));
        smallest.iter_mut().zip(item.order.request).for_each(|(least, amount)| *least = *amount.min(least));
    }
    f64::min(by_limits, f64::from(amounts::copies(&smallest, room)))
}
