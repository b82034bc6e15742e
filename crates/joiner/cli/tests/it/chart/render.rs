//! What the chart renders, with no cluster.

use std::process::Command;

use serde_json::{Value, json};

use super::{CHART, helm, succeed};
use crate::support::{Ran, joiner, root, run};

/// A values file for Karpenter's chart, as people write them.
const KARPENTER: &str = "
nameOverride: ''
podDisruptionBudget: {name: karpenter, maxUnavailable: 50%}
terminationGracePeriodSeconds:
initContainers: {}
logErrorOutputPaths: [stderr]
serviceAccount: {name: karpenter, annotations: {eks.amazonaws.com/role-arn: \
                         'arn:aws:iam::1:role/{{ .Release.Name }}'}}
settings:
  clusterName: prod
  reservedENIs: 1
  isolatedVPC: 'true'
  disableClusterStateObservability: false
  featureGates: {spotToSpotConsolidation: true, drift: true}
controller:
  image: {repository: public.ecr.aws/karpenter/controller, tag: 1.14.0, digest: ''}
  securityContext: {appArmorProfile: {}, seLinuxOptions: {}, seccompProfile: {}}
  env: [{name: LEADER_ELECTION_NAMESPACE, value: old}, {name: LOG_LEVEL, value: debug}]
  sidecarContainer: [{name: proxy, image: example.com/proxy}]
  sidecarVolumeMounts: [{name: socket, mountPath: /socket}]
serviceMonitor: {enabled: true, sampleLimit: null, endpointConfig: {interval: 15s}}
";

fn try_render(release: &str, flags: &str, values: &str) -> Ran {
    let folder = tempfile::tempdir().unwrap();
    let args = format!("template {release} {CHART} --values=- {flags}");
    run(
        &mut helm(&folder.path().join("none"), args.trim_end()),
        values,
    )
}

struct Rendered(Vec<Value>);

#[track_caller]
fn render(release: &str, flags: &str, values: &str) -> Rendered {
    let ran = try_render(release, flags, values);
    assert_eq!(ran.code, 0, "{}", ran.stderr);
    Rendered(serde_saphyr::from_multiple(&ran.stdout).unwrap())
}

fn with(settings: &str) -> Rendered {
    render(
        "joiner",
        &format!("--set=clusterName=demo,crds.enabled=false,{settings}"),
        "",
    )
}

impl Rendered {
    #[track_caller]
    fn get(&self, kind: &str, name: &str) -> &Value {
        let found = self
            .0
            .iter()
            .find(|object| object["kind"] == kind && object["metadata"]["name"] == name);
        found.unwrap_or_else(|| panic!("no {kind} {name} in {:?}", self.names(kind)))
    }

    fn names(&self, kind: &str) -> Vec<&str> {
        let own = self.0.iter().filter(|object| object["kind"] == kind);
        let mut names: Vec<_> = own
            .filter_map(|object| object["metadata"]["name"].as_str())
            .collect();
        names.sort_unstable();
        names
    }

    #[track_caller]
    fn container(&self, kind: &str, name: &str) -> &Value {
        &self.get(kind, name)["spec"]["template"]["spec"]["containers"][0]
    }

    fn agent_config(&self) -> Value {
        serde_json::from_str(
            self.get("ConfigMap", "joiner-agent")["data"]["agent.json"]
                .as_str()
                .unwrap(),
        )
        .unwrap()
    }
}

fn variable<'a>(container: &'a Value, name: &str) -> Vec<&'a str> {
    let own = container["env"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|variable| variable["name"] == name);
    own.filter_map(|variable| variable["value"].as_str())
        .collect()
}

