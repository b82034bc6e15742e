//! First fit: buys room for one pod at a time, with every rule checked exactly.
//!
//! It is slower than the packer and its plans cost more, but it handles any combination of rules.
//!
//! A pod is given by its *shape*: the index of its requests, feasible offers and hostname rules in
//! the [`DraftPlan`].

use std::cmp::Reverse;

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::draft::{Bin, DraftPlan, ShapeCounts, merge};
use super::min_values::InstanceTypeOptions;
use crate::limits::LimitUsage;
use crate::resources::{self, ResourceVector};

/// Only this many of the newest nodes are tried with a larger type, because older ones have mostly
/// grown as far as they can.
const NODES_TRIED_FOR_GROWTH: usize = 12;
/// The next size of an instance family costs about twice as much, and a node may grow by that.
const GROWTH_FACTOR: f64 = 2.1;

/// A new node to add to the plan, or to put in the place of a smaller one.
pub struct NodeChange {
    replaces: Option<usize>,
    node: Bin,
}

impl NodeChange {
    /// Makes the change, and returns the node's index in the draft.
    pub fn apply(self, draft: &mut DraftPlan) -> usize {
        draft.remaining_limits.spend(&self.node.options.limit_usage);
        let Some(position) = self.replaces else {
            draft.nodes.push(self.node);
            return draft.nodes.len() - 1;
        };
        let old = std::mem::replace(&mut draft.nodes[position], self.node);
        draft.remaining_limits.refund(&old.options.limit_usage);
        position
    }
}

/// Caches the most room, in each dimension, among the offers that the limits still allow.
///
/// Once a limit is reached, this spares each remaining pod a look at every offer. It is valid only
/// until the remaining limits change.
#[derive(Default)]
pub struct AffordableRoom(FxHashMap<(usize, LimitUsage), ResourceVector>);

impl AffordableRoom {
    /// Returns whether an offer that is feasible for the shape might hold one of its pods beside
    /// those of `replaced`.
    fn may_hold(&mut self, draft: &DraftPlan, shape: usize, replaced: Option<&Bin>) -> bool {
        let problem = draft.problem;
        let mask = draft.shapes[shape].mask;
        if draft.remaining_limits.is_unlimited() {
            return true;
        }
        let refund = replaced
            .map(|bin| bin.options.limit_usage.clone())
            .unwrap_or_default();
        let most = self
            .0
            .entry((mask, refund))
            .or_insert_with_key(|(_, refund)| {
                let mut remaining_limits = draft.remaining_limits.clone();
                let mut most = vec![0; problem.dimensions.len()];
                remaining_limits.refund(refund);
                for offer in problem.targets.offers_in(&problem.masks[mask]) {
                    let room = &problem.node_shapes.space(offer).room;
                    if !resources::fits(room, &most)
                        && remaining_limits.affords(
                            &problem
                                .limits
                                .limit_usage(&problem.targets.offers, &[offer]),
                        )
                    {
                        most.iter_mut()
                            .zip(room)
                            .for_each(|(most, room)| *most = *room.max(most));
                    }
                }
                most
            });
        let used = |at: usize| {
            replaced.map_or(0, |bin| {
                problem.node_shapes.space(bin.target).room[at] - bin.free[at]
            })
        };
        draft
            .request(shape)
            .iter()
            .enumerate()
            .all(|(at, wanted)| *wanted <= most[at] - used(at))
    }
}

/// Finds room for one pod of a shape, by growing a new node or by adding one.
///
/// `affinity_holds` says whether the pod's affinity on the hostname holds on a node or, for `None`,
/// on an empty one.
pub fn make_room(
    draft: &DraftPlan,
    affordable_room: &mut AffordableRoom,
    shape: usize,
    affinity_holds: &dyn Fn(Option<&Bin>) -> bool,
) -> Option<NodeChange> {
    let problem = draft.problem;
    let fresh = if affinity_holds(None) && affordable_room.may_hold(draft, shape, None) {
        cheapest(draft, vec![(shape, 1)], None)
    } else {
        None
    };
    let hostname_rules = &problem.hostname_rules[draft.shapes[shape].hostname_rules];
    let mask = &problem.masks[draft.shapes[shape].mask];
    let weight = |bin: &Bin| problem.targets.offers[bin.target].pool.weight;
    let growable = draft.nodes.iter().enumerate().rev().filter(|(_, bin)| {
        let claim_group = &problem.claim_groups[problem.targets.offers[bin.target].claim_group];
        !bin.prepaid
            && bin.hostname_counts.allows(hostname_rules) > 0
            && affinity_holds(Some(bin))
            && claim_group.iter().any(|offer| mask.contains(*offer))
    });
    let grown = growable
        .take(NODES_TRIED_FOR_GROWTH)
        .filter(|(_, bin)| affordable_room.may_hold(draft, shape, Some(bin)))
        .find_map(|(position, bin)| {
            let mut contents = bin.contents.clone();
            merge(&mut contents, shape, 1);
            let node = cheapest(draft, contents, Some(bin))?;
            let worthwhile = fresh.as_ref().is_none_or(|fresh| {
                weight(&node) >= weight(fresh)
                    && draft.cost(&node) <= GROWTH_FACTOR * draft.cost(bin) + draft.cost(fresh)
            });
            worthwhile.then_some(NodeChange {
                replaces: Some(position),
                node,
            })
        });
    grown.or(fresh.map(|node| NodeChange {
        replaces: None,
        node,
    }))
}

/// Returns the cheapest node that holds the contents within the limits. Reservations come first,
/// then the heaviest pool.
fn cheapest(draft: &DraftPlan, contents: ShapeCounts, replaced: Option<&Bin>) -> Option<Bin> {
    let problem = draft.problem;
    let offers = &problem.targets.offers;
    let load = draft.load(&contents);
    let allowed = draft.common_targets(&contents);
    let mut remaining_limits = draft.remaining_limits.clone();
    replaced
        .iter()
        .for_each(|bin| remaining_limits.refund(&bin.options.limit_usage));
    let holding = problem
        .targets
        .offers_in(&allowed)
        .filter(|offer| problem.node_shapes.space(*offer).holds(&load));
    let holding = holding.sorted_by_key(|offer| {
        (
            !offers[*offer].is_reserved(),
            Reverse(offers[*offer].pool.weight),
        )
    });
    let affordable = holding
        .map(|offer| InstanceTypeOptions::single(problem, offer))
        .filter(|alone| remaining_limits.affords(&alone.limit_usage));
    let mut short = None;
    for alone in affordable {
        match InstanceTypeOptions::meeting_min_values(problem, alone.offers[0], &load, &allowed) {
            Ok(options) if remaining_limits.affords(&options.limit_usage) => {
                return Some(draft.node(options, contents));
            }
            _ => short = short.or(Some(alone)),
        }
    }
    // Growing a node is no reason to give up `minValues` that it has met so far.
    let may_fall_short = problem.snapshot.settings.min_values_best_effort
        && replaced.is_none_or(|bin| bin.options.min_values_relaxed);
    if may_fall_short {
        short.map(|options| draft.node(options, contents))
    } else {
        None
    }
}
