//! The index of Nodes, NodeClaims and EC2 instances, which joins them by the instance's id.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use joiner_model::annotations::LANDING;
use joiner_model::cloud::{Instance, instance_id};
use joiner_model::{ConditionType, Node, NodeClaim, StateNode, keys};
use rustc_hash::FxHashMap;

/// Names a state node. It goes by its NodeClaim if it has one, since the NodeClaim comes first and
/// leaves last.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum StateNodeId {
    Claim(String),
    Node(String),
}

/// Whether a node is on its way out, which decides whether its pods need room elsewhere.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Departure {
    #[default]
    Staying,
    /// The node has the disruption taint. Whoever set it plans for the node's pods, and may yet
    /// remove it.
    Tainted,
    /// The node's pods need room elsewhere. With a deadline, that includes pods that ask not to be
    /// disrupted.
    Draining { has_deadline: bool },
}

/// A state node as it was last built. It is cleared whenever something that it was built from
/// changes.
#[derive(Debug, Default)]
pub(super) struct BuiltStateNode {
    /// This version has the pods that are bound to the node.
    pub actual: OnceLock<Arc<StateNode>>,
    /// This version also has the pods that are nominated for the node.
    pub planned: OnceLock<Arc<StateNode>>,
}

/// A Node, and what the engine remembers about it for as long as it keeps its uid.
#[derive(Debug)]
pub(super) struct NodeEntry {
    pub node: Arc<Node>,
    pub built: BuiltStateNode,
    /// The node's pods were last reviewed under this value.
    pub departure: Departure,
    /// The drainer is draining the node, which need not have been deleted.
    pub draining: bool,
    /// The node's real capacity has been offered as a correction for its instance type.
    pub capacity_learned: bool,
}

/// A NodeClaim, with its state node for as long as it has no Node.
#[derive(Debug)]
pub(super) struct ClaimEntry {
    pub claim: Arc<NodeClaim>,
    pub built: BuiltStateNode,
}

/// Nodes and NodeClaims by name, and by the id of their instance.
#[derive(Debug, Default)]
pub(super) struct NodeIndex {
    nodes: BTreeMap<String, NodeEntry>,
    claims: BTreeMap<String, ClaimEntry>,
    node_by_instance: FxHashMap<String, Arc<Node>>,
    claim_by_instance: FxHashMap<String, Arc<NodeClaim>>,
    instances: FxHashMap<String, Instance>,
}

pub fn is_ready(node: &Node) -> bool {
    node.conditions.is_true(ConditionType::Ready)
}

pub fn is_initialized(node: &Node) -> bool {
    node.labels
        .get(keys::INITIALIZED)
        .is_some_and(|value| value == "true")
}

/// Returns whether the node has the `karpenter.sh/disrupted` taint.
pub(crate) fn is_tainted(node: &Node) -> bool {
    node.taints
        .iter()
        .any(|taint| taint.key == keys::DISRUPTED_TAINT)
}

/// Returns whether the node belongs to another provider's NodePool, such as one of EKS Auto Mode.
/// Such a node has the same finalizer and taint as Joiner's own.
pub(crate) fn is_foreign(node: &Node) -> bool {
    node.labels.contains_key(keys::NODE_POOL) && !node.labels.contains_key(keys::NODE_CLASS)
}

/// Returns whether the node is landing, which means that Joiner keeps other pods off it until its
/// nominated pods are bound.
pub fn is_landing(node: &Node) -> bool {
    has_landing_cordon(node) || (node.taints.iter()).any(|taint| taint.key == keys::LANDING_TAINT)
}

/// Returns whether the node is cordoned only because it is landing.
pub(crate) fn has_landing_cordon(node: &Node) -> bool {
    node.cordoned && LANDING.is_present(&node.annotations)
}

/// Returns whether a person, another controller or an interruption has cordoned the node.
pub(crate) fn has_lasting_cordon(node: &Node) -> bool {
    node.cordoned && !has_landing_cordon(node)
}

/// Returns the key that joins a NodeClaim to its Node. A provider id of an unknown form is used
/// whole.
fn instance_key(provider_id: Option<&String>) -> Option<&str> {
    provider_id.map(|id| instance_id(id).unwrap_or(id))
}

impl NodeIndex {
    pub fn node_entry(&self, name: &str) -> Option<&NodeEntry> {
        self.nodes.get(name)
    }

    pub fn node_entry_mut(&mut self, name: &str) -> Option<&mut NodeEntry> {
        self.nodes.get_mut(name)
    }

    pub fn node_entries(&self) -> impl Iterator<Item = &NodeEntry> {
        self.nodes.values()
    }

    pub fn claim_entry(&self, name: &str) -> Option<&ClaimEntry> {
        self.claims.get(name)
    }

    pub fn claim_entries(&self) -> impl Iterator<Item = &ClaimEntry> {
        self.claims.values()
    }

    pub fn node_by_instance(&self, id: &str) -> Option<&Arc<Node>> {
        self.node_by_instance.get(id)
    }

    pub fn claim_by_instance(&self, id: &str) -> Option<&Arc<NodeClaim>> {
        self.claim_by_instance.get(id)
    }

    pub fn node_of(&self, claim: &NodeClaim) -> Option<&Arc<Node>> {
        self.node_by_instance(instance_key(claim.status.provider_id.as_ref())?)
    }

    pub fn claim_of(&self, node: &Node) -> Option<&Arc<NodeClaim>> {
        self.claim_by_instance(instance_key(node.provider_id.as_ref())?)
    }

