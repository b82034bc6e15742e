//! Today's agent goes on from the checkpoints, the spool and the ConfigMap that the release left.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::path::Path;
use std::sync::mpsc;

use flate2::read::GzDecoder;
use joiner_testbed::released::{fixture, read_fixture};
use joiner_testbed::{ControlPlane, aws_variables, objects::list_of};
use serde_json::{Value, json};

use crate::node::{Node, agent, append};
use crate::running::Site;

const ROTATED: &str = "0.log.20260101-000001.gz";
const SPOOLED: &str = "spool/000000000000.gz";
const JOURNAL: &[u8] = include_bytes!("../../journals/first.journal.gz");

fn gunzip(packed: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    GzDecoder::new(packed).read_to_end(&mut bytes).unwrap();
    bytes
}

fn copy_fixture(name: &str, to: &Path) {
    append(to, fs::read(fixture(&format!("agent/{name}"))).unwrap());
}

/// Ships the logs that the release had shipped and one new line in each file, and returns the
/// messages that arrive.
fn ship_again(with_checkpoints: bool) -> Vec<String> {
    let site = Site::new();
    let node = &site.node;
    let container = node.container("shop", "web");
    let plain = node.path("var/log/app.log");
    let journal = node.path(&format!(
        "var/log/journal/{}/system@1.journal",
        "a".repeat(32)
    ));
    copy_fixture("logs/0.log", &container.log);
    copy_fixture(
        &format!("logs/{ROTATED}"),
        &container.log.with_file_name(ROTATED),
    );
    copy_fixture("logs/app.log", &plain);
    append(&journal, gunzip(JOURNAL));
    if with_checkpoints {
        copy_fixture("state/checkpoints", &node.path("state/logs/checkpoints"));
    }
    container.write("new in the container");
    append(&plain, "new in the file\n");

    site.once(&["--config", fixture("agent/config.json").to_str().unwrap()]);
    site.cloudwatch
        .service()
        .events()
        .map(|event| event.message.clone())
        .collect()
}

#[test]
fn checkpoints_repeat_no_line_and_skip_no_new_one() {
    let sent = ship_again(true);
    assert_eq!(sent.len(), 2, "{sent:#?}");
    assert!(
        sent.iter().all(|message| message.contains("new in the")),
        "{sent:#?}"
    );

    let without = ship_again(false).concat();
    for old in [
        "\"first\"",
        "\"fourth\"",
        "plain second",
        "kubelet started",
        "session opened",
    ] {
        assert!(
            without.contains(old),
            "only the checkpoints hold back {old}: {without}"
        );
    }
}

/// Accepts every call, and passes on its body. The strict CloudWatch cannot serve here, because it
/// turns away events that are over 14 days old, as a fixture's are.
fn accept_every_call() -> (String, mpsc::Receiver<Vec<u8>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    let (sender, bodies) = mpsc::channel();
    std::thread::spawn(move || {
        for mut connection in listener.incoming().flatten() {
            let mut request = BufReader::new(&connection);
            let head = request.by_ref().lines().map_while(Result::ok);
            let head: Vec<_> = head.take_while(|line| !line.is_empty()).collect();
            let length = head
                .iter()
                .find_map(|line| line.strip_prefix("content-length: "));
            let mut body = vec![0; length.unwrap().parse().unwrap()];
            request.read_exact(&mut body).unwrap();
            sender.send(body).unwrap();
            let answer = "HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: 2\r\n\r\n{}";
            connection.write_all(answer.as_bytes()).unwrap();
        }
    });
    (endpoint, bodies)
}

#[test]
fn a_spooled_batch_is_delivered_and_then_deleted() {
    let node = Node::new();
    let spooled = node.path(&format!("state/logs/{SPOOLED}"));
    copy_fixture(&format!("state/{SPOOLED}"), &spooled);
    let content = String::from_utf8(gunzip(&fs::read(&spooled).unwrap())).unwrap();
    let (_header, stored) = content.split_once('\n').unwrap();
    assert!(stored.contains("last words"), "{stored}");

    let (endpoint, bodies) = accept_every_call();
    let output = node
        .run()
        .envs(aws_variables(&endpoint))
        .arg("--once")
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    let sent = bodies
        .try_iter()
        .map(|body| serde_json::from_slice::<Value>(&body).unwrap());
    assert_eq!(
        Vec::from_iter(sent),
        [serde_json::from_str::<Value>(stored).unwrap()]
    );
    assert!(!spooled.exists());
}

#[test]
fn events_up_to_the_stored_resource_version_are_not_sent_again() {
    let plane = ControlPlane::start_api_server();
    let stored: Value =
        serde_json::from_str(&read_fixture("agent/joiner-agent-events.json")).unwrap();
    let number = |version: &Value| version.as_str().unwrap().parse::<u64>().unwrap();
    let position = number(&stored["data"]["resourceVersion"]);
    let report = |name: &str| {
        let event = json!({
            "apiVersion": "v1", "kind": "Event", "metadata": {"name": name}, "message": name,
            "involvedObject": {"kind": "Pod", "namespace": "default", "name": "web"},
        });
        plane.apply(&event.to_string());
        let event = plane
            .get(&format!("/api/v1/namespaces/default/events/{name}"))
            .unwrap();
        number(&event["metadata"]["resourceVersion"])
    };
    let before = report("before-the-upgrade");
    assert!(
        before < position,
        "a new API server is past the stored version already"
    );
    // Each write takes this API server one version nearer to the one that the release had reached.
    let filler = |n: u64| {
        json!({
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": n.to_string()},
        })
    };
    plane.apply(&list_of((before..position).map(filler)));
    assert!(
        plane
            .try_kubectl(&["create", "-f", "-"], &stored.to_string())
            .status
            .success()
    );
    report("during-the-upgrade");

    let site = Site::new();
    let mut command = agent();
    command.args(["run", "--only", "cluster", "--cluster-name", "c"]);
    command
        .arg("--kubeconfig")
        .arg(plane.kubeconfig())
        .arg("--state-dir")
        .arg(site.node.root());
    let mut running = site.spawn(command.envs(aws_variables(&site.cloudwatch.endpoint())));
    site.wait_for("during-the-upgrade");
    running.terminate();
    let repeated = site
        .cloudwatch
        .service()
        .events()
        .any(|it| it.message.contains("before-the"));
    assert!(!repeated);
}
