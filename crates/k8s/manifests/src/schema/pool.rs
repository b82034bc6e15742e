//! The schema of a NodePool.

use std::collections::BTreeMap;

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{ClaimSpec, Condition, DURATION_OR_NEVER, Quantities, label_key_rules, rules};

const OWN_NAME: &str = "karpenter.sh/nodepool is set to the pool's name";

/// The nodes that may be launched, and when they may be disrupted.
#[derive(Debug, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = rules(&[
    ("has(self.replicas) == has(oldSelf.replicas)", "replicas cannot be added to a pool or removed from it"),
    ("!(has(self.replicas) && has(self.weight))", "a pool with replicas has no weight"),
    (
        "!(has(self.replicas) && has(self.limits)) || size(self.limits) == ('nodes' in self.limits ? 1 : 0)",
        "a pool with replicas can limit only nodes",
    ),
])))]
pub struct PoolSpec {
    /// What each of the pool's NodeClaims starts from.
    pub template: Template,
    /// When nodes may be removed or replaced by choice.
    #[schemars(extend("default" = {"consolidateAfter": "0s"}))]
    pub disruption: Option<Disruption>,
    /// Caps on the capacity of all the pool's nodes together, and with the key `nodes` on their number.
    pub limits: Option<Quantities>,
    /// Pools with a higher weight are used first.
    #[schemars(range(min = 1, max = 100))]
    pub weight: Option<u32>,
    /// Makes the pool static: it keeps this many nodes, whatever pods there are.
    pub replicas: Option<u64>,
}

/// The template of a pool's NodeClaims.
#[derive(Debug, Deserialize, JsonSchema)]
#[schemars(description = "")]
pub struct Template {
    /// Given to each NodeClaim and its Node.
    pub metadata: Option<TemplateMetadata>,
    #[schemars(schema_with = "template_spec")]
    pub spec: ClaimSpec,
}

/// Returns the schema of a claim's spec, without the `resources` that are worked out for each claim.
fn template_spec(generator: &mut SchemaGenerator) -> Schema {
    let mut schema = ClaimSpec::json_schema(generator);
    if let Some(Value::Object(fields)) = schema.get_mut("properties") {
        fields.remove("resources");
        fields["nodeClassRef"]["x-kubernetes-validations"] = rules(&[(
            "self.group == oldSelf.group && self.kind == oldSelf.kind",
            "the group and kind of the node class cannot be changed",
        )]);
        let key = &mut fields["requirements"]["items"]["properties"]["key"];
        if let Some(rules) = key["x-kubernetes-validations"].as_array_mut() {
            rules.push(json!({"rule": "self != 'karpenter.sh/nodepool'", "message": OWN_NAME}));
        }
    }
    schema
}

/// The labels and annotations of a pool's nodes.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[schemars(description = "")]
pub struct TemplateMetadata {
    /// Labels that pods can select the pool's nodes by.
    #[schemars(extend("maxProperties" = 100, "x-kubernetes-map-type" = "atomic"))]
    #[schemars(extend("x-kubernetes-validations" = template_label_rules()))]
    pub labels: Option<BTreeMap<String, LabelValue>>,
    /// Annotations for the nodes. Joiner's own settings belong in the pool's metadata, not here.
    pub annotations: Option<BTreeMap<String, String>>,
}

fn template_label_rules() -> Vec<Value> {
    let mut rules = label_key_rules("key", |rule| format!("self.all(key, {rule})"));
    rules.push(json!({"rule": "!('karpenter.sh/nodepool' in self)", "message": OWN_NAME}));
    rules
}

/// A label's value.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(transparent)]
#[schemars(description = "")]
pub struct LabelValue(
    #[schemars(length(max = 63), pattern(r"^([A-Za-z0-9]([\w.-]*[A-Za-z0-9])?)?$"))] pub String,
);

/// A pool's disruption settings.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(description = "")]
pub struct Disruption {
    /// Which nodes are consolidated: only empty ones, all that can be replaced for less, or those where the saving
    /// outweighs the disruption.
    #[schemars(extend("default" = "WhenEmptyOrUnderutilized"))]
    pub consolidation_policy: Option<Policy>,
    /// How long a node's pods must stay the same before it is consolidated, or Never.
    #[schemars(required, pattern(DURATION_OR_NEVER))]
    pub consolidate_after: Option<String>,
    /// How many nodes may be disrupted at once. The strictest active budget counts.
    #[schemars(length(max = 50), extend("default" = [{"nodes": "10%"}]))]
    pub budgets: Option<Vec<Budget>>,
}

/// A pool's consolidation policy.
#[derive(Debug, Deserialize, JsonSchema)]
#[schemars(description = "")]
pub enum Policy {
    WhenEmpty,
    WhenEmptyOrUnderutilized,
    Balanced,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = rules(&[
    ("has(self.schedule) == has(self.duration)", "schedule and duration go together"),
])))]
/// A disruption budget.
#[schemars(description = "")]
pub struct Budget {
    /// A count, or a percentage of the pool's nodes that is rounded up.
    #[schemars(required, pattern("^([0-9]+|([0-9]?[0-9]|100)%)$"), extend("default" = "10%"))]
    pub nodes: Option<String>,
    /// The kinds of disruption that it limits. Unset is all.
    #[schemars(length(max = 50), extend("x-kubernetes-list-type" = "set"))]
    pub reasons: Option<Vec<Reason>>,
    /// When it becomes active, as a cron expression. Unset is always.
    #[schemars(pattern(r"^@(hourly|daily|midnight|weekly|monthly|yearly|annually)|(.+\s){4}.+$"))]
    pub schedule: Option<String>,
    /// How long it stays active, in hours and minutes.
    #[schemars(pattern("^([0-9]+h([0-9]+m)?|[0-9]+m)(0s)?$"))]
    pub duration: Option<String>,
}

/// A reason for disruption that a budget can name.
#[derive(Debug, Deserialize, JsonSchema)]
#[schemars(description = "")]
pub enum Reason {
    Underutilized,
    Empty,
    Drifted,
}

/// What the pool has launched, and whether it can launch more.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PoolStatus {
    /// The capacity of its nodes together.
    pub resources: Option<Quantities>,
    /// How many nodes it has.
    #[schemars(extend("default" = 0))]
    pub nodes: Option<i64>,
    /// The generation of the node class that NodeRegistrationHealthy speaks of.
    pub node_class_observed_generation: Option<i64>,
    /// ValidationSucceeded and NodeClassReady make it Ready. NodeRegistrationHealthy says whether its nodes join.
    pub conditions: Option<Vec<Condition>>,
}
