//! Two small simplex methods over a dense basis inverse.
//!
//! Column generation solves thousands of programs of a few rows, most of them warm, and must stop after a
//! count of steps rather than a time. General solvers offer neither.

use std::cmp::Reverse;

const TOLERANCE: f64 = 1e-9;
const BENCH_FOR_EACH_ROW: usize = 4;

struct Inverse {
    size: usize,
    cells: Vec<f64>,
}

impl Inverse {
    fn diagonal(entries: impl ExactSizeIterator<Item = f64>) -> Self {
        let size = entries.len();
        let mut cells = vec![0.0; size * size];
        entries.enumerate().for_each(|(at, entry)| cells[at * size + at] = entry);
        Self { size, cells }
    }

    fn row(&self, row: usize) -> &[f64] {
        &self.cells[row * self.size..][..self.size]
    }

    /// Brings in the column whose image is `direction`, and moves the duals by its reduced cost.
    fn pivot(&mut self, leaving: usize, direction: &[f64], duals: &mut [f64], reduced: f64) {
        let (before, rest) = self.cells.split_at_mut(leaving * self.size);
        let (pivot, after) = rest.split_at_mut(self.size);
        pivot.iter_mut().for_each(|cell| *cell /= direction[leaving]);
        let factors = direction[..leaving].iter().chain(&direction[leaving + 1..]);
        let rows = before.chunks_exact_mut(self.size).chain(after.chunks_exact_mut(self.size));
        for (row, factor) in rows.zip(factors).filter(|(_, factor)| **factor != 0.0) {
            row.iter_mut().zip(&*pivot).for_each(|(cell, unit)| *cell -= factor * unit);
        }
        duals.iter_mut().zip(&*pivot).for_each(|(dual, unit)| *dual += reduced * unit);
    }
}

pub fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

pub struct Column {
    pub cost: f64,
    pub entries: Vec<(usize, f64)>,
    /// For the caller's own use.
    pub origin: Option<usize>,
}

impl Column {
    pub fn worth(&self, duals: &[f64]) -> f64 {
        self.entries.iter().map(|(row, amount)| duals[*row] * amount).sum()
    }
}

/// The cheapest amounts of columns that cover each row's demand. Columns can be added between solves.
pub struct Covering {
    pub duals: Vec<f64>,
    inverse: Inverse,
    /// By row of the inverse: a column, or `None` for some row's surplus.
    basis: Vec<Option<Column>>,
    levels: Vec<f64>,
    /// Columns outside the basis.
    bench: Vec<Column>,
}

impl Covering {
    /// Column `i` of `singles` covers row `i` alone.
    pub fn new(demand: &[f64], singles: Vec<Column>) -> Self {
        let amounts: Vec<_> = singles.iter().map(|column| column.entries[0].1).collect();
        // Demands a hair apart keep the method from cycling.
        let nudge = |row: usize| 1.0 + 1e-7 * (row + 1) as f64;
        Self {
            duals: singles.iter().zip(&amounts).map(|(column, amount)| column.cost / amount).collect(),
            inverse: Inverse::diagonal(amounts.iter().map(|amount| 1.0 / amount)),
            levels: (0..singles.len()).map(|row| demand[row] * nudge(row) / amounts[row]).collect(),
            basis: singles.into_iter().map(Some).collect(),
            bench: Vec::new(),
        }
    }

    pub fn solve_with(&mut self, columns: Vec<Column>) {
        let rows = self.duals.len();
        if self.bench.len() > BENCH_FOR_EACH_ROW * rows {
            // Each step looks at every column, so the least useful go.
            self.bench
                .sort_by_cached_key(|column| Reverse((column.worth(&self.duals) / column.cost).max(0.0).to_bits()));
            self.bench.truncate(BENCH_FOR_EACH_ROW * rows / 2);
        }
        self.bench.extend(columns);
        let mut direction = vec![0.0; rows];
        for _ in 0..10 * rows + 50 {
            let Some((entering, reduced)) = self.entering(&mut direction) else { return };
            let steps = (0..rows).filter(|at| direction[*at] > 1e-7).map(|at| (at, self.levels[at] / direction[at]));
            let Some((leaving, step)) = steps.min_by(|a, b| a.1.total_cmp(&b.1)) else { return };
            self.levels.iter_mut().zip(&direction).for_each(|(level, rate)| *level = (*level - step * rate).max(0.0));
            self.levels[leaving] = step;
            let entering = entering.map(|column| self.bench.swap_remove(column));
            self.bench.extend(std::mem::replace(&mut self.basis[leaving], entering));
            self.inverse.pivot(leaving, &direction, &mut self.duals, reduced);
        }
    }

    /// A column of the bench or a surplus that lowers the cost, with its reduced cost. `direction` is its image.
    fn entering(&self, direction: &mut [f64]) -> Option<(Option<usize>, f64)> {
        let scale = self.duals.iter().copied().fold(0.0, f64::max);
        if let Some(row) = self.duals.iter().position(|dual| *dual < -TOLERANCE * scale) {
            direction.iter_mut().enumerate().for_each(|(at, rate)| *rate = -self.inverse.row(at)[row]);
            return Some((None, self.duals[row]));
        }
        let gains = self.bench.iter().map(|column| column.worth(&self.duals) / column.cost).enumerate();
        let (best, _) = gains.filter(|(_, gain)| *gain > 1.0 + 5e-5).max_by(|a, b| a.1.total_cmp(&b.1))?;
        let column = &self.bench[best];
        direction.iter_mut().enumerate().for_each(|(at, rate)| *rate = column.worth(self.inverse.row(at)));
        Some((Some(best), column.cost - column.worth(&self.duals)))
    }

