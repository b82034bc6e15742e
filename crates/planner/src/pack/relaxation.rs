//! The cheapest way to cover the rows if nodes could be bought in fractions, by column generation.

use itertools::Itertools;

use super::batch::{Batch, Profile};
use super::knapsack::{HAIR, ceiling, make_whole};
use super::rows::Row;
use super::simplex::{Article, Column, Covering, fractional_knapsack};

const MOST_ROUNDS: usize = 60;
/// A mix must be worth this much of its cost to be added.
const LEAST_GAIN: f64 = 1.0005;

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

/// One profile's knapsack, with sizes as shares of its room.
struct Shelf {
    cost: f64,
    room: Vec<f64>,
    rows: Vec<usize>,
    sizes: Vec<f64>,
    most: Vec<f64>,
    whole: Vec<bool>,
    worth: Vec<f64>,
}

impl Shelf {
    fn new(batch: &Batch, profile: &Profile, rows: &[Row], most_of: &dyn Fn(&Row, f64) -> f64) -> Self {
        let kind = batch.kind_of(profile);
        let room = kind.space.room.iter().map(|room| *room as f64).collect_vec();
        let worth = vec![0.0; room.len()];
        let mut shelf = Self { cost: kind.cost, room, rows: vec![], sizes: vec![], most: vec![], whole: vec![], worth };
        for (index, row) in rows.iter().enumerate().filter(|(_, row)| row.bits & profile.takes != 0) {
            let shares =
                row.size.iter().zip(&shelf.room).map(|(size, room)| if *size > 0.0 { size / room } else { 0.0 });
            let fit = (1.0 + HAIR) / shares.clone().fold(HAIR, f64::max);
            if fit >= 1.0 {
                shelf.sizes.extend(shares);
                shelf.rows.push(index);
                shelf.most.push(most_of(row, fit));
                shelf.whole.push(row.whole);
            }
        }
        shelf
    }

    fn articles<'s>(&'s self, duals: &[f64], into: &mut Vec<Article<'s>>) {
        let each = self.rows.iter().zip(self.sizes.chunks_exact(self.room.len())).zip(&self.most);
        into.clear();
        into.extend(each.map(|((row, size), most)| Article { value: duals[*row].max(0.0), size, most: *most }));
    }

    /// A mix that is worth more than it costs, if one is found.
    fn propose(&mut self, duals: &[f64], full: &[f64]) -> Option<Column> {
        let (mut articles, to_beat) = (Vec::new(), self.cost * LEAST_GAIN);
        self.articles(duals, &mut articles);
        if ceiling(&articles, full, &self.worth) <= to_beat {
            return None;
        }
        let (amounts, worth) = fractional_knapsack(&articles, full);
        let amounts = (ceiling(&articles, full, &worth) > to_beat)
            .then(|| make_whole(&articles, &self.whole, full, (amounts, &worth), to_beat));
        self.worth = worth;
        let entries = self.rows.iter().copied().zip(amounts?).filter(|(_, amount)| *amount > 1e-6).collect();
        Some(Column { cost: self.cost, entries }).filter(|column| column.worth(duals) > to_beat)
    }
}

/// `most_of` says how many of a row one node may take, given how many fit.
pub fn relax(
    batch: &Batch,
    rows: &[Row],
    usable: &dyn Fn(&Profile) -> bool,
    most_of: &dyn Fn(&Row, f64) -> f64,
) -> Relaxation {
    let shelf = |profile| Shelf::new(batch, profile, if usable(profile) { rows } else { &[] }, most_of);
    let mut shelves = batch.profiles.iter().map(shelf).collect_vec();
    let (mut profile_of, singles) = singles(rows, &shelves);
    let mut program = Covering::new(&rows.iter().map(|row| row.demand).collect_vec(), singles);
    let full = vec![1.0; batch.dimensions];
    for _ in 0..MOST_ROUNDS {
        let known = program.columns.len();
        for (profile, shelf) in shelves.iter_mut().enumerate() {
            if let Some(column) = shelf.propose(&program.duals, &full) {
                program.columns.push(column);
                profile_of.push(Some(profile));
            }
        }
        if program.columns.len() == known {
            break;
        }
        program.solve();
    }

    let mix = |(column, nodes): (usize, f64)| {
        Some(Mix { profile: profile_of[column]?, amounts: program.columns[column].entries.clone(), nodes })
    };
    let (mut articles, mut worths, mut ceilings) = (Vec::new(), Vec::new(), Vec::new());
    for shelf in &shelves {
        shelf.articles(&program.duals, &mut articles);
        let (_, worth) = fractional_knapsack(&articles, &full);
        ceilings.push(ceiling(&articles, &full, &worth));
        worths.push(worth.iter().zip(&shelf.room).map(|(worth, room)| worth / room.max(1.0)).collect());
    }
    Relaxation {
        duals: program.duals.iter().map(|dual| dual.max(0.0)).collect(),
        mixes: program.solution().filter_map(mix).collect(),
        worth: worths,
        ceilings,
    }
}

/// For each row, the best node full of nothing else. An average pod may fit no profile, though each real one does.
fn singles(rows: &[Row], shelves: &[Shelf]) -> (Vec<Option<usize>>, Vec<Column>) {
    let alone = |(index, row): (usize, &Row)| (None, Column { cost: row.solo * 4.0, entries: vec![(index, 1.0)] });
    let mut best = rows.iter().enumerate().map(alone).collect_vec();
    for (profile, shelf) in shelves.iter().enumerate() {
        for (&row, &most) in shelf.rows.iter().zip(&shelf.most) {
            let (_, known) = &best[row];
            if shelf.cost / most < known.cost / known.entries[0].1 {
                best[row] = (Some(profile), Column { cost: shelf.cost, entries: vec![(row, most)] });
            }
        }
    }
    best.into_iter().unzip()
}
