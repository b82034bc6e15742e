//! Keeps EC2's resources as the items that its `Describe` calls return, and applies those calls'
//! filters.

use std::collections::BTreeMap;

use joiner_apimachinery::json::text;
use serde_json::{Value, json};

use super::request::invalid;
use super::xml::items;
use super::{Params, Reply, Tags};

/// For each kind of resource: the action that lists it, the element that holds the list, and the
/// bounds of `MaxResults`.
pub(super) const LISTS: [(&str, &str, usize, usize); 10] = [
    (
        "DescribeCapacityReservations",
        "capacityReservationSet",
        1,
        1000,
    ),
    ("DescribeImages", "imagesSet", 5, 1000),
    ("DescribeInstances", "reservationSet", 5, 1000),
    (
        "DescribeInstanceTypeOfferings",
        "instanceTypeOfferingSet",
        5,
        1000,
    ),
    ("DescribeInstanceTypes", "instanceTypeSet", 5, 100),
    ("DescribeLaunchTemplates", "launchTemplates", 1, 200),
    ("DescribePlacementGroups", "placementGroupSet", 0, 0),
    ("DescribeSecurityGroups", "securityGroupInfo", 5, 1000),
    ("DescribeSpotPriceHistory", "spotPriceHistorySet", 1, 1000),
    ("DescribeSubnets", "subnetSet", 5, 1000),
];

/// The supported filters. The columns are action, filter name, and the JSON pointer to an item's
/// value.
const FILTERS: [(&str, &str, &str); 14] = [
    ("DescribeCapacityReservations", "state", "/state"),
    ("DescribeCapacityReservations", "owner-id", "/ownerId"),
    (
        "DescribeCapacityReservations",
        "instance-match-criteria",
        "/instanceMatchCriteria",
    ),
    ("DescribeImages", "image-id", "/imageId"),
    ("DescribeImages", "name", "/name"),
    ("DescribeImages", "state", "/imageState"),
    ("DescribeInstances", "instance-id", "/instanceId"),
    (
        "DescribeInstances",
        "instance-state-name",
        "/instanceState/name",
    ),
    (
        "DescribeInstanceTypes",
        "supported-virtualization-type",
        "/supportedVirtualizationTypes/0",
    ),
    (
        "DescribeLaunchTemplates",
        "launch-template-name",
        "/launchTemplateName",
    ),
    ("DescribePlacementGroups", "group-name", "/groupName"),
    ("DescribeSecurityGroups", "group-id", "/groupId"),
    ("DescribeSecurityGroups", "group-name", "/groupName"),
    ("DescribeSubnets", "subnet-id", "/subnetId"),
];

/// The parameters that name resources. The columns are parameter, an item's field, and the error
/// for a resource that does not exist.
const SELECTORS: [(&str, &str, Option<&str>); 5] = [
    (
        "CapacityReservationId",
        "capacityReservationId",
        Some("InvalidCapacityReservationId.NotFound"),
    ),
    ("GroupId", "groupId", Some("InvalidPlacementGroup.Unknown")),
    (
        "InstanceId",
        "instanceId",
        Some("InvalidInstanceID.NotFound"),
    ),
    ("Owner", "imageOwnerAlias", None),
    ("ProductDescription", "productDescription", None),
];

/// EC2's resources, by the action that lists them.
#[derive(Default)]
pub(super) struct Ec2Resources(BTreeMap<String, Vec<Value>>);

impl Ec2Resources {
    pub fn all(&self, action: &str) -> &[Value] {
        self.0.get(action).map_or(&[], Vec::as_slice)
    }

    pub fn edit(&mut self, action: &str) -> &mut Vec<Value> {
        self.0.entry(action.to_owned()).or_default()
    }

    pub fn find(&mut self, action: &str, field: &str, value: &str) -> Option<&mut Value> {
        self.edit(action)
            .iter_mut()
            .find(|item| item[field] == value)
    }

    pub fn instance_tags(&self, id: &str) -> Tags {
        self.all("DescribeInstances")
            .iter()
            .find(|item| item["instanceId"] == id)
            .map(tags_of)
            .unwrap_or_default()
    }

    pub fn describe(&self, action: &str, params: &Params) -> Result<Vec<Value>, Reply> {
        let mut found: Vec<_> = self.all(action).iter().collect();
        for (parameter, field, unknown) in SELECTORS {
            let wanted = params.values(parameter);
            found.retain(|item| wanted.is_empty() || wanted.contains(&text(&item[field])));
            if let Some(code) = unknown
                && found.len() < wanted.len()
            {
                return invalid(code, format!("one of {wanted:?} does not exist"));
            }
        }
        for filter in params.each("Filter") {
            let name = filter.get("Name");
            let patterns = filter.values("Value");
            let accepts = |value: &Value| {
                value
                    .as_str()
                    .is_some_and(|value| patterns.iter().any(|one| matches(one, value)))
            };
            let any_tag = |item: &Value, test: &dyn Fn(&Value) -> bool| {
                items(&item["tagSet"]).iter().any(test)
            };
            let field = FILTERS
                .iter()
                .find(|known| (known.0, known.1) == (action, name));
            match (name.strip_prefix("tag:"), field) {
                (Some(key), _) => found.retain(|item| {
                    any_tag(item, &|tag| tag["key"] == key && accepts(&tag["value"]))
                }),
                _ if name == "tag-key" => {
                    found.retain(|item| any_tag(item, &|tag| accepts(&tag["key"])))
                }
                (_, Some((.., pointer))) => {
                    found.retain(|item| item.pointer(pointer).is_some_and(accepts))
                }
                _ => {
                    return invalid(
                        "InvalidParameterValue",
                        format!("The filter '{name}' is invalid"),
                    );
                }
            }
        }
        Ok(found.into_iter().cloned().collect())
    }
}

/// Matches a value against a pattern in which `*` stands for any text.
pub(super) fn matches(pattern: &str, value: &str) -> bool {
    match pattern.split_once('*') {
        None => pattern == value,
        Some((start, rest)) => value.strip_prefix(start).is_some_and(|value| {
            (0..=value.len())
                .any(|skipped| value.get(skipped..).is_some_and(|tail| matches(rest, tail)))
        }),
    }
}

/// Returns the tags of an item that a `Describe` call returned.
pub fn tags_of(item: &Value) -> Tags {
    items(&item["tagSet"])
        .iter()
        .map(|tag| (text(&tag["key"]).to_owned(), text(&tag["value"]).to_owned()))
        .collect()
}

pub fn tag_set<K: AsRef<str>, V: AsRef<str>>(tags: impl IntoIterator<Item = (K, V)>) -> Value {
    tags.into_iter()
        .map(|(key, value)| json!({"key": key.as_ref(), "value": value.as_ref()}))
        .collect()
}
