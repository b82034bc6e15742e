//! Tests Container Insights in the real program, with a real API server and with sources that fail.

use std::os::unix::fs::MetadataExt;

use axum::Router;
use axum::routing::{get, post};
use joiner_aws_infra::{InfraResource, Options, describe};
use joiner_testbed::aws::{Access, allows};
use joiner_testbed::{ControlPlane, Loopback, free_port, until};
use serde_json::{Value, json};

use super::machine::{self, System, WEB, write};
use super::{Agent, points, wait_for};
use crate::running::Site;

const NODE: [(&str, &str); 3] = [
    ("ClusterName", "c"),
    ("NodeName", "n"),
    ("InstanceId", "i-1"),
];

/// Creates an object, and returns its uid.
fn create(plane: &ControlPlane, mut object: Value) -> String {
    let kind = object["kind"].as_str().unwrap().to_owned();
    let name = object["metadata"]["name"].as_str().unwrap().to_owned();
    object["metadata"].as_object_mut().unwrap().remove("uid");
    let status =
        json!({"status": object.as_object_mut().unwrap().remove("status").unwrap_or(json!({}))})
            .to_string();
    plane.apply(&object.to_string());
    plane.kubectl(&[
        "patch",
        &kind,
        &name,
        "--subresource=status",
        "--type=merge",
        "--patch",
        &status,
    ]);
    plane.kubectl(&["get", &kind, &name, "--output=jsonpath={.metadata.uid}"])
}

/// Checks the agent's calls against the policy that `joiner infra` gives the nodes' role.
fn assert_allowed(site: &Site) {
    let place = joiner_aws_infra::ClusterLocation {
        cluster: "c".into(),
        region: "us-east-1".into(),
        account: "123456789012".into(),
    };
    let resources = describe(place, Options::default()).unwrap().resources;
    let policy = resources.iter().find_map(|resource| match resource {
        InfraResource::Role(role) => role.inline_policies.get("telemetry"),
        _ => None,
    });
    let calls = site.cloudwatch.service().calls.clone();
    for (action, group) in &calls {
        let stream = if matches!(action.as_str(), "PutLogEvents" | "CreateLogStream") {
            "n"
        } else {
            ""
        };
        let resource =
            format!("arn:aws:logs:us-east-1:123456789012:log-group:{group}:log-stream:{stream}");
        let access = Access {
            action: format!("logs:{action}"),
            resource,
            ..Default::default()
        };
        assert!(allows(policy.unwrap(), &access), "{access:?}");
    }
    assert_eq!(
        calls.len(),
        5 * 4,
        "five actions on the groups of Container Insights, Prometheus, StatsD and the listener"
    );
}

