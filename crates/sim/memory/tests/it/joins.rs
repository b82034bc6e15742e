//! Instances that do not join the cluster: their diagnosis, its record, and what follows from it.
//! The logs are synthetic.

use joiner_engine::Action;
use joiner_engine::join_failure::{JoinFailureRecord, JoinTally};
use joiner_model::cloud::{CloudCall, CloudError, CloudReply, ErrorKind};
use joiner_model::{
    ApiError, Condition, ConditionType, NodeClaim, Object, ObjectKey, UnavailableOffering,
};
use joiner_scenarios::*;

use crate::provisioning::cluster;

const BAD_FLAG: &str = "kubelet[1]: E0101 00:00:20.000000 1 run.go:72] \"command failed\" \
                        err=\"failed to parse kubelet flag: unknown flag: \
                        --container-runtime\"\n+ export DB_PASSWORD=hunter2\n";
const UNAUTHORIZED: &str = "kubelet[1]: E0101 00:00:20.000000 1 kubelet_node_status.go:96] \
                            \"Unable to register node with API server\" err=\"Unauthorized\"\n";

fn broken(log: &str, pods: u32) -> Sim {
    let mut sim = cluster(&["c6a"], 1);
    sim.cloud
        .broken_classes
        .insert("default".into(), log.into());
    sim.apply(deployment("web", pods).one_per(keys::HOSTNAME));
    sim
}

fn records(sim: &Sim) -> Vec<JoinFailureRecord> {
    JoinFailureRecord::all(sim.join_records.as_ref().unwrap())
}

/// Returns how many joins worked, and how many failed.
fn counts(sim: &Sim) -> [u32; 2] {
    let tally = JoinTally::read(sim.now(), sim.join_records.as_ref().unwrap()).0;
    [false, true].map(|failed| {
        tally
            .iter()
            .filter(|(group, _)| group.cause.is_some() == failed)
            .map(|(_, n)| n)
            .sum()
    })
}

fn only_claim(sim: &Sim) -> NodeClaim {
    let [claim] = &sim.cluster().claims().collect::<Vec<_>>()[..] else {
        panic!("{}", sim.describe())
    };
    NodeClaim::clone(claim)
}

fn join_failed_condition(sim: &Sim) -> Option<Condition> {
    only_claim(sim)
        .status
        .conditions
        .get(ConditionType::JoinFailed)
        .cloned()
}

fn is_backed_off(sim: &Sim) -> bool {
    sim.cluster()
        .class("default")
        .unwrap()
        .backoff()
        .is_some_and(|backoff| backoff.until.is_some())
}

#[test]
fn a_certain_fatal_cause_ends_the_wait_and_its_record_outlives_the_machine() {
    let mut sim = broken(BAD_FLAG, 1);
    sim.run_for(mins(5));
    let [record] = &records(&sim)[..] else {
        panic!("{}", sim.describe())
    };
    assert_eq!(
        (&*record.cause, sim.log.decided("join_failed").len()),
        ("K2", 1)
    );
    assert!(sim.cluster().claim(&record.claim).is_none() && sim.cloud.running().count() == 1);
    assert!(
        record.excerpts["boot/kubelet"].contains("--container-runtime")
            && !format!("{record:?}").contains("hunter2")
    );
    assert!(
        sim.log.recorded("JoinFailed")[0]
            .message
            .starts_with("K2: ")
    );
    assert_eq!(sim.log.counters["joiner_join_failures_total"], 1);
}

#[test]
fn an_uncertain_cause_is_shown_early_and_waited_out() {
    for (log, end_early, cause) in [
        (UNAUTHORIZED, true, "A1"),
        ("", true, "Unknown"),
        (BAD_FLAG, false, "K2"),
    ] {
        let mut sim = broken(log, 1);
        sim.configure(|settings| settings.join.end_early = end_early);
        sim.run_for(mins(2));
        assert_eq!(join_failed_condition(&sim), None);
        sim.run_for(mins(12));
        let so_far = join_failed_condition(&sim).unwrap();
        assert_eq!(
            (
                so_far.status,
                &*so_far.reason,
                sim.log.recorded("JoinLate").len()
            ),
            (None, cause, 1)
        );
        assert!(records(&sim).is_empty());
        sim.run_for(mins(2));
        assert!(records(&sim)[0].cause.eq_ignore_ascii_case(cause));
    }
}

