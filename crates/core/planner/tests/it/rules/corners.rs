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
