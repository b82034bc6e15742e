//! Default spreading: a workload's replicas are parted over the nodes that a plan has anyway.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fastrand::Rng;
use joiner_model::*;
use joiner_planner::consolidate::{
    ChurnPenalties, KeepReason, RemovalOptions, RemovalSimulator, SearchCache, consolidate,
};

use crate::support::*;

fn up_to_8_cores() -> PoolSupply {
    let cores = Requirement::new("karpenter.k8s.aws/instance-cpu", Operator::Lt, ["9"]);
    pool("default", [one_of(FAMILY, &["c6a", "m6a", "r6a"]), cores])
}

fn services(seed: u64, count: usize) -> Vec<Vec<Arc<Pod>>> {
    let mut rng = Rng::with_seed(seed);
    let service = |number| {
        let spec = app(
            &format!("app{number}"),
            rng.i64(2..16) * 50,
            rng.i64(200..3000),
        );
        replicas(rng.usize(2..6), spec)
    };
    (0..count).map(service).collect()
}

/// Returns the names of the nodes of each app.
fn homes(snapshot: &Snapshot) -> BTreeMap<&str, BTreeSet<&str>> {
    let mut homes = BTreeMap::<_, BTreeSet<_>>::new();
    for node in &snapshot.state_nodes {
        for pod in &node.pods {
            let app = pod.spec.labels["app"].as_str();
            homes.entry(app).or_default().insert(node.name.as_str());
        }
    }
    homes
}

fn owned_by(kind: &str, mut pods: Vec<Arc<Pod>>) -> Vec<Arc<Pod>> {
    for pod in pods.iter_mut().map(Arc::make_mut) {
        Arc::make_mut(pod.owner.as_mut().unwrap()).kind = kind.into();
    }
    pods
}

/// Returns a cluster with one node in each zone, and about 3.8 free cores on each.
fn three_roomy_nodes() -> Snapshot {
    let base = |zone: &str| {
        let spec = PodSpec {
            node_selector: only(keys::ZONE, zone),
            ..app(zone, 4100, 0)
        };
        replicas(1, spec)
    };
    let before = snapshot([up_to_8_cores()], ZONES.map(base));
    carried_out(&before, &full_plan(&before), NodePhase::Ready)
}

#[test]
fn few_workloads_of_a_tight_plan_depend_on_one_node() {
    let (mut alone, mut all) = (0, 0);
    for (seed, count) in [(1, 15), (2, 30), (3, 60), (4, 200)] {
        let snapshot = snapshot([up_to_8_cores()], services(seed, count));
        let after = carried_out(&snapshot, &full_plan(&snapshot), NodePhase::Ready);
        alone += homes(&after).values().filter(|on| on.len() == 1).count();
        all += count;
    }
    assert!(alone * 50 <= all, "{alone} of {all} are on one node");
}

#[test]
fn parting_replicas_buys_nothing() {
    let cost = |kind| {
        let pods = services(5, 40).into_iter().map(|pods| owned_by(kind, pods));
        full_plan(&snapshot([up_to_8_cores()], pods)).hourly_cost()
    };
    assert_close(cost("ReplicaSet"), cost("Job"));
}

#[test]
fn replicas_are_parted_over_existing_nodes_but_a_job_is_not() {
    let nodes_used = |kind| {
        let plan = full_plan(&Snapshot {
            pending: owned_by(kind, replicas(3, app("web", 500, 0))),
            ..three_roomy_nodes()
        });
        (plan.placements.len(), plan.nodes.len())
    };
    assert_eq!(nodes_used("StatefulSet"), (3, 0));
    assert_eq!(nodes_used("Job"), (1, 0));
}

#[test]
fn consolidation_keeps_a_replica_away_from_those_that_stay() {
    let mut cluster = three_roomy_nodes();
    let web = replicas(2, app("web", 500, 0));
    let [busiest, roomy, removed] = &mut cluster.state_nodes[..] else {
        panic!("expected three nodes")
    };
    Arc::make_mut(busiest).pods.push(web[0].clone());
    Arc::make_mut(removed).pods = vec![web[1].clone()];
    let (roomy, removed) = (roomy.name.clone(), removed.name.clone());
    let penalties = ChurnPenalties::default();
    let simulator = RemovalSimulator::new(&cluster, RemovalOptions::default(), &penalties);
    let removal = simulator.consolidate(&[removed]).unwrap();
    assert_eq!(removal.plan.placements[0].state_node, roomy);
}

/// Returns three nodes. The first two have a replica each, and the third has no room.
fn two_replicas_beside_a_full_node(kind: &str) -> Snapshot {
    let mut cluster = three_roomy_nodes();
    let web = owned_by(kind, replicas(2, app("web", 500, 0)));
    let pods = [&web[0], &web[1], &replicas(1, app("full", 7800, 0))[0]];
    for (node, pod) in cluster.state_nodes.iter_mut().zip(pods) {
        Arc::make_mut(node).pods = vec![pod.clone()];
    }
    cluster
}

#[test]
fn consolidation_buys_a_small_node_rather_than_gather_replicas() {
    let nodes_bought = |cluster: &Snapshot| {
        let penalties = ChurnPenalties::default();
        let simulator = RemovalSimulator::new(cluster, RemovalOptions::default(), &penalties);
        let removal = simulator.consolidate(&[cluster.state_nodes[0].name.clone()]);
        removal.map(|removal| removal.plan.nodes.len())
    };
    let mut cluster = two_replicas_beside_a_full_node("ReplicaSet");
    assert_eq!(nodes_bought(&cluster), Ok(1));
    assert_eq!(nodes_bought(&two_replicas_beside_a_full_node("Job")), Ok(0));

    cluster.pools[0].blocked = Some("it is not ready".into());
    let pod = "default/web-0".to_owned();
    assert_eq!(
        nodes_bought(&cluster),
        Err(KeepReason::GathersReplicas { pod })
    );

    // Now only one node would be left that the replicas may run on.
    let taints = vec![Taint::new("team", Effect::NoSchedule)];
    Arc::make_mut(&mut cluster.state_nodes[2]).taints = taints;
    assert_eq!(nodes_bought(&cluster), Ok(0));
}

#[test]
fn a_search_merges_no_nodes_that_keep_replicas_apart() {
    let cluster = two_replicas_beside_a_full_node("ReplicaSet");
    let names = Vec::from_iter(cluster.state_nodes[..2].iter().map(|it| it.name.clone()));
    let penalties = ChurnPenalties::default();
    let simulator = RemovalSimulator::new(&cluster, RemovalOptions::default(), &penalties);
    let budgets = [("default".to_owned(), 2)].into();
    let result = consolidate(&simulator, &names, &budgets, &mut SearchCache::default());
    let found = result.found.expect("a smaller node saves money");
    assert_eq!((found.removed.len(), found.plan.nodes.len()), (1, 1));
}

#[test]
fn a_replica_stays_on_the_nodes_that_it_prefers() {
    let spec = PodSpec {
        preferred_node_terms: vec![Weighted {
            weight: 1,
            term: only(keys::ZONE, ZONES[1]),
        }],
        ..app("web", 500, 0)
    };
    let plan = full_plan(&Snapshot {
        pending: replicas(3, spec),
        ..three_roomy_nodes()
    });
    assert_eq!(plan.placements.len(), 1);
}
