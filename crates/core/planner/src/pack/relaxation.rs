//! The cheapest way to cover the rows if nodes could be bought in fractions, by column generation.

use itertools::Itertools;

use super::batch::{Batch, Profile};
use super::knapsack::{HAIR, ceiling, make_whole};
use super::rows::Row;
use super::simplex::{Article, Column, Covering, dot, fractional_knapsack};

const MOST_ROUNDS: usize = 80;
/// Mixes are sought this far from the best safe prices towards the program's own, which swing wildly.
const STRIDE: f64 = 0.6;
/// The profiles that propose several mixes in a round, and how many each.
const LEADING_PROFILES: usize = 4;
const MIXES_OF_A_LEADER: usize = 8;
/// A profile whose best mix is worth less than this much of its cost sits the next rounds out.
const CONTENDER: f64 = 0.97;
const ROUNDS_BETWEEN_SWEEPS: usize = 4;

/// Nodes of one profile, each with these amounts of the rows.
pub struct Mix {
    pub profile: usize,
    pub amounts: Vec<(usize, f64)>,
    pub nodes: f64,
}

pub struct Relaxation {
    /// The price of a row's average pod.
    pub duals: Vec<f64>,
    pub mixes: Vec<Mix>,
    /// By profile: what a unit of each dimension is worth there.
    pub worth: Vec<Vec<f64>>,
    /// By profile: no filling is worth more.
    pub ceilings: Vec<f64>,
}

/// How many of a row one node of a profile may take, given how many of its average pod fit.
pub type MostOf<'m> = &'m dyn Fn(&Profile, &Row, f64) -> f64;

/// One profile's knapsack, with sizes as shares of its room.
struct Shelf {
    profile: usize,
    cost: f64,
    room: Vec<f64>,
    rows: Vec<usize>,
    sizes: Vec<f64>,
    most: Vec<f64>,
    whole: Vec<bool>,
    worth: Vec<f64>,
    /// What its best mix was worth at most when last asked, for its cost.
    promise: f64,
}

impl Shelf {
    fn new(batch: &Batch, profile: usize, rows: &[Row], most_of: MostOf) -> Self {
        let found = &batch.profiles[profile];
        let kind = batch.kind_of(&batch.profiles[profile]);
        let room = kind.space.room.iter().map(|room| *room as f64).collect_vec();
        let mut taken = Vec::new();
        let mut sizes = Vec::new();
        let mut most = Vec::new();
        for (index, row) in rows.iter().enumerate().filter(|(_, row)| row.bits & found.takes != 0) {
            let shares = row.size.iter().zip(&room).map(|(size, room)| if *size > 0.0 { size / room } else { 0.0 });
            let allowed = most_of(found, row, (1.0 + HAIR) / shares.clone().fold(HAIR, f64::max));
            if allowed > 0.0 {
                sizes.extend(shares);
                taken.push(index);
                most.push(allowed);
            }
        }
        let whole = taken.iter().map(|row| rows[*row].whole).collect();
        let worth = vec![0.0; room.len()];
        Self { profile, cost: kind.cost, room, rows: taken, sizes, most, whole, worth, promise: f64::INFINITY }
    }

    fn articles(&self, prices: &[f64]) -> Vec<Article<'_>> {
        let each = self.rows.iter().zip(self.sizes.chunks_exact(self.room.len())).zip(&self.most);
        each.map(|((row, size), most)| Article { value: prices[*row], size, most: *most }).collect()
    }

    /// Updates the worth of its dimensions and its promise. Stale worths will do if they prove it no better than `enough`.
    fn appraise(&mut self, prices: &[f64], full: &[f64], enough: f64) {
        let articles = self.articles(prices);
        let stale = ceiling(&articles, full, &self.worth) / self.cost;
        if stale < enough {
            self.promise = stale;
        } else {
            let (_, worth) = fractional_knapsack(&articles, full);
            self.promise = ceiling(&articles, full, &worth) / self.cost;
            self.worth = worth;
        }
    }

    /// Mixes that are worth more than they cost, best first. Each does without the main row of the one before.
    fn propose(&self, prices: &[f64], full: &[f64], wanted: usize) -> Vec<Column> {
        let mut articles = self.articles(prices);
        let mut columns = Vec::new();
        let to_beat = self.cost * (1.0 + 1e-4);
        while columns.len() < wanted {
            let (amounts, worth) = fractional_knapsack(&articles, full);
            if ceiling(&articles, full, &worth) <= to_beat {
                break;
            }
            let amounts = make_whole(&articles, &self.whole, full, (amounts, &worth), to_beat);
            let main = articles
                .iter()
                .zip(&amounts)
                .map(|(article, amount)| article.value * amount)
                .position_max_by(f64::total_cmp);
            let entries = self.rows.iter().copied().zip(amounts).filter(|(_, amount)| *amount > 1e-6).collect();
            let column = Column { cost: self.cost, entries, origin: Some(self.profile) };
            let Some(main) = main.filter(|_| column.worth(prices) > to_beat) else { break };
            articles[main].most = 0.0;
            columns.push(column);
        }
        columns
    }
}

