//! Generates the NodePools, workloads and settings of a random scenario.

use fastrand::Rng;
use joiner_model::{
    CapacityType, ConsolidationPolicy, DisruptionBudget, DisruptionReason, HostPort, IntOrPercent,
};

use crate::*;

pub const FAMILIES: [&str; 3] = ["c6a", "m6a", "r6a"];
/// The name of a workload that no pool can serve.
pub const IMPOSSIBLE: &str = "impossible";
const TEAM: &str = "team";
/// No workload is below this, so each of them may get a new node.
const PRIORITY_CUTOFF: i32 = -10;

/// The objects that a random scenario has applied, and its source of randomness.
pub struct Scenario {
    /// The NodePools as they were last applied.
    pub pools: Vec<PoolBuilder>,
    pub workloads: Vec<WorkloadBuilder>,
    pub rng: Rng,
}

pub fn one_in(rng: &mut Rng, cases: u32) -> bool {
    rng.u32(..cases) == 0
}

pub fn pick<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())].clone()
}

impl Scenario {
    pub fn set_up(sim: &mut Sim) -> Self {
        let mut rng = sim.rng.fork();
        sim.configure(|settings| {
            settings.interruption.queue = if one_in(&mut rng, 5) {
                None
            } else {
                Some("queue".into())
            };
            settings.bind_pods = !one_in(&mut rng, 8);
            settings.gates.spot_to_spot_consolidation = rng.bool();
            settings.gates.node_repair = rng.bool();
        });
        let mut pools = vec![random_pool(&mut rng, "general")];
        if rng.bool() {
            pools.push(random_pool(&mut rng, TEAM).taint(TEAM).label(TEAM, "yes"));
        }
        if one_in(&mut rng, 4) {
            pools.push(random_pool(&mut rng, "preferred").with(|pool| pool.weight = 10));
        }
        pools.iter().for_each(|pool| sim.apply(pool.clone()));
        for index in 0..rng.usize(..3) {
            sim.apply(
                daemon_set(&format!("daemon{index}"))
                    .tolerate_all()
                    .cpu(pick(&mut rng, &["50m", "200m"])),
            );
        }
        if one_in(&mut rng, 8) {
            sim.configure(|settings| settings.priority_cutoff = Some(PRIORITY_CUTOFF));
            let placeholder = daemon_set("placeholder").tolerate_all().cpu("1500m");
            sim.apply(placeholder.priority(PRIORITY_CUTOFF - 1));
        }
        if one_in(&mut rng, 8) {
            sim.apply(deployment(IMPOSSIBLE, 1).cpu("1000"));
        }
        let mut scenario = Self {
            pools,
            workloads: Vec::new(),
            rng,
        };
        (0..scenario.rng.usize(1..6)).for_each(|_| scenario.add_workload(sim));
        scenario
    }

    pub fn add_workload(&mut self, sim: &mut Sim) {
        let rng = &mut self.rng;
        let name = format!("app{}", self.workloads.len());
        let is_stateful = one_in(rng, 6);
        let plain = sized(
            if is_stateful {
                stateful_set
            } else {
                deployment
            }(&name, rng.u32(1..9)),
            rng,
        );
        let mut workload = match rng.u32(..12) {
            // A StatefulSet gets no constraint. Its volumes hold each pod to a zone, which a
            // constraint could then rule out for good.
            _ if is_stateful => plain,
            0 | 1 => plain.spread(keys::ZONE),
            2 => plain.one_per(keys::HOSTNAME),
            3 => plain.spread(keys::HOSTNAME),
            4 => plain.near(&name, keys::ZONE),
            5 => plain.select(keys::ZONE, pick(rng, &ZONES)),
            6 => plain.with(|spec| {
                spec.host_ports.push(HostPort {
                    protocol: "TCP".into(),
                    port: 80,
                    address: None,
                })
            }),
            7 => {
                // The leader is the workload itself or an earlier one.
                let leader = format!("app{}", rng.usize(..=self.workloads.len()));
                plain.near(&leader, keys::HOSTNAME)
            }
            _ => plain,
        };
        workload = workload.priority(pick(rng, &[PRIORITY_CUTOFF, 0, 0, 0, 0, 1000]));
        if one_in(rng, 8) {
            workload = workload.do_not_disrupt();
        }
        if self.pools.iter().any(|pool| pool.0.name == TEAM) && one_in(rng, 3) {
            workload = workload.tolerate(TEAM).select(TEAM, "yes");
        }
        match rng.u32(..8) {
            0 | 1 => sim.apply(pdb(&name)),
            2 => sim.apply(pdb(&name).min_available(rng.u32(1..5))),
            _ => {}
        }
        if is_stateful {
            apply_with_claim(sim, &workload, Claim::Own);
        } else {
            sim.apply(workload.clone());
        }
        self.workloads.push(workload);
    }
}

pub fn sized(pods: WorkloadBuilder, rng: &mut Rng) -> WorkloadBuilder {
    pods.cpu(pick(rng, &["100m", "250m", "500m", "1", "1500m", "3"]))
        .memory(pick(rng, &["128Mi", "1Gi", "3Gi", "10Gi"]))
}

fn random_pool(rng: &mut Rng, name: &str) -> PoolBuilder {
    use CapacityType::{OnDemand, Spot};
    use ConsolidationPolicy::{Balanced, WhenEmpty, WhenEmptyOrUnderutilized};
    let mut pool = pool(name)
        .capacity_types(pick(rng, &[&[OnDemand][..], &[OnDemand, Spot]]))
        .policy(pick(
            rng,
            &[
                WhenEmpty,
                Balanced,
                WhenEmptyOrUnderutilized,
                WhenEmptyOrUnderutilized,
            ],
        ))
        .consolidate_after(pick(rng, &[secs(0), secs(30), mins(5)]))
        .budget(pick(
            rng,
            &[
                IntOrPercent::Count(1),
                IntOrPercent::Count(2),
                IntOrPercent::Percent(10),
                IntOrPercent::Percent(50),
            ],
        ));
    if rng.bool() {
        pool = pool.require(
            "karpenter.k8s.aws/instance-size",
            &["large", "xlarge", "2xlarge"],
        );
    }
    let reasons = vec![pick(rng, &DisruptionReason::ALL)];
    let freeze = DisruptionBudget {
        nodes: IntOrPercent::Count(0),
        reasons,
        schedule: Some(("20 0 * * *".into(), mins(20))),
    };
    pool = match rng.u32(..12) {
        0 => pool.never_consolidate(),
        1 => pool.startup_taint("example.com/starting"),
        2 => pool.expire_after(mins(25)),
        3 => pool.limit(keys::CPU, "32"),
        4 => pool.with(|pool| pool.disruption.budgets.push(freeze)),
        5 => pool.with(|pool| pool.settings.disruption.surge_lone_replicas = true),
        6 => pool
            .expire_after(mins(25))
            .with(|pool| pool.settings.disruption.gentle_expiry = true),
        _ => pool,
    };
    if one_in(rng, 4) {
        pool.termination_grace(mins(10))
    } else {
        pool
    }
}