#[test]
fn node_agents_may_outlast_the_pods_of_a_shutdown_and_preempt_none() {
    let rendered = with("agent.enabled=true");
    let grace = |kind, name| {
        let pod = &rendered.get(kind, name)["spec"]["template"]["spec"];
        let class = rendered.get("PriorityClass", pod["priorityClassName"].as_str().unwrap());
        assert_eq!(class["preemptionPolicy"], "Never");
        pod["terminationGracePeriodSeconds"].as_u64().unwrap()
    };
    // EKS gives ordinary pods 120 s, and the last flush may take 25 s.
    assert!(grace("DaemonSet", "joiner-agent") >= 145);
    assert!(grace("DaemonSet", "joiner-agent-windows") >= 145);
    assert_eq!(grace("Deployment", "joiner-agent-cluster"), 30);
}

#[test]
fn the_generated_files_are_current() {
    let mut generator = Command::new("python3");
    succeed(
        generator.current_dir(root()).args([
            "scripts/chart.py",
            "--check",
            env!("CARGO_BIN_EXE_joiner"),
        ]),
        "",
    );
}

#[test]
fn two_renders_are_alike_and_hold_nothing_that_changes_at_run_time() {
    let flags = "--set=clusterName=demo,serviceMonitor.enabled=true,prometheusRule.enabled=true,\
                 grafanaDashboard.enabled=true";
    let [first, second] = [(); 2].map(|()| try_render("joiner", flags, "").stdout);
    assert!(first == second && first.contains("kind: PrometheusRule"));
    assert!(!first.contains("caBundle") && !first.contains("helm.sh/hook"));
    for file in walkdir::WalkDir::new(root().join(CHART).join("templates")) {
        let text = std::fs::read_to_string(file.unwrap().path()).unwrap_or_default();
        assert!(
            ![
                "(lookup ",
                "= lookup ",
                ".Capabilities",
                "randAlpha",
                "genCA"
            ]
            .iter()
            .any(|word| text.contains(word))
        );
    }

    let rendered = Rendered(serde_saphyr::from_multiple(&first).unwrap());
    assert_eq!(rendered.names("CustomResourceDefinition").len(), 9);
    for name in rendered.names("CustomResourceDefinition") {
        let annotations =
            &rendered.get("CustomResourceDefinition", name)["metadata"]["annotations"];
        assert_eq!(annotations["helm.sh/resource-policy"], "keep");
        assert_eq!(
            annotations["argocd.argoproj.io/sync-options"],
            "Delete=false,Prune=false"
        );
    }
    for (kind, name) in rendered
        .names("Deployment")
        .iter()
        .map(|name| ("Deployment", *name))
        .chain([("DaemonSet", "joiner-agent")])
    {
        let context = &rendered.container(kind, name)["securityContext"];
        assert_eq!(
            (&context["readOnlyRootFilesystem"], &context["capabilities"]),
            (&json!(true), &json!({"drop": ["ALL"]}))
        );
        assert_eq!(context["runAsNonRoot"], kind == "Deployment");
    }
}

#[test]
fn karpenters_values_keep_their_meaning() {
    let rendered = render("karpenter", "", KARPENTER);
    let deployment = rendered.get("Deployment", "karpenter");
    let controller = rendered.container("Deployment", "karpenter");
    let selector = json!({
        "matchLabels": {
            "app.kubernetes.io/name": "karpenter",
            "app.kubernetes.io/instance": "karpenter",
        },
    });
    let pod = &deployment["spec"]["template"]["spec"];
    assert_eq!(deployment["spec"]["selector"], selector);
    assert_eq!(
        pod["topologySpreadConstraints"][0]["labelSelector"],
        selector
    );
    assert_eq!(
        pod["affinity"]["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"][0]["labelSelector"],
        selector
    );
    assert_eq!(
        pod["containers"][1]["volumeMounts"][0]["mountPath"],
        "/socket"
    );
    assert_eq!(
        controller["image"],
        concat!("registry.invalid/joiner:", env!("CARGO_PKG_VERSION"))
    );
    assert_eq!(
        controller["securityContext"]["seccompProfile"]["type"],
        "RuntimeDefault"
    );
    for (name, value) in [
        ("CLUSTER_NAME", "prod"),
        ("RESERVED_ENIS", "1"),
        ("ISOLATED_VPC", "true"),
        ("LOG_LEVEL", "debug"),
    ] {
        assert_eq!(variable(controller, name), [value]);
    }
    assert!(variable(controller, "FEATURE_GATES")[0].contains("SpotToSpotConsolidation=true"));
    assert_eq!(
        rendered.get("Role", "karpenter-leader")["metadata"]["namespace"],
        "old"
    );
    let annotations = &rendered.get("ServiceAccount", "karpenter")["metadata"]["annotations"];
    assert_eq!(
        annotations["eks.amazonaws.com/role-arn"],
        "arn:aws:iam::1:role/karpenter"
    );
    assert_eq!(
        rendered.get("PodDisruptionBudget", "karpenter")["spec"]["maxUnavailable"],
        "50%"
    );
    assert_eq!(
        rendered.get("ServiceMonitor", "karpenter")["spec"]["endpoints"][0]["interval"],
        "15s"
    );
}

