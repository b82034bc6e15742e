//! Answers the lifecycle hooks of Auto Scaling groups.
//!
//! The termination hook of a Node is stored on that Node, since a drain may outlast the queue's
//! retention. Any other hook is not stored: its message stays in the queue, and so comes again,
//! until the hook has been completed.

use std::collections::BTreeMap;

use joiner_model::cloud::{CloudError, ErrorKind, instance_id, request};
use joiner_model::interruption::{
    GroupMode, Hook, HookState, InstanceFacts, Notice, NoticeKind, Power,
};
use joiner_model::{Kind, Node, ObjectKey, SignedDuration, Timestamp};

use super::calls::{Purpose, call, read_instance_states};
use super::queue::{DeliveryId, QueueReader};
use crate::cache::is_ready;
use crate::context::Context;
use crate::interruption_record::{End, InterruptionRecord};
use crate::time::{later, seconds};

/// A heartbeat is sent this often, so a hook's heartbeat timeout should be two minutes or more.
const HEARTBEAT_INTERVAL: SignedDuration = seconds(45);
const RETRY_DELAY: SignedDuration = seconds(5);

/// A lifecycle action: an instance's id and the hook that holds it.
type LifecycleAction = (String, Hook);

/// The calls for a hook that is stored on a Node.
#[derive(Default)]
struct StoredHook {
    node: String,
    in_flight: bool,
    /// No call is made before this time.
    retry_at: Timestamp,
    next_heartbeat: Timestamp,
    is_finished: bool,
}

/// The lifecycle actions that are being answered.
#[derive(Default)]
pub(super) struct LifecycleHooks {
    stored: BTreeMap<LifecycleAction, StoredHook>,
    /// The hooks of instances without a Node, until EC2 says whose instance it is. The flag marks a
    /// termination hook.
    awaiting_owner: BTreeMap<LifecycleAction, (DeliveryId, bool)>,
    /// The hooks that are not stored and are being completed.
    completing: BTreeMap<LifecycleAction, DeliveryId>,
}

fn answers_hooks(cx: &Context) -> bool {
    [GroupMode::Drain, GroupMode::CordonOnly]
        .contains(&cx.cache.settings().interruption.group_nodes)
}

fn instance_of(node: &Node) -> String {
    node.provider_id
        .as_deref()
        .and_then(instance_id)
        .unwrap_or_default()
        .to_owned()
}

/// The two calls that answer a lifecycle hook.
#[derive(Clone, Copy, PartialEq, Eq)]
enum HookCall {
    Heartbeat,
    Complete,
}

fn send(cx: &mut Context, kind: HookCall, action: LifecycleAction) {
    let (instance_id, hook) = action.clone();
    let request = match kind {
        HookCall::Heartbeat => request::heartbeat_hook(instance_id, hook),
        HookCall::Complete => request::complete_hook(instance_id, hook),
    };
    call(
        cx,
        Purpose::AnswerHook,
        request,
        move |interruptions, cx, reply| {
            interruptions
                .hooks
                .on_answer(cx, &mut interruptions.reader, kind, &action, &reply);
        },
    );
}

impl LifecycleHooks {
    /// Sends heartbeats while the node drains, and completes its hooks after that.
    pub fn keep_waiting(
        &mut self,
        cx: &mut Context,
        node: &Node,
        record: &InterruptionRecord,
        is_drained: bool,
    ) {
        if !answers_hooks(cx) {
            return;
        }
        let key = ObjectKey::node(&node.name);
        for waiting in &record.hooks {
            let action = (instance_of(node), waiting.hook.clone());
            let fresh = || StoredHook {
                node: node.name.clone(),
                ..StoredHook::default()
            };
            let stored = self.stored.entry(action.clone()).or_insert_with(fresh);
            if stored.in_flight || !cx.timers.is_due(&key, stored.retry_at) {
                continue;
            }
            if is_drained || cx.timers.is_due(&key, waiting.until) {
                send(cx, HookCall::Complete, action);
            } else if cx.timers.is_due(&key, stored.next_heartbeat) {
                stored.next_heartbeat = cx.after(HEARTBEAT_INTERVAL);
                send(cx, HookCall::Heartbeat, action);
            } else {
                continue;
            }
            stored.in_flight = true;
        }
    }

    /// Takes the hooks that no longer wait out of the record. Once the last is gone, the group
    /// terminates the instance.
    pub fn forget_finished(&mut self, cx: &Context, node: &Node, record: &mut InterruptionRecord) {
        let before = record.hooks.len();
        record.hooks.retain(|waiting| {
            let action = (instance_of(node), waiting.hook.clone());
            let is_finished = self
                .stored
                .get(&action)
                .is_some_and(|stored| stored.is_finished);
            if is_finished {
                self.stored.remove(&action);
            }
            !is_finished
        });
        if record.hooks.is_empty() && before > 0 {
            record.end_by(End {
                deadline: cx.now,
                certain: true,
            });
        }
    }

