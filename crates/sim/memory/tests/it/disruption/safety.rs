//! Disruption spares protected pods, and is rolled back safely when something fails midway.

use joiner_engine::Action;
use joiner_model::{
    ApiError, ConsolidationPolicy, DoNotDisrupt, ObjectKey, Owner, Patch, UnavailableOffering,
};

use super::*;

/// The watch is slow, so the controller takes the node for empty although the pods are bound.
#[test]
fn a_node_that_gets_protected_pods_just_before_the_decision_is_given_back() {
    let mut sim = Sim::selling(&["c6a"], 1);
    sim.apply(
        pool("default")
            .policy(ConsolidationPolicy::WhenEmpty)
            .consolidate_after(mins(1)),
    );
    let nodes = add_nodes(&mut sim, "default", "c6a.xlarge", 1);
    sim.expect(mins(5), |sim| sim.log.jobs.contains_key("disruption"));
    assert_eq!(tainted(&sim), 0);
    sim.delays.watch = secs(25);
    place(&mut sim, deployment("build", 8).do_not_disrupt(), &nodes);
    sim.settle();
    assert!(
        sim.log.decided("undone")[0]
            .message
            .contains("do-not-disrupt"),
        "{}",
        sim.describe()
    );
    assert_eq!(
        (sim.node_names(), tainted(&sim), sim.log.evictions),
        (nodes, 0, 0)
    );
}

#[test]
fn no_empty_node_leaves_before_consolidate_after() {
    let mut sim = Sim::selling(&["c6a"], 1);
    sim.apply(
        pool("default")
            .policy(ConsolidationPolicy::WhenEmpty)
            .consolidate_after(mins(5))
            .budget(ALL),
    );
    let nodes = add_nodes(&mut sim, "default", "c6a.large", 25);
    place(&mut sim, deployment("web", 25).cpu("1"), &nodes);
    sim.run_for(hours(1));
    let emptied = sim.now();
    sim.scale("web", 0);
    sim.run_for(mins(2));
    sim.crash();
    sim.settle();
    let waits: Vec<_> = deletions(&sim)
        .iter()
        .map(|time| time.duration_since(emptied))
        .collect();
    assert!(
        waits.len() == 25 && waits.iter().all(|wait| (mins(5)..mins(6)).contains(wait)),
        "{waits:?}"
    );
}

#[test]
fn a_frequent_cron_job_does_not_keep_a_node_for_ever() {
    for (kind, expected) in [("CronJob", "c6a.large"), ("Workflow", "c6a.4xlarge")] {
        let mut sim = Sim::selling(&["c6a"], 1);
        sim.apply(pool("default").consolidate_after(mins(30)));
        let nodes = add_nodes(&mut sim, "default", "c6a.4xlarge", 1);
        place(&mut sim, deployment("web", 1), &nodes);
        for run in 0..8 {
            let mut tick = job(&format!("tick-{run}"), 1);
            tick.0.owner = Some(Owner {
                kind: kind.into(),
                name: "tick".into(),
            });
            sim.run_job(tick, mins(1));
            sim.run_for(mins(15));
        }
        assert_eq!(sim.instance_types(), [expected], "{kind}");
    }
}

/// Without binding, the pod comes only when kube-scheduler's back-off ends.
#[test]
fn a_new_node_is_held_for_the_pod_that_it_was_bought_for() {
    for seed in 0..5 {
        let mut sim = Sim::selling(&["r6a"], seed);
        sim.configure(|settings| settings.bind_pods = false);
        sim.apply(pool("default").startup_taint("example.com/starting"));
        sim.apply(deployment("big", 1).cpu("3").memory("16G"));
        sim.settle();
        assert!(
            sim.all_running() && sim.log.decided("undone").is_empty(),
            "{}",
            sim.describe()
        );
        assert_eq!(
            (sim.cloud.launches(), deletions(&sim).len()),
            (1, 0),
            "{}",
            sim.describe()
        );
    }
}

/// Creates a node with one small pod, for which another node has room.
fn spare_node(workload: WorkloadBuilder) -> (Sim, String) {
    let mut sim = Sim::selling(&["c6a"], 1);
    sim.apply(pool("default"));
    let nodes = add_nodes(&mut sim, "default", "c6a.large", 2);
    place(
        &mut sim,
        deployment("anchor", 1).do_not_disrupt(),
        &nodes[..1],
    );
    place(&mut sim, workload, &nodes[1..]);
    (sim, nodes[1].clone())
}

