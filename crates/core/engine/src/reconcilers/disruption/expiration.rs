//! Expiration: a NodeClaim expires once it is older than the `expireAfter` in its own spec.
//!
//! By default expiration is forceful, as in Karpenter: `forceful` deletes the NodeClaim at once,
//! with no disruption budget and no replacement launched first. If its NodePool asks for gentle
//! expiry, it is replaced as a drifted NodeClaim is.

use joiner_model::{NodeClaim, NodePool, Timestamp};

use super::evaluator::Evaluator;
use crate::time::later;

/// How an expired NodeClaim is to go.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Expiration {
    Forceful,
    Gentle,
}

/// Returns when a NodeClaim expires, unless its `expireAfter` is `Never`.
pub(super) fn expires_at(claim: &NodeClaim) -> Option<Timestamp> {
    let age = claim.template.expire_after.length?;
    Some(later(claim.created, age))
}

impl Evaluator<'_> {
    /// Returns whether a NodeClaim has expired and is to go in this way.
    pub(super) fn is_expired(&self, claim: &NodeClaim, pool: &NodePool, way: Expiration) -> bool {
        let configured = if pool.settings.disruption.gentle_expiry {
            Expiration::Gentle
        } else {
            Expiration::Forceful
        };
        configured == way
            && expires_at(claim).is_some_and(|time| self.is_due(time))
            && self.partly_read(claim).is_none()
    }
}
