//! Predicts what an EC2NodeClass's changed selector terms would select.
//!
//! Ids and pinned AMI aliases can be resolved offline. Only AWS can resolve any other term.

use std::sync::Arc;

use joiner_engine::Index;
use joiner_model::{
    Image, NodeClaim, NodeClass, Object, SecurityGroup, SelectorTerm, Subnet, keys,
};

use super::side::DiffSide;

/// Returns the ids of the terms, if every term selects by id.
fn ids(terms: &[SelectorTerm]) -> Option<Vec<&String>> {
    terms
        .iter()
        .map(|term| term.id.as_ref())
        .collect::<Option<Vec<_>>>()
        .filter(|ids| !ids.is_empty())
}

/// Returns the entries of a status that are still selected, followed by a new entry for each other
/// id.
fn narrowed<T: Clone>(
    old: &[T],
    ids: &[&String],
    id: impl Fn(&T) -> &String,
    new: impl Fn(String) -> T,
) -> Vec<T> {
    let kept = old.iter().filter(|entry| ids.contains(&id(entry))).cloned();
    let added = ids
        .iter()
        .filter(|wanted| old.iter().all(|entry| id(entry) != **wanted));
    kept.chain(added.map(|id| new((*id).clone()))).collect()
}

fn pinned(class: &NodeClass) -> Option<&str> {
    class
        .alias()
        .map(|(_, version)| version)
        .filter(|version| *version != "latest")
}

fn images(class: &NodeClass) -> Option<Vec<Image>> {
    let old = &class.status.amis;
    let Some(version) = pinned(class) else {
        let ids = ids(&class.spec.ami_selector_terms)?;
        return Some(narrowed(
            old,
            &ids,
            |image| &image.id,
            |id| Image {
                id,
                ..Image::default()
            },
        ));
    };
    // An AMI's name contains its version.
    let stand_in = || {
        vec![Image {
            id: format!("that of {version}"),
            name: version.to_owned(),
            ..Image::default()
        }]
    };
    Some(if old.iter().any(|image| image.name.contains(version)) {
        old.clone()
    } else {
        stand_in()
    })
}

fn resolved(class: &NodeClass, old: Option<&NodeClass>) -> NodeClass {
    let mut class = class.clone();
    let blank = NodeClass::default();
    let old = old.unwrap_or(&blank);
    if class.status.amis.is_empty() && class.status.subnets.is_empty() {
        class.status = old.status.clone();
    }
    if class.spec.ami_selector_terms != old.spec.ami_selector_terms {
        class.status.amis = images(&class).unwrap_or(class.status.amis);
    }
    let NodeClass { spec, status, .. } = &mut class;
    if let Some(ids) = ids(&spec.security_group_selector_terms) {
        let new = |id| SecurityGroup {
            id,
            ..SecurityGroup::default()
        };
        status.security_groups = narrowed(&status.security_groups, &ids, |group| &group.id, new);
    }
    if let Some((ids, any)) = ids(&spec.subnet_selector_terms).zip(status.subnets.first().cloned())
    {
        status.subnets = narrowed(
            &status.subnets,
            &ids,
            |subnet| &subnet.id,
            |id| Subnet { id, ..any.clone() },
        );
    }
    class
}

/// Returns the side with each EC2NodeClass's status as it would be after the change from `before`,
/// as far as that can be predicted.
pub(super) fn resolve(side: &DiffSide, before: Option<&Index>) -> DiffSide {
    side.with(side.objects.iter().map(|object| match object {
        Object::NodeClass(class) => {
            let old = before.and_then(|before| before.class(&class.name));
            Object::NodeClass(Arc::new(resolved(class, old.map(Arc::as_ref))))
        }
        other => other.clone(),
    }))
}

/// Returns the changed selectors for which it is unknown whether they still select what this
/// NodeClaim has.
pub(super) fn unresolved_selectors(
    claim: &NodeClaim,
    old: &NodeClass,
    new: &NodeClass,
    is_planned: bool,
) -> Vec<String> {
    let was = &old.spec;
    let is = &new.spec;
    // If several AMIs are selected, only AWS knows which one an instance gets: they may differ in
    // architecture or in age.
    let added_images = new
        .status
        .amis
        .iter()
        .filter(|image| !old.status.amis.contains(image))
        .count();
    let is_plain_choice = new.status.amis.len() == 1 || (added_images == 0 && !is_planned);
    let knows_image = claim.status.image_id.is_some() && images(new).is_some() && is_plain_choice;
    let in_zone = old
        .status
        .subnets
        .iter()
        .filter(|subnet| claim.labels.get(keys::ZONE) == Some(&subnet.zone));
    let in_zone: Vec<_> = in_zone.collect();
    let keeps_subnets = !in_zone.is_empty()
        && in_zone
            .iter()
            .all(|subnet| new.status.subnets.contains(subnet));
    let knows_subnet = ids(&is.subnet_selector_terms).is_some() && keeps_subnets;
    let knows_groups =
        ids(&is.security_group_selector_terms).is_some() && !old.status.security_groups.is_empty();
    let is_unreserved = !claim.labels.contains_key(keys::RESERVATION_ID);
    let selectors = [
        (
            "ami",
            &was.ami_selector_terms,
            &is.ami_selector_terms,
            knows_image,
        ),
        (
            "subnet",
            &was.subnet_selector_terms,
            &is.subnet_selector_terms,
            knows_subnet,
        ),
        (
            "securityGroup",
            &was.security_group_selector_terms,
            &is.security_group_selector_terms,
            knows_groups,
        ),
        (
            "capacityReservation",
            &was.capacity_reservation_selector_terms,
            &is.capacity_reservation_selector_terms,
            is_unreserved,
        ),
    ];
    let open = selectors
        .into_iter()
        .filter(|(_, old, new, is_known)| old != new && !is_known);
    open.map(|(name, ..)| format!("EC2NodeClass {name}SelectorTerms"))
        .collect()
}