#[test]
fn a_budget_that_always_allows_unready_pods_blocks_only_for_a_ready_one() {
    for (ready, stays) in [(false, false), (true, true)] {
        let (mut sim, spare) = spare_node(deployment("web", 1));
        sim.apply(pdb("web").min_available(1).always_allow_unhealthy());
        sim.edit_pod(&ObjectKey::pod(sim.pods_of("web")[0]), |pod| {
            pod.ready = ready
        });
        sim.settle();
        assert_eq!(
            sim.node_names().contains(&spare),
            stays,
            "{}",
            sim.describe()
        );
        if stays {
            assert_said(&sim, "DisruptionBlocked", "PodDisruptionBudget default/web");
        }
    }
}

#[test]
fn protection_for_a_time_ends() {
    let (mut sim, spare) = spare_node(
        deployment("web", 1).with(|spec| spec.do_not_disrupt = DoNotDisrupt::For(hours(2))),
    );
    sim.run_for(mins(119));
    assert_eq!(tainted(&sim), 0);
    sim.run_for(mins(10));
    assert!(!sim.node_names().contains(&spare), "{}", sim.describe());
}

#[test]
fn a_node_with_the_annotation_stays() {
    let (mut sim, spare) = spare_node(deployment("web", 1));
    sim.edit_node(&spare, |node| {
        node.annotations
            .insert(keys::DO_NOT_DISRUPT.into(), "true".into());
    });
    sim.settle();
    assert!(sim.node_names().contains(&spare));
}

fn oversized(edit: impl FnOnce(&mut joiner_model::NodePool)) -> (Sim, Vec<String>) {
    let mut sim = Sim::selling(&["c6a"], 1);
    sim.apply(pool("default").with(edit));
    let nodes = add_nodes(&mut sim, "default", "c6a.4xlarge", 1);
    let mut web = deployment("web", 1).cpu("1");
    web.0.surges = true;
    place(&mut sim, web, &nodes);
    (sim, nodes)
}

#[test]
fn a_replacement_that_never_joins_undoes_the_step_and_is_tried_less_and_less() {
    let (mut sim, nodes) = oversized(|_| {});
    sim.cloud.faults.boot_failures = 1.0;
    sim.run_for(hours(4));
    assert!(
        (4..=8).contains(&sim.cloud.launches()),
        "{}",
        sim.describe()
    );
    assert_eq!((sim.node_names(), sim.log.evictions), (nodes.clone(), 0));
    sim.cloud.faults.boot_failures = 0.0;
    roll(&mut sim, &nodes);
    sim.settle();
    assert_eq!(sim.instance_types(), ["c6a.large"]);
}

#[test]
fn a_shortage_leads_to_the_next_cheaper_type() {
    let (mut sim, _) = oversized(|_| {});
    sim.cloud.shortages.push(UnavailableOffering {
        instance_type: Some("c6a.large".into()),
        ..UnavailableOffering::default()
    });
    sim.run_for(mins(20));
    assert_eq!(
        (sim.instance_types(), sim.log.evictions),
        (vec!["c6a.xlarge"], 1),
        "{}",
        sim.describe()
    );
}

#[test]
fn a_crash_at_any_point_of_a_step_ends_on_the_same_node() {
    let points: [fn(&ApiCall) -> bool; 5] = [
        |call| matches!(call, ApiCall::ListPods { .. }),
        |call| matches!(call, ApiCall::CreateClaim(_)),
        |call| matches!(call, ApiCall::Patch { patch: Patch::Node(node), .. } if node.owner.is_some()),
        |call| matches!(call, ApiCall::Delete { .. }),
        |call| matches!(call, ApiCall::Evict { .. }),
    ];
    for point in points {
        let (mut sim, _) = oversized(|_| {});
        sim.crash_before(move |action| matches!(action, Action::Api { call, .. } if point(call)));
        sim.settle();
        assert_eq!(
            (sim.instance_types(), tainted(&sim), sim.log.evictions),
            (vec!["c6a.large"], 0, 1),
            "{}",
            sim.describe()
        );
        assert_eq!(sim.cloud.launches(), 1, "{}", sim.describe());
    }
}

