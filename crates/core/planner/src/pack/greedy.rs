//! Opens nodes until no pod is left: first whole nodes of the linear program's patterns, then
//! greedily the node whose pods are worth most for its cost.
//!
//! A [`Pattern`] is one way to fill a node. What a pod is worth is its dual price, from
//! [`DualPrices`].

use std::collections::BinaryHeap;

use itertools::Itertools;

use super::batch::{BinType, PackingBatch};
use super::column_generation::Pattern;
use super::exact;
use super::fill::{ItemCounts, PackedBin, fill, remove};
use super::prices::DualPrices;
use crate::limits::RemainingLimits;

/// A pattern is bought only while the real pods that fill it are worth this share of its cost.
const GOOD_ENOUGH: f64 = 0.98;
/// Prices go stale as pods are packed, so they are computed again when this share of the value is
/// left.
const REPRICE_AT: f64 = 0.65;
const PRICE_TOLERANCE: f64 = 0.001;
const ROUGHEST: f64 = 0.02;
/// With less than this share of the pods' cost left, fresh prices cannot save enough to matter.
const LAST_PRICING: f64 = 0.03;
/// The remaining pods are packed exactly once they have at most this many subsets. That is any
/// eleven pods, or more if some are alike.
const EXACT_SUBSETS: usize = 2048;
const BIN_TYPES_TRIED: usize = 18;

/// Packs a batch. Returns the nodes and the prices to repack them by, which are `None` if repacking
/// cannot help.
pub fn build(
    batch: &PackingBatch,
    remaining_limits: &mut RemainingLimits,
) -> (Vec<PackedBin>, Option<DualPrices>) {
    let unpacked = batch
        .items
        .iter()
        .map(|item| item.pod_group.count)
        .enumerate()
        .collect();
    let mut packer = GreedyPacker::new(batch, unpacked, remaining_limits.clone());
    let whole = packer.cost_share();
    let mut first_prices = None;
    while !packer.unpacked.is_empty() && !packer.finish_exactly(EXACT_SUBSETS) {
        // An error in the prices matters in proportion to what is left, so the end of a large plan
        // is priced roughly.
        let share = packer.cost_share() / whole;
        let prices = DualPrices::new(
            batch,
            &packer.unpacked,
            &packer.remaining_limits,
            (PRICE_TOLERANCE / share).min(ROUGHEST),
        );
        let leave = if share < LAST_PRICING {
            0.0
        } else {
            prices.value(&packer.unpacked) * REPRICE_AT
        };
        let before = packer.nodes.len();
        packer.buy_patterns(&prices);
        packer.buy_greedily(&prices, &prices.patterns, leave, &mut || 1.0);
        first_prices = first_prices.or(Some(prices));
        if packer.nodes.len() == before {
            break;
        }
    }
    packer.take_shortcut();
    *remaining_limits = packer.remaining_limits;
    (packer.nodes, first_prices)
}

/// A packing in progress.
pub struct GreedyPacker<'b, 'p> {
    batch: &'b PackingBatch<'p>,
    pub unpacked: ItemCounts,
    pub remaining_limits: RemainingLimits,
    pub nodes: Vec<PackedBin>,
    spent: f64,
    /// The cheapest way seen so far to end early: its total cost, how many nodes to keep, and one
    /// node for all other pods.
    shortcut: Option<(f64, usize, PackedBin)>,
    /// The number of items looked at, which measures effort.
    pub work: usize,
}

impl<'b, 'p> GreedyPacker<'b, 'p> {
    pub fn new(
        batch: &'b PackingBatch<'p>,
        unpacked: ItemCounts,
        remaining_limits: RemainingLimits,
    ) -> Self {
        Self {
            batch,
            unpacked,
            remaining_limits,
            nodes: Vec::new(),
            spent: 0.0,
            shortcut: None,
            work: 0,
        }
    }

