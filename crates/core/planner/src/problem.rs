//! The scheduling problem: a snapshot, compiled into the numbers and bit sets that placing pods
//! needs.
//!
//! Pods that are alike form a [`ReplicaGroup`]. Each group has one [`SchedulingClass`] for each
//! step of preference relaxation. A class has a *mask*: the bit set of the [`PlacementTargets`]
//! (offers and existing nodes) that are feasible for it. Nothing here changes once it is built.

mod claims;
mod classes;
mod daemons;
mod folded_labels;
mod future_daemons;
mod offers;
mod open_labels;
mod placeholders;
mod preferences;
mod replica_groups;
mod running_pods;
mod targets;
mod topology;
mod topology_groups;
mod useful_types;

use std::cell::OnceCell;
use std::rc::Rc;

use fixedbitset::FixedBitSet;
use itertools::Itertools;
use joiner_model::{NodePhase, Snapshot, StateNode};

use self::claims::PendingClaims;
use self::classes::ClassBuilder;
pub use self::classes::{
    DomainPartition, SchedulingClass, daemon_hostname_counts, is_below_cutoff, windows,
};
use self::daemons::{DaemonPlacement, NodeShapes};
use self::folded_labels::FoldedLabels;
pub use self::folded_labels::NeededValues;
pub use self::offers::{Offer, is_of_offering, takes_new_pods, why_empty};
use self::open_labels::RequestedLabels;
pub use self::replica_groups::{ReplicaGroup, Workload, is_replica, workload_of};
use self::running_pods::RunningPods;
pub use self::targets::{PlacementTargets, TargetSet};
pub use self::topology::{RuleKind, Topology, TopologyRule};
pub use self::topology_groups::TopologyGroup;
use self::topology_groups::TopologyGroupIndex;
use self::useful_types::{SmallTypes, UsefulTypes};
use crate::domain_counts::DomainCounts;
use crate::hostname_counts::{HostnameCounts, HostnameRules};
use crate::intern::Numbering;
use crate::limits::PlanLimits;
use crate::resources::{ResourceDimensions, ResourceVector};

/// Everything that is known before the first pod is placed.
pub struct SchedulingProblem<'a> {
    pub snapshot: &'a Snapshot,
    /// The resources that the pending pods request.
    pub dimensions: ResourceDimensions<'a>,
    pub targets: PlacementTargets<'a>,
    /// The available offers of each [`Offer::claim_group`], cheapest first.
    pub claim_groups: Vec<Vec<usize>>,
    pub daemons: Vec<DaemonPlacement<'a>>,
    /// The room that each offer has for pods.
    pub node_shapes: NodeShapes,
    pub limits: PlanLimits<'a>,
    pub topology: Topology<'a>,
    pub replica_groups: Vec<ReplicaGroup<'a>>,
    /// The distinct resource requests of the pending pods.
    pub requests: Numbering<ResourceVector>,
    /// For each replica group, the index of its request in `requests`.
    pub request_of: Vec<usize>,
    /// The classes of each replica group in turn, from the strictest to the most relaxed.
    pub classes: Vec<SchedulingClass>,
    /// For each replica group, the index of its strictest class.
    pub first_class: Vec<usize>,
    /// The distinct sets of feasible targets. Everything else refers to a mask by its index here.
    pub masks: Numbering<TargetSet>,
    pools_of_mask: Vec<OnceCell<FixedBitSet>>,
    /// The distinct sets of per-node rules, which are also referred to by index.
    pub hostname_rules: Numbering<HostnameRules>,
    /// The counts of the pods that already run, before any pending pod is placed.
    pub domain_counts: DomainCounts,
    /// For each existing node, the counts of the pods that run on it.
    pub state_node_counts: Vec<HostnameCounts>,
    /// For each existing node, the resources that are still free.
    pub state_node_rooms: Vec<ResourceVector>,
    /// Some shared disk has several leaders, which each count its attachment.
    pub overcounts_disks: bool,
}

