//! Interruptions of nodes in Auto Scaling groups, which have no NodeClaim.

use joiner_engine::Action;
use joiner_model::cloud::{CloudError, CloudReply, ErrorKind};
use joiner_model::interruption::{GroupMode, InstanceFacts, RebalancePolicy, Reply};
use joiner_model::{Labels, ObjectKey};

use super::*;

fn terminating(name: &str) -> NoticeKind {
    NoticeKind::GroupTerminating(hook(name))
}

fn completions(sim: &Sim) -> usize {
    calls(sim, |call| matches!(call, Call::CompleteHook { .. })).len()
}

#[test]
fn a_hook_gets_heartbeats_through_a_long_drain_and_a_restart() {
    let mut sim = with_queue(1, |_| {});
    let node = group_node(&mut sim);
    sim.apply(pdb("web").max_unavailable(0));
    sim.run_for(secs(10));
    let instance = instance_of(&sim, &node);
    sim.announce(&node, terminating("drain"));
    sim.run_for(mins(10));
    sim.crash();
    sim.run_for(mins(10));
    let beats = calls(
        &sim,
        |call| matches!(call, Call::Heartbeat { hook, .. } if hook.token.is_some()),
    )
    .len();
    assert!((20..=30).contains(&beats), "{beats}");
    assert!(is_cordoned(&sim, &node) && sim.cloud.is_held(&instance) && pods_on(&sim, &node) == 2);

    sim.apply(pdb("web").max_unavailable(1));
    sim.expect(mins(5), |sim| !sim.cloud.is_held(&instance));
    assert_eq!(
        (sim.cluster().pods_on(&node).count(), completions(&sim)),
        (0, 1)
    );
    sim.settle();
    assert_moved_off(&sim, &node);
}

#[test]
fn a_hook_waits_no_longer_than_its_limit() {
    let mut sim = with_queue(1, |settings| settings.hook_limit = mins(10));
    let node = group_node(&mut sim);
    sim.apply(pdb("web").max_unavailable(0));
    sim.run_for(secs(10));
    sim.announce(&node, terminating("drain"));
    sim.run_for(mins(9));
    assert_eq!(completions(&sim), 0);
    sim.expect(secs(65), |sim| completions(sim) == 1);
}

#[test]
fn heartbeats_stop_when_the_hook_has_timed_out() {
    let mut sim = with_queue(1, |_| {});
    let node = group_node(&mut sim);
    let instance = instance_of(&sim, &node);
    sim.announce(&node, NoticeKind::Reservation);
    send(&mut sim, &instance, secs(0), terminating("drain"));
    sim.run_for(mins(10));
    assert_eq!(
        (
            calls(&sim, |call| matches!(call, Call::Heartbeat { .. })).len(),
            completions(&sim)
        ),
        (1, 0)
    );
}

#[test]
fn a_hook_whose_message_was_lost_is_found_at_the_start() {
    let mut sim = with_queue(1, |_| {});
    let node = group_node(&mut sim);
    sim.crash_for(mins(6));
    sim.announce(&node, terminating("drain"));
    sim.expect(mins(8), |sim| completions(sim) == 1);
    assert_eq!(pods_on(&sim, &node), 0);
}

#[test]
fn a_hook_is_completed_when_its_node_is_deleted() {
    let mut sim = with_queue(1, |_| {});
    let node = group_node(&mut sim);
    sim.apply(pdb("web").max_unavailable(0));
    sim.run_for(secs(10));
    sim.announce(&node, terminating("drain"));
    sim.run_for(mins(1));
    let instance = instance_of(&sim, &node);
    assert!(sim.cloud.is_held(&instance));
    sim.delete(&ObjectKey::node(&node));
    sim.expect(secs(5), |sim| !sim.cloud.is_held(&instance));
}

