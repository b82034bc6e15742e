//! Simulates the removal of a set of nodes: whether their pods can be scheduled elsewhere, and
//! whether that pays.
//!
//! This is the counterpart of Karpenter's `SimulateScheduling`. `savings` prices a removal, and
//! `safeguards`, `followers` and `replicas` have the rules that can forbid one that pays.

use std::cell::{Cell, OnceCell};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use joiner_model::{
    Burst, InstanceType, NodePhase, NodePool, Plan, PlannedNode, Pod, PoolSupply, Snapshot,
    StateNode, keys,
};
use rustc_hash::FxHashMap;

use super::followers::StrandingCheck;
use super::replicas::ReplicaHomes;
use super::savings::cost_per_weight;
use super::{ChurnPenalties, KeepReason, NodeRemoval, RemovalOptions, needs_room, without};
use crate::capacity_mix::{CapacityMixes, capacity_mixes};

/// A difference below this many USD an hour is a rounding error.
pub(super) const NEGLIGIBLE: f64 = 1e-6;
/// The work of starting a plan. The unit of work is reading one pod of an existing node.
pub(super) const WORK_OF_PLAN: u64 = 10_000;
/// The work of placing one pending pod.
pub(super) const WORK_OF_POD: u64 = 20;

/// The nodes that keep a set from being removed, where some can be singled out.
pub(super) type BlockingNodes = BTreeMap<String, KeepReason>;

/// What the simulator looks up about one pool.
pub(super) struct PoolFacts<'a> {
    pub pool: &'a NodePool,
    offered: &'a [InstanceType],
    /// This is built when it is first needed, because most passes buy nothing.
    by_name: OnceCell<FxHashMap<&'a str, &'a InstanceType>>,
    pub bursts: FxHashMap<&'a str, Burst>,
    /// For the `Balanced` policy, the pool's hourly cost divided by the eviction weights of its
    /// pods.
    pub cost_per_weight: f64,
}

impl<'a> PoolFacts<'a> {
    fn new(snapshot: &Snapshot, supply: &'a PoolSupply) -> Self {
        let bursts = supply.types.iter().filter_map(|instance_type| {
            instance_type
                .burst
                .map(|burst| (&*instance_type.name, burst))
        });
        Self {
            pool: &supply.pool,
            offered: &supply.types,
            by_name: OnceCell::new(),
            bursts: bursts.collect(),
            cost_per_weight: cost_per_weight(snapshot, &supply.pool),
        }
    }

    pub fn instance_type(&self, name: &str) -> Option<&'a InstanceType> {
        let by_name = self.by_name.get_or_init(|| {
            self.offered
                .iter()
                .map(|instance_type| (&*instance_type.name, instance_type))
                .collect()
        });
        by_name.get(name).copied()
    }
}

/// Simulates removals of nodes from one snapshot.
pub struct RemovalSimulator<'a> {
    pub(super) snapshot: &'a Snapshot,
    pub(super) options: RemovalOptions<'a>,
    pub(super) churn_penalties: &'a ChurnPenalties,
    state_nodes: FxHashMap<&'a str, &'a StateNode>,
    pub(super) pools: FxHashMap<&'a str, PoolFacts<'a>>,
    pub(super) mixes: CapacityMixes<'a>,
    pub(super) stranding: StrandingCheck<'a>,
    /// This is built when it is first needed, because most passes find nothing that pays.
    pub(super) replica_homes: OnceCell<ReplicaHomes<'a>>,
    running_pods: u64,
    /// The work that all simulations so far have taken, by which a pass knows when to stop.
    pub(super) work: Cell<u64>,
}