    pub fn instance_of(&self, claim: &NodeClaim) -> Option<&Instance> {
        self.instances
            .get(instance_key(claim.status.provider_id.as_ref())?)
    }

    /// Returns the names of a state node's NodeClaim and Node. The name in `id` is returned even if
    /// its object is gone.
    pub fn names_of(&self, id: &StateNodeId) -> (Option<String>, Option<String>) {
        match id {
            StateNodeId::Claim(name) => {
                let node = self
                    .claims
                    .get(name)
                    .and_then(|entry| self.node_of(&entry.claim));
                (Some(name.clone()), node.map(|node| node.name.clone()))
            }
            StateNodeId::Node(name) => {
                let claim = self
                    .nodes
                    .get(name)
                    .and_then(|entry| self.claim_of(&entry.node));
                (claim.map(|claim| claim.name.clone()), Some(name.clone()))
            }
        }
    }

    /// Stores the node and returns true if only its resource version differs, as after a kubelet's
    /// heartbeat.
    pub fn absorb_heartbeat(&mut self, node: &Arc<Node>) -> bool {
        let Some(entry) = self.nodes.get_mut(&node.name) else {
            return false;
        };
        let is_heartbeat = *entry.node
            == Node {
                resource_version: entry.node.resource_version.clone(),
                ..Node::clone(node)
            };
        if is_heartbeat {
            let old = std::mem::replace(&mut entry.node, node.clone());
            let id = instance_key(node.provider_id.as_ref());
            let linked = id.and_then(|id| self.node_by_instance.get_mut(id));
            if let Some(linked) = linked.filter(|linked| Arc::ptr_eq(linked, &old)) {
                *linked = node.clone();
            }
        }
        is_heartbeat
    }

    /// Stores or removes a Node, and returns its previous version.
    pub fn set_node(&mut self, name: &str, node: Option<Arc<Node>>) -> Option<Arc<Node>> {
        let old = self.nodes.remove(name);
        relink(
            &mut self.node_by_instance,
            old.as_ref().map(|entry| &entry.node),
            node.as_ref(),
            |node| node.provider_id.as_ref(),
        );
        if let Some(node) = node {
            let same = old.as_ref().filter(|entry| entry.node.uid == node.uid);
            let pod_enis = |node: &Node| node.capacity.get(keys::POD_ENI);
            let capacity_learned = same.is_some_and(|entry| {
                entry.capacity_learned && pod_enis(&entry.node) == pod_enis(&node)
            });
            let entry = NodeEntry {
                node,
                built: BuiltStateNode::default(),
                departure: same.map_or(Departure::Staying, |entry| entry.departure),
                draining: same.is_some_and(|entry| entry.draining),
                capacity_learned,
            };
            self.nodes.insert(name.to_owned(), entry);
        }
        old.map(|entry| entry.node)
    }

    /// Stores or removes a NodeClaim, and returns its previous version.
    pub fn set_claim(
        &mut self,
        name: &str,
        claim: Option<Arc<NodeClaim>>,
    ) -> Option<Arc<NodeClaim>> {
        let old = self.claims.remove(name).map(|entry| entry.claim);
        let old_id = old
            .as_ref()
            .and_then(|claim| instance_key(claim.status.provider_id.as_ref()));
        relink(
            &mut self.claim_by_instance,
            old.as_ref(),
            claim.as_ref(),
            |claim| claim.status.provider_id.as_ref(),
        );
        if let Some(claim) = claim {
            self.claims.insert(
                name.to_owned(),
                ClaimEntry {
                    claim,
                    built: BuiltStateNode::default(),
                },
            );
        } else if let Some(id) = old_id {
            self.instances.remove(id);
        }
        old
    }

    /// Stores an instance that has a NodeClaim. Returns the NodeClaim's name if anything has
    /// changed.
    pub fn set_instance(&mut self, instance: Instance) -> Option<String> {
        let claim = self.claim_by_instance.get(&instance.id)?;
        if self.instances.get(&instance.id) == Some(&instance) {
            return None;
        }
        self.instances.insert(instance.id.clone(), instance);
        Some(claim.name.clone())
    }

    /// Forgets the state nodes that were built for this NodeClaim and this Node.
    pub fn invalidate(&mut self, claim: Option<&str>, node: Option<&str>) {
        if let Some(entry) = claim.and_then(|name| self.claims.get_mut(name)) {
            entry.built = BuiltStateNode::default();
        }
        if let Some(entry) = node.and_then(|name| self.nodes.get_mut(name)) {
            entry.built = BuiltStateNode::default();
        }
    }

    pub fn invalidate_all(&mut self) {
        let of_nodes = self.nodes.values_mut().map(|entry| &mut entry.built);
        for built in of_nodes.chain(self.claims.values_mut().map(|entry| &mut entry.built)) {
            *built = BuiltStateNode::default();
        }
    }
}

/// Links an object's new version to its instance, in place of the old one. If another object has
/// taken over the old version's instance, it keeps it.
fn relink<T>(
    by_instance: &mut FxHashMap<String, Arc<T>>,
    old: Option<&Arc<T>>,
    new: Option<&Arc<T>>,
    provider_id: fn(&T) -> Option<&String>,
) {
    if let Some(old) = old
        && let Some(id) = instance_key(provider_id(old))
        && by_instance
            .get(id)
            .is_some_and(|linked| Arc::ptr_eq(linked, old))
    {
        by_instance.remove(id);
    }
    if let Some(new) = new
        && let Some(id) = instance_key(provider_id(new))
    {
        by_instance.insert(id.to_owned(), new.clone());
    }
}
