//! `joiner-agent check`, and what `run` refuses to start with.

use std::fs;

use serde_json::json;

use crate::node::{Node, agent};

fn check(bytes: impl AsRef<[u8]>, flags: &[&str]) -> (Option<i32>, String) {
    let node = Node::new();
    fs::write(node.path("a.json"), bytes).unwrap();
    let output = agent()
        .current_dir(node.root())
        .args(["check", "a.json"])
        .args(flags)
        .output()
        .unwrap();
    (
        output.status.code(),
        String::from_utf8(output.stderr).unwrap(),
    )
}

fn with_file(entry: &str) -> String {
    format!(
        "{{\"logs\": {{\"logs_collected\": {{\"files\": {{\"collect_list\": \
         [\n{{{entry}}}]}}}}}}}}"
    )
}

#[test]
fn each_unsupported_key_is_named_however_the_file_was_saved() {
    let config = json!({
        "agent": {"region": "eu-west-1", "run_as_user": "root"},
        "logs": {
            "logs_collected": {
                "files": {"collect_list": [{"file_path": "/a.log", "auto_removal": true}]},
            },
            "metrics_collected": {
                "kubernetes": {"cluster_name": "c", "jmx_container_insights": true},
            },
        },
        "metrics": {"metrics_collected": {"cpu": {}}},
    });
    let keys = [
        "logs.logs_collected.files.collect_list[0].auto_removal",
        "logs.metrics_collected.kubernetes.jmx_container_insights",
        "metrics.metrics_collected.cpu",
    ];
    let warnings = keys
        .map(|key| format!("warning: a.json: {key} is not supported, and is ignored\n"))
        .concat();
    let saved = format!("\u{feff}{config:#}\n").replace('\n', "\r\n");
    let utf16 = saved.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [config.to_string().into_bytes(), saved.into_bytes(), utf16] {
        assert_eq!(check(bytes, &[]), (Some(0), warnings.clone()));
    }
    assert_eq!(check(config.to_string(), &["--strict"]).0, Some(1));
}

#[test]
fn keys_that_ask_for_nothing_missing_get_no_warning_and_a_newer_name_wins() {
    let text = json!({
        "agent": {"run_as_user": "cwagent", "usage_data": false},
        "logs": {
            "metrics_collected": {
                "app_signals": {"hosted_in": "old"},
                "application_signals": {"hosted_in": "new"},
                "kubernetes": {"jmx_container_insights": false},
            },
        },
        "traces": {"traces_collected": {"app_signals": {}}, "local_mode": false},
    })
    .to_string();
    assert_eq!(check(&text, &["--strict"]), (Some(0), String::new()));
    let (file, _) = joiner_agent_base::config::ConfigFile::parse(&text).unwrap();
    let signals = file.logs.metrics_collected.application_signals.unwrap();
    assert_eq!(signals.hosted_in.unwrap(), "new");
    assert!(file.traces.traces_collected.application_signals.is_some());
}

#[test]
fn a_bad_file_is_refused_with_the_place_and_the_cause() {
    let nested = |depth: usize| format!("/{}{}", "{a,".repeat(depth), "}".repeat(depth));
    let cases = [
        (
            with_file(r#""file_path": "/a", "retention_in_days": 10"#),
            &["[0].retention_in_days", "10 days", "line 2"][..],
        ),
        (
            with_file(r#""file_path": "/a", "blacklist": "(""#),
            &["[0].blacklist", "unclosed group", "line 2"],
        ),
        (
            with_file(r#""file_path": "a.log""#),
            &["[0]: file_path", "absolute"],
        ),
        (
            with_file(r#""file_path": "/a", "log_group_name": "a b""#),
            &["[0]: log_group_name", "\"a b\""],
        ),
        (
            with_file(r#""file_path": "/a", "timestamp_format": "%Q""#),
            &["[0]: timestamp_format", "%Q"],
        ),
        (
            with_file(r#""file_path": "/a", "encoding": "utf-7""#),
            &["[0].encoding", "not an encoding", "line 2"],
        ),
        (
            with_file(r#""file_path": "/a", "multi_line_start_pattern": "^{timestamp_format}""#),
            &["[0]: multi_line_start_pattern", "needs a timestamp_format"],
        ),
        (
            with_file(r#""file_path": "/a","#),
            &["not valid JSON", "trailing comma", "line 2"],
        ),
        (
            with_file(&format!(r#""file_path": "{}""#, nested(300))),
            &["[0]: file_path"],
        ),
        (
            with_file(&format!(r#""file_path": "{}""#, nested(100_000))),
            &["[0]: file_path", "4096 bytes"],
        ),
        (
            json!({"joiner": {"logs": {"include_namespaces": [nested(100_000)]}}}).to_string(),
            &["include_namespaces", "4096 bytes"],
        ),
        (with_file(""), &["missing field `file_path`"]),
        ("logs: {}".to_owned(), &["JSON object"]),
        (
            format!("{{\"a\": \"{}\"}}", "a".repeat(2 << 20)),
            &["limit of 1 MiB"],
        ),
    ];
    for (text, parts) in cases {
        let (code, message) = check(text, &[]);
        assert!(
            code == Some(2) && message.starts_with("error: a.json: "),
            "{code:?} {message}"
        );
        assert!(parts.iter().all(|part| message.contains(part)), "{message}");
    }
}

#[test]
fn a_dash_is_standard_input() {
    let node = Node::new();
    let input = fs::File::open(node.config(&json!({"agent": {"logfile": ""}}))).unwrap();
    let output = agent().args(["check", "-"]).stdin(input).output().unwrap();
    assert_eq!(
        output.stderr,
        b"warning: -: agent.logfile is not supported, and is ignored\n"
    );
}

#[test]
fn a_dash_as_the_prometheus_configuration_is_a_file() {
    let node = Node::new();
    let prometheus = json!({"prometheus_config_path": "-"});
    let config = node.config(&json!({"logs": {"metrics_collected": {"prometheus": prometheus}}}));
    fs::write(
        node.path("-"),
        "{in_the_file: 1, scrape_configs: [{job_name: a}]}",
    )
    .unwrap();
    fs::write(node.path("input"), "on_standard_input: 1").unwrap();
    let input = fs::File::open(node.path("input")).unwrap();
    let output = agent()
        .current_dir(node.root())
        .arg("check")
        .arg(config)
        .stdin(input)
        .output()
        .unwrap();
    let warnings = String::from_utf8(output.stderr).unwrap();
    assert!(
        warnings.contains("in_the_file is not supported"),
        "{warnings}"
    );
    assert!(!warnings.contains("on_standard_input"), "{warnings}");
}

#[test]
fn a_label_filter_is_not_silently_skipped_without_kubernetes() {
    let node = Node::new();
    let config = node
        .config(&json!({"joiner": {"logs": {"containers": {"exclude_labels": {"private": "*"}}}}}));
    let output = node
        .run()
        .args(["--dry-run", "--once", "--config"])
        .arg(config)
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&output.stderr).contains("label filters need"));
}

#[test]
fn the_example_in_the_manual_is_valid_and_wholly_supported() {
    let manual = include_str!("../../../../../docs/agent-configuration.md");
    let example = manual
        .split("```json")
        .nth(1)
        .unwrap()
        .split("```")
        .next()
        .unwrap();
    assert_eq!(check(example, &["--strict"]), (Some(0), String::new()));
}
