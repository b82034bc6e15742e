//! The rules that concern a single node, and the purchase of new ones.

use super::*;

/// Checks a plan of one `large` node with three plain pods, after `edit` has changed it.
fn edited(edit: impl FnOnce(&mut Case)) -> String {
    broken(|case| {
        case.buy("a", &[&plain("web"); 3]);
        edit(case);
    })
}

#[test]
fn each_pod_is_there_once_on_a_node_of_its_own_name() {
    assert_eq!(edited(|_| {}), "");
    assert_eq!(
        edited(|case| drop(case.plan.nodes[0].pods.pop())),
        "NotOnce"
    );
    assert_eq!(
        edited(|case| case.plan.unplaced.push(Unplaced {
            pods: case.snapshot.pending.clone(),
            reason: String::new()
        })),
        "NotOnce"
    );
    assert_eq!(
        edited(|case| drop(case.snapshot.pending.pop())),
        "UnknownPod"
    );
    assert_eq!(
        edited(|case| _ = case.state_node("p-0", "a", &[])),
        "NameTaken"
    );
    assert_eq!(
        edited(|case| case.put("nowhere", &[&plain("web")])),
        "UnknownNode"
    );
}

#[test]
fn a_node_must_be_offered_by_its_pool() {
    assert_eq!(edited(|case| case.pool().replicas = Some(1)), "PoolClosed");
    assert_eq!(
        edited(|case| case.snapshot.pools[0].blocked = Some(String::new())),
        "PoolClosed"
    );
    assert_eq!(
        edited(|case| case.plan.nodes[0].offering.zone = "d".into()),
        "NotOffered"
    );
    assert_eq!(
        edited(|case| case.plan.nodes[0].offering.capacity_type = CapacityType::Spot),
        "NotOffered"
    );
    assert_eq!(
        edited(|case| case.plan.nodes[0].offering.price = 7.0),
        "Price"
    );
    assert_eq!(
        edited(
            |case| case.snapshot.unavailable_offerings = [UnavailableOffering {
                zone: Some("a".into()),
                ..UnavailableOffering::default()
            }]
            .into()
        ),
        "Unavailable"
    );
    assert_eq!(
        edited(
            |case| case.pool().template.requirements = vec![Requirement::equals(keys::ZONE, "b")]
        ),
        "PoolRequirement"
    );
    assert_eq!(
        edited(|case| case.pool().template.labels = [(keys::ZONE.into(), "b".into())].into()),
        "PoolRequirement"
    );
    assert_eq!(
        edited(|case| case.plan.nodes[0].chosen_labels = [("team".into(), "a".into())].into()),
        "LabelNotOpen"
    );
    assert_eq!(
        edited(|case| Arc::make_mut(&mut case.snapshot.settings).priority_cutoff = Some(1)),
        "PriorityCutoff"
    );
}

#[test]
fn every_alternative_must_hold_the_pods_beside_its_own_daemons() {
    assert_eq!(
        edited(|case| case.plan.nodes[0].alternatives.push("small".into())),
        "Resource"
    );
    assert_eq!(
        edited(|case| case.plan.nodes[0].alternatives.push("unknown".into())),
        "NotOffered"
    );
    for (daemon_type, expected) in [("small", "Resource"), ("large", "")] {
        let faults = broken(|case| {
            case.daemon(spec("agent", |spec| {
                spec.node_selector.0 = vec![Requirement::equals(keys::INSTANCE_TYPE, daemon_type)]
            }));
            case.buy("a", &[&plain("web"); 2])
                .alternatives
                .push("small".into());
        });
        assert_eq!(faults, expected);
    }
    assert_eq!(
        broken(|case| case.buy("a", &[]).alternatives.insert(0, "small".into())),
        "AlternativeOrder"
    );
}

#[test]
fn min_values_hold_unless_they_may_be_relaxed() {
    for (relaxed, best_effort, expected) in [
        (false, true, "MinValues"),
        (true, false, "MinValues"),
        (true, true, ""),
    ] {
        let faults = edited(|case| {
            let any_type = Requirement {
                key: keys::INSTANCE_TYPE.into(),
                operator: Operator::Exists,
                values: Vec::new(),
                min_values: Some(2),
            };
            case.pool().template.requirements.push(any_type);
            case.plan.nodes[0].min_values_relaxed = relaxed;
            Arc::make_mut(&mut case.snapshot.settings).min_values_best_effort = best_effort;
        });
        assert_eq!(faults, expected);
    }
}

#[test]
fn limits_count_state_nodes_and_the_largest_alternative() {
    for (resource, limit, expected) in [
        ("cpu", 16_000, ""),
        ("cpu", 15_999, "Limit"),
        ("nodes", 1, "Limit"),
        ("nvidia.com/gpu", 0, ""),
    ] {
        for whole_cluster in [false, true] {
            let faults = broken(|case| {
                let limits = if whole_cluster {
                    &mut Arc::make_mut(&mut case.snapshot.settings).cluster_limits
                } else {
                    &mut case.pool().limits
                };
                limits.insert(resource.into(), limit);
                case.state_node("old", "a", &[]).state = NodePhase::Leaving;
                let node = case.buy("a", &[]);
                node.instance_type = "small".into();
                node.offering.price = 2.0;
                node.alternatives.insert(0, "small".into());
            });
            assert_eq!(faults, expected, "{resource} {limit}");
        }
    }
}

