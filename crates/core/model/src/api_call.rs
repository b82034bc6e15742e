//! Calls to the Kubernetes API, as data.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};

use crate::{
    BufferStatus, ClaimStatus, Conditions, Labels, NodeClaim, NodeClassStatus, Object, ObjectKey,
    PoolStatus, Taint,
};

/// A call to the Kubernetes API. A shell answers each with an [`ApiResult`].
#[derive(Debug, Clone, PartialEq)]
pub enum ApiCall {
    /// Creates a NodeClaim with its own name, finalizer and owner, but no status. Returns the
    /// stored NodeClaim.
    CreateClaim(Arc<NodeClaim>),
    /// Returns the object as stored, or nothing if the patch removed its last finalizer and it is
    /// gone.
    Patch {
        key: ObjectKey,
        patch: Patch,
        /// If set, the call fails with [`ApiError::Conflict`] unless the object is still at this
        /// version.
        resource_version: Option<String>,
    },
    /// Deletes a NodeClaim, Node or pod. Returns the object if it still exists, though a shell may
    /// leave a pod out.
    Delete {
        key: ObjectKey,
        /// The call applies only to the object with this uid, unless it is empty.
        uid: String,
        grace: Option<SignedDuration>,
    },
    Bind {
        pod: ObjectKey,
        uid: String,
        node: String,
    },
    /// A PodDisruptionBudget that refuses the eviction gives [`ApiError::TooManyRequests`].
    Evict { pod: ObjectKey, uid: String },
    /// Restarts a workload as `kubectl rollout restart` does.
    Restart { workload: ObjectKey, at: Timestamp },
    /// Returns the pods that are bound to a node, read from the API server and not from a cache.
    ListPods { node: String },
}

/// The objects that an [`ApiCall`] returned, or why it failed.
pub type ApiResult = Result<Vec<Object>, ApiError>;

/// Why an [`ApiCall`] failed, sorted by what the engine can do about it.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum ApiError {
    #[error("not found")]
    NotFound,
    /// The server answered 409: a precondition failed, or the name is taken.
    #[error("conflict")]
    Conflict,
    /// The server answered 403.
    #[error("forbidden: {0}")]
    Forbidden(String),
    /// The server answered 429.
    #[error("{0}")]
    TooManyRequests(String),
    /// The server answered 400 or 422, so the same call will never succeed.
    #[error("invalid: {0}")]
    Invalid(String),
    /// The call failed in another way, and may or may not have taken effect.
    #[error("{0}")]
    Failed(String),
}

/// A change to one object.
#[derive(Debug, Clone, PartialEq)]
pub enum Patch {
    /// Changes the metadata of a NodeClaim, NodePool or EC2NodeClass.
    Meta(MetaPatch),
    Node(NodePatch),
    /// This and the following variants replace the whole status, through its subresource.
    ClaimStatus(Box<ClaimStatus>),
    PoolStatus(PoolStatus),
    ClassStatus(Box<NodeClassStatus>),
    OverlayStatus(Conditions),
    BufferStatus(BufferStatus),
}

/// The values to set in a map of labels or annotations. `None` removes the key.
pub type LabelChanges = BTreeMap<String, Option<String>>;

/// A change to an object's labels, annotations or termination finalizer.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct MetaPatch {
    pub labels: LabelChanges,
    pub annotations: LabelChanges,
    /// Adds or removes the termination finalizer of the object's kind.
    pub finalizer: Option<bool>,
    /// The other finalizers of a custom resource. A change of `finalizer` needs them, because a
    /// merge patch replaces the whole list.
    pub other_finalizers: Vec<String>,
}

/// A change to a Node. It is sent as a strategic merge patch, which keeps other finalizers and
/// owners.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct NodePatch {
    pub meta: MetaPatch,
    /// If set, this replaces all the Node's taints.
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
        self.annotations
            .insert(key.to_owned(), value.map(str::to_owned));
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
    /// Does to a record what the API server does to the object. A patch for another kind changes
    /// nothing.
    pub fn apply(&self, object: &mut Object) {
        match (self, object) {
            (Self::Meta(patch), Object::NodeClaim(claim)) => {
                let claim = Arc::make_mut(claim);
                patch.apply(
                    &mut claim.labels,
                    &mut claim.annotations,
                    &mut claim.finalizer,
                );
            }
            (Self::Meta(patch), Object::NodePool(pool)) => {
                change(&mut Arc::make_mut(pool).annotations, &patch.annotations);
            }
            (Self::Meta(patch), Object::NodeClass(class)) => {
                let class = Arc::make_mut(class);
                patch.apply(
                    &mut Labels::new(),
                    &mut class.annotations,
                    &mut class.finalizer,
                );
            }
            (Self::ClassStatus(status), Object::NodeClass(class)) => {
                Arc::make_mut(class).status.clone_from(status)
            }
            (Self::Node(patch), Object::Node(node)) => {
                let node = Arc::make_mut(node);
                patch
                    .meta
                    .apply(&mut node.labels, &mut node.annotations, &mut node.finalizer);
                node.cordoned = patch.cordoned.unwrap_or(node.cordoned);
                if let Some(taints) = &patch.taints {
                    node.taints.clone_from(taints);
                }
            }
            (Self::ClaimStatus(status), Object::NodeClaim(claim)) => {
                Arc::make_mut(claim).status.clone_from(status)
            }
            (Self::PoolStatus(status), Object::NodePool(pool)) => {
                Arc::make_mut(pool).status.clone_from(status)
            }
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
