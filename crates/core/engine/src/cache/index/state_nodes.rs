//! Building a state node, which is the planner's view of a Node and its NodeClaim.
//!
//! A state node is named after its Node, or after its NodeClaim while it has no Node. Until it is
//! initialized, it has the labels and resources that it is expected to have, and lacks the taints
//! that it is expected to lose.

use std::sync::Arc;

use joiner_model::{
    ConditionType, Kind, Labels, Node, NodeClaim, NodePhase, Object, ObjectKey, Resources,
    StateNode, Taint, keys,
};

use super::launches::awaits_taint;
use super::launches::has_missed_initialization;
use super::nodes::{BuiltStateNode, Departure};
use super::{Index, StateNodeId, has_lasting_cordon, is_initialized, is_landing, is_ready};

impl Index {
    /// Returns a state node as a snapshot has it, with the pods that are nominated for it.
    pub fn state_node(&self, id: &StateNodeId) -> Option<Arc<StateNode>> {
        Some(match self.claim_and_node(id) {
            (_, Some(node)) => {
                self.planned_state_node(&self.nodes.node_entry(&node.name)?.built, None, Some(node))
            }
            (Some(claim), None) => self.planned_state_node(
                &self.nodes.claim_entry(&claim.name)?.built,
                Some(claim),
                None,
            ),
            (None, None) => return None,
        })
    }

    /// Returns the state node of every Node, with only the pods that are bound to it.
    pub(crate) fn actual_state_nodes(&self) -> Vec<Arc<StateNode>> {
        let entries = self.nodes.node_entries();
        entries
            .map(|entry| {
                self.actual_state_node(&entry.built, None, Some(&entry.node))
                    .clone()
            })
            .collect()
    }

    /// Returns whether a node has finished booting and landing, and has no taint that is being
    /// waited out, so that kube-scheduler can judge it as it will stay.
    pub fn is_open_to_scheduler(&self, id: &StateNodeId) -> bool {
        let (claim, node) = self.claim_and_node(id);
        node.is_some_and(|node| {
            !is_landing(node)
                && claim.is_none_or(|claim| has_booted(claim, node) && !awaits_taint(claim))
        })
    }

    /// Returns a state node with the pods that it will have once the plans so far are carried out.
    pub(super) fn planned_state_node(
        &self,
        built: &BuiltStateNode,
        claim: Option<&NodeClaim>,
        node: Option<&Node>,
    ) -> Arc<StateNode> {
        let build = || {
            let mut state_node = self.actual_state_node(built, claim, node).clone();
            if let Some(id) = self
                .state_node_id(&state_node.name)
                .filter(|id| self.is_nominated(id))
            {
                Arc::make_mut(&mut state_node)
                    .pods
                    .extend(self.nominated_pods(&id).cloned());
            }
            if let Some(node) = node {
                self.hide_passing_taints(&mut state_node, node);
            }
            state_node
        };
        built.planned.get_or_init(build).clone()
    }

