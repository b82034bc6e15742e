//! Rare inputs on which the planner, the verifier and kube-scheduler could disagree.

use std::sync::Arc;

use joiner_model::*;

use super::rearranging::{avoiding, in_zones};
use crate::support::*;

#[test]
fn a_pool_whose_requirements_contradict_each_other_adds_no_zone_to_a_spread() {
    let contradictory = [
        one_of("rack", &["1"]),
        Requirement::new("rack", Operator::NotIn, ["1"]),
    ];
    let pools = [in_zones(&ZONES[..1]), pool("empty", contradictory)];
    let web = PodSpec {
        spread: vec![spread(keys::ZONE, "web")],
        ..app("web", 100, 128)
    };
    assert_eq!(plan(&snapshot(pools, [replicas(3, web)])).unplaced, []);
}

#[test]
fn no_node_is_bought_whose_own_daemon_repels_the_pod_from_its_zone() {
    let shy = avoiding(app("web", 100, 128), "agent");
    let mut exclusive = shy.clone();
    exclusive.anti_affinity[0].selector =
        Selector(vec![Requirement::new("app", Operator::NotIn, ["web"])]);
    let repelling = avoiding(app("agent", 100, 128), "web");
    for (pod, agent) in [
        (exclusive, app("agent", 100, 128)),
        (shy, app("agent", 100, 128)),
        (app("web", 100, 128), repelling),
    ] {
        let mut snapshot = snapshot([in_zones(&ZONES)], [replicas(1, pod)]);
        snapshot.daemon_sets.push(DaemonSet {
            namespace: "default".into(),
            ..daemon(agent)
        });
        let plan = plan(&snapshot);
        let (count, reason) = left(&plan);
        assert!(
            count == 1 && reason.contains("anti-affinity keeps the two apart"),
            "{reason}"
        );
    }
}

#[test]
fn a_pod_whose_affinity_selects_everything_goes_first_before_one_that_selects_itself() {
    let narrow = PodSpec {
        affinity: vec![term(keys::ZONE, "narrow")],
        node_selector: only(keys::ZONE, ZONES[0]),
        ..app("narrow", 1000, 128)
    };
    let mut broad = PodSpec {
        node_selector: only(keys::ZONE, ZONES[1]),
        ..app("broad", 100, 128)
    };
    broad.affinity.push(AffinityTerm {
        selector: Selector::default(),
        ..term(keys::ZONE, "any")
    });
    full_plan(&snapshot(
        [in_zones(&ZONES)],
        [replicas(1, narrow), replicas(1, broad)],
    ));
}

#[test]
fn a_node_is_selected_by_its_name_although_its_hostname_differs() {
    for (operator, new_nodes) in [(Operator::In, 0), (Operator::NotIn, 1)] {
        let by_name = Selector(vec![Requirement::new(keys::NODE_NAME, operator, ["named"])]);
        let web = PodSpec {
            node_terms: vec![by_name],
            ..app("web", 100, 128)
        };
        let mut snapshot = snapshot([in_zones(&ZONES)], [replicas(1, web.clone())]);
        snapshot.state_nodes.push(Arc::new(StateNode {
            name: "named".into(),
            labels: [(keys::HOSTNAME.into(), "other".into())].into(),
            allocatable: web.requests,
            ..StateNode::default()
        }));
        assert_eq!(full_plan(&snapshot).nodes.len(), new_nodes, "{operator}");
    }
}

#[test]
fn a_type_that_is_too_small_for_every_pod_does_not_sway_the_packer() {
    let families = one_of(FAMILY, &["c6a", "c6g", "m5", "t3a", "g5"]);
    let racked = pool("racked", [families.clone(), one_of("rack", &["1", "2"])]);
    let racked = edited(racked, |pool| {
        pool.template.taints = vec![Taint::new("team", Effect::NoSchedule)]
    });
    let tolerant = |spec| PodSpec {
        tolerations: vec![Toleration::default()],
        ..spec
    };
    let particular = PodSpec {
        preferred_node_terms: vec![Weighted {
            weight: 1,
            term: Selector(vec![one_of(FAMILY, &["c6a", "g5"])]),
        }],
        ..app("particular", 250, 6000)
    };
    let pods = [
        replicas(7, particular),
        replicas(2, tolerant(app("large", 20_000, 128))),
        replicas(20, tolerant(app("medium", 1000, 1024))),
        replicas(20, app("small", 0, 128)),
    ];
    let mut snapshot = snapshot([pool("plain", [families]), racked], pods);
    snapshot.daemon_sets.push(daemon(app("agent", 200, 100)));
    for zone in &ZONES[..2] {
        snapshot.unavailable_offerings.insert(UnavailableOffering {
            zone: Some((*zone).into()),
            ..Default::default()
        });
    }
    assert_eq!(
        joiner_planner::plan(&snapshot).nodes,
        full_plan(&snapshot).nodes
    );
}

#[test]
fn a_spread_over_hostnames_fills_evenly_the_nodes_that_no_pool_can_add_to() {
    let selecting = PodSpec {
        node_selector: only("group", "fixed"),
        spread: vec![spread(keys::HOSTNAME, "web")],
        ..app("web", 100, 128)
    };
    let needing_the_label = PodSpec {
        spread: vec![spread(keys::HOSTNAME, "web"), spread("group", "web")],
        ..app("web", 100, 128)
    };
    for web in [selecting, needing_the_label] {
        let mut snapshot = snapshot([in_zones(&ZONES)], [replicas(7, web.clone())]);
        for (name, slots) in [("large", 9), ("small", 2)] {
            snapshot.state_nodes.push(Arc::new(StateNode {
                name: name.into(),
                labels: [("group".into(), "fixed".into())].into(),
                allocatable: std::iter::repeat_n(&web.requests, slots).sum(),
                ..StateNode::default()
            }));
        }
        let plan = plan(&snapshot);
        let counts: Vec<_> = plan.placements.iter().map(|it| it.pods.len()).collect();
        assert_eq!((counts, left(&plan).0), (vec![3, 2], 2));
    }
}
