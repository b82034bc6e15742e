//! Finds each pending pod a place, on an existing node or on a new one.
//!
//! `assign` fills the existing nodes and gives each remaining pod its topology domains. `purchase`
//! has the packer buy nodes for those pods. Pods whose rules the packer cannot express go through
//! `first_fit`, one at a time. `colocate` ties pods that must share a node into `bundles`, and the
//! packer takes each as one pod. Where a limit runs out, `priority` repeats this in tiers. If a
//! small batch still leaves pods out, `rearrange` searches for a better arrangement.

mod affordable;
mod assign;
mod bins;
mod bundle_packing;
mod bundles;
mod candidates;
mod colocate;
mod commitments;
mod draft;
mod eliminate;
mod first_fit;
mod lookahead;
mod min_values;
mod order;
mod priority;
mod purchase;
mod rearrange;
mod second_try;
mod subproblems;

use fixedbitset::FixedBitSet;
use joiner_model::{Plan, Snapshot, keys};

pub use self::affordable::AffordableRoom;
use self::assign::PodAssigner;
use self::bundle_packing::WaitingBundles;
pub use self::bundles::Bundle;
pub use self::commitments::CommitmentBalances;
pub use self::draft::{Bin, DraftPlan, ShapeCounts};
pub use self::min_values::InstanceTypeOptions;
use self::priority::{Tier, by_priority, shortfall};
use self::second_try::{SecondTry, best_of};
use crate::domain_counts::DomainCounts;
use crate::problem::{RuleKind, SchedulingClass, SchedulingProblem};

/// The outcome of placing all pending pods.
pub struct PlacementResult<'p, 'a> {
    pub draft: DraftPlan<'p, 'a>,
    pub domain_counts: DomainCounts,
    /// The pods that found no place, grouped by their most relaxed class.
    pub unplaced: Vec<(usize, Vec<usize>)>,
}

/// Places the pods with every offer listed, and has `finish` make the plan.
///
/// The first try takes two shortcuts, and a second does without them if they may have left a pod
/// out. A disk that several kinds of pods share counts as an attachment for each kind, because any
/// of them may fit nowhere. And a spread over hostnames supposes that an empty node can be added.
pub fn in_full(snapshot: &Snapshot, finish: impl FnOnce(PlacementResult) -> Plan) -> Plan {
    let problem = SchedulingProblem::new(snapshot);
    let first = with_packer(&problem);
    let may_be_wronged = |(class, _): &(usize, Vec<usize>)| {
        let class = &problem.classes[*class];
        let replica_group = &problem.replica_groups[class.replica_group];
        (problem.overcounts_disks && !replica_group.volumes.ties.is_empty())
            || spreads_over_fixed_nodes(&problem, class)
    };
    let exact = first.unplaced.iter().any(may_be_wronged).then(|| {
        let placed = first.draft.pods_by_shape.iter().flatten();
        SchedulingProblem::exact(snapshot, &placed.map(|member| member.pod).collect())
    });
    match exact.as_ref().map(with_packer) {
        Some(second) if shortfall(&second) < shortfall(&first) => finish(second),
        _ => finish(first),
    }
}

/// Returns whether a class has a required spread over hostnames, and can run only on existing nodes.
fn spreads_over_fixed_nodes(problem: &SchedulingProblem, class: &SchedulingClass) -> bool {
    let spreads = problem.replica_groups[class.replica_group]
        .spec
        .spread
        .iter();
    let needed_keys = spreads.filter(|it| it.required).map(|it| &it.topology_key);
    if needed_keys.clone().all(|key| key != keys::HOSTNAME) {
        return false;
    }
    let mut feasible = problem.masks[class.mask].clone();
    needed_keys.for_each(|key| feasible.intersect_with(&problem.targets.labelled(key)));
    (feasible.minimum()).is_some_and(|target| target >= problem.targets.offers.len())
}

/// Places the pods with the packer wherever it can be used.
pub fn with_packer<'p, 'a>(problem: &'p SchedulingProblem<'a>) -> PlacementResult<'p, 'a> {
    let placed = by_priority(problem, |tiers| {
        best_of(|second_try| with_fallbacks(|| PlacementResult::new(problem, second_try), tiers))
    });
    rearrange::placing_more(&placed).unwrap_or(placed)
}