impl<'a> SchedulingProblem<'a> {
    pub fn new(snapshot: &'a Snapshot) -> Self {
        let useful = UsefulTypes::of(snapshot);
        Self::with_types(snapshot, useful.as_ref(), SmallTypes::Listed, None)
    }

    /// Builds the problem for a second try. Each shared disk has one leader, if possible among the
    /// pending pods with these indices, and spreads may count nodes as domains.
    pub fn exact(snapshot: &'a Snapshot, leaders: &FixedBitSet) -> Self {
        let useful = UsefulTypes::of(snapshot);
        Self::with_types(snapshot, useful.as_ref(), SmallTypes::Listed, Some(leaders))
    }

    /// Builds the problem without the instance types that are too small for every pending pod, if
    /// those can be told.
    ///
    /// It gives the same plan, but cannot explain an unschedulable pod.
    pub fn lean(snapshot: &'a Snapshot) -> Option<Self> {
        let useful = UsefulTypes::of(snapshot)?;
        Some(Self::with_types(
            snapshot,
            Some(&useful),
            SmallTypes::LeftOut,
            None,
        ))
    }

    fn with_types(
        snapshot: &'a Snapshot,
        useful: Option<&UsefulTypes>,
        small_types: SmallTypes,
        leaders: Option<&FixedBitSet>,
    ) -> Self {
        let claims = PendingClaims::new(snapshot, leaders);
        let replica_groups = replica_groups::replica_groups(snapshot, claims.by_pod);
        let requested_labels = requested_labels(snapshot, &replica_groups);
        let targets = PlacementTargets::new(
            snapshot.pools.len(),
            offers::offers(snapshot, &requested_labels, useful, small_types),
            state_nodes_in_order(snapshot),
            requested_labels.folded,
        );
        let drivers = replica_groups
            .iter()
            .flat_map(|replica_group| replica_group.volumes.by_driver.keys().copied())
            .collect();
        let dimensions = ResourceDimensions::new(
            replica_groups
                .iter()
                .map(|replica_group| &replica_group.spec.requests),
            drivers,
            claims.counters,
        );
        let mut requests = Numbering::default();
        let request_of: Vec<_> = (replica_groups.iter())
            .map(|replica_group| {
                requests.intern(dimensions.request_with(
                    &replica_group.spec.requests,
                    &replica_group.volumes.by_driver,
                    &replica_group.volumes.counters,
                ))
            })
            .collect();

        // Every topology group must be registered before the groups of any pod are looked up.
        let mut topology = Topology::new(leaders.is_some());
        let mut levels_by_group =
            levels_by_group(snapshot, &targets, &replica_groups, &mut topology);
        let running_pods = RunningPods::new(&targets, &mut topology);
        let mut daemons = daemons(snapshot, &targets, &mut topology);
        let index = TopologyGroupIndex::new(&topology.groups, &snapshot.namespaces);
        for daemon in &mut daemons {
            daemon.member_of = index.groups_of(&daemon.set.namespace, &daemon.set.spec);
        }
        let mut memberships: Vec<Rc<[usize]>> = replica_groups
            .iter()
            .map(|replica_group| {
                let mut groups =
                    index.groups_of(&replica_group.sample.namespace, replica_group.spec);
                groups.extend(topology.groups_tied_by(&replica_group.volumes.ties));
                groups.sort_unstable();
                groups.dedup();
                groups.into()
            })
            .collect();
        let rules = || {
            levels_by_group
                .iter()
                .flatten()
                .flat_map(|(_, rules)| rules)
        };
        let mut relevant = FixedBitSet::with_capacity(topology.groups.values().len());
        relevant.extend(
            rules()
                .flat_map(|rule| [rule.group, topology.counted_and_exempt(rule.group).0])
                .chain(memberships.iter().flat_map(|groups| groups.iter().copied())),
        );
        let (mut domain_counts, state_node_counts) =
            running_pods.count(&targets, &topology, &index, &relevant);
        crate::leaving::anchor_groups(
            snapshot,
            &topology,
            &replica_groups,
            &memberships,
            &mut domain_counts,
        );
        let affinity_groups = rules()
            .filter(|rule| rule.kind == RuleKind::Affinity && topology.is_on_hostname(rule.group));
        let affinity_groups = affinity_groups.map(|rule| rule.group).collect();
        future_daemons::count(
            &targets,
            &daemons,
            &mut topology,
            &mut levels_by_group,
            &mut memberships,
            &mut domain_counts,
        );

        let node_shapes =
            NodeShapes::new(snapshot, &targets, &daemons, &dimensions, requests.values());
        let (state_node_rooms, preempting) = placeholders::rooms_and_preempting_targets(
            snapshot,
            &targets,
            &daemons,
            &dimensions,
            &requests,
            &request_of,
            &replica_groups,
        );
        let mut builder = ClassBuilder::new(
            snapshot,
            &targets,
            &topology,
            &daemons,
            &node_shapes,
            affinity_groups,
            preempting,
        );
        let mut classes = Vec::new();
        let mut first_class = Vec::new();
        for (number, relaxation_levels) in levels_by_group.into_iter().enumerate() {
            first_class.push(classes.len());
            let end = classes.len() + relaxation_levels.len();
            for (level, rules) in relaxation_levels {
                let next = if classes.len() + 1 < end {
                    Some(classes.len() + 1)
                } else {
                    None
                };
                classes.push(SchedulingClass {
                    next,
                    ..builder.class(
                        number,
                        &replica_groups[number],
                        &memberships[number],
                        level,
                        rules,
                    )
                });
            }
        }
        let ClassBuilder {
            masks,
            hostname_rules,
            ..
        } = builder;

        Self {
            snapshot,
            dimensions,
            claim_groups: claim_groups(&targets, &node_shapes),
            limits: PlanLimits::new(snapshot, &targets.offers),
            targets,
            daemons,
            node_shapes,
            topology,
            replica_groups,
            requests,
            request_of,
            classes,
            first_class,
            pools_of_mask: vec![OnceCell::new(); masks.values().len()],
            masks,
            hostname_rules,
            domain_counts,
            state_node_counts,
            state_node_rooms,
            overcounts_disks: claims.overcounts_disks,
        }
    }

