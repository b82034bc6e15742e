//! Fills one node with the most valuable set of the remaining pods that a heuristic can find.

use super::batch::{BinType, PackingBatch};
use super::column_generation::Pattern;
use super::prices::{DualPrices, value_of};
use crate::hostname_counts::HostnameCounts;
use crate::limits::RemainingLimits;
use crate::resources::{self, ResourceVector};

/// A pod suits a bin type if its price covers this share of the value of the room that it takes
/// there.
const WELL_SUITED: f64 = 0.97;
/// A resource counts as stranded when its free share exceeds that of the scarcest resource by this
/// factor.
const IMBALANCE: f64 = 1.3;
const BALANCING_PASSES: usize = 6;
/// Real pods differ from their row's average, so only this share of a pattern is taken, which
/// leaves room for balancing.
const SHARE_OF_PATTERN: f64 = 0.93;

/// Pairs of an item and a number of its pods, in the order of the items. No count is zero.
pub type ItemCounts = Vec<(usize, u32)>;

/// One node of a packing.
#[derive(Debug, Clone)]
pub struct PackedBin {
    pub bin_type: usize,
    /// The pods on the node.
    pub contents: ItemCounts,
    pub cost: f64,
}

impl PackedBin {
    /// Puts the pods on the cheapest bin type that holds them. The caller has checked that they may
    /// share a node.
    pub fn holding(
        batch: &PackingBatch,
        contents: ItemCounts,
        remaining_limits: &RemainingLimits,
    ) -> Option<Self> {
        let (bin_type, cost) = batch.cheapest(&contents, remaining_limits)?;
        Some(Self {
            bin_type,
            contents,
            cost,
        })
    }

    /// Puts all of the pods on one node, if they may share one and some bin type holds them.
    pub fn holding_all(
        batch: &PackingBatch,
        contents: &[(usize, u32)],
        remaining_limits: &RemainingLimits,
    ) -> Option<Self> {
        let (bin_type, cost) = batch.cheapest(contents, remaining_limits)?;
        batch.may_share(contents).then(|| Self {
            bin_type,
            contents: contents.to_vec(),
            cost,
        })
    }
}

/// An item that fits the node being filled.
struct FillItem<'p> {
    item: usize,
    request: &'p [i64],
    left: u32,
    taken: u32,
    well_suited: bool,
}

/// The node being filled.
struct BinFiller<'f, 'p> {
    batch: &'f PackingBatch<'p>,
    bin_type: &'f BinType<'p>,
    free: ResourceVector,
    hostname_counts: HostnameCounts,
    /// For each dimension in which the bin type has room: its index, the share that one unit takes,
    /// and the value of all of it.
    dimensions: Vec<(usize, f64, f64)>,
}

/// Fills a node of one bin type, starting from `pattern` if there is one. Returns `None` if no pod
/// fits. The result may have a cheaper bin type that holds the same pods.
pub fn fill(
    batch: &PackingBatch,
    prices: &DualPrices,
    unpacked: &ItemCounts,
    bin_type: usize,
    pattern: Option<&Pattern>,
    remaining_limits: &RemainingLimits,
) -> Option<PackedBin> {
    let bin_type = &batch.bin_types[bin_type];
    let resource_prices = &prices.resource_prices[bin_type.profile];
    let mut candidates = Vec::with_capacity(unpacked.len());
    for &(item, left) in unpacked {
        let found = &batch.items[item];
        let request = found.pod_group.request;
        if found.bit & bin_type.feasible_masks != 0
            && resources::fits(request, &bin_type.space.room)
        {
            let well_suited =
                prices.of_pod[item] >= WELL_SUITED * value_of(resource_prices, request);
            candidates.push(FillItem {
                item,
                request,
                left: left.min(bin_type.space.pods_within_share(request)),
                taken: 0,
                well_suited,
            });
        }
    }
    let dimensions = bin_type
        .space
        .room
        .iter()
        .enumerate()
        .filter(|(_, room)| **room > 0);
    let dimensions = dimensions
        .map(|(at, room)| (at, 1.0 / *room as f64, resource_prices[at] * *room as f64))
        .collect();
    let mut filler = BinFiller {
        batch,
        bin_type,
        free: bin_type.space.room.clone(),
        hostname_counts: HostnameCounts::default(),
        dimensions,
    };
    if let Some(pattern) = pattern {
        filler.follow(pattern, prices, &mut candidates);
    }
    for only_well_suited in [true, false] {
        for _ in 0..BALANCING_PASSES {
            if !filler.balance(&mut candidates, only_well_suited) {
                break;
            }
        }
    }
    for only_well_suited in [true, false] {
        for candidate in candidates
            .iter_mut()
            .filter(|candidate| candidate.well_suited == only_well_suited)
        {
            filler.take(candidate, filler.room_for(candidate));
        }
    }
    let contents: ItemCounts = candidates
        .iter()
        .filter(|found| found.taken > 0)
        .map(|found| (found.item, found.taken))
        .collect();
    if contents.is_empty() {
        None
    } else {
        PackedBin::holding(batch, contents, remaining_limits)
    }
}

