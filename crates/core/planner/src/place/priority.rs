//! Gives the last of a limit to the pods of the highest priority.
//!
//! All pods are placed together first, which is cheapest. If that leaves a pod out while one of a
//! lower priority has a place, they are placed again in tiers, from the highest priority down.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::PlacementResult;
use crate::problem::SchedulingProblem;
use crate::resources;

/// The replica groups that are placed together.
pub type Tier = Vec<usize>;

/// Calls `place` with ever finer tiers while a limit starves a higher priority, and returns the
/// result that serves the high priorities best.
pub fn by_priority<'p, 'a>(
    problem: &'p SchedulingProblem<'a>,
    place: impl Fn(&[Tier]) -> PlacementResult<'p, 'a>,
) -> PlacementResult<'p, 'a> {
    let mut floors = BTreeSet::new();
    let mut best = place(&tiers(problem, &floors));
    if problem.limits.remaining_limits.is_unlimited() {
        return best;
    }
    let priorities = problem.replica_groups.iter();
    let all = priorities.map(|group| group.spec.priority).collect();
    // Each tier buys nodes of its own, so the first try has no more tiers than it must.
    for finer in [starved(&best), all] {
        if finer == floors || starved(&best).is_empty() {
            break;
        }
        floors = finer;
        let placed = place(&tiers(problem, &floors));
        if shortfall(&placed) < shortfall(&best) {
            best = placed;
        }
    }
    best
}

/// Splits the replica groups so that each of `floors` is the lowest priority of a tier. Returns the
/// highest tier first.
fn tiers(problem: &SchedulingProblem, floors: &BTreeSet<i32>) -> Vec<Tier> {
    let mut tiers: BTreeMap<_, Tier> = BTreeMap::new();
    for (index, group) in problem.replica_groups.iter().enumerate() {
        if group.obstacle.is_none() {
            let floor = floors.range(..=group.spec.priority).next_back();
            tiers.entry(Reverse(floor)).or_default().push(index);
        }
    }
    tiers.into_values().collect()
}

fn priority_of(problem: &SchedulingProblem, class: usize) -> i32 {
    let replica_group = problem.classes[class].replica_group;
    problem.replica_groups[replica_group].spec.priority
}

/// Returns the priorities of the unplaced pods that some offer would hold, and that are above a
/// placed pod.
fn starved(placed: &PlacementResult) -> BTreeSet<i32> {
    let problem = placed.draft.problem;
    let members = placed.draft.pods_by_shape.iter().flatten();
    let priorities = members.map(|member| priority_of(problem, member.class));
    let lowest = priorities.min().unwrap_or(i32::MAX);
    let fits_an_offer = |class: usize| {
        let class = &problem.classes[class];
        let mut offers = problem.targets.offers_in(&problem.masks[class.mask]);
        offers.any(|offer| {
            resources::fits(
                problem.request(class),
                &problem.node_shapes.space(offer).room,
            )
        })
    };
    (placed.unplaced.iter())
        .map(|(class, _)| (*class, priority_of(problem, *class)))
        .filter(|(class, priority)| *priority > lowest && fits_an_offer(*class))
        .map(|(_, priority)| priority)
        .collect()
}

/// Returns the priorities of the unplaced pods, the highest first. The lesser list is the better.
pub fn shortfall(placed: &PlacementResult) -> Vec<i32> {
    let each = placed.unplaced.iter().flat_map(|(class, pods)| {
        std::iter::repeat_n(priority_of(placed.draft.problem, *class), pods.len())
    });
    each.sorted_unstable().rev().collect()
}
