//! `joiner migrate check`, on synthetic clusters as Karpenter and the CloudWatch stack leave them.

#[cfg(feature = "aws")]
mod alarms;
mod fluent_bit;
mod live;
mod old_stack;
mod unusual_stack;

use joiner_testbed::objects::{list_of, node_class, pool};
use serde_json::{Value, json};

use crate::support::{Ran, joiner, run};

const CREATED: &str = "2026-06-01T00:00:00Z";

fn workload(kind: &str, namespace: &str, name: &str, pod: Value) -> Value {
    let labels = json!({"app.kubernetes.io/name": name, "app.kubernetes.io/instance": "nodes"});
    json!({
        "apiVersion": "apps/v1",
        "kind": kind,
        "metadata": {"name": name, "namespace": namespace, "labels": labels},
        "spec": {
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": pod},
        },
    })
}

/// Returns Karpenter's Deployment, which belongs to the Helm release `nodes`.
pub fn karpenter(version: &str, env: Value) -> Value {
    let image = format!(
        "public.ecr.aws/karpenter/controller:{version}@sha256:{}",
        "0".repeat(64)
    );
    let pod = json!({
        "serviceAccountName": "scaler",
        "containers": [{"name": "controller", "image": image, "env": env}],
    });
    workload("Deployment", "kube-system", "karpenter", pod)
}

fn variables(pairs: &[(&str, &str)]) -> Value {
    pairs
        .iter()
        .map(|(name, value)| json!({"name": name, "value": value}))
        .collect()
}

fn stack() -> Vec<Value> {
    let part = |kind, name, image: &str, host_network: bool, ports: Value| {
        let container =
            json!({"name": "main", "image": format!("public.ecr.aws/{image}:1.0"), "ports": ports});
        workload(
            kind,
            "amazon-cloudwatch",
            name,
            json!({"hostNetwork": host_network, "containers": [container]}),
        )
    };
    let mut app = part("Deployment", "shop", "shop/web", false, json!([]));
    let sidecar = json!({"name": "xray", "image": "amazon/aws-xray-daemon"});
    app["spec"]["template"]["spec"]["containers"]
        .as_array_mut()
        .unwrap()
        .push(sidecar);
    let mut agent = part(
        "DaemonSet",
        "cloudwatch-agent",
        "cloudwatch-agent/cloudwatch-agent",
        true,
        json!([]),
    );
    let config = r#"{"traces": {"traces_collected": {"application_signals": {}}}}"#;
    agent["spec"]["template"]["spec"]["containers"][0]["env"] =
        variables(&[("CW_CONFIG_CONTENT", config)]);
    let [shipper, its_config] = fluent_bit::fluent_bit("");
    vec![
        agent,
        part(
            "DaemonSet",
            "collector",
            "otel/collector",
            false,
            json!([{"containerPort": 1, "hostPort": 4317}]),
        ),
        shipper,
        its_config,
        part(
            "DaemonSet",
            "xray",
            "xray/aws-xray-daemon",
            false,
            json!([{"containerPort": 2000, "hostPort": 2000}]),
        ),
        part(
            "Deployment",
            "operator",
            "cloudwatch-agent/cloudwatch-agent-operator",
            false,
            json!([]),
        ),
        part(
            "Deployment",
            "scanner",
            "jfrog/xray-server",
            false,
            json!([]),
        ),
        app,
    ]
}

fn crd(stored: &[&str]) -> Value {
    json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": "nodepools.karpenter.sh"}, "status": {"storedVersions": stored}})
}

fn condition(kind: &str) -> Value {
    json!({
        "type": kind,
        "status": "True",
        "reason": kind,
        "message": "",
        "lastTransitionTime": CREATED,
    })
}

