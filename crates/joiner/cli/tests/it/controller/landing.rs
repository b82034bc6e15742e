//! A landing node beside `kubectl drain`, and beside admission policies that refuse Joiner's writes.

use joiner_testbed::{Cluster, eventually, until};
use serde_json::{Value, json};

use crate::running::{self, *};

fn has_landing_taint(node: &Value) -> bool {
    node["spec"]["taints"]
        .to_string()
        .contains("joiner.sh/landing")
}

#[test]
fn a_node_that_is_drained_while_it_lands_stays_cordoned_and_empty() {
    let cluster = running::start();
    cluster.apply(&list_of([
        node_class(),
        pool(8),
        daemon_set("logs"),
        deployment("web", 2, "500m", "1Gi"),
    ]));
    let controller = cluster.simulated(&["--simulated-boot=6s"]);
    let node = eventually("a node to land", || {
        cluster.nodes().into_iter().find(has_landing_taint)
    });
    let name = node["metadata"]["name"].as_str().unwrap();
    cluster.kubectl(&["drain", name, "--ignore-daemonsets"]);
    until("the pods to run", || cluster.is_settled_with(2));
    let node = cluster.get(&format!("/api/v1/nodes/{name}"));
    // Consolidation may have removed the empty node by now.
    assert!(node.is_none_or(|it| it["spec"]["unschedulable"] == true && !has_landing_taint(&it)));
    let pods = cluster.workload_pods();
    assert!(pods.iter().all(|pod| pod["spec"]["nodeName"] != name));
    until("both bindings to be counted", || {
        controller.metric("joiner_pods_bound_total") == 2.0
    });
}

/// Has the API server refuse the requests for `resource` of which `refused` holds.
fn refuse(cluster: &Cluster, name: &str, resource: &str, refused: &str) {
    let object = |kind: &str, spec: Value| {
        json!({
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": kind,
            "metadata": {"name": name},
            "spec": spec,
        })
    };
    let rule = json!({
        "apiGroups": [""],
        "apiVersions": ["v1"],
        "operations": ["CREATE", "UPDATE"],
        "resources": [resource],
    });
    let validation = json!({
        "expression": format!("!({refused})"),
        "reason": "Forbidden",
        "message": format!("{resource} is not allowed"),
    });
    cluster.apply(&list_of([
        object(
            "ValidatingAdmissionPolicy",
            json!({"matchConstraints": {"resourceRules": [rule]}, "validations": [validation]}),
        ),
        object(
            "ValidatingAdmissionPolicyBinding",
            json!({"policyName": name, "validationActions": ["Deny"]}),
        ),
    ]));
}

#[test]
fn refused_bindings_and_cordons_get_events_and_hold_nothing_else_up() {
    let cluster = running::start();
    let by_joiner = "has(request.options.fieldManager) && request.options.fieldManager == 'joiner'";
    let binding = format!("request.name.startsWith('tenant') && {by_joiner}");
    refuse(&cluster, "bindings", "pods/binding", &binding);
    refuse(
        &cluster,
        "cordons",
        "nodes",
        "has(object.spec.unschedulable)",
    );
    let tenant = deployment("tenant", 1, "1500m", "1Gi");
    cluster.apply(&list_of([node_class(), pool(2), tenant]));
    let controller = cluster.simulated(&["--simulated-boot=1s"]);
    let has_event = |reason: &str| {
        let events = cluster.kubectl(&["get", "events", "-A", "-o", "json"]);
        events.contains(reason)
    };
    until("the tenant's pod to run", || {
        cluster.is_settled_with(1) && has_event("BindingRefused")
    });

    cluster.apply(&deployment("web", 1, "1500m", "1Gi").to_string());
    until("Joiner to bind another pod", || {
        cluster.is_settled_with(2) && controller.metric("joiner_pods_bound_total") == 1.0
    });

    cluster.apply(&list_of([
        daemon_set("logs"),
        deployment("api", 1, "1500m", "1Gi"),
    ]));
    until("a node to open without its cordon", || {
        cluster.is_settled_with(3) && has_event("LandingRefused")
    });
}
