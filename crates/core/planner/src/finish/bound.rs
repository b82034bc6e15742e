//! The lower bound: a cost that no legal plan for the same pods can go below.

use itertools::Itertools;
use rustc_hash::FxHashMap;

use crate::hostname_counts::HostnameRules;
use crate::intern::Numbering;
use crate::pack::{OfferSet, PodGroup, PricedOffer, bound::feasible_prices};
use crate::place::DraftPlan;
use crate::problem::SchedulingProblem;
use crate::resources;

/// Pods with masks beyond this many are taken to fit anywhere, which can only lower the bound.
const MOST_MASKS: usize = 40;

/// Returns the bound for the placed pods. Only required rules count, and zones, limits and pool
/// weights are ignored.
pub fn lower_bound(draft: &DraftPlan) -> f64 {
    let problem = draft.problem;
    let (masks, pod_groups) = pod_groups(draft);
    let offers = problem
        .targets
        .offers
        .iter()
        .enumerate()
        .filter(|(_, offer)| !offer.is_reserved());
    let offers = offers.map(|(index, found)| PricedOffer {
        index,
        pool: 0,
        reserved: false,
        space: problem.node_shapes.legal(index),
        cost: found.offering.price.max(1e-12),
        burst: None,
    });
    let offer_set = OfferSet {
        offers: &offers.collect_vec(),
        masks: &masks,
        limit_usage: &|_, _, _| Some(Vec::new()),
    };
    let prices = feasible_prices(&pod_groups, &offer_set);
    let total: f64 = prices
        .iter()
        .map(|(pod_group, price)| price * f64::from(pod_group.count))
        .sum();

    // Existing nodes and reservations take pods for nothing, so the most that they could take is
    // subtracted.
    let free_rooms = free_rooms(problem).collect_vec();
    let densest = |at: usize| {
        prices
            .iter()
            .map(|(pod_group, price)| price / pod_group.request[at] as f64)
            .fold(0.0, f64::max)
    };
    let densities = (0..problem.dimensions.len()).map(densest).collect_vec();
    let smallest = |at: usize| {
        prices
            .iter()
            .map(|(pod_group, _)| pod_group.request[at])
            .min()
            .unwrap_or(0)
    };
    let smallest = (0..problem.dimensions.len()).map(smallest).collect_vec();
    let absorbed = free_rooms
        .iter()
        .filter(|(room, _)| resources::fits(&smallest, room))
        .map(|(room, count)| {
            room.iter()
                .zip(&densities)
                .map(|(free, density)| *free as f64 * density)
                .fold(total, f64::min)
                * count
        });
    let relaxed = total - absorbed.sum::<f64>();
    if free_rooms.is_empty() {
        relaxed.max(own_nodes(&pod_groups, &offer_set))
    } else {
        relaxed.max(0.0)
    }
}

/// Returns each amount of room that costs nothing, and how many nodes have it.
fn free_rooms<'p>(problem: &'p SchedulingProblem) -> impl Iterator<Item = (&'p [i64], f64)> {
    let state_nodes = problem
        .state_node_rooms
        .iter()
        .zip(&problem.targets.state_nodes)
        .filter(|(_, state_node)| state_node.state.takes_pods());
    let reserved = problem
        .targets
        .offers
        .iter()
        .enumerate()
        .filter(|(_, offer)| offer.is_reserved());
    let reserved = reserved.map(|(index, offer)| {
        (
            &problem.node_shapes.legal(index).room[..],
            offer
                .offering
                .reservation
                .as_ref()
                .map_or(1e9, |held| f64::from(held.free_slots)),
        )
    });
    state_nodes
        .map(|(room, _)| (&room[..], 1.0))
        .chain(reserved)
}

/// Returns the most that the nodes of any one pod group cost, even with no other pods. For a few
/// small pods this is the better bound.
fn own_nodes(pod_groups: &[PodGroup], offer_set: &OfferSet) -> f64 {
    let needs = pod_groups.iter().filter_map(|pod_group| {
        let holds = |offer: &&PricedOffer| {
            offer_set.masks[pod_group.mask].contains(offer.index)
                && resources::fits(pod_group.request, &offer.space.room)
        };
        let cheapest = offer_set
            .offers
            .iter()
            .filter(holds)
            .map(|offer| offer.cost)
            .min_by(f64::total_cmp)?;
        Some(
            cheapest
                * f64::from(
                    pod_group
                        .hostname_rules
                        .own_cap()
                        .map_or(1, |cap| pod_group.count.div_ceil(cap.most.max(1))),
                ),
        )
    });
    needs.take(200).fold(0.0, f64::max)
}

fn pod_groups<'p>(
    draft: &DraftPlan<'p, '_>,
) -> (Vec<crate::problem::TargetSet>, Vec<PodGroup<'p>>) {
    static UNCAPPED: HostnameRules = HostnameRules {
        member_of: Vec::new(),
        caps: Vec::new(),
        exemptions: Vec::new(),
        open_labels: Vec::new(),
        last_resort: false,
        pinned: false,
    };
    let problem = draft.problem;
    let mut placed = vec![0; problem.replica_groups.len()];
    draft
        .pods_by_shape
        .iter()
        .flatten()
        .for_each(|member| placed[problem.classes[member.class].replica_group] += 1);
    let mut masks = Numbering::default();
    let mut pod_groups = Vec::<PodGroup>::new();
    let mut positions = FxHashMap::default();
    for (replica_group, count) in placed
        .into_iter()
        .enumerate()
        .filter(|(_, count)| *count > 0)
    {
        let class = problem.last_class(replica_group);
        let mask = masks.intern(class.mask).min(MOST_MASKS);
        let cap = problem.hostname_rules[class.hostname_rules].own_cap();
        let hostname_rules = if cap.is_some() {
            &problem.hostname_rules[class.hostname_rules]
        } else {
            &UNCAPPED
        };
        let position = *positions
            .entry((problem.request_of[replica_group], mask, cap))
            .or_insert_with(|| {
                pod_groups.push(PodGroup {
                    shape: 0,
                    request: problem.request(class),
                    mask,
                    hostname_rules,
                    count: 0,
                });
                pod_groups.len() - 1
            });
        pod_groups[position].count += count;
    }
    let kept = masks
        .values()
        .iter()
        .take(MOST_MASKS)
        .map(|mask| problem.masks[*mask].clone());
    (kept.chain([problem.targets.all()]).collect(), pod_groups)
}
