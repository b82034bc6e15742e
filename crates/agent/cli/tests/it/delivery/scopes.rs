//! CloudWatch's errors, as the program sorts them into their scopes.

use std::io::Write;
use std::net::TcpStream;

use joiner_testbed::{eventually, free_port, until};
use serde_json::json;

use super::APPLICATION;
use crate::running::Site;

#[test]
fn an_existing_stream_goes_on_while_creating_others_is_throttled() {
    let site = Site::new();
    let old = site.node.container("shop", "old");
    old.write("before");
    let config = site
        .node
        .config(&json!({"logs": {"force_flush_interval": 0}}));
    let _agent = site.start(&["--config", config.to_str().unwrap()]);
    site.wait_for("before");
    site.cloudwatch
        .service()
        .fail(|action, _| (action == "CreateLogStream").then_some("Throttling"));
    (0..30).for_each(|pod| {
        site.node
            .container("shop", &format!("new-{pod}"))
            .write("new")
    });
    until("each to be throttled", || {
        site.cloudwatch.service().faults >= 30
    });
    old.write("meanwhile");
    site.wait_for("meanwhile");
    site.cloudwatch.service().recover();
    until("the new ones", || site.logs().len() == 32);
}

#[test]
fn stopping_waits_for_no_denied_group_and_the_next_run_sends_its_lines() {
    let site = Site::new();
    let ended = site.node.container("shop", "job");
    ended.write("denied and deleted");
    site.node.container("shop", "web").write("denied");
    let healthy = site.node.container("kube-system", "kube-proxy-1");
    healthy.write("healthy");
    site.cloudwatch
        .service()
        .fail(|_, group| (group == APPLICATION).then_some("AccessDenied"));
    let mut agent = site.start(&["--shutdown-seconds", "3600"]);
    site.wait_for("healthy");
    ended.delete();
    healthy.write("healthy to the end");
    assert_eq!(agent.terminate().code(), Some(3));
    assert_eq!(site.logs(), ["healthy", "healthy to the end"]);
    site.cloudwatch.service().recover();
    site.once(&[]);
    let mut logs = site.logs();
    logs.sort();
    let all = [
        "denied",
        "denied and deleted",
        "healthy",
        "healthy to the end",
    ];
    assert_eq!(logs, all);
}

#[test]
fn invalid_calls_cost_only_the_event_that_is_to_blame() {
    let site = Site::new();
    let container = site.node.container("shop", "web");
    for line in ["one", "two", "poison", "three"] {
        container.write(line);
    }
    let mut calls = 0;
    site.cloudwatch.service().poison = Some("poison");
    site.cloudwatch.service().fail(move |action, _| {
        calls += usize::from(action == "PutLogEvents");
        (action == "PutLogEvents" && calls <= 4).then_some("InvalidParameter")
    });
    assert!(site.once(&[]).contains("dropped 1 events"));
    let mut logs = site.logs();
    logs.sort();
    assert_eq!(logs, ["one", "three", "two"]);
}

#[test]
fn a_healthy_group_of_embedded_metrics_passes_any_number_of_denied_ones() {
    let site = Site::new();
    let port = free_port();
    site.cloudwatch
        .service()
        .fail(|_, group| group.starts_with("denied").then_some("AccessDenied"));
    let emf = json!({"service_address": format!("tcp://127.0.0.1:{port}")});
    let config = site
        .node
        .config(&json!({"logs": {"metrics_collected": {"emf": emf}}}));
    let _agent = site.start(&["--only", "metrics", "--config", config.to_str().unwrap()]);
    let mut stream = eventually("the listener", || {
        TcpStream::connect(("127.0.0.1", port)).ok()
    });
    let mut send = |group: &str| {
        let directive =
            json!({"Namespace": "shop", "Dimensions": [[]], "Metrics": [{"Name": "n"}]});
        let metadata = json!({
            "Timestamp": jiff::Timestamp::now().as_millisecond(),
            "LogGroupName": group,
            "CloudWatchMetrics": [directive],
        });
        let record = json!({"_aws": metadata, "n": 1});
        stream.write_all(format!("{record}\n").as_bytes()).unwrap();
    };
    (0..300).for_each(|group| send(&format!("denied-{group}")));
    until("each to be denied", || {
        site.cloudwatch.service().calls.len() >= 300
    });
    (0..100).for_each(|_| send("healthy"));
    until("the healthy records", || {
        site.cloudwatch.service().events().count() == 100
    });
}
