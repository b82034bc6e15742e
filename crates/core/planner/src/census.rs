//! Rules about zones and other domains wider than a node: who is where, and where the next pod may go.

use crate::problem::{Demand, Rule, Topology};

#[derive(Debug, Clone, Copy, Default)]
struct Domain {
    members: u32,
    /// A pod here must be, or would rather be, apart from the group.
    forbidden: bool,
    discouraged: bool,
}

#[derive(Debug, Clone)]
pub struct Census {
    /// By group, then by the value of its topology key.
    domains: Vec<Vec<Domain>>,
    /// By group, those on the hostname included.
    members: Vec<u32>,
}

/// One pod, as the census sees it.
#[derive(Clone, Copy)]
pub struct Resident<'r> {
    pub member_of: &'r [usize],
    pub rules: &'r [Rule],
}

impl Census {
    pub fn new(topology: &Topology) -> Self {
        let groups = topology.groups.values();
        let width = |axis: usize| topology.axes[axis].column.values.values().len();
        let domains = groups.iter().map(|group| vec![Domain::default(); group.axis().map_or(0, width)]).collect();
        Self { domains, members: vec![0; groups.len()] }
    }

    fn domain(&self, topology: &Topology, group: usize, site: usize) -> Option<Domain> {
        Some(self.domains[group][place(topology, group, site)?])
    }

    /// Counts pods in the domains of `site`.
    pub fn add(&mut self, topology: &Topology, pod: Resident, site: usize, count: u32) {
        for &group in pod.member_of {
            if let Some(domain) = place(topology, group, site) {
                self.domains[group][domain].members += count;
            } else if !topology.is_on_hostname(group) {
                continue;
            }
            self.members[group] += count;
        }
        for rule in pod.rules.iter().filter(|rule| rule.demand == Demand::Apart) {
            if let Some(domain) = place(topology, rule.group, site) {
                let domain = &mut self.domains[rule.group][domain];
                domain.forbidden |= rule.required;
                domain.discouraged = true;
            }
        }
    }

    /// The first of a set of pods that want to be together has nobody to join, and may go anywhere.
    pub fn may_seed(&self, pod: Resident, rule: &Rule) -> bool {
        let is_first = |rule: &Rule| self.members[rule.group] == 0 && pod.member_of.contains(&rule.group);
        let mut required = pod.rules.iter().filter(|other| other.required && other.demand == Demand::Together);
        is_first(rule) && (!rule.required || required.all(is_first))
    }

    /// The first rule that keeps one more such pod out of the domains of `site`.
    pub fn objection(&self, topology: &Topology, pod: Resident, site: usize, insists: bool) -> Option<Rule> {
        let own = pod.rules.iter().find(|rule| !self.holds(topology, pod, rule, site)).copied();
        own.or_else(|| {
            let group = *pod.member_of.iter().find(|group| {
                let domain = self.domain(topology, **group, site);
                domain.is_some_and(|domain| domain.forbidden || (domain.discouraged && !insists))
            })?;
            Some(Rule { group, demand: Demand::Apart, required: true })
        })
    }

    fn holds(&self, topology: &Topology, pod: Resident, rule: &Rule, site: usize) -> bool {
        let Some(axis) = topology.groups[rule.group].axis() else { return true };
        let Some(here) = self.domain(topology, rule.group, site) else { return rule.demand == Demand::Apart };
        match rule.demand {
            Demand::Apart => here.members == 0,
            Demand::Together => here.members > 0 || self.may_seed(pod, rule),
            Demand::Spread { max_skew, min_domains } => {
                let domains = &topology.axes[axis].domains;
                let least = domains.iter().map(|domain| self.domains[rule.group][*domain].members).min();
                let least = least.filter(|_| domains.len() >= min_domains as usize).unwrap_or(0);
                here.members + u32::from(pod.member_of.contains(&rule.group)) - least <= max_skew
            }
        }
    }

    /// How many pods the spreads that count this pod have in the domains of `site`.
    pub fn crowding(&self, topology: &Topology, pod: Resident, site: usize) -> u32 {
        let spreads = pod.member_of.iter().filter(|group| topology.groups[**group].is_for_spread());
        spreads.filter_map(|group| self.domain(topology, *group, site)).map(|domain| domain.members).sum()
    }
}

fn place(topology: &Topology, group: usize, site: usize) -> Option<usize> {
    topology.axes[topology.groups[group].axis()?].domain(site)
}