    fn cost_share(&self) -> f64 {
        self.unpacked
            .iter()
            .map(|(item, count)| self.batch.items[*item].cost_share * f64::from(*count))
            .sum()
    }

    fn open(&mut self, node: PackedBin) {
        if let Some(last) =
            PackedBin::holding_all(self.batch, &self.unpacked, &self.remaining_limits)
            && self
                .shortcut
                .as_ref()
                .is_none_or(|(total, ..)| self.spent + last.cost < *total)
        {
            self.shortcut = Some((self.spent + last.cost, self.nodes.len(), last));
        }
        remove(&mut self.unpacked, &node.contents);
        self.remaining_limits
            .spend(&self.batch.bin_types[node.bin_type].limit_usage);
        self.spent += node.cost;
        self.nodes.push(node);
    }

    /// Replaces the last nodes by a single one if that is cheaper or packs more. Greedy choices get
    /// ever smaller towards the end, so it often is.
    pub fn take_shortcut(&mut self) {
        let Some((total, keep, last)) = self.shortcut.take() else {
            return;
        };
        if total < self.spent || !self.unpacked.is_empty() {
            self.nodes.drain(keep..).for_each(|node| {
                self.remaining_limits
                    .refund(&self.batch.bin_types[node.bin_type].limit_usage)
            });
            self.remaining_limits
                .spend(&self.batch.bin_types[last.bin_type].limit_usage);
            self.nodes.push(last);
            self.unpacked.clear();
        }
    }

    /// Packs all remaining pods optimally if they are few enough, and returns whether it did.
    pub fn finish_exactly(&mut self, most_subsets: usize) -> bool {
        let Some(nodes) = exact::solve(
            self.batch,
            &self.unpacked,
            &self.remaining_limits,
            most_subsets,
        ) else {
            return false;
        };
        self.work += 20 * exact::subsets(&self.unpacked);
        nodes.into_iter().for_each(|node| self.open(node));
        true
    }

    /// Fills a node of one bin type. Returns it with the ratio of its pods' value to its cost.
    fn fill(
        &mut self,
        prices: &DualPrices,
        bin_type: usize,
        pattern: Option<&Pattern>,
    ) -> Option<(f64, PackedBin)> {
        if !self
            .remaining_limits
            .affords(&self.batch.bin_types[bin_type].limit_usage)
        {
            return None;
        }
        self.work += self.unpacked.len() + 10;
        let node = fill(
            self.batch,
            prices,
            &self.unpacked,
            bin_type,
            pattern,
            &self.remaining_limits,
        )?;
        Some((prices.value(&node.contents) / node.cost, node))
    }

    /// Fills a node by a pattern. The bin types of its profile differ by zone, and the one with the
    /// most value waiting for it is tried first.
    fn fill_pattern(&mut self, prices: &DualPrices, pattern: &Pattern) -> Option<(f64, PackedBin)> {
        let batch = self.batch;
        let waiting = self.value_by_mask(prices);
        let need =
            |bin_type: &usize| value_for(&waiting, batch.bin_types[*bin_type].feasible_masks);
        let bin_types = batch.profiles[pattern.profile]
            .bin_types
            .iter()
            .copied()
            .sorted_by(|a, b| need(b).total_cmp(&need(a)));
        let mut best: Option<(f64, PackedBin)> = None;
        for bin_type in bin_types {
            best = best
                .into_iter()
                .chain(self.fill(prices, bin_type, Some(pattern)))
                .max_by(|a, b| a.0.total_cmp(&b.0));
            if best.as_ref().is_some_and(|(ratio, _)| *ratio > 0.995) {
                break;
            }
        }
        best
    }

    fn buy_patterns(&mut self, prices: &DualPrices) {
        for pattern in &prices.patterns {
            let exact = pattern
                .amounts
                .iter()
                .all(|(row, _)| prices.rows[*row].whole);
            // A pattern with fractional rows gets worse as its largest pods are used up, so some of
            // its nodes wait for fresh prices.
            let nodes = if exact || pattern.nodes < 3.0 {
                pattern.nodes + 1e-3
            } else {
                pattern.nodes * 0.7
            };
            for _ in 0..nodes as usize {
                match self.fill_pattern(prices, pattern) {
                    Some((ratio, node)) if ratio >= GOOD_ENOUGH => self.open(node),
                    _ => break,
                }
            }
        }
    }

