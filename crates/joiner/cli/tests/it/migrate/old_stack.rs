//! The CloudWatch stack's configuration is carried over, and what leans on that stack is found.

use super::*;

pub const NAMESPACE: &str = "amazon-cloudwatch";

pub const NODE_CONFIG: &str = r#"{
	"agent": {"debug": true, "run_as_user": "cwagent"},
	"logs": {
		"force_flush_interval": 15,
		"metrics_collected": {"kubernetes": {"cluster_name": "shop"}, "emf": {}}
	},
	"metrics": {
		"namespace": "Shop",
		"metrics_collected": {"statsd": {"service_address": ":9125"}}
	}
}"#;

const SCRAPER_CONFIG: &str = r#"{"logs": {"force_flush_interval": 5, "metrics_collected": {"prometheus": {
  "prometheus_config_path": "/etc/scrape/jobs.yml",
  "emf_processor": {"metric_declaration": [
    {"source_labels": ["job"], "label_matcher": "^queues$", "dimensions": [["ClusterName", "queue"]],
     "metric_selectors": ["^queue_"]}
  ]}
}}}}"#;

const JOBS: &str = "scrape_configs:
  - job_name: queues
    basic_auth: {username: reader, password: opensesame}
    static_configs:
      - targets: ['queues.shop.svc:9090']
";

pub fn config_map(namespace: &str, name: &str, data: Value) -> Value {
    let metadata = json!({"name": name, "namespace": namespace});
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data})
}

/// Returns a pod that mounts each ConfigMap at its path.
fn pod(mut container: Value, mounts: &[(&str, &str)]) -> Value {
    let volume = |(name, _): &(&str, &str)| json!({"name": name, "configMap": {"name": name}});
    let mount = |(name, path): &(&str, &str)| json!({"name": name, "mountPath": path});
    container["name"] = "main".into();
    container["volumeMounts"] = mounts.iter().map(mount).collect();
    json!({"containers": [container], "volumes": Value::from_iter(mounts.iter().map(volume))})
}

fn service(of: &Value, name: &str, ports: Value) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": name, "namespace": of["metadata"]["namespace"]},
        "spec": {"selector": of["spec"]["selector"]["matchLabels"], "ports": ports},
    })
}

fn client(name: &str, env: Value) -> Value {
    let pod = json!({"containers": [{"name": "main", "image": "shop/app", "env": env}]});
    workload("Deployment", "shop", name, pod)
}

fn node_address(name: &str) -> Value {
    json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": "status.hostIP"}}})
}

/// Returns an agent on each node, one that scrapes, an X-Ray daemon, and their clients.
pub fn shop() -> Vec<Value> {
    let image = "amazon/cloudwatch-agent:1.3";
    let ports = json!([
        {"containerPort": 9125, "hostPort": 9125, "protocol": "UDP"},
        {"containerPort": 25888, "hostPort": 25888},
    ]);
    let on_nodes = pod(
        json!({"image": image, "ports": ports}),
        &[("node", "/etc/cwagentconfig")],
    );
    let scraping = pod(
        json!({"image": image}),
        &[("scraper", "/etc/cwagentconfig/"), ("jobs", "/etc/scrape")],
    );
    let daemon = json!({
        "image": "amazon/aws-xray-daemon",
        "args": ["-b", "0.0.0.0:2001", "--region=eu-west-3"],
        "ports": [{"name": "segments", "containerPort": 2001, "protocol": "UDP"}],
    });
    let daemon = workload("DaemonSet", "tracing", "xray", pod(daemon, &[]));
    let segments = json!([{"port": 2000, "targetPort": "segments", "protocol": "UDP"}]);
    let mut probe = client("probe", variables(&[("URL", "segments.tracing:2020")]));
    probe["metadata"]["annotations"] = json!({"helm.sh/hook": "test-success"});
    vec![
        config_map(NAMESPACE, "node", json!({"any-name.json": NODE_CONFIG})),
        config_map(NAMESPACE, "scraper", json!({"c.json": SCRAPER_CONFIG})),
        config_map(NAMESPACE, "jobs", json!({"jobs.yml": JOBS})),
        workload("DaemonSet", NAMESPACE, "cwagent", on_nodes),
        workload("Deployment", NAMESPACE, "scraper", scraping),
        service(&daemon, "segments", segments),
        daemon,
        client(
            "web",
            variables(&[("AWS_XRAY_DAEMON_ADDRESS", "segments.tracing.svc:2000")]),
        ),
        client(
            "worker",
            json!([node_address("STATSD_HOST"), {"name": "STATSD_PORT", "value": "9125"}]),
        ),
        client(
            "mailer",
            json!([node_address("NODE"), {"name": "SINK", "value": "tcp://$(NODE):25888"}]),
        ),
        probe,
        client("other", json!([node_address("DD_STATSD_HOST")])),
    ]
}

