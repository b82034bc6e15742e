//! Turns the draft into the [`Plan`] that other crates read.

mod bound;
mod explain;
mod fallbacks;
mod new_nodes;
mod offers;
mod pod_needs;
mod spot_shares;
mod spread;
mod warnings;

use std::sync::Arc;

use itertools::Itertools;
use joiner_model::{CostAdjustments, Placement, Plan, PlannedNode, Pod, Unplaced};
use rustc_hash::{FxHashMap, FxHashSet};

pub use self::bound::lower_bound;
use self::fallbacks::FallbackZones;
use self::new_nodes::NewNodes;
use crate::intern::Numbering;
use crate::place::{AffordableRoom, Bin, CommitmentBalances, DraftPlan, PlacementResult};
use crate::problem::{SchedulingProblem, workload_of};

/// Makes the last adjustments to the new nodes, puts actual pods on them, and adds reasons and
/// warnings.
pub fn finish(mut placed: PlacementResult) -> Plan {
    let unplaced = unplaced(&placed);
    let mut nodes = NewNodes::new(&mut placed.draft);
    offers::keep_on_demand_floors(&mut nodes);
    nodes.sort();
    offers::even_out_zones(&mut nodes);
    let spot_shares_cost = spot_shares::keep_spot_shares(&mut nodes);
    // A spot node that was cut in two counts twice against a floor that is a share.
    offers::keep_on_demand_floors(&mut nodes);
    let mut pods = spread::distribute(&mut nodes).into_iter();
    let spot_prices = fallbacks::list_alternatives(&mut nodes);
    let draft = &placed.draft;
    let problem = draft.problem;
    let fallback_zones = FallbackZones::new(draft);

    let state_nodes = (problem.targets.state_nodes.iter())
        .zip(&mut pods)
        .filter(|(_, pods)| !pods.is_empty());
    let placements = state_nodes
        .map(|(state_node, pods)| Placement {
            state_node: state_node.name.clone(),
            pods,
        })
        .collect();
    let mut names = NodeNames::new(problem);
    let mut balances = CommitmentBalances::new(problem.snapshot);
    let nodes = draft
        .nodes
        .iter()
        .zip(pods)
        .zip(spot_prices)
        .map(|((bin, pods), prices)| {
            node(
                draft,
                bin,
                pods,
                prices,
                &fallback_zones,
                &mut names,
                &mut balances,
            )
        })
        .collect();
    let mut plan = Plan {
        nodes,
        placements,
        unplaced,
        spot_shares_cost,
        ..Plan::default()
    };
    plan.warnings = warnings::warnings(problem, &plan);
    plan
}

fn node<'a>(
    draft: &DraftPlan<'_, 'a>,
    bin: &Bin,
    pods: Vec<Arc<Pod>>,
    spot_prices: Vec<f64>,
    fallback_zones: &FallbackZones,
    names: &mut NodeNames<'a>,
    balances: &mut CommitmentBalances,
) -> PlannedNode {
    let problem = draft.problem;
    let offer = &problem.targets.offers[bin.target];
    let mut requests: joiner_model::Resources = pods.iter().map(|pod| &pod.spec.requests).sum();
    let burst_surcharge = problem.surcharge(bin.target, requests.cpu);
    requests += problem.node_shapes.overhead(bin.target);
    PlannedNode {
        name: names.next(&offer.pool.name),
        pool: offer.pool.name.clone(),
        instance_type: offer.instance_type.name.clone(),
        offering: offer.offering.clone(),
        alternatives: bin
            .options
            .offers
            .iter()
            .map(|listed| problem.targets.offers[*listed].instance_type.name.clone())
            .collect(),
        fallback_zones: fallback_zones.of(bin, offer, pods.iter().map(Arc::as_ref)),
        spot_prices,
        chosen_labels: (problem.targets.folded)
            .unfold(&offer.pool_labels.chosen, bin.hostname_counts.open_labels()),
        min_values_relaxed: bin.options.min_values_relaxed,
        allocatable: offer.instance_type.allocatable.clone(),
        requests,
        extras: CostAdjustments {
            node_cost: offer.pool.settings.node_cost,
            burst_surcharge,
            committed: balances.pay(&offer.instance_type.name, offer.offering),
        },
        pods,
    }
}

/// Names new nodes `<pool>-<n>`, and skips the names of existing nodes.
struct NodeNames<'a> {
    taken: FxHashSet<&'a str>,
    last: FxHashMap<&'a str, u32>,
}

impl<'a> NodeNames<'a> {
    fn new(problem: &SchedulingProblem<'a>) -> Self {
        Self {
            taken: problem
                .snapshot
                .state_nodes
                .iter()
                .map(|state_node| state_node.name.as_str())
                .collect(),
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

/// Groups the pods without a place by workload and reason.
fn unplaced(placed: &PlacementResult) -> Vec<Unplaced> {
    let problem = placed.draft.problem;
    let obstructed = problem
        .replica_groups
        .iter()
        .filter_map(|replica_group| Some((replica_group.obstacle.clone()?, &replica_group.pods)));
    // Working out a reason looks at every offer, so classes that are alike share theirs.
    let mut reasons = FxHashMap::default();
    let mut affordable_room = AffordableRoom::default();
    let failed = placed.unplaced.iter().map(|(number, pods)| {
        let class = &problem.classes[*number];
        let spec = problem.replica_groups[class.replica_group].spec;
        let placeable = problem
            .targets
            .offers_in(&problem.masks[class.mask])
            .next()
            .is_some();
        let own =
            (class.has_domain_rules || !class.rules.is_empty() || !placeable).then_some(*number);
        let replica_key = (
            own,
            class.mask,
            problem.request_of[class.replica_group],
            spec.priority,
        );
        (
            reasons
                .entry(replica_key)
                .or_insert_with(|| explain::reason(placed, &mut affordable_room, class))
                .clone(),
            pods,
        )
    });
    let all = obstructed.chain(failed).collect_vec();
    let each = all
        .iter()
        .flat_map(|(reason, pods)| pods.iter().map(move |pod| (*pod, reason)));
    let mut groups = Numbering::default();
    let mut unplaced = Vec::<Unplaced>::new();
    for (pod, reason) in each.sorted_unstable() {
        let pod = &problem.snapshot.pending[pod];
        let group = groups.intern((workload_of(pod), reason));
        unplaced.resize_with(groups.values().len(), || Unplaced {
            pods: Vec::new(),
            reason: reason.clone(),
        });
        unplaced[group].pods.push(Arc::clone(pod));
    }
    unplaced
}
