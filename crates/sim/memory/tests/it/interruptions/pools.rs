//! Interruptions of nodes that have a NodeClaim.

use joiner_model::interruption::RebalancePolicy;
use joiner_model::{CapacityReservation, CapacityType, IntOrPercent, SelectorTerm};

use super::*;

fn market_of(sim: &Sim, node: &str) -> (String, String) {
    let labels = &sim.cluster().node(node).unwrap().labels;
    (
        labels[keys::INSTANCE_TYPE].clone(),
        labels[keys::ZONE].clone(),
    )
}

/// Returns how long the spot offering stays marked as unavailable.
fn unavailable_for(sim: &Sim, (instance_type, zone): &(String, String)) -> Option<SignedDuration> {
    let mut unavailable_offerings = sim.engine().unwrap().index().unavailable_offerings().iter();
    let found = unavailable_offerings.find(|(unavailable, _)| {
        unavailable.instance_type.as_ref() == Some(instance_type)
            && unavailable.zone.as_ref() == Some(zone)
    });
    found.map(|(_, until)| until.duration_since(sim.now()))
}

#[test]
fn a_spot_warning_cordons_and_replaces_at_once_and_elsewhere() {
    let mut sim = with_queue(1, |_| {});
    let node = one_node(&mut sim, pool("default").spot());
    let market = market_of(&sim, &node);
    let warned = sim.now();
    sim.announce(&node, SPOT);
    sim.expect(secs(1), |sim| {
        is_cordoned(sim, &node) && sim.cluster().claims().count() == 2
    });
    sim.run_for(secs(1));
    assert_eq!(
        deadline_of(&sim, &node).map(|deadline| deadline.as_second() - warned.as_second()),
        Some(120)
    );
    assert!(
        unavailable_for(&sim, &market).is_some_and(|left| (secs(175)..=secs(180)).contains(&left))
    );
    sim.settle();
    assert_moved_off(&sim, &node);
    assert_ne!(market_of(&sim, &sim.node_names()[0]), market);
    assert_eq!(
        (
            sim.log.decided("spot_interrupted").len(),
            sim.log.recorded("SpotInterrupted").len()
        ),
        (1, 2)
    );
    assert_eq!(sim.log.recorded("TerminatingOnInterruption").len(), 2);
}

/// Creates a spot node that gets its warning while the plan for other pods takes ten minutes.
fn warned_during_a_long_job() -> (Sim, String) {
    let mut sim = with_queue(1, |_| {});
    let node = one_node(&mut sim, pool("default").spot());
    let usual = std::mem::replace(&mut sim.delays.job, mins(10));
    sim.apply(deployment("batch", 3).cpu("1500m"));
    sim.run_for(secs(30));
    sim.delays.job = usual;
    sim.announce(&node, SPOT);
    (sim, node)
}

#[test]
fn a_warning_waits_for_no_planning_job() {
    let (mut sim, node) = warned_during_a_long_job();
    sim.expect(secs(1), |sim| {
        is_cordoned(sim, &node) && sim.cluster().claims().count() == 2
    });
    assert_eq!(
        sim.pods_of("batch")
            .iter()
            .filter(|pod| pod.node_name.is_none())
            .count(),
        3
    );
}

#[test]
fn a_successor_without_room_waits_for_no_planning_job() {
    let (mut sim, _) = warned_during_a_long_job();
    sim.run_for(secs(5));
    let claims = sim.cluster().claims().count();
    sim.scale("web", 12);
    sim.expect(secs(2), |sim| sim.cluster().claims().count() > claims);
}

#[test]
fn a_budget_holds_pods_only_until_they_need_their_grace_period() {
    let mut sim = with_queue(1, |_| {});
    let node = one_node(&mut sim, pool("default").spot());
    sim.apply(pdb("web").max_unavailable(0));
    sim.run_for(secs(10));
    sim.announce(&node, SPOT);
    sim.run_for(secs(85));
    assert_eq!(pods_on(&sim, &node), 2);
    sim.expect(secs(10), |sim| pods_on(sim, &node) == 0);
    sim.settle();
    assert_moved_off(&sim, &node);
}

#[test]
fn no_budget_holds_the_pods_of_a_machine_that_is_off() {
    for kind in [
        NoticeKind::Stopped,
        NoticeKind::Terminated,
        NoticeKind::Spot { hibernate: true },
    ] {
        let mut sim = with_queue(1, |_| {});
        let node = one_node(&mut sim, pool("default").spot());
        sim.apply(pdb("web").max_unavailable(0));
        sim.run_for(secs(10));
        sim.announce(&node, kind);
        sim.expect(secs(5), |sim| pods_on(sim, &node) == 0);
    }
}

#[test]
fn a_warning_for_a_machine_that_has_not_joined_yet_replaces_it() {
    let mut sim = with_queue(1, |_| {});
    sim.apply(pool("default").spot());
    sim.apply(deployment("web", 2).cpu("800m"));
    sim.expect(mins(1), |sim| sim.cloud.launches() == 1);
    let instance = sim.cloud.machines().next().unwrap().instance.id.clone();
    sim.announce_instance(&instance, SPOT);
    sim.expect(secs(15), |sim| sim.cloud.launches() == 2);
    sim.settle();
    assert!(sim.all_running());
}

