//! The schema of a NodeOverlay.

use schemars::{JsonSchema, Schema};
use serde::Deserialize;
use serde_json::Value;

use super::{Condition, Quantities, Requirements, rules};

/// A correction to the price or the resources of some instance types.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = rules(&[
    ("!(has(self.price) && has(self.priceAdjustment))", "price and priceAdjustment exclude each other"),
    (
        "self.requirements.all(r, r.operator != 'NotIn' || (has(r.values) && size(r.values) > 0))",
        "NotIn needs at least one value",
    ),
])))]
pub struct OverlaySpec {
    /// The offerings that it applies to. With no requirements, that is all.
    #[schemars(transform = without_min_values)]
    pub requirements: Requirements,
    /// The price in USD an hour, in place of the listed one.
    #[schemars(pattern(r"^[0-9]+(\.[0-9]+)?$"))]
    pub price: Option<String>,
    /// A change to the listed price, with its sign: USD an hour, or a percentage down to -100%.
    #[schemars(pattern(
        r"^([+-][0-9]*\.?[0-9]+|(\+[0-9]*\.?[0-9]+|-[0-9]?[0-9](\.[0-9]+)?|-100)%)$"
    ))]
    pub price_adjustment: Option<String>,
    /// Extended resources that the machines will have.
    #[schemars(extend("x-kubernetes-validations" = rules(&[(
        "!['cpu', 'memory', 'ephemeral-storage', 'pods'].exists(name, name in self)",
        "an overlay can only add extended resources",
    )])))]
    pub capacity: Option<Quantities>,
    /// Where overlays overlap, the higher weight wins.
    #[schemars(range(min = 1, max = 10000))]
    pub weight: Option<u32>,
}

/// Removes `minValues` from the schema. It counts the choices of a launch, and an overlay launches nothing.
fn without_min_values(requirements: &mut Schema) {
    if let Some(Value::Object(fields)) = requirements.pointer_mut("/items/properties") {
        fields.remove("minValues");
    }
    if let Some(Value::Array(rules)) = requirements.get_mut("x-kubernetes-validations") {
        rules.retain(|rule| !rule.to_string().contains("minValues"));
    }
}

/// Whether the overlay is in force.
#[derive(Debug, Deserialize, JsonSchema)]
pub struct OverlayStatus {
    /// ValidationSucceeded makes it Ready.
    pub conditions: Option<Vec<Condition>>,
}
