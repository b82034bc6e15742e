//! The random changes and faults that a scenario goes through.

use fastrand::Rng;
use joiner_model::interruption::NoticeKind;
use joiner_model::{CapacityType, ObjectKey, Period, UnavailableOffering};
use joiner_sim_memory::{BootStage, CloudFaults, ClusterFaults};

use super::cluster::{Scenario, one_in, pick, sized};
use crate::*;

/// Sets random rates of faults and delays, then plays several rounds of changes and failures.
pub fn inject(sim: &mut Sim, scenario: &mut Scenario) {
    // Faults of fleets have their own randomness, so that they do not change a seed's other events.
    let mut fleets = Rng::with_seed(!scenario.rng.get_seed());
    let rng = &mut scenario.rng;
    let mut chance = |most: f64| if rng.bool() { most * rng.f64() } else { 0.0 };
    sim.faults = ClusterFaults {
        api_errors: chance(0.1),
        lost_api_replies: chance(0.1),
        crashes: chance(0.02),
    };
    sim.cloud.faults = CloudFaults {
        errors: chance(0.2),
        throttled_fleets: pick(&mut fleets, &[0.0, 0.1, 0.5]),
        short_fleets: pick(&mut fleets, &[0.0, 0.2]),
        lost_replies: chance(0.2),
        other_type: chance(1.0),
        boot_failures: chance(0.15),
        repeated_messages: chance(0.5),
        visibility_delay: secs(chance(20.0) as i64),
    };
    sim.delays.jitter = chance(3.0);
    sim.delays.watch = sim.delays.watch.saturating_add(secs(chance(2.5) as i64));
    sim.delays.job = secs(chance(5.0) as i64);
    sim.delays.pod_stop = secs(1 + chance(40.0) as i64);
    for round in 0..scenario.rng.u32(4..16) {
        sim.run_for(secs(pick(&mut scenario.rng, &[2, 20, 60, 180, 600])));
        if one_in(&mut fleets, 12) {
            break_a_type(sim, &mut fleets);
        }
        if scenario.rng.bool() {
            change_something(sim, scenario, round)
        } else {
            fail_something(sim, scenario)
        }
    }
    sim.run_for(mins(3));
}

/// Makes an instance type that is in use be refused from now on, or fail to boot.
fn break_a_type(sim: &mut Sim, rng: &mut Rng) {
    let in_use: Vec<_> = (sim.cloud.running())
        .map(|machine| machine.instance.instance_type.clone())
        .collect();
    let broken = if rng.bool() {
        &mut sim.cloud.refused_types
    } else {
        &mut sim.cloud.unbootable_types
    };
    broken.extend(rng.choice(in_use));
}

/// Does one thing that a user might, such as scaling a workload or editing a NodePool.
fn change_something(sim: &mut Sim, scenario: &mut Scenario, round: u32) {
    let rng = &mut scenario.rng;
    let workload = pick(rng, &scenario.workloads).0.name;
    match rng.u32(..12) {
        0..4 => sim.scale(&workload, rng.u32(..14)),
        4 | 5 => {
            let cpu = pick(rng, &[100, 700, 2000]);
            sim.roll_out(&workload, |spec| spec.requests.cpu = cpu);
        }
        6 | 7 => {
            let job = sized(job(&format!("job{round}"), rng.u32(1..6)), rng);
            sim.run_job(
                if one_in(rng, 3) {
                    job.do_not_disrupt()
                } else {
                    job
                },
                mins(rng.i64(1..15)),
            );
        }
        8 => scenario.add_workload(sim),
        9 => sim
            .apply(node_class("default").with(|spec| spec.user_data = Some(format!("# {round}")))),
        10 => {
            let index = rng.usize(..scenario.pools.len());
            scenario.pools[index] = scenario.pools[index]
                .clone()
                .label("revision", &round.to_string());
            sim.apply(scenario.pools[index].clone());
        }
        _ => sim.apply(
            daemon_set("late")
                .tolerate_all()
                .cpu("300m")
                .priority(pick(rng, &[0, 1000])),
        ),
    }
}

/// Makes one thing go wrong with an instance, the cloud or the controller.
fn fail_something(sim: &mut Sim, scenario: &mut Scenario) {
    let rng = &mut scenario.rng;
    let machines: Vec<_> = sim.cloud.running().cloned().collect();
    let Some(machine) = rng.choice(machines) else {
        return;
    };
    let id = &machine.instance.id;
    let node = &machine.node_name;
    match rng.u32(..12) {
        0..3 if machine.instance.capacity_type == CapacityType::Spot => {
            sim.announce_instance(id, NoticeKind::Spot { hibernate: false });
        }
        3 => sim.announce_instance(
            id,
            pick(
                rng,
                &[
                    NoticeKind::Terminated,
                    NoticeKind::Impaired { system: true },
                    NoticeKind::Rebalance,
                ],
            ),
        ),
        4 => sim.delete(&ObjectKey::node(node)),
        5 => {
            if let Some(claim) = machine.instance.claim() {
                sim.delete(&ObjectKey::claim(claim));
            }
        }
        6 if machine.stage == BootStage::Settled => sim.silence(node),
        7 => sim.cloud.shortages.push(UnavailableOffering {
            zone: Some(machine.instance.zone.clone()),
            ..UnavailableOffering::default()
        }),
        8 => sim.cloud.shortages.push(UnavailableOffering {
            capacity_type: Some(CapacityType::Spot),
            ..UnavailableOffering::default()
        }),
        9 => sim.cloud.release_image(),
        _ => sim.crash_for(secs(rng.i64(15..400))),
    }
}

/// Ends the faults, and whatever else would keep even a correct controller busy or stuck.
pub fn recover(sim: &mut Sim, scenario: &mut Scenario) {
    sim.faults = ClusterFaults::default();
    sim.cloud.faults = CloudFaults::default();
    sim.cloud.shortages.clear();
    sim.cloud.refused_types.clear();
    sim.cloud.unbootable_types.clear();
    let dead: Vec<_> = sim
        .node_names()
        .into_iter()
        .filter(|node| sim.is_silent(node))
        .collect();
    dead.iter()
        .for_each(|node| sim.announce(node, NoticeKind::Terminated));
    for pool in scenario
        .pools
        .iter_mut()
        .filter(|pool| pool.0.template.expire_after.length.is_some())
    {
        pool.0.template.expire_after = Period::default();
        sim.apply(pool.clone());
    }
    sim.run_for(mins(30));
}
