//! Stacks that differ from their charts: in images' names, in outputs, and in where secrets stand.

use super::fluent_bit::fluent_bit;
use super::old_stack::{messages, shop};
use super::*;

fn container(workload: &mut Value) -> &mut Value {
    &mut workload["spec"]["template"]["spec"]["containers"][0]
}

#[test]
fn a_program_is_carried_over_whatever_its_image_is_called() {
    let mut objects = shop();
    objects.extend(fluent_bit(""));
    let expected = check(objects.clone(), &["-ojson"]).json();
    let mut renamed = 0;
    for object in &mut objects {
        let name = object["metadata"]["name"].as_str().unwrap();
        if object["kind"] != "ConfigMap" && ["cwagent", "scraper", "fluent-bit"].contains(&name) {
            container(object)["image"] = "registry.example/platform/shipper:7".into();
            renamed += 1;
        }
    }
    assert_eq!(renamed, 3);
    let report = check(objects, &["-ojson"]).json();
    assert!(report["values"]["agent"]["config"]["joiner"]["logs"]["routes"].is_array());
    assert_eq!(report["values"], expected["values"]);
    assert_eq!(report["findings"], expected["findings"]);
}

#[test]
fn only_a_fluent_bit_that_is_known_to_send_elsewhere_is_left_alone() {
    let with_output = |name: &str| {
        let [mut shipper, mut files] = fluent_bit("");
        let secret = json!({"secretKeyRef": {"name": "logs", "key": "output"}});
        container(&mut shipper)["env"] = json!([{"name": "OUTPUT", "valueFrom": secret}]);
        container(&mut shipper)["ports"] = json!([{"containerPort": 24224, "hostPort": 24224}]);
        files["data"]["outputs.conf"] = format!("[OUTPUT]\n    Name {name}\n    Match *\n").into();
        let node = json!({"fieldRef": {"fieldPath": "status.hostIP"}});
        let env = json!([{"name": "FLUENT_HOST", "valueFrom": node}]);
        let pod = json!({"containers": [{"name": "main", "image": "shop/app", "env": env}]});
        let client = workload("Deployment", "shop", "web", pod);
        check([shipper, files, client], &["-ojson"])
    };
    let elsewhere = with_output("loki");
    assert_eq!(elsewhere.code, 0, "{}", elsewhere.stdout);

    let unknown = with_output("${OUTPUT}").json();
    let quoted = messages(&unknown, "fluent-bit-config");
    assert!(quoted[0].contains("line 2: `Name ${OUTPUT}`"), "{quoted:?}");
    assert_eq!(messages(&unknown, "lost-address").len(), 1);
}

#[test]
fn a_prometheus_file_shows_no_secret_under_any_key() {
    let mut objects = shop();
    objects[2]["data"]["jobs.yml"] = "\
scrape_configs:
  - job_name: queues
    params: {door: [opensesame]}
    http_headers: {X-Door: {values: [opensesame]}}
    static_configs:
      - targets: ['queues.shop.svc:9090']
remote_write: [{url: 'https://metrics.example/opensesame'}]
"
    .into();
    let ran = check(objects, &["-ojson"]);
    assert!(!ran.stdout.contains("opensesame"), "{}", ran.stdout);
    let report = ran.json();
    let quoted = messages(&report, "prometheus-config").join("\n");
    assert!(quoted.contains("line 4: `http_headers: ***`"), "{quoted}");
    let job = &report["values"]["agent"]["prometheus"]["config"]["scrape_configs"][0];
    assert_eq!(job["job_name"], "queues");
    assert_eq!(
        job["static_configs"][0]["targets"][0],
        "queues.shop.svc:9090"
    );
}

#[cfg(unix)]
#[test]
fn only_its_owner_can_read_a_file_of_values_with_a_password() {
    use std::os::unix::fs::PermissionsExt;

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("values.yaml");
    assert_eq!(check(shop(), &["--values", path.to_str().unwrap()]).code, 0);
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0);
}
