//! `joiner explain`, on a dump of a small cluster.

use serde_json::{Value, json};

use crate::support::{Ran, joiner, run};

const CREATED: &str = "2026-06-01T00:00:00Z";

fn pool(disruption: Value) -> Value {
    json!({
        "apiVersion": "karpenter.sh/v1",
        "kind": "NodePool",
        "metadata": {"name": "default"},
        "spec": {
            "disruption": disruption,
            "template": {
                "spec": {
                    "nodeClassRef": {
                        "group": "karpenter.k8s.aws",
                        "kind": "EC2NodeClass",
                        "name": "default",
                    },
                    "requirements": [
                        {
                            "key": "karpenter.k8s.aws/instance-family",
                            "operator": "In",
                            "values": ["c6a"],
                        }
                    ],
                },
            },
        },
    })
}

/// Returns a Node with 4 cores, and its NodeClaim.
fn node_objects(name: &str, family: &str) -> [Value; 2] {
    let labels = json!({
        "karpenter.sh/nodepool": "default",
        "karpenter.sh/capacity-type": "on-demand",
        "karpenter.sh/initialized": "true",
        "node.kubernetes.io/instance-type": format!("{family}.xlarge"),
        "topology.kubernetes.io/zone": "us-east-1a",
        "karpenter.k8s.aws/instance-family": family,
        "kubernetes.io/os": "linux",
    });
    let conditions = |kinds: &[&str]| -> Value {
        kinds
            .iter()
            .map(|kind| {
                json!({
                    "type": kind,
                    "status": "True",
                    "reason": kind,
                    "message": "",
                    "lastTransitionTime": CREATED,
                })
            })
            .collect()
    };
    let id = format!("aws:///us-east-1a/i-{name}");
    let room = json!({"cpu": "3920m", "memory": "6584Mi", "pods": "58"});
    let class = json!({"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": "default"});
    [
        json!({
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": name, "labels": labels},
            "spec": {"providerID": id},
            "status": {"capacity": room, "allocatable": room, "conditions": conditions(&["Ready"])},
        }),
        json!({
            "apiVersion": "karpenter.sh/v1",
            "kind": "NodeClaim",
            "metadata": {
                "name": format!("claim-{name}"),
                "labels": labels,
                "creationTimestamp": CREATED,
            },
            "spec": {"nodeClassRef": class, "requirements": [], "expireAfter": "720h"},
            "status": {
                "providerID": id,
                "nodeName": name,
                "conditions": conditions(&["Launched", "Registered", "Initialized"]),
            },
        }),
    ]
}

fn pod(name: &str, cpu: &str, node: Option<&str>) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name},
        "spec": {
            "nodeName": node,
            "containers": [
                {"name": "main", "image": "app", "resources": {"requests": {"cpu": cpu}}}
            ],
        },
        "status": {"phase": if node.is_some() { "Running" } else { "Pending" }},
    })
}

fn explain_at(time: &str, words: &str, disruption: Value, pods: &[Value]) -> Ran {
    let nodes = [
        node_objects("a", "c6a"),
        node_objects("b", "c6a"),
        node_objects("old", "c5"),
    ]
    .concat();
    let items = [
        &[pool(disruption), pod("anchor", "3900m", Some("old"))][..],
        &nodes,
        pods,
    ]
    .concat();
    let args: Vec<_> = ["explain", "-f", "-", "--at", time]
        .into_iter()
        .chain(words.split(' '))
        .collect();
    run(
        &mut joiner(&args),
        json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string(),
    )
}

fn explain(words: &str, pods: &[Value]) -> Ran {
    explain_at(
        "2026-06-02T00:00:00Z",
        words,
        json!({"consolidateAfter": "0s"}),
        pods,
    )
}

#[track_caller]
fn assert_says(ran: &Ran, code: i32, parts: &[&str]) {
    assert!(
        ran.code == code && parts.iter().all(|part| ran.stdout.contains(part)),
        "{}\n{ran:#?}",
        ran.stdout
    );
}

