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

/// A rollout that is under way.
#[derive(Debug, Clone)]
pub(super) struct Rollout {
    /// This names the workload for users.
    pub name: String,
    /// The workload last created a pod at this time.
    pub newest_pod: Timestamp,
}

/// Returns the rollouts that are under way, by the key of each workload that [`workload_of`] may
/// return for their pods.
pub(super) fn rollouts(index: &Index) -> BTreeMap<ObjectKey, Rollout> {
    let workloads = |kind| {
        index.objects(kind).filter_map(|object| match object {
            Object::Workload(workload) => Some(workload),
            _ => None,
        })
    };
    let mut names: BTreeMap<_, _> = workloads(Kind::Deployment)
        .chain(workloads(Kind::StatefulSet))
        .filter(|workload| workload.rolling_out)
        .map(|workload| (key_of(workload), key_of(workload).to_string()))
        .collect();
    // Joiner does not watch other owners of ReplicaSets, such as a Rollout of Argo's. Their rollout
    // shows in that more than one revision has replicas.
    let mut revisions = BTreeMap::<_, Vec<_>>::new();
    for set in workloads(Kind::ReplicaSet).filter(|set| set.replicas > 0) {
        if let Some(owner) = &set.owner
            && Kind::of_workload(&owner.kind).is_none()
        {
            revisions
                .entry((&set.namespace, owner))
                .or_default()
                .push(set);
        }
    }
    for ((namespace, owner), sets) in revisions.into_iter().filter(|(_, sets)| sets.len() > 1) {
        let name = format!("{} {namespace}/{}", owner.kind, owner.name);
        names.extend(sets.into_iter().map(|set| (key_of(set), name.clone())));
    }
    let mut newest = BTreeMap::new();
    if !names.is_empty() {
        for pod in index
            .nodes()
            .flat_map(|node| index.pods_on(&node.name))
            .chain(index.unbound())
        {
            if let Some(name) = workload_of(index, pod).and_then(|it| names.get(&key_of(it))) {
                let time = newest.entry(name).or_insert(pod.created);
                *time = pod.created.max(*time);
            }
        }
    }
    let rollouts = names.iter().filter_map(|(key, name)| {
        let rollout = Rollout {
            name: name.clone(),
            newest_pod: *newest.get(name)?,
        };
        Some((key.clone(), rollout))
    });
    rollouts.collect()
}