    pub fn request(&self, class: &SchedulingClass) -> &[i64] {
        &self.requests[self.request_of[class.replica_group]]
    }

    /// Returns the indices of the pools that have an offer in a mask.
    pub fn pools_of(&self, mask: usize) -> &FixedBitSet {
        self.pools_of_mask[mask].get_or_init(|| {
            let offers = self.targets.offers_in(&self.masks[mask]);
            offers
                .map(|offer| self.targets.offers[offer].pool_index)
                .collect()
        })
    }

    /// Returns the class of a replica group in which every preference has been relaxed.
    pub fn last_class(&self, replica_group: usize) -> &SchedulingClass {
        &self.classes[self
            .first_class
            .get(replica_group + 1)
            .unwrap_or(&self.classes.len())
            - 1]
    }

    /// Returns the hourly cost of an offer whose pods request this much CPU.
    pub fn cost(&self, offer: usize, millicores: i64) -> f64 {
        self.targets.offers[offer].cost + self.surcharge(offer, millicores)
    }

    /// Returns what a burstable type charges for this much CPU, together with that of its
    /// DaemonSets.
    pub fn surcharge(&self, offer: usize, millicores: i64) -> f64 {
        let burst = self.targets.offers[offer].instance_type.burst;
        burst.map_or(0.0, |burst| {
            burst.cost(millicores.saturating_add(self.node_shapes.overhead(offer).cpu))
        })
    }
}

/// Returns every offer of the snapshot, cheapest first, without regard to the pending pods.
pub fn all_offers(snapshot: &Snapshot) -> Vec<Offer<'_>> {
    offers::offers(
        snapshot,
        &RequestedLabels::default(),
        None,
        SmallTypes::Listed,
    )
}

