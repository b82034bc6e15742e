//! Zonal shift: the offerings of a zone that traffic has been moved away from are unavailable, and
//! its nodes are not disrupted.

use std::collections::BTreeSet;

use joiner_model::cloud::{CloudError, request};
use joiner_model::{ObjectKey, SignedDuration, Timestamp};

use super::calls::{Purpose, call};
use crate::cache::zone_offering;
use crate::context::Context;
use crate::time::seconds;

const POLL_INTERVAL: SignedDuration = seconds(30);
/// A shift lasts three days at most. The zone becomes available again as soon as the shift is seen
/// to be over.
const MAX_SHIFT_LENGTH: SignedDuration = seconds(3 * 24 * 3600);

/// Polls for zonal shifts, if they are enabled.
#[derive(Default)]
pub(super) struct ZonalShifts {
    /// The names of the zones that are shifted away from.
    shifted: BTreeSet<String>,
    next_poll: Option<Timestamp>,
    in_flight: bool,
}

impl ZonalShifts {
    pub fn reconcile(&mut self, cx: &mut Context) {
        self.next_poll.take_if(|at| *at <= cx.now);
        if cx.cache.settings().interruption.zonal_shift
            && self.next_poll.is_none()
            && !self.in_flight
        {
            self.in_flight = true;
            call(
                cx,
                Purpose::ReadZonalShifts,
                request::zonal_shifts(),
                |interruptions, cx, reply| {
                    interruptions.zonal_shifts.on_reply(cx, reply);
                },
            );
        }
    }

    pub fn next_wake(&self) -> Option<Timestamp> {
        self.next_poll
    }

    /// A failed poll changes nothing: the outage that causes a shift may also be what fails it.
    fn on_reply(&mut self, cx: &mut Context, reply: Result<BTreeSet<String>, CloudError>) {
        self.in_flight = false;
        self.next_poll = Some(cx.after(POLL_INTERVAL));
        let Ok(ids) = reply else { return };
        // Zone names differ between accounts, so only this account's subnets can map a zone id to
        // its name.
        let subnets = cx.cache.classes().flat_map(|class| &class.status.subnets);
        let in_shift =
            subnets.filter(|subnet| subnet.zone_id.as_ref().is_some_and(|id| ids.contains(id)));
        let shifted: BTreeSet<_> = in_shift.map(|subnet| subnet.zone.clone()).collect();
        let pools: Vec<_> = cx
            .cache
            .pools()
            .map(|pool| ObjectKey::pool(&pool.name))
            .collect();
        for zone in shifted.difference(&self.shifted) {
            let message =
                format!("A zonal shift is active: no nodes are launched or disrupted in {zone}");
            pools.iter().for_each(|pool| {
                cx.outbox
                    .warning_event(pool.clone(), "ZonalShiftActive", &message)
            });
            cx.outbox.warn(message);
        }
        for zone in self.shifted.difference(&shifted) {
            cx.cache.mark_available(&zone_offering(zone));
            pools.iter().for_each(|pool| {
                cx.outbox.event(
                    pool.clone(),
                    "ZonalShiftCleared",
                    format!("{zone} is in use again"),
                )
            });
        }
        let until = cx.after(MAX_SHIFT_LENGTH);
        shifted
            .iter()
            .for_each(|zone| cx.cache.mark_unavailable(zone_offering(zone), until));
        self.shifted = shifted;
    }
}
