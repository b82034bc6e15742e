//! Scheduling rules: a plan is legal, places every pod that can be placed, and honours preferences.

mod corners;
mod future_daemons;
mod rearranging;

use std::sync::Arc;

use joiner_model::*;

use crate::support::*;

fn general() -> PoolSupply {
    family_pool("default", &["c6a", "m6a", "r6a"])
}

fn preference<T>(weight: i32, term: T) -> Weighted<T> {
    Weighted { weight, term }
}

fn sorted_counts<K>(counts: std::collections::BTreeMap<K, usize>) -> Vec<usize> {
    itertools::sorted(counts.into_values()).collect()
}

#[test]
fn a_spread_fills_every_zone_that_a_pool_could_launch_in() {
    let spec = PodSpec {
        spread: vec![spread(keys::ZONE, "web")],
        ..app("web", 500, 512)
    };
    assert_eq!(
        sorted_counts(by_zone(
            &full_plan(&snapshot([general()], [replicas(8, spec)])),
            "web"
        )),
        [2, 3, 3]
    );
}

#[test]
fn a_spread_makes_up_for_the_pods_that_run() {
    let running = replicas(
        4,
        PodSpec {
            node_selector: only(keys::ZONE, ZONES[0]),
            ..app("web", 100, 0)
        },
    );
    let before = snapshot([general()], [running]);
    let pending = replicas(
        12,
        PodSpec {
            spread: vec![spread(keys::ZONE, "web")],
            ..app("web", 100, 0)
        },
    )
    .split_off(4);
    let plan = full_plan(&Snapshot {
        pending,
        ..carried_out(&before, &full_plan(&before), NodePhase::Ready)
    });
    assert_eq!(by_zone(&plan, "web"), [(ZONES[1], 4), (ZONES[2], 4)].into());
}

#[test]
fn a_spread_over_an_open_label_splits_spot_and_on_demand() {
    let on_demand = pool(
        "firm",
        [one_of(FAMILY, &["c6a"]), one_of("capacity-spread", &["1"])],
    );
    let cheap = with_spot(
        pool(
            "cheap",
            [
                one_of(FAMILY, &["c6a"]),
                one_of("capacity-spread", &["2", "3", "4"]),
            ],
        ),
        0.4,
        |_| true,
    );
    let spec = PodSpec {
        spread: vec![spread("capacity-spread", "web")],
        ..app("web", 500, 0)
    };
    let plan = full_plan(&snapshot([on_demand, cheap], [replicas(12, spec)]));
    assert_eq!(
        count_by(&plan, "web", |node| node.pool.as_str()),
        [("cheap", 9), ("firm", 3)].into()
    );
}

#[test]
fn pods_tied_to_zones_wait_their_turn_under_a_spread() {
    let pinned = |zone| PodSpec {
        node_selector: only(keys::ZONE, zone),
        spread: vec![Spread {
            honor_node_affinity: false,
            ..spread(keys::ZONE, "db")
        }],
        ..app("db", 100, 0)
    };
    let pods = ZONES
        .into_iter()
        .enumerate()
        .map(|(at, zone)| replicas(3 * at + 3, pinned(zone)).split_off(3 * at));
    assert_eq!(
        sorted_counts(by_zone(&full_plan(&snapshot([general()], pods)), "db")),
        [3, 3, 3]
    );
}

#[test]
fn a_limit_leaves_a_spread_legal() {
    let supply = edited(general(), |pool| {
        pool.limits = [(keys::NODES.into(), 2)].into()
    });
    let spec = PodSpec {
        spread: vec![spread(keys::ZONE, "web")],
        ..app("web", 100, 0)
    };
    let plan = plan(&snapshot([supply], [replicas(9, spec)]));
    assert_eq!(sorted_counts(by_zone(&plan, "web")), [1, 1]);
    assert_eq!(
        left(&plan),
        (
            7,
            "NodePool default: another node would pass its limit (limits.nodes: 2)"
        )
    );
}

