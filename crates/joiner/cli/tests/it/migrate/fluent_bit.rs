//! Fluent Bit's configuration is found in its ConfigMap, and becomes routes in the values.

use super::old_stack::{NAMESPACE, config_map, messages, values_file};
use super::*;

const MAIN: &str = "\
[INPUT]
    Name             tail
    Tag              kube.*
    Path             /var/log/containers/*.log
    multiline.parser cri

@INCLUDE outputs.conf
";

const OUTPUTS: &str = "\
[OUTPUT]
    Name              cloudwatch_logs
    Match             *
    log_group_name    /teams/${TEAM}
    log_stream_prefix ${NODE}-
";

/// Returns a Fluent Bit and its ConfigMap, with these lines after its output.
pub fn fluent_bit(more: &str) -> [Value; 2] {
    let container = json!({
        "name": "main",
        "image": "public.ecr.aws/aws-observability/aws-for-fluent-bit:3.0.0",
        "env": [
            {"name": "TEAM", "valueFrom": {"configMapKeyRef": {"name": "logs", "key": "team"}}},
            {"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
        ],
        "volumeMounts": [
            {"name": "config", "mountPath": "/fluent-bit/etc/"},
            {"name": "logs", "mountPath": "/var/log"},
            {"name": "audit", "mountPath": "/audit"},
        ],
    });
    let pod = json!({
        "containers": [container],
        "tolerations": [{"operator": "Exists"}],
        "volumes": [
            {"name": "config", "configMap": {"name": "logs"}},
            {"name": "logs", "hostPath": {"path": "/var/log"}},
            {"name": "audit", "hostPath": {"path": "/srv/audit"}},
        ],
    });
    let outputs = format!("{OUTPUTS}{more}");
    let files = json!({"fluent-bit.conf": MAIN, "outputs.conf": outputs, "team": "shop"});
    [
        workload("DaemonSet", NAMESPACE, "fluent-bit", pod),
        config_map(NAMESPACE, "logs", files),
    ]
}

#[test]
fn the_values_have_the_routes_and_mount_their_files() {
    let more = "[INPUT]\n    Name tail\n    Tag audit\n    Path /audit/*.log\n\
                [FILTER]\n    Name modify\n    Match audit\n    Add api_token opensesame\n";
    let file = values_file(&json!({}));
    let path = file.path().to_str().unwrap();
    let ran = check(fluent_bit(more), &["-ojson", "--values", path]);
    assert_eq!(ran.code, 0, "{}", ran.stdout);
    assert!(!ran.stdout.contains("opensesame"));

    let values: Value = serde_saphyr::from_str(&std::fs::read_to_string(path).unwrap()).unwrap();
    let routes = &values["agent"]["config"]["joiner"]["logs"]["routes"];
    assert_eq!(routes[0]["log_group_name"], "/teams/shop");
    assert_eq!(
        routes[0]["log_stream_name"],
        "{hostname}-kube.{dotted_path}"
    );
    assert_eq!(routes[1]["files"]["paths"], json!(["/srv/audit/*.log"]));
    assert_eq!(routes[1]["steps"][0]["add"]["api_token"], "opensesame");
    let volume = &values["agent"]["linux"]["extraVolumes"][0];
    assert_eq!(volume["hostPath"]["path"], "/srv/audit");
}

#[test]
fn a_blocker_quotes_its_line_without_secrets() {
    let more = "    Header X-Door opensesame\n[FILTER]\n    Name lua\n    Match *\n";
    let ran = check(fluent_bit(more), &["-ojson"]);
    assert_eq!(ran.code, 1);
    assert!(!ran.stdout.contains("opensesame"));
    let file = "ConfigMap amazon-cloudwatch/logs, key outputs.conf";
    let report = ran.json();
    let quoted = messages(&report, "fluent-bit-config");
    assert!(quoted[0].starts_with(&format!("{file}, line 6: `Header ")));
    let lua = format!("{file}, line 8: `Name lua`: the agent has no such filter");
    assert_eq!(quoted[1..], [lua]);
}

#[test]
fn a_configuration_that_is_not_found_blocks_if_logs_are_mounted() {
    let [reader, _] = fluent_bit("");
    let mut idle = reader.clone();
    idle["spec"]["template"]["spec"]["containers"][0]["volumeMounts"] = json!([]);
    for (shipper, code) in [(reader, 1), (idle, 0)] {
        let ran = check([shipper], &["-ojson"]);
        assert_eq!(messages(&ran.json(), "config-not-found").len(), 1);
        assert_eq!(ran.code, code, "{}", ran.stdout);
    }
}

#[test]
fn pods_on_other_nodes_do_not_start_to_ship_unnoticed() {
    let severity = |key: &str, value: Value, args: &[&str]| {
        let mut objects = fluent_bit("");
        objects[0]["spec"]["template"]["spec"][key] = value;
        let report = check(objects, &[args, &["-ojson"]].concat()).json();
        let mut findings = report["findings"].as_array().unwrap().iter();
        let finding = findings.find(|it| it["id"] == "fluent-bit-nodes");
        finding.map_or(Value::Null, |it| it["severity"].clone())
    };
    let (linux, team) = (json!({"kubernetes.io/os": "linux"}), json!({"team": "a"}));
    assert_eq!(severity("nodeSelector", linux, &[]), Value::Null);
    assert_eq!(severity("nodeSelector", team.clone(), &[]), "blocker");
    assert_eq!(severity("tolerations", json!([]), &[]), "warning");
    let own = values_file(&json!({"agent": {"nodeSelector": team}}));
    let args = ["--with-values", own.path().to_str().unwrap()];
    assert_eq!(severity("nodeSelector", team, &args), "warning");
}
