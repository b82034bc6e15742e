//! The versioned annotations in which the controller stores its state.
//!
//! A value is `v1`, and then a space and a payload if there is one. A value of any other version
//! reads as absent, so a release that is rolled back ignores what a later one wrote.
//! `docs/formats.md` describes each payload.

use std::fmt::Display;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Labels, MetaPatch};

const VERSION: &str = "v1";

/// On a NodeClaim, the pods that it was launched for, as `HASH=COUNT` for each kind of pod.
pub const PLANNED_PODS: VersionedAnnotation = VersionedAnnotation {
    key: "joiner.sh/planned-pods",
};
/// On a NodeClaim, the client token of the launch that may be under way. The NodeClaims of a
/// shared fleet have a second version, which the engine's `launch_attempt` reads.
pub const LAUNCH_ATTEMPT: VersionedAnnotation = VersionedAnnotation {
    key: "joiner.sh/launch-attempt",
};
/// On a NodeClaim, a mark that Karpenter created it. It has no payload.
pub const ADOPTED: VersionedAnnotation = VersionedAnnotation {
    key: "joiner.sh/adopted",
};
/// On a NodeClaim, the digest of the cluster's CA that its node was given.
pub const CLUSTER_CA: VersionedAnnotation = VersionedAnnotation {
    key: "joiner.sh/cluster-ca",
};
/// On a deleted NodeClaim whose Node never joined, the time until which its instance is kept for
/// inspection.
pub const KEPT_UNTIL: VersionedAnnotation = VersionedAnnotation {
    key: "joiner.sh/kept-until",
};
/// On a NodeClaim or Node, what AWS has announced for its instance, as JSON.
pub const INTERRUPTION: VersionedAnnotation = VersionedAnnotation {
    key: "joiner.sh/interruption",
};
/// On a Node, a mark that Joiner cordoned it until its planned pods are bound. It has no payload.
pub const LANDING: VersionedAnnotation = VersionedAnnotation {
    key: "joiner.sh/landing",
};
/// On a NodePool, the disruptions that count against its rate, as `UNIX_SECONDS=NODES` for each.
pub const RECENT_DISRUPTIONS: VersionedAnnotation = VersionedAnnotation {
    key: "joiner.sh/recent-disruptions",
};
/// On a NodePool, how often consolidation had moved each workload at one time, as `UNIX_SECONDS` and
/// then `NAMESPACE/NAME=MOVES` for each.
pub const RECENT_MOVES: VersionedAnnotation = VersionedAnnotation {
    key: "joiner.sh/recent-moves",
};
/// On a NodeClaim, the workloads that it was launched for, as JSON, until it is known whether the
/// launch helped them.
pub const LAUNCHED_FOR: VersionedAnnotation = VersionedAnnotation {
    key: "joiner.sh/launched-for",
};
/// On a NodePool, the launches that did not help their pods and what was learned from them, as JSON.
pub const FUTILE_LAUNCHES: VersionedAnnotation = VersionedAnnotation {
    key: "joiner.sh/futile-launches",
};
/// On an EC2NodeClass, a [`Backoff`](crate::join::Backoff) as JSON.
pub const BACKOFF: VersionedAnnotation = VersionedAnnotation {
    key: "joiner.sh/backoff",
};

/// An annotation whose value starts with the version of its format.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct VersionedAnnotation {
    pub key: &'static str,
}

impl VersionedAnnotation {
    /// Whether the annotation is there, whatever its version.
    pub fn is_present(self, annotations: &Labels) -> bool {
        annotations.contains_key(self.key)
    }

    /// Returns the payload, unless the annotation is missing or of another version.
    pub fn read(self, annotations: &Labels) -> Option<&str> {
        decode(annotations.get(self.key)?)
    }

    /// Returns the payload as a `T`, unless it is missing, of another version or malformed.
    pub fn read_json<T: DeserializeOwned>(self, annotations: &Labels) -> Option<T> {
        decode_json(annotations.get(self.key)?)
    }

    /// Returns the key and the value, for an object that is being built.
    pub fn entry(self, payload: impl Display) -> (String, String) {
        (self.key.to_owned(), encode(payload))
    }

    /// Returns a patch that stores the payload.
    pub fn set(self, payload: impl Display) -> MetaPatch {
        MetaPatch::default().annotate(self.key, Some(&encode(payload)))
    }

    /// Returns a patch that removes the annotation.
    pub fn remove(self) -> MetaPatch {
        MetaPatch::default().annotate(self.key, None)
    }
}

/// Puts the version before a payload. The values of Joiner's ConfigMaps have this form too.
pub fn encode(payload: impl Display) -> String {
    let payload = payload.to_string();
    if payload.is_empty() {
        VERSION.to_owned()
    } else {
        format!("{VERSION} {payload}")
    }
}

/// Returns the payload of a stored value, unless the value is of another version.
pub fn decode(value: &str) -> Option<&str> {
    match value.strip_prefix(VERSION)? {
        "" => Some(""),
        rest => rest.strip_prefix(' '),
    }
}

/// Returns a value as a JSON payload. All maps in the value must have text keys.
pub fn json_payload(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("every stored map has text keys")
}

/// Returns the JSON payload of a stored value, unless the value is of another version or malformed.
pub fn decode_json<T: DeserializeOwned>(value: &str) -> Option<T> {
    serde_json::from_str(decode(value)?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_payload_reads_back_the_same() {
        for (payload, value) in [("", "v1"), ("1f=2 a=1", "v1 1f=2 a=1")] {
            assert_eq!(encode(payload), value);
            assert_eq!(decode(value), Some(payload));
        }
    }

    #[test]
    fn another_version_is_present_but_unreadable() {
        for value in ["", "v2", "v2 1", "v10 1", "v1x", " v1 1"] {
            let annotations = Labels::from([(LANDING.key.to_owned(), value.to_owned())]);
            assert!(LANDING.is_present(&annotations));
            assert_eq!(LANDING.read(&annotations), None, "{value}");
            assert_eq!(LANDING.read_json::<u32>(&annotations), None, "{value}");
        }
    }
}
