//! Splits a stage of buying into packing problems that are each small, so that the time grows no
//! faster than the pools, tenants and pods.
//!
//! Few pools and few tenants are packed together, which gives the cheapest plan.

use std::collections::BTreeMap;

use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use super::draft::DraftPlan;
use crate::hostname_counts::HostnameRules;
use crate::limits::RemainingLimits;
use crate::pack::{PodGroup, PricedOffer};
use crate::problem::SchedulingProblem;
use crate::resources::{self, CPU, MEMORY};

/// The packer weighs this many pools that serve the same pods against each other.
const POOLS_AT_ONCE: usize = 16;
/// The packer takes this many tenants at once. Its prices suppose that any pods can share a node, so
/// it does worse with more.
const TENANTS_AT_ONCE: usize = 8;
/// The packer gets all pod groups if there are at most this many, however little the limits allow.
const GROUPS_ALWAYS_PACKED: usize = 128;
/// Otherwise it chooses among pods that would fill the limits this many times.
const CHOICE: f64 = 3.0;

/// Returns the sets of pools to pack the waiting shapes onto, one after another.
pub fn pool_sets(draft: &DraftPlan, pools: &[usize], shapes: &[usize]) -> Vec<Vec<usize>> {
    if pools.len() <= POOLS_AT_ONCE {
        return vec![pools.to_vec()];
    }
    let problem = draft.problem;
    let mut demand: BTreeMap<usize, [f64; 2]> = BTreeMap::new();
    for &shape in shapes {
        let total = demand.entry(draft.shapes[shape].mask).or_default();
        for at in [CPU, MEMORY] {
            total[at] += draft.request(shape)[at] as f64 * f64::from(draft.waiting[shape]);
        }
    }
    let mut by_masks: BTreeMap<Vec<usize>, Vec<usize>> = BTreeMap::new();
    for &pool in pools {
        let masks = demand.keys().copied();
        let served = masks.filter(|mask| problem.pools_of(*mask).contains(pool));
        by_masks.entry(served.collect()).or_default().push(pool);
    }
    by_masks.remove(&Vec::new());

    // Pools that serve the same pods take turns, the cheapest first. Without limits none runs out,
    // and the packer drops the dominated offers by itself.
    let mut turns: Vec<Vec<(&[usize], Vec<usize>)>> = Vec::new();
    let at_once = if draft.remaining_limits.is_unlimited() {
        pools.len()
    } else {
        POOLS_AT_ONCE
    };
    for (masks, alike) in &by_masks {
        let total = [CPU, MEMORY].map(|at| masks.iter().map(|mask| demand[mask][at]).sum());
        let ranked = (alike.iter().copied())
            .sorted_by_cached_key(|pool| least_cost(problem, *pool, masks, total))
            .collect_vec();
        for (turn, pools) in ranked.chunks(at_once).enumerate() {
            turns.resize_with(turns.len().max(turn + 1), Vec::new);
            turns[turn].push((masks, pools.to_vec()));
        }
    }
    turns.into_iter().flat_map(independent_sets).collect()
}

/// Returns a sort key for what the pool would charge for this much CPU and memory.
fn least_cost(
    problem: &SchedulingProblem,
    pool: usize,
    masks: &[usize],
    demand: [f64; 2],
) -> Option<(u64, usize)> {
    let cost = |&offer: &usize| {
        let room = &problem.node_shapes.space(offer).room;
        let nodes = [CPU, MEMORY].map(|at| demand[at] / room[at].max(1) as f64);
        let cost = problem.targets.offers[offer].cost * nodes[CPU].max(nodes[MEMORY]);
        (cost.to_bits(), offer)
    };
    let is_feasible = |offer: &&usize| masks.iter().any(|mask| problem.masks[*mask][**offer]);
    let offers = problem.targets.offers_of_pool[pool].iter();
    offers.filter(is_feasible).map(cost).min()
}

/// Joins the lists of pools that have a mask in common. No pod can then run in two of the sets.
fn independent_sets(lists: Vec<(&[usize], Vec<usize>)>) -> Vec<Vec<usize>> {
    let mut sets: Vec<(FxHashSet<usize>, Vec<usize>)> = Vec::new();
    for (masks, mut pools) in lists {
        let mut joined: FxHashSet<_> = masks.iter().copied().collect();
        let overlaps = |own: &FxHashSet<usize>| masks.iter().any(|mask| own.contains(mask));
        for (masks, more) in sets.extract_if(.., |(own, _)| overlaps(own)) {
            joined.extend(masks);
            pools.extend(more);
        }
        sets.push((joined, pools));
    }
    sets.into_iter().map(|(_, pools)| pools).collect()
}