#[test]
fn a_node_reports_through_the_real_api_server_with_only_the_documented_rights() {
    let plane = ControlPlane::start_api_server();
    let site = Site::new();
    let rules = json!([{"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]},
        {"apiGroups": [""], "resources": ["nodes", "services"], "verbs": ["get"]}]);
    let kubeconfig = plane.account("default", rules);
    let target =
        Loopback::serve(Router::new().route("/metrics", get("# TYPE carts gauge\ncarts 3\n")));
    let port: u16 = target
        .endpoint()
        .rsplit(':')
        .next()
        .unwrap()
        .parse()
        .unwrap();
    let mut web = machine::web(0);
    web["status"]["podIP"] = "127.0.0.1".into();
    web["spec"]["containers"][0]["ports"] = json!([{"name": "http", "containerPort": port}]);
    create(&plane, machine::node());
    let uid = create(&plane, web);
    create(
        &plane,
        json!({
            "apiVersion": "v1",
            "kind": "Service",
            "spec": {"ports": [{"port": 80, "targetPort": "http"}]},
            "metadata": {"name": "front", "annotations": {"prometheus.io/scrape": "true"}},
        }),
    );

    let root = site.node.root();
    machine::write_node(root, 1);
    machine::write_web(root, System::CgroupV2, &uid, 1);
    let device = root.metadata().unwrap().dev();
    let number = format!(
        "{}:{}",
        (device >> 8) & 0xfff,
        (device & 0xff) | ((device >> 12) & 0xfff00)
    );
    write(
        root,
        "proc/1/mountinfo",
        format!("25 1 {number} / / rw - xfs /dev/root rw\n"),
    );
    write(root, "prometheus.yaml", super::prometheus::ENDPOINTS_JOB);
    let others = Router::new()
        .route("/stats/summary", get(machine::summary(&uid, 1).to_string()))
        .route(
            "/v1/services",
            post(json!({"services": {format!("default/{WEB}"): ["front"]}}).to_string()),
        );
    let others = Loopback::serve(others);
    let listeners = [free_port(), free_port()];
    let declaration = json!({"metric_selectors": ["^carts$"], "dimensions": [["Service"]]});
    let config = json!({
        "logs": {
            "metrics_collected": {
                "kubernetes": {
                    "enhanced_container_insights": true,
                    "metrics_collection_interval": 1,
                },
                "prometheus": {
                    "prometheus_config_path": root.join("prometheus.yaml"),
                    "emf_processor": {"metric_declaration": [declaration]},
                },
                "emf": {"service_address": format!("udp://:{}", listeners[0])},
            },
        },
        "metrics": {
            "append_dimensions": {
                "InstanceId": "${aws:InstanceId}",
                "InstanceType": "${aws:InstanceType}",
            },
            "metrics_collected": {
                "statsd": {
                    "service_address": format!(":{}", listeners[1]),
                    "metrics_aggregation_interval": 1,
                },
            },
        },
        "joiner": {
            "logs": {
                "retention_in_days": 7,
                "kms_key_id": "key",
                "log_group_class": "INFREQUENT_ACCESS",
            },
        },
    });
    let url = &others.endpoint();
    let flags = [
        "--kubeconfig",
        kubeconfig.to_str().unwrap(),
        "--kubelet-url",
        url,
        "--pods-from",
        "api",
        "--cluster-agent-url",
        url,
    ];
    let mut agent = Agent::start(&site, &config, &flags);

    let service = [
        ("ClusterName", "c"),
        ("Namespace", "default"),
        ("Service", "front"),
    ];
    assert_eq!(
        wait_for(&site, "pod_memory_utilization_over_pod_limit", &service).value,
        25
    );
    assert_eq!(
        wait_for(&site, "node_status_capacity_pods", &NODE).value,
        58
    );
    assert_eq!(
        wait_for(&site, "node_cpu_reserved_capacity", &NODE).value,
        15
    );
    assert_eq!(
        wait_for(&site, "container_filesystem_available", &NODE[..1]).value,
        550
    );
    assert_eq!(wait_for(&site, "carts", &service[2..]).value, 3);
    let disk = site
        .records()
        .into_iter()
        .find(|record| record["Type"] == "NodeFS")
        .unwrap();
    let df = std::process::Command::new("df")
        .args(["--block-size=1", "--output=size"])
        .arg(root)
        .output()
        .unwrap();
    assert_eq!(
        disk["node_filesystem_capacity"].to_string(),
        String::from_utf8(df.stdout)
            .unwrap()
            .lines()
            .last()
            .unwrap()
            .trim()
    );
    super::listeners::send(listeners[0], br#"{"note": "a structured log"}"#);
    super::listeners::send(listeners[1], b"orders:1|c");
    wait_for(
        &site,
        "orders",
        &[
            ("InstanceId", "i-1"),
            ("InstanceType", "g9.test"),
            ("metric_type", "counter"),
        ],
    );
    site.wait_for("a structured log");
    assert_eq!(agent.health()["problems"], json!({}));
    assert!(
        agent.process.terminate().success(),
        "{}",
        agent.process.log()
    );

    assert_allowed(&site);
    let cloudwatch = site.cloudwatch.service();
    let group = &cloudwatch.groups["/aws/containerinsights/c/performance"];
    assert_eq!(
        (
            Vec::from_iter(group.streams.keys()),
            &group.class,
            group.retention_days
        ),
        (vec![&"n".to_owned()], &None, Some(7))
    );
    assert!(
        cloudwatch
            .user_agents
            .iter()
            .any(|agent| agent.ends_with(" (EnhancedEKSContainerInsights)"))
    );
}

#[test]
fn a_failing_source_shows_as_stale_stops_nothing_else_and_recovers() {
    let site = Site::new();
    let port = free_port();
    let config = json!({
        "logs": {
            "metrics_collected": {
                "kubernetes": {"metrics_collection_interval": 1},
                "emf": {"service_address": format!(":{port}")},
            },
        },
    });
    let agent = Agent::start(&site, &config, &["--instance-id", "i-1"]);
    until("the stale source", || {
        agent.health()["staleSeconds"]["Container Insights"].is_u64()
    });
    assert!(
        agent.health()["problems"]["Container Insights"]
            .as_str()
            .unwrap()
            .contains("proc/stat")
    );
    assert_eq!(agent.count("stale_sources"), 1);
    super::listeners::send(port, br#"{"note": "still here"}"#);
    site.wait_for("still here");

    // CloudWatch is unavailable when the source recovers, and later gets the records that it
    // missed.
    site.cloudwatch
        .service()
        .fail(|_, _| Some("ServiceUnavailable"));
    machine::write_node(site.node.root(), 1);
    until("calls to fail", || site.cloudwatch.service().faults >= 3);
    let recovered = jiff::Timestamp::now().as_millisecond();
    site.cloudwatch.service().recover();
    assert_eq!(
        wait_for(&site, "node_memory_utilization", &NODE).value,
        37.5
    );
    let first = site
        .records()
        .into_iter()
        .find(|record| record["Type"] == "Node")
        .unwrap();
    assert!(first["Timestamp"].as_str().unwrap().parse::<i64>().unwrap() < recovered);
    until("good health", || {
        agent.health()["problems"] == json!({}) && agent.health()["staleSeconds"] == json!({})
    });
    assert_eq!(
        points(&site, "node_number_of_running_pods", &NODE),
        [],
        "pods are unknown, not none"
    );
}

#[test]
fn one_sample_can_be_printed() {
    let site = Site::new();
    let unmeasured = site
        .command(&["--only", "metrics", "--dry-run", "--once"])
        .output()
        .unwrap();
    assert_eq!(unmeasured.status.code(), Some(3));
    machine::write_node(site.node.root(), 1);
    let config =
        json!({"logs": {"metrics_collected": {"kubernetes": {"disable_metric_extraction": true}}}});
    let printed = site.node.dry_run(&config);
    let types: Vec<_> = printed
        .iter()
        .map(|event| event.record()["Type"].clone())
        .collect();
    assert_eq!(types, ["Node", "NodeNet", "NodeDiskIO"]);
    assert_eq!(
        (
            &printed[0].record()["node_cpu_usage_total"],
            &printed[0].record()["CloudWatchMetrics"]
        ),
        (&json!(0), &Value::Null)
    );
}
