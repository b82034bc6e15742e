//! What `joiner-agent check` says of routes.

use std::process::Output;

use serde_json::{Value, json};

use super::{config, route};
use crate::node::{Node, agent};

fn check(config: &Value) -> Output {
    let node = Node::new();
    let mut command = agent();
    command.args(["check", "--log-gb", "100", "-o", "json"]);
    command.arg(node.config(config)).output().unwrap()
}

#[test]
fn a_bad_route_is_refused_with_its_field() {
    let files = json!({"paths": ["/a"]});
    let rule = json!({"from": ["start_state"], "matches": "a", "to": "b"});
    let cases = json!([
        [{"mach": {}}, "routes[1].mach: unknown field"],
        [{"name": "ok"}, "routes[1]: name: an earlier route"],
        [{"name": "a/b"}, "routes[1]: name: \"a/b\""],
        [{"match": {"text": "("}}, "routes[1].match.text: \"(\" is not"],
        [{"match": {"text": "a"}, "multiline": "none"}, "routes[1]: match.text"],
        [{"exclude": [{}]}, "routes[1]: exclude[0]: it is empty"],
        [{"log_group_name": "a {pod}"}, "routes[1]: log_group_name: \"a _\""],
        [{"log_stream_name": "{pood}"}, "routes[1].log_stream_name: {pood} is not"],
        [{"log_stream_name": "{vars.a}"}, "routes[1]: log_stream_name: no earlier let"],
        [{"files": files, "log_stream_name": "{pod}"}, "routes[1]: log_stream_name: a pod's"],
        [{"files": {"paths": ["a"]}}, "routes[1]: files.paths[0]: \"a\" is not an absolute"],
        [{"journal": {}, "raw_lines": true}, "routes[1]: raw_lines: it is only"],
        [{"multiline": {"rules": [rule]}}, "routes[1]: multiline: rules[0].to"],
        [{"steps": [{"remove": ["a..b"]}]}, "routes[1].steps[0].remove[0]: \"a..b\""],
        [{"steps": [{"drop": []}]}, "routes[1].steps[0]: unknown variant"],
        [{"steps": [{"parse": {"parsers": ["x"]}}]}, "routes[1]: steps[0]: parse.parsers"],
        [{"steps": [{"include": {"matches": "a"}}]}, "routes[1]: steps[0]: the condition"],
        [{"log_group_name": "ok", "retention_in_days": 3}, "routes[1]: retention_in_days"],
    ]);
    let refused = |config: Value, wanted: &str| {
        let output = check(&config);
        let error = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(2), "{config}");
        assert!(error.contains(&format!("joiner.logs.{wanted}")), "{error}");
    };
    for case in cases.as_array().unwrap() {
        let routes = [
            route("ok", json!({"retention_in_days": 1})),
            route("bad", case[0].clone()),
        ];
        refused(config(&routes), case[1].as_str().unwrap());
    }
    for (parser, wanted) in [
        (json!({"format": "regex", "regex": "a"}), "regex"),
        (
            json!({"format": "json", "time_format": "%Q"}),
            "time_format",
        ),
    ] {
        let config = json!({"joiner": {"logs": {"parsers": {"p": parser}}}});
        refused(config, &format!("parsers.p: {wanted}"));
    }
}

#[test]
fn the_bill_counts_each_route_that_takes_every_log() {
    let cost = |routes: &[Value]| {
        let output: Value = serde_json::from_slice(&check(&config(routes)).stdout).unwrap();
        output["bill"]["monthlyCost"].as_f64().unwrap()
    };
    let cheap_copy = json!({"copy": true, "log_group_class": "INFREQUENT_ACCESS"});
    let all = |name| route(name, json!({}));
    assert_eq!(cost(&[all("a")]), 50.0);
    assert_eq!(cost(&[route("a", json!({"match": {"pods": ["x"]}}))]), 50.0);
    assert_eq!(cost(&[all("a"), all("b")]), 100.0);
    assert_eq!(cost(&[route("a", cheap_copy)]), 75.0);
    assert!(cost(&[route("a", json!({"embedded_metrics": true}))]) > 300.0);
}

#[test]
fn the_manuals_example_is_valid() {
    let page = include_str!("../../../../../../docs/agent-configuration.md");
    let (_, section) = page.split_once("## Routes").unwrap();
    let (_, example) = section.split_once("```json").unwrap();
    let (example, _) = example.split_once("```").unwrap();
    let output = check(&serde_json::from_str(example).unwrap());
    assert!(
        output.status.success() && output.stderr.is_empty(),
        "{output:?}"
    );
}
