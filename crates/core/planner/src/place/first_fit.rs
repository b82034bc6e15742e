//! First fit: buys room for one pod at a time, with every rule checked exactly.
//!
//! It is slower than the packer and its plans cost more, but it handles any combination of rules.
//!
//! A pod is given by its *shape*: the index of its requests, feasible offers and hostname rules in
//! the [`DraftPlan`].

use std::cmp::Reverse;

use itertools::Itertools;

use super::affordable::AffordableRoom;
use super::draft::{Bin, DraftPlan, ShapeCounts, merge};
use super::min_values::InstanceTypeOptions;

/// Only this many of the newest nodes are tried with a larger type, because older ones have mostly
/// grown as far as they can.
const NODES_TRIED_FOR_GROWTH: usize = 12;
/// While a node can be added instead, they are looked for among this many.
const NODES_SEARCHED: usize = 256;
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
        let old = draft.replace_node(position, self.node);
        draft.remaining_limits.refund(&old.options.limit_usage);
        position
    }
}

/// Finds room for one pod of a shape, by growing a new node or by adding one.
pub fn make_room(
    draft: &DraftPlan,
    affordable_room: &mut AffordableRoom,
    shape: usize,
) -> Option<NodeChange> {
    let problem = draft.problem;
    let feasible = draft.shapes[shape].mask;
    let mut pools = |replaced: Option<&Bin>| {
        affordable_room.pools(draft, feasible, draft.request(shape), replaced)
    };
    let fresh = cheapest(draft, &pools(None), vec![(shape, 1)], None);
    let hostname_rules = &problem.hostname_rules[draft.shapes[shape].hostname_rules];
    let mask = &problem.masks[feasible];
    let weight = |bin: &Bin| problem.targets.offers[bin.target].pool.weight;
    let searched = if fresh.is_some() {
        NODES_SEARCHED
    } else {
        usize::MAX
    };
    let newest = draft.nodes.iter().enumerate().rev().take(searched);
    let growable = newest.filter(|(_, bin)| {
        let offer = &problem.targets.offers[bin.target];
        let claim_group = &problem.claim_groups[offer.claim_group];
        !bin.prepaid
            && problem.pools_of(feasible).contains(offer.pool_index)
            && bin.hostname_counts.allows(hostname_rules) > 0
            && claim_group.iter().any(|offer| mask.contains(*offer))
    });
    let grown = growable
        .take(NODES_TRIED_FOR_GROWTH)
        .find_map(|(position, bin)| {
            let mut contents = bin.contents.clone();
            merge(&mut contents, shape, 1);
            let node = cheapest(draft, &pools(Some(bin)), contents, Some(bin))?;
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

/// Finds room for pods that must share a node. It grows one of the `former` nodes of these pods,
/// else adds a node, else grows any of the newest.
pub fn make_room_for_all(
    draft: &DraftPlan,
    affordable_room: &mut AffordableRoom,
    pods: &[(usize, u32)],
    former: &[usize],
) -> Option<NodeChange> {
    let (mask, request) = (draft.shapes[pods.first()?.0].mask, draft.load(pods).total);
    let mut change = |replaces: Option<usize>| {
        let bin = replaces.map(|position| &draft.nodes[position]);
        if bin.is_some_and(|bin| bin.prepaid && !bin.contents.is_empty())
            || !draft.may_share(bin, pods)
        {
            return None;
        }
        let mut contents = bin.map(|bin| bin.contents.clone()).unwrap_or_default();
        for &(shape, count) in pods {
            merge(&mut contents, shape, count);
        }
        let pools = affordable_room.pools(draft, mask, &request, bin);
        let node = cheapest(draft, &pools, contents, bin)?;
        Some(NodeChange { replaces, node })
    };
    let weight = |bin: &Bin| draft.problem.targets.offers[bin.target].pool.weight;
    let grown = former.iter().find_map(|&position| {
        change(Some(position)).filter(|grown| weight(&grown.node) >= weight(&draft.nodes[position]))
    });
    let newest = (0..draft.nodes.len()).rev().take(NODES_TRIED_FOR_GROWTH);
    let others = former.iter().copied().chain(newest).map(Some);
    grown.or_else(|| [None].into_iter().chain(others).find_map(change))
}

/// Returns the cheapest node of these pools that holds the contents within the limits. Reservations
/// come first, then the heaviest pool.
fn cheapest(
    draft: &DraftPlan,
    pools: &[usize],
    contents: ShapeCounts,
    replaced: Option<&Bin>,
) -> Option<Bin> {
    if pools.is_empty() {
        return None;
    }
    let problem = draft.problem;
    let offers = &problem.targets.offers;
    let load = draft.load(&contents);
    let allowed = draft.common_targets(&contents);
    let mut remaining_limits = draft.remaining_limits.clone();
    replaced
        .iter()
        .for_each(|bin| remaining_limits.refund(&bin.options.limit_usage));
    let rank = |offer: usize| {
        let found = &offers[offer];
        (!found.is_reserved(), Reverse(found.pool.weight), offer)
    };
    let holding = pools
        .iter()
        .map(|pool| problem.targets.offers_of_pool[*pool].iter().copied())
        .kmerge_by(|a, b| rank(*a) < rank(*b))
        .filter(|offer| allowed.contains(*offer) && problem.node_shapes.space(*offer).holds(&load));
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
