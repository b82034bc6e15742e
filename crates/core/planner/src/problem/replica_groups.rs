//! Groups the pending pods that are alike, so that the rules are evaluated once for each group.

use std::collections::BTreeMap;
use std::sync::Arc;

use itertools::Itertools;
use joiner_model::{Owner, Pod, PodSpec, Selector, Snapshot};

use crate::intern::Numbering;

/// Pending pods with the same spec, namespace, owner and volume constraints.
pub struct ReplicaGroup<'a> {
    /// The first of the pods.
    pub sample: &'a Pod,
    pub spec: &'a PodSpec,
    pub volumes: VolumeNeeds<'a>,
    /// The reason why no node at all can help these pods, such as a missing volume claim.
    pub obstacle: Option<String>,
    /// The indices of the pods among the snapshot's pending pods.
    pub pods: Vec<usize>,
}

/// What a pod's persistent volumes require of its node.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct VolumeNeeds<'a> {
    /// The node affinity of each volume that has one. One term of each list must match.
    pub node_terms: Vec<&'a [Selector]>,
    /// The number of attachments that the pod needs from each CSI driver.
    pub by_driver: BTreeMap<&'a str, u32>,
}

impl<'a> VolumeNeeds<'a> {
    fn of(snapshot: &'a Snapshot, pod: &Pod) -> Result<Self, String> {
        let mut volumes = Self::default();
        for claim in pod.volume_claims.iter().unique() {
            let mount = snapshot.storage.mount(&pod.namespace, claim);
            let volume = mount
                .map_err(|problem| format!("its volume claim {claim} {problem}"))?
                .volume;
            if !volume.node_terms.is_empty() {
                volumes.node_terms.push(&volume.node_terms);
            }
            if let Some(driver) = &volume.driver {
                *volumes.by_driver.entry(driver).or_default() += 1;
            }
        }
        Ok(volumes)
    }
}

/// Returns a key that is equal for the pods of one workload. A pod without an owner is a workload
/// of its own, named after the pod.
pub fn workload_of(pod: &Pod) -> (&str, Result<&Owner, &str>) {
    (
        &pod.namespace,
        pod.owner.as_deref().ok_or(pod.name.as_str()),
    )
}

pub fn replica_groups(snapshot: &Snapshot) -> Vec<ReplicaGroup<'_>> {
    let mut replica_groups: Vec<ReplicaGroup> = Vec::new();
    let mut known = Numbering::default();
    for (index, pod) in snapshot.pending.iter().enumerate() {
        let volumes = if pod.spec.resource_claims && snapshot.settings.ignore_resource_claims {
            Err(
                "it has resource claims, and dynamic resource allocation is not planned for"
                    .to_owned(),
            )
        } else if pod.volume_claims.is_empty() {
            Ok(VolumeNeeds::default())
        } else {
            VolumeNeeds::of(snapshot, pod)
        };
        let number = known.intern((
            Arc::as_ptr(&pod.spec),
            &pod.namespace,
            pod.owner.as_deref(),
            pod.never_preempts,
            volumes.clone(),
        ));
        if number == replica_groups.len() {
            let obstacle = volumes.as_ref().err().cloned();
            let volumes = volumes.unwrap_or_default();
            replica_groups.push(ReplicaGroup {
                sample: pod,
                spec: &pod.spec,
                volumes,
                obstacle,
                pods: Vec::new(),
            });
        }
        replica_groups[number].pods.push(index);
    }
    replica_groups
}
