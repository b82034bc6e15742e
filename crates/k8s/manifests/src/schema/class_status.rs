//! The status of an EC2NodeClass.

use schemars::JsonSchema;
use serde::Deserialize;

use super::{ACCOUNT_ID, Condition, MATCH_CRITERIA, RESERVATION_ID, Time};

/// What the selectors have found.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClassStatus {
    /// The selected subnets.
    pub subnets: Option<Vec<Subnet>>,
    /// The selected security groups.
    pub security_groups: Option<Vec<SecurityGroup>>,
    /// The selected images, newest first.
    pub amis: Option<Vec<Image>>,
    /// The instance profile that machines are launched with.
    pub instance_profile: Option<String>,
    /// The selected capacity reservations.
    pub capacity_reservations: Option<Vec<Reservation>>,
    /// One for each selector, one for the instance profile, and ValidationSucceeded. Together they make it Ready.
    pub conditions: Option<Vec<Condition>>,
}

#[derive(Debug, Deserialize, JsonSchema)]
pub struct Subnet {
    pub id: String,
    /// The name of its zone in this account.
    pub zone: String,
    /// The id of its zone, which is the same in every account.
    #[serde(rename = "zoneID")]
    pub zone_id: Option<String>,
}

#[derive(Debug, Deserialize, JsonSchema)]
pub struct SecurityGroup {
    pub id: String,
    pub name: Option<String>,
}

#[derive(Debug, Deserialize, JsonSchema)]
pub struct Image {
    pub id: String,
    pub name: Option<String>,
    /// Whether its owner has deprecated it.
    pub deprecated: Option<bool>,
    /// The machines that can boot it, as conditions on their labels.
    pub requirements: Vec<ImageRequirement>,
}

#[derive(Debug, Deserialize, JsonSchema)]
pub struct ImageRequirement {
    pub key: String,
    pub operator: String,
    pub values: Option<Vec<String>>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Reservation {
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
    pub end_time: Option<Time>,
    /// Whether its owner can take it back.
    pub interruptible: Option<bool>,
    /// The instances of a capacity block are terminated when it ends.
    #[schemars(extend("enum" = ["default", "capacity-block"], "default" = "default"))]
    pub reservation_type: Option<String>,
    /// Nothing more is launched into one that is expiring.
    #[schemars(extend("enum" = ["active", "expiring"], "default" = "active"))]
    pub state: Option<String>,
}