impl<'a> RemovalSimulator<'a> {
    pub fn new(
        snapshot: &'a Snapshot,
        options: RemovalOptions<'a>,
        churn_penalties: &'a ChurnPenalties,
    ) -> Self {
        let facts = snapshot
            .pools
            .iter()
            .map(|supply| (supply.pool.name.as_str(), PoolFacts::new(snapshot, supply)));
        Self {
            snapshot,
            options,
            churn_penalties,
            state_nodes: snapshot
                .state_nodes
                .iter()
                .map(|state_node| (state_node.name.as_str(), &**state_node))
                .collect(),
            pools: facts.collect(),
            mixes: capacity_mixes(snapshot),
            stranding: StrandingCheck::new(snapshot),
            replica_homes: OnceCell::new(),
            running_pods: snapshot
                .state_nodes
                .iter()
                .map(|state_node| state_node.pods.len() as u64 + 1)
                .sum(),
            work: Cell::new(0),
        }
    }

    /// Simulates removing exactly these nodes, and succeeds if that saves enough.
    pub fn consolidate(&self, names: &[String]) -> Result<NodeRemoval, KeepReason> {
        let set = self.state_nodes_named(names);
        self.check_stranding(&set)?;
        let plan = self.plan(&set, &BTreeSet::new());
        let reason = match self.evaluate(&set, plan.clone()) {
            Ok(found) => return Ok(found),
            Err(reason) => reason,
        };
        // The pods may also do without the nodes that stand in the way.
        let avoided = match reason {
            KeepReason::SpotShares => self.crowded_nodes(&set),
            KeepReason::GathersReplicas { .. } => self.gathering_nodes(&set, &plan),
            _ => BTreeSet::new(),
        };
        if avoided.is_empty() {
            return Err(reason);
        }
        (self.evaluate(&set, self.plan(&set, &avoided))).or(Err(reason))
    }

    /// Verifies a removal that a search has found, and judges the plan that comes of that.
    pub(super) fn confirm(&self, found: NodeRemoval) -> Result<NodeRemoval, KeepReason> {
        let set = self.state_nodes_named(&found.removed);
        let after = self.after(&self.snapshot.pools, &set, &BTreeSet::new());
        self.evaluate(&set, (self.options.verify)(&after, found.plan))
    }

    fn check_stranding(&self, set: &[&StateNode]) -> Result<(), KeepReason> {
        let reason = set.iter().find_map(|node| self.stranding.keep_reason(node));
        reason.map_or(Ok(()), Err)
    }

    fn check_replicas(&self, set: &[&StateNode], plan: &Plan) -> Result<(), KeepReason> {
        let gatherings = self.gatherings(set, plan);
        (gatherings.first()).map_or(Ok(()), |found| Err(found.keep_reason()))
    }

    /// Simulates removing the nodes that an earlier removal left for later. Its first step is
    /// already paid for, so any saving will do.
    pub fn complete(&self, names: &[String]) -> Result<NodeRemoval, KeepReason> {
        let mut found = self.evacuate(names)?;
        if found.saving < NEGLIGIBLE {
            return Err(KeepReason::NoSaving);
        }
        self.keep_cheaper_alternatives(&mut found)?;
        self.check_replicas(&self.state_nodes_named(names), &found.plan)?;
        Ok(found)
    }

    /// Simulates removing exactly these nodes, whatever it costs.
    pub fn evacuate(&self, names: &[String]) -> Result<NodeRemoval, KeepReason> {
        let set = self.state_nodes_named(names);
        self.check_stranding(&set)?;
        let plan = self.plan(&set, &BTreeSet::new());
        first_unplaced(&plan).map_or_else(|| Ok(self.finish(&set, plan)), Err)
    }

    pub(super) fn replace(
        &self,
        set: &[&StateNode],
        avoided: &BTreeSet<&str>,
    ) -> Result<NodeRemoval, BlockingNodes> {
        let plan = self.plan(set, avoided);
        if plan.unplaced.is_empty() {
            Ok(self.finish(set, plan))
        } else {
            Err(self.with_unplaced_pods(set, &plan))
        }
    }

