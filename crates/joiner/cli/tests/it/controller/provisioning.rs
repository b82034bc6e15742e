//! Pods go from Pending to Running, and leave a node that is deleted.

use std::collections::BTreeSet;

use joiner_testbed::{Cluster, has_condition, is_ready, until};
use serde_json::{Value, json};

use crate::running::{self, *};
use crate::support::{root, run};

/// Creates three apps with scheduling rules of their own, a DaemonSet and a startup taint. The apps
/// have 19 pods.
fn apply_shop(cluster: &Cluster) {
    let mut pool = pool(8);
    pool["spec"]["template"]["spec"]["startupTaints"] =
        json!([{"key": "example.com/warming", "effect": "NoSchedule"}]);
    cluster.apply(&list_of([
        node_class(),
        pool,
        daemon_set("logs"),
        spread(deployment("web", 9, "500m", "1Gi")),
        apart(deployment("store", 4, "1", "2Gi")),
        deployment("batch", 6, "750m", "512Mi"),
    ]));
    until("kube-scheduler to try every pod", || {
        cluster
            .workload_pods()
            .iter()
            .filter(|pod| pod["status"]["conditions"].is_array())
            .count()
            == 19
    });
}

#[test]
fn pending_pods_run_on_new_nodes_under_their_rules() {
    let cluster = running::start();
    apply_shop(&cluster);
    let controller = cluster.simulated(&["--simulated-boot=1s"]);
    until("every pod to run", || cluster.is_settled_with(19));

    assert_eq!(
        Vec::from_iter(counts_by(&cluster, "web", ZONE).into_values()),
        [3, 3, 3]
    );
    assert_eq!(
        Vec::from_iter(counts_by(&cluster, "store", HOSTNAME).into_values()),
        [1, 1, 1, 1]
    );
    let claims = cluster.claims();
    until("the DaemonSet to run everywhere", || {
        pods_of(&cluster, "logs")
            .iter()
            .filter(|pod| is_ready(pod))
            .count()
            == claims.len()
    });
    until("the nodes to open", || {
        cluster
            .nodes()
            .iter()
            .all(|node| node["spec"]["taints"].is_null())
    });
    for claim in &claims {
        assert!(
            ["Launched", "Registered", "Initialized"]
                .iter()
                .all(|kind| has_condition(claim, kind)),
            "{claim}"
        );
        assert_eq!(claim["metadata"]["ownerReferences"][0]["kind"], "NodePool");
        let node = cluster
            .get(&format!(
                "/api/v1/nodes/{}",
                claim["status"]["nodeName"].as_str().unwrap()
            ))
            .unwrap();
        assert_eq!(node["spec"]["providerID"], claim["status"]["providerID"]);
        assert_eq!(
            node["metadata"]["ownerReferences"][0]["uid"],
            claim["metadata"]["uid"]
        );
        assert_eq!(
            node["metadata"]["finalizers"],
            json!(["karpenter.sh/termination"])
        );
        assert_eq!(
            node["metadata"]["labels"]["karpenter.sh/initialized"],
            "true"
        );
    }
    until("the pool's status to count its nodes", || {
        let pool = cluster
            .get("/apis/karpenter.sh/v1/nodepools/default")
            .unwrap();
        has_condition(&pool, "Ready") && pool["status"]["nodes"] == claims.len()
    });
    until("a Nominated event", || {
        !cluster
            .list("/api/v1/events?fieldSelector=reason%3DNominated")
            .is_empty()
    });
    assert_eq!(
        controller.metric("karpenter_nodeclaims_created_total"),
        claims.len() as f64
    );
    assert_eq!(
        controller.metric("karpenter_nodes_created_total"),
        claims.len() as f64
    );
    assert_eq!(
        controller.metric("karpenter_cluster_state_node_count"),
        claims.len() as f64
    );
    assert!(controller.metric("karpenter_scheduler_scheduling_duration_seconds_count") >= 1.0);
    until("every start to be timed", || {
        controller.metric("karpenter_pods_startup_duration_seconds_count") >= 19.0
    });
}

