//! Tests of consolidation, drift and the dry run.

use std::collections::BTreeSet;

use joiner_k8s_client::Collection;
use joiner_testbed::{Cluster, until};
use serde_json::{Value, json};

use crate::running::{self, *};

fn set_disruption(cluster: &Cluster, disruption: Value) {
    let patch = json!({"spec": {"disruption": disruption}}).to_string();
    cluster.kubectl(&[
        "patch",
        "nodepool",
        "default",
        "--type=merge",
        "--patch",
        &patch,
    ]);
}

fn node_names(cluster: &Cluster) -> BTreeSet<String> {
    cluster
        .nodes()
        .iter()
        .map(|node| name(node).to_owned())
        .collect()
}

/// Leaves one pod of `web` on each of three nodes that are far too large for it.
fn scale_down(cluster: &Cluster) {
    let ballast = apart(deployment("ballast", 3, "3", "4Gi"));
    cluster.apply(&list_of([
        node_class(),
        pool(4),
        daemon_set("logs"),
        ballast,
        pod_budget("web", 1),
    ]));
    until("the large pods to run", || cluster.is_settled_with(3));
    // kube-scheduler prefers the node with the fewest pods of the same app.
    cluster.apply(&deployment("web", 3, "200m", "256Mi").to_string());
    until("the small pods to run", || cluster.is_settled_with(6));
    cluster.kubectl(&["scale", "deployment", "ballast", "--replicas=0"]);
    until("the large pods to go", || cluster.is_settled_with(3));
}

#[test]
fn a_scale_down_ends_on_fewer_cheaper_nodes_with_no_budget_broken() {
    let cluster = running::start();
    let controller = cluster.simulated(&["--simulated-boot=1s"]);
    scale_down(&cluster);
    let ready = WatchedCount::of_app(&cluster, "web");
    let cost = cluster.hourly_cost();
    assert_eq!(cluster.nodes().len(), 3);

    set_disruption(
        &cluster,
        json!({"consolidateAfter": "0s", "budgets": [{"nodes": "100%"}]}),
    );
    until("one node to be left", || {
        cluster.nodes().len() == 1 && cluster.is_settled_with(3)
    });

    assert!(
        cluster.hourly_cost() <= cost / 3.0 + 1e-9,
        "{} after {cost}",
        cluster.hourly_cost()
    );
    assert_eq!(ready.lowest(), 2);
    assert!(controller.metric("karpenter_voluntary_disruption_decisions_total") >= 1.0);
}

#[test]
fn an_edited_node_class_rolls_the_fleet_within_its_budget() {
    let cluster = running::start();
    let _controller = cluster.simulated(&["--simulated-boot=1s"]);
    // The PodDisruptionBudget alone would let three nodes go at once.
    cluster.apply(&list_of([
        node_class(),
        pool(2),
        apart(deployment("web", 4, "1", "1Gi")),
        pod_budget("web", 3),
    ]));
    set_disruption(&cluster, json!({"budgets": [{"nodes": "2"}]}));
    until("every pod to run", || cluster.is_settled_with(4));
    let old = node_names(&cluster);
    let is_leaving = |node: &Value| {
        let mut taints = node["spec"]["taints"].as_array().into_iter().flatten();
        taints.any(|taint| taint["key"] == "karpenter.sh/disrupted")
            || node["metadata"]["deletionTimestamp"].is_string()
    };
    let leaving = WatchedCount::start(
        &cluster,
        Collection::new("", "v1", "Node", "nodes"),
        is_leaving,
    );
    let ready = WatchedCount::of_app(&cluster, "web");

    cluster.kubectl(&[
        "patch",
        "ec2nodeclass",
        "default",
        "--type=merge",
        "--patch",
        r#"{"spec": {"userData": "echo new"}}"#,
    ]);
    until("every node to be new", || {
        node_names(&cluster).is_disjoint(&old) && cluster.is_settled_with(4)
    });

    assert!(
        (1..=2).contains(&leaving.highest()),
        "{} nodes left at once",
        leaving.highest()
    );
    assert!(
        ready.lowest() >= 2,
        "only {} pods were ready",
        ready.lowest()
    );
    assert_eq!((cluster.nodes().len(), cluster.machines().len()), (4, 8));
}

#[test]
fn a_dry_run_with_read_only_rights_reports_and_writes_nothing() {
    let cluster = running::start();
    let mut real = cluster.simulated(&["--simulated-boot=1s"]);
    scale_down(&cluster);
    assert!(real.terminate().success());
    set_disruption(&cluster, json!({"consolidateAfter": "0s"}));
    let nodes = node_names(&cluster);
    let state = std::fs::read(cluster.state_file()).unwrap();

    let reader = cluster.account(
        "reader",
        json!([{"apiGroups": ["*"], "resources": ["*"], "verbs": ["get", "list", "watch"]}]),
    );
    let dry = cluster.simulated(&[
        "--dry-run",
        "--interruption-queue=notices",
        "--kubeconfig",
        reader.to_str().unwrap(),
    ]);
    let has_decided = |reasons: &[&str]| {
        dry.log_lines().iter().any(|line| {
            line["level"] == "INFO" && reasons.iter().any(|reason| line["reason"] == *reason)
        })
    };
    until("a consolidation to be reported", || {
        has_decided(&["underutilized", "empty"])
    });
    cluster.apply(&apart(deployment("late", 5, "3", "4Gi")).to_string());
    until("a launch to be reported", || has_decided(&["provisioned"]));

    let metrics = dry.metrics();
    assert!(
        !metrics.contains(r#"code="403""#) && !metrics.contains("leader_election"),
        "{metrics}"
    );
    assert!(!dry.log().contains("forbidden"), "{}", dry.log());
    assert_eq!((node_names(&cluster), cluster.claims().len()), (nodes, 3));
    assert_eq!(std::fs::read(cluster.state_file()).unwrap(), state);
}
