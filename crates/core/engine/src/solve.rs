//! Planning jobs, which take too long for the loop.
//!
//! A job holds a snapshot and nothing else, so the shell can run it on any thread. The cluster may
//! change meanwhile, so the reconciler that asked checks the solution against the cache before it
//! acts.

pub(crate) mod disruption;
pub(crate) mod provisioning;
pub(crate) mod search_state;
mod strategy;
pub(crate) mod verified;

use self::disruption::{DisruptionProblem, DisruptionSolution};
use self::provisioning::{BatchKind, ProvisioningProblem, ProvisioningSolution};
pub use self::strategy::Strategy;
pub use self::verified::VerifiedPlan;
use crate::caller::ReconcilerId;

/// What a job is asked to work out.
#[derive(Debug)]
pub(crate) enum Problem {
    Provisioning(Box<ProvisioningProblem>),
    Disruption(Box<DisruptionProblem>),
}

/// The answer to the [`Problem`] of the same name.
#[derive(Debug)]
pub(crate) enum Solution {
    Provisioning(Box<ProvisioningSolution>),
    Disruption(Box<DisruptionSolution>),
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

    /// Returns `provisioning`, `replacement` or `disruption`. Jobs of different names must not wait
    /// for each other.
    pub fn name(&self) -> &'static str {
        match &self.problem {
            Problem::Provisioning(problem) if problem.kind == BatchKind::Displaced => "replacement",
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
            Problem::Provisioning(problem) => {
                Solution::Provisioning(Box::new(problem.run(strategy.pack)))
            }
            Problem::Disruption(problem) => Solution::Disruption(Box::new(problem.run(strategy))),
        };
        JobResult {
            caller: self.caller,
            solution,
        }
    }
}