#[test]
fn the_service_lists_each_port_of_otlp_metrics_once() {
    let config = json!({
        "logs": {"metrics_collected": {"otlp": {"http_endpoint": "0.0.0.0:2345"}}},
        "metrics": {"metrics_collected": {"otlp": {}}},
        "traces": {"traces_collected": {"otlp": {"http_endpoint": ":4000"}}},
    });
    let values =
        json!({"clusterName": "a", "crds": {"enabled": false}, "agent": {"config": config}});
    let rendered = render("joiner", "", &values.to_string());
    let ports = rendered.get("Service", "cloudwatch-agent")["spec"]["ports"].as_array();
    let numbers = ports.unwrap().iter().map(|port| port["port"].clone());
    assert_eq!(Value::from_iter(numbers), json!([4317, 4000, 2345, 4318]));
}

#[test]
fn every_agent_gets_the_prometheus_file_its_credentials_and_rights() {
    let jobs = json!({"scrape_configs": [{"job_name": "a", "metrics_path": "/{{ x }}"}]});
    let values = |jobs: Value| {
        let agent = json!({
            "config": {"logs": {"metrics_collected": {"prometheus": {}}}},
            "prometheus": {"config": jobs, "targetAllocator": {"enabled": false}},
            "linux": {
                "extraVolumes": [
                    {"name": "token", "secret": {"secretName": "token"}},
                    {"name": "more", "hostPath": {"path": "/srv"}},
                ],
                "extraVolumeMounts": [
                    {"name": "token", "mountPath": "/token"},
                    {"name": "more", "mountPath": "/host/srv"},
                ],
            },
        });
        json!({"clusterName": "prod", "crds": {"enabled": false}, "agent": agent}).to_string()
    };
    let mut checksums = Vec::new();
    for given in [jobs.clone(), jobs.to_string().into()] {
        let rendered = render("joiner", "", &values(given));
        let file = &rendered.get("ConfigMap", "joiner-agent")["data"]["prometheus.yaml"];
        let file: Value = serde_saphyr::from_str(file.as_str().unwrap()).unwrap();
        assert_eq!(file, jobs);
        for (kind, name, wanted) in [
            ("DaemonSet", "joiner-agent", [true, true, true]),
            ("DaemonSet", "joiner-agent-windows", [true, false, false]),
            ("Deployment", "joiner-agent-cluster", [true, true, false]),
        ] {
            let mounts = rendered.container(kind, name)["volumeMounts"]
                .as_array()
                .unwrap();
            let has = |path| mounts.iter().any(|mount| mount["mountPath"] == path);
            let paths = ["/etc/prometheusconfig", "/token", "/host/srv"];
            assert_eq!(paths.map(has), wanted, "{name}");
        }
        for (kind, name, right) in [
            ("ClusterRole", "joiner-agent-linux", "nodes/metrics"),
            ("Role", "joiner-agent-cluster", "joiner-agent-prometheus"),
            ("Role", "joiner-agent-windows", "endpointslices"),
        ] {
            assert!(
                rendered.get(kind, name)["rules"]
                    .to_string()
                    .contains(right)
            );
        }
        let pod = &rendered.get("Deployment", "joiner-agent-cluster")["spec"]["template"];
        checksums.push(pod["metadata"]["annotations"]["checksum/config"].clone());
    }
    assert_ne!(checksums[0], checksums[1]);
}

