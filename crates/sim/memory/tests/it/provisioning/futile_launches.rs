//! Nodes that differ from their plan, and what keeps them from being bought again and again.

use joiner_engine::Index;
use joiner_model::annotations::{FUTILE_LAUNCHES, LAUNCHED_FOR};
use joiner_model::{
    ApiCall, ApiError, Condition, ConditionType, Effect, IntOrPercent, Kind, Object, ObjectKey,
    SignedDuration, Taint,
};
use joiner_scenarios::*;
use joiner_sim_memory::SurpriseTaint;

use super::cluster;

const AGENT: &str = "example.com/agent-not-ready";
const UNINITIALIZED: &str = "node.cloudprovider.kubernetes.io/uninitialized";

fn taint(key: &str, length: Option<SignedDuration>) -> Option<SurpriseTaint> {
    Some(SurpriseTaint {
        taint: Taint::new(key, Effect::NoSchedule),
        delay: secs(0),
        length,
    })
}

fn pool_condition(sim: &Sim, kind: ConditionType) -> Condition {
    let pool = sim.cluster().pool("default").unwrap();
    let found = pool.status.conditions.get(kind).cloned();
    found.unwrap_or_else(|| panic!("no {kind}: {}", sim.describe()))
}

#[track_caller]
fn assert_said(sim: &Sim, reason: &str, part: &str) {
    let events = sim.log.recorded(reason);
    assert!(
        events.iter().any(|event| event.message.contains(part)),
        "no {part:?} in {events:#?}: {}",
        sim.describe()
    );
}

/// Checks the launches so far, of which there must be enough to show that Joiner keeps trying.
#[track_caller]
fn assert_three_an_hour(sim: &Sim, at_least: usize) {
    let mut times: Vec<_> = (sim.log.api_calls.iter())
        .filter(|(_, call)| matches!(call, ApiCall::CreateClaim(_)))
        .map(|(time, _)| *time)
        .collect();
    times.sort_unstable();
    let is_paced = times
        .windows(4)
        .all(|it| it[3].duration_since(it[0]) >= hours(1));
    assert!(
        is_paced && times.len() >= at_least && sim.log.violations.is_empty(),
        "{times:?}: {}",
        sim.describe()
    );
}

#[test]
fn an_undeclared_taint_that_passes_is_waited_for() {
    for (bind_pods, length) in [(true, secs(40)), (true, mins(12)), (false, mins(3))] {
        let mut sim = cluster(&["c6a"], 1);
        sim.configure(|settings| settings.bind_pods = bind_pods);
        sim.surprises.taint = taint(AGENT, Some(length));
        sim.apply(deployment("web", 3).cpu("1").one_per(keys::HOSTNAME));
        sim.apply(deployment("tolerant", 1).tolerate(AGENT));
        sim.run_for(secs(70));
        sim.crash();
        sim.settle();
        assert!(
            sim.all_running() && sim.cloud.launches() == 3,
            "{}",
            sim.describe()
        );
        assert_said(&sim, "UndeclaredTaint", AGENT);
        assert!(sim.log.recorded("FutileLaunch").is_empty());
        for claim in sim.cluster().claims() {
            assert!(!LAUNCHED_FOR.is_present(&claim.annotations));
            assert_eq!(
                claim.status.conditions.get(ConditionType::PodsAccepted),
                None
            );
        }
    }
}

/// Each node is given up long before its taint has been waited out, so no launch is judged in time.
#[test]
fn launches_that_are_still_on_trial_count_toward_the_limit() {
    let mut sim = cluster(&["c6a"], 1);
    sim.surprises.taint = taint(AGENT, None);
    sim.apply(deployment("web", 2).cpu("500m"));
    for _ in 0..20 {
        sim.run_for(mins(2));
        for node in sim.node_names() {
            sim.silence(&node);
        }
    }
    assert_three_an_hour(&sim, 3);
    assert_said(&sim, "FailedScheduling", "three launches for each pod");
}

