//! The planner decides which nodes to buy for pending pods, and which nodes to consolidate. It does
//! the work of Karpenter's scheduler, but packs all pods at once instead of one at a time.
//!
//! A plan is made in three steps:
//!
//! 1. `problem` turns a snapshot into numbered offers, scheduling classes of pods, and bit sets.
//! 2. `place` puts pods on existing nodes, assigns the others to zones, and has `pack` choose new
//!    nodes for them.
//! 3. `finish` lists the alternative instance types of each new node, and explains each
//!    unschedulable pod.
//!
//! All effort is bounded by counts and never by the clock, so the same snapshot always gives the
//! same plan.

mod capacity_mix;
pub mod consolidate;
mod domain_counts;
mod finish;
mod hostname_counts;
mod intern;
mod leaving;
mod limits;
mod pack;
mod place;
mod problem;
mod resources;

use joiner_model::{Plan, Snapshot};

use crate::problem::SchedulingProblem;

/// Finds the cheapest legal nodes for a snapshot's pending pods. [`Plan::lower_bound`] is left at
/// zero.
pub fn plan(snapshot: &Snapshot) -> Plan {
    leaving::plan(snapshot, pack)
}

fn pack(snapshot: &Snapshot) -> Plan {
    // The smaller problem is faster, but only the full one can explain an unschedulable pod.
    let lean = SchedulingProblem::lean(snapshot);
    match lean
        .as_ref()
        .map(place::with_packer)
        .filter(|placed| placed.unplaced.is_empty())
    {
        Some(placed) => finish::finish(placed),
        None => place::in_full(snapshot, finish::finish),
    }
}

/// Does what [`plan`] does, and also computes [`Plan::lower_bound`].
pub fn plan_with_bound(snapshot: &Snapshot) -> Plan {
    leaving::plan(snapshot, pack_with_bound)
}

fn pack_with_bound(snapshot: &Snapshot) -> Plan {
    place::in_full(snapshot, |placed| {
        let lower_bound = finish::lower_bound(&placed.draft);
        Plan {
            lower_bound,
            ..finish::finish(placed)
        }
    })
}

/// Plans by first fit, one pod at a time and without the packer. Callers fall back on this when a
/// plan fails `joiner_verify`.
pub fn plan_pod_by_pod(snapshot: &Snapshot) -> Plan {
    leaving::plan(snapshot, |snapshot| {
        finish::finish(place::pod_by_pod(&SchedulingProblem::new(snapshot)))
    })
}