#[test]
fn a_limit_on_nodes_is_spent_on_nodes_that_hold_everything() {
    let supply = edited(general(), |pool| {
        pool.limits = [(keys::NODES.into(), 1)].into()
    });
    let pods = [
        replicas(1, app("large", 3000, 3072)),
        replicas(1, app("small", 1000, 1024)),
    ];
    assert_eq!(
        types(&full_plan(&snapshot([supply], pods))),
        ["c6a.2xlarge"]
    );
}

#[test]
fn a_heavier_pool_is_used_up_to_its_limit() {
    let first = edited(family_pool("first", &["r6a"]), |pool| {
        pool.weight = 10;
        pool.limits = [(keys::CPU.into(), 8000)].into();
    });
    let plan = full_plan(&snapshot(
        [first, family_pool("second", &["c6a"])],
        [replicas(20, app("web", 1000, 512))],
    ));
    assert_eq!(
        count_by(&plan, "web", |node| node.pool.as_str()),
        [("first", 7), ("second", 13)].into()
    );
}

#[test]
fn hostname_affinity_puts_each_pod_beside_a_matching_one() {
    let cache = PodSpec {
        anti_affinity: vec![term(keys::HOSTNAME, "cache")],
        ..app("cache", 1500, 0)
    };
    let web = PodSpec {
        affinity: vec![term(keys::HOSTNAME, "cache")],
        anti_affinity: vec![term(keys::HOSTNAME, "web")],
        ..app("web", 2000, 0)
    };
    let plan = full_plan(&snapshot(
        [general()],
        [replicas(3, web), replicas(3, cache)],
    ));
    assert_eq!(types(&plan), ["c6a.xlarge"; 3]);
}

#[test]
fn affinity_to_a_daemon_picks_the_nodes_that_run_it() {
    let pods = replicas(
        2,
        PodSpec {
            affinity: vec![AffinityTerm {
                namespaces: vec!["kube-system".into()],
                ..term(keys::HOSTNAME, "agent")
            }],
            ..app("web", 100, 0)
        },
    );
    let mut snapshot = snapshot([general()], [pods]);
    snapshot.daemon_sets.push(daemon(PodSpec {
        node_selector: only(FAMILY, "r6a"),
        ..app("agent", 100, 0)
    }));
    assert_eq!(types(&full_plan(&snapshot)), ["r6a.large"]);
}

#[test]
fn a_running_pods_anti_affinity_binds_newcomers() {
    let loner = PodSpec {
        anti_affinity: vec![term(keys::ZONE, "web")],
        node_selector: only(keys::ZONE, ZONES[0]),
        ..app("loner", 100, 0)
    };
    let before = snapshot([general()], [replicas(1, loner)]);
    let after = Snapshot {
        pending: replicas(2, app("web", 100, 0)),
        ..carried_out(&before, &full_plan(&before), NodePhase::Ready)
    };
    let plan = full_plan(&after);
    assert_eq!(
        (plan.placements.len(), by_zone(&plan, "web").get(ZONES[0])),
        (0, None)
    );
}

#[test]
fn state_nodes_are_filled_before_anything_is_bought() {
    let before = snapshot([general()], [replicas(1, app("first", 2500, 0))]);
    let after = Snapshot {
        pending: replicas(3, app("web", 700, 0)),
        ..carried_out(&before, &full_plan(&before), NodePhase::Ready)
    };
    let plan = full_plan(&after);
    assert_eq!(
        (plan.placements[0].pods.len(), types(&plan)),
        (2, vec!["c6a.large"])
    );
}

#[test]
fn host_ports_take_a_node_each_unless_their_addresses_differ() {
    let on = |name, address: &str| {
        replicas(
            1,
            PodSpec {
                host_ports: vec![HostPort {
                    address: address.parse().ok(),
                    ..port(80)
                }],
                ..app(name, 100, 0)
            },
        )
    };
    let plan = full_plan(&snapshot(
        [general()],
        [on("one", "10.0.0.1"), on("two", "10.0.0.2"), on("all", "")],
    ));
    assert_eq!(
        (plan.nodes.len(), by_node(&plan, "one")),
        (2, by_node(&plan, "two"))
    );
}

