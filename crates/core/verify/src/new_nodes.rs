//! Checks that each new node can be launched within the limits, and holds its pods whichever of its
//! instance types EC2 gives.

use std::collections::{BTreeMap, BTreeSet};

use joiner_model::{
    CapacityType, InstanceType, Labels, Limits, NodePool, Offering, PlannedNode, PoolSupply,
    Preemptors, Requirement, Resources, Snapshot, keys,
};
use rustc_hash::FxHashMap;

use crate::fit::{NodeRoom, PodLoad};
use crate::node_view::{LaunchOption, NodeView};
use crate::{Rule, Violation};

const PRICE_TOLERANCE: f64 = 1e-9;

/// Checks the new nodes. Returns those whose pool and instance type exist, for the topology rules.
pub(crate) fn check<'a>(
    snapshot: &'a Snapshot,
    nodes: &'a [PlannedNode],
    violations: &mut Vec<Violation>,
) -> Vec<(NodeView<'a>, &'a PlannedNode)> {
    let mut checkers: BTreeMap<&str, PoolChecker> = BTreeMap::new();
    let mut slots: BTreeMap<&str, (u32, u32)> = BTreeMap::new();
    let preemptors = Preemptors::of(snapshot);
    let mut views = Vec::new();
    for node in nodes {
        let Some(supply) = snapshot
            .pools
            .iter()
            .find(|supply| supply.pool.name == node.pool && can_launch(supply))
        else {
            violations.push(Violation::of_node(
                &node.name,
                Rule::PoolClosed(node.pool.clone()),
            ));
            continue;
        };
        let checker = checkers
            .entry(&node.pool)
            .or_insert_with(|| PoolChecker::new(snapshot, supply));
        let Some(launch) = checker.check_purchase(node, &preemptors, violations) else {
            continue;
        };
        if let Some(held) = &launch.offering.reservation {
            slots.entry(&held.id).or_insert((held.free_slots, 0)).1 += 1;
        }
        views.push((launch.named(&node.name), node));
    }
    for (id, (free, taken)) in slots.into_iter().filter(|(_, (free, taken))| taken > free) {
        violations.push(Violation::of_plan(Rule::ReservationFull {
            id: id.to_owned(),
            free,
            taken,
        }));
    }
    for (name, checker) in &checkers {
        check_limits(
            snapshot,
            Some(name),
            &checker.pool.limits,
            &checker.bought,
            violations,
        );
    }
    let bought = checkers.values().map(|checker| &checker.bought).sum();
    check_limits(
        snapshot,
        None,
        &snapshot.settings.cluster_limits,
        &bought,
        violations,
    );
    views
}

fn can_launch(supply: &PoolSupply) -> bool {
    supply.blocked.is_none() && supply.pool.replicas.is_none() && supply.pool.deleted.is_none()
}

/// Checks the limits of a pool or, with `None`, of the cluster. A limit that is already exceeded is
/// a violation only if the plan adds to it.
fn check_limits(
    snapshot: &Snapshot,
    pool: Option<&str>,
    limits: &Limits,
    bought: &Resources,
    violations: &mut Vec<Violation>,
) {
    for (resource, &limit) in limits
        .iter()
        .filter(|(resource, _)| bought.get(resource) > 0)
    {
        let state_nodes = snapshot.state_nodes.iter().filter(|state_node| {
            state_node
                .pool
                .as_deref()
                .is_some_and(|own| pool.is_none_or(|pool| pool == own))
        });
        let amounts = state_nodes.map(|state_node| {
            if resource == keys::NODES {
                1
            } else {
                state_node.capacity.get(resource)
            }
        });
        let total = amounts.fold(bought.get(resource), i64::saturating_add);
        if total > limit {
            let rule = Rule::Limit {
                pool: pool.map(str::to_owned),
                resource: resource.clone(),
                total,
                limit,
            };
            violations.push(Violation::of_plan(rule));
        }
    }
}

/// Where a node is launched: its zone, capacity type, reservation and chosen labels. The flag says
/// whether its pods preempt placeholder DaemonSets.
type LaunchLocation<'a> = (&'a str, CapacityType, Option<&'a str>, &'a Labels, bool);

/// An instance type at one location, with the room that its DaemonSets leave.
type CheckedType<'a> = (LaunchOption<'a>, NodeRoom<'a>);

