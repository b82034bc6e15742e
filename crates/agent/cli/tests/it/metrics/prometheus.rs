//! Tests Prometheus discovery, relabelling and metric declarations.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use axum::Router;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::get;
use joiner_agent_base::pod::LocalPod;
use joiner_agent_metrics::prometheus::config::PrometheusConfig;
use joiner_agent_metrics::prometheus::relabel::{self, Labels, RelabelConfig};
use joiner_agent_metrics::prometheus::targets::{Scope, TargetDiscovery};
use joiner_testbed::{Loopback, until};
use serde_json::json;

use super::machine::write;
use super::{Agent, points, wait_for};
use crate::running::Site;

pub const ENDPOINTS_JOB: &str = "
global: {scrape_interval: 1s}
scrape_configs:
- job_name: endpoints
  kubernetes_sd_configs: [{role: endpoints}]
  relabel_configs:
  - {action: keep, regex: true, source_labels: \
                                 [__meta_kubernetes_service_annotation_prometheus_io_scrape]}
  - {source_labels: [__meta_kubernetes_service_name], target_label: Service}
";

const ANNOTATED_PODS: &str = r"
scrape_configs:
- job_name: pods
  params: {format: [text, short]}
  kubernetes_sd_configs: [{role: pod, namespaces: {names: [shop]}}]
  relabel_configs:
  - {action: keep, regex: true, source_labels: [__meta_kubernetes_pod_annotation_prometheus_io_scrape]}
  - {regex: (.+), source_labels: [__meta_kubernetes_pod_annotation_prometheus_io_path], target_label: __metrics_path__}
  - source_labels: [__address__, __meta_kubernetes_pod_annotation_prometheus_io_port]
    regex: ([^:]+)(?::\d+)?;(\d+)
    replacement: $1:$2
    target_label: __address__
  - {action: labelmap, regex: __meta_kubernetes_pod_label_(.+)}
  - {source_labels: [__meta_kubernetes_pod_controller_name], target_label: owner}
- job_name: kubelet
  metric_relabel_configs:
  tls_config:
  scheme: https
  kubernetes_sd_configs: [{role: node}]
";

#[test]
fn the_usual_annotations_find_this_nodes_pods_once_each() {
    let pod = |namespace: &str, ip: &str, phase: &str, scrape: &str| {
        let annotations = json!({
            "prometheus.io/scrape": scrape,
            "prometheus.io/port": "9102",
            "prometheus.io/path": "/m?x",
        });
        let metadata = json!({
            "namespace": namespace,
            "name": ip,
            "annotations": annotations,
            "labels": {"app.io/name": "web"},
            "ownerReferences": [{"kind": "ReplicaSet", "name": "web-1"}],
        });
        let containers = json!([
            {"name": "a", "ports": [{"containerPort": 80}, {"containerPort": 81}]},
            {"name": "b"},
        ]);
        Arc::new(LocalPod::from(json!({
            "metadata": metadata,
            "spec": {"containers": containers},
            "status": {"podIP": ip, "phase": phase},
        })))
    };
    let pods = vec![
        pod("shop", "10.0.0.1", "Running", "true"),
        pod("shop", "10.0.0.2", "Running", "false"),
        pod("shop", "10.0.0.3", "Succeeded", "true"),
        pod("other", "10.0.0.4", "Running", "true"),
    ];
    let node = json!({"status": {"addresses": [{"type": "InternalIP", "address": "fd00::1"}]}});
    let (inventory, (config, warnings)) = (
        TargetDiscovery {
            node_name: "n".into(),
            node,
            pods,
            ..Default::default()
        },
        PrometheusConfig::parse(ANNOTATED_PODS).unwrap(),
    );
    let targets = config
        .scrape_configs
        .iter()
        .flat_map(|job| inventory.targets(job));
    let labels =
        json!({"app_io_name": "web", "instance": "10.0.0.1:9102", "job": "pods", "owner": "web-1"});
    let wanted = json!([
        ["http://10.0.0.1:9102/m%3Fx?format=text&format=short", labels],
        ["https://[fd00::1]:10250/metrics", {"instance": "n", "job": "kubelet"}],
    ]);
    assert_eq!(
        (
            json!(Vec::from_iter(
                targets.map(|target| (target.url.to_string(), target.labels))
            )),
            warnings
        ),
        (wanted, vec![])
    );
}

