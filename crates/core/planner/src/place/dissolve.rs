//! Drops new nodes whose pods fit into the room that the others have left.

use itertools::Itertools;

use super::layout::{Bin, Layout};
use crate::amounts;

/// Only the smallest nodes stand a chance, and each try looks at every other node.
const NODES_TRIED: usize = 24;

pub fn dissolve(layout: &mut Layout) {
    let problem = layout.problem;
    let movable = |bin: &Bin| {
        !bin.prepaid && bin.contents.iter().all(|(lot, _)| !problem.footprints[layout.lots[*lot].footprint].anchored)
    };
    let candidates = layout.nodes.iter().positions(movable);
    let candidates =
        candidates.sorted_by(|a, b| layout.cost(&layout.nodes[*a]).total_cmp(&layout.cost(&layout.nodes[*b])));
    for place in candidates.take(NODES_TRIED).rev().collect_vec() {
        if let Some(changed) = rehouse(layout, place) {
            changed.into_iter().for_each(|(other, bin)| layout.nodes[other] = bin);
            layout.nodes[place].contents.clear();
            layout.budget.refund(&layout.nodes[place].listing.draws);
        }
    }
    layout.nodes.retain(|bin| !bin.contents.is_empty());
}

/// The other nodes as they would be with this one's pods, if that is possible and saves money.
fn rehouse(layout: &Layout, place: usize) -> Option<Vec<(usize, Bin)>> {
    let mut changed: Vec<(usize, Bin)> = Vec::new();
    for &(lot, mut left) in &layout.nodes[place].contents {
        let others = layout.nodes.iter().enumerate().filter(|(other, bin)| {
            *other != place && amounts::fits(layout.request(lot), &bin.free) && !bin.contents.is_empty()
        });
        for (other, bin) in others {
            let copy = changed.iter().position(|(copied, _)| *copied == other);
            let count = layout.room_for(copy.map_or(bin, |copy| &changed[copy].1), lot).min(left);
            if count > 0 {
                let copy = copy.unwrap_or_else(|| {
                    changed.push((other, bin.clone()));
                    changed.len() - 1
                });
                Layout::put(layout.problem, &layout.lots, &mut changed[copy].1, lot, count);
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
    let surcharges: f64 =
        changed.iter().map(|(other, bin)| layout.cost(bin) - layout.cost(&layout.nodes[*other])).sum();
    (surcharges < layout.cost(&layout.nodes[place])).then_some(changed)
}
