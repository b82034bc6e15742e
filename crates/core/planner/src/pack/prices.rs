//! What each pod is worth, and which mixes to buy, read off the relaxation.

use itertools::Itertools;

use super::batch::{Batch, Profile};
use super::relaxation::{Mix, Relaxation, relax};
use super::rows::{Row, rows};
use super::simplex::dot;
use crate::limits::RemainingLimits;

/// A pod that rides along for free still needs a node, so it is worth this much of its bulk.
const LEAST_PRICE: f64 = 1e-3;

pub struct Prices {
    /// By item.
    pub of_pod: Vec<f64>,
    pub row_of: Vec<usize>,
    pub rows: Vec<Row>,
    /// By profile: what a unit of each dimension is worth there.
    pub worth: Vec<Vec<f64>>,
    /// By profile: no filling is worth more.
    pub ceilings: Vec<f64>,
    /// The most nodes first.
    pub mixes: Vec<Mix>,
}

pub fn weigh(worth: &[f64], request: &[i64]) -> f64 {
    worth.iter().zip(request).map(|(worth, amount)| worth * *amount as f64).sum()
}

impl Prices {
    pub fn new(batch: &Batch, stock: &[(usize, u32)], budget: &RemainingLimits, tolerance: f64) -> Self {
        let rows = rows(batch, stock);
        let most_of = |profile: &Profile, row: &Row, fit: f64| {
            if fit < 1.0 || !profile.kinds.iter().any(|kind| budget.affords(&batch.kinds[*kind].draws)) {
                return 0.0;
            }
            let most = row.per_node.map_or(fit, |cap| cap.min(fit));
            if row.whole { (most + 1e-6).floor().clamp(1.0, row.demand) } else { most }
        };
        let Relaxation { duals, mixes, worth, ceilings } = relax(batch, &rows, &most_of, tolerance);

        let mut homes = vec![(0.0, None); rows.len()];
        for (mix, (row, amount)) in mixes.iter().flat_map(|mix| mix.amounts.iter().map(move |entry| (mix, entry))) {
            if amount * mix.nodes > homes[*row].0 {
                homes[*row] = (amount * mix.nodes, Some(mix.profile));
            }
        }
        let mut of_pod = vec![0.0; batch.items.len()];
        let mut row_of = vec![0; batch.items.len()];
        for (index, row) in rows.iter().enumerate() {
            // A pod differs from its row's average by the room that it takes where most of the row goes.
            let worth = homes[index].1.map_or(&[][..], |profile| &worth[profile]);
            let average = dot(worth, &row.size);
            let (scale, premium) =
                if average > duals[index] { (duals[index] / average, 0.0) } else { (1.0, duals[index] - average) };
            for &item in &row.items {
                let found = &batch.items[item];
                of_pod[item] = (weigh(worth, found.order.request) * scale + premium).max(found.bulk * LEAST_PRICE);
                row_of[item] = index;
            }
        }
        let mixes = blend(mixes, &rows);
        Self { of_pod, row_of, rows, worth, ceilings, mixes }
    }

    pub fn value(&self, contents: &[(usize, u32)]) -> f64 {
        contents.iter().map(|(item, count)| self.of_pod[*item] * f64::from(*count)).sum()
    }
}

/// Mixes of fluids on one profile can be averaged, which gives more whole nodes of one mix.
fn blend(mixes: Vec<Mix>, rows: &[Row]) -> Vec<Mix> {
    let (fluid, mut blended): (Vec<_>, Vec<_>) =
        mixes.into_iter().partition(|mix| mix.amounts.iter().all(|(row, _)| !rows[*row].whole));
    for (profile, alike) in &fluid.iter().sorted_by_key(|mix| mix.profile).chunk_by(|mix| mix.profile) {
        let mut totals = vec![0.0; rows.len()];
        let mut nodes = 0.0;
        for mix in alike {
            mix.amounts.iter().for_each(|(row, amount)| totals[*row] += amount * mix.nodes);
            nodes += mix.nodes;
        }
        let amounts = totals.into_iter().map(|total| total / nodes).enumerate().filter(|(_, amount)| *amount > 0.0);
        blended.push(Mix { profile, amounts: amounts.collect(), nodes });
    }
    blended.sort_by(|a, b| b.nodes.total_cmp(&a.nodes));
    blended
}