#[test]
fn a_node_whose_pods_cannot_be_read_is_not_removed() {
    let (mut sim, nodes) = oversized(|_| {});
    sim.intercept_api(|_, call| {
        matches!(call, ApiCall::ListPods { .. }).then(|| Err(ApiError::Failed("timeout".into())))
    });
    sim.run_for(hours(1));
    assert_eq!((sim.node_names(), sim.cloud.launches()), (nodes, 0));
}

#[test]
fn a_budget_of_zero_calls_off_a_step_that_is_under_way() {
    let (mut sim, nodes) = oversized(|_| {});
    sim.expect(mins(5), |sim| sim.cloud.launches() == 1);
    sim.apply(pool("default").budget(IntOrPercent::Count(0)));
    sim.settle();
    assert!(
        sim.node_names().contains(&nodes[0]) && tainted(&sim) == 0 && sim.log.evictions == 0,
        "{}",
        sim.describe()
    );
}

#[test]
fn a_lone_replica_is_ready_elsewhere_before_it_stops() {
    let (mut sim, nodes) = oversized(|pool| pool.settings.disruption.surge_lone_replicas = true);
    sim.apply(pdb("web").min_available(1));
    sim.expect(hours(1), |sim| {
        assert!(
            sim.pods_of("web").iter().any(|pod| pod.ready),
            "{}",
            sim.describe()
        );
        !sim.node_names().contains(&nodes[0])
    });
    sim.settle();
    assert_eq!(
        (
            sim.instance_types(),
            sim.cloud.launches(),
            sim.log.evictions
        ),
        (vec!["c6a.large"], 1, 0)
    );
}

#[test]
fn a_replacement_gets_as_long_to_join_as_any_node() {
    let (mut sim, nodes) = oversized(|_| {});
    sim.configure(|settings| settings.join.timeout = mins(40));
    sim.cloud.timing.join = mins(35);
    sim.cloud.timing.jitter = 0.0;
    roll(&mut sim, &nodes);
    assert_eq!(
        (sim.cloud.launches(), sim.log.decided("undone").len()),
        (1, 0),
        "{}",
        sim.describe()
    );
}

#[test]
fn a_step_that_is_called_off_leaves_the_owners_cordon_and_label() {
    let (mut sim, nodes) = oversized(|_| {});
    sim.expect(mins(5), |sim| sim.cloud.launches() == 1);
    sim.edit_node(&nodes[0], |node| {
        node.cordoned = true;
        node.labels
            .insert(keys::EXCLUDE_FROM_LOAD_BALANCERS.into(), "true".into());
    });
    sim.apply(pool("default").budget(IntOrPercent::Count(0)));
    sim.settle();
    let node = sim.cluster().node(&nodes[0]).unwrap();
    assert!(
        node.cordoned
            && node.labels[keys::EXCLUDE_FROM_LOAD_BALANCERS] == "true"
            && tainted(&sim) == 0
    );
    assert_said(&sim, "ConsolidationRejected", "is 0 of 2 nodes");
    assert!(
        sim.log
            .recorded("DisruptionBlocked")
            .iter()
            .any(|event| event.object.kind == Kind::NodePool)
    );
}

#[test]
fn a_step_deletes_nothing_while_a_watch_is_stale() {
    let (mut sim, _) = oversized(|_| {});
    sim.expect(mins(5), |sim| sim.cloud.launches() == 1);
    for _ in 0..10 {
        sim.tell_engine(joiner_engine::Event::WatchFailed(Kind::PodDisruptionBudget));
        sim.run_for(secs(30));
    }
    assert_eq!(deletions(&sim), []);
    sim.expect(secs(45), |sim| deletions(sim).len() == 1);
}

#[test]
fn a_consolidation_has_karpenters_events_on_the_node_and_its_claim() {
    let (mut sim, nodes) = oversized(|pool| pool.disruption.policy = ConsolidationPolicy::Balanced);
    roll(&mut sim, &nodes);
    for reason in [
        "ConsolidationCandidate",
        "ConsolidationApproved",
        "DisruptionTerminating",
    ] {
        let kinds: Vec<_> = sim
            .log
            .recorded(reason)
            .iter()
            .map(|event| event.object.kind)
            .collect();
        assert_eq!(kinds, [Kind::NodeClaim, Kind::Node], "{reason}");
    }
}
