//! Measures the controller's memory, idle CPU and latency in a very large cluster, which a stand-in
//! for the API server holds.

mod fleet;
mod server;

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use joiner_testbed::{Controller, Usage, aws_variables, eventually_within, percentile};
use serde_json::json;

use server::ApiServer;

const LIMIT: Duration = Duration::from_mins(20);
/// How often a kubelet reports a status that has not changed.
const NODE_REPORT: Duration = Duration::from_mins(5);
/// The controller counts as idle after this long without a write. It is longer than the time
/// between two of its passes over every node.
const QUIET: Duration = Duration::from_secs(25);
const BATCH_WINDOW: Duration = Duration::from_secs(1);

/// The arguments of `joiner-bench hold`.
#[derive(clap::Args)]
pub struct Hold {
    /// The number of nodes. Each has 30 pods
    #[arg(long, default_value = "5000", value_parser = clap::value_parser!(u32).range(1..))]
    nodes: u32,
    /// How long the idle CPU is measured
    #[arg(long, default_value = "120")]
    idle_seconds: u64,
    /// How many new pods are timed
    #[arg(long, default_value = "30")]
    samples: usize,
}

impl Hold {
    pub fn run(&self, joiner: &Path) {
        let (store, cloud) = fleet::build(self.nodes as usize);
        println!("{} nodes and {} pods", self.nodes, store.pods.count());
        let server = ApiServer::new(store);
        let folder = tempfile::tempdir().expect("a temporary folder");
        let runtime = tokio::runtime::Runtime::new().expect("a runtime");
        let listener = runtime
            .block_on(tokio::net::TcpListener::bind("127.0.0.1:0"))
            .expect("a free port");
        let url = format!("http://{}", listener.local_addr().expect("an address"));
        runtime.spawn(server.clone().serve(listener));
        std::fs::write(folder.path().join("cloud.json"), cloud.save())
            .expect("the instances are written");

        let start = Instant::now();
        let controller = start_controller(joiner, folder.path(), &url);
        let report = |what: &str| {
            let Usage {
                cpu_seconds,
                resident_mib,
                peak_mib,
            } = Usage::of(&controller);
            let seconds = start.elapsed().as_secs_f64();
            println!(
                "{what}: at {seconds:.0} s, {cpu_seconds:.1} s of CPU, {resident_mib:.0} MiB, \
                 peak {peak_mib:.0} MiB"
            );
        };
        eventually_within(LIMIT, "the first lists", || {
            controller.probe("/readyz").filter(|answer| answer.0 == 200)
        });
        report("listed");
        let writes = wait_for_quiet(&server);
        report(&format!("taken over with {writes} writes"));
        self.idle(&server, &controller);
        self.time_new_pods(&server);
        report("after the new pods");
        let before = Usage::of(&controller);
        let asked = Instant::now();
        let text = controller.metrics();
        let took = asked.elapsed();
        let cpu = Usage::of(&controller).cpu_seconds - before.cpu_seconds;
        println!(
            "a scrape: {} lines in {took:.2?}, {cpu:.2} s of CPU",
            text.lines().count()
        );
        report("after the scrape");
        for line in controller
            .log_lines()
            .iter()
            .filter(|line| line["level"] != "INFO")
        {
            println!("the controller said: {}", line["message"]);
        }
    }

    /// Measures the CPU that the controller uses while nothing happens but the kubelets' status
    /// reports.
    fn idle(&self, server: &ApiServer, controller: &Controller) {
        let before = Usage::of(controller);
        let start = Instant::now();
        let pace = NODE_REPORT / self.nodes;
        for turn in (0..).take_while(|_| start.elapsed().as_secs() < self.idle_seconds) {
            std::thread::sleep((pace * turn).saturating_sub(start.elapsed()));
            let mut store = server.lock();
            let mut node = store
                .get("nodes", &fleet::node_name((turn % self.nodes) as usize))
                .expect("a node");
            node["status"]["conditions"][0]["lastHeartbeatTime"] =
                json!(joiner_model::Timestamp::now());
            store.put("nodes", node);
        }
        let share = (Usage::of(controller).cpu_seconds - before.cpu_seconds)
            / start.elapsed().as_secs_f64();
        println!(
            "idle for {} s: {:.2}% of a core",
            self.idle_seconds,
            share * 100.0
        );
    }

    fn time_new_pods(&self, server: &ApiServer) {
        let time = |number| {
            std::thread::sleep(BATCH_WINDOW);
            server.lock().put("pods", fleet::unschedulable(number));
            let shown = Instant::now();
            let claimed = eventually_within(LIMIT, "a NodeClaim", || {
                server.lock().claimed.get(number).copied()
            });
            (claimed - shown).saturating_sub(BATCH_WINDOW).as_secs_f64() * 1000.0
        };
        let delays: Vec<_> = (0..self.samples).map(time).collect();
        let [median, most_of, longest] = [50, 90, 100].map(|percent| percentile(&delays, percent));
        println!(
            "from the batch window's end to a NodeClaim: median {median:.0} ms, p90 {most_of:.0} \
             ms, most {longest:.0} ms"
        );
    }
}

fn start_controller(joiner: &Path, folder: &Path, url: &str) -> Controller {
    let kubeconfig = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "trial",
        "clusters": [{"name": "trial", "cluster": {"server": url}}],
        "users": [{"name": "trial", "user": {}}],
        "contexts": [{"name": "trial", "context": {"cluster": "trial", "user": "trial"}}],
    });
    std::fs::write(folder.join("kubeconfig"), kubeconfig.to_string())
        .expect("the kubeconfig is written");
    let mut command = Command::new(joiner);
    command
        .current_dir(folder)
        .env_clear()
        .envs(aws_variables("http://127.0.0.1:9"));
    command.args([
        "controller",
        "--kubeconfig=kubeconfig",
        "--bind-address=127.0.0.1",
    ]);
    command.args(["--metrics-port=0", "--health-probe-port=0"]);
    command.args([
        "--cloud=simulated",
        "--simulated-detached",
        "--simulated-state=cloud.json",
    ]);
    Controller::start(&mut command, &folder.join("joiner.log"))
}

/// Waits until the controller stops writing, and returns how many writes there were.
fn wait_for_quiet(server: &ApiServer) -> usize {
    let mut last = (0, Instant::now());
    eventually_within(LIMIT, "the writes to end", || {
        let writes = server.lock().writes;
        if writes != last.0 {
            last = (writes, Instant::now());
        }
        (last.1.elapsed() > QUIET).then_some(writes)
    })
}
