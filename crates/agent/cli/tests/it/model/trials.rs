//! Particular faults, each of which must stay in its scope.

use std::time::Duration;

use joiner_agent_base::delivery::collector::{DeliveryLimits, Failure};
use joiner_agent_base::status::DropReason;

use super::faults::{Scope, THROTTLED_CREATION};
use super::simulation::{Effect, PROMISE, Simulation, seconds};
use crate::rig::limits;

const OUTAGE: (Scope, Effect) = (Scope::Service, Effect::Fails(Failure::Unavailable));
const ALWAYS: Duration = Duration::ZERO;

fn denial(group: &str) -> (Scope, Effect) {
    (Scope::Group(group.into()), Effect::Fails(Failure::Refused))
}

/// Returns text that the spool cannot compress much.
fn noise(bytes: usize) -> String {
    std::iter::repeat_with(fastrand::alphanumeric)
        .take(bytes)
        .collect()
}

#[test]
fn calls_that_are_invalid_for_a_while_lose_nothing() {
    for scope in [
        Scope::Service,
        Scope::Group("a".into()),
        Scope::Stream("a-0".into()),
    ] {
        let mut world = Simulation::new(limits());
        let logs = [world.add_logs(2, "a"), world.add_logs(1, "b")].concat();
        world.run_writing(&logs, 1, seconds(1));
        world.faults = vec![(scope.clone(), Effect::Fails(Failure::Invalid))];
        world.run_writing(&logs, 100, seconds(15));
        world.faults.clear();
        world.run(PROMISE);
        assert_eq!(world.missing_or_repeated(), 0, "{scope:?}");
        assert_eq!(world.status.all_dropped_events.get(), 0);
    }
}

#[test]
fn only_the_bad_events_are_dropped_wherever_they_lie() {
    for bad in [
        &[0][..],
        &[299],
        &[150],
        &[0, 1, 2],
        &[7, 100, 101, 250],
        &[298, 299],
    ] {
        let mut world = Simulation::new(limits());
        let log = world.add_log(&["a"]);
        for number in 0..300 {
            if bad.contains(&number) {
                world.write_poison(log);
            } else {
                world.write(log, "good");
            }
        }
        world.run(seconds(20));
        let lines = world.lines.iter().enumerate();
        let missing = lines.filter_map(|(number, it)| it.arrivals.is_empty().then_some(number));
        assert_eq!(missing.collect::<Vec<_>>(), bad);
        assert_eq!(
            world.status.dropped_events(DropReason::Invalid),
            bad.len() as u64
        );
        // If only refused events are left, one good one is sent again to show that the stream works.
        assert!(world.missing_or_repeated() <= bad.len() + 1 && !world.is_held(log));
    }
}

#[test]
fn a_lone_refused_event_is_kept_until_its_stream_accepts_another() {
    // The larger one fills a read, so the next line cannot be read along with it.
    for bytes in [0, 990_000] {
        let mut world = Simulation::new(limits());
        let logs = world.add_logs(2, "a");
        world.write(logs[0], &("x".repeat(bytes) + "poison"));
        world.run_writing(&logs[1..], 1, seconds(6));
        assert_eq!(world.status.all_dropped_events.get(), 0);
        world.run_writing(&logs, 1, seconds(20));
        world.run(PROMISE);
        assert_eq!(world.status.dropped_events(DropReason::Invalid), 1);
        assert_eq!(world.missing_or_repeated(), 1);
    }
}

#[test]
fn a_denied_group_in_the_spool_holds_up_no_other() {
    let mut world = Simulation::new(limits());
    world.faults = vec![denial("denied")];
    for log in world.add_logs(40, "denied") {
        world.write(log, "denied");
        world.delete(log);
    }
    world.run(seconds(20));
    let spooled = world.status.spool_bytes.get();
    world.faults.insert(0, OUTAGE);
    let log = world.add_log(&["healthy"]);
    world.run_writing(&[log], 10, seconds(3));
    world.delete(log);
    world.run(seconds(7));
    assert!(spooled > 0 && world.status.spool_bytes.get() > spooled && !world.is_held(log));
    world.faults.remove(0);
    world.run(seconds(5));
    assert_eq!(world.missing_or_repeated(), 40);
    world.faults.clear();
    world.run(seconds(30));
    assert_eq!(
        (world.missing_or_repeated(), world.status.spool_bytes.get()),
        (0, 0)
    );
}

#[test]
fn a_denied_group_leaves_half_of_the_spool_and_a_drained_spool_is_no_problem() {
    let spool_bytes = 256 << 10;
    let mut world = Simulation::new(DeliveryLimits {
        spool_bytes,
        ..limits()
    });
    world.faults = vec![denial("denied")];
    let denied = world.add_logs(20, "denied");
    denied
        .iter()
        .for_each(|log| world.write(*log, &noise(20_000)));
    world.run(seconds(2));
    denied.iter().for_each(|log| world.delete(*log));
    world.run(seconds(10));
    assert!(world.status.problems()["spooling"].contains("its share"));
    assert!(world.status.spool_bytes.get() <= spool_bytes as i64 / 2 + 20_000);

    world.faults.insert(0, OUTAGE);
    let log = world.add_log(&["healthy"]);
    world.write(log, &noise(100_000));
    world.delete(log);
    world.run(seconds(2));
    assert!(!world.is_held(log));

    world.faults.clear();
    world.run(seconds(30));
    assert_eq!(world.missing_or_repeated(), 0);
    assert_eq!(world.status.problems(), Default::default());
}

