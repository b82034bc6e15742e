//! Spreads a pool's new spot nodes over zones and instance types, so that one reclaim cannot take
//! them all.
//!
//! The packer buys the cheapest offer again and again. Where that passes the pool's
//! [`joiner_model::SpotShares`], nodes move to other offers, those that add least to the cost first.
//! A node that is too large for any share is cut in two.

use std::cmp::Reverse;
use std::rc::Rc;

use itertools::Itertools;
use joiner_model::{NodePhase, Resources};
use rustc_hash::FxHashMap;

use super::new_nodes::{NewNodes, planned_mixes};
use super::pod_needs::PodNeeds;
use crate::capacity_mix::{CapacityMix, CapacityMixes, NodeCapacity, SpotExcess};
use crate::place::{Bin, DraftPlan};
use crate::problem::Offer;
use crate::resources::{CPU, MEMORY};

/// At the default share at most three types in a zone are full, so one of four has room.
const TYPES_IN_A_ZONE: usize = 4;
/// Only a node with a large part of its pool's CPU needs to be cut, and there are few of those.
const MOST_SPLITS: usize = 12;

/// The claim groups of spot offers that differ only in their zone.
type GroupsByZone = Vec<usize>;

/// Brings each pool within its spot shares as far as its pods allow. Returns what that adds to the
/// plan's cost, in USD an hour.
pub fn keep_spot_shares(nodes: &mut NewNodes) -> f64 {
    let draft = &*nodes.draft;
    let cost = |draft: &DraftPlan| draft.nodes.iter().map(|bin| draft.cost(bin)).sum::<f64>();
    let cost_before = cost(draft);
    // Consolidation shrinks a pool a few nodes at a time, and the first replacements would be past
    // their share at its end. So the other nodes first count as if they were as full as the new ones.
    let state_nodes = &draft.problem.snapshot.state_nodes;
    if state_nodes
        .iter()
        .any(|node| node.state == NodePhase::Leaving)
    {
        let achieved = fullest_new_node(draft);
        let mixes = planned_mixes(draft, |node| {
            let pods = node.pods.iter().map(|pod| &pod.spec.requests);
            let (cpu, memory) = pods.fold((0.0, 0.0), |(cpu, memory), requests| {
                (cpu + requests.cpu as f64, memory + requests.memory as f64)
            });
            (fullness(cpu, memory, &node.capacity) / achieved).min(1.0)
        });
        spread_pools(nodes, past_their_shares(&mixes));
    }
    spread_pools(nodes, past_their_shares(&nodes.mixes));
    (cost(nodes.draft) - cost_before).max(0.0)
}

fn past_their_shares<'a>(mixes: &CapacityMixes<'a>) -> CapacityMixes<'a> {
    let past = (mixes.iter()).filter(|(_, mix)| mix.spot_excess() != SpotExcess::default());
    past.map(|(pool, mix)| (*pool, mix.clone())).collect()
}

/// Returns the larger of the shares of a node's CPU and memory that are requested.
fn fullness(cpu: f64, memory: f64, capacity: &Resources) -> f64 {
    (cpu / capacity.cpu.max(1) as f64).max(memory / capacity.memory.max(1) as f64)
}

fn fullest_new_node(draft: &DraftPlan) -> f64 {
    let problem = draft.problem;
    let of_node = |bin: &Bin| {
        let pods = draft.load(&bin.contents).total;
        let daemons = problem.node_shapes.overhead(bin.target);
        fullness(
            pods[CPU] as f64 + daemons.cpu as f64,
            pods[MEMORY] as f64 + daemons.memory as f64,
            &problem.targets.offers[bin.target].instance_type.capacity,
        )
    };
    draft
        .nodes
        .iter()
        .map(of_node)
        .fold(f64::MIN_POSITIVE, f64::max)
}

