//! Changes to objects. Each becomes a call only when its turn comes, from the object as it is then.

use std::sync::Arc;

use joiner_model::{
    ApiCall, Effect, MetaPatch, Node, NodeClaim, NodePatch, Object, ObjectKey, Patch, Taint, Timestamp, keys,
};

use super::index::is_landing;
use crate::names::{FORMAT, LANDING};

/// The value by which Karpenter, too, marks its exclusion of a node from load balancers.
const OWN_EXCLUSION: &str = "karpenter";

/// A change that keeps what others have done to the node meanwhile.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct NodeEdit {
    pub meta: MetaPatch,
    pub add_taints: Vec<Taint>,
    /// By key.
    pub remove_taints: Vec<&'static str>,
    pub cordon: Option<Cordon>,
    /// Whether load balancers may use it. An exclusion that someone else set stays as it is.
    pub balanced: Option<bool>,
    pub owner: Option<(String, String)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Cordon {
    /// For good: it ends a landing, and outlasts it.
    Set,
    Lift,
    /// Unless someone else has cordoned the node.
    StartLanding,
    /// Lifts the cordon only if it is still the landing's.
    EndLanding,
}

impl NodeEdit {
    /// Keeps new pods and load balancers off a node.
    pub fn taint_for_drain() -> Self {
        Self { balanced: Some(false), add_taints: vec![disrupted_taint()], ..Self::default() }
    }

    pub fn untaint() -> Self {
        Self { balanced: Some(true), remove_taints: vec![keys::DISRUPTED_TAINT], ..Self::default() }
    }

    fn patch_for(&self, node: &Node) -> NodePatch {
        let mut taints = node.taints.clone();
        taints.retain(|taint| !self.remove_taints.contains(&taint.key.as_str()));
        for taint in &self.add_taints {
            if !taints.iter().any(|present| present.is_same_as(taint)) {
                taints.push(taint.clone());
            }
        }
        let (cordoned, landing) = match self.cordon {
            Some(Cordon::Set) => (Some(true), None),
            Some(Cordon::Lift) => (Some(false), None),
            Some(Cordon::StartLanding) if !node.cordoned || is_landing(node) => (Some(true), Some(FORMAT)),
            Some(Cordon::EndLanding) if is_landing(node) => (Some(false), None),
            _ => (None, None),
        };
        let meta = self.meta.clone();
        let key = keys::EXCLUDE_FROM_LOAD_BALANCERS;
        let mut meta = match (self.balanced, node.labels.get(key).map(String::as_str)) {
            (Some(false), None) => meta.label(key, Some(OWN_EXCLUSION)),
            (Some(true), Some(OWN_EXCLUSION)) => meta.label(key, None),
            _ => meta,
        };
        if self.cordon.is_some() && (landing.is_some() || node.annotations.contains_key(LANDING)) {
            meta = meta.annotate(LANDING, landing);
        }
        NodePatch { meta, taints: (taints != node.taints).then_some(taints), cordoned, owner: self.owner.clone() }
    }

    fn needs_version(&self) -> bool {
        self.cordon.is_some() || !self.add_taints.is_empty() || !self.remove_taints.is_empty()
    }
}

#[derive(Debug)]
pub(super) enum Edit {
    Create(Arc<NodeClaim>),
    Patch(Patch),
    Node(NodeEdit),
    Delete(Timestamp),
}

impl Edit {
    pub(super) fn apply(&self, object: &mut Object) {
        match (self, &mut *object) {
            (Self::Patch(patch), _) => patch.apply(object),
            (Self::Node(edit), Object::Node(node)) => Patch::Node(edit.patch_for(node)).apply(object),
            (Self::Delete(at), Object::Node(node)) => drop(Arc::make_mut(node).deleted.get_or_insert(*at)),
            (Self::Delete(at), Object::NodeClaim(claim)) => drop(Arc::make_mut(claim).deleted.get_or_insert(*at)),
            _ => {}
        }
    }

    pub(super) fn call(&self, key: &ObjectKey, stored: &Object) -> ApiCall {
        let version = version_of(stored).filter(|version| !version.is_empty()).map(str::to_owned);
        let (patch, resource_version) = match (self, stored) {
            (Self::Create(claim), _) => return ApiCall::CreateClaim(claim.clone()),
            (Self::Patch(Patch::Meta(meta)), _) => {
                let other_finalizers = match stored {
                    Object::NodeClaim(claim) => claim.other_finalizers.clone(),
                    Object::NodeClass(class) => class.other_finalizers.clone(),
                    _ => Vec::new(),
                };
                (Patch::Meta(MetaPatch { other_finalizers, ..meta.clone() }), version)
            }
            (Self::Patch(status), _) => (status.clone(), None),
            (Self::Node(edit), Object::Node(node)) => {
                (Patch::Node(edit.patch_for(node)), version.filter(|_| edit.needs_version()))
            }
            (Self::Node(_), _) => (Patch::Meta(MetaPatch::default()), None),
            (Self::Delete(_), _) => {
                return ApiCall::Delete { key: key.clone(), uid: uid_of(stored).to_owned(), grace: None };
            }
        };
        ApiCall::Patch { key: key.clone(), patch, resource_version }
    }

    pub(super) fn is_status(&self) -> bool {
        matches!(self, Self::Patch(patch) if !matches!(patch, Patch::Meta(_) | Patch::Node(_)))
    }
}

pub(super) fn version_of(object: &Object) -> Option<&str> {
    match object {
        Object::Node(node) => Some(&node.resource_version),
        Object::NodeClaim(claim) => Some(&claim.resource_version),
        Object::NodeClass(class) => Some(&class.resource_version),
        _ => None,
    }
}

/// The API server's versions of one kind of object are numbers that grow.
pub(super) fn revision_of(object: &Object) -> Option<u64> {
    version_of(object)?.parse().ok()
}

pub(super) fn uid_of(object: &Object) -> &str {
    match object {
        Object::Pod(pod) => &pod.uid,
        Object::Node(node) => &node.uid,
        Object::NodeClaim(claim) => &claim.uid,
        Object::NodePool(pool) => &pool.uid,
        Object::NodeClass(class) => &class.uid,
        _ => "",
    }
}

pub(crate) fn disrupted_taint() -> Taint {
    Taint::new(keys::DISRUPTED_TAINT, Effect::NoSchedule)
}
