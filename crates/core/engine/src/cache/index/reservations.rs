//! How many more instances each capacity reservation can take.

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_model::{ConditionType, InstanceType, NodeClaim, NodeClass, Timestamp, keys};

use super::Index;
use super::launch_candidates::listed_values;

/// What EC2 last said about each reservation, by its id.
#[derive(Debug, Default)]
pub(super) struct ReservationIndex(BTreeMap<String, Availability>);

#[derive(Debug)]
struct Availability {
    free_slots: u32,
    asked: Timestamp,
}

impl Index {
    /// Stores that a reservation had `free_slots` when EC2 was asked at `asked`.
    pub(crate) fn set_free_slots(&mut self, id: &str, free_slots: u32, asked: Timestamp) {
        let before = self.free_slots(id);
        self.reservations
            .0
            .insert(id.to_owned(), Availability { free_slots, asked });
        if self.free_slots(id) != before {
            self.supply_changed();
        }
    }

    /// Fills in the free slots of every reserved offering.
    pub(super) fn with_free_slots(
        &self,
        class: &NodeClass,
        mut types: Arc<Vec<InstanceType>>,
    ) -> Arc<Vec<InstanceType>> {
        if !class.status.capacity_reservations.is_empty() {
            let offerings = Arc::make_mut(&mut types)
                .iter_mut()
                .flat_map(|instance_type| &mut instance_type.offerings);
            for reservation in offerings.filter_map(|offering| offering.reservation.as_mut()) {
                reservation.free_slots = self.free_slots(&reservation.id);
            }
        }
        types
    }

    /// Returns what EC2 last said, less the NodeClaims that it cannot have counted then.
    fn free_slots(&self, id: &str) -> u32 {
        let Some(known) = self.reservations.0.get(id) else {
            return 0;
        };
        let is_uncounted = |claim: &&Arc<NodeClaim>| match claim
            .status
            .conditions
            .true_since(ConditionType::Launched)
        {
            // The times of conditions are stored in whole seconds.
            Some(launched) => {
                launched.as_second() >= known.asked.as_second()
                    && claim
                        .labels
                        .get(keys::RESERVATION_ID)
                        .is_some_and(|used| used == id)
            }
            None => {
                claim.deleted.is_none()
                    && listed_values(claim, keys::RESERVATION_ID)
                        .iter()
                        .any(|wanted| wanted == id)
            }
        };
        let uncounted = self.claims().filter(is_uncounted).count();
        known
            .free_slots
            .saturating_sub(u32::try_from(uncounted).unwrap_or(u32::MAX))
    }
}