#[test]
fn the_observability_charts_values_keep_theirs() {
    let config = json!({
        "logs": {"metrics_collected": {"kubernetes": {"tag_service": false}}},
        "agent": {"region": "a\"b: {{"},
    });
    for given in [config.clone(), config.to_string().into()] {
        let agent =
            json!({"config": given, "image": {"repository": "cloudwatch-agent", "tag": "1.3"}});
        let manager = json!({
            "autoInstrumentationImage": {"nodejs": {"tag": "v9"}},
            "applicationSignals": {"autoMonitor": {"monitorAllServices": true}},
        });
        let values = json!({
            "clusterName": "prod",
            "region": "eu-west-1",
            "agent": agent,
            "manager": manager,
            "containerLogs": {"enabled": false},
        });
        let rendered = render("joiner", "", &values.to_string());
        assert_eq!(rendered.agent_config(), config);
        for name in ["joiner-agent", "joiner-agent-windows"] {
            let agent = rendered.container("DaemonSet", name);
            assert_eq!(
                (variable(agent, "AWS_REGION"), &agent["args"][1]),
                (vec!["eu-west-1"], &json!("--only=metrics,traces"))
            );
            assert!(
                agent["image"]
                    .as_str()
                    .unwrap()
                    .starts_with("registry.invalid/joiner-agent:0.")
            );
        }
        let args = rendered.container("Deployment", "joiner-webhook")["args"]
            .as_array()
            .unwrap();
        assert!(args.contains(&json!(
            r#"--auto-monitor-config={"monitorAllServices":true}"#
        )));
        assert!(args.iter().any(|arg| {
            arg.as_str()
                .unwrap()
                .ends_with("/adot-autoinstrumentation-node:v9")
        }));
    }
}

#[test]
fn the_values_of_joiner_infra_fit() {
    let args = "infra render --format=helm-values --cluster-name=0123 --region=eu-west-1 --account-id=111122223333 \
        --oidc-issuer=https://example.com --agent-service-account=agent --agent-namespace=agents";
    let rendered = render(
        "joiner",
        "",
        &succeed(&mut joiner(&Vec::from_iter(args.split(' '))), "").stdout,
    );
    let controller = rendered.container("Deployment", "joiner");
    assert_eq!(variable(controller, "CLUSTER_NAME"), ["0123"]);
    assert!(variable(controller, "INTERRUPTION_QUEUE")[0].starts_with("joiner-0123-"));
    let template = succeed(
        &mut joiner(&Vec::from_iter(
            args.replace("helm-values", "terraform").split(' '),
        )),
        "",
    )
    .stdout;
    for name in ["joiner", "agent", "agent-cluster", "agent-windows"] {
        let account = &rendered.get("ServiceAccount", name)["metadata"];
        assert!(account["annotations"]["eks.amazonaws.com/role-arn"].is_string());
        let subject = format!(
            "system:serviceaccount:{}:{name}\"",
            account["namespace"].as_str().unwrap()
        );
        assert!(template.contains(&subject), "no role trusts {subject}");
    }
}