#[test]
fn existing_streams_do_not_notice_that_creating_others_is_throttled() {
    let mut world = Simulation::new(limits());
    let old = world.add_logs(10, "a");
    world.run_writing(&old, 1, seconds(1));
    world.faults = vec![(Scope::Creation, Effect::Fails(THROTTLED_CREATION))];
    let new = world.add_logs(30, "a");
    new.iter().for_each(|log| world.write(*log, "new"));
    world.run_writing(&old, 20, seconds(60));
    // Each new stream finds out once, and they then share one backoff.
    assert!(
        (30..70).contains(&world.failed_calls),
        "{}",
        world.failed_calls
    );
    world.faults.clear();
    let recovered = world.now;
    world.run(PROMISE);
    for line in &world.lines {
        assert!(line.was_on_time(if old.contains(&line.log) {
            ALWAYS
        } else {
            recovered
        }));
    }
}

#[test]
fn existing_streams_do_not_notice_that_creating_others_hangs() {
    let mut world = Simulation::new(limits());
    let old = world.add_logs(10, "a");
    world.run_writing(&old, 1, seconds(1));
    world.faults = vec![(Scope::Creation, Effect::Hangs)];
    let new = world.add_logs(100, "a");
    new.iter().for_each(|log| world.write(*log, "new"));
    world.run_writing(&old, 1, seconds(60));
    world.run(PROMISE);
    let mut of_old = world.lines.iter().filter(|line| old.contains(&line.log));
    assert!(of_old.all(|line| line.was_on_time(ALWAYS)));
}

#[test]
fn an_outage_is_probed_a_few_times_a_second_and_takes_no_memory() {
    let mut world = Simulation::new(limits());
    let logs = world.add_logs(100, "a");
    world.faults = vec![OUTAGE];
    world.run_writing(&logs, 1, seconds(60));
    assert!(world.failed_calls < 100 + 60 * 4 && world.peak_bytes < 64 << 10);
    world.faults.clear();
    let recovered = world.now;
    world.run(PROMISE);
    assert_eq!(world.late("a", recovered), 0);
}

#[test]
fn a_group_whose_calls_hang_takes_neither_the_calls_nor_the_memory() {
    let mut world = Simulation::new(limits());
    let hanging = world.add_logs(60, "hanging");
    let mut healthy = world.add_logs(20, "healthy");
    world.run_writing(&[&hanging[..], &healthy[..]].concat(), 1, seconds(3));
    world.faults = vec![(Scope::Group("hanging".into()), Effect::Hangs)];
    for log in &hanging[..12] {
        (0..100).for_each(|_| world.write(*log, &"x".repeat(10_000)));
    }
    hanging.iter().for_each(|log| world.write(*log, "hangs"));
    for _ in 0..10 {
        healthy.push(world.add_log(&["healthy"]));
        world.run_writing(&healthy, 1, seconds(4));
    }
    world.run(PROMISE);
    assert_eq!(world.late("healthy", ALWAYS), 0);
    assert!(world.peak_bytes < 6 << 20, "{}", world.peak_bytes);
}

#[test]
fn hundreds_of_denied_groups_delay_no_other() {
    let mut world = Simulation::new(limits());
    let mut logs = Vec::new();
    for group in (0..300).map(|number| format!("denied-{number}")) {
        logs.push(world.add_log(&[&group]));
        world.faults.push(denial(&group));
    }
    logs.extend(world.add_logs(5, "healthy"));
    world.run_writing(&logs, 1, seconds(15));
    world.run(PROMISE);
    assert_eq!(world.late("healthy", ALWAYS), 0);
}

#[test]
fn a_log_goes_on_to_one_stream_while_its_other_is_denied() {
    let mut world = Simulation::new(limits());
    let log = world.add_log(&["denied", "healthy"]);
    world.faults = vec![denial("denied")];
    world.run_writing(&[log], 5, seconds(60));
    world.run(PROMISE);
    assert_eq!(world.late("healthy", ALWAYS), 0);
    world.faults.clear();
    world.run(seconds(25));
    assert_eq!(world.missing_or_repeated(), 0);
}

#[test]
fn without_room_the_denied_streams_retries_do_not_repeat_the_others_lines() {
    let mut world = Simulation::new(DeliveryLimits {
        spool_bytes: 0,
        buffer_bytes: 1,
        ..limits()
    });
    let log = world.add_log(&["denied", "healthy"]);
    world.faults = vec![denial("denied")];
    world.run_writing(&[log], 5, seconds(60));
    world.faults.clear();
    world.run(seconds(30));
    assert!(
        world
            .lines
            .iter()
            .all(|it| (1..=2).contains(&it.arrivals.len()))
    );
    assert!(world.missing_or_repeated() <= 5);
}

#[test]
fn a_source_is_polled_no_more_often_for_the_calls_of_thousands_of_others() {
    let mut world = Simulation::new(DeliveryLimits {
        calls: 200,
        ..limits()
    });
    let logs = world.add_logs(5000, "a");
    world.run_writing(&logs, 1, seconds(1));
    world.run(seconds(1));
    assert_eq!(world.missing_or_repeated(), 0);
    assert!(logs.iter().all(|log| world.polls(*log) <= 2 * 4 + 2));
}
