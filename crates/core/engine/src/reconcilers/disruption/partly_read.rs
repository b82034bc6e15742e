//! A node is neither consolidated, replaced nor expired while something about it could be read only
//! in part. The field that was left out may be what protects its pods, or says where they can run.

use std::collections::BTreeMap;

use joiner_model::{Kind, NodeClaim, Object, ObjectKey};

use super::evaluator::Evaluator;
use crate::cache::Index;

/// Returns one partly read PodDisruptionBudget for each namespace that has any. Its selector cannot
/// be trusted, so it counts for every pod there.
pub(super) fn budgets_by_namespace(index: &Index) -> BTreeMap<String, ObjectKey> {
    let is_partly_read =
        |object: &&Object| matches!(object, Object::PodDisruptionBudget(pdb) if pdb.partly_read);
    (index
        .objects(Kind::PodDisruptionBudget)
        .filter(is_partly_read))
    .map(Object::key)
    .map(|key| (key.namespace.clone(), key))
    .collect()
}

impl Evaluator<'_> {
    /// Returns the NodeClaim, its Node, one of its pods or their budget, if that is partly read.
    pub(super) fn partly_read(&self, claim: &NodeClaim) -> Option<ObjectKey> {
        if claim.partly_read {
            return Some(ObjectKey::claim(&claim.name));
        }
        let node = self.index.node_of(claim)?;
        if node.partly_read {
            return Some(ObjectKey::node(&node.name));
        }
        let mut pods = self.index.pods_on(&node.name);
        pods.find_map(|pod| match pod.partly_read {
            true if !pod.is_finished() => Some(ObjectKey::pod(pod)),
            false if pod.is_movable() => self.partly_read_pdbs.get(&pod.namespace).cloned(),
            _ => None,
        })
    }
}