#[test]
fn volume_attachments_are_counted_on_new_nodes() {
    let volume = Volume {
        driver: Some(keys::EBS_DRIVER.into()),
        ..Default::default()
    };
    let plan = full_plan(&with_volumes(
        snapshot([general()], [replicas(12, app("db", 10, 0))]),
        8,
        &volume,
    ));
    assert!(plan.nodes.len() >= 4 && plan.nodes.iter().all(|node| node.pods.len() <= 3));
}

#[test]
fn neuron_pods_get_neuron_nodes_and_others_share_them() {
    let pods = [
        replicas(1, asking(app("model", 1000, 0), "aws.amazon.com/neuron", 1)),
        replicas(2, app("web", 1000, 0)),
    ];
    assert_eq!(
        types(&full_plan(&snapshot([pool("default", [])], pods))),
        ["inf2.xlarge"]
    );
}

#[test]
fn preferences_come_before_price() {
    let spec = PodSpec {
        preferred_anti_affinity: vec![preference(1, term(keys::HOSTNAME, "web"))],
        preferred_node_terms: vec![preference(1, only(FAMILY, "r6a"))],
        ..app("web", 100, 0)
    };
    let snapshot = snapshot([general()], [replicas(3, spec)]);
    assert_eq!(types(&full_plan(&snapshot)), ["r6a.large"; 3]);
    assert_eq!(
        types(&full_plan(&with_settings(snapshot, |settings| settings
            .ignore_preferences =
            true))),
        ["c6a.large"]
    );
}

#[test]
fn preferences_are_kept_as_far_as_they_can_be() {
    let spec = PodSpec {
        preferred_anti_affinity: vec![preference(1, term(keys::ZONE, "web"))],
        ..app("web", 100, 0)
    };
    assert_eq!(
        by_zone(
            &full_plan(&snapshot([general()], [replicas(5, spec)])),
            "web"
        )
        .len(),
        3
    );

    let preferences = vec![
        preference(10, only(FAMILY, "m6a")),
        preference(90, only(FAMILY, "x9")),
        preference(50, only(FAMILY, "r6a")),
    ];
    let pods = replicas(
        1,
        PodSpec {
            preferred_node_terms: preferences,
            ..app("web", 100, 0)
        },
    );
    assert_eq!(
        types(&full_plan(&snapshot([general()], [pods]))),
        ["r6a.large"]
    );
}

#[test]
fn a_preference_gives_way_to_a_limit() {
    let supply = edited(general(), |pool| {
        pool.limits = [(keys::NODES.into(), 2)].into()
    });
    let spec = PodSpec {
        preferred_anti_affinity: vec![preference(1, term(keys::HOSTNAME, "web"))],
        ..app("web", 100, 0)
    };
    assert_eq!(
        by_node(&full_plan(&snapshot([supply], [replicas(6, spec)])), "web").len(),
        2
    );
}

#[test]
fn required_terms_are_tried_in_their_order() {
    let terms = ["x9", "r6a", "c6a"]
        .map(|family| only(FAMILY, family))
        .into();
    let pods = replicas(
        1,
        PodSpec {
            node_terms: terms,
            ..app("web", 100, 0)
        },
    );
    assert_eq!(
        types(&full_plan(&snapshot([general()], [pods]))),
        ["r6a.large"]
    );
}

#[test]
fn a_prefer_no_schedule_taint_is_the_last_resort() {
    let taint = Taint::new("spare", Effect::PreferNoSchedule);
    let spare = edited(family_pool("spare", &["c6a"]), |pool| {
        pool.template.taints.push(taint)
    });
    let pods = replicas(1, app("web", 100, 0));
    assert_eq!(
        types(&full_plan(&snapshot(
            [spare.clone(), family_pool("dear", &["r6a"])],
            [pods.clone()]
        ))),
        ["r6a.large"]
    );
    assert_eq!(types(&full_plan(&snapshot([spare], [pods]))), ["c6a.large"]);
}

