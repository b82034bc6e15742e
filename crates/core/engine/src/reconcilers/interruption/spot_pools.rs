//! Marks an offering unavailable after a spot interruption, so that the replacement is not launched
//! into the same spot pool.
//!
//! A spot pool is one instance type in one zone. It is unavailable for three minutes after the
//! first wave of interruptions, and three times as long after each further wave within six hours,
//! up to two hours. A rebalance recommendation that is acted on, or an interrupted capacity
//! reservation, gives 15 minutes.

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_model::interruption::{Notice, NoticeKind};
use joiner_model::{
    CapacityType, Pod, SignedDuration, StateNode, Timestamp, UnavailableOffering, keys,
};

use super::node_or_claim::NodeOrClaim;
use crate::context::Context;
use crate::time::{later, seconds};

/// Warnings within this time of the first are one wave, and a spot pool is unavailable for at least
/// this long.
const MIN_UNAVAILABLE: SignedDuration = seconds(180);
/// Each further wave within [`WAVE_MEMORY`] multiplies the time by this.
const GROWTH: i32 = 3;
const MAX_UNAVAILABLE: SignedDuration = seconds(2 * 3600);
const WAVE_MEMORY: SignedDuration = seconds(6 * 3600);
/// This is long enough that a replacement within budgets does not launch into the same spot pool.
const AFTER_REBALANCE: SignedDuration = seconds(900);
const AFTER_RESERVATION: SignedDuration = seconds(900);
/// Unavailable spot pools are checked this often for pods that they leave without a node, and such
/// a pod must have waited this long.
const STUCK_POD_CHECK: SignedDuration = seconds(60);

/// The recent interruptions of one spot pool.
#[derive(Default)]
struct SpotPool {
    waves: Vec<Timestamp>,
    /// Until this time the pool stays unavailable even if a pod has no other.
    min_until: Timestamp,
    until: Timestamp,
    /// The last node that was interrupted, which shows what pods the pool could run.
    last_node: Option<Arc<StateNode>>,
}

/// The spot pools that have had interruptions lately.
#[derive(Default)]
pub(super) struct SpotPools {
    by_offering: BTreeMap<UnavailableOffering, SpotPool>,
    next_check: Option<Timestamp>,
}

impl SpotPools {
    /// Marks the offering of an interrupted instance unavailable. Waves are told apart by the
    /// notices' own times, so that a repeated notice is not a new wave.
    pub fn mark_unavailable(
        &mut self,
        cx: &mut Context,
        object: &NodeOrClaim,
        notice: &Notice,
        is_ignored: bool,
    ) {
        let label = |key| object.labels().get(key).cloned();
        let is_reclaimed = match notice.kind {
            NoticeKind::Spot { .. } => true,
            NoticeKind::Rebalance => false,
            NoticeKind::Reservation => {
                if let Some(id) = label(keys::RESERVATION_ID) {
                    let unavailable = UnavailableOffering {
                        reservation_id: Some(id),
                        ..UnavailableOffering::default()
                    };
                    let until = cx.after(AFTER_RESERVATION);
                    cx.cache.mark_unavailable(unavailable, until);
                }
                return;
            }
            _ => return,
        };
        let (instance_type @ Some(_), zone @ Some(_)) =
            (label(keys::INSTANCE_TYPE), label(keys::ZONE))
        else {
            return;
        };
        let unavailable = UnavailableOffering {
            instance_type,
            zone,
            capacity_type: Some(CapacityType::Spot),
            ..UnavailableOffering::default()
        };
        let spot_pool = self.by_offering.entry(unavailable.clone()).or_default();
        spot_pool
            .waves
            .retain(|wave| cx.now < later(*wave, WAVE_MEMORY));
        if is_reclaimed
            && spot_pool
                .waves
                .iter()
                .all(|wave| notice.time.duration_since(*wave).abs() >= MIN_UNAVAILABLE)
        {
            spot_pool.waves.push(notice.time);
        }
        let length = match (is_reclaimed, is_ignored) {
            (true, _) => spot_pool
                .waves
                .iter()
                .skip(1)
                .fold(MIN_UNAVAILABLE, |length, _| {
                    (length * GROWTH).min(MAX_UNAVAILABLE)
                }),
            (false, true) => MIN_UNAVAILABLE,
            (false, false) => AFTER_REBALANCE,
        };
        spot_pool.min_until = cx.after(MIN_UNAVAILABLE);
        spot_pool.until = spot_pool
            .until
            .max(later(notice.time, length))
            .max(spot_pool.min_until);
        spot_pool.last_node = cx
            .cache
            .state_node_id(&object.key().name)
            .and_then(|id| cx.cache.state_node(&id));
        self.next_check.get_or_insert(cx.after(STUCK_POD_CHECK));
        cx.cache.mark_unavailable(unavailable, spot_pool.until);
    }

    /// Makes a spot pool available early if a pod has found no other node, because an instance that
    /// may be interrupted is better than none.
    pub fn reconcile(&mut self, cx: &mut Context) {
        if self.next_check.take_if(|at| *at <= cx.now).is_none() {
            return;
        }
        let now = cx.now;
        for (unavailable, spot_pool) in self
            .by_offering
            .iter_mut()
            .filter(|(_, spot_pool)| (spot_pool.min_until..spot_pool.until).contains(&now))
        {
            let is_stuck = |pod: &&Arc<Pod>| {
                pod.node_name.is_none() && later(pod.created, STUCK_POD_CHECK) <= now
            };
            let last_node = spot_pool.last_node.as_deref();
            if cx
                .cache
                .waiting()
                .filter(is_stuck)
                .any(|pod| last_node.is_some_and(|state_node| would_run(pod, state_node)))
            {
                spot_pool.until = now;
                cx.cache.mark_available(unavailable);
            }
        }
        self.by_offering
            .retain(|_, spot_pool| now < later(spot_pool.until, WAVE_MEMORY));
        if self
            .by_offering
            .values()
            .any(|spot_pool| now < spot_pool.until)
        {
            self.next_check = Some(cx.after(STUCK_POD_CHECK));
        }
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
