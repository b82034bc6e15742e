//! Zonal shift: nothing is launched in a zone that traffic has been moved away from.

use std::collections::BTreeSet;

use joiner_model::cloud::CloudError;
use joiner_model::interruption::{Call, Reply};
use joiner_model::{ObjectKey, SignedDuration, Timestamp};

use super::call;
use crate::cache::zone_offering;
use crate::context::Context;
use crate::time::seconds;

const PERIOD: SignedDuration = seconds(30);
/// A shift lasts three days at most. Its bar is lifted when it is seen to be over.
const LONGEST: SignedDuration = seconds(3 * 24 * 3600);

#[derive(Default)]
pub(super) struct Zones {
    /// By name.
    shifted: BTreeSet<String>,
    next_poll: Option<Timestamp>,
    under_way: bool,
}

impl Zones {
    pub fn reconcile(&mut self, cx: &mut Context) {
        self.next_poll.take_if(|at| *at <= cx.now);
        if cx.cache.settings().interruption.zonal_shift && self.next_poll.is_none() && !self.under_way {
            self.under_way = true;
            call(cx, Call::ZonalShifts);
        }
    }

    pub fn next_wake(&self) -> Option<Timestamp> {
        self.next_poll
    }

    /// A failed poll changes nothing: the outage that causes a shift may also be what fails it.
    pub fn on_reply(&mut self, cx: &mut Context, reply: Result<Reply, CloudError>) {
        self.under_way = false;
        self.next_poll = Some(cx.after(PERIOD));
        let Ok(Reply::ShiftedZones(ids)) = reply else { return };
        // Zone names differ between accounts, so only this account's subnets can tell them.
        let subnets = cx.cache.classes().flat_map(|class| &class.status.subnets);
        let in_shift = subnets.filter(|subnet| subnet.zone_id.as_ref().is_some_and(|id| ids.contains(id)));
        let shifted: BTreeSet<_> = in_shift.map(|subnet| subnet.zone.clone()).collect();
        let pools: Vec<_> = cx.cache.pools().map(|pool| ObjectKey::pool(&pool.name)).collect();
        for zone in shifted.difference(&self.shifted) {
            let message = format!("A zonal shift is active: no nodes are launched or disrupted in {zone}");
            pools.iter().for_each(|pool| cx.outbox.warning_event(pool.clone(), "ZonalShiftActive", &message));
            cx.outbox.warn(message);
        }
        for zone in self.shifted.difference(&shifted) {
            cx.cache.mark_available(&zone_offering(zone));
            pools
                .iter()
                .for_each(|pool| cx.outbox.event(pool.clone(), "ZonalShiftCleared", format!("{zone} is in use again")));
        }
        let until = cx.after(LONGEST);
        shifted.iter().for_each(|zone| cx.cache.mark_unavailable(zone_offering(zone), until));
        self.shifted = shifted;
    }
}
