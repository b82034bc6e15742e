//! Consolidation: which nodes are merged, split or replaced, and which settings hold it back.

use joiner_model::{CapacityType, Commitment, ConsolidationPolicy, NodePool};

use super::*;

#[test]
fn one_large_node_is_split_into_two_small_ones() {
    let mut sim = Sim::selling(&["t3a"], 1);
    sim.apply(pool("default"));
    let nodes = add_nodes(&mut sim, "default", "t3a.xlarge", 1);
    place(
        &mut sim,
        deployment("web", 2).cpu("1200m").memory("2Gi"),
        &nodes,
    );
    sim.settle();
    assert_eq!(sim.instance_types(), ["t3a.medium", "t3a.medium"]);
    assert_eq!(sim.log.evictions, 2);
    assert!(
        sim.log.decided("underutilized")[0]
            .message
            .contains("for 2 evictions"),
        "{}",
        sim.describe()
    );
}

/// The default budget lets one of two nodes go at a time, so each merge takes two steps.
#[test]
fn each_of_two_tainted_pools_merges_its_pair() {
    let mut sim = Sim::selling(&["c5a", "m6a"], 1);
    for name in ["red", "blue"] {
        sim.apply(pool(name).taint(name));
        let nodes = add_nodes(&mut sim, name, "c5a.xlarge", 2);
        place(
            &mut sim,
            deployment(name, 2)
                .cpu("1700m")
                .memory("5800Mi")
                .tolerate(name),
            &nodes,
        );
    }
    sim.settle();
    assert!(
        (sim.hourly_cost() - 2.0 * 0.1728).abs() < 1e-9,
        "{}",
        sim.describe()
    );
    assert_eq!(
        sim.instance_types(),
        ["m6a.xlarge", "m6a.xlarge"],
        "{}",
        sim.describe()
    );
}

#[test]
fn a_short_job_sets_off_no_swaps_of_like_for_like() {
    let mut sim = Sim::selling(&["c6a", "r7i"], 1);
    sim.apply(pool("default").budget(ALL));
    let nodes = add_nodes(&mut sim, "default", "c6a.xlarge", 6);
    place(
        &mut sim,
        deployment("web", 18).cpu("1300m").memory("2Gi"),
        &nodes,
    );
    sim.run_job(job("report", 1).cpu("1").memory("12Gi"), mins(5));
    sim.expect(mins(5), |sim| sim.instance_types().contains(&"r7i.large"));
    sim.settle();
    assert!(
        sim.log
            .decisions
            .iter()
            .all(|(_, made)| made.reason.as_str() == "provisioned" || made.cost_change < 0.0),
        "{}",
        sim.describe()
    );
    assert_eq!(sim.node_names(), nodes);
    let jobs = sim.log.jobs.clone();
    sim.run_for(hours(14));
    assert_eq!(
        (sim.log.evictions, &sim.log.jobs),
        (0, &jobs),
        "nothing is even planned"
    );
}

#[test]
fn pods_move_to_a_cheaper_pool() {
    let mut sim = Sim::new(1);
    sim.apply(pool("dear").families(&["r7i"]));
    sim.apply(pool("cheap").families(&["c6a"]));
    let nodes = add_nodes(&mut sim, "dear", "r7i.xlarge", 1);
    place(&mut sim, deployment("web", 3).cpu("1"), &nodes);
    sim.settle();
    assert_eq!(sim.instance_types(), ["c6a.xlarge"]);
}

/// Creates three half-empty nodes of a pool that `edit` has changed.
fn half_empty(edit: impl FnOnce(&mut NodePool)) -> Sim {
    let mut sim = Sim::selling(&["c6a"], 1);
    sim.apply(pool("default").budget(ALL).with(edit));
    let nodes = add_nodes(&mut sim, "default", "c6a.2xlarge", 3);
    place(&mut sim, deployment("web", 12).cpu("950m"), &nodes);
    sim
}

#[test]
fn the_policy_and_the_minimum_saving_decide_whether_a_move_is_made() {
    let cost = |edit: fn(&mut NodePool)| {
        let mut sim = half_empty(edit);
        sim.settle();
        (sim.hourly_cost() * 1000.0).round() as u32
    };
    assert_eq!(cost(|_| {}), 459);
    assert_eq!(
        cost(|pool| pool.disruption.policy = ConsolidationPolicy::WhenEmpty),
        918
    );
    assert_eq!(cost(|pool| pool.disruption.consolidate_after = None), 918);
    assert_eq!(
        cost(|pool| pool.settings.disruption.min_saving_per_pod = 0.1),
        918
    );
    assert!(cost(|pool| pool.settings.headroom = 0.4) > 700);
}

