//! Who gets the last of a limit, and the room of placeholder DaemonSets.

use std::sync::Arc;

use joiner_model::*;

use crate::support::*;

fn ranked(priority: i32, spec: PodSpec) -> PodSpec {
    PodSpec { priority, ..spec }
}

fn limited(supply: PoolSupply, resource: &str, most: i64) -> PoolSupply {
    edited(supply, |pool| {
        pool.limits = [(resource.into(), most)].into()
    })
}

fn unplaced_apps(plan: &Plan) -> Vec<&str> {
    let pods = plan.unplaced.iter().flat_map(|left| &left.pods);
    pods.map(|pod| &*pod.spec.labels["app"]).collect()
}

#[test]
fn the_last_of_a_limit_goes_to_the_highest_priority() {
    let zonal = |spec: PodSpec| PodSpec {
        spread: vec![spread(keys::ZONE, &spec.labels["app"])],
        ..spec
    };
    for constrain in [std::convert::identity, zonal] {
        let workloads = [
            replicas(6, ranked(-3, app("crawler", 1500, 512))),
            replicas(1, ranked(900, constrain(app("ledger", 7000, 512)))),
            replicas(1, ranked(40, constrain(app("search", 3000, 512)))),
            replicas(1, ranked(20, app("reports", 7500, 512))),
        ];
        let supply = family_pool("main", &["c6a"]);
        let of_pool = snapshot(
            [limited(supply.clone(), keys::CPU, 12_000)],
            workloads.clone(),
        );
        let of_cluster = with_settings(snapshot([supply], workloads), |settings| {
            settings.cluster_limits = [(keys::CPU.into(), 12_000)].into();
        });
        for snapshot in [of_pool, of_cluster] {
            for plan in [plan(&snapshot), joiner_planner::plan_pod_by_pod(&snapshot)] {
                assert_eq!(joiner_verify::check(&snapshot, &plan), []);
                assert_eq!(
                    unplaced_apps(&plan),
                    [&["crawler"; 6][..], &["reports"]].concat()
                );
            }
        }
    }
}

#[test]
fn lower_priorities_still_share_the_last_node() {
    let plan = plan(&snapshot(
        [limited(family_pool("main", &["g5"]), keys::NVIDIA_GPU, 1)],
        [
            replicas(
                1,
                ranked(1, asking(app("tuning", 500, 512), keys::NVIDIA_GPU, 1)),
            ),
            replicas(
                1,
                ranked(2, asking(app("serving", 7000, 512), keys::NVIDIA_GPU, 1)),
            ),
            replicas(3, ranked(0, app("helper", 2000, 512))),
        ],
    ));
    assert_eq!(unplaced_apps(&plan), ["tuning"]);
}

#[test]
fn a_pod_that_no_order_helps_costs_the_others_nothing() {
    let lonely = PodSpec {
        affinity: vec![term(keys::ZONE, "absent")],
        ..ranked(9, app("lonely", 100, 100))
    };
    let others = (0..4).map(|rank| replicas(1, ranked(rank, app(&format!("w{rank}"), 400, 100))));
    let supply = limited(family_pool("main", &["m5"]), keys::CPU, 64_000);
    let plan = plan(&snapshot([supply], others.chain([replicas(1, lonely)])));
    assert_eq!(
        (types(&plan), unplaced_apps(&plan)),
        (vec!["m5.large"], vec!["lonely"])
    );
}

/// A pool of 8-CPU nodes, of which a placeholder DaemonSet asks for six.
fn with_placeholder(workloads: impl IntoIterator<Item = Vec<Arc<Pod>>>) -> Snapshot {
    let supply = pool("main", [one_of(keys::INSTANCE_TYPE, &["m5.2xlarge"])]);
    let mut snapshot = with_settings(snapshot([supply], workloads), |settings| {
        settings.priority_cutoff = Some(-1);
    });
    (snapshot.daemon_sets).push(daemon(ranked(-2, app("warm", 6000, 100))));
    snapshot
}

fn patient(mut pods: Vec<Arc<Pod>>) -> Vec<Arc<Pod>> {
    (pods.iter_mut()).for_each(|pod| Arc::make_mut(pod).never_preempts = true);
    pods
}

#[test]
fn a_placeholder_takes_no_room_from_pods_that_preempt_it() {
    let snapshot = with_placeholder([replicas(2, app("web", 3500, 100))]);
    assert_eq!(full_plan(&snapshot).nodes.len(), 1);

    let counted = with_settings(snapshot.clone(), |settings| {
        settings.priority_cutoff = Some(-2)
    });
    assert_eq!(left(&plan(&counted)).0, 2);
    assert_ne!(joiner_verify::check(&counted, &full_plan(&snapshot)), []);
}

#[test]
fn a_pod_that_never_preempts_must_fit_beside_the_placeholder() {
    let plan = plan(&with_placeholder([
        replicas(1, app("web", 5000, 100)),
        patient(replicas(2, app("small", 1500, 100))),
        patient(replicas(1, app("large", 3000, 100))),
    ]));
    assert_eq!((plan.nodes.len(), unplaced_apps(&plan)), (3, vec!["large"]));
    assert!(left(&plan).1.contains("after reservations and DaemonSets"));
}

#[test]
fn no_second_node_is_bought_while_a_placeholder_waits_to_be_preempted() {
    let first = with_placeholder([replicas(1, app("web", 3500, 100))]);
    for phase in [NodePhase::Booting, NodePhase::Ready] {
        let mut later = carried_out(&first, &full_plan(&first), phase);
        let placeholder = Pod {
            namespace: "kube-system".into(),
            spec: first.daemon_sets[0].spec.clone(),
            owner: Some(Arc::new(Owner {
                kind: "DaemonSet".into(),
                name: "warm".into(),
            })),
            ..Pod::default()
        };
        Arc::make_mut(&mut later.state_nodes[0]).pods =
            Vec::from_iter((phase == NodePhase::Ready).then(|| Arc::new(placeholder)));
        later.pending = first.pending.clone();
        assert_eq!(full_plan(&later).nodes, []);

        later.pending = patient(later.pending);
        assert_eq!(left(&plan(&later)).0, 1);
    }
}
