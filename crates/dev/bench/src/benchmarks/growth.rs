//! Measures how a cluster grows from nothing, on the real control plane, and how the work of `plan`
//! and `simulate` grows with their input.

mod ratios;
mod shapes;

use std::path::Path;
use std::time::{Duration, Instant};

use joiner_testbed::objects::{deployment, list_of, node_class, pool};
use joiner_testbed::{Cluster, ControlPlane, Usage, eventually_within};
use serde_json::json;

const PODS_ON_A_NODE: usize = 10;
const DEPLOYMENTS: usize = 10;
const LIMIT: Duration = Duration::from_mins(60);
/// Polling more often would take the API server's time.
const POLL: Duration = Duration::from_secs(1);

/// The arguments of `joiner-bench growth`.
#[derive(clap::Args)]
pub struct Growth {
    /// The number of nodes. Each gets ten pods
    #[arg(long, default_value = "500")]
    nodes: usize,
    #[command(subcommand)]
    part: Option<Part>,
}

#[derive(clap::Subcommand)]
enum Part {
    /// CPU time and memory of plan and simulate on inputs of two sizes, without a control plane
    Shapes(ratios::Ratios),
}

impl Growth {
    pub fn run(&self, joiner: &Path) -> anyhow::Result<()> {
        match &self.part {
            Some(Part::Shapes(ratios)) => ratios.run(joiner)?,
            None => self.grow_a_cluster(joiner),
        }
        Ok(())
    }

    fn grow_a_cluster(&self, joiner: &Path) {
        let cluster = Cluster::new(ControlPlane::start_without_permit(), joiner);
        let _kubelets = joiner_bench::kubelets(&cluster);
        let mut class = node_class();
        class["spec"]["kubelet"] = json!({"maxPods": PODS_ON_A_NODE});
        let workloads = (0..DEPLOYMENTS)
            .map(|app| deployment(&format!("app-{app}"), self.nodes, "150m", "200Mi"));
        cluster.apply(&list_of([class, pool(2)].into_iter().chain(workloads)));
        let pods = self.nodes * DEPLOYMENTS;
        wait_for(&cluster, "replicas", pods);

        // No other client uses a ServiceAccount, so the server counts this one's requests apart.
        let account = cluster.account(
            "joiner",
            json!([{"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]}]),
        );
        let variables = [
            ("LOG_LEVEL", "info"),
            ("KUBECONFIG", account.to_str().expect("a UTF-8 path")),
        ];
        let start = Instant::now();
        let controller =
            cluster.controller(&["--cloud=simulated", "--simulated-detached"], &variables);
        wait_for(&cluster, "readyReplicas", pods);
        let seconds = start.elapsed().as_secs_f64();
        let usage = Usage::of(&controller);

        let nodes = controller.metric("karpenter_nodeclaims_created_total");
        println!("{pods} pods are Ready on {nodes} nodes after {seconds:.0} s");
        println!(
            "{} API requests, {} of them bindings",
            joiner_bench::dispatched_requests(&cluster, "service-accounts"),
            controller.metric("joiner_pods_bound_total")
        );
        println!(
            "{:.1} s of CPU, and {:.0} MiB at the peak",
            usage.cpu_seconds, usage.peak_mib
        );
    }
}

/// Waits until a field of the Deployments' status adds up to `total`.
fn wait_for(cluster: &Cluster, field: &str, total: usize) {
    eventually_within(LIMIT, field, || {
        std::thread::sleep(POLL);
        let all = cluster.list("/apis/apps/v1/deployments");
        (all.iter()
            .filter_map(|one| one["status"][field].as_u64())
            .sum::<u64>()
            == total as u64)
            .then_some(())
    });
}
