//! How a pool's capacity is divided between on-demand and spot, and its spot between zones and
//! instance types.
//!
//! Plans and consolidation both judge the pool's on-demand floor and spot shares by this.

use joiner_model::{
    CapacityType, NodePhase, OnDemandFloor, PoolSettings, Snapshot, SpotShares, StateNode, keys,
};
use rustc_hash::FxHashMap;

use crate::problem::Offer;

/// A share such as a third is not exact as a float, and must not count as exceeded for that.
const ROUNDING: f64 = 1e-6;

pub fn is_spot(state_node: &StateNode) -> bool {
    CapacityType::from_labels(&state_node.labels) == Some(CapacityType::Spot)
}

/// What one node adds to its pool's mix.
#[derive(Clone, Copy)]
pub struct NodeCapacity<'a> {
    pub is_spot: bool,
    pub zone: &'a str,
    pub instance_type: &'a str,
    pub cpu: i64,
}

impl<'a> NodeCapacity<'a> {
    pub fn of_state_node(state_node: &'a StateNode) -> Self {
        let label = |key| state_node.labels.get(key).map_or("", String::as_str);
        Self {
            is_spot: is_spot(state_node),
            zone: label(keys::ZONE),
            instance_type: label(keys::INSTANCE_TYPE),
            cpu: state_node.capacity.cpu,
        }
    }

    pub fn of_offer(offer: &Offer<'a>) -> Self {
        Self {
            is_spot: offer.is_spot(),
            zone: &offer.offering.zone,
            instance_type: &offer.instance_type.name,
            cpu: offer.instance_type.capacity.cpu,
        }
    }

    fn spot_pool(self) -> (&'a str, &'a str) {
        (self.zone, self.instance_type)
    }
}

#[derive(Clone, Copy, Default)]
struct Totals {
    nodes: i64,
    cpu: i64,
}

/// The part of a pool's spot CPU that is beyond its shares, in billionths. The zones' part weighs
/// more in a comparison.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct SpotExcess {
    pub in_zones: i64,
    pub in_spot_pools: i64,
}

/// The capacity of one pool.
#[derive(Clone)]
pub struct CapacityMix<'a> {
    settings: &'a PoolSettings,
    spot: Totals,
    not_spot: Totals,
    cpu_by_zone: FxHashMap<&'a str, i64>,
    cpu_by_spot_pool: FxHashMap<(&'a str, &'a str), i64>,
}

/// The mix of each pool, by its name.
pub type CapacityMixes<'a> = FxHashMap<&'a str, CapacityMix<'a>>;

/// Returns the mixes of the nodes that are not leaving.
pub fn capacity_mixes(snapshot: &Snapshot) -> CapacityMixes<'_> {
    scaled_mixes(snapshot, |_| 1.0)
}

/// Returns the mixes with the CPU of each node multiplied by what `scale` gives for it.
pub fn scaled_mixes(snapshot: &Snapshot, scale: impl Fn(&StateNode) -> f64) -> CapacityMixes<'_> {
    let pools = snapshot.pools.iter().map(|supply| &*supply.pool);
    let mut mixes: CapacityMixes = pools
        .map(|pool| (pool.name.as_str(), CapacityMix::new(&pool.settings)))
        .collect();
    for state_node in &snapshot.state_nodes {
        if state_node.state != NodePhase::Leaving
            && let Some(pool) = state_node.pool.as_deref()
            && let Some(mix) = mixes.get_mut(pool)
        {
            mix.add(NodeCapacity {
                cpu: (state_node.capacity.cpu as f64 * scale(state_node)).round() as i64,
                ..NodeCapacity::of_state_node(state_node)
            });
        }
    }
    mixes
}

impl<'a> CapacityMix<'a> {
    fn new(settings: &'a PoolSettings) -> Self {
        Self {
            settings,
            spot: Totals::default(),
            not_spot: Totals::default(),
            cpu_by_zone: FxHashMap::default(),
            cpu_by_spot_pool: FxHashMap::default(),
        }
    }

    pub fn add(&mut self, node: NodeCapacity<'a>) {
        self.count(node, 1);
    }

    pub fn remove(&mut self, node: NodeCapacity<'a>) {
        self.count(node, -1);
    }

    fn count(&mut self, node: NodeCapacity<'a>, sign: i64) {
        // A Node may report any capacity, and the sums must not overflow.
        let cpu = sign * node.cpu.clamp(0, i64::from(i32::MAX));
        let totals = if node.is_spot {
            *self.cpu_by_zone.entry(node.zone).or_default() += cpu;
            *self.cpu_by_spot_pool.entry(node.spot_pool()).or_default() += cpu;
            &mut self.spot
        } else {
            &mut self.not_spot
        };
        totals.nodes += sign;
        totals.cpu += cpu;
    }

    pub fn has_spot(&self) -> bool {
        self.spot.nodes > 0
    }

    pub fn is_below_floor(&self) -> bool {
        match self.settings.on_demand_floor {
            OnDemandFloor::Nodes(nodes) => self.not_spot.nodes < i64::from(nodes),
            OnDemandFloor::Share(share) => {
                let is_below =
                    |has: i64, spot: i64| has as f64 + ROUNDING < share * (has + spot) as f64;
                is_below(self.not_spot.nodes, self.spot.nodes)
                    || is_below(self.not_spot.cpu, self.spot.cpu)
            }
        }
    }

    /// Returns how much of `cpu` is beyond this share of the spot CPU.
    fn beyond(&self, cpu: i64, share: f64) -> i64 {
        if self.spot.nodes < SpotShares::FROM_NODES {
            return 0;
        }
        (cpu - (share * self.spot.cpu as f64 + ROUNDING) as i64).max(0)
    }

    pub fn spot_excess(&self) -> SpotExcess {
        let shares = self.settings.spot_shares;
        let billionths = |cpu: i64| (cpu as f64 * 1e9 / self.spot.cpu.max(1) as f64).ceil() as i64;
        let zones = self.cpu_by_zone.values();
        let spot_pools = self.cpu_by_spot_pool.values();
        SpotExcess {
            in_zones: billionths(zones.map(|cpu| self.beyond(*cpu, shares.zone)).sum()),
            in_spot_pools: billionths(
                spot_pools
                    .map(|cpu| self.beyond(*cpu, shares.spot_pool))
                    .sum(),
            ),
        }
    }

    /// Returns whether a spot node's zone has more than its share.
    pub fn zone_is_over(&self, node: NodeCapacity) -> bool {
        let cpu = self.cpu_by_zone.get(node.zone).copied().unwrap_or(0);
        node.is_spot && self.beyond(cpu, self.settings.spot_shares.zone) > 0
    }

    /// Returns whether a spot node's instance type has more than its share in the node's zone.
    pub fn spot_pool_is_over(&self, node: NodeCapacity<'a>) -> bool {
        let cpu = self.cpu_by_spot_pool.get(&node.spot_pool());
        let share = self.settings.spot_shares.spot_pool;
        node.is_spot && self.beyond(cpu.copied().unwrap_or(0), share) > 0
    }

    /// Returns whether `to` is in a zone or spot pool that has more than its share, and `from` is
    /// outside it.
    pub fn is_crowding(&self, from: NodeCapacity<'a>, to: NodeCapacity<'a>) -> bool {
        (from.zone != to.zone && self.zone_is_over(to))
            || (from.spot_pool() != to.spot_pool() && self.spot_pool_is_over(to))
    }
}
