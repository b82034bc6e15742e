//! Compares the packer and its lower bound with an exact solver on small random inputs.

use fastrand::Rng;
use joiner_model::*;

use crate::support::*;

/// Returns the least cost of the pods, by dynamic programming over their subsets. It shares no code
/// with the planner.
fn optimum(snapshot: &Snapshot, families: &[&str]) -> f64 {
    let pods = &snapshot.pending;
    let daemons: Resources = snapshot
        .daemon_sets
        .iter()
        .map(|daemon| &daemon.spec.requests)
        .sum();
    let instance_types: Vec<_> = TYPES
        .iter()
        .filter(|instance_type| families.contains(&instance_type.labels[FAMILY].as_str()))
        .collect();
    let alone = |subset: usize| {
        let chosen: Vec<_> = pods
            .iter()
            .enumerate()
            .filter(|(at, _)| subset >> at & 1 == 1)
            .map(|(_, pod)| pod)
            .collect();
        let repels = |a: &Pod, b: &Pod| {
            a.name != b.name
                && a.spec
                    .anti_affinity
                    .iter()
                    .any(|term| term.selector.matches(&b.spec.labels))
        };
        if chosen.iter().any(|a| chosen.iter().any(|b| repels(a, b))) {
            return f64::INFINITY;
        }
        let load: Resources = chosen
            .iter()
            .map(|pod| &pod.spec.requests)
            .chain([&daemons])
            .sum();
        let holds = |instance_type: &&&InstanceType| {
            let room = &instance_type.allocatable;
            load.cpu <= room.cpu && load.memory <= room.memory && load.pods <= room.pods
        };
        instance_types
            .iter()
            .filter(holds)
            .map(|instance_type| instance_type.offerings[0].price)
            .fold(f64::INFINITY, f64::min)
    };
    let alone: Vec<_> = (0..1usize << pods.len()).map(alone).collect();
    let mut best = vec![0.0; alone.len()];
    for all in 1..alone.len() {
        let parts = std::iter::successors(Some(all), |part| {
            Some((part - 1) & all).filter(|next| *next > 0)
        });
        best[all] = parts
            .map(|part| alone[part] + best[all ^ part])
            .fold(f64::INFINITY, f64::min);
    }
    best[alone.len() - 1]
}

#[test]
fn the_plan_is_near_the_optimum_and_the_bound_below_it() {
    let families = ["c6a", "m6a", "r6a", "m5"];
    let mut ratios = Vec::new();
    for seed in 0..80 {
        let mut random = Rng::with_seed(seed);
        let scale = [1, 4, 16][random.usize(..3)];
        let workloads = (0..13).map(|index| {
            let name = format!("app{index}");
            let anti_affinity = random
                .choice([vec![], vec![], vec![], vec![term(keys::HOSTNAME, &name)]])
                .unwrap();
            let spec = app(
                &name,
                random.i64(50..3000) * scale,
                random.i64(64..8000) * scale,
            );
            replicas(
                random.usize(1..3),
                PodSpec {
                    anti_affinity,
                    ..spec
                },
            )
        });
        let mut snapshot = snapshot(
            [family_pool("default", &families)],
            workloads.collect::<Vec<_>>(),
        );
        snapshot.pending.truncate(random.usize(1..14));
        snapshot
            .daemon_sets
            .push(daemon(app("agent", random.i64(0..500), 200)));

        let plan = full_plan(&snapshot);
        let optimum = optimum(&snapshot, &families);
        assert!(
            plan.lower_bound <= optimum + 1e-9,
            "seed {seed}: the bound {} is above {optimum}",
            plan.lower_bound
        );
        let ratio = plan.hourly_cost() / optimum;
        let most = if snapshot.pending.len() <= 11 {
            1.0 + 1e-9
        } else {
            1.1
        };
        assert!(
            (1.0 - 1e-9..most).contains(&ratio),
            "seed {seed}: {ratio} times the optimum"
        );
        ratios.push(ratio);
    }
    let mean = ratios.iter().sum::<f64>() / ratios.len() as f64;
    assert!(mean < 1.005, "{mean} times the optimum on average");
}