pub fn messages<'a>(report: &'a Value, id: &str) -> Vec<&'a str> {
    let findings = report["findings"].as_array().unwrap().iter();
    let own = findings.filter(|finding| finding["id"] == id);
    own.map(|it| it["message"].as_str().unwrap()).collect()
}

#[track_caller]
fn report(objects: Vec<Value>, args: &[&str], code: i32) -> Value {
    let ran = check(objects, &[args, &["-ojson"]].concat());
    assert_eq!(ran.code, code, "{}{}", ran.stderr, ran.stdout);
    ran.json()
}

pub fn values_file(values: &Value) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, values.to_string()).unwrap();
    file
}

#[test]
fn the_programs_configurations_are_joined_and_only_the_file_has_the_password() {
    let file = values_file(&json!({}));
    let path = file.path().to_str().unwrap();
    let shown = report(shop(), &["--values", path], 0);
    assert!(!shown.to_string().contains("opensesame"));
    assert!(!check(shop(), &[]).stdout.contains("opensesame"));

    let values: Value = serde_saphyr::from_str(&std::fs::read_to_string(path).unwrap()).unwrap();
    let agent = &values["agent"];
    let scraper: Value = serde_json::from_str(SCRAPER_CONFIG).unwrap();
    let processor = &scraper["logs"]["metrics_collected"]["prometheus"]["emf_processor"];
    let expected = json!({
        "agent": {"run_as_user": "cwagent"},
        "logs": {
            "force_flush_interval": 5,
            "metrics_collected": {
                "kubernetes": {"cluster_name": "shop"},
                "emf": {},
                "prometheus": {"emf_processor": processor},
            },
        },
        "metrics": {"namespace": "Shop", "metrics_collected": {"statsd": {"service_address": ":9125"}}},
        "traces": {"region_override": "eu-west-3", "traces_collected": {"xray": {"bind_address": ":2001"}}},
    });
    assert_eq!(agent["config"], expected);
    assert_eq!(
        agent["prometheus"]["config"],
        serde_saphyr::from_str::<Value>(JOBS).unwrap()
    );
    assert_eq!(
        agent["services"],
        json!([{
            "name": "segments",
            "namespace": "tracing",
            "ports": [{"port": 2000, "targetPort": 2001, "protocol": "UDP"}],
        }])
    );
    assert_eq!(values["settings"]["clusterName"], "shop");
    assert_eq!(messages(&shown, "kept-address").len(), 3);
    report(shop(), &["--with-values", path], 0);
}

#[test]
fn pods_that_would_send_to_nothing_are_named() {
    let own =
        values_file(&json!({"clusterName": "shop", "teamName": "a", "settings": {"tier": 1}}));
    let report = report(shop(), &["--with-values", own.path().to_str().unwrap()], 1);
    assert_eq!(
        messages(&report, "lost-address"),
        [
            "nothing would answer at the node's port 9125, which is named by Deployment \
             shop/worker (STATSD_HOST)",
            "nothing would answer at the node's port 25888, which is named by Deployment \
             shop/mailer (SINK)",
            "nothing would answer at port 2000 of Service tracing/segments, which is named by \
             Deployment shop/web (AWS_XRAY_DAEMON_ADDRESS)",
        ]
    );
    let foreign = messages(&report, "foreign-values");
    assert!(
        foreign[0].ends_with(": teamName, settings.tier"),
        "{foreign:?}"
    );
}

