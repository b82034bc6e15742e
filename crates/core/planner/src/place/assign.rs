//! Assigns each pending pod to an existing node or to a topology domain, and relaxes its
//! preferences while it finds neither.
//!
//! A pod that is assigned to a domain waits there for the packer. A pod on the first-fit path gets
//! its new node at once.
//!
//! Pods come by [`SchedulingClass`], which is a group of replicas at one level of relaxation. A
//! class's [`DomainPartition`]s are its feasible offers and nodes, split by topology domain.

use std::cmp::Reverse;

use itertools::Itertools;

use super::affordable::AffordableRoom;
use super::draft::{AssignedPod, Bin, DraftPlan};
use super::first_fit;
use crate::domain_counts::DomainCounts;
use crate::problem::{
    DomainPartition, RuleKind, SchedulingClass, SchedulingProblem, is_below_cutoff,
};
use crate::resources::{self, CPU, MEMORY};

/// The pods of one class that still need a place.
struct ClassQueue {
    class: usize,
    /// The pods in reverse order, so that the next one is at the end.
    pods: Vec<usize>,
    /// New nodes are opened for these pods at once and one by one, instead of by the packer.
    uses_first_fit: bool,
    /// The progress in each of the class's partitions.
    progress: Vec<SearchProgress>,
}

/// How far a queue has searched one partition.
#[derive(Clone, Copy, Default)]
struct SearchProgress {
    /// The existing nodes before this position have no room.
    state_nodes: usize,
    /// The new nodes before this position have no room.
    nodes: usize,
    /// Whether some offer holds one such pod. `None` means that this has not been looked up yet.
    can_launch: Option<bool>,
}

/// Assigns pods, and keeps the domain counts up to date as it does.
pub struct PodAssigner<'l, 'p, 'a> {
    draft: &'l mut DraftPlan<'p, 'a>,
    domain_counts: &'l mut DomainCounts,
    affordable_room: AffordableRoom,
}

impl<'l, 'p, 'a> PodAssigner<'l, 'p, 'a> {
    pub fn new(draft: &'l mut DraftPlan<'p, 'a>, domain_counts: &'l mut DomainCounts) -> Self {
        Self {
            draft,
            domain_counts,
            affordable_room: AffordableRoom::default(),
        }
    }

    /// Assigns pods, which are given by class. Returns those that found no place even with every
    /// preference relaxed.
    pub fn assign(
        &mut self,
        pods: Vec<(usize, Vec<usize>)>,
        uses_first_fit: &dyn Fn(&SchedulingClass) -> bool,
    ) -> Vec<(usize, Vec<usize>)> {
        let problem = self.draft.problem;
        let queue = |class: usize, pods| {
            let found = &problem.classes[class];
            let uses_first_fit =
                uses_first_fit(found) || problem.hostname_rules[found.hostname_rules].pinned;
            ClassQueue {
                class,
                pods,
                uses_first_fit,
                progress: vec![SearchProgress::default(); found.partitions.len()],
            }
        };
        let mut stalled = pods
            .into_iter()
            .map(|(class, pods)| queue(class, pods.into_iter().rev().collect()))
            .collect_vec();
        stalled.sort_by_cached_key(|queue| sort_key(problem, &problem.classes[queue.class]));
        loop {
            // A stuck pod may be waiting for another to be placed, so no preference is relaxed
            // while any pod still moves.
            while self.advance(&mut stalled) {}
            let mut relaxed = false;
            for waiting in &mut stalled {
                if let Some(next) = problem.classes[waiting.class].next {
                    *waiting = queue(next, std::mem::take(&mut waiting.pods));
                    relaxed = true;
                }
            }
            if !relaxed {
                return stalled
                    .into_iter()
                    .map(|queue| (queue.class, queue.pods.into_iter().rev().collect()))
                    .collect();
            }
        }
    }

