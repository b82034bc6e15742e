//! Groups the pending pods that are alike, so that the rules are evaluated once for each group.

use std::sync::Arc;

use joiner_model::{Kind, Owner, Pod, PodSpec, Snapshot};
use rustc_hash::FxHashMap;

use super::claims::ClaimNeeds;
use crate::intern::Numbering;

/// Pending pods with the same spec, namespace, owner and volume constraints.
pub struct ReplicaGroup<'a> {
    /// The first of the pods.
    pub sample: &'a Pod,
    pub spec: &'a PodSpec,
    pub volumes: ClaimNeeds<'a>,
    /// The reason why no node at all can help these pods, such as a missing volume claim.
    pub obstacle: Option<String>,
    /// The indices of the pods among the snapshot's pending pods.
    pub pods: Vec<usize>,
}

/// A namespace and an owner. A pod without an owner is a workload of its own, named after the pod.
pub type Workload<'a> = (&'a str, Result<&'a Owner, &'a str>);

pub fn workload_of(pod: &Pod) -> Workload<'_> {
    (
        &pod.namespace,
        pod.owner.as_deref().ok_or(pod.name.as_str()),
    )
}

/// Returns whether the pod is one of several that serve in each other's stead. The pods of a Job
/// are not, and finish sooner with a node if they share it.
pub fn is_replica(pod: &Pod) -> bool {
    let kind = pod.owner.as_ref().map(|owner| owner.kind.as_str());
    kind.is_some_and(|kind| !["Job", "CronJob", Kind::CapacityBuffer.as_str()].contains(&kind))
}

pub fn replica_groups<'a>(
    snapshot: &'a Snapshot,
    mut needs_by_pod: FxHashMap<usize, Result<ClaimNeeds<'a>, String>>,
) -> Vec<ReplicaGroup<'a>> {
    let mut replica_groups: Vec<ReplicaGroup> = Vec::new();
    let mut known = Numbering::default();
    for (index, pod) in snapshot.pending.iter().enumerate() {
        let volumes = needs_by_pod
            .remove(&index)
            .unwrap_or_else(|| Ok(ClaimNeeds::default()));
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
