//! Handles the DcgmExporter and NeuronMonitor resources. An empty spec gives an exporter that
//! works.

use joiner_k8s_client::json::{self, entries, items, text};
use serde_json::{Value, json};

use super::OwnedKind;
use super::desired::{DesiredWorkloads, MountedConfigMap, from_field, spec_over, stated_ports};
use crate::fields::TextMap;

type Labels = &'static [(&'static str, &'static str)];

/// Any one of these labels marks a GPU node. The first is known before the node is launched, so the
/// exporter is planned for.
const GPU_LABELS: Labels = &[
    ("karpenter.k8s.aws/instance-gpu-manufacturer", "nvidia"),
    ("eks.amazonaws.com/instance-gpu-manufacturer", "nvidia"),
    ("nvidia.com/gpu.present", "true"),
];
const NEURON_LABELS: Labels = &[
    ("karpenter.k8s.aws/instance-accelerator-manufacturer", "aws"),
    ("aws.amazon.com/neuron.present", "true"),
];
const TYPE_LABELS: [&str; 2] = [
    "node.kubernetes.io/instance-type",
    "beta.kubernetes.io/instance-type",
];
const GPU_FIELDS: [&str; 7] = [
    "DEV_GPU_UTIL",
    "DEV_FB_USED",
    "DEV_FB_TOTAL",
    "DEV_FB_USED_PERCENT",
    "DEV_GPU_TEMP",
    "DEV_POWER_USAGE",
    "PROF_PIPE_TENSOR_ACTIVE",
];
const DCGM_FOLDER: &str = "/etc/dcgm-exporter";
const DCGM_TLS: &str = "/etc/amazon-cloudwatch-observability-dcgm-cert";
const NEURON_FOLDER: &str = "/etc/neuron-monitor-config";
const NEURON_TLS: &str = "/etc/amazon-cloudwatch-observability-neuron-cert";

/// The Secret that exporters serve from, and the certificate that is in it now.
#[derive(Clone, Copy)]
pub struct Tls<'a> {
    pub secret: &'a str,
    pub certificate: &'a str,
}

pub fn dcgm(object: &Value, image: &str, tls: Option<Tls>) -> DesiredWorkloads {
    let mut own = exporter(object, image, "dcgm-exporter", 9400, GPU_LABELS, "750Mi");
    let fields = || {
        GPU_FIELDS
            .map(|field| format!("DCGM_FI_{field}, gauge, {field}\n"))
            .concat()
    };
    let fields = own.spec["metricsConfig"]
        .as_str()
        .map_or_else(fields, String::from);
    let mut files = TextMap::from([("dcp-metrics-included.csv".into(), fields)]);
    let web = json!({"tls_server_config": {
        "cert_file": format!("{DCGM_TLS}/server.crt"),
        "key_file": format!("{DCGM_TLS}/server.key"),
    }});
    let mut args = TextMap::new();
    if let Some(web) = own.spec["tlsConfig"]
        .as_str()
        .map(String::from)
        .or(tls.map(|_| web.to_string()))
    {
        files.insert("web-config.yaml".into(), web);
        args.insert(
            "web-config-file".into(),
            format!("{DCGM_FOLDER}/web-config.yaml"),
        );
    }
    own.args = own
        .with_stated(args)
        .into_iter()
        .map(|(flag, value)| format!("--{flag}={value}"))
        .collect();
    own.env.extend([
        json!({"name": "DCGM_EXPORTER_KUBERNETES", "value": "true"}),
        json!({"name": "DCGM_EXPORTER_LISTEN", "value": format!(":{}", own.ports[0]["port"])}),
        json!({
            "name": "DCGM_EXPORTER_COLLECTORS",
            "value": format!("{DCGM_FOLDER}/dcp-metrics-included.csv"),
        }),
    ]);
    own.mount_files(object, "dcgm-config", DCGM_FOLDER, files);
    own.mount_host(
        "pod-gpu-resources",
        "/var/lib/kubelet/pod-resources",
        "/var/lib/kubelet/pod-resources",
    );
    own.mount_tls(DCGM_TLS, tls);
    own
}

pub fn neuron(object: &Value, image: &str, tls: Option<Tls>) -> DesiredWorkloads {
    let mut own = exporter(
        object,
        image,
        "neuron-monitor",
        8000,
        NEURON_LABELS,
        "500Mi",
    );
    let kinds =
        ["neuroncore_counters", "memory_used", "execution_stats"].map(|kind| json!({"type": kind}));
    let config = json!({"period": "5s", "neuron_runtimes": [{"tag_filter": ".*", "metrics": kinds}],
        "system_metrics": [{"type": "neuron_hw_counters"}]});
    let config = own.spec["monitorConfig"]
        .as_str()
        .map_or_else(|| config.to_string(), String::from);
    let mut args = TextMap::from([
        ("port".into(), own.ports[0]["port"].to_string()),
        (
            "neuron-monitor-config".into(),
            format!("{NEURON_FOLDER}/monitor.json"),
        ),
    ]);
    if tls.is_some() {
        args.insert("cert-file".into(), format!("{NEURON_TLS}/server.crt"));
        args.insert("key-file".into(), format!("{NEURON_TLS}/server.key"));
    }
    own.args = own
        .with_stated(args)
        .into_iter()
        .flat_map(|(flag, value)| [format!("--{flag}"), value])
        .collect();
    own.env
        .push(json!({"name": "PATH", "value": "/usr/local/bin:/usr/bin:/bin:/opt/aws/neuron/bin"}));
    for (field, value) in [
        ("command", json!(["/opt/bin/entrypoint.sh"])),
        ("securityContext", json!({"privileged": true})),
    ] {
        if object["spec"][field].is_null() {
            own.spec[field] = value;
        }
    }
    own.mount_files(
        object,
        "neuron-monitor-config",
        NEURON_FOLDER,
        [("monitor.json".into(), config)].into(),
    );
    own.mount_host("aws-config", "/opt/aws", "/opt-aws");
    own.mount_tls(NEURON_TLS, tls);
    own
}

