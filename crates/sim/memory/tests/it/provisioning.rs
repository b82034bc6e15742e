//! Pending pods get nodes, and are bound to them as planned.

mod futile_launches;

use joiner_model::cloud::{CloudCall, CloudReply, Instance, LaunchOutcome};
use joiner_model::{
    ApiCall, CapacityReservation, CapacityType, ConditionType, Kind, ObjectKey, UnavailableOffering,
};
use joiner_scenarios::*;
use joiner_sim_memory::Machine;

/// Creates a cluster that is never consolidated, so every instance that was ever launched stays on
/// the bill.
pub fn cluster(families: &[&str], seed: u64) -> Sim {
    let mut sim = Sim::selling(families, seed);
    sim.apply(pool("default").never_consolidate());
    sim
}

/// Applies pods of awkward sizes, which fit their nodes only as planned.
pub fn apply_mix(sim: &mut Sim) {
    sim.apply(daemon_set("logs").cpu("150m"));
    sim.apply(
        deployment("api", 9)
            .cpu("1700m")
            .memory("2Gi")
            .spread(keys::ZONE),
    );
    sim.apply(
        deployment("cache", 4)
            .cpu("600m")
            .memory("11Gi")
            .one_per(keys::HOSTNAME),
    );
    sim.apply(deployment("batch", 3).cpu("5").memory("5Gi"));
    sim.apply(deployment("web", 30).cpu("350m").memory("600Mi"));
}

fn binds(sim: &Sim) -> usize {
    sim.log
        .api_calls
        .iter()
        .filter(|(_, call)| matches!(call, ApiCall::Bind { .. }))
        .count()
}

#[track_caller]
fn assert_first_plan_was_enough(sim: &Sim) {
    let plans = sim.log.decided("provisioned");
    assert!(sim.all_running() && plans.len() == 1, "{}", sim.describe());
    assert_eq!(sim.cloud.launches(), plans[0].launched.len() as u64);
    assert!(sim.cluster().nodes().all(|node| {
        !node.cordoned
            && !joiner_engine::is_landing(node)
            && !node
                .annotations
                .contains_key(joiner_model::annotations::LANDING.key)
    }));
}

#[test]
fn a_claim_becomes_a_node_with_karpenters_marks() {
    let mut sim = Sim::selling(&["c6a"], 1);
    sim.apply(
        pool("blue")
            .label("team", "a")
            .taint("reserved")
            .never_consolidate(),
    );
    sim.apply(deployment("web", 1).cpu("1").tolerate("reserved"));
    sim.settle();

    let claim = sim.cluster().claims().next().unwrap();
    let node = sim.cluster().nodes().next().unwrap();
    assert!(
        sim.all_running() && claim.name.starts_with("blue-") && claim.finalizer && node.finalizer
    );
    assert!(
        [
            ConditionType::Launched,
            ConditionType::Registered,
            ConditionType::Initialized,
            ConditionType::Ready
        ]
        .iter()
        .all(|kind| claim.status.conditions.is_true(kind))
    );
    assert_eq!(
        (&claim.status.provider_id, claim.status.node_name.as_ref()),
        (&node.provider_id, Some(&node.name))
    );
    for (key, value) in [
        ("team", "a"),
        (keys::NODE_POOL, "blue"),
        (keys::NODE_CLASS, "default"),
        (keys::INSTANCE_TYPE, "c6a.large"),
        (keys::CAPACITY_TYPE, "on-demand"),
        (keys::REGISTERED, "true"),
        (keys::INITIALIZED, "true"),
    ] {
        assert_eq!(node.labels[key], value);
    }
    assert_eq!(
        node.taints
            .iter()
            .map(|taint| taint.key.as_str())
            .collect::<Vec<_>>(),
        ["reserved"]
    );
    assert_eq!(
        sim.machine_of(node).unwrap().instance.tags["Name"],
        node.name
    );
    assert_eq!(sim.log.recorded("Nominated").len(), 1);

    let status = &sim.cluster().pool("blue").unwrap().status;
    assert_eq!((status.nodes, status.resources.cpu), (1, 2000));
    assert!(
        status.conditions.is_true(ConditionType::Ready)
            && status.conditions.is_true("NodeRegistrationHealthy")
    );
}

