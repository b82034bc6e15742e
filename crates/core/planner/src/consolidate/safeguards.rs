//! The rules that can forbid a consolidation although it saves money: `minValues`, spot-to-spot
//! consolidation and the pools' on-demand floors.

use std::collections::{BTreeMap, BTreeSet};

use joiner_model::{CapacityType, Plan, PlannedNode, StateNode};

use super::simulate::{NEGLIGIBLE, RemovalSimulator, pool_nodes};
use super::{KeepReason, NodeRemoval};

impl RemovalSimulator<'_> {
    /// Drops the alternative instance types with which the removal would save nothing, and fails if
    /// the rest fall short of `minValues`.
    pub(super) fn keep_cheaper_alternatives(
        &self,
        found: &mut NodeRemoval,
    ) -> Result<(), KeepReason> {
        let margin =
            1.0 + (found.saving - NEGLIGIBLE / 2.0) / found.plan.hourly_cost().max(NEGLIGIBLE);
        for node in &mut found.plan.nodes {
            let Some(facts) = self.pools.get(node.pool.as_str()) else {
                continue;
            };
            let own = &node.offering;
            let listed = node.alternatives.len();
            node.alternatives.retain(|name| {
                let mut offerings = facts
                    .instance_type(name)
                    .into_iter()
                    .flat_map(|instance_type| &instance_type.offerings);
                *name == node.instance_type
                    || offerings.any(|other| {
                        other.zone == own.zone
                            && other.capacity_type == own.capacity_type
                            && other.price < own.price * margin
                    })
            });
            if node.alternatives.len() == listed {
                continue;
            }
            for wanted in &facts.pool.template.requirements {
                let value = |name: &String| facts.instance_type(name)?.labels.get(&wanted.key);
                let values = node
                    .alternatives
                    .iter()
                    .filter_map(value)
                    .collect::<BTreeSet<_>>()
                    .len();
                if (1..wanted.min_values.unwrap_or(0) as usize).contains(&values) {
                    return Err(KeepReason::MinValues(wanted.key.clone()));
                }
            }
        }
        Ok(())
    }

    /// Checks a replacement of spot nodes by spot nodes. It needs the feature gate, and a single
    /// node also needs enough cheaper types. Otherwise it would step down to ever cheaper types,
    /// which EC2 reclaims most often.
    pub(super) fn check_spot(&self, set: &[&StateNode], plan: &Plan) -> Result<(), KeepReason> {
        let spot = plan
            .nodes
            .iter()
            .filter(|node| node.offering.capacity_type == CapacityType::Spot);
        let Some(found) = spot.map(|node| node.alternatives.len().max(1)).min() else {
            return Ok(());
        };
        if !set.iter().all(|state_node| is_spot(state_node)) {
            return Ok(());
        }
        if !self.snapshot.settings.gates.spot_to_spot_consolidation {
            return Err(KeepReason::SpotGate);
        }
        let wanted = match set {
            [only] => self.facts(only).map_or(0, |facts| {
                facts.pool.settings.disruption.spot_to_spot_min_types
            }),
            _ => 0,
        };
        if found < wanted as usize {
            Err(KeepReason::FewSpotTypes { found, wanted })
        } else {
            Ok(())
        }
    }

    pub(super) fn on_demand_surplus(&self) -> OnDemandSurplus {
        let with_floor = self
            .pools
            .values()
            .map(|facts| facts.pool)
            .filter(|pool| pool.settings.on_demand_floor > 0);
        let spare = with_floor.filter_map(|pool| {
            let (spot, other): (Vec<_>, Vec<_>) =
                pool_nodes(self.snapshot, pool).partition(|state_node| is_spot(state_node));
            (!spot.is_empty()).then(|| {
                (
                    pool.name.clone(),
                    other.len() as i64 - i64::from(pool.settings.on_demand_floor),
                )
            })
        });
        OnDemandSurplus(spare.collect())
    }
}

/// For each pool that has both spot nodes and an on-demand floor, how many of its other nodes it
/// has beyond the floor.
pub(super) struct OnDemandSurplus(BTreeMap<String, i64>);

impl OnDemandSurplus {
    pub fn add(&mut self, node: &PlannedNode) {
        if node.offering.capacity_type != CapacityType::Spot
            && let Some(spare) = self.0.get_mut(&node.pool)
        {
            *spare += 1;
        }
    }

    /// Counts a node as removed, and returns whether its pool is still at or above the floor.
    pub fn take(&mut self, state_node: &StateNode) -> bool {
        if is_spot(state_node) {
            return true;
        }
        let spare = state_node
            .pool
            .as_ref()
            .and_then(|pool| self.0.get_mut(pool));
        spare.is_none_or(|spare| {
            *spare -= 1;
            *spare >= 0
        })
    }
}

fn is_spot(state_node: &StateNode) -> bool {
    CapacityType::from_labels(&state_node.labels) == Some(CapacityType::Spot)
}
