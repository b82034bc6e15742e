//! The new nodes of a draft while they move between offers.

use std::cmp::Reverse;

use itertools::Itertools;
use joiner_model::StateNode;

use super::pod_needs::PodNeeds;
use crate::capacity_mix::{CapacityMixes, NodeCapacity, scaled_mixes};
use crate::place::{Bin, DraftPlan};

/// A draft, with what is worked out once for its new nodes and then kept in step with them.
pub struct NewNodes<'d, 'p, 'a> {
    pub draft: &'d mut DraftPlan<'p, 'a>,
    /// These are in the order of the draft's nodes.
    pub needs: Vec<PodNeeds<'p>>,
    /// The pools' capacity with the new nodes.
    pub mixes: CapacityMixes<'a>,
}

impl<'d, 'p, 'a> NewNodes<'d, 'p, 'a> {
    pub fn new(draft: &'d mut DraftPlan<'p, 'a>) -> Self {
        Self {
            needs: (draft.nodes.iter())
                .map(|bin| PodNeeds::of(draft, &bin.contents))
                .collect(),
            mixes: planned_mixes(draft, |_| 1.0),
            draft,
        }
    }

    /// Puts the prepaid nodes first, and then the dearest.
    pub fn sort(&mut self) {
        let nodes = std::mem::take(&mut self.draft.nodes).into_iter();
        (self.draft.nodes, self.needs) = nodes
            .zip(std::mem::take(&mut self.needs))
            .sorted_by_key(|(bin, _)| (!bin.prepaid, Reverse(bin.target)))
            .unzip();
    }

    /// Moves a node to another offer if `minValues` and the limits allow it, and returns whether
    /// they did.
    pub fn move_to(&mut self, position: usize, offer: usize) -> bool {
        let draft = &mut *self.draft;
        let Some(options) = self.needs[position].options(draft.problem, offer) else {
            return false;
        };
        let old = &mut draft.nodes[position];
        let moved =
            (draft.remaining_limits).exchange(&old.options.limit_usage, &options.limit_usage);
        if moved {
            let (from, contents) = (old.target, std::mem::take(&mut old.contents));
            draft.replace_node(position, draft.node(options, contents));
            self.recount(from, &[offer]);
        }
        moved
    }

    /// Puts one node in the place of another, and adds a second. The caller must charge the limits.
    pub fn split(&mut self, position: usize, halves: [(Bin, PodNeeds<'p>); 2]) {
        let [(kept, kept_needs), (added, added_needs)] = halves;
        let from = self.draft.nodes[position].target;
        self.recount(from, &[kept.target, added.target]);
        self.draft.nodes[position] = kept;
        self.needs[position] = kept_needs;
        self.draft.nodes.push(added);
        self.needs.push(added_needs);
    }

    /// Notes that the pods of a node have changed.
    pub fn update_needs(&mut self, position: usize) {
        self.needs[position] = PodNeeds::of(self.draft, &self.draft.nodes[position].contents);
    }

    /// Counts other offers of its pool in the place of `old`.
    fn recount(&mut self, old: usize, new: &[usize]) {
        let offers = &self.draft.problem.targets.offers;
        if let Some(mix) = self.mixes.get_mut(offers[old].pool.name.as_str()) {
            mix.remove(NodeCapacity::of_offer(&offers[old]));
            for offer in new {
                mix.add(NodeCapacity::of_offer(&offers[*offer]));
            }
        }
    }
}

/// Returns the pools' capacity with the new nodes. It is empty if none of those is spot, because
/// nothing depends on it then. `scale` weighs the existing nodes.
pub fn planned_mixes<'a>(
    draft: &DraftPlan<'_, 'a>,
    scale: impl Fn(&StateNode) -> f64,
) -> CapacityMixes<'a> {
    let offers = &draft.problem.targets.offers;
    let bought = || draft.nodes.iter().map(|bin| &offers[bin.target]);
    if !bought().any(|offer| offer.is_spot()) {
        return CapacityMixes::default();
    }
    let mut mixes = scaled_mixes(draft.problem.snapshot, scale);
    for offer in bought() {
        if let Some(mix) = mixes.get_mut(offer.pool.name.as_str()) {
            mix.add(NodeCapacity::of_offer(offer));
        }
    }
    mixes
}
