//! The parts of the schemas that several kinds share.

use std::borrow::Cow;
use std::collections::BTreeMap;

use joiner_model::Timestamp;
use k8s_openapi::apimachinery::pkg::api::resource;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::Deserialize;
use serde_json::{Value, json};

use super::rules;

pub(super) const DURATION: &str = "^([0-9]+[smh])+$";
pub(super) const DURATION_OR_NEVER: &str = "^(Never|([0-9]+[smh])+)$";
/// A name, with or without a DNS domain and a slash before it.
pub(super) const QUALIFIED_NAME: &str = r"^([a-z0-9]([a-z0-9-]*[a-z0-9])?(\.[a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([\w.-]*[A-Za-z0-9])?$";

/// The labels of the `karpenter.k8s.aws` domain that a pool may use.
pub const AWS_LABELS: &[&str] = &[
    "capacity-reservation-id",
    "capacity-reservation-interruptible",
    "capacity-reservation-type",
    "ec2nodeclass",
    "instance-accelerator-count",
    "instance-accelerator-manufacturer",
    "instance-accelerator-name",
    "instance-capability-flex",
    "instance-category",
    "instance-cpu",
    "instance-cpu-manufacturer",
    "instance-cpu-sustained-clock-speed-mhz",
    "instance-ebs-bandwidth",
    "instance-encryption-in-transit-supported",
    "instance-family",
    "instance-generation",
    "instance-gpu-count",
    "instance-gpu-manufacturer",
    "instance-gpu-memory",
    "instance-gpu-name",
    "instance-hypervisor",
    "instance-local-nvme",
    "instance-memory",
    "instance-network-bandwidth",
    "instance-size",
    "instance-tenancy",
    "nitro-sandbox",
    "placement-group-id",
    "placement-group-partition",
];

/// A whole object of one of Karpenter's kinds.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest<Spec, Status> {
    pub api_version: Option<String>,
    pub kind: Option<String>,
    pub metadata: ObjectMeta,
    pub spec: Spec,
    pub status: Option<Status>,
}

/// Returns the CEL rules that a label's key must meet. `wrap` makes a whole rule from a condition on the expression
/// `key`.
pub(super) fn label_key_rules(key: &str, wrap: fn(String) -> String) -> Vec<Value> {
    let domain = format!("{key}.find('^[^/]+')");
    let known: Vec<_> = AWS_LABELS
        .iter()
        .map(|name| format!("karpenter.k8s.aws/{name}"))
        .collect();
    [
        (
            format!("{key} != 'kubernetes.io/hostname'"),
            "kubernetes.io/hostname is set by the node itself",
        ),
        (
            format!(
                "{key} in ['karpenter.sh/capacity-type', 'karpenter.sh/nodepool'] || \
                 !{domain}.endsWith('karpenter.sh')"
            ),
            "this is not a label of the karpenter.sh domain that can be chosen",
        ),
        (
            format!(
                "{key} in {} || !{domain}.endsWith('karpenter.k8s.aws')",
                json!(known)
            ),
            "this is not a known label of the karpenter.k8s.aws domain",
        ),
    ]
    .map(|(condition, message)| json!({"rule": wrap(condition), "message": message}))
    .into()
}

/// Amounts by resource name.
pub type Quantities = BTreeMap<String, Quantity>;

/// A quantity, which may be written as a number or as a string.
#[derive(Debug, Deserialize)]
#[serde(transparent)]
pub struct Quantity(pub resource::Quantity);

impl From<Quantity> for resource::Quantity {
    fn from(quantity: Quantity) -> Self {
        quantity.0
    }
}

impl JsonSchema for Quantity {
    fn schema_name() -> Cow<'static, str> {
        "Quantity".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        const NUMBER: &str = r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)";
        json_schema!({
            "anyOf": [{"type": "integer"}, {"type": "string"}],
            "pattern": format!("^{NUMBER}([KMGTPE]i|[numkMGTPE]|[eE]{NUMBER})?$"),
            "x-kubernetes-int-or-string": true,
        })
    }
}

/// A time in RFC 3339.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(transparent)]
#[schemars(description = "")]
pub struct Time(#[schemars(with = "String", extend("format" = "date-time"))] pub Timestamp);

/// A status condition.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(description = "")]
pub struct Condition {
    /// What the condition is about. `Ready` sums up the others.
    #[serde(rename = "type")]
    #[schemars(length(max = 316), pattern(QUALIFIED_NAME))]
    pub kind: String,
    /// Whether it holds.
    #[schemars(extend("enum" = ["True", "False", "Unknown"]))]
    pub status: String,
    /// The cause, as one word for programs.
    #[schemars(
        required,
        length(min = 1, max = 1024),
        pattern(r"^[A-Za-z]([\w,:]*\w)?$")
    )]
    pub reason: Option<String>,
    /// The cause, for people.
    #[schemars(required, length(max = 32768))]
    pub message: Option<String>,
    /// When the status last changed.
    #[schemars(required)]
    pub last_transition_time: Option<Time>,
    /// The generation of the object that this was found for.
    #[schemars(range(min = 0))]
    pub observed_generation: Option<i64>,
}

/// Conditions on labels, all of which must hold.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Requirements(
    #[schemars(length(max = 100), extend("x-kubernetes-validations" = rules(&[
        ("self.all(r, r.operator != 'In' || (has(r.values) && size(r.values) > 0))", "In needs at least one value"),
        (
            "self.all(r, !(r.operator in ['Gt', 'Lt', 'Gte', 'Lte']) || (size(r.values) == 1 && int(r.values[0]) >= 0))",
            "Gt, Lt, Gte and Lte need exactly one whole number that is not negative",
        ),
        (
            "self.all(r, r.operator != 'In' || !has(r.minValues) || size(r.values) >= r.minValues)",
            "minValues cannot exceed the number of values",
        ),
    ])))]
    pub Vec<Requirement>,
);

/// A condition on one label.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(description = "")]
pub struct Requirement {
    /// The label.
    #[schemars(length(max = 316), pattern(QUALIFIED_NAME))]
    #[schemars(extend("x-kubernetes-validations" = label_key_rules("self", |rule| rule)))]
    pub key: String,
    /// How the label's value is compared with the values.
    #[schemars(extend("enum" = ["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt", "Gte", "Lte"]))]
    pub operator: String,
    /// Any number for In and NotIn, one whole number for comparisons, and none otherwise.
    pub values: Option<Vec<String>>,
    /// How many different values of the label a launch must be able to choose from.
    #[schemars(range(min = 1, max = 50))]
    pub min_values: Option<u32>,
}