/// What keeps tenants off each other's nodes.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Separator {
    /// The folded open label with this index.
    Label(usize),
    /// Anti-affinities against this wide topology group, which each exempt the pod's own tenant.
    AntiAffinity(usize),
}

/// Returns each separator of a pod, with a number for the pod's tenant.
fn tenancies(rules: &HostnameRules) -> impl Iterator<Item = (Separator, usize)> {
    let labels = rules.open_labels.iter();
    let by_label = labels.map(|needed| (Separator::Label(needed.label), needed.values));
    let by_anti_affinity = rules.caps.iter().filter_map(|cap| {
        let own = cap.exempt.filter(|own| rules.member_of.contains(own))?;
        Some((Separator::AntiAffinity(cap.group), own))
    });
    by_label.chain(by_anti_affinity)
}

/// Returns the shapes of each tenant, and the shapes that belong to none.
pub fn tenants(draft: &DraftPlan, shapes: &[usize]) -> (Vec<Vec<usize>>, Vec<usize>) {
    let of =
        |shape: usize| tenancies(&draft.problem.hostname_rules[draft.shapes[shape].hostname_rules]);
    let all = shapes.iter().flat_map(|shape| of(*shape));
    let counts = all.unique().counts_by(|(separator, _)| separator);
    let mut by_tenant: BTreeMap<Vec<_>, Vec<usize>> = BTreeMap::new();
    for &shape in shapes {
        let tenant = of(shape).filter(|(separator, _)| counts[separator] > TENANTS_AT_ONCE);
        by_tenant.entry(tenant.collect()).or_default().push(shape);
    }
    let others = by_tenant.remove(&Vec::new()).unwrap_or_default();
    (by_tenant.into_values().collect(), others)
}

/// Drops the largest pod groups of each mask where the limits hold only a small part of the pods.
pub fn trim_to_limits(
    problem: &SchedulingProblem,
    pod_groups: &mut Vec<PodGroup>,
    offers: &[PricedOffer],
    remaining_limits: &RemainingLimits,
) {
    if pod_groups.len() <= GROUPS_ALWAYS_PACKED {
        return;
    }
    let Some(room) = room_within(problem, offers, remaining_limits) else {
        return;
    };
    let size = |pod_group: &PodGroup| {
        let amounts = pod_group.request.iter().zip(&room);
        amounts
            .map(|(amount, room)| *amount as f64 / room.max(0.5))
            .fold(0.0, f64::max)
    };
    pod_groups.sort_by_cached_key(|pod_group| size(pod_group).to_bits());
    let mut kept: FxHashMap<usize, (usize, Vec<i64>)> = FxHashMap::default();
    pod_groups.retain(|pod_group| {
        let (groups, total) = kept
            .entry(pod_group.mask)
            .or_insert_with(|| (0, vec![0; room.len()]));
        let is_plenty = (total.iter().zip(&room)).any(|(sum, room)| *sum as f64 > CHOICE * room);
        *groups += 1;
        resources::add(total, pod_group.request, pod_group.count);
        *groups <= GROUPS_ALWAYS_PACKED || !is_plenty
    });
}

/// Returns the most room, in each dimension, that the limits let these offers add up to. It is
/// `None` if some offer has no limit.
fn room_within(
    problem: &SchedulingProblem,
    offers: &[PricedOffer],
    remaining_limits: &RemainingLimits,
) -> Option<Vec<f64>> {
    let dimensions = problem.dimensions.len();
    let mut by_pool: BTreeMap<usize, Vec<f64>> = BTreeMap::new();
    for offer in offers {
        let usage = (problem.limits).limit_usage(&problem.targets.offers, &[offer.index]);
        let share = remaining_limits.share(&usage);
        if !remaining_limits.affords(&usage) {
            continue;
        } else if share == 0.0 {
            return None;
        }
        let most = (by_pool.entry(offer.pool)).or_insert_with(|| vec![0.0; dimensions]);
        for (most, room) in most.iter_mut().zip(&offer.space.room) {
            *most = most.max(*room as f64 / share);
        }
    }
    let total = |at: usize| by_pool.values().map(|most| most[at]).sum();
    Some((0..dimensions).map(total).collect())
}