    fn value_by_mask(&self, prices: &DualPrices) -> [f64; 64] {
        let mut values = [0.0; 64];
        for &(item, count) in &self.unpacked {
            values[self.batch.items[item].bit.trailing_zeros() as usize] +=
                prices.of_pod[item] * f64::from(count);
        }
        values
    }

    /// Keeps opening the node that is worth most for its cost, until the remaining pods are worth
    /// at most `leave`. `noise` gives each bin type a factor, so that another try makes other
    /// choices.
    pub fn buy_greedily(
        &mut self,
        prices: &DualPrices,
        patterns: &[Pattern],
        leave: f64,
        noise: &mut dyn FnMut() -> f64,
    ) {
        let batch = self.batch;
        // The best filling of a bin type only gets worse as pods are packed, so its last ratio of
        // value to cost is an upper bound.
        let mut ratio_bounds = batch
            .bin_types
            .iter()
            .map(|bin_type| prices.ceilings[bin_type.profile] / bin_type.cost + 1e-3)
            .collect_vec();
        let mut patterns = patterns
            .iter()
            .map(|pattern| (f64::INFINITY, pattern))
            .collect_vec();
        while !self.unpacked.is_empty() && prices.value(&self.unpacked) > leave {
            let mut best: Option<(f64, PackedBin)> = None;
            for (ratio_bound, pattern) in patterns
                .iter_mut()
                .filter(|(ratio_bound, _)| *ratio_bound >= GOOD_ENOUGH)
            {
                let filled = self.fill_pattern(prices, pattern);
                *ratio_bound = filled.as_ref().map_or(0.0, |(ratio, _)| *ratio);
                best = best
                    .into_iter()
                    .chain(filled)
                    .max_by(|a, b| a.0.total_cmp(&b.0));
                if *ratio_bound > 0.995 {
                    break;
                }
            }
            let waiting = self.value_by_mask(prices);
            let rank = |(index, bin_type): (usize, &BinType)| {
                let factor = noise();
                let ratio_bound = ratio_bounds[index]
                    .min(value_for(&waiting, bin_type.feasible_masks) / bin_type.cost)
                    * factor;
                (ratio_bound.to_bits(), factor.to_bits(), index)
            };
            let mut ranked: BinaryHeap<_> = batch.bin_types.iter().enumerate().map(rank).collect();
            let mut tried = 0;
            while let Some((ratio_bound, factor, bin_type)) = ranked.pop() {
                let ratio_bound = f64::from_bits(ratio_bound);
                let factor = f64::from_bits(factor);
                if ratio_bound == 0.0
                    || best.as_ref().is_some_and(|(ratio, _)| {
                        *ratio >= ratio_bound - 2e-3 || tried >= BIN_TYPES_TRIED
                    })
                {
                    break;
                }
                let filled = self.fill(prices, bin_type, None);
                ratio_bounds[bin_type] = filled.as_ref().map_or(0.0, |(ratio, _)| *ratio);
                tried += usize::from(filled.is_some());
                let filled = filled.map(|(ratio, node)| (ratio * factor, node));
                best = filled
                    .into_iter()
                    .chain(best)
                    .max_by(|a, b| a.0.total_cmp(&b.0));
            }
            let Some((_, node)) = best else { return };
            self.open(node);
        }
    }
}

fn value_for(by_mask: &[f64; 64], mut feasible_masks: u64) -> f64 {
    let mut value = 0.0;
    while feasible_masks != 0 {
        value += by_mask[feasible_masks.trailing_zeros() as usize];
        feasible_masks &= feasible_masks - 1;
    }
    value
}
