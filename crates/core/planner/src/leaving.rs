//! The pods of nodes that are leaving, which kube-scheduler counts until each of them is gone.
//!
//! A pod that has nowhere to go may stay for long, behind a PodDisruptionBudget or
//! `do-not-disrupt`, so it counts where it is. A pod that moves counts where it goes. It still
//! anchors its affinity group, because the group moves one pod at a time and kube-scheduler sends
//! each replacement to the pods that have not left yet.

use std::borrow::Cow;
use std::rc::Rc;
use std::sync::Arc;

use itertools::Itertools;
use joiner_model::{NodePhase, Plan, Pod, Snapshot, StateNode, Unplaced};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::domain_counts::DomainCounts;
use crate::problem::{ReplicaGroup, Topology};

/// A pod that stays may take the place of another, which then stays too. Such chains are short.
const MAX_REPLANS: usize = 6;

fn leaving_nodes(snapshot: &Snapshot) -> impl Iterator<Item = &StateNode> {
    (snapshot.state_nodes.iter().map(Arc::as_ref)).filter(|node| node.state == NodePhase::Leaving)
}

/// Has `place` plan as if every pending pod left its node. If some then find no room, the others
/// are planned again with those counted where they are.
pub fn plan(snapshot: &Snapshot, place: impl Fn(&Snapshot) -> Plan) -> Plan {
    let mut plan = place(&snapshot.after_moving(&snapshot.pending));
    if plan.unplaced.is_empty() {
        return plan;
    }
    let displaced: FxHashSet<_> = leaving_nodes(snapshot)
        .flat_map(|node| &node.pods)
        .filter(|pod| pod.is_movable())
        .map(|pod| (&pod.namespace, &pod.name))
        .collect();
    let is_displaced = |pod: &Pod| displaced.contains(&(&pod.namespace, &pod.name));
    let mut rest = Cow::Borrowed(snapshot);
    let mut stuck = Vec::new();
    for _ in 0..MAX_REPLANS {
        let unplaced = plan.unplaced.iter().flat_map(|left| &left.pods);
        let staying = unplaced.filter(|pod| is_displaced(pod)).collect_vec();
        if !may_interfere(&staying, &plan) {
            break;
        }
        let staying: FxHashSet<_> = staying.into_iter().map(Arc::as_ptr).collect();
        (rest.to_mut().pending).retain(|pod| !staying.contains(&Arc::as_ptr(pod)));
        for Unplaced { mut pods, reason } in plan.unplaced {
            pods.retain(|pod| is_displaced(pod));
            if !pods.is_empty() {
                stuck.push(Unplaced { pods, reason });
            }
        }
        plan = place(&rest.after_moving(&rest.pending));
    }
    plan.unplaced.extend(stuck);
    plan
}

/// Returns whether pods that stay on their nodes could matter to a pod that the plan places.
fn may_interfere(staying: &[&Arc<Pod>], plan: &Plan) -> bool {
    let repels = staying.iter().any(|pod| !pod.spec.anti_affinity.is_empty());
    let depends_on_others = |pod: &Arc<Pod>| {
        let spec = &pod.spec;
        repels
            || !(spec.spread.is_empty()
                && spec.affinity.is_empty()
                && spec.anti_affinity.is_empty()
                && pod.volume_claims.is_empty())
    };
    !staying.is_empty() && plan.placed_pods().any(depends_on_others)
}

/// Ties each group of several pending pods to the domains of the leaving nodes that they are on. A
/// pod that is alone in its group may go anywhere.
pub fn anchor_groups(
    snapshot: &Snapshot,
    topology: &Topology,
    replica_groups: &[ReplicaGroup],
    memberships: &[Rc<[usize]>],
    domain_counts: &mut DomainCounts,
) {
    let leaving: FxHashMap<_, _> = leaving_nodes(snapshot)
        .map(|node| (&node.name, node))
        .collect();
    if leaving.is_empty() {
        return;
    }
    let mut sizes = vec![0; topology.groups.values().len()];
    for (replica_group, member_of) in replica_groups.iter().zip(memberships) {
        for &group in member_of.iter() {
            sizes[group] += replica_group.pods.len();
        }
    }
    for (replica_group, member_of) in replica_groups.iter().zip(memberships) {
        let origins = (replica_group.pods.iter())
            .filter_map(|pod| snapshot.pending[*pod].node_name.as_ref())
            .unique()
            .filter_map(|name| leaving.get(name));
        for (origin, &group) in origins.cartesian_product(member_of.iter()) {
            if sizes[group] > 1
                && let Some(key) = topology.groups[group].topology_key()
                && let key = &topology.topology_keys[key]
                && let Some(value) = origin.labels.get(key.key)
            {
                domain_counts.anchor(group, key.column.values.find(value));
            }
        }
    }
}
