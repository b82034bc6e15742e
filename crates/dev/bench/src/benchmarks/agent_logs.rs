//! Measures a build of the agent between a log tree and a CloudWatch that speaks TLS. Linux only.

mod sink;
mod tree;

use std::fs;
use std::path::Path;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use clap::ValueEnum;
use clap::builder::RangedU64ValueParser;
use joiner_testbed::{Process, Usage, aws_variables, until};

use self::sink::Sink;
use self::tree::LogTree;

const LINES: usize = 1_000_000;
const LIVE_TIME: Duration = Duration::from_secs(20);
const LINES_A_WRITE: usize = 50;
const IDLE_TIME: Duration = Duration::from_secs(30);
const ROUTE: &str = r#"{"joiner": {"logs": {"routes": [{
    "name": "shop",
    "match": {"namespaces": ["shop"]},
    "steps": [
        {"exclude": {"field": "log", "matches": "GET /(healthz|readyz)"}},
        {"parse": {"keep_field": false, "trim": true}},
        {"add_kubernetes": {"labels": true}},
        {"remove": ["_p", "kubernetes.docker_id", "kubernetes.pod_id"]},
        {"rename": {"from": "msg", "to": "message"}}
    ],
    "log_group_name": "/eks/{cluster_name}/{namespace}",
    "log_stream_name": ["{record.kubernetes.pod_name}/{container}", "{file_name}"]
}]}}}"#;

/// The arguments of `joiner-bench agent-logs`.
#[derive(clap::Args)]
pub struct AgentLogs {
    #[arg(default_values = ["backlog", "route", "gzip", "steady", "outage", "idle"])]
    scenarios: Vec<Scenario>,
    /// Each scenario runs once for each of these numbers of containers.
    #[arg(
        long,
        value_delimiter = ',',
        default_values = ["100", "1000", "5000"],
        value_parser = RangedU64ValueParser::<usize>::new().range(1..=LINES as u64)
    )]
    containers: Vec<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Scenario {
    /// 1,000,000 lines, written beforehand. Half are in rotated files.
    Backlog,
    /// The same, on a route that filters, merges JSON, drops fields and names its streams.
    Route,
    /// 1,000,000 lines, written beforehand, in one gzipped file for each container.
    Gzip,
    /// 1,000,000 lines in 20 s. Each file is rotated every 4 s, and five are kept.
    Steady,
    /// The same, with a rotation every 2 s and every call refused until the writing ends.
    Outage,
    /// The cost of 30 s in which nothing is written.
    Idle,
}

/// Writes to the containers in turns, and rotates them in turns.
fn write_live(tree: &mut LogTree, containers: usize, rotations_each: usize) -> anyhow::Result<()> {
    let started = Instant::now();
    let writes = LINES / LINES_A_WRITE;
    let mut rotations = 0;
    for write in 1..=writes {
        tree.write(write % containers, LINES_A_WRITE)?;
        while rotations < write * containers * rotations_each / writes {
            tree.rotate(rotations % containers)?;
            rotations += 1;
        }
        sleep((LIVE_TIME * write as u32 / writes as u32).saturating_sub(started.elapsed()));
    }
    Ok(())
}

fn start_agent(agent: &Path, root: &Path, sink: &Sink, config: &str) -> anyhow::Result<Process> {
    fs::write(root.join("ca.pem"), &sink.certificate)?;
    fs::write(root.join("config.json"), config)?;
    let mut command = Command::new(agent);
    command
        .args(["run", "--cluster-name", "bench", "--node-name", "node"])
        .arg("--host-root")
        .arg(root)
        .arg("--config")
        .arg(root.join("config.json"))
        .arg("--state-dir")
        .arg(root.join("state"))
        .envs(aws_variables(&sink.endpoint))
        .env("AWS_CA_BUNDLE", root.join("ca.pem"))
        .env_remove("KUBECONFIG")
        .env_remove("KUBERNETES_SERVICE_HOST");
    Ok(Process::spawn(&mut command, &root.join("log")))
}

/// Returns how much of the program's files is resident. That varies by some MiB with the size of
/// the page cache's folios, whatever the agent does.
fn mapped_mib(agent: &Process) -> anyhow::Result<f64> {
    let status = fs::read_to_string(format!("/proc/{}/status", agent.id()))?;
    let mut words = status.split_whitespace();
    words.find(|word| *word == "RssFile:");
    Ok(words.next().unwrap_or_default().parse::<f64>()? / 1024.0)
}

fn measure(agent: &Path, scenario: Scenario, containers: usize) -> anyhow::Result<()> {
    let mut tree = LogTree::new(containers)?;
    let lines_each = LINES / containers;
    match scenario {
        Scenario::Backlog | Scenario::Route => (0..containers).try_for_each(|container| {
            tree.write(container, lines_each / 2)?;
            tree.rotate(container)?;
            tree.write(container, lines_each / 2)
        })?,
        Scenario::Gzip => tree.write_gzipped(lines_each)?,
        _ => (0..containers).try_for_each(|container| tree.write(container, 1))?,
    }
    let sink = Sink::start()?;
    sink.tally().outage = scenario == Scenario::Outage;
    let config = if scenario == Scenario::Route {
        ROUTE
    } else {
        "{}"
    };
    let agent = start_agent(agent, tree.root(), &sink, config)?;
    let await_all = |lines| until("every line", || sink.tally().events >= lines);
    match scenario {
        Scenario::Steady => {
            await_all(tree.written);
            write_live(&mut tree, containers, 5)?;
        }
        Scenario::Outage => write_live(&mut tree, containers, 10)?,
        _ => {}
    }
    sink.tally().outage = false;
    let lines = tree.written;
    await_all(lines);
    let cpu = Usage::of(&agent).cpu_seconds;
    let figure = if scenario == Scenario::Idle {
        sleep(IDLE_TIME);
        let share = (Usage::of(&agent).cpu_seconds - cpu) / IDLE_TIME.as_secs_f64();
        format!("{:.2}% of a core", share * 100.0)
    } else {
        format!("{:.0} lines for each CPU-second", lines as f64 / cpu)
    };
    let repeated = sink.tally().events - lines;
    let peak = Usage::of(&agent).peak_mib;
    let mapped = mapped_mib(&agent)?;
    println!(
        "{scenario:?}, {containers} containers: {figure}, {peak:.1} MiB at most, \
         {mapped:.1} of it program files; {lines} lines in {cpu:.2} CPU-seconds, {repeated} repeated"
    );
    Ok(())
}

impl AgentLogs {
    pub fn run(self, agent: &Path) -> anyhow::Result<()> {
        for scenario in self.scenarios {
            for containers in &self.containers {
                measure(agent, scenario, *containers)?;
            }
        }
        Ok(())
    }
}
