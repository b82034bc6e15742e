//! Topology spread, pod affinity and anti-affinity across a whole plan.

use super::*;

/// Plans a node in each zone whose count is not zero, with that many pods.
fn in_zones(case: &mut Case, spec: &Arc<PodSpec>, counts: [usize; 3]) {
    for (zone, count) in ZONES
        .into_iter()
        .zip(counts)
        .filter(|(_, count)| *count > 0)
    {
        case.buy(zone, &vec![spec; count]);
    }
}

fn spreading(edit: impl FnOnce(&mut PodSpec)) -> Arc<PodSpec> {
    spec("web", |spec| {
        spec.spread.push(spread("web", keys::ZONE));
        edit(spec);
    })
}

#[test]
fn a_spread_counts_the_zones_that_pools_could_launch_in() {
    let two_zones = Requirement::new(keys::ZONE, Operator::In, ["a", "b"]);
    let faults = |spec: Arc<PodSpec>, counts| broken(|case| in_zones(case, &spec, counts));
    assert_eq!(faults(spreading(|_| {}), [2, 1, 1]), "");
    assert_eq!(faults(spreading(|_| {}), [2, 2, 0]), "Spread");
    assert_eq!(
        faults(spreading(|spec| spec.spread[0].required = false), [2, 2, 0]),
        ""
    );
    let selective = |edit: fn(&mut Spread)| {
        spreading(|spec| {
            spec.node_selector.0.push(two_zones.clone());
            edit(&mut spec.spread[0]);
        })
    };
    assert_eq!(faults(selective(|_| {}), [2, 2, 0]), "");
    assert_eq!(
        faults(
            selective(|spread| spread.honor_node_affinity = false),
            [2, 2, 0]
        ),
        "Spread"
    );
    assert_eq!(
        faults(selective(|spread| spread.min_domains = 3), [2, 2, 0]),
        "Spread"
    );
    assert_eq!(
        faults(
            spreading(|spec| spec.spread[0].topology_key = keys::HOSTNAME.into()),
            [2, 2, 2]
        ),
        "Spread"
    );
    assert_eq!(
        faults(
            spreading(|spec| spec.spread[0].topology_key = "rack".into()),
            [1, 0, 0]
        ),
        "NoDomain"
    );
}

#[test]
fn the_values_of_a_pool_that_the_pod_does_not_tolerate_are_no_domains() {
    for (honor_taints, expected) in [(true, ""), (false, "Spread")] {
        let faults = broken(|case| {
            let mut other = case.snapshot.pools[0].clone();
            let pool = Arc::make_mut(&mut other.pool);
            pool.name = "other".into();
            pool.template.taints = vec![Taint::new("t", Effect::NoSchedule)];
            pool.template
                .requirements
                .push(Requirement::new("slice", Operator::In, ["2", "3"]));
            case.snapshot.pools.push(other);
            case.pool()
                .template
                .requirements
                .push(Requirement::equals("slice", "1"));
            let web = spec("web", |spec| {
                spec.spread.push(Spread {
                    honor_taints,
                    ..spread("web", "slice")
                })
            });
            case.buy("a", &[&web; 3]).chosen_labels = [("slice".into(), "1".into())].into();
        });
        assert_eq!(faults, expected);
    }
}

#[test]
fn a_spread_is_not_blamed_for_what_was_there_or_for_pods_without_it() {
    let web = spreading(|_| {});
    for (state, zone, expected) in [
        (NodePhase::Ready, "b", ""),
        (NodePhase::Closed, "a", "Spread"),
        (NodePhase::Leaving, "a", "Spread"),
    ] {
        let faults = broken(|case| {
            case.state_node("h", "a", &[&web; 4]).state = state;
            case.buy(zone, &[&web]);
        });
        assert_eq!(faults, expected);
    }
    assert_eq!(
        broken(|case| _ = case.buy("a", &[&web, &plain("web"), &plain("web")])),
        ""
    );
}

#[test]
fn an_alternative_may_not_change_a_domain() {
    let web = spec("web", |spec| {
        spec.anti_affinity.push(term("web", keys::INSTANCE_TYPE))
    });
    assert_eq!(
        broken(|case| case.buy("a", &[&web]).alternatives.push("small".into())),
        "AlternativeDomain"
    );
}

