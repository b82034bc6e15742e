//! The launch attempt that is stored on a NodeClaim: a client token, and the NodeClaim's place in
//! the fleet that the token launches.
//!
//! EC2 takes only five `CreateFleet` calls a second, so in a burst alike NodeClaims share a fleet.
//! Each has a slot, and gets the instance at that position when the fleet's instances are sorted by
//! id. Every controller therefore makes the same pairs, whatever an earlier one had time to store.

use std::collections::BTreeMap;

use joiner_model::annotations::{self, LAUNCH_ATTEMPT};
use joiner_model::cloud::MAX_CLASS_TAGS;
use joiner_model::{NodeClaim, keys};

use crate::context::Context;

/// EC2's bucket for `CreateFleet` refills by this many calls a second. So few NodeClaims gain nothing
/// by sharing, and a fleet of their own tags each instance and volume with its NodeClaim.
const MAX_UNSHARED: usize = 5;
/// A thousand alike NodeClaims then need half of the calls that EC2 takes at once, and the first
/// fleets leave while later NodeClaims are still being stored.
const MAX_FLEET_SIZE: usize = 50;
/// A shared attempt has its own version, so that a release which knows only the first one does not
/// take the token for its own.
const SHARED_VERSION: &str = "v2";

/// A NodeClaim's part in one fleet.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct LaunchAttempt {
    pub token: String,
    /// This counts from zero.
    pub slot: usize,
    /// How many instances the fleet asks for.
    pub size: usize,
}

impl LaunchAttempt {
    /// Returns the stored attempt, unless it is missing or cannot be read.
    pub fn of(claim: &NodeClaim) -> Option<Self> {
        Self::decode(claim.annotations.get(LAUNCH_ATTEMPT.key)?)
    }

    pub fn is_shared(&self) -> bool {
        self.size > 1
    }

    /// Returns the value of [`LAUNCH_ATTEMPT`].
    pub fn encode(&self) -> String {
        let Self { token, slot, size } = self;
        if self.is_shared() {
            format!("{SHARED_VERSION} {token} {slot} {size}")
        } else {
            annotations::encode(token)
        }
    }

    fn decode(value: &str) -> Option<Self> {
        let (token, slot, size) = match annotations::decode(value) {
            Some(token) => (token, 0, 1),
            None => match value.split(' ').collect::<Vec<_>>()[..] {
                [SHARED_VERSION, token, slot, size] => {
                    (token, slot.parse().ok()?, size.parse().ok()?)
                }
                _ => return None,
            },
        };
        (!token.is_empty() && slot < size).then(|| Self {
            token: token.to_owned(),
            slot,
            size,
        })
    }
}

/// Returns an attempt for each NodeClaim, in their order, with tokens that have never been used.
pub(crate) fn new_attempts(cx: &mut Context, claims: &[&NodeClaim]) -> Vec<LaunchAttempt> {
    let mut alike = BTreeMap::<_, Vec<usize>>::new();
    for (position, claim) in claims.iter().enumerate() {
        let template = &claim.template;
        let may_share = claims.len() > MAX_UNSHARED && has_room_for_tag(cx, claim);
        // These are all that a launch takes from a NodeClaim, apart from the size of its requests.
        let launch = (
            &template.node_class,
            &template.requirements,
            &template.taints,
            &template.startup_taints,
            &claim.labels,
            claim.requests.get(keys::EFA) > 0,
        );
        let key = if may_share { Ok(launch) } else { Err(position) };
        alike.entry(key).or_default().push(position);
    }
    let mut attempts = BTreeMap::new();
    for fleet in alike.values().flat_map(|all| all.chunks(MAX_FLEET_SIZE)) {
        // The time keeps tokens apart even if two starts of the controller are given the same seed.
        let token = format!("{:016x}{:x}", cx.random.draw(), cx.now.as_nanosecond());
        for (slot, position) in fleet.iter().enumerate() {
            let attempt = LaunchAttempt {
                token: token.clone(),
                slot,
                size: fleet.len(),
            };
            attempts.insert(*position, attempt);
        }
    }
    attempts.into_values().collect()
}

fn has_room_for_tag(cx: &Context, claim: &NodeClaim) -> bool {
    cx.cache
        .class(&claim.template.node_class)
        .is_some_and(|class| class.spec.tag_count() < MAX_CLASS_TAGS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_versions_read_back_the_same() {
        for (value, slot, size) in [("v1 ab12", 0, 1), ("v2 ab12 3 50", 3, 50)] {
            let attempt = LaunchAttempt::decode(value).unwrap();
            assert_eq!(
                (&*attempt.token, attempt.slot, attempt.size),
                ("ab12", slot, size)
            );
            assert_eq!(attempt.encode(), value);
        }
    }

    #[test]
    fn a_damaged_value_reads_as_absent() {
        for value in [
            "",
            "v1",
            "v2 a",
            "v2 a 2 2",
            "v2 a -1 2",
            "v2  0 2",
            "v3 a 0 2",
        ] {
            assert_eq!(LaunchAttempt::decode(value), None, "{value}");
        }
    }
}