fn exporter(
    object: &Value,
    image: &str,
    name: &'static str,
    port: u16,
    labels: Labels,
    memory: &str,
) -> DesiredWorkloads {
    let defaults = json!({
        "image": image,
        "nodeSelector": {"kubernetes.io/os": "linux"},
        "tolerations": [{"operator": "Exists"}],
        "securityContext": {"capabilities": {"add": ["SYS_ADMIN"]}},
        "resources": {"requests": {"cpu": "100m", "memory": "128Mi"}, "limits": {"memory": memory}},
    });
    let mut spec = spec_over(object, defaults);
    spec["affinity"] = node_affinity(&spec["affinity"], labels);
    let stated = Some(stated_ports(&spec)).filter(|ports| !ports.is_empty());
    DesiredWorkloads {
        workload: OwnedKind::DaemonSet,
        component: name,
        container: name,
        args: Vec::new(),
        env: vec![from_field("NODE_NAME", "spec.nodeName")],
        volumes: Vec::new(),
        mounts: Vec::new(),
        config_maps: Vec::new(),
        services: vec![(
            format!("{}-service", json::name(object)),
            json!({"internalTrafficPolicy": "Local"}),
        )],
        ports: stated
            .unwrap_or_else(|| vec![json!({"name": "metrics", "port": port, "protocol": "TCP"})]),
        inputs: String::new(),
        spec,
    }
}

/// Returns the node affinity that places an exporter. A spec without required terms gets one term
/// for each label. A term that lists instance types gets a copy for each label, with the label in
/// place of the list, since no list knows next year's types.
fn node_affinity(affinity: &Value, labels: Labels) -> Value {
    const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
    let is_list =
        |rule: &&Value| rule["operator"] == "In" && TYPE_LABELS.contains(&text(&rule["key"]));
    let by_label = |term: &Value| -> Vec<Value> {
        let others = || {
            items(&term["matchExpressions"])
                .filter(|rule| !is_list(rule))
                .cloned()
        };
        let rules = labels
            .iter()
            .map(|(key, value)| json!({"key": key, "operator": "In", "values": [value]}));
        let term = |rule| {
            let expressions: Value = others().chain([rule]).collect();
            json!({"matchExpressions": expressions, "matchFields": term["matchFields"]})
        };
        rules.map(term).collect()
    };
    let stated: Vec<_> = items(&affinity["nodeAffinity"][REQUIRED]["nodeSelectorTerms"])
        .cloned()
        .collect();
    let listing = stated
        .iter()
        .filter(|term| items(&term["matchExpressions"]).any(|rule| is_list(&rule)));
    let added = if stated.is_empty() {
        by_label(&Value::Null)
    } else {
        listing.flat_map(by_label).collect()
    };
    let mut node_affinity = affinity.clone();
    json_patch::merge(
        &mut node_affinity,
        &json!({"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": ([stated, added].concat())}}}),
    );
    node_affinity
}

impl DesiredWorkloads {
    fn with_stated(&self, mut args: TextMap) -> TextMap {
        args.extend(
            entries(&self.spec["args"]).map(|(flag, value)| (flag.clone(), text(value).into())),
        );
        args
    }

    fn mount_files(
        &mut self,
        object: &Value,
        volume: &'static str,
        path: &'static str,
        files: TextMap,
    ) {
        self.config_maps.push(MountedConfigMap {
            name: format!("{}-config-map", json::name(object)),
            volume,
            path,
            files,
        });
    }

    fn mount_host(&mut self, name: &str, on_the_node: &str, path: &str) {
        self.volumes
            .push(json!({"name": name, "hostPath": {"path": on_the_node}}));
        self.mounts
            .push(json!({"name": name, "mountPath": path, "readOnly": true}));
    }

    fn mount_tls(&mut self, path: &str, tls: Option<Tls>) {
        let Some(Tls {
            secret,
            certificate,
        }) = tls
        else {
            return;
        };
        let files = json!([
            {"key": "tls.crt", "path": "server.crt"},
            {"key": "tls.key", "path": "server.key"},
        ]);
        self.volumes
            .push(json!({"name": "joiner-tls", "secret": {"secretName": secret, "items": files}}));
        self.mounts
            .push(json!({"name": "joiner-tls", "mountPath": path, "readOnly": true}));
        self.inputs = certificate.into();
    }
}
