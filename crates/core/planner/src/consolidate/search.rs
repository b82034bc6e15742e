//! Multi-node and single-node consolidation: which sets of candidates one pass simulates.
//!
//! A pass first tries the least used nodes all together and then halves that set. After that it
//! tries small groups of nodes that are neighbours in the ranking.

use std::collections::{BTreeMap, BTreeSet};

use joiner_model::{PoolSupply, Resources, StateNode, keys};

use super::resource_prices::ResourcePrices;
use super::screen::Screen;
use super::simulate::{label, names};
use super::{
    KeepReason, NodeRemoval, RemovalBudgets, RemovalSimulator, SearchCache, SearchResult, within,
};

/// The work that one pass may take, in the units of [`RemovalSimulator`]. It allows about fifty
/// plans on a small cluster, and a few on the largest.
const WORK_OF_PASS: u64 = 600_000;
/// Removing more nodes at once packs no better, and takes longer to plan.
const MAX_STATE_NODES: usize = 256;
/// The sizes of the groups of neighbours in the ranking that are tried together.
const GROUP_SIZES: [usize; 3] = [8, 2, 1];
/// How many further groups are tried as additions to a removal that has been found.
const EXTENSIONS: usize = 4;
/// How often a set is planned again without the nodes that made it fail.
const RETRIES: usize = 2;

/// Finds the removal among `candidates` that saves most beyond its minimum saving, as far as one
/// pass can tell.
///
/// Nodes whose removal takes their pool further past its spot shares are tried only when no other
/// can go. So a pool that shrinks gives up its crowded zones and types first.
pub fn consolidate(
    simulator: &RemovalSimulator,
    candidates: &[String],
    allowed_disruptions: &RemovalBudgets,
    cache: &mut SearchCache,
) -> SearchResult {
    let preferred = simulator.keeping_spot_shares(candidates);
    let mut result = search(simulator, &preferred, allowed_disruptions, cache);
    if preferred.len() < candidates.len() && result.found.is_none() && !result.unfinished {
        let refused = result.refused;
        result = search(simulator, candidates, allowed_disruptions, cache);
        result.refused.extend(refused);
    }
    result
}

fn search(
    simulator: &RemovalSimulator,
    candidates: &[String],
    allowed_disruptions: &RemovalBudgets,
    cache: &mut SearchCache,
) -> SearchResult {
    cache.refresh(simulator.snapshot);
    let has_budget = |state_node: &&StateNode| {
        !within(allowed_disruptions, std::iter::once(*state_node)).is_empty()
    };
    let pools: Vec<_> = simulator
        .snapshot
        .pools
        .iter()
        .map(|supply| cache.shortlist.narrow(supply))
        .collect();
    let mut result = SearchResult::default();
    let strands_nobody = |state_node: &&StateNode| {
        let Some(reason) = simulator.stranding.keep_reason(state_node) else {
            return true;
        };
        result.refused.insert(state_node.name.clone(), reason);
        false
    };
    let ranked = rank(
        simulator,
        &pools,
        candidates
            .iter()
            .filter_map(|name| simulator.state_node(name))
            .filter(has_budget)
            .filter(strands_nobody)
            .collect(),
    );
    let mut pass = ConsolidationPass {
        simulator,
        screen: Screen::new(simulator, &pools),
        pools,
        allowed_disruptions,
        cache,
        result,
        work_limit: simulator.work.get() + WORK_OF_PASS,
    };
    pass.try_halving(&ranked);
    let groups = groups(&ranked, allowed_disruptions);
    let start = if pass.result.found.is_none() {
        pass.cache.resume
    } else {
        0
    };
    pass.cache.resume = 0;
    let mut extensions = 0;
    for position in (0..groups.len()).map(|offset| (start + offset) % groups.len()) {
        if pass.is_spent() || extensions == EXTENSIONS {
            pass.result.unfinished = true;
            pass.cache.resume = if pass.result.found.is_none() {
                position
            } else {
                0
            };
            break;
        }
        let had_removal = pass.result.found.is_some();
        extensions += usize::from(pass.extend(&groups[position]) && had_removal);
    }
    pass.finish(&ranked)
}

