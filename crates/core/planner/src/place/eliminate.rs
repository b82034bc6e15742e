//! Eliminates new nodes whose pods fit into the room that the other new nodes have left.

use itertools::Itertools;

use super::draft::{Bin, DraftPlan};
use crate::resources;

/// Only this many of the cheapest nodes are tried, because larger ones rarely succeed and each try
/// looks at every other node.
const NODES_TRIED: usize = 24;

pub fn eliminate_nodes(draft: &mut DraftPlan) {
    let problem = draft.problem;
    let movable = |bin: &Bin| {
        !bin.prepaid
            && bin.contents.iter().all(|(shape, _)| {
                !problem.hostname_rules[draft.shapes[*shape].hostname_rules].pinned
            })
    };
    let candidates = draft.nodes.iter().positions(movable);
    let candidates = candidates.sorted_by(|a, b| {
        draft
            .cost(&draft.nodes[*a])
            .total_cmp(&draft.cost(&draft.nodes[*b]))
    });
    for position in candidates.take(NODES_TRIED).rev().collect_vec() {
        if let Some(changed) = redistribute(draft, position) {
            changed
                .into_iter()
                .for_each(|(other, bin)| draft.nodes[other] = bin);
            draft.nodes[position].contents.clear();
            draft
                .remaining_limits
                .refund(&draft.nodes[position].options.limit_usage);
        }
    }
    draft.nodes.retain(|bin| !bin.contents.is_empty());
}

/// Returns the other nodes as they would be with this node's pods, if the pods fit and that saves
/// money.
fn redistribute(draft: &DraftPlan, position: usize) -> Option<Vec<(usize, Bin)>> {
    let mut changed: Vec<(usize, Bin)> = Vec::new();
    for &(shape, mut left) in &draft.nodes[position].contents {
        let others = draft.nodes.iter().enumerate().filter(|(other, bin)| {
            *other != position
                && resources::fits(draft.request(shape), &bin.free)
                && !bin.contents.is_empty()
        });
        for (other, bin) in others {
            let copy = changed.iter().position(|(copied, _)| *copied == other);
            let count = draft
                .room_for(copy.map_or(bin, |copy| &changed[copy].1), shape)
                .min(left);
            if count > 0 {
                let copy = copy.unwrap_or_else(|| {
                    changed.push((other, bin.clone()));
                    changed.len() - 1
                });
                DraftPlan::put(
                    draft.problem,
                    &draft.shapes,
                    &mut changed[copy].1,
                    shape,
                    count,
                );
                left -= count;
            }
            if left == 0 {
                break;
            }
        }
        if left > 0 {
            return None;
        }
    }
    let surcharges: f64 = changed
        .iter()
        .map(|(other, bin)| draft.cost(bin) - draft.cost(&draft.nodes[*other]))
        .sum();
    (surcharges < draft.cost(&draft.nodes[position])).then_some(changed)
}
