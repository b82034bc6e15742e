//! Checks that each launch helps the pods that it was for, so that no loop spends money.
//!
//! A NodeClaim is on trial from its creation until ten minutes after it is initialized (`trial`).
//! This file keeps what comes of the trials: it ends holds and lessons when they are due, and stores
//! them on the NodePools, so that they outlast a restart.

mod trial;

use std::collections::BTreeSet;

use joiner_model::ConditionType::LaunchesEffective;
use joiner_model::annotations::{FUTILE_LAUNCHES, LAUNCHED_FOR};
use joiner_model::{NodePool, ObjectKey, Patch, Timestamp};

use crate::cache::Changes;
use crate::context::Context;
use crate::outbox::Priority;
use crate::reconciler::Reconciler;

/// Judges launches, and stores what follows from the futile ones.
#[derive(Debug, Default)]
pub(crate) struct LaunchGuard {
    /// This was the revision of the launch history when it was last reviewed.
    reviewed: u64,
    next_review: Option<Timestamp>,
    /// The annotations of these NodePools are on their way to the API server.
    writing: BTreeSet<String>,
}

impl Reconciler for LaunchGuard {
    fn reconcile(&mut self, cx: &mut Context, changes: &Changes) {
        cx.cache.launches.is_authoritative = true;
        for crowded in cx.signals.crowded_daemons.take() {
            trial::on_crowded_daemon(cx, &crowded);
        }
        for name in &changes.claims {
            match cx.cache.claim(name).cloned() {
                Some(claim) if LAUNCHED_FOR.is_present(&claim.annotations) => {
                    trial::review(cx, &claim)
                }
                claim => {
                    if cx.cache.is_stored(&ObjectKey::claim(name)) {
                        cx.cache.launches.judged.remove(name);
                    }
                    if let Some(claim) = claim {
                        trial::learn_daemon_sets(cx, &claim);
                    }
                }
            }
        }
        if self.next_review.is_some_and(|due| due <= cx.now)
            || self.reviewed != cx.cache.launches.revision
            || !(changes.pools.is_empty() && changes.classes.is_empty())
        {
            self.next_review = cx.cache.review_launches(cx.now);
            self.reviewed = cx.cache.launches.revision;
            self.store(cx);
        }
    }

    fn next_wake(&self) -> Option<Timestamp> {
        self.next_review
    }
}

impl LaunchGuard {
    fn store(&mut self, cx: &mut Context) {
        self.writing
            .retain(|pool| !cx.cache.is_stored(&ObjectKey::pool(pool)));
        for pool in cx.cache.pools().cloned().collect::<Vec<_>>() {
            set_condition(cx, &pool);
            let payload = cx.cache.launches_to_store(&pool.name);
            // A thousand launches that fail together make a few writes, one after the other.
            if payload.as_deref() != FUTILE_LAUNCHES.read(&pool.annotations)
                && self.writing.insert(pool.name.clone())
            {
                let patch = payload.map_or(FUTILE_LAUNCHES.remove(), |it| FUTILE_LAUNCHES.set(it));
                let key = ObjectKey::pool(&pool.name);
                cx.cache.patch(key, Patch::Meta(patch), Priority::Normal);
            }
        }
        // A trial ends for good only once its verdict is stored. A controller that dies in between
        // counts the launch again, which errs on the side of launching less.
        if self.writing.is_empty() {
            for name in cx.cache.launches.judged.clone() {
                trial::end(cx, &name);
            }
        }
    }
}

/// Sets `LaunchesEffective`, which a NodePool has only once a launch of its has been futile.
fn set_condition(cx: &mut Context, pool: &NodePool) {
    let (status, reason, message) = match cx.cache.launch_trouble(&pool.name) {
        Some((reason, message)) => (false, reason, message),
        None if pool.status.conditions.get(LaunchesEffective).is_none() => return,
        None => (true, "", String::new()),
    };
    cx.cache.set_pool_condition(
        &pool.name,
        LaunchesEffective,
        Some(status),
        (reason, &message),
    );
}
