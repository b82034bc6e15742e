//! Orders that are packed together, and the goods that are worth considering for them.

use std::cmp::Reverse;

use itertools::Itertools;

use super::{Good, Order, Supply};
use crate::amounts::{self, CPU, Load, Space};
use crate::intern::Interner;
use crate::limits::{Draws, RemainingLimits};
use crate::tally::Tally;

/// An order that some kind holds.
pub struct Item<'p> {
    pub order: Order<'p>,
    /// One bit, for its mask.
    pub bit: u64,
    /// Its least share of a node's cost, were the node full of such pods.
    pub bulk: f64,
    /// How many fit on the largest kind where it is about that cheap.
    pub fit: u32,
    /// The cost of the cheapest node for one.
    pub solo: f64,
}

/// A good that no cheaper one beats.
pub struct Kind<'p> {
    pub good: Good<'p>,
    pub space: Space,
    /// With the surcharge for all of its CPU.
    pub cost: f64,
    /// The bits of the masks that it takes.
    pub takes: u64,
    pub draws: Draws,
    pub profile: usize,
}

/// Kinds that differ only in their zone or labels are one column of the relaxation.
pub struct Profile {
    pub kinds: Vec<usize>,
    pub takes: u64,
    /// By dimension: the share of the room that one unit is.
    units: Vec<f64>,
}

impl Profile {
    fn of(kind: &Kind) -> Self {
        Self {
            kinds: Vec::new(),
            takes: 0,
            units: kind.space.room.iter().map(|room| 1.0 / (*room as f64).max(0.5)).collect(),
        }
    }
}

pub struct Batch<'p> {
    /// In the order in which a node takes them: the hardest to place first.
    pub items: Vec<Item<'p>>,
    /// Cheapest first.
    pub kinds: Vec<Kind<'p>>,
    pub profiles: Vec<Profile>,
    pub dimensions: usize,
    /// No kind from here on is burstable.
    burstable_end: usize,
}

impl Good<'_> {
    pub fn cost_at(&self, millicores: i64) -> f64 {
        self.cost + self.burst.map_or(0.0, |(burst, overhead)| burst.cost(millicores.saturating_add(overhead)))
    }
}

impl<'p> Batch<'p> {
    pub fn new(orders: &[Order<'p>], supply: &Supply<'_, 'p>) -> Self {
        let dimensions = orders.first().map_or(0, |order| order.request.len());
        let masks = orders.iter().map(|order| order.mask).sorted_unstable().dedup().collect_vec();
        let demand = Load::of(dimensions, orders.iter().map(|order| (order.request, order.count)));
        let mut kinds = kinds(supply, &masks, &demand);

        let mut shapes = Interner::default();
        let mut profiles = Vec::new();
        for (index, kind) in kinds.iter_mut().enumerate() {
            kind.profile = shapes.intern((kind.good.pool, kind.cost.to_bits(), kind.space.clone()));
            profiles.resize_with(shapes.values().len(), || Profile::of(kind));
            profiles[kind.profile].kinds.push(index);
            profiles[kind.profile].takes |= kind.takes;
        }
        let burstable_end = kinds.iter().rposition(|kind| kind.good.burst.is_some()).map_or(0, |last| last + 1);
        let mut batch = Self { items: Vec::new(), kinds, profiles, dimensions, burstable_end };
        let choices = (0..masks.len()).map(|at| batch.kinds.iter().filter(|kind| kind.takes >> at & 1 == 1).count());
        let choices = choices.collect_vec();
        let mut measured = rustc_hash::FxHashMap::default();
        let items = orders.iter().filter_map(|order| {
            let bit = 1 << masks.binary_search(&order.mask).ok()?;
            let (bulk, fit, solo) =
                (*measured.entry((bit, order.request)).or_insert_with(|| batch.measure(order, bit)))?;
            Some(Item { order: *order, bit, bulk, fit, solo })
        });
        let items = items.sorted_by_cached_key(|item| {
            let nodes_needed =
                item.order.footprint.own_cap().map_or(0, |cap| item.order.count.div_ceil(cap.most.max(1)));
            (Reverse(nodes_needed), choices[item.bit.trailing_zeros() as usize].ilog2(), Reverse(item.bulk.to_bits()))
        });
        batch.items = items.collect();
        batch
    }

    /// An item's bulk, fit and solo cost. `None` if no kind holds it.
    fn measure(&self, order: &Order, bit: u64) -> Option<(f64, u32, f64)> {
        let mut bulk = f64::INFINITY;
        let mut fit = 0.0;
        let mut solo = None;
        for profile in self.profiles.iter().filter(|profile| profile.takes & bit != 0) {
            let kind = self.kind_of(profile);
            let shares = order.request.iter().zip(&profile.units).map(|(wanted, unit)| *wanted as f64 * unit);
            let share = shares.fold(1e-9, |most, share| if share > most { share } else { most });
            if share > 0.999 && !amounts::fits(order.request, &kind.space.room) {
                continue;
            }
            solo = solo.or(Some(kind.cost));
            if kind.cost * share < bulk * 1.05 {
                fit = if kind.cost * share < bulk / 1.05 { 1.0 / share } else { f64::max(fit, 1.0 / share) };
                bulk = bulk.min(kind.cost * share);
            }
        }
        Some((bulk, fit as u32, solo?))
    }

    pub fn kind_of(&self, profile: &Profile) -> &Kind<'p> {
        &self.kinds[profile.kinds[0]]
    }

