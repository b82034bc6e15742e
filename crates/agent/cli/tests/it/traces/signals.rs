//! Tests the records of Application Signals, and the entities that logs get from them.

use std::collections::BTreeSet;

use joiner_testbed::otlp_samples::{self, attributes, called, red, resource, served, span};
use joiner_testbed::{Loopback, until};
use serde_json::{Value, json};

use super::{Agent, JSON, Port};

fn settings(signals: &Value) -> Value {
    json!({"logs": {"metrics_collected": {"application_signals": signals}}})
}

fn records(mut agent: Agent) -> Vec<Value> {
    agent.stop();
    agent.site.records()
}

/// Returns a record's dimension sets, each written as the initials of its keys.
fn sets(record: &Value) -> BTreeSet<String> {
    let initials = |key: &Value| {
        key.as_str()
            .unwrap()
            .replace(|letter: char| letter.is_lowercase(), "")
    };
    let set = |keys: &Value| {
        keys.as_array()
            .unwrap()
            .iter()
            .map(initials)
            .collect::<Vec<_>>()
            .join(" ")
    };
    let directives = record["_aws"]["CloudWatchMetrics"].as_array().unwrap();
    assert!(
        directives.len() == 1 && directives[0]["Namespace"] == "ApplicationSignals",
        "{record}"
    );
    directives[0]["Dimensions"]
        .as_array()
        .unwrap()
        .iter()
        .map(set)
        .collect()
}

fn find<'a>(records: &'a [Value], key: &str, value: &str) -> &'a Value {
    records
        .iter()
        .find(|record| record[key] == value)
        .unwrap_or_else(|| panic!("no {key} {value} in {records:#?}"))
}

/// Starts a stand-in for the cluster agent that knows one address.
fn cluster_agent() -> Loopback {
    let answer =
        json!({"workloads": {"10.0.2.5:8080": {"name": "prices", "namespace": "billing"}}});
    Loopback::serve(axum::Router::new().route(
        "/v1/workloads",
        axum::routing::post(async move || axum::Json(answer)),
    ))
}

