//! Has pod affinity and anti-affinity over zones count the DaemonSet pods that new nodes bring.
//!
//! Which nodes are bought is not known while pods get their domains. But a pod that is assigned to
//! offers which run a DaemonSet is sure to bring one of its pods into that domain. So such pending
//! pods stand for the DaemonSet, as the members of a `TopologyGroup::Daemon`.

use std::collections::BTreeSet;
use std::rc::Rc;

use itertools::Itertools;
use joiner_model::NodePhase;

use super::daemons::DaemonPlacement;
use super::preferences::RelaxationLevel;
use super::targets::{PlacementTargets, TargetSet};
use super::topology::{RuleKind, Topology, TopologyRule};
use crate::domain_counts::{DomainCounts, TopologyPod};

/// Adds the groups that stand for DaemonSets, with the rules on them and their members. Both slices
/// are indexed by replica group.
pub fn count(
    targets: &PlacementTargets,
    daemons: &[DaemonPlacement],
    topology: &mut Topology,
    levels_by_group: &mut [Vec<(RelaxationLevel, Vec<TopologyRule>)>],
    memberships: &mut [Rc<[usize]>],
    domain_counts: &mut DomainCounts,
) {
    let is_concerned = |daemon: &&DaemonPlacement| {
        let avoided = daemon.rules.iter().map(|rule| &rule.group);
        (daemon.member_of.iter().chain(avoided)).any(|group| {
            !topology.is_on_hostname(*group) && !topology.groups[*group].is_for_spread()
        })
    };
    let daemons = daemons.iter().filter(is_concerned).collect_vec();
    if daemons.is_empty() {
        return;
    }
    let first_group = topology.groups.values().len();
    let first_node = targets.offers.len();
    let awaiting = targets.filter(|target| {
        target < first_node || targets.state_nodes[target - first_node].state == NodePhase::Booting
    });
    let mut groups = DaemonGroups {
        topology,
        daemons,
        awaiting,
        of_all_pods: BTreeSet::new(),
    };
    let mut own_groups = vec![BTreeSet::new(); memberships.len()];
    for (at, levels) in levels_by_group.iter_mut().enumerate() {
        for (_, rules) in levels {
            own_groups[at].extend(rules.iter().filter_map(|rule| groups.satisfying(rule)));
            let member_of = &memberships[at];
            let avoiding = groups.avoiding(TopologyPod { member_of, rules });
            rules.extend(avoiding);
        }
    }
    for (member_of, own) in memberships.iter_mut().zip(own_groups) {
        let all = member_of.iter().chain(own.union(&groups.of_all_pods));
        *member_of = all.copied().collect();
    }

    // A booting node gets its DaemonSets whether or not it gets a pod.
    domain_counts.extend_to(topology);
    let on_booting = TopologyPod {
        member_of: &(first_group..topology.groups.values().len()).collect_vec(),
        rules: &[],
    };
    for target in first_node..targets.len() {
        domain_counts.add(topology, on_booting, target, 1);
    }
}

struct DaemonGroups<'g, 'a, 'd> {
    topology: &'g mut Topology<'a>,
    daemons: Vec<&'g DaemonPlacement<'d>>,
    /// The targets whose DaemonSet pods have yet to come.
    awaiting: TargetSet,
    /// The groups in which a node counts for others, whichever pod it is bought for.
    of_all_pods: BTreeSet<usize>,
}

impl DaemonGroups<'_, '_, '_> {
    /// Returns the group of the DaemonSets that satisfy a rule, if it is an affinity and any does.
    fn satisfying(&mut self, rule: &TopologyRule) -> Option<usize> {
        let key = self.topology.groups[rule.group].topology_key()?;
        let runs_on = (self.daemons.iter())
            .filter(|daemon| {
                rule.kind == RuleKind::Affinity && daemon.member_of.contains(&rule.group)
            })
            .map(|daemon| daemon.targets.clone())
            .reduce(|union, targets| &union | &targets)?;
        let group = (self.topology).daemon_group(key, &runs_on & &self.awaiting)?;
        self.topology.satisfying_daemons.insert(rule.group, group);
        if rule.required && !runs_on.is_full() {
            self.of_all_pods.insert(group);
        }
        Some(group)
    }

    /// Returns the rules that keep a pod away from the DaemonSets of other nodes. Its mask already
    /// keeps it off the nodes that run them, which is enough where all do.
    fn avoiding(&mut self, pod: TopologyPod) -> Vec<TopologyRule> {
        let mut groups = BTreeSet::new();
        for daemon in self.daemons.iter().filter(|it| !it.targets.is_full()) {
            for key in daemon.keys_parting_from(self.topology, pod) {
                groups.extend((self.topology).daemon_group(key, &daemon.targets & &self.awaiting));
            }
        }
        self.of_all_pods.extend(&groups);
        let rule = |group| TopologyRule {
            group,
            kind: RuleKind::AntiAffinity,
            required: true,
        };
        groups.into_iter().map(rule).collect()
    }
}