fn spread_pools<'a>(nodes: &mut NewNodes<'_, '_, 'a>, mut mixes: CapacityMixes<'a>) {
    let draft = &*nodes.draft;
    let problem = draft.problem;
    let offers = &problem.targets.offers;
    if mixes.is_empty() {
        return;
    }
    let mut groups: FxHashMap<_, GroupsByZone> = FxHashMap::default();
    for offer in problem
        .claim_groups
        .iter()
        .filter_map(|group| Some(&offers[*group.first()?]))
    {
        if offer.is_spot() {
            let labels = Rc::as_ptr(&offer.pool_labels).addr();
            groups.entry(labels).or_default().push(offer.claim_group);
        }
    }
    let spot = draft
        .nodes
        .iter()
        .positions(|bin| offers[bin.target].is_spot());
    let by_pool =
        spot.into_group_map_by(|position| offers[draft.nodes[*position].target].pool_index);
    for (pool_index, positions) in by_pool.into_iter().sorted() {
        let pool = &problem.snapshot.pools[pool_index].pool;
        if let Some(mix) = mixes.remove(pool.name.as_str()) {
            let mut spreader = Spreader {
                new: nodes,
                groups: &groups,
                mix,
                nodes: Vec::new(),
            };
            spreader.spread(positions);
        }
    }
}

/// A new spot node, with the offers that it could be instead.
struct SpotNode {
    position: usize,
    choices: Vec<usize>,
    may_split: bool,
}

/// Spreads the new spot nodes of one pool.
struct Spreader<'s, 'd, 'p, 'a> {
    new: &'s mut NewNodes<'d, 'p, 'a>,
    /// The key is the address of the offers' pool labels.
    groups: &'s FxHashMap<usize, GroupsByZone>,
    /// The mix that is to be evened out, in which moves are also tried.
    mix: CapacityMix<'a>,
    nodes: Vec<SpotNode>,
}

impl<'p, 'a> Spreader<'_, '_, 'p, 'a> {
    fn spread(&mut self, positions: Vec<usize>) {
        for position in positions {
            self.nodes.push(self.spot_node(position));
        }
        self.move_nodes();
        for _ in 0..MOST_SPLITS {
            let crowded = self.nodes.iter().positions(|node| {
                let own = self.capacity_of(node);
                node.may_split && (self.mix.zone_is_over(own) || self.mix.spot_pool_is_over(own))
            });
            let largest =
                crowded.min_by_key(|node| Reverse(self.capacity_of(&self.nodes[*node]).cpu));
            let Some(largest) = largest else { return };
            if self.split(largest) {
                self.move_nodes();
            } else {
                self.nodes[largest].may_split = false;
            }
        }
    }

    fn offer(&self, offer: usize) -> &'p Offer<'a> {
        &self.new.draft.problem.targets.offers[offer]
    }

