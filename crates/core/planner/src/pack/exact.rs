//! The cheapest nodes for a handful of pods, by trying every way to split them.

use super::batch::Batch;
use super::fill::{Node, Stock};
use crate::limits::RemainingLimits;

pub fn subsets(stock: &Stock) -> usize {
    stock.iter().fold(1, |subsets: usize, (_, count)| subsets.saturating_mul(*count as usize + 1))
}

/// `None` if the pods have more than `most` subsets, each of which costs a look at every kind, or if the budget does
/// not cover the best answer.
pub fn solve(batch: &Batch, stock: &Stock, budget: &RemainingLimits, most: usize) -> Option<Vec<Node>> {
    let count = Some(subsets(stock)).filter(|count| *count <= most)?;
    let spelling = Spelling::new(stock);
    // Nodes that no split of their pods beats, each with its subset.
    let mut worthwhile: Vec<(usize, Node)> = Vec::new();
    // Some node must hold a subset's first item, so only the parts that begin with that item are tried.
    let mut parts: Vec<Vec<Part>> = vec![Vec::new(); stock.len()];
    let mut best: Vec<(f64, usize)> = vec![(0.0, 0); count];
    // No kind before this one holds the subset, nor therefore any larger one.
    let mut first_kind = vec![0; count];
    let mut contents = Stock::new();
    let mut load = batch.load(&[]);
    for subset in 1..count {
        let (word, first) = spelling.spell(subset, &mut contents);
        let splits = parts[first].iter().filter(|part| spelling.is_within(part.word, word));
        let splits = splits.map(|part| (part.cost + best[subset - part.subset].0, part.node));
        best[subset] = splits.fold((f64::INFINITY, 0), |least, split| if split.0 < least.0 { split } else { least });

        load.set(batch.lots(&contents));
        let from = first_kind[subset - spelling.digits[first].place_value];
        first_kind[subset] = batch.first_holding(from, &contents, &load, best[subset].0);
        let found = batch.cheapest_from(first_kind[subset], &contents, &load, budget, best[subset].0);
        if let Some((kind, cost)) = found.filter(|_| batch.may_share(&contents)) {
            best[subset] = (cost, worthwhile.len());
            parts[first].push(Part { subset, word, cost, node: worthwhile.len() });
            worthwhile.push((subset, Node { kind, contents: contents.clone(), cost }));
        }
    }

    let mut nodes = Vec::new();
    let mut left = count - 1;
    let mut budget = budget.clone();
    while left > 0 {
        let (part, node) = best[left].0.is_finite().then(|| &worthwhile[best[left].1])?;
        budget.exchange(&Vec::new(), &batch.kinds[node.kind].draws).then_some(())?;
        nodes.push(node.clone());
        left -= part;
    }
    Some(nodes)
}

#[derive(Clone)]
struct Part {
    subset: usize,
    word: u64,
    cost: f64,
    node: usize,
}

/// A subset is a number with one digit for each item, so taking a part away is a subtraction. Its word has those
/// digits in bit fields, each under a guard bit, so that one subtraction compares them all.
struct Spelling {
    digits: Vec<Digit>,
    guards: u64,
}

struct Digit {
    item: usize,
    base: u32,
    place_value: usize,
    shift: u32,
}

impl Spelling {
    fn new(stock: &Stock) -> Self {
        let mut spelling = Self { digits: Vec::new(), guards: 0 };
        let mut place_value = 1;
        let mut shift = 0;
        for &(item, count) in stock {
            spelling.digits.push(Digit { item, base: count + 1, place_value, shift });
            place_value *= count as usize + 1;
            shift += count.ilog2() + 2;
            spelling.guards |= 1 << (shift - 1);
        }
        spelling
    }

    /// Returns the subset's word and the place of its first item, and writes its pods to `contents`.
    fn spell(&self, subset: usize, contents: &mut Stock) -> (u64, usize) {
        let mut word = 0;
        let mut rest = subset as u32;
        let mut first = None;
        contents.clear();
        for (place, digit) in self.digits.iter().enumerate() {
            let count = rest % digit.base;
            rest /= digit.base;
            if count > 0 {
                word |= u64::from(count) << digit.shift;
                contents.push((digit.item, count));
                first.get_or_insert(place);
            }
        }
        (word, first.unwrap_or(0))
    }

    fn is_within(&self, part: u64, all: u64) -> bool {
        ((all | self.guards) - part) & self.guards == self.guards
    }
}
