//! NodeClaims from launch to termination, while the cloud, the API server and the controller fail.

use std::collections::BTreeSet;

use joiner_engine::Action;
use joiner_model::cloud::{CloudCall, CloudError, CloudReply, ErrorKind, LaunchOutcome};
use joiner_model::{
    ApiCall, ConditionType, Kind, NodeClaim, NodeTemplate, Object, ObjectKey, Requirement,
    Resources, SignedDuration, Timestamp, VolumeAttachment,
};
use joiner_scenarios::*;

use crate::provisioning::{apply_mix, cluster};

/// Returns when the controller asked for each pod's removal, with the pod's name up to its first
/// dash.
fn removals(sim: &Sim) -> Vec<(Timestamp, &str)> {
    let pods = sim
        .log
        .api_calls
        .iter()
        .filter_map(|(time, call)| match call {
            ApiCall::Evict { pod: key, .. } | ApiCall::Delete { key, .. }
                if key.kind == Kind::Pod =>
            {
                Some((*time, key))
            }
            _ => None,
        });
    pods.map(|(time, key)| (time, key.name.split('-').next().unwrap()))
        .collect()
}

fn terminated_at(sim: &Sim) -> Option<Timestamp> {
    sim.log
        .cloud_calls
        .iter()
        .find(|(_, call)| matches!(call, CloudCall::Terminate { .. }))
        .map(|(time, _)| *time)
}

/// Settles, then deletes the only node.
fn delete_the_node(sim: &mut Sim) -> String {
    sim.settle();
    let [node] = sim.node_names().try_into().unwrap();
    sim.delete(&ObjectKey::node(&node));
    node
}

#[track_caller]
fn assert_one_instance_for_each_claim(sim: &Sim) {
    let claims: BTreeSet<_> = sim
        .cloud
        .machines()
        .map(|machine| machine.instance.claim())
        .collect();
    assert_eq!(
        claims.len(),
        sim.cloud.machines().count(),
        "{}",
        sim.describe()
    );
    assert_eq!(
        sim.cloud.running().count(),
        sim.cluster().claims().count(),
        "{}",
        sim.describe()
    );
    assert!(
        sim.all_running() && sim.cluster().nodes().all(|node| !node.cordoned),
        "{}",
        sim.describe()
    );
}

#[test]
fn a_deleted_node_drains_within_its_budget_and_is_replaced_first() {
    let mut sim = cluster(&["c6a"], 1);
    sim.apply(deployment("web", 4).cpu("400m"));
    sim.apply(pdb("web"));
    let node = delete_the_node(&mut sim);
    sim.expect(secs(1), |sim| sim.cluster().claims().count() == 2);
    sim.expect(mins(5), |sim| {
        assert!(sim.pods_of("web").iter().filter(|pod| pod.ready).count() >= 3);
        sim.cluster().node(&node).is_none()
    });
    sim.settle();
    assert_eq!(
        (
            sim.cloud.launches(),
            sim.cloud.running().count(),
            sim.log.evictions
        ),
        (2, 1, 4)
    );
    assert_eq!(sim.log.counters["karpenter_nodeclaims_terminated_total"], 1);
    assert_eq!(sim.log.counters["karpenter_nodes_terminated_total"], 1);
}

#[test]
fn pods_leave_in_waves_and_the_agent_last() {
    let mut sim = cluster(&["c6a"], 1);
    sim.apply(deployment("web", 1));
    sim.apply(daemon_set("proxy"));
    sim.apply(deployment("dns", 1).with(|spec| spec.critical = true));
    sim.apply(daemon_set("cni").with(|spec| spec.critical = true));
    sim.apply(daemon_set("stays").tolerate_all());
    sim.apply(daemon_set("agent").tolerate_all().with(|spec| {
        spec.labels
            .insert("app.kubernetes.io/name".into(), "joiner-agent".into());
    }));
    delete_the_node(&mut sim);
    sim.settle();
    let removals = removals(&sim);
    assert_eq!(
        removals.iter().map(|(_, name)| *name).collect::<Vec<_>>(),
        ["web", "proxy", "dns", "cni", "agent"]
    );
    let times: Vec<_> = removals
        .iter()
        .map(|(time, _)| *time)
        .chain(terminated_at(&sim))
        .collect();
    assert!(
        times
            .windows(2)
            .all(|pair| pair[1].duration_since(pair[0]) >= sim.delays.pod_stop),
        "{times:?}"
    );
}

