//! Bundles: pending pods that pod affinity on the hostname ties to one node.
//!
//! A *leader* is a pod that such an affinity selects, and a *follower* a pod that has one. A bundle
//! holds each of its followers together with the leader that satisfies it, so it stays legal on any
//! node that takes it whole.

use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use super::draft::{Bin, DraftPlan, ShapeCounts, merge};
use crate::problem::{SchedulingClass, SchedulingProblem, TopologyRule};

/// A pod's affinity on the hostname, which asks for a member of a topology group on its node.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct HostnameAffinity {
    pub group: usize,
    /// A DaemonSet satisfies it on each new node that is feasible for the follower.
    pub by_daemon: bool,
}

impl HostnameAffinity {
    pub fn of(&(rule, by_daemon): &(TopologyRule, bool)) -> Self {
        Self {
            group: rule.group,
            by_daemon,
        }
    }

    /// Returns whether a running pod or a DaemonSet satisfies it on a target.
    pub fn holds_on(&self, problem: &SchedulingProblem, target: usize) -> bool {
        match target.checked_sub(problem.targets.offers.len()) {
            Some(position) => problem.state_node_counts[position].members(self.group) > 0,
            None => self.by_daemon,
        }
    }

    pub fn has_running_leader(&self, problem: &SchedulingProblem) -> bool {
        problem.domain_counts.total(self.group) > 0
    }
}

/// Pods that move from node to node only together.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Bundle {
    pub contents: ShapeCounts,
    /// The affinities of its pods that none of them satisfies, but a running pod or a DaemonSet.
    pub met_outside: Vec<HostnameAffinity>,
    /// The topology groups whose followers may join it.
    pub leads: Vec<usize>,
}

impl Bundle {
    pub fn absorb(&mut self, other: &Self) {
        for &(shape, count) in &other.contents {
            merge(&mut self.contents, shape, count);
        }
        self.met_outside = (self.met_outside.iter().chain(&other.met_outside))
            .copied()
            .unique()
            .collect();
        self.leads.extend(&other.leads);
        self.leads.sort_unstable();
        self.leads.dedup();
    }

    /// Returns whether a target is feasible for all its pods, whatever else is there.
    pub fn may_run_on(&self, draft: &DraftPlan, target: usize) -> bool {
        let problem = draft.problem;
        (self.contents.iter())
            .all(|(shape, _)| problem.masks[draft.shapes[*shape].mask].contains(target))
            && (self.met_outside.iter()).all(|affinity| affinity.holds_on(problem, target))
    }
}

/// All bundles of a draft. [`Bin::bundles`] says where each one is.
#[derive(Default)]
pub struct Bundles {
    /// A bundle that was merged into another stays here, empty.
    pub all: Vec<Bundle>,
    /// For each topology group, the bundles that have one of its leaders.
    by_group: FxHashMap<usize, Vec<usize>>,
    /// The topology groups that some pod must, or would prefer to, share a node with.
    followed: FxHashSet<usize>,
    /// For each of those that some pod requires, the replica groups that lead or follow it.
    tied: FxHashMap<usize, Vec<usize>>,
    /// The topology groups with a pending leader that does not itself follow them.
    with_pending_leader: FxHashSet<usize>,
}

impl Bundles {
    pub fn new(problem: &SchedulingProblem) -> Self {
        let mut bundles = Self::default();
        for (rule, _) in problem
            .classes
            .iter()
            .flat_map(|class| &class.hostname_affinity)
        {
            bundles.followed.insert(rule.group);
            if rule.required {
                bundles.tied.entry(rule.group).or_default();
            }
        }
        for class in
            (problem.classes.iter()).filter(|class| class.is_bundled && class.next.is_none())
        {
            bundles
                .with_pending_leader
                .extend(bundles.led_for_others(class));
            for group in bundles.groups_of(class) {
                bundles
                    .tied
                    .entry(group)
                    .and_modify(|tied| tied.push(class.replica_group));
            }
        }
        bundles
    }

    /// Returns whether only the nodes of running pods can satisfy one of the class's required
    /// affinities.
    pub fn is_tied_to_running(&self, problem: &SchedulingProblem, class: &SchedulingClass) -> bool {
        let required = (class.hostname_affinity.iter()).filter(|(rule, _)| rule.required);
        required.map(HostnameAffinity::of).any(|affinity| {
            !affinity.by_daemon
                && affinity.has_running_leader(problem)
                && !self.with_pending_leader.contains(&affinity.group)
        })
    }

    /// Returns the topology groups in which a class's pods are leaders but not followers.
    pub fn led_for_others(&self, class: &SchedulingClass) -> Vec<usize> {
        let mut groups = self.led_by(class);
        groups
            .retain(|group| (class.hostname_affinity.iter()).all(|(rule, _)| rule.group != *group));
        groups
    }

    /// Returns the topology groups in which a class's pods are leaders.
    pub fn led_by(&self, class: &SchedulingClass) -> Vec<usize> {
        let groups = class.member_of.iter().copied();
        groups
            .filter(|group| self.followed.contains(group))
            .collect()
    }

    pub fn leading(&self, group: usize) -> &[usize] {
        self.by_group.get(&group).map_or(&[], Vec::as_slice)
    }

    /// Returns the replica groups of `start`, and then those that a chain of required affinities ties
    /// to them, the nearest first and up to `most` in all.
    pub fn relatives(
        &self,
        problem: &SchedulingProblem,
        start: &[usize],
        most: usize,
    ) -> Vec<usize> {
        let mut found = start.to_vec();
        let mut known: FxHashSet<_> = start.iter().copied().collect();
        let mut groups = FxHashSet::default();
        let mut next = 0;
        while let Some(&replica_group) = found.get(next) {
            for group in self.groups_of(problem.last_class(replica_group)) {
                if let Some(tied) = self.tied.get(&group).filter(|_| groups.insert(group)) {
                    let new = tied.iter().copied().filter(|other| known.insert(*other));
                    found.extend(new.take(most.saturating_sub(found.len())));
                }
            }
            next += 1;
        }
        found
    }

    /// Returns the topology groups that a class's pods follow or lead.
    fn groups_of(&self, class: &SchedulingClass) -> Vec<usize> {
        let followed = class.hostname_affinity.iter().map(|(rule, _)| rule.group);
        followed.chain(self.led_for_others(class)).collect()
    }

    /// Stores a bundle in the place of those that it has absorbed, and returns its number.
    pub fn store(&mut self, bundle: Bundle, absorbed: &[usize]) -> usize {
        let number = absorbed.first().copied().unwrap_or_else(|| {
            self.all.push(Bundle::default());
            self.all.len() - 1
        });
        for group in &bundle.leads {
            if !self.all[number].leads.contains(group) {
                self.by_group.entry(*group).or_default().push(number);
            }
        }
        for other in absorbed {
            self.all[*other] = Bundle::default();
        }
        self.all[number] = bundle;
        number
    }

    /// Returns whether a bin holds bundles and nothing else.
    pub fn fill(&self, bin: &Bin) -> bool {
        let pods = |contents: &ShapeCounts| contents.iter().map(|(_, count)| count).sum::<u32>();
        let bundled = bin.bundles.iter().map(|at| pods(&self.all[*at].contents));
        bundled.sum::<u32>() == pods(&bin.contents)
    }
}
