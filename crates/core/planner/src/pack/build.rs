//! Opens nodes until the pods run out: whole nodes of the relaxation's mixes, else the best buy.

use std::collections::BinaryHeap;

use itertools::Itertools;

use super::batch::{Batch, Kind};
use super::exact;
use super::fill::{Node, Stock, fill, remove};
use super::prices::Prices;
use super::relaxation::Mix;
use crate::limits::RemainingLimits;

/// A mix is bought only while its real filling is worth this much of its cost.
const GOOD_ENOUGH: f64 = 0.98;
/// Prices go stale as pods leave. They are worked out again when this share of the value is left.
const REPRICE_AT: f64 = 0.65;
const PRICE_TOLERANCE: f64 = 0.001;
const ROUGHEST: f64 = 0.02;
/// With less than this share left, fresh prices cannot save enough to matter.
const LAST_PRICING: f64 = 0.03;
/// Any eleven pods, or more where some are alike.
const EXACT_SUBSETS: usize = 2048;
const KINDS_TRIED: usize = 18;

/// The nodes, and the prices to repack them by. There are none where repacking cannot help.
pub fn build(batch: &Batch, budget: &mut RemainingLimits) -> (Vec<Node>, Option<Prices>) {
    let stock = batch.items.iter().map(|item| item.order.count).enumerate().collect();
    let mut builder = Builder::new(batch, stock, budget.clone());
    let whole = builder.bulk();
    let mut first_prices = None;
    while !builder.stock.is_empty() && !builder.finish_exactly(EXACT_SUBSETS) {
        // An error matters in proportion to what is left, so the end of a large plan is priced roughly.
        let share = builder.bulk() / whole;
        let prices = Prices::new(batch, &builder.stock, &builder.budget, (PRICE_TOLERANCE / share).min(ROUGHEST));
        let leave = if share < LAST_PRICING { 0.0 } else { prices.value(&builder.stock) * REPRICE_AT };
        let before = builder.nodes.len();
        builder.buy_mixes(&prices);
        builder.buy_greedily(&prices, &prices.mixes, leave, &mut || 1.0);
        first_prices = first_prices.or(Some(prices));
        if builder.nodes.len() == before {
            break;
        }
    }
    builder.settle_for_best();
    *budget = builder.budget;
    (builder.nodes, first_prices)
}

pub struct Builder<'b, 'p> {
    batch: &'b Batch<'p>,
    pub stock: Stock,
    pub budget: RemainingLimits,
    pub nodes: Vec<Node>,
    spent: f64,
    /// The cheapest way seen to end early: its total, how many nodes to keep, and one node for the rest.
    shortcut: Option<(f64, usize, Node)>,
    /// Items looked at, as a measure of effort.
    pub work: usize,
}

impl<'b, 'p> Builder<'b, 'p> {
    pub fn new(batch: &'b Batch<'p>, stock: Stock, budget: RemainingLimits) -> Self {
        Self { batch, stock, budget, nodes: Vec::new(), spent: 0.0, shortcut: None, work: 0 }
    }

    fn bulk(&self) -> f64 {
        self.stock.iter().map(|(item, count)| self.batch.items[*item].bulk * f64::from(*count)).sum()
    }

    fn open(&mut self, node: Node) {
        if let Some(last) = Node::holding_all(self.batch, &self.stock, &self.budget)
            && self.shortcut.as_ref().is_none_or(|(total, ..)| self.spent + last.cost < *total)
        {
            self.shortcut = Some((self.spent + last.cost, self.nodes.len(), last));
        }
        remove(&mut self.stock, &node.contents);
        self.budget.spend(&self.batch.kinds[node.kind].draws);
        self.spent += node.cost;
        self.nodes.push(node);
    }

    /// Best buys get ever smaller towards the end, where one node for all that was left is often cheaper.
    pub fn settle_for_best(&mut self) {
        let Some((total, keep, last)) = self.shortcut.take() else { return };
        if total < self.spent || !self.stock.is_empty() {
            self.nodes.drain(keep..).for_each(|node| self.budget.refund(&self.batch.kinds[node.kind].draws));
            self.budget.spend(&self.batch.kinds[last.kind].draws);
            self.nodes.push(last);
            self.stock.clear();
        }
    }

    pub fn finish_exactly(&mut self, most_subsets: usize) -> bool {
        let Some(nodes) = exact::solve(self.batch, &self.stock, &self.budget, most_subsets) else { return false };
        self.work += 20 * exact::subsets(&self.stock);
        nodes.into_iter().for_each(|node| self.open(node));
        true
    }

