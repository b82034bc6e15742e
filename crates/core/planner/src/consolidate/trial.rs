//! Whether some hosts can go, and whether that pays.

use std::cell::{Cell, OnceCell};
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use joiner_model::{
    Burst, CapacityType, ConsolidationPolicy, InstanceType, NodePhase, NodePool, Plan, PlannedNode, Pod, PoolSupply,
    Snapshot, StateNode, keys,
};
use rustc_hash::FxHashMap;

use super::{Method, Move, Wear, needs_room, without};
use crate::place::Credits;

/// Under the `Balanced` policy, the least share of a pool's cost to save for each share of its pods evicted.
const BALANCE: f64 = 0.5;
/// Differences below this many USD an hour are rounding.
const NEGLIGIBLE: f64 = 1e-6;
/// What a plan costs, counted in the pods on hosts that it must read: so much to start, and so much for each pod.
const WORK_OF_PLAN: u64 = 10_000;
const WORK_OF_POD: u64 = 20;

/// Why hosts stay. Reads on from "it stays, as".
#[derive(Debug, Clone, PartialEq)]
pub enum Refusal {
    Unplaced { pod: String, reason: String },
    NoReplacement(String),
    NoSaving,
    SmallSaving { saving: f64, toll: f64 },
    UnknownPrice,
    SpotGate,
    FewSpotTypes { found: usize, wanted: u32 },
    MinValues(String),
    OnDemandFloor,
    TooManyNodes,
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unplaced { pod, reason } => write!(f, "pod {pod} would have no node: {reason}"),
            Self::NoReplacement(reason) => write!(f, "no replacement can be launched: {reason}"),
            Self::NoSaving => write!(f, "no cheaper nodes hold its pods"),
            Self::SmallSaving { saving, toll } => {
                write!(f, "moving its pods would save ${saving:.4} an hour, and their evictions call for ${toll:.4}")
            }
            Self::UnknownPrice => write!(f, "the catalogue has no price for it"),
            Self::SpotGate => write!(f, "replacing spot with spot needs the feature gate SpotToSpotConsolidation"),
            Self::FewSpotTypes { found, wanted } => {
                write!(f, "only {found} cheaper spot types hold its pods, and its pool asks for {wanted}")
            }
            Self::MinValues(key) => write!(f, "the cheaper types fall short of the pool's minValues for {key}"),
            Self::OnDemandFloor => write!(f, "its pool would fall below its floor of on-demand nodes"),
            Self::TooManyNodes => write!(f, "its pods would need more new nodes than one move may buy"),
        }
    }
}

/// The hosts that keep a set from going, where some can be singled out.
pub(super) type Culprits = BTreeMap<String, Refusal>;

struct PoolFacts<'a> {
    pool: &'a NodePool,
    offered: &'a [InstanceType],
    /// Made when first needed: most passes buy nothing.
    by_name: OnceCell<FxHashMap<&'a str, &'a InstanceType>>,
    bursts: FxHashMap<&'a str, Burst>,
    /// For the `Balanced` policy: USD an hour of the pool for each eviction's weight in it.
    cost_per_weight: f64,
}

impl<'a> PoolFacts<'a> {
    fn new(snapshot: &Snapshot, supply: &'a PoolSupply) -> Self {
        let bursts = supply.types.iter().filter_map(|machine| machine.burst.map(|burst| (&*machine.name, burst)));
        Self {
            pool: &supply.pool,
            offered: &supply.types,
            by_name: OnceCell::new(),
            bursts: bursts.collect(),
            cost_per_weight: cost_per_weight(snapshot, &supply.pool),
        }
    }

    fn machine(&self, name: &str) -> Option<&'a InstanceType> {
        let by_name =
            self.by_name.get_or_init(|| self.offered.iter().map(|machine| (&*machine.name, machine)).collect());
        by_name.get(name).copied()
    }
}

/// Judges moves on one snapshot.
pub struct Judge<'a> {
    pub(super) snapshot: &'a Snapshot,
    method: Method,
    wear: &'a Wear,
    state_nodes: FxHashMap<&'a str, &'a StateNode>,
    pools: FxHashMap<&'a str, PoolFacts<'a>>,
    resident_pods: u64,
    pub(super) work: Cell<u64>,
}

