//! Why a launch did not help, found by comparing its node with what the plan expected.

use joiner_model::{ConditionType, Node, NodeClaim, Pod, Taint, quantity};
use joiner_verify::Rule;

use crate::cache::{Index, has_lasting_cordon, is_ready};

/// Why a launch was futile. Its text is a clause about the launch's node.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub(crate) enum Cause {
    #[error("the node has the taint {0}, which its NodePool does not declare")]
    Taint(Taint),
    #[error("the node's label {key} is {found}, and {planned} was planned")]
    Label {
        key: String,
        planned: String,
        found: String,
    },
    #[error("DaemonSet {0} needs room on the node that was not planned for it")]
    DaemonSet(String),
    #[error("the node has {found} of {resource} for pods, and {planned} was planned")]
    Size {
        resource: String,
        planned: String,
        found: String,
    },
    #[error("a pod does not fit the node, even alone: {0}")]
    Misfit(String),
    #[error("the node is cordoned")]
    Cordoned,
    #[error("the node is not Ready")]
    NotReady,
    #[error("the node did not join the cluster")]
    NotJoined,
    #[error("the node did not initialize: {0}")]
    NotInitialized(String),
    #[error("the move that the node was for was called off")]
    Undone,
    #[error("the node is as planned, but the pods did not come to it")]
    Unexplained,
}

impl Cause {
    /// Returns the reason of the NodeClaim's `PodsAccepted` condition.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::Taint(_) => "UndeclaredTaint",
            Self::Label { .. } => "LabelDiffers",
            Self::DaemonSet(_) => "UnplannedDaemonSet",
            Self::Size { .. } => "NodeTooSmall",
            Self::Misfit(_) => "PodDoesNotFit",
            Self::Cordoned => "NodeCordoned",
            Self::NotReady => "NodeNotReady",
            Self::NotJoined => "NodeNotJoined",
            Self::NotInitialized(_) => "NodeNotInitialized",
            Self::Undone => "DisruptionUndone",
            Self::Unexplained => "Unexplained",
        }
    }

    /// Returns the cause for a NodeClaim that was never initialized.
    pub fn of_failed_boot(claim: &NodeClaim) -> Self {
        let conditions = &claim.status.conditions;
        match conditions.get(ConditionType::Initialized) {
            Some(initialized) if conditions.is_true(ConditionType::Registered) => {
                Self::NotInitialized(initialized.message.clone())
            }
            _ => Self::NotJoined,
        }
    }

    /// Returns why a node takes no pod at all, if that is so.
    pub fn of_closed_node(node: &Node) -> Option<Self> {
        if !is_ready(node) {
            Some(Self::NotReady)
        } else if has_lasting_cordon(node) {
            Some(Self::Cordoned)
        } else {
            None
        }
    }

    /// Returns why a node could not take a pod even if it had no others, if that is so.
    pub fn of_misfit(index: &Index, claim: &NodeClaim, node: &Node, pod: &Pod) -> Option<Self> {
        let snapshot = index.snapshot_of_bare_node(node)?;
        let mut rules = joiner_verify::check_binding(&snapshot, &node.name, pod).into_iter();
        rules.find_map(|fault| {
            let misfit = Self::Misfit(fault.rule.to_string());
            let unplanned_daemon_set = || {
                let mut sets = index.unplanned_daemon_sets(claim, node);
                sets.extend(index.enlarged_daemons(node).map(|(set, _)| set));
                let set = sets.into_iter().max_by_key(|set| &set.spec.requests)?;
                Some(Self::DaemonSet(format!("{}/{}", set.namespace, set.name)))
            };
            let named = match fault.rule {
                Rule::Taint(taint) => Some(Self::Taint(taint)),
                Rule::NodeAffinity(_) | Rule::NoDomain(_) | Rule::VolumeAffinity(_) => {
                    changed_label(claim, node)
                }
                Rule::Resource { resource, .. } => {
                    shortfall(claim, node, resource).or_else(unplanned_daemon_set)
                }
                Rule::HostPort(_) | Rule::AntiAffinity(_) => unplanned_daemon_set(),
                Rule::VolumeLimit { .. } => None,
                // The other rules depend on the rest of the cluster, and say nothing about this node.
                _ => return None,
            };
            Some(named.unwrap_or(misfit))
        })
    }
}

fn changed_label(claim: &NodeClaim, node: &Node) -> Option<Cause> {
    let mut planned = claim.labels.iter();
    let (key, planned) = planned.find(|(key, value)| node.labels.get(*key) != Some(value))?;
    let found = node.labels.get(key);
    Some(Cause::Label {
        key: key.clone(),
        planned: format!("{planned:?}"),
        found: found.map_or("missing".to_owned(), |value| format!("{value:?}")),
    })
}

fn shortfall(claim: &NodeClaim, node: &Node, resource: String) -> Option<Cause> {
    let planned = claim.status.allocatable.get(&resource);
    let found = node.allocatable.get(&resource);
    (found < planned).then(|| Cause::Size {
        planned: quantity::format(&resource, planned),
        found: quantity::format(&resource, found),
        resource,
    })
}
