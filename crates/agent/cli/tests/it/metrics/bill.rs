//! Tests the monthly bill that `joiner-agent check` estimates.

use serde_json::{Value, json};

use crate::node::{Node, agent};

fn bill(config: &Value, flags: &str) -> Value {
    let node = Node::new();
    let output = agent()
        .args(["check", "--strict", "-o", "json"])
        .args(flags.split_whitespace())
        .arg(node.config(config))
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    serde_json::from_slice::<Value>(&output.stdout).unwrap()["bill"].take()
}

fn item(bill: &Value, name: &str) -> [f64; 2] {
    let item = bill["items"]
        .as_array()
        .unwrap()
        .iter()
        .find(|item| item["name"] == name)
        .unwrap();
    ["quantity", "monthlyCost"].map(|key| item[key].as_f64().unwrap())
}

fn insights(settings: Value, filters: Value) -> Value {
    json!({
        "logs": {"metrics_collected": {"kubernetes": settings}},
        "joiner": {"metrics": {"filters": filters}},
    })
}

#[test]
fn basic_container_insights_is_billed_by_the_series() {
    // A node has 8 metrics by node and by cluster, and 4 by cluster alone. A pod has 5 by workload,
    // Service, namespace and cluster, 2 by workload and cluster, and 1 by workload. The cluster has
    // 2 of its own, and one each by namespace and by Service, which also count for the cluster.
    let series = |nodes, workloads, namespaces| {
        8 * (nodes + 1)
            + 4
            + 5 * (2 * workloads + namespaces + 1)
            + 2 * (workloads + 1)
            + workloads
            + 2
            + (namespaces + 1)
            + (workloads + 1)
    };
    assert_eq!((series(10, 40, 10), series(1000, 4000, 10)), (723, 64_083));
    let config = insights(json!({}), json!({"include_namespaces": ["prod"]}));
    assert_eq!(
        item(&bill(&config, ""), "Container Insights"),
        [723.0, 216.9]
    );
    // The first 10,000 series cost $0.30 each, and the rest $0.10.
    assert_eq!(
        item(&bill(&config, "--nodes 1000"), "Container Insights"),
        [64_083.0, 8408.3]
    );
    // Each of the 40 Services loses 6 series: 5 of its pods' usage, and its number of pods.
    assert_eq!(
        item(
            &bill(
                &insights(json!({}), json!({"exclude_dimensions": ["Service"]})),
                ""
            ),
            "Container Insights"
        )[0],
        483.0
    );
    assert_eq!(
        item(
            &bill(
                &insights(json!({"disable_metric_extraction": true}), json!({})),
                ""
            ),
            "Container Insights"
        ),
        [0.0, 0.0]
    );
}

#[test]
fn enhanced_container_insights_is_billed_by_the_observation() {
    let only_cpu = json!({"include_metrics": ["pod_cpu_utilization", "container_cpu_utilization"]});
    let config = insights(
        json!({"enhanced_container_insights": true, "metrics_collection_interval": 30}),
        only_cpu,
    );
    // Each of 100 pods has 5 dimension sets, and two containers with 3. The control plane adds
    // 1,700 observations, and a month has 87,600 reports.
    let bill = bill(&config, "--pods 100 --containers 2");
    assert_eq!(item(&bill, "Container Insights, enhanced"), [245.28, 51.51]);
    assert_eq!(bill["monthlyCost"], 101.51);
}

#[test]
fn only_what_is_configured_is_billed() {
    assert_eq!(
        bill(
            &json!({"joiner": {"logs": {"log_group_class": "INFREQUENT_ACCESS"}}}),
            "--log-gb 100"
        )["monthlyCost"],
        25.0
    );
    let config = json!({
        "logs": {"metrics_collected": {"emf": {}, "application_signals": {}}},
        "traces": {"traces_collected": {"xray": {}}},
    });
    let bill = bill(&config, "--custom-series 50 --requests 200 --traces 2");
    assert_eq!(
        ["Custom metrics", "Application Signals", "X-Ray"].map(|name| item(&bill, name)[1]),
        [15.0, 225.0, 10.0]
    );
}

#[test]
fn the_example_in_the_manual_is_wholly_supported() {
    let manual = include_str!("../../../../../../docs/agent-metrics.md");
    let example = manual
        .split("```json")
        .nth(1)
        .unwrap()
        .split("```")
        .next()
        .unwrap();
    assert!(bill(&serde_json::from_str(example).unwrap(), "")["insightsAsCustomMetrics"].is_f64());
}