#[test]
fn each_mode_goes_as_far_as_it_says() {
    // Each case expects whether the node is cordoned, the pods left, the lifecycle hooks completed,
    // and whether each notification is of a dry run.
    for (mode, expected) in [
        (GroupMode::Drain, (true, 0, 1, vec![false])),
        (GroupMode::CordonOnly, (true, 2, 1, vec![false])),
        (GroupMode::DryRun, (false, 2, 0, vec![true])),
        (GroupMode::Off, (false, 2, 0, vec![])),
    ] {
        let mut sim = with_queue(1, |settings| settings.group_nodes = mode);
        let node = group_node(&mut sim);
        sim.announce(&node, terminating("drain"));
        sim.run_until(mins(1), |sim| completions(sim) > 0);
        let told = calls(&sim, |call| matches!(call, Call::Notify(_)));
        let told = told
            .into_iter()
            .map(|call| matches!(call, Call::Notify(it) if it.dry_run))
            .collect();
        assert_eq!(
            (
                is_cordoned(&sim, &node),
                pods_on(&sim, &node),
                completions(&sim),
                told
            ),
            expected,
            "{mode:?}"
        );
        sim.expect(secs(5), |sim| queued(sim) == 0);
    }
}

#[test]
fn hooks_of_others_are_left_to_them() {
    for (names, name) in [
        (vec![], "Terminate-LC-Hook"),
        (vec!["drain".to_owned()], "backup"),
    ] {
        let mut sim = with_queue(1, |settings| settings.hook_names = names);
        let node = group_node(&mut sim);
        sim.announce(&node, terminating(name));
        sim.run_for(mins(2));
        assert_eq!(
            (pods_on(&sim, &node), completions(&sim), queued(&sim)),
            (2, 0, 0)
        );
    }
}

/// Makes EC2 know every instance, with the tag that says that `cluster` owns it.
fn tag_instances(sim: &mut Sim, cluster: &str) {
    let tags: Labels = [(
        format!("kubernetes.io/cluster/{cluster}"),
        "owned".to_owned(),
    )]
    .into();
    sim.config.cluster_name = "ours".into();
    sim.intercept_cloud(move |_, call| {
        let CloudCall::Interruption(Call::Inspect { instance_ids }) = call else {
            return None;
        };
        let facts = |id: &String| InstanceFacts {
            id: id.clone(),
            tags: tags.clone(),
            ..InstanceFacts::default()
        };
        Some(CloudReply::Interruption(Reply::Instances(
            instance_ids.iter().map(facts).collect(),
        )))
    });
}

#[test]
fn the_hook_of_an_instance_that_never_joined_is_completed_only_if_it_is_ours() {
    for (cluster, completed) in [("ours", true), ("theirs", false)] {
        let mut sim = with_queue(1, |_| {});
        tag_instances(&mut sim, cluster);
        sim.crash_before(|action| {
            matches!(
                action,
                Action::Cloud {
                    call: CloudCall::Interruption(Call::Inspect { .. }),
                    ..
                }
            )
        });
        sim.announce_instance("i-1", terminating("drain"));
        sim.expect(mins(1), |sim| queued(sim) == 0);
        assert_eq!((sim.log.crashes, !sim.cloud.is_held("i-1")), (1, completed));
    }
}

#[test]
fn a_launch_hook_is_completed_once_the_node_is_ready_and_only_if_asked_for() {
    for launch_hooks in [true, false] {
        let mut sim = with_queue(1, |settings| settings.launch_hooks = launch_hooks);
        tag_instances(&mut sim, "ours");
        sim.cloud.faults.repeated_messages = 1.0;
        let instance = format!("i-2{:016x}", 1);
        sim.announce_instance(&instance, NoticeKind::GroupLaunching(hook("ready")));
        sim.run_for(mins(1));
        sim.crash();
        sim.run_for(mins(1));
        assert_eq!(
            (completions(&sim), queued(&sim)),
            (0, if launch_hooks { 2 } else { 0 })
        );
        let node = sim.add_node("no-pool", "c6a.large", ZONES[0]);
        assert_eq!(instance_of(&sim, &node), instance);
        sim.run_for(mins(1));
        assert_eq!(
            (sim.cloud.is_held(&instance), queued(&sim)),
            (!launch_hooks, 0)
        );
    }
}

