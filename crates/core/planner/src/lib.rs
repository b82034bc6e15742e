//! Packing, consolidation and their explanations.
//!
//! A plan is made in three steps. `problem` turns a snapshot into numbered offers, classes of pods and bit sets.
//! `place` puts pods on hosts, settles their zones and has `pack` choose the new nodes. `finish` lists each
//! node's alternatives, and says why any pod has no place. The same snapshot always gives the same plan.

mod amounts;
mod census;
pub mod consolidate;
mod finish;
mod intern;
mod limits;
mod pack;
mod place;
mod problem;
mod tally;

use joiner_model::{Plan, Snapshot};

use crate::problem::Problem;

/// Finds the cheapest legal room for a snapshot's pending pods. [`Plan::lower_bound`] is left at zero.
pub fn plan(snapshot: &Snapshot) -> Plan {
    let lean = Problem::lean(snapshot);
    match lean.as_ref().map(place::with_packer).filter(|placed| placed.left.is_empty()) {
        Some(placed) => finish::finish(placed),
        None => finish::finish(place::with_packer(&Problem::new(snapshot))),
    }
}

/// [`plan`], and the lower bound too.
pub fn plan_with_bound(snapshot: &Snapshot) -> Plan {
    let problem = Problem::new(snapshot);
    let placed = place::with_packer(&problem);
    let lower_bound = finish::lower_bound(&placed.layout);
    Plan { lower_bound, ..finish::finish(placed) }
}

/// First fit, one pod at a time and without the packer: what to fall back on when a plan fails `verify`.
pub fn plan_pod_by_pod(snapshot: &Snapshot) -> Plan {
    finish::finish(place::pod_by_pod(&Problem::new(snapshot)))
}
