//! Takes pods through their ladders: onto hosts where there is room, and else into a zone for the packer.

use std::cmp::Reverse;

use itertools::Itertools;

use super::general::{self, Reach};
use super::layout::{Bin, Layout, Member};
use crate::amounts::{self, CPU, MEMORY};
use crate::census::Census;
use crate::problem::{Cell, Class, Demand, Problem, is_below_cutoff};

/// Pods of one class that still need a place.
struct Queue {
    class: usize,
    /// The next is the last.
    pods: Vec<usize>,
    /// Nodes are opened for them at once, pod by pod, rather than by the packer.
    general: bool,
    /// By cell.
    progress: Vec<Progress>,
}

#[derive(Clone, Copy, Default)]
struct Progress {
    /// The hosts and the new nodes before these have no room.
    state_nodes: usize,
    nodes: usize,
    /// Whether some offer holds one such pod, once known.
    can_launch: Option<bool>,
}

pub struct Settler<'l, 'p, 'a> {
    layout: &'l mut Layout<'p, 'a>,
    census: &'l mut Census,
    reach: Reach,
}

impl<'l, 'p, 'a> Settler<'l, 'p, 'a> {
    pub fn new(layout: &'l mut Layout<'p, 'a>, census: &'l mut Census) -> Self {
        Self { layout, census, reach: Reach::default() }
    }

