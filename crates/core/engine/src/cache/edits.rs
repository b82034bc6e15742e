//! Changes to objects. An edit becomes an API call only when its turn comes, and is applied to the
//! object as it is then, so a retry after a conflict keeps what others have written.

use std::sync::Arc;

use joiner_model::annotations::{self, LANDING};
use joiner_model::{
    ApiCall, Effect, MetaPatch, Node, NodeClaim, NodePatch, Object, ObjectKey, Patch, Taint,
    Timestamp, keys,
};

use super::index::{has_landing_cordon, has_lasting_cordon};

/// Karpenter also uses this value of the label that excludes a node from load balancers.
const OWN_EXCLUSION: &str = "karpenter";

/// A change to a Node that keeps what others have done to it meanwhile.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct NodeEdit {
    pub meta: MetaPatch,
    pub add_taints: Vec<Taint>,
    /// The taints with these keys are removed.
    pub remove_taints: Vec<&'static str>,
    pub cordon: Option<Cordon>,
    pub landing: Option<Landing>,
    /// This says whether load balancers may use the node. An exclusion that someone else has set
    /// stays as it is.
    pub load_balanced: Option<bool>,
    /// This is the name and the uid of the NodeClaim that is to own the node.
    pub owner: Option<(String, String)>,
}

/// A change to a Node's `spec.unschedulable`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Cordon {
    /// The node is cordoned for good. If it is landing, the landing ends and the cordon stays.
    Set,
    Lift,
}

/// How other pods are kept off a new node. A cordon that is not the landing's always stays, and
/// ends the landing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Landing {
    Tainted,
    /// The node is cordoned, and an annotation says that the cordon is the landing's.
    Cordoned,
    Over,
}

impl NodeEdit {
    /// Keeps new pods and load balancers off a node.
    pub fn taint_for_drain() -> Self {
        Self {
            load_balanced: Some(false),
            add_taints: vec![disrupted_taint()],
            ..Self::default()
        }
    }

    pub fn untaint() -> Self {
        Self {
            load_balanced: Some(true),
            remove_taints: vec![keys::DISRUPTED_TAINT],
            ..Self::default()
        }
    }

    fn patch_for(&self, node: &Node) -> NodePatch {
        let mut taints = node.taints.clone();
        taints.retain(|taint| !self.remove_taints.contains(&taint.key.as_str()));
        for taint in &self.add_taints {
            if !taints.iter().any(|present| present.is_same_as(taint)) {
                taints.push(taint.clone());
            }
        }
        let landing = match (self.cordon, self.landing) {
            (Some(_), _) => Some(Landing::Over),
            (None, Some(_)) if has_lasting_cordon(node) => Some(Landing::Over),
            (None, landing) => landing,
        };
        let cordoned = match (self.cordon, landing) {
            (Some(cordon), _) => Some(cordon == Cordon::Set),
            (None, Some(Landing::Cordoned)) => Some(true),
            (None, Some(_)) if has_landing_cordon(node) => Some(false),
            _ => None,
        };
        let is_landing_taint = |taint: &Taint| taint.key == keys::LANDING_TAINT;
        match landing {
            Some(Landing::Tainted) if !taints.iter().any(is_landing_taint) => {
                taints.push(Taint::new(keys::LANDING_TAINT, Effect::NoSchedule))
            }
            Some(Landing::Cordoned | Landing::Over) => taints.retain(|it| !is_landing_taint(it)),
            _ => {}
        }
        let meta = self.meta.clone();
        let key = keys::EXCLUDE_FROM_LOAD_BALANCERS;
        let mut meta = match (self.load_balanced, node.labels.get(key).map(String::as_str)) {
            (Some(false), None) => meta.label(key, Some(OWN_EXCLUSION)),
            (Some(true), Some(OWN_EXCLUSION)) => meta.label(key, None),
            _ => meta,
        };
        if landing == Some(Landing::Cordoned) {
            meta = meta.annotate(LANDING.key, Some(&annotations::encode("")));
        } else if landing.is_some() && LANDING.is_present(&node.annotations) {
            meta = meta.annotate(LANDING.key, None);
        }
        let taints = if taints == node.taints {
            None
        } else {
            Some(taints)
        };
        NodePatch {
            meta,
            taints,
            cordoned,
            owner: self.owner.clone(),
        }
    }

    /// A patch replaces the whole list of taints, and a cordon depends on who set it, so these
    /// edits must not be applied to a newer Node.
    fn needs_version(&self) -> bool {
        self.cordon.is_some()
            || self.landing.is_some()
            || !self.add_taints.is_empty()
            || !self.remove_taints.is_empty()
    }
}

/// One write in an object's queue.
#[derive(Debug)]
pub(super) enum Edit {
    Create(Arc<NodeClaim>),
    Patch(Patch),
    Node(NodeEdit),
    Delete(Timestamp),
}

impl Edit {
    /// Changes an object as the API server will.
    pub(super) fn apply(&self, object: &mut Object) {
        match (self, &mut *object) {
            (Self::Patch(patch), _) => patch.apply(object),
            (Self::Node(edit), Object::Node(node)) => {
                Patch::Node(edit.patch_for(node)).apply(object)
            }
            (Self::Delete(at), Object::Node(node)) => {
                Arc::make_mut(node).deleted.get_or_insert(*at);
            }
            (Self::Delete(at), Object::NodeClaim(claim)) => {
                Arc::make_mut(claim).deleted.get_or_insert(*at);
            }
            _ => {}
        }
    }

    /// Returns the call that applies this edit to the object as it is stored.
    pub(super) fn call(&self, key: &ObjectKey, stored: &Object) -> ApiCall {
        let version = version_of(stored)
            .filter(|version| !version.is_empty())
            .map(str::to_owned);
        let (patch, resource_version) = match (self, stored) {
            (Self::Create(claim), _) => return ApiCall::CreateClaim(claim.clone()),
            (Self::Patch(Patch::Meta(meta)), _) => {
                let other_finalizers = match stored {
                    Object::NodeClaim(claim) => claim.other_finalizers.clone(),
                    Object::NodeClass(class) => class.other_finalizers.clone(),
                    _ => Vec::new(),
                };
                (
                    Patch::Meta(MetaPatch {
                        other_finalizers,
                        ..meta.clone()
                    }),
                    version,
                )
            }
            (Self::Patch(status), _) => (status.clone(), None),
            (Self::Node(edit), Object::Node(node)) => (
                Patch::Node(edit.patch_for(node)),
                if edit.needs_version() { version } else { None },
            ),
            (Self::Node(_), _) => (Patch::Meta(MetaPatch::default()), None),
            (Self::Delete(_), _) => {
                return ApiCall::Delete {
                    key: key.clone(),
                    uid: uid_of(stored).to_owned(),
                    grace: None,
                };
            }
        };
        ApiCall::Patch {
            key: key.clone(),
            patch,
            resource_version,
        }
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
