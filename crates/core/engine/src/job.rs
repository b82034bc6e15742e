//! Work that is too long for the loop.

use joiner_model::{Plan, Snapshot};

use crate::disruption;
use crate::provision::{Lane, Packed, Packing};

/// How jobs plan. Any but the default is a baseline to measure against.
#[derive(Debug, Clone, Copy)]
pub struct Strategy {
    pub pack: fn(&Snapshot) -> Plan,
    /// The most nodes that one consolidation may launch.
    pub max_replacements: usize,
}

impl Default for Strategy {
    fn default() -> Self {
        Self { pack: crate::company::plan, max_replacements: usize::MAX }
    }
}

#[derive(Debug)]
pub struct Job(Work);

#[derive(Debug)]
enum Work {
    Provision(Box<Packing>),
    Disrupt(Box<disruption::Work>),
}

#[derive(Debug)]
pub struct JobResult(pub(crate) Outcome);

#[derive(Debug)]
pub(crate) enum Outcome {
    Provision(Box<Packed>),
    Disrupt(Box<disruption::Outcome>),
}

impl Job {
    pub(crate) fn provision(packing: Packing) -> Self {
        Self(Work::Provision(Box::new(packing)))
    }

    pub(crate) fn disrupt(work: disruption::Work) -> Self {
        Self(Work::Disrupt(Box::new(work)))
    }

    /// `provisioning`, `replacement` or `disruption`. Jobs of different names must not wait for each other.
    pub fn name(&self) -> &'static str {
        match &self.0 {
            Work::Provision(packing) if packing.lane == Lane::Displaced => "replacement",
            Work::Provision(_) => "provisioning",
            Work::Disrupt(_) => "disruption",
        }
    }

    /// Pure, and safe on any thread.
    pub fn run(self) -> JobResult {
        self.run_with(Strategy::default())
    }

    pub fn run_with(self, strategy: Strategy) -> JobResult {
        JobResult(match self.0 {
            Work::Provision(packing) => Outcome::Provision(Box::new(packing.run(strategy.pack))),
            Work::Disrupt(work) => Outcome::Disrupt(Box::new(work.run(strategy))),
        })
    }
}
