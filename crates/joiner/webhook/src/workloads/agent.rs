//! Handles the AmazonCloudWatchAgent resource, which runs AWS's CloudWatch agent beside Joiner's
//! own agents.

use joiner_k8s_client::json::{self, entries, items, text};
use serde_json::{Value, json};

use super::OwnedKind;
use super::desired::{DesiredWorkloads, MountedConfigMap, from_field, spec_over, stated_ports};
use crate::fields::TextMap;
use crate::kinds::OperatorKind;

const SIDECAR: &str = "spec.mode: sidecar is not supported";
const MAX_PORT_NAME: usize = 15;

/// A port's name, protocol and default number, and the JSON pointer to its address within a
/// receiver's section.
type Port = (&'static str, &'static str, u16, &'static str);

const SIGNALS: &[Port] = &[
    ("appsig-grpc", "TCP", 4315, "-"),
    ("appsig-http", "TCP", 4316, "-"),
    ("appsig-xray", "TCP", 2000, "-"),
];
const OTLP: &[Port] = &[
    ("otlp-grpc", "TCP", 4317, "/grpc_endpoint"),
    ("otlp-http", "TCP", 4318, "/http_endpoint"),
];
const RECEIVERS: [(&str, &[Port]); 9] = [
    ("application_signals", SIGNALS),
    ("app_signals", SIGNALS),
    ("otlp", OTLP),
    (
        "xray",
        &[
            ("aws-traces", "UDP", 2000, "/bind_address"),
            ("aws-proxy", "TCP", 2000, "/tcp_proxy/bind_address"),
        ],
    ),
    ("statsd", &[("statsd", "UDP", 8125, "/service_address")]),
    (
        "collectd",
        &[("collectd", "UDP", 25826, "/service_address")],
    ),
    (
        "emf",
        &[
            ("emf-tcp", "TCP", 25888, "-"),
            ("emf-udp", "UDP", 25888, "-"),
        ],
    ),
    ("jmx", &[("jmx-http", "TCP", 4314, "-")]),
    ("kubernetes", &[("cwa-server", "TCP", 4311, "-")]),
];

/// Returns a merge patch that fills in the defaults.
pub fn defaults(object: &Value) -> Value {
    let all = json!({
        "mode": "deployment",
        "replicas": 1,
        "upgradeStrategy": "automatic",
        "managementState": "managed",
    });
    let open = entries(&all)
        .filter(|(field, _)| object["spec"][field].is_null() || object["spec"][field] == "");
    json!({"spec": open.map(|(field, value)| (field.clone(), value.clone())).collect::<Value>()})
}

/// Returns the warnings about an AmazonCloudWatchAgent, or the reason to refuse it.
pub fn validate(object: &Value) -> Result<Vec<String>, String> {
    let spec = &spec_over(object, defaults(object)["spec"].take());
    configuration(spec)?;
    if !text(&spec["otelConfig"]).trim().is_empty()
        && serde_saphyr::from_str::<Value>(text(&spec["otelConfig"])).is_err()
    {
        return Err("spec.otelConfig: it is not YAML".into());
    }
    for (field, mode) in [
        ("volumeClaimTemplates", "statefulset"),
        ("updateStrategy", "daemonset"),
        ("deploymentUpdateStrategy", "deployment"),
    ] {
        if spec["mode"] != mode && !spec[field].is_null() && spec[field] != json!([]) {
            return Err(format!("spec.{field}: it needs the mode {mode}"));
        }
    }
    for (at, port) in items(&spec["ports"]).enumerate() {
        if !port["port"]
            .as_u64()
            .is_some_and(|number| (1..=65535).contains(&number))
        {
            return Err(format!(
                "spec.ports[{at}].port: expected a number from 1 to 65535"
            ));
        }
        if !is_port_name(text(&port["name"])) {
            return Err(format!(
                "spec.ports[{at}].name: expected up to 15 lower-case letters, digits and inner \
                 hyphens"
            ));
        }
    }
    let ignored = OperatorKind::Agent
        .ignored_fields(spec)
        .into_iter()
        .map(|field| format!("{field} is not supported, and is ignored"));
    let mut warnings: Vec<_> = ignored.collect();
    if spec["mode"] == "sidecar" {
        warnings.push(SIDECAR.into());
    }
    Ok(warnings)
}

fn is_port_name(name: &str) -> bool {
    let is_word = |word: &str| {
        !word.is_empty()
            && word
                .bytes()
                .all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit())
    };
    name.len() <= MAX_PORT_NAME
        && name.split('-').all(is_word)
        && name.bytes().any(|byte| byte.is_ascii_lowercase())
}

fn configuration(spec: &Value) -> Result<Value, String> {
    match text(&spec["config"]).trim_start_matches('\u{feff}') {
        "" if !spec["otelConfig"].is_null() => Ok(json!({})),
        "" => Err("spec.config: the agent's JSON is required".into()),
        config => serde_json::from_str::<Value>(config)
            .map_err(|error| format!("spec.config: not JSON: {error}"))
            .and_then(|config| {
                if config.is_object() {
                    Ok(config)
                } else {
                    Err("spec.config: expected an object".into())
                }
            }),
    }
}

