//! Scheduling classes: where the pods of a replica group may go at one level of preference
//! relaxation.
//!
//! This is the planner's counterpart of kube-scheduler's static filters. Node selectors, node
//! affinity, taints, volume zones and clashes with DaemonSets are evaluated once and kept as a bit
//! set of targets.

use std::rc::Rc;

use fixedbitset::FixedBitSet;
use itertools::Itertools;
use joiner_model::{Preemptors, Requirement, Selector, Snapshot, Toleration, keys};
use rustc_hash::FxHashMap;

use super::claims::Reach;
use super::daemons::{DaemonPlacement, NodeShapes};
use super::preferences::RelaxationLevel;
use super::replica_groups::ReplicaGroup;
use super::targets::{PlacementTargets, TargetSet};
use super::topology::{RuleKind, Topology, TopologyRule};
use crate::domain_counts::TopologyPod;
use crate::hostname_counts::{HostnameCounts, HostnameRules};
use crate::intern::Numbering;
use crate::resources::CPU;

/// The pods of one replica group with the preferences of one [`RelaxationLevel`] treated as
/// required.
pub struct SchedulingClass {
    pub replica_group: usize,
    /// The class of the same pods at the next level of relaxation, if there is one.
    pub next: Option<usize>,
    /// The topology groups that count these pods.
    pub member_of: Rc<[usize]>,
    pub rules: Vec<TopologyRule>,
    /// The index of its per-node rules in the problem.
    pub hostname_rules: usize,
    /// The index of the set of all targets that are feasible for it.
    pub mask: usize,
    /// The feasible targets, split by topology domain.
    pub partitions: Rc<[DomainPartition]>,
    /// The pods have, or are counted by, a rule whose topology key is wider than a node, such as
    /// the zone.
    pub has_domain_rules: bool,
    /// Its pod affinity rules on the hostname. The flag says whether a DaemonSet satisfies the rule
    /// on every new node in `mask`.
    pub hostname_affinity: Vec<(TopologyRule, bool)>,
    /// This is the last level of relaxation, at which other pods' preferences are disregarded too.
    pub last_resort: bool,
    /// The pods have affinity on the hostname, or may satisfy another pod's, and so form bundles.
    pub is_bundled: bool,
}

impl SchedulingClass {
    pub fn topology_pod(&self) -> TopologyPod<'_> {
        TopologyPod {
            member_of: &self.member_of,
            rules: &self.rules,
        }
    }
}

/// The feasible targets of a class that lie in the same domains, so that its topology rules cannot
/// tell them apart. A class without such rules has at most one partition.
pub struct DomainPartition {
    /// The index of the set of these targets.
    pub mask: usize,
    /// All the targets share their topology domains, so this one is used to look them up.
    pub target: usize,
    /// The existing nodes among the targets, as indices into [`PlacementTargets::state_nodes`].
    pub state_nodes: Vec<usize>,
    /// The highest weight among the pools of its offers.
    pub weight: u32,
    /// The lowest cost of a millicore in the pools of that weight.
    pub cpu_cost: f64,
}

/// Everything that the mask of a class depends on. Classes with the same key share one mask.
#[derive(PartialEq, Eq, Hash)]
struct MaskKey<'a> {
    node_selector: &'a Selector,
    node_terms: &'a [Selector],
    tolerations: &'a [Toleration],
    volumes: Vec<&'a [Selector]>,
    reaches: Vec<Reach<'a>>,
    node_term: Option<&'a Selector>,
    node_preferences: Vec<&'a Selector>,
    last_resort: bool,
    below_cutoff: bool,
    preempts_placeholders: bool,
    /// The DaemonSets that the pods cannot share a node with, because of a host port or
    /// anti-affinity.
    clashing_daemons: Vec<usize>,
    /// The DaemonSets that a wider anti-affinity parts them from, each with its topology key.
    parted_daemons: Vec<(usize, usize)>,
    /// For each hostname affinity that DaemonSets can satisfy, those DaemonSets. One of each list
    /// must run on a new node.
    needed_daemons: Vec<Vec<usize>>,
}