#[test]
fn each_action_relabels_as_prometheus_does() {
    for (rule, wanted) in [
        (
            "{action: drop, source_labels: [a], regex: X}",
            json!({"a": "Xy", "b": "Xy"}),
        ),
        (
            "{action: drop, source_labels: [a, none], separator: '-', regex: Xy-}",
            json!(null),
        ),
        (
            "{action: keepequal, source_labels: [a], target_label: c}",
            json!(null),
        ),
        (
            "{action: dropequal, source_labels: [a], target_label: b}",
            json!(null),
        ),
        ("{action: labeldrop, regex: a|c}", json!({"b": "Xy"})),
        ("{action: labelkeep, regex: a}", json!({"a": "Xy"})),
        (
            "{action: lowercase, source_labels: [a], target_label: b}",
            json!({"a": "Xy", "b": "xy"}),
        ),
        (
            "{action: uppercase, source_labels: [a], target_label: b}",
            json!({"a": "Xy", "b": "XY"}),
        ),
        (
            "{source_labels: [none], target_label: b}",
            json!({"a": "Xy"}),
        ),
        (
            "{source_labels: [a], regex: (.)(.), target_label: 'k_${1}', replacement: '${2}z'}",
            json!({"a": "Xy", "b": "Xy", "k_X": "yz"}),
        ),
    ] {
        let mut labels = Labels::from(["a", "b"].map(|key| (key.to_owned(), "Xy".to_owned())));
        let kept = relabel::apply(
            &[serde_saphyr::from_str::<RelabelConfig>(rule).unwrap()],
            &mut labels,
        );
        assert_eq!(json!(kept.then_some(labels)), wanted, "{rule}");
    }
}

#[test]
fn a_bad_or_unsupported_configuration_is_named() {
    let job = |more: &str| {
        PrometheusConfig::parse(&format!(
            "scrape_configs:\n- job_name: a\n  basic_auth: {{password: hunter2}}\n  {more}\n"
        ))
    };
    for (more, part) in [
        ("scrape_interval: soon", "is not a time"),
        ("relabel_configs: [{regex: '('}]", "unclosed group"),
        ("relabel_configs: [{action: hashmod}]", "hashmod"),
    ] {
        let error = format!("{:#}", job(more).err().unwrap());
        assert!(
            error.contains(part) && error.contains("line 4") && !error.contains("hunter2"),
            "{error}"
        );
    }
    for (more, wanted) in [
        (
            "scheme: ftp",
            r#"scrape_configs[0]: scheme: "ftp" is neither http nor https"#,
        ),
        (
            "static_configs: [{targets: ['a:1', 'http://u:hunter2@b:2']}]",
            "scrape_configs[0]: static_configs: target 2 is not HOST:PORT",
        ),
    ] {
        assert_eq!(format!("{:#}", job(more).err().unwrap()), wanted);
    }
    let (_, warnings) = job("ec2_sd_configs: []").unwrap();
    assert!(
        warnings[0].starts_with("scrape_configs[0].ec2_sd_configs is not supported")
            && warnings[1].contains("the job a can find no target")
    );
}

#[test]
fn a_static_target_is_the_cluster_agents_unless_it_is_on_the_loopback() {
    let (config, _) = PrometheusConfig::parse(
        "scrape_configs: [{job_name: a, static_configs: [{targets: ['db:1', 'localhost:2', '[::1]:3']}]}]",
    )
    .unwrap();
    let ports = [Scope::Alone, Scope::Node, Scope::Cluster].map(|scope| {
        let targets = scope.static_targets(&config.scrape_configs[0]);
        Vec::from_iter(targets.filter_map(|target| target.url.port()))
    });
    assert_eq!(ports, [vec![1, 2, 3], vec![2, 3], vec![1]]);
}

fn page(scrapes: u64) -> String {
    // The target restarts before the third scrape.
    let requests = [1_000_000, 1_000_007, 2]
        .get(scrapes as usize)
        .copied()
        .unwrap_or(2);
    format!(
        r#"# TYPE requests_total counter
requests_total{{code="200",job="own"}} {requests}
# TYPE heap_bytes gauge
heap_bytes 512
# TYPE secret gauge
secret 1
# TYPE threads_created gauge
threads_created 4
not a sample
# TYPE wait summary
wait{{quantile="0.5"}} 0.2
wait{{quantile="0.9"}} NaN
wait_count {}
# TYPE heap_histogram histogram
heap_histogram_bucket{{le="1"}} {scrapes}
"#,
        100 + 3 * scrapes
    )
}

