//! Hands bundles to the packer, each as if it were one large pod.
//!
//! Bundles are formed on nodes that first fit has chosen. Those nodes are given up here, and the
//! packer chooses cheaper ones for the bundles and the other waiting pods together.

use std::borrow::Cow;

use fixedbitset::FixedBitSet;
use itertools::Itertools;

use super::bundles::Bundle;
use super::draft::{Bin, DraftPlan, ShapeCounts, merge};
use crate::hostname_counts::{HostnameCounts, HostnameRules};
use crate::intern::Numbering;
use crate::pack::PodGroup;
use crate::problem::{RuleKind, SchedulingClass, SchedulingProblem, TargetSet};
use crate::resources::ResourceVector;

/// The packer's shapes from this number on stand for groups of bundles.
const FIRST_SHAPE: usize = usize::MAX / 2;

/// Bundles with the same contents.
struct BundleGroup {
    contents: ShapeCounts,
    request: ResourceVector,
    mask: usize,
    hostname_rules: HostnameRules,
    /// The numbers of those that have no node yet.
    waiting: Vec<usize>,
}

/// The bundles that wait for the packer. To the packer, each group of them is one more shape.
#[derive(Default)]
pub struct WaitingBundles {
    groups: Vec<BundleGroup>,
    /// The masks that the problem lacks. They are numbered after its own.
    masks: Numbering<TargetSet>,
}

impl WaitingBundles {
    /// Takes out of the draft the new nodes from position `first` on that hold only bundles, unless
    /// one of their pods must use first fit.
    pub fn lift(
        draft: &mut DraftPlan,
        first: usize,
        uses_first_fit: &dyn Fn(&SchedulingClass) -> bool,
    ) -> Self {
        let problem = draft.problem;
        let mut lifted = Self::default();
        // The packer would take a bundle for one workload, and get each workload's share wrong.
        if draft.bundles.all.is_empty() || draft.caps_shares {
            return lifted;
        }
        let rules = problem.classes.iter().flat_map(|class| &class.rules);
        let spreads: FixedBitSet = rules
            .filter(|rule| rule.required && matches!(rule.kind, RuleKind::Spread { .. }))
            .map(|rule| rule.group)
            .collect();
        let mut positions = Numbering::default();
        for bin in draft.nodes.split_off(first.min(draft.nodes.len())) {
            let rules_of = |number: &usize| {
                let bundle = &draft.bundles.all[*number];
                let mut classes = bundle.contents.iter().map(|(shape, _)| draft.class(*shape));
                if classes.any(uses_first_fit) {
                    return None;
                }
                hostname_rules(draft, bundle, &spreads)
            };
            let rules: Option<Vec<_>> = bin.bundles.iter().map(rules_of).collect();
            let Some(rules) = rules.filter(|_| draft.bundles.fill(&bin)) else {
                draft.nodes.push(bin);
                continue;
            };
            draft.remaining_limits.refund(&bin.options.limit_usage);
            for (number, hostname_rules) in bin.bundles.into_iter().zip(rules) {
                let contents = &draft.bundles.all[number].contents;
                let position = positions.intern(contents.iter().copied().sorted().collect_vec());
                if position == lifted.groups.len() {
                    let targets = draft.common_targets(contents);
                    let mask = (problem.masks.find(&targets)).unwrap_or_else(|| {
                        problem.masks.values().len() + lifted.masks.intern(targets)
                    });
                    lifted.groups.push(BundleGroup {
                        contents: contents.clone(),
                        request: draft.load(contents).total,
                        mask,
                        hostname_rules,
                        waiting: Vec::new(),
                    });
                }
                lifted.groups[position].waiting.push(number);
            }
        }
        lifted
    }

    /// Returns the problem's masks, followed by those that only bundles have.
    pub fn masks<'p>(&self, problem: &'p SchedulingProblem) -> Cow<'p, [TargetSet]> {
        let mut masks = Cow::Borrowed(problem.masks.values());
        if !self.masks.values().is_empty() {
            masks.to_mut().extend_from_slice(self.masks.values());
        }
        masks
    }

    pub fn pod_groups(&self) -> impl Iterator<Item = PodGroup<'_>> {
        let groups = self.groups.iter().zip(FIRST_SHAPE..);
        groups.map(|(group, shape)| PodGroup {
            shape,
            request: &group.request,
            mask: group.mask,
            hostname_rules: &group.hostname_rules,
            count: group.waiting.len() as u32,
        })
    }

    /// Returns the contents of a packed node with each bundle replaced by its pods.
    pub fn unbundle(&self, packed: &[(usize, u32)]) -> ShapeCounts {
        let is_single = |(shape, _): &(usize, u32)| *shape < FIRST_SHAPE;
        let (mut contents, bundles): (ShapeCounts, ShapeCounts) =
            packed.iter().copied().partition(is_single);
        for (shape, copies) in bundles {
            for (shape, count) in &self.groups[shape - FIRST_SHAPE].contents {
                merge(&mut contents, *shape, count * copies);
            }
        }
        contents
    }

    /// Notes that the contents of a packed node wait no longer, because they are in `bin`.
    pub fn place(&mut self, packed: &[(usize, u32)], bin: &mut Bin, waiting_pods: &mut [u32]) {
        for &(shape, count) in packed {
            match shape.checked_sub(FIRST_SHAPE) {
                Some(group) => {
                    let waiting = &mut self.groups[group].waiting;
                    bin.bundles
                        .extend(waiting.drain(waiting.len() - count as usize..));
                }
                None => waiting_pods[shape] -= count,
            }
        }
    }

    /// Returns the shapes of the pods whose bundles still wait.
    pub fn shapes_left(&self) -> impl Iterator<Item = usize> {
        let left = self.groups.iter().filter(|group| !group.waiting.is_empty());
        left.flat_map(|group| &group.contents)
            .map(|(shape, _)| *shape)
    }
}

/// Returns the rules of one pod that could stand for the bundle. There is none if one of the
/// required `spreads` counts several of its pods, or if its pods have relaxed preferences against
/// each other.
fn hostname_rules(
    draft: &DraftPlan,
    bundle: &Bundle,
    spreads: &FixedBitSet,
) -> Option<HostnameRules> {
    let mut counts = HostnameCounts::default();
    for &(shape, count) in &bundle.contents {
        counts.add(draft.hostname_rules(shape), count);
    }
    let each = bundle.contents.iter();
    let union = HostnameRules::union(each.map(|(shape, _)| draft.hostname_rules(*shape)))?;
    let is_exact = (union.member_of.iter())
        .all(|group| !spreads.contains(*group) || counts.members(*group) == 1);
    (is_exact && HostnameCounts::default().allows(&union) > 0).then_some(union)
}
