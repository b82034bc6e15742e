//! Interruption handling: what happens when AWS takes an instance away, or says that it will.
//!
//! Notices come from the SQS queue and from polls. Each is stored in Kubernetes first, as a
//! NodeClaim that is deleted with a deadline or as an interruption record on the NodeClaim or Node.
//! Everything else follows from what is stored, so a notice may come twice or late, and the
//! controller may die at any point.
//!
//! | File | Rules |
//! |---|---|
//! | `intent`, `deadline` | What a spot interruption, rebalance or maintenance asks for; by when |
//! | `response` | Cordoning, draining and replacing, as the record and the settings say |
//! | `spot_pools` | Marking the offerings of interrupted instances unavailable |
//! | `queue`, `polls` | Reading the queue; asking EC2 for what the queue may have missed |
//! | `lifecycle_hooks` | Holding an Auto Scaling group's termination until the drain is done |
//! | `zonal_shift` | Staying out of a zone that traffic is shifted away from |
//! | `announce`, `warnings` | Events, metrics and notifications; warnings about the setup |

mod announce;
mod calls;
mod deadline;
mod intent;
mod lifecycle_hooks;
mod node_or_claim;
mod polls;
mod queue;
mod response;
mod spot_pools;
mod warnings;
mod zonal_shift;

use std::collections::{BTreeMap, BTreeSet};

use joiner_model::cloud::{CloudError, instance_id};
use joiner_model::interruption::{InstanceFacts, Message, Notice, NoticeKind, Parsed, parse};
use joiner_model::metrics::{
    Counter, InterruptionMessageQueueDuration, InterruptionReceivedMessages, Timer,
};
use joiner_model::{Kind, ObjectKey, SignedDuration, Timestamp};

use self::node_or_claim::NodeOrClaim;
use self::queue::{DeliveryId, QueueReader};
use crate::cache::Changes;
use crate::context::Context;
use crate::reconciler::Reconciler;
use crate::time::{later, seconds};

/// A message that has been in the queue this long may be about something that is over, so AWS is
/// polled instead.
const STALE_AFTER: SignedDuration = seconds(600);
/// A notice for an unknown instance is kept this long, in case a launch or a registration has yet
/// to show the instance.
const UNKNOWN_INSTANCE_TTL: SignedDuration = seconds(120);

/// Takes in notices from the queue and from polls, and acts on what they have stored.
#[derive(Default)]
pub(crate) struct Interruptions {
    reader: QueueReader,
    /// The notices whose messages stay in the queue until the edits of an object are stored, by
    /// that object.
    unstored: BTreeMap<ObjectKey, Vec<(DeliveryId, Notice)>>,
    /// The notices for unknown instances by instance id, each with the time until which it is kept.
    for_unknown_instances: BTreeMap<String, (Notice, Timestamp)>,
    /// The Nodes without a NodeClaim that are being drained.
    draining: BTreeSet<String>,
    hooks: lifecycle_hooks::LifecycleHooks,
    spot_pools: spot_pools::SpotPools,
    polls: polls::Polls,
    zonal_shifts: zonal_shift::ZonalShifts,
    warnings: warnings::SetupWarnings,
    /// The kinds of call whose denial has been reported.
    denied: BTreeSet<calls::Purpose>,
}

/// Whether an old notice may no longer hold. An instance may be started again, also after its group
/// has put it in a warm pool.
fn may_be_over(kind: &NoticeKind) -> bool {
    !matches!(
        kind,
        NoticeKind::Terminated | NoticeKind::MaintenanceClosed | NoticeKind::GroupLaunching(_)
    )
}

impl Reconciler for Interruptions {
    fn reconcile(&mut self, cx: &mut Context, changes: &Changes) {
        let claims = changes.claims.iter().map(|name| ObjectKey::claim(name));
        for key in claims.chain(changes.nodes.iter().map(|name| ObjectKey::node(name))) {
            self.reconcile_object(cx, &key);
        }
        self.spot_pools.reconcile(cx);
        self.polls.reconcile(cx);
        self.zonal_shifts.reconcile(cx);
        self.reader.reconcile(cx);
        self.warnings.reconcile(cx, changes, self.reader.outage());
    }

    fn next_wake(&self) -> Option<Timestamp> {
        [
            self.reader.next_wake(),
            self.spot_pools.next_wake(),
            self.polls.next_wake(),
            self.zonal_shifts.next_wake(),
        ]
        .into_iter()
        .flatten()
        .min()
    }
}

impl Interruptions {
    fn on_messages(&mut self, cx: &mut Context, reply: Result<Vec<Message>, CloudError>) {
        let was_down = self.reader.outage().is_some();
        let messages = self.reader.on_receive(cx, reply);
        if was_down && self.reader.outage().is_none() {
            self.polls.catch_up(cx);
        }
        if self.reader.expire(cx.now) {
            self.unstored.retain(|_, notices| {
                notices.retain(|(delivery_id, _)| self.reader.is_open(*delivery_id));
                !notices.is_empty()
            });
        }
        self.for_unknown_instances
            .retain(|_, (_, until)| *until > cx.now);
        for message in messages {
            self.on_message(cx, message);
        }
    }

