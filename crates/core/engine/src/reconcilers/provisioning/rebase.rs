//! Fitting a plan to a cluster that has moved on since its snapshot.

use std::sync::Arc;

use joiner_model::{Plan, Pod};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::cache::{Index, PodClass};
use crate::names::is_buffer_pod;
use crate::solve::packing::{placed, prune};

/// Keeps what is still needed and legal. Returns whether every pod that still waits has kept its room.
///
/// A node that has lost pods may be too large, and is planned again. With `keep_oversized` it stays, so that a
/// cluster that never holds still gets its nodes all the same.
pub(super) fn rebase(index: &Index, plan: &mut Plan, keep_oversized: bool) -> bool {
    let mut pods = Substitutes::new(index, plan);
    let mut whole = true;
    plan.nodes.retain_mut(|node| {
        let lost = pods.refresh(&mut node.pods);
        lost.iter().for_each(|pod| node.requests -= &pod.spec.requests);
        let keep = lost.is_empty() || (keep_oversized && !node.pods.is_empty());
        whole &= keep || node.pods.is_empty();
        keep
    });
    plan.placements.retain_mut(|placement| {
        // A claim that has got its node goes by the node's name.
        if let Some(node) = index.claim(&placement.state_node).and_then(|claim| index.node_of(claim)) {
            placement.state_node.clone_from(&node.name);
        }
        pods.refresh(&mut placement.pods);
        !placement.pods.is_empty()
    });
    if plan.nodes.is_empty() && plan.placements.is_empty() {
        return whole;
    }
    prune(index.snapshot_for(Vec::new()), plan).is_empty() && whole
}

struct Substitutes<'a> {
    index: &'a Index,
    /// The waiting pods that the plan does not know.
    newcomers: FxHashMap<PodClass, Vec<&'a Arc<Pod>>>,
}

impl<'a> Substitutes<'a> {
    fn new(index: &'a Index, plan: &Plan) -> Self {
        let planned: FxHashSet<_> = placed(plan).map(|pod| (&pod.namespace, &pod.name)).collect();
        let mut newcomers = FxHashMap::<_, Vec<_>>::default();
        for pod in index.waiting().filter(|pod| !planned.contains(&(&pod.namespace, &pod.name))) {
            newcomers.entry(PodClass::of(pod)).or_default().push(pod);
        }
        Self { index, newcomers }
    }

    /// Replaces each pod by its present self, or by another of its class. Returns those that have neither.
    fn refresh(&mut self, pods: &mut Vec<Arc<Pod>>) -> Vec<Arc<Pod>> {
        let stale = |pod: &mut Arc<Pod>| {
            let itself = self.index.pod(&pod.namespace, &pod.name).filter(|_| self.index.is_waiting(&pod.id()));
            match itself.or_else(|| self.newcomers.get_mut(&PodClass::of(pod))?.pop()) {
                Some(present) => *pod = present.clone(),
                None => return !is_buffer_pod(pod),
            }
            false
        };
        pods.extract_if(.., stale).collect()
    }
}
