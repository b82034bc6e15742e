//! Compiles topology spread, pod affinity, pod anti-affinity and host ports into rules on numbered
//! groups of pods.
//!
//! `domain_counts` enforces the rules on zones and other wide domains, and `hostname_counts` those
//! on a single node.

use std::rc::Rc;

use fixedbitset::FixedBitSet;
use joiner_model::{AffinityTerm, PodSpec, Selector, Spread, Toleration, keys};
use rustc_hash::FxHashMap;

use super::claims::{Shared, Tie, TieScope};
use super::preferences::RelaxationLevel;
use super::targets::{LabelColumn, PlacementTargets, TargetSet, WHOLE_CLUSTER};
use super::topology_groups::{PodQuery, TopologyGroup};
use crate::hostname_counts::{HostnameCap, HostnameRules};
use crate::intern::Numbering;

/// Each node that is a domain of its own makes a partition of every class that the rule counts.
const MOST_HOST_DOMAINS: usize = 256;

/// A topology key, together with the targets that a rule counts for it.
pub struct TopologyKey<'a> {
    pub key: &'a str,
    pub column: Rc<LabelColumn>,
    counted: TargetSet,
    /// The domains: the values that the key has on some counted target.
    pub domains: Vec<usize>,
}

impl TopologyKey<'_> {
    /// Returns the domain of a target, or `None` if it lacks the label or is not counted.
    pub fn domain(&self, target: usize) -> Option<usize> {
        if self.counted.contains(target) {
            self.column.of_target[target]
        } else {
            None
        }
    }
}

/// What a rule asks with respect to the members of its group. A host port is an anti-affinity.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum RuleKind {
    Spread { max_skew: u32, min_domains: u32 },
    Affinity,
    AntiAffinity,
}

/// One spread, affinity, anti-affinity or host port of a pod.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TopologyRule {
    pub group: usize,
    pub kind: RuleKind,
    /// This is false for a preference that has not been relaxed yet.
    pub required: bool,
}

/// What decides which targets a spread counts: its `nodeAffinityPolicy`, its `nodeTaintsPolicy` and
/// the keys of the pod's required spreads.
#[derive(PartialEq, Eq, Hash, Default)]
struct SpreadScope<'a> {
    selection: Option<(&'a Selector, &'a [Selector])>,
    tolerations: Option<&'a [Toleration]>,
    needed_keys: Vec<&'a str>,
}