    pub(super) fn state_node(&self, name: &str) -> Option<&'a StateNode> {
        self.state_nodes.get(name).copied()
    }

    fn state_nodes_named(&self, names: &[String]) -> Vec<&'a StateNode> {
        names
            .iter()
            .filter_map(|name| self.state_node(name))
            .collect()
    }

    pub(super) fn facts(&self, state_node: &StateNode) -> Option<&PoolFacts<'a>> {
        self.pools.get(state_node.pool.as_deref()?)
    }

    /// Returns the pods of a node for which a removal must find room.
    pub(super) fn pods<'h>(&self, state_node: &'h StateNode) -> impl Iterator<Item = &'h Arc<Pod>> {
        state_node
            .pods
            .iter()
            .filter(|pod| needs_room(self.snapshot, pod))
    }

    /// Returns a verified plan for the pods of `set`, which keeps them off the `avoided` nodes.
    fn plan(&self, set: &[&StateNode], avoided: &BTreeSet<&str>) -> Plan {
        let after = self.after(&self.snapshot.pools, set, avoided);
        (self.options.verify)(&after, self.pack(&after))
    }

    /// Returns the packer's own plan for the pods of `set`, with new nodes from `pools` only.
    pub(super) fn estimate(&self, pools: &[PoolSupply], set: &[&StateNode]) -> Plan {
        self.pack(&self.after(pools, set, &BTreeSet::new()))
    }

    /// Returns the cluster in which the pods of `set` are planned.
    fn after(
        &self,
        pools: &[PoolSupply],
        set: &[&StateNode],
        avoided: &BTreeSet<&str>,
    ) -> Snapshot {
        let mut after = Snapshot {
            pools: pools.to_vec(),
            ..without(self.snapshot, &names(set))
        };
        for state_node in after
            .state_nodes
            .iter_mut()
            .filter(|state_node| state_node.state.takes_pods())
        {
            let headroom = self
                .facts(state_node)
                .map_or(0.0, |facts| facts.pool.settings.headroom);
            if avoided.contains(state_node.name.as_str()) {
                Arc::make_mut(state_node).state = NodePhase::Closed;
            } else if headroom > 0.0 {
                // The pool keeps this room free on purpose, so moved pods must not fill it.
                let room = &mut Arc::make_mut(state_node).allocatable;
                [&mut room.cpu, &mut room.memory]
                    .into_iter()
                    .for_each(|amount| *amount -= (*amount as f64 * headroom) as i64);
            }
        }
        after
    }

    fn pack(&self, after: &Snapshot) -> Plan {
        if after.pending.is_empty() {
            return Plan::default();
        }
        self.work.set(
            self.work.get()
                + WORK_OF_PLAN
                + self.running_pods
                + WORK_OF_POD * after.pending.len() as u64,
        );
        (self.options.pack)(after)
    }

    /// Returns the nodes that have a pod which the plan could not place.
    pub(super) fn with_unplaced_pods(&self, set: &[&StateNode], plan: &Plan) -> BlockingNodes {
        let reasons: FxHashMap<_, _> = plan
            .unplaced
            .iter()
            .flat_map(|left| left.pods.iter().map(|pod| (Arc::as_ptr(pod), &left.reason)))
            .collect();
        let stranded = |pod: &Arc<Pod>| {
            Some(KeepReason::Unplaced {
                pod: pod.id(),
                reason: (*reasons.get(&Arc::as_ptr(pod))?).clone(),
            })
        };
        set.iter()
            .filter_map(|state_node| {
                Some((
                    state_node.name.clone(),
                    state_node.pods.iter().find_map(stranded)?,
                ))
            })
            .collect()
    }

    /// Returns the node of each pod that a removal must find room for.
    pub(super) fn homes<'h>(&self, set: &[&'h StateNode]) -> FxHashMap<*const Pod, &'h StateNode> {
        set.iter()
            .flat_map(|state_node| {
                self.pods(state_node)
                    .map(move |pod| (Arc::as_ptr(pod), *state_node))
            })
            .collect()
    }

    /// Returns the nodes whose pods the plan only moves to a new node of their own that is no
    /// cheaper.
    pub(super) fn swapped_like_for_like(&self, set: &[&StateNode], plan: &Plan) -> BlockingNodes {
        let homes = self.homes(set);
        let like_for_like = |node: &PlannedNode| {
            let home = homes.get(&Arc::as_ptr(node.pods.first()?))?;
            let same_pods = node.pods.len() == self.pods(home).count()
                && node.pods.iter().all(|pod| {
                    homes
                        .get(&Arc::as_ptr(pod))
                        .is_some_and(|other| other.name == home.name)
                });
            (same_pods && node.offering.price + node.extras.net() > self.cost(home) - NEGLIGIBLE)
                .then(|| (home.name.clone(), KeepReason::NoSaving))
        };
        plan.nodes.iter().filter_map(like_for_like).collect()
    }

    /// Returns the nodes whose instance type the plan buys again, in any zone. They might as well
    /// stay and take that new node's pods.
    pub(super) fn bought_again(&self, set: &[&StateNode], plan: &Plan) -> Vec<String> {
        let mut left = set.to_vec();
        let same_type = |node: &PlannedNode| {
            let labels = [
                (keys::NODE_POOL, node.pool.as_str()),
                (keys::INSTANCE_TYPE, &node.instance_type),
                (keys::CAPACITY_TYPE, node.offering.capacity_type.as_str()),
            ];
            // The set is ranked with the least used first, so the last match is the best to keep.
            let position = left.iter().rposition(|state_node| {
                labels
                    .iter()
                    .all(|(key, value)| label(state_node, key) == Some(value))
            })?;
            Some(left.remove(position).name.clone())
        };
        plan.nodes.iter().filter_map(same_type).collect()
    }

    /// Applies every rule of consolidation to a plan for the pods of `set`.
    pub(super) fn evaluate(
        &self,
        set: &[&StateNode],
        plan: Plan,
    ) -> Result<NodeRemoval, KeepReason> {
        if let Some(reason) = first_unplaced(&plan) {
            return Err(reason);
        }
        if plan.nodes.len() > self.options.max_new_nodes {
            return Err(KeepReason::TooManyNodes);
        }
        if !plan.nodes.is_empty() && set.iter().any(|state_node| state_node.price.is_none()) {
            return Err(KeepReason::UnknownPrice);
        }
        let mut found = self.finish(set, plan);
        // A node without a known price still costs something, so removing it without a replacement
        // always pays.
        let unpriced = set.iter().any(|state_node| state_node.price.is_none());
        if !unpriced && found.saving < NEGLIGIBLE {
            return Err(KeepReason::NoSaving);
        }
        if !unpriced && found.saving < found.min_saving {
            return Err(KeepReason::SmallSaving {
                saving: found.saving,
                min_saving: found.min_saving,
            });
        }
        self.check_floors(set, &found.plan)?;
        self.keep_cheaper_alternatives(&mut found)?;
        self.check_spot(set, &found.plan)?;
        self.check_spot_shares(set, &found.plan)?;
        self.check_replicas(set, &found.plan)?;
        Ok(found)
    }

    fn finish(&self, set: &[&StateNode], plan: Plan) -> NodeRemoval {
        let min_saving = set
            .iter()
            .map(|state_node| self.min_saving(state_node))
            .sum();
        NodeRemoval {
            removed: names(set),
            saving: self.saving(set, &plan.nodes),
            min_saving,
            plan,
        }
    }
}

pub(super) fn names(set: &[&StateNode]) -> Vec<String> {
    set.iter()
        .map(|state_node| state_node.name.clone())
        .collect()
}

pub(super) fn label<'h>(state_node: &'h StateNode, key: &str) -> Option<&'h str> {
    state_node.labels.get(key).map(String::as_str)
}

/// Returns the nodes of a pool that are not leaving.
pub(super) fn pool_nodes<'s>(
    snapshot: &'s Snapshot,
    pool: &NodePool,
) -> impl Iterator<Item = &'s Arc<StateNode>> {
    snapshot.state_nodes.iter().filter(|state_node| {
        state_node.pool.as_ref() == Some(&pool.name) && state_node.state != NodePhase::Leaving
    })
}

fn first_unplaced(plan: &Plan) -> Option<KeepReason> {
    plan.unplaced.iter().find_map(|left| {
        Some(KeepReason::Unplaced {
            pod: left.pods.first()?.id(),
            reason: left.reason.clone(),
        })
    })
}
