//! Cases from Karpenter's bug reports that depend on how manifests are read. The planner's tests
//! have the others.

use serde_json::Value;

use crate::support::{POOL, joiner, run};

/// Returns the instance type and the requested CPU of the one node that the manifests need.
fn only_node(manifests: &str) -> (Value, Value) {
    let outcome = run(
        &mut joiner(&["plan", "-f", "-", "-o", "json"]),
        format!("{POOL}---{manifests}"),
    );
    let plan = outcome.json();
    assert_eq!(plan["nodes"].as_array().map(Vec::len), Some(1), "{plan}");
    (
        plan["nodes"][0]["instanceType"].clone(),
        plan["nodes"][0]["requests"]["cpu"].clone(),
    )
}

#[test]
fn a_limit_range_makes_daemons_larger_than_their_manifest() {
    let manifests = "
apiVersion: v1
kind: LimitRange
metadata: {name: defaults, namespace: agents}
spec: {limits: [{type: Container, defaultRequest: {cpu: 1}}]}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: agent, namespace: agents}
spec:
  selector: {matchLabels: {app: agent}}
  template:
    metadata: {labels: {app: agent}}
    spec:
      containers:
        - {name: sized, image: agent, resources: {requests: {cpu: 630m}}}
        - {name: unsized, image: agent}
---
apiVersion: v1
kind: Pod
metadata: {name: large}
spec: {containers: [{name: main, image: app, resources: {requests: {cpu: 15}}}]}
";
    assert_eq!(
        only_node(manifests),
        ("c6a.8xlarge".into(), "16630m".into())
    );
}

#[test]
fn a_sidecar_runs_beside_the_containers() {
    let manifests = "
apiVersion: v1
kind: Pod
metadata: {name: meshed}
spec:
  initContainers: [{name: proxy, image: proxy, restartPolicy: Always, resources: {requests: {cpu: \
                     1000m}}}]
  containers: [{name: main, image: app, resources: {requests: {cpu: 1500m}}}]
";
    assert_eq!(only_node(manifests), ("c6a.xlarge".into(), "2500m".into()));
}
