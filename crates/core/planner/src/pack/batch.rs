//! The pods that are packed together, and the bin types that are worth considering for them.
//!
//! An offer becomes a bin type only if no cheaper offer dominates it.

use std::cmp::Reverse;

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::{OfferSet, PodGroup, PricedOffer};
use crate::hostname_counts::HostnameCounts;
use crate::intern::Numbering;
use crate::limits::{LimitUsage, RemainingLimits};
use crate::resources::{self, CPU, NodeLoad, NodeSpace};

/// A pod group that fits at least one bin type.
pub struct Item<'p> {
    pub pod_group: PodGroup<'p>,
    /// The one bit that stands for its mask in this batch.
    pub bit: u64,
    /// The least that one pod can cost: its share of the cost of a node that is full of such pods.
    pub cost_share: f64,
    /// How many of the pods fit the largest bin type on which they are about that cheap.
    pub copies_per_node: u32,
    /// The cost of the cheapest node that holds one of the pods.
    pub solo_cost: f64,
}

/// An offer that no cheaper offer dominates.
pub struct BinType<'p> {
    pub offer: PricedOffer<'p>,
    pub space: NodeSpace,
    /// The cost with the burst surcharge for all of the CPU in `space` that the batch can use.
    pub cost: f64,
    /// The bits of the masks for which it is feasible.
    pub feasible_masks: u64,
    pub limit_usage: LimitUsage,
    pub profile: usize,
}

/// Bin types that differ only in their zone or labels. The linear program treats them as one.
pub struct BinProfile {
    pub bin_types: Vec<usize>,
    pub feasible_masks: u64,
    /// For each dimension, the share of the room that one unit takes.
    units: Vec<f64>,
}

impl BinProfile {
    fn of(bin_type: &BinType) -> Self {
        Self {
            bin_types: Vec::new(),
            feasible_masks: 0,
            units: bin_type
                .space
                .room
                .iter()
                .map(|room| 1.0 / (*room as f64).max(0.5))
                .collect(),
        }
    }
}

/// One bin packing instance: the items to pack and the bin types to choose from.
pub struct PackingBatch<'p> {
    /// These are in the order in which a node takes them, with the hardest to place first.
    pub items: Vec<Item<'p>>,
    /// These are sorted by cost, cheapest first.
    pub bin_types: Vec<BinType<'p>>,
    pub profiles: Vec<BinProfile>,
    pub dimensions: usize,
    /// No bin type from this index on is burstable.
    burstable_end: usize,
}

impl PricedOffer<'_> {
    pub fn cost_at(&self, millicores: i64) -> f64 {
        self.cost
            + self.burst.map_or(0.0, |(burst, overhead)| {
                burst.cost(millicores.saturating_add(overhead))
            })
    }
}

