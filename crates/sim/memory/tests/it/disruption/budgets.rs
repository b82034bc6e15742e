//! Disruption budgets: their reasons, schedules and rates.

use jiff::tz::TimeZone;
use joiner_engine::disruption::budget_warning;
use joiner_model::{DisruptionBudget, DisruptionReason, NodePool};

use super::*;

fn scheduled(
    nodes: u32,
    reasons: &[DisruptionReason],
    cron: &str,
    length: i64,
) -> DisruptionBudget {
    DisruptionBudget {
        nodes: IntOrPercent::Count(nodes),
        reasons: reasons.to_vec(),
        schedule: Some((cron.into(), hours(length))),
    }
}

/// Runs until the clock next shows this hour in UTC.
fn run_to_hour(sim: &mut Sim, hour: i64) {
    sim.run_for(secs(
        (hour * 3600 - sim.now().as_second()).rem_euclid(24 * 3600),
    ));
}

/// Returns the gauges of allowed disruptions for the reasons Empty, Drifted and Underutilized.
fn allowed(sim: &Sim) -> Vec<String> {
    let gauges = sim.engine().unwrap().gauges().into_iter();
    let own = gauges.filter(|gauge| gauge.name == "karpenter_nodepools_allowed_disruptions");
    own.map(|gauge| format!("{:?}", gauge.value)).collect()
}

fn empty_nodes(count: usize, edit: impl FnOnce(&mut NodePool)) -> (Sim, Vec<String>) {
    let mut sim = Sim::selling(&["c6a"], 1);
    sim.apply(pool("default").budget(ALL).with(edit));
    let nodes = add_nodes(&mut sim, "default", "c6a.large", count);
    (sim, nodes)
}

#[test]
fn a_budget_binds_only_its_reasons_and_only_while_it_is_active() {
    use DisruptionReason::*;
    let (mut sim, _) = empty_nodes(5, |pool| {
        pool.disruption.consolidate_after = None;
        pool.disruption.budgets = vec![
            DisruptionBudget {
                nodes: IntOrPercent::Count(2),
                ..DisruptionBudget::default()
            },
            scheduled(1, &[Empty, Drifted], "0 7 * * *", 20),
            scheduled(0, &[Underutilized], "0 7 * * *", 20),
        ];
    });
    sim.run_for(mins(1));
    run_to_hour(&mut sim, 12);
    assert_eq!(allowed(&sim), ["Gauge(1.0)", "Gauge(1.0)", "Gauge(0.0)"]);
    run_to_hour(&mut sim, 5);
    assert_eq!(allowed(&sim), ["Gauge(2.0)"; 3]);
}

#[test]
fn a_percentage_is_rounded_up_and_unready_nodes_count_against_it() {
    let (mut sim, nodes) = empty_nodes(11, |pool| {
        pool.disruption.budgets = vec![DisruptionBudget::default()]
    });
    assert_eq!(roll(&mut sim, &nodes), 2);

    let (mut sim, nodes) = empty_nodes(10, |pool| {
        pool.disruption.budgets = vec![DisruptionBudget::default()]
    });
    sim.set_condition(&nodes[0], "Ready", Some(false));
    sim.run_for(hours(1));
    assert_eq!(sim.node_names().len(), 10);
}

#[test]
fn a_window_opens_in_its_own_time_zone_with_nothing_else_to_wake_the_controller() {
    let (mut sim, nodes) = empty_nodes(3, |pool| {
        pool.settings.disruption.time_zone = TimeZone::get("Asia/Tokyo").ok();
        pool.settings.disruption.only_during = vec!["30 3 * * * for 1h".parse().unwrap()];
    });
    sim.run_for(hours(25));
    let hours: Vec<_> = deletions(&sim)
        .iter()
        .map(|time| time.strftime("%H:%M").to_string())
        .collect();
    assert_eq!(hours, vec!["18:30"; nodes.len()]);
}

#[test]
fn a_rate_holds_through_restarts() {
    let (mut sim, _) = empty_nodes(7, |pool| {
        pool.settings.disruption.rate = "2/1h".parse().ok()
    });
    for _ in 0..12 {
        sim.run_for(mins(20));
        sim.crash();
    }
    let times = deletions(&sim);
    assert_eq!(times.len(), 7);
    assert!(
        times
            .windows(3)
            .all(|three| three[2].duration_since(three[0]) > mins(59)),
        "{times:?}"
    );
}

#[test]
fn a_schedule_that_cannot_be_read_allows_nothing() {
    let (mut sim, nodes) = empty_nodes(2, |pool| {
        pool.disruption
            .budgets
            .push(scheduled(5, &[], "0 25 * * *", 1))
    });
    sim.settle();
    assert_eq!(sim.node_names(), nodes);
    assert!(
        sim.log.warnings[0]
            .1
            .contains("\"0 25 * * *\" is not a cron expression"),
        "{:?}",
        sim.log.warnings
    );
}

#[test]
fn hours_that_no_budget_covers_get_a_warning() {
    let monday = "2026-06-01T10:00:00Z".parse().unwrap();
    let warning = |budgets: Vec<DisruptionBudget>| {
        budget_warning(
            &pool("p").with(|pool| pool.disruption.budgets = budgets).0,
            monday,
        )
    };
    let day = scheduled(0, &[], "0 9 * * *", 8);
    assert!(
        warning(vec![day.clone()])
            .unwrap()
            .contains("at 2026-06-01T17:00:00Z")
    );
    assert_eq!(
        warning(vec![day.clone(), scheduled(2, &[], "0 17 * * *", 16)]),
        None
    );
    assert_eq!(warning(vec![day, DisruptionBudget::default()]), None);
}
