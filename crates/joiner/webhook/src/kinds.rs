//! Declares the CloudWatch operator's four kinds, and builds their CustomResourceDefinitions.

use joiner_k8s_client::Collection;
use joiner_k8s_client::json::entries;
use joiner_k8s_manifests::Resource;
use joiner_k8s_manifests::schema::definition::{AGE, Column, Definition, READY};
use serde_json::{Map, Value, json};

pub const GROUP: &str = "cloudwatch.aws.amazon.com";
pub const VERSION: &str = "v1alpha1";

/// One of the CloudWatch operator's kinds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum OperatorKind {
    Agent,
    DcgmExporter,
    NeuronMonitor,
    Instrumentation,
}

/// The schema of a field. Kubernetes' own types are left open, since the API server checks them in
/// the workload that they end up in.
#[derive(Clone, Copy)]
enum FieldType {
    Text,
    Flag,
    Integer,
    Texts,
    TextMap,
    Object,
    Objects,
    OneOf(&'static [&'static str]),
}

use FieldType::{Flag, Integer, Object, Objects, OneOf, Text, TextMap, Texts};

type Fields = &'static [(&'static str, FieldType)];

const WORKLOAD: Fields = &[
    ("additionalContainers", Objects),
    ("affinity", Object),
    ("args", TextMap),
    ("env", Objects),
    ("envFrom", Objects),
    ("hostNetwork", Flag),
    ("image", Text),
    ("imagePullPolicy", Text),
    ("imagePullSecrets", Objects),
    ("initContainers", Objects),
    ("lifecycle", Object),
    ("managementState", OneOf(&["managed", "unmanaged"])),
    ("nodeSelector", TextMap),
    ("podAnnotations", TextMap),
    ("podLabels", TextMap),
    ("podSecurityContext", Object),
    ("ports", Objects),
    ("priorityClassName", Text),
    ("resources", Object),
    ("securityContext", Object),
    ("serviceAccount", Text),
    ("shareProcessNamespace", Flag),
    ("terminationGracePeriodSeconds", Integer),
    ("tolerations", Objects),
    ("topologySpreadConstraints", Objects),
    ("updateStrategy", Object),
    ("volumeMounts", Objects),
    ("volumes", Objects),
    ("workingDir", Text),
];
const AGENT: Fields = &[
    ("config", Text),
    ("configmaps", Objects),
    ("deploymentUpdateStrategy", Object),
    (
        "mode",
        OneOf(&["daemonset", "deployment", "statefulset", "sidecar"]),
    ),
    ("otelConfig", Text),
    ("prometheus", Object),
    ("replicas", Integer),
    ("upgradeStrategy", OneOf(&["automatic", "none"])),
    ("volumeClaimTemplates", Objects),
];
const DCGM_EXPORTER: Fields = &[("metricsConfig", Text), ("tlsConfig", Text)];
const NEURON_MONITOR: Fields = &[("command", Texts), ("monitorConfig", Text)];
const INSTRUMENTATION: Fields = &[
    ("dotnet", Object),
    ("env", Objects),
    ("exporter", Object),
    ("java", Object),
    ("nodejs", Object),
    ("propagators", Texts),
    ("python", Object),
    ("resource", Object),
    ("sampler", Object),
];

pub fn crds() -> Vec<Value> {
    [
        OperatorKind::Agent,
        OperatorKind::DcgmExporter,
        OperatorKind::Instrumentation,
        OperatorKind::NeuronMonitor,
    ]
    .map(OperatorKind::crd)
    .into()
}

impl OperatorKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Agent => "AmazonCloudWatchAgent",
            Self::DcgmExporter => "DcgmExporter",
            Self::NeuronMonitor => "NeuronMonitor",
            Self::Instrumentation => "Instrumentation",
        }
    }

    fn plural(self) -> &'static str {
        match self {
            Self::Agent => "amazoncloudwatchagents",
            Self::DcgmExporter => "dcgmexporters",
            Self::NeuronMonitor => "neuronmonitors",
            Self::Instrumentation => "instrumentations",
        }
    }

    pub fn collection(self) -> Collection {
        Collection::new(GROUP, VERSION, self.name(), self.plural())
    }

    fn fields(self) -> impl Iterator<Item = &'static (&'static str, FieldType)> {
        let (shared, own): (Fields, Fields) = match self {
            Self::Agent => (WORKLOAD, AGENT),
            Self::DcgmExporter => (WORKLOAD, DCGM_EXPORTER),
            Self::NeuronMonitor => (WORKLOAD, NEURON_MONITOR),
            Self::Instrumentation => (&[], INSTRUMENTATION),
        };
        shared.iter().chain(own)
    }

    /// Returns the fields of `spec` that have no effect. They are stored all the same, so that
    /// going back to the operator loses nothing.
    pub fn ignored_fields(self, spec: &Value) -> Vec<String> {
        let stated = entries(spec).filter(|(_, value)| !is_blank(value));
        let unknown = stated.filter(|(name, _)| self.fields().all(|(known, _)| known != name));
        unknown.map(|(name, _)| format!("spec.{name}")).collect()
    }

    fn crd(self) -> Value {
        let (description, short_names) = match self {
            Self::Agent => (
                "A CloudWatch agent, run from its own image.",
                ["otelcol", "otelcols"],
            ),
            Self::DcgmExporter => (
                "NVIDIA's dcgm-exporter, on the nodes that have a GPU.",
                ["dcgmexp", "dcgmexps"],
            ),
            Self::NeuronMonitor => (
                "neuron-monitor, on the nodes with a Neuron device.",
                ["neuronexp", "neuronexps"],
            ),
            Self::Instrumentation => (
                "How OpenTelemetry is injected into pods.",
                ["otelinst", "otelinsts"],
            ),
        };
        let columns: &[Column] = match self {
            Self::Instrumentation => &[
                ("Endpoint", "string", ".spec.exporter.endpoint"),
                ("Sampler", "string", ".spec.sampler.type"),
                AGE,
            ],
            _ => &[
                READY,
                ("Pods", "string", ".status.scale.statusReplicas"),
                ("Image", "string", ".status.image"),
                AGE,
            ],
        };
        let mut spec = Object.schema();
        spec["properties"] = self
            .fields()
            .map(|(name, shape)| (name.to_string(), shape.schema()))
            .collect::<Map<_, _>>()
            .into();
        let kind = self.name();
        let plural = self.plural();
        let resource = &Resource {
            group: GROUP,
            version: VERSION,
            kind,
            plural,
            namespaced: true,
            record: None,
        };
        Definition {
            resource,
            description,
            short_names: &short_names,
            columns,
            wide_columns: &[],
        }
        .build(spec, Object.schema())
    }
}

/// Says whether a value holds nothing. The CloudWatch operator stores every nested struct, even an
/// empty one.
fn is_blank(value: &Value) -> bool {
    match value {
        Value::Object(fields) => fields.values().all(is_blank),
        Value::Array(items) => items.is_empty(),
        Value::String(text) => text.is_empty(),
        other => other.is_null() || other == false,
    }
}

impl FieldType {
    fn schema(self) -> Value {
        match self {
            Text => json!({"type": "string"}),
            Flag => json!({"type": "boolean"}),
            Integer => json!({"type": "integer", "minimum": 0}),
            Texts => json!({"type": "array", "items": Text.schema()}),
            TextMap => json!({"type": "object", "additionalProperties": Text.schema()}),
            Object => json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true}),
            Objects => json!({"type": "array", "items": Object.schema()}),
            OneOf(values) => json!({"type": "string", "enum": values}),
        }
    }
}