impl<'a> Judge<'a> {
    pub fn new(snapshot: &'a Snapshot, method: Method, wear: &'a Wear) -> Self {
        let facts = snapshot.pools.iter().map(|supply| (supply.pool.name.as_str(), PoolFacts::new(snapshot, supply)));
        Self {
            snapshot,
            method,
            wear,
            state_nodes: snapshot
                .state_nodes
                .iter()
                .map(|state_node| (state_node.name.as_str(), &**state_node))
                .collect(),
            pools: facts.collect(),
            resident_pods: snapshot.state_nodes.iter().map(|state_node| state_node.pods.len() as u64 + 1).sum(),
            work: Cell::new(0),
        }
    }

    /// Removing exactly these hosts, if that saves enough.
    pub fn consolidate(&self, names: &[String]) -> Result<Move, Refusal> {
        let set = self.state_nodes_named(names);
        let plan = self.plan(&set, &BTreeSet::new());
        self.appraise(&set, plan)
    }

    /// Removing the hosts that a move has left for later. Its first step is paid for, so any saving will do.
    pub fn complete(&self, names: &[String]) -> Result<Move, Refusal> {
        let mut found = self.evacuate(names)?;
        if found.saving < NEGLIGIBLE {
            return Err(Refusal::NoSaving);
        }
        self.keep_cheaper_alternatives(&mut found)?;
        Ok(found)
    }

    /// Removing exactly these hosts, whatever it costs.
    pub fn evacuate(&self, names: &[String]) -> Result<Move, Refusal> {
        let set = self.state_nodes_named(names);
        let plan = self.plan(&set, &BTreeSet::new());
        first_unplaced(&plan).map_or_else(|| Ok(self.finish(&set, plan)), Err)
    }

    pub(super) fn replace(&self, set: &[&StateNode], avoided: &BTreeSet<&str>) -> Result<Move, Culprits> {
        let plan = self.plan(set, avoided);
        if plan.unplaced.is_empty() { Ok(self.finish(set, plan)) } else { Err(self.stranding(set, &plan)) }
    }

