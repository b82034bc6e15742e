//! Two small simplex methods over a dense basis inverse: one for the master problem and one for the
//! fractional knapsack.
//!
//! Column generation solves thousands of programs with a few rows each, most of them from a warm
//! start, and must stop after a number of steps rather than after a time. General solvers offer
//! neither.

use std::cmp::Reverse;

const TOLERANCE: f64 = 1e-9;
const NONBASIC_FOR_EACH_ROW: usize = 4;

/// The inverse of the basis matrix, stored by rows.
struct BasisInverse {
    size: usize,
    cells: Vec<f64>,
}

impl BasisInverse {
    fn diagonal(entries: impl ExactSizeIterator<Item = f64>) -> Self {
        let size = entries.len();
        let mut cells = vec![0.0; size * size];
        entries
            .enumerate()
            .for_each(|(at, entry)| cells[at * size + at] = entry);
        Self { size, cells }
    }

    fn row(&self, row: usize) -> &[f64] {
        &self.cells[row * self.size..][..self.size]
    }

    /// Brings into the basis the column that the inverse maps to `direction`, and moves the duals
    /// by its reduced cost.
    fn pivot(&mut self, leaving: usize, direction: &[f64], duals: &mut [f64], reduced: f64) {
        let (before, rest) = self.cells.split_at_mut(leaving * self.size);
        let (pivot, after) = rest.split_at_mut(self.size);
        pivot
            .iter_mut()
            .for_each(|cell| *cell /= direction[leaving]);
        let factors = direction[..leaving].iter().chain(&direction[leaving + 1..]);
        let rows = before
            .chunks_exact_mut(self.size)
            .chain(after.chunks_exact_mut(self.size));
        for (row, factor) in rows.zip(factors).filter(|(_, factor)| **factor != 0.0) {
            row.iter_mut()
                .zip(&*pivot)
                .for_each(|(cell, unit)| *cell -= factor * unit);
        }
        duals
            .iter_mut()
            .zip(&*pivot)
            .for_each(|(dual, unit)| *dual += reduced * unit);
    }
}

pub fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// A variable of the master problem: its cost, and how much of each row one unit covers.
pub struct LpColumn {
    pub cost: f64,
    pub entries: Vec<(usize, f64)>,
    /// The caller's tag for the column, which the solver does not read.
    pub origin: Option<usize>,
}

impl LpColumn {
    pub fn value(&self, duals: &[f64]) -> f64 {
        self.entries
            .iter()
            .map(|(row, amount)| duals[*row] * amount)
            .sum()
    }
}

/// Finds the cheapest amounts of columns that cover the demand of each row. Columns can be added
/// between solves.
pub struct MasterProblem {
    pub duals: Vec<f64>,
    inverse: BasisInverse,
    /// For each row of the inverse, the basic column. `None` is the surplus variable of some row.
    basis: Vec<Option<LpColumn>>,
    levels: Vec<f64>,
    /// The columns outside the basis.
    nonbasic: Vec<LpColumn>,
}

impl MasterProblem {
    /// Starts from a diagonal basis: column `i` of `singles` must cover row `i` alone.
    pub fn new(demand: &[f64], singles: Vec<LpColumn>) -> Self {
        let amounts: Vec<_> = singles.iter().map(|column| column.entries[0].1).collect();
        // Perturbing the demands slightly keeps the method from cycling.
        let nudge = |row: usize| 1.0 + 1e-7 * (row + 1) as f64;
        Self {
            duals: singles
                .iter()
                .zip(&amounts)
                .map(|(column, amount)| column.cost / amount)
                .collect(),
            inverse: BasisInverse::diagonal(amounts.iter().map(|amount| 1.0 / amount)),
            levels: (0..singles.len())
                .map(|row| demand[row] * nudge(row) / amounts[row])
                .collect(),
            basis: singles.into_iter().map(Some).collect(),
            nonbasic: Vec::new(),
        }
    }