/// Sorts nodes with the least used first. Use is the value of a node's pods plus the cost of
/// evicting them, divided by the node's cost.
fn rank<'a>(
    simulator: &RemovalSimulator,
    pools: &[PoolSupply],
    state_nodes: Vec<&'a StateNode>,
) -> Vec<&'a StateNode> {
    let requests = |state_node: &StateNode| {
        simulator
            .pods(state_node)
            .map(|pod| &pod.spec.requests)
            .sum::<Resources>()
    };
    let loaded: Vec<_> = state_nodes
        .into_iter()
        .map(|state_node| (state_node, requests(state_node)))
        .collect();
    let mut demands: BTreeMap<_, Resources> = BTreeMap::new();
    loaded.iter().for_each(|(state_node, requests)| {
        *demands.entry(state_node.pool.as_ref()).or_default() += requests
    });
    let priced = pools.iter().filter_map(|supply| {
        let pool = Some(&supply.pool.name);
        Some((pool, ResourcePrices::new(supply, demands.get(&pool)?)))
    });
    let prices: BTreeMap<_, _> = priced.collect();
    let used = |(state_node, requests): (&'a StateNode, Resources)| {
        let value = prices
            .get(&state_node.pool.as_ref())
            .map_or(0.0, |prices| prices.value(&requests));
        (
            (value + simulator.min_saving(state_node))
                / simulator.cost(state_node).max(f64::MIN_POSITIVE),
            state_node,
        )
    };
    let mut ranked: Vec<_> = loaded.into_iter().map(used).collect();
    ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
    ranked
        .into_iter()
        .map(|(_, state_node)| state_node)
        .collect()
}

/// Returns groups of neighbours in the ranking within each pool, and within each zone of a pool,
/// because volumes and spreads keep pods in their zone.
fn groups<'a>(
    ranked: &[&'a StateNode],
    allowed_disruptions: &RemovalBudgets,
) -> Vec<Vec<&'a StateNode>> {
    let mut by_pool_and_zone: BTreeMap<_, Vec<(usize, &StateNode)>> = BTreeMap::new();
    for (rank, state_node) in ranked.iter().enumerate() {
        for zone in [None, Some(label(state_node, keys::ZONE))] {
            by_pool_and_zone
                .entry((&state_node.pool, zone))
                .or_default()
                .push((rank, state_node));
        }
    }
    let mut groups = BTreeMap::new();
    for ((pool, _), members) in &by_pool_and_zone {
        let allowed = pool
            .as_ref()
            .and_then(|pool| allowed_disruptions.get(pool))
            .map_or(1, |allowed| (*allowed).max(1) as usize);
        for group in GROUP_SIZES
            .iter()
            .flat_map(|size| members.chunks(allowed.min(*size)))
        {
            let ranks: Vec<_> = group.iter().map(|(rank, _)| *rank).collect();
            let order = (ranks[0], std::cmp::Reverse(ranks.len()), ranks);
            groups.insert(
                order,
                group.iter().map(|(_, state_node)| *state_node).collect(),
            );
        }
    }
    groups.into_values().collect()
}

fn gain(found: &NodeRemoval) -> f64 {
    found.saving - found.min_saving
}

/// The state of one consolidation pass.
struct ConsolidationPass<'p, 'a> {
    simulator: &'p RemovalSimulator<'a>,
    screen: Option<Screen<'p, 'a>>,
    /// The pools with only the instance types on their shortlists.
    pools: Vec<PoolSupply>,
    allowed_disruptions: &'p RemovalBudgets,
    cache: &'p mut SearchCache,
    result: SearchResult,
    work_limit: u64,
}

