//! Finds the zones that the input names, from which its region follows.

use std::collections::BTreeMap;

use joiner_model::{Object, Operator, PodSpec, Requirement, keys};

/// Returns the zones of existing nodes and subnets first, then those of pools, then those of
/// volumes and pods.
pub fn named_by(objects: &[Object]) -> Vec<String> {
    let mut ranks: BTreeMap<&str, u8> = BTreeMap::new();
    for object in objects {
        let (rank, zones): (u8, Vec<&String>) = match object {
            Object::Node(node) => (0, node.labels.get(keys::ZONE).into_iter().collect()),
            Object::NodeClaim(claim) => (0, claim.labels.get(keys::ZONE).into_iter().collect()),
            Object::NodeClass(class) => (
                0,
                class
                    .status
                    .subnets
                    .iter()
                    .map(|subnet| &subnet.zone)
                    .collect(),
            ),
            Object::NodePool(pool) => (1, in_rules(&pool.template.requirements)),
            Object::Volume { volume, .. } => (
                2,
                in_rules(volume.node_terms.iter().flat_map(|term| &term.0)),
            ),
            Object::StorageClass { class, .. } => (
                2,
                in_rules(class.volume.node_terms.iter().flat_map(|term| &term.0)),
            ),
            Object::Pod(pod) => (3, in_spec(&pod.spec)),
            _ => continue,
        };
        for zone in zones {
            ranks
                .entry(zone)
                .and_modify(|best| *best = rank.min(*best))
                .or_insert(rank);
        }
    }
    let mut zones: Vec<_> = ranks.into_iter().collect();
    zones.sort_by_key(|(_, rank)| *rank);
    zones.into_iter().map(|(zone, _)| zone.to_owned()).collect()
}

fn in_spec(spec: &PodSpec) -> Vec<&String> {
    let preferred = spec
        .preferred_node_terms
        .iter()
        .map(|weighted| &weighted.term);
    in_rules(
        spec.node_terms
            .iter()
            .chain(preferred)
            .chain([&spec.node_selector])
            .flat_map(|term| &term.0),
    )
}

fn in_rules<'a>(rules: impl IntoIterator<Item = &'a Requirement>) -> Vec<&'a String> {
    let names_zones = |rule: &&Requirement| {
        rule.key == keys::ZONE && matches!(rule.operator, Operator::In | Operator::NotIn)
    };
    rules
        .into_iter()
        .filter(names_zones)
        .flat_map(|rule| &rule.values)
        .collect()
}