#[test]
fn pods_keep_their_room_while_a_taint_is_waited_out() {
    let mut sim = cluster(&["c6a"], 1);
    sim.surprises.taint = taint(AGENT, Some(mins(5)));
    sim.apply(deployment("web", 2).cpu("500m"));
    sim.settle();
    assert!(sim.all_running(), "{}", sim.describe());
    assert_eq!(sim.log.jobs["provisioning"], 1, "{}", sim.story());
}

#[test]
fn a_taint_that_the_pods_tolerate_is_no_trouble() {
    let mut sim = cluster(&["c6a"], 1);
    sim.surprises.taint = taint(AGENT, None);
    sim.apply(deployment("web", 1).tolerate(AGENT));
    sim.settle();
    assert!(
        sim.all_running() && sim.log.warnings.is_empty(),
        "{}",
        sim.describe()
    );
}

#[test]
fn a_taint_that_lasts_is_learned_and_keeps_only_intolerant_pods_away() {
    let mut sim = cluster(&["c6a"], 1);
    sim.surprises.taint = taint(AGENT, None);
    sim.apply(deployment("web", 1));
    sim.run_for(mins(35));
    sim.crash();
    sim.apply(deployment("api", 1));
    sim.run_for(mins(15));
    assert_eq!(
        (sim.cloud.launches(), sim.cloud.running().count()),
        (2, 0),
        "{}",
        sim.describe()
    );
    let condition = pool_condition(&sim, ConditionType::LaunchesEffective);
    assert_eq!(
        (condition.status, &*condition.reason),
        (Some(false), "UndeclaredTaint")
    );
    assert_said(&sim, "FutileLaunch", AGENT);
    assert_said(&sim, "FailedScheduling", AGENT);

    sim.apply(deployment("tolerant", 1).tolerate(AGENT));
    sim.expect(mins(2), |sim| {
        sim.pods_of("tolerant").iter().any(|pod| pod.ready)
    });
    sim.surprises.taint = None;
    sim.settle();
    assert!(sim.all_running(), "{}", sim.describe());
    let condition = pool_condition(&sim, ConditionType::LaunchesEffective);
    let pool = sim.cluster().pool("default").unwrap();
    assert!(condition.status == Some(true) && !FUTILE_LAUNCHES.is_present(&pool.annotations));
    assert!(sim.log.decided("drifted").is_empty());
}

#[test]
fn one_tainted_node_teaches_nothing_about_its_pool() {
    let mut sim = cluster(&["c6a"], 1);
    sim.surprises.taint = taint(AGENT, None);
    sim.apply(deployment("web", 1));
    sim.run_for(mins(2));
    sim.surprises.taint = None;
    sim.expect(mins(16), Sim::all_running);
    sim.run_for(mins(12));
    assert_eq!((sim.cloud.launches(), sim.cloud.running().count()), (2, 1));
    let condition = pool_condition(&sim, ConditionType::LaunchesEffective);
    assert_eq!(
        condition.status,
        Some(true),
        "the second launch clears the first"
    );
}

