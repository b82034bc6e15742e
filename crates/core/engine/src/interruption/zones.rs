//! Zonal shift: nothing is launched in a zone that traffic has been moved away from.

use std::collections::BTreeSet;

use joiner_model::cloud::CloudError;
use joiner_model::interruption::{Call, Reply};
use joiner_model::{Labels, ObjectKey, SignedDuration, Timestamp, UnavailableOffering, keys};

use super::call;
use crate::Index;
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

fn unavailable(zone: &str) -> UnavailableOffering {
    UnavailableOffering { zone: Some(zone.to_owned()), ..UnavailableOffering::default() }
}

/// Whether a machine with these labels should be left as it is, since its zone is impaired.
pub(crate) fn in_shifted_zone(index: &Index, labels: &Labels) -> bool {
    index.settings().interruption.zonal_shift
        && labels.get(keys::ZONE).is_some_and(|zone| index.unavailable_offerings().contains_key(&unavailable(zone)))
}

impl Zones {
    pub fn reconcile(&mut self, cx: &mut Context) {
        self.next_poll.take_if(|at| *at <= cx.now);
        if cx.index.settings().interruption.zonal_shift && self.next_poll.is_none() && !self.under_way {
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
        let subnets = cx.index.classes().flat_map(|class| &class.status.subnets);
        let in_shift = subnets.filter(|subnet| subnet.zone_id.as_ref().is_some_and(|id| ids.contains(id)));
        let shifted: BTreeSet<_> = in_shift.map(|subnet| subnet.zone.clone()).collect();
        let pools: Vec<_> = cx.index.pools().map(|pool| ObjectKey::pool(&pool.name)).collect();
        for zone in shifted.difference(&self.shifted) {
            let message = format!("A zonal shift is active: no nodes are launched or disrupted in {zone}");
            pools.iter().for_each(|pool| cx.warning_event(pool.clone(), "ZonalShiftActive", &message));
            cx.warn(message);
        }
        for zone in self.shifted.difference(&shifted) {
            cx.mark_available(&unavailable(zone));
            pools
                .iter()
                .for_each(|pool| cx.event(pool.clone(), "ZonalShiftCleared", format!("{zone} is in use again")));
        }
        shifted.iter().for_each(|zone| cx.mark_unavailable(unavailable(zone), cx.after(LONGEST)));
        self.shifted = shifted;
    }
}