    fn capacity(&self, offer: usize) -> NodeCapacity<'a> {
        NodeCapacity::of_offer(self.offer(offer))
    }

    fn capacity_of(&self, node: &SpotNode) -> NodeCapacity<'a> {
        self.capacity(self.new.draft.nodes[node.position].target)
    }

    fn spot_node(&self, position: usize) -> SpotNode {
        let bin = &self.new.draft.nodes[position];
        let is_pinned = |(shape, _): &(usize, u32)| {
            self.new.draft.problem.hostname_rules[self.new.draft.shapes[*shape].hostname_rules]
                .pinned
        };
        let pods: u32 = bin.contents.iter().map(|(_, count)| count).sum();
        SpotNode {
            position,
            choices: self.choices(&self.new.needs[position], bin.target),
            may_split: pods > 1 && !bin.contents.iter().any(is_pinned),
        }
    }

    /// Returns the cheapest spot offers of each zone that hold the pods. None costs more than
    /// on-demand would, since that would buy safety for less.
    fn choices(&self, needs: &PodNeeds, planned: usize) -> Vec<usize> {
        let problem = self.new.draft.problem;
        let own = self.offer(planned);
        let highest_cost = needs.on_demand_cost(problem, planned);
        let groups = self.groups.get(&Rc::as_ptr(&own.pool_labels).addr());
        let in_zone = |group: &usize| {
            let offers = problem.claim_groups[*group].iter().copied();
            offers
                .take_while(|offer| self.offer(*offer).cost <= highest_cost)
                .filter(|offer| {
                    needs.fits(problem, *offer)
                        && needs.cost(problem, *offer) <= highest_cost
                        && (!self.offer(*offer).is_exotic() || own.is_exotic())
                })
                .take(TYPES_IN_A_ZONE)
        };
        groups.into_iter().flatten().flat_map(in_zone).collect()
    }

    /// Returns the pool's excess if one offer were replaced by others.
    fn excess_with(&mut self, old: usize, new: &[usize]) -> SpotExcess {
        self.replace(&[old], new);
        let excess = self.mix.spot_excess();
        self.replace(new, &[old]);
        excess
    }

    fn replace(&mut self, old: &[usize], new: &[usize]) {
        for &offer in old {
            self.mix.remove(self.capacity(offer));
        }
        for &offer in new {
            self.mix.add(self.capacity(offer));
        }
    }

    /// Returns whether going from one offer to the other leaves a zone or spot pool that is over its
    /// share.
    fn relieves(&self, from: usize, to: usize) -> bool {
        self.mix.is_crowding(self.capacity(to), self.capacity(from))
    }

    fn move_nodes(&mut self) {
        let problem = self.new.draft.problem;
        let mut moves = Vec::new();
        for (number, node) in self.nodes.iter().enumerate() {
            let needs = &self.new.needs[node.position];
            let cost = needs.cost(problem, self.new.draft.nodes[node.position].target);
            let cpu = self.capacity_of(node).cpu.max(1) as f64;
            let extra = |offer: usize| (needs.cost(problem, offer) - cost) / cpu;
            moves.extend(
                node.choices
                    .iter()
                    .map(|offer| (extra(*offer), number, *offer)),
            );
        }
        moves.sort_by(|a, b| a.0.total_cmp(&b.0));
        // A move to another zone also relieves the spot pool that it leaves, so zones come first. The
        // last round takes up what the second made room for.
        let mut excess = self.mix.spot_excess();
        for zones_only in [true, false, false] {
            for &(_, number, to) in &moves {
                let position = self.nodes[number].position;
                let from = self.new.draft.nodes[position].target;
                if (zones_only && excess.in_zones == 0) || excess == SpotExcess::default() {
                    break;
                }
                let stays_in_zone = self.capacity(from).zone == self.capacity(to).zone;
                if !self.relieves(from, to) || (zones_only && stays_in_zone) {
                    continue;
                }
                let after = self.excess_with(from, &[to]);
                if after < excess && self.new.move_to(position, to) {
                    self.replace(&[from], &[to]);
                    excess = after;
                }
            }
        }
    }

    /// Replaces a node by the cheapest two that each hold half of its pods and lessen the excess.
    /// Returns whether there are such nodes.
    fn split(&mut self, number: usize) -> bool {
        let problem = self.new.draft.problem;
        let position = self.nodes[number].position;
        let from = self.new.draft.nodes[position].target;
        let halves = halve(&self.new.draft.nodes[position].contents);
        let [first, second] = halves
            .each_ref()
            .map(|half| PodNeeds::of(self.new.draft, half));
        let cost = |(a, b): &(usize, usize)| first.cost(problem, *a) + second.cost(problem, *b);
        let pairs = (self.choices(&first, from).into_iter())
            .cartesian_product(self.choices(&second, from))
            .sorted_by(|a, b| cost(a).total_cmp(&cost(b)));
        let excess = self.mix.spot_excess();
        for (a, b) in pairs {
            if !(self.relieves(from, a) || self.relieves(from, b))
                || self.excess_with(from, &[a, b]) >= excess
            {
                continue;
            }
            let Some((one, other)) = first.options(problem, a).zip(second.options(problem, b))
            else {
                continue;
            };
            let mut limits = self.new.draft.remaining_limits.clone();
            if !limits.exchange(
                &self.new.draft.nodes[position].options.limit_usage,
                &one.limit_usage,
            ) || !limits.affords(&other.limit_usage)
            {
                continue;
            }
            limits.spend(&other.limit_usage);
            self.new.draft.remaining_limits = limits;
            let [kept, moved] = halves;
            let [kept, moved] = [
                self.new.draft.node(one, kept),
                self.new.draft.node(other, moved),
            ];
            self.new.split(position, [(kept, first), (moved, second)]);
            self.replace(&[from], &[a, b]);
            self.nodes[number] = self.spot_node(position);
            self.nodes
                .push(self.spot_node(self.new.draft.nodes.len() - 1));
            return true;
        }
        false
    }
}

/// Divides the pods of each shape evenly. The odd pods go to either half in turn.
fn halve(contents: &[(usize, u32)]) -> [Vec<(usize, u32)>; 2] {
    let mut halves = [Vec::new(), Vec::new()];
    let mut odd = 0;
    for &(shape, count) in contents {
        halves[odd].push((shape, count.div_ceil(2)));
        if count > 1 {
            halves[1 - odd].push((shape, count / 2));
        }
        odd ^= count as usize % 2;
    }
    halves
}
