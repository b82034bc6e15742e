//! Routes that depend on a pod's labels and annotations, from a real API server or a
//! stand-in for the kubelet.

use std::sync::{Arc, Mutex};

use axum::routing::get;
use axum::{Json, Router};
use joiner_testbed::{ControlPlane, Loopback};
use serde_json::{Value, json};

use super::{config, route};
use crate::node::append;
use crate::running::Site;

#[test]
fn labels_choose_routes_and_annotations_opt_out_or_name_a_parser() {
    let plane = ControlPlane::start_api_server();
    let site = Site::new();
    let rules = json!([{"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]},
        {"apiGroups": [""], "resources": ["nodes"], "verbs": ["get"]}]);
    let kubeconfig = plane.account("default", rules);
    let long = "x".repeat(500);
    let pods = [
        ("quiet", "a", json!({"fluentbit.io/exclude": "true"})),
        (
            "half",
            "a",
            json!({"fluentbit.io/exclude_stderr-app": "true"}),
        ),
        (
            "parsed",
            "a",
            json!({"fluentbit.io/parser_stdout": "logfmt", "note": long}),
        ),
        (
            "plain",
            "b",
            json!({"fluentbit.io/exclude": "true", "fluentbit.io/parser": "logfmt"}),
        ),
    ];
    for (name, team, annotations) in &pods {
        let pod = json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {
                "name": name,
                "namespace": "default",
                "labels": {"example.com/team": team},
                "annotations": annotations,
            },
            "spec": {"nodeName": "n", "containers": [{"name": "app", "image": "web:1"}]},
        });
        plane.apply(&pod.to_string());
        let uid = plane.kubectl(&["get", "pod", name, "--output=jsonpath={.metadata.uid}"]);
        let container = site.node.container_of("default", name, &uid);
        for stream in ["stdout", "stderr"] {
            let line = format!("{:.9} {stream} F n={name}\n", jiff::Timestamp::now());
            append(&container.log, line);
        }
    }
    let keys = json!({
        "match": {"labels": {"example.com/team": "a"}},
        "exclude_annotation": true,
        "steps": [
            {"parse": {"annotation_parsers": ["*"]}},
            {"add_kubernetes": {"labels": true, "annotations": true}},
        ],
        "log_group_name": "/team/{labels.example.com/team}",
        "retention_in_days": 7,
    });
    let config = site.node.config(&config(&[route("r", keys)]));
    let config = config.to_str().unwrap();
    let blind = site.command(&["--once", "--config", config]).output();
    let error = String::from_utf8(blind.unwrap().stderr).unwrap();
    assert!(error.contains("need --kubeconfig"), "{error}");
    site.once(&[
        "--config",
        config,
        "--kubeconfig",
        kubeconfig.to_str().unwrap(),
    ]);

    let records = site.records();
    let describe = |record: &Value| {
        let routed = record["kubernetes"]["labels"]["example.com/team"] == "a";
        let parsed = record.get("n").is_some();
        format!("{} {} {routed} {parsed}", record["log"], record["stream"]).replace('"', "")
    };
    let mut found: Vec<_> = records.iter().map(describe).collect();
    found.sort();
    let wanted = [
        "n=half stdout true false",
        "n=parsed stderr true false",
        "n=parsed stdout true true",
        "n=plain stderr false false",
        "n=plain stdout false false",
    ];
    assert_eq!(found, wanted);
    let parsed = records.iter().find(|record| record["n"] == "parsed");
    assert_eq!(parsed.unwrap()["kubernetes"]["annotations"]["note"], long);
    let service = site.cloudwatch.service();
    assert_eq!(service.groups["/team/a"].retention_days, Some(7));
}

#[test]
fn the_last_flush_ships_nothing_of_a_new_pod_that_has_opted_out() {
    let site = Site::new();
    let pod = |name: &str, excluded: &str| {
        json!({
            "metadata": {
                "name": name,
                "namespace": "default",
                "uid": name,
                "annotations": {"fluentbit.io/exclude": excluded},
            },
            "spec": {"containers": [{"name": "app", "image": "web:1"}]},
            "status": {
                "containerStatuses": [{"name": "app", "image": "web:1", "imageID": "web@sha256:ab"}],
            },
        })
    };
    let pods = Arc::new(Mutex::new(vec![pod("open", "false")]));
    let listed = pods.clone();
    let list = move || async move { Json(json!({"items": *listed.lock().unwrap()})) };
    let kubelet = Loopback::serve(Router::new().route("/pods", get(list)));
    let write = |name: &str| site.node.container_of("default", name, name).write(name);
    write("open");
    let routes = [route("r", json!({"exclude_annotation": true}))];
    let config = site.node.config(&config(&routes));
    let config = config.to_str().unwrap();
    let mut agent = site.start(&["--config", config, "--kubelet-url", &kubelet.endpoint()]);
    site.wait_for("open");
    pods.lock().unwrap().push(pod("quiet", "true"));
    write("quiet");
    agent.terminate();
    assert_eq!(site.logs(), ["open"]);
}