    /// Serves each queue until it is empty or stuck, and returns whether another round may help.
    /// First-fit queues take turns, so that pods with affinity find room beside the pods that they
    /// follow.
    fn advance(&mut self, queues: &mut Vec<ClassQueue>) -> bool {
        let mut moved = false;
        let mut active = (0..queues.len()).collect_vec();
        while !active.is_empty() {
            active.retain(|index| {
                let queue = &mut queues[*index];
                while !queue.pods.is_empty() && self.step(queue) {
                    moved = true;
                    if queue.uses_first_fit {
                        return true;
                    }
                }
                false
            });
        }
        queues.retain(|queue| !queue.pods.is_empty());
        moved && !queues.is_empty()
    }

    /// Assigns the next pod of a queue, or several if no rule needs them counted one by one.
    /// Returns whether it did.
    fn step(&mut self, queue: &mut ClassQueue) -> bool {
        let problem = self.draft.problem;
        let class = &problem.classes[queue.class];
        if !class.hostname_affinity.is_empty() {
            // A node that did not satisfy the hostname affinity earlier may satisfy it by now.
            for progress in &mut queue.progress {
                progress.state_nodes = 0;
                progress.nodes = 0;
            }
        }
        let partitions = self.open_partitions(class);
        let most = if class.has_domain_rules || queue.uses_first_fit {
            1
        } else {
            queue.pods.len() as u32
        };
        let on_state_node = partitions
            .iter()
            .find_map(|partition| self.onto_state_node(queue, *partition, most));
        let Some((partition, count)) = on_state_node.or_else(|| {
            if queue.uses_first_fit {
                return self
                    .onto_node(queue, &partitions)
                    .map(|partition| (partition, 1));
            }
            let partition = *partitions
                .iter()
                .find(|partition| can_launch(problem, queue, **partition))?;
            let shape = self.draft.shape(queue.class, &class.partitions[partition]);
            self.draft.waiting[shape] += most;
            Some((partition, most))
        }) else {
            return false;
        };
        let partition = &class.partitions[partition];
        self.domain_counts.add(
            &problem.topology,
            class.topology_pod(),
            partition.target,
            count,
        );
        let shape = self.draft.shape(queue.class, partition);
        let taken = queue.pods.drain(queue.pods.len() - count as usize..).rev();
        self.draft.pods_by_shape[shape].extend(taken.map(|pod| AssignedPod {
            pod,
            class: queue.class,
        }));
        true
    }

    /// Returns the partitions that the topology rules let the next pod enter. The least crowded
    /// comes first, then the one with the heaviest pool, then the cheapest.
    fn open_partitions(&self, class: &SchedulingClass) -> Vec<usize> {
        let topology = &self.draft.problem.topology;
        let pod = class.topology_pod();
        let is_open = |partition: &DomainPartition| {
            self.domain_counts
                .violated_rule(topology, pod, partition.target, class.last_resort)
                .is_none()
        };
        let mut partitions = class.partitions.iter().positions(is_open).collect_vec();
        partitions.sort_by_key(|partition| {
            let partition = &class.partitions[*partition];
            (
                self.domain_counts.crowding(topology, pod, partition.target),
                Reverse(partition.weight),
                partition.cpu_cost.to_bits(),
            )
        });
        partitions
    }

    /// Returns whether the class's pod affinity on the hostname holds in a bin. `None` stands for a
    /// node that has yet to be opened.
    fn affinity_holds(&self, class: &SchedulingClass, bin: Option<&Bin>) -> bool {
        let is_new = bin.is_none_or(|bin| bin.target < self.draft.problem.targets.offers.len());
        class.hostname_affinity.iter().all(|(rule, by_daemon)| {
            (is_new && *by_daemon)
                || bin.is_some_and(|bin| bin.hostname_counts.members(rule.group) > 0)
                || (!by_daemon && self.domain_counts.may_be_first(class.topology_pod(), rule))
        })
    }

