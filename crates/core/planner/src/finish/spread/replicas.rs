//! Counts the replicas of each workload on each node and in each zone, running and planned alike.

use itertools::Itertools;
use joiner_model::keys;
use rustc_hash::FxHashMap;

use super::PodsByShape;
use crate::intern::Numbering;
use crate::place::DraftPlan;
use crate::problem::{is_replica, workload_of};

/// How much of a workload one node must hold for its replicas there to be a crowd.
#[derive(Debug, Clone, Copy)]
pub enum Crowding {
    All,
    Half,
    Quarter,
    Eighth,
}

impl Crowding {
    /// Returns the most of so many replicas that are no crowd.
    fn most(self, replicas: u32) -> u32 {
        let most = match self {
            Self::All => replicas - 1,
            Self::Half => replicas / 2,
            Self::Quarter => replicas / 4,
            Self::Eighth => replicas / 8,
        };
        most.max(1)
    }
}

/// Where the replicas of the workloads with pending pods are. Nodes are given by their bins' numbers.
pub struct ReplicaCounts {
    /// For each pending pod, the number of its workload if it is a replica.
    workloads: Vec<Option<usize>>,
    totals: Vec<u32>,
    on_node: FxHashMap<(usize, usize), u32>,
    /// This is indexed by zone, then by workload.
    in_zone: Vec<Vec<u32>>,
    zone_of: Vec<usize>,
}

impl ReplicaCounts {
    pub fn new(draft: &DraftPlan, pods: &PodsByShape) -> Self {
        let problem = draft.problem;
        let targets = &problem.targets;
        let mut numbers = Numbering::default();
        let mut workloads = vec![None; problem.snapshot.pending.len()];
        for group in (problem.replica_groups.iter()).filter(|group| is_replica(group.sample)) {
            let number = numbers.intern(workload_of(group.sample));
            (group.pods.iter()).for_each(|pod| workloads[*pod] = Some(number));
        }
        let mut zones = Numbering::default();
        let of_state_nodes = (targets.state_nodes.iter())
            .map(|state_node| state_node.labels.get(keys::ZONE).map(String::as_str));
        let of_nodes =
            (draft.nodes.iter()).map(|bin| Some(targets.offers[bin.target].offering.zone.as_str()));
        let zone_of = of_state_nodes.chain(of_nodes);
        let zone_of = zone_of.map(|zone| zones.intern(zone)).collect();
        let totals = vec![0; numbers.values().len()];
        let mut counts = Self {
            workloads,
            on_node: FxHashMap::default(),
            in_zone: vec![totals.clone(); zones.values().len()],
            totals,
            zone_of,
        };
        if counts.totals.is_empty() {
            return counts;
        }
        for (bin, state_node) in targets.state_nodes.iter().enumerate() {
            for pod in &state_node.pods {
                if let Some(workload) = numbers.find(&workload_of(pod))
                    && pod.is_movable()
                {
                    counts.add(workload, bin);
                }
            }
        }
        for (bin, shapes) in pods.iter().enumerate() {
            for pod in shapes.iter().flatten() {
                if let Some(workload) = counts.workloads[*pod] {
                    counts.add(workload, bin);
                }
            }
        }
        counts
    }

    pub fn workload(&self, pod: usize) -> Option<usize> {
        self.workloads[pod]
    }

    fn count(&self, workload: usize, bin: usize) -> u32 {
        self.on_node.get(&(workload, bin)).copied().unwrap_or(0)
    }

    fn add(&mut self, workload: usize, bin: usize) {
        self.totals[workload] += 1;
        *self.on_node.entry((workload, bin)).or_default() += 1;
        self.in_zone[self.zone_of[bin]][workload] += 1;
    }

    /// Counts pending pods in another bin.
    pub fn shift(&mut self, pods: &[usize], from: usize, to: usize) {
        for pod in pods {
            if let Some(workload) = self.workloads[*pod] {
                self.totals[workload] -= 1;
                *self.on_node.entry((workload, from)).or_default() -= 1;
                self.in_zone[self.zone_of[from]][workload] -= 1;
                self.add(workload, to);
            }
        }
    }

    pub fn is_crowded(&self, workload: usize, bin: usize, crowding: Crowding) -> bool {
        self.count(workload, bin) > crowding.most(self.totals[workload])
    }

    /// Returns each workload and bin with a crowd. Small workloads come first, because the loss of
    /// a node hurts them most.
    pub fn crowds(&self, crowding: Crowding) -> Vec<(usize, usize)> {
        let crowds = (self.on_node.iter())
            .filter(|((workload, _), count)| **count > crowding.most(self.totals[*workload]));
        crowds
            .map(|(crowd, _)| *crowd)
            .sorted_unstable_by_key(|crowd| (self.totals[crowd.0], *crowd))
            .collect()
    }

    /// Returns whether moving a replica would even out the two nodes and, if asked, their zones.
    pub fn has_fewer(&self, workload: usize, to: usize, from: usize, in_zone: bool) -> bool {
        let zone_count = |bin: usize| self.in_zone[self.zone_of[bin]][workload];
        (!in_zone || zone_count(to) + 1 < zone_count(from))
            && self.count(workload, to) + 1 < self.count(workload, from)
    }

    /// Returns whether moving these pods would leave none of their workloads in a larger crowd.
    /// That of `parted` must become smaller.
    pub fn allows(
        &self,
        pods: &[usize],
        [from, to]: [usize; 2],
        crowding: Crowding,
        parted: Option<usize>,
    ) -> bool {
        let workloads = || pods.iter().filter_map(|pod| self.workloads[*pod]);
        workloads().dedup().all(|workload| {
            let moved = workloads().filter(|other| *other == workload).count() as u32;
            let (before, after) = (self.count(workload, from), self.count(workload, to) + moved);
            if parted == Some(workload) {
                after < before
            } else {
                after <= before.max(crowding.most(self.totals[workload]))
            }
        })
    }
}
