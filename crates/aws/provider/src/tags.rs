//! The tags that say who owns a resource, and filters on tags.

use aws_sdk_ec2::types::{Filter, ResourceType, Tag, TagSpecification};
use joiner_model::cloud::{CLAIM_TAG, MAX_CLASS_TAGS};
use joiner_model::{Labels, NodeClass, NodeClassSpec, keys};

const CLUSTER_NAME_TAG: &str = "eks:eks-cluster-name";
const OWNER_PREFIX: &str = "kubernetes.io/cluster/";

fn owner_key(cluster: &str) -> String {
    format!("{OWNER_PREFIX}{cluster}")
}

/// Returns the class's own tags, overridden by those that tie a resource to its cluster and class.
pub(crate) fn of_class(cluster: &str, class: &NodeClass) -> Labels {
    let mut tags = class.spec.tags.clone();
    tags.insert(owner_key(cluster), "owned".to_owned());
    tags.insert(CLUSTER_NAME_TAG.to_owned(), cluster.to_owned());
    tags.insert(keys::NODE_CLASS.to_owned(), class.name.clone());
    tags
}

pub(crate) fn of_pool(cluster: &str, class: &NodeClass, pool: &str) -> Labels {
    let mut tags = of_class(cluster, class);
    tags.insert(keys::NODE_POOL.to_owned(), pool.to_owned());
    tags
}

pub(crate) fn is_owned(cluster: &str, tags: &Labels) -> bool {
    tags.get(&owner_key(cluster))
        .is_some_and(|value| value == "owned")
        && tags
            .get(CLUSTER_NAME_TAG)
            .is_none_or(|name| name == cluster)
}

/// Selects the resources that were created for this cluster's EC2NodeClasses.
pub(crate) fn owned_filters(cluster: &str) -> Vec<Filter> {
    vec![
        filter(&format!("tag:{}", owner_key(cluster)), ["owned"]),
        filter("tag-key", [keys::NODE_CLASS]),
    ]
}

/// Returns why EC2 or the ownership rules would refuse a class's own tags, if they would.
pub(crate) fn fault(spec: &NodeClassSpec) -> Option<String> {
    let reserved = |key: &str| {
        key.starts_with(OWNER_PREFIX)
            || key.starts_with("aws:")
            || [
                CLUSTER_NAME_TAG,
                CLAIM_TAG,
                keys::NODE_POOL,
                keys::NODE_CLASS,
            ]
            .contains(&key)
    };
    let count = spec.tag_count();
    if count > MAX_CLASS_TAGS {
        return Some(format!(
            "spec.tags has {count} tags; EC2's limit leaves room for {MAX_CLASS_TAGS}"
        ));
    }
    spec.tags.iter().find_map(
        |(key, value)| match (key.chars().count(), value.chars().count()) {
            _ if reserved(key) => Some(format!("spec.tags: the key {key:?} is reserved")),
            (1..=128, ..=256) => None,
            _ => Some(format!(
                "spec.tags: {key:?} needs a key of 1 to 128 characters and a value of at most 256"
            )),
        },
    )
}

pub(crate) fn filter(name: &str, values: impl IntoIterator<Item = impl Into<String>>) -> Filter {
    Filter::builder()
        .name(name)
        .set_values(Some(values.into_iter().map(Into::into).collect()))
        .build()
}

/// Returns the filters for the `tags` of a selector term.
pub(crate) fn selector_filters(tags: &Labels) -> Vec<Filter> {
    let one = |(key, value): (&String, &String)| match value.as_str() {
        "*" => filter("tag-key", [key]),
        _ => filter(&format!("tag:{key}"), [value]),
    };
    tags.iter().map(one).collect()
}

pub(crate) fn to_ec2(tags: &Labels) -> Option<Vec<Tag>> {
    Some(
        tags.iter()
            .map(|(key, value)| Tag::builder().key(key).value(value).build())
            .collect(),
    )
}

pub(crate) fn from_ec2(tags: &[Tag]) -> Labels {
    tags.iter()
        .filter_map(|tag| {
            Some((
                tag.key()?.to_owned(),
                tag.value().unwrap_or_default().to_owned(),
            ))
        })
        .collect()
}

pub(crate) fn specifications(
    kinds: &[ResourceType],
    tags: &Labels,
) -> Option<Vec<TagSpecification>> {
    let one = |kind: &ResourceType| {
        TagSpecification::builder()
            .resource_type(kind.clone())
            .set_tags(to_ec2(tags))
    };
    Some(kinds.iter().map(|kind| one(kind).build()).collect())
}
