//! Plans count what users really pay, and are not made fragile to save money.

use std::sync::Arc;

use joiner_model::*;

use crate::support::*;

fn spot_pool() -> PoolSupply {
    with_spot(
        family_pool("default", &["c5", "c6a", "c6i", "m5", "m6a", "m6i", "r6a"]),
        0.4,
        |_| true,
    )
}

fn bought(plan: &Plan, capacity_type: CapacityType) -> Vec<&PlannedNode> {
    plan.nodes
        .iter()
        .filter(|node| node.offering.capacity_type == capacity_type)
        .collect()
}

fn web(count: usize) -> [Vec<Arc<Pod>>; 1] {
    [replicas(count, app("web", 1000, 1024))]
}

#[test]
fn reservations_go_first_slot_by_slot() {
    let mut supply = spot_pool();
    let instance_type = Arc::make_mut(&mut supply.types)
        .iter_mut()
        .find(|instance_type| instance_type.name == "m5.xlarge")
        .unwrap();
    for (id, free_slots) in [("cr-1", 2), ("cr-2", 1), ("cr-3", 0)] {
        let reservation = Some(Box::new(Reservation {
            id: id.into(),
            free_slots,
            ..Default::default()
        }));
        let reserved = Offering {
            capacity_type: CapacityType::Reserved,
            price: 2e-8,
            reservation,
            ..instance_type.offerings[0].clone()
        };
        instance_type.offerings.push(reserved);
    }
    let plan = full_plan(&snapshot([supply], web(20)));
    assert_eq!(
        bought(&plan, CapacityType::Reserved)
            .iter()
            .map(|node| node.pods.len())
            .collect::<Vec<_>>(),
        [3, 3, 3]
    );
    assert!(plan.lower_bound <= plan.hourly_cost());
}

#[test]
fn reserved_instances_are_filled_before_spot_is_bought() {
    let commitment = Commitment::ReservedInstances {
        instance_type: "m5.2xlarge".into(),
        zone: Some(ZONES[1].into()),
        count: 2,
    };
    let before = with_settings(snapshot([spot_pool()], web(30)), |settings| {
        settings.commitments = vec![commitment]
    });
    let plan = full_plan(&before);
    let paid = bought(&plan, CapacityType::OnDemand);
    assert_eq!(
        paid.iter()
            .map(|node| (node.offering.zone.as_str(), &node.alternatives[..]))
            .collect::<Vec<_>>(),
        [(ZONES[1], &["m5.2xlarge".to_owned()][..]); 2]
    );
    paid.iter()
        .for_each(|node| assert_close(node.extras.committed, node.offering.price));

    let later = Snapshot {
        pending: replicas(30, app("more", 1000, 1024)),
        ..carried_out(&before, &plan, NodePhase::Ready)
    };
    assert_eq!(bought(&full_plan(&later), CapacityType::OnDemand).len(), 0);
}

#[test]
fn a_savings_plan_is_used_up_in_its_family() {
    let commitment = Commitment::SavingsPlan {
        family: Some("m6i".into()),
        hourly: 1.2,
    };
    let plan = full_plan(&with_settings(
        snapshot([spot_pool()], web(100)),
        |settings| settings.commitments = vec![commitment],
    ));
    let paid = bought(&plan, CapacityType::OnDemand);
    assert!(
        paid.iter()
            .flat_map(|node| &node.alternatives)
            .all(|name| name.starts_with("m6i."))
    );
    assert_close(paid.iter().map(|node| node.extras.committed).sum(), 1.152);
}

#[test]
fn a_cost_for_each_node_buys_fewer_nodes() {
    let pods = || {
        [
            replicas(1, app("large", 3000, 3072)),
            replicas(1, app("small", 1000, 1024)),
        ]
    };
    let supply = edited(family_pool("default", &["c6a"]), |pool| {
        pool.settings.node_cost = 0.1
    });
    let plan = full_plan(&snapshot([supply], pods()));
    assert_eq!(
        (types(&plan), plan.nodes[0].extras.node_cost),
        (vec!["c6a.2xlarge"], 0.1)
    );
    assert_close(plan.hourly_cost(), 0.306);
}

#[test]
fn at_equal_cost_fewer_nodes_win() {
    assert_eq!(
        types(&full_plan(&snapshot(
            [family_pool("default", &["c6a"])],
            [replicas(4, app("web", 1900, 0))]
        ))),
        ["c6a.2xlarge"]
    );
}

#[test]
fn a_burstable_type_pays_for_cpu_above_its_baseline() {
    let one_pod = |millicores| {
        full_plan(&snapshot(
            [family_pool("default", &["t3a", "c6a"])],
            [replicas(1, app("web", millicores, 2048))],
        ))
    };
    assert_eq!(types(&one_pod(1900)), ["c6a.large"]);
    let plan = one_pod(600);
    assert_eq!(types(&plan), ["t3a.medium"]);
    assert_close(plan.hourly_cost(), 0.0376);
    assert_close(plan.nodes[0].extras.burst_surcharge, 0.2 * 0.05);
}

