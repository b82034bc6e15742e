//! Telling which pods are interchangeable, and storing counts of them in the
//! `joiner.sh/planned-pods` annotation.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use joiner_model::{Pod, PodSpec, keys};
use rustc_hash::FxHasher;

use crate::buffer_pods::is_buffer_pod;

/// A hash of all that matters for scheduling a pod. Pods of one shape can take each other's place
/// in any plan.
///
/// Another release may hash differently. It then finds no pod for a stored nomination, and plans
/// afresh.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct PodShape(u64);

impl PodShape {
    pub fn of(pod: &Pod) -> Self {
        let mut hasher = FxHasher::default();
        (&pod.namespace, &pod.volume_claims).hash(&mut hasher);
        pod.inline_disks
            .iter()
            .for_each(|disk| disk.hash(&mut hasher));
        // The claim that a template makes has another name for each pod.
        for claim in &pod.resource_claims {
            (claim.name(), claim.template.is_some()).hash(&mut hasher);
        }
        // The API server copies these labels from the node when it binds a pod, which must not
        // change the pod's shape.
        let from_node = [keys::ZONE, keys::REGION];
        if from_node
            .iter()
            .any(|key| pod.spec.labels.contains_key(*key))
        {
            let mut spec = PodSpec::clone(&pod.spec);
            spec.labels
                .retain(|key, _| !from_node.contains(&key.as_str()));
            spec.hash(&mut hasher);
        } else {
            pod.spec.hash(&mut hasher);
        }
        Self(hasher.finish())
    }

    /// Returns the annotation's payload for these pods, which is `SHAPE=COUNT` for each shape.
    pub fn encode_counts<'a>(pods: impl IntoIterator<Item = &'a Arc<Pod>>) -> String {
        let mut counts = BTreeMap::<Self, u32>::new();
        for pod in pods.into_iter().filter(|pod| !is_buffer_pod(pod)) {
            *counts.entry(Self::of(pod)).or_default() += 1;
        }
        let entries: Vec<_> = counts
            .iter()
            .map(|(shape, count)| format!("{:x}={count}", shape.0))
            .collect();
        entries.join(" ")
    }

    pub(super) fn decode_counts(payload: &str) -> Option<BTreeMap<Self, u32>> {
        let entry = |word: &str| {
            let (shape, count) = word.split_once('=')?;
            Some((
                Self(u64::from_str_radix(shape, 16).ok()?),
                count.parse().ok()?,
            ))
        };
        payload.split_terminator(' ').map(entry).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_nominations_of_another_format_are_ignored() {
        let decode =
            |text| joiner_model::annotations::decode(text).and_then(PodShape::decode_counts);
        assert_eq!(
            decode("v1 1f=2 a=1"),
            Some([(PodShape(31), 2), (PodShape(10), 1)].into())
        );
        assert_eq!(decode("v1"), Some(BTreeMap::new()));
        for text in ["", "v2 1f=2", "v1 1f", "v1 1f=-1", "v1 web=2"] {
            assert_eq!(decode(text), None, "{text}");
        }
    }
}
