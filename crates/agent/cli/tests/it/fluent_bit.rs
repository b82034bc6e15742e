//! A converted configuration sends what Fluent Bit sends.
//!
//! Each configuration in `fluent_bit/` has a `.jsonl` beside it, with the group, stream and message
//! of each event that Fluent Bit 4.2.8 sent for the logs of `node.yaml`. The containers' id is
//! shortened there.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use axum::Router;
use axum::routing::get;
use joiner_fluent_bit::{Severity, Shipper, Variable, convert};
use joiner_testbed::Loopback;
use serde_json::{Value, json};

use crate::node::{Node, append};
use crate::running::Site;

fn read(name: &str) -> String {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/it/fluent_bit");
    fs::read_to_string(folder.join(name)).unwrap()
}

fn converted(name: &str) -> Value {
    let (path, text, parsers) = (format!("/c/{name}"), read(name), read("parsers.conf"));
    let shipper = Shipper {
        name: "fluent-bit",
        command: vec!["-c".into(), path.clone()],
        files: BTreeMap::from([(&*path, &*text), ("/c/parsers.conf", &*parsers)]),
        variable: &|name| (name == "NODE").then_some(Variable::NodeName),
        node_path: &|path| Some(path.to_owned()),
        region: Some("us-east-1"),
    };
    let conversion = convert(&shipper).unwrap();
    for finding in &conversion.findings {
        assert_ne!(finding.severity, Severity::Blocker, "{finding:?}");
    }
    conversion.config
}

/// Writes the logs of `node.yaml`, and returns its pods.
fn fill(node: &Node) -> Vec<Value> {
    let described: Value = serde_saphyr::from_str(&read("node.yaml")).unwrap();
    for (path, text) in described["files"].as_object().unwrap() {
        append(&node.path(&path[1..]), text.as_str().unwrap());
    }
    let add = |pod: &Value| {
        let [namespace, name] = ["namespace", "name"].map(|key| pod[key].as_str().unwrap());
        let log = node.container(namespace, name).log;
        for line in pod["lines"].as_array().unwrap() {
            append(
                &log,
                format!("2025-03-04T05:06:07.5Z {}\n", line.as_str().unwrap()),
            );
        }
        let mut metadata = pod.clone();
        metadata["uid"] = "uid-1".into();
        let status = json!({"name": "app", "image": "app:1", "imageID": "app@sha256:ab"});
        json!({
            "metadata": metadata,
            "spec": {"nodeName": "n", "containers": [{"name": "app", "image": "app:1"}]},
            "status": {"podIP": "10.0.0.7", "containerStatuses": [status]},
        })
    };
    described["pods"]
        .as_array()
        .unwrap()
        .iter()
        .map(add)
        .collect()
}

fn compare(name: &str) {
    let node = Node::new();
    let pods = json!({"items": fill(&node)}).to_string();
    let kubelet = Loopback::serve(Router::new().route("/pods", get(pods)));
    let mut command = node.run();
    command.args(["--dry-run", "--once", "--kubelet-url", &kubelet.endpoint()]);
    command.arg("--config").arg(node.config(&converted(name)));
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let printed = String::from_utf8(output.stdout).unwrap();
    let events = printed.lines().map(|line| {
        let event: Value = serde_json::from_str(line).unwrap();
        let record = serde_json::from_str(event["message"].as_str().unwrap()).ok();
        let record = record.filter(Value::is_object);
        let message = record.as_ref().unwrap_or(&event["message"]);
        json!([event["logGroupName"], event["logStreamName"], message])
    });
    let recorded = read(&format!("{}.jsonl", name.split('.').next().unwrap()));
    let wanted = recorded.lines().map(|it| serde_json::from_str(it).unwrap());
    assert_eq!(sorted(events), sorted(wanted));
}

fn sorted(events: impl Iterator<Item = Value>) -> Vec<String> {
    let spell = |mut event: Value| {
        event.sort_all_objects();
        event.to_string()
    };
    let mut lines: Vec<_> = events.map(spell).collect();
    lines.sort();
    lines
}

#[test]
fn annotations_count_exactly_where_fluent_bit_saw_them() {
    compare("annotations.conf");
}

#[test]
fn filters_drop_and_reshape_the_same_records() {
    compare("fields.conf");
}

#[test]
fn tags_lead_to_the_same_groups_and_streams() {
    compare("tags.conf");
}

#[test]
fn lines_become_the_same_records() {
    compare("lines.conf");
}

#[test]
fn yaml_with_processors_sends_the_same() {
    compare("pipeline.yaml");
}

#[test]
fn an_initial_retention_leaves_existing_groups_alone() {
    let site = Site::new();
    for (namespace, days) in [("old", -1), ("new", 7)] {
        site.node.container("old", namespace).write("hello");
        site.node.container(namespace, "web").write("hello");
        let route = json!({
            "name": "all",
            "log_group_name": "/{namespace}",
            "log_stream_name": "{pod}",
            "initial_retention_in_days": days,
        });
        let config = json!({"joiner": {"logs": {"routes": [route]}}});
        site.once(&["--config", site.node.config(&config).to_str().unwrap()]);
    }
    let service = site.cloudwatch.service();
    let days = ["/old", "/new"].map(|name| service.groups[name].retention_days);
    assert_eq!(days, [None, Some(7)]);
}
