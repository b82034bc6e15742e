//! Dedicated tenancy: what is sold on hardware that no other account shares.

use joiner_model::{CapacityType, InstanceType, keys};

use crate::built_in::family;

/// Turns the types into Dedicated Instances. Of the burstable families EC2 sells only T3 that way,
/// and not as spot.
pub(crate) fn dedicate(types: &mut Vec<InstanceType>) {
    types.retain_mut(|instance_type| {
        let labels = &mut instance_type.labels;
        labels.insert(keys::TENANCY.to_owned(), "dedicated".to_owned());
        if instance_type.burst.is_some() {
            let is_t3 = family(&instance_type.name) == "t3";
            instance_type
                .offerings
                .retain(|offering| is_t3 && offering.capacity_type != CapacityType::Spot);
        }
        !instance_type.offerings.is_empty()
    });
}
