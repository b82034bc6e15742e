//! The cheapest nodes for a handful of pods, by trying every way to split them.

use super::batch::Batch;
use super::fill::{Node, Stock};
use crate::limits::Budget;

/// Each subset of the pods costs a look at every kind.
const MOST_SUBSETS: usize = 300;

pub fn subsets(stock: &Stock) -> usize {
    stock.iter().fold(1, |subsets: usize, (_, count)| subsets.saturating_mul(*count as usize + 1))
}

/// `None` if there are too many pods, or the budget does not cover the best answer.
pub fn solve(batch: &Batch, stock: &Stock, budget: &Budget) -> Option<Vec<Node>> {
    let count = Some(subsets(stock)).filter(|count| *count <= MOST_SUBSETS)?;
    // A subset is a number with one digit for each item, so taking a part away is a subtraction.
    let digits = |mut subset: usize| {
        stock.iter().map(move |(item, count)| {
            let digit = subset % (*count as usize + 1);
            subset /= *count as usize + 1;
            (*item, digit as u32)
        })
    };
    let spelled: Vec<Vec<u32>> = (0..count).map(|subset| digits(subset).map(|(_, digit)| digit).collect()).collect();
    let mut worthwhile: Vec<(usize, Node)> = Vec::new();
    let mut best: Vec<(f64, usize)> = vec![(0.0, 0); count];
    for subset in 1..count {
        let within = |part: usize| spelled[part].iter().zip(&spelled[subset]).all(|(part, all)| part <= all);
        let splits = worthwhile.iter().enumerate().filter(|(_, (part, _))| within(*part));
        let splits = splits.map(|(index, (part, node))| (node.cost + best[subset - part].0, index));
        best[subset] = splits.min_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or((f64::INFINITY, 0));
        let contents: Stock = digits(subset).filter(|(_, digit)| *digit > 0).collect();
        if let Some(node) = Node::holding_all(batch, &contents, budget).filter(|node| node.cost <= best[subset].0) {
            best[subset] = (node.cost, worthwhile.len());
            worthwhile.push((subset, node));
        }
    }

    let (mut nodes, mut left, mut budget) = (Vec::new(), count - 1, budget.clone());
    while left > 0 {
        let (part, node) = best[left].0.is_finite().then(|| &worthwhile[best[left].1])?;
        budget.exchange(&Vec::new(), &batch.kinds[node.kind].draws).then_some(())?;
        nodes.push(node.clone());
        left -= part;
    }
    Some(nodes)
}
