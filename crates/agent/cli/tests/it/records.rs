//! What the records look like, as `--dry-run` prints them.

use jiff::Timestamp;
use serde_json::json;

use crate::node::{Node, Printed, append, cri, gzip};

fn logs(printed: &[Printed]) -> Vec<String> {
    printed
        .iter()
        .map(|event| event.record()["log"].as_str().unwrap().to_owned())
        .collect()
}

#[cfg(unix)]
#[test]
fn groups_streams_and_keys_are_those_of_container_insights() {
    let node = Node::new();
    let time = Timestamp::from_second(Timestamp::now().as_second()).unwrap();
    append(
        &node.container("shop", "web-0").log,
        format!("{time} stderr F {{\"n\": 1.50, \"é\": \"\\\"\"}}\n"),
    );
    node.container("kube-system", "aws-node-x")
        .write("{not json}");
    append(
        &node.path("var/log/messages"),
        "Dec  3 10:00:00 ip-1 sshd[7]: hello\n",
    );
    let printed = node.dry_run(&json!({}));
    let find = |group: &str| {
        printed
            .iter()
            .find(|event| event.group == format!("/aws/containerinsights/c/{group}"))
            .unwrap()
    };

    let application = find("application");
    assert_eq!(
        application.stream,
        "n-application.var.log.containers.web-0_shop_app-c0ffee.log"
    );
    assert_eq!(application.timestamp, time.as_millisecond());
    let kubernetes = json!({
        "pod_name": "web-0",
        "namespace_name": "shop",
        "pod_id": "uid-1",
        "host": "n",
        "container_name": "app",
        "docker_id": "c0ffee",
    });
    let wanted = json!({
        "time": time,
        "stream": "stderr",
        "_p": "F",
        "log": r#"{"n": 1.50, "é": "\""}"#,
        "log_processed": {"n": 1.5, "é": "\""},
        "kubernetes": kubernetes,
    });
    assert_eq!(application.record(), wanted);

    let dataplane = find("dataplane");
    assert_eq!(
        dataplane.stream,
        "n-dataplane.tail.var.log.containers.aws-node-x_kube-system_app-c0ffee.log"
    );
    assert_eq!(
        (
            &dataplane.record()["az"],
            &dataplane.record()["log_processed"]
        ),
        (&json!("us-east-1a"), &json!(null))
    );

    let wanted = json!({
        "host": "ip-1",
        "ident": "sshd",
        "pid": "7",
        "message": "hello",
        "az": "us-east-1a",
        "ec2_instance_id": "i-1",
    });
    assert_eq!(
        (find("host").stream.as_str(), find("host").record()),
        ("n.host.messages", wanted)
    );
    assert!(!node.path("state").exists(), "a dry run stores nothing");
}

#[test]
fn lines_of_any_length_arrive_whole_or_in_marked_pieces() {
    let node = Node::new();
    let fits = format!("{{\"a\":\"{}\"}}", "a".repeat(900_000));
    let long = "é\"0123456789".repeat(200_000);
    let in_pieces = |text: &str| {
        let pieces = text
            .as_bytes()
            .chunks(16_384)
            .map(|piece| [cri("P", "").trim_end_matches('\n').as_bytes(), piece, b"\n"].concat());
        pieces
            .chain([cri("F", "").into_bytes()])
            .collect::<Vec<_>>()
            .concat()
    };
    append(&node.container("a", "fits").log, in_pieces(&fits));
    append(&node.container("a", "pieces").log, in_pieces(&long));
    node.container("a", "single").write(&long);
    let mut printed = node.dry_run(&json!({}));
    assert!(
        printed
            .iter()
            .all(|event| event.message.len() <= 1_000_000 - 26)
    );
    let mut of = |pod: &str| {
        printed
            .extract_if(.., |event| event.stream.contains(pod))
            .collect::<Vec<_>>()
    };
    assert!(logs(&of("fits")) == [fits]);
    for events in [of("pieces"), of("single")] {
        assert!(
            logs(&events).concat() == long,
            "{} is not what was written",
            events[0].stream
        );
        let marks: String = events
            .iter()
            .map(|event| event.record()["_p"].as_str().unwrap().to_owned())
            .collect();
        assert_eq!(marks, "P".repeat(events.len() - 1) + "F");
    }
}

#[test]
fn namespaces_patterns_and_redaction_apply_to_joined_records() {
    let node = Node::new();
    let web = node.container("shop", "web");
    let lines = [
        "GET /healthz",
        r#"{"card":"4111-1111"}"#,
        "a.Exception: 4111-2222",
        "\tat a.B.c(B.java:1)",
        "last",
    ];
    lines.iter().for_each(|line| web.write(line));
    node.container("test-1", "web").write("unwanted");
    let own = json!({
        "exclude_namespaces": ["test-*"],
        "redact": [{"expression": r"\d{4}-\d{4}", "replacement": "$1"}],
        "containers": {"filters": [{"type": "exclude", "expression": "healthz"}]},
    });
    let printed = node.dry_run(&json!({"joiner": {"logs": own}}));
    assert_eq!(
        logs(&printed),
        [
            r#"{"card":"$1"}"#,
            "a.Exception: $1\n\tat a.B.c(B.java:1)",
            "last"
        ]
    );
    assert_eq!(printed[0].record()["log_processed"], json!({"card": "$1"}));
}

