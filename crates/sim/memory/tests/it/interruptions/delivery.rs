//! Queue messages that repeat, come out of order, or meet a controller that crashes.

use joiner_engine::Action;
use joiner_model::cloud::{CloudError, CloudReply, ErrorKind};
use joiner_model::interruption::{Message, RebalancePolicy, Reply};
use joiner_model::{ApiCall, ApiError};

use super::*;

/// Lists every notice that takes a node out of service, for a node with or without a NodeClaim.
fn kinds(sim: &Sim, has_claim: bool) -> Vec<NoticeKind> {
    let soon = maintenance(sim, MaintenanceCode::InstanceRetirement, mins(30));
    let hibernation = NoticeKind::Spot { hibernate: true };
    let mut kinds = vec![
        SPOT,
        hibernation,
        NoticeKind::Reservation,
        NoticeKind::Rebalance,
        soon,
    ];
    kinds.extend([NoticeKind::Stopped, NoticeKind::Terminated]);
    if !has_claim {
        kinds.push(NoticeKind::GroupTerminating(hook("drain")));
    }
    kinds
}

fn for_each_kind(play: impl Fn(&mut Sim, &str, NoticeKind)) {
    for (has_claim, index) in (0..8).flat_map(|index| [(true, index), (false, index)]) {
        let mut sim = with_queue(index as u64, |settings| {
            settings.on_rebalance = RebalancePolicy::Replace
        });
        let node = if has_claim {
            one_node(&mut sim, pool("default").spot())
        } else {
            group_node(&mut sim)
        };
        let Some(kind) = kinds(&sim, has_claim).into_iter().nth(index) else {
            continue;
        };
        println!("{kind:?}, with a claim: {has_claim}");
        let launches = sim.cloud.launches();
        play(&mut sim, &node, kind);
        // The check comes sooner than the queue would drop a message by itself.
        sim.run_for(secs(90));
        assert_eq!(queued(&sim), 0, "{}", sim.describe());
        sim.settle();
        assert_moved_off(&sim, &node);
        assert_eq!(sim.cloud.launches(), launches + 1, "{}", sim.describe());
        assert!(
            !has_claim || sim.cluster().node(&node).is_none(),
            "{}",
            sim.describe()
        );
    }
}

#[test]
fn each_kind_moves_the_pods_once_however_often_it_comes() {
    for_each_kind(|sim, node, kind| {
        let instance = instance_of(sim, node);
        sim.cloud.faults.repeated_messages = 1.0;
        sim.announce(node, kind.clone());
        sim.run_for(secs(5));
        send(sim, &instance, secs(5), kind);
        sim.run_for(secs(1));
        let mut told: Vec<_> = calls(sim, |call| matches!(call, Call::Notify(_)));
        let count = told.len();
        told.dedup_by_key(|call| {
            if let Call::Notify(it) = call {
                it.kind.clone()
            } else {
                String::new()
            }
        });
        assert!(count > 0 && told.len() == count, "{told:?}");
    });
}

#[test]
fn each_kind_survives_a_death_before_its_intent_is_stored() {
    for_each_kind(|sim, node, kind| {
        sim.crash_before(|action| matches!(action, Action::Api { .. }));
        sim.announce(node, kind);
        sim.expect(mins(1), |sim| sim.log.crashes == 1);
        assert!(queued(sim) > 0);
    });
}

#[test]
fn each_kind_survives_a_death_between_receive_and_delete() {
    for_each_kind(|sim, node, kind| {
        sim.crash_before(|action| {
            matches!(
                action,
                Action::Cloud {
                    call: CloudCall::Interruption(Call::Delete { .. }),
                    ..
                }
            )
        });
        sim.announce(node, kind);
        sim.expect(mins(1), |sim| sim.log.crashes == 1);
        assert!(queued(sim) > 0);
    });
}

#[test]
fn each_kind_survives_a_death_once_its_message_is_gone() {
    for_each_kind(|sim, node, kind| {
        sim.announce(node, kind);
        sim.expect(mins(1), |sim| queued(sim) == 0);
        sim.crash();
    });
}

#[test]
fn no_weaker_or_older_notice_undoes_any_kind() {
    for_each_kind(|sim, node, kind| {
        let instance = instance_of(sim, node);
        sim.announce(node, kind);
        sim.run_for(secs(2));
        let deadline = deadline_of(sim, node);
        let far = maintenance(sim, MaintenanceCode::InstanceRetirement, hours(200));
        for late in [NoticeKind::Rebalance, NoticeKind::MaintenanceClosed, far] {
            send(sim, &instance, mins(1), late);
        }
        sim.run_for(secs(2));
        assert!(claim_of(sim, node).is_none() || deadline_of(sim, node) == deadline);
    });
}

#[test]
fn the_earliest_deadline_holds_in_either_order() {
    for order in [[SPOT, NoticeKind::Stopped], [NoticeKind::Stopped, SPOT]] {
        let mut sim = with_queue(1, |_| {});
        let node = one_node(&mut sim, pool("default").spot());
        let instance = instance_of(&sim, &node);
        let start = sim.now();
        sim.announce(&node, SPOT);
        for kind in order {
            send(&mut sim, &instance, secs(0), kind);
        }
        sim.run_for(secs(1));
        assert!(
            deadline_of(&sim, &node).is_some_and(|deadline| deadline <= start),
            "{}",
            sim.describe()
        );
    }
}

