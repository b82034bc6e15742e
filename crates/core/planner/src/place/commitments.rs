//! Savings Plans and Reserved Instances: what is left of each, and which offers it pays for.

use joiner_model::{CapacityType, Commitment, Labels, NodePhase, Offering, Snapshot, StateNode, keys};

use crate::problem::Offer;

pub struct Credit<'a> {
    commitment: &'a Commitment,
    /// Instances, or USD an hour.
    pub left: f64,
}

impl Credit<'_> {
    fn applies(&self, instance_type: &str, zone: &str) -> bool {
        match self.commitment {
            Commitment::SavingsPlan { family, .. } => {
                family.as_deref().is_none_or(|family| instance_type.split('.').next() == Some(family))
            }
            Commitment::ReservedInstances { instance_type: reserved, zone: only, .. } => {
                reserved == instance_type && only.as_deref().is_none_or(|only| only == zone)
            }
        }
    }

    pub fn covers(&self, offer: &Offer) -> bool {
        offer.offering.capacity_type == CapacityType::OnDemand
            && self.applies(&offer.machine.name, &offer.offering.zone)
    }

    pub fn covers_any_type(&self) -> bool {
        matches!(self.commitment, Commitment::SavingsPlan { family: None, .. })
    }

    /// What a node at this price uses up.
    pub fn usage(&self, price: f64) -> f64 {
        if matches!(self.commitment, Commitment::SavingsPlan { .. }) { price } else { 1.0 }
    }
}

/// In the order in which AWS applies them: the narrowest first.
pub struct Credits<'a>(pub Vec<Credit<'a>>);

impl<'a> Credits<'a> {
    /// What the hosts have left over.
    pub fn new(snapshot: &'a Snapshot) -> Self {
        let mut credits = Self::unspent(&snapshot.settings.commitments);
        if !credits.0.is_empty() {
            credits.pay_state_nodes(snapshot.state_nodes.iter().map(|state_node| &**state_node));
        }
        credits
    }

    pub fn unspent(commitments: &'a [Commitment]) -> Self {
        let mut commitments: Vec<_> = commitments.iter().collect();
        commitments.sort_by_key(|commitment| match commitment {
            Commitment::ReservedInstances { zone, .. } => (0, zone.is_none()),
            Commitment::SavingsPlan { family, .. } => (1, family.is_none()),
        });
        let whole = |commitment: &'a Commitment| match commitment {
            Commitment::SavingsPlan { hourly, .. } => Credit { commitment, left: *hourly },
            Commitment::ReservedInstances { count, .. } => Credit { commitment, left: f64::from(*count) },
        };
        Self(commitments.into_iter().map(whole).collect())
    }

    /// Returns the part of the prices of those that stay which is paid for.
    pub fn pay_state_nodes<'h>(&mut self, state_nodes: impl Iterator<Item = &'h StateNode>) -> f64 {
        // A node that no autoscaler labelled is on demand.
        let is_on_demand = |state_node: &&StateNode| {
            CapacityType::from_labels(&state_node.labels).unwrap_or_default() == CapacityType::OnDemand
        };
        let pay = |state_node: &StateNode| {
            let instance_type = label(&state_node.labels, keys::INSTANCE_TYPE);
            let zone = label(&state_node.labels, keys::ZONE);
            self.draw(instance_type, zone, state_node.price.unwrap_or(0.0))
        };
        state_nodes.filter(|state_node| state_node.state != NodePhase::Leaving).filter(is_on_demand).map(pay).sum()
    }

    /// Returns the part of the offering's price that is paid for.
    pub fn pay(&mut self, instance_type: &str, offering: &Offering) -> f64 {
        if offering.capacity_type != CapacityType::OnDemand {
            return 0.0;
        }
        self.draw(instance_type, &offering.zone, offering.price)
    }

    fn draw(&mut self, instance_type: &str, zone: &str, price: f64) -> f64 {
        let mut unpaid = price;
        for credit in self.0.iter_mut().filter(|credit| credit.left > 0.0 && credit.applies(instance_type, zone)) {
            let usage = credit.usage(unpaid);
            if usage <= credit.left {
                credit.left -= usage;
                return price;
            }
            unpaid -= std::mem::take(&mut credit.left);
        }
        price - unpaid
    }
}

fn label<'l>(labels: &'l Labels, key: &str) -> &'l str {
    labels.get(key).map_or("", String::as_str)
}
