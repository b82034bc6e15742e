//! Enforces topology spread, pod affinity and anti-affinity over zones and other domains wider than
//! a node.
//!
//! It counts the members of each topology group in each domain, and from that tells where the next
//! pod may go.

use crate::hostname_counts::Exclusions;
use crate::problem::{RuleKind, Topology, TopologyRule};

/// The state of one topology group in one domain.
#[derive(Debug, Clone, Copy, Default)]
struct DomainState {
    members: u32,
    /// A pod in this domain has a required anti-affinity against the group.
    forbidden: bool,
    /// A pod in this domain has a required or preferred anti-affinity against the group.
    discouraged: bool,
    /// The anti-affinities here that exempt some pods. Each counts in its wide group and in its
    /// exempt group.
    exclusions: Exclusions,
    /// A pending member still runs in this domain, on a node that is leaving.
    is_anchor: bool,
}

/// How many pods of each topology group are in each domain.
#[derive(Debug, Clone, Default)]
pub struct DomainCounts {
    /// This is indexed by group, then by the value of the group's topology key.
    domains: Vec<Vec<DomainState>>,
    /// The total for each group, including the groups that are counted by hostname.
    members: Vec<u32>,
    /// For each group, whether it is that of a shared claim.
    is_for_claim: Vec<bool>,
    /// For each group, whether its first member must go to an anchor.
    anchored: Vec<bool>,
}

/// A pod as topology sees it: the groups that count it, and its own rules.
#[derive(Clone, Copy)]
pub struct TopologyPod<'r> {
    pub member_of: &'r [usize],
    pub rules: &'r [TopologyRule],
}

impl DomainCounts {
    pub fn new(topology: &Topology) -> Self {
        let mut counts = Self::default();
        counts.extend_to(topology);
        counts
    }

    /// Adds the groups that have been registered since, without members.
    pub fn extend_to(&mut self, topology: &Topology) {
        for group in &topology.groups.values()[self.members.len()..] {
            let key = group.topology_key().map(|key| &topology.topology_keys[key]);
            let width = key.map_or(0, |key| key.column.values.values().len());
            self.domains.push(vec![DomainState::default(); width]);
            self.members.push(0);
            self.is_for_claim.push(group.is_for_claim());
            self.anchored.push(false);
        }
    }

    /// Notes that a pending member of a group still runs in a domain. `None` stands for a domain
    /// that no target is in.
    pub fn anchor(&mut self, group: usize, domain: Option<usize>) {
        self.anchored[group] = true;
        if let Some(domain) = domain {
            self.domains[group][domain].is_anchor = true;
        }
    }

    fn domain(&self, topology: &Topology, group: usize, target: usize) -> Option<DomainState> {
        Some(self.domains[group][domain_index(topology, group, target)?])
    }

    /// Returns how many pods a group has in all domains together.
    pub fn total(&self, group: usize) -> u32 {
        self.members[group]
    }

    /// Counts `count` such pods in the domains of `target`.
    pub fn add(&mut self, topology: &Topology, pod: TopologyPod, target: usize, count: u32) {
        for &group in pod.member_of {
            if let Some(domain) = domain_index(topology, group, target) {
                self.domains[group][domain].members += count;
            } else if !topology.is_on_hostname(group) {
                continue;
            }
            self.members[group] += count;
        }
        for rule in pod
            .rules
            .iter()
            .filter(|rule| rule.kind == RuleKind::AntiAffinity)
        {
            let Some(domain) = owner_domain(topology, rule.group, target) else {
                continue;
            };
            if let Some(wide) = topology.groups[rule.group].wide() {
                for group in [wide, rule.group] {
                    self.domains[group][domain].exclusions.add(rule.required);
                }
            } else {
                let domain = &mut self.domains[rule.group][domain];
                domain.forbidden |= rule.required;
                domain.discouraged = true;
            }
        }
    }

