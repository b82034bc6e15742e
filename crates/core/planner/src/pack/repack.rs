//! Takes a few nodes apart, wasteful ones above all, and keeps the new packing of their pods if it is cheaper.

use fastrand::Rng;
use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::batch::Batch;
use super::build::Builder;
use super::fill::{Node, Stock};
use super::prices::Prices;
use crate::limits::RemainingLimits;

/// In items looked at, for a plan that costs 1% more than the relaxation. It grows with the cube of that gap.
const WORK_AT_ONE_PERCENT: f64 = 50_000.0;
const MOST_WORK: f64 = 1_000_000.0;
/// Tries in a row that save nothing, before giving up.
const TRIES_FOR_EACH_NODE: usize = 10;
/// More pods can be split in many more ways. From this many on, there is a try for each.
const PODS_WORTH_A_TRY_EACH: usize = 500;
const EXACT_SUBSETS: usize = 256;
const MOST_NODES_AT_ONCE: usize = 7;
/// How far a try may stray from the best buy.
const WHIMS: [f64; 3] = [0.01, 0.05, 0.2];

pub fn repack(batch: &Batch, prices: &Prices, nodes: Vec<Node>, budget: &mut RemainingLimits) -> Vec<Node> {
    let with_waste = |node: Node| ((node.cost - prices.value(&node.contents)).max(0.0), node);
    let value: f64 = nodes.iter().map(|node| prices.value(&node.contents)).sum();
    let mut cost: f64 = nodes.iter().map(|node| node.cost).sum();
    let pods: usize = batch.items.iter().map(|item| item.order.count as usize).sum();
    let patience =
        (TRIES_FOR_EACH_NODE * nodes.len()).max(pods * pods.min(PODS_WORTH_A_TRY_EACH) / PODS_WORTH_A_TRY_EACH);
    let mut nodes = nodes.into_iter().map(with_waste).collect_vec();
    // A fixed seed: the same input gives the same plan.
    let mut random = Rng::with_seed(0);
    let mut work = 0;
    let mut failures = 0;
    // The least that each of these sets of pods can cost. Among a few nodes the same ones are picked again and again.
    let mut optima: FxHashMap<Stock, f64> = FxHashMap::default();
    while (work as f64) < allowance(cost / value - 1.0) && failures < patience {
        let count = random.usize(1..=MOST_NODES_AT_ONCE.min(nodes.len()));
        let picked = pick(&nodes, count, &mut random);
        let old = picked.iter().map(|place| &nodes[*place].1).collect_vec();
        let stock = pooled(&old);
        let old_cost = old.iter().map(|node| node.cost).sum::<f64>();
        if optima.get(&stock).is_some_and(|least| old_cost - least < 1e-12) {
            failures += 1;
            continue;
        }
        let mut freed = budget.clone();
        old.iter().for_each(|node| freed.refund(&batch.kinds[node.kind].draws));
        let mut builder = Builder::new(batch, stock.clone(), freed);
        if builder.finish_exactly(EXACT_SUBSETS) {
            optima.insert(stock, builder.nodes.iter().map(|node| node.cost).sum());
        } else {
            let whim = WHIMS[random.usize(..WHIMS.len())];
            builder.buy_greedily(prices, &[], 0.0, &mut || 1.0 + whim * random.f64());
            builder.settle_for_best();
        }
        work += builder.work + nodes.len() / 8;
        let saving = old_cost - builder.nodes.iter().map(|node| node.cost).sum::<f64>();
        failures = if builder.stock.is_empty() && saving > 1e-12 { 0 } else { failures + 1 };
        // An equal packing is kept too: it gives the next tries something new to work on.
        if builder.stock.is_empty() && saving > -1e-12 {
            picked.into_iter().sorted_unstable().rev().for_each(|place| drop(nodes.swap_remove(place)));
            nodes.extend(builder.nodes.into_iter().map(with_waste));
            *budget = builder.budget;
            cost -= saving;
        }
    }
    nodes.into_iter().map(|(_, node)| node).collect()
}

fn allowance(gap: f64) -> f64 {
    if gap > 0.0 { (WORK_AT_ONE_PERCENT * (100.0 * gap).powi(3)).min(MOST_WORK) } else { 0.0 }
}

/// Distinct places. The first ones are drawn in proportion to their waste, the last one evenly.
fn pick(nodes: &[(f64, Node)], count: usize, random: &mut Rng) -> Vec<usize> {
    let total: f64 = nodes.iter().map(|(waste, _)| waste).sum();
    let mut picked = Vec::new();
    for turn in 0..count {
        let mut mark = random.f64() * total;
        let by_waste = nodes.iter().position(|(waste, _)| {
            mark -= waste;
            mark < 0.0
        });
        let by_waste = by_waste.filter(|place| !picked.contains(place) && (turn == 0 || turn + 1 < count));
        picked.push(by_waste.unwrap_or_else(|| random.usize(..nodes.len())));
    }
    picked.into_iter().unique().collect()
}

fn pooled(nodes: &[&Node]) -> Stock {
    let all = nodes.iter().map(|node| node.contents.iter().copied()).kmerge();
    all.coalesce(|a, b| if a.0 == b.0 { Ok((a.0, a.1 + b.1)) } else { Err((a, b)) }).collect()
}
