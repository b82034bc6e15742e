//! The provisioning job, which makes a verified plan for one batch of pods.

use joiner_model::{Plan, Snapshot};

use super::VerifiedPlan;

/// Pods are planned in two batches that run at the same time, so that an interruption never waits
/// for a large batch of new pods.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum BatchKind {
    /// These pods are unschedulable and have no node.
    Unbound,
    /// These pods are on a node that is being drained, or replace a pod that was.
    Displaced,
}

/// One batch of pods, as the pending pods of a snapshot.
#[derive(Debug)]
pub(crate) struct ProvisioningProblem {
    pub kind: BatchKind,
    /// This was the index's revision when the snapshot was taken.
    pub revision: u64,
    pub snapshot: Snapshot,
}

/// The plan for one batch.
#[derive(Debug)]
pub(crate) struct ProvisioningSolution {
    pub kind: BatchKind,
    pub revision: u64,
    pub verified: VerifiedPlan,
}

impl ProvisioningProblem {
    pub fn run(self, pack: fn(&Snapshot) -> Plan) -> ProvisioningSolution {
        ProvisioningSolution {
            kind: self.kind,
            revision: self.revision,
            verified: VerifiedPlan::packed_by(&self.snapshot, pack),
        }
    }
}
