//! NodePools whose NodeClaims the API server does not store, as when an admission policy or a quota
//! is against them.
//!
//! Such a NodePool is not Ready. Plans leave it out for a minute after each refusal, so that its pods
//! go to other NodePools, and then try it again.

use std::collections::BTreeMap;

use joiner_model::{ObjectKey, SignedDuration, Timestamp};

use crate::cache::{Changes, ClaimCreation};
use crate::context::Context;
use crate::time::{later, seconds};

/// This is the reason of the event, and of the NodePool's `ValidationSucceeded`.
pub(super) const REASON: &str = "NodeClaimRefused";
const RETRY_AFTER: SignedDuration = seconds(60);
/// A refusal is forgotten after this long, since without pods there is no next try to disprove it.
const FORGET_AFTER: SignedDuration = seconds(3600);

/// The last refusal of each NodePool, until one of its NodeClaims is stored.
#[derive(Debug, Default)]
pub(super) struct Refusals(BTreeMap<String, Refusal>);

#[derive(Debug)]
struct Refusal {
    message: String,
    at: Timestamp,
    generation: i64,
}

impl Refusals {
    pub fn message(&self, pool: &str) -> Option<&str> {
        Some(&self.0.get(pool)?.message)
    }

    pub fn review(&mut self, cx: &mut Context, changes: &Changes) {
        for ClaimCreation { pool, error } in cx.cache.take_claim_creations() {
            let key = ObjectKey::pool(&pool);
            match error.zip(cx.cache.pool(&pool).map(|pool| pool.generation)) {
                Some((error, generation)) => {
                    let message = format!("The API server does not store its NodeClaims: {error}");
                    cx.outbox.warning_event(key.clone(), REASON, &message);
                    let why = format!("the API server does not store its NodeClaims: {error}");
                    cx.cache.set_pool_refused(&pool, Some(why));
                    let at = cx.now;
                    self.0.insert(
                        pool,
                        Refusal {
                            message,
                            at,
                            generation,
                        },
                    );
                    cx.cache.requeue(&key);
                }
                None => self.forget(cx, &pool),
            }
        }
        for name in &changes.pools {
            let Some(refusal) = self.0.get(name) else {
                continue;
            };
            let key = ObjectKey::pool(name);
            if cx.cache.pool(name).map(|pool| pool.generation) != Some(refusal.generation)
                || cx.timers.is_due(&key, later(refusal.at, FORGET_AFTER))
            {
                self.forget(cx, name);
            } else if cx.timers.is_due(&key, later(refusal.at, RETRY_AFTER)) {
                cx.cache.set_pool_refused(name, None);
            }
        }
    }

    fn forget(&mut self, cx: &mut Context, pool: &str) {
        if self.0.remove(pool).is_some() {
            cx.cache.set_pool_refused(pool, None);
            cx.cache.requeue(&ObjectKey::pool(pool));
        }
    }
}