#[test]
fn pods_that_arrive_together_are_planned_together() {
    let mut sim = cluster(&["c6a"], 1);
    sim.apply(deployment("web", 0).cpu("300m"));
    sim.run_for(secs(30));
    for replicas in 1..=40 {
        sim.scale("web", replicas);
        sim.run_for(joiner_model::SignedDuration::from_millis(400));
    }
    sim.settle();
    // Pods come for sixteen seconds without a pause, so one batch ends at its limit of ten seconds
    // and the other when they stop.
    assert_eq!(sim.log.jobs["provisioning"], 2, "{}", sim.describe());
}

#[test]
fn a_quiet_cluster_plans_nothing_and_writes_nothing() {
    let mut sim = cluster(&["c6a"], 1);
    sim.apply(deployment("web", 3));
    sim.apply(deployment("huge", 2).cpu("900"));
    sim.settle();
    let before = (sim.log.jobs["provisioning"], sim.log.api_calls.len());
    sim.run_for(hours(3));
    assert_eq!(
        (sim.log.jobs["provisioning"], sim.log.api_calls.len()),
        before
    );
    assert!(
        sim.log
            .recorded("FailedScheduling")
            .iter()
            .all(|event| event.object.name.starts_with("huge"))
    );
    assert_eq!(sim.waiting_pods().len(), 2);
}

#[test]
fn waiting_pods_are_served_once_a_pool_allows_them() {
    let mut sim = cluster(&["c6a"], 1);
    sim.apply(deployment("web", 2).select("team", "a"));
    sim.settle();
    sim.apply(pool("a").label("team", "a"));
    sim.expect(secs(5), |sim| sim.cluster().claims().count() == 1);
}

#[test]
fn the_plan_holds_whatever_order_nodes_come_in() {
    // EC2 may give any listed type, so the margins bound the cost.
    let without_fallbacks = (0..6).map(|seed| (seed, 0.0, 1.05));
    for (seed, fallback_margin, most) in without_fallbacks.chain([(6, 0.3, 1.3), (7, 0.3, 1.3)]) {
        let mut sim = cluster(&["c6a", "m6a", "r6a"], seed);
        sim.configure(|settings| settings.fallback_margin = fallback_margin);
        sim.cloud.timing.jitter = 2.0;
        sim.delays.jitter = 3.0;
        sim.cloud.faults.other_type = 0.5;
        apply_mix(&mut sim);
        sim.settle();
        assert_first_plan_was_enough(&sim);
        assert!(sim.hourly_cost() <= most * sim.log.decided("provisioned")[0].cost_change + 1e-9);
    }
}

#[test]
fn pods_that_are_replaced_while_their_nodes_boot_inherit_their_places() {
    let mut sim = cluster(&["c6a", "m6a", "r6a"], 1);
    apply_mix(&mut sim);
    sim.expect(mins(1), |sim| sim.cloud.launches() > 0);
    let pods: Vec<_> = sim
        .waiting_pods()
        .into_iter()
        .map(|pod| ObjectKey::pod(pod))
        .collect();
    pods.iter().for_each(|pod| sim.delete(pod));
    sim.settle();
    assert_first_plan_was_enough(&sim);
}

#[test]
fn a_restart_while_nodes_boot_or_pods_are_bound_buys_nothing_more() {
    for after in [3, 20, 35, 42, 48] {
        let mut sim = cluster(&["c6a", "m6a", "r6a"], 2);
        apply_mix(&mut sim);
        sim.run_for(secs(after));
        sim.crash();
        sim.settle();
        assert_first_plan_was_enough(&sim);
    }
}

