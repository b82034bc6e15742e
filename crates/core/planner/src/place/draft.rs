//! The plan while it is being made: shapes of pods, and the existing and new nodes that hold them.

use rustc_hash::FxHashMap;

use super::bundles::Bundles;
use super::min_values::InstanceTypeOptions;
use super::second_try::SecondTry;
use crate::hostname_counts::{HostnameCounts, HostnameRules};
use crate::intern::Numbering;
use crate::limits::RemainingLimits;
use crate::problem::{DomainPartition, SchedulingClass, SchedulingProblem, TargetSet};
use crate::resources::{self, CPU, NodeLoad, ResourceVector};

/// Pods that are interchangeable on any node, even if they belong to different workloads.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct PackingShape {
    pub request: usize,
    pub mask: usize,
    pub hostname_rules: usize,
    /// This keeps workloads in separate shapes when their pods are in bundles, or when some pool
    /// caps one workload's share of a node.
    pub replica_group: Option<usize>,
}

/// A pod that has been assigned to a shape, with the class under which that happened.
#[derive(Debug, Clone, Copy)]
pub struct AssignedPod {
    /// The pod's index among the snapshot's pending pods.
    pub pod: usize,
    pub class: usize,
}

/// The pods on a node, as pairs of a shape and a count.
pub type ShapeCounts = Vec<(usize, u32)>;

/// An existing or new node, with the pending pods that the plan puts on it.
#[derive(Debug, Clone)]
pub struct Bin {
    pub target: usize,
    pub free: ResourceVector,
    pub hostname_counts: HostnameCounts,
    pub contents: ShapeCounts,
    /// The numbers of the bundles that some of its contents form.
    pub bundles: Vec<usize>,
    /// The instance types that its NodeClaim lists. This is empty for an existing node.
    pub options: InstanceTypeOptions,
    /// The node uses a capacity reservation or a commitment, so it must not be resized, moved or
    /// dropped.
    pub prepaid: bool,
}

/// The nodes chosen so far, and the pods that still wait for one.
pub struct DraftPlan<'p, 'a> {
    pub problem: &'p SchedulingProblem<'a>,
    pub shapes: Numbering<PackingShape>,
    /// The pods of each shape. Bins hold only counts, and `finish` decides which pod goes to which
    /// bin.
    pub pods_by_shape: Vec<Vec<AssignedPod>>,
    /// For each shape, the number of its pods that no bin holds yet.
    pub waiting: Vec<u32>,
    pub state_nodes: Vec<Bin>,
    /// The new nodes.
    pub nodes: Vec<Bin>,
    pub remaining_limits: RemainingLimits,
    pub bundles: Bundles,
    pub second_try: SecondTry,
    /// Some pool caps one workload's share of a node.
    pub caps_shares: bool,
}

impl<'p, 'a> DraftPlan<'p, 'a> {
    pub fn new(problem: &'p SchedulingProblem<'a>, second_try: &SecondTry) -> Self {
        let state_nodes = (problem
            .state_node_rooms
            .iter()
            .zip(&problem.state_node_counts)
            .zip(problem.targets.offers.len()..))
        .map(|((free, hostname_counts), target)| Bin {
            target,
            free: free.clone(),
            hostname_counts: hostname_counts.clone(),
            contents: Vec::new(),
            bundles: Vec::new(),
            options: InstanceTypeOptions::default(),
            prepaid: false,
        })
        .collect();
        Self {
            problem,
            shapes: Numbering::default(),
            pods_by_shape: Vec::new(),
            waiting: Vec::new(),
            state_nodes,
            nodes: Vec::new(),
            remaining_limits: problem.limits.remaining_limits.clone(),
            bundles: Bundles::new(problem),
            second_try: second_try.clone(),
            caps_shares: problem
                .snapshot
                .pools
                .iter()
                .any(|supply| supply.pool.settings.max_workload_share.is_some()),
        }
    }

    /// Returns the shape of a class's pods within one partition, and registers it if it is new.
    pub fn shape(&mut self, class: usize, partition: &DomainPartition) -> usize {
        let class = &self.problem.classes[class];
        let is_apart = self.caps_shares || class.is_bundled;
        let number = self.shapes.intern(PackingShape {
            request: self.problem.request_of[class.replica_group],
            mask: partition.mask,
            hostname_rules: class.hostname_rules,
            replica_group: is_apart.then_some(class.replica_group),
        });
        self.pods_by_shape
            .resize_with(self.shapes.values().len(), Vec::new);
        self.waiting.resize(self.pods_by_shape.len(), 0);
        number
    }

