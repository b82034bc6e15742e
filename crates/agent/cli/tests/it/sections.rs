//! A bad section of the configuration stops its own signal and no other.

use joiner_testbed::{eventually, free_port, http_get};
use serde_json::{Value, json};

use crate::node::{Node, append, cri};
use crate::running::Site;

/// Returns the exit status, the printed records and the log of one run.
fn once(config: &Value, only: &str) -> (Option<i32>, String, String) {
    let node = Node::new();
    append(&node.container("shop", "web").log, cri("F", "a secret"));
    let output = node
        .run()
        .args(["--dry-run", "--once", "--only", only, "--config"])
        .arg(node.config(config))
        .output()
        .unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (
        output.status.code(),
        text(output.stdout),
        text(output.stderr),
    )
}

#[test]
fn logs_go_on_whichever_other_section_is_bad() {
    let collected = |section| json!({"logs": {"metrics_collected": section}});
    let files = json!({"files": {"collect_list": [{"file_path": "relative.log"}]}});
    for (config, message) in [
        (
            collected(json!({"prometheus": {}})),
            "logs.metrics_collected.prometheus is left out: /etc/prometheusconfig/prometheus.yaml",
        ),
        (
            collected(json!({"emf": {"service_address": "nowhere"}})),
            "logs.metrics_collected.emf is left out",
        ),
        (
            json!({"metrics": {"namespace": "AWS/"}}),
            "metrics is left out",
        ),
        (
            json!({"traces": {"endpoint_override": "ftp://a"}}),
            "traces is left out",
        ),
        (
            json!({"logs": {"logs_collected": files}}),
            "files is left out",
        ),
        (
            json!({
                "logs": {"metrics_collected": {"kubernetes": {}}},
                "joiner": {"metrics": {"filters": {"exclude_metrics": 1}}},
            }),
            "joiner.metrics is left out",
        ),
    ] {
        let (code, records, log) = once(&config, "logs,metrics");
        assert!(records.contains("a secret"), "{config}: {log}");
        assert!(
            log.contains(message) && !log.contains("Container Insights"),
            "{log}"
        );
        assert_eq!(code, Some(2), "{log}");
    }
}

#[test]
fn nothing_is_sent_without_its_redaction_or_with_a_bad_shared_key() {
    for own in [
        json!({"redact": [{"expression": "secret("}]}),
        json!({"retention_in_days": 2}),
    ] {
        let (code, records, log) = once(&json!({"joiner": {"logs": own}}), "logs");
        assert_eq!((code, &*records), (Some(2), ""), "{log}");
        assert!(log.contains("line 1"), "{log}");
    }
}

#[test]
fn a_running_agent_is_not_ready_and_names_each_bad_section() {
    let site = Site::new();
    append(&site.node.container("shop", "web").log, cri("F", "shipped"));
    let config = site.node.config(&json!({
        "logs": {"force_flush_interval": 0, "metrics_collected": {"prometheus": {}}},
        "traces": {"concurrency": "many"},
    }));
    let port = free_port();
    let mut command = site.command(&["--only", "logs,metrics,traces", "--listen"]);
    command.arg(format!("127.0.0.1:{port}"));
    let _agent = site.spawn(command.arg("--config").arg(config));
    site.wait_for("shipped");
    let (status, body) = eventually("its health", || http_get(port, "/readyz"));
    let health: Value = serde_json::from_str(&body).unwrap();
    let problems = &health["problems"];
    assert_eq!(status, 503);
    assert!(problems["traces"].is_string(), "{problems}");
    assert!(problems["logs.metrics_collected.prometheus"].is_string());
}