#[test]
fn pods_that_leave_during_the_job_get_no_node() {
    let mut sim = cluster(&["c6a"], 1);
    sim.delays.job = secs(8);
    sim.apply(deployment("web", 20).cpu("3"));
    sim.expect(mins(1), |sim| sim.log.jobs.contains_key("provisioning"));
    sim.scale("web", 1);
    sim.settle();
    assert_eq!(sim.instance_types(), ["c6a.xlarge"]);
    assert_eq!(sim.cloud.launches(), 1);
}

#[test]
fn a_plan_is_checked_against_the_pool_as_it_is_at_its_return() {
    let mut sim = cluster(&["c6a", "m6a"], 1);
    sim.delays.job = secs(8);
    sim.apply(deployment("web", 2).cpu("1"));
    sim.expect(mins(1), |sim| sim.log.jobs.contains_key("provisioning"));
    sim.apply(pool("default").families(&["m6a"]).never_consolidate());
    sim.settle();
    assert!(
        sim.all_running()
            && sim
                .cloud
                .machines()
                .all(|it| it.instance.instance_type.starts_with("m6a"))
    );
}

#[test]
fn a_type_without_capacity_is_replaced_within_the_same_claim() {
    let mut sim = cluster(&["c6a", "m6a"], 1);
    sim.cloud.shortages.push(UnavailableOffering {
        instance_type: Some("c6a.large".into()),
        ..UnavailableOffering::default()
    });
    sim.apply(deployment("web", 1).cpu("1"));
    sim.expect(secs(6), |sim| sim.cloud.launches() == 1);
    sim.settle();
    assert_eq!(sim.instance_types(), ["m6a.large"]);
    assert_eq!(sim.cluster().claims().count(), 1);
    assert!(sim.log.recorded("InsufficientCapacityError").is_empty());
}

#[test]
fn an_unavailable_offering_is_tried_again_after_three_minutes() {
    let mut sim = cluster(&["c6a"], 1);
    sim.apply(pool("default").types(&["c6a.large"]).never_consolidate());
    sim.cloud.shortages.push(UnavailableOffering::default());
    sim.apply(deployment("web", 1));
    sim.run_for(secs(30));
    sim.cloud.shortages.clear();
    sim.run_for(secs(140));
    assert_eq!(sim.cloud.launches(), 0);
    sim.expect(secs(30), |sim| sim.cloud.launches() == 1);
}

#[test]
fn a_type_seen_to_be_too_small_is_not_tried_again() {
    let mut sim = cluster(&["c5n"], 1);
    sim.cloud
        .real_memory
        .insert("c5n.xlarge".into(), 8534 << 20);
    sim.apply(deployment("big", 1).memory("8620Mi"));
    sim.settle();
    assert!(sim.all_running(), "{}", sim.describe());
    assert_eq!(
        (sim.instance_types(), sim.cloud.launches()),
        (vec!["c5n.2xlarge"], 2)
    );

    sim.scale("big", 3);
    sim.settle();
    assert!(
        sim.all_running() && !sim.instance_types().contains(&"c5n.xlarge"),
        "{}",
        sim.describe()
    );
}

#[test]
fn a_type_seen_to_be_larger_is_filled() {
    let mut sim = cluster(&["i4i"], 1);
    sim.apply(pool("default").types(&["i4i.32xlarge"]).never_consolidate());
    sim.cloud
        .real_memory
        .insert("i4i.32xlarge".into(), 1_007_423 << 20);
    sim.apply(deployment("db", 4).cpu("31").memory("240954Mi"));
    sim.settle();
    assert_eq!(sim.cloud.launches(), 2);
    sim.scale("db", 12);
    sim.settle();
    assert!(
        sim.all_running() && sim.cloud.launches() == 3,
        "{}",
        sim.describe()
    );
}

#[test]
fn pods_that_need_each_others_zone_are_planned_once() {
    let mut sim = cluster(&["c6a"], 1);
    sim.apply(pool("default").types(&["c6a.xlarge"]).never_consolidate());
    sim.apply(deployment("pair", 2).cpu("3").near("pair", keys::ZONE));
    sim.expect(mins(1), |sim| sim.cloud.launches() == 2);
    sim.apply(deployment("bystander", 1));
    sim.settle();
    let zones: Vec<_> = sim
        .cluster()
        .nodes()
        .map(|node| &node.labels[keys::ZONE])
        .collect();
    assert!(
        sim.all_running() && zones.len() == 2 && zones[0] == zones[1],
        "{}",
        sim.describe()
    );
}