#[test]
fn what_cannot_be_carried_is_quoted_with_its_line() {
    let changed = |index: usize, key: &str, text: &str, id| {
        let mut objects = shop();
        objects[index]["data"][key] = text.into();
        messages(&report(objects, &[], 1), id).join("\n")
    };
    let node = |from, to| {
        changed(
            0,
            "any-name.json",
            &NODE_CONFIG.replace(from, to),
            "agent-config",
        )
    };
    assert_eq!(
        node("\"Shop\",\n", "\"Shop\",\n\t\t\"teleport\": 1,\n"),
        "ConfigMap amazon-cloudwatch/node, key any-name.json, line 9: `\"teleport\": 1,`: \
         metrics.teleport is not supported"
    );
    for (from, to, quoted) in [
        (
            "\"Shop\"",
            "\"AWS/EC2\"",
            "line 8: `\"namespace\": \"AWS/EC2\",`",
        ),
        (
            ": 15,",
            ": 15,,",
            "line 4: `\"force_flush_interval\": 15,,`",
        ),
    ] {
        let message = node(from, to);
        assert!(message.contains(quoted), "{message}");
    }
    let jobs = format!(
        "{JOBS}  - job_name: vault\n    consul_sd_configs: [{{token: abcd1234efgh}}]\n    bearer_token_file: /vault/t\n"
    );
    let message = changed(2, "jobs.yml", &jobs, "prometheus-config");
    assert!(
        message.contains("line 7: `consul_sd_configs:")
            && message.contains("line 8: `bearer_token_file:")
            && !message.contains("abcd1234efgh"),
        "{message}"
    );
    let other_role =
        SCRAPER_CONFIG.replacen('{', r#"{"agent": {"credentials": {"role_arn": "r"}},"#, 1);
    let message = changed(1, "c.json", &other_role, "config-conflict");
    assert!(message.contains("cwagent differs from the rest of the stack in agent.credentials"));

    let without = report(shop().split_off(1), &[], 1);
    assert!(messages(&without, "config-not-found")[0].ends_with("lacks the ConfigMap node"));
}

#[test]
fn an_operators_resource_brings_its_variables_its_files_and_its_jobs() {
    let config = json!({"logs": {
        "logs_collected": {"files": {"collect_list": [
            {"file_path": "/data/app/*.log", "log_group_name": "/${STAGE}/app"},
        ]}},
        "metrics_collected": {"prometheus": {}},
    }});
    let jobs: Value = serde_saphyr::from_str(JOBS).unwrap();
    let resource = json!({
        "apiVersion": "cloudwatch.aws.amazon.com/v1alpha1",
        "kind": "AmazonCloudWatchAgent",
        "metadata": {"name": "agent", "namespace": NAMESPACE},
        "spec": {
            "mode": "daemonset",
            "config": config.to_string(),
            "prometheus": {"config": jobs},
            "env": [{"name": "STAGE", "value": "live"}, {"name": "UNUSED", "value": "x"}],
            "volumes": [{"name": "data", "hostPath": {"path": "/mnt/disk"}}],
            "volumeMounts": [{"name": "data", "mountPath": "/data"}],
        },
    });
    // The operator's own DaemonSet repeats the resource, so its ConfigMap is not needed.
    let made = pod(
        json!({"image": "cloudwatch-agent"}),
        &[("agent", "/etc/cwagentconfig")],
    );
    let objects = vec![resource, workload("DaemonSet", NAMESPACE, "agent", made)];
    let agent = report(objects, &[], 0)["values"]["agent"].take();
    let files = &agent["config"]["logs"]["logs_collected"]["files"]["collect_list"];
    assert_eq!(files[0]["file_path"], "/mnt/disk/app/*.log");
    assert_eq!(
        agent["linux"]["extraVolumeMounts"][0]["mountPath"],
        "/host/mnt/disk/app"
    );
    assert_eq!(agent["env"], variables(&[("STAGE", "live")]));
    assert_eq!(
        agent["prometheus"]["config"]["scrape_configs"][0]["job_name"],
        "queues"
    );
    assert_eq!(
        agent["config"]["joiner"]["logs"]["containers"]["enabled"],
        false
    );
}

#[test]
fn a_rendered_service_without_a_namespace_gets_the_one_that_its_clients_name() {
    let mut objects = shop();
    for object in &mut objects[..7] {
        let metadata = object["metadata"].as_object_mut().unwrap();
        metadata.remove("namespace");
    }
    let report = report(objects, &[], 0);
    let kept = &report["values"]["agent"]["services"][0];
    assert_eq!(kept["namespace"], "tracing");
    assert_eq!(messages(&report, "kept-address").len(), 3);
}

#[test]
fn a_cluster_keeps_the_name_under_which_its_metrics_are_filed() {
    let controller = karpenter("1.8.2", variables(&[("CLUSTER_NAME", "eks-7")]));
    let values = report([shop(), vec![controller]].concat(), &[], 0)["values"].take();
    assert_eq!(values["settings"]["clusterName"], "eks-7");
    assert_eq!(
        values["agent"]["env"],
        variables(&[("CLUSTER_NAME", "shop")])
    );
}

#[test]
fn taints_that_wait_for_an_old_daemon_set_block() {
    let mut waiting = pool(100);
    waiting["metadata"]["name"] = "waiting".into();
    waiting["spec"]["template"]["spec"]["startupTaints"] = json!([
        {"key": "nidhogg.uswitch.com/amazon-cloudwatch.cwagent", "effect": "NoSchedule"},
        {"key": "example.com/xrayed", "effect": "NoSchedule"},
    ]);
    let listed = json!({"daemonsets": [{"name": "xray", "namespace": "tracing"}]}).to_string();
    let nidhogg = config_map("kube-system", "nidhogg", json!({"config.json": listed}));
    let objects = [shop(), vec![waiting, node_class(), nidhogg]].concat();
    let report = report(objects, &[], 1);
    let awaited = messages(&report, "startup-taint");
    let awaited: Vec<_> = awaited
        .iter()
        .filter_map(|it| it.split("awaited by ").nth(1))
        .collect();
    assert_eq!(
        awaited,
        [
            "the startup taint nidhogg.uswitch.com/amazon-cloudwatch.cwagent of NodePool waiting",
            "the list `daemonsets` in ConfigMap kube-system/nidhogg",
        ]
    );
}

/// Renders Joiner's chart with every signal on.
fn rendered(values: &Value) -> Vec<Value> {
    let folder = tempfile::tempdir().unwrap();
    let mut helm = joiner_testbed::with_helm("helm", &folder.path().join("none"));
    let on = "containerLogs.enabled=true,containerInsights.enabled=true,\
              applicationSignals.enabled=true";
    helm.args(["template", "nodes", "charts/joiner", "-f-", "--set", on]);
    let ran = run(&mut helm, values.to_string());
    assert_eq!(ran.code, 0, "{}", ran.stderr);
    serde_saphyr::from_multiple(&ran.stdout).unwrap()
}

#[test]
fn the_chart_keeps_the_old_names_and_a_later_check_keeps_the_configuration() {
    let values = report(shop(), &[], 0)["values"].take();
    let mut objects = rendered(&values);
    let service = |name: &str| {
        let mut services = objects.iter().filter(|it| it["kind"] == "Service");
        &services
            .find(|it| it["metadata"]["name"] == name)
            .expect(name)["spec"]
    };
    let ports = |name: &str| {
        let ports = service(name)["ports"].as_array().unwrap().iter();
        Value::from_iter(ports.map(|it| json!([it["port"], it["targetPort"], it["protocol"]])))
    };
    let alias = service("segments")["externalName"].as_str().unwrap();
    let (behind, domain) = alias.split_once('.').unwrap();
    assert_eq!(domain, "amazon-cloudwatch.svc.cluster.local");
    assert_eq!(ports(behind), json!([[2000, 2001, "UDP"]]));
    assert_eq!(
        ports("cloudwatch-agent"),
        json!([
            [2000, null, "TCP"],
            [2001, null, "UDP"],
            [25888, null, "TCP"],
            [25888, null, "UDP"],
            [9125, null, "UDP"],
        ])
    );

    for crd in objects
        .iter_mut()
        .filter(|it| it["kind"] == "CustomResourceDefinition")
    {
        crd["metadata"]["annotations"]["meta.helm.sh/release-name"] = "nodes".into();
    }
    let later = report(objects, &[], 0);
    assert_eq!(messages(&later, "crd-release"), [""; 0]);
    assert_eq!(
        later["values"]["agent"]["config"],
        values["agent"]["config"]
    );
    assert_eq!(later["values"]["containerInsights"]["enabled"], true);
}
