//! The one place that decides what a dry run may do.
//!
//! A dry run decides and reports, but changes nothing. Other modules never read the flag: they name
//! the [`SideEffect`] that they are about to have, and [`RunMode::allows`] answers. The outbox and
//! the cache ask for every call, event and write, so a reconciler that never asks is still safe in
//! a dry run.
//!
//! The shell has two writes of its own, and `joiner controller` leaves both out of a dry run: it
//! takes no Lease, and runs no simulated kubelets.

use joiner_model::ApiCall;
use joiner_model::cloud::CloudCall;
use joiner_model::interruption::Call;

use crate::interface::Config;

/// Whether the engine carries out its decisions or only reports them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct RunMode {
    dry_run: bool,
}

/// Something that the engine may be about to do.
#[derive(Debug, Clone, Copy)]
pub(crate) enum SideEffect<'a> {
    ApiCall(&'a ApiCall),
    CloudCall(&'a CloudCall),
    /// Recording a Kubernetes event.
    Event,
    /// Creating, editing or deleting an object, or changing the cache as if that had been done.
    Write,
    /// Reporting a decision that was reported a moment ago. A dry run never acts on a decision, so
    /// it reaches the same one again and again.
    RepeatedDecision,
    /// Starting a disruption command, or cleaning up after one. A dry run reports every command
    /// that it finds.
    Disruption,
    /// Looking for leaked instances and NodeClaims. In a dry run they belong to the controller that
    /// is in charge.
    GarbageCollection,
    /// Acting on a notice from AWS. A dry run only announces the notice.
    Interruption,
}

impl RunMode {
    pub fn of(config: &Config) -> Self {
        Self {
            dry_run: config.dry_run || config.settings.dry_run,
        }
    }

    pub fn allows(self, effect: SideEffect) -> bool {
        !self.dry_run || is_read_only(effect)
    }
}

/// This lists what is safe, so that a new kind of call is withheld from a dry run until it is added
/// here.
fn is_read_only(effect: SideEffect) -> bool {
    matches!(
        effect,
        SideEffect::ApiCall(ApiCall::ListPods { .. })
            | SideEffect::CloudCall(
                CloudCall::LoadCatalog
                    | CloudCall::FindInstance { .. }
                    | CloudCall::FindFleet { .. }
                    | CloudCall::DescribeInstance { .. }
                    | CloudCall::ListInstances
                    | CloudCall::Interruption(
                        Call::Inspect { .. }
                            | Call::Statuses
                            | Call::ZonalShifts
                            | Call::WaitingHooks { .. }
                    )
            )
    )
}