impl BinFiller<'_, '_> {
    fn room_for(&self, candidate: &FillItem) -> u32 {
        if candidate.left == 0 || !resources::fits(candidate.request, &self.free) {
            return 0;
        }
        let hostname_rules = self.batch.items[candidate.item].pod_group.hostname_rules;
        let allowed = if hostname_rules.is_empty() {
            candidate.left
        } else {
            self.hostname_counts
                .allows(hostname_rules)
                .min(candidate.left)
        };
        if allowed <= 1 {
            allowed
        } else {
            allowed.min(resources::copies(candidate.request, &self.free))
        }
    }

    fn take(&mut self, candidate: &mut FillItem, count: u32) {
        if count > 0 {
            resources::take(&mut self.free, candidate.request, count);
            self.hostname_counts.add(
                self.batch.items[candidate.item].pod_group.hostname_rules,
                count,
            );
            candidate.left -= count;
            candidate.taken += count;
        }
    }

    /// Takes the pattern's amount of each row. Whole rows go first, because the small pods of
    /// fractional rows fit around them.
    fn follow(&mut self, pattern: &Pattern, prices: &DualPrices, candidates: &mut [FillItem]) {
        let mut wanted = vec![0.0; prices.rows.len()];
        let is_counted = |row: usize| prices.rows[row].whole || prices.rows[row].per_node.is_some();
        for &(row, amount) in &pattern.amounts {
            wanted[row] = if is_counted(row) {
                (amount - 1e-6).ceil()
            } else {
                amount * prices.rows[row].cost_share * SHARE_OF_PATTERN
            };
        }
        for whole in [true, false] {
            for candidate in candidates.iter_mut() {
                let row = prices.row_of[candidate.item];
                if wanted[row] > 0.0 && prices.rows[row].whole == whole {
                    let unit = if is_counted(row) {
                        1.0
                    } else {
                        self.batch.items[candidate.item].cost_share
                    };
                    let count = self.room_for(candidate).min((wanted[row] / unit) as u32);
                    wanted[row] -= unit * f64::from(count);
                    self.take(candidate, count);
                }
            }
        }
    }

    /// Returns the value of the room that would be left when the scarcest resource runs out, after
    /// adding `count` such pods.
    fn stranded(&self, request: &[i64], count: u32) -> f64 {
        let share =
            |at: usize, unit: f64| (self.free[at] - request[at] * i64::from(count)) as f64 * unit;
        let scarcest = self
            .dimensions
            .iter()
            .map(|(at, unit, _)| share(*at, *unit))
            .fold(1.0, f64::min);
        self.dimensions
            .iter()
            .map(|(at, unit, value)| value * (share(*at, *unit) - IMBALANCE * scarcest).max(0.0))
            .sum()
    }

    /// Makes one pass that takes only pods which strand no further room, so that the resources run
    /// out together. Returns whether it took any.
    fn balance(&mut self, candidates: &mut [FillItem], only_well_suited: bool) -> bool {
        let mut took = false;
        let mut tolerated = self.stranded(&self.bin_type.space.room, 0);
        for candidate in candidates
            .iter_mut()
            .filter(|candidate| candidate.well_suited || !only_well_suited)
        {
            // The stranded value is convex in the count, so the harmless counts form a range from
            // zero, and bisection finds its end.
            let mut harmless = 0;
            let mut most = self.room_for(candidate);
            let mut count = most;
            while harmless < most {
                if self.stranded(candidate.request, count) <= tolerated {
                    harmless = count;
                } else {
                    most = count - 1;
                }
                count = if harmless == 0 {
                    1
                } else {
                    (harmless + most).div_ceil(2)
                };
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

/// Subtracts `contents` from `unpacked`. Both must be in the order of the items.
pub fn remove(unpacked: &mut ItemCounts, contents: &[(usize, u32)]) {
    let mut contents = contents.iter().peekable();
    unpacked.retain_mut(|(item, left)| {
        *left -= contents
            .next_if(|(taken, _)| taken == item)
            .map_or(0, |(_, count)| *count);
        *left > 0
    });
}