#[test]
fn records_have_the_names_values_and_dimension_sets_of_application_signals() {
    let cluster = cluster_agent();
    let agent = Agent::start_with(&json!({}), |command| {
        _ = command.args(["--cluster-agent-url", &cluster.endpoint()])
    });
    let mut table = called("cart", "GET /", "10.0.2.5:8080");
    table["aws.remote.resource.type"] = json!("DB");
    table["aws.remote.resource.identifier"] = json!("orders");
    table["aws.remote.db.user"] = json!("app");
    let series = [
        served("cart", "GET /"),
        table,
        called("cart", "GET /", "10.9.9.9"),
        served("cart", "GET /é"),
    ];
    let own = resource("cart", "cart-1");
    let request = otlp_samples::metrics_json(&own, &red(&series)).to_string();
    assert_eq!(
        agent.post(Port::SignalsHttp, "/v1/metrics", &[JSON], request),
        (200, "{}".to_owned())
    );
    assert_eq!(
        agent.count(r#"signals_dropped_points_total{reason="not_ascii"}"#),
        3
    );
    agent.send_spans(
        Port::SignalsHttp,
        &own,
        &[span(
            1,
            3,
            &series[1],
            &json!({"parentSpanId": "00000000000000ff"}),
        )],
    );
    let call = &agent.segments(1)[0];
    assert_eq!(
        [
            &call["name"],
            &call["annotations"]["aws.remote.environment"]
        ],
        ["prices", "eks:c/billing"]
    );
    agent.site.wait_for("LocalRootSpan");
    let group = agent.site.cloudwatch.service().groups["/aws/application-signals/data"].clone();
    assert_eq!(group.entities["n"].key_attributes["Name"], "cart");

    let records = records(agent);
    assert_eq!(records.len(), 3);
    let mut server = find(&records, "Telemetry.Source", "LocalRootSpan").clone();
    assert_eq!(sets(&server), ["E O S", "E S"].map(String::from).into());
    let declared = server.as_object_mut().unwrap().remove("_aws").unwrap();
    let metrics =
        json!([{"Name": "Error"}, {"Name": "Fault"}, {"Name": "Latency", "Unit": "Milliseconds"}]);
    assert_eq!(declared["CloudWatchMetrics"][0]["Metrics"], metrics);
    let expected = json!({
        "Service": "cart", "Operation": "GET /", "Environment": "eks:c/shop", "PlatformType": "AWS::EKS",
        "EKS.Cluster": "c", "K8s.Namespace": "shop", "K8s.Workload": "cart", "K8s.Pod": "cart-1", "K8s.Node": "i-1", "Host": "n",
        "EC2.InstanceId": "i-1", "Telemetry.Source": "LocalRootSpan", "Telemetry.SDK": "opentelemetry,0.22.0-aws,python,Auto",
        "Telemetry.Agent": concat!("joiner-agent/", env!("CARGO_PKG_VERSION")), "Version": "1",
        // At scale 0, bucket 1 is from 2 to 4, bucket 2 from 4 to 8, and bucket -1 from 0.5 to 1.
        "Latency": {"Values": [3, 6], "Counts": [2, 1], "Count": 3, "Sum": 12, "Min": 3, "Max": 6},
        "Error": {"Values": [0], "Counts": [3], "Count": 3, "Sum": 0, "Min": 0, "Max": 0},
        "Fault": {"Values": [0, 0.75], "Counts": [2, 1], "Count": 3, "Sum": 1, "Min": 0, "Max": 1},
    });
    assert_eq!(server, expected);

    let resolved = find(&records, "RemoteService", "prices");
    assert_eq!(
        [&resolved["RemoteEnvironment"], &resolved["RemoteDbUser"]],
        ["eks:c/billing", "app"]
    );
    let bare = ["RS", "E RS S", "E RO RS S", "E O RO RS S"];
    let more = [
        "RRI RRT RS",
        "E RE RS S",
        "E RRI RRT RS S",
        "E RE RO RS S",
        "E RO RRI RRT RS S",
        "E RE RO RRI RRT RS S",
        "E O RE RO RS S",
        "E O RO RRI RRT RS S",
        "E O RE RO RRI RRT RS S",
    ];
    assert_eq!(
        sets(resolved),
        bare.into_iter().chain(more).map(String::from).collect()
    );
    assert_eq!(
        sets(find(&records, "RemoteService", "10.9.9.9")),
        bare.map(String::from).into()
    );
}

#[test]
fn without_the_cluster_agent_addresses_stay_and_health_says_so() {
    let broken = Loopback::serve(axum::Router::new());
    let config = json!({
        "joiner": {"traces": {"platform": "k8s"}},
        "logs": settings(&json!({"hosted_in": "prod"}))["logs"],
    });
    let agent = Agent::start_with(&config, |command| {
        _ = command.args(["--cluster-agent-url", &broken.endpoint()])
    });
    agent.send_metrics(&json!({}), &red(&[called("a", "GET /", "10.0.2.5:8080")]));
    agent.send_metrics(
        &json!({"deployment.environment": "staging"}),
        &red(&[served("b", "GET /")]),
    );
    assert!(
        agent.problems().contains("cannot ask the cluster agent"),
        "{}",
        agent.problems()
    );
    let records = records(agent);
    let fields = [
        "RemoteService",
        "Environment",
        "PlatformType",
        "K8s.Cluster",
    ]
    .map(|key| &find(&records, "Service", "a")[key]);
    assert_eq!(
        fields,
        ["10.0.2.5:8080", "k8s:prod/UnknownNamespace", "K8s", "prod"]
    );
    assert_eq!(find(&records, "Service", "b")["Environment"], "staging");
}

#[test]
fn after_500_series_the_rest_fold_into_one_and_keep_their_counts() {
    let agent = Agent::start(&json!({}));
    let series = (0..503).map(|number| served("cart", &format!("GET /{number}")));
    let series: Vec<_> = series
        .chain([called("cart", "GET /", "db"), served("other", "GET /x")])
        .collect();
    agent.send_metrics(&resource("cart", "cart-1"), &red(&series));
    let records = records(agent);
    assert_eq!(records.len(), 503);
    let folded = records
        .iter()
        .find(|it| it["Operation"] == "AllOtherOperations" && it["RemoteService"].is_null());
    let latency =
        json!({"Values": [3, 6], "Counts": [6, 3], "Count": 9, "Sum": 36, "Min": 3, "Max": 6});
    assert_eq!(folded.unwrap()["Latency"], latency);
    assert_eq!(
        find(&records, "RemoteService", "db")["RemoteOperation"],
        "AllOtherRemoteOperations"
    );
    assert_eq!(find(&records, "Service", "other")["Operation"], "GET /x");
}

#[test]
fn an_impossible_point_is_rejected_alone() {
    let agent = Agent::start(&json!({}));
    let mut metrics = red(&[served("cart", "GET /"), served("cart", "GET /")]);
    metrics[0]["exponentialHistogram"]["dataPoints"][0]["max"] = json!(0.5);
    let request = otlp_samples::metrics_json(&json!({}), &metrics).to_string();
    let (status, answer) = agent.post(Port::SignalsHttp, "/v1/metrics", &[JSON], request);
    assert!(
        status == 200 && answer.contains(r#""rejectedDataPoints":"1""#),
        "{answer}"
    );
    let record = &records(agent)[0];
    assert_eq!(
        [&record["Latency"]["Count"], &record["Error"]["Count"]],
        [3, 6]
    );
}

#[test]
fn rules_keep_drop_and_replace() {
    let rule = |action: &str, dimension: &str, pattern: &str, value: &str| {
        let replacements = json!([{"target_dimension": "Operation", "value": value}]);
        let selectors = json!([{"dimension": dimension, "match": pattern}]);
        json!({
            "rule_name": "r",
            "action": action,
            "selectors": selectors,
            "replacements": replacements,
        })
    };
    let rules = [
        rule("keep", "Service", "c?rt", ""),
        rule("drop", "Operation", "* /health", ""),
        rule("replace", "Operation", "GET /orders/*", "overruled"),
        rule("replace", "Operation", "GET /orders/*", "GET /orders/{id}"),
    ];
    let agent = Agent::start(&settings(
        &json!({"rules": rules, "limiter": {"drop_threshold": 1, "rotation_interval": "10m"}}),
    ));
    let operations = [
        "GET /health",
        "GET /orders/1",
        "GET /orders/2/items",
        "GET /a",
        "GET /b",
    ];
    let series: Vec<_> = operations
        .iter()
        .map(|it| served("cart", it))
        .chain([served("other", "GET /a")])
        .collect();
    agent.send_metrics(&json!({}), &red(&series));
    agent.send_spans(
        Port::SignalsHttp,
        &json!({}),
        &[
            span(1, 2, &series[0], &json!({})),
            span(2, 2, &series[1], &json!({})),
        ],
    );
    let annotated: Vec<_> = agent
        .segments(2)
        .iter()
        .map(|it| it["annotations"]["aws.local.operation"].clone())
        .collect();
    assert_eq!(annotated, ["GET /health", "GET /orders/{id}"]);
    let kept: Vec<_> = records(agent)
        .iter()
        .map(|it| json!([it["Service"], it["Operation"], it["Latency"]["Count"]]))
        .collect();
    assert_eq!(
        json!(kept),
        json!([
            ["cart", "GET /a", 3],
            ["cart", "GET /b", 3],
            ["cart", "GET /orders/{id}", 6]
        ])
    );
}

#[test]
fn runtime_metrics_are_renamed_summed_and_turned_into_changes() {
    let agent = Agent::start(&json!({}));
    let now = jiff::Timestamp::now().as_second();
    let export = |seconds: i64, collections: i64| {
        let point = |key: &str, label: &str, value: i64| {
            json!({
                "attributes": attributes(&json!({key: label})),
                "asInt": value.to_string(),
                "timeUnixNano": format!("{seconds}000000000"),
            })
        };
        let sum = |name: &str, is_monotonic: bool, points: Value| {
            json!({
                "name": name,
                "sum": {"aggregationTemporality": 2, "isMonotonic": is_monotonic, "dataPoints": points},
            })
        };
        let pools = json!([
            point("name", "G1 Old Gen", 700),
            point("name", "Metaspace", 9)
        ]);
        let runs = json!([
            point("name", "G1 Young Generation", collections),
            point("name", "G1 Old Generation", 2)
        ]);
        let metrics = [
            json!({"name": "jvm.memory.pool.used", "unit": "By", "gauge": {"dataPoints": pools}}),
            sum("jvm.gc.collections.count", true, runs),
            sum(
                "process.runtime.dotnet.gc.heap.size",
                false,
                json!([point("generation", "loh", 50)]),
            ),
            sum("something.else", false, json!([point("a", "b", 1)])),
        ];
        agent.send_metrics(&resource("cart", "cart-1"), &metrics);
    };
    [(now - 120, 10), (now - 60, 14), (now, 3)]
        .into_iter()
        .for_each(|(seconds, count)| export(seconds, count));
    let records = records(agent);
    let names = [
        "JVMMemoryOldGenUsed",
        "DotNetGCLOHHeapSize",
        "JVMGCCount",
        "JVMGCYoungGenCount",
        "JVMGCOldGenCount",
    ];
    let values: Vec<_> = records
        .iter()
        .map(|record| names.map(|name| &record[name]))
        .collect();
    assert_eq!(
        json!(values),
        json!([
            [700, 50, null, null, null],
            [700, 50, 4, 4, 0],
            [700, 50, 3, 3, 0]
        ])
    );
    assert_eq!(sets(&records[0]), ["E S".to_owned()].into());
    assert_eq!(
        [&records[0]["Telemetry.Source"], &records[0]["Service"]],
        ["RuntimeMetric", "cart"]
    );
}

#[test]
fn a_pods_logs_belong_to_its_workload_until_it_names_its_service() {
    let owner = json!([{"kind": "StatefulSet", "name": "web", "controller": true}]);
    let metadata =
        json!({"namespace": "shop", "name": "web-0", "uid": "uid-1", "ownerReferences": owner});
    let pods = json!({
        "items": [
            {
                "metadata": metadata,
                "status": {"containerStatuses": [{"name": "app", "imageID": "x"}]},
            }
        ],
    });
    let kubelet = Loopback::serve(
        axum::Router::new().route("/pods", axum::routing::get(async move || axum::Json(pods))),
    );
    let agent = Agent::start_with(&json!({}), |command| {
        _ = command.args(["--kubelet-url", &kubelet.endpoint()])
    });
    let container = agent.site.node.container("shop", "web-0");
    let entity_after = |line: &str| {
        container.write(line);
        agent.site.wait_for(line);
        let service = agent.site.cloudwatch.service();
        let entity = service.groups["/aws/containerinsights/c/application"]
            .entities
            .values()
            .next()
            .unwrap()
            .clone();
        json!([entity.key_attributes, entity.attributes])
    };
    let mut expected = json!([
        {"Type": "Service", "Name": "web", "Environment": "eks:c/shop"},
        {
            "PlatformType": "AWS::EKS",
            "EKS.Cluster": "c",
            "K8s.Namespace": "shop",
            "K8s.Workload": "web",
            "K8s.Node": "n",
            "EC2.InstanceId": "i-1",
            "AWS.ServiceNameSource": "K8sWorkload",
        },
    ]);
    assert_eq!(entity_after("before"), expected);

    let own = json!({
        "service.name": "front",
        "k8s.namespace.name": "shop",
        "k8s.pod.name": "web-0",
        "deployment.environment": "prod",
    });
    agent.send_spans(
        Port::SignalsHttp,
        &own,
        &[span(1, 2, &json!({}), &json!({}))],
    );
    until("the span", || {
        agent.count("traces_sent_segments_total") == 1
    });
    expected[0]["Name"] = json!("front");
    expected[0]["Environment"] = json!("prod");
    expected[1]["AWS.ServiceNameSource"] = json!("Instrumentation");
    assert_eq!(entity_after("after"), expected);
}