#[test]
fn a_late_node_that_joins_after_all_is_no_failure() {
    let mut sim = cluster(&["c6a"], 1);
    sim.cloud.timing.join = mins(5);
    sim.cloud.timing.jitter = 0.0;
    sim.apply(deployment("web", 1));
    sim.run_for(mins(4));
    assert!(join_failed_condition(&sim).is_some());
    sim.settle();
    assert_eq!(
        (
            join_failed_condition(&sim),
            records(&sim).len(),
            counts(&sim)
        ),
        (None, 0, [1, 0])
    );
}

#[test]
fn a_claim_that_is_deleted_is_looked_at_first_and_fails_only_on_proof() {
    for (log, failures) in [("", 0), (UNAUTHORIZED, 0), (BAD_FLAG, 1)] {
        let mut sim = broken(log, 1);
        sim.run_for(secs(40));
        sim.scale("web", 0);
        sim.delete(&ObjectKey::claim(&only_claim(&sim).name));
        sim.settle();
        let first = |wanted: fn(&CloudCall) -> bool| {
            sim.log
                .cloud_calls
                .iter()
                .find(|(_, call)| wanted(call))
                .unwrap()
                .0
        };
        assert!(
            first(|call| matches!(call, CloudCall::Gather { .. }))
                < first(|call| matches!(call, CloudCall::Terminate { .. }))
        );
        assert_eq!(records(&sim).len(), failures, "{log}");
    }
}

#[test]
fn windows_waits_longer_and_both_waits_can_be_set() {
    for (alias, annotation, minutes) in [
        ("windows2022@latest", None, 30),
        ("al2023@latest", Some("7m"), 7),
        ("al2023@latest", None, 9),
    ] {
        let mut sim = broken("", 1);
        let mut class = node_class("default").alias(alias);
        class
            .0
            .annotations
            .extend(annotation.map(|limit| ("joiner.sh/join-timeout".into(), limit.into())));
        sim.apply(class);
        sim.configure(|settings| settings.join.timeout = mins(9));
        sim.expect(hours(1), |sim| !records(sim).is_empty());
        assert_eq!(sim.elapsed().as_mins(), minutes, "{}", sim.describe());
    }
}

#[test]
fn one_cause_again_and_again_sends_pods_to_another_pool() {
    let mut sim = broken(BAD_FLAG, 3);
    sim.apply(
        pool("default")
            .families(&["c6a"])
            .with(|pool| pool.weight = 10),
    );
    sim.apply(node_class("spare"));
    sim.apply(
        pool("spare")
            .families(&["c6a"])
            .never_consolidate()
            .with(|pool| pool.template.node_class = "spare".into()),
    );
    sim.expect(mins(6), Sim::all_running);
    assert!(is_backed_off(&sim) && sim.log.recorded("BackedOff").len() == 1);
    assert_eq!(
        (sim.cloud.launches(), counts(&sim)[1]),
        (6, 3),
        "{}",
        sim.describe()
    );
}

#[test]
fn back_offs_grow_outlast_a_restart_and_end_with_a_fix() {
    let mut sim = broken(BAD_FLAG, 1);
    let mut lengths = Vec::new();
    for _ in 0..5 {
        sim.expect(hours(1), is_backed_off);
        let since = sim.now();
        sim.crash();
        sim.expect(hours(1), |sim| !is_backed_off(sim));
        lengths.push(
            sim.now()
                .duration_since(since)
                .as_secs_f64()
                .div_euclid(59.5),
        );
    }
    assert_eq!(
        (&lengths[..], sim.cloud.launches()),
        (&[5.0, 10.0, 20.0, 40.0, 40.0][..], 7)
    );

    sim.expect(hours(1), is_backed_off);
    sim.cloud.broken_classes.clear();
    sim.apply(node_class("default").with(|spec| spec.user_data = Some("true".into())));
    sim.expect(mins(2), Sim::all_running);
    assert!(
        !sim.cluster()
            .class("default")
            .unwrap()
            .annotations
            .contains_key(joiner_model::annotations::BACKOFF.key)
    );
}

