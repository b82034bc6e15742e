//! Makes interruption handling's calls to the cloud, and warns of those that fail.

use joiner_model::cloud::request::{self, Request};
use joiner_model::cloud::{CloudError, ErrorKind};

use super::Interruptions;
use crate::context::Context;

/// What a call is for, which decides how its failure is reported.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Purpose {
    ReceiveMessages,
    DeleteMessages,
    ReadInstanceStates,
    ReadStatusChecks,
    ReadZonalShifts,
    FindHooks,
    AnswerHook,
    Notify,
}

impl Purpose {
    fn description(self) -> &'static str {
        match self {
            Self::ReceiveMessages => "read the interruption queue",
            Self::DeleteMessages => "delete from the interruption queue",
            Self::ReadInstanceStates => "read the states of instances",
            Self::ReadStatusChecks => "read status checks and scheduled events",
            Self::ReadZonalShifts => "read zonal shifts",
            Self::FindHooks => "look for waiting lifecycle hooks",
            Self::AnswerHook => "answer a lifecycle hook",
            Self::Notify => "post to the notification webhook",
        }
    }

    /// Whether an operator may leave the IAM permission out on purpose, so that a denial is
    /// reported only once.
    fn is_optional(self) -> bool {
        matches!(
            self,
            Self::ReadStatusChecks | Self::ReadZonalShifts | Self::FindHooks | Self::AnswerHook
        )
    }
}

/// Makes a call. A failure is logged before `on_reply` gets it.
pub(super) fn call<T: 'static>(
    cx: &mut Context,
    purpose: Purpose,
    request: Request<T>,
    on_reply: impl FnOnce(&mut Interruptions, &mut Context, Result<T, CloudError>)
    + Send
    + Sync
    + 'static,
) {
    cx.call_cloud(
        request,
        move |interruptions: &mut Interruptions, cx, reply| {
            if let Err(error) = &reply {
                let is_tolerated = purpose.is_optional() && error.kind == ErrorKind::Denied;
                if !is_tolerated || interruptions.denied.insert(purpose) {
                    cx.outbox
                        .warn(format!("cannot {}: {error}", purpose.description()));
                }
            }
            on_reply(interruptions, cx, reply);
        },
    );
}

/// Asks EC2 for the states and tags of instances.
pub(super) fn read_instance_states(cx: &mut Context, ids: Vec<String>) {
    call(
        cx,
        Purpose::ReadInstanceStates,
        request::inspect_instances(ids.clone()),
        move |interruptions, cx, reply| {
            interruptions.on_instance_states(cx, &ids, reply);
        },
    );
}
