//! Measures a build of the agent on a made-up node, between its pods and the strict CloudWatch and
//! X-Ray. Linux only.

mod machine;
mod pod;

use std::collections::VecDeque;
use std::net::TcpStream;
use std::path::Path;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use clap::Subcommand;
use joiner_testbed::cloudwatch::CloudWatch;
use joiner_testbed::xray::XRay;
use joiner_testbed::{Process, Usage, aws_variables, free_port, http_get, otlp_samples, until};
use prost::Message;
use serde_json::json;

use self::machine::Machine;
use self::pod::{Connection, Pod};

const PODS: usize = 110;
const TICK: Duration = Duration::from_millis(100);
const TICKS_IN_A_MINUTE: usize = 600;
const LINES_IN_A_TICK: usize = 100;
/// SDKs export spans every five seconds. 110 pods with 24 each make 528 a second.
const TICKS_BETWEEN_EXPORTS: usize = 50;
/// The default batch of the OpenTelemetry SDKs.
const SPANS_IN_A_REQUEST: u64 = 512;

/// The arguments of `joiner-bench agent-node`.
#[derive(clap::Args)]
pub struct AgentNode {
    #[command(subcommand)]
    scenario: Scenario,
}

#[derive(Subcommand)]
enum Scenario {
    /// Sends spans over OTLP/HTTP to the Application Signals port, as fast as they are accepted.
    Spans {
        #[arg(long, default_value_t = 500_000)]
        count: u64,
    },
    /// Logs, enhanced Container Insights and traces of 110 pods: 1,000 lines and 500 spans a
    /// second.
    Steady {
        #[arg(long, default_value_t = 3)]
        minutes: usize,
    },
    /// The same, while a pod is replaced every two seconds.
    Soak {
        #[arg(long, default_value_t = 60)]
        minutes: usize,
    },
}

struct Bench {
    agent: Process,
    machine: Machine,
    cloudwatch: CloudWatch,
    xray: XRay,
    otlp: u16,
    health: u16,
}

impl Bench {
    fn start(agent: &Path, parts: &str, machine: Machine) -> anyhow::Result<Self> {
        let cloudwatch = CloudWatch::start();
        let xray = XRay::start();
        let otlp = free_port();
        let health = free_port();
        // Reading every call would make the stand-in the slower of the two.
        xray.service().read_one_in = Some(50);
        let any = json!({"grpc_endpoint": ":0", "http_endpoint": ":0"});
        let daemon = json!({"bind_address": ":0", "tcp_proxy": {"bind_address": ":0"}});
        let insights = json!({"enhanced_container_insights": true});
        let config = json!({
            "logs": {"metrics_collected": {"kubernetes": insights, "application_signals": {}}},
            "traces": {
                "traces_collected": {"application_signals": {}, "otlp": any, "xray": daemon},
            },
            "joiner": {
                "traces": {
                    "application_signals": {
                        "grpc_endpoint": ":0",
                        "http_endpoint": format!(":{otlp}"),
                    },
                },
            },
        });
        machine.write("config.json", config.to_string())?;
        let mut command = Command::new(agent);
        command.args([
            "run",
            "--only",
            parts,
            "--cluster-name",
            "bench",
            "--node-name",
            "ip-10-0-1-17.ec2.internal",
        ]);
        command.args([
            "--instance-id",
            "i-0123456789abcdef0",
            "--zone",
            "us-east-1a",
            "--bind",
            "127.0.0.1",
        ]);
        command.args([
            "--kubelet-url",
            &machine.endpoint(),
            "--cluster-agent-url",
            &machine.endpoint(),
        ]);
        command
            .args(["--listen", &format!("127.0.0.1:{health}"), "--host-root"])
            .arg(machine.path(""));
        command
            .arg("--config")
            .arg(machine.path("config.json"))
            .arg("--state-dir")
            .arg(machine.path("state"));
        command
            .envs(aws_variables(&cloudwatch.endpoint()))
            .env("AWS_ENDPOINT_URL_XRAY", xray.endpoint());
        command
            .env_remove("KUBECONFIG")
            .env_remove("KUBERNETES_SERVICE_HOST");
        let mut agent = Process::spawn(&mut command, &machine.path("agent.log"));
        until("the agent to listen", || {
            assert!(agent.exit_status().is_none(), "{}", agent.log());
            TcpStream::connect(("127.0.0.1", otlp)).is_ok()
        });
        eprintln!("the agent's process is {}", agent.id());
        Ok(Self {
            agent,
            machine,
            cloudwatch,
            xray,
            otlp,
            health,
        })
    }

    fn sent_segments(&self) -> u64 {
        let (_, page) = http_get(self.health, "/metrics").unwrap_or_default();
        let count = page
            .lines()
            .find_map(|line| line.strip_prefix("joiner_agent_traces_sent_segments_total "));
        count.and_then(|count| count.parse().ok()).unwrap_or(0)
    }

