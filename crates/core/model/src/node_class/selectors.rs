//! The selector terms of an EC2NodeClass, which choose its subnets, security groups, AMIs, capacity
//! reservations and placement group.
//!
//! Each selector allows different fields, so each has a private type that parses it and gives its
//! schema. All of them become a [`SelectorTerm`]. The comment on a field of a private type is its
//! description in the CRD.

use joiner_apimachinery::cel::rules;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use crate::Labels;

pub(super) const RESERVATION_ID: &str = "^cr-[0-9a-z]+$";
pub(super) const ACCOUNT_ID: &str = "^[0-9]{12}$";
pub(super) const MATCH_CRITERIA: [&str; 2] = ["open", "targeted"];

/// One term of any selector. A resource must match all the fields that are set.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SelectorTerm {
    pub id: Option<String>,
    pub name: Option<String>,
    /// The value `*` matches any value.
    pub tags: Labels,
    pub alias: Option<String>,
    pub owner: Option<String>,
    pub ssm_parameter: Option<String>,
    #[serde(rename = "ownerID")]
    pub owner_id: Option<String>,
    pub instance_match_criteria: Option<String>,
}

/// Parses a list of terms that allow the fields of `T`.
pub(super) fn terms<'de, T, D>(deserializer: D) -> Result<Vec<SelectorTerm>, D::Error>
where
    T: Deserialize<'de> + Into<SelectorTerm>,
    D: Deserializer<'de>,
{
    Ok(Vec::<T>::deserialize(deserializer)?
        .into_iter()
        .map(Into::into)
        .collect())
}

/// Parses `placementGroupSelector`, which is a single term.
pub(super) fn placement_group<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<SelectorTerm>, D::Error> {
    Ok(Option::<PlacementGroupTerm>::deserialize(deserializer)?.map(Into::into))
}

/// Tags that it must have. The value * stands for any.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(transparent)]
struct Tags(
    #[schemars(extend("maxProperties" = 20, "x-kubernetes-validations" = rules(&[
        ("self.all(key, key != '' && self[key] != '')", "a tag's key and value cannot be empty"),
    ])))]
    Labels,
);

/// The fields that `subnetSelectorTerms` allows.
#[derive(Debug, Deserialize, JsonSchema)]
#[schemars(description = "")]
pub(super) struct SubnetTerm {
    /// A subnet's id.
    #[schemars(pattern("subnet-[0-9a-z]+"))]
    id: Option<String>,
    tags: Option<Tags>,
}

impl From<SubnetTerm> for SelectorTerm {
    fn from(SubnetTerm { id, tags }: SubnetTerm) -> Self {
        Self {
            id,
            tags: tags.unwrap_or_default().0,
            ..Self::default()
        }
    }
}

/// The fields that `securityGroupSelectorTerms` allows.
#[derive(Debug, Deserialize, JsonSchema)]
#[schemars(description = "")]
pub(super) struct GroupTerm {
    /// A security group's id.
    #[schemars(pattern("sg-[0-9a-z]+"))]
    id: Option<String>,
    /// A security group's name, which is not its Name tag.
    name: Option<String>,
    tags: Option<Tags>,
}

impl From<GroupTerm> for SelectorTerm {
    fn from(GroupTerm { id, name, tags }: GroupTerm) -> Self {
        Self {
            id,
            name,
            tags: tags.unwrap_or_default().0,
            ..Self::default()
        }
    }
}

/// The fields that `amiSelectorTerms` allows.
#[derive(Debug, Deserialize, JsonSchema)]
#[schemars(description = "")]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = rules(&[
    (
        "has(self.alias) || has(self.id) || has(self.name) || has(self.tags) || has(self.ssmParameter)",
        "each term needs alias, id, name, tags or ssmParameter",
    ),
    ("!(has(self.alias) && has(self.id))", "alias and id exclude each other"),
    (
        "!(has(self.alias) || has(self.id)) || !(has(self.name) || has(self.owner) || has(self.tags))",
        "alias and id stand alone in their term",
    ),
])))]
pub(super) struct ImageTerm {
    /// An image that AWS publishes for EKS, as FAMILY@VERSION: al2, al2023 or bottlerocket with a version or latest;
    /// windows2019, windows2022 or windows2025 with latest.
    #[schemars(
        length(max = 30),
        pattern("^((al2|al2023|bottlerocket)@.+|windows20(19|22|25)@latest)$")
    )]
    alias: Option<String>,
    /// An image's id.
    #[schemars(pattern("ami-[0-9a-z]+"))]
    id: Option<String>,
    /// An image's name, which may have wildcards.
    name: Option<String>,
    /// An account id, self, amazon or aws-marketplace. A name without an owner means self and amazon.
    owner: Option<String>,
    /// An SSM parameter that holds an image's id.
    ssm_parameter: Option<String>,
    tags: Option<Tags>,
}

impl From<ImageTerm> for SelectorTerm {
    fn from(
        ImageTerm {
            alias,
            id,
            name,
            owner,
            ssm_parameter,
            tags,
        }: ImageTerm,
    ) -> Self {
        Self {
            alias,
            id,
            name,
            owner,
            ssm_parameter,
            tags: tags.unwrap_or_default().0,
            ..Self::default()
        }
    }
}

/// The fields that `capacityReservationSelectorTerms` allows.
#[derive(Debug, Deserialize, JsonSchema)]
#[schemars(description = "")]
#[serde(rename_all = "camelCase")]
pub(super) struct ReservationTerm {
    /// A reservation's id.
    #[schemars(pattern(RESERVATION_ID))]
    id: Option<String>,
    /// The account that owns it.
    #[serde(rename = "ownerID")]
    #[schemars(pattern(ACCOUNT_ID))]
    owner_id: Option<String>,
    /// Whether it takes any matching instance, or only those that name it.
    #[schemars(extend("enum" = MATCH_CRITERIA))]
    instance_match_criteria: Option<String>,
    tags: Option<Tags>,
}

impl From<ReservationTerm> for SelectorTerm {
    fn from(
        ReservationTerm {
            id,
            owner_id,
            instance_match_criteria,
            tags,
        }: ReservationTerm,
    ) -> Self {
        Self {
            id,
            owner_id,
            instance_match_criteria,
            tags: tags.unwrap_or_default().0,
            ..Self::default()
        }
    }
}

/// The fields that `placementGroupSelector` allows.
#[derive(Debug, Deserialize, JsonSchema)]
#[schemars(description = "")]
#[schemars(extend("x-kubernetes-validations" = rules(&[
    ("has(self.id) != has(self.name)", "exactly one of id and name is needed"),
])))]
pub(super) struct PlacementGroupTerm {
    /// A placement group's id.
    #[schemars(pattern("^pg-[0-9a-z]+$"))]
    id: Option<String>,
    /// A placement group's name.
    #[schemars(length(min = 1))]
    name: Option<String>,
}

impl From<PlacementGroupTerm> for SelectorTerm {
    fn from(PlacementGroupTerm { id, name }: PlacementGroupTerm) -> Self {
        Self {
            id,
            name,
            ..Self::default()
        }
    }
}
