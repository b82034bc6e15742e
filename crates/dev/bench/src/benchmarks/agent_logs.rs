//! Measures a build of the agent between a log tree and the strict CloudWatch. Linux only.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use clap::ValueEnum;
use joiner_testbed::cloudwatch::CloudWatch;
use joiner_testbed::{Process, aws_variables, until};
use tempfile::TempDir;

const TICK: Duration = Duration::from_millis(100);

/// The arguments of `joiner-bench agent-logs`.
#[derive(clap::Args)]
pub struct AgentLogs {
    #[arg(default_values = ["backlog", "steady", "outage", "idle"])]
    scenarios: Vec<Scenario>,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Scenario {
    /// 1,000,000 lines of 20 containers, written beforehand.
    Backlog,
    /// 10,000 lines a second for 20 s. Each file is rotated every second, and five are kept.
    Steady,
    /// The same, with every call refused until the writing ends.
    Outage,
    /// Measures the idle cost for 60 s, with 250 containers that have each written one line.
    Idle,
}

struct Bench {
    root: TempDir,
    logs: Vec<PathBuf>,
    cloudwatch: CloudWatch,
    written: usize,
    arrived: usize,
}

impl Bench {
    fn new(containers: usize) -> anyhow::Result<Self> {
        let root = TempDir::new()?;
        let mut logs = Vec::new();
        let links = root.path().join("var/log/containers");
        fs::create_dir_all(&links)?;
        for number in 0..containers {
            let folder = root
                .path()
                .join(format!("var/log/pods/shop_web-{number}_{number:036}/app"));
            fs::create_dir_all(&folder)?;
            let log = logs.push_mut(folder.join("0.log"));
            std::os::unix::fs::symlink(
                log,
                links.join(format!("web-{number}_shop_app-{number:064}.log")),
            )?;
        }
        Ok(Self {
            root,
            logs,
            cloudwatch: CloudWatch::start(),
            written: 0,
            arrived: 0,
        })
    }

    /// Half of the lines are JSON. They are about 200 bytes long.
    fn write(&mut self, lines_each: usize) -> anyhow::Result<()> {
        let words = "the basket was priced, reserved and handed to the warehouse without any need \
                     to ask the customer again";
        for log in &self.logs {
            let time = format!("{:.9}", jiff::Timestamp::now());
            let mut text = Vec::new();
            for order in self.written..self.written + lines_each {
                if order % 2 == 0 {
                    writeln!(
                        text,
                        r#"{time} stdout F {{"level":"info","order":{order},"msg":"{words}","path":"/v2/checkout","ms":41}}"#
                    )?;
                } else {
                    writeln!(
                        text,
                        r#"{time} stdout F INFO [pool-3] order {order}: {words} "POST /v2/checkout HTTP/1.1" 201"#
                    )?;
                }
            }
            File::options()
                .create(true)
                .append(true)
                .open(log)?
                .write_all(&text)?;
            self.written += lines_each;
        }
        Ok(())
    }

    fn write_live(&mut self) -> anyhow::Result<()> {
        let started = Instant::now();
        for tick in 1..=200 {
            self.write(50)?;
            if tick % 10 == 0 {
                self.rotate(tick / 10)?;
            }
            sleep((TICK * tick).saturating_sub(started.elapsed()));
        }
        Ok(())
    }

    /// Rotates every log, and deletes its oldest file as the kubelet does.
    fn rotate(&self, second: u32) -> anyhow::Result<()> {
        for log in &self.logs {
            let name = |second: u32| log.with_added_extension(format!("20260101-{second:06}"));
            fs::rename(log, name(second))?;
            if second > 4 {
                fs::remove_file(name(second - 4))?;
            }
        }
        Ok(())
    }

    /// Counts what arrives and throws it away.
    fn await_all(&mut self) {
        until("every line", || {
            let mut service = self.cloudwatch.service();
            let streams = service
                .groups
                .values_mut()
                .flat_map(|group| group.streams.values_mut());
            self.arrived += streams
                .map(|events| std::mem::take(events).len())
                .sum::<usize>();
            self.arrived >= self.written
        });
    }
}

/// Sums the CPU time of the threads that are alive. The agent's two threads always are.
fn cpu_seconds(agent: &Process) -> anyhow::Result<f64> {
    let mut nanoseconds = 0.0;
    for thread in fs::read_dir(format!("/proc/{}/task", agent.id()))? {
        let statistics = fs::read_to_string(thread?.path().join("schedstat"))?;
        nanoseconds += statistics
            .split(' ')
            .next()
            .unwrap_or_default()
            .parse::<f64>()?;
    }
    Ok(nanoseconds / 1e9)
}

fn peak_mib(agent: &Process) -> anyhow::Result<f64> {
    let status = fs::read_to_string(format!("/proc/{}/status", agent.id()))?;
    let kib = status
        .split_whitespace()
        .skip_while(|word| *word != "VmHWM:")
        .nth(1)
        .unwrap_or_default();
    Ok(kib.parse::<f64>()? / 1024.0)
}

fn measure(agent: &Path, scenario: Scenario) -> anyhow::Result<()> {
    let mut bench = Bench::new(if scenario == Scenario::Idle { 250 } else { 20 })?;
    bench.write(if scenario == Scenario::Backlog {
        50_000
    } else {
        1
    })?;
    if scenario == Scenario::Outage {
        bench
            .cloudwatch
            .service()
            .fail(|_, _| Some("ServiceUnavailable"));
    }
    let mut command = Command::new(agent);
    command
        .args([
            "run",
            "--cluster-name",
            "bench",
            "--node-name",
            "node",
            "--host-root",
        ])
        .arg(bench.root.path());
    command
        .arg("--state-dir")
        .arg(bench.root.path().join("state"))
        .envs(aws_variables(&bench.cloudwatch.endpoint()));
    let agent = Process::spawn(
        command
            .env_remove("KUBECONFIG")
            .env_remove("KUBERNETES_SERVICE_HOST"),
        &bench.root.path().join("log"),
    );
    if matches!(scenario, Scenario::Steady | Scenario::Outage) {
        bench.write_live()?;
        bench.cloudwatch.service().recover();
    }
    bench.await_all();
    let cpu = cpu_seconds(&agent)?;
    let figure = if scenario == Scenario::Idle {
        sleep(Duration::from_secs(60));
        format!(
            "{:.2}% of a core",
            (cpu_seconds(&agent)? - cpu) / 60.0 * 100.0
        )
    } else {
        format!(
            "{:.0} lines for each CPU-second",
            bench.written as f64 / cpu
        )
    };
    let repeated = bench.arrived - bench.written;
    let refused = bench.cloudwatch.service().violations.len();
    let lines = bench.written;
    let name = match scenario {
        Scenario::Backlog => "Backlog",
        Scenario::Steady => "Steady",
        Scenario::Outage => "Outage",
        Scenario::Idle => "Idle",
    };
    let peak = peak_mib(&agent)?;
    println!(
        "{name}: {figure}, {peak:.1} MiB at most; {lines} lines, {repeated} repeated, {refused} \
         invalid calls"
    );
    Ok(())
}

impl AgentLogs {
    pub fn run(self, agent: &Path) -> anyhow::Result<()> {
        self.scenarios
            .iter()
            .try_for_each(|scenario| measure(agent, *scenario))
    }
}
