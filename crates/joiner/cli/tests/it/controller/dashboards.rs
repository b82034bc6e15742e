//! The series and labels that Karpenter's capacity and performance dashboards ask for.

use std::collections::BTreeMap;

use joiner_testbed::until;
use serde_json::json;

use crate::running::{self, *};

type Labels = BTreeMap<String, String>;

/// Returns the labels and the value of each series of a metric.
fn series(text: &str, name: &str) -> Vec<(Labels, f64)> {
    let parse = |line: &str| {
        let (labels, value) = line.strip_prefix(name)?.rsplit_once(' ')?;
        let labels = match labels {
            "" => "",
            _ => labels.strip_prefix('{')?.strip_suffix('}')?,
        };
        let pairs = labels.split(',').filter_map(|pair| pair.split_once('='));
        let labels = pairs.map(|(key, value)| (key.to_owned(), value.trim_matches('"').to_owned()));
        Some((labels.collect(), value.parse().unwrap()))
    };
    text.lines().filter_map(parse).collect()
}

/// Sums the series that a selector such as `name a=b c` picks. A label without a value must only be
/// there. Returns `None` where a panel would be empty.
fn sum(text: &str, selector: &str) -> Option<f64> {
    let mut words = selector.split_whitespace();
    let all = series(text, words.next().unwrap());
    let picked = all.iter().filter(|(labels, _)| {
        words.clone().all(|word| match word.split_once('=') {
            Some((key, value)) => labels.get(key).is_some_and(|own| own == value),
            None => labels.get(word).is_some_and(|own| !own.is_empty()),
        })
    });
    picked.map(|(_, value)| *value).reduce(|a, b| a + b)
}

#[test]
fn every_panel_of_karpenters_dashboards_has_its_series() {
    let cluster = running::start();
    let controller = cluster.simulated(&["--simulated-boot=1s"]);
    let mut pool = pool(2);
    pool["spec"]["limits"] = json!({"cpu": "100", "memory": "400Gi"});
    pool["spec"]["disruption"] = json!({"consolidateAfter": "0s", "budgets": [{"nodes": "100%"}]});
    let web = apart(deployment("web", 2, "1", "1Gi"));
    let huge = deployment("huge", 1, "500", "1Gi");
    cluster.apply(&list_of([
        node_class(),
        pool,
        daemon_set("logs"),
        web,
        huge,
    ]));
    let node = "nodepool=default zone arch=amd64 capacity_type instance_type";
    let running = format!("karpenter_pods_state phase=Running ready=true managed=true node {node}");
    let waiting = "karpenter_pods_state phase=Pending scheduled=false namespace=default nodepool=";
    until("two nodes to run their pods", || {
        let text = controller.metrics();
        (sum(&text, &running), sum(&text, waiting)) == (Some(4.0), Some(1.0))
    });

    let text = controller.metrics();
    let pod = pods_of(&cluster, "web").remove(0);
    let owner = pod["metadata"]["ownerReferences"][0]["name"]
        .as_str()
        .unwrap();
    let of_pod = format!(
        "karpenter_pods_state name={} node={} owner=/apis/apps/v1/namespaces/default/replicasets/{owner}",
        name(&pod),
        pod["spec"]["nodeName"].as_str().unwrap()
    );
    let of_nodes = |name: &str, resource: &str| {
        format!("karpenter_nodes_{name} node_name {node} resource_type={resource}")
    };
    let of_pool =
        |name: &str| format!("karpenter_nodepools_{name} nodepool=default resource_type=cpu");
    for (selector, value) in [
        (of_pod, 1.0),
        (of_nodes("total_pod_requests", "pods"), 4.0),
        (of_nodes("total_daemon_requests", "pods"), 2.0),
        (of_pool("limit"), 100.0),
    ] {
        assert_eq!(sum(&text, &selector), Some(value), "{selector} in {text}");
    }
    for selector in [
        of_pool("usage"),
        of_pool("usage").replace("cpu", "memory"),
        of_pool("limit").replace("cpu", "memory"),
        of_nodes("allocatable", "cpu"),
        of_nodes("allocatable", "memory"),
        of_nodes("total_pod_requests", "cpu"),
        of_nodes("total_pod_requests", "memory"),
    ] {
        assert!(sum(&text, &selector) > Some(0.0), "{selector} in {text}");
    }

    cluster.kubectl(&["delete", "deployment", "web", "huge"]);
    let mut wanted = vec![
        "karpenter_nodes_created_total nodepool=default".to_owned(),
        "karpenter_nodes_terminated_total nodepool=default".to_owned(),
        "karpenter_nodeclaims_disrupted_total nodepool=default".to_owned(),
        "karpenter_voluntary_disruption_eligible_nodes reason".to_owned(),
        "karpenter_voluntary_disruption_decisions_total consolidation_type decision".to_owned(),
    ];
    for quantile in ["0", "0.5", "0.9", "0.99", "1"] {
        for summary in ["nodes_termination", "pods_startup"] {
            wanted.push(format!(
                "karpenter_{summary}_duration_seconds quantile={quantile}"
            ));
        }
    }
    let deleted = format!("karpenter_pods_state name={}", name(&pod));
    until("the nodes to go, and a pod's series with the pod", || {
        let text = controller.metrics();
        wanted.iter().all(|selector| sum(&text, selector).is_some())
            && sum(&text, &deleted).is_none()
    });

    let text = controller.metrics();
    for name in ["provisioner", "state.pod", "state.node", "reply.cloud"] {
        let of = |metric: &str| {
            sum(
                &text,
                &format!("controller_runtime_reconcile_{metric} controller={name}"),
            )
        };
        assert!(
            of("total") > Some(0.0) && of("time_seconds_sum") > Some(0.0),
            "{name} in {text}"
        );
        assert!(
            of("time_seconds_bucket le=+Inf") > Some(0.0),
            "{name} in {text}"
        );
    }
}
