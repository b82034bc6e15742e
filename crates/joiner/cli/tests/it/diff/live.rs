//! `joiner diff` against the real API server. The controller then shows that the prediction was
//! right.

use std::collections::BTreeSet;

use joiner_testbed::{Cluster, until};
use serde_json::{Value, json};

use super::{column, with};
use crate::running::{self, *};
use crate::support::{joiner, run};

fn node_names(cluster: &Cluster) -> BTreeSet<String> {
    cluster
        .nodes()
        .iter()
        .map(|node| name(node).to_owned())
        .collect()
}

/// A class, its pool and two pods that need a node each of that pool.
fn team(team: &str) -> [Value; 3] {
    let pool = with(
        pool(2),
        "/spec/template/spec/nodeClassRef/name",
        team.into(),
    );
    let pool = with(pool, "/spec/disruption/budgets", json!([{"nodes": "100%"}]));
    let selector = json!({"karpenter.sh/nodepool": team});
    let app = with(
        apart(deployment(team, 2, "1", "1Gi")),
        "/spec/template/spec/nodeSelector",
        selector,
    );
    [node_class(), pool, app].map(|object| with(object, "/metadata/name", team.into()))
}

/// Objects to which the API server adds many defaults.
fn extras() -> Vec<Value> {
    let object = |api_version: &str, kind: &str, rest: Value| {
        with(
            with(
                with(rest, "/apiVersion", api_version.into()),
                "/kind",
                kind.into(),
            ),
            "/metadata/name",
            "extra".into(),
        )
    };
    let container = json!({
        "name": "main",
        "image": "example.com/app:1",
        "ports": [{"containerPort": 80}],
        "readinessProbe": {"httpGet": {"port": 80}},
        "volumeMounts": [{"name": "data", "mountPath": "/data", "readOnly": false}],
        "env": [
            {"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
            {"name": "EMPTY", "value": ""},
        ],
    });
    let pod = json!({
        "containers": [container],
        "serviceAccountName": "default",
        "volumes": [{"name": "config", "configMap": {"name": "extra"}}],
    });
    let claim = json!({
        "metadata": {"name": "data"},
        "spec": {
            "accessModes": ["ReadWriteOnce"],
            "resources": {"requests": {"storage": "1024Mi"}},
        },
    });
    let set = with(
        deployment("extra", 0, "1", "1Gi"),
        "/spec/template/spec",
        pod,
    );
    let subjects = json!([
        {"kind": "Group", "name": "a"},
        {"kind": "ServiceAccount", "name": "b", "namespace": "default"},
    ]);
    vec![
        object(
            "apps/v1",
            "StatefulSet",
            with(set, "/spec/volumeClaimTemplates", json!([claim])),
        ),
        object(
            "v1",
            "Service",
            json!({
                "spec": {
                    "type": "NodePort",
                    "ports": [{"port": 80, "targetPort": 0}],
                    "selector": {"app": "extra"},
                },
            }),
        ),
        object("v1", "Namespace", json!({})),
        object("v1", "ConfigMap", json!({"data": {"a": "1", "b": "2"}})),
        object(
            "v1",
            "Secret",
            json!({"stringData": {"password": "hunter2"}}),
        ),
        object(
            "rbac.authorization.k8s.io/v1",
            "ClusterRoleBinding",
            json!({
                "roleRef": {
                    "apiGroup": "rbac.authorization.k8s.io",
                    "kind": "ClusterRole",
                    "name": "view",
                },
                "subjects": subjects,
            }),
        ),
    ]
}

#[test]
fn the_nodes_that_it_names_are_those_that_the_controller_replaces() {
    let cluster = running::start();
    let _controller = cluster.simulated(&["--simulated-boot=1s"]);
    let mut objects: Vec<_> = [team("blue"), team("green")].concat();
    objects.extend(extras().into_iter().chain([daemon_set("logs")]));
    cluster.apply(&list_of(objects.clone()));
    until("every pod to run", || cluster.is_settled_with(4));
    let account = |name, groups: Value| {
        cluster.account(
            name,
            json!([{"apiGroups": groups, "resources": ["*"], "verbs": ["get", "list"]}]),
        )
    };
    let reader = account("reader", json!(["*"]));
    let diff_with = |kubeconfig: &std::path::Path, objects: &[Value]| {
        let args = [
            "diff",
            "--to",
            "-",
            "-o",
            "json",
            "--kubeconfig",
            kubeconfig.to_str().unwrap(),
        ];
        run(&mut joiner(&args), list_of(objects.to_vec()))
    };
    let diff = |objects: &[Value]| diff_with(&reader, objects);

    cluster.kubectl(&["annotate", "configmap", "extra", "set-by=someone-else"]);
    let same = diff(&objects);
    assert_eq!(
        (
            same.code,
            &same.json()["changes"],
            &same.json()["effect"]["nodes"]
        ),
        (0, &json!([]), &json!([]))
    );
    let trimmed = diff(&[with(extras().remove(3), "/data", json!({"a": "1"}))]).json();
    assert_eq!(
        trimmed["changes"][0]["fields"],
        json!([{"path": "data.b", "from": "2", "to": null}])
    );
    let halved =
        diff(&[with(objects[2].clone(), "/spec/replicas", 1.into())]).json()["effect"].take();
    assert!(
        (halved["hourlyCostAfter"].as_f64().unwrap()
            / halved["hourlyCostBefore"].as_f64().unwrap()
            - 0.75)
            .abs()
            < 0.01
    );
    let narrow = diff_with(
        &account(
            "narrow",
            json!(["", "apps", "karpenter.sh", "karpenter.k8s.aws"]),
        ),
        &objects,
    );
    assert_eq!(
        (narrow.code, &narrow.json()["notCompared"]),
        (0, &json!(["ClusterRoleBinding extra"]))
    );

    // Both classes change, but only one in a way that drifts its nodes.
    objects[0] = with(objects[0].take(), "/spec/userData", "echo new".into());
    objects[3] = with(objects[3].take(), "/metadata/labels/owner", "green".into());
    let old = node_names(&cluster);
    let ran = diff(&objects);
    let effect = &ran.json()["effect"];
    let named: BTreeSet<_> = column(&effect["nodes"], "name")
        .iter()
        .map(|it| it.as_str().unwrap().to_owned())
        .collect();
    assert_eq!(
        (ran.code, named.len(), &effect["podsMoved"]),
        (1, 2, &2.into()),
        "{ran:#?}"
    );
    assert_eq!(column(&ran.json()["changes"], "name"), ["blue", "green"]);
    let dump = tempfile::NamedTempFile::new().unwrap();
    let kinds = "nodes,nodeclaims,nodepools,ec2nodeclasses,deployments,daemonsets,pods";
    std::fs::write(&dump, cluster.kubectl(&["get", kinds, "--output=yaml"])).unwrap();
    let args = [
        "diff",
        "--from",
        dump.path().to_str().unwrap(),
        "--to",
        "-",
        "-o",
        "json",
    ];
    assert_eq!(
        run(&mut joiner(&args), objects[0].to_string()).json()["effect"]["nodes"],
        effect["nodes"]
    );

    cluster.apply(&list_of(objects.clone()));
    let is_drifted = |claim: &Value| {
        claim["status"]["conditions"]
            .as_array()
            .into_iter()
            .flatten()
            .any(|condition| condition["type"] == "Drifted")
    };
    until("the roll to end", || {
        !old.is_subset(&node_names(&cluster))
            && !cluster.claims().iter().any(is_drifted)
            && cluster.is_settled_with(4)
    });
    until("the old nodes to go", || cluster.nodes().len() == 4);
    assert_eq!(&old - &node_names(&cluster), named);
    assert_eq!(diff(&objects).code, 0);
}
