//! What runs out: the limits of pools and of the cluster, and the slots of reservations.

use joiner_model::{Resources, Snapshot, keys, quantity};

use crate::problem::Offer;

/// What a node takes from each meter.
pub type Draws = Vec<(usize, i64)>;

enum Meter<'a> {
    /// Of one pool, or of the whole cluster.
    Limit {
        pool: Option<&'a str>,
        resource: &'a str,
        most: i64,
    },
    Reservation(&'a str),
}

pub struct Meters<'a> {
    meters: Vec<Meter<'a>>,
    /// What the hosts have left over.
    pub budget: RemainingLimits,
}

/// What is left on each meter.
#[derive(Debug, Clone, Default)]
pub struct RemainingLimits(Vec<i64>);

fn usage(capacity: &Resources, resource: &str) -> i64 {
    if resource == keys::NODES { 1 } else { capacity.get(resource) }
}

impl<'a> Meters<'a> {
    pub fn new(snapshot: &'a Snapshot, offers: &[Offer<'a>]) -> Self {
        let mut all = Self { meters: Vec::new(), budget: RemainingLimits::default() };
        let of_pools = snapshot.pools.iter().map(|supply| (Some(supply.pool.name.as_str()), &supply.pool.limits));
        for (pool, limits) in of_pools.chain([(None, &snapshot.settings.cluster_limits)]) {
            for (resource, &most) in limits {
                let state_nodes = snapshot.state_nodes.iter().filter(|state_node| {
                    state_node.pool.as_deref().is_some_and(|own| pool.is_none_or(|limited| limited == own))
                });
                all.budget.add_meter(
                    state_nodes
                        .fold(most, |left, state_node| left.saturating_sub(usage(&state_node.capacity, resource))),
                );
                all.meters.push(Meter::Limit { pool, resource, most });
            }
        }
        for reservation in offers.iter().filter_map(|offer| offer.offering.reservation.as_deref()) {
            if !all.meters.iter().any(|meter| matches!(meter, Meter::Reservation(id) if *id == reservation.id)) {
                all.budget.add_meter(i64::from(reservation.free_slots));
                all.meters.push(Meter::Reservation(&reservation.id));
            }
        }
        all
    }

    /// A claim counts as the largest of the offers that it lists. They are all of one pool.
    pub fn draws(&self, offers: &[Offer], listed: &[usize]) -> Draws {
        let first = &offers[listed[0]];
        let draw = |meter: &Meter| match meter {
            Meter::Limit { pool, resource, .. } if pool.is_none_or(|pool| pool == first.pool.name) => {
                listed.iter().map(|offer| usage(&offers[*offer].machine.capacity, resource)).max()
            }
            Meter::Reservation(id) if first.offering.reservation.as_ref().is_some_and(|held| held.id == *id) => Some(1),
            _ => None,
        };
        self.meters.iter().enumerate().filter_map(|(index, meter)| Some((index, draw(meter)?))).collect()
    }

    pub fn describe(&self, meter: usize) -> String {
        match &self.meters[meter] {
            Meter::Limit { pool, resource, most } => {
                let owner = if pool.is_some() { "its" } else { "the cluster's" };
                format!(
                    "another node would pass {owner} limit (limits.{resource}: {})",
                    quantity::format(resource, *most)
                )
            }
            Meter::Reservation(id) => format!("capacity reservation {id} has no free slot"),
        }
    }
}

impl RemainingLimits {
    pub fn add_meter(&mut self, left: i64) -> usize {
        self.0.push(left);
        self.0.len() - 1
    }

    pub fn is_unlimited(&self) -> bool {
        self.0.is_empty()
    }

    /// The first meter that has too little left.
    pub fn shortfall(&self, draws: &Draws) -> Option<usize> {
        draws.iter().find(|(meter, amount)| *amount > self.0[*meter]).map(|(meter, _)| *meter)
    }

    pub fn affords(&self, draws: &Draws) -> bool {
        self.shortfall(draws).is_none()
    }

    /// The largest share that the draws take of what a meter has left.
    pub fn share(&self, draws: &Draws) -> f64 {
        draws.iter().map(|(meter, amount)| *amount as f64 / self.0[*meter].max(1) as f64).fold(0.0, f64::max)
    }

    pub fn spend(&mut self, draws: &Draws) {
        draws.iter().for_each(|(meter, amount)| self.0[*meter] -= amount);
    }

    pub fn refund(&mut self, draws: &Draws) {
        draws.iter().for_each(|(meter, amount)| self.0[*meter] += amount);
    }

    /// Trades `old` for `new`, if that can be afforded.
    pub fn exchange(&mut self, old: &Draws, new: &Draws) -> bool {
        self.refund(old);
        let affordable = self.affords(new);
        self.spend(if affordable { new } else { old });
        affordable
    }
}