#[test]
fn each_part_and_signal_can_be_turned_off() {
    assert_eq!(
        with("controller.enabled=false,agent.cluster.enabled=false").names("Deployment"),
        ["joiner-webhook"]
    );
    assert!(
        with("controller.enabled=false,webhook.enabled=false,agent.enabled=false")
            .0
            .is_empty()
    );
    assert_eq!(
        with("agent.windows.enabled=false").names("DaemonSet"),
        ["joiner-agent"]
    );
    assert_eq!(
        render("crds", "--set=crds.only=true,crds.observability=false", "")
            .0
            .len(),
        5
    );

    let logs_only = with(
        "containerInsights.enabled=false,applicationSignals.enabled=false,webhook.enabled=false",
    );
    assert_eq!(
        logs_only.container("DaemonSet", "joiner-agent")["args"][1],
        "--only=logs"
    );
    assert_eq!(
        logs_only.names("Service"),
        ["joiner", "joiner-agent-cluster"]
    );
    assert!(logs_only.agent_config()["logs"]["metrics_collected"]["kubernetes"].is_null());

    let watching = with("dryRun=true,webhook.enabled=false,agent.enabled=false");
    let rules = watching
        .0
        .iter()
        .filter_map(|role| role["rules"].as_array())
        .flatten();
    let verbs: std::collections::BTreeSet<_> = rules
        .flat_map(|rule| rule["verbs"].as_array().unwrap())
        .filter_map(Value::as_str)
        .collect();
    assert_eq!(Vec::from_iter(verbs), ["get", "list", "watch"]);
}

#[test]
fn a_bad_value_is_named() {
    for (values, named) in [
        ("{}", "settings.clusterName"),
        (
            "{clusterName: a, settings: {clusterName: b}}",
            "settings.clusterName is \"b\"",
        ),
        ("{clusterName: a b}", "/clusterName"),
        (
            "{clusterName: a, settings: {interuptionQueue: q}}",
            "interuptionQueue",
        ),
        (
            "{clusterName: a, settings: {batchIdleDuration: 5}}",
            "/settings/batchIdleDuration",
        ),
        ("{clusterName: a, replicas: two}", "/replicas"),
        (
            "{clusterName: a, containerLogs: {enabled: 'false'}}",
            "/containerLogs/enabled",
        ),
        (
            "{clusterName: a, agent: {config: '{'}}",
            "agent.config is not a JSON object",
        ),
        (
            "{clusterName: a, serviceAccount: {create: false}}",
            "serviceAccount.name",
        ),
    ] {
        let ran = try_render("joiner", "", values);
        assert!(
            ran.code != 0 && ran.stderr.contains(named),
            "{values}: {}",
            ran.stderr
        );
    }
}

#[test]
fn every_alert_has_its_row_in_the_manual() {
    let rendered = with("prometheusRule.enabled=true");
    let manual = std::fs::read_to_string(root().join("docs/operate.md")).unwrap();
    let groups = rendered.get("PrometheusRule", "joiner")["spec"]["groups"]
        .as_array()
        .unwrap();
    let alerts = groups
        .iter()
        .flat_map(|group| group["rules"].as_array().unwrap())
        .filter_map(|rule| rule["alert"].as_str());
    let rows = manual
        .lines()
        .filter_map(|line| line.strip_prefix("| `")?.split('`').next())
        .filter(|name| name.starts_with("Joiner"));
    assert_eq!(Vec::from_iter(alerts), Vec::from_iter(rows));
}

/// The agent's own tests cover the agent's metrics.
#[test]
fn alerts_and_panels_ask_for_metrics_that_are_served() {
    let read = |path: &str| std::fs::read_to_string(root().join(path)).unwrap();
    let queries =
        read("charts/joiner/files/alerts.yaml") + &read("charts/joiner/files/dashboard.json");
    let controller = read("docs/controller-metrics.md");
    let webhook = read("docs/webhook.md");
    let words = queries.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    for name in words.filter(|word| word.starts_with("karpenter_") || word.starts_with("joiner_")) {
        let is_served = match (
            name.strip_prefix("joiner_webhook_"),
            name.strip_suffix("_bucket"),
        ) {
            (Some(own), _) => webhook.contains(&format!("`{}", own.trim_end_matches("_bucket"))),
            (None, Some(histogram)) => controller.contains(&format!("`{histogram}` | Histogram")),
            (None, None) => {
                name.starts_with("joiner_agent_") || controller.contains(&format!("`{name}`"))
            }
        };
        assert!(is_served, "{name}");
    }
}