    /// Throws away what has arrived, and returns how many of its events were lines, and how many
    /// metrics.
    fn collect(&self) -> [usize; 2] {
        let mut service = self.cloudwatch.service();
        let mut counts = [0; 2];
        service.forget_metrics();
        for (name, group) in &mut service.groups {
            let events: usize = group
                .streams
                .values_mut()
                .map(|events| std::mem::take(events).len())
                .sum();
            counts[usize::from(!name.ends_with("/application"))] += events;
        }
        counts
    }

    fn finish(&self) {
        let invalid =
            self.cloudwatch.service().violations.len() + self.xray.service().violations.len();
        println!(
            "{:.1} MiB at most; {invalid} invalid calls",
            Usage::of(&self.agent).peak_mib
        );
        self.agent
            .log()
            .lines()
            .filter(|line| !line.contains(" INFO "))
            .take(20)
            .for_each(|line| eprintln!("{line}"));
    }
}

fn spans(agent: &Path, count: u64) -> anyhow::Result<()> {
    let bench = Bench::start(agent, "traces", Machine::new()?)?;
    let spans = otlp_samples::requests("cart", SPANS_IN_A_REQUEST / 4);
    let request = otlp_samples::spans(
        &otlp_samples::resource("cart", "cart-7d9c5b6f4-x2k9p"),
        &spans,
    )
    .encode_to_vec();
    let mut connection = Connection::open(bench.otlp)?;
    let requests = count.div_ceil(SPANS_IN_A_REQUEST);
    let count = requests * SPANS_IN_A_REQUEST;
    let before = Usage::of(&bench.agent).cpu_seconds;
    (0..requests).try_for_each(|_| connection.post("/v1/traces", &request))?;
    until("every segment", || bench.sent_segments() >= count);
    let rate = count as f64 / (Usage::of(&bench.agent).cpu_seconds - before);
    let size = request.len() / spans.len();
    println!("{rate:.0} spans for each CPU-second; {count} spans of {size} bytes");
    bench.finish();
    Ok(())
}

fn node(
    agent: &Path,
    minutes: usize,
    ticks_between_replacements: Option<usize>,
) -> anyhow::Result<()> {
    let machine = Machine::new()?;
    let mut pods = (0..PODS)
        .map(|number| Pod::start(&machine, number))
        .collect::<anyhow::Result<VecDeque<_>>>()?;
    let bench = Bench::start(agent, "logs,metrics,traces", machine)?;
    let started = Instant::now();
    let mut cpu = Usage::of(&bench.agent).cpu_seconds;
    let mut spans = 0;
    let mut arrived = [0; 2];
    println!("minute  resident MiB  % of a core  open files  lines  metric records  segments");
    for tick in 1..=minutes * TICKS_IN_A_MINUTE {
        (0..LINES_IN_A_TICK)
            .try_for_each(|line| pods[(tick * LINES_IN_A_TICK + line) % PODS].log(tick))?;
        for pod in &mut pods {
            spans += pod.export(bench.otlp, tick)?;
        }
        if ticks_between_replacements.is_some_and(|ticks| tick.is_multiple_of(ticks))
            && let Some(oldest) = pods.pop_front()
        {
            pods.push_back(Pod::start(&bench.machine, oldest.number + PODS)?);
            oldest.delete(&bench.machine)?;
        }
        let new = bench.collect();
        arrived = [arrived[0] + new[0], arrived[1] + new[1]];
        if tick.is_multiple_of(TICKS_IN_A_MINUTE) {
            let usage = Usage::of(&bench.agent);
            let [lines, records] = arrived;
            let used = usage.cpu_seconds - std::mem::replace(&mut cpu, usage.cpu_seconds);
            let minute = tick / TICKS_IN_A_MINUTE;
            let resident = usage.resident_mib;
            let share = used / 60.0 * 100.0;
            let files = std::fs::read_dir(format!("/proc/{}/fd", bench.agent.id()))?.count();
            let segments = bench.sent_segments();
            println!(
                "{minute:6}  {resident:12.1}  {share:11.2}  {files:10}  {lines:5}  {records:14}  \
                 {segments:8}"
            );
        }
        sleep((TICK * tick as u32).saturating_sub(started.elapsed()));
    }
    let lines = minutes * TICKS_IN_A_MINUTE * LINES_IN_A_TICK;
    let seconds = started.elapsed().as_secs();
    until("every line and segment", || {
        arrived[0] += bench.collect()[0];
        arrived[0] >= lines && bench.sent_segments() >= spans
    });
    println!(
        "all {lines} lines and {spans} spans of {seconds} s arrived; {} lines twice",
        arrived[0] - lines
    );
    bench.finish();
    Ok(())
}

impl AgentNode {
    pub fn run(self, agent: &Path) -> anyhow::Result<()> {
        match self.scenario {
            Scenario::Spans { count } => spans(agent, count),
            Scenario::Steady { minutes } => node(agent, minutes, None),
            Scenario::Soak { minutes } => node(agent, minutes, Some(20)),
        }
    }
}
