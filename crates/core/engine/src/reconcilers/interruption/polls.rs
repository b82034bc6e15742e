//! Asking EC2 for what the queue does not carry, or may have missed.

use joiner_model::cloud::{CloudError, instance_id};
use joiner_model::interruption::{Call, GroupMode, InstanceFacts, Notice, NoticeKind, Power, Reply};
use joiner_model::{SignedDuration, Timestamp};

use super::call;
use super::intent::Machine;
use crate::cache::{in_shifted_zone, is_ready};
use crate::context::Context;
use crate::time::{later, seconds};

const STATUS_PERIOD: SignedDuration = seconds(60);
/// States and hooks come through the queue, so they are read seldom: at the start, after an outage, and this often.
const CATCH_UP_PERIOD: SignedDuration = seconds(600);
/// A status check that fails for less than this may be a reboot.
const IMPAIRED_FOR: SignedDuration = seconds(120);

#[derive(Clone, Copy)]
pub(super) enum Poll {
    Statuses,
    States,
    Hooks,
}

#[derive(Default)]
pub(super) struct Polls {
    next_statuses: Timestamp,
    statuses_under_way: bool,
    next_catch_up: Timestamp,
}

impl Polls {
    pub fn reconcile(&mut self, cx: &mut Context) {
        if self.next_statuses <= cx.now {
            self.next_statuses = cx.after(STATUS_PERIOD);
            let has_machines = cx.cache.claims().next().is_some() || !group_instances(cx).is_empty();
            if has_machines && !std::mem::replace(&mut self.statuses_under_way, true) {
                call(cx, Call::Statuses);
            }
        }
        if self.next_catch_up <= cx.now {
            self.next_catch_up = cx.after(CATCH_UP_PERIOD);
            let in_groups = group_instances(cx);
            let claimed = cx.cache.claims().filter_map(|claim| instance_id(claim.status.provider_id.as_ref()?));
            let instance_ids: Vec<_> = claimed.map(str::to_owned).chain(in_groups.iter().cloned()).collect();
            if !instance_ids.is_empty() {
                call(cx, Call::Inspect { instance_ids });
            }
            if !in_groups.is_empty() {
                call(cx, Call::WaitingHooks { instance_ids: in_groups });
            }
        }
    }

    pub fn next_wake(&self) -> Option<Timestamp> {
        Some(self.next_statuses.min(self.next_catch_up))
    }

    /// In a moment, so that a run of old messages leads to one call.
    pub fn catch_up(&mut self, cx: &Context) {
        self.next_catch_up = self.next_catch_up.min(cx.after(seconds(2)));
    }

    pub fn on_reply(&mut self, cx: &Context, poll: Poll, reply: Result<Reply, CloudError>) -> Vec<Notice> {
        match (poll, &reply) {
            (Poll::Statuses, _) => self.statuses_under_way = false,
            (Poll::States, Err(_)) => self.next_catch_up = self.next_catch_up.min(cx.after(STATUS_PERIOD)),
            _ => {}
        }
        match reply {
            Ok(Reply::Notices(notices)) => notices,
            Ok(Reply::Instances(instances)) => {
                instances.into_iter().filter_map(|facts| notice_of(facts, cx.now)).collect()
            }
            _ => Vec::new(),
        }
    }
}

fn group_instances(cx: &Context) -> Vec<String> {
    let nodes = cx.cache.nodes().filter(|node| cx.cache.claim_of(node).is_none());
    let handled = nodes.filter(|node| Machine::Node((*node).clone()).mode(&cx.cache) != GroupMode::Off);
    handled.filter_map(|node| instance_id(node.provider_id.as_ref()?)).map(str::to_owned).collect()
}

fn notice_of(facts: InstanceFacts, time: Timestamp) -> Option<Notice> {
    let kind = match facts.power {
        Power::On => return None,
        // As with hibernation, no time is left.
        _ if facts.reclaimed => NoticeKind::Spot { hibernate: true },
        Power::Stopped => NoticeKind::Stopped,
        Power::Terminated => NoticeKind::Terminated,
    };
    Some(Notice { instance_id: facts.id, time, kind })
}

/// Whether a notice that every poll repeats calls for anything now.
pub(super) fn is_pressing(cx: &Context, machine: &Machine, notice: &Notice) -> bool {
    match notice.kind {
        // Nobody replaces a group's node for being drained, so one that still works is left to work.
        NoticeKind::Impaired { .. } => {
            later(notice.time, IMPAIRED_FOR) <= cx.now
                && !in_shifted_zone(&cx.cache, machine.labels())
                && !matches!(machine, Machine::Node(node) if is_ready(node))
        }
        NoticeKind::MaintenanceClosed => machine.record().is_some_and(|record| !record.maintenance.is_empty()),
        NoticeKind::Spot { .. } => !matches!(machine, Machine::Claim(claim) if claim.deleted.is_some()),
        _ => true,
    }
}
