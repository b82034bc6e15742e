//! Creates and deletes workloads and nodes under ever new names, to see whether the controller's
//! memory grows.

use std::collections::VecDeque;
use std::path::Path;
use std::time::{Duration, Instant};

use fastrand::Rng;
use joiner_testbed::objects::{
    apart, daemon_set, deployment, list_of, node_class, pod_budget, pool, spread,
};
use joiner_testbed::{Cluster, ControlPlane, Usage, percentile};
use serde_json::{Value, json};

const PACE: Duration = Duration::from_secs(10);
const TURNS_A_MINUTE: u32 = 6;
const APPS: usize = 8;

/// The arguments of `joiner-bench churn`.
#[derive(clap::Args)]
pub struct Churn {
    /// How long the run lasts
    #[arg(long, default_value = "60")]
    minutes: u32,
}

impl Churn {
    pub fn run(&self, joiner: &Path) {
        let cluster = Cluster::new(ControlPlane::start_without_permit(), joiner);
        let _kubelets = joiner_bench::kubelets(&cluster);
        let mut pool = pool(4);
        pool["spec"]["disruption"] =
            json!({"consolidateAfter": "10s", "budgets": [{"nodes": "30%"}]});
        pool["spec"]["template"]["spec"]["expireAfter"] = "10m".into();
        cluster.apply(&list_of([node_class(), pool, daemon_set("logs")]));
        let controller = cluster.controller(
            &["--cloud=simulated", "--simulated-detached"],
            &[("LOG_LEVEL", "info")],
        );

        let mut random = Rng::with_seed(1);
        let mut apps = VecDeque::new();
        let start = Instant::now();
        let mut resident = Vec::new();
        println!("minute    MiB  CPU s  nodes  launched  pods started");
        for turn in 1..=self.minutes * TURNS_A_MINUTE {
            let app = format!("app-{turn}");
            cluster.apply(&list_of([
                random_deployment(&app, &mut random),
                pod_budget(&app, 2),
            ]));
            apps.push_back(app);
            if apps.len() > APPS
                && let Some(old) = apps.pop_front()
            {
                cluster.kubectl(&[
                    "delete",
                    "deployment,poddisruptionbudget",
                    &old,
                    "--wait=false",
                ]);
            }
            std::thread::sleep((PACE * turn).saturating_sub(start.elapsed()));
            if turn % TURNS_A_MINUTE == 0 {
                let minute = turn / TURNS_A_MINUTE;
                let usage = Usage::of(&controller);
                let [nodes, launched, pods] = [
                    "cluster_state_node_count",
                    "nodeclaims_created_total",
                    "pods_startup_duration_seconds_count",
                ]
                .map(|name| controller.metric(&format!("karpenter_{name}")));
                let Usage {
                    resident_mib,
                    cpu_seconds,
                    ..
                } = usage;
                println!(
                    "{minute:>6} {resident_mib:>6.1} {cpu_seconds:>6.1} {nodes:>6} {launched:>9} \
                     {pods:>13}"
                );
                resident.push(resident_mib);
            }
        }
        let quarters = resident.chunks(resident.len().div_ceil(4).max(1));
        let medians: Vec<_> = quarters
            .map(|quarter| format!("{:.1}", percentile(quarter, 50)))
            .collect();
        println!(
            "median MiB in each quarter of the run: {}",
            medians.join(", ")
        );
    }
}

/// Builds a Deployment of a random size, which may spread over zones or have an anti-affinity to
/// itself.
fn random_deployment(app: &str, random: &mut Rng) -> Value {
    let cpu = format!("{}m", random.u32(100..900));
    let memory = format!("{}Mi", random.u32(128..1500));
    match random.u8(..4) {
        0 => apart(deployment(app, random.usize(2..5), &cpu, &memory)),
        1 => spread(deployment(app, random.usize(3..20), &cpu, &memory)),
        _ => deployment(app, random.usize(3..20), &cpu, &memory),
    }
}
