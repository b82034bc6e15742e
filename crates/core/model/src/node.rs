//! Nodes and their VolumeAttachments, cut down to what decisions need.

use jiff::Timestamp;

use crate::{Conditions, Labels, Resources, Taint};

/// A Kubernetes Node, whether or not it has a NodeClaim.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Node {
    pub name: String,
    pub uid: String,
    pub resource_version: String,
    pub labels: Labels,
    pub annotations: Labels,
    pub created: Timestamp,
    pub deleted: Option<Timestamp>,
    /// Whether it carries the termination finalizer.
    pub finalizer: bool,
    pub provider_id: Option<String>,
    pub cordoned: bool,
    pub taints: Vec<Taint>,
    pub capacity: Resources,
    pub allocatable: Resources,
    pub conditions: Conditions,
    /// Whether a field could not be read, and was left out.
    pub partly_read: bool,
}

/// A volume that is attached to a node. Termination waits for it to go.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct VolumeAttachment {
    pub name: String,
    pub node_name: String,
    pub volume_name: Option<String>,
}
