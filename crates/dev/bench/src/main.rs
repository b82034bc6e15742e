//! `joiner-bench` runs the fault run and every benchmark, with one subcommand each.
//! `docs/benchmarks.md` lists them.

mod benchmarks;

use std::path::PathBuf;

use anyhow::Context;
use benchmarks::{
    agent_cluster, agent_logs, agent_node, bill, churn, consolidation, growth, hold, interruptions,
    judge, large_log, scale, webhook,
};
use clap::Parser;
use joiner_bench::faults;
use joiner_testbed::ControlPlane;

/// The fault run and the benchmarks
#[derive(Parser)]
struct Cli {
    /// The joiner binary, for the subcommands that start one
    #[arg(
        long,
        global = true,
        default_value = "target/release/joiner",
        value_name = "FILE"
    )]
    joiner: PathBuf,
    /// The joiner-agent binary, for the subcommands that start one
    #[arg(
        long,
        global = true,
        default_value = "target/release/joiner-agent",
        value_name = "FILE"
    )]
    agent: PathBuf,
    #[command(subcommand)]
    benchmark: Benchmark,
}

#[derive(clap::Subcommand)]
enum Benchmark {
    /// Two replicas under faults, on the real control plane and the stand-in for AWS. Needs a
    /// joiner with AWS
    Faults(faults::FaultRun),
    /// Joiner's plans and bindings on random small clusters, judged by the real kube-scheduler
    Judge(judge::Judge),
    /// Memory, idle CPU and the latency of a new pod, with 5,000 nodes behind a stand-in for the
    /// API server
    Hold(hold::Hold),
    /// Time, API requests and memory from nothing to 500 nodes, on the real control plane
    Growth(growth::Growth),
    /// Memory over an hour in which workloads and nodes come and go, on the real control plane
    Churn(churn::Churn),
    /// What a scenario costs once every pod runs on the real control plane, beside its plan
    Bill(bill::Bill),
    /// The time of the engine's steps in a cluster of 5,000 nodes and 150,000 pods
    Scale(scale::Scale),
    /// The quality and speed of consolidation, in the simulator
    #[command(subcommand)]
    Consolidation(consolidation::Consolidation),
    /// The time from a spot warning to a cordon and a new NodeClaim, on the real control plane
    Interruptions(interruptions::Interruptions),
    /// The latency of the webhook's admission of pods
    Webhook(webhook::WebhookLatency),
    /// The time and memory that the diagnosis of a large kubelet log takes
    LargeLog(large_log::LargeLog),
    /// The agent's speed and memory in shipping container logs
    AgentLogs(agent_logs::AgentLogs),
    /// The agent's speed and memory on a node with logs, metrics and traces
    AgentNode(agent_node::AgentNode),
    /// The cluster agent's speed and memory, with 5,000 nodes behind a stand-in for the API server
    AgentCluster(agent_cluster::AgentCluster),
}

fn main() -> anyhow::Result<()> {
    let cli = Cli::parse();
    let joiner = || {
        cli.joiner
            .canonicalize()
            .with_context(|| format!("build {} first", cli.joiner.display()))
    };
    let agent = || {
        cli.agent
            .canonicalize()
            .with_context(|| format!("build {} first", cli.agent.display()))
    };
    match cli.benchmark {
        Benchmark::Faults(faults) => {
            let joiner = joiner()?;
            faults.run(ControlPlane::start_without_permit(), &joiner);
        }
        Benchmark::Judge(judge) => judge.run()?,
        Benchmark::Hold(hold) => hold.run(&joiner()?),
        Benchmark::Growth(growth) => growth.run(&joiner()?)?,
        Benchmark::Churn(churn) => churn.run(&joiner()?),
        Benchmark::Bill(bill) => bill.run(&joiner()?)?,
        Benchmark::Scale(scale) => scale.run(),
        Benchmark::Consolidation(consolidation) => consolidation.run(),
        Benchmark::Interruptions(interruptions) => interruptions.run(),
        Benchmark::Webhook(webhook) => webhook.run()?,
        Benchmark::LargeLog(large_log) => large_log.run()?,
        Benchmark::AgentLogs(logs) => logs.run(&agent()?)?,
        Benchmark::AgentNode(node) => node.run(&agent()?)?,
        Benchmark::AgentCluster(cluster) => cluster.run(&agent()?)?,
    }
    Ok(())
}