/// Stops once the mixes are known to cost at most `tolerance` more than the best, as a share.
pub fn relax(batch: &Batch, rows: &[Row], most_of: MostOf, tolerance: f64) -> Relaxation {
    let mut shelves = (0..batch.profiles.len()).map(|profile| Shelf::new(batch, profile, rows, most_of)).collect_vec();
    let demand = rows.iter().map(|row| row.demand).collect_vec();
    let mut program = Covering::new(&demand, singles(rows, &shelves));
    let full = vec![1.0; batch.dimensions];
    // No mix that was found is worth more than it costs at these prices.
    let mut safe = vec![0.0; rows.len()];
    for round in 0..MOST_ROUNDS {
        let stride = if round == 0 { 1.0 } else { STRIDE };
        let prices =
            safe.iter().zip(&program.duals).map(|(safe, own)| safe + stride * (own.max(0.0) - safe)).collect_vec();
        let gap = 1.0 - dot(&safe, &demand) / dot(&program.duals, &demand);
        let sweep = round % ROUNDS_BETWEEN_SWEEPS == 0 || gap < 3.0 * tolerance;
        let contender = CONTENDER * shelves.iter().map(|shelf| shelf.promise).fold(0.0, f64::max).min(1.0);
        for shelf in shelves.iter_mut().filter(|shelf| sweep || shelf.promise >= contender) {
            shelf.appraise(&prices, &full, 1.0);
        }
        let columns = proposals(&shelves, &prices, &full);
        let excess = columns.iter().map(|column| column.worth(&prices) / column.cost).fold(1.0, f64::max);
        // A profile that sat the last rounds out may show that the safe prices were not.
        let overshoot = columns.iter().map(|column| column.worth(&safe) / column.cost).fold(1.0, f64::max);
        safe.iter_mut().for_each(|price| *price /= overshoot);
        if dot(&prices, &demand) / excess > dot(&safe, &demand) {
            safe = prices.iter().map(|price| price / excess).collect();
        }
        program.solve_with(columns);
        if sweep
            && overshoot < 1.0 + tolerance
            && dot(&safe, &demand) >= (1.0 - tolerance) * dot(&program.duals, &demand)
        {
            break;
        }
    }

    shelves.iter_mut().for_each(|shelf| shelf.appraise(&safe, &full, 0.0));
    let mix =
        |(column, nodes): (&Column, f64)| Some(Mix { profile: column.origin?, amounts: column.entries.clone(), nodes });
    let unit_worth =
        |shelf: &Shelf| shelf.worth.iter().zip(&shelf.room).map(|(worth, room)| worth / room.max(1.0)).collect();
    Relaxation {
        duals: safe,
        mixes: program.solution().filter_map(mix).collect(),
        worth: shelves.iter().map(unit_worth).collect(),
        ceilings: shelves.iter().map(|shelf| shelf.promise * shelf.cost).collect(),
    }
}

/// Several mixes from the most promising profiles, and one from each other that may still beat them.
fn proposals(shelves: &[Shelf], prices: &[f64], full: &[f64]) -> Vec<Column> {
    let promising =
        shelves.iter().filter(|shelf| shelf.promise > 1.0).sorted_by(|a, b| b.promise.total_cmp(&a.promise));
    let mut columns = Vec::new();
    let mut leaders = 0;
    let mut best = 1.0;
    for shelf in promising {
        if leaders >= LEADING_PROFILES && shelf.promise <= best {
            break;
        }
        let proposed = shelf.propose(prices, full, if leaders < LEADING_PROFILES { MIXES_OF_A_LEADER } else { 1 });
        leaders += usize::from(!proposed.is_empty());
        best = proposed.iter().map(|column| column.worth(prices) / column.cost).fold(best, f64::max);
        columns.extend(proposed);
    }
    columns
}

/// For each row, the best node full of nothing else. An average pod may fit no profile, though each real one does.
fn singles(rows: &[Row], shelves: &[Shelf]) -> Vec<Column> {
    let alone =
        |(index, row): (usize, &Row)| Column { cost: row.solo * 4.0, entries: vec![(index, 1.0)], origin: None };
    let mut best = rows.iter().enumerate().map(alone).collect_vec();
    for shelf in shelves {
        for (&row, &most) in shelf.rows.iter().zip(&shelf.most) {
            if shelf.cost / most < best[row].cost / best[row].entries[0].1 {
                best[row] = Column { cost: shelf.cost, entries: vec![(row, most)], origin: Some(shelf.profile) };
            }
        }
    }
    best
}
