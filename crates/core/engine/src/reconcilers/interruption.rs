//! What happens when AWS takes a machine away, or says that it will.
//!
//! Notices come from the queue and from polls. Each becomes an intent in Kubernetes: a NodeClaim that is deleted
//! with a deadline, or a [`crate::interruption_record::Record`] on the claim or node. Everything else follows from those intents, so a
//! notice may come twice or late, and the controller may die at any point.

mod advice;
mod hooks;
mod inbox;
mod intent;
mod machines;
mod markets;
mod polls;
mod zones;

use std::collections::{BTreeMap, BTreeSet};

use joiner_model::cloud::{CloudCall, CloudError, CloudReply, ErrorKind, instance_id};
use joiner_model::interruption::{Call, Message, Notice, NoticeKind, Parsed, Reply, parse};
use joiner_model::{Kind, ObjectKey, SignedDuration, Timestamp};

use crate::cache::Changes;
use crate::context::Context;
use crate::reconciler::Reconciler;
use crate::time::{later, seconds};
use inbox::{Inbox, Ticket};
use intent::Machine;

/// A message that has lain in the queue this long may tell of something that is over, so AWS is asked instead.
const STALE_AFTER: SignedDuration = seconds(600);
/// How long a notice for an unknown instance is kept, in case a launch or a registration has yet to show it.
const EARLY_FOR: SignedDuration = seconds(120);

#[derive(Default)]
pub(crate) struct Interruptions {
    inbox: Inbox,
    /// The notices whose messages stay in the queue until this object's edits are stored.
    unstored: BTreeMap<ObjectKey, Vec<(Ticket, Notice)>>,
    /// By instance, with the time until which it is kept.
    early: BTreeMap<String, (Notice, Timestamp)>,
    /// The nodes without a claim that are being drained.
    draining: BTreeSet<String>,
    hooks: hooks::Hooks,
    markets: markets::Markets,
    polls: polls::Polls,
    zones: zones::Zones,
    advice: advice::Advice,
    /// The kinds of call whose denial has been reported.
    denied: BTreeSet<&'static str>,
}

fn call(cx: &mut Context, call: Call) {
    cx.outbox.call_cloud(CloudCall::Interruption(call));
}

/// A machine may be started again, also after its group has put it in a warm pool.
fn may_be_over(kind: &NoticeKind) -> bool {
    !matches!(kind, NoticeKind::Terminated | NoticeKind::MaintenanceClosed | NoticeKind::GroupLaunching(_))
}

impl Reconciler for Interruptions {
    fn reconcile(&mut self, cx: &mut Context, changes: &Changes) {
        let claims = changes.claims.iter().map(|name| ObjectKey::claim(name));
        for key in claims.chain(changes.nodes.iter().map(|name| ObjectKey::node(name))) {
            self.look_at(cx, &key);
        }
        self.markets.reconcile(cx);
        self.polls.reconcile(cx);
        self.zones.reconcile(cx);
        self.inbox.reconcile(cx);
        self.advice.reconcile(cx, changes, self.inbox.trouble());
    }

    fn next_wake(&self) -> Option<Timestamp> {
        [self.inbox.next_wake(), self.markets.next_wake(), self.polls.next_wake(), self.zones.next_wake()]
            .into_iter()
            .flatten()
            .min()
    }

    fn on_cloud(&mut self, cx: &mut Context, call: CloudCall, reply: CloudReply) {
        let CloudCall::Interruption(call) = call else { return };
        let reply = match reply {
            CloudReply::Interruption(reply) => Ok(reply),
            CloudReply::Failed(error) => Err(self.report(cx, &call, error)),
            _ => Ok(Reply::Done),
        };
        match call {
            Call::Receive { .. } => self.on_messages(cx, reply),
            Call::Delete { .. } => inbox::count_deleted(cx, &reply),
            Call::Inspect { instance_ids } => {
                self.hooks.on_facts(cx, &mut self.inbox, &instance_ids, &reply);
                self.on_poll(cx, polls::Poll::States, reply);
            }
            Call::Statuses => self.on_poll(cx, polls::Poll::Statuses, reply),
            Call::WaitingHooks { .. } => self.on_poll(cx, polls::Poll::Hooks, reply),
            Call::ZonalShifts => self.zones.on_reply(cx, reply),
            Call::Heartbeat { instance_id, hook } => {
                self.hooks.on_answer(cx, &mut self.inbox, (instance_id, hook), false, &reply);
            }
            Call::CompleteHook { instance_id, hook } => {
                self.hooks.on_answer(cx, &mut self.inbox, (instance_id, hook), true, &reply);
            }
            Call::Notify(_) => {}
        }
    }
}

impl Interruptions {
    fn report(&mut self, cx: &mut Context, call: &Call, error: CloudError) -> CloudError {
        let (what, optional) = match call {
            Call::Receive { .. } => ("read the interruption queue", false),
            Call::Delete { .. } => ("delete from the interruption queue", false),
            Call::Inspect { .. } => ("read the states of instances", false),
            Call::Statuses => ("read status checks and scheduled events", true),
            Call::ZonalShifts => ("read zonal shifts", true),
            Call::WaitingHooks { .. } => ("look for waiting lifecycle hooks", true),
            Call::Heartbeat { .. } | Call::CompleteHook { .. } => ("answer a lifecycle hook", true),
            Call::Notify(_) => ("post to the notification webhook", false),
        };
        if !optional || error.kind != ErrorKind::Denied || self.denied.insert(what) {
            cx.outbox.warn(format!("cannot {what}: {error}"));
        }
        error
    }

