//! What keeps a node from being disrupted voluntarily: `do-not-disrupt`, PodDisruptionBudgets,
//! `consolidateAfter`, rollouts and nominations. Disruption budgets are in `budget`.

use std::sync::Arc;

use joiner_model::{
    ConditionType, ConsolidationPolicy, DisruptionReason, DoNotDisrupt, Node, NodeClaim, NodePool,
    ObjectKey, Phase, Pod, PodDisruptionBudget, SignedDuration, Timestamp, keys,
};
use joiner_planner::consolidate::may_follow;

use super::evaluator::Evaluator;
use super::workloads::{key_of, surging_workload, workload_of};
use crate::cache::{StateNodeId, in_shifted_zone, is_landing};
use crate::drain::is_drainable;
use crate::static_drift::awaits_opt_in;
use crate::time::{later, seconds};

/// A rollout that has created no pod for this long is stuck, and no longer blocks consolidation.
const ROLLOUT_STALL: SignedDuration = seconds(15 * 60);

/// Why a node may not be disrupted. Its text is a clause to put after "it stays, as".
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Blocker {
    #[error("it is not initialized")]
    NotInitialized,
    #[error("it has the annotation {}", keys::DO_NOT_DISRUPT)]
    DoNotDisruptNode,
    #[error("{0} could be read only in part; the controller's log names the field")]
    PartlyRead(ObjectKey),
    #[error("its zone is under a zonal shift")]
    ZoneShifted,
    #[error("room on it is held for pods that are on their way")]
    Nominated,
    #[error("pod {0} has the annotation {key}", key = keys::DO_NOT_DISRUPT)]
    ProtectedPod(String),
    #[error("pod {0} is protected by {key} until {1:.0}", key = keys::DO_NOT_DISRUPT)]
    ProtectedUntil(String, Timestamp),
    #[error("PodDisruptionBudget {0} allows no disruption")]
    PodDisruptionBudget(String),
    #[error(
        "pod {pod} must share a node with others of its kind, and PodDisruptionBudget {budget} \
         does not let them all go at once"
    )]
    MovesAsOne { pod: String, budget: String },
    #[error("pod {0} is under two PodDisruptionBudgets, so it cannot be evicted")]
    MultiplePdbs(String),
    #[error("its pool has a fixed number of nodes")]
    StaticPool,
    #[error(
        "Karpenter launched it, and its pool lacks the annotation joiner.sh/consolidate-adopted: \
         \"true\""
    )]
    Adopted,
    #[error("its pool's consolidateAfter is Never")]
    Never,
    #[error("its pool's consolidateAfter runs until {0:.0}")]
    TooSoon(Timestamp),
    #[error("it runs pods, and its pool's consolidationPolicy is WhenEmpty")]
    NotEmpty,
    #[error("{0} is being rolled out")]
    Rollout(String),
    #[error("pod {0} is stopping, and its successor does not exist yet")]
    Stopping(String),
    #[error("kube-scheduler is making room on it for pod {0}")]
    Preemptor(String),
    #[error("two launches for pod {0} in the last hour did not help; the cause: {1}")]
    FutileLaunches(String, String),
}

/// Returns whether a node may be disrupted despite PodDisruptionBudgets and `do-not-disrupt` pods.
/// That holds for drift with a `terminationGracePeriod`, because the drain then has an end.
pub(super) fn ignores_pod_blockers(reason: DisruptionReason, claim: &NodeClaim) -> bool {
    reason == DisruptionReason::Drifted && claim.template.termination_grace_period.length.is_some()
}