/// Builds scheduling classes, and shares masks and partitions between those that are alike.
pub struct ClassBuilder<'b, 'a> {
    snapshot: &'a Snapshot,
    targets: &'b PlacementTargets<'a>,
    topology: &'b Topology<'a>,
    daemons: &'b [DaemonPlacement<'a>],
    daemon_counts: Vec<HostnameCounts>,
    node_shapes: &'b NodeShapes,
    /// The topology groups that some pod must, or would prefer to, share a node with.
    affinity_groups: FixedBitSet,
    /// The targets that take pods at all.
    open: TargetSet,
    /// The targets whose room includes that of placeholder DaemonSets.
    preempting: TargetSet,
    preemptors: Preemptors<'a>,
    mask_by_key: FxHashMap<MaskKey<'a>, usize>,
    partitions_by_keys: FxHashMap<(usize, Vec<usize>), Rc<[DomainPartition]>>,
    pub masks: Numbering<TargetSet>,
    pub hostname_rules: Numbering<HostnameRules>,
}

/// Returns whether the pods' priority is too low for a new node to be bought for them.
pub fn is_below_cutoff(snapshot: &Snapshot, replica_group: &ReplicaGroup) -> bool {
    snapshot.settings.is_below_cutoff(replica_group.spec)
}

/// Returns the counts of a node that holds only this DaemonSet's pod. Spreads do not count
/// DaemonSets.
pub fn daemon_hostname_counts(topology: &Topology, daemon: &DaemonPlacement) -> HostnameCounts {
    let member_of = daemon
        .member_of
        .iter()
        .copied()
        .filter(|group| !topology.groups[*group].is_for_spread());
    let mut hostname_counts = HostnameCounts::default();
    hostname_counts.add(
        &topology.hostname_rules(&member_of.collect_vec(), &daemon.rules),
        1,
    );
    hostname_counts
}