    /// Returns a state node with the pods that are bound to it.
    pub(super) fn actual_state_node<'a>(
        &self,
        built: &'a BuiltStateNode,
        claim: Option<&NodeClaim>,
        node: Option<&Node>,
    ) -> &'a Arc<StateNode> {
        built.actual.get_or_init(|| {
            let claim = claim.or_else(|| self.claim_of(node?).map(Arc::as_ref));
            let mut state_node = claim
                .map(|claim| self.expected_state_node(claim))
                .unwrap_or_default();
            if let Some(node) = node {
                self.merge_node(&mut state_node, claim, node);
            }
            if let Some((volume_limits, price)) = self.volume_limits_and_price(claim, &state_node) {
                state_node.price = price;
                state_node.volume_limits = volume_limits;
            }
            if let Some(Object::CsiNode { limits, .. }) = self
                .objects
                .get(&ObjectKey::global(Kind::CsiNode, &state_node.name))
            {
                state_node.volume_limits.extend(limits.clone());
            }
            Arc::new(state_node)
        })
    }

    /// Returns what a NodeClaim is expected to become. Before its launch, that is its first choice
    /// of instance type.
    fn expected_state_node(&self, claim: &NodeClaim) -> StateNode {
        let mut state_node = StateNode {
            name: claim.name.clone(),
            pool: claim.pool().map(str::to_owned),
            state: match claim.deleted {
                Some(_) => NodePhase::Leaving,
                // Unless a Node is merged in afterwards, this NodeClaim has lost the Node that it
                // had.
                None if claim.status.conditions.is_true(ConditionType::Registered) => {
                    NodePhase::Closed
                }
                None => NodePhase::Booting,
            },
            taints: claim.template.taints.clone(),
            capacity: claim.status.capacity.clone(),
            allocatable: claim.status.allocatable.clone(),
            ..StateNode::default()
        };
        if claim.status.provider_id.is_none()
            && let Some(first) = self.launch_candidates(claim, false).into_iter().next()
        {
            let of_offering = first.offerings[0]
                .labels()
                .map(|(key, value)| (key.to_owned(), value.to_owned()));
            state_node.labels = first.labels;
            state_node.labels.extend(of_offering);
            state_node.capacity = first.capacity;
            let types = self.types_of_claim(claim);
            let instance_type = types
                .as_ref()
                .and_then(|types| types.get(&first.instance_type));
            state_node.allocatable = instance_type
                .map(|found| found.allocatable.clone())
                .unwrap_or_default();
        }
        state_node.labels.extend(canonical(&claim.labels));
        let learned = self.learned_taints(claim.pool().unwrap_or_default());
        state_node.taints.extend(learned.cloned());
        state_node
    }

    /// Lays what a Node reports over what its NodeClaim expected. Once the Node has booted, only
    /// the Node counts.
    fn merge_node(&self, state_node: &mut StateNode, claim: Option<&NodeClaim>, node: &Node) {
        let booting = claim.filter(|claim| !has_booted(claim, node));
        let cordoned = has_lasting_cordon(node);
        // A Node in a file may have no status, and is then taken to be healthy.
        let failing = node.conditions.get(ConditionType::Ready).is_some() && !is_ready(node);
        state_node.name.clone_from(&node.name);
        state_node.pool = state_node
            .pool
            .take()
            .or_else(|| node.labels.get(keys::NODE_POOL).cloned());
        state_node.pods = self
            .pods_on(&node.name)
            .filter(|pod| !pod.is_finished())
            .cloned()
            .collect();
        state_node.state = if self.departure_of(&node.name) != Departure::Staying {
            NodePhase::Leaving
        } else if cordoned
            || booting.is_some_and(has_missed_initialization)
            || ((failing || node.partly_read) && booting.is_none())
        {
            NodePhase::Closed
        } else if booting.is_some() || is_landing(node) {
            NodePhase::Booting
        } else {
            NodePhase::Ready
        };
        if booting.is_some() {
            state_node.labels.extend(
                [keys::REGISTERED, keys::INITIALIZED]
                    .map(|key| (key.to_owned(), "true".to_owned())),
            );
        } else {
            state_node.labels.clear();
            state_node.taints.clear();
            state_node.capacity = Resources::default();
            state_node.allocatable = Resources::default();
        }
        state_node.labels.extend(canonical(&node.labels));
        // Device plugins report late, so a resource that a booting node has not reported stays as
        // expected.
        for (name, amount) in node.capacity.iter() {
            state_node.capacity.set(name, amount);
        }
        for (name, amount) in node.allocatable.iter() {
            state_node.allocatable.set(name, amount);
        }
        let is_temporary = |taint: &Taint| {
            (taint.key == keys::UNSCHEDULABLE_TAINT && !cordoned)
                || taint.key == keys::LANDING_TAINT
                || booting.is_some_and(|claim| is_removed_during_boot(claim, taint))
        };
        let lasting: Vec<_> = node
            .taints
            .iter()
            .filter(|taint| !is_temporary(taint) && !state_node.taints.contains(taint))
            .cloned()
            .collect();
        state_node.taints.extend(lasting);
    }
}

fn has_booted(claim: &NodeClaim, node: &Node) -> bool {
    is_initialized(node) || claim.status.conditions.is_true(ConditionType::Initialized)
}

fn is_removed_during_boot(claim: &NodeClaim, taint: &Taint) -> bool {
    taint.is_transient()
        || taint.key == keys::UNREGISTERED_TAINT
        || claim
            .template
            .startup_taints
            .iter()
            .any(|startup| startup.is_same_as(taint))
}

/// Replaces deprecated label keys by their current ones. Where a label has both keys, the current
/// key's value wins.
fn canonical(labels: &Labels) -> impl Iterator<Item = (String, String)> {
    let kept = labels.iter().filter(|(key, _)| {
        keys::canonical(key) == *key || !labels.contains_key(keys::canonical(key))
    });
    kept.map(|(key, value)| (keys::canonical(key).to_owned(), value.clone()))
}
