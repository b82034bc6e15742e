//! Savings Plans and Reserved Instances: what is left of each, and which offers it pays for.

use joiner_model::{
    CapacityType, Commitment, Labels, NodePhase, Offering, Snapshot, StateNode, keys,
};

use crate::problem::Offer;

/// What is left of one Savings Plan or one purchase of Reserved Instances.
pub struct CommitmentBalance<'a> {
    commitment: &'a Commitment,
    /// This counts instances for Reserved Instances, and USD an hour for a Savings Plan.
    pub left: f64,
}

impl CommitmentBalance<'_> {
    fn applies(&self, instance_type: &str, zone: &str) -> bool {
        match self.commitment {
            Commitment::SavingsPlan { family, .. } => family
                .as_deref()
                .is_none_or(|family| instance_type.split('.').next() == Some(family)),
            Commitment::ReservedInstances {
                instance_type: reserved,
                zone: only,
                ..
            } => reserved == instance_type && only.as_deref().is_none_or(|only| only == zone),
        }
    }

    pub fn covers(&self, offer: &Offer) -> bool {
        offer.offering.capacity_type == CapacityType::OnDemand
            && self.applies(&offer.instance_type.name, &offer.offering.zone)
    }

    pub fn covers_any_type(&self) -> bool {
        matches!(
            self.commitment,
            Commitment::SavingsPlan { family: None, .. }
        )
    }

    /// Returns how much of the commitment a node at this price uses up.
    pub fn usage(&self, price: f64) -> f64 {
        if matches!(self.commitment, Commitment::SavingsPlan { .. }) {
            price
        } else {
            1.0
        }
    }
}

/// All commitments in the order in which AWS applies them, which is the narrowest first.
pub struct CommitmentBalances<'a>(pub Vec<CommitmentBalance<'a>>);

impl<'a> CommitmentBalances<'a> {
    /// Returns what the existing nodes leave of the commitments.
    pub fn new(snapshot: &'a Snapshot) -> Self {
        let mut balances = Self::unspent(&snapshot.settings.commitments);
        if !balances.0.is_empty() {
            balances.pay_state_nodes(snapshot.state_nodes.iter().map(|state_node| &**state_node));
        }
        balances
    }

    pub fn unspent(commitments: &'a [Commitment]) -> Self {
        let mut commitments: Vec<_> = commitments.iter().collect();
        commitments.sort_by_key(|commitment| match commitment {
            Commitment::ReservedInstances { zone, .. } => (0, zone.is_none()),
            Commitment::SavingsPlan { family, .. } => (1, family.is_none()),
        });
        let whole = |commitment: &'a Commitment| match commitment {
            Commitment::SavingsPlan { hourly, .. } => CommitmentBalance {
                commitment,
                left: *hourly,
            },
            Commitment::ReservedInstances { count, .. } => CommitmentBalance {
                commitment,
                left: f64::from(*count),
            },
        };
        Self(commitments.into_iter().map(whole).collect())
    }

    /// Charges the on-demand nodes that are not leaving to the commitments. Returns the part of
    /// their prices that is covered.
    pub fn pay_state_nodes<'h>(&mut self, state_nodes: impl Iterator<Item = &'h StateNode>) -> f64 {
        // A node without a capacity type label was not made by an autoscaler, and counts as
        // on-demand.
        let is_on_demand = |state_node: &&StateNode| {
            CapacityType::from_labels(&state_node.labels).unwrap_or_default()
                == CapacityType::OnDemand
        };
        let pay = |state_node: &StateNode| {
            let instance_type = label(&state_node.labels, keys::INSTANCE_TYPE);
            let zone = label(&state_node.labels, keys::ZONE);
            self.charge(instance_type, zone, state_node.price.unwrap_or(0.0))
        };
        state_nodes
            .filter(|state_node| state_node.state != NodePhase::Leaving)
            .filter(is_on_demand)
            .map(pay)
            .sum()
    }

    /// Charges a new node to the commitments. Returns the part of its price that is covered.
    pub fn pay(&mut self, instance_type: &str, offering: &Offering) -> f64 {
        if offering.capacity_type != CapacityType::OnDemand {
            return 0.0;
        }
        self.charge(instance_type, &offering.zone, offering.price)
    }

    fn charge(&mut self, instance_type: &str, zone: &str, price: f64) -> f64 {
        let mut unpaid = price;
        for balance in self
            .0
            .iter_mut()
            .filter(|balance| balance.left > 0.0 && balance.applies(instance_type, zone))
        {
            let usage = balance.usage(unpaid);
            if usage <= balance.left {
                balance.left -= usage;
                return price;
            }
            unpaid -= std::mem::take(&mut balance.left);
        }
        price - unpaid
    }
}

fn label<'l>(labels: &'l Labels, key: &str) -> &'l str {
    labels.get(key).map_or("", String::as_str)
}