    pub(super) fn state_node(&self, name: &str) -> Option<&'a StateNode> {
        self.state_nodes.get(name).copied()
    }

    fn state_nodes_named(&self, names: &[String]) -> Vec<&'a StateNode> {
        names.iter().filter_map(|name| self.state_node(name)).collect()
    }

    fn facts(&self, state_node: &StateNode) -> Option<&PoolFacts<'a>> {
        self.pools.get(state_node.pool.as_deref()?)
    }

    pub(super) fn pods<'h>(&self, state_node: &'h StateNode) -> impl Iterator<Item = &'h Arc<Pod>> {
        state_node.pods.iter().filter(|pod| needs_room(self.snapshot, pod))
    }

    pub(super) fn plan(&self, set: &[&StateNode], avoided: &BTreeSet<&str>) -> Plan {
        self.plan_among(&self.snapshot.pools, set, avoided)
    }

    pub(super) fn plan_among(&self, pools: &[PoolSupply], set: &[&StateNode], avoided: &BTreeSet<&str>) -> Plan {
        let mut after = Snapshot { pools: pools.to_vec(), ..without(self.snapshot, &names(set)) };
        if after.pending.is_empty() {
            return Plan::default();
        }
        for state_node in after.state_nodes.iter_mut().filter(|state_node| state_node.state.takes_pods()) {
            let headroom = self.facts(state_node).map_or(0.0, |facts| facts.pool.settings.headroom);
            if avoided.contains(state_node.name.as_str()) {
                Arc::make_mut(state_node).state = NodePhase::Closed;
            } else if headroom > 0.0 {
                // Filling the room that a pool keeps free would undo it.
                let room = &mut Arc::make_mut(state_node).allocatable;
                [&mut room.cpu, &mut room.memory]
                    .into_iter()
                    .for_each(|amount| *amount -= (*amount as f64 * headroom) as i64);
            }
        }
        self.work.set(self.work.get() + WORK_OF_PLAN + self.resident_pods + WORK_OF_POD * after.pending.len() as u64);
        (self.method.pack)(&after)
    }

    /// The hosts whose pods the plan could not place.
    pub(super) fn stranding(&self, set: &[&StateNode], plan: &Plan) -> Culprits {
        let reasons: FxHashMap<_, _> = plan
            .unplaced
            .iter()
            .flat_map(|left| left.pods.iter().map(|pod| (Arc::as_ptr(pod), &left.reason)))
            .collect();
        let stranded = |pod: &Arc<Pod>| {
            Some(Refusal::Unplaced { pod: pod.id(), reason: (*reasons.get(&Arc::as_ptr(pod))?).clone() })
        };
        set.iter()
            .filter_map(|state_node| Some((state_node.name.clone(), state_node.pods.iter().find_map(stranded)?)))
            .collect()
    }

    /// The hosts whose pods the plan only moves to a node of their own that is no cheaper.
    pub(super) fn swapped(&self, set: &[&StateNode], plan: &Plan) -> Culprits {
        let homes: FxHashMap<_, _> = set
            .iter()
            .flat_map(|state_node| self.pods(state_node).map(move |pod| (Arc::as_ptr(pod), *state_node)))
            .collect();
        let like_for_like = |node: &PlannedNode| {
            let home = homes.get(&Arc::as_ptr(node.pods.first()?))?;
            let same_pods = node.pods.len() == self.pods(home).count()
                && node
                    .pods
                    .iter()
                    .all(|pod| homes.get(&Arc::as_ptr(pod)).is_some_and(|other| other.name == home.name));
            (same_pods && node.offering.price + node.extras.net() > self.cost(home) - NEGLIGIBLE)
                .then(|| (home.name.clone(), Refusal::NoSaving))
        };
        plan.nodes.iter().filter_map(like_for_like).collect()
    }

    /// The hosts whose type the plan buys again, in any zone. They might stay, and take its pods.
    pub(super) fn bought_again(&self, set: &[&StateNode], plan: &Plan) -> Vec<String> {
        let mut left = set.to_vec();
        let twin = |node: &PlannedNode| {
            let labels = [
                (keys::NODE_POOL, node.pool.as_str()),
                (keys::INSTANCE_TYPE, &node.instance_type),
                (keys::CAPACITY_TYPE, node.offering.capacity_type.as_str()),
            ];
            // The fullest is the best to keep.
            let position = left
                .iter()
                .rposition(|state_node| labels.iter().all(|(key, value)| label(state_node, key) == Some(value)))?;
            Some(left.remove(position).name.clone())
        };
        plan.nodes.iter().filter_map(twin).collect()
    }

    pub(super) fn appraise(&self, set: &[&StateNode], plan: Plan) -> Result<Move, Refusal> {
        if let Some(refusal) = first_unplaced(&plan) {
            return Err(refusal);
        }
        if plan.nodes.len() > self.method.max_new_nodes {
            return Err(Refusal::TooManyNodes);
        }
        if !plan.nodes.is_empty() && set.iter().any(|state_node| state_node.price.is_none()) {
            return Err(Refusal::UnknownPrice);
        }
        let mut found = self.finish(set, plan);
        // A machine without a price still costs something, so removing it outright pays.
        let unpriced = set.iter().any(|state_node| state_node.price.is_none());
        match found.saving {
            _ if unpriced => {}
            saving if saving < NEGLIGIBLE => return Err(Refusal::NoSaving),
            saving if saving < found.toll => return Err(Refusal::SmallSaving { saving, toll: found.toll }),
            _ => {}
        }
        let mut spare = self.above_floors();
        found.plan.nodes.iter().for_each(|node| spare.add(node));
        if !set.iter().all(|state_node| spare.take(state_node)) {
            return Err(Refusal::OnDemandFloor);
        }
        self.keep_cheaper_alternatives(&mut found)?;
        self.check_spot(set, &found.plan)?;
        Ok(found)
    }

    fn finish(&self, set: &[&StateNode], plan: Plan) -> Move {
        let toll = set.iter().map(|state_node| self.toll(state_node)).sum();
        Move { removed: names(set), saving: self.saving(set, &plan.nodes), toll, plan }
    }

    /// USD an hour, before commitments.
    pub(super) fn cost(&self, state_node: &StateNode) -> f64 {
        let extras = self.facts(state_node).map_or(0.0, |facts| {
            let burst = label(state_node, keys::INSTANCE_TYPE).and_then(|name| facts.bursts.get(name));
            let requested =
                || state_node.pods.iter().fold(0, |sum: i64, pod| sum.saturating_add(pod.spec.requests.cpu));
            facts.pool.settings.node_cost + burst.map_or(0.0, |burst| burst.cost(requested()))
        });
        state_node.price.unwrap_or(0.0) + extras
    }

    pub(super) fn saving(&self, set: &[&StateNode], bought: &[PlannedNode]) -> f64 {
        let before: f64 = set.iter().map(|state_node| self.cost(state_node)).sum();
        let after: f64 =
            bought.iter().map(|node| node.offering.price + node.extras.node_cost + node.extras.burst_surcharge).sum();
        let commitments = &self.snapshot.settings.commitments;
        if commitments.is_empty() {
            return before - after;
        }
        let gone: BTreeSet<_> = set.iter().map(|state_node| &state_node.name).collect();
        let state_nodes = || self.snapshot.state_nodes.iter().map(|state_node| &**state_node);
        let covered_before = Credits::unspent(commitments).pay_state_nodes(state_nodes());
        let mut credits = Credits::unspent(commitments);
        let covered_after = credits
            .pay_state_nodes(state_nodes().filter(|state_node| !gone.contains(&state_node.name)))
            + bought.iter().map(|node| credits.pay(&node.instance_type, &node.offering)).sum::<f64>();
        (before - covered_before) - (after - covered_after)
    }

    /// What removing a host must save.
    pub(super) fn toll(&self, state_node: &StateNode) -> f64 {
        let Some(facts) = self.facts(state_node) else { return 0.0 };
        let settings = &facts.pool.settings.disruption;
        let mut weight = 0.0;
        let mut worn = 0.0;
        for pod in self.pods(state_node) {
            let owner = pod.owner.as_ref().filter(|_| !self.wear.is_empty());
            let wear = owner.and_then(|owner| self.wear.get(&(pod.namespace.clone(), owner.name.clone())));
            weight += eviction_weight(pod);
            worn += eviction_weight(pod) * wear.unwrap_or(&1.0);
        }
        (settings.min_saving_per_pod * worn)
            .max(settings.min_saving_share * self.cost(state_node))
            .max(BALANCE * facts.cost_per_weight * weight)
    }

    /// Drops the alternatives with which the move would save nothing.
    fn keep_cheaper_alternatives(&self, found: &mut Move) -> Result<(), Refusal> {
        let margin = 1.0 + (found.saving - NEGLIGIBLE / 2.0) / found.plan.hourly_cost().max(NEGLIGIBLE);
        for node in &mut found.plan.nodes {
            let Some(facts) = self.pools.get(node.pool.as_str()) else { continue };
            let own = &node.offering;
            let listed = node.alternatives.len();
            node.alternatives.retain(|name| {
                let mut offerings = facts.machine(name).into_iter().flat_map(|machine| &machine.offerings);
                *name == node.instance_type
                    || offerings.any(|other| {
                        other.zone == own.zone
                            && other.capacity_type == own.capacity_type
                            && other.price < own.price * margin
                    })
            });
            for wanted in facts.pool.template.requirements.iter().filter(|_| node.alternatives.len() < listed) {
                let value = |name: &String| facts.machine(name)?.labels.get(&wanted.key);
                let values = node.alternatives.iter().filter_map(value).collect::<BTreeSet<_>>().len();
                if (1..wanted.min_values.unwrap_or(0) as usize).contains(&values) {
                    return Err(Refusal::MinValues(wanted.key.clone()));
                }
            }
        }
        Ok(())
    }

    /// Without a floor, one spot node would step down to ever cheaper markets, which are the most often reclaimed.
    fn check_spot(&self, set: &[&StateNode], plan: &Plan) -> Result<(), Refusal> {
        let spot = plan.nodes.iter().filter(|node| node.offering.capacity_type == CapacityType::Spot);
        let Some(found) = spot
            .map(|node| node.alternatives.len().max(1))
            .min()
            .filter(|_| set.iter().all(|state_node| is_spot(state_node)))
        else {
            return Ok(());
        };
        if !self.snapshot.settings.gates.spot_to_spot_consolidation {
            return Err(Refusal::SpotGate);
        }
        let wanted = match set {
            [only] => self.facts(only).map_or(0, |facts| facts.pool.settings.disruption.spot_to_spot_min_types),
            _ => 0,
        };
        if found < wanted as usize { Err(Refusal::FewSpotTypes { found, wanted }) } else { Ok(()) }
    }

    pub(super) fn above_floors(&self) -> AboveFloors {
        let with_floor = self.pools.values().map(|facts| facts.pool).filter(|pool| pool.settings.on_demand_floor > 0);
        let spare = with_floor.filter_map(|pool| {
            let (spot, other): (Vec<_>, Vec<_>) =
                members(self.snapshot, pool).partition(|state_node| is_spot(state_node));
            (!spot.is_empty())
                .then(|| (pool.name.clone(), other.len() as i64 - i64::from(pool.settings.on_demand_floor)))
        });
        AboveFloors(spare.collect())
    }
}