    pub fn lots<'s>(&'s self, contents: &'s [(usize, u32)]) -> impl Iterator<Item = (&'p [i64], u32)> + 's {
        contents.iter().map(|(item, count)| (self.items[*item].order.request, *count))
    }

    pub fn load(&self, contents: &[(usize, u32)]) -> Load {
        Load::of(self.dimensions, self.lots(contents))
    }

    pub fn may_share(&self, contents: &[(usize, u32)]) -> bool {
        let mut tally = Tally::default();
        contents.iter().all(|(item, count)| tally.try_add(self.items[*item].order.footprint, *count))
    }

    fn bits(&self, contents: &[(usize, u32)]) -> u64 {
        contents.iter().fold(0, |bits, (item, _)| bits | self.items[*item].bit)
    }

    /// The cheapest affordable kind that has the space and the labels for these pods, and its cost with them.
    pub fn cheapest(&self, contents: &[(usize, u32)], budget: &RemainingLimits) -> Option<(usize, f64)> {
        self.cheapest_from(0, contents, &self.load(contents), budget, f64::INFINITY)
    }

    /// [`Self::cheapest`] among the kinds from `start` on, if it costs no more than `ceiling`.
    pub fn cheapest_from(
        &self,
        start: usize,
        contents: &[(usize, u32)],
        load: &Load,
        budget: &RemainingLimits,
        ceiling: f64,
    ) -> Option<(usize, f64)> {
        let bits = self.bits(contents);
        let mut best: Option<(usize, f64)> = None;
        for (index, kind) in self.kinds.iter().enumerate().skip(start) {
            // A burstable kind costs less than its place in the order says when its CPU is not all used.
            if index >= self.burstable_end && (best.is_some() || kind.good.cost > ceiling) {
                break;
            }
            if best.is_none_or(|(_, cost)| kind.good.cost < cost)
                && kind.holds(bits, load)
                && budget.affords(&kind.draws)
            {
                let cost = kind.good.cost_at(load.total[CPU]);
                best = best.filter(|(_, least)| *least <= cost).or(Some((index, cost)));
            }
        }
        best.filter(|(_, cost)| *cost <= ceiling)
    }

    /// The first kind from `start` on that holds these pods, or from which on all cost more than `ceiling`.
    pub fn first_holding(&self, start: usize, contents: &[(usize, u32)], load: &Load, ceiling: f64) -> usize {
        let bits = self.bits(contents);
        let ends_search = |index: &usize| {
            let kind = &self.kinds[*index];
            (*index >= self.burstable_end && kind.good.cost > ceiling) || kind.holds(bits, load)
        };
        (start..self.kinds.len()).find(ends_search).unwrap_or(self.kinds.len())
    }
}

impl Kind<'_> {
    fn holds(&self, bits: u64, load: &Load) -> bool {
        self.takes & bits == bits && self.space.holds(load)
    }
}

/// Drops each good for which a cheaper one has as much space and takes the same pods. Space beyond what
/// all the pods together ask for does not count.
fn kinds<'p>(supply: &Supply<'_, 'p>, masks: &[usize], demand: &Load) -> Vec<Kind<'p>> {
    let mut candidates = Vec::new();
    for good in supply.goods {
        let takes = masks
            .iter()
            .positions(|mask| supply.masks[*mask].contains(good.offer))
            .fold(0u64, |bits, at| bits | 1 << at);
        let all = good.space.room[CPU];
        // A burstable type is two goods: one within its baseline, one paying for all of its CPU.
        let baseline = good
            .burst
            .map(|(burst, overhead)| burst.baseline_millicores - overhead)
            .filter(|cpu| (1..all).contains(cpu));
        for cpu in baseline.into_iter().chain([all]).filter(|_| takes != 0) {
            candidates.push((good.cost_at(cpu.min(demand.total[CPU])), good, cpu, takes));
        }
    }
    candidates.sort_by(|a, b| a.0.total_cmp(&b.0));

    let mut kinds: Vec<Kind> = Vec::new();
    let mut useful = demand.clone();
    for (cost, good, cpu, mut takes) in candidates {
        useful.total.iter_mut().zip(good.space.room.iter().zip(&demand.total)).for_each(|(to, (a, b))| *to = *a.min(b));
        useful.total[CPU] = useful.total[CPU].min(cpu);
        useful.peak = [0, 1].map(|at| good.space.share[at].min(demand.peak[at]));
        // A reservation, or another pool with a limit, may run out while this good does not.
        let stands_in = |kind: &Kind| kind.draws.is_empty() || (kind.good.pool == good.pool && !kind.good.reserved);
        if kinds.iter().rev().any(|kind| kind.takes & takes == takes && kind.space.holds(&useful) && stands_in(kind)) {
            continue;
        }
        let mut draws = Draws::new();
        for (at, mask) in masks.iter().enumerate() {
            match (takes >> at & 1 == 1).then(|| (supply.draws)(good.offer, &useful, *mask)).flatten() {
                Some(needed) => draws = draws.max(needed),
                None => takes &= !(1 << at),
            }
        }
        if takes != 0 {
            let mut space = good.space.clone();
            space.room[CPU] = cpu;
            kinds.push(Kind { good: *good, space, cost, takes, draws, profile: 0 });
        }
    }
    kinds
}
