//! The launch timeout and the registration timeout: when a NodeClaim is late, and when its time is
//! up.
//!
//! A launch may take five minutes. The Node then has the registration timeout in which to register,
//! counted from the launch, and as long again in which to initialize. That timeout is the
//! EC2NodeClass's own if it sets one, and otherwise the cluster's: by default 15 minutes, or 30 for
//! Windows. `nodeclaim` deletes a NodeClaim that misses either of the first two, and `join_failure`
//! diagnoses one that is late.

use joiner_model::ConditionType::{InstanceTerminating, Launched, Registered};
use joiner_model::annotations::KEPT_UNTIL;
use joiner_model::{NodeClaim, SignedDuration, Timestamp, keys};

use crate::cache::Index;
use crate::time::{later, seconds};

pub(crate) const LAUNCH_TIMEOUT: SignedDuration = seconds(5 * 60);
/// A stage's time has this many parts. A NodeClaim is late after the first, and is diagnosed again
/// after each further one.
const PARTS: i32 = 5;

/// The time that a NodeClaim has for its present stage: launch, registration or initialization.
#[derive(Debug, Clone, Copy)]
pub(crate) struct JoinTimeout {
    since: Timestamp,
    pub limit: SignedDuration,
}

pub(crate) fn is_windows(index: &Index, claim: &NodeClaim) -> bool {
    claim
        .labels
        .get(keys::OS)
        .is_some_and(|system| system == "windows")
        || index
            .class(&claim.template.node_class)
            .is_some_and(|class| class.family().is_windows())
}

impl JoinTimeout {
    pub fn of(index: &Index, claim: &NodeClaim) -> Self {
        if claim.status.provider_id.is_none() {
            return Self {
                since: claim.created,
                limit: LAUNCH_TIMEOUT,
            };
        }
        let settings = &index.settings().join;
        let of_class = index
            .class(&claim.template.node_class)
            .and_then(|class| class.settings().join_timeout);
        let limit = of_class.unwrap_or(if is_windows(index, claim) {
            settings.windows_timeout
        } else {
            settings.timeout
        });
        let conditions = &claim.status.conditions;
        let since = conditions
            .true_since(Registered)
            .or(conditions.true_since(Launched))
            .unwrap_or(claim.created);
        Self { since, limit }
    }

    pub fn end(self) -> Timestamp {
        later(self.since, self.limit)
    }

    /// Returns the time from which the NodeClaim counts as late.
    pub fn late(self) -> Timestamp {
        later(self.since, self.limit / PARTS)
    }

    /// Returns when the next diagnosis after the one at `last` is due, if one is due before the
    /// timeout.
    pub fn next_diagnosis(self, last: Option<Timestamp>) -> Option<Timestamp> {
        (1..PARTS)
            .map(|part| later(self.since, self.limit / PARTS * part))
            .find(|time| Some(*time) > last)
    }
}

/// Returns until when a deleted NodeClaim's instance is kept for inspection, unless it is being
/// terminated already.
pub(crate) fn kept_until(claim: &NodeClaim) -> Option<Timestamp> {
    if claim.status.conditions.is_true(InstanceTerminating) {
        return None;
    }
    KEPT_UNTIL.read(&claim.annotations)?.trim().parse().ok()
}