    fn on_messages(&mut self, cx: &mut Context, reply: Result<Reply, CloudError>) {
        let was_down = self.inbox.trouble().is_some();
        let messages = self.inbox.on_receive(cx, reply);
        if was_down && self.inbox.trouble().is_none() {
            self.polls.catch_up(cx);
        }
        if self.inbox.expire(cx.now) {
            self.unstored.retain(|_, notices| {
                notices.retain(|(ticket, _)| self.inbox.is_open(*ticket));
                !notices.is_empty()
            });
        }
        self.early.retain(|_, (_, until)| *until > cx.now);
        for message in messages {
            self.on_message(cx, message);
        }
    }

    fn on_message(&mut self, cx: &mut Context, message: Message) {
        let notices = match parse(&message.body, cx.now) {
            Parsed::Notices(notices) => notices,
            Parsed::Garbage(why) => {
                cx.outbox.warn(format!("dropped a message of the interruption queue: {why}"));
                Vec::new()
            }
        };
        let message_type = notices.first().map_or("no_op", |notice| intent::reason(&notice.kind));
        cx.outbox.count("karpenter_interruption_received_messages_total", &[("message_type", message_type)]);
        if let Some(time) = notices.first().map(|notice| notice.time).or(message.sent) {
            cx.outbox.time_since("karpenter_interruption_message_queue_duration_seconds", &[], time);
        }
        let is_stale = message.sent.is_some_and(|sent| later(sent, STALE_AFTER) < cx.now);
        let ticket = self.inbox.open(cx, message.receipt, notices.len());
        for notice in notices {
            let machine = Machine::of_instance(&cx.cache, &notice.instance_id);
            match (machine, &notice.kind) {
                (Some(_), kind) if is_stale && may_be_over(kind) => {
                    self.polls.catch_up(cx);
                    self.inbox.settle(ticket);
                }
                (_, NoticeKind::GroupLaunching(_)) | (None, NoticeKind::GroupTerminating(_)) => {
                    self.hooks.take_loose(cx, &mut self.inbox, ticket, notice);
                }
                (Some(machine), _) => {
                    intent::take(cx, &mut self.markets, &machine, &notice);
                    cx.cache.requeue(&machine.key());
                    self.unstored.entry(machine.key()).or_default().push((ticket, notice));
                }
                (None, _) if is_stale => self.inbox.settle(ticket),
                (None, _) => {
                    let deadline = |notice: &Notice| intent::ending(notice).map_or(Timestamp::MAX, |end| end.deadline);
                    if self.early.get(&notice.instance_id).is_none_or(|(kept, _)| deadline(&notice) < deadline(kept)) {
                        self.early.insert(notice.instance_id.clone(), (notice, cx.after(EARLY_FOR)));
                    }
                    self.inbox.settle(ticket);
                }
            }
        }
    }

    fn on_poll(&mut self, cx: &mut Context, poll: polls::Poll, reply: Result<Reply, CloudError>) {
        for notice in self.polls.on_reply(cx, poll, reply) {
            let machine = Machine::of_instance(&cx.cache, &notice.instance_id);
            if let Some(machine) = machine.filter(|machine| polls::is_pressing(cx, machine, &notice)) {
                intent::take(cx, &mut self.markets, &machine, &notice);
            }
        }
    }

    /// Taking the record off a node calls off its drain.
    fn heed_operator(&mut self, cx: &mut Context, key: &ObjectKey) {
        if key.kind != Kind::Node {
            return;
        }
        let machine = Machine::at(&cx.cache, key);
        if machine.as_ref().and_then(Machine::record).is_some_and(|record| record.draining) {
            self.draining.insert(key.name.clone());
        } else if self.draining.remove(&key.name) && machine.is_some() {
            cx.drainer.cancel(&mut cx.cache, &key.name);
        }
    }

    fn look_at(&mut self, cx: &mut Context, key: &ObjectKey) {
        let machine = Machine::at(&cx.cache, key);
        if let Some(machine) = &machine {
            let id = machine.provider_id().and_then(instance_id);
            if let Some((notice, _)) = id.and_then(|id| self.early.remove(id)).filter(|(_, until)| *until > cx.now) {
                intent::take(cx, &mut self.markets, machine, &notice);
            }
            machines::reconcile(cx, &mut self.hooks, key);
        } else {
            self.hooks.release(cx, key);
        }
        self.heed_operator(cx, key);
        if !cx.cache.is_stored(key) {
            return;
        }
        // An edit that the API server refused is gone from the index again. Its message comes back.
        for (ticket, notice) in self.unstored.remove(key).unwrap_or_default() {
            if Machine::at(&cx.cache, key).is_none_or(|machine| intent::is_kept(cx, &machine, &notice)) {
                self.inbox.settle(ticket);
            }
        }
    }
}
