//! Spread, affinity, anti-affinity and host ports, as rules on numbered groups of pods.

use std::rc::Rc;

use fixedbitset::FixedBitSet;
use joiner_model::{AffinityTerm, PodSpec, Selector, Spread, Toleration, keys};
use rustc_hash::FxHashMap;

use super::groups::{Group, PodQuery};
use super::ladder::Rung;
use super::sites::{Column, SiteSet, Sites};
use crate::intern::Interner;
use crate::tally::{Cap, Footprint};

/// A topology key, on the sites that count for it.
pub struct Axis<'a> {
    pub key: &'a str,
    pub column: Rc<Column>,
    counted: SiteSet,
    /// The values that a counted site has.
    pub domains: Vec<usize>,
}

impl Axis<'_> {
    pub fn domain(&self, site: usize) -> Option<usize> {
        self.column.of_site[site].filter(|_| self.counted.contains(site))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Demand {
    Spread { max_skew: u32, min_domains: u32 },
    Together,
    Apart,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Rule {
    pub group: usize,
    pub demand: Demand,
    pub required: bool,
}

/// What decides which sites a spread counts.
#[derive(PartialEq, Eq, Hash, Default)]
struct Scope<'a> {
    selection: Option<(&'a Selector, &'a [Selector])>,
    tolerations: Option<&'a [Toleration]>,
    needed_keys: Vec<&'a str>,
}

#[derive(Default)]
pub struct Topology<'a> {
    pub groups: Interner<Group<'a>>,
    pub axes: Vec<Axis<'a>>,
    axis_numbers: Interner<(&'a str, SiteSet)>,
    axis_by_scope: FxHashMap<(&'a str, Scope<'a>), usize>,
}

impl<'a> Topology<'a> {
    /// The rules that bind pods which come later: anti-affinity and host ports.
    pub fn lasting_rules(&mut self, sites: &Sites, namespace: &'a str, spec: &'a PodSpec) -> Vec<Rule> {
        let apart = |group| Rule { group, demand: Demand::Apart, required: true };
        let mut rules = Vec::new();
        for term in &spec.anti_affinity {
            rules.push(apart(self.term_group(sites, term, vec![PodQuery::of_term(term, namespace)])));
        }
        rules.extend(spec.host_ports.iter().map(|port| apart(self.groups.intern(Group::of_port(port, port.address)))));
        rules
    }

    pub fn rules(&mut self, sites: &Sites, namespace: &'a str, spec: &'a PodSpec, rung: &Rung<'a>) -> Vec<Rule> {
        let mut rules = self.lasting_rules(sites, namespace, spec);
        for term in &spec.affinity {
            // kube-scheduler counts only the pods that match every required term.
            let queries = spec.affinity.iter().map(|term| PodQuery::of_term(term, namespace)).collect();
            rules.push(Rule { group: self.term_group(sites, term, queries), demand: Demand::Together, required: true });
        }
        for (terms, demand) in [(&rung.affinity, Demand::Together), (&rung.anti_affinity, Demand::Apart)] {
            for term in terms {
                let group = self.term_group(sites, term, vec![PodQuery::of_term(term, namespace)]);
                rules.push(Rule { group, demand, required: false });
            }
        }
        for spread in spec.spread.iter().filter(|spread| spread.required).chain(rung.spread.iter().copied()) {
            let queries = vec![PodQuery::in_namespace(&spread.selector, namespace)];
            let axis = self.spread_axis(sites, spec, spread);
            let group = self.groups.intern(Group::Pods { queries, axis, for_spread: true });
            let demand = Demand::Spread { max_skew: spread.max_skew, min_domains: spread.min_domains };
            rules.push(Rule { group, demand, required: spread.required });
        }
        rules
    }

    fn term_group(&mut self, sites: &Sites, term: &'a AffinityTerm, queries: Vec<PodQuery<'a>>) -> usize {
        let key = term.topology_key.as_str();
        let axis = (key != keys::HOSTNAME).then(|| self.axis(sites, key, Scope::default(), || sites.all()));
        self.groups.intern(Group::Pods { queries, axis, for_spread: false })
    }

    fn spread_axis(&mut self, sites: &Sites, spec: &'a PodSpec, spread: &'a Spread) -> Option<usize> {
        if spread.topology_key == keys::HOSTNAME {
            return None;
        }
        let required_keys = spec.spread.iter().filter(|other| other.required).map(|other| other.topology_key.as_str());
        let needed_keys: Vec<_> = required_keys.filter(|key| *key != keys::HOSTNAME).collect();
        let scope = Scope {
            selection: spread.honor_node_affinity.then_some((&spec.node_selector, &spec.node_terms)),
            tolerations: spread.honor_taints.then_some(&spec.tolerations),
            needed_keys: needed_keys.clone(),
        };
        Some(self.axis(sites, &spread.topology_key, scope, || {
            let mut counted = if spread.honor_node_affinity { sites.wanted_by(spec) } else { sites.all() };
            if spread.honor_taints {
                counted.intersect_with(&sites.tolerated_by(spec, false));
            }
            needed_keys.iter().for_each(|key| counted.intersect_with(&sites.labelled(key)));
            counted
        }))
    }

    fn axis(&mut self, sites: &Sites, key: &'a str, scope: Scope<'a>, counted: impl FnOnce() -> SiteSet) -> usize {
        *self.axis_by_scope.entry((key, scope)).or_insert_with(|| {
            let counted = &counted() & &sites.labelled(key);
            let number = self.axis_numbers.intern((key, counted.clone()));
            if number == self.axes.len() {
                let column = sites.column(key);
                let domains: FixedBitSet = counted.ones().filter_map(|site| column.of_site[site]).collect();
                self.axes.push(Axis { key, column, counted, domains: domains.ones().collect() });
            }
            number
        })
    }

    pub fn is_on_hostname(&self, group: usize) -> bool {
        self.groups[group].axis().is_none()
    }

    /// The part of a pod's groups and rules that concerns a single node.
    pub fn footprint(&self, member_of: &[usize], rules: &[Rule]) -> Footprint {
        let cap = |rule: &Rule| {
            let counts_owner = member_of.contains(&rule.group);
            let most = match rule.demand {
                // An empty node can always be added, so the least crowded hostname has none.
                Demand::Spread { max_skew, .. } => max_skew,
                Demand::Apart => u32::from(counts_owner),
                Demand::Together => return None,
            };
            Some(Cap { group: rule.group, most, counts_owner, required: rule.required })
        };
        Footprint {
            member_of: member_of.iter().copied().filter(|group| self.is_on_hostname(*group)).collect(),
            caps: rules.iter().filter(|rule| self.is_on_hostname(rule.group)).filter_map(cap).collect(),
            ..Footprint::default()
        }
    }
}