pub fn desired_state(object: &Value, image: &str) -> Result<DesiredWorkloads, String> {
    validate(object)?;
    let name = json::name(object);
    let spec = spec_over(object, json!({"image": image, "replicas": 1}));
    let workload = match text(&spec["mode"]) {
        "sidecar" => return Err(SIDECAR.into()),
        "daemonset" => OwnedKind::DaemonSet,
        "statefulset" => OwnedKind::StatefulSet,
        _ => OwnedKind::Deployment,
    };
    let config = configuration(&spec)?;
    let extra =
        || items(&spec["configmaps"]).map(|map| (format!("configmap-{}", text(&map["name"])), map));
    let mount = |(volume, map): (String, &Value)| {
        let folders = [
            "/var/conf",
            text(&map["mountpath"]).trim_matches('/'),
            &volume,
        ];
        json!({
            "name": volume,
            "mountPath": folders.into_iter().filter(
                |part| !part.is_empty()
            ).collect::<Vec<_>>().join("/"),
        })
    };
    let policy = if workload == OwnedKind::DaemonSet {
        "Local"
    } else {
        "Cluster"
    };
    Ok(DesiredWorkloads {
        workload,
        component: "amazon-cloudwatch-agent",
        container: "otc-container",
        args: entries(&spec["args"])
            .map(|(flag, value)| format!("--{flag}={}", text(value)))
            .collect(),
        env: vec![from_field("POD_NAME", "metadata.name")],
        volumes: extra()
            .map(|(volume, map)| json!({"name": volume, "configMap": {"name": map["name"]}}))
            .collect(),
        mounts: extra().map(mount).collect(),
        ports: ports(&spec, &config),
        config_maps: config_maps(name, &spec, config),
        services: vec![
            (name.into(), json!({"internalTrafficPolicy": policy})),
            (format!("{name}-headless"), json!({"clusterIP": "None"})),
        ],
        inputs: String::new(),
        spec,
    })
}

fn config_maps(name: &str, spec: &Value, mut config: Value) -> Vec<MountedConfigMap> {
    let (path, scrape_path) = match spec["nodeSelector"]["kubernetes.io/os"] == "windows" {
        true => (
            r"C:\Program Files\Amazon\AmazonCloudWatchAgent\cwagentconfig",
            r"C:\Program Files\Amazon\AmazonCloudWatchAgent\prometheusconfig",
        ),
        false => ("/etc/cwagentconfig", "/etc/prometheusconfig"),
    };
    let mut maps = Vec::new();
    if entries(&spec["prometheus"]["config"]).next().is_some() {
        // The file is written as JSON, which is valid YAML.
        let files = TextMap::from([(
            "prometheus.yaml".into(),
            format!("{:#}", spec["prometheus"]["config"]),
        )]);
        maps.push(MountedConfigMap {
            name: format!("{name}-prometheus-config"),
            volume: "prometheus-config",
            path: scrape_path,
            files,
        });
        for section in [
            "/logs/metrics_collected/prometheus",
            "/metrics/metrics_collected/prometheus",
        ] {
            if let Some(Value::Object(section)) = config.pointer_mut(section) {
                section
                    .entry("prometheus_config_path")
                    .or_insert(format!("{scrape_path}/prometheus.yaml").into());
            }
        }
    }
    let mut files = TextMap::from([("cwagentconfig.json".into(), config.to_string())]);
    files.extend(
        spec["otelConfig"]
            .as_str()
            .map(|yaml| ("cwagentotelconfig.yaml".into(), yaml.into())),
    );
    maps.push(MountedConfigMap {
        name: name.into(),
        volume: "otc-internal",
        path,
        files,
    });
    maps
}

/// Returns the spec's ports, and those that the agent's configuration listens on.
fn ports(spec: &Value, config: &Value) -> Vec<Value> {
    let mut ports = stated_ports(spec);
    let lists = [
        &config["logs"]["metrics_collected"],
        &config["metrics"]["metrics_collected"],
        &config["traces"]["traces_collected"],
    ];
    for (list, (receiver, own)) in lists
        .into_iter()
        .flat_map(|list| RECEIVERS.map(|receiver| (list, receiver)))
    {
        let sections = items(&list[receiver])
            .chain(Some(&list[receiver]).filter(|section| section.is_object()));
        for (section, (name, protocol, default, address)) in
            sections.flat_map(|section| own.iter().map(move |port| (section, port)))
        {
            let stated = section
                .pointer(address)
                .and_then(|address| text(address).rsplit_once(':')?.1.parse().ok());
            let number = stated.filter(|number| *number > 0).unwrap_or(*default);
            if !ports
                .iter()
                .any(|port| port["port"] == number && port["protocol"] == *protocol)
            {
                let is_taken = ports.iter().any(|port| port["name"] == *name);
                let name = if is_taken {
                    format!("{}-{number}", protocol.to_lowercase())
                } else {
                    name.to_string()
                };
                ports.push(json!({"name": name, "port": number, "protocol": protocol}));
            }
        }
    }
    ports
}
