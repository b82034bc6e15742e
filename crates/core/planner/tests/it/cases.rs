//! Situations from Karpenter's bug reports, each with the answer that its reporter wanted.

use std::sync::Arc;

use joiner_catalog::{DiscoveredCapacity, InstanceTypeInputs};
use joiner_model::*;

use crate::support::*;

#[test]
fn two_small_gpu_nodes_beat_one_that_holds_both_pods() {
    let pods = replicas(2, asking(app("model", 2000, 13 << 10), keys::NVIDIA_GPU, 1));
    let plan = full_plan(&snapshot([family_pool("gpu", &["g5"])], [pods]));
    assert_eq!(types(&plan), ["g5.xlarge", "g5.xlarge"]);
    assert_close(plan.hourly_cost(), 2.012);
}

#[test]
fn two_sizes_beat_rounding_up_to_one() {
    let pods = [
        replicas(1, app("large", 3000, 3072)),
        replicas(1, app("small", 1000, 1024)),
    ];
    let plan = full_plan(&snapshot([family_pool("default", &["c6a"])], pods));
    assert_eq!(types(&plan), ["c6a.large", "c6a.xlarge"]);
    assert_close(plan.hourly_cost(), 0.2295);
}

#[test]
fn unweighted_pools_compete_on_price_with_their_daemons() {
    let small = pool("small", [one_of(keys::INSTANCE_TYPE, &["c6i.large"])]);
    let big = pool(
        "big",
        [
            one_of(FAMILY, &["c6i"]),
            Requirement::new(keys::INSTANCE_TYPE, Operator::NotIn, ["c6i.large"]),
        ],
    );
    let mut snapshot = snapshot([small, big], [replicas(40, app("web", 700, 0))]);
    snapshot.daemon_sets.push(daemon(app("agent", 1000, 0)));
    assert_close(full_plan(&snapshot).hourly_cost(), 1.36);
}

#[test]
fn nodes_do_not_grow_out_of_the_spot_market() {
    let supply = with_spot(family_pool("default", &["c6a"]), 0.6, |found| {
        found.capacity.cpu <= 32_000
    });
    let plan = full_plan(&snapshot([supply], [replicas(60, app("web", 1000, 1024))]));
    assert!(
        plan.nodes
            .iter()
            .all(|node| node.offering.capacity_type == CapacityType::Spot)
    );
    assert!(plan.hourly_cost() <= 1.55, "{}", plan.hourly_cost());
}

#[test]
fn a_daemon_counts_only_on_the_types_that_it_selects() {
    let on = |operator, cpus| {
        Selector(vec![Requirement::new(
            "karpenter.k8s.aws/instance-cpu",
            operator,
            [cpus],
        )])
    };
    let mut snapshot = snapshot(
        [family_pool("default", &["c6i"])],
        [replicas(1, app("web", 1000, 0))],
    );
    snapshot.daemon_sets = vec![
        daemon(PodSpec {
            node_terms: vec![on(Operator::Lt, "9")],
            ..app("light", 200, 0)
        }),
        daemon(PodSpec {
            node_terms: vec![on(Operator::Gt, "8")],
            ..app("heavy", 3000, 0)
        }),
    ];
    let plan = full_plan(&snapshot);
    assert_eq!(
        (types(&plan), plan.nodes[0].requests.cpu),
        (vec!["c6i.large"], 1200)
    );
}

#[test]
fn a_port_that_a_daemon_holds_everywhere_launches_nothing() {
    let pods = replicas(
        1,
        PodSpec {
            host_ports: vec![port(8080)],
            ..app("web", 100, 0)
        },
    );
    let mut snapshot = snapshot([family_pool("default", &["c6a"])], [pods]);
    snapshot.daemon_sets.push(daemon(PodSpec {
        host_ports: vec![port(8080)],
        ..app("proxy", 100, 0)
    }));
    let plan = plan(&snapshot);
    assert_eq!(plan.nodes, []);
    assert_eq!(
        left(&plan),
        (
            1,
            "NodePool default: DaemonSet kube-system/proxy takes host port 8080/TCP on each of \
             its nodes"
        )
    );
}

/// Returns the pool as it is after a real node of one type has reported this much allocatable
/// memory.
fn having_seen(
    supply: PoolSupply,
    class: &NodeClass,
    instance_type: &str,
    mebibytes: i64,
) -> PoolSupply {
    let estimate = types_of(class)
        .iter()
        .find(|found| found.name == instance_type)
        .unwrap()
        .clone();
    let allocatable = Resources {
        memory: mebibytes << 20,
        ..estimate.allocatable.clone()
    };
    let memory = estimate.capacity.memory + allocatable.memory - estimate.allocatable.memory;
    let mut observed = DiscoveredCapacity::default();
    observed.record(
        class,
        instance_type,
        &Resources {
            memory,
            ..estimate.capacity
        },
        &allocatable,
    );
    let settings = Settings::default();
    let inputs = InstanceTypeInputs {
        observed: &observed,
        ..InstanceTypeInputs::new(&settings)
    };
    PoolSupply {
        types: Arc::new(joiner_catalog::instance_types(&CATALOG, class, &inputs)),
        ..supply
    }
}

