//! When a claim is late, and when its time is up.

use joiner_model::join::KEPT_UNTIL;
use joiner_model::{NodeClaim, SignedDuration, Timestamp, keys};

use crate::cache::Index;
use crate::names::{FORMAT, INSTANCE_TERMINATING, LAUNCHED, REGISTERED};
use crate::time::{later, seconds};

pub(crate) const LAUNCH_TIMEOUT: SignedDuration = seconds(5 * 60);
/// A claim is late once this part of a stage's time has passed, and is looked at again after each further part.
const PARTS: i32 = 5;

/// The stage that a claim is in: launch, registration or initialization.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Wait {
    since: Timestamp,
    pub limit: SignedDuration,
}

pub(crate) fn is_windows(index: &Index, claim: &NodeClaim) -> bool {
    claim.labels.get(keys::OS).is_some_and(|system| system == "windows")
        || index.class(&claim.template.node_class).is_some_and(|class| class.family().is_windows())
}

impl Wait {
    pub fn of(index: &Index, claim: &NodeClaim) -> Self {
        if claim.status.provider_id.is_none() {
            return Self { since: claim.created, limit: LAUNCH_TIMEOUT };
        }
        let settings = &index.settings().join;
        let of_class = index.class(&claim.template.node_class).and_then(|class| class.settings().join_timeout);
        let limit =
            of_class.unwrap_or(if is_windows(index, claim) { settings.windows_timeout } else { settings.timeout });
        Self { since: time_of(claim, REGISTERED).or(time_of(claim, LAUNCHED)).unwrap_or(claim.created), limit }
    }

    pub fn end(self) -> Timestamp {
        later(self.since, self.limit)
    }

    pub fn late(self) -> Timestamp {
        later(self.since, self.limit / PARTS)
    }

    /// The first look after the one that began at `last`, if there is one before the end.
    pub fn next_look(self, last: Option<Timestamp>) -> Option<Timestamp> {
        (1..PARTS).map(|part| later(self.since, self.limit / PARTS * part)).find(|time| Some(*time) > last)
    }
}

/// When a condition of the claim became true.
pub(crate) fn time_of(claim: &NodeClaim, kind: &str) -> Option<Timestamp> {
    claim.status.conditions.get(kind).filter(|found| found.status == Some(true)).map(|found| found.since)
}

pub(crate) fn kept_until(claim: &NodeClaim) -> Option<Timestamp> {
    let until = claim.annotations.get(KEPT_UNTIL)?.strip_prefix(FORMAT)?.trim().parse().ok();
    until.filter(|_| !claim.status.conditions.is_true(INSTANCE_TERMINATING))
}