#[test]
fn windows_nodes_are_bound_by_addresses_and_spared_linux_pods() {
    let spec = serde_json::json!({"amiSelectorTerms": [{"alias": "windows2022@latest"}]});
    let class = NodeClass {
        spec: serde_json::from_value(spec).unwrap(),
        ..Default::default()
    };
    let large = || [one_of(keys::INSTANCE_TYPE, &["m5.large"])];
    let pools = [
        PoolSupply {
            types: types_of(&class),
            ..pool("windows", large())
        },
        pool("linux", large()),
    ];
    let iis = PodSpec {
        node_selector: only(keys::OS, "windows"),
        ..asking(app("iis", 10, 0), keys::WINDOWS_ADDRESS, 1)
    };
    let plan = full_plan(&snapshot(
        pools,
        [replicas(19, iis), replicas(1, app("web", 10, 0))],
    ));
    assert_eq!(by_node(&plan, "iis").len(), 3);
    assert_eq!(by_node(&plan, "web"), [("linux-1", 1)].into());
}

#[test]
fn min_values_are_listed_or_knowingly_missed() {
    let varied = pool(
        "default",
        [Requirement {
            min_values: Some(3),
            ..one_of(FAMILY, &["c6a", "m6a", "r6a"])
        }],
    );
    let plan = full_plan(&snapshot(
        [varied.clone()],
        [replicas(1, app("web", 100, 0))],
    ));
    assert_eq!(
        plan.nodes[0].alternatives,
        ["c6a.large", "m6a.large", "r6a.large"]
    );

    let narrow = snapshot(
        [varied],
        [replicas(
            1,
            PodSpec {
                node_selector: only(FAMILY, "c6a"),
                ..app("web", 100, 0)
            },
        )],
    );
    assert!(
        left(&crate::support::plan(&narrow))
            .1
            .ends_with("fewer than 3 values of karpenter.k8s.aws/instance-family (minValues)")
    );
    assert!(
        full_plan(&with_settings(narrow, |settings| settings
            .min_values_best_effort =
            true))
        .nodes[0]
            .min_values_relaxed
    );
}

#[test]
fn an_unavailable_offering_is_passed_over() {
    let mut snapshot = snapshot([general()], [replicas(1, app("web", 100, 0))]);
    snapshot.unavailable_offerings.insert(UnavailableOffering {
        instance_type: Some("c6a.large".into()),
        ..Default::default()
    });
    assert_eq!(types(&full_plan(&snapshot)), ["m6a.large"]);
}

#[test]
fn absurd_requests_overflow_nothing() {
    let huge = PodSpec {
        requests: Resources {
            cpu: i64::MAX,
            memory: i64::MAX,
            pods: 1,
            ..Default::default()
        },
        ..app("huge", 0, 0)
    };
    let mut snapshot = snapshot(
        [general()],
        [replicas(3, huge), replicas(40, app("nothing", 0, 0))],
    );
    Arc::make_mut(&mut snapshot.pools[0].pool).limits = [(keys::CPU.into(), i64::MAX)].into();
    let plan = plan(&snapshot);
    assert_eq!(
        (left(&plan).0, by_node(&plan, "nothing").values().sum()),
        (3, 40)
    );
}

#[test]
fn many_distinct_pods_are_all_placed_near_the_bound() {
    let pods = (0..2700).map(|index| {
        replicas(
            1,
            app(&format!("app{index}"), 100 + index % 900, 200 + index),
        )
    });
    let plan = full_plan(&snapshot([general()], pods));
    assert!(
        plan.hourly_cost() < 1.03 * plan.lower_bound,
        "{} against {}",
        plan.hourly_cost(),
        plan.lower_bound
    );
}