fn requested_labels<'a>(
    snapshot: &'a Snapshot,
    replica_groups: &[ReplicaGroup<'a>],
) -> RequestedLabels<'a> {
    let mut requested_labels = RequestedLabels::default();
    for replica_group in replica_groups {
        requested_labels.note_pod(replica_group.spec);
        replica_group
            .volumes
            .node_terms
            .iter()
            .copied()
            .flatten()
            .for_each(|term| requested_labels.note_selector(term));
    }
    snapshot
        .daemon_sets
        .iter()
        .for_each(|daemon| requested_labels.note_daemon(&daemon.spec));
    for supply in &snapshot.pools {
        requested_labels.note_pool(&supply.pool);
    }
    requested_labels.folded = FoldedLabels::new(snapshot, replica_groups, &requested_labels);
    requested_labels
}

/// Orders the existing nodes as pods try them. Ready nodes come before booting ones, and the
/// busiest come first so that the emptier ones can be consolidated.
fn state_nodes_in_order(snapshot: &Snapshot) -> Vec<&StateNode> {
    let staying = snapshot
        .state_nodes
        .iter()
        .map(|state_node| &**state_node)
        .filter(|state_node| !state_node.is_vacated());
    staying
        .sorted_by_key(|state_node| {
            (
                state_node.state != NodePhase::Ready,
                std::cmp::Reverse(state_node.pods.len()),
            )
        })
        .collect()
}

/// Returns the relaxation levels of each replica group, each with the topology rules that apply at
/// it.
fn levels_by_group<'a>(
    snapshot: &Snapshot,
    targets: &PlacementTargets,
    replica_groups: &[ReplicaGroup<'a>],
    topology: &mut Topology<'a>,
) -> Vec<Vec<(preferences::RelaxationLevel<'a>, Vec<TopologyRule>)>> {
    let ignore_preferences = snapshot.settings.ignore_preferences;
    let has_topology_preferences = |replica_group: &ReplicaGroup| {
        !replica_group.spec.preferred_anti_affinity.is_empty()
            || replica_group
                .spec
                .spread
                .iter()
                .any(|spread| !spread.required)
    };
    let needs_last_resort = targets.has_preference_taints()
        || !windows(targets).is_clear()
        || (!ignore_preferences && replica_groups.iter().any(has_topology_preferences));
    let with_rules = |replica_group: &ReplicaGroup<'a>| {
        let levels = preferences::relaxation_levels(
            replica_group.spec,
            ignore_preferences,
            needs_last_resort,
        )
        .into_iter();
        let with_rules = levels.map(|level| {
            let mut rules = topology.rules(
                targets,
                &replica_group.sample.namespace,
                replica_group.spec,
                &level,
            );
            rules.extend(topology.tie_rules(targets, &replica_group.volumes.ties));
            (level, rules)
        });
        with_rules.collect()
    };
    replica_groups.iter().map(with_rules).collect()
}

/// Works out where each DaemonSet runs. The caller fills in `member_of` once all topology groups
/// are known.
fn daemons<'a>(
    snapshot: &'a Snapshot,
    targets: &PlacementTargets,
    topology: &mut Topology<'a>,
) -> Vec<DaemonPlacement<'a>> {
    let daemons = snapshot.daemon_sets.iter().map(|set| DaemonPlacement {
        set,
        targets: &targets.wanted_by(&set.spec) & &targets.tolerated_by(&set.spec, false),
        rules: topology.symmetric_rules(targets, &set.namespace, &set.spec),
        member_of: Vec::new(),
    });
    daemons.collect()
}

fn claim_groups(targets: &PlacementTargets, node_shapes: &NodeShapes) -> Vec<Vec<usize>> {
    let mut claim_groups = vec![
        Vec::new();
        targets
            .offers
            .iter()
            .map(|offer| offer.claim_group + 1)
            .max()
            .unwrap_or(0)
    ];
    for (index, offer) in targets.offers.iter().enumerate() {
        if offer.available && offer.is_useful && node_shapes.viable.contains(index) {
            claim_groups[offer.claim_group].push(index);
        }
    }
    claim_groups
}
