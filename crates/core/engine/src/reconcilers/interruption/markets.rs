//! Staying away from spot markets and reservations that take machines back.

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_model::interruption::{Notice, NoticeKind};
use joiner_model::{CapacityType, Pod, SignedDuration, StateNode, Timestamp, UnavailableOffering, keys};

use super::intent::Machine;
use crate::context::Context;
use crate::time::{later, seconds};

/// Warnings that come within this time of the first are one wave, and the market is barred at least this long.
const FIRM: SignedDuration = seconds(180);
/// Each further wave within [`MEMORY`] multiplies the time by this.
const GROWTH: i32 = 3;
const LONGEST: SignedDuration = seconds(2 * 3600);
const MEMORY: SignedDuration = seconds(6 * 3600);
/// Long enough for a replacement within budgets not to buy the same again.
const AFTER_REBALANCE: SignedDuration = seconds(900);
const AFTER_RESERVATION: SignedDuration = seconds(900);
/// How often a long bar is checked for pods that it leaves without a node, and how long those must have waited.
const PATIENCE: SignedDuration = seconds(60);

#[derive(Default)]
struct Market {
    waves: Vec<Timestamp>,
    firm_until: Timestamp,
    until: Timestamp,
    /// The last machine that was taken back.
    sample: Option<Arc<StateNode>>,
}

#[derive(Default)]
pub(super) struct Markets {
    by_offering: BTreeMap<UnavailableOffering, Market>,
    next_check: Option<Timestamp>,
}

impl Markets {
    /// Waves are told apart by the notices' own times, so that a repeat is not a new one.
    pub fn heed(&mut self, cx: &mut Context, machine: &Machine, notice: &Notice, is_ignored: bool) {
        let label = |key| machine.labels().get(key).cloned();
        let is_reclaimed = match notice.kind {
            NoticeKind::Spot { .. } => true,
            NoticeKind::Rebalance => false,
            NoticeKind::Reservation => {
                let until = cx.after(AFTER_RESERVATION);
                let unavailable = label(keys::RESERVATION_ID)
                    .map(|id| UnavailableOffering { reservation_id: Some(id), ..UnavailableOffering::default() });
                return unavailable.into_iter().for_each(|unavailable| cx.cache.mark_unavailable(unavailable, until));
            }
            _ => return,
        };
        let (instance_type @ Some(_), zone @ Some(_)) = (label(keys::INSTANCE_TYPE), label(keys::ZONE)) else { return };
        let unavailable = UnavailableOffering {
            instance_type,
            zone,
            capacity_type: Some(CapacityType::Spot),
            ..UnavailableOffering::default()
        };
        let market = self.by_offering.entry(unavailable.clone()).or_default();
        market.waves.retain(|wave| cx.now < later(*wave, MEMORY));
        if is_reclaimed && market.waves.iter().all(|wave| notice.time.duration_since(*wave).abs() >= FIRM) {
            market.waves.push(notice.time);
        }
        let length = match (is_reclaimed, is_ignored) {
            (true, _) => market.waves.iter().skip(1).fold(FIRM, |length, _| (length * GROWTH).min(LONGEST)),
            (false, true) => FIRM,
            (false, false) => AFTER_REBALANCE,
        };
        market.firm_until = cx.after(FIRM);
        market.until = market.until.max(later(notice.time, length)).max(market.firm_until);
        market.sample = cx.cache.state_node_id(&machine.key().name).and_then(|id| cx.cache.state_node(&id));
        self.next_check.get_or_insert(cx.after(PATIENCE));
        cx.cache.mark_unavailable(unavailable, market.until);
    }

    /// A machine that may be taken back is better than none, so a long bar gives way to a pod that has no other.
    pub fn reconcile(&mut self, cx: &mut Context) {
        if self.next_check.take_if(|at| *at <= cx.now).is_none() {
            return;
        }
        let now = cx.now;
        for (unavailable, market) in
            self.by_offering.iter_mut().filter(|(_, market)| (market.firm_until..market.until).contains(&now))
        {
            let is_stuck = |pod: &&Arc<Pod>| pod.node_name.is_none() && later(pod.created, PATIENCE) <= now;
            let sample = market.sample.as_deref();
            if cx
                .cache
                .waiting()
                .filter(is_stuck)
                .any(|pod| sample.is_some_and(|state_node| would_run(pod, state_node)))
            {
                market.until = now;
                cx.cache.mark_available(unavailable);
            }
        }
        self.by_offering.retain(|_, market| now < later(market.until, MEMORY));
        self.next_check = self.by_offering.values().any(|market| now < market.until).then(|| cx.after(PATIENCE));
    }

    pub fn next_wake(&self) -> Option<Timestamp> {
        self.next_check
    }
}

fn would_run(pod: &Pod, state_node: &StateNode) -> bool {
    let terms = &pod.spec.node_terms;
    pod.spec.requests.fits_in(&state_node.allocatable)
        && pod.spec.node_selector.matches(&state_node.labels)
        && (terms.is_empty() || terms.iter().any(|term| term.matches(&state_node.labels)))
}
