//! The simulated cluster behaves as Kubernetes does. No controller runs here.

use std::collections::BTreeMap;

use joiner_model::interruption::NoticeKind;
use joiner_model::{Kind, Object, ObjectKey, StorageClass, Volume, VolumeClaim};
use joiner_scenarios::*;

/// Creates one node of 4 CPUs for each of these zones.
fn cluster(zones: &[usize]) -> (Sim, Vec<String>) {
    let mut sim = Sim::selling(&["c6a"], 1);
    sim.crash_for(hours(1000));
    let nodes = zones
        .iter()
        .map(|zone| sim.add_node("none", "c6a.xlarge", ZONES[*zone]))
        .collect();
    (sim, nodes)
}

fn counts(sim: &Sim, workload: &str, key: &str) -> Vec<usize> {
    let mut counts = BTreeMap::new();
    for node in sim
        .pods_of(workload)
        .iter()
        .filter_map(|pod| sim.cluster().node(pod.node_name.as_ref()?))
    {
        *counts.entry(node.labels[key].clone()).or_default() += 1;
    }
    counts.into_values().collect()
}

fn disruptions_allowed(sim: &Sim) -> Vec<u32> {
    let allowed = |object: &Object| {
        if let Object::PodDisruptionBudget(it) = object {
            Some(it.disruptions_allowed)
        } else {
            None
        }
    };
    sim.cluster()
        .list(Kind::PodDisruptionBudget)
        .filter_map(allowed)
        .collect()
}

#[test]
fn pods_are_spread_out_and_those_that_do_not_fit_wait() {
    let (mut sim, _) = cluster(&[0, 0, 0]);
    sim.apply(deployment("web", 3).cpu("1"));
    sim.run_for(mins(1));
    assert_eq!(counts(&sim, "web", keys::HOSTNAME), [1, 1, 1]);
    sim.scale("web", 11);
    sim.run_for(mins(1));
    assert_eq!(counts(&sim, "web", keys::HOSTNAME), [3, 3, 3]);
    assert!(sim.waiting_pods().iter().all(|pod| pod.unschedulable));
    assert_eq!(sim.log.pending_seconds(sim.now()), 120.0);
}

#[test]
fn a_hard_spread_stops_at_the_fullest_zone() {
    let (mut sim, _) = cluster(&[0, 0, 0, 1]);
    sim.apply(deployment("web", 9).cpu("1").spread(keys::ZONE));
    sim.run_for(mins(1));
    assert_eq!(counts(&sim, "web", keys::ZONE), [4, 3]);
}

#[test]
fn affinity_gathers_and_anti_affinity_parts() {
    let (mut sim, _) = cluster(&[0, 1, 2]);
    sim.apply(deployment("apart", 4).one_per(keys::HOSTNAME));
    sim.apply(deployment("together", 4).near("together", keys::ZONE));
    sim.apply(deployment("lonely", 1).near("absent", keys::ZONE));
    sim.run_for(mins(1));
    assert_eq!(counts(&sim, "apart", keys::HOSTNAME), [1, 1, 1]);
    assert_eq!(counts(&sim, "together", keys::ZONE), [4]);
    assert_eq!(sim.waiting_pods().len(), 2);
}

#[test]
fn a_cordon_keeps_out_all_but_daemons() {
    let (mut sim, nodes) = cluster(&[0]);
    sim.edit_node(&nodes[0], |node| node.cordoned = true);
    sim.apply(daemon_set("logs"));
    sim.apply(deployment("web", 1));
    sim.run_for(mins(1));
    assert_eq!(
        (counts(&sim, "logs", keys::ZONE), sim.waiting_pods().len()),
        (vec![1], 1)
    );
    sim.edit_node(&nodes[0], |node| node.cordoned = false);
    sim.expect(secs(20), Sim::all_running);
}

#[test]
fn an_important_pod_preempts_as_few_as_it_must() {
    let (mut sim, _) = cluster(&[0]);
    sim.apply(deployment("filler", 3).cpu("1").priority(-10));
    sim.run_for(mins(1));
    sim.apply(deployment("web", 1).cpu("2"));
    sim.run_for(mins(1));
    assert_eq!(
        (
            counts(&sim, "web", keys::ZONE),
            counts(&sim, "filler", keys::ZONE)
        ),
        (vec![1], vec![1])
    );
}

#[test]
fn the_successor_of_a_victim_does_not_take_the_room_of_its_preemptor() {
    let (mut sim, _) = cluster(&[0]);
    sim.apply(deployment("filler", 1).cpu("1").priority(-10));
    sim.run_for(mins(1));
    sim.apply(deployment("web", 1).cpu("3"));
    sim.run_for(mins(2));
    assert_eq!(counts(&sim, "web", keys::ZONE), [1], "{}", sim.story());
    assert_eq!(sim.waiting_pods().len(), 1);
}

