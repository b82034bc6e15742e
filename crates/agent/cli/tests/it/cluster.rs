//! The cluster agent on a real API server, with the rights that its page lists.

mod expected;
mod lookup;
mod prometheus;

use std::collections::BTreeSet;
use std::io::Read;
use std::path::Path;

use joiner_testbed::cloudwatch::emf::{Metric, validate};
use joiner_testbed::{
    ControlPlane, Process, aws_variables, eventually, free_port, http_get, until,
};
use serde_json::{Value, json};

use crate::running::Site;

const OBJECTS: &str = include_str!("cluster/objects.yaml");

struct Agent {
    process: Process,
    port: u16,
}

impl Agent {
    fn start(site: &Site, kubeconfig: &Path, enhanced: bool) -> Self {
        let port = free_port();
        let mut command = crate::node::agent();
        let settings =
            json!({"enhanced_container_insights": enhanced, "metrics_collection_interval": 2});
        let config = site.node.path(&format!("{port}.json"));
        let logs =
            json!({"force_flush_interval": 1, "metrics_collected": {"kubernetes": settings}});
        std::fs::write(&config, json!({"logs": logs}).to_string()).unwrap();
        command
            .args([
                "run",
                "--only",
                "cluster",
                "--events=false",
                "--cluster-name",
                "c",
                "--config",
            ])
            .arg(config);
        command
            .arg("--kubeconfig")
            .arg(kubeconfig)
            .arg("--state-dir")
            .arg(site.node.path(&port.to_string()));
        command
            .arg(format!("--cluster-listen=127.0.0.1:{port}"))
            .envs(aws_variables(&site.cloudwatch.endpoint()));
        let process = site.spawn(&mut command);
        until("the cluster to be listed", || {
            matches!(http_get(port, "/readyz"), Some((200, _)))
        });
        Self { process, port }
    }

    fn request(&self, method: &str, path: &str) -> reqwest::blocking::RequestBuilder {
        let client = reqwest::blocking::Client::builder()
            .no_proxy()
            .build()
            .unwrap();
        client.request(
            method.parse().unwrap(),
            format!("http://127.0.0.1:{}{path}", self.port),
        )
    }

    fn ask(&self, path: &str, question: Value) -> Value {
        self.request("POST", path)
            .json(&question)
            .send()
            .unwrap()
            .json()
            .unwrap()
    }

