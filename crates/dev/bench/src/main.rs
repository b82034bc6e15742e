//! The fault run and the benchmarks of the controller.

use std::path::PathBuf;

use anyhow::Context;
use clap::Parser;
use joiner_bench::{churn, faults, growth, hold};
use joiner_testbed::ControlPlane;

#[derive(Parser)]
struct Cli {
    /// The joiner binary
    #[arg(long, global = true, default_value = "target/release/joiner", value_name = "FILE")]
    joiner: PathBuf,
    #[command(subcommand)]
    trial: Trial,
}

#[derive(clap::Subcommand)]
enum Trial {
    /// Two replicas under faults, on the real control plane and the stand-in for AWS. Needs a joiner with AWS
    Faults(faults::Faults),
    /// Memory, idle CPU and the latency of a new pod, with 5,000 nodes behind a stand-in for the API server
    Hold(hold::Hold),
    /// Time, API requests and memory from nothing to 500 nodes, on the real control plane
    Growth(growth::Growth),
    /// Memory over an hour in which workloads and nodes come and go, on the real control plane
    Churn(churn::Churn),
}

fn main() -> anyhow::Result<()> {
    let cli = Cli::parse();
    let joiner = cli.joiner.canonicalize().with_context(|| format!("build {} first", cli.joiner.display()))?;
    match cli.trial {
        Trial::Faults(trial) => trial.run(ControlPlane::start_out_of_turn(), &joiner),
        Trial::Hold(trial) => trial.run(&joiner),
        Trial::Growth(trial) => trial.run(&joiner),
        Trial::Churn(trial) => trial.run(&joiner),
    }
    Ok(())
}