#[test]
fn a_pod_does_not_preempt_the_pod_that_it_must_be_near() {
    let (mut sim, _) = cluster(&[0]);
    sim.apply(deployment("cache", 1).cpu("3"));
    sim.run_for(mins(1));
    let leader = sim.pods_of("cache")[0].id();
    let web = deployment("web", 1).cpu("2").priority(1000);
    sim.apply(web.near("cache", keys::HOSTNAME));
    sim.run_for(mins(5));
    assert_eq!(sim.pods_of("cache")[0].id(), leader);
    assert_eq!(sim.waiting_pods().len(), 1);
}

#[test]
fn a_rollout_keeps_three_quarters_ready_and_adds_a_quarter_at_most() {
    let (mut sim, _) = cluster(&[0, 1]);
    sim.apply(deployment("web", 8));
    sim.run_for(mins(1));
    sim.roll_out("web", |spec| spec.requests.cpu = 200);
    sim.expect(mins(5), |sim| {
        let pods = sim.pods_of("web");
        assert!(
            pods.len() <= 10 && pods.iter().filter(|pod| pod.ready).count() >= 6,
            "{}",
            sim.describe()
        );
        pods.iter()
            .all(|pod| pod.ready && pod.spec.requests.cpu == 200)
    });
    assert_eq!(sim.pods_of("web").len(), 8);
}

#[test]
fn a_budget_counts_the_ready_pods() {
    let (mut sim, _) = cluster(&[0]);
    sim.apply(deployment("web", 3));
    sim.apply(pdb("web"));
    sim.run_for(mins(1));
    assert_eq!(disruptions_allowed(&sim), [1]);
    sim.delete(&ObjectKey::pod(sim.pods_of("web")[0]));
    sim.run_for(secs(1));
    assert_eq!(disruptions_allowed(&sim), [0]);
    sim.run_for(mins(1));
    assert_eq!(disruptions_allowed(&sim), [1]);
}

#[test]
fn a_job_ends() {
    let (mut sim, _) = cluster(&[0]);
    sim.run_job(job("batch", 4).cpu("1"), mins(10));
    sim.run_for(mins(15));
    assert_eq!(sim.pods_of("batch").len(), 1);
    sim.run_for(mins(10));
    assert_eq!(sim.cluster().pods().count(), 0);
}

#[test]
fn a_stateful_pod_keeps_its_name_and_its_volumes_zone() {
    let (mut sim, nodes) = cluster(&[0, 1]);
    let class = StorageClass {
        volume: Volume::default(),
        waits_for_consumer: true,
    };
    let claim = VolumeClaim {
        class_name: Some("gp3".into()),
        ..VolumeClaim::default()
    };
    let owner = Some(
        joiner_model::Owner {
            kind: "StatefulSet".into(),
            name: "db".into(),
        }
        .into(),
    );
    let set = stateful_set("db", 1).0;
    let namespace = set.namespace.clone();
    let name = "db-0".into();
    let volume_claims = vec!["data-db-0".into()];
    let pod = joiner_model::Pod {
        namespace,
        name,
        owner,
        volume_claims,
        spec: set.template.clone(),
        ..Default::default()
    };
    let key = ObjectKey::pod(&pod);
    sim.load(vec![
        Object::StorageClass {
            name: "gp3".into(),
            class,
        },
        Object::VolumeClaim {
            namespace: "default".into(),
            name: "data-db-0".into(),
            claim,
        },
        Object::Workload(set.into()),
        Object::Pod(pod.into()),
    ]);
    sim.run_for(mins(1));
    let home = sim
        .cluster()
        .pod(&key)
        .and_then(|pod| pod.node_name.clone())
        .unwrap();
    sim.delete(&ObjectKey::node(&home));
    sim.scale("db", 2);
    sim.run_for(mins(1));
    assert_eq!(
        sim.waiting_pods()
            .iter()
            .map(|pod| pod.id())
            .collect::<Vec<_>>(),
        ["default/db-0"]
    );
    assert_eq!(
        sim.cluster()
            .pods_on(nodes.iter().find(|node| **node != home).unwrap())
            .count(),
        1
    );
}

#[test]
fn the_pods_of_a_reclaimed_machine_come_back_elsewhere() {
    let (mut sim, nodes) = cluster(&[0, 1]);
    sim.place(deployment("web", 2), &[&nodes[0]]);
    sim.announce(&nodes[0], NoticeKind::Spot { hibernate: false });
    sim.run_for(secs(119));
    assert_eq!(sim.instance_types().len(), 2);
    sim.run_for(mins(2));
    assert_eq!(
        (sim.node_names(), sim.cluster().pods_on(&nodes[1]).count()),
        (vec![nodes[1].clone()], 2)
    );
}
