//! Fills one node as valuably as it can, from the pods that are left.

use super::batch::{Batch, Kind};
use super::prices::{Prices, weigh};
use super::relaxation::Mix;
use crate::amounts::{self, Amounts};
use crate::limits::RemainingLimits;
use crate::tally::Tally;

/// A pod belongs on a kind if its price covers this much of the room that it takes there.
const AT_HOME: f64 = 0.97;
/// How much larger a share of one resource than of another may be free before it counts as stranded.
const IMBALANCE: f64 = 1.3;
const STEERED_PASSES: usize = 6;
/// A row is only like its average, so a mix leaves some room to steer with.
const SHARE_OF_MIX: f64 = 0.93;

/// Pods left of each item, in the items' order. Never holds a zero.
pub type Stock = Vec<(usize, u32)>;

#[derive(Debug, Clone)]
pub struct Node {
    pub kind: usize,
    /// In the items' order.
    pub contents: Stock,
    pub cost: f64,
}

impl Node {
    /// On the cheapest kind that holds them. The caller has checked that the pods may share a node.
    pub fn holding(batch: &Batch, contents: Stock, budget: &RemainingLimits) -> Option<Self> {
        let (kind, cost) = batch.cheapest(&contents, budget)?;
        Some(Self { kind, contents, cost })
    }

    /// One node for all of them, if they may share one.
    pub fn holding_all(batch: &Batch, contents: &[(usize, u32)], budget: &RemainingLimits) -> Option<Self> {
        let (kind, cost) = batch.cheapest(contents, budget)?;
        batch.may_share(contents).then(|| Self { kind, contents: contents.to_vec(), cost })
    }
}

struct Candidate<'p> {
    item: usize,
    request: &'p [i64],
    left: u32,
    taken: u32,
    at_home: bool,
}

struct Filler<'f, 'p> {
    batch: &'f Batch<'p>,
    kind: &'f Kind<'p>,
    free: Amounts,
    tally: Tally,
    /// For each dimension that the kind has: its place, the share that one unit is, and the worth of it all.
    gauges: Vec<(usize, f64, f64)>,
}

/// `None` if nothing fits. The node may be of a cheaper kind than was asked for.
pub fn fill(
    batch: &Batch,
    prices: &Prices,
    stock: &Stock,
    kind: usize,
    mix: Option<&Mix>,
    budget: &RemainingLimits,
) -> Option<Node> {
    let kind = &batch.kinds[kind];
    let worth = &prices.worth[kind.profile];
    let mut candidates = Vec::with_capacity(stock.len());
    for &(item, left) in stock {
        let found = &batch.items[item];
        let request = batch.items[item].order.request;
        if found.bit & kind.takes != 0 && amounts::fits(request, &kind.space.room) {
            let at_home = prices.of_pod[item] >= AT_HOME * weigh(worth, request);
            candidates.push(Candidate {
                item,
                request,
                left: left.min(kind.space.pods_within_share(request)),
                taken: 0,
                at_home,
            });
        }
    }
    let gauges = kind.space.room.iter().enumerate().filter(|(_, room)| **room > 0);
    let gauges = gauges.map(|(at, room)| (at, 1.0 / *room as f64, worth[at] * *room as f64)).collect();
    let mut filler = Filler { batch, kind, free: kind.space.room.clone(), tally: Tally::default(), gauges };
    if let Some(mix) = mix {
        filler.follow(mix, prices, &mut candidates);
    }
    for only_at_home in [true, false] {
        for _ in 0..STEERED_PASSES {
            if !filler.steer(&mut candidates, only_at_home) {
                break;
            }
        }
    }
    for only_at_home in [true, false] {
        for candidate in candidates.iter_mut().filter(|candidate| candidate.at_home == only_at_home) {
            filler.take(candidate, filler.room_for(candidate));
        }
    }
    let contents: Stock =
        candidates.iter().filter(|found| found.taken > 0).map(|found| (found.item, found.taken)).collect();
    if contents.is_empty() { None } else { Node::holding(batch, contents, budget) }
}

