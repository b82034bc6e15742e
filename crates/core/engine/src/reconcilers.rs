//! The reconcilers, and the order in which they run. None of them imports another.
//!
//! | Reconciler | Concern |
//! |---|---|
//! | `interruption` | Acts on notices from AWS, such as spot interruptions |
//! | `garbage_collection` | Refreshes the catalogue, and removes leaked instances and NodeClaims |
//! | `launch_guard` | Checks that each launch helps its pods, and backs off those that do not |
//! | `provisioning` | Batches pending pods, has them planned, and creates NodeClaims |
//! | `nodeclass` | Resolves EC2NodeClasses and writes their status |
//! | `join_failure` | Says why a node did not join, and backs off its EC2NodeClass |
//! | `nodeclaim` | Takes a NodeClaim through launch, registration, initialization and termination |
//! | `binding` | Binds pods to the nodes that were launched for them |
//! | `nodepool` | Writes the status of NodePools and NodeOverlays |
//! | `disruption` | Consolidation, drift, expiration and repair |

pub(crate) mod binding;
pub mod disruption;
mod garbage_collection;
mod interruption;
pub mod join_failure;
mod launch_guard;
mod nodeclaim;
mod nodeclass;
mod nodepool;
mod provisioning;

use crate::dry_run::{RunMode, SideEffect};
use crate::interface::Config;
use crate::reconciler::Reconciler;

/// A reconciler in the list.
pub(crate) struct Entry {
    pub reconciler: Box<dyn Reconciler>,
    /// A reconciler that is not enabled is only asked for its gauges.
    pub enabled: bool,
}

/// Returns every reconciler, in the order in which they run. To add one, add it here.
pub(crate) fn all(config: &Config, mode: RunMode) -> Vec<Entry> {
    fn entry(reconciler: impl Reconciler, enabled: bool) -> Entry {
        Entry {
            reconciler: Box::new(reconciler),
            enabled,
        }
    }
    // Some reconcilers have nothing to report, and do nothing but write.
    let may_write = mode.allows(SideEffect::Write);
    vec![
        entry(interruption::Interruptions::default(), true),
        entry(garbage_collection::GarbageCollector::default(), true),
        // Nominations are restored before anything is planned, or their pods would get a second
        // node.
        entry(binding::NominationRestorer::default(), true),
        // A node is compared with its plan before its pods are planned again, bound or evicted.
        entry(launch_guard::LaunchGuard::default(), may_write),
        // Provisioning runs before `nodeclaim`, so that a drain learns of the plan that it has to
        // wait for.
        entry(provisioning::Provisioner::default(), true),
        entry(nodeclass::NodeClassReconciler::new(config), may_write),
        // A deleted NodeClaim is held for its diagnosis before `nodeclaim` can terminate its
        // instance.
        entry(join_failure::JoinFailureReconciler::default(), may_write),
        entry(nodeclaim::NodeClaimLifecycle::default(), may_write),
        entry(binding::PodBinder::default(), may_write),
        entry(nodepool::NodePoolStatus::default(), may_write),
        entry(disruption::Disrupter::default(), true),
    ]
}
