//! The packer: which nodes to buy for pods whose zones are settled.
//!
//! A linear relaxation ([`relaxation`]) prices the pods and proposes mixes. Whole nodes of those mixes are
//! opened first, then the node whose filling is worth most per dollar ([`build`]), and at last the most wasteful
//! nodes are packed again ([`repack`]). All effort is bounded by counts, never by the clock.

mod batch;
pub mod bound;
mod build;
mod exact;
mod fill;
mod knapsack;
mod prices;
mod relaxation;
mod repack;
mod rows;
mod simplex;

use std::collections::BTreeMap;

use itertools::Itertools;
use joiner_model::Burst;

use self::batch::Batch;
use crate::amounts::Load;
use crate::amounts::Space;
use crate::limits::{Draws, RemainingLimits};
use crate::problem::SiteSet;
use crate::tally::Footprint;

/// The packer tells masks apart by the bits of one word, and the relaxation needs a row for each.
const MASKS_IN_A_BATCH: usize = 48;
/// Filling a node looks at every order, so more than this are packed in shards to keep the time linear.
const ORDERS_IN_A_SHARD: usize = 2500;

/// Pods that are alike.
#[derive(Debug, Clone, Copy)]
pub struct Order<'p> {
    pub lot: usize,
    pub request: &'p [i64],
    pub mask: usize,
    pub footprint: &'p Footprint,
    pub count: u32,
}

/// An offer, as the packer sees it.
#[derive(Debug, Clone, Copy)]
pub struct Good<'p> {
    pub offer: usize,
    pub pool: usize,
    pub reserved: bool,
    pub space: &'p Space,
    pub cost: f64,
    /// With the CPU that DaemonSets use of the baseline.
    pub burst: Option<(Burst, i64)>,
}

pub struct Supply<'s, 'p> {
    pub goods: &'s [Good<'p>],
    pub masks: &'p [SiteSet],
    /// What an offer with this load of a mask's pods takes from the budget. `None` if it cannot be launched so.
    pub draws: &'s dyn Fn(usize, &Load, usize) -> Option<Draws>,
}

pub struct Purchase {
    pub offer: usize,
    /// By lot.
    pub contents: Vec<(usize, u32)>,
}

#[derive(Default)]
pub struct Packing {
    pub nodes: Vec<Purchase>,
    /// Pods that some good holds were left, for want of budget.
    pub ran_out: bool,
}

pub fn pack(orders: &[Order], supply: &Supply, mut budget: RemainingLimits) -> Packing {
    let mut packing = Packing::default();
    for orders in batches(orders, supply).iter().flat_map(|orders| shards(orders)) {
        let batch = Batch::new(&orders, supply);
        let (nodes, prices) = build::build(&batch, &mut budget);
        let nodes = match prices {
            Some(prices) => repack::repack(&batch, &prices, nodes, &mut budget),
            None => nodes,
        };
        let packed: u32 = nodes.iter().flat_map(|node| &node.contents).map(|(_, count)| count).sum();
        packing.ran_out |= packed < batch.items.iter().map(|item| item.order.count).sum();
        packing.nodes.extend(nodes.into_iter().map(|node| Purchase {
            offer: batch.kinds[node.kind].good.offer,
            contents: node.contents.into_iter().map(|(item, count)| (batch.items[item].order.lot, count)).collect(),
        }));
    }
    packing
}

/// Groups of orders with few enough masks. Masks that begin with the same offer tend to overlap, so they go together.
fn batches<'p>(orders: &[Order<'p>], supply: &Supply) -> Vec<Vec<Order<'p>>> {
    let mut by_mask: BTreeMap<_, Vec<_>> = BTreeMap::new();
    orders.iter().for_each(|order| by_mask.entry(order.mask).or_default().push(*order));
    let first_good = |mask: usize| supply.goods.iter().find(|good| supply.masks[mask].contains(good.offer));
    let masks = by_mask.keys().filter_map(|mask| first_good(*mask).map(|good| (good.pool, good.offer, *mask)));
    let masks = masks.sorted_unstable().collect_vec();
    let orders_of =
        |masks: &[(usize, usize, usize)]| masks.iter().flat_map(|(.., mask)| &by_mask[mask]).copied().collect();
    masks.chunks(MASKS_IN_A_BATCH).map(orders_of).collect()
}

/// Deals orders out like cards, so that each shard has the same mix. A large order goes to all of them.
fn shards<'p>(orders: &[Order<'p>]) -> Vec<Vec<Order<'p>>> {
    let count = orders.len().div_ceil(ORDERS_IN_A_SHARD);
    let pods: u64 = orders.iter().map(|order| u64::from(order.count)).sum();
    let large = (pods / ORDERS_IN_A_SHARD as u64).max(count as u64);
    let mut shards = vec![Vec::new(); count];
    let mut turns = (0..count).cycle();
    for order in orders.iter().sorted_by_key(|order| (order.mask, order.request)) {
        let parts = if u64::from(order.count) > large { count as u32 } else { 1 };
        for (part, shard) in (0..parts).zip(&mut turns) {
            shards[shard].push(Order { count: (order.count + part) / parts, ..*order });
        }
    }
    shards
}
