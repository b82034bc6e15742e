//! The rules that can forbid a consolidation although it saves money: `minValues`, spot-to-spot
//! consolidation, and the pools' on-demand floors and spot shares.

use std::collections::BTreeSet;
use std::sync::Arc;

use joiner_model::{CapacityType, Placement, Plan, StateNode};

use super::simulate::{NEGLIGIBLE, RemovalSimulator};
use super::{KeepReason, NodeRemoval};
use crate::capacity_mix::{CapacityMix, CapacityMixes, NodeCapacity, is_spot};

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
            // No pod waits for this node, and in another zone it might save nothing.
            node.fallback_zones.clear();
            let Some(facts) = self.pools.get(node.pool.as_str()) else {
                continue;
            };
            let own = &node.offering;
            node.spot_prices.retain(|price| *price < own.price * margin);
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
        let cheaper = spot.map(|node| node.alternatives.len().max(node.spot_prices.len()).max(1));
        let Some(found) = cheaper.min() else {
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

    /// Returns the mix of each pool that a removal touches, as it is afterwards.
    fn mixes_after<'r>(&'r self, set: &[&'r StateNode], plan: &'r Plan) -> CapacityMixes<'r> {
        let removed = set.iter().filter_map(|state_node| {
            let pool = state_node.pool.as_deref()?;
            Some((pool, NodeCapacity::of_state_node(state_node), false))
        });
        let bought = plan.nodes.iter().filter_map(|node| {
            let facts = self.pools.get(node.pool.as_str())?;
            let capacity = NodeCapacity {
                is_spot: node.offering.capacity_type == CapacityType::Spot,
                zone: &node.offering.zone,
                instance_type: &node.instance_type,
                cpu: facts.instance_type(&node.instance_type)?.capacity.cpu,
            };
            Some((node.pool.as_str(), capacity, true))
        });
        let mut mixes = CapacityMixes::default();
        for (pool, capacity, is_bought) in removed.chain(bought) {
            let Some(before) = self.mixes.get(pool) else {
                continue;
            };
            let mix = mixes.entry(pool).or_insert_with(|| before.clone());
            if is_bought {
                mix.add(capacity);
            } else {
                mix.remove(capacity);
            }
        }
        mixes
    }

    /// Fails if a pool that has spot nodes loses another node, and is then below its floor.
    pub(super) fn check_floors(&self, set: &[&StateNode], plan: &Plan) -> Result<(), KeepReason> {
        let after = self.mixes_after(set, plan);
        let not_spot = set.iter().filter(|state_node| !is_spot(state_node));
        let breaks_floor = |pool: &str| {
            self.mixes.get(pool).is_some_and(CapacityMix::has_spot)
                && after.get(pool).is_some_and(CapacityMix::is_below_floor)
        };
        if not_spot
            .filter_map(|state_node| state_node.pool.as_deref())
            .any(breaks_floor)
        {
            return Err(KeepReason::OnDemandFloor);
        }
        Ok(())
    }

    /// Returns the mixes of the pools that a removal takes further past their spot shares.
    fn more_crowded<'r>(&'r self, set: &[&'r StateNode], plan: &'r Plan) -> CapacityMixes<'r> {
        let mut mixes = self.mixes_after(set, plan);
        mixes.retain(|pool, mix| {
            let before = self.mixes[*pool].spot_excess();
            let after = mix.spot_excess();
            after.in_zones > before.in_zones || after.in_spot_pools > before.in_spot_pools
        });
        mixes
    }

    /// Fails if a removal takes a pool further past its spot shares by moving pods into a zone or
    /// spot pool that has too much.
    ///
    /// Removing idle room shifts the shares too, but puts no more pods at risk. New nodes need no
    /// check, because their plan has spread them as far as their pods allow.
    pub(super) fn check_spot_shares(
        &self,
        set: &[&StateNode],
        plan: &Plan,
    ) -> Result<(), KeepReason> {
        let mixes = self.more_crowded(set, plan);
        if mixes.is_empty() {
            return Ok(());
        }
        let homes = self.homes(set);
        let crowds = |placement: &Placement| {
            let node = self.state_node(&placement.state_node)?;
            let mix = mixes.get(node.pool.as_deref()?)?;
            let to = NodeCapacity::of_state_node(node);
            let pods = placement.pods.iter();
            let mut from = pods.filter_map(|pod| homes.get(&Arc::as_ptr(pod)));
            Some(from.any(|home| mix.is_crowding(NodeCapacity::of_state_node(home), to)))
        };
        if plan
            .placements
            .iter()
            .any(|placement| crowds(placement) == Some(true))
        {
            return Err(KeepReason::SpotShares);
        }
        Ok(())
    }

    /// Returns the nodes that could each go without taking their pool further past its spot shares.
    pub(super) fn keeping_spot_shares(&self, names: &[String]) -> Vec<String> {
        let no_plan = Plan::default();
        let keeps_shares = |name: &&String| {
            self.state_node(name).is_none_or(|state_node| {
                !is_spot(state_node) || self.more_crowded(&[state_node], &no_plan).is_empty()
            })
        };
        names.iter().filter(keeps_shares).cloned().collect()
    }

    /// Returns the nodes whose zone or spot pool would be past its share without `set`.
    pub(super) fn crowded_nodes(&self, set: &[&StateNode]) -> BTreeSet<&str> {
        let no_plan = Plan::default();
        let mixes = self.more_crowded(set, &no_plan);
        let is_crowded = |state_node: &&Arc<StateNode>| {
            let own = NodeCapacity::of_state_node(state_node);
            let mix = state_node.pool.as_deref().and_then(|pool| mixes.get(pool));
            mix.is_some_and(|mix| mix.zone_is_over(own) || mix.spot_pool_is_over(own))
        };
        let crowded = self.snapshot.state_nodes.iter().filter(is_crowded);
        crowded.map(|state_node| state_node.name.as_str()).collect()
    }
}
