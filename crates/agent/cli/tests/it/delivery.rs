//! The program against the rules and the failures of CloudWatch Logs.

mod access;
mod health;
mod scopes;

use std::fs;

use jiff::{SignedDuration, Timestamp};
use joiner_testbed::{eventually, free_port, http_get, until};
use serde_json::json;

use crate::node::{append, cri};
use crate::running::Site;

const APPLICATION: &str = "/aws/containerinsights/c/application";

fn at(hours: i64, text: &str) -> String {
    format!(
        "{} stdout F {text}\n",
        Timestamp::now() + SignedDuration::from_hours(hours)
    )
}

fn has_metric(port: u16, line: &str) -> bool {
    http_get(port, "/metrics")
        .is_some_and(|(_, text)| text.contains(&format!("joiner_agent_{line}")))
}

#[test]
fn odd_times_many_lines_and_throttling_break_no_rule_and_lose_nothing() {
    let site = Site::new();
    let container = site.node.container("shop", "web");
    let odd = [
        at(0, "now"),
        at(-30, "yesterday"),
        at(-24 * 20, "ancient"),
        at(5, "future"),
        at(-1, "out of order"),
    ];
    append(
        &container.log,
        odd.concat()
            + &(0..12_000)
                .map(|number| cri("F", &number.to_string()))
                .collect::<String>(),
    );
    let mut random = fastrand::Rng::with_seed(1);
    site.cloudwatch.service().fail(move |_, _| {
        [
            Some("Throttling"),
            Some("ServiceUnavailable"),
            None,
            None,
            None,
        ][random.usize(..5)]
    });
    site.once(&[]);
    let mut logs = site.logs();
    assert_eq!(logs.len(), 12_005);
    logs.sort();
    logs.dedup();
    assert!(logs.len() == 12_005 && site.cloudwatch.service().faults > 0);
}

#[test]
fn a_deleted_group_comes_back_with_its_settings_and_expired_events_are_counted() {
    let site = Site::new();
    let port = free_port();
    let container = site.node.container("shop", "web");
    container.write("first");
    let settings = [
        "--retention-days",
        "1",
        "--log-class",
        "infrequent_access",
        "--kms-key-id",
        "arn:key",
    ];
    let agent = site.spawn(
        site.command(&settings)
            .args(["--listen", &format!("127.0.0.1:{port}")]),
    );
    site.wait_for("first");
    site.cloudwatch.service().groups.clear();
    append(&container.log, at(-25, "expired") + &at(-23, "second"));
    site.wait_for("second");
    let group = site.cloudwatch.service().groups[APPLICATION].clone();
    let settings = (
        group.retention_days,
        group.class.as_deref(),
        group.kms_key_id.as_deref(),
    );
    assert_eq!(
        settings,
        (Some(1), Some("INFREQUENT_ACCESS"), Some("arn:key"))
    );
    until("the count", || {
        has_metric(port, "logs_dropped_events_total{reason=\"expired\"} 1\n")
    });
    until("the log", || {
        agent
            .log()
            .contains("dropped 1 events: CloudWatch found them older than the group's retention")
    });
}

#[test]
fn a_denied_action_is_reported_and_holds_back_only_its_group() {
    let site = Site::new();
    let port = free_port();
    site.node.container("shop", "web").write("denied at first");
    site.node
        .container("kube-system", "kube-proxy-1")
        .write("allowed");
    site.cloudwatch.service().fail(|action, group| {
        (action == "CreateLogGroup" && group == APPLICATION).then_some("AccessDenied")
    });
    let _agent = site.start(&["--listen", &format!("127.0.0.1:{port}")]);
    site.wait_for("allowed");
    until("the count", || {
        has_metric(port, "aws_denied_total{action=\"logs:CreateLogGroup\"}")
    });
    let (_, report) = eventually("not to be ready", || {
        http_get(port, "/readyz").filter(|(code, _)| *code == 503)
    });
    assert!(
        report.contains(&format!("logs:CreateLogGroup on {APPLICATION} is denied")),
        "{report}"
    );
    assert!(
        http_get(port, "/healthz").is_some_and(|(code, _)| code == 200)
            && !has_metric(port, "logs_lag_bytes 0\n")
    );
    site.cloudwatch.service().recover();
    site.wait_for("denied at first");
    until("to be ready", || {
        http_get(port, "/readyz").is_some_and(|(code, _)| code == 200)
    });
}

#[test]
fn stopping_flushes_and_the_next_run_repeats_nothing() {
    let site = Site::new();
    let container = site.node.container("shop", "web");
    container.write("first");
    let config = site
        .node
        .config(&json!({"logs": {"force_flush_interval": 3600}}));
    let mut agent = site.start(&["--config", config.to_str().unwrap()]);
    site.wait_for("first");
    append(
        &container.log,
        cri("F", "a.Exception") + &cri("F", "\tat a.B") + &cri("P", "last words"),
    );
    site.node.container("shop", "zealot").write("just started");
    assert!(agent.terminate().success());
    site.once(&[]);
    assert_eq!(
        site.logs(),
        [
            "first",
            "a.Exception\n\tat a.B",
            "last words",
            "just started"
        ]
    );
}

#[test]
fn stopping_in_an_outage_gives_up_in_time_and_the_next_run_sends_a_deleted_pods_lines() {
    let site = Site::new();
    let container = site.node.container("shop", "web");
    container.write("kept");
    site.cloudwatch
        .service()
        .fail(|_, _| Some("ServiceUnavailable"));
    let mut agent = site.start(&["--shutdown-seconds", "2"]);
    until("a failed call", || site.cloudwatch.service().faults > 0);
    container.delete();
    assert_eq!(agent.terminate().code(), Some(3));
    site.cloudwatch.service().recover();
    site.once(&[]);
    assert_eq!(site.logs(), ["kept"]);
}

#[test]
fn a_corrupt_checkpoint_and_an_unwritable_state_folder_are_named_and_lose_no_line() {
    let site = Site::new();
    let container = site.node.container("shop", "web");
    container.write("one");
    site.once(&[]);
    let checkpoints = site.node.path("state/logs/checkpoints");
    fs::write(
        &checkpoints,
        fs::read_to_string(&checkpoints)
            .unwrap()
            .replace("\"offset\":", "\"offset\":1"),
    )
    .unwrap();
    container.write("two");
    assert!(
        site.once(&[])
            .contains(&format!("{} is corrupt at line 2", checkpoints.display()))
    );
    assert!(site.logs().contains(&"two".to_owned()));

    // Permissions do not stop root, but a file in the folder's place does.
    fs::remove_dir_all(site.node.path("state")).unwrap();
    fs::write(site.node.path("state"), "").unwrap();
    container.write("three");
    assert!(site.once(&[]).contains(&format!(
        "cannot write checkpoints to {}",
        checkpoints.display()
    )));
    assert!(site.logs().contains(&"three".to_owned()));
}

#[test]
fn a_second_agent_waits_for_the_first_to_leave_the_state_folder() {
    let site = Site::new();
    let container = site.node.container("shop", "web");
    container.write("first");
    let mut first = site.start(&[]);
    site.wait_for("first");
    let second = site.start(&[]);
    until("the second to wait", || {
        second.log().contains("waiting for another joiner-agent")
    });
    first.terminate();
    container.write("second");
    site.wait_for("second");
    assert_eq!(site.logs(), ["first", "second"]);
}