    /// The columns in use, with their amounts.
    pub fn solution(&self) -> impl Iterator<Item = (&Column, f64)> {
        let used = self.basis.iter().zip(&self.levels).filter(|(_, level)| **level > 1e-5);
        used.filter_map(|(column, level)| Some((column.as_ref()?, *level)))
    }
}

/// Something that a knapsack may hold any fraction of, up to `most`.
#[derive(Debug, Clone, Copy)]
pub struct Article<'s> {
    pub value: f64,
    pub size: &'s [f64],
    pub most: f64,
}

/// The most valuable amounts that fit `room`, and what a unit of each dimension is worth at that point.
pub fn fractional_knapsack(articles: &[Article], room: &[f64]) -> (Vec<f64>, Vec<f64>) {
    let dimensions = room.len();
    let mut inverse = Inverse::diagonal((0..dimensions).map(|_| 1.0));
    let mut amounts = vec![0.0; articles.len()];
    let mut worth = vec![0.0; dimensions];
    let (mut basis, mut levels): (Vec<Option<usize>>, _) = (vec![None; dimensions], room.to_vec());
    let mut direction = vec![0.0; dimensions];
    let scale = articles.iter().map(|article| article.value * article.most).fold(0.0, f64::max);
    for _ in 0..3 * articles.len() + 20 {
        let (entering, reduced) = if let Some(slack) = worth.iter().position(|worth| *worth < -TOLERANCE * scale) {
            (0..dimensions).for_each(|at| direction[at] = inverse.row(at)[slack]);
            (None, -worth[slack])
        } else {
            let Some((best, reduced)) = most_promising(articles, &amounts, &worth, TOLERANCE * scale) else { break };
            (0..dimensions).for_each(|at| direction[at] = dot(inverse.row(at), articles[best].size));
            (Some(best), reduced)
        };
        let sign = reduced.signum();
        let most = |variable: Option<usize>| variable.map_or(f64::INFINITY, |article| articles[article].most);
        let steps = (0..dimensions).filter(|at| direction[*at].abs() > TOLERANCE).map(|at| {
            let rate = sign * direction[at];
            (at, if rate > 0.0 { levels[at] / rate } else { (levels[at] - most(basis[at])) / rate })
        });
        let blocking = steps.min_by(|a, b| a.1.total_cmp(&b.1)).filter(|(_, step)| *step < most(entering));
        let step = blocking.map_or(most(entering), |(_, step)| step.max(0.0));
        if step.is_infinite() {
            break;
        }
        levels.iter_mut().zip(&direction).for_each(|(level, rate)| *level -= sign * step * rate);
        let reached = entering.map_or(0.0, |article| amounts[article]) + sign * step;
        entering.into_iter().for_each(|article| amounts[article] = reached);
        if let Some((leaving, _)) = blocking {
            if let Some(article) = basis[leaving] {
                amounts[article] = if sign * direction[leaving] > 0.0 { 0.0 } else { articles[article].most };
            }
            (basis[leaving], levels[leaving]) = (entering, reached);
            inverse.pivot(leaving, &direction, &mut worth, reduced);
        }
    }
    basis
        .iter()
        .zip(&levels)
        .for_each(|(article, level)| article.iter().for_each(|article| amounts[*article] = level.max(0.0)));
    (amounts, worth.into_iter().map(|worth| worth.max(0.0)).collect())
}

/// The article whose move to its other bound would gain most. One in the basis gains nothing.
fn most_promising(articles: &[Article], amounts: &[f64], worth: &[f64], least_gain: f64) -> Option<(usize, f64)> {
    let mut best = None;
    let mut best_gain = least_gain;
    for (index, (article, amount)) in articles.iter().zip(amounts).enumerate() {
        let reduced = article.value - dot(worth, article.size);
        let gain = if *amount > 0.0 { -reduced } else { reduced } * article.most;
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
            let sizes: Vec<Vec<f64>> =
                (0..random.usize(1..12)).map(|_| (0..3).map(|_| random.f64() * 0.3).collect()).collect();
            let articles: Vec<_> = sizes
                .iter()
                .map(|size| Article { value: random.f64(), size, most: f64::from(random.u32(1..8)) })
                .collect();
            let mut reference = Problem::new(OptimizationDirection::Maximize);
            let variables: Vec<_> =
                articles.iter().map(|article| reference.add_var(article.value, (0.0, article.most))).collect();
            for at in 0..3 {
                let row: Vec<_> = variables.iter().zip(&sizes).map(|(variable, size)| (*variable, size[at])).collect();
                reference.add_constraint(row, ComparisonOp::Le, 1.0);
            }
            let (amounts, _) = fractional_knapsack(&articles, &[1.0; 3]);
            let value: f64 = articles.iter().zip(amounts).map(|(article, amount)| article.value * amount).sum();
            assert!((value - reference.solve().unwrap().into_solution().unwrap().objective()).abs() < 1e-6);
        }
    }

    #[test]
    fn the_covering_program_mixes_columns() {
        let single = |row| Column { cost: 1.0, entries: vec![(row, 1.0)], origin: None };
        let pair = |origin, a, b| Column { cost: 2.0, entries: vec![(0, a), (1, b)], origin: Some(origin) };
        let mut program = Covering::new(&[4.0, 5.0], vec![single(0), single(1)]);
        program.solve_with(vec![pair(0, 2.0, 1.0), pair(1, 1.0, 2.0)]);
        let mut amounts: Vec<_> =
            program.solution().map(|(column, amount)| (column.origin, amount.round() as u32)).collect();
        amounts.sort_unstable();
        assert_eq!(amounts, [(Some(0), 1), (Some(1), 2)]);
        assert!((dot(&program.duals, &[4.0, 5.0]) - 6.0).abs() < 1e-6);
    }
}
