//! The cheapest nodes for a handful of pods, by trying every way to split them.

use super::batch::Batch;
use super::fill::{Node, Stock};
use crate::limits::Budget;

pub fn subsets(stock: &Stock) -> usize {
    stock.iter().fold(1, |subsets: usize, (_, count)| subsets.saturating_mul(*count as usize + 1))
}

/// `None` if the pods have more than `most` subsets, each of which costs a look at every kind, or if the budget does
/// not cover the best answer.
pub fn solve(batch: &Batch, stock: &Stock, budget: &Budget, most: usize) -> Option<Vec<Node>> {
    let count = Some(subsets(stock)).filter(|count| *count <= most)?;
    let spelling = Spelling::new(stock);
    // Nodes that no split of their pods beats, each with its subset and that subset's word.
    let mut worthwhile: Vec<(usize, u64, Node)> = Vec::new();
    let mut best: Vec<(f64, usize)> = vec![(0.0, 0); count];
    let mut fit_one_node = vec![true; count];
    let mut contents = Stock::new();
    for subset in 1..count {
        let word = spelling.spell(subset, &mut contents);
        best[subset] = (f64::INFINITY, 0);
        for (index, (part, _, node)) in
            worthwhile.iter().enumerate().filter(|(_, part)| spelling.is_within(part.1, word))
        {
            if node.cost + best[subset - part].0 < best[subset].0 {
                best[subset] = (node.cost + best[subset - part].0, index);
            }
        }
        // If it is too much for one node without its first pod, it is with it.
        let may_fit = spelling.first_pod(subset).is_some_and(|first| fit_one_node[subset - first]);
        let node = may_fit.then(|| Node::holding_all(batch, &contents, budget)).flatten();
        fit_one_node[subset] = node.is_some();
        if let Some(node) = node.filter(|node| node.cost <= best[subset].0) {
            best[subset] = (node.cost, worthwhile.len());
            worthwhile.push((subset, word, node));
        }
    }

    let (mut nodes, mut left, mut budget) = (Vec::new(), count - 1, budget.clone());
    while left > 0 {
        let (part, _, node) = best[left].0.is_finite().then(|| &worthwhile[best[left].1])?;
        budget.exchange(&Vec::new(), &batch.kinds[node.kind].draws).then_some(())?;
        nodes.push(node.clone());
        left -= part;
    }
    Some(nodes)
}

/// A subset is a number with one digit for each item, so taking a part away is a subtraction. Its word has those
/// digits in bit fields, each under a guard bit, so that one subtraction compares them all.
struct Spelling {
    digits: Vec<Digit>,
    guards: u64,
}

struct Digit {
    item: usize,
    base: usize,
    place_value: usize,
    shift: u32,
}

impl Spelling {
    fn new(stock: &Stock) -> Self {
        let mut spelling = Self { digits: Vec::new(), guards: 0 };
        let (mut place_value, mut shift) = (1, 0);
        for &(item, count) in stock {
            spelling.digits.push(Digit { item, base: count as usize + 1, place_value, shift });
            place_value *= count as usize + 1;
            shift += count.ilog2() + 2;
            spelling.guards |= 1 << (shift - 1);
        }
        spelling
    }

    /// Returns the subset's word, and writes its pods to `contents`.
    fn spell(&self, mut subset: usize, contents: &mut Stock) -> u64 {
        let mut word = 0;
        contents.clear();
        for digit in &self.digits {
            let count = subset % digit.base;
            subset /= digit.base;
            word |= (count as u64) << digit.shift;
            contents.extend((count > 0).then_some((digit.item, count as u32)));
        }
        word
    }

    fn is_within(&self, part: u64, all: u64) -> bool {
        ((all | self.guards) - part) & self.guards == self.guards
    }

    /// The subset that holds just one pod of this one's first item.
    fn first_pod(&self, subset: usize) -> Option<usize> {
        self.digits.iter().rev().map(|digit| digit.place_value).find(|place_value| subset.is_multiple_of(*place_value))
    }
}
