//! Prints what a scenario really costs on the real control plane, beside the cost of its plan.

use std::path::Path;

use joiner_bench::bill::BillRun;
use joiner_testbed::{Cluster, ControlPlane};

/// The arguments of `joiner-bench bill`.
#[derive(clap::Args)]
pub struct Bill {
    /// Print JSON, with the pods of each node
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    scenario: BillRun,
}

impl Bill {
    pub fn run(&self, joiner: &Path) -> anyhow::Result<()> {
        let cluster = Cluster::new(ControlPlane::start_without_permit(), joiner);
        let bill = self.scenario.measure(&cluster);
        if self.json {
            println!("{}", serde_json::to_string_pretty(&bill)?);
        }
        eprintln!(
            "plan: {} pods on {} nodes, ${:.4} an hour",
            bill.pods, bill.planned_nodes, bill.planned_hourly_cost
        );
        eprintln!(
            "bill: {} nodes after {:.0} s, ${:.4} an hour",
            bill.nodes.len(),
            bill.seconds,
            bill.hourly_cost
        );
        eprintln!("ratio: {:.3}", bill.ratio());
        Ok(())
    }
}