#[test]
fn balanced_passes_over_a_small_saving_that_moves_every_pod() {
    for (policy, expected) in [
        (ConsolidationPolicy::Balanced, "c6i.xlarge"),
        (ConsolidationPolicy::default(), "c6a.xlarge"),
    ] {
        let mut sim = Sim::selling(&["c6a", "c6i"], 1);
        sim.apply(pool("default").policy(policy));
        let nodes = add_nodes(&mut sim, "default", "c6i.xlarge", 1);
        place(&mut sim, deployment("web", 1).cpu("3"), &nodes);
        sim.settle();
        assert_eq!(sim.instance_types(), [expected]);
    }
}

#[test]
fn what_a_savings_plan_has_paid_for_is_no_saving() {
    let mut sim = half_empty(|_| {});
    sim.configure(|settings| {
        settings.commitments = vec![Commitment::SavingsPlan {
            family: None,
            hourly: 1.0,
        }]
    });
    sim.settle();
    assert_eq!(sim.log.evictions, 0);
    assert_said(&sim, "Unconsolidatable", "no cheaper nodes");
}

#[test]
fn spot_replaces_spot_only_with_the_gate_and_enough_types() {
    let shrunk = |gate: bool, floor: u32| {
        let mut sim = Sim::selling(&["c6a", "c6i", "m6a"], 1);
        sim.configure(|settings| settings.gates.spot_to_spot_consolidation = gate);
        sim.apply(
            pool("default")
                .spot()
                .with(|pool| pool.settings.disruption.spot_to_spot_min_types = floor),
        );
        sim.apply(deployment("web", 7).cpu("1100m"));
        sim.settle();
        sim.scale("web", 1);
        sim.settle();
        sim
    };
    assert_said(
        &shrunk(false, 1),
        "Unconsolidatable",
        "SpotToSpotConsolidation",
    );
    assert_said(
        &shrunk(true, 15),
        "Unconsolidatable",
        "only 6 cheaper spot types",
    );
    assert_eq!(shrunk(true, 6).instance_types(), ["c6a.large"]);
}

#[test]
fn the_floor_of_on_demand_nodes_is_kept() {
    let mut sim = Sim::selling(&["c6a"], 1);
    let both = pool("default").capacity_types(&[CapacityType::OnDemand, CapacityType::Spot]);
    sim.apply(
        both.budget(ALL)
            .with(|pool| pool.settings.on_demand_floor = joiner_model::OnDemandFloor::Nodes(1)),
    );
    add_nodes(&mut sim, "default", "c6a.large", 3);
    sim.apply(deployment("web", 1).select(keys::CAPACITY_TYPE, "spot"));
    sim.expect(mins(10), |sim| sim.all_running());
    sim.settle();
    let on_demand = sim
        .cluster()
        .nodes()
        .filter(|node| node.labels[keys::CAPACITY_TYPE] == "on-demand")
        .count();
    assert_eq!(
        (on_demand, sim.node_names().len()),
        (1, 2),
        "{}",
        sim.describe()
    );
}

#[test]
fn a_node_whose_pod_has_nowhere_to_go_holds_up_no_other() {
    let mut sim = half_empty(|_| {});
    let special = sim.add_node_with("default", "c6a.4xlarge", ZONES[0], |node| {
        node.labels.insert("licence".into(), "yes".into());
        node.taints.push(joiner_model::Taint::new(
            "licence",
            joiner_model::Effect::NoSchedule,
        ));
    });
    sim.place(
        deployment("licensed", 1)
            .select("licence", "yes")
            .tolerate("licence"),
        &[&special],
    );
    sim.settle();
    assert!(sim.node_names().contains(&special));
    assert!(
        (sim.hourly_cost() - 0.612 - 0.459).abs() < 1e-9,
        "{}",
        sim.describe()
    );
    assert_said(&sim, "Unconsolidatable", "default/licensed");
}

#[test]
fn a_dry_run_reports_once_and_writes_nothing() {
    let mut sim = half_empty(|_| {});
    add_nodes(&mut sim, "default", "c6a.large", 1);
    sim.config.dry_run = true;
    sim.run_for(hours(1));
    assert_eq!(
        [
            sim.log.decided("empty").len(),
            sim.log.decided("underutilized").len()
        ],
        [1, 1],
        "{}",
        sim.describe()
    );
    assert_eq!(
        (
            sim.log.api_calls.len(),
            sim.log.events.len(),
            sim.node_names().len()
        ),
        (0, 0, 4)
    );
}