impl Filler<'_, '_> {
    fn room_for(&self, candidate: &Candidate) -> u32 {
        if candidate.left == 0 || !amounts::fits(candidate.request, &self.free) {
            return 0;
        }
        let footprint = self.batch.items[candidate.item].order.footprint;
        let allowed =
            if footprint.is_empty() { candidate.left } else { self.tally.allows(footprint).min(candidate.left) };
        if allowed <= 1 { allowed } else { allowed.min(amounts::copies(candidate.request, &self.free)) }
    }

    fn take(&mut self, candidate: &mut Candidate, count: u32) {
        if count > 0 {
            amounts::take(&mut self.free, candidate.request, count);
            self.tally.add(self.batch.items[candidate.item].order.footprint, count);
            candidate.left -= count;
            candidate.taken += count;
        }
    }

    /// Takes the mix's amount of each row: whole pods first, since fluids fit around them.
    fn follow(&mut self, mix: &Mix, prices: &Prices, candidates: &mut [Candidate]) {
        let mut wanted = vec![0.0; prices.rows.len()];
        let is_counted = |row: usize| prices.rows[row].whole || prices.rows[row].per_node.is_some();
        for &(row, amount) in &mix.amounts {
            wanted[row] =
                if is_counted(row) { (amount - 1e-6).ceil() } else { amount * prices.rows[row].bulk * SHARE_OF_MIX };
        }
        for whole in [true, false] {
            for candidate in candidates.iter_mut() {
                let row = prices.row_of[candidate.item];
                if wanted[row] > 0.0 && prices.rows[row].whole == whole {
                    let unit = if is_counted(row) { 1.0 } else { self.batch.items[candidate.item].bulk };
                    let count = self.room_for(candidate).min((wanted[row] / unit) as u32);
                    wanted[row] -= unit * f64::from(count);
                    self.take(candidate, count);
                }
            }
        }
    }

    /// The worth of the room that would be left over when the scarcest resource runs out.
    fn stranded(&self, request: &[i64], count: u32) -> f64 {
        let share = |at: usize, unit: f64| (self.free[at] - request[at] * i64::from(count)) as f64 * unit;
        let scarcest = self.gauges.iter().map(|(at, unit, _)| share(*at, *unit)).fold(1.0, f64::min);
        self.gauges.iter().map(|(at, unit, worth)| worth * (share(*at, *unit) - IMBALANCE * scarcest).max(0.0)).sum()
    }

    /// One pass that takes only what strands nothing more, so that the resources run out together.
    fn steer(&mut self, candidates: &mut [Candidate], only_at_home: bool) -> bool {
        let mut took = false;
        let mut tolerated = self.stranded(&self.kind.space.room, 0);
        for candidate in candidates.iter_mut().filter(|candidate| candidate.at_home || !only_at_home) {
            // What is stranded is convex in the count, so the counts that do no harm start at zero and have no gap.
            let mut harmless = 0;
            let mut most = self.room_for(candidate);
            let mut count = most;
            while harmless < most {
                if self.stranded(candidate.request, count) <= tolerated {
                    harmless = count;
                } else {
                    most = count - 1;
                }
                count = if harmless == 0 { 1 } else { (harmless + most).div_ceil(2) };
            }
            if harmless > 0 {
                self.take(candidate, harmless);
                took = true;
                tolerated = self.stranded(candidate.request, 0);
            }
        }
        took
    }
}

/// Both are in the items' order.
pub fn remove(stock: &mut Stock, contents: &[(usize, u32)]) {
    let mut contents = contents.iter().peekable();
    stock.retain_mut(|(item, left)| {
        *left -= contents.next_if(|(taken, _)| taken == item).map_or(0, |(_, count)| *count);
        *left > 0
    });
}