#[test]
fn a_message_stays_while_its_intent_cannot_be_stored() {
    let mut sim = with_queue(1, |_| {});
    let node = one_node(&mut sim, pool("default").spot());
    let healed = sim.now() + secs(70);
    sim.intercept_api(move |now, call| {
        (now < healed && matches!(call, ApiCall::Delete { .. }))
            .then(|| Err(ApiError::Forbidden("no".into())))
    });
    sim.announce(&node, SPOT);
    sim.run_for(secs(65));
    assert_eq!(queued(&sim), 1);
    sim.expect(secs(50), |sim| queued(sim) == 0);
    assert!(claim_of(&sim, &node).is_none_or(|claim| claim.deleted.is_some()));
}

#[test]
fn garbage_and_other_clusters_messages_are_deleted_and_change_nothing() {
    let mut sim = with_queue(1, |_| {});
    let node = one_node(&mut sim, pool("default").spot());
    for body in [
        "",
        "{",
        "[]",
        r#"{"version": "7"}"#,
        r#"{"Event": "autoscaling:TEST_NOTIFICATION"}"#,
    ] {
        sim.cloud.send_message(sim.now(), body.into());
    }
    for kind in kinds(&sim, false) {
        send(&mut sim, "i-0ffffffffffffffff", secs(0), kind);
    }
    let writes = sim.log.api_calls.len();
    sim.expect(secs(5), |sim| queued(sim) == 0);
    sim.settle();
    assert_eq!((sim.log.api_calls.len(), pods_on(&sim, &node)), (writes, 2));
    assert_eq!(
        sim.log.counters["karpenter_interruption_deleted_messages_total"],
        13
    );
    assert!(calls(&sim, |call| matches!(call, Call::CompleteHook { .. })).is_empty());
}

#[test]
fn after_downtime_ec2_tells_what_the_queue_has_dropped() {
    for kind in [NoticeKind::Spot { hibernate: true }, NoticeKind::Stopped] {
        let mut sim = with_queue(1, |_| {});
        let node = one_node(&mut sim, pool("default").spot());
        sim.crash_for(mins(8));
        sim.announce(&node, kind);
        sim.run_for(mins(8) + secs(5));
        assert!(
            claim_of(&sim, &node).is_none_or(|claim| claim.deleted.is_some()),
            "{}",
            sim.describe()
        );
        sim.settle();
        assert_moved_off(&sim, &node);
    }
}

#[test]
fn old_messages_about_what_is_over_drain_nothing() {
    let mut sim = with_queue(1, |settings| {
        settings.on_rebalance = RebalancePolicy::Replace
    });
    let node = group_node(&mut sim);
    let sent = sim.now() - hours(5);
    let message = |kind| {
        let body = Notice {
            instance_id: instance_of(&sim, &node),
            time: sent,
            kind,
        }
        .to_event()
        .unwrap()
        .to_string();
        Message {
            receipt: "old".into(),
            sent: Some(sent),
            body,
        }
    };
    let passing = kinds(&sim, false)
        .into_iter()
        .filter(|kind| *kind != NoticeKind::Terminated);
    let mut old = Some(passing.map(message).collect());
    sim.intercept_cloud(move |_, call| {
        let messages =
            old.take_if(|_| matches!(call, CloudCall::Interruption(Call::Receive { .. })))?;
        Some(CloudReply::Interruption(Reply::Messages(messages)))
    });
    let inspections = calls(&sim, |call| matches!(call, Call::Inspect { .. })).len();
    sim.run_for(mins(1));
    assert_eq!(
        calls(&sim, |call| matches!(call, Call::Inspect { .. })).len(),
        inspections + 1
    );
    assert_eq!((pods_on(&sim, &node), is_cordoned(&sim, &node)), (2, false));
}

#[test]
fn a_pool_says_when_its_spot_nodes_get_no_warning() {
    let condition = |sim: &Sim, name: &str| {
        let found = sim
            .cluster()
            .pool(name)
            .unwrap()
            .status
            .conditions
            .get("InterruptionsHandled");
        found.map(|it| (it.status, it.reason.clone()))
    };
    let mut sim = Sim::selling(&["c6a"], 1);
    sim.apply(pool("spot").spot());
    sim.apply(pool("steady").capacity_types(&[joiner_model::CapacityType::OnDemand]));
    sim.settle();
    assert_eq!(
        condition(&sim, "spot"),
        Some((Some(false), "NoInterruptionQueue".into()))
    );
    assert_eq!(
        (
            condition(&sim, "steady"),
            sim.log.recorded("InterruptionsNotHandled").len()
        ),
        (None, 1)
    );
    assert!(
        sim.cluster()
            .pool("spot")
            .unwrap()
            .status
            .conditions
            .is_true("Ready")
    );

    let healed = sim.now() + mins(5);
    sim.intercept_cloud(move |now, call| {
        let fails = now < healed && matches!(call, CloudCall::Interruption(Call::Receive { .. }));
        fails.then(|| CloudReply::Failed(CloudError::new(ErrorKind::Denied, "AccessDenied", "no")))
    });
    sim.configure(|settings| settings.interruption.queue = Some("queue".into()));
    sim.crash();
    sim.run_for(mins(4));
    assert_eq!(
        condition(&sim, "spot"),
        Some((Some(false), "QueueUnreadable".into()))
    );
    assert!(calls(&sim, |call| matches!(call, Call::Receive { .. })).len() < 15);
    sim.run_for(mins(3));
    assert_eq!(
        condition(&sim, "spot"),
        Some((Some(true), "InterruptionsHandled".into()))
    );
}