/// An m5.xlarge that Karpenter launched: its Node, its NodeClaim and its one pod.
fn node_objects(name: &str, cpu: &str) -> [Value; 3] {
    let labels = json!({
        "karpenter.sh/nodepool": "default",
        "karpenter.sh/capacity-type": "on-demand",
        "karpenter.sh/initialized": "true",
        "node.kubernetes.io/instance-type": "m5.xlarge",
        "topology.kubernetes.io/zone": "us-east-1a",
        "kubernetes.io/os": "linux",
    });
    let id = format!("aws:///us-east-1a/i-{name}");
    let room = json!({"cpu": "3920m", "memory": "14Gi", "pods": "58"});
    let stamp =
        json!({"karpenter.sh/nodepool-hash": "1", "karpenter.sh/nodepool-hash-version": "v3"});
    let class = &pool(4)["spec"]["template"]["spec"]["nodeClassRef"];
    let container =
        json!({"name": "main", "image": "app", "resources": {"requests": {"cpu": cpu}}});
    [
        json!({
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": name, "labels": labels},
            "spec": {"providerID": id},
            "status": {"capacity": room, "allocatable": room, "conditions": [condition("Ready")]},
        }),
        json!({
            "apiVersion": "karpenter.sh/v1",
            "kind": "NodeClaim",
            "metadata": {"name": format!("claim-{name}"), "labels": labels, "annotations": stamp},
            "spec": {"nodeClassRef": class, "requirements": [], "expireAfter": "Never"},
            "status": {
                "providerID": id,
                "nodeName": name,
                "conditions": (["Launched", "Registered", "Initialized"].map(condition)),
            },
        }),
        json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": format!("on-{name}"), "namespace": "default"},
            "spec": {"nodeName": name, "containers": [container]},
            "status": {"phase": "Running"},
        }),
    ]
}

/// Returns a NodePool, its class, and four nodes. One is full, and the pods of the other three
/// would fit on one.
fn cluster_objects() -> Vec<Value> {
    let mut pool = pool(4);
    let mut class = node_class();
    pool["spec"]["disruption"] = json!({"consolidateAfter": "1h", "budgets": [{"nodes": "0"}]});
    pool["spec"]["template"]["spec"]["requirements"] = json!([
        {"key": "node.kubernetes.io/instance-type", "operator": "In", "values": ["m5.xlarge"]}
    ]);
    class["spec"]["amiSelectorTerms"] = json!([{"alias": "al2023@v20260301"}]);
    let nodes = [
        node_objects("a", "1"),
        node_objects("b", "1"),
        node_objects("c", "1"),
        node_objects("full", "3910m"),
    ];
    [vec![pool, class], nodes.concat()].concat()
}

fn check(objects: impl IntoIterator<Item = Value>, args: &[&str]) -> Ran {
    run(
        joiner(&["migrate", "check", "-f", "-"]).args(args),
        list_of(objects),
    )
}

/// Returns the exit status, and each finding's severity and id.
fn findings(ran: &Ran) -> (i32, Vec<String>) {
    let show = |it: &Value| {
        format!(
            "{} {}",
            it["severity"].as_str().unwrap(),
            it["id"].as_str().unwrap()
        )
    };
    (
        ran.code,
        ran.json()["findings"]
            .as_array()
            .unwrap()
            .iter()
            .map(show)
            .collect(),
    )
}

#[track_caller]
fn expect(change: impl FnOnce(&mut Vec<Value>), code: i32, wanted: &[&str]) -> Value {
    let mut objects = [
        cluster_objects(),
        vec![crd(&["v1"]), karpenter("1.8.2", json!([]))],
    ]
    .concat();
    change(&mut objects);
    let ran = check(objects, &["-o", "json"]);
    assert_eq!(
        findings(&ran),
        (code, wanted.iter().map(|it| it.to_string()).collect()),
        "{}{}",
        ran.stderr,
        ran.stdout
    );
    ran.json()
}

#[test]
fn a_repack_is_priced_with_its_evictions() {
    let repack = expect(|_| {}, 0, &[])["repack"].take();
    // The repack saves two of the four nodes, at $0.192 an hour each.
    assert!(
        (repack["hourlySaving"].as_f64().unwrap() - 0.384).abs() < 1e-6,
        "{repack:#}"
    );
    let counts = ["removedNodes", "evictedPods"].map(|list| repack[list].as_array().unwrap().len());
    assert_eq!(
        (counts, &repack["launchedNodes"], &repack["complete"]),
        ([2, 2], &json!(0), &json!(true))
    );

    let protect = |all: &mut Vec<Value>| {
        [4, 7].into_iter().for_each(|pod| {
            all[pod]["metadata"]["annotations"] = json!({"karpenter.sh/do-not-disrupt": "true"})
        })
    };
    let repack = expect(protect, 0, &[])["repack"].take();
    assert_eq!(
        (&repack["evictedPods"], &repack["blockedNodes"][0]["node"]),
        (&json!(["default/on-c"]), &json!("a"))
    );
}

