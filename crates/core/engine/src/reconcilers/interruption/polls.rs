//! Polls EC2 for what the queue does not carry, such as failed status checks, and for what it may
//! have missed.

use joiner_model::cloud::{instance_id, request};
use joiner_model::interruption::{GroupMode, InstanceFacts, Notice, NoticeKind, Power};
use joiner_model::{SignedDuration, Timestamp};

use super::calls::{Purpose, call, read_instance_states};
use super::node_or_claim::NodeOrClaim;
use crate::cache::{in_shifted_zone, is_ready};
use crate::context::Context;
use crate::time::{later, seconds};

const STATUS_PERIOD: SignedDuration = seconds(60);
/// States and hooks come through the queue, so they are polled seldom: at the start, after an
/// outage, and this often.
const CATCH_UP_PERIOD: SignedDuration = seconds(600);
/// A status check that fails for less than this may be a reboot.
const IMPAIRED_FOR: SignedDuration = seconds(120);

/// When the two kinds of poll are due.
#[derive(Default)]
pub(super) struct Polls {
    next_statuses: Timestamp,
    statuses_in_flight: bool,
    next_catch_up: Timestamp,
}

impl Polls {
    pub fn reconcile(&mut self, cx: &mut Context) {
        if self.next_statuses <= cx.now {
            self.next_statuses = cx.after(STATUS_PERIOD);
            let has_instances =
                cx.cache.claims().next().is_some() || !group_instances(cx).is_empty();
            if has_instances && !self.statuses_in_flight {
                self.statuses_in_flight = true;
                call(
                    cx,
                    Purpose::ReadStatusChecks,
                    request::instance_statuses(),
                    |interruptions, cx, reply| {
                        interruptions.polls.statuses_in_flight = false;
                        interruptions.on_polled_notices(cx, reply.unwrap_or_default());
                    },
                );
            }
        }
        if self.next_catch_up <= cx.now {
            self.next_catch_up = cx.after(CATCH_UP_PERIOD);
            let in_groups = group_instances(cx);
            let claimed = cx
                .cache
                .claims()
                .filter_map(|claim| instance_id(claim.status.provider_id.as_ref()?));
            let instance_ids: Vec<_> = claimed
                .map(str::to_owned)
                .chain(in_groups.iter().cloned())
                .collect();
            if !instance_ids.is_empty() {
                read_instance_states(cx, instance_ids);
            }
            if !in_groups.is_empty() {
                call(
                    cx,
                    Purpose::FindHooks,
                    request::waiting_hooks(in_groups),
                    |interruptions, cx, reply| {
                        interruptions.on_polled_notices(cx, reply.unwrap_or_default());
                    },
                );
            }
        }
    }

    pub fn next_wake(&self) -> Option<Timestamp> {
        Some(self.next_statuses.min(self.next_catch_up))
    }

    /// Polls states and hooks soon. The short delay lets a run of old messages lead to only one
    /// call.
    pub fn catch_up(&mut self, cx: &Context) {
        self.next_catch_up = self.next_catch_up.min(cx.after(seconds(2)));
    }

    /// Asks for the states of instances again within a minute, after that call has failed.
    pub fn retry_catch_up(&mut self, cx: &Context) {
        self.next_catch_up = self.next_catch_up.min(cx.after(STATUS_PERIOD));
    }
}

/// Returns the instances of the Nodes that have no NodeClaim and whose interruptions Joiner
/// handles.
fn group_instances(cx: &Context) -> Vec<String> {
    let nodes = cx
        .cache
        .nodes()
        .filter(|node| cx.cache.claim_of(node).is_none());
    let handled =
        nodes.filter(|node| NodeOrClaim::Node((*node).clone()).mode(&cx.cache) != GroupMode::Off);
    handled
        .filter_map(|node| instance_id(node.provider_id.as_ref()?))
        .map(str::to_owned)
        .collect()
}

/// Returns the notice that the queue would have carried for an instance in this state.
pub(super) fn notice_of(facts: InstanceFacts, time: Timestamp) -> Option<Notice> {
    let kind = match facts.power {
        Power::On => return None,
        // The spot interruption has happened already, so no time is left, as with hibernation.
        _ if facts.reclaimed => NoticeKind::Spot { hibernate: true },
        Power::Stopped => NoticeKind::Stopped,
        Power::Terminated => NoticeKind::Terminated,
    };
    Some(Notice {
        instance_id: facts.id,
        time,
        kind,
    })
}

/// Returns whether a notice still needs action. Every poll reports the same notice again.
pub(super) fn needs_action(cx: &Context, object: &NodeOrClaim, notice: &Notice) -> bool {
    match notice.kind {
        // Draining a group's Node does not get it replaced, so one that is still Ready is left
        // alone.
        NoticeKind::Impaired { .. } => {
            later(notice.time, IMPAIRED_FOR) <= cx.now
                && !in_shifted_zone(&cx.cache, object.labels())
                && !matches!(object, NodeOrClaim::Node(node) if is_ready(node))
        }
        NoticeKind::MaintenanceClosed => object
            .record()
            .is_some_and(|record| !record.maintenance.is_empty()),
        NoticeKind::Spot { .. } => {
            !matches!(object, NodeOrClaim::Claim(claim) if claim.deleted.is_some())
        }
        _ => true,
    }
}
