//! Pods' details, the Node and events, from a real API server.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use joiner_testbed::{ControlPlane, until};
use serde_json::{Value, json};

use crate::node::Node;
use crate::running::Site;

fn status() -> Value {
    let container = json!({
        "name": "app",
        "image": "web:1",
        "imageID": "docker-pullable://web@sha256:ab",
        "ready": true,
        "restartCount": 0,
    });
    json!({"podIP": "10.0.0.7", "containerStatuses": [container]})
}

fn pod(name: &str, labels: &Value) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": "default", "labels": labels},
        "spec": {"nodeName": "n", "containers": [{"name": "app", "image": "web:1"}]},
    })
}

#[test]
fn records_gain_their_pods_details_and_the_region_comes_from_the_node() {
    let plane = ControlPlane::start_api_server();
    let site = Site::new();
    let rules = json!([{"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]},
        {"apiGroups": [""], "resources": ["nodes"], "verbs": ["get"]}]);
    let kubeconfig = plane.account("default", rules);
    let node = json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": "n"},
        "spec": {"providerID": "aws:///eu-west-3b/i-0abc"},
    });
    plane.apply(&node.to_string());
    let run_pod = |name: &str, labels: Value| {
        plane.apply(&pod(name, &labels).to_string());
        let patch = json!({"status": status()}).to_string();
        plane.kubectl(&[
            "patch",
            "pod",
            name,
            "--subresource=status",
            "--type=merge",
            "--patch",
            &patch,
        ]);
        let uid = plane.kubectl(&["get", "pod", name, "--output=jsonpath={.metadata.uid}"]);
        site.node
            .container_of("default", name, &uid)
            .write(&format!("from {name}"));
        uid
    };
    run_pod("secret", json!({"private": "yes"}));
    let uid = run_pod("aws-node-1", json!({"app": "cni"}));
    let config = site.node.config(&json!({
        "joiner": {
            "logs": {"containers": {"exclude_labels": {"private": "*"}, "add_labels": true}},
        },
    }));
    let mut command = site.command(&["--config", config.to_str().unwrap()]);
    let mut agent = site.spawn(
        command
            .env_remove("AWS_REGION")
            .arg("--kubeconfig")
            .arg(kubeconfig),
    );
    site.wait_for("from aws-node-1");
    run_pod("later", json!({}));
    site.wait_for("from later");
    agent.terminate();

    assert_eq!(site.logs(), ["from later", "from aws-node-1"]);
    let records = site.records();
    let wanted = json!({
        "pod_name": "aws-node-1",
        "namespace_name": "default",
        "pod_id": uid,
        "pod_ip": "10.0.0.7",
        "host": "n",
        "container_name": "app",
        "docker_id": "c0ffee",
        "container_hash": "web@sha256:ab",
        "container_image": "web:1",
        "labels": {"app": "cni"},
    });
    assert_eq!(records[1]["kubernetes"], wanted);
    assert_eq!(
        (&records[1]["az"], &records[1]["ec2_instance_id"]),
        (&json!("eu-west-3b"), &json!("i-0abc"))
    );
    assert_eq!(records[0]["kubernetes"]["container_image"], "web:1");
    assert_eq!(site.cloudwatch.service().region, "eu-west-3");
}

#[test]
fn a_kubelet_that_fails_at_first_is_asked_again() {
    let site = Site::new();
    let kubelet = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", kubelet.local_addr().unwrap());
    let mut web = pod("web", &json!({"ship": "yes"}));
    web["metadata"]["uid"] = "uid-1".into();
    web["status"] = status();
    std::thread::spawn(move || {
        for mut connection in kubelet.incoming().flatten().skip(1) {
            let request: Vec<_> = BufReader::new(&connection)
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty())
                .collect();
            assert_eq!(request[0], "GET /pods HTTP/1.1");
            write!(
                connection,
                "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n{}",
                json!({"items": [web]})
            )
            .unwrap();
        }
    });
    site.node.container("default", "web").write("hello");
    let config = site
        .node
        .config(&json!({"joiner": {"logs": {"containers": {"include_labels": {"ship": "yes"}}}}}));
    let agent = site.start(&["--kubelet-url", &url, "--config", config.to_str().unwrap()]);
    site.wait_for("hello");
    assert_eq!(site.records()[0]["kubernetes"]["pod_ip"], "10.0.0.7");
    assert!(agent.log().contains("cannot ask the kubelet"));
}

#[test]
fn events_and_their_updates_are_shipped_once_by_two_agents_that_come_and_go() {
    let plane = ControlPlane::start_api_server();
    let site = Site::new();
    let rules = json!([
        {"apiGroups": [""], "resources": ["events"], "verbs": ["list", "watch"]},
        {"apiGroups": [""], "resources": ["configmaps"], "verbs": ["get", "create", "patch"]},
        {
            "apiGroups": ["coordination.k8s.io"],
            "resources": ["leases"],
            "verbs": ["get", "create", "update"],
        },
    ]);
    let kubeconfig = plane.account("events", rules);
    // Each has a state folder of its own, as pods on different nodes do.
    let start = |folder: &Node| {
        let mut command = crate::node::agent();
        command
            .args([
                "run",
                "--only",
                "cluster",
                "--cluster-name",
                "c",
                "--kubeconfig",
            ])
            .arg(&kubeconfig);
        command
            .arg("--state-dir")
            .arg(folder.root())
            .envs(joiner_testbed::aws_variables(&site.cloudwatch.endpoint()));
        site.spawn(&mut command)
    };
    let report = |name: &str, count: u32| {
        let event = json!({
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"name": name},
            "count": count,
            "message": format!("seen {name} {count}"),
            "involvedObject": {"kind": "Pod", "namespace": "default", "name": "web"},
        });
        plane.apply(&event.to_string());
    };
    let folders = [Node::new(), Node::new(), Node::new()];
    report("before", 1);
    let mut first = start(&folders[0]);
    site.wait_for("seen before 1");
    let mut second = start(&folders[1]);
    until("the second to start", || second.log().contains("started"));
    report("before", 2);
    site.wait_for("seen before 2");
    assert!(first.terminate().success());
    report("handover", 1);
    site.wait_for("seen handover 1");
    assert!(second.terminate().success());
    report("unwatched", 1);
    let mut third = start(&folders[2]);
    site.wait_for("seen unwatched 1");
    third.terminate();

    let records = site.records();
    let messages = records
        .iter()
        .filter_map(|record| record["log_processed"]["message"].as_str());
    let own: Vec<_> = messages
        .filter_map(|message| message.strip_prefix("seen "))
        .collect();
    assert_eq!(own, ["before 1", "before 2", "handover 1", "unwatched 1"]);

    // Patterns that redact may span keys, so listed and watched events have one order of keys.
    let texts = records.iter().filter_map(|record| record["log"].as_str());
    let sorted = texts.filter(|text| text.starts_with(r#"{"apiVersion":"v1","count":"#));
    assert_eq!(sorted.filter(|text| text.contains("seen ")).count(), 4);
}