#[test]
fn files_named_in_the_cloudwatch_agents_json_are_sent_as_text() {
    let node = Node::new();
    let time = Timestamp::from_second(Timestamp::now().as_second() - 3600).unwrap();
    let head = time.strftime("%Y-%m-%d %H:%M:%S");
    append(
        &node.path("opt/app.log.1"),
        format!("\u{feff}{head} old\r\n"),
    );
    append(
        &node.path("opt/app.log"),
        format!("{head} DEBUG no\nnor this\n{head} new\r\nand more\n"),
    );
    append(&node.path("srv/a/x.txt"), b"one \xff\n  indented\n\n");
    append(&node.path("srv/b/x.txt"), "two\n");
    let files = json!([
        {
            "file_path": "/opt/*.log",
            "log_group_name": "app",
            "log_stream_name": "{instance_id}:{hostname}",
            "timestamp_format": "%Y-%m-%d %H:%M:%S",
            "timezone": "UTC",
            "multi_line_start_pattern": "{timestamp_format}",
            "filters": [{"type": "exclude", "expression": "DEBUG"}],
        },
        {"file_path": "/srv/**.txt", "log_group_name": "srv", "publish_multi_logs": true},
    ]);
    let printed =
        node.dry_run(&json!({"logs": {"logs_collected": {"files": {"collect_list": files}}}}));
    let seen: Vec<_> = printed
        .iter()
        .map(|event| format!("{} {} {}", event.group, event.stream, event.message))
        .collect();
    let wanted = [
        format!("app i-1_n {head} old"),
        format!("app i-1_n {head} new\nand more"),
        "srv i-1_srv_a_x.txt one \u{fffd}\n  indented\n".to_owned(),
        "srv i-1_srv_b_x.txt two".to_owned(),
    ];
    assert_eq!(
        (seen, printed[0].timestamp),
        (wanted.into(), time.as_millisecond())
    );
}

#[test]
fn files_in_other_encodings_give_the_same_records() {
    // In UTF-16, the bytes of "上" and "ਊĀ" include a newline's. The file is longer than one read.
    let record = "{上ਊĀ 😀\r\n".to_owned() + &"}".repeat(100);
    let count = 2000;
    let text = format!("\u{feff}{}", format!("{record}\r\n").repeat(count));
    let utf16 = |unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect::<Vec<_>>();
    let wanted = vec![record.replace('\r', ""); count];
    for (encoding, bytes, wanted) in [
        ("UTF-8", text.clone().into_bytes(), wanted.clone()),
        ("utf-16", utf16(u16::to_le_bytes), wanted.clone()),
        ("utf-16be", utf16(u16::to_be_bytes), wanted),
        ("utf-16le", b"{\0a".to_vec(), vec!["{a".to_owned()]),
        (
            "windows-1252",
            b"{caf\xe9\n\x80}".to_vec(),
            vec!["{café\n€}".to_owned()],
        ),
        (
            "shift_jis",
            b"{\x96\x7b\n\x96\x7b\n{\x96\n".to_vec(),
            vec!["{本\n本".to_owned(), "{\u{fffd}".to_owned()],
        ),
    ] {
        let node = Node::new();
        append(&node.path("app.log.1"), &bytes);
        append(&node.path("app.log.2.gz"), gzip(&bytes));
        // An unfinished last line is waited for, unless its file is old.
        let rotated = std::fs::File::options()
            .write(true)
            .open(node.path("app.log.1"))
            .unwrap();
        rotated
            .set_modified(std::time::SystemTime::now() - std::time::Duration::from_secs(60))
            .unwrap();
        let files = json!([
            {"file_path": "/app.log", "encoding": encoding, "multi_line_start_pattern": "^{"}
        ]);
        let printed =
            node.dry_run(&json!({"logs": {"logs_collected": {"files": {"collect_list": files}}}}));
        let seen = printed.iter().map(|event| &event.message);
        assert!(
            seen.eq(wanted.iter().chain(&wanted)),
            "{encoding}: {} of {:?}",
            printed.len(),
            printed.last()
        );
    }
}

#[cfg(unix)]
#[test]
fn turning_the_dataplane_off_leaves_out_its_containers() {
    let node = Node::new();
    for pod in ["aws-node-x", "kube-proxy-x", "coredns-x"] {
        node.container("kube-system", pod).write(pod);
    }
    assert_eq!(
        logs(&node.dry_run(&json!({"joiner": {"logs": {"dataplane": {"enabled": false}}}}))),
        ["coredns-x"]
    );
}
