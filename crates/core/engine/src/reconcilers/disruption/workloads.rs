//! Finding the workload that a pod belongs to.

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_model::{Kind, NodeClaim, Object, ObjectKey, Pod, Timestamp, Workload};

use crate::cache::Index;

pub(super) fn key_of(workload: &Workload) -> ObjectKey {
    ObjectKey::new(
        Kind::of_workload(&workload.kind).unwrap_or(Kind::ReplicaSet),
        &workload.namespace,
        &workload.name,
    )
}

/// Returns a pod's Deployment if it has one, and otherwise the pod's own controller.
pub(super) fn workload_of<'a>(index: &'a Index, pod: &Pod) -> Option<&'a Arc<Workload>> {
    let own = index.workload(&pod.namespace, pod.owner.as_ref()?)?;
    own.owner
        .as_ref()
        .and_then(|owner| index.workload(&pod.namespace, owner))
        .or(Some(own))
}

/// Returns the Deployment to restart in place of evicting its only pod. A pod with a volume is left
/// out, because the volume could not be on two nodes at once.
pub(super) fn surging_workload<'a>(
    index: &'a Index,
    claim: &NodeClaim,
    pod: &Pod,
) -> Option<&'a Arc<Workload>> {
    index
        .pool(claim.pool()?)
        .filter(|pool| pool.settings.disruption.surge_lone_replicas)?;
    workload_of(index, pod).filter(|workload| {
        workload.replicas == 1
            && workload.surges
            && pod.is_movable()
            && pod.volume_claims.is_empty()
    })
}

/// Returns when each workload that is rolling out last created a pod.
pub(super) fn rollouts(index: &Index) -> BTreeMap<ObjectKey, Timestamp> {
    let workloads = [Kind::Deployment, Kind::StatefulSet]
        .into_iter()
        .flat_map(|kind| index.objects(kind));
    let rolling = workloads
        .filter(|object| matches!(object, Object::Workload(workload) if workload.rolling_out));
    let mut rollouts: BTreeMap<_, _> = rolling
        .map(|object| (object.key(), Timestamp::MIN))
        .collect();
    if !rollouts.is_empty() {
        for pod in index
            .nodes()
            .flat_map(|node| index.pods_on(&node.name))
            .chain(index.unbound())
        {
            if let Some(newest) =
                workload_of(index, pod).and_then(|workload| rollouts.get_mut(&key_of(workload)))
            {
                *newest = pod.created.max(*newest);
            }
        }
    }
    rollouts
}