impl<'p> PackingBatch<'p> {
    pub fn new(pod_groups: &[PodGroup<'p>], offer_set: &OfferSet<'_, 'p>) -> Self {
        let dimensions = pod_groups
            .first()
            .map_or(0, |pod_group| pod_group.request.len());
        let masks = pod_groups
            .iter()
            .map(|pod_group| pod_group.mask)
            .sorted_unstable()
            .dedup()
            .collect_vec();
        let demand = NodeLoad::of(
            dimensions,
            pod_groups
                .iter()
                .map(|pod_group| (pod_group.request, pod_group.count)),
        );
        let mut bin_types = bin_types(offer_set, &masks, &demand);

        let mut profile_keys = Numbering::default();
        let mut profiles = Vec::new();
        for (index, bin_type) in bin_types.iter_mut().enumerate() {
            bin_type.profile = profile_keys.intern((
                bin_type.offer.pool,
                bin_type.cost.to_bits(),
                bin_type.space.clone(),
            ));
            profiles.resize_with(profile_keys.values().len(), || BinProfile::of(bin_type));
            profiles[bin_type.profile].bin_types.push(index);
            profiles[bin_type.profile].feasible_masks |= bin_type.feasible_masks;
        }
        let burstable_end = bin_types
            .iter()
            .rposition(|bin_type| bin_type.offer.burst.is_some())
            .map_or(0, |last| last + 1);
        let mut batch = Self {
            items: Vec::new(),
            bin_types,
            profiles,
            dimensions,
            burstable_end,
        };
        let choices = (0..masks.len()).map(|at| {
            batch
                .bin_types
                .iter()
                .filter(|bin_type| bin_type.feasible_masks >> at & 1 == 1)
                .count()
        });
        let choices = choices.collect_vec();
        let mut measured = FxHashMap::default();
        let items = pod_groups.iter().filter_map(|pod_group| {
            let bit = 1 << masks.binary_search(&pod_group.mask).ok()?;
            let (cost_share, copies_per_node, solo_cost) = (*measured
                .entry((bit, pod_group.request))
                .or_insert_with(|| batch.measure(pod_group, bit)))?;
            Some(Item {
                pod_group: *pod_group,
                bit,
                cost_share,
                copies_per_node,
                solo_cost,
            })
        });
        let items = items.sorted_by_cached_key(|item| {
            let nodes_needed = item
                .pod_group
                .hostname_rules
                .own_cap()
                .map_or(0, |cap| item.pod_group.count.div_ceil(cap.most.max(1)));
            (
                Reverse(nodes_needed),
                choices[item.bit.trailing_zeros() as usize].ilog2(),
                Reverse(item.cost_share.to_bits()),
            )
        });
        batch.items = items.collect();
        batch
    }

    /// Returns an item's `cost_share`, `copies_per_node` and `solo_cost`, or `None` if no bin type
    /// holds it.
    fn measure(&self, pod_group: &PodGroup, bit: u64) -> Option<(f64, u32, f64)> {
        let mut cost_share = f64::INFINITY;
        let mut copies_per_node = 0.0;
        let mut solo_cost = None;
        for profile in self
            .profiles
            .iter()
            .filter(|profile| profile.feasible_masks & bit != 0)
        {
            let bin_type = self.bin_type_of(profile);
            let shares = pod_group
                .request
                .iter()
                .zip(&profile.units)
                .map(|(wanted, unit)| *wanted as f64 * unit);
            let share = shares.fold(1e-9, |most, share| if share > most { share } else { most });
            if share > 0.999 && !resources::fits(pod_group.request, &bin_type.space.room) {
                continue;
            }
            solo_cost = solo_cost.or(Some(bin_type.cost));
            if bin_type.cost * share < cost_share * 1.05 {
                copies_per_node = if bin_type.cost * share < cost_share / 1.05 {
                    1.0 / share
                } else {
                    f64::max(copies_per_node, 1.0 / share)
                };
                cost_share = cost_share.min(bin_type.cost * share);
            }
        }
        Some((cost_share, copies_per_node as u32, solo_cost?))
    }

    pub fn bin_type_of(&self, profile: &BinProfile) -> &BinType<'p> {
        &self.bin_types[profile.bin_types[0]]
    }

    pub fn requests<'s>(
        &'s self,
        contents: &'s [(usize, u32)],
    ) -> impl Iterator<Item = (&'p [i64], u32)> + 's {
        contents
            .iter()
            .map(|(item, count)| (self.items[*item].pod_group.request, *count))
    }

    pub fn load(&self, contents: &[(usize, u32)]) -> NodeLoad {
        NodeLoad::of(self.dimensions, self.requests(contents))
    }

    /// Returns whether the hostname rules of these pods let them share one node.
    pub fn may_share(&self, contents: &[(usize, u32)]) -> bool {
        let mut hostname_counts = HostnameCounts::default();
        contents.iter().all(|(item, count)| {
            hostname_counts.try_add(self.items[*item].pod_group.hostname_rules, *count)
        })
    }

    fn bits(&self, contents: &[(usize, u32)]) -> u64 {
        contents
            .iter()
            .fold(0, |bits, (item, _)| bits | self.items[*item].bit)
    }

    /// Returns the cheapest bin type within the limits that has the room and the labels for these
    /// pods, and its cost with them.
    pub fn cheapest(
        &self,
        contents: &[(usize, u32)],
        remaining_limits: &RemainingLimits,
    ) -> Option<(usize, f64)> {
        self.cheapest_from(
            0,
            contents,
            &self.load(contents),
            remaining_limits,
            f64::INFINITY,
        )
    }

    /// Does what [`Self::cheapest`] does, among the bin types from `start` on that cost no more
    /// than `ceiling`.
    pub fn cheapest_from(
        &self,
        start: usize,
        contents: &[(usize, u32)],
        load: &NodeLoad,
        remaining_limits: &RemainingLimits,
        ceiling: f64,
    ) -> Option<(usize, f64)> {
        let bits = self.bits(contents);
        let mut best: Option<(usize, f64)> = None;
        for (index, bin_type) in self.bin_types.iter().enumerate().skip(start) {
            // A burstable type can cost less than its place in the order suggests, so the search
            // may stop only after the last of them.
            if index >= self.burstable_end && (best.is_some() || bin_type.offer.cost > ceiling) {
                break;
            }
            if best.is_none_or(|(_, cost)| bin_type.offer.cost < cost)
                && bin_type.holds(bits, load)
                && remaining_limits.affords(&bin_type.limit_usage)
            {
                let cost = bin_type.offer.cost_at(load.total[CPU]);
                best = best
                    .filter(|(_, least)| *least <= cost)
                    .or(Some((index, cost)));
            }
        }
        best.filter(|(_, cost)| *cost <= ceiling)
    }

    /// Returns the first bin type from `start` on that holds these pods, or from which on all cost
    /// more than `ceiling`.
    pub fn first_holding(
        &self,
        start: usize,
        contents: &[(usize, u32)],
        load: &NodeLoad,
        ceiling: f64,
    ) -> usize {
        let bits = self.bits(contents);
        let ends_search = |index: &usize| {
            let bin_type = &self.bin_types[*index];
            (*index >= self.burstable_end && bin_type.offer.cost > ceiling)
                || bin_type.holds(bits, load)
        };
        (start..self.bin_types.len())
            .find(ends_search)
            .unwrap_or(self.bin_types.len())
    }
}

