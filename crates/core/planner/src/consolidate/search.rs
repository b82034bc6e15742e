//! Which sets of hosts a pass tries.

use std::collections::{BTreeMap, BTreeSet};

use joiner_model::{PoolSupply, Resources, StateNode, keys};

use super::trial::{label, names};
use super::worth::Prices;
use super::{Finding, Judge, Memory, Move, Quotas, Refusal, within};

/// The work of one pass, in the units of [`Judge`]: some fifty plans on a small cluster, and a few on the largest.
const WORK_OF_PASS: u64 = 600_000;
/// Larger moves pack no better, and take longer to plan.
const MAX_STATE_NODES: usize = 256;
/// The sizes of the groups of neighbours in the ranking that are tried together.
const GROUP_SIZES: [usize; 3] = [8, 2, 1];
/// How many further groups are tried beside a move that has been found.
const EXTENSIONS: usize = 4;
/// How often a set is planned again without the hosts that spoiled it.
const RETRIES: usize = 2;

/// The move among `candidates` that saves most beyond what its evictions call for, as far as one pass can tell.
pub fn consolidate(judge: &Judge, candidates: &[String], quotas: &Quotas, memory: &mut Memory) -> Finding {
    memory.refresh(judge.snapshot);
    let has_quota = |state_node: &&StateNode| !within(quotas, std::iter::once(*state_node)).is_empty();
    let pools: Vec<_> = judge.snapshot.pools.iter().map(|supply| memory.shortlist.narrow(supply)).collect();
    let ranked =
        rank(judge, &pools, candidates.iter().filter_map(|name| judge.state_node(name)).filter(has_quota).collect());
    let mut pass =
        Pass { judge, pools, quotas, memory, finding: Finding::default(), work_limit: judge.work.get() + WORK_OF_PASS };
    pass.climb_down(&ranked);
    let groups = groups(&ranked, quotas);
    let start = if pass.finding.found.is_none() { pass.memory.resume } else { 0 };
    pass.memory.resume = 0;
    let mut extensions = 0;
    for position in (0..groups.len()).map(|offset| (start + offset) % groups.len()) {
        if pass.is_spent() || extensions == EXTENSIONS {
            pass.finding.unfinished = true;
            pass.memory.resume = if pass.finding.found.is_none() { position } else { 0 };
            break;
        }
        let had_move = pass.finding.found.is_some();
        extensions += usize::from(pass.extend(&groups[position]) && had_move);
    }
    pass.finish(&ranked)
}

/// Least used first: by the worth of a host's pods, and of their evictions, for its price.
fn rank<'a>(judge: &Judge, pools: &[PoolSupply], state_nodes: Vec<&'a StateNode>) -> Vec<&'a StateNode> {
    let requests = |state_node: &StateNode| judge.pods(state_node).map(|pod| &pod.spec.requests).sum::<Resources>();
    let loaded: Vec<_> = state_nodes.into_iter().map(|state_node| (state_node, requests(state_node))).collect();
    let mut demands: BTreeMap<_, Resources> = BTreeMap::new();
    loaded.iter().for_each(|(state_node, requests)| *demands.entry(state_node.pool.as_ref()).or_default() += requests);
    let priced = pools.iter().filter_map(|supply| {
        let pool = Some(&supply.pool.name);
        Some((pool, Prices::new(supply, demands.get(&pool)?)))
    });
    let prices: BTreeMap<_, _> = priced.collect();
    let used = |(state_node, requests): (&'a StateNode, Resources)| {
        let worth = prices.get(&state_node.pool.as_ref()).map_or(0.0, |prices| prices.worth(&requests));
        ((worth + judge.toll(state_node)) / judge.cost(state_node).max(f64::MIN_POSITIVE), state_node)
    };
    let mut ranked: Vec<_> = loaded.into_iter().map(used).collect();
    ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
    ranked.into_iter().map(|(_, state_node)| state_node).collect()
}

/// Neighbours in the ranking within each pool, then within each zone of it, since volumes and spread hold pods there.
fn groups<'a>(ranked: &[&'a StateNode], quotas: &Quotas) -> Vec<Vec<&'a StateNode>> {
    let mut families: BTreeMap<_, Vec<(usize, &StateNode)>> = BTreeMap::new();
    for (rank, state_node) in ranked.iter().enumerate() {
        for zone in [None, Some(label(state_node, keys::ZONE))] {
            families.entry((&state_node.pool, zone)).or_default().push((rank, state_node));
        }
    }
    let mut groups = BTreeMap::new();
    for ((pool, _), members) in &families {
        let quota = pool.as_ref().and_then(|pool| quotas.get(pool)).map_or(1, |quota| (*quota).max(1) as usize);
        for group in GROUP_SIZES.iter().flat_map(|size| members.chunks(quota.min(*size))) {
            let ranks: Vec<_> = group.iter().map(|(rank, _)| *rank).collect();
            let order = (ranks[0], std::cmp::Reverse(ranks.len()), ranks);
            groups.insert(order, group.iter().map(|(_, state_node)| *state_node).collect());
        }
    }
    groups.into_values().collect()
}

