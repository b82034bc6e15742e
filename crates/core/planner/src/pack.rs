//! The packer: chooses the nodes to buy for pods whose topology domains are already assigned.
//!
//! This is vector bin packing with bins of many sizes and prices. It is solved in three steps:
//!
//! 1. `column_generation` solves the linear program in which nodes can be bought in fractions. That
//!    gives each pod a dual price, and proposes patterns: ways to fill one node.
//! 2. `greedy` opens whole nodes of those patterns, then the nodes whose pods are worth most per
//!    dollar.
//! 3. `repack` takes the most wasteful nodes apart and packs their pods again.
//!
//! All effort is bounded by counts, never by the clock.

mod batch;
pub mod bound;
mod column_generation;
mod exact;
mod fill;
mod greedy;
mod knapsack;
mod prices;
mod repack;
mod rows;
mod simplex;

use std::collections::BTreeMap;

use itertools::Itertools;
use joiner_model::Burst;

use self::batch::PackingBatch;
use crate::hostname_counts::HostnameRules;
use crate::limits::{LimitUsage, RemainingLimits};
use crate::problem::TargetSet;
use crate::resources::{NodeLoad, NodeSpace};

/// A batch gives each mask one bit of a word, and the linear program needs a row for each, so their
/// number is capped.
const MASKS_IN_A_BATCH: usize = 48;
/// Filling a node looks at every pod group, so more groups than this are packed in shards to keep
/// the time linear.
const GROUPS_IN_A_SHARD: usize = 2500;

/// A number of interchangeable pods for the packer to place.
#[derive(Debug, Clone, Copy)]
pub struct PodGroup<'p> {
    /// The caller's index for these pods, which comes back in [`PackedNode::contents`].
    pub shape: usize,
    pub request: &'p [i64],
    /// The index of their feasible targets in [`OfferSet::masks`].
    pub mask: usize,
    pub hostname_rules: &'p HostnameRules,
    pub count: u32,
}

/// An offer, reduced to what the packer needs of it.
#[derive(Debug, Clone, Copy)]
pub struct PricedOffer<'p> {
    /// The offer's index in the problem.
    pub index: usize,
    pub pool: usize,
    pub reserved: bool,
    pub space: &'p NodeSpace,
    pub cost: f64,
    /// How a burstable type charges for CPU, and the millicores of its baseline that DaemonSets
    /// use.
    pub burst: Option<(Burst, i64)>,
}

/// The offers that one run of the packer may buy.
pub struct OfferSet<'s, 'p> {
    pub offers: &'s [PricedOffer<'p>],
    pub masks: &'p [TargetSet],
    /// Given an offer, a load and a mask, this returns what such a node uses of the limits. `None`
    /// means that it cannot be launched for those pods.
    pub limit_usage: &'s dyn Fn(usize, &NodeLoad, usize) -> Option<LimitUsage>,
}

/// A node that the packer has chosen.
pub struct PackedNode {
    pub offer: usize,
    /// Its pods, as pairs of a [`PodGroup::shape`] and a count.
    pub contents: Vec<(usize, u32)>,
}

/// The nodes that one run of the packer has chosen.
#[derive(Default)]
pub struct PackResult {
    pub nodes: Vec<PackedNode>,
    /// Some pods that fit an offer were left over because a limit was reached.
    pub ran_out: bool,
}

/// Chooses cheap nodes for as many of the pods as the limits allow.
pub fn pack(
    pod_groups: &[PodGroup],
    offer_set: &OfferSet,
    mut remaining_limits: RemainingLimits,
) -> PackResult {
    let mut packing = PackResult::default();
    for pod_groups in batches(pod_groups, offer_set)
        .iter()
        .flat_map(|pod_groups| shards(pod_groups))
    {
        let batch = PackingBatch::new(&pod_groups, offer_set);
        let (nodes, prices) = greedy::build(&batch, &mut remaining_limits);
        let nodes = match prices {
            Some(prices) => repack::repack(&batch, &prices, nodes, &mut remaining_limits),
            None => nodes,
        };
        let packed: u32 = nodes
            .iter()
            .flat_map(|node| &node.contents)
            .map(|(_, count)| count)
            .sum();
        packing.ran_out |= packed < batch.items.iter().map(|item| item.pod_group.count).sum();
        packing.nodes.extend(nodes.into_iter().map(|node| {
            PackedNode {
                offer: batch.bin_types[node.bin_type].offer.index,
                contents: node
                    .contents
                    .into_iter()
                    .map(|(item, count)| (batch.items[item].pod_group.shape, count))
                    .collect(),
            }
        }));
    }
    packing
}

/// Splits pod groups into batches with few enough masks. Masks that begin with the same offer tend
/// to overlap, so they go into the same batch.
fn batches<'p>(pod_groups: &[PodGroup<'p>], offer_set: &OfferSet) -> Vec<Vec<PodGroup<'p>>> {
    let mut by_mask: BTreeMap<_, Vec<_>> = BTreeMap::new();
    pod_groups
        .iter()
        .for_each(|pod_group| by_mask.entry(pod_group.mask).or_default().push(*pod_group));
    let first_offer = |mask: usize| {
        offer_set
            .offers
            .iter()
            .find(|offer| offer_set.masks[mask].contains(offer.index))
    };
    let masks = by_mask
        .keys()
        .filter_map(|mask| first_offer(*mask).map(|offer| (offer.pool, offer.index, *mask)));
    let masks = masks.sorted_unstable().collect_vec();
    let groups_of = |masks: &[(usize, usize, usize)]| {
        masks
            .iter()
            .flat_map(|(.., mask)| &by_mask[mask])
            .copied()
            .collect()
    };
    masks.chunks(MASKS_IN_A_BATCH).map(groups_of).collect()
}

/// Distributes pod groups in turn, so that each shard has the same variety of pods. A large group
/// is split over all shards.
fn shards<'p>(pod_groups: &[PodGroup<'p>]) -> Vec<Vec<PodGroup<'p>>> {
    let count = pod_groups.len().div_ceil(GROUPS_IN_A_SHARD);
    let pods: u64 = pod_groups
        .iter()
        .map(|pod_group| u64::from(pod_group.count))
        .sum();
    let large = (pods / GROUPS_IN_A_SHARD as u64).max(count as u64);
    let mut shards = vec![Vec::new(); count];
    let mut turns = (0..count).cycle();
    for pod_group in pod_groups
        .iter()
        .sorted_by_key(|pod_group| (pod_group.mask, pod_group.request))
    {
        let parts = if u64::from(pod_group.count) > large {
            count as u32
        } else {
            1
        };
        for (part, shard) in (0..parts).zip(&mut turns) {
            shards[shard].push(PodGroup {
                count: (pod_group.count + part) / parts,
                ..*pod_group
            });
        }
    }
    shards
}
