//! Column generation for the linear relaxation of bin packing, in which nodes can be bought in
//! fractions.
//!
//! The master problem covers the demand of each row with patterns at the least cost. Its dual
//! prices go to one pricing problem for each profile: a knapsack that looks for a pattern worth
//! more than its node costs.
//!
//! A [`DemandRow`] is a set of similar pods, and a [`BinProfile`] is one size and price of node.

use itertools::Itertools;

use super::batch::{BinProfile, PackingBatch};
use super::knapsack::{EPSILON, ceiling, make_whole};
use super::rows::DemandRow;
use super::simplex::{KnapsackItem, LpColumn, MasterProblem, dot, fractional_knapsack};

const MOST_ROUNDS: usize = 80;
/// The master problem's dual prices swing widely, so patterns are priced this far from the best
/// dual-feasible prices towards them.
const DUAL_STEP: f64 = 0.6;
/// This many of the most promising profiles propose several patterns in a round.
const LEADING_PROFILES: usize = 4;
const PATTERNS_OF_A_LEADER: usize = 8;
/// A profile whose best pattern is worth less than this share of its cost is skipped until the next
/// sweep over all profiles.
const CONTENDER: f64 = 0.97;
const ROUNDS_BETWEEN_SWEEPS: usize = 4;

/// A way to fill a node of one profile, and how many such nodes the linear program buys.
pub struct Pattern {
    pub profile: usize,
    /// How many pods of each row one node holds.
    pub amounts: Vec<(usize, f64)>,
    pub nodes: f64,
}

/// The solution of the linear program.
pub struct LpSolution {
    /// For each row, the price of its average pod.
    pub duals: Vec<f64>,
    pub patterns: Vec<Pattern>,
    /// For each profile, the price of one unit of each dimension.
    pub resource_prices: Vec<Vec<f64>>,
    /// For each profile, an upper bound on the value of the pods on one node.
    pub ceilings: Vec<f64>,
}

/// Returns how many pods of a row one node of a profile may take, given how many of the row's
/// average pod fit.
pub type MostOf<'m> = &'m dyn Fn(&BinProfile, &DemandRow, f64) -> f64;

/// The knapsack problem of one profile, with sizes as shares of its room.
struct PricingProblem {
    profile: usize,
    cost: f64,
    room: Vec<f64>,
    rows: Vec<usize>,
    sizes: Vec<f64>,
    most: Vec<f64>,
    whole: Vec<bool>,
    resource_prices: Vec<f64>,
    /// An upper bound on the value of its best pattern, divided by its cost, at the prices last
    /// given.
    ratio_bound: f64,
}

impl PricingProblem {
    fn new(batch: &PackingBatch, profile: usize, rows: &[DemandRow], most_of: MostOf) -> Self {
        let found = &batch.profiles[profile];
        let bin_type = batch.bin_type_of(found);
        let room = bin_type
            .space
            .room
            .iter()
            .map(|room| *room as f64)
            .collect_vec();
        let mut taken = Vec::new();
        let mut sizes = Vec::new();
        let mut most = Vec::new();
        for (index, row) in rows
            .iter()
            .enumerate()
            .filter(|(_, row)| row.bits & found.feasible_masks != 0)
        {
            let shares = row
                .size
                .iter()
                .zip(&room)
                .map(|(size, room)| if *size > 0.0 { size / room } else { 0.0 });
            let allowed = most_of(
                found,
                row,
                (1.0 + EPSILON) / shares.clone().fold(EPSILON, f64::max),
            );
            if allowed > 0.0 {
                sizes.extend(shares);
                taken.push(index);
                most.push(allowed);
            }
        }
        let whole = taken.iter().map(|row| rows[*row].whole).collect();
        let resource_prices = vec![0.0; room.len()];
        Self {
            profile,
            cost: bin_type.cost,
            room,
            rows: taken,
            sizes,
            most,
            whole,
            resource_prices,
            ratio_bound: f64::INFINITY,
        }
    }