#[test]
fn a_class_whose_machines_mostly_join_is_not_backed_off() {
    let mut sim = cluster(&["c6a"], 1);
    sim.cloud.faults.boot_failures = 0.4;
    sim.apply(deployment("web", 20).one_per(keys::HOSTNAME));
    sim.run_for(mins(2));
    sim.cloud.faults.boot_failures = 0.0;
    sim.settle();
    let [joined, failed] = counts(&sim);
    assert!(
        joined == 20 && failed >= 3 && sim.log.decided("backed_off").is_empty(),
        "{}",
        sim.describe()
    );
}

#[test]
fn a_few_machines_are_kept_for_a_while_and_hold_up_no_pod() {
    let mut sim = broken(BAD_FLAG, 4);
    sim.configure(|settings| (settings.join.keep, settings.join.backoff_after) = (2, 0));
    sim.run_for(mins(1));
    sim.expect(mins(5), |sim| !records(sim).is_empty());
    sim.cloud.broken_classes.remove("default");
    sim.expect(mins(20), Sim::all_running);
    sim.crash();
    sim.run_for(mins(20));
    assert_eq!(sim.cloud.running().count(), 6, "{}", sim.describe());

    let mut released = NodeClaim::clone(
        sim.cluster()
            .claims()
            .find(|claim| claim.deleted.is_some())
            .unwrap(),
    );
    released
        .annotations
        .remove(joiner_model::annotations::KEPT_UNTIL.key)
        .unwrap();
    sim.apply(Object::NodeClaim(released.into()));
    sim.run_for(mins(1));
    assert_eq!(sim.cloud.running().count(), 5);
    sim.expect(mins(60), |sim| sim.cloud.running().count() == 4);
    assert!((63..=76).contains(&sim.elapsed().as_mins()));
    sim.settle();
}

#[test]
fn a_node_that_never_initializes_is_diagnosed_before_it_goes() {
    let mut sim = cluster(&["c6a"], 1);
    sim.cloud.timing.settle = hours(100);
    sim.apply(
        pool("default")
            .families(&["c6a"])
            .startup_taint("example.com/agent"),
    );
    sim.apply(deployment("web", 1));
    sim.run_for(mins(1));
    let first = only_claim(&sim).name;
    sim.expect(mins(20), |sim| {
        sim.cluster().claim(&first).unwrap().deleted.is_some()
    });
    let conditions = &sim.cluster().claim(&first).unwrap().status.conditions;
    let said = conditions.get(ConditionType::JoinFailed).unwrap();
    assert_eq!(
        (said.status, &*said.reason, counts(&sim)),
        (Some(true), "R5", [0, 1])
    );
}

#[test]
fn want_of_capacity_is_recorded_and_backs_off_nothing() {
    let mut sim = cluster(&["c6a"], 1);
    sim.cloud.shortages.push(UnavailableOffering::default());
    sim.apply(deployment("web", 1));
    sim.run_for(mins(5));
    assert!(
        records(&sim).len() >= 3 && records(&sim).iter().all(|record| record.cause == "L1"),
        "{:?}",
        records(&sim)
    );
    assert!(sim.log.decided("backed_off").is_empty());
}

#[test]
fn a_flood_is_counted_exactly_and_pushes_out_no_other_cause() {
    let mut sim = broken(UNAUTHORIZED, 1);
    sim.configure(|settings| settings.join.backoff_after = 0);
    sim.faults.lost_api_replies = 0.2;
    sim.expect(mins(20), |sim| !records(sim).is_empty());
    sim.cloud
        .broken_classes
        .insert("default".into(), BAD_FLAG.into());
    sim.scale("web", 60);
    sim.run_for(mins(5));
    sim.cloud.broken_classes.clear();
    sim.settle();
    let records = records(&sim);
    assert_eq!(
        (
            records.len(),
            records.iter().filter(|record| record.cause == "A1").count()
        ),
        (40, 1)
    );
    assert_eq!(counts(&sim), [60, sim.cloud.launches() as u32 - 60]);
}

