//! Lifecycle hooks of Auto Scaling groups.
//!
//! The termination hook of a node is stored on that node, since a drain may outlast the queue's retention. Any other
//! hook is loose: its message stays in the queue, and so comes again, until the hook has been completed.

use std::collections::BTreeMap;

use joiner_model::cloud::{CloudError, ErrorKind, instance_id};
use joiner_model::interruption::{Call, GroupMode, Hook, Notice, NoticeKind, Power, Reply};
use joiner_model::{Kind, Node, ObjectKey, SignedDuration, Timestamp};

use super::call;
use super::inbox::{Inbox, Ticket};
use crate::cache::is_ready;
use crate::context::Context;
use crate::interruption_record::{End, Record};
use crate::time::{later, seconds};

/// So a hook's heartbeat timeout should be two minutes or more.
const HEARTBEAT: SignedDuration = seconds(45);
const RETRY: SignedDuration = seconds(5);

/// An instance's id and one of its hooks.
type Held = (String, Hook);

#[derive(Default)]
struct Progress {
    node: String,
    under_way: bool,
    /// Until then no call is made.
    retry_at: Timestamp,
    next_heartbeat: Timestamp,
    is_finished: bool,
}

#[derive(Default)]
pub(super) struct Hooks {
    stored: BTreeMap<Held, Progress>,
    /// Loose hooks that wait to hear whose instance it is, and whether each is to be completed if it is ours.
    unproven: BTreeMap<Held, (Ticket, bool)>,
    /// Loose hooks that are being completed.
    completing: BTreeMap<Held, Ticket>,
}

fn is_answered(cx: &Context) -> bool {
    [GroupMode::Drain, GroupMode::CordonOnly].contains(&cx.cache.settings().interruption.group_nodes)
}

fn instance_of(node: &Node) -> String {
    node.provider_id.as_deref().and_then(instance_id).unwrap_or_default().to_owned()
}

fn complete(cx: &mut Context, (instance_id, hook): Held) {
    call(cx, Call::CompleteHook { instance_id, hook });
}

impl Hooks {
    /// Sends heartbeats while the node drains, and completes its hooks after that.
    pub fn keep_waiting(&mut self, cx: &mut Context, node: &Node, record: &Record, is_drained: bool) {
        let key = ObjectKey::node(&node.name);
        for waiting in if is_answered(cx) { record.hooks.as_slice() } else { &[] } {
            let held = (instance_of(node), waiting.hook.clone());
            let fresh = || Progress { node: node.name.clone(), ..Progress::default() };
            let progress = self.stored.entry(held.clone()).or_insert_with(fresh);
            if progress.under_way || !cx.timers.is_due(&key, progress.retry_at) {
                continue;
            }
            if is_drained || cx.timers.is_due(&key, waiting.until) {
                complete(cx, held);
            } else if cx.timers.is_due(&key, progress.next_heartbeat) {
                progress.next_heartbeat = cx.after(HEARTBEAT);
                call(cx, Call::Heartbeat { instance_id: held.0, hook: held.1 });
            } else {
                continue;
            }
            progress.under_way = true;
        }
    }

    /// Takes the hooks that wait no more out of the record. The group ends the machine next.
    pub fn forget_finished(&mut self, cx: &Context, node: &Node, record: &mut Record) {
        let before = record.hooks.len();
        record.hooks.retain(|waiting| {
            let held = (instance_of(node), waiting.hook.clone());
            let is_finished = self.stored.get(&held).is_some_and(|progress| progress.is_finished);
            if is_finished {
                self.stored.remove(&held);
            }
            !is_finished
        });
        if record.hooks.is_empty() && before > 0 {
            record.end_by(End { deadline: cx.now, certain: true });
        }
    }

    /// A Node that is deleted takes its record along, and leaves nothing to wait for.
    pub fn release(&mut self, cx: &mut Context, key: &ObjectKey) {
        if key.kind == Kind::Node && cx.cache.node(&key.name).is_none() {
            let gone = self.stored.extract_if(.., |_, progress| progress.node == key.name);
            gone.filter(|(_, progress)| !progress.is_finished).for_each(|(held, _)| complete(cx, held));
        }
    }

    /// For a launch hook, or the termination hook of an instance that has no Node.
    pub fn take_loose(&mut self, cx: &mut Context, inbox: &mut Inbox, ticket: Ticket, notice: Notice) {
        let settings = &cx.cache.settings().interruption;
        let is_expected = settings.launch_hooks && cx.now < later(notice.time, settings.hook_limit);
        let (hook, is_termination) = match notice.kind {
            NoticeKind::GroupTerminating(hook) => (hook, true),
            NoticeKind::GroupLaunching(hook) if is_expected => (hook, false),
            _ => return inbox.settle(ticket),
        };
        if !is_answered(cx) || !settings.answers_hook(&hook.name) {
            return inbox.settle(ticket);
        }
        let held = (notice.instance_id, hook);
        match cx.cache.node_by_instance(&held.0).map(|node| is_ready(node)) {
            Some(true) => {
                self.completing.insert(held.clone(), ticket);
                complete(cx, held);
            }
            Some(false) => {}
            None => {
                call(cx, Call::Inspect { instance_ids: vec![held.0.clone()] });
                self.unproven.insert(held, (ticket, is_termination));
            }
        }
    }

    pub fn on_facts(
        &mut self,
        cx: &mut Context,
        inbox: &mut Inbox,
        asked: &[String],
        reply: &Result<Reply, CloudError>,
    ) {
        let tag = format!("kubernetes.io/cluster/{}", cx.cluster_name);
        for (held, (ticket, is_termination)) in self.unproven.extract_if(.., |(id, _), _| asked.contains(id)) {
            let Ok(Reply::Instances(instances)) = reply else { continue };
            let facts = instances.iter().find(|facts| facts.id == held.0);
            let is_ours = facts.is_some_and(|facts| facts.tags.get(&tag).is_some_and(|value| value == "owned"));
            // A new instance may not be listed yet, or have no tags yet.
            let may_join = facts.is_none_or(|facts| facts.power == Power::On && (is_ours || facts.tags.is_empty()));
            if is_termination && is_ours {
                // If it has joined meanwhile, the next delivery drains it.
                if cx.cache.node_by_instance(&held.0).is_none() {
                    self.completing.insert(held.clone(), ticket);
                    complete(cx, held);
                }
            } else if is_termination || !may_join {
                inbox.settle(ticket);
            }
        }
    }

    pub fn on_answer(
        &mut self,
        cx: &mut Context,
        inbox: &mut Inbox,
        held: Held,
        was_completion: bool,
        reply: &Result<Reply, CloudError>,
    ) {
        // Without the permission, the hook is left to time out.
        let is_denied = reply.as_ref().is_err_and(|error| error.kind == ErrorKind::Denied);
        let is_over = *reply == Ok(Reply::HookGone) || was_completion && (reply.is_ok() || is_denied);
        if let Some(ticket) = self.completing.remove(&held).filter(|_| is_over) {
            inbox.settle(ticket);
        }
        let Some(progress) = self.stored.get_mut(&held) else { return };
        progress.under_way = false;
        progress.is_finished = is_over;
        if reply.is_err() && !is_denied {
            progress.retry_at = cx.after(RETRY);
            progress.next_heartbeat = cx.now;
        }
        cx.cache.requeue(&ObjectKey::node(&progress.node));
    }
}