#[test]
fn older_versions_exit_1_with_the_steps() {
    let running = |version| {
        move |all: &mut Vec<Value>| *all.last_mut().unwrap() = karpenter(version, json!([]))
    };
    for (version, steps) in [("v0.31.5", 5), ("0.37.7", 4), ("1.0.9", 3)] {
        let report = expect(running(version), 1, &["blocker upgrade-first"]);
        assert_eq!(
            (
                report["findings"][0]["steps"].as_array().unwrap().len(),
                &report["repack"]
            ),
            (steps, &Value::Null)
        );
    }
    expect(running("1.1.0"), 0, &[]);
    expect(running("1.15.0"), 0, &["warning karpenter-version"]);
    expect(running("latest"), 1, &["blocker karpenter-version"]);
    let report = expect(
        |all| all[14] = crd(&["v1beta1", "v1"]),
        1,
        &["blocker upgrade-first"],
    );
    assert!(
        report["findings"][0]["steps"][2]
            .as_str()
            .unwrap()
            .starts_with("only then: kubectl patch crd nodepools")
    );
    expect(|all| drop(all.remove(14)), 0, &["warning stored-versions"]);
    let provisioner = json!({
        "apiVersion": "karpenter.sh/v1alpha5",
        "kind": "Provisioner",
        "metadata": {"name": "old"},
    });
    expect(|all| all.push(provisioner), 1, &["blocker upgrade-first"]);
}

#[test]
fn what_is_unsupported_blocks_the_switch() {
    let newer = |all: &mut Vec<Value>| {
        all[1]["spec"]["kubelet"] = json!({"maxPods": 58, "registryPullQPS": 9});
        all[1]["spec"]["blockDeviceMappings"] =
            json!([{"deviceName": "/dev/xvda", "ebs": {"volumeSize": "20Gi", "turbo": true}}]);
    };
    let message = expect(newer, 1, &["blocker unknown-field"])["findings"][0]["message"].take();
    assert!(
        message
            .as_str()
            .unwrap()
            .contains("spec.blockDeviceMappings[].ebs.turbo, spec.kubelet.registryPullQPS")
    );
    let another = |path: &'static str, value: Value| {
        move |all: &mut Vec<Value>| {
            let mut pool = all[0].clone();
            pool["metadata"]["name"] = "another".into();
            *pool["spec"]["template"]["spec"].pointer_mut(path).unwrap() = value;
            all.push(pool);
        }
    };
    let requiring = |label: &str, value: &str| {
        let key = format!("karpenter.k8s.aws/instance-{label}");
        another(
            "/requirements",
            json!([{"key": key, "operator": "In", "values": [value]}]),
        )
    };
    expect(requiring("tenancy", "dedicated"), 0, &[]);
    expect(
        requiring("family", "z99"),
        1,
        &["blocker unmet-requirement"],
    );
    let foreign = json!({"group": "karpenter.kwok.sh", "kind": "KWOKNodeClass", "name": "default"});
    expect(
        another("/nodeClassRef", foreign),
        1,
        &["blocker foreign-pool"],
    );
    expect(
        |all| all[1]["spec"]["kubelet"] = json!({"maxPods": "vcpus * 8"}),
        2,
        &["blocker unreadable"],
    );
}

#[test]
fn the_karpenter_of_kops_blocks_until_it_is_the_placeholder_and_gets_values_for_a_new_release() {
    let of_kops = |image: &'static str| {
        move |all: &mut Vec<Value>| {
            let env = variables(&[("CLUSTER_NAME", "own.k8s.local"), ("AWS_ROLE_ARN", "role")]);
            let mut deployment = karpenter("1.12.0", env);
            let labels = &mut deployment["metadata"]["labels"];
            labels["app.kubernetes.io/managed-by"] = "kops".into();
            labels["app.kubernetes.io/version"] = "1.12.0".into();
            deployment["spec"]["template"]["spec"]["containers"][0]["image"] = image.into();
            *all.last_mut().unwrap() = deployment;
        }
    };
    let before = expect(
        of_kops("mirror/karpenter:1.12.0"),
        1,
        &["blocker kops-addon"],
    );
    assert_eq!(before["karpenter"]["release"], Value::Null);
    let values = &before["values"];
    assert_eq!(values["settings"]["clusterName"], "own.k8s.local");
    assert_eq!(values["crds"]["nodes"], false);
    for key in ["nameOverride", "fullnameOverride", "serviceAccount"] {
        assert_eq!(
            values[key],
            Value::Null,
            "{key} would clash with kOps's objects"
        );
    }
    let after = expect(
        of_kops("mirror/joiner:0.2.0-placeholder"),
        0,
        &["note kops-addon"],
    );
    assert_eq!(after["values"], *values);
}