#[test]
fn headroom_is_left_free() {
    let plan = full_plan(&snapshot(
        [edited(family_pool("default", &["c6a"]), |pool| {
            pool.settings.headroom = 0.25
        })],
        web(50),
    ));
    assert!(
        plan.nodes
            .iter()
            .all(|node| node.requests.cpu * 4 <= node.allocatable.cpu * 3)
    );
}

#[test]
fn without_binding_kube_scheduler_gets_slack() {
    let pods = [
        replicas(60, app("small", 250, 256)),
        replicas(15, app("large", 1000, 256)),
    ];
    let plan = full_plan(&with_settings(
        snapshot([family_pool("default", &["c6a"])], pods),
        |settings| settings.bind_pods = false,
    ));
    assert!(
        plan.nodes
            .iter()
            .all(|node| node.allocatable.cpu - node.requests.cpu
                >= (node.allocatable.cpu / 10).min(1000))
    );
}

#[test]
fn one_workloads_share_of_a_node_can_be_capped() {
    let supply = edited(family_pool("default", &["c6a"]), |pool| {
        pool.settings.max_workload_share = Some(0.3)
    });
    let plan = full_plan(&snapshot(
        [supply],
        ["a", "b", "c", "d"].map(|name| replicas(12, app(name, 500, 256))),
    ));
    for node in &plan.nodes {
        let most = ["a", "b", "c", "d"]
            .map(|name| {
                by_node(&plan, name)
                    .get(node.name.as_str())
                    .copied()
                    .unwrap_or(0)
            })
            .into_iter()
            .max()
            .unwrap();
        assert!(most == 1 || most as i64 * 500 * 10 <= node.allocatable.cpu * 3);
    }
}

#[test]
fn replicas_on_one_node_get_a_warning() {
    let plan = full_plan(&snapshot(
        [family_pool("default", &["c6a"])],
        [
            replicas(3, app("web", 100, 0)),
            replicas(1, app("one", 100, 0)),
        ],
    ));
    assert_eq!(
        warnings(&plan),
        ["one node holds all replicas of default/web: a spread or anti-affinity would part them"]
    );
}

#[test]
fn spot_waits_for_the_floor_of_on_demand_nodes() {
    let pods = replicas(
        5,
        PodSpec {
            anti_affinity: vec![term(keys::HOSTNAME, "web")],
            ..app("web", 100, 0)
        },
    );
    let plan = full_plan(&snapshot(
        [edited(spot_pool(), |pool| {
            pool.settings.on_demand_floor = OnDemandFloor::Nodes(2)
        })],
        [pods],
    ));
    assert_eq!(
        (
            bought(&plan, CapacityType::OnDemand).len(),
            bought(&plan, CapacityType::Spot).len()
        ),
        (2, 3)
    );
}

#[test]
fn the_clusters_limit_covers_all_pools() {
    let snapshot = snapshot(
        [family_pool("a", &["c6a"]), family_pool("b", &["m6a"])],
        web(20),
    );
    let plan = plan(&with_settings(snapshot, |settings| {
        settings.cluster_limits = [(keys::CPU.into(), 16_000)].into()
    }));
    assert_eq!(
        left(&plan),
        (
            5,
            "nearest NodePool b: another node would pass the cluster's limit (limits.cpu: 16)"
        )
    );
}

#[test]
fn pods_below_the_cutoff_take_only_the_room_that_is_there() {
    let before = with_settings(
        snapshot([family_pool("default", &["c6a"])], web(1)),
        |settings| settings.priority_cutoff = Some(-10),
    );
    let pending = replicas(
        3,
        PodSpec {
            priority: -20,
            ..app("filler", 900, 0)
        },
    );
    let plan = plan(&Snapshot {
        pending,
        ..carried_out(&before, &full_plan(&before), NodePhase::Ready)
    });
    assert_eq!((plan.nodes.len(), plan.placements[0].pods.len()), (0, 1));
    assert_eq!(
        left(&plan),
        (
            2,
            "no node has room, and its priority -20 is below -10, the least that gets a new one"
        )
    );
}

#[test]
fn nodes_that_could_be_anywhere_are_spread_over_the_zones() {
    let pods = replicas(
        6,
        PodSpec {
            anti_affinity: vec![term(keys::HOSTNAME, "web")],
            ..app("web", 100, 0)
        },
    );
    assert_eq!(
        by_zone(
            &full_plan(&snapshot([family_pool("default", &["c6a"])], [pods])),
            "web"
        ),
        ZONES.map(|zone| (zone, 2)).into()
    );
}
