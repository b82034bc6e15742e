//! Builds the CustomResourceDefinitions of Karpenter's kinds.

use joiner_model::{Kind, NodeClassSpec, NodeClassStatus};
use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema};
use serde_json::{Value, json};

use super::definition::{AGE, Column, Definition, READY};
use super::{
    BufferSpec, BufferStatus, ClaimSpec, ClaimStatus, Condition, OverlaySpec, OverlayStatus,
    PoolSpec, PoolStatus, immutable_claim,
};
use crate::Resource;

const WEIGHT: Column = ("Weight", "integer", ".spec.weight");
const VERSION: &str = "/spec/versions/0";

pub fn crds() -> Vec<Value> {
    vec![
        node_class(),
        node_pool(),
        node_claim(),
        node_overlay(),
        capacity_buffer(),
    ]
}

fn node_class() -> Value {
    let mut status = schema::<NodeClassStatus>();
    let mut conditions = schema::<Vec<Condition>>();
    conditions["description"] = "One for each selector, one for the instance profile, and \
                                 ValidationSucceeded. Together they make it Ready."
        .into();
    status["properties"]["conditions"] = conditions;
    Definition {
        resource: Resource::of(Kind::NodeClass),
        description: "How the EC2 instances of a NodePool are set up.",
        short_names: &["ec2nc", "ec2ncs"],
        columns: &[READY, AGE],
        wide_columns: &[("Role", "string", ".spec.role")],
    }
    .of_karpenter(schema::<NodeClassSpec>(), status)
}

fn node_pool() -> Value {
    let mut crd = Definition {
        resource: Resource::of(Kind::NodePool),
        description: "A range of nodes that are launched as pods need them.",
        short_names: &[],
        columns: &[
            (
                "NodeClass",
                "string",
                ".spec.template.spec.nodeClassRef.name",
            ),
            ("Nodes", "string", ".status.nodes"),
            READY,
            AGE,
        ],
        wide_columns: &[
            WEIGHT,
            ("CPU", "string", ".status.resources.cpu"),
            ("Memory", "string", ".status.resources.memory"),
        ],
    }
    .of_karpenter(schema::<PoolSpec>(), schema::<PoolStatus>());
    if let Some(version) = crd.pointer_mut(VERSION) {
        version["subresources"]["scale"] =
            json!({"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.nodes"});
    }
    crd
}

fn node_claim() -> Value {
    let mut spec = schema::<ClaimSpec>();
    spec["x-kubernetes-validations"] = immutable_claim();
    Definition {
        resource: Resource::of(Kind::NodeClaim),
        description: "One machine, from its launch to its end. Deleting it drains and terminates \
                      the node.",
        short_names: &[],
        columns: &[
            (
                "Type",
                "string",
                r".metadata.labels.node\.kubernetes\.io/instance-type",
            ),
            (
                "Capacity",
                "string",
                r".metadata.labels.karpenter\.sh/capacity-type",
            ),
            (
                "Zone",
                "string",
                r".metadata.labels.topology\.kubernetes\.io/zone",
            ),
            ("Node", "string", ".status.nodeName"),
            READY,
            AGE,
        ],
        wide_columns: &[
            ("ImageID", "string", ".status.imageID"),
            ("ID", "string", ".status.providerID"),
            (
                "NodePool",
                "string",
                r".metadata.labels.karpenter\.sh/nodepool",
            ),
            ("NodeClass", "string", ".spec.nodeClassRef.name"),
            (
                "Drifted",
                "string",
                r#".status.conditions[?(@.type=="Drifted")].status"#,
            ),
        ],
    }
    .of_karpenter(spec, schema::<ClaimStatus>())
}

fn node_overlay() -> Value {
    Definition {
        resource: Resource::of(Kind::NodeOverlay),
        description: "Corrects what is known of some instance types.",
        short_names: &["overlays"],
        columns: &[READY, AGE],
        wide_columns: &[WEIGHT],
    }
    .of_karpenter(schema::<OverlaySpec>(), schema::<OverlayStatus>())
}

fn capacity_buffer() -> Value {
    Definition {
        resource: Resource::of(Kind::CapacityBuffer),
        description: "Spare room on running nodes, so that new pods need not wait for a launch.",
        short_names: &["cb"],
        columns: &[
            ("Strategy", "string", ".spec.provisioningStrategy"),
            ("PodTemplate", "string", ".spec.podTemplateRef.name"),
            ("Replicas", "integer", ".status.replicas"),
            (
                "Provisioning",
                "string",
                r#".status.conditions[?(@.type=="Provisioning")].status"#,
            ),
            AGE,
        ],
        wide_columns: &[],
    }
    .of_karpenter(schema::<BufferSpec>(), schema::<BufferStatus>())
}

impl Definition<'_> {
    /// Builds a CRD with what all of Karpenter's kinds have: a category, a required spec, and conditions that merge by
    /// type.
    fn of_karpenter(&self, spec: Value, mut status: Value) -> Value {
        let conditions = &mut status["properties"]["conditions"];
        conditions["x-kubernetes-list-type"] = json!("map");
        conditions["x-kubernetes-list-map-keys"] = json!(["type"]);
        let mut crd = self.build(spec, status);
        crd["spec"]["names"]["categories"] = json!([self.resource.group.split('.').next()]);
        crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["required"] = json!(["spec"]);
        crd
    }
}

fn schema<T: JsonSchema>() -> Value {
    let mut settings =
        SchemaSettings::draft07().with_transform(RecursiveTransform(make_structural));
    settings.inline_subschemas = true;
    settings.meta_schema = None;
    settings
        .into_generator()
        .into_root_schema_for::<T>()
        .to_value()
}

/// Makes a schema structural, as Kubernetes requires: one type for each field, no null, and signed integers only.
fn make_structural(schema: &mut Schema) {
    schema.remove("title");
    // `#[serde(default)]` shows up as an empty default, which the API server would write into every
    // object.
    schema
        .ensure_object()
        .retain(|keyword, value| keyword != "default" || !is_empty(value));
    if let Some(Value::Array(types)) = schema.get("type") {
        let own = types
            .iter()
            .find(|name| *name != "null")
            .cloned()
            .unwrap_or_default();
        schema.insert("type".to_owned(), own);
    }
    if let Some(Value::Array(values)) = schema.get_mut("enum") {
        values.retain(|value| !value.is_null());
    }
    if let Some(Value::String(format)) = schema.get_mut("format") {
        *format = format.replace("uint", "int");
    }
    if let Some(Value::String(description)) = schema.get_mut("description") {
        *description = description.replace('\n', " ");
    }
}

fn is_empty(value: &Value) -> bool {
    match value {
        Value::Object(fields) => fields.values().all(Value::is_null),
        Value::Array(items) => items.is_empty(),
        other => other.is_null() || other == false || other == "",
    }
}
