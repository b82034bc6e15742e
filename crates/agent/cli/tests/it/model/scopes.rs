//! Random faults of single streams, groups and actions, and of the whole service.
//!
//! The promise: a healthy stream is delivered within its flush interval and five seconds, whatever
//! happens to the others. And once the faults have passed, every line has arrived once.

use std::collections::BTreeMap;
use std::time::Duration;

use joiner_agent_base::delivery::collector::Failure;

use super::faults::{Scope, THROTTLED_CREATION};
use super::simulation::{Effect, PROMISE, Simulation, seconds};
use crate::rig::limits;

const GROUPS: [&str; 4] = ["a", "b", "c", "d"];
const LENGTH: u64 = 120;
/// After a fault of its own, a stream may wait this long for its last call and its own backoff.
const RECOVERY: Duration = Duration::from_secs(70);

fn draw_fault(random: &mut fastrand::Rng, world: &Simulation, logs: &[usize]) -> (Scope, Effect) {
    let effects = [
        Effect::Fails(Failure::Unavailable),
        Effect::Fails(Failure::Refused),
        Effect::Fails(Failure::Invalid),
        Effect::Hangs,
    ];
    let effect = effects[random.usize(..effects.len())];
    let destination = &world.destinations(logs[random.usize(..logs.len())])[0];
    match random.u8(..10) {
        0 => (Scope::Service, Effect::Fails(Failure::Unavailable)),
        1 => (Scope::Creation, Effect::Fails(THROTTLED_CREATION)),
        2 => (Scope::Creation, effect),
        3..5 => (Scope::Group(destination.log_group_name.clone()), effect),
        _ => (Scope::Stream(destination.log_stream_name.clone()), effect),
    }
}

fn play(seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut world = Simulation::new(limits());
    let mut logs: Vec<_> = GROUPS.iter().flat_map(|it| world.add_logs(5, it)).collect();
    // These two feed two streams each, and are never deleted.
    let forked = [world.add_log(&["a", "b"]), world.add_log(&["c", "d"])];
    world.run_writing(&forked, 1, seconds(2));
    let mut faults = Vec::<(Scope, Effect, u64)>::new();
    // For each stream, the times at which a fault hit it, and from when it was healthy again.
    let mut hits = BTreeMap::<String, Vec<(Duration, Duration)>>::new();
    // Faults that flap can make a good event look bad, so this kind leaves a gap.
    let mut next_invalid = 0;
    for second in 0..LENGTH {
        faults.retain(|(.., end)| second < *end);
        if faults.len() < 3 && random.u8(..5) == 0 {
            let (scope, effect) = draw_fault(&mut random, &world, &logs);
            let end = second + random.u64(1..30);
            if effect != Effect::Fails(Failure::Invalid) {
                faults.push((scope, effect, end));
            } else if second >= next_invalid {
                next_invalid = end + RECOVERY.as_secs();
                faults.push((scope, effect, end));
            }
        }
        world.faults = faults.iter().map(|it| (it.0.clone(), it.1)).collect();
        if random.u8(..4) == 0 {
            world.delete(logs.swap_remove(random.usize(..logs.len())));
            logs.push(world.add_log(&[GROUPS[random.usize(..GROUPS.len())]]));
        }
        for log in logs.iter().chain(&forked) {
            let count = if random.u8(..100) == 0 {
                100
            } else {
                random.usize(..3)
            };
            let text = "x".repeat(if count == 100 { 1500 } else { 10 });
            (0..count).for_each(|_| world.write(*log, &text));
        }
        for log in 0..=*logs.iter().chain(&forked).max().unwrap() {
            let all = world.destinations(log);
            for (scope, effect) in &world.faults {
                let recovery = if *scope == Scope::Service {
                    Duration::ZERO
                } else {
                    RECOVERY
                };
                for hit in all.iter().filter(|it| world.streams.is_in(scope, it)) {
                    // A call that hangs holds its source's checkpoint, and so its other streams.
                    for stream in all
                        .iter()
                        .filter(|it| *it == hit || *effect == Effect::Hangs)
                    {
                        let times = hits.entry(stream.log_stream_name.clone()).or_default();
                        times.push((world.now, world.now + seconds(1) + recovery));
                    }
                }
            }
        }
        world.run(seconds(1));
    }
    world.faults.clear();
    world.run(RECOVERY + PROMISE);

    let mut always_healthy = 0;
    for line in &world.lines {
        let stream = &line.destination.log_stream_name;
        let mut healthy_from = line.written;
        for (at, healthy_again) in hits.get(stream).into_iter().flatten() {
            if *at <= healthy_from + PROMISE {
                healthy_from = healthy_from.max(*healthy_again);
            }
        }
        always_healthy += usize::from(healthy_from == line.written);
        assert!(
            line.was_on_time(healthy_from),
            "seed {seed}: a line of {stream}, written at {:?} and healthy from {healthy_from:?}, \
             arrived at {:?}",
            line.written,
            line.arrivals
        );
    }
    assert!(
        world.failed_calls > 0 && always_healthy * 50 > world.lines.len(),
        "seed {seed} proves nothing"
    );
}

/// `SEEDS=1000` plays more.
#[test]
fn a_healthy_stream_is_on_time_whatever_happens_to_the_others() {
    let seeds = std::env::var("SEEDS").map_or(8, |count| count.parse().unwrap());
    (0..seeds).for_each(play);
}
