//! NodeClaims that share a fleet, and instance types that do not work with their class.

use joiner_engine::Action;
use joiner_model::cloud::{CloudCall, MAX_CLASS_TAGS};
use joiner_model::{ApiCall, ObjectKey, UnavailableOffering};
use joiner_scenarios::*;

use crate::provisioning::cluster;

const CHEAPEST: &str = "c6a.large";

/// Returns a cluster whose pods need one node each.
fn burst(nodes: u32, seed: u64) -> Sim {
    let mut sim = cluster(&["c6a"], seed);
    sim.apply(deployment("web", nodes).one_per(keys::HOSTNAME));
    sim
}

/// Returns how many instances each launch has asked for.
fn fleet_sizes(sim: &Sim) -> Vec<usize> {
    let size = |(_, call): &(_, CloudCall)| match call {
        CloudCall::Launch(launch) => Some(launch.count()),
        _ => None,
    };
    sim.log.cloud_calls.iter().filter_map(size).collect()
}

#[track_caller]
fn assert_bought(sim: &mut Sim, instances: u64) {
    sim.settle();
    assert!(
        sim.all_running() && sim.leaked_instances().is_empty() && sim.cloud.launches() == instances,
        "{} launches: {}",
        sim.cloud.launches(),
        sim.describe()
    );
}

#[test]
fn only_a_burst_shares_fleets_and_every_instance_ends_up_with_its_claims_tag() {
    for (nodes, is_shared) in [(5, false), (24, true)] {
        let mut sim = burst(nodes, 1);
        assert_bought(&mut sim, nodes.into());
        let fleets = fleet_sizes(&sim).len();
        assert!(
            if is_shared { fleets <= 3 } else { fleets == 5 },
            "{fleets}"
        );
        for machine in sim.cloud.running() {
            let claim = sim
                .cluster()
                .claim(machine.instance.claim().unwrap())
                .unwrap();
            assert_eq!(
                claim.status.provider_id,
                Some(machine.instance.provider_id())
            );
        }
    }
}

#[test]
fn a_class_with_no_room_for_the_tokens_tag_shares_no_fleet() {
    let mut sim = burst(8, 1);
    let tags = (0..MAX_CLASS_TAGS).map(|index| (format!("tag-{index}"), String::new()));
    sim.apply(node_class("default").with(|spec| spec.tags = tags.collect()));
    assert_bought(&mut sim, 8);
    assert_eq!(fleet_sizes(&sim), [1; 8]);
}

#[test]
fn a_crash_at_any_point_of_a_shared_launch_buys_each_instance_once() {
    for calls in 0..50 {
        let mut sim = burst(9, calls);
        sim.cloud.faults.visibility_delay = secs(50);
        sim.cloud.faults.short_fleets = if calls % 2 == 0 { 0.0 } else { 0.3 };
        sim.delays.jitter = 20.0;
        sim.delays.restart = secs(0);
        let mut seen = 0;
        sim.crash_before(move |action| {
            seen += match action {
                Action::Api {
                    call: ApiCall::CreateClaim(_),
                    ..
                } => 1,
                Action::Api { .. } | Action::Cloud { .. } => u64::from(seen > 0),
                _ => 0,
            };
            seen > calls
        });
        assert_bought(&mut sim, 9);
        assert_eq!(sim.log.crashes, 1);
    }
}

#[test]
fn throttles_short_fleets_lost_replies_and_crashes_buy_each_instance_once() {
    for seed in 0..15 {
        let mut sim = burst(20, seed);
        sim.cloud.faults.visibility_delay = secs(30);
        sim.cloud.faults.throttled_fleets = 0.2;
        sim.cloud.faults.short_fleets = 0.1;
        sim.cloud.faults.lost_replies = 0.3;
        sim.faults.lost_api_replies = 0.1;
        sim.faults.crashes = 0.01;
        sim.delays.jitter = 5.0;
        sim.run_for(mins(3));
        sim.cloud.faults = Default::default();
        sim.faults = Default::default();
        assert_bought(&mut sim, 20);
    }
}

#[test]
fn a_claim_that_is_deleted_before_its_fleet_is_sent_is_not_bought_for() {
    let mut sim = burst(9, 1);
    sim.expect(mins(1), |sim| sim.cluster().claims().count() == 9);
    sim.cloud.faults.errors = 1.0;
    sim.run_for(secs(5));
    let name = sim.cluster().claims().next().unwrap().name.clone();
    sim.delete(&ObjectKey::claim(&name));
    sim.run_for(secs(5));
    sim.cloud.faults.errors = 0.0;
    assert_bought(&mut sim, 9);
}

#[test]
fn a_claim_that_is_deleted_after_a_lost_reply_terminates_only_its_own_instance() {
    let mut sim = burst(9, 1);
    sim.expect(mins(1), |sim| sim.cluster().claims().count() == 9);
    sim.cloud.faults.lost_replies = 1.0;
    sim.expect(mins(1), |sim| sim.cloud.launches() == 9);
    let name = sim.cluster().claims().next().unwrap().name.clone();
    sim.delete(&ObjectKey::claim(&name));
    sim.run_for(secs(1));
    sim.cloud.faults.lost_replies = 0.0;
    assert_bought(&mut sim, 10);
    assert!(sim.log.decided("garbage_collected").is_empty());
}

#[test]
fn a_type_that_never_joins_gives_way_to_another_without_pausing_its_class() {
    for pods in [1, 8] {
        let mut sim = burst(pods, 1);
        sim.cloud.unbootable_types.insert(CHEAPEST.into());
        sim.expect(mins(45), Sim::all_running);
        assert!(
            sim.log.decided("backed_off").is_empty(),
            "{}",
            sim.describe()
        );
        assert_eq!(sim.log.recorded("InstanceTypeUnusable").len(), 1);
    }
}

#[test]
fn a_class_of_which_no_type_joins_is_still_backed_off() {
    let mut sim = burst(4, 1);
    sim.cloud.faults.boot_failures = 1.0;
    sim.expect(mins(45), |sim| !sim.log.decided("backed_off").is_empty());
}

#[test]
fn a_refused_type_is_left_out_only_for_its_class_and_until_that_is_edited() {
    let mut sim = burst(8, 1);
    sim.cloud.refused_types.insert(CHEAPEST.into());
    sim.expect(mins(2), Sim::all_running);
    let marks = |sim: &Sim| -> Vec<UnavailableOffering> {
        let index = sim.engine().unwrap().index();
        index.unavailable_offerings().keys().cloned().collect()
    };
    sim.run_for(mins(20));
    let [mark] = &marks(&sim)[..] else {
        panic!("{:?}", marks(&sim))
    };
    assert_eq!(mark.as_unusable_type(), Some(("default", CHEAPEST)));
    assert!(sim.log.decided("backed_off").is_empty());
    sim.cloud.refused_types.clear();
    sim.apply(node_class("default").with(|spec| spec.detailed_monitoring = Some(true)));
    sim.expect(secs(5), |sim| marks(sim).is_empty());
}
