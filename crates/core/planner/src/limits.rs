//! Enforces what can run out: NodePool limits, the cluster's limits, and the slots of capacity
//! reservations.

use joiner_model::{Resources, Snapshot, keys, quantity};

use crate::problem::Offer;

/// What one node uses of each limit, as pairs of the limit's index and an amount.
pub type LimitUsage = Vec<(usize, i64)>;

/// One thing that new nodes use up.
enum PlanLimit<'a> {
    /// A limit on one resource, of a pool or, with `None`, of the whole cluster.
    Resource {
        pool: Option<&'a str>,
        resource: &'a str,
        most: i64,
    },
    /// The slots of the capacity reservation with this id.
    Reservation(&'a str),
}

/// All limits that apply to a plan.
pub struct PlanLimits<'a> {
    limits: Vec<PlanLimit<'a>>,
    /// What the existing nodes leave of each limit.
    pub remaining_limits: RemainingLimits,
}

/// What is left of each limit, in the order of [`PlanLimits`].
#[derive(Debug, Clone, Default)]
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
            remaining_limits: RemainingLimits::default(),
        };
        let of_pools = snapshot
            .pools
            .iter()
            .map(|supply| (Some(supply.pool.name.as_str()), &supply.pool.limits));
        for (pool, amounts) in of_pools.chain([(None, &snapshot.settings.cluster_limits)]) {
            for (resource, &most) in amounts {
                let state_nodes = snapshot.state_nodes.iter().filter(|state_node| {
                    state_node
                        .pool
                        .as_deref()
                        .is_some_and(|own| pool.is_none_or(|limited| limited == own))
                });
                all.remaining_limits
                    .add_limit(state_nodes.fold(most, |left, state_node| {
                        left.saturating_sub(usage(&state_node.capacity, resource))
                    }));
                all.limits.push(PlanLimit::Resource {
                    pool,
                    resource,
                    most,
                });
            }
        }
        for reservation in offers
            .iter()
            .filter_map(|offer| offer.offering.reservation.as_deref())
        {
            if !all
                .limits
                .iter()
                .any(|limit| matches!(limit, PlanLimit::Reservation(id) if *id == reservation.id))
            {
                all.remaining_limits
                    .add_limit(i64::from(reservation.free_slots));
                all.limits.push(PlanLimit::Reservation(&reservation.id));
            }
        }
        all
    }

    /// Returns what a NodeClaim uses of each limit. It counts as the largest of the offers that it
    /// lists, which are all of one pool.
    pub fn limit_usage(&self, offers: &[Offer], listed: &[usize]) -> LimitUsage {
        let first = &offers[listed[0]];
        let used = |limit: &PlanLimit| match limit {
            PlanLimit::Resource { pool, resource, .. }
                if pool.is_none_or(|pool| pool == first.pool.name) =>
            {
                listed
                    .iter()
                    .map(|offer| usage(&offers[*offer].instance_type.capacity, resource))
                    .max()
            }
            PlanLimit::Reservation(id)
                if first
                    .offering
                    .reservation
                    .as_ref()
                    .is_some_and(|held| held.id == *id) =>
            {
                Some(1)
            }
            _ => None,
        };
        self.limits
            .iter()
            .enumerate()
            .filter_map(|(index, limit)| Some((index, used(limit)?)))
            .collect()
    }

    /// Tells a user that this limit has been reached.
    pub fn describe(&self, limit: usize) -> String {
        match &self.limits[limit] {
            PlanLimit::Resource {
                pool,
                resource,
                most,
            } => {
                let owner = if pool.is_some() {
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