    /// Returns whether the pod may be the first of a group that it has affinity for. As in
    /// kube-scheduler, a pod that matches its own affinity may go anywhere while no other pod
    /// matches it. A shared claim is no term of its affinity, and is judged on its own.
    pub fn may_be_first(&self, pod: TopologyPod, rule: &TopologyRule) -> bool {
        let is_first = |rule: &TopologyRule| {
            self.members[rule.group] == 0 && pod.member_of.contains(&rule.group)
        };
        let mut required = pod
            .rules
            .iter()
            .filter(|other| other.required && other.kind == RuleKind::Affinity)
            .filter(|other| !self.is_for_claim[other.group]);
        is_first(rule)
            && (!rule.required || self.is_for_claim[rule.group] || required.all(is_first))
    }

    /// Returns the first rule that keeps one more such pod out of the domains of `target`. It is
    /// one of the pod's own, or another pod's anti-affinity.
    pub fn violated_rule(
        &self,
        topology: &Topology,
        pod: TopologyPod,
        target: usize,
        last_resort: bool,
    ) -> Option<TopologyRule> {
        let own = pod
            .rules
            .iter()
            .find(|rule| !self.holds(topology, pod, rule, target))
            .copied();
        own.or_else(|| {
            let group = *pod.member_of.iter().find(|group| {
                let Some(domain) = self.domain(topology, **group, target) else {
                    return false;
                };
                let exempting = topology
                    .exempting(pod.member_of, **group)
                    .filter_map(|exempt| self.domain(topology, exempt, target))
                    .map(|exempt| exempt.exclusions);
                domain.forbidden
                    || (domain.discouraged && !last_resort)
                    || (topology.groups[**group].wide().is_none()
                        && domain.exclusions.outnumber(exempting, last_resort))
            })?;
            Some(TopologyRule {
                group,
                kind: RuleKind::AntiAffinity,
                required: true,
            })
        })
    }

    fn holds(
        &self,
        topology: &Topology,
        pod: TopologyPod,
        rule: &TopologyRule,
        target: usize,
    ) -> bool {
        let Some(topology_key) = topology.groups[rule.group].topology_key() else {
            return true;
        };
        let Some(domain) = owner_domain(topology, rule.group, target) else {
            return rule.kind == RuleKind::AntiAffinity;
        };
        let here = self.domains[rule.group][domain];
        match rule.kind {
            RuleKind::AntiAffinity => match topology.groups[rule.group].wide() {
                Some(wide) => self
                    .domain(topology, wide, target)
                    .is_none_or(|wide| wide.members == here.members),
                None => here.members == 0,
            },
            RuleKind::Affinity => {
                let may_start_here =
                    here.is_anchor || !(rule.required && self.anchored[rule.group]);
                let gets_daemon = |daemons: &usize| {
                    self.domains[*daemons][domain].members > 0
                        || domain_index(topology, *daemons, target).is_some()
                };
                here.members > 0
                    || (may_start_here && self.may_be_first(pod, rule))
                    || (topology.satisfying_daemons.get(&rule.group)).is_some_and(gets_daemon)
            }
            RuleKind::Spread {
                max_skew,
                min_domains,
            } => {
                let domains = &topology.topology_keys[topology_key].domains;
                let counts = domains
                    .iter()
                    .map(|domain| self.domains[rule.group][*domain].members);
                let least = if domains.len() >= min_domains as usize {
                    counts.min().unwrap_or(0)
                } else {
                    0
                };
                here.members + u32::from(pod.member_of.contains(&rule.group)) - least <= max_skew
            }
        }
    }

    /// Returns how many pods the spreads that count this pod already have in the domains of
    /// `target`.
    pub fn crowding(&self, topology: &Topology, pod: TopologyPod, target: usize) -> u32 {
        let spreads = pod
            .member_of
            .iter()
            .filter(|group| topology.groups[**group].is_for_spread());
        spreads
            .filter_map(|group| self.domain(topology, *group, target))
            .map(|domain| domain.members)
            .sum()
    }
}

fn domain_index(topology: &Topology, group: usize, target: usize) -> Option<usize> {
    topology.topology_keys[topology.groups[group].topology_key()?].domain(target)
}

/// Returns the domain in which a rule on a group applies, for a pod on `target`. A rule on a
/// DaemonSet applies there although the target does not run it.
fn owner_domain(topology: &Topology, group: usize, target: usize) -> Option<usize> {
    let group = &topology.groups[group];
    let key = &topology.topology_keys[group.topology_key()?];
    if group.is_for_daemon() {
        key.column.of_target[target]
    } else {
        key.domain(target)
    }
}
