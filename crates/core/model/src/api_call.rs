//! Calls to the Kubernetes API, as data.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};

use crate::{
    BufferStatus, ClaimStatus, Conditions, Labels, NodeClaim, NodeClassStatus, Object, ObjectKey, PoolStatus, Taint,
};

/// Each is answered with an [`ApiResult`].
#[derive(Debug, Clone, PartialEq)]
pub enum ApiCall {
    /// Under its own name, with its finalizer and owner, without its status. Answered with the stored claim.
    CreateClaim(Arc<NodeClaim>),
    /// Answered with the object as stored, or with none if it went with its last finalizer.
    Patch {
        key: ObjectKey,
        patch: Patch,
        /// If set, the call fails with [`ApiError::Conflict`] unless the object is still at this version.
        resource_version: Option<String>,
    },
    /// Of a NodeClaim, Node or pod. Answered with the object if it lingers; a pod need not be sent.
    Delete {
        key: ObjectKey,
        /// Unless empty, a precondition.
        uid: String,
        grace: Option<SignedDuration>,
    },
    Bind {
        pod: ObjectKey,
        uid: String,
        node: String,
    },
    /// A disruption budget that refuses is [`ApiError::TooManyRequests`].
    Evict {
        pod: ObjectKey,
        uid: String,
    },
    /// As `kubectl rollout restart` does it.
    Restart {
        workload: ObjectKey,
        at: Timestamp,
    },
    /// Reads the pods bound to a node, past every cache. Answered with those pods.
    ListPods {
        node: String,
    },
}

pub type ApiResult = Result<Vec<Object>, ApiError>;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum ApiError {
    #[error("not found")]
    NotFound,
    /// 409: a precondition failed, or the name is taken.
    #[error("conflict")]
    Conflict,
    /// 403.
    #[error("forbidden: {0}")]
    Forbidden(String),
    /// 429.
    #[error("{0}")]
    TooManyRequests(String),
    /// 400 or 422: the same call will never succeed.
    #[error("invalid: {0}")]
    Invalid(String),
    /// Anything else. The call may or may not have taken effect.
    #[error("{0}")]
    Failed(String),
}

#[derive(Debug, Clone, PartialEq)]
pub enum Patch {
    /// Of a NodeClaim, NodePool or EC2NodeClass.
    Meta(MetaPatch),
    Node(NodePatch),
    /// The rest replace the whole status, through its subresource.
    ClaimStatus(Box<ClaimStatus>),
    PoolStatus(PoolStatus),
    ClassStatus(Box<NodeClassStatus>),
    OverlayStatus(Conditions),
    BufferStatus(BufferStatus),
}

/// Values to set; `None` removes the key.
pub type LabelChanges = BTreeMap<String, Option<String>>;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct MetaPatch {
    pub labels: LabelChanges,
    pub annotations: LabelChanges,
    /// Adds or removes the termination finalizer of the object's kind.
    pub finalizer: Option<bool>,
    /// With `finalizer`, on a custom resource: the rest of the list, since a merge patch replaces it whole.
    pub other_finalizers: Vec<String>,
}

/// Meant for a strategic merge patch, which keeps other finalizers and owners.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct NodePatch {
    pub meta: MetaPatch,
    /// The whole list.
    pub taints: Option<Vec<Taint>>,
    pub cordoned: Option<bool>,
    /// The name and uid of a NodeClaim to add as an owner.
    pub owner: Option<(String, String)>,
}

impl MetaPatch {
    pub fn label(mut self, key: &str, value: Option<&str>) -> Self {
        self.labels.insert(key.to_owned(), value.map(str::to_owned));
        self
    }

    pub fn annotate(mut self, key: &str, value: Option<&str>) -> Self {
        self.annotations.insert(key.to_owned(), value.map(str::to_owned));
        self
    }

    fn apply(&self, labels: &mut Labels, annotations: &mut Labels, finalizer: &mut bool) {
        change(labels, &self.labels);
        change(annotations, &self.annotations);
        *finalizer = self.finalizer.unwrap_or(*finalizer);
    }
}

fn change(labels: &mut Labels, changes: &LabelChanges) {
    for (key, value) in changes {
        match value {
            Some(value) => labels.insert(key.clone(), value.clone()),
            None => labels.remove(key),
        };
    }
}

impl Patch {
    /// Does to a record what the API server does to the object. A patch for another kind changes nothing.
    pub fn apply(&self, object: &mut Object) {
        match (self, object) {
            (Self::Meta(patch), Object::NodeClaim(claim)) => {
                let claim = Arc::make_mut(claim);
                patch.apply(&mut claim.labels, &mut claim.annotations, &mut claim.finalizer);
            }
            (Self::Meta(patch), Object::NodePool(pool)) => {
                change(&mut Arc::make_mut(pool).annotations, &patch.annotations);
            }
            (Self::Meta(patch), Object::NodeClass(class)) => {
                let class = Arc::make_mut(class);
                patch.apply(&mut Labels::new(), &mut class.annotations, &mut class.finalizer);
            }
            (Self::ClassStatus(status), Object::NodeClass(class)) => Arc::make_mut(class).status.clone_from(status),
            (Self::Node(patch), Object::Node(node)) => {
                let node = Arc::make_mut(node);
                patch.meta.apply(&mut node.labels, &mut node.annotations, &mut node.finalizer);
                node.cordoned = patch.cordoned.unwrap_or(node.cordoned);
                if let Some(taints) = &patch.taints {
                    node.taints.clone_from(taints);
                }
            }
            (Self::ClaimStatus(status), Object::NodeClaim(claim)) => Arc::make_mut(claim).status.clone_from(status),
            (Self::PoolStatus(status), Object::NodePool(pool)) => Arc::make_mut(pool).status.clone_from(status),
            (Self::OverlayStatus(conditions), Object::NodeOverlay(overlay)) => {
                Arc::make_mut(overlay).conditions.clone_from(conditions);
            }
            (Self::BufferStatus(status), Object::CapacityBuffer(buffer)) => {
                Arc::make_mut(buffer).status.clone_from(status);
            }
            _ => {}
        }
    }
}
