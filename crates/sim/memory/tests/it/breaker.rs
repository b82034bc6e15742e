//! A wrong view of the cluster or of EC2 must not make the controller delete healthy nodes en
//! masse.

use std::sync::Arc;

use joiner_engine::{Event, MetricValue};
use joiner_model::cloud::{CloudCall, CloudReply};
use joiner_model::{Kind, Object, ObjectKey, Settings};
use joiner_scenarios::*;

const NODES: usize = 8;

/// Creates full nodes, all old enough to be in every listing of EC2.
fn fleet() -> Sim {
    let mut sim = Sim::selling(&["c6a"], 1);
    sim.apply(pool("default").types(&["c6a.large"]));
    sim.apply(deployment("web", NODES as u32).cpu("1500m"));
    sim.settle();
    sim.run_for(mins(10));
    assert_eq!(sim.node_names().len(), NODES);
    sim
}

fn open_causes(sim: &Sim) -> Vec<String> {
    let gauges = sim.engine().unwrap().gauges().into_iter();
    let open = gauges.filter(|gauge| {
        gauge.name == "joiner_breaker_open" && gauge.value == MetricValue::Gauge(1.0)
    });
    open.map(|gauge| gauge.labels[0].1.clone()).collect()
}

#[track_caller]
fn assert_held(sim: &mut Sim, cause: &str) {
    sim.run_for(mins(3));
    let calls = sim.log.cloud_calls.len();
    sim.run_for(mins(35));
    assert_eq!(open_causes(sim), [cause]);
    assert!(
        !sim.log.cloud_calls[calls..]
            .iter()
            .any(|(_, call)| matches!(call, CloudCall::DeleteUnusedProfiles { .. }))
    );
    assert!(
        sim.cloud
            .machines()
            .all(|machine| !machine.instance.state.is_ending()),
        "{}",
        sim.describe()
    );
    assert!(
        sim.cluster().claims().all(|claim| claim.deleted.is_none()),
        "{}",
        sim.describe()
    );
    assert!(!sim.log.recorded("BreakerOpen").is_empty());
}

/// Hides objects from the controller, as if etcd had been restored from before they existed.
fn hide(sim: &mut Sim, objects: &[Object]) {
    objects
        .iter()
        .for_each(|object| sim.tell_engine(Event::Deleted(object.key())));
}

#[test]
fn an_empty_listing_of_instances_deletes_no_claim() {
    let mut sim = fleet();
    sim.intercept_cloud(|_, call| {
        (*call == CloudCall::ListInstances).then(|| CloudReply::Instances(Vec::new()))
    });
    let silent = sim.node_names().remove(0);
    sim.silence(&silent);
    assert_held(&mut sim, "missing_instances");
    sim.intercept_cloud(|_, _| None);
    sim.expect(mins(3), |sim| open_causes(sim).is_empty());
}

#[test]
fn the_instances_of_a_namesake_cluster_are_spared_until_the_operator_says_otherwise() {
    let mut sim = fleet();
    for (number, mut stray) in sim.cloud.running().cloned().enumerate().collect::<Vec<_>>() {
        stray.instance.id = format!("i-0stray{number}");
        stray.node_name = format!("stray-{number}");
        stray.stage = joiner_sim_memory::BootStage::Booting;
        sim.cloud.add_machine(stray);
    }
    assert_held(&mut sim, "missing_nodeclaims");
    sim.apply(Object::Settings(Arc::new(Settings {
        breaker_share: 1.0,
        ..Settings::default()
    })));
    sim.expect(mins(3), |sim| {
        sim.cloud.running().count() == NODES && open_causes(sim).is_empty()
    });
}

#[test]
fn claims_outlast_the_loss_of_most_nodes_from_view() {
    let mut sim = fleet();
    let nodes: Vec<_> = sim.cluster().nodes().cloned().map(Object::Node).collect();
    hide(&mut sim, &nodes);
    assert_held(&mut sim, "missing_nodes");
    nodes
        .into_iter()
        .for_each(|node| sim.tell_engine(Event::Applied(node)));
    sim.expect(mins(3), |sim| open_causes(sim).is_empty());
}

#[test]
fn a_node_that_has_lost_its_claim_is_drained_before_its_instance_ends() {
    let mut sim = fleet();
    let claim = sim.cluster().claims().next().unwrap().clone();
    let node = claim.status.node_name.clone().unwrap();
    hide(&mut sim, &[Object::NodeClaim(claim)]);
    let has_ended = |sim: &Sim| {
        sim.cloud
            .machines()
            .any(|machine| machine.instance.state.is_ending())
    };
    sim.expect(mins(10), has_ended);
    assert!(
        sim.pods_of("web")
            .iter()
            .all(|pod| pod.node_name.as_ref() != Some(&node)),
        "{}",
        sim.describe()
    );
    assert_eq!(sim.log.recorded("Evicted").len(), 1);
}

#[test]
fn nothing_is_taken_for_empty_while_pods_are_listed_again_or_their_watch_fails() {
    let mut sim = fleet();
    sim.tell_engine(Event::ListStarted(Kind::Pod));
    sim.scale("web", 0);
    sim.run_for(mins(20));
    assert_eq!(
        (sim.node_names().len(), open_causes(&sim)),
        (NODES, vec!["stale_watch".to_owned()])
    );
    sim.tell_engine(Event::ListDone(Kind::Pod));
    for _ in 0..20 {
        sim.tell_engine(Event::WatchFailed(Kind::Pod));
        sim.run_for(secs(30));
    }
    assert_eq!(sim.node_names().len(), NODES);
    sim.expect(mins(30), |sim| sim.node_names().is_empty());
}

#[test]
fn a_drain_does_not_end_on_a_stale_view_of_pods() {
    let mut sim = fleet();
    let node = ObjectKey::node(&sim.node_names()[0]);
    sim.tell_engine(Event::ListStarted(Kind::Pod));
    sim.delete(&node);
    sim.run_for(mins(10));
    assert!(sim.cluster().node(&node.name).is_some());
    sim.cluster()
        .pods()
        .cloned()
        .collect::<Vec<_>>()
        .into_iter()
        .for_each(|pod| sim.tell_engine(Event::Applied(Object::Pod(pod))));
    sim.tell_engine(Event::ListDone(Kind::Pod));
    sim.expect(mins(2), |sim| sim.cluster().node(&node.name).is_none());
}