impl<'b, 'a> ClassBuilder<'b, 'a> {
    pub fn new(
        snapshot: &'a Snapshot,
        targets: &'b PlacementTargets<'a>,
        topology: &'b Topology<'a>,
        daemons: &'b [DaemonPlacement<'a>],
        node_shapes: &'b NodeShapes,
        affinity_groups: FixedBitSet,
        preempting: TargetSet,
    ) -> Self {
        let open = targets.filter(|target| match targets.offers.get(target) {
            Some(offer) => {
                offer.available && offer.is_useful && node_shapes.viable.contains(target)
            }
            None => targets.state_nodes[target - targets.offers.len()]
                .state
                .takes_pods(),
        });
        Self {
            snapshot,
            targets,
            topology,
            daemons,
            daemon_counts: daemons
                .iter()
                .map(|daemon| daemon_hostname_counts(topology, daemon))
                .collect(),
            node_shapes,
            affinity_groups,
            open,
            preempting,
            preemptors: Preemptors::of(snapshot),
            mask_by_key: FxHashMap::default(),
            partitions_by_keys: FxHashMap::default(),
            masks: Numbering::default(),
            hostname_rules: Numbering::default(),
        }
    }

    pub fn class(
        &mut self,
        number: usize,
        replica_group: &ReplicaGroup<'a>,
        member_of: &Rc<[usize]>,
        level: RelaxationLevel<'a>,
        rules: Vec<TopologyRule>,
    ) -> SchedulingClass {
        let topology = self.topology;
        let affinities = rules
            .iter()
            .filter(|rule| rule.kind == RuleKind::Affinity && topology.is_on_hostname(rule.group));
        let matching_daemons = |rule: &TopologyRule| {
            self.daemon_counts
                .iter()
                .positions(|hostname_counts| hostname_counts.members(rule.group) > 0)
                .collect_vec()
        };
        let affinities = affinities
            .map(|rule| (*rule, matching_daemons(rule)))
            .collect_vec();
        let folded = &self.targets.folded;
        let needed = folded.needed_by(replica_group.spec, &level.node_preferences);
        let hostname_rules = HostnameRules {
            open_labels: needed.iter().map(|(needed, _)| *needed).collect(),
            last_resort: level.last_resort,
            pinned: !affinities.is_empty()
                || member_of
                    .iter()
                    .any(|group| self.affinity_groups.contains(*group)),
            ..topology.hostname_rules(member_of, &rules)
        };
        let hostname_affinity = affinities
            .iter()
            .map(|(rule, matching_daemons)| (*rule, !matching_daemons.is_empty()))
            .collect();
        let last_resort = level.last_resort;
        let mask_key = MaskKey {
            node_selector: &replica_group.spec.node_selector,
            node_terms: &replica_group.spec.node_terms,
            tolerations: &replica_group.spec.tolerations,
            volumes: replica_group.volumes.node_terms.clone(),
            reaches: replica_group.volumes.reaches.clone(),
            node_term: level.node_term,
            node_preferences: level.node_preferences,
            last_resort: level.last_resort,
            below_cutoff: is_below_cutoff(self.snapshot, replica_group),
            preempts_placeholders: self.preemptors.includes(replica_group.sample),
            clashing_daemons: self
                .daemon_counts
                .iter()
                .positions(|hostname_counts| hostname_counts.allows(&hostname_rules) == 0)
                .collect(),
            parted_daemons: (self.daemons.iter().enumerate())
                .flat_map(|(number, daemon)| {
                    let keys = daemon.keys_parting_from(
                        topology,
                        TopologyPod {
                            member_of,
                            rules: &rules,
                        },
                    );
                    keys.into_iter().map(move |key| (number, key))
                })
                .collect(),
            needed_daemons: affinities
                .into_iter()
                .map(|(_, matching_daemons)| matching_daemons)
                .filter(|matching_daemons| !matching_daemons.is_empty())
                .collect(),
        };
        let mask = self.mask_by_key.get(&mask_key).copied().unwrap_or_else(|| {
            let mask = self
                .masks
                .intern(self.feasible_targets(replica_group, &mask_key));
            self.mask_by_key.insert(mask_key, mask);
            mask
        });
        let groups = member_of
            .iter()
            .copied()
            .chain(rules.iter().map(|rule| rule.group));
        let topology_keys = groups
            .filter_map(|group| topology.groups[group].topology_key())
            .sorted_unstable()
            .dedup()
            .collect_vec();
        SchedulingClass {
            replica_group: number,
            next: None,
            member_of: Rc::clone(member_of),
            rules,
            is_bundled: hostname_rules.pinned,
            hostname_rules: self.hostname_rules.intern(hostname_rules),
            mask,
            has_domain_rules: !topology_keys.is_empty(),
            partitions: self.partitions(mask, topology_keys),
            hostname_affinity,
            last_resort,
        }
    }

    fn feasible_targets(
        &self,
        replica_group: &ReplicaGroup<'a>,
        mask_key: &MaskKey<'a>,
    ) -> TargetSet {
        let targets = self.targets;
        let mut allowed = &self.open & &targets.wanted_by(replica_group.spec);
        allowed.intersect_with(&targets.tolerated_by(replica_group.spec, !mask_key.last_resort));
        mask_key
            .volumes
            .iter()
            .for_each(|terms| allowed.intersect_with(&targets.selected_by_any(terms)));
        for reach in &mask_key.reaches {
            allowed.intersect_with(&reach.targets(targets));
        }
        mask_key
            .node_preferences
            .iter()
            .for_each(|term| allowed.intersect_with(&targets.selected_by(term)));
        mask_key
            .clashing_daemons
            .iter()
            .for_each(|daemon| allowed.difference_with(&self.daemons[*daemon].targets));
        for &(daemon, key) in &mask_key.parted_daemons {
            let labelled = targets.labelled(self.topology.topology_keys[key].key);
            allowed.difference_with(&(&self.daemons[daemon].targets & &labelled));
        }
        for matching_daemons in &mask_key.needed_daemons {
            let with_daemon = matching_daemons
                .iter()
                .fold(targets.none(), |with_daemon, daemon| {
                    &with_daemon | &self.daemons[*daemon].targets
                });
            targets.restrict_offers(&mut allowed, with_daemon);
        }
        if let Some(term) = mask_key.node_term {
            targets.restrict_offers(&mut allowed, targets.selected_by(term));
        }
        // Two requirements may each list a value of one stand-in, and yet have no value in common.
        let preferences = &mask_key.node_preferences;
        for (_, common) in targets.folded.needed_by(replica_group.spec, preferences) {
            targets.restrict_offers(&mut allowed, targets.meeting(&common));
        }
        if !mask_key.preempts_placeholders {
            allowed.difference_with(&self.preempting);
        }
        if mask_key.below_cutoff {
            targets.restrict_offers(&mut allowed, targets.none());
        }
        // A pod that names no operating system almost always has a Linux image, so it gets a
        // Windows node only as a last resort.
        if !mask_key.last_resort {
            let mut elsewhere = allowed.clone();
            elsewhere.difference_with(&windows(targets));
            if targets.offers_in(&elsewhere).next().is_some() {
                return elsewhere;
            }
        }
        allowed
    }

    /// Splits a mask by the domains of these topology keys.
    fn partitions(&mut self, mask: usize, topology_keys: Vec<usize>) -> Rc<[DomainPartition]> {
        let key = (mask, topology_keys);
        if let Some(partitions) = self.partitions_by_keys.get(&key) {
            return Rc::clone(partitions);
        }
        let mut parts = vec![self.masks[mask].ones().collect_vec()];
        for topology_key in key
            .1
            .iter()
            .map(|topology_key| &self.topology.topology_keys[*topology_key])
        {
            let split = |mut part: Vec<usize>| {
                part.sort_by_key(|target| topology_key.domain(*target));
                part.chunk_by(|a, b| topology_key.domain(*a) == topology_key.domain(*b))
                    .map(<[usize]>::to_vec)
                    .collect_vec()
            };
            parts = parts.into_iter().flat_map(split).collect();
        }
        let partitions: Rc<[DomainPartition]> = parts
            .iter()
            .filter(|part| !part.is_empty())
            .map(|part| self.partition(part))
            .collect();
        self.partitions_by_keys.insert(key, Rc::clone(&partitions));
        partitions
    }

    fn partition(&mut self, part: &[usize]) -> DomainPartition {
        let all_offers = &self.targets.offers;
        let (offers, state_nodes) =
            part.split_at(part.partition_point(|target| *target < all_offers.len()));
        let weight = offers
            .iter()
            .map(|offer| all_offers[*offer].pool.weight)
            .max()
            .unwrap_or(0);
        let cpu_costs = (offers
            .iter()
            .filter(|offer| all_offers[**offer].pool.weight == weight))
        .map(|offer| {
            all_offers[*offer].cost / self.node_shapes.space(*offer).room[CPU].max(1) as f64
        });
        let mut set = self.targets.none();
        set.extend(part.iter().copied());
        DomainPartition {
            target: part[0],
            state_nodes: state_nodes
                .iter()
                .map(|target| target - all_offers.len())
                .collect(),
            weight,
            cpu_cost: cpu_costs.fold(f64::INFINITY, f64::min),
            mask: self.masks.intern(set),
        }
    }
}

/// Returns the targets that run Windows.
pub fn windows(targets: &PlacementTargets) -> TargetSet {
    targets.meeting(&Requirement::equals(keys::OS, "windows"))
}
