//! The cluster agent scrapes what is on no node, once for all its replicas.

use axum::Router;
use axum::routing::get;
use joiner_testbed::{ControlPlane, Loopback, until};
use serde_json::json;

use crate::running::Site;

const OBJECTS: &str = "
apiVersion: v1
kind: Service
metadata: {name: db, labels: {team: a}}
spec: {ports: [{name: metrics, port: 9187}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: db-1, labels: {kubernetes.io/service-name: db}}
addressType: IPv4
ports: [{name: metrics, port: 9188}]
endpoints:
- {addresses: [192.0.2.1]}
- {addresses: [192.0.2.2], targetRef: {kind: Pod, name: on-a-node}}
";

#[test]
fn one_replica_scrapes_services_and_their_endpoints_outside_pods() {
    let plane = ControlPlane::start_api_server();
    plane.apply(OBJECTS);
    let page = Loopback::serve(Router::new().route("/metrics", get("# TYPE rows gauge\nrows 3\n")));
    let job = |name: &str, role: &str, team: &str| {
        let team_label = "__meta_kubernetes_service_label_team";
        // Every address is replaced, so that nothing is scraped but the test's own page.
        let rules = json!([
            {"action": "keep", "source_labels": [team_label], "regex": team},
            {"source_labels": ["__address__"], "target_label": "instance"},
            {"target_label": "__address__", "replacement": page.endpoint().replace("http://", "")},
        ]);
        json!({"job_name": name, "kubernetes_sd_configs": [{"role": role}], "relabel_configs": rules})
    };
    let jobs = json!({
        "global": {"scrape_interval": "300ms", "scrape_timeout": "2m"},
        "scrape_configs": [
            job("services", "service", "a"),
            job("endpoints", "endpoints", "a"),
            job("nothing", "service", "b"),
        ],
    });
    let prometheus = json!({"prometheus_config_path": "env:JOBS"});
    let logs = json!({"force_flush_interval": 0, "metrics_collected": {"prometheus": prometheus}});
    let sites = [Site::new(), Site::new()];
    let agents = sites.each_ref().map(|site| {
        let mut command = site.command(&["--only", "cluster", "--events=false", "--kubeconfig"]);
        command
            .arg(plane.kubeconfig())
            .arg("--config")
            .arg(site.node.config(&json!({"logs": logs})));
        site.spawn(command.env("JOBS", jobs.to_string()))
    });

    let instances = |site: &Site| {
        let records = site.records();
        let mut all = Vec::from_iter(records.iter().map(|it| it["instance"].to_string()));
        all.sort();
        all.dedup();
        all
    };
    until("both jobs and the warning", || {
        let warns =
            |agent: &joiner_testbed::Process| agent.log().contains("job nothing finds no targets");
        sites.iter().any(|site| instances(site).len() > 1) && agents.iter().any(warns)
    });
    let mut found = sites.each_ref().map(instances);
    found.sort();
    assert_eq!(
        found[1],
        [r#""192.0.2.1:9188""#, r#""db.default.svc:9187""#]
    );
    assert_eq!(found[0], [""; 0]);
}
