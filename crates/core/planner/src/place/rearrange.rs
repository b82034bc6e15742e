//! A local search for an arrangement of a small batch that leaves fewer pods out.
//!
//! The other steps place each pod once, and an early choice can shut a later pod out: two pods take
//! the only zone that a third could have. This tries other orders of the pods and other places for
//! them. It keeps a change that leaves no more pods out, and at last undoes the changes that only
//! cost money or preferences. A [`Layout`] turns each try into nodes.

mod layout;

use std::cmp::Reverse;

use fastrand::Rng;
use itertools::Itertools;

use self::layout::{Choice, Layout, Places};
use super::PlacementResult;
use super::priority::shortfall;

/// A larger batch has too many arrangements for a search to be of use.
const MOST_PODS: usize = 16;
/// The search makes at most this many tries, times the number of pods and that of their kinds.
const TRIES: usize = 100;
/// It also ends after it has looked at this many places and offers, which takes some milliseconds.
const WORK: usize = 200_000;
/// One try in this many is kept although it is worse, to get out of a dead end.
const ESCAPE: usize = 30;

/// Returns an arrangement that leaves fewer pods out, counting the highest priority first.
pub fn placing_more<'p, 'a>(placed: &PlacementResult<'p, 'a>) -> Option<PlacementResult<'p, 'a>> {
    let problem = placed.draft.problem;
    let pending = &problem.snapshot.pending;
    // Pods that have a node can stay there, and consolidation makes too many plans to search for each.
    if placed.unplaced.is_empty()
        || pending.len() > MOST_PODS
        || pending.iter().any(|pod| pod.node_name.is_some())
    {
        return None;
    }
    let to_beat = shortfall(placed);
    let places = Places::new(problem);
    let priority = |pod: usize| pending[pod].spec.priority;
    let shortfall = |layout: &Layout| descending(layout.left_out().map(priority));

    let mut choices = places.hopeful_pods();
    let is_hopeless = |pod: &usize| choices.iter().all(|choice| choice.pod != *pod);
    let least = descending(places.pods().filter(is_hopeless).map(priority));
    if least >= to_beat {
        return None;
    }
    choices.sort_by_key(|choice| Reverse(priority(choice.pod)));
    let tries = TRIES * choices.len() * problem.replica_groups.len();
    let mut rng = Rng::with_seed(0);
    let mut current = (shortfall(&Layout::new(&places, &choices)), choices);
    let mut best = current.clone();
    for _ in 0..tries {
        if best.0 == least || places.work() > WORK {
            break;
        }
        let choices = changed(&current.1, &mut rng);
        let found = (shortfall(&Layout::new(&places, &choices)), choices);
        if found.0 < best.0 {
            best = found.clone();
        }
        if found.0 <= current.0 || rng.usize(..ESCAPE) == 0 {
            current = found;
        }
    }
    if best.0 >= to_beat {
        return None;
    }

    let mut choices = best.1;
    let mut layout = Layout::new(&places, &choices);
    let most_work = places.work() + WORK / 2;
    for _ in (0..tries / 2).take_while(|_| places.work() < most_work) {
        let other_choices = changed(&choices, &mut rng);
        let other = Layout::new(&places, &other_choices);
        if (shortfall(&other), other.drawbacks()) <= (shortfall(&layout), layout.drawbacks()) {
            (choices, layout) = (other_choices, other);
        }
    }
    Some(layout.into_result())
}

fn descending(priorities: impl Iterator<Item = i32>) -> Vec<i32> {
    priorities.sorted_unstable().rev().collect()
}

/// Gives a pod another turn or another place, and then perhaps more pods.
fn changed(choices: &[Choice], rng: &mut Rng) -> Vec<Choice> {
    let mut choices = choices.to_vec();
    loop {
        let mut choice = choices.remove(rng.usize(..choices.len()));
        match rng.u8(..4) {
            0 => {}
            1 => choice.skip = 0,
            _ => choice.skip = rng.u32(..) as usize,
        }
        choices.insert(rng.usize(..=choices.len()), choice);
        if rng.bool() {
            return choices;
        }
    }
}