#[test]
fn declared_series_become_metrics_and_failing_targets_cost_only_themselves() {
    let site = Site::new();
    let scrapes = Arc::new(AtomicU64::new(0));
    let answer = move |headers: HeaderMap| async move {
        let allowed = headers
            .get("authorization")
            .is_some_and(|value| value == "Bearer sesame");
        if !allowed {
            return Err(StatusCode::UNAUTHORIZED);
        }
        Ok(page(scrapes.fetch_add(1, Ordering::Relaxed)))
    };
    let large = format!(
        "# TYPE large gauge\n{}",
        String::from_iter((0..50).map(|index| format!("large{{n=\"{index}\"}} 1\n")))
    );
    let routes = Router::new()
        .route("/metrics", get(answer))
        .route("/large", get(large));
    let server = Loopback::serve(routes.route("/hangs", get(std::future::pending::<()>)));
    let address = server.endpoint().replace("http://", "");
    let root = site.node.root();
    write(root, "token", "sesame\n");
    let targets = |path: &str| {
        json!({
            "targets": [address],
            "labels": {"__metrics_path__": path, "team": "a"},
        })
    };
    let jobs = json!({
        "global": {"scrape_interval": "300ms"},
        "scrape_configs": [
            {
                "job_name": "app",
                "bearer_token_file": root.join("token"),
                "static_configs": [targets("/metrics"), targets("/missing")],
                "metric_relabel_configs": [
                    {"action": "drop", "source_labels": ["__name__"], "regex": "secret"}
                ],
            },
            {"job_name": "large", "sample_limit": 10, "static_configs": [targets("/large")]},
            {"job_name": "hangs", "scrape_timeout": "200ms", "static_configs": [targets("/hangs")]},
        ],
    });
    write(root, "prometheus.yaml", jobs.to_string());
    let declarations = json!([
        {
            "source_labels": ["job", "team"],
            "label_matcher": "^app;a$",
            "metric_selectors": ["^heap_", "^wait"],
            "dimensions": [["ClusterName"], ["quantile"]],
        },
        {
            "metric_selectors": ["^requests_total$", "^heap_bytes$"],
            "dimensions": [["ClusterName"], ["code", "exported_job"]],
        },
        {
            "source_labels": ["job"],
            "label_matcher": "other",
            "metric_selectors": ["threads"],
            "dimensions": [["ClusterName"]],
        },
    ]);
    let processor =
        json!({"metric_declaration": declarations, "metric_unit": {"heap_bytes": "Bytes"}});
    let config = json!({
        "logs": {
            "metrics_collected": {
                "prometheus": {
                    "prometheus_config_path": root.join("prometheus.yaml"),
                    "emf_processor": processor,
                },
            },
        },
    });
    let agent = Agent::start(&site, &config, &[]);

    let requests = || {
        Vec::from_iter(
            points(
                &site,
                "requests_total",
                &[("code", "200"), ("exported_job", "own")],
            )
            .into_iter()
            .map(|point| point.value),
        )
    };
    until("three increases", || requests().len() >= 3);
    assert_eq!(requests()[..3], [7, 2, 0]);
    let heap = wait_for(&site, "heap_bytes", &[("ClusterName", "c")]);
    assert_eq!(
        (&*heap.namespace, &*heap.unit, heap.value),
        ("ContainerInsights/Prometheus", "Bytes", json!(512))
    );
    assert_eq!(wait_for(&site, "wait", &[("quantile", "0.5")]).value, 0.2);
    assert_eq!(
        wait_for(&site, "wait_count", &[("ClusterName", "c")]).value,
        3
    );
    let stored = json!(site.records()).to_string();
    assert!(
        stored.contains(r#""threads_created":4"#)
            && points(&site, "threads_created", &[("ClusterName", "c")]).is_empty()
    );
    assert!(
        !stored.contains("secret")
            && !stored.contains("heap_histogram")
            && !stored.contains(r#""n":"10""#)
    );
    assert!(
        site.cloudwatch.service().groups["/aws/containerinsights/c/prometheus"]
            .streams
            .contains_key("app")
    );

    until("the hanging job to be stale", || {
        agent.health()["staleSeconds"]["the Prometheus job hangs"].is_u64()
    });
    let problems = agent.health()["problems"].clone();
    for (job, part) in [
        ("app", "1 of 2 targets"),
        ("app", "404"),
        ("large", "over 10 samples"),
        ("hangs", "scrape_timeout"),
    ] {
        assert!(
            problems[format!("the Prometheus job {job}")]
                .as_str()
                .unwrap()
                .contains(part),
            "{problems}"
        );
    }
    assert!(
        agent.dropped("prometheus", "malformed") > 0 && !agent.process.log().contains("sesame")
    );
}