impl BinType<'_> {
    fn holds(&self, bits: u64, load: &NodeLoad) -> bool {
        self.feasible_masks & bits == bits && self.space.holds(load)
    }
}

/// Turns offers into bin types, and drops each offer that is dominated: a cheaper one has as much
/// room and takes the same pods. Room beyond what all the pods request together does not count.
fn bin_types<'p>(
    offer_set: &OfferSet<'_, 'p>,
    masks: &[usize],
    demand: &NodeLoad,
) -> Vec<BinType<'p>> {
    let mut candidates = Vec::new();
    for offer in offer_set.offers {
        let feasible_masks = masks
            .iter()
            .positions(|mask| offer_set.masks[*mask].contains(offer.index))
            .fold(0u64, |bits, at| bits | 1 << at);
        if feasible_masks == 0 {
            continue;
        }
        let all = offer.space.room[CPU];
        // A burstable offer gives two bin types: one that stays within its baseline, and one that
        // pays for all of its CPU.
        let baseline = offer
            .burst
            .map(|(burst, overhead)| burst.baseline_millicores - overhead)
            .filter(|cpu| (1..all).contains(cpu));
        for cpu in baseline.into_iter().chain([all]) {
            candidates.push((
                offer.cost_at(cpu.min(demand.total[CPU])),
                offer,
                cpu,
                feasible_masks,
            ));
        }
    }
    candidates.sort_by(|a, b| a.0.total_cmp(&b.0));

    let mut bin_types: Vec<BinType> = Vec::new();
    // A reservation, or another pool with a limit, may run out before an offer does. So only the bin
    // types without a limit, and those of the offer's own pool, can replace it.
    let mut unlimited: Vec<usize> = Vec::new();
    let mut by_pool: FxHashMap<usize, Vec<usize>> = FxHashMap::default();
    let mut useful = demand.clone();
    for (cost, offer, cpu, mut feasible_masks) in candidates {
        useful
            .total
            .iter_mut()
            .zip(offer.space.room.iter().zip(&demand.total))
            .for_each(|(to, (a, b))| *to = *a.min(b));
        useful.total[CPU] = useful.total[CPU].min(cpu);
        useful.peak = [0, 1].map(|at| offer.space.share[at].min(demand.peak[at]));
        let of_pool = by_pool.entry(offer.pool).or_default();
        if unlimited.iter().chain(&*of_pool).rev().any(|cheaper| {
            let cheaper = &bin_types[*cheaper];
            cheaper.feasible_masks & feasible_masks == feasible_masks
                && cheaper.space.holds(&useful)
        }) {
            continue;
        }
        let mut limit_usage = LimitUsage::new();
        for (at, mask) in masks.iter().enumerate() {
            if feasible_masks >> at & 1 == 0 {
                continue;
            }
            match (offer_set.limit_usage)(offer.index, &useful, *mask) {
                Some(needed) => limit_usage = limit_usage.max(needed),
                None => feasible_masks &= !(1 << at),
            }
        }
        if feasible_masks != 0 {
            if limit_usage.is_empty() {
                unlimited.push(bin_types.len());
            } else if !offer.reserved {
                of_pool.push(bin_types.len());
            }
            let mut space = offer.space.clone();
            space.room[CPU] = cpu;
            bin_types.push(BinType {
                offer: *offer,
                space,
                cost,
                feasible_masks,
                limit_usage,
                profile: 0,
            });
        }
    }
    bin_types
}
