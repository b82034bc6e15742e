//! Tests how a new node is held for its pods, beside people's cordons and admission webhooks.

use joiner_engine::is_landing;
use joiner_model::interruption::NoticeKind;
use joiner_model::{ApiCall, ApiError, Node, Patch, Timestamp, annotations};
use joiner_scenarios::*;

fn cluster() -> Sim {
    let mut sim = Sim::selling(&["c6a"], 1);
    sim.apply(pool("default").never_consolidate());
    sim
}

fn any_node(sim: &Sim, pick: impl Fn(&Node) -> bool) -> bool {
    sim.cluster().nodes().any(|node| pick(node))
}

fn binds(sim: &Sim, workload: &str) -> usize {
    let is_bind = |call: &ApiCall| matches!(call, ApiCall::Bind { pod, .. } if pod.name.starts_with(workload));
    let calls = sim.log.api_calls.iter();
    calls.filter(|(_, call)| is_bind(call)).count()
}

/// Refuses every write that leaves a node cordoned or, with `taints`, with the landing taint.
fn refuse_holds(sim: &mut Sim, taints: bool) {
    sim.intercept_api(move |_, call| {
        let ApiCall::Patch {
            patch: Patch::Node(patch),
            ..
        } = call
        else {
            return None;
        };
        let tainted = (patch.taints.iter().flatten()).any(|it| it.key == keys::LANDING_TAINT);
        (patch.cordoned == Some(true) || (taints && tainted))
            .then(|| Err(ApiError::Invalid("the webhook denied the request".into())))
    });
}

#[test]
fn a_cordon_on_a_landing_node_stays_and_no_pod_is_bound_there() {
    let mut sim = cluster();
    sim.apply(daemon_set("cni").tolerate_all());
    sim.apply(daemon_set("logs"));
    sim.apply(deployment("web", 2));
    sim.expect(mins(2), |sim| any_node(sim, is_landing));
    let name = sim.node_names().remove(0);
    // kubectl would send nothing for a node that is cordoned already.
    assert!(!sim.cluster().node(&name).unwrap().cordoned);
    sim.edit_node(&name, |node| node.cordoned = true);
    sim.settle();
    let node = sim.cluster().node(&name).unwrap();
    assert!(node.cordoned && !is_landing(node), "{}", sim.describe());
    assert!(sim.all_running() && sim.cluster().pods_on(&name).all(|pod| pod.is_daemon()));
}

#[test]
fn a_node_is_cordoned_only_while_a_daemon_set_that_does_not_tolerate_the_taint_gets_its_pod() {
    for (daemon, expected) in [
        (daemon_set("logs").tolerate_all(), &[][..]),
        (daemon_set("logs"), &[true, false]),
    ] {
        let mut sim = cluster();
        sim.apply(daemon.cpu("500m"));
        sim.apply(deployment("web", 3).cpu("1"));
        sim.settle();
        let cordon = |(time, call): &(Timestamp, ApiCall)| match call {
            ApiCall::Patch {
                patch: Patch::Node(patch),
                ..
            } => Some((*time, patch.cordoned?)),
            _ => None,
        };
        let (times, mut cordons): (Vec<_>, Vec<_>) =
            sim.log.api_calls.iter().filter_map(cordon).unzip();
        cordons.dedup();
        assert_eq!(cordons, expected);
        assert!(
            times
                .iter()
                .all(|time| time.duration_since(times[0]) < secs(2))
        );
        assert!(sim.all_running() && !any_node(&sim, is_landing));
        assert_eq!(binds(&sim, "web"), 3);
        assert_eq!(sim.pods_of("logs").len(), sim.node_names().len());
    }
}

#[test]
fn a_ready_node_is_held_only_briefly_against_a_pod_that_need_not_await_its_initialization() {
    let mut sim = Sim::selling(&["c6a"], 1);
    sim.cloud.timing.settle = mins(4);
    sim.apply(pool("default").startup_taint("example.com/starting"));
    sim.apply(deployment("installer", 1).tolerate("example.com/starting"));
    sim.apply(deployment("web", 1));
    sim.run_for(mins(2));
    let is_placed = |name| sim.pods_of(name)[0].node_name.is_some();
    assert!(
        is_placed("installer") && !is_placed("web"),
        "{}",
        sim.describe()
    );
    assert!(!any_node(&sim, is_landing));
    sim.run_for(mins(4));
    assert!(sim.all_running(), "{}", sim.describe());
    assert_eq!(sim.cloud.launches(), 1);
}

#[test]
fn a_node_that_an_earlier_release_left_cordoned_is_opened() {
    let mut sim = cluster();
    sim.apply(deployment("web", 2));
    sim.expect(mins(2), |sim| any_node(sim, is_landing));
    sim.crash_for(secs(5));
    sim.run_for(secs(1));
    sim.edit_node(&sim.node_names()[0], |node| {
        node.taints.retain(|taint| taint.key != keys::LANDING_TAINT);
        node.cordoned = true;
        node.annotations.extend([annotations::LANDING.entry("")]);
    });
    sim.settle();
    assert!(!any_node(&sim, |node| node.cordoned || is_landing(node)));
    assert_eq!((binds(&sim, "web"), sim.cloud.launches()), (2, 1));
}

#[test]
fn a_refused_binding_affects_only_its_workload_and_only_for_a_while() {
    let mut sim = cluster();
    sim.intercept_api(|_, call| {
        let denial = "cannot create resource \"pods/binding\"";
        matches!(call, ApiCall::Bind { pod, .. } if pod.name.starts_with("tenant"))
            .then(|| Err(ApiError::Forbidden(denial.into())))
    });
    let workloads = ["tenant", "web"];
    for name in workloads {
        sim.apply(deployment(name, 0).cpu("1500m"));
    }
    for (replicas, wait, expected) in [(1, 3, [1, 1]), (2, 10, [1, 2]), (3, 3, [2, 3])] {
        for name in workloads {
            sim.scale(name, replicas);
        }
        sim.run_for(mins(wait));
        assert!(sim.all_running(), "{}", sim.describe());
        assert_eq!(workloads.map(|name| binds(&sim, name)), expected);
    }
    assert_eq!(sim.log.recorded("BindingRefused").len(), 2);
}

#[test]
fn a_webhook_that_refuses_the_hold_does_not_stop_registration() {
    for taints in [false, true] {
        let mut sim = cluster();
        refuse_holds(&mut sim, taints);
        sim.apply(daemon_set("logs"));
        sim.apply(deployment("web", 2));
        sim.run_for(mins(2));
        assert!(sim.all_running(), "{}", sim.describe());
        assert!(!any_node(&sim, is_landing) && sim.pods_of("logs").len() == 1);
        assert_eq!(sim.log.recorded("LandingRefused").len(), 1);
    }
}

#[test]
fn a_webhook_that_refuses_cordons_does_not_stop_a_drain() {
    for pool in ["default", "a node group"] {
        let mut sim = cluster();
        sim.configure(|settings| settings.interruption.queue = Some("queue".into()));
        sim.cloud.settings = sim.config.settings.clone();
        refuse_holds(&mut sim, false);
        let node = sim.add_node(pool, "c6a.large", ZONES[0]);
        sim.place(deployment("web", 2), &[&node]);
        sim.run_for(mins(1));
        sim.announce(&node, NoticeKind::Spot { hibernate: false });
        sim.run_for(secs(10));
        assert_eq!(sim.log.evictions, 2, "{}", sim.describe());
        assert_eq!(sim.log.recorded("CordonRefused").len(), 1);
    }
}
