//! The agent's released flags, exit statuses, JSON keys and metrics.

use joiner_testbed::released::{Interface, fixture, read_fixture};
use joiner_testbed::{eventually, free_port, http_get};
use serde_json::{Value, json};

use crate::node::{Node, agent};
use crate::running::Site;

fn assert_has_released_keys(name: &str, printed: &[u8]) {
    let released: Value =
        serde_json::from_str(&read_fixture(&format!("output/{name}.json"))).unwrap();
    let printed: Value = serde_json::from_slice(printed).unwrap();
    Interface::of_json(name, &printed).assert_includes(&Interface::of_json(name, &released));
}

#[test]
fn every_released_flag_keeps_its_variable_and_default() {
    Interface::of_help("joiner-agent", &agent).assert_includes_list("agent-flags");
}

#[test]
fn check_prints_the_released_keys() {
    let mut check = agent();
    check
        .args(["check", "-o", "json"])
        .arg(fixture("agent/billed.json"));
    assert_has_released_keys("agent-check", &check.output().unwrap().stdout);
}

#[test]
fn a_dry_run_prints_the_released_keys() {
    let node = Node::new();
    node.container("shop", "web").write("hello");
    let output = node.run().args(["--dry-run", "--once"]).output().unwrap();
    assert_has_released_keys("agent-dry-run", &output.stdout);
}

#[test]
fn exit_statuses_keep_their_meaning() {
    let site = Site::new();
    let check = |config: Value, flags: &[&str]| {
        let output = agent()
            .arg("check")
            .arg(site.node.config(&config))
            .args(flags)
            .output();
        output.unwrap().status.code()
    };
    assert_eq!(check(json!({"unknown": 1}), &[]), Some(0));
    assert_eq!(check(json!({"unknown": 1}), &["--strict"]), Some(1));
    assert_eq!(check(json!({"logs": 1}), &[]), Some(2));
    assert_eq!(check(json!({}), &["--no-such-flag"]), Some(2));

    site.node.container("shop", "web").write("never sent");
    site.cloudwatch
        .service()
        .fail(|_, _| Some("ServiceUnavailable"));
    let mut running = site.start(&["--shutdown-seconds", "1"]);
    joiner_testbed::until("a failed call", || site.cloudwatch.service().faults > 0);
    assert_eq!(running.terminate().code(), Some(3));
}

#[test]
fn every_released_metric_is_documented_with_its_labels() {
    Interface::of_metrics_page("agent-own-metrics.md").assert_includes_list("agent-metrics");
}

#[test]
fn a_running_agent_serves_the_released_series() {
    let site = Site::new();
    let port = free_port();
    let _agent = site.start(&["--listen", &format!("127.0.0.1:{port}")]);
    let (_, scrape) = eventually("a scrape", || http_get(port, "/metrics"));
    Interface::of_scrape(&scrape).assert_includes_list("agent-series");
}
