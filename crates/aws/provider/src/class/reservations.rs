//! Resolves an EC2NodeClass's capacity reservations and capacity blocks.

use std::collections::BTreeMap;

use aws_sdk_ec2::types::{self as ec2, CapacityReservationType};
use jiff::{SignedDuration, Timestamp};
use joiner_model::{CapacityReservation, NodeClass, SelectorTerm};

use super::Resolved;
use crate::error::{Result, optional};
use crate::tags::{filter, selector_filters};
use crate::{Aws, timestamp};

/// EC2 starts to terminate a capacity block's instances 30 minutes before its end, and a drain
/// needs time before that.
const BLOCK_LEAD: SignedDuration = SignedDuration::from_mins(40);

impl Aws {
    /// Returns the reservations and the free slots of each. Reservations come and go, so a selector
    /// that matches none is no problem.
    pub(super) async fn reservations(
        &self,
        class: &NodeClass,
    ) -> Resolved<(Vec<CapacityReservation>, BTreeMap<String, u32>)> {
        if !self.settings.reserved_capacity {
            return Ok(Default::default());
        }
        let mut reservations = BTreeMap::new();
        let mut free_slots = BTreeMap::new();
        for term in &class.spec.capacity_reservation_selector_terms {
            for (reservation, free) in self
                .matching_reservations(term)
                .await?
                .into_iter()
                .filter_map(convert)
            {
                free_slots.insert(reservation.id.clone(), free);
                reservations.insert(reservation.id.clone(), reservation);
            }
        }
        Ok((reservations.into_values().collect(), free_slots))
    }

    /// Each term gets a call of its own, because there is no filter for ids and one unknown id
    /// fails a whole call.
    async fn matching_reservations(
        &self,
        term: &SelectorTerm,
    ) -> Result<Vec<ec2::CapacityReservation>> {
        let mut filters = selector_filters(&term.tags);
        filters.extend(
            term.owner_id
                .iter()
                .map(|owner| filter("owner-id", [owner])),
        );
        filters.extend(
            term.instance_match_criteria
                .iter()
                .map(|how| filter("instance-match-criteria", [how])),
        );
        if filters.is_empty() && term.id.is_none() {
            return Ok(Vec::new());
        }
        filters.push(filter("state", ["active"]));
        let request = self
            .session
            .ec2
            .describe_capacity_reservations()
            .set_filters(Some(filters));
        let request = match &term.id {
            Some(id) => request.capacity_reservation_ids(id),
            None => request.max_results(1000),
        };
        let page = |token| request.clone().set_next_token(token).send();
        let action = "ec2:DescribeCapacityReservations";
        let found = self
            .session
            .list(action, page, |page| {
                (page.capacity_reservations, page.next_token)
            })
            .await;
        Ok(optional(found)?.unwrap_or_default())
    }
}

fn convert(found: ec2::CapacityReservation) -> Option<(CapacityReservation, u32)> {
    let is_block = found.reservation_type == Some(CapacityReservationType::CapacityBlock);
    let end_time = found.end_date.and_then(timestamp);
    let expiring =
        is_block && end_time.is_some_and(|end| end.duration_since(Timestamp::now()) <= BLOCK_LEAD);
    let reservation = CapacityReservation {
        id: found.capacity_reservation_id?,
        availability_zone: found.availability_zone?,
        instance_type: found.instance_type?,
        owner_id: found.owner_id.unwrap_or_default(),
        instance_match_criteria: found
            .instance_match_criteria
            .as_ref()
            .map_or("open", |how| how.as_str())
            .to_owned(),
        end_time,
        interruptible: found.interruptible == Some(true),
        reservation_type: if is_block {
            "capacity-block"
        } else {
            "default"
        }
        .to_owned(),
        state: if expiring { "expiring" } else { "active" }.to_owned(),
    };
    Some((
        reservation,
        found
            .available_instance_count
            .and_then(|free| free.try_into().ok())
            .unwrap_or(0),
    ))
}