/// Places every pod by first fit.
pub fn pod_by_pod<'p, 'a>(problem: &'p SchedulingProblem<'a>) -> PlacementResult<'p, 'a> {
    by_priority(problem, |tiers| {
        best_of(|second_try| by_first_fit(PlacementResult::new(problem, second_try), tiers))
    })
}

/// Pods are counted in a zone, and tied into bundles, on the assumption that the packer finds them a
/// node. If it cannot, as at a limit, placing starts again with more pods on first fit.
fn with_fallbacks<'p, 'a>(
    empty: impl Fn() -> PlacementResult<'p, 'a>,
    tiers: &[Tier],
) -> PlacementResult<'p, 'a> {
    let failed = match attempt(empty(), tiers, &|_| false) {
        Ok(placed) => return placed,
        Err(failed) => failed,
    };
    attempt(empty(), tiers, &|class| {
        failed.contains(class.replica_group)
    })
    .or_else(|_| {
        attempt(empty(), tiers, &|class| {
            class.has_domain_rules || class.is_bundled
        })
    })
    .unwrap_or_else(|_| by_first_fit(empty(), tiers))
}

fn by_first_fit<'p, 'a>(
    mut placed: PlacementResult<'p, 'a>,
    tiers: &[Tier],
) -> PlacementResult<'p, 'a> {
    for tier in tiers {
        placed.start(tier, &|_| true);
    }
    placed
}

impl<'p, 'a> PlacementResult<'p, 'a> {
    fn new(problem: &'p SchedulingProblem<'a>, second_try: &SecondTry) -> Self {
        Self {
            draft: DraftPlan::new(problem, second_try),
            domain_counts: problem.domain_counts.clone(),
            unplaced: Vec::new(),
        }
    }

    /// Fills the existing nodes with a tier's pods and assigns their domains. The classes that
    /// `uses_first_fit` accepts get their new nodes here too.
    fn start(&mut self, tier: &Tier, uses_first_fit: &dyn Fn(&SchedulingClass) -> bool) {
        let problem = self.draft.problem;
        // A pod of a higher tier may have waited for one of this tier, by affinity or a spread.
        let may_follow = |(class, _): &mut (usize, Vec<usize>)| {
            let mut rules = problem.classes[*class].rules.iter();
            rules.any(|rule| rule.kind != RuleKind::AntiAffinity)
        };
        let mut pods: Vec<_> = self.unplaced.extract_if(.., may_follow).collect();
        pods.extend(tier.iter().map(|replica_group| {
            let pods = problem.replica_groups[*replica_group].pods.clone();
            (problem.first_class[*replica_group], pods)
        }));
        self.assign(pods, uses_first_fit);
    }

    fn assign(
        &mut self,
        pods: Vec<(usize, Vec<usize>)>,
        uses_first_fit: &dyn Fn(&SchedulingClass) -> bool,
    ) {
        let mut assigner = PodAssigner::new(&mut self.draft, &mut self.domain_counts);
        self.unplaced.extend(assigner.assign(pods, uses_first_fit));
    }
}

/// Places all pods once. `Err` holds the replica groups that were counted in a domain or tied
/// into a bundle, and then got no node.
fn attempt<'p, 'a>(
    mut placed: PlacementResult<'p, 'a>,
    tiers: &[Tier],
    uses_first_fit: &dyn Fn(&SchedulingClass) -> bool,
) -> Result<PlacementResult<'p, 'a>, FixedBitSet> {
    let problem = placed.draft.problem;
    for tier in tiers {
        let bought = placed.draft.nodes.len();
        placed.start(tier, uses_first_fit);
        let mut bundles = WaitingBundles::lift(&mut placed.draft, bought, uses_first_fit);
        purchase::buy(&mut placed.draft, &mut bundles);
        let unpacked = placed.draft.withdraw_waiting();
        let classes = unpacked.iter().map(|(class, _)| &problem.classes[*class]);
        let failed: FixedBitSet = classes
            .filter(|class| class.has_domain_rules)
            .chain(bundles.shapes_left().map(|shape| placed.draft.class(shape)))
            .map(|class| class.replica_group)
            .collect();
        if !failed.is_clear() {
            return Err(failed);
        }
        placed.assign(unpacked, &|_| true);
    }
    eliminate::eliminate_nodes(&mut placed.draft);
    Ok(placed)
}