#[test]
fn a_limit_on_nodes_counts_those_that_boot() {
    let mut sim = cluster(&["c6a"], 1);
    sim.apply(pool("default").limit(keys::NODES, "3").never_consolidate());
    sim.apply(deployment("web", 2).one_per(keys::HOSTNAME));
    sim.settle();
    for replicas in 3..=5 {
        sim.scale("web", replicas);
        sim.run_for(secs(2));
    }
    sim.settle();
    assert_eq!((sim.cloud.launches(), sim.waiting_pods().len()), (3, 2));
    assert!(
        sim.log
            .recorded("FailedScheduling")
            .iter()
            .any(|event| event.message.contains("limit"))
    );
}

#[test]
fn a_node_with_a_startup_taint_is_kept_for_its_pod() {
    for bind_pods in [true, false] {
        let mut sim = Sim::selling(&["m6a"], 1);
        sim.configure(|settings| settings.bind_pods = bind_pods);
        sim.cloud.timing.settle = secs(70);
        sim.apply(pool("default").startup_taint("cni"));
        sim.apply(deployment("job", 1).cpu("3").memory("16G"));
        sim.settle();
        assert!(
            sim.all_running() && sim.cloud.launches() == 1,
            "{}",
            sim.describe()
        );
        assert_eq!(binds(&sim), usize::from(bind_pods));
    }
}

#[test]
fn pods_are_bound_only_once_their_device_is_there() {
    let mut sim = cluster(&["g5"], 1);
    sim.cloud.timing.settle = secs(60);
    sim.apply(deployment("train", 1).request(keys::NVIDIA_GPU, "1"));
    let reason = |sim: &Sim| {
        Some(
            sim.cluster()
                .claims()
                .next()?
                .status
                .conditions
                .get(ConditionType::Initialized)?
                .reason
                .clone(),
        )
    };
    sim.expect(mins(2), |sim| {
        reason(sim).as_deref() == Some("ResourceNotRegistered")
    });
    sim.run_for(secs(50));
    assert_eq!(binds(&sim), 0);
    sim.settle();
    assert_first_plan_was_enough(&sim);
}

#[test]
fn someone_elses_cordon_stays() {
    let mut sim = cluster(&["c6a"], 1);
    sim.apply(deployment("web", 1));
    sim.expect(mins(2), |sim| sim.cluster().nodes().count() == 1);
    let name = sim.node_names().remove(0);
    sim.edit_node(&name, |node| node.cordoned = true);
    sim.settle();
    assert!(
        sim.cluster().node(&name).unwrap().cordoned && sim.all_running(),
        "{}",
        sim.describe()
    );
    assert_eq!(sim.cloud.launches(), 2);
}

#[test]
fn a_spread_that_waits_for_a_dead_zone_does_not_keep_nodes_closed() {
    let mut sim = cluster(&["c6a"], 1);
    sim.apply(deployment("api", 9).cpu("500m").spread(keys::ZONE));
    sim.expect(mins(2), |sim| sim.cluster().nodes().count() == 1);
    let stuck = sim.node_names().remove(0);
    sim.silence(&stuck);
    sim.run_for(mins(7));
    assert!(
        sim.cluster()
            .nodes()
            .all(|node| !joiner_engine::is_landing(node)),
        "{}",
        sim.describe()
    );
}

#[test]
fn a_dry_run_reports_and_writes_nothing() {
    let mut sim = cluster(&["c6a"], 1);
    sim.configure(|settings| settings.dry_run = true);
    sim.apply(deployment("web", 3).cpu("1"));
    sim.run_for(hours(1));
    assert_eq!(sim.log.decided("provisioned").len(), 1);
    assert!(sim.log.api_calls.is_empty() && sim.log.events.is_empty() && sim.cloud.launches() == 0);
}

