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
use super::bundles::{Bundle, HostnameAffinity};
use super::candidates::Candidates;
use super::colocate::Colocator;
use super::draft::{AssignedPod, Bin, DraftPlan};
use super::first_fit;
use super::lookahead::Lookahead;
use super::order::{Turn, sort_key};
use crate::domain_counts::DomainCounts;
use crate::problem::{DomainPartition, SchedulingClass, SchedulingProblem};
use crate::resources;

/// The pods of one class that still need a place.
struct ClassQueue {
    class: usize,
    /// The pods in reverse order, so that the next one is at the end.
    pods: Vec<usize>,
    /// New nodes are opened for these pods at once and one by one, instead of by the packer.
    uses_first_fit: bool,
    turn: Turn,
    /// The queue lets the others place a pod after each of its own.
    takes_turns: bool,
    /// The progress in each of the class's partitions.
    progress: Vec<SearchProgress>,
    candidates: Candidates,
    /// This is worked out when the first pod enters a bundle.
    lookahead: Option<Lookahead>,
}

/// The partition and the number of the bin in which a pod was put.
struct Spot {
    partition: usize,
    bin: usize,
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
    colocator: Colocator,
}

impl<'l, 'p, 'a> PodAssigner<'l, 'p, 'a> {
    pub fn new(draft: &'l mut DraftPlan<'p, 'a>, domain_counts: &'l mut DomainCounts) -> Self {
        Self {
            colocator: Colocator::new(draft),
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
        let queues = pods.into_iter().map(|(mut class, mut pods)| {
            while let Some(next) = problem.classes[class].next
                && (self.draft.second_try.involved).contains(problem.classes[class].replica_group)
            {
                class = next;
            }
            pods.reverse();
            self.queue(class, pods, uses_first_fit)
        });
        let mut queues = queues.collect_vec();
        queues.sort_by_cached_key(|queue| sort_key(self.draft, &problem.classes[queue.class]));
        // Pods that can only join running ones take that room before all others, even if they have
        // to relax their preferences for it.
        let turn = |queue: &ClassQueue| queue.turn;
        let tied = queues.partition_point(|queue| turn(queue) == Turn::TiedToRunning);
        let mut rest = queues.split_off(tied);
        let mut queues = self.serve(queues, uses_first_fit);
        // A chain of followers takes several rounds, and must be whole before other pods take the
        // room that it needs.
        let early = rest
            .iter()
            .rposition(|queue| turn(queue) == Turn::Followers);
        let mut late = rest.split_off(early.map_or(0, |last| last + 1));
        while self.advance(&mut rest) {}
        queues.append(&mut rest);
        queues.append(&mut late);
        let stalled = self.serve(queues, uses_first_fit);
        self.draft.drop_empty_nodes();
        stalled
            .into_iter()
            .map(|queue| (queue.class, queue.pods.into_iter().rev().collect()))
            .collect()
    }

    fn queue(
        &self,
        class: usize,
        pods: Vec<usize>,
        uses_first_fit: &dyn Fn(&SchedulingClass) -> bool,
    ) -> ClassQueue {
        let found = &self.draft.problem.classes[class];
        let second_try = &self.draft.second_try;
        ClassQueue {
            class,
            turn: Turn::of(self.draft, found),
            uses_first_fit: found.is_bundled || uses_first_fit(found),
            takes_turns: if found.is_bundled {
                !found.hostname_affinity.is_empty()
                    && !second_try.involved.contains(found.replica_group)
            } else {
                uses_first_fit(found)
            },
            progress: vec![SearchProgress::default(); found.partitions.len()],
            candidates: Candidates::new(
                pods.len(),
                second_try.involved.contains(found.replica_group),
            ),
            lookahead: None,
            pods,
        }
    }

    /// Serves the queues and relaxes those that are stuck. Returns those that are stuck for good.
    fn serve(
        &mut self,
        mut stalled: Vec<ClassQueue>,
        uses_first_fit: &dyn Fn(&SchedulingClass) -> bool,
    ) -> Vec<ClassQueue> {
        loop {
            // A stuck pod may be waiting for another to be placed, so no preference is relaxed
            // while any pod still moves.
            while self.advance(&mut stalled) {}
            let mut relaxed = false;
            for waiting in &mut stalled {
                if let Some(next) = self.draft.problem.classes[waiting.class].next {
                    *waiting = self.queue(next, std::mem::take(&mut waiting.pods), uses_first_fit);
                    relaxed = true;
                }
            }
            if !relaxed {
                return stalled;
            }
        }
    }

    /// Serves each queue until it is empty or stuck, and returns whether another round may help.
    /// Followers and first-fit queues take turns, so that no one of them uses up the room that all
    /// need.
    fn advance(&mut self, queues: &mut Vec<ClassQueue>) -> bool {
        let mut moved = false;
        let mut active = (0..queues.len()).collect_vec();
        while !active.is_empty() {
            active.retain(|index| {
                let queue = &mut queues[*index];
                while !queue.pods.is_empty() && self.step(queue) {
                    moved = true;
                    if queue.takes_turns {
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
        let partitions = self.open_partitions(class);
        let found = if class.is_bundled {
            self.in_bundle(queue, partitions)
                .map(|partition| (partition, 1))
        } else {
            self.alone(queue, &partitions)
        };
        let Some((partition, count)) = found else {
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

    /// Finds a place for pods that are in no bundle. Returns their partition and their number.
    fn alone(&mut self, queue: &mut ClassQueue, partitions: &[usize]) -> Option<(usize, u32)> {
        let problem = self.draft.problem;
        let class = &problem.classes[queue.class];
        let most = if class.has_domain_rules || queue.uses_first_fit {
            1
        } else {
            queue.pods.len() as u32
        };
        let on_state_node = partitions
            .iter()
            .find_map(|partition| self.onto_state_node(queue, *partition, &[], most));
        if let Some((spot, count)) = on_state_node {
            return Some((spot.partition, count));
        }
        if queue.uses_first_fit {
            return Some((self.onto_node(queue, partitions)?.partition, 1));
        }
        let partition = *partitions
            .iter()
            .find(|partition| can_launch(problem, queue, **partition))?;
        let shape = self.draft.shape(queue.class, &class.partitions[partition]);
        self.draft.waiting[shape] += most;
        Some((partition, most))
    }

    /// Has the next pod start a bundle or join one, and returns its partition.
    fn in_bundle(&mut self, queue: &mut ClassQueue, mut partitions: Vec<usize>) -> Option<usize> {
        let class = &self.draft.problem.classes[queue.class];
        let lookahead = (queue.lookahead)
            .get_or_insert_with(|| Lookahead::new(self.draft, self.domain_counts, queue.class));
        lookahead.order(&mut partitions);
        let needs = class.hostname_affinity.iter().filter(|(rule, by_daemon)| {
            *by_daemon || !self.domain_counts.may_be_first(class.topology_pod(), rule)
        });
        let needs = needs.map(HostnameAffinity::of).collect_vec();
        let join = |assigner: &mut Self, queue: &mut ClassQueue| {
            let (lookahead, candidates) = (queue.lookahead.as_ref()?, &mut queue.candidates);
            let Self {
                draft, colocator, ..
            } = assigner;
            colocator.join(
                draft,
                queue.class,
                &needs,
                &partitions,
                lookahead,
                candidates,
            )
        };
        // Beside a running leader a pod costs nothing, but it cannot move to make room for its own
        // followers.
        let partition = if needs.is_empty() {
            self.start_bundle(queue, &partitions, &needs)
        } else if needs.iter().any(|need| need.by_daemon)
            || self.draft.bundles.led_for_others(class).is_empty()
        {
            (self.start_bundle(queue, &partitions, &needs)).or_else(|| join(self, queue))
        } else {
            join(self, queue).or_else(|| self.start_bundle(queue, &partitions, &needs))
        }?;
        queue.lookahead.as_mut()?.note_pod_in(partition);
        Some(partition)
    }

    /// Places a pod where running pods or DaemonSets meet its needs, as the first of a bundle.
    fn start_bundle(
        &mut self,
        queue: &mut ClassQueue,
        partitions: &[usize],
        needs: &[HostnameAffinity],
    ) -> Option<usize> {
        let problem = self.draft.problem;
        let class = &problem.classes[queue.class];
        if !(needs.iter()).all(|need| need.by_daemon || need.has_running_leader(problem)) {
            return None;
        }
        let lookahead = queue.lookahead.as_ref()?;
        let tiers = partitions.chunk_by(|a, b| lookahead.rank(*a) == lookahead.rank(*b));
        let spot = tiers.collect_vec().into_iter().find_map(|tier| {
            let on_state_node = (tier.iter())
                .find_map(|partition| self.onto_state_node(queue, *partition, needs, 1));
            match on_state_node {
                Some((spot, _)) => Some(spot),
                None if needs.iter().all(|need| need.by_daemon) => self.onto_node(queue, tier),
                None => None,
            }
        })?;
        let shape = (self.draft).shape(queue.class, &class.partitions[spot.partition]);
        let bundle = Bundle {
            contents: vec![(shape, 1)],
            met_outside: needs.to_vec(),
            leads: self.draft.bundles.led_by(class),
        };
        self.colocator.settle(self.draft, bundle, &[], spot.bin);
        Some(spot.partition)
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

    /// Puts up to `most` pods on the partition's first existing node that has room and meets their
    /// needs. Returns where, and how many.
    fn onto_state_node(
        &mut self,
        queue: &mut ClassQueue,
        partition: usize,
        needs: &[HostnameAffinity],
        most: u32,
    ) -> Option<(Spot, u32)> {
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
                    && needs.iter().all(|need| need.holds_on(problem, bin.target))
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
        let bin = state_node;
        Some((Spot { partition, bin }, count))
    }

    /// Places one pod by first fit: on the first new node with room, else on one that grows to a
    /// larger type, else on another node.
    fn onto_node(&mut self, queue: &mut ClassQueue, partitions: &[usize]) -> Option<Spot> {
        let first_new = self.draft.state_nodes.len();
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
            let has_room = |bin: &Bin| self.draft.room_for(bin, shape) > 0;
            *passed += self.draft.nodes[*passed..]
                .iter()
                .take_while(|bin| !has_room(bin))
                .count();
            if let Some(bin) = self.draft.nodes.get_mut(*passed) {
                DraftPlan::put(problem, &self.draft.shapes, bin, shape, 1);
                let bin = first_new + *passed;
                return Some(Spot { partition, bin });
            }
        }
        let mut affordable_room = std::mem::take(&mut self.affordable_room);
        let found = shapes.iter().find_map(|&(partition, shape)| {
            Some((
                partition,
                first_fit::make_room(self.draft, &mut affordable_room, shape)?,
            ))
        });
        self.affordable_room = affordable_room;
        let (partition, change) = found?;
        let node = change.apply(self.draft);
        queue.progress[partition].nodes = queue.progress[partition].nodes.min(node);
        let bin = first_new + node;
        Some(Spot { partition, bin })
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