impl Evaluator<'_> {
    /// Returns what keeps a node from any voluntary disruption. With `ignore_pods`, the node's pods
    /// do not count.
    pub fn blocker(&self, claim: &NodeClaim, node: &Node, ignore_pods: bool) -> Option<Blocker> {
        if !claim.status.conditions.is_true(ConditionType::Initialized) {
            return Some(Blocker::NotInitialized);
        }
        if is_landing(node)
            || self
                .index
                .is_nominated(&StateNodeId::Claim(claim.name.clone()))
        {
            return Some(Blocker::Nominated);
        }
        let mut movable = self.index.pods_on(&node.name).filter(|it| it.is_movable());
        if let Some((pod, cause)) =
            movable.find_map(|pod| Some((pod, self.index.why_not_to_move(pod)?)))
        {
            return Some(Blocker::FutileLaunches(pod.id(), cause.to_owned()));
        }
        if ignore_pods {
            return self.lasting_blocker(claim, node, std::iter::empty());
        }
        self.lasting_blocker(claim, node, self.index.pods_on(&node.name))
    }

    /// Returns the blockers that can still appear after a node has been tainted.
    pub fn lasting_blocker<'p>(
        &self,
        claim: &NodeClaim,
        node: &Node,
        pods: impl Iterator<Item = &'p Arc<Pod>>,
    ) -> Option<Blocker> {
        if [&node.annotations, &claim.annotations].iter().any(|own| {
            own.get(keys::DO_NOT_DISRUPT)
                .is_some_and(|value| value == "true")
        }) {
            return Some(Blocker::DoNotDisruptNode);
        }
        if let Some(key) = self.partly_read(claim) {
            return Some(Blocker::PartlyRead(key));
        }
        if in_shifted_zone(self.index, &node.labels) {
            return Some(Blocker::ZoneShifted);
        }
        if let Some(pod) = self.preemptors.get(node.name.as_str()) {
            return Some(Blocker::Preemptor(pod.id()));
        }
        let mut active = pods.filter(|pod| !pod.is_finished() && pod.deleted.is_none());
        active.find_map(|pod| {
            self.do_not_disrupt(pod)
                .or_else(|| self.pdb_blocker(claim, pod))
        })
    }

    fn do_not_disrupt(&self, pod: &Pod) -> Option<Blocker> {
        match pod.spec.do_not_disrupt {
            DoNotDisrupt::None => None,
            DoNotDisrupt::Always => Some(Blocker::ProtectedPod(pod.id())),
            DoNotDisrupt::For(span) => {
                let end = later(pod.started.unwrap_or(pod.created), span);
                if self.is_due(end) {
                    None
                } else {
                    Some(Blocker::ProtectedUntil(pod.id(), end))
                }
            }
        }
    }

    fn pdb_blocker(&self, claim: &NodeClaim, pod: &Pod) -> Option<Blocker> {
        // The Eviction API checks no PodDisruptionBudget for a pod that has not started.
        if pod.phase == Phase::Pending || !is_drainable(pod, self.now) {
            return None;
        }
        let mut cache = self.pdbs.as_ref()?.borrow_mut();
        let key = (pod.namespace.clone(), Arc::as_ptr(&pod.spec));
        match &cache
            .entry(key)
            .or_insert_with(|| self.index.pdbs_of(pod).cloned().collect())[..]
        {
            [] => None,
            [pdb] if pdb.always_allow_unhealthy && !pod.ready => None,
            [pdb] if pdb.disruptions_allowed > 0 => self.group_blocker(pod, pdb),
            _ if surging_workload(self.index, claim, pod).is_some() => None,
            [pdb] => Some(Blocker::PodDisruptionBudget(format!(
                "{}/{}",
                pdb.namespace, pdb.name
            ))),
            _ => Some(Blocker::MultiplePdbs(pod.id())),
        }
    }

    /// Pods with an affinity on the hostname for each other can move only all at once, because
    /// kube-scheduler would send a replacement to the node that the others are still on.
    fn group_blocker(&self, pod: &Pod, pdb: &PodDisruptionBudget) -> Option<Blocker> {
        if !may_follow(pod, pod) {
            return None;
        }
        let group = self.index.pods_on(pod.node_name.as_ref()?).filter(|other| {
            other.is_movable()
                && other.namespace == pdb.namespace
                && pdb.selector.matches(&other.spec.labels)
                && may_follow(pod, other)
        });
        (group.count() > pdb.disruptions_allowed as usize).then(|| Blocker::MovesAsOne {
            pod: pod.id(),
            budget: format!("{}/{}", pdb.namespace, pdb.name),
        })
    }

    /// Returns what keeps a NodeClaim from having the `Consolidatable` condition.
    pub fn not_consolidatable(&self, claim: &NodeClaim, pool: &NodePool) -> Option<Blocker> {
        let Some(initialized) = claim
            .status
            .conditions
            .true_since(ConditionType::Initialized)
        else {
            return Some(Blocker::NotInitialized);
        };
        let Some(wait) = pool.disruption.consolidate_after else {
            return Some(Blocker::Never);
        };
        if awaits_opt_in(claim, pool) {
            return Some(Blocker::Adopted);
        }
        let quiet_until = later(
            claim
                .status
                .last_pod_event
                .map_or(initialized, |event| event.max(initialized)),
            wait,
        );
        if pool.replicas.is_some() {
            Some(Blocker::StaticPool)
        } else if self.is_due(quiet_until) {
            None
        } else {
            Some(Blocker::TooSoon(quiet_until))
        }
    }

    /// Returns what in its pods, or in its NodePool's policy, keeps a `Consolidatable` node from
    /// being consolidated.
    pub fn pod_blocker(&self, node: &Node, pool: &NodePool) -> Option<Blocker> {
        if pool.disruption.policy == ConsolidationPolicy::WhenEmpty && !self.is_empty(node) {
            return Some(Blocker::NotEmpty);
        }
        self.index
            .pods_on(&node.name)
            .filter(|pod| !pod.is_finished())
            .find_map(|pod| {
                let stateful = pod
                    .owner
                    .as_ref()
                    .is_some_and(|owner| owner.kind == "StatefulSet");
                if stateful && pod.deleted.is_some_and(|end| !self.is_due(end)) {
                    return Some(Blocker::Stopping(pod.id()));
                }
                if self.rollouts.is_empty() || !pod.is_movable() {
                    return None;
                }
                let rollout = self.rollouts.get(&key_of(workload_of(self.index, pod)?))?;
                let stalls_at = later(rollout.newest_pod, ROLLOUT_STALL);
                if self.is_due(stalls_at) {
                    None
                } else {
                    Some(Blocker::Rollout(rollout.name.clone()))
                }
            })
    }

    /// Returns whether no pod needs the node. A pod below the priority cutoff keeps no node, just
    /// as it gets none.
    pub fn is_empty(&self, node: &Node) -> bool {
        let cutoff = self.index.settings().priority_cutoff.unwrap_or(i32::MIN);
        !self
            .index
            .pods_on(&node.name)
            .any(|pod| pod.is_movable() && pod.spec.priority >= cutoff)
    }
}
