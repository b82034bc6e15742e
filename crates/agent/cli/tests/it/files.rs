//! Log files at their limits: held through a kill, truncated under their writer, with lines of
//! megabytes, and more of them than the process has descriptors.

use std::fs::{self, File};
use std::io::Write;

use serde_json::json;

use crate::node::{Node, append, cri};
use crate::rig::{Rig, events, limits, log_of};

#[cfg(unix)]
#[test]
fn what_a_killed_agent_held_of_deleted_files_is_counted_once_by_the_next() {
    use joiner_agent_base::delivery::collector::DeliveryLimits;

    let node = Node::new();
    let start = || {
        let spool_bytes = 0;
        Rig::start(
            &node,
            DeliveryLimits {
                spool_bytes,
                ..limits()
            },
        )
    };
    let (ended, mut rotated) = (node.container("shop", "job"), node.container("shop", "web"));
    let mut rig = start();
    ended.write("sent");
    assert_eq!(rig.drain(), ["sent"]);
    let unsent = cri("F", "unsent").repeat(3000);
    append(&ended.log, &unsent);
    append(&rotated.log, &unsent);
    (0..4).for_each(|_| rig.tick());
    ended.delete();
    fs::remove_file(rotated.rename()).unwrap();
    rotated.write("later");
    (0..4).for_each(|_| rig.tick());
    drop(rig);

    for (arrive, lost) in [(vec!["later"], 2 * unsent.len()), (vec![], 0)] {
        let mut rig = start();
        assert_eq!(rig.drain(), arrive);
        assert_eq!(rig.status.lost_bytes.get(), lost as u64);
    }
}

#[test]
fn a_truncation_under_a_writer_that_keeps_its_offset_ships_no_nuls() {
    let node = Node::new();
    let mut container = node.container("shop", "web");
    let mut writer = File::options().write(true).open(&container.log).unwrap();
    let mut rig = Rig::start(&node, limits());
    for (round, length) in [1_500_000, 2, 3, 5000].into_iter().enumerate() {
        let text = format!("{round}{}", "x".repeat(length));
        writer.write_all(cri("F", &text).as_bytes()).unwrap();
        if round == 2 {
            // The line is sent from the copy, by a restarted agent.
            (0..4).for_each(|_| rig.tick());
            let copy = container.next_name();
            fs::copy(&container.log, copy).unwrap();
            writer.set_len(0).unwrap();
            rig = Rig::start(&node, limits());
        }
        assert!(rig.drain().concat() == text, "round {round}");
        writer.set_len(0).unwrap();
    }
    assert_eq!(rig.status.lost_bytes.get(), 0);
}

#[test]
fn a_line_of_megabytes_keeps_every_character_whole_even_across_restarts() {
    let node = Node::new();
    let container = node.container("shop", "web");
    // After the one-byte prefix, every cut of the runtime falls inside a character.
    let line = format!(">{}", "🦀".repeat(750_000));
    let header = cri("P", "");
    for piece in line.as_bytes().chunks(16 << 10) {
        let header = header.trim_end_matches('\n').as_bytes();
        append(&container.log, [header, piece, b"\n"].concat());
    }
    container.write("");
    let mut arrived = String::new();
    for _ in 0..5 {
        let mut rig = Rig::start(&node, limits());
        rig.tick();
        for delivery in std::mem::take(&mut rig.in_flight) {
            arrived.extend(events(&delivery).iter().map(|(_, message)| log_of(message)));
            rig.answer(delivery, Ok(()));
        }
    }
    arrived.extend(Rig::start(&node, limits()).drain());
    assert!(arrived == line, "{} bytes of {}", arrived.len(), line.len());
}

#[test]
fn a_long_line_of_a_plain_log_is_cut_between_characters_in_any_encoding() {
    let crabs = format!(">{}", "🦀".repeat(300_000));
    let utf16 = crabs.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let shift_jis = [b">".to_vec(), b"\x82\xa0".repeat(600_000)].concat();
    for (encoding, bytes, text) in [
        ("utf-8", crabs.clone().into_bytes(), &crabs),
        ("utf-16", utf16, &crabs),
        (
            "shift_jis",
            shift_jis,
            &format!(">{}", "あ".repeat(600_000)),
        ),
    ] {
        let node = Node::new();
        let newline: &[u8] = if encoding == "utf-16" { b"\n\0" } else { b"\n" };
        append(&node.path("long.log"), [&bytes, newline].concat());
        let file = json!({"file_path": "/long.log", "log_group_name": "g", "encoding": encoding});
        let config = json!({"logs": {"logs_collected": {"files": {"collect_list": [file]}}}});
        let printed = node.dry_run(&config);
        let arrived: String = printed.into_iter().map(|event| event.message).collect();
        assert!(arrived == *text, "{encoding}");
    }
}

#[cfg(target_os = "linux")]
#[test]
fn more_logs_than_descriptors_are_all_shipped_and_health_answers() {
    use joiner_testbed::{free_port, http_get, until};

    let site = crate::running::Site::new();
    let mut containers: Vec<_> = (0..270)
        .map(|number| site.node.container("shop", &format!("web-{number}")))
        .collect();
    containers.iter().for_each(|it| it.write("first"));
    let port = free_port();
    let config = (site.node).config(&json!({"logs": {"force_flush_interval": 0}}));
    let listen = format!("127.0.0.1:{port}");
    let unlimited = site.command(&["--listen", &listen, "--config", config.to_str().unwrap()]);
    let mut command = std::process::Command::new("sh");
    command
        .args([
            "-c",
            r#"ulimit -Sn 64 && ulimit -Hn 256 && exec "$@""#,
            "sh",
        ])
        .arg(unlimited.get_program())
        .args(unlimited.get_args());
    for (name, value) in unlimited.get_envs() {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    let agent = site.spawn(&mut command);
    let count = || site.cloudwatch.service().events().count();
    until("the first lines", || count() >= containers.len());
    for container in &mut containers {
        container.write("second");
        container.rotate();
        container.write("third");
    }
    until("the later lines", || count() >= 3 * containers.len());
    // A file that is renamed in the middle of a scan is found by the next, after the new one.
    let mut logs = site.logs();
    logs.chunks_mut(3).for_each(<[String]>::sort);
    assert_eq!(logs, ["first", "second", "third"].repeat(containers.len()));
    assert!(http_get(port, "/healthz").is_some_and(|(code, _)| code == 200));
    assert!(!agent.log().contains("open files"), "{}", agent.log());
    let limits = fs::read_to_string(format!("/proc/{}/limits", agent.id())).unwrap();
    let open_files = limits
        .lines()
        .find(|line| line.starts_with("Max open files"));
    assert_eq!(open_files.unwrap().matches("256").count(), 2);
}
