//! Which other offers could hold the pods of a new node, and at what cost.

use itertools::Itertools;
use joiner_model::CapacityType;

use crate::place::{DraftPlan, InstanceTypeOptions};
use crate::problem::{SchedulingProblem, TargetSet};
use crate::resources::{CPU, NodeLoad};

/// Costs that differ by less than this many USD an hour are equal.
const PRICE_ROUNDING: f64 = 1e-9;

/// What the pods of a new node need of any offer that it might move to.
pub struct PodNeeds<'p> {
    load: NodeLoad,
    /// Their intersection would take a bit for each offer and node.
    masks: Vec<&'p TargetSet>,
}

impl<'p> PodNeeds<'p> {
    pub fn of(draft: &DraftPlan<'p, '_>, contents: &[(usize, u32)]) -> Self {
        let problem = draft.problem;
        let masks = contents.iter().map(|(shape, _)| draft.shapes[*shape].mask);
        let masks = masks.sorted_unstable().dedup();
        Self {
            load: draft.load(contents),
            masks: masks.map(|mask| &problem.masks[mask]).collect(),
        }
    }

    pub fn fits(&self, problem: &SchedulingProblem, offer: usize) -> bool {
        self.masks.iter().all(|mask| mask.contains(offer))
            && problem.node_shapes.space(offer).holds(&self.load)
    }

    pub fn cost(&self, problem: &SchedulingProblem, offer: usize) -> f64 {
        problem.cost(offer, self.load.total[CPU])
    }

    /// Returns what the pods would cost on the cheapest on-demand instance in the offer's pool and
    /// zone, whether or not the pool allows on-demand. It is infinite if no such price is known.
    pub fn on_demand_cost(&self, problem: &SchedulingProblem, offer: usize) -> f64 {
        let offers = &problem.targets.offers;
        let mut least = f64::INFINITY;
        for &other in &problem.claim_groups[offers[offer].claim_group] {
            let found = &offers[other];
            // Spot never costs more than on-demand, so no later type can be cheaper.
            if found.cost >= least {
                break;
            }
            if !self.fits(problem, other) {
                continue;
            }
            let on_demand = found.instance_type.offerings.iter().find(|offering| {
                offering.capacity_type == CapacityType::OnDemand
                    && offering.zone == found.offering.zone
            });
            if let Some(on_demand) = on_demand {
                least =
                    least.min(self.cost(problem, other) - found.offering.price + on_demand.price);
            }
        }
        least + PRICE_ROUNDING
    }

    /// Returns the least that a NodeClaim for this offer must list, unless `minValues` forbids it.
    pub fn options(
        &self,
        problem: &SchedulingProblem,
        offer: usize,
    ) -> Option<InstanceTypeOptions> {
        InstanceTypeOptions::among(problem, offer, |other| self.fits(problem, other)).ok()
    }
}