#[test]
fn a_pool_without_its_class_says_so() {
    let mut sim = cluster(&["c6a"], 1);
    sim.delete(&ObjectKey::global(Kind::NodeClass, "default"));
    sim.apply(deployment("web", 1));
    sim.settle();
    let ready = sim
        .cluster()
        .pool("default")
        .unwrap()
        .status
        .conditions
        .get(ConditionType::Ready)
        .unwrap();
    assert!(
        ready.status == Some(false)
            && ready
                .message
                .contains("EC2NodeClass default does not exist"),
        "{ready:?}"
    );
    sim.apply(node_class("default"));
    sim.expect(mins(2), Sim::all_running);
}

#[test]
fn reserved_slots_are_counted_across_plans_and_outlived_at_the_on_demand_price() {
    let mut sim = cluster(&["c6a"], 1);
    let reservation = CapacityReservation {
        id: "cr-1".into(),
        availability_zone: ZONES[1].into(),
        instance_type: "c6a.xlarge".into(),
        state: "active".into(),
        ..CapacityReservation::default()
    };
    sim.cloud.add_reservation(reservation, 2);
    sim.apply(
        node_class("default")
            .with(|spec| spec.capacity_reservation_selector_terms = vec![Default::default()]),
    );
    sim.apply(
        pool("default")
            .capacity_types(&[CapacityType::Reserved, CapacityType::OnDemand])
            .never_consolidate(),
    );
    sim.apply(deployment("web", 0).cpu("3"));
    for replicas in 1..=4 {
        sim.scale("web", replicas);
        sim.run_for(secs(3));
    }
    sim.settle();
    let reserved = |sim: &Sim| {
        sim.cluster()
            .nodes()
            .filter(|node| node.labels.contains_key(keys::RESERVATION_ID))
            .count()
    };
    assert_eq!(
        (reserved(&sim), sim.cloud.launches()),
        (2, 4),
        "{}",
        sim.describe()
    );
    assert!(sim.log.recorded("InsufficientCapacityError").is_empty());

    let ended = |machine: &Machine| Instance {
        reservation_id: None,
        ..machine.instance.clone()
    };
    let listing = CloudReply::Instances(sim.cloud.running().map(ended).collect());
    sim.intercept_cloud(move |_, call| {
        (*call == CloudCall::ListInstances).then(|| listing.clone())
    });
    sim.expect(mins(3), |sim| reserved(sim) == 0);
    assert!(
        sim.cluster()
            .nodes()
            .all(|node| node.labels[keys::CAPACITY_TYPE] == "on-demand")
    );
}

#[test]
fn a_launch_that_fails_among_many_costs_only_its_own_pods_a_new_plan() {
    let mut sim = cluster(&["c6a", "m6a", "r6a"], 1);
    let mut launches = 0;
    sim.intercept_cloud(move |_, call| {
        launches += u32::from(matches!(call, CloudCall::Launch(_)));
        let outcome = LaunchOutcome::NoCapacity {
            unavailable_offerings: vec![],
            error: Default::default(),
            token_spent: true,
        };
        (launches == 2 && matches!(call, CloudCall::Launch(_))).then_some(CloudReply::Launch {
            outcome,
            waited: secs(0),
        })
    });
    apply_mix(&mut sim);
    sim.settle();
    let plans = sim.log.decided("provisioned");
    assert!(sim.all_running() && plans.len() == 2, "{}", sim.describe());
    let mut sizes = sim
        .log
        .cloud_calls
        .iter()
        .filter_map(|(_, call)| match call {
            CloudCall::Launch(launch) => Some(launch.count()),
            _ => None,
        });
    assert_eq!(
        sim.cloud.launches() as usize,
        plans[0].launched.len() - sizes.nth(1).unwrap() + plans[1].launched.len()
    );
    assert!(
        sim.hourly_cost() <= 1.05 * plans[0].cost_change,
        "{}",
        sim.describe()
    );
}