/// Checks the new nodes of one pool.
struct PoolChecker<'a> {
    snapshot: &'a Snapshot,
    pool: &'a NodePool,
    types: FxHashMap<&'a str, &'a InstanceType>,
    /// The pool's `minValues` on those keys that instance types decide.
    min_values: Vec<(&'a str, u32)>,
    /// The result for each instance type at each location, so that it is checked once. `None` means
    /// that the type is not offered there.
    checked: FxHashMap<LaunchLocation<'a>, FxHashMap<&'a str, Option<CheckedType<'a>>>>,
    /// The capacity of the new nodes, with their number as one more resource.
    bought: Resources,
}

impl<'a> PoolChecker<'a> {
    fn new(snapshot: &'a Snapshot, supply: &'a PoolSupply) -> Self {
        let by_type = |key: &str| {
            supply
                .types
                .iter()
                .any(|instance_type| instance_type.labels.contains_key(key))
        };
        let requirements = supply.pool.template.requirements.iter();
        let min_values = requirements
            .filter_map(|requirement| Some((requirement.key.as_str(), requirement.min_values?)));
        Self {
            snapshot,
            pool: &supply.pool,
            types: supply
                .types
                .iter()
                .map(|instance_type| (instance_type.name.as_str(), instance_type))
                .collect(),
            min_values: min_values.filter(|(key, _)| by_type(key)).collect(),
            checked: FxHashMap::default(),
            bought: Resources::default(),
        }
    }

    fn check_purchase(
        &mut self,
        node: &'a PlannedNode,
        preemptors: &Preemptors,
        violations: &mut Vec<Violation>,
    ) -> Option<LaunchOption<'a>> {
        let preempts = (node.pods.iter()).all(|pod| preemptors.includes(pod));
        let location = (
            &*node.offering.zone,
            node.offering.capacity_type,
            reservation_id(&node.offering),
            &node.chosen_labels,
            preempts,
        );
        let mut checked = self.checked.remove(&location).unwrap_or_default();
        let others = node
            .alternatives
            .iter()
            .filter(|name| **name != node.instance_type);
        let names = [&node.instance_type].into_iter().chain(others);
        for name in names.clone() {
            checked
                .entry(name)
                .or_insert_with(|| self.check_type(node, name, preempts, violations));
        }
        let own = checked[node.instance_type.as_str()]
            .as_ref()
            .map(|(launch, _)| *launch);
        if let Some(own) = own {
            let offered: Vec<_> = names
                .filter_map(|name| checked[name.as_str()].as_ref())
                .collect();
            self.check_node(node, own, violations);
            self.check_alternatives(node, own, &offered, violations);
            let mut largest = Resources::from_iter([(keys::NODES, 1)]);
            offered
                .iter()
                .for_each(|(launch, _)| largest.raise_to(&launch.instance_type.capacity));
            self.bought += &largest;
        }
        self.checked.insert(location, checked);
        own
    }

    /// Checks that the pool may launch this type where `node` is, and works out the room that its
    /// DaemonSets leave.
    fn check_type(
        &self,
        node: &'a PlannedNode,
        name: &str,
        preempts: bool,
        violations: &mut Vec<Violation>,
    ) -> Option<CheckedType<'a>> {
        let mut report = |rule| violations.push(Violation::of_node(&node.name, rule));
        let found = self.types.get(name).and_then(|instance_type| {
            Some((
                *instance_type,
                instance_type
                    .offerings
                    .iter()
                    .find(|offering| is_same_offering(offering, &node.offering))?,
            ))
        });
        let Some((instance_type, offering)) = found else {
            report(Rule::NotOffered(name.to_owned()));
            return None;
        };
        let launch = LaunchOption {
            pool: self.pool,
            instance_type,
            offering,
            chosen: &node.chosen_labels,
        };
        if self
            .snapshot
            .unavailable_offerings
            .iter()
            .any(|unavailable| unavailable.covers(&self.pool.template.node_class, name, offering))
        {
            report(Rule::Unavailable(name.to_owned()));
        }
        if let Some(requirement) = unmet_by(launch, |_| true) {
            report(Rule::PoolRequirement {
                instance_type: name.to_owned(),
                requirement,
            });
        }
        let mut room = NodeRoom::new(&instance_type.allocatable, &instance_type.volume_limits);
        let daemons = self
            .snapshot
            .daemon_sets
            .iter()
            .filter(|daemon| launch.named(&node.name).runs(&daemon.spec));
        for daemon in daemons {
            room.reserve(&daemon.spec);
            if preempts && self.snapshot.settings.is_below_cutoff(&daemon.spec) {
                room.preempt(&daemon.spec);
            }
        }
        Some((launch, room))
    }

    fn check_node(&self, node: &PlannedNode, own: LaunchOption, violations: &mut Vec<Violation>) {
        let mut report = |rule| violations.push(Violation::of_node(&node.name, rule));
        if node
            .alternatives
            .first()
            .is_some_and(|first| *first != node.instance_type)
        {
            report(Rule::AlternativeOrder);
        }
        let planned = node.offering.price;
        let offered = own.offering.price;
        if planned.is_nan() || (planned - offered).abs() > PRICE_TOLERANCE {
            report(Rule::Price { planned, offered });
        }
        for key in node
            .chosen_labels
            .keys()
            .filter(|key| !is_open(self.pool, key) && *key != keys::TENANCY)
        {
            report(Rule::LabelNotOpen(key.clone()));
        }
        let daemon_sets = &self.snapshot.daemon_sets;
        let minds_zone = !node.fallback_zones.is_empty()
            && (node.pods.iter().any(|pod| pod.minds_zone())
                || daemon_sets.iter().any(|set| set.spec.minds_zone()));
        for zone in &node.fallback_zones {
            let offering = Offering {
                zone: zone.clone(),
                ..own.offering.clone()
            };
            let there = LaunchOption {
                offering: &offering,
                ..own
            };
            if minds_zone || unmet_by(there, |key| key == keys::ZONE).is_some() {
                report(Rule::FallbackZone(zone.clone()));
            }
        }
        let cutoff = self.snapshot.settings.priority_cutoff.unwrap_or(i32::MIN);
        let too_low = node.pods.iter().find(|pod| pod.spec.priority < cutoff);
        violations.extend(too_low.map(|pod| Violation::new(&node.name, pod, Rule::PriorityCutoff)));
    }

    fn check_alternatives(
        &self,
        node: &PlannedNode,
        own: LaunchOption,
        offered: &[&CheckedType],
        violations: &mut Vec<Violation>,
    ) {
        let load = PodLoad::new(
            &self.snapshot.storage,
            own.named(&node.name),
            node.pods.iter().map(|pod| &**pod),
            violations,
        );
        let topology_keys: BTreeSet<_> = (load
            .samples
            .iter()
            .flat_map(|pod| crate::topology::keys_of(&pod.spec)))
        .filter(|key| ![keys::HOSTNAME, keys::ZONE].contains(key))
        .collect();
        for (launch, room) in offered {
            load.check(launch.named(&node.name), room, violations);
            if let Some(key) = topology_keys
                .iter()
                .find(|key| launch.label(key) != own.label(key))
            {
                let rule = Rule::AlternativeDomain {
                    instance_type: launch.instance_type.name.clone(),
                    key: (*key).to_owned(),
                };
                violations.push(Violation::of_node(&node.name, rule));
            }
        }
        let relaxed = node.min_values_relaxed && self.snapshot.settings.min_values_best_effort;
        if relaxed || node.offering.capacity_type == CapacityType::Reserved {
            return;
        }
        for &(key, wanted) in &self.min_values {
            let found = offered
                .iter()
                .filter_map(|(launch, _)| launch.label(key))
                .collect::<BTreeSet<_>>()
                .len();
            if found < wanted as usize {
                violations.push(Violation::of_node(
                    &node.name,
                    Rule::MinValues {
                        key: key.to_owned(),
                        found,
                        wanted,
                    },
                ));
            }
        }
    }
}