fn gain(found: &Move) -> f64 {
    found.saving - found.toll
}

struct Pass<'p, 'a> {
    judge: &'p Judge<'a>,
    /// With only the types on their shortlists.
    pools: Vec<PoolSupply>,
    quotas: &'p Quotas,
    memory: &'p mut Memory,
    finding: Finding,
    work_limit: u64,
}

impl<'a> Pass<'_, 'a> {
    fn is_spent(&self) -> bool {
        self.judge.work.get() >= self.work_limit
    }

    /// Tries as many of the least used hosts as may go, then half as many, for as long as that gets better.
    fn climb_down(&mut self, ranked: &[&'a StateNode]) {
        let mut set = within(self.quotas, ranked.iter().copied());
        set.truncate(MAX_STATE_NODES);
        // Half of the work is kept for the groups, or a large cluster would never get to them.
        while set.len() > 1 && self.judge.work.get() + WORK_OF_PASS / 2 < self.work_limit {
            let had_move = self.finding.found.is_some();
            if !self.attempt(set.clone()) && had_move {
                return;
            }
            set.truncate(set.len() / 2);
        }
    }

    /// Tries a group together with the best move so far. Returns whether that took a plan.
    fn extend(&mut self, group: &[&'a StateNode]) -> bool {
        let taken =
            self.finding.found.iter().flat_map(|found| &found.removed).filter_map(|name| self.judge.state_node(name));
        let mut set: Vec<_> = taken.collect();
        let before = set.len();
        let work = self.judge.work.get();
        let new: Vec<_> =
            group.iter().filter(|state_node| !set.iter().any(|taken| taken.name == state_node.name)).collect();
        set.extend(new);
        let set = within(self.quotas, set.into_iter());
        if set.len() > before && before < MAX_STATE_NODES && !self.memory.has_failed(group) {
            self.attempt(set);
        }
        self.judge.work.get() > work
    }

    /// Returns whether the set, or what is left of it without those that spoil it, is the best move so far.
    fn attempt(&mut self, set: Vec<&'a StateNode>) -> bool {
        if self.memory.has_failed(&set) {
            return false;
        }
        let Some(found) = self.trial(set.clone()) else {
            self.memory.note_failure(names(&set));
            return false;
        };
        let better = self.finding.found.as_ref().is_none_or(|best| gain(&found) > gain(best));
        if better {
            self.finding.found = Some(found);
        }
        better
    }

    /// The best of the set and of what is left of it without the hosts that spoil it or would only be bought again.
    fn trial(&mut self, mut set: Vec<&'a StateNode>) -> Option<Move> {
        let mut best: Option<Move> = None;
        for _ in 0..=RETRIES {
            let plan = self.judge.plan_among(&self.pools, &set, &BTreeSet::new());
            let mut culprits: BTreeSet<_> = self.judge.stranding(&set, &plan).into_keys().collect();
            culprits.extend(self.judge.swapped(&set, &plan).into_keys());
            let twins = self.judge.bought_again(&set, &plan);
            let verdict = match self.judge.appraise(&set, plan) {
                // Only the whole market can tell.
                Err(Refusal::FewSpotTypes { .. }) => self.judge.consolidate(&names(&set)),
                verdict => verdict,
            };
            match (verdict, &set[..]) {
                (Ok(found), _) => {
                    culprits.extend(twins);
                    best = best.into_iter().chain([found]).max_by(|a, b| gain(a).total_cmp(&gain(b)));
                }
                (Err(refusal), [only]) => drop(self.finding.refused.insert(only.name.clone(), refusal)),
                (Err(_), _) => {}
            }
            set.retain(|state_node| !culprits.contains(&state_node.name));
            if culprits.is_empty() || set.is_empty() || self.memory.has_failed(&set) {
                break;
            }
        }
        best
    }

    fn finish(mut self, ranked: &[&StateNode]) -> Finding {
        if let Some(found) = &mut self.finding.found {
            // The whole market gives the new nodes their alternatives.
            let wider = (!found.plan.nodes.is_empty()).then(|| self.judge.consolidate(&found.removed).ok()).flatten();
            if let Some(wider) = wider.filter(|wider| wider.saving >= found.saving - found.toll) {
                *found = wider;
            }
            let removed: BTreeSet<_> = std::mem::take(&mut found.removed).into_iter().collect();
            found.removed = names(ranked).into_iter().filter(|name| removed.contains(name)).collect();
        }
        self.finding
    }
}
