//! Has the real kube-scheduler judge Joiner's plans and bindings on random small clusters.
//!
//! ```text
//! generate ──> Case ──> objects ──> joiner: plan, bindings ──> Trial ──> scheduler ──> findings
//!                └────> search, for each pod that the plan leaves out ──┘
//! ```
//!
//! [`Fault`] lists what can be found. Everything here panics on a failure of its own.

pub mod case;
mod examination;
mod filters;
mod generate;
mod joiner;
mod leaving;
mod objects;
mod report;
mod scheduler;
mod search;
mod shrink;
mod supply;
mod trial;

use std::ops::Range;

pub use case::Case;
pub use examination::{Examination, Fault, Finding, Spoiler};
pub use filters::Plugin;
pub use joiner::{Binding, Decisions};
pub use report::{Refusals, Report};
pub use scheduler::Scheduler;
pub use trial::{Answers, Step, Trial};

/// This many cases share the control plane. With more, each pod is tried on too many nodes, and with
/// fewer, the scheduler starts too often.
const BATCH: usize = 50;

/// Judges the cases of these seeds.
pub fn judge(scheduler: &Scheduler, seeds: Range<u64>) -> Report {
    let mut report = Report::default();
    for batch in seeds.collect::<Vec<_>>().chunks(BATCH) {
        let examinations: Vec<_> = batch
            .iter()
            .map(|seed| Examination::of(&Case::generate(*seed)))
            .collect();
        report.hear(scheduler, &examinations);
    }
    report
}