    pub fn solve_with(&mut self, columns: Vec<LpColumn>) {
        let rows = self.duals.len();
        if self.nonbasic.len() > NONBASIC_FOR_EACH_ROW * rows {
            // Each step looks at every column, so the least useful ones are dropped.
            self.nonbasic.sort_by_cached_key(|column| {
                Reverse((column.value(&self.duals) / column.cost).max(0.0).to_bits())
            });
            self.nonbasic.truncate(NONBASIC_FOR_EACH_ROW * rows / 2);
        }
        self.nonbasic.extend(columns);
        let mut direction = vec![0.0; rows];
        for _ in 0..10 * rows + 50 {
            let Some((entering, reduced)) = self.entering(&mut direction) else {
                return;
            };
            let steps = (0..rows)
                .filter(|at| direction[*at] > 1e-7)
                .map(|at| (at, self.levels[at] / direction[at]));
            let Some((leaving, step)) = steps.min_by(|a, b| a.1.total_cmp(&b.1)) else {
                return;
            };
            self.levels
                .iter_mut()
                .zip(&direction)
                .for_each(|(level, rate)| *level = (*level - step * rate).max(0.0));
            self.levels[leaving] = step;
            let entering = entering.map(|column| self.nonbasic.swap_remove(column));
            self.nonbasic
                .extend(std::mem::replace(&mut self.basis[leaving], entering));
            self.inverse
                .pivot(leaving, &direction, &mut self.duals, reduced);
        }
    }

    /// Returns a nonbasic column, or `None` for a surplus variable, that lowers the cost, with its
    /// reduced cost. It sets `direction` to the column's image under the inverse.
    fn entering(&self, direction: &mut [f64]) -> Option<(Option<usize>, f64)> {
        let scale = self.duals.iter().copied().fold(0.0, f64::max);
        if let Some(row) = self
            .duals
            .iter()
            .position(|dual| *dual < -TOLERANCE * scale)
        {
            direction
                .iter_mut()
                .enumerate()
                .for_each(|(at, rate)| *rate = -self.inverse.row(at)[row]);
            return Some((None, self.duals[row]));
        }
        let gains = self
            .nonbasic
            .iter()
            .map(|column| column.value(&self.duals) / column.cost)
            .enumerate();
        let (best, _) = gains
            .filter(|(_, gain)| *gain > 1.0 + 5e-5)
            .max_by(|a, b| a.1.total_cmp(&b.1))?;
        let column = &self.nonbasic[best];
        direction
            .iter_mut()
            .enumerate()
            .for_each(|(at, rate)| *rate = column.value(self.inverse.row(at)));
        Some((Some(best), column.cost - column.value(&self.duals)))
    }

    /// Returns the columns in use, with their amounts.
    pub fn solution(&self) -> impl Iterator<Item = (&LpColumn, f64)> {
        let used = self
            .basis
            .iter()
            .zip(&self.levels)
            .filter(|(_, level)| **level > 1e-5);
        used.filter_map(|(column, level)| Some((column.as_ref()?, *level)))
    }
}

/// Something of which a knapsack may hold any amount up to `most`, fractions included.
#[derive(Debug, Clone, Copy)]
pub struct KnapsackItem<'s> {
    pub value: f64,
    pub size: &'s [f64],
    pub most: f64,
}

/// Returns the most valuable amounts that fit `room`, and the dual price of one unit of each
/// dimension.
pub fn fractional_knapsack(items: &[KnapsackItem], room: &[f64]) -> (Vec<f64>, Vec<f64>) {
    let dimensions = room.len();
    let mut inverse = BasisInverse::diagonal((0..dimensions).map(|_| 1.0));
    let mut amounts = vec![0.0; items.len()];
    let mut resource_prices = vec![0.0; dimensions];
    let mut basis: Vec<Option<usize>> = vec![None; dimensions];
    let mut levels = room.to_vec();
    let mut direction = vec![0.0; dimensions];
    let scale = items
        .iter()
        .map(|item| item.value * item.most)
        .fold(0.0, f64::max);
    for _ in 0..3 * items.len() + 20 {
        let (entering, reduced) = if let Some(slack) = resource_prices
            .iter()
            .position(|price| *price < -TOLERANCE * scale)
        {
            (0..dimensions).for_each(|at| direction[at] = inverse.row(at)[slack]);
            (None, -resource_prices[slack])
        } else {
            let Some((best, reduced)) =
                most_promising(items, &amounts, &resource_prices, TOLERANCE * scale)
            else {
                break;
            };
            (0..dimensions).for_each(|at| direction[at] = dot(inverse.row(at), items[best].size));
            (Some(best), reduced)
        };
        let sign = reduced.signum();
        let most =
            |variable: Option<usize>| variable.map_or(f64::INFINITY, |item| items[item].most);
        let steps = (0..dimensions)
            .filter(|at| direction[*at].abs() > TOLERANCE)
            .map(|at| {
                let rate = sign * direction[at];
                (
                    at,
                    if rate > 0.0 {
                        levels[at] / rate
                    } else {
                        (levels[at] - most(basis[at])) / rate
                    },
                )
            });
        let blocking = steps
            .min_by(|a, b| a.1.total_cmp(&b.1))
            .filter(|(_, step)| *step < most(entering));
        let step = blocking.map_or(most(entering), |(_, step)| step.max(0.0));
        if step.is_infinite() {
            break;
        }
        levels
            .iter_mut()
            .zip(&direction)
            .for_each(|(level, rate)| *level -= sign * step * rate);
        let reached = entering.map_or(0.0, |item| amounts[item]) + sign * step;
        if let Some(item) = entering {
            amounts[item] = reached;
        }
        if let Some((leaving, _)) = blocking {
            if let Some(item) = basis[leaving] {
                amounts[item] = if sign * direction[leaving] > 0.0 {
                    0.0
                } else {
                    items[item].most
                };
            }
            basis[leaving] = entering;
            levels[leaving] = reached;
            inverse.pivot(leaving, &direction, &mut resource_prices, reduced);
        }
    }
    for (item, level) in basis.iter().zip(&levels) {
        if let Some(item) = item {
            amounts[*item] = level.max(0.0);
        }
    }
    (
        amounts,
        resource_prices
            .into_iter()
            .map(|price| price.max(0.0))
            .collect(),
    )
}

