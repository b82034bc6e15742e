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
use joiner_model::{NodePhase, Plan, Pod, PodSpec, Snapshot, StateNode, Unplaced};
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
    for round in 0..MAX_REPLANS {
        let unplaced = || plan.unplaced.iter().flat_map(|left| &left.pods);
        let mut staying = unplaced().filter(|pod| is_displaced(pod)).collect_vec();
        if round == 0 {
            drop_dependants(&mut staying);
        }
        let kinds = staying.iter().copied().unique_by(|pod| kind_of(pod));
        let kinds = kinds.collect_vec();
        let staying_pods: FxHashSet<_> = staying.iter().copied().map(Arc::as_ptr).collect();
        let helps = unplaced()
            .filter(|pod| !staying_pods.contains(&Arc::as_ptr(pod)))
            .unique_by(|pod| kind_of(pod))
            .any(|pod| counts_on(pod, &kinds));
        if !helps && !may_interfere(&staying, &plan) {
            break;
        }
        let stays = |pod: &Arc<Pod>| staying_pods.contains(&Arc::as_ptr(pod));
        rest.to_mut().pending.retain(|pod| !stays(pod));
        for Unplaced { mut pods, reason } in plan.unplaced {
            pods.retain(stays);
            if !pods.is_empty() {
                stuck.push(Unplaced { pods, reason });
            }
        }
        plan = place(&rest.after_moving(&rest.pending));
    }
    plan.unplaced.extend(stuck);
    plan
}

fn kind_of(pod: &Pod) -> (*const PodSpec, &str) {
    (Arc::as_ptr(&pod.spec), &pod.namespace)
}

/// Returns whether a pod's required affinity or spread may hold only because one of `others` is
/// there.
fn counts_on(pod: &Pod, others: &[&Arc<Pod>]) -> bool {
    let neighbours = || others.iter().filter(|it| it.namespace == pod.namespace);
    let mut spreads = pod.spec.spread.iter().filter(|spread| spread.required);
    (!pod.spec.affinity.is_empty() && others.iter().any(|other| pod.may_need(other)))
        || spreads.any(|spread| neighbours().any(|it| spread.selector.matches(&it.spec.labels)))
}

/// Drops the pods that may be able to move once others of the list are known to stay.
fn drop_dependants(staying: &mut Vec<&Arc<Pod>>) {
    let kinds = staying.iter().copied().unique_by(|pod| kind_of(pod));
    let mut sure: Vec<&Arc<Pod>> = Vec::new();
    for pod in kinds.sorted_by_key(|pod| (pod.spec.affinity.len(), pod.spec.spread.len())) {
        if !counts_on(pod, &sure) {
            sure.push(pod);
        }
    }
    let sure: FxHashSet<_> = sure.into_iter().map(|pod| kind_of(pod)).collect();
    staying.retain(|pod| sure.contains(&kind_of(pod)));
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
