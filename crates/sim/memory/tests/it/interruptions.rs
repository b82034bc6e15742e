//! How the engine handles interruption notices from AWS.

mod delivery;
mod groups;
mod pools;

use joiner_model::cloud::{CloudCall, instance_id};
use joiner_model::interruption::{
    Call, Hook, InterruptionSettings, MaintenanceCode, Notice, NoticeKind,
};
use joiner_model::{NodeClaim, SignedDuration, Timestamp};
use joiner_scenarios::*;

const SPOT: NoticeKind = NoticeKind::Spot { hibernate: false };

fn with_queue(seed: u64, edit: impl FnOnce(&mut InterruptionSettings)) -> Sim {
    let mut sim = Sim::selling(&["c6a", "c5a"], seed);
    sim.configure(|settings| {
        settings.interruption.queue = Some("queue".into());
        edit(&mut settings.interruption);
    });
    sim
}

/// Starts two pods of `web` on one node of `pool`, and returns the node's name.
fn one_node(sim: &mut Sim, pool: PoolBuilder) -> String {
    sim.apply(pool.types(&["c6a.large", "c5a.large"]).never_consolidate());
    sim.apply(deployment("web", 2).cpu("800m"));
    sim.settle();
    assert_eq!(sim.node_names().len(), 1, "{}", sim.describe());
    sim.node_names().remove(0)
}

/// Starts two pods of `web` on a node that has no NodeClaim, and adds a pool that can take them in.
fn group_node(sim: &mut Sim) -> String {
    sim.apply(pool("default").never_consolidate());
    let node = sim.add_node("no-pool", "c6a.large", ZONES[0]);
    sim.place(deployment("web", 2).cpu("800m"), &[&node]);
    sim.run_for(mins(1));
    node
}

fn instance_of(sim: &Sim, node: &str) -> String {
    instance_id(
        sim.cluster()
            .node(node)
            .unwrap()
            .provider_id
            .as_ref()
            .unwrap(),
    )
    .unwrap()
    .to_owned()
}

fn claim_of<'a>(sim: &'a Sim, node: &str) -> Option<&'a NodeClaim> {
    sim.cluster()
        .claim_of(sim.cluster().node(node)?)
        .map(AsRef::as_ref)
}

fn deadline_of(sim: &Sim, node: &str) -> Option<Timestamp> {
    claim_of(sim, node)?
        .annotations
        .get(keys::TERMINATION_TIMESTAMP)?
        .parse()
        .ok()
}

fn is_cordoned(sim: &Sim, node: &str) -> bool {
    sim.cluster().node(node).is_some_and(|node| node.cordoned)
}

fn pods_on(sim: &Sim, node: &str) -> usize {
    sim.cluster()
        .pods_on(node)
        .filter(|pod| pod.deleted.is_none())
        .count()
}

fn queued(sim: &Sim) -> usize {
    sim.cloud.queue_length(sim.now())
}

/// Puts a notice in the queue without anything happening to the instance.
fn send(sim: &mut Sim, instance_id: &str, age: SignedDuration, kind: NoticeKind) {
    let notice = Notice {
        instance_id: instance_id.to_owned(),
        time: sim.now() - age,
        kind,
    };
    sim.cloud
        .send_message(sim.now(), notice.to_event().unwrap().to_string());
}

fn calls(sim: &Sim, wanted: fn(&Call) -> bool) -> Vec<&Call> {
    let calls = sim
        .log
        .cloud_calls
        .iter()
        .filter_map(|(_, call)| match call {
            CloudCall::Interruption(call) => Some(call),
            _ => None,
        });
    calls.filter(|call| wanted(call)).collect()
}

fn hook(name: &str) -> Hook {
    Hook {
        group: "group".into(),
        name: name.into(),
        token: Some("token".into()),
    }
}

fn maintenance(sim: &Sim, code: MaintenanceCode, lead: SignedDuration) -> NoticeKind {
    NoticeKind::Maintenance {
        code,
        start: Timestamp::from_second((sim.now() + lead).as_second()).unwrap(),
    }
}

#[track_caller]
fn assert_moved_off(sim: &Sim, node: &str) {
    assert!(
        sim.all_running() && sim.pods_of("web").len() == 2 && pods_on(sim, node) == 0,
        "{}",
        sim.describe()
    );
}
