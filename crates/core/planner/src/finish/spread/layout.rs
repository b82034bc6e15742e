//! Which pending pods are in which bin, in the units in which they can move.

use std::ops::Range;

use fixedbitset::FixedBitSet;
use itertools::Itertools;

use super::PodsByShape;
use super::replicas::ReplicaCounts;
use crate::intern::Numbering;
use crate::place::{Bundle, DraftPlan};
use crate::resources::{self, ResourceVector};

/// A pod, or the pods of a bundle, as a range of [`Layout::pods`].
#[derive(Clone)]
pub struct Unit {
    pub pods: Range<usize>,
    /// The bundle's number in the draft.
    pub bundle: Option<usize>,
}

/// What the units that can take each other's place have in common.
pub struct UnitKind {
    pub bundle: Bundle,
    pub request: ResourceVector,
}

/// The units of one kind in one bin.
pub struct Stack {
    pub kind: usize,
    pub units: Vec<Unit>,
}

/// The draft, with the actual pods of each bin.
pub struct Layout<'l, 'p, 'a> {
    pub draft: &'l mut DraftPlan<'p, 'a>,
    pub replicas: ReplicaCounts,
    /// A single pod's kind has the number of its shape, and the kinds of bundles follow.
    pub kinds: Vec<UnitKind>,
    pub pods: Vec<usize>,
    /// The stacks of each bin.
    pub stacks: Vec<Vec<Stack>>,
    /// The bins that have room for a pod, or pods to give for it.
    pub destinations: Vec<usize>,
    /// The bins that have exchanged pods.
    pub changed: FixedBitSet,
}

impl<'l, 'p, 'a> Layout<'l, 'p, 'a> {
    pub fn new(
        draft: &'l mut DraftPlan<'p, 'a>,
        pods: PodsByShape,
        replicas: ReplicaCounts,
    ) -> Self {
        let shapes = draft.shapes.values().len();
        let mut bundle_kinds = Numbering::default();
        let mut all = Vec::new();
        let mut stacks = Vec::new();
        for (bin, mut pods) in draft.bins().zip(pods) {
            let mut own = Vec::new();
            for &number in &bin.bundles {
                let bundle = &draft.bundles.all[number];
                let start = all.len();
                for (shape, count) in &bundle.contents {
                    let held = bin.contents.iter().position(|(held, _)| held == shape);
                    let held = &mut pods[held.expect("a bin holds the pods of its bundles")];
                    all.extend(held.drain(held.len() - *count as usize..));
                }
                let unit = Unit {
                    pods: start..all.len(),
                    bundle: Some(number),
                };
                push(&mut own, shapes + bundle_kinds.intern(bundle), unit);
            }
            for (&(kind, _), pods) in bin.contents.iter().zip(pods) {
                let single = |at| Unit {
                    pods: at..at + 1,
                    bundle: None,
                };
                if !pods.is_empty() {
                    let units = (all.len()..all.len() + pods.len()).map(single).collect();
                    own.push(Stack { kind, units });
                    all.extend(pods);
                }
            }
            stacks.push(own);
        }
        let singles = (0..shapes).map(|shape| Bundle {
            contents: vec![(shape, 1)],
            ..Bundle::default()
        });
        let kinds = singles
            .chain(bundle_kinds.values().iter().copied().cloned())
            .map(|bundle| UnitKind {
                request: draft.load(&bundle.contents).total,
                bundle,
            })
            .collect_vec();
        let least = |at: usize| kinds.iter().map(|kind| kind.request[at]).min().unwrap_or(0);
        let least = (0..draft.problem.dimensions.len()).map(least).collect_vec();
        let destinations = (draft.bins())
            .positions(|bin| !bin.contents.is_empty() || resources::fits(&least, &bin.free))
            .collect();
        Self {
            draft,
            replicas,
            kinds,
            pods: all,
            stacks,
            destinations,
            changed: FixedBitSet::new(),
        }
    }

    pub fn has(&self, unit: &Unit, workload: usize) -> bool {
        let pods = &self.pods[unit.pods.clone()];
        (pods.iter()).any(|pod| self.replicas.workload(*pod) == Some(workload))
    }

    /// Returns the stacks of a bin that have a replica of the workload.
    pub fn stacks_with(&self, bin: usize, workload: usize) -> impl Iterator<Item = usize> {
        (self.stacks[bin].iter())
            .positions(move |stack| stack.units.iter().any(|unit| self.has(unit, workload)))
    }

    /// Returns whether another bin's node is feasible for the units of a stack.
    pub fn may_move(&self, from: usize, stack: usize, to: usize) -> bool {
        let bundle = &self.kinds[self.stacks[from][stack].kind].bundle;
        bundle.may_run_on(self.draft, self.draft.bin(to).target)
    }

    pub fn into_pods(self) -> Vec<Vec<usize>> {
        let pods_of = |stacks: &Vec<Stack>| {
            let units = stacks.iter().flat_map(|stack| &stack.units);
            let pods = units.flat_map(|unit| &self.pods[unit.pods.clone()]);
            pods.copied().collect()
        };
        self.stacks.iter().map(pods_of).collect()
    }
}

/// Adds a unit to the stack of its kind.
pub fn push(stacks: &mut Vec<Stack>, kind: usize, unit: Unit) {
    match stacks.iter_mut().find(|stack| stack.kind == kind) {
        Some(stack) => stack.units.push(unit),
        None => stacks.push(Stack {
            kind,
            units: vec![unit],
        }),
    }
}