#[test]
fn a_market_that_reclaims_again_is_avoided_for_longer_unless_pods_have_no_other() {
    let mut sim = with_queue(1, |_| {});
    sim.apply(
        pool("default")
            .spot()
            .types(&["c6a.large"])
            .require(keys::ZONE, &[ZONES[0]])
            .never_consolidate(),
    );
    sim.apply(deployment("web", 4).cpu("800m"));
    for minutes in [3, 9, 27] {
        sim.expect(mins(7), |sim| {
            sim.all_running() && sim.node_names().len() == 2 && sim.pods_of("web").len() == 4
        });
        sim.run_for(mins(1));
        let market = market_of(&sim, &sim.node_names()[0]);
        // Two warnings of one wave count once.
        sim.node_names()
            .iter()
            .for_each(|node| sim.announce(node, SPOT));
        sim.run_for(secs(10));
        let left = unavailable_for(&sim, &market).unwrap();
        assert!(
            (mins(minutes) - secs(11)..mins(minutes)).contains(&left),
            "{left:#}"
        );
        sim.run_for(secs(160));
        assert_eq!(sim.waiting_pods().len(), 4, "{}", sim.describe());
    }
}

#[test]
fn a_rebalance_recommendation_follows_the_pools_policy() {
    let policies = [
        None,
        Some(RebalancePolicy::Cordon),
        Some(RebalancePolicy::Replace),
    ];
    for (policy, expected) in policies
        .into_iter()
        .zip([(2, false), (2, true), (0, false)])
    {
        let mut sim = with_queue(1, |_| {});
        let node = one_node(
            &mut sim,
            pool("default")
                .spot()
                .with(|pool| pool.settings.on_rebalance = policy),
        );
        let market = market_of(&sim, &node);
        sim.announce(&node, NoticeKind::Rebalance);
        sim.run_for(secs(20));
        assert!(unavailable_for(&sim, &market).is_some());
        assert_eq!(
            (
                pods_on(&sim, &node),
                sim.log.recorded("SpotRebalanceRecommendation").len()
            ),
            (2, 2)
        );
        sim.settle();
        assert_eq!(
            (pods_on(&sim, &node), is_cordoned(&sim, &node)),
            expected,
            "{policy:?} {}",
            sim.describe()
        );
    }
}

#[test]
fn a_cordon_lifts_with_the_policy_that_set_it() {
    let mut sim = with_queue(1, |_| {});
    let cordoning = pool("default")
        .spot()
        .with(|pool| pool.settings.on_rebalance = Some(RebalancePolicy::Cordon));
    let node = one_node(&mut sim, cordoning);
    sim.announce(&node, NoticeKind::Rebalance);
    sim.expect(secs(5), |sim| is_cordoned(sim, &node));
    sim.apply(
        pool("default")
            .spot()
            .types(&["c6a.large", "c5a.large"])
            .never_consolidate(),
    );
    sim.expect(secs(5), |sim| !is_cordoned(sim, &node));
}

#[test]
fn maintenance_replaces_first() {
    let mut sim = with_queue(1, |_| {});
    let node = one_node(&mut sim, pool("default"));
    sim.announce(
        &node,
        maintenance(&sim, MaintenanceCode::InstanceStop, hours(200)),
    );
    sim.expect(mins(10), |sim| pods_on(sim, &node) < 2);
    assert_eq!(
        (sim.node_names().len(), deadline_of(&sim, &node)),
        (2, None),
        "{}",
        sim.describe()
    );
    sim.settle();
    assert_moved_off(&sim, &node);
}

#[test]
fn a_budget_holds_maintenance_back_until_it_is_near_even_with_no_queue() {
    let mut sim = Sim::selling(&["c6a"], 1);
    let node = one_node(&mut sim, pool("default").budget(IntOrPercent::Count(0)));
    let notice = maintenance(&sim, MaintenanceCode::SystemReboot, hours(3));
    sim.announce(&node, notice.clone());
    sim.run_for(hours(1));
    sim.crash();
    sim.run_for(mins(59));
    assert_eq!((pods_on(&sim, &node), sim.cloud.launches()), (2, 1));
    sim.expect(mins(2), |sim| pods_on(sim, &node) < 2);
    let code = MaintenanceCode::SystemReboot;
    assert_eq!(
        deadline_of(&sim, &node).map(|start| NoticeKind::Maintenance { code, start }),
        Some(notice)
    );
}

#[test]
fn maintenance_has_a_policy_for_each_code() {
    let mut sim = with_queue(1, |settings| {
        settings.on_maintenance = "drain".parse().unwrap()
    });
    let lenient = pool("default")
        .with(|pool| pool.settings.on_maintenance = "instance-reboot=ignore".parse().unwrap());
    let node = one_node(&mut sim, lenient.budget(IntOrPercent::Count(0)));
    sim.announce(
        &node,
        maintenance(&sim, MaintenanceCode::InstanceReboot, mins(10)),
    );
    sim.run_for(mins(30));
    assert_eq!((pods_on(&sim, &node), is_cordoned(&sim, &node)), (2, false));
    sim.announce(
        &node,
        maintenance(&sim, MaintenanceCode::InstanceRetirement, hours(200)),
    );
    sim.expect(secs(10), |sim| pods_on(sim, &node) < 2);
}