#[test]
fn the_agent_is_waited_for_thirty_seconds_at_most() {
    let mut sim = cluster(&["c6a"], 1);
    sim.apply(deployment("web", 1));
    sim.apply(daemon_set("agent").with(|spec| {
        spec.labels
            .insert("app.kubernetes.io/name".into(), "joiner-agent".into());
    }));
    sim.intercept_api(|_, call| {
        matches!(call, ApiCall::Delete { key, .. } if key.kind == Kind::Pod).then_some(Ok(vec![]))
    });
    delete_the_node(&mut sim);
    sim.settle();
    let (told, name) = *removals(&sim).last().unwrap();
    assert_eq!(
        (
            name,
            terminated_at(&sim).unwrap().duration_since(told).as_secs()
        ),
        ("agent", 30)
    );
}

#[test]
fn a_protected_pod_stalls_a_drain_that_has_no_grace_period() {
    let mut sim = cluster(&["c6a"], 1);
    sim.apply(deployment("job", 1).do_not_disrupt());
    let node = delete_the_node(&mut sim);
    sim.run_for(hours(2));
    assert!(
        sim.cluster().node(&node).is_some()
            && removals(&sim).is_empty()
            && sim.cloud.launches() == 1
    );
    assert!(
        sim.log.recorded("FailedDraining")[0]
            .message
            .contains(keys::DO_NOT_DISRUPT)
    );
    sim.scale("job", 0);
    sim.expect(mins(2), |sim| sim.cluster().claims().count() == 0);
}

#[test]
fn the_grace_period_deletes_each_pod_in_time_for_its_own() {
    let mut sim = cluster(&["c6a"], 1);
    sim.apply(
        pool("default")
            .termination_grace(mins(10))
            .never_consolidate(),
    );
    sim.apply(
        deployment("slow", 1)
            .do_not_disrupt()
            .with(|spec| spec.termination_grace = mins(4)),
    );
    sim.apply(deployment("guarded", 1).with(|spec| spec.termination_grace = secs(30)));
    sim.apply(pdb("guarded").min_available(1));
    delete_the_node(&mut sim);
    let start = sim.now();
    sim.settle();
    let last = |name| {
        removals(&sim)
            .iter()
            .rfind(|(_, it)| *it == name)
            .unwrap()
            .0
            .duration_since(start)
            .as_secs()
    };
    assert!(
        (359..=361).contains(&last("slow")) && (569..=571).contains(&last("guarded")),
        "{:?}",
        removals(&sim)
    );
    assert!(
        sim.all_running() && sim.cloud.launches() == 2,
        "{}",
        sim.describe()
    );
}

#[test]
fn an_instance_ends_only_after_its_volumes_are_detached() {
    let mut sim = cluster(&["c6a"], 1);
    sim.apply(deployment("db", 1));
    let node = delete_the_node(&mut sim);
    let attachment = VolumeAttachment {
        name: "csi-1".into(),
        node_name: node,
        volume_name: Some("data".into()),
    };
    sim.apply(Object::VolumeAttachment(attachment));
    sim.run_for(mins(30));
    let conditions = &sim
        .cluster()
        .claims()
        .find(|claim| claim.deleted.is_some())
        .unwrap()
        .status
        .conditions;
    assert!(
        conditions.is_true(ConditionType::Drained)
            && !conditions.is_true(ConditionType::VolumesDetached)
            && terminated_at(&sim).is_none()
    );
    sim.delete(&ObjectKey::global(Kind::VolumeAttachment, "csi-1"));
    sim.expect(secs(2), |sim| terminated_at(sim).is_some());
}

#[test]
fn a_claim_whose_instance_was_ended_elsewhere_goes_without_a_drain() {
    let mut sim = cluster(&["c6a"], 1);
    sim.apply(deployment("job", 1).do_not_disrupt());
    sim.settle();
    let now = sim.now();
    let id = sim.cloud.running().next().unwrap().instance.id.clone();
    sim.cloud.terminate(now, &id);
    sim.settle();
    assert_one_instance_for_each_claim(&sim);
    assert_eq!(sim.cloud.launches(), 2);
}