impl<'a> ConsolidationPass<'_, 'a> {
    fn is_spent(&self) -> bool {
        self.simulator.work.get() >= self.work_limit
    }

    /// Tries as many of the least used nodes as may go, then half as many, for as long as the
    /// result improves.
    fn try_halving(&mut self, ranked: &[&'a StateNode]) {
        let mut set = within(self.allowed_disruptions, ranked.iter().copied());
        set.truncate(MAX_STATE_NODES);
        // Half of the work is kept for the groups, which a large cluster would otherwise never get
        // to.
        while set.len() > 1 && self.simulator.work.get() + WORK_OF_PASS / 2 < self.work_limit {
            let had_removal = self.result.found.is_some();
            if !self.attempt(set.clone()) && had_removal {
                return;
            }
            set.truncate(set.len() / 2);
        }
    }

    /// Tries a group together with the best removal so far. Returns whether that took a simulation.
    fn extend(&mut self, group: &[&'a StateNode]) -> bool {
        let taken = self
            .result
            .found
            .iter()
            .flat_map(|found| &found.removed)
            .filter_map(|name| self.simulator.state_node(name));
        let mut set: Vec<_> = taken.collect();
        let before = set.len();
        let work = self.simulator.work.get();
        let new: Vec<_> = group
            .iter()
            .filter(|state_node| !set.iter().any(|taken| taken.name == state_node.name))
            .collect();
        set.extend(new);
        let set = within(self.allowed_disruptions, set.into_iter());
        if set.len() > before && before < MAX_STATE_NODES && !self.cache.has_failed(group) {
            self.attempt(set);
        }
        self.simulator.work.get() > work
    }

    /// Tries a set that has not failed before. Returns whether it, or a part of it, is the best
    /// removal so far.
    fn attempt(&mut self, set: Vec<&'a StateNode>) -> bool {
        if self.cache.has_failed(&set) {
            return false;
        }
        let Some(found) = self.simulate_and_shrink(set.clone()) else {
            self.cache.note_failure(names(&set));
            return false;
        };
        let better = self
            .result
            .found
            .as_ref()
            .is_none_or(|best| gain(&found) > gain(best));
        if better {
            self.result.found = Some(found);
        }
        better
    }

    /// Simulates a set, and then the set without the nodes that make it fail or would only be
    /// bought again. Returns the best of these removals.
    fn simulate_and_shrink(&mut self, mut set: Vec<&'a StateNode>) -> Option<NodeRemoval> {
        if let Some(reason) = (self.screen.as_mut()).and_then(|screen| screen.rules_out(&set)) {
            if let [only] = set[..] {
                self.result.refused.insert(only.name.clone(), reason);
            }
            return None;
        }
        let mut best: Option<NodeRemoval> = None;
        for _ in 0..=RETRIES {
            let plan = self.simulator.estimate(&self.pools, &set);
            let mut blocking: BTreeSet<_> = self
                .simulator
                .with_unplaced_pods(&set, &plan)
                .into_keys()
                .collect();
            blocking.extend(
                self.simulator
                    .swapped_like_for_like(&set, &plan)
                    .into_keys(),
            );
            let bought_again = self.simulator.bought_again(&set, &plan);
            let outcome = match self.simulator.evaluate(&set, plan.clone()) {
                // The shortlist hides most spot types, so they are counted again among all offers.
                // That simulation also tries to keep pods off crowded spot nodes.
                Err(KeepReason::FewSpotTypes { .. } | KeepReason::SpotShares) => {
                    self.simulator.consolidate(&names(&set))
                }
                // The pods may do without the node that would have all replicas. Otherwise the
                // others may go while one of their present nodes stays.
                Err(KeepReason::GathersReplicas { .. }) if set.len() == 1 => {
                    self.simulator.consolidate(&names(&set))
                }
                Err(reason @ KeepReason::GathersReplicas { .. }) => {
                    blocking.extend(self.simulator.keeping_replicas_apart(&set, &plan));
                    Err(reason)
                }
                outcome => outcome,
            };
            match (outcome, &set[..]) {
                (Ok(found), _) => {
                    blocking.extend(bought_again);
                    best = best
                        .into_iter()
                        .chain([found])
                        .max_by(|a, b| gain(a).total_cmp(&gain(b)));
                }
                (Err(reason), [only]) => {
                    self.result.refused.insert(only.name.clone(), reason);
                }
                (Err(_), _) => {}
            }
            set.retain(|state_node| !blocking.contains(&state_node.name));
            if blocking.is_empty() || set.is_empty() || self.cache.has_failed(&set) {
                break;
            }
        }
        best
    }

    /// Verifies the best removal, which the search has only estimated.
    fn finish(mut self, ranked: &[&StateNode]) -> SearchResult {
        let Some(mut found) = self.result.found.take() else {
            return self.result;
        };
        let removed: BTreeSet<_> = found.removed.iter().cloned().collect();
        found.removed = names(ranked);
        found.removed.retain(|name| removed.contains(name));
        // The plan is made again with all offers, so that the new nodes get their alternative
        // instance types.
        let wider = (!found.plan.nodes.is_empty())
            .then(|| self.simulator.consolidate(&found.removed).ok())
            .flatten()
            .filter(|wider| wider.saving >= gain(&found));
        match wider.map_or_else(|| self.simulator.confirm(found), Ok) {
            Ok(found) => self.result.found = Some(found),
            Err(reason) => {
                let refused = removed.iter().map(|name| (name.clone(), reason.clone()));
                self.result.refused.extend(refused);
                self.cache.note_failure(removed.into_iter().collect());
                self.result.unfinished = true;
            }
        }
        self.result
    }
}