#[test]
fn maintenance_that_is_called_off_stays_so_in_either_order() {
    for ages in [[2, 1], [1, 2]] {
        let mut sim = with_queue(1, |_| {});
        let node = one_node(&mut sim, pool("default").budget(IntOrPercent::Count(0)));
        let instance = instance_of(&sim, &node);
        let open = maintenance(&sim, MaintenanceCode::InstanceStop, hours(2));
        for age in ages {
            send(
                &mut sim,
                &instance,
                mins(age),
                if age == 2 {
                    open.clone()
                } else {
                    NoticeKind::MaintenanceClosed
                },
            );
            sim.run_for(secs(5));
        }
        sim.run_for(hours(3));
        assert_eq!((pods_on(&sim, &node), queued(&sim)), (2, 0));
    }
}

#[test]
fn a_status_check_that_fails_for_two_minutes_ends_the_node() {
    let mut sim = Sim::selling(&["c6a"], 1);
    let node = one_node(&mut sim, pool("default").budget(IntOrPercent::Count(0)));
    sim.apply(pdb("web").max_unavailable(0));
    sim.announce(&node, NoticeKind::Impaired { system: false });
    sim.run_for(secs(119));
    assert_eq!(pods_on(&sim, &node), 2);
    sim.expect(secs(70), |sim| pods_on(sim, &node) == 0);
    sim.settle();
    assert_moved_off(&sim, &node);
    assert_eq!(
        sim.log.counters["karpenter_interruption_instance_status_unhealthy_total"],
        1
    );
}

#[test]
fn a_shifted_zone_gets_no_new_node_and_loses_none() {
    let mut sim = with_queue(1, |settings| settings.zonal_shift = true);
    let node = one_node(&mut sim, pool("default").require(keys::ZONE, &[ZONES[0]]));
    sim.cloud
        .shifted_zones
        .insert(sim.cloud.catalog.zone_ids[ZONES[0]].clone());
    sim.run_for(mins(1));
    sim.announce(&node, NoticeKind::Impaired { system: false });
    sim.scale("web", 3);
    sim.run_for(mins(10));
    assert_eq!(
        (
            pods_on(&sim, &node),
            sim.waiting_pods().len(),
            sim.cloud.launches()
        ),
        (2, 1, 1)
    );
    sim.cloud.shifted_zones.clear();
    sim.run_for(mins(2));
    sim.settle();
    assert!(
        sim.all_running() && sim.cluster().node(&node).is_none(),
        "{}",
        sim.describe()
    );
    assert_eq!(
        (
            sim.log.recorded("ZonalShiftActive").len(),
            sim.log.recorded("ZonalShiftCleared").len()
        ),
        (1, 1)
    );
}

fn reserved_node(sim: &mut Sim, kind: &str, end_time: Option<Timestamp>) -> String {
    let reservation = CapacityReservation {
        id: "cr-1".into(),
        availability_zone: ZONES[0].into(),
        instance_type: "c6a.large".into(),
        reservation_type: kind.into(),
        state: "active".into(),
        end_time,
        ..CapacityReservation::default()
    };
    sim.cloud.add_reservation(reservation, 5);
    let term = SelectorTerm {
        id: Some("cr-1".into()),
        ..SelectorTerm::default()
    };
    sim.apply(
        node_class("default").with(|spec| spec.capacity_reservation_selector_terms = vec![term]),
    );
    let node = one_node(
        sim,
        pool("default").capacity_types(&[CapacityType::Reserved, CapacityType::OnDemand]),
    );
    assert_eq!(
        claim_of(sim, &node).unwrap().labels[keys::RESERVATION_ID],
        "cr-1"
    );
    node
}

#[test]
fn a_reservation_that_takes_a_machine_back_is_not_used_for_its_replacement() {
    let mut sim = with_queue(1, |_| {});
    let node = reserved_node(&mut sim, "default", None);
    sim.announce(&node, NoticeKind::Reservation);
    sim.run_for(mins(5));
    assert_moved_off(&sim, &node);
    assert!(
        sim.cloud
            .running()
            .all(|machine| machine.instance.capacity_type == CapacityType::OnDemand)
    );
}

#[test]
fn a_capacity_block_is_drained_forty_minutes_before_its_end() {
    let mut sim = with_queue(1, |_| {});
    let end = sim.now() + hours(3);
    let node = reserved_node(&mut sim, "capacity-block", Some(end));
    sim.run_for(end.duration_since(sim.now()) - mins(41));
    assert_eq!(pods_on(&sim, &node), 2);
    sim.expect(mins(2), |sim| {
        deadline_of(sim, &node) == Some(end - mins(30))
    });
    sim.run_for(mins(5));
    assert_moved_off(&sim, &node);
    assert_eq!(sim.cloud.launches(), 2, "{}", sim.describe());
}