/// A way to make every launch futile for a pod that selects its team, and the words that name it.
type Cause = (fn(&mut Sim), &'static str);

const CAUSES: [Cause; 5] = [
    (
        |sim| sim.surprises.lost_label = Some("team".into()),
        "label team is missing",
    ),
    (
        |sim| sim.surprises.taint = taint(UNINITIALIZED, None),
        "did not initialize",
    ),
    (|sim| sim.cloud.faults.boot_failures = 1.0, "did not join"),
    (|sim| sim.surprises.taint = taint(AGENT, None), AGENT),
    (
        |sim| {
            sim.surprises.taint = Some(SurpriseTaint {
                taint: Taint::new(AGENT, Effect::NoExecute),
                delay: mins(2),
                length: None,
            })
        },
        AGENT,
    ),
];

fn picky() -> Sim {
    let mut sim = cluster(&["c6a"], 1);
    sim.configure(|settings| {
        settings.join.timeout = mins(3);
        settings.join.backoff_after = 0;
    });
    sim.apply(pool("default").never_consolidate().label("team", "web"));
    sim
}

#[test]
fn whatever_the_cause_a_pod_costs_three_launches_an_hour_through_restarts_and_recreation() {
    for (spoil, words) in CAUSES {
        let mut sim = picky();
        spoil(&mut sim);
        sim.apply(deployment("web", 1).select("team", "web"));
        for round in 0..18 {
            sim.run_for(mins(7));
            match round % 3 {
                0 => sim.crash(),
                1 => sim.roll_out("web", |spec| {
                    spec.labels.insert("run".into(), round.to_string());
                }),
                _ => {}
            }
            // Only one pod exists at a time, so every launch is for the same one.
            sim.scale("web", 0);
            sim.run_for(secs(1));
            sim.scale("web", 1);
        }
        assert_three_an_hour(&sim, 4);
        assert_said(&sim, "FutileLaunch", words);
        assert!(
            sim.cloud.running().count() <= 3,
            "{words}: {}",
            sim.describe()
        );
    }
}

#[test]
fn a_held_pod_says_why_holds_up_no_other_and_goes_on_after_an_edit() {
    let mut sim = picky();
    sim.surprises.lost_label = Some("team".into());
    sim.apply(deployment("web", 1).select("team", "web"));
    sim.run_for(mins(20));
    assert_eq!(sim.cloud.launches(), 3, "{}", sim.describe());
    assert_said(
        &sim,
        "FailedScheduling",
        "3 launches for it in the last hour did not help",
    );
    let dump = sim.cluster().objects().cloned();
    let index = Index::of(sim.cloud.catalog.clone(), sim.config.settings.clone(), dump);
    let held = index.hold_back(&mut index.snapshot().pending);
    assert!(held[0].reason.contains("label team is missing"), "{held:?}");
    sim.apply(deployment("api", 1));
    sim.expect(mins(2), |sim| {
        sim.pods_of("api").iter().any(|pod| pod.ready)
    });
    sim.surprises.lost_label = None;
    sim.apply(node_class("default").with(|spec| spec.user_data = Some("true".into())));
    sim.expect(mins(3), Sim::all_running);
}

#[test]
fn a_launch_that_fails_a_pod_counts_for_its_follower_too() {
    let mut sim = picky();
    sim.surprises.lost_label = Some("team".into());
    sim.apply(deployment("cache", 1).select("team", "web"));
    sim.apply(deployment("web", 1).near("cache", keys::HOSTNAME));
    sim.expect(mins(5), |sim| !sim.log.recorded("FutileLaunch").is_empty());
    let index = sim.engine().unwrap().index();
    let told = index.futile_launches_of(sim.pods_of("web")[0]);
    assert!(
        told.is_some_and(|text| text.contains("label team is missing")),
        "{}",
        sim.story()
    );
}

#[test]
fn the_last_launch_of_the_hour_is_from_another_pool() {
    for (spoil, words) in &CAUSES[..2] {
        let mut sim = picky();
        spoil(&mut sim);
        sim.surprises.pool = Some("default".into());
        let first = pool("default").never_consolidate().label("team", "web");
        sim.apply(first.with(|pool| pool.weight = 10));
        sim.apply(pool("spare").never_consolidate().label("team", "web"));
        sim.apply(deployment("web", 1).select("team", "web"));
        sim.expect(mins(15), Sim::all_running);
        assert_eq!(sim.cloud.launches(), 3, "{words}: {}", sim.describe());
    }
}

#[test]
fn replacements_that_cannot_take_the_pods_evict_nothing_and_are_paced() {
    for (spoil, words) in &CAUSES[..4] {
        let mut sim = picky();
        let node = sim.add_node("default", "c6a.large", ZONES[0]);
        sim.place(deployment("web", 1).select("team", "web"), &[&node]);
        sim.run_for(mins(1));
        spoil(&mut sim);
        sim.apply(node_class("default").with(|spec| spec.user_data = Some("true".into())));
        for _ in 0..5 {
            sim.run_for(mins(25));
            sim.crash();
        }
        assert_three_an_hour(&sim, 3);
        assert_said(&sim, "DisruptionBlocked", words);
        assert!(
            sim.log.evictions == 0 && sim.cloud.running().count() <= 2,
            "{words}: {}",
            sim.describe()
        );
    }
}

#[test]
fn a_daemon_set_on_a_late_label_is_learned_and_remembered() {
    for (delay, priority) in [(secs(0), 0), (mins(2), 0), (mins(2), 1000), (mins(20), 0)] {
        let mut sim = Sim::selling(&["c6a"], 1);
        sim.apply(pool("default"));
        sim.surprises.late_label = Some(("example.com/scanned".into(), delay));
        let scanner = daemon_set("scanner").select("example.com/scanned", "true");
        sim.apply(scanner.cpu("1500m").priority(priority));
        sim.apply(deployment("web", 1).cpu("1"));
        sim.run_for(mins(30));
        sim.crash();
        sim.settle();
        assert!(
            sim.all_running() && sim.cloud.launches() == 2,
            "{}",
            sim.describe()
        );
        assert_said(&sim, "UnplannedDaemonSet", "default/scanner");

        sim.scale("web", 0);
        sim.settle();
        sim.crash();
        sim.scale("web", 1);
        sim.run_for(hours(26));
        assert_eq!(
            (sim.instance_types(), sim.cloud.launches()),
            (vec!["c6a.xlarge"], 3),
            "{}",
            sim.describe()
        );
    }
}

#[test]
fn a_daemon_set_that_admission_enlarges_is_learned() {
    let mut sim = cluster(&["c6a"], 1);
    sim.surprises.daemon_sidecar_cpu = 1000;
    sim.apply(daemon_set("mesh"));
    sim.apply(deployment("web", 1).cpu("1500m"));
    sim.settle();
    assert!(
        sim.all_running() && sim.cloud.launches() == 2,
        "{}",
        sim.describe()
    );
    assert_said(&sim, "FutileLaunch", "DaemonSet default/mesh");
}

#[test]
fn a_node_that_is_too_small_says_so_and_is_removed() {
    let mut sim = cluster(&["c6a"], 1);
    sim.surprises.reserved_cpu = 500;
    sim.apply(deployment("web", 1).cpu("1800m"));
    sim.settle();
    assert_eq!(
        (sim.instance_types(), sim.cloud.launches()),
        (vec!["c6a.xlarge"], 2)
    );
    assert_said(&sim, "FutileLaunch", "1430m of cpu");
}

#[test]
fn pods_keep_their_nodes_through_a_restart_while_a_taint_is_waited_out() {
    let mut sim = cluster(&["c6a"], 1);
    sim.surprises.taint = taint(AGENT, Some(mins(10)));
    sim.apply(
        deployment("web", 5)
            .cpu("1500m")
            .one_per(joiner_model::keys::HOSTNAME),
    );
    sim.run_for(mins(4));
    let nominations = sim.log.recorded("Nominated").len();
    sim.crash();
    sim.run_for(mins(3));
    assert_eq!(sim.log.recorded("Nominated").len(), nominations);
    sim.expect(mins(10), Sim::all_running);
    assert_eq!(sim.cloud.launches(), 5);
}

#[test]
fn the_size_of_a_deleted_node_outlasts_a_restart() {
    let mut sim = cluster(&["c6a"], 1);
    sim.surprises.reserved_cpu = 500;
    sim.apply(deployment("web", 1).cpu("1800m"));
    sim.settle();
    sim.crash();
    sim.settle();
    sim.scale("web", 2);
    sim.settle();
    assert_eq!(
        (sim.instance_types(), sim.cloud.launches()),
        (vec!["c6a.xlarge"; 2], 3),
        "{}",
        sim.describe()
    );
}

#[test]
fn launches_for_pods_that_have_gone_are_not_futile() {
    let mut sim = Sim::selling(&["c6a"], 1);
    sim.apply(pool("default"));
    sim.apply(deployment("web", 0));
    for _ in 0..5 {
        sim.scale("web", 1);
        sim.run_for(secs(10));
        sim.scale("web", 0);
        sim.expect(mins(10), |sim| sim.cluster().claims().count() == 0);
    }
    assert!(sim.cloud.launches() == 5 && sim.log.recorded("FutileLaunch").is_empty());
}

#[test]
fn a_node_that_never_initializes_is_diagnosed_and_replaced() {
    let mut sim = cluster(&["c6a"], 1);
    sim.surprises.taint = taint(UNINITIALIZED, None);
    sim.apply(deployment("web", 1));
    sim.run_for(mins(14));
    sim.surprises.taint = None;
    assert_eq!(sim.cloud.launches(), 1);
    sim.expect(mins(3), Sim::all_running);
    sim.settle();
    assert_eq!((sim.cloud.launches(), sim.cloud.running().count()), (2, 1));
    assert_said(&sim, "InitializationTimeout", UNINITIALIZED);
    assert_eq!(sim.log.recorded("JoinFailed").len(), 1);
}

#[test]
fn a_node_that_never_initializes_stays_for_the_pods_that_run_on_it() {
    let mut sim = cluster(&["c6a"], 1);
    sim.surprises.taint = taint(UNINITIALIZED, None);
    sim.apply(deployment("web", 1));
    sim.apply(deployment("tolerant", 1).tolerate_all());
    sim.run_for(mins(14));
    sim.surprises.taint = None;
    sim.settle();
    assert!(sim.all_running(), "{}", sim.describe());
    assert_eq!((sim.cloud.running().count(), sim.log.evictions), (2, 0));
    sim.scale("tolerant", 0);
    sim.expect(mins(3), |sim| sim.cloud.running().count() == 1);
}

#[test]
fn a_pool_whose_claims_are_refused_says_so_and_gives_way() {
    let mut sim = cluster(&["c6a"], 1);
    sim.apply(
        pool("default")
            .never_consolidate()
            .with(|pool| pool.weight = 10),
    );
    let until = sim.now() + mins(10);
    sim.intercept_api(move |now, call| {
        matches!(call, ApiCall::CreateClaim(claim) if claim.pool() == Some("default") && now < until)
            .then(|| Err(ApiError::Forbidden("the policy wants a cost centre".into())))
    });
    sim.apply(deployment("web", 1));
    sim.run_for(mins(3));
    let ready = pool_condition(&sim, ConditionType::Ready);
    assert!(
        ready.status == Some(false) && ready.message.contains("cost centre"),
        "{ready:?}"
    );
    assert_said(&sim, "NodeClaimRefused", "cost centre");
    assert_said(&sim, "FailedScheduling", "cost centre");
    sim.apply(pool("spare").never_consolidate());
    sim.expect(mins(2), Sim::all_running);

    sim.run_for(mins(10));
    sim.apply(deployment("api", 1).select(keys::NODE_POOL, "default"));
    sim.run_for(mins(2));
    assert!(sim.all_running());
    assert_eq!(
        pool_condition(&sim, ConditionType::Ready).status,
        Some(true)
    );
}

#[test]
fn the_replacement_of_a_move_that_is_not_made_is_removed() {
    for crash in [false, true] {
        let mut sim = cluster(&["c6a"], 1);
        let node = sim.add_node("default", "c6a.large", ZONES[0]);
        sim.place(deployment("web", 1), &[&node]);
        sim.run_for(mins(1));
        sim.apply(pool("default").never_consolidate().label("edited", "yes"));
        sim.expect(mins(5), |sim| sim.cloud.launches() == 1);
        sim.apply(pdb("web").min_available(1));
        if crash {
            sim.crash();
        }
        sim.settle();
        assert_eq!(
            (sim.node_names(), sim.cloud.launches(), sim.log.evictions),
            (vec![node], 1, 0),
            "{}",
            sim.describe()
        );
    }
}

#[test]
fn the_audit_notices_a_controller_that_forgets_its_futile_launches() {
    let mut sim = picky();
    sim.apply(
        pool("default")
            .budget(IntOrPercent::Count(0))
            .label("team", "web"),
    );
    sim.surprises.lost_label = Some("team".into());
    sim.apply(deployment("web", 1).select("team", "web"));
    sim.intercept_api(|_, call| match call {
        ApiCall::Patch {
            key: ObjectKey {
                kind: Kind::NodePool,
                ..
            },
            ..
        } => Some(Ok(Vec::<Object>::new())),
        _ => None,
    });
    for _ in 0..4 {
        sim.run_for(mins(4));
        sim.crash();
    }
    let violations = &sim.log.violations;
    assert!(
        violations
            .iter()
            .any(|(_, text)| text.contains("futile launches")),
        "{}",
        sim.describe()
    );
}
