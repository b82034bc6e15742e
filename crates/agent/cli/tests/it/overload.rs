//! Long outages, loud containers, and a state folder that fails.

use std::fs;

use joiner_agent_base::delivery::collector::{DeliveryLimits, Failure};
use joiner_agent_base::status::DropReason;

use crate::node::{Container, Node, append, cri, gzip};
use crate::rig::{Rig, events, limits};

const OUTAGE: Result<(), Failure> = Err(Failure::Unavailable);

fn write_many(container: &Container, name: &str, count: usize) -> Vec<String> {
    let lines: Vec<_> = (0..count)
        .map(|number| format!("{name} {number:06} {}", "x".repeat(200)))
        .collect();
    append(
        &container.log,
        lines.iter().map(|line| cri("F", line)).collect::<String>(),
    );
    lines
}

/// Rotates twelve times in an outage, and returns what was written.
fn outlast_the_kubelet(node: &Node, rig: &mut Rig) -> Vec<String> {
    let mut container = node.container("shop", "web");
    let mut written = Vec::new();
    for generation in 10..22 {
        written.extend(write_many(&container, &generation.to_string(), 100));
        rig.run(4, OUTAGE);
        container.rotate();
    }
    rig.run(20, OUTAGE);
    written
}

fn sorted(mut lines: Vec<String>) -> Vec<String> {
    lines.sort();
    lines
}

#[test]
fn the_spool_keeps_what_the_kubelet_deletes_even_across_a_kill() {
    let node = Node::new();
    let mut rig = Rig::start(&node, limits());
    let written = outlast_the_kubelet(&node, &mut rig);
    assert!(rig.status.spool_bytes.get() > 0 && rig.status.lag_seconds.get() > 0);
    drop(rig);
    let mut rig = Rig::start(&node, limits());
    assert_eq!(sorted(rig.drain()), written);
    assert_eq!(
        (
            rig.status.spool_bytes.get(),
            fs::read_dir(node.path("state/spool")).unwrap().count()
        ),
        (0, 0)
    );
}

#[test]
fn a_call_that_hangs_through_the_shutdown_does_not_take_a_deleted_pods_lines_with_it() {
    let node = Node::new();
    let container = node.container("shop", "web");
    let mut rig = Rig::start(&node, limits());
    container.write("kept");
    rig.tick();
    container.delete();
    (0..4).for_each(|_| rig.tick());
    assert_eq!(rig.in_flight.len(), 1);
    rig.collector.give_up(rig.now);
    drop(rig);
    assert_eq!(Rig::start(&node, limits()).drain(), ["kept"]);
}

#[test]
fn past_both_limits_every_dropped_line_is_counted_and_the_quiet_container_loses_none() {
    let node = Node::new();
    let mut rig = Rig::start(
        &node,
        DeliveryLimits {
            spool_bytes: 4096,
            orphaned_bytes: 30_000,
            ..limits()
        },
    );
    let mut written = outlast_the_kubelet(&node, &mut rig);
    let quiet = node.container("shop", "quiet");
    written.extend(write_many(&quiet, "quiet", 1));
    rig.run(4, OUTAGE);
    quiet.delete();
    rig.run(20, OUTAGE);
    assert!(
        rig.status.spool_bytes.get() <= 4096
            && rig.status.problems()["spooling"].contains("its limit")
    );
    let arrived = rig.drain();
    let dropped = rig.status.dropped_events(DropReason::SpoolFull) as usize;
    assert!(dropped > 0 && arrived.contains(written.last().unwrap()));
    assert_eq!(arrived.len() + dropped, written.len());
}

#[cfg(unix)]
#[test]
fn a_full_state_folder_is_named_and_loses_no_line() {
    let node = Node::new();
    fs::create_dir_all(node.path("state/spool")).unwrap();
    for draft in ["state/checkpoints.tmp", "state/spool/draft"] {
        std::os::unix::fs::symlink("/dev/full", node.path(draft)).unwrap();
    }
    let mut rig = Rig::start(&node, limits());
    let written = outlast_the_kubelet(&node, &mut rig);
    for topic in ["checkpoints", "spooling"] {
        let problem = &rig.status.problems()[topic];
        assert!(
            problem.contains("No space left on device")
                && problem.contains(node.root().to_str().unwrap())
        );
    }
    assert_eq!(sorted(rig.drain()), written);
}

#[test]
fn a_quiet_container_is_served_while_loud_ones_are_behind_and_memory_stays_in_budget() {
    let node = Node::new();
    for loud in 0..3 {
        write_many(
            &node.container("shop", &format!("loud-{loud}")),
            "loud",
            6000,
        );
    }
    let mut rig = Rig::start(
        &node,
        DeliveryLimits {
            calls: 50,
            buffer_bytes: 1 << 20,
            ..limits()
        },
    );
    // First calls are small, so only the next ones reach the budget.
    rig.tick();
    assert!(rig.status.buffered_bytes.get() < 1 << 18);
    for delivery in std::mem::take(&mut rig.in_flight) {
        rig.answer(delivery, Ok(()));
    }
    rig.tick();
    assert!(rig.in_flight.len() < 3 && rig.status.buffered_bytes.get() < 5 << 19);
    node.container("shop", "quiet").write("heard");
    assert!(
        rig.run(3, Ok(()))
            .iter()
            .any(|(_, message)| message.contains("heard"))
    );
    assert!(rig.status.lag_bytes.get() > 1 << 20);
}