#[test]
fn a_denied_hook_is_reported_once_and_the_node_still_drains() {
    let mut sim = with_queue(1, |_| {});
    let node = group_node(&mut sim);
    sim.intercept_cloud(|_, call| {
        let is_hook = matches!(
            call,
            CloudCall::Interruption(Call::Heartbeat { .. } | Call::CompleteHook { .. })
        );
        is_hook
            .then(|| CloudReply::Failed(CloudError::new(ErrorKind::Denied, "AccessDenied", "no")))
    });
    sim.announce(&node, terminating("drain"));
    sim.run_for(hours(1));
    assert_moved_off(&sim, &node);
    assert!(is_cordoned(&sim, &node));
    assert_eq!(
        sim.log
            .warnings
            .iter()
            .filter(|(_, text)| text.contains("lifecycle hook"))
            .count(),
        1
    );
}

#[test]
fn a_node_is_drained_for_maintenance_and_opened_again_after_it() {
    for cordoned_before in [false, true] {
        let mut sim = with_queue(1, |_| {});
        let node = group_node(&mut sim);
        sim.edit_node(&node, |node| node.cordoned = cordoned_before);
        sim.announce(
            &node,
            maintenance(&sim, MaintenanceCode::SystemReboot, hours(2)),
        );
        sim.run_for(mins(59));
        assert_eq!(pods_on(&sim, &node), 2);
        sim.run_for(mins(10));
        assert_moved_off(&sim, &node);
        sim.announce(&node, NoticeKind::MaintenanceClosed);
        sim.run_for(mins(1));
        let node = sim.cluster().node(&node).unwrap();
        assert_eq!(node.cordoned, cordoned_before);
        assert!(!node.labels.contains_key(keys::EXCLUDE_FROM_LOAD_BALANCERS));
        assert!(
            node.taints
                .iter()
                .all(|taint| taint.key != keys::DISRUPTED_TAINT)
        );
    }
}

#[test]
fn a_node_that_outlives_its_warning_is_opened_again() {
    let mut sim = with_queue(1, |_| {});
    let node = group_node(&mut sim);
    let instance = instance_of(&sim, &node);
    send(&mut sim, &instance, secs(0), SPOT);
    sim.run_for(mins(11));
    assert!(is_cordoned(&sim, &node));
    sim.expect(mins(2), |sim| !is_cordoned(sim, &node));
    assert!(sim.cluster().node(&node).unwrap().annotations.is_empty());
}

#[test]
fn an_operator_calls_off_a_drain_by_removing_the_annotation() {
    let mut sim = with_queue(1, |settings| {
        settings.on_rebalance = RebalancePolicy::Replace
    });
    let node = group_node(&mut sim);
    sim.announce(&node, NoticeKind::Rebalance);
    sim.settle();
    sim.edit_node(&node, |node| {
        (node.annotations, node.cordoned) = (Labels::new(), false)
    });
    sim.scale("web", 4);
    sim.settle();
    assert_eq!(
        (pods_on(&sim, &node), sim.cloud.launches()),
        (2, 1),
        "{}",
        sim.describe()
    );
}

#[test]
fn another_termination_handler_is_named_once() {
    let mut sim = with_queue(1, |_| {});
    sim.apply(daemon_set("aws-node-termination-handler"));
    group_node(&mut sim);
    sim.run_for(mins(10));
    let named = |(_, text): &&(Timestamp, String)| {
        text.contains("DaemonSet default/aws-node-termination-handler")
    };
    assert_eq!(
        (
            sim.log.warnings.iter().filter(named).count(),
            sim.log.recorded("TerminationHandlerPresent").len()
        ),
        (1, 1)
    );
}

#[test]
fn a_node_of_another_providers_pool_is_left_to_that_provider() {
    let mut sim = with_queue(1, |_| {});
    let node = group_node(&mut sim);
    sim.edit_node(&node, |node| {
        node.finalizer = true;
        node.labels
            .insert(keys::NODE_POOL.into(), "general-purpose".into());
    });
    let instance = instance_of(&sim, &node);
    send(&mut sim, &instance, secs(0), SPOT);
    sim.delete(&ObjectKey::node(&node));
    sim.run_for(mins(10));
    assert!(
        sim.cluster()
            .node(&node)
            .is_some_and(|node| node.finalizer && node.taints.is_empty())
    );
    assert_eq!((pods_on(&sim, &node), queued(&sim)), (2, 0));
}