    /// The series leave out `uid`, which the API server makes up.
    fn series(&self) -> String {
        let uid = regex::Regex::new(r#",uid="[^"]+""#).unwrap();
        uid.replace_all(&http_get(self.port, "/metrics").unwrap().1, "")
            .into_owned()
    }
}

fn fill(plane: &ControlPlane) {
    plane.apply(OBJECTS);
    let flags = [
        "apply",
        "--server-side",
        "--force-conflicts",
        "--subresource=status",
        "-f",
        "-",
    ];
    let output = plane.try_kubectl(&flags, OBJECTS);
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    // Both IP families name the same two pods, of which one is ready.
    for (family, ips) in [
        ("IPv4", ["10.0.1.5", "10.0.1.6"]),
        ("IPv6", ["fd00::5", "fd00::6"]),
    ] {
        let endpoint = |ip, pod, ready| {
            json!({
                "addresses": [ip],
                "conditions": {"ready": ready},
                "targetRef": {"kind": "Pod", "name": pod},
            })
        };
        let name = format!("shop-{}", family.to_lowercase());
        let slice = json!({
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "addressType": family,
            "metadata": {"name": name, "labels": {"kubernetes.io/service-name": "shop"}},
            "endpoints": [
                endpoint(ips[0], "web-5d9c-a", true),
                endpoint(ips[1], "web-5d9c-b", false),
            ],
        });
        plane.apply(&slice.to_string());
    }
}

fn rules(without: &str) -> Value {
    let watched = "pods nodes namespaces services persistentvolumes persistentvolumeclaims \
                   deployments replicasets statefulsets daemonsets jobs cronjobs endpointslices \
                   ingresses";
    let watched: Vec<_> = watched
        .split(' ')
        .filter(|resource| *resource != without)
        .collect();
    json!([
        {
            "apiGroups": ["", "apps", "batch", "discovery.k8s.io", "networking.k8s.io"],
            "resources": watched,
            "verbs": ["list", "watch"],
        },
        {"nonResourceURLs": ["/metrics"], "verbs": ["get"]},
        {
            "apiGroups": ["coordination.k8s.io"],
            "resources": ["leases"],
            "verbs": ["get", "create", "update"],
        },
    ])
}

/// The records of each report, in order of time.
fn reports(site: &Site) -> Vec<Vec<Value>> {
    let mut records = site.records();
    records.sort_by(|a, b| a["Timestamp"].as_str().cmp(&b["Timestamp"].as_str()));
    records
        .chunk_by(|a, b| a["Timestamp"] == b["Timestamp"])
        .map(<[_]>::to_vec)
        .collect()
}

fn metrics(records: &[Value], control_plane: bool) -> Vec<(String, Metric)> {
    let records = records
        .iter()
        .filter(|record| (record["Type"] == "ControlPlane") == control_plane);
    let typed = |record: &Value| {
        let kind = record["Type"].as_str().unwrap().to_owned();
        validate(&record.to_string())
            .unwrap()
            .into_iter()
            .map(move |metric| (kind.clone(), metric))
    };
    records.flat_map(typed).collect()
}

#[track_caller]
fn assert_report(records: &[Value], table: &[expected::Row]) {
    let line =
        |kind: &str, name: &str, set: &str, value: &Value| format!("{kind} {name} [{set}] {value}");
    let mut found = Vec::new();
    for (kind, mut metric) in metrics(records, false) {
        assert_eq!(
            (&*metric.namespace, &*metric.unit),
            ("ContainerInsights", "Count")
        );
        assert_eq!(
            metric.dimensions.remove("ClusterName").as_deref(),
            Some("c")
        );
        let set: Vec<_> = metric
            .dimensions
            .iter()
            .map(|(key, value)| format!("{key}={value}"))
            .collect();
        found.push(line(&kind, &metric.name, &set.join(" "), &metric.value));
    }
    let mut wanted = Vec::new();
    for (kind, sets, values) in table {
        for set in [""].iter().chain(*sets) {
            wanted.extend(
                values
                    .iter()
                    .map(|(name, value)| line(kind, name, set, &json!(value))),
            );
        }
    }
    found.sort();
    wanted.sort();
    assert_eq!(found, wanted);
}

fn check_series(agent: &Agent) {
    let page = agent.series();
    let lines: BTreeSet<_> = page.lines().collect();
    assert_eq!(lines.len(), page.lines().count(), "a line is repeated");
    let missing: Vec<_> = expected::SERIES
        .lines()
        .filter(|line| !lines.contains(line))
        .collect();
    assert!(missing.is_empty(), "{missing:#?} in\n{page}");

    let answer = agent
        .request("GET", "/metrics")
        .header("accept-encoding", "gzip")
        .send()
        .unwrap();
    assert_eq!(answer.headers()["content-encoding"], "gzip");
    let mut unpacked = String::new();
    flate2::read::GzDecoder::new(answer)
        .read_to_string(&mut unpacked)
        .unwrap();
    assert_eq!(unpacked, http_get(agent.port, "/metrics").unwrap().1);
    let mut parser = joiner_agent_base::exposition::Parser::default();
    let mut samples = 0;
    parser.feed(unpacked.as_bytes(), &mut |_| samples += 1);
    assert_eq!(
        (samples, parser.bad_lines),
        (
            page.lines().filter(|line| !line.starts_with('#')).count(),
            0
        )
    );
}

fn check_lookups(agent: &Agent) {
    for (address, workload) in expected::ADDRESSES {
        let found =
            &agent.ask("/v1/workloads", json!({"addresses": [address]}))["workloads"][address];
        let wanted = workload
            .map(|(kind, name)| json!({"kind": kind, "name": name, "namespace": "default"}));
        assert_eq!(*found, json!(wanted), "{address}");
    }
    let answer = agent.ask(
        "/v1/services",
        json!({"pods": ["default/web-5d9c-a", "default/web-5d9c-b", "x"]}),
    );
    assert_eq!(
        answer,
        json!({"apiVersion": "joiner.sh/v1", "services": {"default/web-5d9c-a": ["shop"]}})
    );
    let many = json!({"addresses": vec!["10.0.0.1"; 1001]}).to_string();
    for (body, status) in [("{".to_owned(), 400), ("[[".repeat(9999), 400), (many, 413)] {
        assert_eq!(
            agent
                .request("POST", "/v1/workloads")
                .body(body)
                .send()
                .unwrap()
                .status(),
            status
        );
    }
}

fn check_control_plane(plane: &ControlPlane, site: &Site) {
    for _ in 0..3 {
        assert_eq!(
            plane.get("/api/v1/namespaces/default/podtemplates/absent"),
            None
        );
    }
    let total = |name: &str, read: fn(&Value) -> Option<u64>| -> u64 {
        let records = site.records();
        let own = records
            .iter()
            .filter(|record| record["resource"] == "podtemplates" && record["verb"] == "GET");
        own.filter_map(|record| read(&record[name])).sum()
    };
    until("three requests to be counted", || {
        total("apiserver_request_total", Value::as_u64) == 3
    });
    until("and timed", || {
        total("apiserver_request_duration_seconds", |value| {
            value["Count"].as_u64()
        }) == 3
    });
    let names: BTreeSet<_> = metrics(&site.records(), true)
        .into_iter()
        .map(|(_, metric)| metric.name)
        .collect();
    let missing: Vec<_> = expected::CONTROL_PLANE
        .iter()
        .filter(|name| !names.contains(**name))
        .collect();
    assert!(missing.is_empty(), "{missing:?} in {names:?}");
}

#[test]
fn one_agent_at_a_time_reports_the_cluster_and_each_serves_series_and_lookups() {
    let plane = ControlPlane::start_api_server();
    let site = Site::new();
    let whole = plane.account("default", rules(""));
    let partial = plane.account("partial", rules("nodes"));
    fill(&plane);
    let mut first = Agent::start(&site, &whole, true);
    let report = eventually("a whole report", || {
        Some(reports(&site)).filter(|all| all.len() > 1)
    })
    .remove(0);
    assert_report(
        &report,
        &[expected::NODES, expected::BASIC, expected::ENHANCED].concat(),
    );
    assert!(
        site.cloudwatch
            .service()
            .groups
            .contains_key("/aws/containerinsights/c/performance")
    );
    check_series(&first);
    check_lookups(&first);

    let second = Agent::start(&site, &partial, false);
    check_lookups(&second);
    assert!(
        second.process.log().contains("cannot watch nodes")
            && !second.series().contains("kube_node")
    );
    check_control_plane(&plane, &site);
    assert!(first.process.terminate().success());
    let so_far = reports(&site).len();
    let all = eventually("the next leader's report", || {
        Some(reports(&site)).filter(|all| all.len() > so_far + 1)
    });
    assert_report(&all[so_far], expected::BASIC);
    assert!(all.iter().all(|report| {
        report
            .iter()
            .filter(|record| record["Type"] == "Cluster")
            .count()
            <= 1
    }));

    plane.kubectl(&["delete", "pod", "web-5d9c-b", "--force"]);
    until("the pod to go", || !second.series().contains("web-5d9c-b"));
    assert_eq!(
        second.ask("/v1/workloads", json!({"addresses": ["10.0.1.6"]}))["workloads"]["10.0.1.6"]["name"],
        "web"
    );
}