#[test]
fn a_node_stays_cordoned_for_a_while_until_its_daemon_pods_are_bound() {
    for (bind_pods, bound_after, cordoned_for) in [
        (true, 20, 20..22),
        (true, 600, 28..32),
        (false, 20, 20..22),
        (false, 600, 28..32),
    ] {
        let mut sim = cluster(&["c6a"], 1);
        sim.configure(|settings| settings.bind_pods = bind_pods);
        // The simulated kube-scheduler leaves these pods alone.
        sim.apply(
            daemon_set("logs")
                .cpu("500m")
                .with(|spec| spec.gated = true),
        );
        sim.apply(daemon_set("elsewhere").select(keys::OS, "windows"));
        sim.apply(deployment("web", 1).cpu("1"));
        sim.expect(mins(2), |sim| {
            sim.cluster()
                .claims()
                .any(|claim| claim.status.conditions.is_true(ConditionType::Initialized))
        });
        let start = sim.now();
        let node = sim.node_names().remove(0);
        let daemon = ObjectKey::pod(sim.cluster().pods().find(|pod| pod.is_daemon()).unwrap());
        sim.after(secs(bound_after), move |sim| {
            sim.edit_pod(&daemon, |pod| {
                std::sync::Arc::make_mut(&mut pod.spec).gated = false
            });
        });
        sim.expect(mins(6), |sim| {
            !joiner_engine::is_landing(sim.cluster().node(&node).unwrap())
        });
        assert!(
            cordoned_for.contains(&sim.now().duration_since(start).as_secs()),
            "{}",
            sim.describe()
        );
    }
}

#[test]
fn an_overlay_that_conflicts_says_so_and_has_no_effect() {
    use joiner_model::{NodeOverlay, Object, PriceChange, Requirement, Selector};
    let mut sim = cluster(&["c6a"], 1);
    sim.configure(|settings| settings.gates.node_overlay = true);
    for (name, types, price) in [
        ("a", &["c6a.large", "c6a.xlarge"][..], 0.001),
        ("b", &["c6a.xlarge"], 9.0),
        ("c", &["c6a.2xlarge"], 9.0),
    ] {
        let selector = Selector(vec![Requirement::new(
            keys::INSTANCE_TYPE,
            joiner_model::Operator::In,
            types.iter().copied(),
        )]);
        let overlay = NodeOverlay {
            name: name.into(),
            selector,
            price: Some(PriceChange::Set(price)),
            ..Default::default()
        };
        sim.apply(Object::NodeOverlay(overlay.into()));
    }
    sim.apply(deployment("web", 1));
    sim.settle();
    let reason = |sim: &Sim, name: &str| match sim
        .cluster()
        .get(&ObjectKey::global(Kind::NodeOverlay, name))
    {
        Some(Object::NodeOverlay(overlay)) => overlay
            .conditions
            .get("ValidationSucceeded")
            .unwrap()
            .reason
            .clone(),
        other => panic!("{other:?}"),
    };
    assert_eq!(
        ["a", "b", "c"].map(|name| reason(&sim, name)),
        ["Conflict", "ValidationSucceeded", "ValidationSucceeded"]
    );
    assert!(
        sim.cluster()
            .claims()
            .all(|claim| !claim.annotations.contains_key(keys::PRICE_OVERLAY_APPLIED))
    );
    sim.delete(&ObjectKey::global(Kind::NodeOverlay, "b"));
    sim.expect(mins(1), |sim| reason(sim, "a") == "ValidationSucceeded");
}

#[test]
fn a_pool_that_rules_out_every_type_says_so() {
    let mut sim = cluster(&["c6a"], 1);
    sim.apply(pool("typo").families(&["c6z"]));
    sim.apply(deployment("web", 1).select(keys::NODE_POOL, "typo"));
    sim.run_for(secs(30));
    let events = sim.log.recorded("NoCompatibleInstanceTypes");
    assert_eq!(
        Vec::from_iter(events.iter().map(|event| &event.object)),
        [&ObjectKey::pool("typo")]
    );
}
