//! Finds each pending pod a place, on an existing node or on a new one.
//!
//! `assign` fills the existing nodes and gives each remaining pod its topology domains. `purchase`
//! has the packer buy nodes for those pods. Pods whose rules the packer cannot express go through
//! `first_fit`, one at a time.

mod assign;
mod commitments;
mod draft;
mod eliminate;
mod first_fit;
mod min_values;
mod purchase;

use fixedbitset::FixedBitSet;

use self::assign::PodAssigner;
pub use self::commitments::CommitmentBalances;
pub use self::draft::{Bin, DraftPlan};
pub use self::min_values::InstanceTypeOptions;
use crate::domain_counts::DomainCounts;
use crate::problem::{SchedulingClass, SchedulingProblem};

/// The outcome of placing all pending pods.
pub struct PlacementResult<'p, 'a> {
    pub draft: DraftPlan<'p, 'a>,
    pub domain_counts: DomainCounts,
    /// The pods that found no place, grouped by their most relaxed class.
    pub unplaced: Vec<(usize, Vec<usize>)>,
}

/// Places the pods with the packer wherever it can be used.
pub fn with_packer<'p, 'a>(problem: &'p SchedulingProblem<'a>) -> PlacementResult<'p, 'a> {
    // Pods are counted in a zone on the assumption that the packer finds them a node there. If it
    // cannot, as at a limit, the counts were wrong, so placing starts again with more pods on first
    // fit.
    let failed = match attempt(problem, &|_| false) {
        Ok(placed) => return placed,
        Err(failed) => failed,
    };
    attempt(problem, &|class| failed.contains(class.replica_group))
        .or_else(|_| attempt(problem, &|class| class.has_domain_rules))
        .unwrap_or_else(|_| pod_by_pod(problem))
}

/// Places every pod by first fit.
pub fn pod_by_pod<'p, 'a>(problem: &'p SchedulingProblem<'a>) -> PlacementResult<'p, 'a> {
    start(problem, &|_| true)
}

/// Fills the existing nodes and assigns domains. The classes that `uses_first_fit` accepts get
/// their new nodes here too.
fn start<'p, 'a>(
    problem: &'p SchedulingProblem<'a>,
    uses_first_fit: &dyn Fn(&SchedulingClass) -> bool,
) -> PlacementResult<'p, 'a> {
    let mut draft = DraftPlan::new(problem);
    let mut domain_counts = problem.domain_counts.clone();
    let replica_groups = problem
        .replica_groups
        .iter()
        .zip(&problem.first_class)
        .filter(|(replica_group, _)| replica_group.obstacle.is_none());
    let pods = replica_groups
        .map(|(replica_group, class)| (*class, replica_group.pods.clone()))
        .collect();
    let unplaced = PodAssigner::new(&mut draft, &mut domain_counts).assign(pods, uses_first_fit);
    PlacementResult {
        draft,
        domain_counts,
        unplaced,
    }
}

/// Places all pods once. `Err` holds the replica groups that were counted in a domain and then got
/// no node there.
fn attempt<'p, 'a>(
    problem: &'p SchedulingProblem<'a>,
    uses_first_fit: &dyn Fn(&SchedulingClass) -> bool,
) -> Result<PlacementResult<'p, 'a>, FixedBitSet> {
    let PlacementResult {
        mut draft,
        mut domain_counts,
        mut unplaced,
    } = start(problem, uses_first_fit);
    purchase::buy(&mut draft);
    let unpacked = draft.withdraw_waiting();
    let classes = unpacked.iter().map(|(class, _)| &problem.classes[*class]);
    let failed: FixedBitSet = classes
        .filter(|class| class.has_domain_rules)
        .map(|class| class.replica_group)
        .collect();
    if !failed.is_clear() {
        return Err(failed);
    }
    unplaced.extend(PodAssigner::new(&mut draft, &mut domain_counts).assign(unpacked, &|_| true));
    eliminate::eliminate_nodes(&mut draft);
    Ok(PlacementResult {
        draft,
        domain_counts,
        unplaced,
    })
}