#[test]
fn a_node_whose_pods_fit_elsewhere_leaves() {
    let pods = [pod("big", "2500m", Some("a")), pod("small", "1", Some("b"))];
    assert_says(
        &explain("node b", &pods),
        0,
        &[
            "Node b leaves, as moving its pods saves $0.1530 an hour.",
            "default/small   a",
        ],
    );
    let report = explain("node claim-b -o json", &pods).json();
    assert_eq!(
        (&report["state"], &report["destinations"]),
        (
            &json!("leaves"),
            &json!([{"pod": "default/small", "node": "a"}])
        )
    );
}

#[test]
fn a_full_node_stays_until_it_expires() {
    let pods = [
        pod("one", "3900m", Some("a")),
        pod("two", "3900m", Some("b")),
    ];
    assert_says(
        &explain("node a", &pods),
        0,
        &[
            "Node a stays, as no cheaper nodes hold its pods.",
            "Expires: 2026-07-01T00:00:00Z",
        ],
    );
    let later = explain_at(
        "2026-07-02T00:00:00Z",
        "node a",
        json!({"consolidateAfter": "0s"}),
        &pods,
    );
    assert_says(&later, 0, &["leaves now, whatever its budgets say"]);
}

#[test]
fn a_drifted_node_names_the_requirement_and_what_blocks_it() {
    let closed = json!({
        "consolidateAfter": "0s",
        "budgets": [{"nodes": "0", "schedule": "0 9 * * *", "duration": "8h"}, {"nodes": "1"}],
    });
    let drift = "RequirementsDrifted: its NodePool now requires karpenter.k8s.aws/instance-family \
                 In [c6a], and it has \"c5\"";
    assert_says(
        &explain_at("2026-06-02T10:00:00Z", "node old", closed.clone(), &[]),
        1,
        &["but is blocked", drift, "(0 9 * * * for 8h) is 0 of 3"],
    );
    assert_says(
        &explain_at("2026-06-02T18:00:00Z", "node old", closed, &[]),
        0,
        &["Node old leaves"],
    );
}

#[test]
fn an_empty_node_is_held_for_a_pending_pod_that_fits_it() {
    let pods = [pod("one", "3900m", Some("a")), pod("late", "3", None)];
    assert_says(
        &explain("node b", &pods),
        0,
        &["Node b stays, as room on it is held for pods that are on their way."],
    );
    assert_says(
        &explain("pod late", &pods),
        0,
        &["Pod default/late needs no new node: it fits b."],
    );
}

#[test]
fn a_pending_pod_is_told_what_it_would_get_or_why_nothing() {
    let pods = [pod("large", "6", None), pod("huge", "900", None)];
    assert_says(
        &explain("pod default/large", &pods),
        0,
        &[
            "would get a new",
            "c6a.2xlarge of pool default",
            "3       too little cpu free",
        ],
    );
    assert_says(&explain("pod huge", &pods), 1, &["can get no node", "900"]);
    assert_says(&explain("pod anchor", &pods), 0, &["runs on old"]);
}

#[test]
fn an_unknown_name_is_bad_input() {
    for (words, message) in [
        ("pod nobody", "there is no pod default/nobody"),
        ("node nobody", "there is no Node or NodeClaim nobody"),
    ] {
        let ran = explain(words, &[]);
        assert!(ran.code == 2 && ran.stderr.contains(message), "{ran:#?}");
    }
}

#[test]
fn a_pod_names_the_taint_that_its_pool_was_found_to_get() {
    let mut pool = pool(json!({"consolidateAfter": "0s"}));
    let taint = json!({"key": "example.com/agent", "effect": "NoSchedule"});
    let stored = json!({
        "taints": [{"taint": taint, "generations": [1, 1], "until": "2026-06-02T00:30:00Z"}],
    });
    pool["metadata"]["annotations"] = json!({"joiner.sh/futile-launches": format!("v1 {stored}")});
    let list = json!({"apiVersion": "v1", "kind": "List", "items": [pool, pod("web", "1", None)]});
    let ran = run(
        &mut joiner(&["explain", "pod", "web", "-f", "-"]),
        list.to_string(),
    );
    let parts = [
        "can get no node",
        "get and keep the taint example.com/agent:NoSchedule",
        "until 2026-06-02T00:30:00Z",
    ];
    assert_says(&ran, 1, &parts);
    assert!(!ran.stderr.contains("futile-launches"), "{ran:#?}");
}