/// All topology groups and topology keys of a problem, each with a number.
#[derive(Default)]
pub struct Topology<'a> {
    pub groups: Numbering<TopologyGroup<'a>>,
    pub topology_keys: Vec<TopologyKey<'a>>,
    /// A required spread over hostnames for which no new node is eligible counts each existing one
    /// as a domain. Otherwise it is a cap, as if an empty node could be added.
    counts_hosts: bool,
    /// For the group of an affinity, the [`TopologyGroup::Daemon`] that satisfies it too.
    pub satisfying_daemons: FxHashMap<usize, usize>,
    /// The groups that some [`TopologyGroup::Exempt`] belongs to.
    wide_groups: FixedBitSet,
    key_numbers: Numbering<(&'a str, TargetSet)>,
    key_by_scope: FxHashMap<(&'a str, SpreadScope<'a>), usize>,
    group_by_tie: FxHashMap<(Shared<'a>, TieScope), usize>,
}

impl<'a> Topology<'a> {
    pub fn new(counts_hosts: bool) -> Self {
        Self {
            counts_hosts,
            ..Self::default()
        }
    }

    /// Returns the rules of a pod that also bind pods which come later: required anti-affinity and
    /// host ports.
    pub fn symmetric_rules(
        &mut self,
        targets: &PlacementTargets,
        namespace: &'a str,
        spec: &'a PodSpec,
    ) -> Vec<TopologyRule> {
        let anti_affinity = |group| TopologyRule {
            group,
            kind: RuleKind::AntiAffinity,
            required: true,
        };
        let mut rules = Vec::new();
        for term in &spec.anti_affinity {
            rules.push(anti_affinity(self.avoided_group(targets, term, namespace)));
        }
        rules.extend(spec.host_ports.iter().map(|port| {
            anti_affinity(
                self.groups
                    .intern(TopologyGroup::of_port(port, port.address)),
            )
        }));
        rules
    }

    /// Returns a pod's required rules, and the preferences that it still has at this level of
    /// relaxation.
    pub fn rules(
        &mut self,
        targets: &PlacementTargets,
        namespace: &'a str,
        spec: &'a PodSpec,
        level: &RelaxationLevel<'a>,
    ) -> Vec<TopologyRule> {
        let mut rules = self.symmetric_rules(targets, namespace, spec);
        for term in &spec.affinity {
            // kube-scheduler counts only the pods that match every required term.
            let queries = spec
                .affinity
                .iter()
                .map(|term| PodQuery::of_term(term, namespace))
                .collect();
            rules.push(TopologyRule {
                group: self.term_group(targets, term, queries),
                kind: RuleKind::Affinity,
                required: true,
            });
        }
        for (terms, kind) in [
            (&level.affinity, RuleKind::Affinity),
            (&level.anti_affinity, RuleKind::AntiAffinity),
        ] {
            for term in terms {
                let group = if kind == RuleKind::AntiAffinity {
                    self.avoided_group(targets, term, namespace)
                } else {
                    self.term_group(targets, term, vec![PodQuery::of_term(term, namespace)])
                };
                rules.push(TopologyRule {
                    group,
                    kind,
                    required: false,
                });
            }
        }
        for spread in spec
            .spread
            .iter()
            .filter(|spread| spread.required)
            .chain(level.spread.iter().copied())
        {
            let queries = vec![PodQuery::in_namespace(&spread.selector, namespace)];
            let topology_key = self.spread_key(targets, spec, spread);
            let group = self.groups.intern(TopologyGroup::Pods {
                queries,
                topology_key,
                for_spread: true,
            });
            let kind = RuleKind::Spread {
                max_skew: spread.max_skew,
                min_domains: spread.min_domains,
            };
            rules.push(TopologyRule {
                group,
                kind,
                required: spread.required,
            });
        }
        rules
    }

    /// Returns the group for an anti-affinity term.
    fn avoided_group(
        &mut self,
        targets: &PlacementTargets,
        term: &'a AffinityTerm,
        namespace: &'a str,
    ) -> usize {
        let query = PodQuery::of_term(term, namespace);
        let Some(widened) = query.widened() else {
            return self.term_group(targets, term, vec![query]);
        };
        let wide = self.term_group(targets, term, vec![widened]);
        self.wide_groups.grow_and_insert(wide);
        self.groups.intern(TopologyGroup::Exempt {
            wide,
            query,
            topology_key: self.groups[wide].topology_key(),
        })
    }

    /// Returns the group whose members a rule on `group` is about, and the group that it spares.
    pub fn counted_and_exempt(&self, group: usize) -> (usize, Option<usize>) {
        let wide = self.groups[group].wide();
        wide.map_or((group, None), |wide| (wide, Some(group)))
    }

    /// Returns those of a pod's groups that exempt it from anti-affinities against `wide`.
    pub fn exempting(&self, member_of: &[usize], wide: usize) -> impl Iterator<Item = usize> {
        let groups = member_of.iter().copied();
        groups.filter(move |group| self.groups[*group].wide() == Some(wide))
    }

    fn term_group(
        &mut self,
        targets: &PlacementTargets,
        term: &'a AffinityTerm,
        queries: Vec<PodQuery<'a>>,
    ) -> usize {
        let key = term.topology_key.as_str();
        let topology_key = if key == keys::HOSTNAME {
            None
        } else {
            Some(self.topology_key(targets, key, SpreadScope::default(), || targets.all()))
        };
        self.groups.intern(TopologyGroup::Pods {
            queries,
            topology_key,
            for_spread: false,
        })
    }

    /// Registers the groups of a pod's ties, and returns its rules on them.
    pub fn tie_rules(&mut self, targets: &PlacementTargets, ties: &[Tie<'a>]) -> Vec<TopologyRule> {
        let rule = |tie: &Tie<'a>| {
            let key = match tie.scope {
                TieScope::Node => None,
                TieScope::Zone => Some(keys::ZONE),
                TieScope::Cluster => Some(WHOLE_CLUSTER),
            };
            let topology_key = key.map(|key| {
                self.topology_key(targets, key, SpreadScope::default(), || targets.all())
            });
            let group = self.groups.intern(TopologyGroup::Claim {
                shared: tie.shared,
                topology_key,
            });
            self.group_by_tie.insert((tie.shared, tie.scope), group);
            Some(TopologyRule {
                group,
                kind: tie.rule?,
                required: true,
            })
        };
        ties.iter().filter_map(rule).collect()
    }

    /// Returns the groups that count a pod with these ties, once they are registered.
    pub fn groups_tied_by(&self, ties: &[Tie<'a>]) -> impl Iterator<Item = usize> {
        let counted = ties.iter().filter(|tie| tie.is_member);
        counted.map(|tie| self.group_by_tie[&(tie.shared, tie.scope)])
    }

    fn spread_key(
        &mut self,
        targets: &PlacementTargets,
        spec: &'a PodSpec,
        spread: &'a Spread,
    ) -> Option<usize> {
        let is_on_hostname = spread.topology_key == keys::HOSTNAME;
        if is_on_hostname && !(self.counts_hosts && spread.required) {
            return None;
        }
        let required_keys = spec
            .spread
            .iter()
            .filter(|other| other.required)
            .map(|other| other.topology_key.as_str());
        let needed_keys: Vec<_> = required_keys.filter(|key| *key != keys::HOSTNAME).collect();
        let scope = SpreadScope {
            selection: spread
                .honor_node_affinity
                .then_some((&spec.node_selector, &spec.node_terms)),
            tolerations: spread.honor_taints.then_some(&spec.tolerations),
            needed_keys: needed_keys.clone(),
        };
        let number = self.topology_key(targets, &spread.topology_key, scope, || {
            let mut counted = if spread.honor_node_affinity {
                targets.wanted_by(spec)
            } else {
                targets.all()
            };
            if spread.honor_taints {
                counted.intersect_with(&targets.tolerated_by(spec, false));
            }
            needed_keys
                .iter()
                .for_each(|key| counted.intersect_with(&targets.labelled(key)));
            counted
        });
        let key = &self.topology_keys[number];
        let is_fixed = || {
            targets.offers_in(&key.counted).next().is_none()
                && key.domains.len() <= MOST_HOST_DOMAINS
        };
        (!is_on_hostname || is_fixed()).then_some(number)
    }

    fn topology_key(
        &mut self,
        targets: &PlacementTargets,
        key: &'a str,
        scope: SpreadScope<'a>,
        counted: impl FnOnce() -> TargetSet,
    ) -> usize {
        let scoped = (key, scope);
        if let Some(number) = self.key_by_scope.get(&scoped) {
            return *number;
        }
        let counted = &counted() & &targets.labelled(key);
        let number = self.counting_key(key, targets.column(key), counted);
        self.key_by_scope.insert(scoped, number);
        number
    }

    /// Returns the number of the topology key that counts these targets.
    fn counting_key(&mut self, key: &'a str, column: Rc<LabelColumn>, counted: TargetSet) -> usize {
        let number = self.key_numbers.intern((key, counted.clone()));
        if number == self.topology_keys.len() {
            let domains: FixedBitSet = counted
                .ones()
                .filter_map(|target| column.of_target[target])
                .collect();
            self.topology_keys.push(TopologyKey {
                key,
                column,
                counted,
                domains: domains.ones().collect(),
            });
        }
        number
    }

    /// Returns the group that stands for the DaemonSet pods which are to come to `targets`, unless
    /// none of those has the topology key.
    pub fn daemon_group(&mut self, topology_key: usize, targets: TargetSet) -> Option<usize> {
        let whole = &self.topology_keys[topology_key];
        let counted = &whole.counted & &targets;
        if counted.is_clear() {
            return None;
        }
        let topology_key = self.counting_key(whole.key, Rc::clone(&whole.column), counted);
        Some(self.groups.intern(TopologyGroup::Daemon { topology_key }))
    }

    pub fn is_on_hostname(&self, group: usize) -> bool {
        self.groups[group].topology_key().is_none()
    }

    /// Returns the part of a pod's groups and rules that concerns a single node.
    pub fn hostname_rules(&self, member_of: &[usize], rules: &[TopologyRule]) -> HostnameRules {
        let cap = |rule: &TopologyRule| {
            let (group, exempt) = self.counted_and_exempt(rule.group);
            let counts_owner = member_of.contains(&group)
                && exempt.is_none_or(|exempt| !member_of.contains(&exempt));
            let most = match rule.kind {
                // An empty node can always be added, so the emptiest hostname has no members and
                // the skew is the cap.
                RuleKind::Spread { max_skew, .. } => max_skew,
                RuleKind::AntiAffinity => u32::from(counts_owner),
                RuleKind::Affinity => return None,
            };
            Some(HostnameCap {
                group,
                exempt,
                most,
                counts_owner,
                required: rule.required,
            })
        };
        HostnameRules {
            member_of: member_of
                .iter()
                .copied()
                .filter(|group| self.is_on_hostname(*group))
                .collect(),
            caps: rules
                .iter()
                .filter(|rule| self.is_on_hostname(rule.group))
                .filter_map(cap)
                .collect(),
            exemptions: member_of
                .iter()
                .filter(|group| self.wide_groups.contains(**group) && self.is_on_hostname(**group))
                .map(|wide| (*wide, self.exempting(member_of, *wide).collect()))
                .collect(),
            ..HostnameRules::default()
        }
    }
}
