//! Parts the replicas of each workload over the nodes of the plan, as kube-scheduler does unasked.
//!
//! The packer fills a node with few kinds of pods, and Joiner binds them as planned, so a workload
//! would often depend on a single node. This step exchanges pods between the nodes that there are.
//! It buys nothing, and no pod leaves the topology domains that count it.

mod exchange;
mod layout;
mod replicas;

use std::sync::Arc;

use itertools::Itertools;
use joiner_model::Pod;

use self::exchange::Exchange;
use self::layout::Layout;
use self::replicas::{Crowding, ReplicaCounts};
use super::new_nodes::NewNodes;
use crate::place::{Bin, DraftPlan};

/// For each bin and each shape of its contents, the indices of the pending pods.
type PodsByShape = Vec<Vec<Vec<usize>>>;

/// The rounds, with the worst crowds first. Each has a fixed effort, and some more for each pending
/// pod. The unit of effort is a look at one node, or at one kind of pods on a node.
const ROUNDS: [(Crowding, u64, u64); 4] = [
    (Crowding::All, 40_000, 16),
    (Crowding::Half, 30_000, 8),
    (Crowding::Quarter, 4_000, 2),
    (Crowding::Eighth, 2_000, 1),
];
/// Most crowds are parted with little effort, so one may use this many times its even share.
const OVERDRAFT: u64 = 8;
/// Each try to move a replica goes through these searches: how many further kinds of pods may move
/// to make room, and whether the replica must also reach a zone that has fewer of its workload.
const SEARCHES: [(u32, bool); 4] = [(1, true), (1, false), (2, false), (3, false)];

/// Returns the actual pods of each bin, in the order of [`DraftPlan::bins`].
pub fn distribute(nodes: &mut NewNodes) -> Vec<Vec<Arc<Pod>>> {
    let pending = &nodes.draft.problem.snapshot.pending;
    let pods = interleave(nodes.draft);
    let in_order = |pods: Vec<usize>| {
        let pods = pods.into_iter().sorted_unstable();
        pods.map(|pod| Arc::clone(&pending[pod])).collect()
    };
    part_replicas(nodes, pods)
        .into_iter()
        .map(in_order)
        .collect()
}

/// Hands out the pods of each shape with their workloads interleaved, which parts many replicas
/// without any search.
fn interleave(draft: &DraftPlan) -> PodsByShape {
    let queues = draft.pods_by_shape.iter().map(|members| {
        let runs = members.chunk_by(|a, b| a.class == b.class);
        let spaced = runs.flat_map(|run| {
            run.iter()
                .enumerate()
                .map(|(at, member)| (((2 * at + 1) << 20) / run.len(), member.pod))
        });
        spaced.sorted_unstable().map(|(_, pod)| pod)
    });
    let mut queues = queues.collect_vec();
    let pods_of = |bin: &Bin| {
        let shapes = bin.contents.iter();
        shapes
            .map(|(shape, count)| queues[*shape].by_ref().take(*count as usize).collect())
            .collect()
    };
    draft.bins().map(pods_of).collect()
}

/// Parts replicas, the most crowded first, and returns the pending pods of each bin.
fn part_replicas(nodes: &mut NewNodes, pods: PodsByShape) -> Vec<Vec<usize>> {
    let draft = &mut *nodes.draft;
    let replicas = ReplicaCounts::new(draft, &pods);
    if replicas.crowds(Crowding::Eighth).is_empty() {
        return pods.into_iter().map(|shapes| shapes.concat()).collect();
    }
    let pending = draft.problem.snapshot.pending.len() as u64;
    let mut spreader = Spreader {
        effort: 0,
        layout: Layout::new(draft, pods, replicas),
        next: 0,
    };
    for (crowding, fixed, per_pod) in ROUNDS {
        spreader.effort = fixed + per_pod * pending;
        spreader.part_all(crowding);
    }
    let changed = std::mem::take(&mut spreader.layout.changed);
    let pods = spreader.layout.into_pods();
    let existing = nodes.draft.state_nodes.len();
    for position in changed.ones().filter_map(|bin| bin.checked_sub(existing)) {
        nodes.update_needs(position);
    }
    pods
}

struct Spreader<'l, 'p, 'a> {
    layout: Layout<'l, 'p, 'a>,
    /// The effort that is left for this round.
    effort: u64,
    /// The search for a destination starts at this one, so that all get their turn.
    next: usize,
}

impl Spreader<'_, '_, '_> {
    fn part_all(&mut self, crowding: Crowding) {
        let crowds = self.layout.replicas.crowds(crowding);
        for (at, &(workload, bin)) in crowds.iter().enumerate() {
            while self.effort > 0 && self.layout.replicas.is_crowded(workload, bin, crowding) {
                let share = OVERDRAFT * self.effort / (crowds.len() - at) as u64;
                if !self.move_one(workload, bin, crowding, share.min(self.effort / 2)) {
                    break;
                }
            }
        }
    }

    /// Moves a replica from a bin to one that has fewer, within the effort allowed. Returns whether
    /// it did.
    fn move_one(&mut self, workload: usize, from: usize, crowding: Crowding, allowed: u64) -> bool {
        let stacks = self.layout.stacks_with(from, workload).collect_vec();
        let count = self.layout.destinations.len();
        let mut left = allowed;
        let mut moved = false;
        for (at, &(depth, to_other_zone)) in SEARCHES.iter().enumerate() {
            let granted = left / (SEARCHES.len() - at) as u64;
            let mut effort = granted;
            for (offset, &stack) in (0..count).cartesian_product(&stacks) {
                let position = (self.next + offset) % count;
                let to = self.layout.destinations[position];
                if !spend(&mut effort, 1) {
                    break;
                }
                let layout = &mut self.layout;
                moved = layout.may_move(from, stack, to)
                    && layout.replicas.has_fewer(workload, to, from, to_other_zone)
                    && Exchange::new(layout, [from, to], workload, crowding, &mut effort)
                        .starting_with(stack, depth);
                if moved {
                    self.next = position + 1;
                    break;
                }
            }
            left -= granted - effort;
            if moved {
                break;
            }
        }
        let looked_at = self.layout.stacks[from]
            .iter()
            .map(|stack| stack.units.len());
        spend(
            &mut self.effort,
            allowed - left + looked_at.sum::<usize>() as u64 / 4,
        );
        moved
    }
}

/// Takes an amount from the effort, and returns whether there was enough.
fn spend(effort: &mut u64, amount: u64) -> bool {
    let enough = *effort >= amount;
    *effort = effort.saturating_sub(amount);
    enough
}