/// For each pool that has both spot nodes and a floor: how many other nodes it has beyond the floor.
pub(super) struct AboveFloors(BTreeMap<String, i64>);

impl AboveFloors {
    fn add(&mut self, node: &PlannedNode) {
        if let Some(spare) = self.0.get_mut(&node.pool).filter(|_| node.offering.capacity_type != CapacityType::Spot) {
            *spare += 1;
        }
    }

    /// Counts a host as gone, if the floor allows that.
    pub fn take(&mut self, state_node: &StateNode) -> bool {
        let spare = state_node.pool.as_ref().filter(|_| !is_spot(state_node)).and_then(|pool| self.0.get_mut(pool));
        spare.is_none_or(|spare| {
            *spare -= 1;
            *spare >= 0
        })
    }
}

pub(super) fn names(set: &[&StateNode]) -> Vec<String> {
    set.iter().map(|state_node| state_node.name.clone()).collect()
}

pub(super) fn label<'h>(state_node: &'h StateNode, key: &str) -> Option<&'h str> {
    state_node.labels.get(key).map(String::as_str)
}

fn is_spot(state_node: &StateNode) -> bool {
    CapacityType::from_labels(&state_node.labels) == Some(CapacityType::Spot)
}

fn members<'s>(snapshot: &'s Snapshot, pool: &NodePool) -> impl Iterator<Item = &'s Arc<StateNode>> {
    snapshot
        .state_nodes
        .iter()
        .filter(|state_node| state_node.pool.as_ref() == Some(&pool.name) && state_node.state != NodePhase::Leaving)
}

fn first_unplaced(plan: &Plan) -> Option<Refusal> {
    plan.unplaced
        .iter()
        .find_map(|left| Some(Refusal::Unplaced { pod: left.pods.first()?.id(), reason: left.reason.clone() }))
}

/// 1 for an ordinary pod. Its priority and deletion cost count on Karpenter's scale.
fn eviction_weight(pod: &Pod) -> f64 {
    let raised =
        f64::from(pod.spec.deletion_cost) / f64::from(1 << 27) + f64::from(pod.spec.priority) / f64::from(1 << 25);
    (1.0 + raised).clamp(0.1, 10.0)
}

fn cost_per_weight(snapshot: &Snapshot, pool: &NodePool) -> f64 {
    if pool.disruption.policy != ConsolidationPolicy::Balanced {
        return 0.0;
    }
    let cost: f64 = members(snapshot, pool).filter_map(|state_node| state_node.price).sum();
    let pods = members(snapshot, pool).flat_map(|state_node| &state_node.pods).filter(|pod| pod.is_movable());
    cost / pods.map(|pod| eviction_weight(pod)).sum::<f64>().max(1.0)
}
