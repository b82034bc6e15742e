//! The workloads whose bindings the API server has refused.
//!
//! An admission webhook may object to one tenant's pods, and may answer with any message, so a
//! refusal says nothing about other workloads. Whether RBAC allows binding at all is asked when the
//! controller starts.

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_model::{ApiError, ObjectKey, Owner, Pod, SignedDuration, Timestamp};

use crate::context::Context;
use crate::time::seconds;

/// After a refusal, the workload's pods are left to kube-scheduler for this long.
const PAUSE: SignedDuration = seconds(10 * 60);

/// A namespace with a pod's owner or, for a pod without one, its name.
type WorkloadKey = (String, Result<Arc<Owner>, String>);

fn workload_of(pod: &Pod) -> WorkloadKey {
    let owner = pod.owner.clone().ok_or_else(|| pod.name.clone());
    (pod.namespace.clone(), owner)
}

/// The end of each workload's pause.
#[derive(Debug, Default)]
pub(super) struct Refusals(BTreeMap<WorkloadKey, Timestamp>);

impl Refusals {
    pub fn note(&mut self, cx: &mut Context, pod: &Pod, node: &str, error: &ApiError) {
        if self.0.insert(workload_of(pod), cx.after(PAUSE)).is_some() {
            return;
        }
        let message = format!(
            "Cannot bind pod {} to {node}, so its workload is left to kube-scheduler for \
             {PAUSE:#}: {error}",
            pod.id()
        );
        cx.outbox.warn(message.clone());
        cx.outbox
            .warning_event(ObjectKey::pod(pod), "BindingRefused", message);
    }

    pub fn includes(&self, pod: &Pod) -> bool {
        !self.0.is_empty() && self.0.contains_key(&workload_of(pod))
    }

    pub fn expire(&mut self, now: Timestamp) {
        self.0.retain(|_, until| *until > now);
    }
}