    /// Completes the hooks of a Node that has been deleted, since its record went with it and
    /// nothing is left to drain.
    pub fn release(&mut self, cx: &mut Context, key: &ObjectKey) {
        if key.kind == Kind::Node && cx.cache.node(&key.name).is_none() {
            let gone = self
                .stored
                .extract_if(.., |_, stored| stored.node == key.name);
            for (action, stored) in gone {
                if !stored.is_finished {
                    send(cx, HookCall::Complete, action);
                }
            }
        }
    }

    /// Handles a hook that has no Node to be stored on: a launch hook, or the termination hook of
    /// an instance that never joined.
    pub fn handle_without_node(
        &mut self,
        cx: &mut Context,
        reader: &mut QueueReader,
        delivery_id: DeliveryId,
        notice: Notice,
    ) {
        let settings = &cx.cache.settings().interruption;
        let is_expected = settings.launch_hooks && cx.now < later(notice.time, settings.hook_limit);
        let (hook, is_termination) = match notice.kind {
            NoticeKind::GroupTerminating(hook) => (hook, true),
            NoticeKind::GroupLaunching(hook) if is_expected => (hook, false),
            _ => return reader.acknowledge(delivery_id),
        };
        if !answers_hooks(cx) || !settings.answers_hook(&hook.name) {
            return reader.acknowledge(delivery_id);
        }
        let action = (notice.instance_id, hook);
        match cx
            .cache
            .node_by_instance(&action.0)
            .map(|node| is_ready(node))
        {
            Some(true) => {
                self.completing.insert(action.clone(), delivery_id);
                send(cx, HookCall::Complete, action);
            }
            // The message comes again, and by then the Node may be Ready.
            Some(false) => {}
            None => {
                read_instance_states(cx, vec![action.0.clone()]);
                self.awaiting_owner
                    .insert(action, (delivery_id, is_termination));
            }
        }
    }

    /// Decides about the hooks of instances that have no Node. `instances` is `None` if EC2 could
    /// not be asked.
    pub fn on_instance_states(
        &mut self,
        cx: &mut Context,
        reader: &mut QueueReader,
        asked: &[String],
        instances: Option<&[InstanceFacts]>,
    ) {
        let tag = format!("kubernetes.io/cluster/{}", cx.cluster_name);
        for (action, (delivery_id, is_termination)) in self
            .awaiting_owner
            .extract_if(.., |(id, _), _| asked.contains(id))
        {
            let Some(instances) = instances else { continue };
            let facts = instances.iter().find(|facts| facts.id == action.0);
            let is_ours = facts
                .is_some_and(|facts| facts.tags.get(&tag).is_some_and(|value| value == "owned"));
            // A new instance may not be listed yet, or have no tags yet.
            let may_join = facts
                .is_none_or(|facts| facts.power == Power::On && (is_ours || facts.tags.is_empty()));
            if is_termination && is_ours {
                // If the instance has joined meanwhile, the next delivery of the message drains its
                // Node.
                if cx.cache.node_by_instance(&action.0).is_none() {
                    self.completing.insert(action.clone(), delivery_id);
                    send(cx, HookCall::Complete, action);
                }
            } else if is_termination || !may_join {
                reader.acknowledge(delivery_id);
            }
        }
    }

    fn on_answer(
        &mut self,
        cx: &mut Context,
        reader: &mut QueueReader,
        kind: HookCall,
        action: &LifecycleAction,
        reply: &Result<HookState, CloudError>,
    ) {
        // Without the permission, the hook is left to time out.
        let is_denied = reply
            .as_ref()
            .is_err_and(|error| error.kind == ErrorKind::Denied);
        let is_over = *reply == Ok(HookState::Gone)
            || kind == HookCall::Complete && (reply.is_ok() || is_denied);
        if let Some(delivery_id) = self.completing.remove(action)
            && is_over
        {
            reader.acknowledge(delivery_id);
        }
        let Some(stored) = self.stored.get_mut(action) else {
            return;
        };
        stored.in_flight = false;
        stored.is_finished = is_over;
        if reply.is_err() && !is_denied {
            stored.retry_at = cx.after(RETRY_DELAY);
            stored.next_heartbeat = cx.now;
        }
        cx.cache.requeue(&ObjectKey::node(&stored.node));
    }
}
