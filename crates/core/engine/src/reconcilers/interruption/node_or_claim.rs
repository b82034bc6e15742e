//! The object on which an instance's interruptions are stored.

use std::sync::Arc;

use joiner_model::interruption::GroupMode;
use joiner_model::{Kind, Labels, Node, NodeClaim, ObjectKey};

use crate::cache::{Index, StateNodeId, is_foreign};
use crate::interruption_record::InterruptionRecord;

/// An instance's NodeClaim, or its Node if it has none.
pub(super) enum NodeOrClaim {
    Claim(Arc<NodeClaim>),
    /// A Node without a NodeClaim usually belongs to an Auto Scaling group.
    Node(Arc<Node>),
}

impl NodeOrClaim {
    pub fn of_instance(index: &Index, id: &str) -> Option<Self> {
        let claim = index.claim_by_instance(id).cloned().map(Self::Claim);
        claim.or_else(|| index.node_by_instance(id).cloned().map(Self::Node))
    }

    /// Returns the object with this key, unless it is a Node that has a NodeClaim.
    pub fn at(index: &Index, key: &ObjectKey) -> Option<Self> {
        match key.kind {
            Kind::NodeClaim => index.claim(&key.name).cloned().map(Self::Claim),
            _ => index
                .node(&key.name)
                .filter(|node| index.claim_of(node).is_none())
                .cloned()
                .map(Self::Node),
        }
    }

    pub fn key(&self) -> ObjectKey {
        match self {
            Self::Claim(claim) => ObjectKey::claim(&claim.name),
            Self::Node(node) => ObjectKey::node(&node.name),
        }
    }

    pub fn id(&self) -> StateNodeId {
        match self {
            Self::Claim(claim) => StateNodeId::Claim(claim.name.clone()),
            Self::Node(node) => StateNodeId::Node(node.name.clone()),
        }
    }

    pub fn provider_id(&self) -> Option<&str> {
        match self {
            Self::Claim(claim) => claim.status.provider_id.as_deref(),
            Self::Node(node) => node.provider_id.as_deref(),
        }
    }

    pub fn labels(&self) -> &Labels {
        match self {
            Self::Claim(claim) => &claim.labels,
            Self::Node(node) => &node.labels,
        }
    }

    pub fn node(&self, index: &Index) -> Option<Arc<Node>> {
        match self {
            Self::Claim(claim) => index.node_of(claim).cloned(),
            Self::Node(node) => Some(node.clone()),
        }
    }

    pub fn record(&self) -> Option<InterruptionRecord> {
        InterruptionRecord::read(match self {
            Self::Claim(claim) => &claim.annotations,
            Self::Node(node) => &node.annotations,
        })
    }

    /// Returns how far interruptions are acted on. Without a queue, the Nodes of groups are assumed
    /// to have a handler of their own.
    pub fn mode(&self, index: &Index) -> GroupMode {
        let settings = &index.settings().interruption;
        match self {
            Self::Claim(_) => GroupMode::Drain,
            Self::Node(node) if settings.queue.is_none() || is_foreign(node) => GroupMode::Off,
            Self::Node(_) => settings.group_nodes,
        }
    }
}
