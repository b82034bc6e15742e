//! From a layout to the plan that others read.

mod bound;
mod claims;
mod explain;
mod warnings;

use std::cmp::Reverse;
use std::sync::Arc;

use itertools::Itertools;
use joiner_model::{CostAdjustments, Placement, Plan, PlannedNode, Pod, Unplaced};
use rustc_hash::{FxHashMap, FxHashSet};

pub use self::bound::lower_bound;
use crate::intern::Interner;
use crate::place::{Bin, Credits, Layout, Placed};
use crate::problem::{Problem, workload_of};

pub fn finish(mut placed: Placed) -> Plan {
    let unplaced = unplaced(&placed);
    let layout = &mut placed.layout;
    let problem = layout.problem;
    claims::keep_on_demand_floors(layout);
    layout.nodes.sort_by_key(|bin| (!bin.prepaid, Reverse(bin.site)));
    claims::even_out_zones(layout);
    claims::list_alternatives(layout);

    let mut dealer = Dealer::new(layout);
    let state_nodes =
        layout.state_nodes.iter().zip(&problem.sites.state_nodes).filter(|(bin, _)| !bin.contents.is_empty());
    let placements = state_nodes
        .map(|(bin, state_node)| Placement { state_node: state_node.name.clone(), pods: dealer.deal(bin) })
        .collect();
    let mut names = Names::new(problem);
    let mut credits = Credits::new(problem.snapshot);
    let nodes = layout.nodes.iter().map(|bin| node(problem, bin, dealer.deal(bin), &mut names, &mut credits)).collect();
    let mut plan = Plan { nodes, placements, unplaced, ..Plan::default() };
    plan.warnings = warnings::warnings(problem, &plan);
    plan
}

fn node<'a>(
    problem: &Problem<'a>,
    bin: &Bin,
    pods: Vec<Arc<Pod>>,
    names: &mut Names<'a>,
    credits: &mut Credits,
) -> PlannedNode {
    let offer = &problem.sites.offers[bin.site];
    let mut requests: joiner_model::Resources = pods.iter().map(|pod| &pod.spec.requests).sum();
    let burst_surcharge = problem.surcharge(bin.site, requests.cpu);
    requests += problem.rooms.overhead(bin.site);
    PlannedNode {
        name: names.next(&offer.pool.name),
        pool: offer.pool.name.clone(),
        instance_type: offer.machine.name.clone(),
        offering: offer.offering.clone(),
        alternatives: bin
            .listing
            .offers
            .iter()
            .map(|listed| problem.sites.offers[*listed].machine.name.clone())
            .collect(),
        chosen_labels: offer.variant.chosen.clone(),
        min_values_relaxed: bin.listing.short,
        allocatable: offer.machine.allocatable.clone(),
        requests,
        extras: CostAdjustments {
            node_cost: offer.pool.settings.node_cost,
            burst_surcharge,
            committed: credits.pay(&offer.machine.name, offer.offering),
        },
        pods,
    }
}

struct Names<'a> {
    taken: FxHashSet<&'a str>,
    last: FxHashMap<&'a str, u32>,
}

impl<'a> Names<'a> {
    fn new(problem: &Problem<'a>) -> Self {
        Self {
            taken: problem.snapshot.state_nodes.iter().map(|state_node| state_node.name.as_str()).collect(),
            last: FxHashMap::default(),
        }
    }

    fn next(&mut self, pool: &'a str) -> String {
        let last = self.last.entry(pool).or_default();
        loop {
            *last += 1;
            let name = format!("{pool}-{last}");
            if !self.taken.contains(name.as_str()) {
                return name;
            }
        }
    }
}

/// Hands out the pods of each lot with their workloads interleaved, so that replicas land apart where that is free.
struct Dealer<'p> {
    pending: &'p [Arc<Pod>],
    decks: Vec<std::vec::IntoIter<usize>>,
}

impl<'p> Dealer<'p> {
    fn new(layout: &Layout<'p, '_>) -> Self {
        let decks = layout.members.iter().map(|members| {
            let runs = members.chunk_by(|a, b| a.class == b.class);
            let spaced = runs.flat_map(|run| {
                run.iter().enumerate().map(|(at, member)| (((2 * at + 1) << 20) / run.len(), member.pod))
            });
            spaced.sorted_unstable().map(|(_, pod)| pod).collect_vec().into_iter()
        });
        Self { pending: &layout.problem.snapshot.pending, decks: decks.collect() }
    }

    fn deal(&mut self, bin: &Bin) -> Vec<Arc<Pod>> {
        let mut pods = Vec::new();
        bin.contents.iter().for_each(|(lot, count)| pods.extend(self.decks[*lot].by_ref().take(*count as usize)));
        pods.sort_unstable();
        pods.into_iter().map(|pod| Arc::clone(&self.pending[pod])).collect()
    }
}

fn unplaced(placed: &Placed) -> Vec<Unplaced> {
    let problem = placed.layout.problem;
    let obstructed = problem.cohorts.iter().filter_map(|cohort| Some((cohort.obstacle.clone()?, &cohort.pods)));
    // Working a reason out looks at every offer, so classes that are alike share theirs.
    let mut reasons = FxHashMap::default();
    let failed = placed.left.iter().map(|(number, pods)| {
        let class = &problem.classes[*number];
        let spec = problem.cohorts[class.cohort].spec;
        let placeable = problem.sites.offers_in(&problem.masks[class.mask]).next().is_some();
        let own = (class.zoned || !class.rules.is_empty() || !placeable).then_some(*number);
        let likeness = (own, class.mask, problem.request_of[class.cohort], spec.priority);
        (reasons.entry(likeness).or_insert_with(|| explain::reason(placed, class)).clone(), pods)
    });
    let all = obstructed.chain(failed).collect_vec();
    let each = all.iter().flat_map(|(reason, pods)| pods.iter().map(move |pod| (*pod, reason)));
    let mut groups = Interner::default();
    let mut unplaced = Vec::<Unplaced>::new();
    for (pod, reason) in each.sorted_unstable() {
        let pod = &problem.snapshot.pending[pod];
        let group = groups.intern((workload_of(pod), reason));
        unplaced.resize_with(groups.values().len(), || Unplaced { pods: Vec::new(), reason: reason.clone() });
        unplaced[group].pods.push(Arc::clone(pod));
    }
    unplaced
}