#[test]
fn a_last_flush_is_in_vain_only_after_a_lasting_denial() {
    for (failure, is_in_vain) in [
        (Failure::Refused, true),
        (Failure::Invalid, false),
        (Failure::Unavailable, false),
    ] {
        let node = Node::new();
        node.container("shop", "web").write("line");
        let mut rig = Rig::start(&node, limits());
        rig.collector.close(rig.now);
        rig.run(2, Err(failure));
        assert!(!rig.collector.has_only_denied_left(rig.now));
        rig.run(20, Err(failure));
        assert_eq!(rig.collector.has_only_denied_left(rig.now), is_in_vain);
    }
}

#[test]
fn a_last_flush_waits_for_no_number_of_denied_streams() {
    let node = Node::new();
    let mut rig = Rig::start(&node, limits());
    // A stream that waits a minute for its group's turn is forgotten, and then tried again.
    for number in 0..100 {
        node.container("shop", &format!("web-{number}"))
            .write("line");
        rig.run(2, Err(Failure::Refused));
    }
    rig.collector.close(rig.now);
    rig.run(16, Err(Failure::Refused));
    assert!(rig.collector.has_only_denied_left(rig.now));
}

#[test]
fn batches_that_were_delivered_before_a_failure_are_not_repeated() {
    let node = Node::new();
    node.container("shop", "web")
        .write(&"\u{1}".repeat(400_000));
    let mut rig = Rig::start(&node, limits());
    rig.tick();
    let mut delivery = rig.in_flight.remove(0);
    let pieces = events(&delivery).len();
    let acknowledged = delivery.batches.pop_front().unwrap().events;
    rig.answer(delivery, OUTAGE);
    assert!(pieces > acknowledged);
    assert_eq!(rig.drain().len(), pieces - acknowledged);
}

#[test]
fn generations_that_begin_alike_are_told_apart_after_a_restart() {
    let node = Node::new();
    let mut container = node.container("shop", "web");
    let banner = cri("F", &"banner ".repeat(300));
    let generation =
        |container: &Container, name| append(&container.log, banner.clone() + &cri("F", name));
    generation(&container, "first");
    assert_eq!(Rig::start(&node, limits()).drain().len(), 2);
    fs::remove_file(&container.log).unwrap();
    for name in ["again", "third", "forth"] {
        generation(&container, name);
        container.rotate();
    }
    let mut arrived = Rig::start(&node, limits()).drain();
    assert_eq!(
        arrived
            .extract_if(.., |line| line.starts_with("banner"))
            .count(),
        3
    );
    assert_eq!(arrived, ["again", "third", "forth"]);
    assert_eq!(Rig::start(&node, limits()).drain(), [""; 0]);
}

#[test]
fn a_damaged_gzip_file_and_a_damaged_spool_file_stop_nothing() {
    let node = Node::new();
    let mut container = node.container("shop", "web");
    let packed = gzip(cri("F", "before the damage").as_bytes());
    append(
        &container.next_name().with_added_extension("gz"),
        &packed[..packed.len() - 5],
    );
    append(
        &container.next_name().with_added_extension("gz"),
        "not gzip at all",
    );
    append(&node.path("state/spool/000000000000.gz"), "nor this");
    container.write("after");
    let mut rig = Rig::start(&node, limits());
    assert_eq!(rig.drain(), ["before the damage", "after"]);
    assert!(rig.status.lost_bytes.get() > 0);
    assert_eq!(rig.status.lag_bytes.get(), 0);
}

#[test]
fn lines_truncated_before_they_were_sent_are_counted() {
    let node = Node::new();
    let container = node.container("shop", "web");
    let mut rig = Rig::start(&node, limits());
    container.write("gone");
    rig.run(2, OUTAGE);
    fs::write(&container.log, "").unwrap();
    container.write("a longer line in its place");
    assert_eq!(rig.drain(), ["a longer line in its place"]);
    assert_eq!(rig.status.lost_bytes.get(), cri("F", "gone").len() as u64);
}

#[test]
fn an_unfinished_line_is_waited_for_and_then_sent_as_it_is() {
    let node = Node::new();
    let container = node.container("shop", "web");
    let mut rig = Rig::start(&node, limits());
    append(&container.log, cri("P", "half"));
    assert_eq!(rig.run(20, Ok(())), []);
    assert_eq!(rig.drain(), ["half"]);
    let sources = rig.status.sources.get();
    container.delete();
    rig.drain();
    assert_eq!(rig.status.sources.get(), sources - 1);
}
