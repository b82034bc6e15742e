//! Tests how the pods of a node that is leaving count.

use std::sync::Arc;

use joiner_model::*;

use crate::support::*;

/// Binds the first `count` pending pods to a node that is leaving. They stay pending.
fn with_leaving_node(mut snapshot: Snapshot, zone: &str, count: usize) -> Snapshot {
    for pod in &mut snapshot.pending[..count] {
        Arc::make_mut(pod).node_name = Some("old".into());
    }
    snapshot.state_nodes.push(Arc::new(StateNode {
        name: "old".into(),
        state: NodePhase::Leaving,
        labels: [(keys::ZONE.into(), zone.into())].into(),
        pods: snapshot.pending[..count].to_vec(),
        ..StateNode::default()
    }));
    snapshot
}

#[test]
fn an_affinity_group_stays_in_the_zone_in_which_it_still_runs() {
    let spec = PodSpec {
        affinity: vec![term(keys::ZONE, "ring")],
        ..app("ring", 500, 256)
    };
    let cluster = |count| {
        snapshot(
            [family_pool("p", &["c6a"])],
            [replicas(count, spec.clone())],
        )
    };
    for (zone, displaced) in ZONES.into_iter().zip([3, 1, 2]) {
        let moving = with_leaving_node(cluster(3), zone, displaced);
        for plan in [full_plan(&moving), joiner_planner::plan_pod_by_pod(&moving)] {
            assert_eq!(by_zone(&plan, "ring"), [(zone, 3)].into());
        }
    }
    let out_of_reach = |count| plan(&with_leaving_node(cluster(count), "elsewhere", 1));
    assert_eq!(out_of_reach(1).nodes.len(), 1);
    assert_eq!(out_of_reach(2).nodes.len(), 0);
}

#[test]
fn a_pod_with_nowhere_to_go_counts_where_it_is() {
    let member = |millicores| PodSpec {
        anti_affinity: vec![term(keys::ZONE, "db")],
        ..app("db", millicores, 256)
    };
    for zone in ZONES {
        let mut pods = replicas(4, member(500));
        Arc::make_mut(&mut pods[0]).spec = Arc::new(member(9_000_000));
        let cluster = snapshot([family_pool("p", &["c6a"])], [pods]);
        let mut cluster = with_leaving_node(cluster, zone, 1);
        let others = ZONES.into_iter().filter(|other| *other != zone);
        let expected = others.map(|other| (other, 1)).collect();
        assert_eq!(by_zone(&plan(&cluster), "db"), expected);
        cluster.pending.remove(0);
        assert_eq!(by_zone(&plan(&cluster), "db"), expected);
    }
}

#[test]
fn a_pod_follows_one_that_has_nowhere_to_go() {
    let follower = PodSpec {
        affinity: vec![term(keys::ZONE, "db")],
        ..app("web", 500, 256)
    };
    for (zone, displaced) in ZONES.into_iter().zip([1, 2, 3]) {
        let stuck = replicas(1, app("db", 9_000_000, 256));
        let cluster = snapshot(
            [family_pool("p", &["c6a"])],
            [stuck, replicas(2, follower.clone())],
        );
        let plan = plan(&with_leaving_node(cluster, zone, displaced));
        assert_eq!(
            (by_zone(&plan, "web"), left(&plan).0),
            ([(zone, 2)].into(), 1)
        );
    }
}

#[test]
fn a_pod_that_moves_frees_its_zone() {
    let spec = PodSpec {
        anti_affinity: vec![term(keys::ZONE, "db")],
        ..app("db", 500, 256)
    };
    let cluster = snapshot([family_pool("p", &["c6a"])], [replicas(3, spec)]);
    let plan = full_plan(&with_leaving_node(cluster, ZONES[1], 1));
    assert_eq!(by_zone(&plan, "db").len(), 3);
}
