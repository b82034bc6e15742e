//! Log routes: which records they take, what they make of them, and where they send them.

mod checks;
mod groups;
#[cfg(unix)]
mod pods;
mod positions;
mod shapes;

use serde_json::{Value, json};

use crate::node::{Node, append, cri};

/// Completes a route with a name, and a group and a stream of that name.
fn route(name: &str, keys: Value) -> Value {
    let mut route = json!({"name": name, "log_group_name": name, "log_stream_name": name});
    for (key, value) in keys.as_object().unwrap() {
        route[key] = value.clone();
    }
    route
}

fn config(routes: &[Value]) -> Value {
    json!({"joiner": {"logs": {"routes": routes}}})
}

/// Returns each event as `GROUP STREAM MESSAGE`, sorted. The default route's are `default LOG`.
fn sent(node: &Node, config: &Value) -> Vec<String> {
    let events = node.dry_run(config).into_iter();
    let mut lines: Vec<_> = events
        .map(|event| match event.group.as_str() {
            "/aws/containerinsights/c/application" => {
                format!("default {}", event.record()["log"].as_str().unwrap())
            }
            group => format!("{group} {} {}", event.stream, event.message),
        })
        .collect();
    lines.sort();
    lines
}

#[test]
fn a_container_takes_every_route_that_matches_and_otherwise_the_default() {
    let node = Node::new();
    for (namespace, pod) in [("pay", "api-1"), ("pay", "job-1"), ("shop", "web-1")] {
        let container = node.container(namespace, pod);
        container.write(&format!("from {pod}"));
        container.write("AUDIT token=abc");
    }
    let mut config = config(&[
        route(
            "pay",
            json!({
                "match": {"namespaces": ["pa*"]},
                "exclude": [{"file_names": ["job-*"]}],
                "log_group_name": "/{cluster_name}/{namespace}",
                "log_stream_name": "{pod}/{container}",
                "log_key": "log",
            }),
        ),
        route(
            "audit",
            json!({"match": {"text": "^AUDIT"}, "log_stream_name": "{pod}", "log_key": "log"}),
        ),
        route(
            "copy",
            json!({
                "match": {"pods": ["web-*"], "text": "from"},
                "copy": true,
                "log_stream_name": "{hostname}-{dotted_path}",
                "log_key": "kubernetes.pod_name",
            }),
        ),
    ]);
    config["joiner"]["logs"]["redact"] = json!([{"expression": "abc", "replacement": "*"}]);
    let drive = if cfg!(windows) { "C." } else { "" };
    let mut wanted = vec![
        "/c/pay api-1/app AUDIT token=*".to_owned(),
        "/c/pay api-1/app from api-1".to_owned(),
        "audit api-1 AUDIT token=*".to_owned(),
        "audit job-1 AUDIT token=*".to_owned(),
        "audit web-1 AUDIT token=*".to_owned(),
        format!("copy n-{drive}var.log.containers.web-1_shop_app-c0ffee.log web-1"),
        "default from job-1".to_owned(),
        "default from web-1".to_owned(),
    ];
    assert_eq!(sent(&node, &config), wanted);
    config["joiner"]["logs"]["containers"] = json!({"default_route": false});
    wanted.retain(|line| !line.starts_with("default"));
    assert_eq!(sent(&node, &config), wanted);
}

#[test]
fn a_route_without_steps_sends_the_default_record() {
    let node = Node::new();
    let container = node.container("shop", "web");
    for line in [
        r#"{"a": [1, "\"é\n"]}"#,
        "Error: x",
        "    at f (a.js:1)",
        "",
    ] {
        container.write(line);
    }
    let events = node.dry_run(&config(&[route("r", json!({"copy": true}))]));
    let (routed, default): (Vec<_>, Vec<_>) = events.iter().partition(|event| event.group == "r");
    assert_eq!((routed.len(), default.len()), (3, 3));
    for (routed, default) in routed.iter().zip(default) {
        assert_eq!(routed.message, default.message);
        assert_eq!(routed.timestamp, default.timestamp);
    }
}