#[test]
fn nodes_that_never_join_time_out_and_mark_their_pool() {
    let mut sim = cluster(&["c6a"], 1);
    sim.cloud.faults.boot_failures = 1.0;
    sim.apply(deployment("web", 1));
    sim.run_for(mins(14));
    assert_eq!(sim.cloud.launches(), 1);
    sim.run_for(mins(18));
    let healthy = sim
        .cluster()
        .pool("default")
        .unwrap()
        .status
        .conditions
        .get(ConditionType::NodeRegistrationHealthy)
        .unwrap();
    assert_eq!(
        (
            healthy.status,
            sim.log.decided("registration_timeout").len()
        ),
        (Some(false), 2)
    );
    sim.cloud.faults.boot_failures = 0.0;
    sim.settle();
    assert!(sim.all_running());
}

fn refuse_launches(sim: &mut Sim, waited: SignedDuration) {
    let error = CloudError::new(ErrorKind::Throttled, "RequestLimitExceeded", "slow down");
    let reply = CloudReply::Launch {
        outcome: LaunchOutcome::Refused {
            error,
            token_spent: false,
        },
        waited,
    };
    sim.intercept_cloud(move |_, call| matches!(call, CloudCall::Launch(_)).then(|| reply.clone()));
}

#[test]
fn a_launch_times_out_unless_it_waits_for_the_rate_limit() {
    for (waited, timeouts) in [(secs(0), 1), (secs(30), 0)] {
        let mut sim = cluster(&["c6a"], 1);
        refuse_launches(&mut sim, waited);
        sim.apply(deployment("web", 1));
        sim.run_for(mins(8));
        assert_eq!(sim.log.decided("launch_timeout").len(), timeouts);
    }
}

#[test]
fn a_token_is_stored_before_it_is_used() {
    let mut sim = cluster(&["c6a"], 1);
    let mut spent = 0;
    sim.intercept_cloud(move |_, call| {
        let error = CloudError::new(
            ErrorKind::Invalid,
            "InvalidParameterValue",
            "the profile is not there yet",
        );
        let outcome = LaunchOutcome::Refused {
            error,
            token_spent: true,
        };
        spent += u32::from(matches!(call, CloudCall::Launch(_)));
        (spent < 3 && matches!(call, CloudCall::Launch(_))).then_some(CloudReply::Launch {
            outcome,
            waited: secs(0),
        })
    });
    sim.apply(deployment("web", 1));
    let mut tokens = BTreeSet::new();
    sim.expect(mins(2), |sim| {
        if let Some((_, CloudCall::Launch(launch))) = sim.log.cloud_calls.last()
            && tokens.insert(launch.token.clone())
        {
            let stored = &sim.cluster().claim(&launch.claim.name).unwrap().annotations
                ["joiner.sh/launch-attempt"];
            assert_eq!(*stored, format!("v1 {}", launch.token));
        }
        sim.cloud.launches() == 1
    });
    assert_eq!(tokens.len(), 3);
}

#[test]
fn a_mismatched_token_waits_for_the_instance_to_show() {
    let mut sim = cluster(&["c6a"], 1);
    sim.cloud.faults.visibility_delay = secs(50);
    sim.apply(deployment("web", 1));
    sim.expect(mins(1), |sim| sim.cloud.launches() == 1);
    sim.crash();
    sim.apply(node_class("default").with(|spec| spec.detailed_monitoring = Some(true)));
    sim.expect(mins(3), Sim::all_running);
    let launches = sim
        .log
        .cloud_calls
        .iter()
        .filter(|(_, call)| matches!(call, CloudCall::Launch(_)))
        .count();
    assert_eq!((launches, sim.cloud.launches()), (2, 1));
}

#[test]
fn a_claim_deleted_during_its_launch_leaves_no_instance() {
    let mut sim = cluster(&["c6a"], 1);
    sim.cloud.faults.visibility_delay = secs(40);
    sim.apply(deployment("web", 1));
    sim.expect(mins(1), |sim| sim.cloud.launches() == 1);
    sim.crash();
    sim.scale("web", 0);
    let name = sim.cluster().claims().next().unwrap().name.clone();
    sim.delete(&ObjectKey::claim(&name));
    sim.expect(mins(3), |sim| sim.cluster().claims().count() == 0);
    assert_eq!(sim.cloud.running().count(), 0);
}

