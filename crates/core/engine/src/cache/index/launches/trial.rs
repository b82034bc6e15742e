//! A NodeClaim's trial: the time from its creation until it is known whether it helped its pods.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use joiner_model::annotations::{LAUNCHED_FOR, json_payload};
use joiner_model::{
    ConditionType, Effect, Kind, Node, NodeClaim, NodePhase, Pod, Snapshot, StateNode, Taint, keys,
};
use rustc_hash::FxHasher;
use serde::{Deserialize, Serialize};

use super::WorkloadKey;
use crate::buffer_pods::is_buffer_pod;
use crate::cache::Index;

/// The payload of a NodeClaim's `joiner.sh/launched-for`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Trial {
    /// This says how many pods of each workload the node is for.
    pub pods: BTreeMap<WorkloadKey, u32>,
    /// The node is only of use if the nodes that it replaces go.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub replacement: bool,
}

impl Trial {
    /// Returns the annotation, unless the node is for no pod, as in a static NodePool.
    pub fn annotation(
        index: &Index,
        pods: &[Arc<Pod>],
        replaces: bool,
    ) -> Option<(String, String)> {
        let mut trial = Self {
            pods: BTreeMap::new(),
            // The room of a CapacityBuffer is of use although no pod comes.
            replacement: replaces && !pods.iter().any(|pod| is_buffer_pod(pod)),
        };
        for pod in pods {
            *trial.pods.entry(index.workload_key(pod)).or_default() += 1;
        }
        (!pods.is_empty()).then(|| LAUNCHED_FOR.entry(json_payload(&trial)))
    }
}

/// Returns whether the NodeClaim's node has an undeclared taint that is being waited out.
pub(crate) fn awaits_taint(claim: &NodeClaim) -> bool {
    let condition = claim.status.conditions.get(ConditionType::PodsAccepted);
    condition.is_some_and(|condition| condition.status.is_none())
}

/// Returns whether the NodeClaim's node was not initialized within the join timeout, and still is
/// not. Plans do not count on such a node.
pub(crate) fn has_missed_initialization(claim: &NodeClaim) -> bool {
    claim.status.conditions.is_false(ConditionType::Initialized)
}

/// Returns whether a pod other than a DaemonSet's has ever come to the NodeClaim's node.
pub(crate) fn has_served(index: &Index, claim: &NodeClaim) -> bool {
    claim.status.last_pod_event.is_some()
        || index.node_of(claim).is_some_and(|node| {
            let mut pods = index.pods_on(&node.name);
            pods.any(|pod| !pod.is_daemon() && !pod.is_static())
        })
}

impl Index {
    pub(crate) fn trial_of(&self, claim: &NodeClaim) -> Option<Trial> {
        if self.launches.judged.contains(&claim.name) {
            return None;
        }
        LAUNCHED_FOR.read_json(&claim.annotations)
    }

    /// Returns a key that a pod shares with the pods that its owner may create in its place. Labels
    /// are left out, because each rollout and each run of a CronJob has its own.
    pub(crate) fn workload_key(&self, pod: &Pod) -> WorkloadKey {
        let mut hasher = FxHasher::default();
        let spec = &pod.spec;
        (&pod.namespace, &spec.requests, &spec.tolerations).hash(&mut hasher);
        (&spec.node_selector, &spec.node_terms).hash(&mut hasher);
        // The claim of an ephemeral volume is named after its pod.
        let claims = pod.volume_claims.iter();
        for claim in claims.filter(|claim| !claim.starts_with(&pod.name)) {
            claim.hash(&mut hasher);
        }
        match pod.owner.as_deref() {
            Some(owner) if Kind::of_workload(&owner.kind).is_some() => {
                let own = self.workload(&pod.namespace, owner);
                let top = own.and_then(|own| own.owner.as_ref()).unwrap_or(owner);
                top.hash(&mut hasher);
            }
            // An operator may create an owner for each pod, as runners for CI have.
            owner => owner.map(|owner| &owner.kind).hash(&mut hasher),
        }
        WorkloadKey(hasher.finish())
    }

    /// Lists the taints that keep pods off a node, and that no plan knew of.
    pub(crate) fn undeclared_taints<'a>(
        &'a self,
        claim: &'a NodeClaim,
        node: &'a Node,
    ) -> impl Iterator<Item = &'a Taint> {
        let own = [
            keys::UNREGISTERED_TAINT,
            keys::DISRUPTED_TAINT,
            keys::UNSCHEDULABLE_TAINT,
            keys::LANDING_TAINT,
        ];
        node.taints.iter().filter(move |taint| {
            let template = &claim.template;
            let mut expected = (template.taints.iter().chain(&template.startup_taints))
                .chain(self.learned_taints(claim.pool().unwrap_or_default()));
            taint.effect != Effect::PreferNoSchedule
                && !taint.is_transient()
                && !own.contains(&taint.key.as_str())
                && !expected.any(|expected| expected.is_same_as(taint))
        })
    }

    /// Shows a node as still booting while its undeclared taints may pass, so that plans go on
    /// counting on it. Bindings are checked against the real taints.
    pub(in crate::cache::index) fn hide_passing_taints(
        &self,
        state_node: &mut Arc<StateNode>,
        node: &Node,
    ) {
        let Some(claim) = self.claim_of(node).filter(|claim| awaits_taint(claim)) else {
            return;
        };
        if state_node.state.takes_pods() {
            let passing: Vec<_> = self.undeclared_taints(claim, node).collect();
            let state_node = Arc::make_mut(state_node);
            state_node.state = NodePhase::Booting;
            state_node.taints.retain(|taint| !passing.contains(&taint));
        }
    }

    /// Takes a snapshot of one node as a plan would buy it, with only its DaemonSets and static
    /// pods. Those below the priority cutoff are left out, since other pods preempt them.
    pub(crate) fn snapshot_of_bare_node(&self, node: &Node) -> Option<Snapshot> {
        let built = &self.nodes.node_entry(&node.name)?.built;
        let mut bare = StateNode::clone(self.actual_state_node(built, None, Some(node)));
        let cutoff = self.settings.priority_cutoff.unwrap_or(i32::MIN);
        bare.state = NodePhase::Booting;
        bare.pods
            .retain(|pod| pod.is_static() || (pod.is_daemon() && pod.spec.priority >= cutoff));
        let mut snapshot = self.snapshot_of(vec![Arc::new(bare)]);
        snapshot
            .daemon_sets
            .retain(|set| set.spec.priority >= cutoff);
        Some(snapshot)
    }
}
