//! Tests that an object that could be read only in part is not acted on as if it were whole.

use std::sync::Arc;

use joiner_model::{ApiCall, NodeClaim, Object, ObjectKey};
use joiner_scenarios::*;

/// Marks one object that bears on the node, or takes the mark off again.
fn mark(sim: &mut Sim, kind: &str, node: &str, partly_read: bool) {
    match kind {
        "Pod" => {
            let key = ObjectKey::pod(sim.pods_of("web")[0]);
            sim.edit_pod(&key, |pod| pod.partly_read = partly_read);
        }
        "Node" => sim.edit_node(node, |node| node.partly_read = partly_read),
        "NodeClaim" => {
            let mut claim = sim.cluster().claims().next().unwrap().clone();
            Arc::make_mut(&mut claim).partly_read = partly_read;
            sim.apply(Object::NodeClaim(claim));
        }
        _ => {
            let mut budget = pdb("what-is-left-of-the-selector");
            budget.0.partly_read = partly_read;
            sim.apply(budget);
        }
    }
}

#[test]
fn its_node_is_neither_consolidated_nor_expired_until_it_can_be_read() {
    let expiring = pool("default").never_consolidate().expire_after(mins(30));
    for pool in [pool("default"), expiring] {
        for kind in ["Pod", "Node", "NodeClaim", "PodDisruptionBudget"] {
            let mut sim = Sim::selling(&["c6a"], 1);
            sim.apply(pool.clone());
            let node = sim.add_node("default", "c6a.4xlarge", ZONES[0]);
            sim.place(deployment("web", 1), &[&node]);
            mark(&mut sim, kind, &node, true);
            sim.run_for(hours(1));
            assert_eq!(sim.log.evictions, 0, "{kind}: {}", sim.describe());
            mark(&mut sim, kind, &node, false);
            sim.expect(mins(10), |sim| sim.cluster().node(&node).is_none());
        }
    }
}

#[test]
fn no_pod_is_bound_to_such_a_node() {
    let mut sim = Sim::selling(&["c6a"], 1);
    sim.apply(pool("default"));
    sim.apply(deployment("web", 2));
    sim.expect(mins(2), |sim| sim.cluster().nodes().count() == 1);
    sim.edit_node(&sim.node_names()[0], |node| node.partly_read = true);
    sim.settle();
    assert!(sim.all_running() && sim.cloud.launches() == 1);
    let mut calls = sim.log.api_calls.iter();
    assert!(!calls.any(|(_, call)| matches!(call, ApiCall::Bind { .. })));
}

#[test]
fn such_a_node_claim_is_not_launched() {
    for (partly_read, launches) in [(true, 0), (false, 1)] {
        let mut sim = Sim::selling(&["c6a"], 1);
        let claim = NodeClaim {
            name: "by-hand".into(),
            created: sim.now(),
            template: pool("default").0.template,
            partly_read,
            ..NodeClaim::default()
        };
        sim.apply(Object::NodeClaim(claim.into()));
        sim.run_for(mins(2));
        assert_eq!(sim.cloud.launches(), launches);
    }
}