#[test]
fn a_reservation_has_only_its_free_slots() {
    for (nodes, expected) in [(1, ""), (2, "ReservationFull")] {
        let faults = broken(|case| {
            let reservation = Some(Box::new(Reservation {
                id: "cr-1".into(),
                free_slots: 1,
                ..Reservation::default()
            }));
            let held = Offering {
                zone: "a".into(),
                capacity_type: CapacityType::Reserved,
                reservation,
                ..Offering::default()
            };
            Arc::make_mut(&mut case.snapshot.pools[0].types)[1]
                .offerings
                .push(held.clone());
            (0..nodes).for_each(|_| case.buy("a", &[]).offering = held.clone());
        });
        assert_eq!(faults, expected);
    }
}

#[test]
fn selectors_taints_and_ports_are_obeyed() {
    let alone = |spec: Arc<PodSpec>| broken(|case| _ = case.buy("a", &[&spec]));
    assert_eq!(
        alone(spec("web", |spec| spec.node_terms = vec![
            app("x"),
            Selector(vec![Requirement::equals(keys::ZONE, "a")])
        ])),
        ""
    );
    assert_eq!(
        alone(spec("web", |spec| spec.node_terms = vec![app("x")])),
        "NodeAffinity"
    );
    assert_eq!(
        alone(spec("web", |spec| spec.requests.set(keys::NVIDIA_GPU, 1))),
        "Resource"
    );
    assert_eq!(
        edited(|case| case
            .pool()
            .template
            .taints
            .push(Taint::new("t", Effect::NoExecute))),
        "Taint"
    );
    assert_eq!(
        edited(|case| case
            .pool()
            .template
            .taints
            .push(Taint::new("t", Effect::PreferNoSchedule))),
        ""
    );
    assert_eq!(
        edited(|case| case
            .pool()
            .template
            .startup_taints
            .push(Taint::new("t", Effect::NoSchedule))),
        ""
    );
    let listening = spec("web", |spec| {
        spec.host_ports.push(HostPort {
            protocol: "TCP".into(),
            port: 80,
            address: None,
        })
    });
    assert_eq!(
        broken(|case| _ = case.buy("a", &[&listening; 2])),
        "HostPort"
    );
    let beside_daemon = broken(|case| {
        case.daemon(listening.clone());
        case.buy("a", &[&listening]);
    });
    assert_eq!(beside_daemon, "HostPort");
}

#[test]
fn volumes_must_exist_be_in_reach_and_be_few_enough() {
    for (claims, zone, expected) in [
        (&["one"][..], "a", ""),
        (&["one"], "b", "VolumeAffinity"),
        (&["one", "two"], "a", "VolumeLimit"),
        (&["three"], "a", "Claim"),
    ] {
        let faults = broken(|case| {
            let storage = Arc::make_mut(&mut case.snapshot.storage);
            let node_terms = vec![Selector(vec![Requirement::equals(keys::ZONE, "a")])];
            for name in ["one", "two"] {
                storage.claims.insert(
                    format!("default/{name}"),
                    VolumeClaim {
                        volume_name: Some(name.into()),
                        ..VolumeClaim::default()
                    },
                );
                storage.volumes.insert(
                    name.into(),
                    Volume {
                        driver: Some(keys::EBS_DRIVER.into()),
                        node_terms: node_terms.clone(),
                        ..Volume::default()
                    },
                );
            }
            Arc::make_mut(&mut case.buy(zone, &[&plain("db")]).pods[0]).volume_claims =
                claims.iter().map(ToString::to_string).collect();
        });
        assert_eq!(faults, expected);
    }
}

#[test]
fn a_state_node_takes_what_its_state_and_room_allow() {
    let states = [
        (NodePhase::Ready, ""),
        (NodePhase::Booting, "Resource"),
        (NodePhase::Closed, "NodeClosed"),
        (NodePhase::Leaving, "NodeClosed"),
    ];
    for (state, expected) in states {
        let faults = broken(|case| {
            case.daemon(plain("agent"));
            let state_node = case.state_node("h", "a", &[&plain("web"); 7]);
            state_node.state = state;
            state_node.allocatable.memory = -1;
            case.put("h", &[&plain("web")]);
        });
        assert_eq!(faults, expected);
    }
}

#[test]
fn a_fallback_zone_must_suit_the_pool_and_the_pods() {
    let in_a = || Requirement::equals(keys::ZONE, "a");
    let with_fallback = |edit: &dyn Fn(&mut Case)| {
        edited(|case| {
            edit(case);
            let last = case.plan.nodes.last_mut().unwrap();
            last.fallback_zones = vec!["b".into()];
        })
    };
    assert_eq!(with_fallback(&|_| {}), "");
    assert_eq!(
        with_fallback(&|case| case.pool().template.requirements.push(in_a())),
        "FallbackZone"
    );
    let zonal = spec("zonal", |spec| spec.node_selector = Selector(vec![in_a()]));
    assert_eq!(
        with_fallback(&|case| {
            case.buy("a", &[&zonal]);
        }),
        "FallbackZone"
    );
}