#[test]
fn hazards_of_the_switch_are_named() {
    expect(
        |all| all[1]["spec"]["amiSelectorTerms"][0]["alias"] = "al2023@latest".into(),
        0,
        &["warning floating-image"],
    );
    expect(
        |all| all[3]["status"] = json!({}),
        0,
        &["warning launching"],
    );
    let resized = |all: &mut Vec<Value>| {
        all[3]["metadata"]["labels"]["node.kubernetes.io/instance-type"] = "m4.xlarge".into()
    };
    expect(resized, 1, &["blocker new-drift"]);
    let marked = |all: &mut Vec<Value>| {
        resized(all);
        all[3]["status"]["conditions"]
            .as_array_mut()
            .unwrap()
            .push(condition("Drifted"));
    };
    expect(marked, 0, &["note pending-drift"]);
    expect(
        |all| {
            all[14]["metadata"]["annotations"] =
                json!({"meta.helm.sh/release-name": "karpenter-crd"})
        },
        0,
        &["warning crd-release"],
    );
    expect(
        |all| all[15] = karpenter("1.8.2", variables(&[("DISABLE_LEADER_ELECTION", "true")])),
        1,
        &["blocker no-lease"],
    );
    let second = |all: &mut Vec<Value>| {
        all.push(all[15].clone());
        all[16]["metadata"]["namespace"] = "karpenter".into();
    };
    expect(second, 1, &["blocker second-karpenter"]);
    let mut typo = node_class();
    typo["metadata"]["name"] = "bottlerocket".into();
    typo["spec"]["amiSelectorTerms"] = json!([{"alias": "bottlerocket@v1.55.0"}]);
    typo["spec"]["userData"] = "[settings.kubernetes]\nmaxPods = 110\n".into();
    expect(|all| all.push(typo), 0, &["warning bottlerocket-setting"]);
}

#[test]
fn values_keep_karpenters_settings_and_no_secret() {
    let env = variables(&[
        ("CLUSTER_NAME", "007"),
        ("LEADER_ELECTION_NAME", "leader"),
        ("ISOLATED_VPC", "true"),
        ("VM_MEMORY_OVERHEAD_PERCENT", "0.05"),
        ("FEATURE_GATES", "NodeRepair=true,Teleport=true"),
        ("HTTPS_PROXY", "http://user:hunter2@proxy"),
    ]);
    let report = expect(
        |all| all[15] = karpenter("1.8.2", env),
        0,
        &["warning setting", "warning setting"],
    );
    let values = &report["values"];
    let settings = &values["settings"];
    assert_eq!(
        values["leaderElection"],
        json!({"namespace": "kube-system", "name": "leader"})
    );
    assert_eq!(values["serviceAccount"], json!({"name": "scaler"}));
    let kept = json!([
        settings["clusterName"],
        settings["isolatedVPC"],
        settings["vmMemoryOverheadPercent"],
        settings["featureGates"]["nodeRepair"]
    ]);
    assert_eq!(kept, json!(["007", true, 0.05, true]));
    assert!(report.to_string().contains("HTTPS_PROXY") && !report.to_string().contains("hunter2"));
}

#[test]
fn open_reservations_stay_in_use_after_a_karpenter_that_used_them() {
    for (version, gates, is_on) in [
        ("1.2.3", "NodeRepair=false", false),
        ("1.5.0", "", false),
        ("1.5.0", "ReservedCapacity=true", true),
        ("1.6.0", "", true),
        ("1.8.2", "ReservedCapacity=false", false),
    ] {
        let report = expect(
            |all| all[15] = karpenter(version, variables(&[("FEATURE_GATES", gates)])),
            0,
            &[],
        );
        assert_eq!(
            report["values"]["settings"]["featureGates"]["reservedCapacity"], is_on,
            "{version} {gates}"
        );
    }
}

#[test]
fn the_cloudwatch_stack_is_found_with_its_ports() {
    let ids = [
        "cloudwatch-agent",
        "host-port",
        "fluent-bit",
        "xray-daemon",
        "cloudwatch-operator",
        "no-room-for-agent",
    ];
    let mut wanted = ids.map(|id| format!("warning {id}")).to_vec();
    wanted.push("note alarms-unchecked".to_owned());
    let report = expect(
        |all| all.extend(stack()),
        0,
        &Vec::from_iter(wanted.iter().map(String::as_str)),
    );
    let ports: Value = report["cloudWatch"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| it["clashingPorts"].clone())
        .collect();
    assert_eq!(ports, json!([[2000, 4315, 4316], [4317], [], [2000], []]));
    assert_eq!(
        report["findings"][5]["message"],
        "these nodes have no room for the agent: full"
    );
    assert_eq!(report["values"]["agent"]["createNamespace"], false);

    let alone = check(stack(), &[]);
    assert!(
        alone.code == 0
            && alone.stdout.contains("no Deployment of Karpenter")
            && alone.stdout.contains("logs would double")
    );
}
