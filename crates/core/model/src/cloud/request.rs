//! Cloud calls, each with the type of its own reply.
//!
//! [`CloudCall`] and [`CloudReply`] are what travels between the engine and a cloud, so any reply
//! can follow any call. Callers therefore build a [`Request`] with one of the functions here, and
//! get back a `Result` of that call's own type. This is the only place that matches a reply to a
//! call, and a reply of the wrong kind becomes an error.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{
    CloudCall, CloudError, CloudReply, ErrorKind, Instance, InstanceState, Launch, LaunchResult,
    ResolvedClass,
};
use crate::interruption::{
    Call, Hook, HookState, InstanceFacts, Message, Notice, Notification, Reply,
};
use crate::join::CloudEvidence;
use crate::preflight::{CheckResult, PreflightSubject};
use crate::{Catalog, Labels, NodeClass, NodePool};

/// A call to the cloud that is answered with a `T` or an error.
#[must_use]
pub struct Request<T> {
    pub call: CloudCall,
    pub reader: ReplyReader<T>,
}

/// Turns the reply to one [`Request`] into that request's own type.
pub struct ReplyReader<T>(fn(CloudReply) -> Option<T>);

impl<T> ReplyReader<T> {
    pub fn read(self, reply: CloudReply) -> Result<T, CloudError> {
        if let CloudReply::Failed(error) = reply {
            return Err(error);
        }
        // The call may have taken effect, which is what `Unavailable` tells the caller.
        let message = "the reply is for another kind of call; this is a fault in Joiner";
        self.0(reply).ok_or_else(|| CloudError::new(ErrorKind::Unavailable, "WrongReply", message))
    }
}

/// Builds a [`Request`] from a call and the patterns of the replies that answer it.
macro_rules! request {
    ($call:expr, $($reply:pat => $value:expr),+ $(,)?) => {
        Request {
            call: $call.into(),
            reader: ReplyReader(|reply| match reply {
                $($reply => Some($value),)+
                _ => None,
            }),
        }
    };
}

/// Loads the region's instance types, offerings and prices.
pub fn load_catalog() -> Request<Arc<Catalog>> {
    request!(CloudCall::LoadCatalog, CloudReply::Catalog(catalog) => catalog)
}

/// Looks up an EC2NodeClass's selectors, creates its instance profile and validates it with dry
/// runs of instance types that its NodePools allow.
pub fn resolve_class(class: Arc<NodeClass>, pools: Vec<Arc<NodePool>>) -> Request<ResolvedClass> {
    request!(CloudCall::ResolveClass(class, pools), CloudReply::Class(resolved) => *resolved)
}

/// Deletes the launch templates and instance profiles of an EC2NodeClass that no NodeClaim uses any
/// more.
pub fn release_class(class: Arc<NodeClass>) -> Request<()> {
    request!(CloudCall::ReleaseClass(class), CloudReply::Done => ())
}

/// Runs an EC2NodeClass's preflight checks, which only read. What cannot be read shows as not
/// checked.
pub fn preflight(subject: Arc<PreflightSubject>) -> Request<Vec<CheckResult>> {
    request!(CloudCall::Preflight(subject), CloudReply::Preflight(results) => results)
}

/// Launches at most one instance for each NodeClaim. A cloud reports its failures in the outcome, so
/// after an error instances may exist.
pub fn launch(launch: Arc<Launch>) -> Request<LaunchResult> {
    request!(
        CloudCall::Launch(launch),
        CloudReply::Launch { outcome, waited } => LaunchResult { outcome, waited }
    )
}

/// Finds this cluster's instances that carry a NodeClaim's tag, in any state. A new one may not
/// show for a while.
pub fn find_instance(claim: String) -> Request<Vec<Instance>> {
    request!(CloudCall::FindInstance { claim }, CloudReply::Instances(found) => found)
}

/// Finds this cluster's instances that a shared fleet launched, in any state. New ones may not show
/// for a while, and need not show together.
pub fn find_fleet(token: String) -> Request<Vec<Instance>> {
    request!(CloudCall::FindFleet { token }, CloudReply::Instances(found) => found)
}

/// Describes an instance, whoever owns it. `None` means that it is long gone, or too new to show.
pub fn describe_instance(id: String) -> Request<Option<Instance>> {
    request!(
        CloudCall::DescribeInstance { id },
        CloudReply::Instances(found) => found.into_iter().next()
    )
}

/// Lists the instances of all this cluster's NodePools that are not terminated. A partial listing
/// is an error.
pub fn list_instances() -> Request<Vec<Instance>> {
    request!(CloudCall::ListInstances, CloudReply::Instances(instances) => instances)
}

/// Adds tags to an instance. Karpenter's IAM policy allows only `Name`, the NodeClaim's tag and
/// `eks:eks-cluster-name`.
pub fn tag_instance(id: String, tags: Labels) -> Request<()> {
    request!(CloudCall::TagInstance { id, tags }, CloudReply::Done => ())
}

