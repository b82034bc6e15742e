//! The subcommands of `joiner`. Each has a module with its `Args` and its `run`.
//!
//! The doc comments on variants and on the fields of `Args` are the text of `--help`.

mod boot_logs;
mod catalog;
mod completions;
mod controller;
mod crds;
mod diagnose;
mod diff;
mod doctor;
mod explain;
mod infra;
mod migrate;
mod placeholder;
mod plan;
mod simulate;
mod webhook;

use crate::exit::ExitStatus;

/// The subcommand that the user chose.
#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the nodes that pods need, what they cost, and why any pod has none
    Plan(plan::Args),
    /// Run a cluster's nodes: launch them for pending pods, and drain and end those that should go
    Controller(Box<controller::Args>),
    /// Play workloads and faults through the controller's own logic, on a virtual clock
    Simulate(Box<simulate::Args>),
    /// Show what a change of manifests alters, which nodes it replaces, and what it costs
    Diff(Box<diff::Args>),
    /// Say why a pod is Pending, or why a node stays, drifts or leaves
    Explain(explain::Args),
    /// Check whether new nodes will join, before any is launched
    Doctor(Box<doctor::Args>),
    /// Check whether it is safe to take over from Karpenter and the CloudWatch stack
    #[command(subcommand)]
    Migrate(Box<migrate::Command>),
    /// Say why a node did not join: from the cluster, or from its logs
    Diagnose(diagnose::Args),
    /// Print the script that sends a machine's boot logs to CloudWatch, for Custom user data
    BootLogs(boot_logs::Args),
    /// List instance types with their prices, or save them for --catalog
    Catalog(catalog::Args),
    /// Plan, create, render or destroy the interruption queue, its rules and the IAM roles
    Infra(infra::Args),
    /// Inject OpenTelemetry into pods, and serve the observability resources
    Webhook(Box<webhook::Args>),
    /// Answer probes and do nothing else, in the place of the Karpenter that kOps deploys
    Placeholder(placeholder::Args),
    /// Print the CustomResourceDefinitions, for `kubectl apply --server-side -f -`
    Crds(crds::Args),
    /// Print the script with which a shell completes commands and flags
    Completions(completions::Args),
}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitStatus> {
        match self {
            Self::Plan(args) => plan::run(args),
            Self::Controller(args) => controller::run(*args),
            Self::Simulate(args) => simulate::run(*args),
            Self::Diff(args) => diff::run(*args),
            Self::Explain(args) => explain::run(args),
            Self::Doctor(args) => doctor::run(*args),
            Self::Migrate(command) => migrate::run(*command),
            Self::Diagnose(args) => diagnose::run(args),
            Self::BootLogs(args) => boot_logs::run(args),
            Self::Catalog(args) => catalog::run(args),
            Self::Infra(args) => infra::run(args),
            Self::Webhook(args) => webhook::run(*args),
            Self::Placeholder(args) => placeholder::run(args),
            Self::Crds(args) => crds::run(args),
            Self::Completions(args) => completions::run(args),
        }
    }
}
