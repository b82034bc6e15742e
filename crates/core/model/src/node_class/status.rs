//! The status of an EC2NodeClass, which holds the AWS resources that its selectors have found.
//!
//! The comment on a field is its description in the CRD, so users read it.

use jiff::Timestamp;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize};

use super::parse;
use super::selectors::{ACCOUNT_ID, MATCH_CRITERIA, RESERVATION_ID};
use crate::{Conditions, Labels, Operator, Requirement};

/// What the selectors have found.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[serde(expecting = "struct ClassStatus")]
pub struct NodeClassStatus {
    /// The selected subnets.
    #[serde(default)]
    pub subnets: Vec<Subnet>,
    /// The selected security groups.
    #[serde(default)]
    pub security_groups: Vec<SecurityGroup>,
    /// The selected images, newest first.
    #[serde(default)]
    pub amis: Vec<Image>,
    /// The instance profile that machines are launched with.
    pub instance_profile: Option<String>,
    /// The selected capacity reservations.
    #[serde(default)]
    pub capacity_reservations: Vec<CapacityReservation>,
    /// The manifests crate reads, writes and describes these, as it does the conditions of every kind.
    #[serde(skip)]
    pub conditions: Conditions,
}

impl NodeClassStatus {
    /// Returns the newest AMI whose requirements a node with these labels meets.
    pub fn image_for(&self, labels: &Labels) -> Option<&Image> {
        self.amis.iter().find(|image| {
            image
                .requirements
                .iter()
                .all(|requirement| requirement.matches(labels))
        })
    }
}

/// A subnet that the class selects.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(description = "")]
pub struct Subnet {
    pub id: String,
    /// The name of its zone in this account.
    pub zone: String,
    /// The id of its zone, which is the same in every account.
    #[serde(rename = "zoneID", skip_serializing_if = "Option::is_none")]
    pub zone_id: Option<String>,
}

/// A security group that the class selects.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(description = "")]
pub struct SecurityGroup {
    pub id: String,
    #[serde(default)]
    pub name: String,
}

/// An AMI that the class selects.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(description = "")]
pub struct Image {
    pub id: String,
    #[serde(default)]
    pub name: String,
    /// Whether its owner has deprecated it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub deprecated: bool,
    /// The machines that can boot it, as conditions on their labels.
    #[serde(deserialize_with = "image_requirements")]
    #[schemars(with = "Vec<ImageRequirement>")]
    pub requirements: Vec<Requirement>,
}

/// An On-Demand Capacity Reservation or a Capacity Block that the class selects.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(description = "")]
#[serde(rename_all = "camelCase")]
#[serde(expecting = "struct Reservation")]
pub struct CapacityReservation {
    #[schemars(pattern(RESERVATION_ID))]
    pub id: String,
    pub availability_zone: String,
    pub instance_type: String,
    /// The account that owns it.
    #[serde(rename = "ownerID")]
    #[schemars(pattern(ACCOUNT_ID))]
    pub owner_id: String,
    /// Whether it takes any matching instance, or only those that name it.
    #[schemars(extend("enum" = MATCH_CRITERIA))]
    pub instance_match_criteria: String,
    /// When it ends, if it does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "date_time")]
    pub end_time: Option<Timestamp>,
    /// Whether its owner can take it back.
    #[serde(default)]
    pub interruptible: bool,
    /// The instances of a capacity block are terminated when it ends.
    #[schemars(extend("enum" = ["default", "capacity-block"], "default" = "default"))]
    #[serde(default)]
    #[schemars(!default, with = "Option<String>")]
    pub reservation_type: String,
    /// Nothing more is launched into one that is expiring.
    #[schemars(extend("enum" = ["active", "expiring"], "default" = "active"))]
    #[serde(default)]
    #[schemars(!default, with = "Option<String>")]
    pub state: String,
}

/// A requirement of an AMI, which unlike a NodePool's has no `minValues`.
#[derive(Deserialize, JsonSchema)]
#[schemars(description = "")]
struct ImageRequirement {
    key: String,
    #[serde(deserialize_with = "parse::via::<String, _, _>")]
    #[schemars(with = "String")]
    operator: Operator,
    values: Option<Vec<String>>,
}

fn image_requirements<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Vec<Requirement>, D::Error> {
    let written = Vec::<ImageRequirement>::deserialize(deserializer)?;
    Ok(written
        .into_iter()
        .map(|it| Requirement::new(&it.key, it.operator, it.values.unwrap_or_default()))
        .collect())
}

fn date_time(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "string", "format": "date-time"})
}
