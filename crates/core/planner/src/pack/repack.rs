//! Local search: takes a few nodes apart, mostly wasteful ones, and keeps the new packing of their
//! pods if it costs no more.

use fastrand::Rng;
use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::batch::PackingBatch;
use super::fill::{ItemCounts, PackedBin};
use super::greedy::GreedyPacker;
use super::prices::DualPrices;
use crate::limits::RemainingLimits;

/// The effort, in items looked at, for a packing that costs 1% more than the linear program. It
/// grows with the cube of that gap.
const WORK_AT_ONE_PERCENT: f64 = 50_000.0;
const MOST_WORK: f64 = 1_000_000.0;
/// The search gives up after this many tries in a row for each node have saved nothing.
const TRIES_FOR_EACH_NODE: usize = 10;
/// More pods can be split in many more ways, so from this many on the search allows a failed try
/// for each pod.
const PODS_WORTH_A_TRY_EACH: usize = 500;
const EXACT_SUBSETS: usize = 256;
const MOST_NODES_AT_ONCE: usize = 7;
/// How far a try may stray from the greedy choice. Each try draws one of these.
const NOISE_LEVELS: [f64; 3] = [0.01, 0.05, 0.2];

pub fn repack(
    batch: &PackingBatch,
    prices: &DualPrices,
    nodes: Vec<PackedBin>,
    remaining_limits: &mut RemainingLimits,
) -> Vec<PackedBin> {
    let with_waste = |node: PackedBin| ((node.cost - prices.value(&node.contents)).max(0.0), node);
    let value: f64 = nodes.iter().map(|node| prices.value(&node.contents)).sum();
    let mut cost: f64 = nodes.iter().map(|node| node.cost).sum();
    let packed = nodes.iter().flat_map(|node| &node.contents);
    let pods: usize = packed.map(|(_, count)| *count as usize).sum();
    let patience = (TRIES_FOR_EACH_NODE * nodes.len())
        .max(pods * pods.min(PODS_WORTH_A_TRY_EACH) / PODS_WORTH_A_TRY_EACH);
    let mut nodes = nodes.into_iter().map(with_waste).collect_vec();
    // The seed is fixed so that the same input gives the same plan.
    let mut random = Rng::with_seed(0);
    let mut work = 0;
    let mut failures = 0;
    // This caches the optimal cost of each set of pods that was solved exactly, because among few
    // nodes the same ones are picked again and again.
    let mut optima: FxHashMap<ItemCounts, f64> = FxHashMap::default();
    while (work as f64) < allowance(cost / value - 1.0) && failures < patience {
        let count = random.usize(1..=MOST_NODES_AT_ONCE.min(nodes.len()));
        let picked = pick(&nodes, count, &mut random);
        let old = picked
            .iter()
            .map(|position| &nodes[*position].1)
            .collect_vec();
        let unpacked = pooled(&old);
        let old_cost = old.iter().map(|node| node.cost).sum::<f64>();
        if optima
            .get(&unpacked)
            .is_some_and(|least| old_cost - least < 1e-12)
        {
            failures += 1;
            continue;
        }
        let mut freed = remaining_limits.clone();
        old.iter()
            .for_each(|node| freed.refund(&batch.bin_types[node.bin_type].limit_usage));
        let mut packer = GreedyPacker::new(batch, unpacked.clone(), freed);
        if packer.finish_exactly(EXACT_SUBSETS) {
            optima.insert(unpacked, packer.nodes.iter().map(|node| node.cost).sum());
        } else {
            let noise = NOISE_LEVELS[random.usize(..NOISE_LEVELS.len())];
            packer.buy_greedily(prices, &[], 0.0, &mut || 1.0 + noise * random.f64());
            packer.take_shortcut();
        }
        work += packer.work + nodes.len() / 8;
        let saving = old_cost - packer.nodes.iter().map(|node| node.cost).sum::<f64>();
        failures = if packer.unpacked.is_empty() && saving > 1e-12 {
            0
        } else {
            failures + 1
        };
        // A packing of equal cost is kept too, because it gives the next tries something new to
        // work on.
        if packer.unpacked.is_empty() && saving > -1e-12 {
            for position in picked.into_iter().sorted_unstable().rev() {
                nodes.swap_remove(position);
            }
            nodes.extend(packer.nodes.into_iter().map(with_waste));
            *remaining_limits = packer.remaining_limits;
            cost -= saving;
        }
    }
    nodes.into_iter().map(|(_, node)| node).collect()
}

fn allowance(gap: f64) -> f64 {
    if gap > 0.0 {
        (WORK_AT_ONE_PERCENT * (100.0 * gap).powi(3)).min(MOST_WORK)
    } else {
        0.0
    }
}

/// Picks up to `count` distinct nodes. The last of several is drawn uniformly, and the others in
/// proportion to their waste.
fn pick(nodes: &[(f64, PackedBin)], count: usize, random: &mut Rng) -> Vec<usize> {
    let total: f64 = nodes.iter().map(|(waste, _)| waste).sum();
    let mut picked = Vec::new();
    for turn in 0..count {
        let mut mark = random.f64() * total;
        let by_waste = nodes.iter().position(|(waste, _)| {
            mark -= waste;
            mark < 0.0
        });
        let by_waste = by_waste
            .filter(|position| !picked.contains(position) && (turn == 0 || turn + 1 < count));
        picked.push(by_waste.unwrap_or_else(|| random.usize(..nodes.len())));
    }
    picked.into_iter().unique().collect()
}

fn pooled(nodes: &[&PackedBin]) -> ItemCounts {
    let all = nodes
        .iter()
        .map(|node| node.contents.iter().copied())
        .kmerge();
    all.coalesce(|a, b| {
        if a.0 == b.0 {
            Ok((a.0, a.1 + b.1))
        } else {
            Err((a, b))
        }
    })
    .collect()
}