fn on_demand_pool(requirement: Requirement) -> PoolSupply {
    pool(
        "default",
        [requirement, one_of(keys::CAPACITY_TYPE, &["on-demand"])],
    )
}

#[test]
fn bottlerocket_reserves_memory_for_each_pod_slot() {
    let spec = serde_json::json!({
        "amiSelectorTerms": [{"alias": "bottlerocket@latest"}],
        "kubelet": {"maxPods": 110},
    });
    let class = NodeClass {
        spec: serde_json::from_value(spec).unwrap(),
        ..Default::default()
    };
    let supply = PoolSupply {
        types: types_of(&class),
        ..on_demand_pool(one_of(FAMILY, &["c5n"]))
    };
    assert_eq!(
        types(&full_plan(&snapshot(
            [supply],
            [replicas(1, app("db", 100, 8620))]
        ))),
        ["c5n.2xlarge"]
    );
}

#[test]
fn a_type_seen_to_be_too_small_is_not_tried_again() {
    let supply = on_demand_pool(one_of(FAMILY, &["c5n"]));
    let pods = replicas(1, app("db", 100, 8620));
    assert_eq!(
        types(&full_plan(&snapshot([supply.clone()], [pods.clone()]))),
        ["c5n.xlarge"]
    );
    let supply = having_seen(supply, &NodeClass::default(), "c5n.xlarge", 8534);
    assert_eq!(
        types(&full_plan(&snapshot([supply], [pods]))),
        ["c5n.2xlarge"]
    );
}

#[test]
fn a_type_seen_to_be_larger_holds_more() {
    let supply = on_demand_pool(one_of(keys::INSTANCE_TYPE, &["i4i.32xlarge"]));
    let pods = replicas(4, app("db", 31_000, 240_954));
    assert_eq!(
        full_plan(&snapshot([supply.clone()], [pods.clone()]))
            .nodes
            .len(),
        2
    );
    let supply = having_seen(supply, &NodeClass::default(), "i4i.32xlarge", 1_007_423);
    assert_eq!(full_plan(&snapshot([supply], [pods])).nodes.len(), 1);
}

#[test]
fn a_pool_that_the_pod_does_not_select_adds_no_spread_domains() {
    let taint = Taint::new("team", Effect::NoSchedule);
    let own = edited(pool("a", [one_of("capacity-spread", &["1"])]), |pool| {
        pool.template.taints.push(taint)
    });
    let other = pool(
        "b",
        [one_of(
            "capacity-spread",
            &["2", "3", "4", "5", "6", "7", "8", "9", "10"],
        )],
    );
    let spec = PodSpec {
        node_selector: only(keys::NODE_POOL, "a"),
        tolerations: vec![Toleration::default()],
        spread: vec![Spread {
            honor_taints: true,
            ..spread("capacity-spread", "web")
        }],
        ..app("web", 100, 0)
    };
    let plan = full_plan(&snapshot([own, other], [replicas(3, spec)]));
    assert_eq!(
        count_by(&plan, "web", |node| node.pool.as_str()),
        [("a", 3)].into()
    );
}

#[test]
fn pods_that_need_each_others_zone_get_their_nodes_once() {
    let pods = replicas(
        2,
        PodSpec {
            affinity: vec![term(keys::ZONE, "pair")],
            ..app("pair", 1500, 0)
        },
    );
    let supply = pool("default", [one_of(keys::INSTANCE_TYPE, &["c6a.large"])]);
    let before = snapshot([supply], [pods.clone()]);
    let first = full_plan(&before);
    assert_eq!((first.nodes.len(), by_zone(&first, "pair").len()), (2, 1));

    let mut booting = Snapshot {
        pending: pods,
        ..carried_out(&before, &first, NodePhase::Booting)
    };
    booting
        .state_nodes
        .iter_mut()
        .for_each(|state_node| Arc::make_mut(state_node).pods.clear());
    assert_eq!(full_plan(&booting).nodes, []);
}

#[test]
fn every_term_of_a_volume_is_read() {
    let volume = Volume {
        node_terms: ZONES.map(|zone| only(keys::ZONE, zone)).into(),
        ..Default::default()
    };
    let snapshot = snapshot(
        [pool("default", [one_of(keys::ZONE, &[ZONES[1]])])],
        [replicas(1, app("db", 100, 0))],
    );
    assert_eq!(
        by_zone(&full_plan(&with_volumes(snapshot, 1, &volume)), "db"),
        [(ZONES[1], 1)].into()
    );
}

#[test]
fn a_limit_on_nodes_counts_those_that_exist() {
    let supply = edited(family_pool("default", &["c6a"]), |pool| {
        pool.limits = [(keys::NODES.into(), 3)].into()
    });
    let mut pods = replicas(
        5,
        PodSpec {
            anti_affinity: vec![term(keys::HOSTNAME, "web")],
            ..app("web", 100, 0)
        },
    );
    let more = pods.split_off(2);
    let before = snapshot([supply], [pods]);
    let plan = plan(&Snapshot {
        pending: more,
        ..carried_out(&before, &full_plan(&before), NodePhase::Ready)
    });
    assert_eq!(plan.nodes.len(), 1);
    assert_eq!(
        left(&plan),
        (
            2,
            "NodePool default: another node would pass its limit (limits.nodes: 3)"
        )
    );
}
