//! Enforces what can run out: NodePool limits, the cluster's limits, and the slots of capacity
//! reservations.

use std::ops::Range;

use joiner_model::{Limits, Resources, Snapshot, StateNode, keys, quantity};
use rustc_hash::FxHashMap;

use crate::problem::Offer;

/// What one node uses of each limit, as pairs of the limit's index and an amount.
pub type LimitUsage = Vec<(usize, i64)>;

/// One thing that new nodes use up.
enum PlanLimit<'a> {
    /// A limit on one resource, of a pool or of the whole cluster.
    Resource { resource: &'a str, most: i64 },
    /// The slots of the capacity reservation with this id.
    Reservation(&'a str),
}

/// All limits that apply to a plan.
pub struct PlanLimits<'a> {
    limits: Vec<PlanLimit<'a>>,
    /// The indices of the limits of each pool of the snapshot. They come first.
    of_pool: Vec<Range<usize>>,
    /// The indices of the cluster's limits. Only reservations follow them.
    of_cluster: Range<usize>,
    of_reservation: FxHashMap<&'a str, usize>,
    /// What the existing nodes leave of each limit.
    pub remaining_limits: RemainingLimits,
}

/// What is left of each limit, in the order of [`PlanLimits`].
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct RemainingLimits(Vec<i64>);

fn usage(capacity: &Resources, resource: &str) -> i64 {
    if resource == keys::NODES {
        1
    } else {
        capacity.get(resource)
    }
}

impl<'a> PlanLimits<'a> {
    pub fn new(snapshot: &'a Snapshot, offers: &[Offer<'a>]) -> Self {
        let mut all = Self {
            limits: Vec::new(),
            of_pool: Vec::new(),
            of_cluster: 0..0,
            of_reservation: FxHashMap::default(),
            remaining_limits: RemainingLimits::default(),
        };
        let mut by_pool: FxHashMap<&str, Vec<&StateNode>> = FxHashMap::default();
        for state_node in &snapshot.state_nodes {
            if let Some(pool) = &state_node.pool {
                by_pool.entry(pool).or_default().push(state_node);
            }
        }
        for supply in &snapshot.pools {
            let own = by_pool.get(supply.pool.name.as_str()).into_iter().flatten();
            let added = all.add(&supply.pool.limits, own.copied());
            all.of_pool.push(added);
        }
        let in_any_pool = by_pool.values().flatten().copied();
        all.of_cluster = all.add(&snapshot.settings.cluster_limits, in_any_pool);
        for reservation in offers
            .iter()
            .filter_map(|offer| offer.offering.reservation.as_deref())
        {
            all.of_reservation
                .entry(&reservation.id)
                .or_insert_with(|| {
                    all.limits.push(PlanLimit::Reservation(&reservation.id));
                    all.remaining_limits
                        .add_limit(i64::from(reservation.free_slots))
                });
        }
        all
    }

    /// Adds the limits that these nodes count towards, and returns their indices.
    fn add<'n>(
        &mut self,
        limits: &'a Limits,
        state_nodes: impl Iterator<Item = &'n StateNode> + Clone,
    ) -> Range<usize> {
        let first = self.limits.len();
        for (resource, &most) in limits {
            let left = state_nodes.clone().fold(most, |left, state_node| {
                left.saturating_sub(usage(&state_node.capacity, resource))
            });
            self.remaining_limits.add_limit(left);
            self.limits.push(PlanLimit::Resource { resource, most });
        }
        first..self.limits.len()
    }

    /// Returns what a NodeClaim uses of each limit. It counts as the largest of the offers that it
    /// lists, which are all of one pool.
    pub fn limit_usage(&self, offers: &[Offer], listed: &[usize]) -> LimitUsage {
        let first = &offers[listed[0]];
        let used = |limit: usize| match &self.limits[limit] {
            PlanLimit::Resource { resource, .. } => listed
                .iter()
                .map(|offer| usage(&offers[*offer].instance_type.capacity, resource))
                .max()
                .unwrap_or(0),
            PlanLimit::Reservation(_) => 1,
        };
        let reservation = first.offering.reservation.as_ref();
        (self.of_pool[first.pool_index].clone())
            .chain(self.of_cluster.clone())
            .chain(reservation.map(|held| self.of_reservation[held.id.as_str()]))
            .map(|limit| (limit, used(limit)))
            .collect()
    }

    /// Returns what is left of each limit that may apply to a pool's offers.
    pub fn left_for(&self, pool: usize, remaining_limits: &RemainingLimits) -> Vec<i64> {
        let left = &remaining_limits.0;
        [
            &left[self.of_pool[pool].clone()],
            &left[self.of_cluster.start..],
        ]
        .concat()
    }

    /// Tells a user that this limit has been reached.
    pub fn describe(&self, limit: usize) -> String {
        match &self.limits[limit] {
            PlanLimit::Resource { resource, most } => {
                let owner = if limit < self.of_cluster.start {
                    "its"
                } else {
                    "the cluster's"
                };
                format!(
                    "another node would pass {owner} limit (limits.{resource}: {})",
                    quantity::format(resource, *most)
                )
            }
            PlanLimit::Reservation(id) => format!("capacity reservation {id} has no free slot"),
        }
    }
}

impl RemainingLimits {
    pub fn add_limit(&mut self, left: i64) -> usize {
        self.0.push(left);
        self.0.len() - 1
    }

    pub fn is_unlimited(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the first limit that has too little left.
    pub fn shortfall(&self, limit_usage: &LimitUsage) -> Option<usize> {
        limit_usage
            .iter()
            .find(|(limit, amount)| *amount > self.0[*limit])
            .map(|(limit, _)| *limit)
    }

    pub fn affords(&self, limit_usage: &LimitUsage) -> bool {
        self.shortfall(limit_usage).is_none()
    }

    /// Returns the largest share that a node would use of what is left of any limit.
    pub fn share(&self, limit_usage: &LimitUsage) -> f64 {
        limit_usage
            .iter()
            .map(|(limit, amount)| *amount as f64 / self.0[*limit].max(1) as f64)
            .fold(0.0, f64::max)
    }

    pub fn spend(&mut self, limit_usage: &LimitUsage) {
        limit_usage
            .iter()
            .for_each(|(limit, amount)| self.0[*limit] -= amount);
    }

    pub fn refund(&mut self, limit_usage: &LimitUsage) {
        limit_usage
            .iter()
            .for_each(|(limit, amount)| self.0[*limit] += amount);
    }

    /// Gives back `old` and spends `new`, if the limits allow that. Returns whether they did.
    pub fn exchange(&mut self, old: &LimitUsage, new: &LimitUsage) -> bool {
        self.refund(old);
        let affordable = self.affords(new);
        self.spend(if affordable { new } else { old });
        affordable
    }
}