#[test]
fn names_come_from_the_record_and_fall_back_if_it_lacks_a_field() {
    let node = Node::new();
    let container = node.container("shop", "web");
    container.write(r#"{"team": "a b", "job": "x:1", "id": 1}"#);
    container.write(r#"{"job": 7, "id": 2}"#);
    container.write(r#"{"team": "c", "job": "", "id": 3}"#);
    let keys = json!({
        "steps": [{"parse": {}}, {"let": {"team": "{record.team}"}}, {"remove": ["team"]}],
        "log_group_name": "/team/{vars.team}",
        "log_stream_name": ["{record.job}", "other-{pod}"],
        "log_key": "id",
    });
    assert_eq!(
        sent(&node, &config(&[route("r", keys)])),
        [
            "/team/a_b x_1 1",
            "/team/c other-web 3",
            "/team/unknown 7 2"
        ]
    );
}

#[test]
fn one_log_cannot_name_streams_without_end() {
    let node = Node::new();
    let lines: String = (0..1200).map(|n| cri("F", &n.to_string())).collect();
    append(&node.container("shop", "web").log, lines);
    let keys = json!({"log_stream_name": ["{record.log}", "rest"], "log_key": "log"});
    let events = node.dry_run(&config(&[route("r", keys)]));
    let rest = events.iter().filter(|event| event.stream == "rest");
    assert_eq!((events.len(), rest.count()), (1200, 200));
}

#[test]
fn lines_are_joined_by_a_start_pattern_or_by_rules() {
    let node = Node::new();
    let container = node.container("shop", "web");
    for line in ["stray", "[a] one", " two", "END", "loose", "[b] three"] {
        container.write(line);
    }
    let joined = |keys: Value| -> Vec<String> {
        let mut route = route("r", keys);
        route["log_key"] = "log".into();
        let events = node.dry_run(&config(&[route]));
        events.into_iter().map(|event| event.message).collect()
    };
    assert_eq!(
        joined(json!({"multiline": {"start": r"^\["}})),
        ["stray", "[a] one\n two\nEND\nloose", "[b] three"]
    );
    let rules = json!([
        {"from": ["start_state"], "matches": r"^\[", "to": "body"},
        {"from": ["body"], "matches": "^END", "to": "start_state"},
        {"from": ["body"], "matches": r"^(?!\[)", "to": "body"},
    ]);
    assert_eq!(
        joined(json!({"multiline": {"rules": rules}})),
        ["stray", "[a] one\n two\nEND", "loose", "[b] three"]
    );
    let raw = joined(json!({"raw_lines": true, "multiline": {"start": r"^\S+ stdout F \["}}));
    let file = std::fs::read_to_string(&container.log).unwrap();
    assert_eq!((raw.len(), raw.join("\n") + "\n"), (3, file));
}

#[test]
fn files_of_the_node_are_routed_each_by_its_name() {
    let node = Node::new();
    for name in ["a", "b", "skip"] {
        let path = node.path(&format!("var/log/app/{name}.log"));
        append(&path, format!("level=warn msg=\"in {name}\"\n"));
    }
    let keys = json!({
        "files": {"paths": ["/var/log/app/*.log"], "exclude": ["*skip*"]},
        "steps": [
            {"parse": {"parsers": ["logfmt"], "keep_field": false}},
            {"set": {"az": "{availability_zone}"}},
        ],
        "log_stream_name": "{file_name}",
    });
    assert_eq!(
        sent(&node, &config(&[route("r", keys)])),
        [
            r#"r a.log {"level":"warn","msg":"in a","az":"us-east-1a"}"#,
            r#"r b.log {"level":"warn","msg":"in b","az":"us-east-1a"}"#,
        ]
    );
}

#[cfg(unix)]
#[test]
fn a_route_of_embedded_metrics_gives_metrics() {
    let site = crate::running::Site::new();
    let metrics =
        json!([{"Namespace": "shop", "Dimensions": [[]], "Metrics": [{"Name": "orders"}]}]);
    let now = jiff::Timestamp::now().as_millisecond();
    let line = json!({"_aws": {"Timestamp": now, "CloudWatchMetrics": metrics}, "orders": 3});
    site.node.container("shop", "web").write(&line.to_string());
    let keys = json!({"match": {"text": "\"_aws\""}, "log_key": "log", "embedded_metrics": true});
    let config = site.node.config(&config(&[route("r", keys)]));
    site.once(&["--config", config.to_str().unwrap()]);
    assert_eq!(site.records(), [line]);
    assert_eq!(site.cloudwatch.service().metrics().len(), 1);
}

#[cfg(unix)]
#[test]
fn journal_entries_are_routed_with_all_their_fields() {
    let node = Node::new();
    crate::journal::install(&node, "system.journal", crate::journal::FIRST);
    let keys = json!({
        "journal": {
            "fields": {"_SYSTEMD_UNIT": ["sshd.service"], "_TRANSPORT": ["kernel"]},
            "strip_underscores": true,
        },
        "steps": [{"keep": ["/^(HOSTNAME|PRIORITY)$/"]}, {"nest": {"fields": ["H*"], "under": "h"}}],
        "log_stream_name": "{unit}",
    });
    let mut config = config(&[route("r", keys)]);
    config["joiner"]["logs"]["host"] = json!({"enabled": false});
    config["joiner"]["logs"]["dataplane"] = json!({"enabled": false, "windows": true});
    assert_eq!(
        sent(&node, &config),
        [
            r#"r sshd.service {"PRIORITY":"6","h":{"HOSTNAME":"ip-1"}}"#,
            r#"r unknown {"PRIORITY":"3","h":{"HOSTNAME":"ip-1"}}"#,
        ]
    );
}