    fn items(&self, prices: &[f64]) -> Vec<KnapsackItem<'_>> {
        let each = self
            .rows
            .iter()
            .zip(self.sizes.chunks_exact(self.room.len()))
            .zip(&self.most);
        each.map(|((row, size), most)| KnapsackItem {
            value: prices[*row],
            size,
            most: *most,
        })
        .collect()
    }

    /// Updates the resource prices and the ratio bound. The knapsack is not solved again if the old
    /// resource prices already prove a ratio below `enough`.
    fn update_bound(&mut self, prices: &[f64], full: &[f64], enough: f64) {
        let items = self.items(prices);
        let stale = ceiling(&items, full, &self.resource_prices) / self.cost;
        if stale < enough {
            self.ratio_bound = stale;
        } else {
            let (_, resource_prices) = fractional_knapsack(&items, full);
            self.ratio_bound = ceiling(&items, full, &resource_prices) / self.cost;
            self.resource_prices = resource_prices;
        }
    }

    /// Returns patterns that are worth more than they cost, best first. For variety, each leaves
    /// out the main row of those before it.
    fn propose(&self, prices: &[f64], full: &[f64], wanted: usize) -> Vec<LpColumn> {
        let mut items = self.items(prices);
        let mut columns = Vec::new();
        let to_beat = self.cost * (1.0 + 1e-4);
        while columns.len() < wanted {
            let (amounts, resource_prices) = fractional_knapsack(&items, full);
            if ceiling(&items, full, &resource_prices) <= to_beat {
                break;
            }
            let amounts = make_whole(
                &items,
                &self.whole,
                full,
                (amounts, &resource_prices),
                to_beat,
            );
            let main = items
                .iter()
                .zip(&amounts)
                .map(|(item, amount)| item.value * amount)
                .position_max_by(f64::total_cmp);
            let entries = self
                .rows
                .iter()
                .copied()
                .zip(amounts)
                .filter(|(_, amount)| *amount > 1e-6)
                .collect();
            let column = LpColumn {
                cost: self.cost,
                entries,
                origin: Some(self.profile),
            };
            let Some(main) = main else { break };
            let improves = column.value(prices) > to_beat;
            if !improves {
                break;
            }
            items[main].most = 0.0;
            columns.push(column);
        }
        columns
    }
}

