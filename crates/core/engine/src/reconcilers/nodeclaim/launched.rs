//! Copies what is known about a new instance to its NodeClaim: labels, capacity, image and provider
//! id.

use joiner_model::ConditionType::{Initialized, Launched, Registered};
use joiner_model::cloud::Instance;
use joiner_model::{
    CapacityType, InstanceType, Labels, MetaPatch, NodeClaim, ObjectKey, Patch, keys,
};

use super::set_progress;
use crate::context::Context;
use crate::decision_reason::DecisionReason;
use crate::node_claims;
use crate::outbox::Priority;

/// Stores the labels before the provider id, because the provider id is what lets the Node register
/// with them.
pub(super) fn record_instance(cx: &mut Context, claim: &NodeClaim, instance: Instance) {
    let types = cx.cache.types_of_claim(claim);
    let instance_type = types
        .as_ref()
        .and_then(|types| types.get(&instance.instance_type));
    let labels = instance_labels(&instance, instance_type)
        .into_iter()
        .map(|(key, value)| (key, Some(value)));
    let mut patch = MetaPatch {
        labels: labels.collect(),
        ..MetaPatch::default()
    };
    // A NodeClaim that a user wrote may lack the label that marks its Node as managed.
    patch = patch.label(keys::NODE_CLASS, Some(&claim.template.node_class));
    let profile_of_class = || {
        cx.cache
            .class(&claim.template.node_class)?
            .status
            .instance_profile
            .clone()
    };
    let profile = instance.instance_profile.clone().or_else(profile_of_class);
    patch = patch.annotate(keys::INSTANCE_PROFILE_NAME, profile.as_deref());
    if instance_type.is_some_and(|instance_type| instance_type.capacity_overlaid) {
        patch = patch.annotate(keys::CAPACITY_OVERLAY_APPLIED, Some("true"));
    }
    cx.cache.patch(
        ObjectKey::claim(&claim.name),
        Patch::Meta(patch),
        Priority::Normal,
    );
    cx.cache.edit_claim_status(&claim.name, |status| {
        status.provider_id = Some(instance.provider_id());
        status.image_id = Some(instance.image_id.clone()).filter(|id| !id.is_empty());
        if let Some(instance_type) = instance_type {
            status.capacity = instance_type.capacity.clone();
            status.allocatable = instance_type.allocatable.clone();
        }
    });
    set_progress(cx, claim, Launched, Some(true), ("", ""));
    for pending in [Registered, Initialized] {
        set_progress(
            cx,
            claim,
            pending,
            None,
            ("NodeNotFound", "Node not registered with cluster"),
        );
    }
    if instance.state.is_ending() {
        node_claims::terminate(cx, &claim.name, DecisionReason::InstanceTerminated, None);
    }
    cx.cache.set_instance(instance);
}

/// Returns the labels of the instance type and its offering, overridden by what EC2 says about the
/// instance.
fn instance_labels(instance: &Instance, instance_type: Option<&InstanceType>) -> Labels {
    let is_reserved = instance.capacity_type == CapacityType::Reserved;
    let reservation_id = if is_reserved {
        instance.reservation_id.as_ref()
    } else {
        None
    };
    let mut labels = Labels::new();
    if let Some(instance_type) = instance_type {
        labels.clone_from(&instance_type.labels);
        let offering = instance_type.offerings.iter().find(|offering| {
            offering.zone == instance.zone
                && offering
                    .reservation
                    .as_ref()
                    .map(|reservation| &reservation.id)
                    == reservation_id
        });
        if let Some(offering) = offering {
            labels.extend(
                offering
                    .labels()
                    .map(|(key, value)| (key.to_owned(), value.to_owned())),
            );
        }
    }
    let of_instance = [
        (keys::INSTANCE_TYPE, Some(instance.instance_type.clone())),
        (keys::ZONE, Some(instance.zone.clone())),
        (
            keys::CAPACITY_TYPE,
            Some(instance.capacity_type.to_string()),
        ),
        (keys::RESERVATION_ID, reservation_id.cloned()),
        (
            keys::PLACEMENT_GROUP_ID,
            instance.placement_group_id.clone(),
        ),
        (
            keys::PLACEMENT_PARTITION,
            instance
                .placement_partition
                .map(|partition| partition.to_string()),
        ),
    ];
    labels.extend(
        of_instance
            .into_iter()
            .filter_map(|(key, value)| Some((key.to_owned(), value?))),
    );
    labels
}
