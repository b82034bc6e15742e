//! One module for each command, with its `Args` and its `run`.

mod catalog;
mod controller;
mod crds;
mod explain;
mod infra;
mod plan;
mod simulate;

use crate::exit::Status;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the nodes that pods need, what they cost, and why any pod has none
    Plan(plan::Args),
    /// Run a cluster's nodes: launch them for pending pods, and drain and end those that should go
    Controller(Box<controller::Args>),
    /// Play workloads and faults through the controller's own logic, on a virtual clock
    Simulate(Box<simulate::Args>),
    /// Say why a pod is Pending, or why a node stays, drifts or leaves
    Explain(explain::Args),
    /// List instance types with their prices, or save them for --catalog
    Catalog(catalog::Args),
    /// Plan, create, render or destroy the interruption queue, its rules and the IAM roles
    Infra(infra::Args),
    /// Print the CustomResourceDefinitions, for `kubectl apply --server-side -f -`
    Crds(crds::Args),
}

impl Command {
    pub fn run(self) -> anyhow::Result<Status> {
        match self {
            Self::Plan(args) => plan::run(args),
            Self::Controller(args) => controller::run(*args),
            Self::Simulate(args) => simulate::run(*args),
            Self::Explain(args) => explain::run(args),
            Self::Catalog(args) => catalog::run(args),
            Self::Infra(args) => infra::run(args),
            Self::Crds(args) => crds::run(args),
        }
    }
}