#[test]
fn a_claim_that_someone_wrote_gets_the_cheapest_type_that_fits() {
    let mut sim = cluster(&["c6a", "m6a"], 1);
    let requirements = vec![Requirement::equals(keys::CAPACITY_TYPE, "on-demand")];
    let claim = NodeClaim {
        name: "by-hand".into(),
        uid: "by-hand".into(),
        labels: [(keys::NODE_POOL.into(), "default".into())].into(),
        template: NodeTemplate {
            node_class: "default".into(),
            requirements,
            ..NodeTemplate::default()
        },
        requests: Resources {
            cpu: 3000,
            ..Resources::default()
        },
        ..NodeClaim::default()
    };
    sim.apply(Object::NodeClaim(claim.into()));
    sim.expect(mins(2), |sim| {
        sim.cluster()
            .claim("by-hand")
            .unwrap()
            .status
            .conditions
            .is_true(ConditionType::Ready)
    });
    assert_eq!(sim.instance_types(), ["c6a.xlarge"]);
}

#[test]
fn garbage_is_collected_only_from_a_whole_listing() {
    let mut sim = cluster(&["c6a"], 1);
    sim.apply(deployment("web", 1));
    sim.settle();
    let mut stray = sim.cloud.running().next().unwrap().clone();
    stray.instance.id = "i-0stray".into();
    stray.stage = joiner_sim_memory::BootStage::Booting;
    stray.node_name = "stray".into();
    sim.cloud.add_machine(stray);
    let node = sim.node_names().remove(0);
    sim.silence(&node);

    let failure = CloudReply::Failed(CloudError::new(
        ErrorKind::Unavailable,
        "InternalError",
        "page 2 is missing",
    ));
    sim.intercept_cloud(move |_, call| {
        (*call == CloudCall::ListInstances).then(|| failure.clone())
    });
    sim.run_for(mins(20));
    assert!(terminated_at(&sim).is_none() && sim.log.decided("garbage_collected").is_empty());

    sim.intercept_cloud(|_, _| None);
    sim.run_for(mins(5));
    assert!(
        sim.leaked_instances().is_empty() && sim.cluster().node(&node).is_some(),
        "{}",
        sim.describe()
    );
}

#[test]
fn an_instance_that_is_not_listed_yet_is_not_taken_for_gone() {
    let mut sim = cluster(&["c6a"], 1);
    sim.cloud.faults.visibility_delay = mins(3);
    sim.cloud.timing.join = mins(4);
    sim.apply(deployment("web", 1));
    sim.settle();
    assert!(
        sim.all_running() && sim.cloud.launches() == 1,
        "{}",
        sim.describe()
    );
}

#[test]
fn a_class_outlives_its_claims() {
    let mut sim = cluster(&["c6a"], 1);
    sim.apply(deployment("web", 1));
    sim.settle();
    sim.delete(&ObjectKey::global(Kind::NodeClass, "default"));
    sim.run_for(mins(5));
    assert!(
        sim.cluster().class("default").is_some()
            && !sim.log.recorded("WaitingOnNodeClaimTermination").is_empty()
    );
    delete_the_node(&mut sim);
    sim.expect(mins(3), |sim| sim.cluster().class("default").is_none());
    assert!(
        sim.log
            .cloud_calls
            .iter()
            .any(|(_, call)| matches!(call, CloudCall::ReleaseClass(_)))
    );
    assert_eq!(sim.cloud.launches(), 1);
}

#[test]
fn a_class_stays_ready_while_lookups_fail() {
    let mut sim = cluster(&["c6a"], 1);
    sim.settle();
    let failure = CloudReply::Failed(CloudError::new(
        ErrorKind::Throttled,
        "RequestLimitExceeded",
        "slow down",
    ));
    sim.intercept_cloud(move |_, call| {
        matches!(call, CloudCall::ResolveClass(..)).then(|| failure.clone())
    });
    sim.run_for(mins(5));
    sim.apply(deployment("web", 1));
    sim.expect(mins(2), |sim| sim.cluster().nodes().count() == 1);

    sim.apply(node_class("default").with(|spec| spec.detailed_monitoring = Some(true)));
    sim.run_for(mins(1));
    let ready = sim
        .cluster()
        .class("default")
        .unwrap()
        .status
        .conditions
        .get(ConditionType::Ready)
        .unwrap();
    assert!(
        ready.status.is_none() && ready.message.contains("slow down"),
        "{ready:?}"
    );
}