/// Solves the linear program. It stops once the patterns are known to cost at most the share
/// `tolerance` more than the optimum.
pub fn solve_lp(
    batch: &PackingBatch,
    rows: &[DemandRow],
    most_of: MostOf,
    tolerance: f64,
) -> LpSolution {
    let mut pricing_problems = (0..batch.profiles.len())
        .map(|profile| PricingProblem::new(batch, profile, rows, most_of))
        .collect_vec();
    let demand = rows.iter().map(|row| row.demand).collect_vec();
    let mut master = MasterProblem::new(&demand, singles(rows, &pricing_problems));
    let full = vec![1.0; batch.dimensions];
    // At these prices, no pattern found so far is worth more than it costs.
    let mut feasible = vec![0.0; rows.len()];
    for round in 0..MOST_ROUNDS {
        let step = if round == 0 { 1.0 } else { DUAL_STEP };
        let prices = feasible
            .iter()
            .zip(&master.duals)
            .map(|(feasible, own)| feasible + step * (own.max(0.0) - feasible))
            .collect_vec();
        let gap = 1.0 - dot(&feasible, &demand) / dot(&master.duals, &demand);
        let sweep = round % ROUNDS_BETWEEN_SWEEPS == 0 || gap < 3.0 * tolerance;
        let contender = CONTENDER
            * pricing_problems
                .iter()
                .map(|pricing| pricing.ratio_bound)
                .fold(0.0, f64::max)
                .min(1.0);
        for pricing in pricing_problems
            .iter_mut()
            .filter(|pricing| sweep || pricing.ratio_bound >= contender)
        {
            pricing.update_bound(&prices, &full, 1.0);
        }
        let columns = proposals(&pricing_problems, &prices, &full);
        let excess = columns
            .iter()
            .map(|column| column.value(&prices) / column.cost)
            .fold(1.0, f64::max);
        // A profile that was skipped in the last rounds may show that those prices were too high.
        let overshoot = columns
            .iter()
            .map(|column| column.value(&feasible) / column.cost)
            .fold(1.0, f64::max);
        feasible.iter_mut().for_each(|price| *price /= overshoot);
        if dot(&prices, &demand) / excess > dot(&feasible, &demand) {
            feasible = prices.iter().map(|price| price / excess).collect();
        }
        master.solve_with(columns);
        if sweep
            && overshoot < 1.0 + tolerance
            && dot(&feasible, &demand) >= (1.0 - tolerance) * dot(&master.duals, &demand)
        {
            break;
        }
    }

    pricing_problems
        .iter_mut()
        .for_each(|pricing| pricing.update_bound(&feasible, &full, 0.0));
    let pattern = |(column, nodes): (&LpColumn, f64)| {
        Some(Pattern {
            profile: column.origin?,
            amounts: column.entries.clone(),
            nodes,
        })
    };
    let unit_prices = |pricing: &PricingProblem| {
        pricing
            .resource_prices
            .iter()
            .zip(&pricing.room)
            .map(|(price, room)| price / room.max(1.0))
            .collect()
    };
    LpSolution {
        duals: feasible,
        patterns: master.solution().filter_map(pattern).collect(),
        resource_prices: pricing_problems.iter().map(unit_prices).collect(),
        ceilings: pricing_problems
            .iter()
            .map(|pricing| pricing.ratio_bound * pricing.cost)
            .collect(),
    }
}

/// Collects several patterns from each of the most promising profiles, and one from each other
/// profile that may still beat them.
fn proposals(pricing_problems: &[PricingProblem], prices: &[f64], full: &[f64]) -> Vec<LpColumn> {
    let promising = pricing_problems
        .iter()
        .filter(|pricing| pricing.ratio_bound > 1.0)
        .sorted_by(|a, b| b.ratio_bound.total_cmp(&a.ratio_bound));
    let mut columns = Vec::new();
    let mut leaders = 0;
    let mut best = 1.0;
    for pricing in promising {
        if leaders >= LEADING_PROFILES && pricing.ratio_bound <= best {
            break;
        }
        let proposed = pricing.propose(
            prices,
            full,
            if leaders < LEADING_PROFILES {
                PATTERNS_OF_A_LEADER
            } else {
                1
            },
        );
        leaders += usize::from(!proposed.is_empty());
        best = proposed
            .iter()
            .map(|column| column.value(prices) / column.cost)
            .fold(best, f64::max);
        columns.extend(proposed);
    }
    columns
}

/// Returns the starting columns: for each row, the best node that holds nothing else. A row's
/// average pod may fit no profile although each real pod does, so an expensive artificial column is
/// the fallback.
fn singles(rows: &[DemandRow], pricing_problems: &[PricingProblem]) -> Vec<LpColumn> {
    let alone = |(index, row): (usize, &DemandRow)| LpColumn {
        cost: row.solo_cost * 4.0,
        entries: vec![(index, 1.0)],
        origin: None,
    };
    let mut best = rows.iter().enumerate().map(alone).collect_vec();
    for pricing in pricing_problems {
        for (&row, &most) in pricing.rows.iter().zip(&pricing.most) {
            if pricing.cost / most < best[row].cost / best[row].entries[0].1 {
                best[row] = LpColumn {
                    cost: pricing.cost,
                    entries: vec![(row, most)],
                    origin: Some(pricing.profile),
                };
            }
        }
    }
    best
}
