//! Offerings that are marked unavailable for a while, which Karpenter also calls the ICE cache.
//!
//! Plans and launches avoid an offering until its mark expires. The marks are kept only in memory.
//! These files of `reconcilers` set them:
//!
//! - `nodeclaim/launch_reply.rs`, after insufficient capacity or a refused instance type. The AWS
//!   provider's `launch/shortage.rs` says which offerings each of EC2's errors covers.
//! - `join_failure/failing_types.rs`, for an instance type that keeps failing to join.
//! - `interruption/spot_pools.rs`, after a spot interruption.
//! - `interruption/zonal_shift.rs`, for a whole zone while traffic is shifted away from it.

use std::collections::BTreeMap;

use joiner_model::{
    ConditionType, Labels, NodeClass, Offering, Timestamp, UnavailableOffering, keys,
};

use super::Index;

/// Each mark, with the time at which it expires.
#[derive(Debug, Default)]
pub(super) struct UnavailableOfferingCache(BTreeMap<UnavailableOffering, Timestamp>);

impl UnavailableOfferingCache {
    pub fn covers(&self, class: &str, instance_type: &str, offering: &Offering) -> bool {
        self.0
            .keys()
            .any(|unavailable| unavailable.covers(class, instance_type, offering))
    }
}

impl Index {
    /// Returns each mark with the time at which it expires.
    pub fn unavailable_offerings(&self) -> &BTreeMap<UnavailableOffering, Timestamp> {
        &self.unavailable_offerings.0
    }

    /// Marks an offering unavailable until a time. A mark that lasts longer already is not
    /// shortened.
    pub(crate) fn mark_unavailable(&mut self, offering: UnavailableOffering, until: Timestamp) {
        let expiry = self
            .unavailable_offerings
            .0
            .entry(offering)
            .or_insert(until);
        *expiry = until.max(*expiry);
        self.revision += 1;
    }

    pub(crate) fn mark_available(&mut self, offering: &UnavailableOffering) {
        if self.unavailable_offerings.0.remove(offering).is_some() {
            self.supply_changed();
        }
    }

    /// Gives a class's unusable instance types another chance if it has changed in a way that may
    /// have mended them.
    pub(super) fn review_unusable_types(&mut self, old: &NodeClass, new: Option<&NodeClass>) {
        let is_ready = |class: &NodeClass| class.status.conditions.is_true(ConditionType::Ready);
        let is_same = new.is_some_and(|new| {
            old.spec == new.spec
                && old.status.amis == new.status.amis
                && is_ready(old) == is_ready(new)
        });
        if !is_same {
            self.mark_available_where(|mark, _| {
                mark.as_unusable_type()
                    .is_some_and(|(class, _)| class == old.name)
            });
        }
    }

    /// Removes the marks that are picked, given each with its expiry.
    pub(crate) fn mark_available_where(
        &mut self,
        pick: impl Fn(&UnavailableOffering, Timestamp) -> bool,
    ) {
        let marks = &mut self.unavailable_offerings.0;
        let before = marks.len();
        marks.retain(|offering, expiry| !pick(offering, *expiry));
        if marks.len() < before {
            self.supply_changed();
        }
    }
}

/// Returns the mark that covers every offering in a zone.
pub(crate) fn zone_offering(zone: &str) -> UnavailableOffering {
    UnavailableOffering {
        zone: Some(zone.to_owned()),
        ..UnavailableOffering::default()
    }
}

/// Returns whether a node with these labels is in a zone under a zonal shift. Such a node is left
/// as it is.
pub(crate) fn in_shifted_zone(index: &Index, labels: &Labels) -> bool {
    index.settings().interruption.zonal_shift
        && labels.get(keys::ZONE).is_some_and(|zone| {
            index
                .unavailable_offerings()
                .contains_key(&zone_offering(zone))
        })
}
