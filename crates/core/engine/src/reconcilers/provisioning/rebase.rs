//! Fitting a plan to a cluster that has changed since the plan's snapshot was taken.

use std::sync::Arc;

use joiner_model::{Plan, Pod};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::buffer_pods::is_buffer_pod;
use crate::cache::{Index, PodShape};
use crate::solve::verified::{Pruning, prune};

/// Keeps the part of a plan that is still needed and legal. Returns whether every pod that still
/// waits has kept its room.
///
/// A new node that has lost pods may be too large, so it is dropped and planned again. With
/// `keep_oversized` it stays, so that a cluster that never holds still gets its nodes all the same.
pub(super) fn rebase(index: &Index, plan: &mut Plan, keep_oversized: bool) -> bool {
    let mut pods = Substitutes::new(index, plan);
    let mut all_kept = true;
    plan.nodes.retain_mut(|node| {
        let lost = pods.refresh(&mut node.pods);
        for pod in &lost {
            node.requests -= &pod.spec.requests;
        }
        let keep = lost.is_empty() || (keep_oversized && !node.pods.is_empty());
        all_kept &= keep || node.pods.is_empty();
        keep
    });
    plan.placements.retain_mut(|placement| {
        // A NodeClaim that has got its Node since then goes by the Node's name.
        if let Some(node) = index
            .claim(&placement.state_node)
            .and_then(|claim| index.node_of(claim))
        {
            placement.state_node.clone_from(&node.name);
        }
        pods.refresh(&mut placement.pods);
        !placement.pods.is_empty()
    });
    if plan.nodes.is_empty() && plan.placements.is_empty() {
        return all_kept;
    }
    !prune(index.snapshot_for(Vec::new()), plan, Pruning::Nodes) && all_kept
}

/// Finds the pods that take the place of a plan's pods.
struct Substitutes<'a> {
    index: &'a Index,
    /// These pods wait for a plan, and are not in this one.
    newcomers: FxHashMap<PodShape, Vec<&'a Arc<Pod>>>,
}

impl<'a> Substitutes<'a> {
    fn new(index: &'a Index, plan: &Plan) -> Self {
        let planned: FxHashSet<_> = plan
            .placed_pods()
            .map(|pod| (&pod.namespace, &pod.name))
            .collect();
        let mut newcomers = FxHashMap::<_, Vec<_>>::default();
        for pod in index
            .waiting()
            .filter(|pod| !planned.contains(&(&pod.namespace, &pod.name)))
        {
            newcomers.entry(PodShape::of(pod)).or_default().push(pod);
        }
        Self { index, newcomers }
    }

    /// Replaces each pod by its present version, or by another pod of its shape. Removes and
    /// returns the pods that have neither.
    fn refresh(&mut self, pods: &mut Vec<Arc<Pod>>) -> Vec<Arc<Pod>> {
        let stale = |pod: &mut Arc<Pod>| {
            let itself = self
                .index
                .pod(&pod.namespace, &pod.name)
                .filter(|pod| self.index.is_waiting(pod));
            match itself.or_else(|| self.newcomers.get_mut(&PodShape::of(pod))?.pop()) {
                Some(present) => *pod = present.clone(),
                None => return !is_buffer_pod(pod),
            }
            false
        };
        pods.extract_if(.., stale).collect()
    }
}