/// Returns the item that would gain most by moving to its other bound, with its reduced value. An
/// item in the basis gains nothing.
fn most_promising(
    items: &[KnapsackItem],
    amounts: &[f64],
    resource_prices: &[f64],
    least_gain: f64,
) -> Option<(usize, f64)> {
    let mut best = None;
    let mut best_gain = least_gain;
    for (index, (item, amount)) in items.iter().zip(amounts).enumerate() {
        let reduced = item.value - dot(resource_prices, item.size);
        let gain = if *amount > 0.0 { -reduced } else { reduced } * item.most;
        if gain > best_gain {
            best = Some((index, reduced));
            best_gain = gain;
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use microlp::{ComparisonOp, OptimizationDirection, Problem};

    use super::*;

    #[test]
    fn the_knapsack_agrees_with_a_general_solver() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let sizes: Vec<Vec<f64>> = (0..random.usize(1..12))
                .map(|_| (0..3).map(|_| random.f64() * 0.3).collect())
                .collect();
            let items: Vec<_> = sizes
                .iter()
                .map(|size| KnapsackItem {
                    value: random.f64(),
                    size,
                    most: f64::from(random.u32(1..8)),
                })
                .collect();
            let mut reference = Problem::new(OptimizationDirection::Maximize);
            let variables: Vec<_> = items
                .iter()
                .map(|item| reference.add_var(item.value, (0.0, item.most)))
                .collect();
            for at in 0..3 {
                let row: Vec<_> = variables
                    .iter()
                    .zip(&sizes)
                    .map(|(variable, size)| (*variable, size[at]))
                    .collect();
                reference.add_constraint(row, ComparisonOp::Le, 1.0);
            }
            let (amounts, _) = fractional_knapsack(&items, &[1.0; 3]);
            let value: f64 = items
                .iter()
                .zip(amounts)
                .map(|(item, amount)| item.value * amount)
                .sum();
            assert!(
                (value
                    - reference
                        .solve()
                        .unwrap()
                        .into_solution()
                        .unwrap()
                        .objective())
                .abs()
                    < 1e-6
            );
        }
    }

    #[test]
    fn the_covering_program_mixes_columns() {
        let single = |row| LpColumn {
            cost: 1.0,
            entries: vec![(row, 1.0)],
            origin: None,
        };
        let pair = |origin, a, b| LpColumn {
            cost: 2.0,
            entries: vec![(0, a), (1, b)],
            origin: Some(origin),
        };
        let mut master = MasterProblem::new(&[4.0, 5.0], vec![single(0), single(1)]);
        master.solve_with(vec![pair(0, 2.0, 1.0), pair(1, 1.0, 2.0)]);
        let mut amounts: Vec<_> = master
            .solution()
            .map(|(column, amount)| (column.origin, amount.round() as u32))
            .collect();
        amounts.sort_unstable();
        assert_eq!(amounts, [(Some(0), 1), (Some(1), 2)]);
        assert!((dot(&master.duals, &[4.0, 5.0]) - 6.0).abs() < 1e-6);
    }
}