/// Two nodes come up, and one of them is deleted. Returns whether the controller got as far as its
/// crash.
fn survives_crash_before_call(number: usize) -> bool {
    let mut sim = cluster(&["c6a"], 1);
    let mut calls = 0;
    sim.crash_before(move |action| {
        calls += usize::from(matches!(action, Action::Api { .. } | Action::Cloud { .. }));
        calls == number
    });
    sim.apply(deployment("web", 2).cpu("1").one_per(keys::HOSTNAME));
    sim.apply(deployment("side", 2).cpu("700m"));
    sim.apply(pdb("web"));
    sim.expect(mins(4), |sim| {
        sim.all_running() && sim.cluster().nodes().count() > 0
    });
    assert_eq!(
        sim.cloud.launches(),
        2,
        "crash before call {number}: {}",
        sim.describe()
    );
    let node = sim.node_names().remove(0);
    sim.delete(&ObjectKey::node(&node));
    sim.expect(mins(5), |sim| {
        sim.all_running()
            && sim.cluster().claims().all(|claim| claim.deleted.is_none())
            && sim.cluster().node(&node).is_none()
    });
    let crashed = sim.log.crashes > 0;
    sim.settle();
    assert_one_instance_for_each_claim(&sim);
    assert_eq!(
        sim.cloud.launches(),
        3,
        "crash before call {number}: {}",
        sim.describe()
    );
    crashed
}

#[test]
fn the_controller_may_die_between_any_two_calls() {
    let calls = (1..)
        .take_while(|number| survives_crash_before_call(*number))
        .count();
    assert!(calls > 50, "only {calls} calls");
}

#[test]
fn lost_replies_and_crashes_buy_no_claim_two_machines() {
    for seed in 0..8 {
        let mut sim = cluster(&["c6a", "m6a", "r6a"], seed);
        sim.faults.api_errors = 0.1;
        sim.faults.lost_api_replies = 0.1;
        sim.faults.crashes = 0.01;
        sim.cloud.faults.errors = 0.1;
        sim.cloud.faults.lost_replies = 0.2;
        sim.cloud.faults.visibility_delay = secs(20);
        sim.delays.jitter = 20.0;
        apply_mix(&mut sim);
        sim.run_for(mins(10));
        let node = sim.node_names().remove(0);
        sim.delete(&ObjectKey::node(&node));
        sim.settle();
        assert_one_instance_for_each_claim(&sim);
    }
}

#[test]
fn pods_with_affinity_to_each_other_are_replaced_in_their_own_zone() {
    for zone in ZONES {
        let mut sim = cluster(&["c6a"], 1);
        let node = sim.add_node("default", "c6a.large", zone);
        sim.place(
            deployment("pair", 2).cpu("500m").near("pair", keys::ZONE),
            &[&node],
        );
        sim.apply(pdb("pair"));
        delete_the_node(&mut sim);
        sim.settle();
        let zones: Vec<_> = sim
            .cluster()
            .nodes()
            .map(|node| node.labels[keys::ZONE].as_str())
            .collect();
        assert!(
            sim.all_running() && zones == [zone] && sim.cloud.launches() == 1,
            "{}",
            sim.describe()
        );
    }
}

#[test]
fn protected_pods_on_a_deleted_node_still_count_for_their_spread() {
    for home in ZONES {
        let mut sim = cluster(&["c6a"], 1);
        let nodes = ZONES.map(|zone| sim.add_node("default", "c6a.large", zone));
        let doomed = &nodes[ZONES.iter().position(|zone| *zone == home).unwrap()];
        let batch = deployment("batch", 4)
            .cpu("800m")
            .spread(keys::ZONE)
            .do_not_disrupt();
        sim.place(batch, &[&nodes[0], &nodes[1], &nodes[2], doomed]);
        sim.place(
            deployment("filler", 2).cpu("800m"),
            &nodes
                .iter()
                .filter(|node| *node != doomed)
                .map(String::as_str)
                .collect::<Vec<_>>(),
        );
        sim.delete(&ObjectKey::node(doomed));
        sim.run_for(mins(1));
        sim.scale("batch", 5);
        sim.run_for(mins(10));
        assert!(
            sim.all_running() && sim.cloud.launches() == 1,
            "{}",
            sim.describe()
        );
    }
}