fn reservation_id(offering: &Offering) -> Option<&str> {
    offering.reservation.as_ref().map(|held| held.id.as_str())
}

fn is_same_offering(one: &Offering, other: &Offering) -> bool {
    one.capacity_type == other.capacity_type
        && one.zone == other.zone
        && reservation_id(one) == reservation_id(other)
}

/// Returns whether the pool leaves a label open, so that the plan picks its value from the pool's
/// requirements.
pub(crate) fn is_open(pool: &NodePool, key: &str) -> bool {
    !keys::is_set_by_instance(key)
        && !pool.template.labels.contains_key(key)
        && pool
            .template
            .requirements
            .iter()
            .any(|requirement| requirement.key == key)
}

/// Returns the first requirement of its pool that a launch fails. A template label that the
/// instance contradicts counts as a failed requirement.
pub(crate) fn unmet_by(
    launch: LaunchOption,
    matters: impl Fn(&str) -> bool,
) -> Option<Requirement> {
    let template = &launch.pool.template;
    let fails = |requirement: &&Requirement| {
        !requirement.accepts(launch.label(&requirement.key)) && matters(&requirement.key)
    };
    template
        .requirements
        .iter()
        .find(fails)
        .cloned()
        .or_else(|| {
            let (key, value) = template
                .labels
                .iter()
                .find(|(key, value)| launch.label(key) != Some(value))?;
            Some(Requirement::equals(key, value))
        })
}
