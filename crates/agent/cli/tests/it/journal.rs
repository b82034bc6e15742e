//! Journal files that systemd itself wrote; `tests/journals/make.sh` says what is in them.

use std::io::Read;

use flate2::read::GzDecoder;
use serde_json::{Value, json};

use crate::node::{Node, append};
use crate::rig::{Rig, limits};

pub const FIRST: &[u8] = include_bytes!("../journals/first.journal.gz");
const SECOND: &[u8] = include_bytes!("../journals/second.journal.gz");

pub fn install(node: &Node, name: &str, packed: &[u8]) {
    let mut bytes = Vec::new();
    GzDecoder::new(packed).read_to_end(&mut bytes).unwrap();
    append(
        &node.path(&format!("var/log/journal/{}/{name}", "a".repeat(32))),
        bytes,
    );
}

fn messages(rig: &mut Rig) -> Vec<String> {
    let message = |(stream, record): &(String, String)| {
        format!(
            "{stream} {:.20}",
            serde_json::from_str::<Value>(record).unwrap()["message"]
                .as_str()
                .unwrap()
        )
    };
    let mut messages: Vec<_> = rig.run(80, Ok(())).iter().map(message).collect();
    messages.sort();
    messages
}

#[test]
fn entries_go_to_their_streams_once_across_restarts_a_clock_step_and_a_reboot() {
    let node = Node::new();
    install(&node, "system@1.journal", FIRST);
    append(&node.path("var/log/journal/junk.journal"), "not a journal");
    append(&node.path("var/log/messages"), "a copy of the journal\n");
    let wanted = [
        "n-dataplane.systemd.containerd.service debug \u{fffd} zzzzzzzzzzzz",
        "n-dataplane.systemd.kubelet.service kubelet started",
        "n.host.dmesg out of memory",
        "n.host.messages kubelet started",
        "n.host.messages out of memory",
        "n.host.secure session opened",
    ];
    assert_eq!(messages(&mut Rig::start(&node, limits())), wanted);
    let mut rig = Rig::start(&node, limits());
    assert_eq!(messages(&mut rig), [""; 0]);
    install(&node, "system.journal", SECOND);
    assert_eq!(
        messages(&mut rig),
        [
            "n.host.messages after a reboot",
            "n.host.messages clock set back"
        ]
    );
}

#[test]
fn the_keys_of_a_record_are_sorted() {
    let node = Node::new();
    install(&node, "system.journal", FIRST);
    let records = Rig::start(&node, limits()).run(80, Ok(()));
    assert!(!records.is_empty());
    for (_, record) in records {
        let fields: Value = serde_json::from_str(&record).unwrap();
        // A `Value` may sort its keys by itself, so their order is read from the text.
        let mut keys: Vec<_> = fields.as_object().unwrap().keys().collect();
        keys.sort_by_key(|key| record.find(&format!("\"{key}\":")));
        assert!(keys.is_sorted(), "{record}");
    }
}

#[test]
fn records_have_fluent_bits_keys_and_units_can_be_configured() {
    let node = Node::new();
    install(&node, "system.journal", FIRST);
    let entry = json!({"units": ["sshd"], "log_group_name": "ssh"});
    let printed =
        node.dry_run(&json!({"logs": {"logs_collected": {"journald": {"collect_list": [entry]}}}}));
    let records = |stream: &str| {
        printed
            .iter()
            .filter(|event| event.stream == stream)
            .map(|event| event.record())
            .collect::<Vec<_>>()
    };
    let wanted = json!({
        "hostname": "ip-1",
        "systemd_unit": "kubelet.service",
        "message": "kubelet started",
        "az": "us-east-1a",
        "ec2_instance_id": "i-1",
    });
    assert_eq!(records("n-dataplane.systemd.kubelet.service"), [wanted]);
    let wanted = json!({"host": "ip-1", "ident": "sshd", "pid": "7", "message": "session opened",
        "az": "us-east-1a", "ec2_instance_id": "i-1"});
    assert_eq!(records("n.host.secure"), [wanted]);
    assert_eq!(
        records("i-1")
            .iter()
            .map(|record| &record["message"])
            .collect::<Vec<_>>(),
        ["session opened"]
    );
}