    /// Puts up to `most` pods on the partition's first existing node with room. Returns the
    /// partition and the count.
    fn onto_state_node(
        &mut self,
        queue: &mut ClassQueue,
        partition: usize,
        most: u32,
    ) -> Option<(usize, u32)> {
        let problem = self.draft.problem;
        let class = &problem.classes[queue.class];
        let state_nodes = &class.partitions[partition].state_nodes;
        let passed = &mut queue.progress[partition].state_nodes;
        let request = problem.request(class);
        let hostname_rules = &problem.hostname_rules[class.hostname_rules];
        let found = state_nodes[*passed..]
            .iter()
            .map(|state_node| &self.draft.state_nodes[*state_node])
            .position(|bin| {
                resources::fits(request, &bin.free)
                    && bin.hostname_counts.allows(hostname_rules) > 0
                    && self.affinity_holds(class, Some(bin))
            });
        *passed = found.map_or(state_nodes.len(), |offset| *passed + offset);
        let state_node = *state_nodes.get(*passed)?;
        let shape = self.draft.shape(queue.class, &class.partitions[partition]);
        let count = self
            .draft
            .room_for(&self.draft.state_nodes[state_node], shape)
            .min(most);
        DraftPlan::put(
            problem,
            &self.draft.shapes,
            &mut self.draft.state_nodes[state_node],
            shape,
            count,
        );
        Some((partition, count))
    }

    /// Places one pod by first fit: on the first new node with room, else on one that grows to a
    /// larger type, else on another node.
    fn onto_node(&mut self, queue: &mut ClassQueue, partitions: &[usize]) -> Option<usize> {
        let problem = self.draft.problem;
        let class = &problem.classes[queue.class];
        let shapes = partitions
            .iter()
            .map(|partition| {
                (
                    *partition,
                    self.draft.shape(queue.class, &class.partitions[*partition]),
                )
            })
            .collect_vec();
        for &(partition, shape) in &shapes {
            let passed = &mut queue.progress[partition].nodes;
            let has_room = |bin: &Bin| {
                self.draft.room_for(bin, shape) > 0 && self.affinity_holds(class, Some(bin))
            };
            *passed += self.draft.nodes[*passed..]
                .iter()
                .take_while(|bin| !has_room(bin))
                .count();
            if let Some(bin) = self.draft.nodes.get_mut(*passed) {
                DraftPlan::put(problem, &self.draft.shapes, bin, shape, 1);
                return Some(partition);
            }
        }
        let mut affordable_room = std::mem::take(&mut self.affordable_room);
        let found = shapes.iter().find_map(|&(partition, shape)| {
            Some((
                partition,
                first_fit::make_room(self.draft, &mut affordable_room, shape, &|bin| {
                    self.affinity_holds(class, bin)
                })?,
            ))
        });
        self.affordable_room = affordable_room;
        let (partition, change) = found?;
        let node = change.apply(self.draft);
        queue.progress[partition].nodes = queue.progress[partition].nodes.min(node);
        Some(partition)
    }
}

fn can_launch(problem: &SchedulingProblem, queue: &mut ClassQueue, partition: usize) -> bool {
    let class = &problem.classes[queue.class];
    *queue.progress[partition].can_launch.get_or_insert_with(|| {
        let mut offers = problem
            .targets
            .offers_in(&problem.masks[class.partitions[partition].mask]);
        offers.any(|offer| {
            resources::fits(
                problem.request(class),
                &problem.node_shapes.space(offer).room,
            )
        })
    })
}

/// Returns the sort key of a class. Pods with the fewest choices go first, pods that depend on
/// others after them, and large pods before small ones.
fn sort_key(problem: &SchedulingProblem, class: &SchedulingClass) -> impl Ord + use<> {
    let has = |kind| class.rules.iter().any(|rule| rule.kind == kind);
    let only_state_nodes = problem
        .targets
        .offers_in(&problem.masks[class.mask])
        .next()
        .is_none();
    let phase = if is_below_cutoff(
        problem.snapshot,
        &problem.replica_groups[class.replica_group],
    ) {
        4
    } else if has(RuleKind::Affinity) {
        3
    } else if only_state_nodes || (class.has_domain_rules && has(RuleKind::AntiAffinity)) {
        0
    } else if class.has_domain_rules && class.rules.is_empty() {
        1
    } else {
        2
    };
    let request = problem.request(class);
    let choices = if class.has_domain_rules && has(RuleKind::Affinity) {
        class.partitions.len()
    } else {
        0
    };
    (
        phase,
        choices,
        Reverse(request[CPU]),
        Reverse(request[MEMORY]),
    )
}