#[test]
fn anti_affinity_binds_both_ways() {
    let shy = |key| {
        spec("shy", |spec| {
            spec.anti_affinity = vec![term("web", key), term("shy", key)]
        })
    };
    assert_eq!(
        broken(|case| in_zones(case, &shy(keys::ZONE), [1, 1, 1])),
        ""
    );
    assert_eq!(
        broken(|case| in_zones(case, &shy(keys::HOSTNAME), [2, 0, 0])),
        "AntiAffinity"
    );
    assert_eq!(broken(|case| in_zones(case, &shy("rack"), [2, 0, 0])), "");
    for (old, new, zone, expected) in [
        (shy(keys::ZONE), plain("web"), "a", "AntiAffinity"),
        (plain("web"), shy(keys::ZONE), "a", "AntiAffinity"),
        (shy(keys::ZONE), plain("web"), "b", ""),
    ] {
        let faults = broken(|case| {
            case.state_node("h", "a", &[&old, &old]);
            case.buy(zone, &[&new]);
        });
        assert_eq!(faults, expected);
    }
}

#[test]
fn a_term_reaches_the_namespaces_that_it_names_or_selects() {
    let by_label = Selector(vec![Requirement::equals(
        "kubernetes.io/metadata.name",
        "other",
    )]);
    for (namespaces, selector, expected) in [
        (vec![], None, ""),
        (vec!["other".to_owned()], None, "AntiAffinity"),
        (vec![], Some(by_label), "AntiAffinity"),
    ] {
        let faults = broken(|case| {
            Arc::make_mut(&mut case.state_node("h", "a", &[&plain("web")]).pods[0]).namespace =
                "other".into();
            case.put(
                "h",
                &[&spec("shy", |spec| {
                    spec.anti_affinity.push(AffinityTerm {
                        namespaces,
                        namespace_selector: selector,
                        ..term("web", keys::ZONE)
                    })
                })],
            );
        });
        assert_eq!(faults, expected);
    }
}

#[test]
fn affinity_needs_an_order_in_which_each_pod_finds_a_match() {
    let near = |own, other| spec(own, |spec| spec.affinity.push(term(other, keys::ZONE)));
    let together = |specs: &[&Arc<PodSpec>]| {
        broken(|case| specs.iter().for_each(|spec| _ = case.buy("a", &[spec])))
    };
    assert_eq!(
        together(&[&near("c", "b"), &near("b", "a"), &plain("a")]),
        ""
    );
    assert_eq!(together(&[&near("b", "a")]), "Affinity");
    assert_eq!(together(&[&near("b", "a"), &near("a", "b")]), "Affinity");
    assert_eq!(together(&[&near("a", "a"), &near("a", "a")]), "");
    assert_eq!(
        broken(|case| in_zones(case, &near("a", "a"), [1, 1, 0])),
        "Affinity"
    );
    let both = spec("c", |spec| {
        spec.affinity = vec![term("a", keys::ZONE), term("b", keys::ZONE)]
    });
    assert_eq!(
        together(&[&both, &plain("a"), &plain("b")]),
        "Affinity",
        "one pod must match all the terms"
    );
    let apart = broken(|case| {
        case.state_node("h", "b", &[&plain("a")]);
        case.buy("a", &[&near("a", "a")]);
    });
    assert_eq!(apart, "Affinity");
}

#[test]
fn a_daemon_set_satisfies_affinity_on_a_new_node() {
    let faults = |edit: fn(&mut PodSpec)| {
        broken(|case| {
            case.daemon(plain("agent"));
            case.buy("a", &[&spec("web", edit)]);
        })
    };
    assert_eq!(
        faults(|spec| spec.affinity.push(term("agent", keys::HOSTNAME))),
        ""
    );
    assert_eq!(
        faults(|spec| spec.anti_affinity.push(term("agent", keys::HOSTNAME))),
        "AntiAffinity"
    );
}

#[test]
fn the_pod_that_can_follow_no_other_is_the_one_to_go_first() {
    let narrow = spec("narrow", |spec| {
        spec.affinity.push(term("narrow", keys::ZONE))
    });
    let broad = spec("broad", |spec| {
        spec.affinity.push(AffinityTerm {
            selector: Selector::default(),
            ..term("any", keys::ZONE)
        })
    });
    for zone in ["a", "b"] {
        let faults = broken(|case| {
            case.buy(zone, &[&narrow]);
            in_zones(case, &broad, [1, 1, 0]);
        });
        assert_eq!(faults, "", "{zone}");
    }
}