/// Terminates an instance and returns its new state. An unknown id, which may only be new, is
/// [`ErrorKind::NotFound`].
pub fn terminate_instance(id: String) -> Request<InstanceState> {
    request!(CloudCall::Terminate { id }, CloudReply::Terminating(state) => state)
}

/// Deletes this cluster's launch templates that have been idle for a while.
pub fn delete_unused_launch_templates() -> Request<()> {
    request!(CloudCall::DeleteUnusedTemplates, CloudReply::Done => ())
}

/// Deletes this cluster's instance profiles, except those in `keep` and any that are new.
pub fn delete_unused_instance_profiles(keep: BTreeSet<String>) -> Request<()> {
    request!(CloudCall::DeleteUnusedProfiles { keep }, CloudReply::Done => ())
}

/// Gathers what can be had about an instance's boot. With `remote`, commands may be run on it to
/// read its logs.
pub fn gather_evidence(id: String, remote: bool) -> Request<CloudEvidence> {
    request!(CloudCall::Gather { id, remote }, CloudReply::CloudEvidence(gathered) => *gathered)
}

/// Polls the interruption queue, which answers as soon as it has a message, or with none after 20
/// seconds.
///
/// Several polls may be under way. A message that is not deleted comes again after 20 seconds.
pub fn receive_messages(queue: String) -> Request<Vec<Message>> {
    request!(
        Call::Receive { queue },
        CloudReply::Interruption(Reply::Messages(messages)) => messages
    )
}

/// Deletes up to [`BATCH`](crate::interruption::BATCH) messages, and returns how many went. The
/// others come again.
pub fn delete_messages(queue: String, receipts: Vec<String>) -> Request<usize> {
    request!(
        Call::Delete { queue, receipts },
        CloudReply::Interruption(Reply::Deleted(count)) => count
    )
}

/// Reads the states and tags of instances. Those that EC2 does not know are left out.
pub fn inspect_instances(instance_ids: Vec<String>) -> Request<Vec<InstanceFacts>> {
    request!(
        Call::Inspect { instance_ids },
        CloudReply::Interruption(Reply::Instances(facts)) => facts
    )
}

/// Reads the failed status checks and scheduled events of the whole region.
pub fn instance_statuses() -> Request<Vec<Notice>> {
    request!(Call::Statuses, CloudReply::Interruption(Reply::Notices(notices)) => notices)
}

/// Reads the ids of the zones that a zonal shift moves traffic away from.
pub fn zonal_shifts() -> Request<BTreeSet<String>> {
    request!(Call::ZonalShifts, CloudReply::Interruption(Reply::ShiftedZones(ids)) => ids)
}

/// Finds the termination lifecycle hooks that hold any of these instances.
pub fn waiting_hooks(instance_ids: Vec<String>) -> Request<Vec<Notice>> {
    request!(
        Call::WaitingHooks { instance_ids },
        CloudReply::Interruption(Reply::Notices(notices)) => notices
    )
}

/// Extends the time for which a lifecycle hook holds an instance.
pub fn heartbeat_hook(instance_id: String, hook: Hook) -> Request<HookState> {
    hook_request(Call::Heartbeat { instance_id, hook })
}

/// Completes a lifecycle hook, so that the Auto Scaling group continues.
pub fn complete_hook(instance_id: String, hook: Hook) -> Request<HookState> {
    hook_request(Call::CompleteHook { instance_id, hook })
}

fn hook_request(call: Call) -> Request<HookState> {
    request!(
        call,
        CloudReply::Interruption(Reply::Done) => HookState::Waiting,
        CloudReply::Interruption(Reply::HookGone) => HookState::Gone,
    )
}

/// Posts to the notification webhook, if there is one.
pub fn notify(notification: Notification) -> Request<()> {
    request!(Call::Notify(notification), CloudReply::Interruption(Reply::Done) => ())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reply_to_another_call_is_an_error() {
        let wrong = CloudReply::Instances(Vec::new());
        let tagging = tag_instance("i-1".into(), Labels::new());
        assert_eq!(
            tagging.reader.read(wrong.clone()).unwrap_err().code,
            "WrongReply"
        );
        assert_eq!(
            terminate_instance("i-1".into())
                .reader
                .read(wrong.clone())
                .unwrap_err()
                .code,
            "WrongReply"
        );
        assert_eq!(list_instances().reader.read(wrong), Ok(Vec::new()));
    }

    #[test]
    fn a_failure_keeps_its_error() {
        let error = CloudError::new(ErrorKind::Denied, "AccessDenied", "no");
        assert_eq!(
            zonal_shifts()
                .reader
                .read(CloudReply::Failed(error.clone())),
            Err(error)
        );
    }
}
