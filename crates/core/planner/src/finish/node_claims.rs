//! The last adjustments to each new node: its zone, its capacity type, and the instance types that
//! its NodeClaim lists.

use itertools::Itertools;
use joiner_model::CapacityType;
use rustc_hash::FxHashMap;

use crate::place::{Bin, CommitmentBalances, DraftPlan, InstanceTypeOptions};
use crate::problem::{SchedulingProblem, TargetSet};
use crate::resources::{CPU, NodeLoad};

/// EC2 needs this many instance types to choose from to keep spot interruptions rare.
const SPOT_TYPES: usize = 15;
/// A `CreateFleet` request is given no more instance types than this.
const MOST_TYPES: usize = 60;

/// What the pods of a new node need of any offer that it might move to.
struct PodNeeds {
    load: NodeLoad,
    allowed: TargetSet,
}

impl PodNeeds {
    fn of(draft: &DraftPlan, bin: &Bin) -> Self {
        Self {
            load: draft.load(&bin.contents),
            allowed: draft.common_targets(&bin.contents),
        }
    }

    fn fits(&self, problem: &SchedulingProblem, offer: usize) -> bool {
        self.allowed.contains(offer) && problem.node_shapes.space(offer).holds(&self.load)
    }

    fn cost(&self, problem: &SchedulingProblem, offer: usize) -> f64 {
        problem.cost(offer, self.load.total[CPU])
    }

    /// Moves a node to another offer if `minValues` and the limits allow it, and returns whether
    /// they did.
    fn move_to(&self, draft: &mut DraftPlan, position: usize, offer: usize) -> bool {
        let Ok(options) = InstanceTypeOptions::meeting_min_values(
            draft.problem,
            offer,
            &self.load,
            &self.allowed,
        ) else {
            return false;
        };
        let moved = draft.remaining_limits.exchange(
            &draft.nodes[position].options.limit_usage,
            &options.limit_usage,
        );
        if moved {
            let contents = std::mem::take(&mut draft.nodes[position].contents);
            draft.replace_node(position, draft.node(options, contents));
        }
        moved
    }
}

/// Spreads nodes over the zones in which they cost the same. The packer always takes the first such
/// zone.
pub fn even_out_zones(draft: &mut DraftPlan) {
    let problem = draft.problem;
    let offers = &problem.targets.offers;
    let mut in_zone: FxHashMap<&str, f64> = FxHashMap::default();
    for position in 0..draft.nodes.len() {
        let target = draft.nodes[position].target;
        let needs = PodNeeds::of(draft, &draft.nodes[position]);
        let own = &offers[target];
        let alike = (offers.partition_point(|offer| offer.cost < own.cost)..offers.len())
            .take_while(|other| offers[*other].cost == own.cost && !draft.nodes[position].prepaid)
            .filter(|other| {
                let found = &offers[*other];
                (
                    found.pool_index,
                    &found.instance_type.name,
                    found.offering.capacity_type,
                ) == (
                    own.pool_index,
                    &own.instance_type.name,
                    own.offering.capacity_type,
                ) && needs.fits(problem, *other)
            });
        let spent_in = |offer: &usize| {
            in_zone
                .get(offers[*offer].offering.zone.as_str())
                .copied()
                .unwrap_or(0.0)
        };
        if let Some(emptiest) = alike
            .min_by(|a, b| spent_in(a).total_cmp(&spent_in(b)))
            .filter(|other| *other != target)
        {
            needs.move_to(draft, position, emptiest);
        }
        *in_zone
            .entry(&offers[draft.nodes[position].target].offering.zone)
            .or_default() += own.cost;
    }
}

/// Turns spot nodes into on-demand ones, the cheapest first, until each pool has its minimum of
/// on-demand nodes.
pub fn keep_on_demand_floors(draft: &mut DraftPlan) {
    let problem = draft.problem;
    let offers = &problem.targets.offers;
    for (index, supply) in problem
        .snapshot
        .pools
        .iter()
        .enumerate()
        .filter(|(_, supply)| supply.pool.settings.on_demand_floor > 0)
    {
        let is_spot = |offer: usize| offers[offer].offering.capacity_type == CapacityType::Spot;
        let state_nodes = problem
            .targets
            .state_nodes
            .iter()
            .filter(|state_node| state_node.pool.as_ref() == Some(&supply.pool.name));
        let state_nodes = state_nodes
            .filter(|state_node| {
                CapacityType::from_labels(&state_node.labels) != Some(CapacityType::Spot)
            })
            .count();
        let own = draft
            .nodes
            .iter()
            .positions(|bin| offers[bin.target].pool_index == index);
        let (spot, non_spot): (Vec<_>, Vec<_>) =
            own.partition(|position| is_spot(draft.nodes[*position].target));
        let mut missing = (supply.pool.settings.on_demand_floor as usize)
            .saturating_sub(state_nodes + non_spot.len());
        for position in spot
            .into_iter()
            .sorted_by_key(|position| draft.nodes[*position].target)
            .collect_vec()
        {
            if missing == 0 {
                break;
            }
            let needs = PodNeeds::of(draft, &draft.nodes[position]);
            let non_spot = (0..offers.len())
                .filter(|offer| offers[*offer].pool_index == index && !is_spot(*offer));
            let mut non_spot = non_spot
                .filter(|offer| needs.fits(problem, *offer))
                .sorted_by(|a, b| needs.cost(problem, *a).total_cmp(&needs.cost(problem, *b)));
            missing -= usize::from(non_spot.any(|offer| needs.move_to(draft, position, offer)));
        }
    }
}

/// Adds the instance types of a similar price to each NodeClaim, as far as the limits have room for
/// the largest of them.
pub fn list_alternatives(draft: &mut DraftPlan) {
    let problem = draft.problem;
    let offers = &problem.targets.offers;
    let balances = CommitmentBalances::new(problem.snapshot);
    let margin = 1.0 + problem.snapshot.settings.alternative_margin;
    for position in 0..draft.nodes.len() {
        let needs = PodNeeds::of(draft, &draft.nodes[position]);
        let Bin {
            target,
            prepaid,
            options,
            ..
        } = &mut draft.nodes[position];
        let own = &offers[*target];
        let highest_cost = needs.cost(problem, *target) * margin;
        let at_least =
            if options.min_values_relaxed || own.offering.capacity_type == CapacityType::Spot {
                SPOT_TYPES
            } else {
                1
            };
        let is_covered = |other: usize| {
            balances
                .0
                .iter()
                .all(|balance| !balance.covers(own) || balance.covers(&offers[other]))
        };
        for &other in &problem.claim_groups[own.claim_group] {
            let enough = options.offers.len() >= at_least;
            if options.offers.len() >= MOST_TYPES || (enough && offers[other].cost > highest_cost) {
                break;
            }
            let wanted = needs.fits(problem, other)
                && !options.offers.contains(&other)
                && (!enough
                    || (needs.cost(problem, other) <= highest_cost
                        && (!offers[other].is_exotic() || own.is_exotic())))
                && (!*prepaid || is_covered(other));
            if wanted {
                options.offers.push(other);
                let limit_usage = problem.limits.limit_usage(offers, &options.offers);
                if draft
                    .remaining_limits
                    .exchange(&options.limit_usage, &limit_usage)
                {
                    options.limit_usage = limit_usage;
                } else {
                    options.offers.pop();
                }
            }
        }
        options.offers[1..].sort_unstable();
    }
}
