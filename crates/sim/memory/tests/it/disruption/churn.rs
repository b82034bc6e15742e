//! A cluster that keeps changing must not keep evicting.

use super::*;

/// Creates a packed cluster with 60 pods of six services.
fn services() -> Sim {
    let mut sim = Sim::selling(&["c6a", "m6a", "r6a"], 1);
    sim.apply(pool("default").require(
        "karpenter.k8s.aws/instance-size",
        &["large", "xlarge", "2xlarge"],
    ));
    for (number, (cpu, memory)) in [
        ("250m", "512Mi"),
        ("500m", "1Gi"),
        ("1", "1Gi"),
        ("300m", "2Gi"),
        ("750m", "3Gi"),
        ("1500m", "2Gi"),
    ]
    .iter()
    .enumerate()
    {
        sim.apply(
            deployment(&format!("service-{number}"), 10)
                .cpu(cpu)
                .memory(memory),
        );
    }
    sim.settle();
    sim
}

/// Plays a day. Returns the evictions of its first and second halves, and the final cost as a share
/// of the initial one.
fn day(mut each_hour: impl FnMut(&mut Sim, usize)) -> ([u64; 2], f64) {
    let mut sim = services();
    let cost = sim.hourly_cost();
    let halves = [0, 12].map(|start| {
        let before = sim.log.evictions;
        (start..start + 12).for_each(|hour| each_hour(&mut sim, hour));
        sim.log.evictions - before
    });
    sim.settle();
    (halves, sim.hourly_cost() / cost)
}

#[test]
fn hourly_rollouts_cause_few_evictions() {
    let (halves, cost) = day(|sim, hour| {
        sim.roll_out(&format!("service-{}", hour % 6), |_| {});
        sim.run_for(hours(1));
    });
    assert!(
        halves[0] <= 240 && halves[1] <= 120 && cost < 1.15,
        "{halves:?}, {cost}"
    );
}

#[test]
fn a_replica_count_that_swings_causes_few_evictions() {
    let (halves, cost) = day(|sim, _| {
        for replicas in [20, 10, 20, 10, 20, 10] {
            sim.scale("service-2", replicas);
            sim.run_for(mins(10));
        }
    });
    assert!(
        halves[0] <= 240 && halves[1] <= 120 && cost < 1.15,
        "{halves:?}, {cost}"
    );
}

#[test]
fn nodes_of_a_rollout_in_progress_are_left_alone() {
    let mut sim = Sim::selling(&["c6a"], 1);
    sim.apply(pool("default"));
    let nodes = add_nodes(&mut sim, "default", "c6a.4xlarge", 1);
    place(&mut sim, deployment("web", 4), &nodes);
    sim.roll_out("web", |spec| {
        spec.node_selector = joiner_model::Selector::nothing()
    });
    sim.run_for(mins(14));
    assert_eq!(sim.cloud.launches(), 0);
    sim.run_for(mins(10));
    assert_eq!(sim.cloud.launches(), 1, "a stuck rollout is not waited for");
}
