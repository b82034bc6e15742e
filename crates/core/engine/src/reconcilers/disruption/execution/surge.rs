//! Moving a Deployment's only replica without downtime, by restarting the Deployment in place of
//! evicting the pod. A NodePool must opt in to this.

use std::collections::BTreeSet;
use std::sync::Arc;

use joiner_model::{ApiCall, ObjectKey, Pod, SignedDuration};

use super::super::workloads::{key_of, surging_workload};
use super::{CommandProgress, CommandStage, Execution};
use crate::cache::Index;
use crate::context::Context;
use crate::time::seconds;

/// The replacement of a Deployment's only pod may take this long to become Ready.
const SURGE_LIMIT: SignedDuration = seconds(10 * 60);

impl Execution {
    /// Returns the candidates' pods that are their Deployments' only replicas, each with its
    /// Deployment.
    pub(super) fn surging(&self, index: &Index) -> Vec<(Arc<Pod>, ObjectKey)> {
        let on_targets = self.remaining(index).flat_map(|(candidate, claim)| {
            index.pods_on(&candidate.node).map(move |pod| (claim, pod))
        });
        on_targets
            .filter_map(|(claim, pod)| {
                Some((pod.clone(), key_of(surging_workload(index, claim, pod)?)))
            })
            .collect()
    }

    /// Restarts the Deployments that have their only replica on a candidate. The rolling update
    /// starts a new pod and stops the old one once the new one is Ready, so the workload is never
    /// down.
    pub(super) fn surge(&mut self, cx: &mut Context) -> CommandProgress {
        let (pods, workloads): (Vec<_>, BTreeSet<_>) = self.surging(&cx.cache).into_iter().unzip();
        if pods.is_empty() {
            return self.commit(cx);
        }
        for workload in workloads {
            cx.outbox.call_api(ApiCall::Restart {
                workload,
                at: cx.now,
            });
        }
        self.stage = CommandStage::Surging(pods);
        self.limit = cx.after(SURGE_LIMIT);
        CommandProgress::Wait
    }
}