    fn fill(&mut self, prices: &Prices, kind: usize, mix: Option<&Mix>) -> Option<(f64, Node)> {
        if !self.budget.affords(&self.batch.kinds[kind].draws) {
            return None;
        }
        self.work += self.stock.len() + 10;
        let node = fill(self.batch, prices, &self.stock, kind, mix, &self.budget)?;
        Some((prices.value(&node.contents) / node.cost, node))
    }

    /// The mix in the zone, among its profile's, that needs a node most.
    fn fill_mix(&mut self, prices: &Prices, mix: &Mix) -> Option<(f64, Node)> {
        let batch = self.batch;
        let waiting = self.value_by_mask(prices);
        let need = |kind: &usize| value_for(&waiting, batch.kinds[*kind].takes);
        let kinds = batch.profiles[mix.profile].kinds.iter().copied().sorted_by(|a, b| need(b).total_cmp(&need(a)));
        let mut best: Option<(f64, Node)> = None;
        for kind in kinds {
            best = best.into_iter().chain(self.fill(prices, kind, Some(mix))).max_by(|a, b| a.0.total_cmp(&b.0));
            if best.as_ref().is_some_and(|(worth, _)| *worth > 0.995) {
                break;
            }
        }
        best
    }

    fn buy_mixes(&mut self, prices: &Prices) {
        for mix in &prices.mixes {
            let exact = mix.amounts.iter().all(|(row, _)| prices.rows[*row].whole);
            // A fluid's mix drifts as its largest pods go, so some of its nodes wait for fresh prices.
            let nodes = if exact || mix.nodes < 3.0 { mix.nodes + 1e-3 } else { mix.nodes * 0.7 };
            for _ in 0..nodes as usize {
                match self.fill_mix(prices, mix) {
                    Some((worth, node)) if worth >= GOOD_ENOUGH => self.open(node),
                    _ => break,
                }
            }
        }
    }

    fn value_by_mask(&self, prices: &Prices) -> [f64; 64] {
        let mut values = [0.0; 64];
        for &(item, count) in &self.stock {
            values[self.batch.items[item].bit.trailing_zeros() as usize] += prices.of_pod[item] * f64::from(count);
        }
        values
    }

    /// Opens the node that is worth most for its cost, again and again, until only `leave` of the value is left.
    /// `whim` gives each kind a factor, so that another try makes other choices.
    pub fn buy_greedily(&mut self, prices: &Prices, mixes: &[Mix], leave: f64, whim: &mut dyn FnMut() -> f64) {
        let batch = self.batch;
        // A kind's best filling only gets worse as pods leave, so what it was last worth bounds what it is.
        let mut hopes = batch.kinds.iter().map(|kind| prices.ceilings[kind.profile] / kind.cost + 1e-3).collect_vec();
        let mut mixes = mixes.iter().map(|mix| (f64::INFINITY, mix)).collect_vec();
        while !self.stock.is_empty() && prices.value(&self.stock) > leave {
            let mut best: Option<(f64, Node)> = None;
            for (hope, mix) in mixes.iter_mut().filter(|(hope, _)| *hope >= GOOD_ENOUGH) {
                let filled = self.fill_mix(prices, mix);
                *hope = filled.as_ref().map_or(0.0, |(worth, _)| *worth);
                best = best.into_iter().chain(filled).max_by(|a, b| a.0.total_cmp(&b.0));
                if *hope > 0.995 {
                    break;
                }
            }
            let waiting = self.value_by_mask(prices);
            let rank = |(index, kind): (usize, &Kind)| {
                let factor = whim();
                let hope = hopes[index].min(value_for(&waiting, kind.takes) / kind.cost) * factor;
                (hope.to_bits(), factor.to_bits(), index)
            };
            let mut ranked: BinaryHeap<_> = batch.kinds.iter().enumerate().map(rank).collect();
            let mut tried = 0;
            while let Some((hope, factor, kind)) = ranked.pop() {
                let hope = f64::from_bits(hope);
                let factor = f64::from_bits(factor);
                if hope == 0.0 || best.as_ref().is_some_and(|(worth, _)| *worth >= hope - 2e-3 || tried >= KINDS_TRIED)
                {
                    break;
                }
                let filled = self.fill(prices, kind, None);
                hopes[kind] = filled.as_ref().map_or(0.0, |(worth, _)| *worth);
                tried += usize::from(filled.is_some());
                let filled = filled.map(|(worth, node)| (worth * factor, node));
                best = filled.into_iter().chain(best).max_by(|a, b| a.0.total_cmp(&b.0));
            }
            let Some((_, node)) = best else { return };
            self.open(node);
        }
    }
}

fn value_for(by_mask: &[f64; 64], mut takes: u64) -> f64 {
    let mut value = 0.0;
    while takes != 0 {
        value += by_mask[takes.trailing_zeros() as usize];
        takes &= takes - 1;
    }
    value
}
