//! Benchmarks of consolidation, on seeded services and the whole built-in catalogue.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use joiner_model::{NodePool, ObjectKey, Operator, Requirement, Snapshot};
use joiner_scenarios::*;
use joiner_sim_memory::START;

const MILLICORES: [i64; 8] = [50, 100, 100, 250, 250, 500, 1000, 2000];
const MEBIBYTES_PER_CORE: [i64; 5] = [1024, 2048, 2048, 4096, 8192];
const PODS_PER_NODE: usize = 30;
/// For each timed pass, how full the nodes are and the minimum saving for each evicted pod. No move
/// saves the last amount, so that pass uses up all the work that it is allowed.
const PASSES: [(f64, f64); 3] = [(0.5, 0.0005), (0.95, 0.0005), (0.5, 100.0)];

/// The subcommands of `joiner-bench consolidation`.
#[derive(clap::Subcommand)]
pub enum Consolidation {
    /// Remove a random half of a packed cluster's pods, and compare the cost at which it settles
    /// with a fresh plan's
    Halve { pods: usize, seed: u64 },
    /// Time one consolidation pass over nodes with 30 pods each
    Pass { nodes: usize, seed: u64 },
}

impl Consolidation {
    pub fn run(&self) {
        match *self {
            Self::Halve { pods, seed } => {
                for most_cores in [None, Some(16)] {
                    halve(pods, seed, most_cores);
                }
            }
            Self::Pass { nodes, seed } => {
                for (fill, min_saving) in PASSES {
                    pass(nodes, seed, fill, min_saving);
                }
            }
        }
    }
}

/// Creates a NodePool of the c, m and r categories with the default budget, and two DaemonSets.
fn cluster(seed: u64, most_cores: Option<u32>) -> Sim {
    let catalog =
        joiner_catalog::built_in(joiner_catalog::DEFAULT_REGION).expect("the default region");
    let mut sim = Sim::at(START, Arc::new(catalog), seed);
    sim.log.brief = true;
    sim.apply(node_class("default"));
    let cap = most_cores.map(|cores| {
        Requirement::new(
            "karpenter.k8s.aws/instance-cpu",
            Operator::Lte,
            [cores.to_string()],
        )
    });
    let general = pool("default")
        .require("karpenter.k8s.aws/instance-category", &["c", "m", "r"])
        .require(keys::ARCH, &["amd64"]);
    sim.apply(
        general
            .require(keys::ZONE, &ZONES)
            .with(|pool| pool.template.requirements.extend(cap)),
    );
    sim.apply(
        daemon_set("network")
            .cpu("50m")
            .memory("64Mi")
            .tolerate_all(),
    );
    sim.apply(
        daemon_set("proxy")
            .cpu("100m")
            .memory("128Mi")
            .tolerate_all(),
    );
    sim
}

fn service(number: usize, replicas: usize, millicores: i64, mebibytes: i64) -> WorkloadBuilder {
    deployment(&format!("service-{number}"), replicas as u32)
        .cpu(&format!("{millicores}m"))
        .memory(&format!("{mebibytes}Mi"))
}

fn halve(pods: usize, seed: u64, most_cores: Option<u32>) {
    let mut sim = cluster(seed, most_cores);
    let mut rng = Rng::with_seed(seed);
    let mut left = pods;
    while left > 0 {
        let replicas = ((rng.f64() * 3.8).exp() as usize).min(left);
        let millicores = MILLICORES[rng.usize(..MILLICORES.len())];
        sim.apply(service(
            left,
            replicas,
            millicores,
            millicores * MEBIBYTES_PER_CORE[rng.usize(..MEBIBYTES_PER_CORE.len())] / 1000,
        ));
        left -= replicas;
    }
    sim.settle();
    let cost = sim.hourly_cost();
    let nodes = sim.node_names().len();
    let evictions = sim.log.evictions;
    let start = sim.now();
    let mut keys: Vec<_> = sim
        .cluster()
        .pods()
        .filter(|pod| pod.is_movable())
        .map(|pod| ObjectKey::pod(pod))
        .collect();
    rng.shuffle(&mut keys);
    keys[..pods / 2].iter().for_each(|key| sim.scale_away(key));
    sim.settle();
    let index = sim.engine().expect("the controller runs").index();
    let pending = sim
        .cluster()
        .pods()
        .filter(|pod| pod.is_movable())
        .cloned()
        .collect();
    let fresh = joiner_planner::plan(&Snapshot {
        state_nodes: Vec::new(),
        ..index.snapshot_for(pending)
    })
    .hourly_cost();
    let took = sim
        .log
        .decisions
        .last()
        .map_or(0, |(time, _)| time.duration_since(start).as_mins());
    println!(
        "{}: {nodes} nodes at {cost:.2} USD an hour became {} at {:.2}, {:.3} times a fresh plan, \
         with {} evictions in {took} minutes",
        most_cores.map_or("any size".to_owned(), |cores| format!(
            "up to {cores} cores"
        )),
        sim.node_names().len(),
        sim.hourly_cost(),
        sim.hourly_cost() / fresh,
        sim.log.evictions - evictions,
    );
}

/// Times a pass over nodes of 16 cores, whose pods take about `fill` of the CPU. One service in
/// five spreads over zones.
fn pass(nodes: usize, seed: u64, fill: f64, min_saving: f64) {
    let mut sim = cluster(seed, None);
    let mut rng = Rng::with_seed(seed);
    let own = sim
        .cluster()
        .pool("default")
        .expect("the cluster has its pool");
    sim.apply(
        PoolBuilder(NodePool::clone(own))
            .with(|pool| pool.settings.disruption.min_saving_per_pod = min_saving),
    );
    sim.config.dry_run = true;
    let names: Vec<_> = (0..nodes)
        .map(|number| sim.add_node("default", "c6a.4xlarge", ZONES[number % ZONES.len()]))
        .collect();
    let homes: Vec<_> = names
        .iter()
        .map(String::as_str)
        .cycle()
        .take(nodes * PODS_PER_NODE)
        .collect();
    for (number, homes) in homes.chunks(12).enumerate() {
        let millicores = (fill * 15_700.0 / PODS_PER_NODE as f64 * (0.9 + rng.f64() * 0.2)) as i64;
        let pods = service(number, homes.len(), millicores, millicores * 3 / 2);
        sim.place(
            if number % 5 == 0 {
                pods.spread(keys::ZONE)
            } else {
                pods
            },
            homes,
        );
    }
    let time = Rc::new(Cell::new(None::<Duration>));
    let recorded = time.clone();
    sim.run_jobs_with(move |job| {
        let start = Instant::now();
        let is_pass = job.name() == "disruption";
        let result = job.run();
        if is_pass && recorded.get().is_none() {
            recorded.set(Some(start.elapsed()));
        }
        result
    });
    sim.expect(mins(10), |_| time.get().is_some());
    sim.run_for(secs(1));
    let removed: usize = sim
        .log
        .decided("underutilized")
        .iter()
        .map(|made| made.removed.len())
        .sum();
    let pods = homes.len();
    let percent = fill * 100.0;
    let took = time.get().unwrap_or_default();
    println!(
        "{nodes} nodes, {pods} pods, {percent:.0}% full, minimum saving {min_saving}: a pass took \
         {took:.2?} and removes {removed} nodes"
    );
}