    /// Returns the pods that found no place even on their last rung, by class.
    pub fn settle(
        &mut self,
        pods: Vec<(usize, Vec<usize>)>,
        general: &dyn Fn(&Class) -> bool,
    ) -> Vec<(usize, Vec<usize>)> {
        let problem = self.layout.problem;
        let queue = |class: usize, pods| {
            let found = &problem.classes[class];
            let general = general(found) || problem.footprints[found.footprint].anchored;
            Queue { class, pods, general, progress: vec![Progress::default(); found.cells.len()] }
        };
        let mut stalled =
            pods.into_iter().map(|(class, pods)| queue(class, pods.into_iter().rev().collect())).collect_vec();
        stalled.sort_by_cached_key(|queue| order(problem, &problem.classes[queue.class]));
        loop {
            // A pod that is stuck may be waiting for another, so nobody gives anything up while others move.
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

    /// Serves each queue until it is empty or stuck. Those of the general path take turns, so that pods which
    /// follow others find room beside them.
    fn advance(&mut self, queues: &mut Vec<Queue>) -> bool {
        let mut moved = false;
        let mut active = (0..queues.len()).collect_vec();
        while !active.is_empty() {
            active.retain(|index| {
                let queue = &mut queues[*index];
                while !queue.pods.is_empty() && self.step(queue) {
                    moved = true;
                    if queue.general {
                        return true;
                    }
                }
                false
            });
        }
        queues.retain(|queue| !queue.pods.is_empty());
        moved && !queues.is_empty()
    }

    fn step(&mut self, queue: &mut Queue) -> bool {
        let problem = self.layout.problem;
        let class = &problem.classes[queue.class];
        if !class.beside.is_empty() {
            // A node that lacked the pods to follow may have them by now.
            queue.progress.iter_mut().for_each(|progress| (progress.state_nodes, progress.nodes) = (0, 0));
        }
        let cells = self.open_cells(class);
        let most = if class.zoned || queue.general { 1 } else { queue.pods.len() as u32 };
        let on_state_node = cells.iter().find_map(|cell| self.onto_state_node(queue, *cell, most));
        let Some((cell, count)) = on_state_node.or_else(|| {
            if queue.general {
                return self.onto_node(queue, &cells).map(|cell| (cell, 1));
            }
            let cell = *cells.iter().find(|cell| can_launch(problem, queue, **cell))?;
            let lot = self.layout.lot(queue.class, &class.cells[cell]);
            self.layout.waiting[lot] += most;
            Some((cell, most))
        }) else {
            return false;
        };
        let cell = &class.cells[cell];
        self.census.add(&problem.topology, class.resident(), cell.site, count);
        let lot = self.layout.lot(queue.class, cell);
        let taken = queue.pods.drain(queue.pods.len() - count as usize..).rev();
        self.layout.members[lot].extend(taken.map(|pod| Member { pod, class: queue.class }));
        true
    }

    /// The cells that the next pod may enter: the least crowded first, then the best pool, then the cheapest.
    fn open_cells(&self, class: &Class) -> Vec<usize> {
        let topology = &self.layout.problem.topology;
        let pod = class.resident();
        let is_open = |cell: &Cell| self.census.objection(topology, pod, cell.site, class.insists).is_none();
        let mut cells = class.cells.iter().positions(is_open).collect_vec();
        cells.sort_by_key(|cell| {
            let cell = &class.cells[*cell];
            (self.census.crowding(topology, pod, cell.site), Reverse(cell.weight), cell.rate.to_bits())
        });
        cells
    }

    /// Whether the pods that this one follows are in the bin. `None` is a node yet to be opened.
    fn has_company(&self, class: &Class, bin: Option<&Bin>) -> bool {
        let is_new = bin.is_none_or(|bin| bin.site < self.layout.problem.sites.offers.len());
        class.beside.iter().all(|(rule, by_daemon)| {
            (is_new && *by_daemon)
                || bin.is_some_and(|bin| bin.tally.members(rule.group) > 0)
                || (!by_daemon && self.census.may_seed(class.resident(), rule))
        })
    }

    fn onto_state_node(&mut self, queue: &mut Queue, cell: usize, most: u32) -> Option<(usize, u32)> {
        let problem = self.layout.problem;
        let class = &problem.classes[queue.class];
        let state_nodes = &class.cells[cell].state_nodes;
        let passed = &mut queue.progress[cell].state_nodes;
        let request = problem.request(class);
        let footprint = &problem.footprints[class.footprint];
        let found =
            state_nodes[*passed..].iter().map(|state_node| &self.layout.state_nodes[*state_node]).position(|bin| {
                amounts::fits(request, &bin.free)
                    && bin.tally.allows(footprint) > 0
                    && self.has_company(class, Some(bin))
            });
        *passed = found.map_or(state_nodes.len(), |offset| *passed + offset);
        let state_node = *state_nodes.get(*passed)?;
        let lot = self.layout.lot(queue.class, &class.cells[cell]);
        let count = self.layout.room_for(&self.layout.state_nodes[state_node], lot).min(most);
        Layout::put(problem, &self.layout.lots, &mut self.layout.state_nodes[state_node], lot, count);
        Some((cell, count))
    }

    /// The general path: the first new node with room, else a larger type for one, else another node.
    fn onto_node(&mut self, queue: &mut Queue, cells: &[usize]) -> Option<usize> {
        let problem = self.layout.problem;
        let class = &problem.classes[queue.class];
        let lots = cells.iter().map(|cell| (*cell, self.layout.lot(queue.class, &class.cells[*cell]))).collect_vec();
        for &(cell, lot) in &lots {
            let passed = &mut queue.progress[cell].nodes;
            let has_room = |bin: &Bin| self.layout.room_for(bin, lot) > 0 && self.has_company(class, Some(bin));
            *passed += self.layout.nodes[*passed..].iter().take_while(|bin| !has_room(bin)).count();
            if let Some(bin) = self.layout.nodes.get_mut(*passed) {
                Layout::put(problem, &self.layout.lots, bin, lot, 1);
                return Some(cell);
            }
        }
        let mut reach = std::mem::take(&mut self.reach);
        let found = lots.iter().find_map(|&(cell, lot)| {
            Some((cell, general::make_room(self.layout, &mut reach, lot, &|bin| self.has_company(class, bin))?))
        });
        let Some((cell, change)) = found else {
            self.reach = reach;
            return None;
        };
        let node = change.apply(self.layout);
        queue.progress[cell].nodes = queue.progress[cell].nodes.min(node);
        Some(cell)
    }
}

fn can_launch(problem: &Problem, queue: &mut Queue, cell: usize) -> bool {
    let class = &problem.classes[queue.class];
    *queue.progress[cell].can_launch.get_or_insert_with(|| {
        let mut offers = problem.sites.offers_in(&problem.masks[class.cells[cell].mask]);
        offers.any(|offer| amounts::fits(problem.request(class), &problem.rooms.space(offer).room))
    })
}

/// Those with the fewest choices first, those who depend on others after them, and large before small.
fn order(problem: &Problem, class: &Class) -> impl Ord + use<> {
    let has = |demand| class.rules.iter().any(|rule| rule.demand == demand);
    let only_state_nodes = problem.sites.offers_in(&problem.masks[class.mask]).next().is_none();
    let phase = if is_below_cutoff(problem.snapshot, &problem.cohorts[class.cohort]) {
        4
    } else if has(Demand::Together) {
        3
    } else if only_state_nodes || (class.zoned && has(Demand::Apart)) {
        0
    } else if class.zoned && class.rules.is_empty() {
        1
    } else {
        2
    };
    let request = problem.request(class);
    let choices = if class.zoned && has(Demand::Together) { class.cells.len() } else { 0 };
    (phase, choices, Reverse(request[CPU]), Reverse(request[MEMORY]))
}
