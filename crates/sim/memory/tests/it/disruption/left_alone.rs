//! Nodes that look due for disruption, and are not.

use std::sync::Arc;

use joiner_engine::Index;
use joiner_engine::disruption::{Blocker, disruption_statuses};
use joiner_model::{Object, Owner, Workload};
use joiner_scenarios::*;

#[test]
fn a_daemon_set_that_its_own_priority_gets_preempted_replaces_no_node() {
    let mut sim = Sim::selling(&["c6a"], 1);
    sim.apply(pool("default").never_consolidate());
    sim.apply(daemon_set("profiler").cpu("700m").priority(-5));
    sim.apply(deployment("web", 1).cpu("800m"));
    sim.settle();
    sim.scale("web", 2);
    sim.run_for(hours(2));
    let preempted: Vec<_> = sim
        .pods_of("profiler")
        .iter()
        .map(|pod| pod.unschedulable)
        .collect();
    assert_eq!(
        (preempted, sim.cloud.launches()),
        (vec![true], 1),
        "{}",
        sim.describe()
    );
}

#[test]
fn a_new_daemon_set_gets_room_beside_pods_of_a_higher_priority_unless_it_is_below_the_cutoff() {
    for (cutoff, launches) in [(None, 1), (Some(5), 0)] {
        let mut sim = Sim::selling(&["c6a"], 1);
        sim.configure(|settings| settings.priority_cutoff = cutoff);
        sim.apply(pool("default").never_consolidate());
        let node = sim.add_node("default", "c6a.large", ZONES[0]);
        sim.place(deployment("web", 1).cpu("1500m").priority(10), &[&node]);
        sim.run_for(mins(5));
        sim.apply(daemon_set("scanner").cpu("700m"));
        sim.settle();
        assert_eq!(sim.cloud.launches(), launches, "{}", sim.describe());
    }
}

#[test]
fn a_node_is_kept_for_the_pod_that_preempts_its_last_one() {
    let mut sim = Sim::selling(&["c6a"], 1);
    sim.delays.pod_stop = mins(5);
    sim.apply(pool("default").consolidate_after(secs(0)));
    sim.add_node("default", "c6a.large", ZONES[0]);
    let node = sim.node_names().remove(0);
    let slow = deployment("batch", 1).with(|spec| spec.termination_grace = mins(5));
    sim.place(slow.cpu("1500m"), &[&node]);
    sim.apply(deployment("urgent", 1).cpu("1500m").priority(1000));
    sim.run_for(secs(1));
    sim.scale("batch", 0);
    sim.settle();
    assert_eq!(
        (
            sim.pods_of("urgent")[0].node_name.as_ref(),
            sim.cloud.launches()
        ),
        (Some(&node), 0),
        "{}",
        sim.describe()
    );
}

#[test]
fn a_node_of_an_argo_rollout_is_left_alone_while_two_revisions_have_replicas() {
    let mut sim = Sim::selling(&["c6a"], 1);
    sim.apply(pool("default").consolidate_after(secs(0)));
    let node = sim.add_node("default", "c6a.xlarge", ZONES[0]);
    sim.place(deployment("shop-new", 1), &[&node]);
    let replica_set = |name: &str, replicas| Workload {
        kind: "ReplicaSet".into(),
        owner: Some(Owner {
            kind: "Rollout".into(),
            name: "shop".into(),
        }),
        ..deployment(name, replicas).0
    };
    let blocker = |old_replicas, age| {
        let mut objects: Vec<_> = sim.cluster().objects().cloned().collect();
        for object in &mut objects {
            if let Object::Pod(pod) = object {
                let pod = Arc::make_mut(pod);
                pod.created = sim.now();
                Arc::make_mut(pod.owner.as_mut().unwrap()).kind = "ReplicaSet".into();
            }
        }
        let sets = [
            replica_set("shop-old", old_replicas),
            replica_set("shop-new", 1),
        ];
        objects.extend(sets.map(|set| Object::Workload(set.into())));
        let index = Index::of(
            sim.cloud.catalog.clone(),
            sim.config.settings.clone(),
            objects,
        );
        disruption_statuses(&index, sim.now() + age)
            .remove(0)
            .blocker
    };
    let rollout = Some(Blocker::Rollout("Rollout default/shop".into()));
    assert_eq!(
        [
            blocker(3, mins(5)),
            blocker(0, mins(5)),
            blocker(3, mins(16))
        ],
        [rollout, None, None]
    );
}

/// The pod of `batch` is on another pool's node, where preempting it would make room for `web`.
#[test]
fn a_moved_pod_finds_its_new_node_open_and_preempts_nothing() {
    let mut sim = Sim::selling(&["c6a"], 1);
    sim.apply(pool("default"));
    sim.apply(pool("other").never_consolidate());
    let large = sim.add_node("default", "c6a.4xlarge", ZONES[0]);
    let small = sim.add_node("other", "c6a.large", ZONES[0]);
    sim.place(deployment("web", 1).cpu("1").priority(1000), &[&large]);
    sim.place(deployment("batch", 1).cpu("1500m"), &[&small]);
    let batch = sim.pods_of("batch")[0].id();
    sim.settle();
    assert!(!sim.node_names().contains(&large), "{}", sim.describe());
    assert_eq!(sim.pods_of("batch")[0].id(), batch, "{}", sim.story());
    assert_eq!(sim.cloud.launches(), 1);
}
