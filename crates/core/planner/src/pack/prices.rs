//! Turns the solution of the linear program into a price for each pod, and into the patterns to
//! buy.

use itertools::Itertools;

use super::batch::{BinProfile, PackingBatch};
use super::column_generation::{LpSolution, Pattern, solve_lp};
use super::rows::{DemandRow, rows};
use super::simplex::dot;
use crate::limits::RemainingLimits;

/// A pod that fits into waste has a dual price of zero but still needs a node, so it is priced at
/// this fraction of its cost share.
const LEAST_PRICE: f64 = 1e-3;

/// What each pod is worth to the packer. A node is a good buy when its pods are worth as much as it
/// costs.
pub struct DualPrices {
    /// The price of one pod of each item.
    pub of_pod: Vec<f64>,
    /// The row that each item belongs to.
    pub row_of: Vec<usize>,
    pub rows: Vec<DemandRow>,
    /// For each profile, the price of one unit of each dimension.
    pub resource_prices: Vec<Vec<f64>>,
    /// For each profile, an upper bound on the value of the pods on one node.
    pub ceilings: Vec<f64>,
    /// The patterns to buy, with those that are bought most often first.
    pub patterns: Vec<Pattern>,
}

/// Returns the value of a request at these prices for each dimension.
pub fn value_of(resource_prices: &[f64], request: &[i64]) -> f64 {
    resource_prices
        .iter()
        .zip(request)
        .map(|(price, amount)| price * *amount as f64)
        .sum()
}

impl DualPrices {
    pub fn new(
        batch: &PackingBatch,
        unpacked: &[(usize, u32)],
        remaining_limits: &RemainingLimits,
        tolerance: f64,
    ) -> Self {
        let rows = rows(batch, unpacked);
        let most_of = |profile: &BinProfile, row: &DemandRow, fit: f64| {
            if fit < 1.0
                || !profile.bin_types.iter().any(|bin_type| {
                    remaining_limits.affords(&batch.bin_types[*bin_type].limit_usage)
                })
            {
                return 0.0;
            }
            let most = row.per_node.map_or(fit, |cap| cap.min(fit));
            if row.whole {
                (most + 1e-6).floor().clamp(1.0, row.demand)
            } else {
                most
            }
        };
        let LpSolution {
            duals,
            patterns,
            resource_prices,
            ceilings,
        } = solve_lp(batch, &rows, &most_of, tolerance);

        let mut main_profiles = vec![(0.0, None); rows.len()];
        for (pattern, (row, amount)) in patterns
            .iter()
            .flat_map(|pattern| pattern.amounts.iter().map(move |entry| (pattern, entry)))
        {
            if amount * pattern.nodes > main_profiles[*row].0 {
                main_profiles[*row] = (amount * pattern.nodes, Some(pattern.profile));
            }
        }
        let mut of_pod = vec![0.0; batch.items.len()];
        let mut row_of = vec![0; batch.items.len()];
        for (index, row) in rows.iter().enumerate() {
            // A pod's price differs from its row's average by the room that it takes on the profile
            // that holds most of the row.
            let resource_prices = main_profiles[index]
                .1
                .map_or(&[][..], |profile| &resource_prices[profile]);
            let average = dot(resource_prices, &row.size);
            let (scale, premium) = if average > duals[index] {
                (duals[index] / average, 0.0)
            } else {
                (1.0, duals[index] - average)
            };
            for &item in &row.items {
                let found = &batch.items[item];
                of_pod[item] = (value_of(resource_prices, found.pod_group.request) * scale
                    + premium)
                    .max(found.cost_share * LEAST_PRICE);
                row_of[item] = index;
            }
        }
        let patterns = average_patterns(patterns, &rows);
        Self {
            of_pod,
            row_of,
            rows,
            resource_prices,
            ceilings,
            patterns,
        }
    }

    pub fn value(&self, contents: &[(usize, u32)]) -> f64 {
        contents
            .iter()
            .map(|(item, count)| self.of_pod[*item] * f64::from(*count))
            .sum()
    }
}

/// Averages the patterns of each profile that have only fractional rows, which gives more whole
/// nodes of one pattern.
fn average_patterns(patterns: Vec<Pattern>, rows: &[DemandRow]) -> Vec<Pattern> {
    let (fractional, mut averaged): (Vec<_>, Vec<_>) = patterns
        .into_iter()
        .partition(|pattern| pattern.amounts.iter().all(|(row, _)| !rows[*row].whole));
    for (profile, alike) in &fractional
        .iter()
        .sorted_by_key(|pattern| pattern.profile)
        .chunk_by(|pattern| pattern.profile)
    {
        let mut totals = vec![0.0; rows.len()];
        let mut nodes = 0.0;
        for pattern in alike {
            pattern
                .amounts
                .iter()
                .for_each(|(row, amount)| totals[*row] += amount * pattern.nodes);
            nodes += pattern.nodes;
        }
        let amounts = totals
            .into_iter()
            .map(|total| total / nodes)
            .enumerate()
            .filter(|(_, amount)| *amount > 0.0);
        averaged.push(Pattern {
            profile,
            amounts: amounts.collect(),
            nodes,
        });
    }
    averaged.sort_by(|a, b| b.nodes.total_cmp(&a.nodes));
    averaged
}