#[test]
fn a_crash_at_any_step_leaves_one_record() {
    let steps: [fn(&Action) -> bool; 4] = [
        |action| {
            matches!(
                action,
                Action::Cloud {
                    call: CloudCall::Gather { .. },
                    ..
                }
            )
        },
        |action| matches!(action, Action::Inquire { inquiry, .. } if format!("{inquiry:?}").contains("K2")),
        |action| matches!(action, Action::Decided(decision) if decision.reason.as_str() == "join_failed"),
        |action| {
            matches!(
                action,
                Action::Cloud {
                    call: CloudCall::Terminate { .. },
                    ..
                }
            )
        },
    ];
    for step in steps {
        let mut sim = broken(BAD_FLAG, 1);
        sim.crash_before(step);
        sim.run_for(mins(5));
        assert_eq!(
            (sim.log.crashes, counts(&sim), sim.cloud.launches()),
            (1, [0, 1], 2),
            "{}",
            sim.describe()
        );
    }
}

#[test]
fn no_failing_source_or_store_keeps_a_machine_running() {
    for error in [
        ApiError::Forbidden("no".into()),
        ApiError::Failed("down".into()),
    ] {
        let mut sim = broken(UNAUTHORIZED, 1);
        sim.join_records = Err(error);
        sim.run_for(mins(4));
        let denied = CloudReply::Failed(CloudError::new(ErrorKind::Denied, "AccessDenied", "no"));
        sim.intercept_cloud(move |_, call| {
            matches!(call, CloudCall::Gather { .. }).then(|| denied.clone())
        });
        sim.run_for(mins(12));
        assert_eq!((sim.cloud.launches(), sim.cloud.running().count()), (2, 1));
        assert!(
            sim.log.recorded("JoinFailed")[0]
                .message
                .starts_with("A1: "),
            "what an earlier look found stands"
        );
    }
}

#[test]
fn turning_boot_logs_on_replaces_no_node() {
    let mut sim = cluster(&["c6a"], 1);
    let mut class = node_class("default");
    sim.apply(deployment("web", 1));
    sim.settle();
    class
        .0
        .annotations
        .insert("joiner.sh/boot-logs".into(), "true".into());
    sim.apply(class);
    sim.settle();
    assert!(sim.cluster().class("default").unwrap().settings().boot_logs);
    assert_eq!(
        (
            sim.cloud.launches(),
            only_claim(&sim).status.conditions.get("Drifted")
        ),
        (1, None)
    );
}

#[test]
fn a_kept_machine_holds_up_no_disruption() {
    let mut sim = broken(BAD_FLAG, 1);
    sim.configure(|settings| (settings.join.keep, settings.join.keep_for) = (1, hours(5)));
    sim.apply(pool("default").families(&["c6a"]));
    sim.run_for(mins(1));
    sim.expect(mins(5), |sim| !records(sim).is_empty());
    sim.cloud.broken_classes.clear();
    sim.expect(mins(20), Sim::all_running);
    sim.scale("web", 0);
    sim.expect(mins(30), |sim| {
        sim.cluster().claims().count() == 1 && sim.cloud.running().count() == 1
    });
    assert!(
        only_claim(&sim)
            .annotations
            .contains_key(joiner_model::annotations::KEPT_UNTIL.key)
    );
}

#[test]
fn crashes_and_lost_replies_leak_no_kept_machine_and_lose_no_failure() {
    for seed in 0..6 {
        let mut sim = cluster(&["c6a"], seed);
        sim.cloud.broken_classes.insert(
            "default".into(),
            [BAD_FLAG, UNAUTHORIZED][seed as usize % 2].into(),
        );
        sim.configure(|settings| settings.join.keep = 2);
        sim.faults.crashes = 0.01;
        sim.faults.api_errors = 0.05;
        sim.faults.lost_api_replies = 0.05;
        sim.cloud.faults.errors = 0.05;
        sim.cloud.faults.lost_replies = 0.05;
        sim.delays.jitter = 2.0;
        sim.apply(deployment("web", 4).one_per(keys::HOSTNAME));
        sim.run_for(mins(40));
        sim.cloud.broken_classes.clear();
        sim.run_for(mins(20));
        (sim.faults, sim.cloud.faults) = Default::default();
        sim.settle();
        assert!(
            sim.all_running() && sim.cloud.running().count() == 4,
            "seed {seed}: {}",
            sim.describe()
        );
        assert_eq!(
            u64::from(counts(&sim)[1]),
            sim.cloud.launches() - 4,
            "seed {seed}: {}",
            sim.describe()
        );
    }
}
