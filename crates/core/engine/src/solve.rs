//! Planning jobs, which take too long for the loop.
//!
//! A job holds a snapshot and nothing else, so the shell can run it on any thread. The cluster may change meanwhile,
//! so the reconciler that asked checks the solution against the cache before it acts.

pub(crate) mod disruption;
pub(crate) mod packing;
mod pod_affinity;
mod strategy;

use self::packing::{Lane, Packed, Packing};
pub use self::strategy::Strategy;
use crate::caller::ReconcilerId;

/// What a job is asked to work out.
#[derive(Debug)]
pub(crate) enum Problem {
    Provisioning(Box<Packing>),
    Disruption(Box<disruption::Work>),
}

/// The answer to the [`Problem`] of the same name.
#[derive(Debug)]
pub(crate) enum Solution {
    Provisioning(Box<Packed>),
    Disruption(Box<disruption::Outcome>),
}

/// Work that the shell runs off the loop.
#[derive(Debug)]
pub struct Job {
    caller: ReconcilerId,
    problem: Problem,
}

/// What a [`Job`] found. The shell hands it back to the engine unopened.
#[derive(Debug)]
pub struct JobResult {
    pub(crate) caller: ReconcilerId,
    pub(crate) solution: Solution,
}

impl Job {
    pub(crate) fn new(caller: ReconcilerId, problem: Problem) -> Self {
        Self { caller, problem }
    }

    /// Returns `provisioning`, `replacement` or `disruption`. Jobs of different names must not wait for each other.
    pub fn name(&self) -> &'static str {
        match &self.problem {
            Problem::Provisioning(packing) if packing.lane == Lane::Displaced => "replacement",
            Problem::Provisioning(_) => "provisioning",
            Problem::Disruption(_) => "disruption",
        }
    }

    /// Runs the job. It is pure, and safe on any thread.
    pub fn run(self) -> JobResult {
        self.run_with(Strategy::default())
    }

    pub fn run_with(self, strategy: Strategy) -> JobResult {
        let solution = match self.problem {
            Problem::Provisioning(packing) => Solution::Provisioning(Box::new(packing.run(strategy.pack))),
            Problem::Disruption(work) => Solution::Disruption(Box::new(work.run(strategy))),
        };
        JobResult { caller: self.caller, solution }
    }
}
