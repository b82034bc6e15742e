//! Capacity that is kept whatever the pods need: static pools and buffers.

use std::collections::BTreeSet;
use std::sync::Arc;

use joiner_model::{CapacityBuffer, Object, ObjectKey, Owner};

use super::*;

fn fixed(replicas: u64) -> PoolBuilder {
    pool("fixed")
        .types(&["c6a.xlarge", "c6a.2xlarge"])
        .with(|pool| pool.replicas = Some(replicas))
}

fn with_gates() -> Sim {
    let mut sim = Sim::selling(&["c6a"], 1);
    sim.configure(|settings| {
        (
            settings.gates.static_capacity,
            settings.gates.capacity_buffer,
        ) = (true, true)
    });
    sim
}

#[test]
fn a_static_pool_keeps_its_number_of_nodes_and_gives_up_the_empty_ones_first() {
    let mut sim = with_gates();
    sim.apply(fixed(3));
    sim.settle();
    assert_eq!(sim.instance_types(), ["c6a.xlarge"; 3]);
    assert_eq!(
        sim.cluster()
            .nodes()
            .map(|node| &node.labels[keys::ZONE])
            .collect::<BTreeSet<_>>()
            .len(),
        3
    );
    sim.delete(&ObjectKey::node(&sim.node_names()[0]));
    sim.settle();
    sim.apply(deployment("web", 1));
    sim.settle();
    assert_eq!((sim.node_names().len(), sim.cloud.launches()), (3, 4));
    sim.apply(fixed(1));
    sim.settle();
    assert_eq!((sim.node_names().len(), sim.log.evictions), (1, 0));
}

#[test]
fn a_static_pool_drifts_replacement_first_and_within_its_node_limit() {
    for (limit, launches) in [("3", 4), ("2", 2)] {
        let mut sim = with_gates();
        sim.apply(fixed(2).limit(keys::NODES, limit));
        sim.settle();
        sim.apply(fixed(2).limit(keys::NODES, limit).label("team", "a"));
        sim.run_until(hours(1), |sim| {
            assert!(
                sim.node_names().len() - tainted(sim) >= 1
                    && sim.cluster().claims().count() <= limit.parse().unwrap()
            );
            false
        });
        sim.settle();
        assert_eq!(
            (sim.node_names().len(), sim.cloud.launches()),
            (2, launches),
            "{}",
            sim.describe()
        );
    }
}

#[test]
fn a_static_pool_without_its_gate_says_so() {
    let mut sim = Sim::selling(&["c6a"], 1);
    sim.apply(fixed(1));
    sim.settle();
    assert!(sim.cloud.launches() == 0 && sim.log.warnings[0].1.contains("StaticCapacity"));
}

fn buffer(source: &str, percentage: u32) -> Object {
    Object::CapacityBuffer(Arc::new(CapacityBuffer {
        namespace: "default".into(),
        name: "spare".into(),
        source: Owner {
            kind: "Deployment".into(),
            name: source.into(),
        },
        percentage: Some(percentage),
        ..CapacityBuffer::default()
    }))
}

fn status(sim: &Sim) -> joiner_model::BufferStatus {
    let Some(Object::CapacityBuffer(stored)) = sim.cluster().get(&buffer("", 0).key()) else {
        panic!("no buffer")
    };
    stored.status.clone()
}

#[test]
fn a_buffer_keeps_room_that_new_pods_take_at_once_and_frees_it_when_it_goes() {
    let mut sim = with_gates();
    sim.apply(pool("default").types(&["c6a.large"]));
    sim.apply(deployment("web", 4).cpu("1500m"));
    sim.apply(buffer("web", 30));
    sim.settle();
    assert_eq!(
        (
            sim.node_names().len(),
            sim.cloud.launches(),
            status(&sim).replicas
        ),
        (6, 6, Some(2))
    );
    sim.scale("web", 6);
    sim.run_for(secs(5));
    assert!(sim.waiting_pods().is_empty());
    sim.settle();
    assert_eq!(sim.node_names().len(), 8);
    sim.delete(&buffer("web", 30).key());
    sim.settle();
    assert_eq!((sim.node_names().len(), sim.log.evictions), (6, 0));
}

#[test]
fn a_buffer_without_its_source_says_so() {
    let mut sim = with_gates();
    sim.apply(buffer("missing", 30));
    sim.settle();
    assert!(
        status(&sim)
            .conditions
            .get("ReadyForProvisioning")
            .unwrap()
            .message
            .contains("Deployment missing")
    );
}
