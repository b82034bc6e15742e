//! The API server's answers to the controller.

use std::sync::Arc;

use joiner_model::join::{Inquiry, Texts};
use joiner_model::{
    ApiCall, ApiError, ApiResult, ClaimStatus, Kind, NodeClaim, Object, ObjectKey, Owner, Patch,
    Pod, SignedDuration,
};

use super::Sim;
use crate::workloads::WorkloadState;

fn uid_and_version(object: &Object) -> (&str, &str) {
    match object {
        Object::Pod(pod) => (&pod.uid, ""),
        Object::Node(node) => (&node.uid, &node.resource_version),
        Object::NodeClaim(claim) => (&claim.uid, &claim.resource_version),
        Object::NodeClass(class) => (&class.uid, &class.resource_version),
        _ => ("", ""),
    }
}

impl Sim {
    pub(super) fn answer(&mut self, call: &ApiCall) -> ApiResult {
        match call {
            ApiCall::CreateClaim(claim) => self.create_claim(claim),
            ApiCall::Patch {
                key,
                patch,
                resource_version,
            } => self.patch(key, patch, resource_version.as_deref()),
            ApiCall::Delete { key, uid, grace } if key.kind == Kind::Pod => {
                let pod = self.find_pod(key, uid)?;
                self.audit_removal(&pod, false);
                self.remove_pod(&pod, *grace)
            }
            ApiCall::Delete { key, uid, .. } => {
                self.find(key, uid)?;
                Ok(self.cluster.delete(self.now, key).into_iter().collect())
            }
            ApiCall::Bind { pod, uid, node } => {
                let pod = self.find_pod(pod, uid)?;
                if pod.node_name.is_some() || pod.deleted.is_some() {
                    return Err(ApiError::Conflict);
                }
                self.audit_binding(&pod, node);
                self.bind(&pod, node);
                Ok(Vec::new())
            }
            ApiCall::Evict { pod, uid } => {
                let pod = self.find_pod(pod, uid)?;
                self.budgets.check_eviction(&self.workloads, &pod)?;
                self.audit_removal(&pod, true);
                self.remove_pod(&pod, None)
            }
            ApiCall::Restart { workload, .. } => {
                self.edit_workload(workload, |set| set.roll(|_| {}))
            }
            ApiCall::ListPods { node } => Ok(self
                .cluster
                .pods_on(node)
                .cloned()
                .map(Object::Pod)
                .collect()),
        }
    }

    /// Serves the ConfigMap of failed joins. The simulator has no Events or
    /// CertificateSigningRequests, so other inquiries get an empty answer.
    pub(super) fn answer_inquiry(&mut self, inquiry: Inquiry) -> Result<Texts, ApiError> {
        let Inquiry::Records(changes) = inquiry else {
            return Ok(Texts::new());
        };
        let records = self.join_records.as_mut().map_err(|error| error.clone())?;
        for (key, text) in changes {
            match text {
                Some(text) => records.insert(key, text),
                None => records.remove(&key),
            };
        }
        let answer = records.clone();
        if self.happens(self.faults.lost_api_replies) {
            Err(ApiError::Failed("the reply was lost".into()))
        } else {
            Ok(answer)
        }
    }

    fn find(&self, key: &ObjectKey, uid: &str) -> Result<&Object, ApiError> {
        let object = self.cluster.get(key).ok_or(ApiError::NotFound)?;
        if uid.is_empty() || uid == uid_and_version(object).0 {
            Ok(object)
        } else {
            Err(ApiError::Conflict)
        }
    }

    fn find_pod(&self, key: &ObjectKey, uid: &str) -> Result<Arc<Pod>, ApiError> {
        crate::cluster::as_pod(self.find(key, uid)?)
            .cloned()
            .ok_or(ApiError::NotFound)
    }

    fn remove_pod(&mut self, pod: &Pod, grace: Option<SignedDuration>) -> ApiResult {
        self.log.evictions += u64::from(pod.is_movable());
        self.delete_pod(&ObjectKey::pod(pod), grace);
        Ok(Vec::new())
    }

    fn create_claim(&mut self, claim: &NodeClaim) -> ApiResult {
        if self.cluster.claim(&claim.name).is_some() {
            return Err(ApiError::Conflict);
        }
        let uid = self.new_uid();
        let status = ClaimStatus::default();
        let stored = NodeClaim {
            uid,
            generation: 1,
            created: self.now,
            deleted: None,
            status,
            ..claim.clone()
        };
        Ok(vec![self.cluster.put(Object::NodeClaim(stored.into()))])
    }

    fn patch(
        &mut self,
        key: &ObjectKey,
        patch: &Patch,
        expected_version: Option<&str>,
    ) -> ApiResult {
        let mut object = self.find(key, "")?.clone();
        if expected_version.is_some_and(|expected| expected != uid_and_version(&object).1) {
            return Err(ApiError::Conflict);
        }
        let terminating_without_finalizer = |object: &Object| match object {
            Object::Node(node) => node.deleted.map(|_| !node.finalizer),
            Object::NodeClaim(claim) => claim.deleted.map(|_| !claim.finalizer),
            _ => None,
        };
        let before = terminating_without_finalizer(&object);
        patch.apply(&mut object);
        self.surprises.admit_patched(&mut object);
        if (before, terminating_without_finalizer(&object)) == (Some(true), Some(false)) {
            return Err(ApiError::Invalid(
                "no new finalizers can be added if the object is being deleted".into(),
            ));
        }
        Ok(self.cluster.put_or_finish(object).into_iter().collect())
    }

    fn edit_workload(
        &mut self,
        key: &ObjectKey,
        edit: impl FnOnce(&mut WorkloadState),
    ) -> ApiResult {
        let owner = Arc::new(Owner {
            kind: key.kind.as_str().into(),
            name: key.name.clone(),
        });
        if self.workloads.edit(&(key.namespace.clone(), owner), edit) {
            Ok(Vec::new())
        } else {
            Err(ApiError::NotFound)
        }
    }

    pub(super) fn new_uid(&mut self) -> String {
        format!("uid-{}", self.cluster.next_version())
    }
}