    fn on_message(&mut self, cx: &mut Context, message: Message) {
        let notices = match parse(&message.body, cx.now) {
            Parsed::Notices(notices) => notices,
            Parsed::Garbage(why) => {
                cx.outbox.warn(format!(
                    "dropped a message of the interruption queue: {why}"
                ));
                Vec::new()
            }
        };
        let message_type = notices
            .first()
            .map_or("no_op", |notice| announce::reason(&notice.kind).as_str());
        cx.outbox
            .measure(InterruptionReceivedMessages { message_type }.increment());
        if let Some(time) = notices.first().map(|notice| notice.time).or(message.sent) {
            cx.outbox
                .measure(InterruptionMessageQueueDuration.observe(cx.now.duration_since(time)));
        }
        let is_stale = message
            .sent
            .is_some_and(|sent| later(sent, STALE_AFTER) < cx.now);
        let delivery_id = self.reader.track(cx, message.receipt, notices.len());
        for notice in notices {
            let object = NodeOrClaim::of_instance(&cx.cache, &notice.instance_id);
            match (object, &notice.kind) {
                (Some(_), kind) if is_stale && may_be_over(kind) => {
                    self.polls.catch_up(cx);
                    self.reader.acknowledge(delivery_id);
                }
                (_, NoticeKind::GroupLaunching(_)) | (None, NoticeKind::GroupTerminating(_)) => {
                    self.hooks
                        .handle_without_node(cx, &mut self.reader, delivery_id, notice);
                }
                (Some(object), _) => {
                    intent::handle_notice(cx, &mut self.spot_pools, &object, &notice);
                    cx.cache.requeue(&object.key());
                    self.unstored
                        .entry(object.key())
                        .or_default()
                        .push((delivery_id, notice));
                }
                (None, _) if is_stale => self.reader.acknowledge(delivery_id),
                (None, _) => {
                    // Of several notices for one unknown instance, the most urgent is kept.
                    let deadline = |notice: &Notice| {
                        deadline::end_of(notice).map_or(Timestamp::MAX, |end| end.deadline)
                    };
                    if self
                        .for_unknown_instances
                        .get(&notice.instance_id)
                        .is_none_or(|(kept, _)| deadline(&notice) < deadline(kept))
                    {
                        self.for_unknown_instances.insert(
                            notice.instance_id.clone(),
                            (notice, cx.after(UNKNOWN_INSTANCE_TTL)),
                        );
                    }
                    self.reader.acknowledge(delivery_id);
                }
            }
        }
    }

    /// Takes in the states of instances, whether a poll or a lifecycle hook asked for them.
    fn on_instance_states(
        &mut self,
        cx: &mut Context,
        asked: &[String],
        reply: Result<Vec<InstanceFacts>, CloudError>,
    ) {
        self.hooks
            .on_instance_states(cx, &mut self.reader, asked, reply.as_deref().ok());
        match reply {
            Ok(instances) => {
                let notices = instances
                    .into_iter()
                    .filter_map(|facts| polls::notice_of(facts, cx.now))
                    .collect();
                self.on_polled_notices(cx, notices);
            }
            Err(_) => self.polls.retry_catch_up(cx),
        }
    }

    fn on_polled_notices(&mut self, cx: &mut Context, notices: Vec<Notice>) {
        for notice in notices {
            let object = NodeOrClaim::of_instance(&cx.cache, &notice.instance_id);
            if let Some(object) = object.filter(|object| polls::needs_action(cx, object, &notice)) {
                intent::handle_notice(cx, &mut self.spot_pools, &object, &notice);
            }
        }
    }

    /// Calls off a Node's drain if an operator has removed its interruption record.
    fn cancel_drain_if_record_removed(&mut self, cx: &mut Context, key: &ObjectKey) {
        if key.kind != Kind::Node {
            return;
        }
        let object = NodeOrClaim::at(&cx.cache, key);
        if object
            .as_ref()
            .and_then(NodeOrClaim::record)
            .is_some_and(|record| record.draining)
        {
            self.draining.insert(key.name.clone());
        } else if self.draining.remove(&key.name) && object.is_some() {
            cx.drainer.cancel(&mut cx.cache, &key.name);
        }
    }

    fn reconcile_object(&mut self, cx: &mut Context, key: &ObjectKey) {
        let object = NodeOrClaim::at(&cx.cache, key);
        if let Some(object) = &object {
            let id = object.provider_id().and_then(instance_id);
            if let Some((notice, _)) = id
                .and_then(|id| self.for_unknown_instances.remove(id))
                .filter(|(_, until)| *until > cx.now)
            {
                intent::handle_notice(cx, &mut self.spot_pools, object, &notice);
            }
            response::reconcile(cx, &mut self.hooks, key);
        } else {
            self.hooks.release(cx, key);
        }
        self.cancel_drain_if_record_removed(cx, key);
        if !cx.cache.is_stored(key) {
            return;
        }
        // An edit that the API server refused is gone from the cache again. Its message is then not
        // deleted, so it comes back.
        for (delivery_id, notice) in self.unstored.remove(key).unwrap_or_default() {
            if NodeOrClaim::at(&cx.cache, key)
                .is_none_or(|object| intent::is_stored(cx, &object, &notice))
            {
                self.reader.acknowledge(delivery_id);
            }
        }
    }
}