#[test]
fn a_controller_that_is_killed_halfway_launches_nothing_twice() {
    let cluster = running::start();
    apply_shop(&cluster);
    let start =
        |flags: &[&str]| cluster.simulated(&[&["--disable-leader-election"], flags].concat());
    // At two API calls a second, there is time to kill the controller between any two.
    let slow = ["--kube-client-qps=2", "--kube-client-burst=1"];

    let needed = run(&mut cluster.joiner(&["plan", "-o", "json"]), "").json()["nodes"]
        .as_array()
        .unwrap()
        .len();
    let first = start(&slow);
    until("a launch", || {
        !cluster.machines().is_empty() && cluster.claims().len() == needed
    });
    drop(first);
    let planned: BTreeSet<String> = cluster
        .claims()
        .iter()
        .map(|claim| name(claim).to_owned())
        .collect();
    let second = start(&slow);
    until("a node to register", || {
        cluster
            .claims()
            .iter()
            .any(|claim| has_condition(claim, "Registered"))
    });
    drop(second);
    let third = start(&["--kube-client-qps=10", "--kube-client-burst=1"]);
    until("a pod to be bound", || {
        cluster
            .workload_pods()
            .iter()
            .any(|pod| pod["spec"]["nodeName"].is_string())
    });
    drop(third);
    let _last = start(&[]);
    until("every pod to run", || cluster.is_settled_with(19));
    until("the nodes to open", || {
        cluster
            .nodes()
            .iter()
            .all(|node| node["spec"]["taints"].is_null())
    });

    until("every instance to have its claim's tag", || {
        let is_tagged = |machine: &serde_json::Value| {
            machine["instance"]["tags"]["karpenter.sh/nodeclaim"].is_string()
        };
        cluster.machines().iter().all(is_tagged)
    });
    let machines = cluster.machines();
    let owners = machines.iter().map(|machine| {
        machine["instance"]["tags"]["karpenter.sh/nodeclaim"]
            .as_str()
            .unwrap()
            .to_owned()
    });
    assert_eq!(owners.collect::<BTreeSet<_>>(), planned);
    assert_eq!(machines.len(), planned.len());
}

#[test]
fn a_deleted_node_drains_within_its_budget_and_its_pods_come_back() {
    let cluster = running::start();
    let web = deployment("web", 5, "500m", "512Mi");
    cluster.apply(&list_of([
        node_class(),
        pool(8),
        daemon_set("logs"),
        web,
        pod_budget("web", 1),
    ]));
    let controller = cluster.simulated(&[
        "--simulated-boot=1s",
        "--kubeconfig",
        &documented_account(&cluster),
    ]);
    until("every pod to run", || cluster.is_settled_with(5));
    let (node, crowd) = counts_by(&cluster, "web", HOSTNAME)
        .into_iter()
        .max_by_key(|(_, count)| *count)
        .unwrap();
    assert!(crowd > 1, "the budget must have something to hold back");

    let ready = WatchedCount::of_app(&cluster, "web");
    let before = cluster.machines();
    cluster.kubectl(&["delete", "node", &node, "--wait=false"]);
    until("the node to go", || {
        cluster.get(&format!("/api/v1/nodes/{node}")).is_none()
    });
    until("every pod to run again", || cluster.is_settled_with(5));

    assert_eq!(ready.lowest(), 4);
    let ended: Vec<_> = cluster
        .machines()
        .into_iter()
        .filter(|machine| machine["billedFrom"].is_null())
        .collect();
    assert!(
        matches!(&ended[..], [machine] if machine["nodeName"] == *node),
        "{ended:?} of {before:?}"
    );
    until("the end to be counted", || {
        controller.metric("karpenter_nodeclaims_terminated_total") == 1.0
    });
    assert!(
        !controller.log().contains("forbidden"),
        "{}",
        controller.log()
    );
}

#[test]
fn a_pod_with_a_volume_comes_back_in_its_zone() {
    let cluster = running::start();
    let class = json!({
        "apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": "disk"},
        "provisioner": "ebs.csi.aws.com", "volumeBindingMode": "WaitForFirstConsumer",
    });
    let mut store = spread(deployment("store", 3, "1", "1Gi"));
    let claim = json!({
        "storageClassName": "disk",
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": "1Gi"}},
    });
    store["kind"] = "StatefulSet".into();
    store["spec"]["volumeClaimTemplates"] = json!([{"metadata": {"name": "data"}, "spec": claim}]);
    cluster.apply(&list_of([node_class(), pool(2), class, store]));
    let _controller = cluster.simulated(&["--simulated-boot=1s"]);
    until("every pod to run", || cluster.is_settled_with(3));
    assert_eq!(counts_by(&cluster, "store", ZONE).len(), 3);

    cluster.kubectl(&["delete", "nodeclaims", "--all"]);
    until("every pod to run again", || cluster.is_settled_with(3));
    assert_eq!(counts_by(&cluster, "store", ZONE).len(), 3);
    assert_eq!(
        (
            cluster.list("/api/v1/persistentvolumes").len(),
            cluster.machines().len()
        ),
        (3, 6)
    );
}

/// Returns a kubeconfig for a ServiceAccount with the documented ClusterRole, plus what only the
/// simulated kubelets need.
fn documented_account(cluster: &Cluster) -> String {
    let manual = std::fs::read_to_string(root().join("docs/controller.md")).unwrap();
    let role = manual
        .split("```")
        .find_map(|block| block.strip_prefix("yaml\n"))
        .unwrap();
    let mut role: Value = serde_saphyr::from_str(role).unwrap();
    role["rules"].as_array_mut().unwrap().extend([
        json!({
            "apiGroups": ["", "storage.k8s.io"],
            "resources": ["nodes", "csinodes"],
            "verbs": ["create"],
        }),
        json!({
            "apiGroups": [""],
            "resources": ["nodes/status", "pods/status"],
            "verbs": ["patch"],
        }),
        json!({
            "apiGroups": ["coordination.k8s.io"],
            "resources": ["leases"],
            "verbs": ["get", "patch"],
        }),
    ]);
    cluster
        .account("joiner", role["rules"].take())
        .display()
        .to_string()
}