    pub fn request(&self, shape: usize) -> &'p [i64] {
        &self.problem.requests[self.shapes[shape].request]
    }

    pub fn hostname_rules(&self, shape: usize) -> &'p HostnameRules {
        &self.problem.hostname_rules[self.shapes[shape].hostname_rules]
    }

    /// Returns the class of the first pod that was assigned to a shape.
    pub fn class(&self, shape: usize) -> &'p SchedulingClass {
        &self.problem.classes[self.pods_by_shape[shape][0].class]
    }

    pub fn load(&self, contents: &[(usize, u32)]) -> NodeLoad {
        NodeLoad::of(
            self.problem.dimensions.len(),
            contents
                .iter()
                .map(|(shape, count)| (self.request(*shape), *count)),
        )
    }

    /// Returns the targets that are feasible for all of these pods.
    pub fn common_targets(&self, contents: &[(usize, u32)]) -> TargetSet {
        let mut masks: Vec<_> = contents
            .iter()
            .map(|(shape, _)| self.shapes[*shape].mask)
            .collect();
        masks.sort_unstable();
        masks.dedup();
        let mut common = self.problem.targets.all();
        masks
            .into_iter()
            .for_each(|mask| common.intersect_with(&self.problem.masks[mask]));
        common
    }

    pub fn cost(&self, node: &Bin) -> f64 {
        self.problem.cost(
            node.target,
            self.problem.node_shapes.space(node.target).room[CPU] - node.free[CPU],
        )
    }

    /// Returns how many more pods of a shape a bin can take without changing its instance type.
    pub fn room_for(&self, bin: &Bin, shape: usize) -> u32 {
        let request = self.request(shape);
        let PackingShape {
            mask,
            hostname_rules,
            ..
        } = self.shapes[shape];
        if !resources::fits(request, &bin.free) || !self.problem.masks[mask].contains(bin.target) {
            return 0;
        }
        let room = resources::copies(request, &bin.free).min(
            bin.hostname_counts
                .allows(&self.problem.hostname_rules[hostname_rules]),
        );
        if room == 0 || bin.target >= self.problem.targets.offers.len() {
            return room;
        }
        // Every instance type that the NodeClaim has to list must hold the pods too.
        let mut room = room.min(
            self.problem
                .node_shapes
                .space(bin.target)
                .pods_within_share(request)
                .saturating_sub(held(bin, shape)),
        );
        if bin.options.offers.len() > 1 {
            let used = self.load(&bin.contents).total;
            for &offer in &bin.options.offers[1..] {
                let mut free = self.problem.node_shapes.space(offer).room.clone();
                resources::take(&mut free, &used, 1);
                room = room.min(if self.problem.masks[mask].contains(offer) {
                    resources::copies(request, &free)
                } else {
                    0
                });
            }
        }
        room
    }

    /// Adds pods to a bin. The caller must have checked the room, and must update
    /// [`DraftPlan::waiting`].
    pub fn put(
        problem: &SchedulingProblem,
        shapes: &Numbering<PackingShape>,
        bin: &mut Bin,
        shape: usize,
        count: u32,
    ) {
        resources::take(
            &mut bin.free,
            &problem.requests[shapes[shape].request],
            count,
        );
        bin.hostname_counts
            .add(&problem.hostname_rules[shapes[shape].hostname_rules], count);
        merge(&mut bin.contents, shape, count);
    }

    /// Makes a new node with these contents. The caller must charge it to the limits.
    pub fn node(&self, options: InstanceTypeOptions, contents: ShapeCounts) -> Bin {
        let target = options.offers[0];
        let mut free = self.problem.node_shapes.space(target).room.clone();
        let mut hostname_counts = HostnameCounts::default();
        for &(shape, count) in &contents {
            resources::take(&mut free, self.request(shape), count);
            hostname_counts.add(
                &self.problem.hostname_rules[self.shapes[shape].hostname_rules],
                count,
            );
        }
        Bin {
            target,
            free,
            hostname_counts,
            contents,
            bundles: Vec::new(),
            options,
            prepaid: self.problem.targets.offers[target].is_reserved(),
        }
    }

    /// Puts waiting pods of these shapes into the room that the new nodes from `first` on have left.
    pub fn top_up(&mut self, shapes: &[usize], first: usize) {
        for &shape in shapes {
            for node in first..self.nodes.len() {
                if self.waiting[shape] == 0 {
                    break;
                }
                let count = self
                    .room_for(&self.nodes[node], shape)
                    .min(self.waiting[shape]);
                if count > 0 {
                    Self::put(
                        self.problem,
                        &self.shapes,
                        &mut self.nodes[node],
                        shape,
                        count,
                    );
                    self.waiting[shape] -= count;
                }
            }
        }
    }

    /// Takes the waiting pods out of their shapes and returns them by class. Within a shape, the
    /// pods taken out are first those that no domain counts, then those of the lowest priority.
    pub fn withdraw_waiting(&mut self) -> Vec<(usize, Vec<usize>)> {
        let problem = self.problem;
        let mut by_class: FxHashMap<usize, Vec<usize>> = FxHashMap::default();
        for (members, waiting) in self
            .pods_by_shape
            .iter_mut()
            .zip(&mut self.waiting)
            .filter(|(_, waiting)| **waiting > 0)
        {
            members.sort_by_key(|member| {
                let class = &problem.classes[member.class];
                (
                    !class.has_domain_rules,
                    std::cmp::Reverse(problem.replica_groups[class.replica_group].spec.priority),
                )
            });
            for member in members.split_off(members.len() - std::mem::take(waiting) as usize) {
                by_class.entry(member.class).or_default().push(member.pod);
            }
        }
        let mut withdrawn: Vec<_> = by_class.into_iter().collect();
        withdrawn.sort_unstable();
        withdrawn
    }
}

fn held(bin: &Bin, shape: usize) -> u32 {
    bin.contents
        .iter()
        .rev()
        .find(|(held, _)| *held == shape)
        .map_or(0, |(_, count)| *count)
}

pub fn merge(contents: &mut ShapeCounts, shape: usize, count: u32) {
    match contents.iter_mut().rev().find(|(held, _)| *held == shape) {
        Some((_, held)) => *held += count,
        None => contents.push((shape, count)),
    }
}
