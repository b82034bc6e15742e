//! Which pools can still launch a node for a pod, within what is left of the limits.
//!
//! Once limits are reached, this spares each remaining pod a look at every offer.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::draft::{Bin, DraftPlan};
use crate::limits::{LimitUsage, RemainingLimits};
use crate::problem::SchedulingProblem;
use crate::resources;

/// The most room, in each dimension, among the offers of a pool that the limits allow. It is `None`
/// if they allow none.
type MostRoom = Option<Rc<[i64]>>;

/// The pools that can still launch a node, each with its most room.
type OpenPools = Vec<(usize, Rc<[i64]>)>;

/// Caches the most room that each pool can still buy.
#[derive(Default)]
pub struct AffordableRoom {
    /// The limits for which `by_mask` holds.
    limits: RemainingLimits,
    /// The key is a mask, and what a replaced node gives back.
    by_mask: FxHashMap<(usize, LimitUsage), OpenPools>,
    /// The key is a mask, a pool, and what is left of that pool's limits. So an entry outlasts the
    /// purchases of other pools.
    by_pool: FxHashMap<(usize, usize, Vec<i64>), MostRoom>,
}

impl AffordableRoom {
    /// Returns the pools, in ascending order, whose offers in the mask might hold the request beside
    /// the pods of `replaced`.
    pub fn pools(
        &mut self,
        draft: &DraftPlan,
        mask: usize,
        request: &[i64],
        replaced: Option<&Bin>,
    ) -> Vec<usize> {
        let problem = draft.problem;
        if draft.remaining_limits.is_unlimited() {
            return problem.pools_of(mask).ones().collect();
        }
        if self.limits != draft.remaining_limits {
            self.limits.clone_from(&draft.remaining_limits);
            self.by_mask.clear();
        }
        let mut wanted = request.to_vec();
        let mut refund = LimitUsage::new();
        if let Some(bin) = replaced {
            let mut used = problem.node_shapes.space(bin.target).room.clone();
            resources::take(&mut used, &bin.free, 1);
            resources::add(&mut wanted, &used, 1);
            refund.clone_from(&bin.options.limit_usage);
        }
        let open = self.by_mask.entry((mask, refund));
        let open = open.or_insert_with_key(|(_, refund)| {
            let mut left = draft.remaining_limits.clone();
            left.refund(refund);
            let with_room = |pool: usize| {
                let known = (mask, pool, problem.limits.left_for(pool, &left));
                let most = (self.by_pool.entry(known))
                    .or_insert_with(|| most_room(problem, mask, pool, &left));
                Some((pool, most.clone()?))
            };
            problem
                .pools_of(mask)
                .ones()
                .filter_map(with_room)
                .collect()
        });
        open.iter()
            .filter(|(_, most)| resources::fits(&wanted, most))
            .map(|(pool, _)| *pool)
            .collect()
    }
}

fn most_room(
    problem: &SchedulingProblem,
    mask: usize,
    pool: usize,
    left: &RemainingLimits,
) -> MostRoom {
    let mut most: Option<Vec<i64>> = None;
    for &offer in &problem.targets.offers_of_pool[pool] {
        let room = &problem.node_shapes.space(offer).room;
        if problem.masks[mask].contains(offer)
            && most
                .as_ref()
                .is_none_or(|most| !resources::fits(room, most))
            && left.affords(
                &problem
                    .limits
                    .limit_usage(&problem.targets.offers, &[offer]),
            )
        {
            let most = most.get_or_insert_with(|| room.clone());
            (most.iter_mut().zip(room)).for_each(|(most, room)| *most = *room.max(most));
        }
    }
    most.map(Rc::from)
}
