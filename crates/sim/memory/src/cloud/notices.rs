//! The simulated interruption queue, status checks and lifecycle hooks.

use std::collections::BTreeMap;

use joiner_model::cloud::InstanceState;
use joiner_model::interruption::{
    BATCH, Call, Hook, InstanceFacts, MaintenanceCode, Message, Notice, NoticeKind, Power, Reply,
};
use joiner_model::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::{SimCloud, Step};
use crate::time::later;

const WARNING: SignedDuration = SignedDuration::from_mins(2);
const RETENTION: SignedDuration = SignedDuration::from_mins(5);
const HIDDEN_FOR: SignedDuration = SignedDuration::from_secs(20);

/// The saved state of the queue, and of what AWS has announced for each instance.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Notices {
    queue: Vec<Queued>,
    receipts: u64,
    /// Since when each instance fails a status check, and whether it is the system's. This map and
    /// the following ones are keyed by instance id.
    impaired: BTreeMap<String, (Timestamp, bool)>,
    maintenance: BTreeMap<String, (MaintenanceCode, Timestamp)>,
    terminating: BTreeMap<String, (Hook, Timestamp)>,
    launching: BTreeMap<String, Hook>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Queued {
    body: String,
    sent: Timestamp,
    visible_from: Timestamp,
    receipt: String,
}

impl Queued {
    fn is_kept(&self, now: Timestamp) -> bool {
        now < later(self.sent, RETENTION)
    }
}

impl SimCloud {
    /// Sends a notice about an instance and makes it come true. A spot interruption, for example,
    /// terminates the instance two minutes later.
    pub fn announce(&mut self, now: Timestamp, id: &str, kind: NoticeKind) {
        let notices = &mut self.state.notices;
        match &kind {
            NoticeKind::Terminated => return self.terminate(now, id),
            NoticeKind::Stopped => return self.take_step(now, id, Step::Stop),
            NoticeKind::Spot { hibernate: true } => {
                self.after(now, SignedDuration::ZERO, id, Step::Stop)
            }
            NoticeKind::Spot { .. } | NoticeKind::Reservation => {
                self.after(now, WARNING, id, Step::Reclaim)
            }
            NoticeKind::Rebalance => {}
            NoticeKind::Impaired { system } => {
                notices.impaired.extend([(id.to_owned(), (now, *system))])
            }
            NoticeKind::Maintenance { code, start } => {
                notices.maintenance.insert(id.to_owned(), (*code, *start));
            }
            NoticeKind::MaintenanceClosed => {
                notices.maintenance.remove(id);
            }
            NoticeKind::GroupTerminating(hook) => {
                notices
                    .terminating
                    .insert(id.to_owned(), (hook.clone(), now));
            }
            NoticeKind::GroupLaunching(hook) => {
                notices.launching.insert(id.to_owned(), hook.clone());
            }
        }
        self.send_notice(now, id, kind);
    }

    pub(super) fn announce_power_off(&mut self, now: Timestamp, id: &str, state: InstanceState) {
        let notices = &mut self.state.notices;
        notices.impaired.remove(id);
        notices.maintenance.remove(id);
        notices.terminating.remove(id);
        notices.launching.remove(id);
        self.send_notice(
            now,
            id,
            if state.is_ending() {
                NoticeKind::Terminated
            } else {
                NoticeKind::Stopped
            },
        );
    }

    fn send_notice(&mut self, now: Timestamp, id: &str, kind: NoticeKind) {
        let Some(event) = (Notice {
            instance_id: id.to_owned(),
            time: now,
            kind,
        })
        .to_event() else {
            return;
        };
        for _ in 0..=usize::from(self.happens(self.faults.repeated_messages)) {
            self.send_message(now, event.to_string());
        }
    }

    /// Puts any text on the queue.
    pub fn send_message(&mut self, now: Timestamp, body: String) {
        let queue = &mut self.state.notices.queue;
        queue.drain(..queue.partition_point(|message| !message.is_kept(now)));
        queue.push(Queued {
            body,
            sent: now,
            visible_from: now,
            receipt: String::new(),
        });
    }

    /// Counts the messages that have been neither deleted nor dropped for their age.
    pub fn queue_length(&self, now: Timestamp) -> usize {
        self.state
            .notices
            .queue
            .iter()
            .filter(|message| message.is_kept(now))
            .count()
    }

    /// Whether a long poll would be answered now.
    pub fn has_messages(&self, now: Timestamp) -> bool {
        self.next_message(now).is_some_and(|due| due <= now)
    }

    pub(crate) fn next_message(&self, now: Timestamp) -> Option<Timestamp> {
        let kept = self
            .state
            .notices
            .queue
            .iter()
            .filter(|message| message.is_kept(now));
        kept.map(|message| message.visible_from).min()
    }

    /// Whether a lifecycle hook holds this instance.
    pub fn is_held(&self, id: &str) -> bool {
        self.state.notices.terminating.contains_key(id)
            || self.state.notices.launching.contains_key(id)
    }

    pub(super) fn answer_interruption(&mut self, now: Timestamp, call: &Call) -> Reply {
        let notices = &mut self.state.notices;
        match call {
            Call::Receive { .. } => Reply::Messages(notices.receive(now)),
            Call::Delete { receipts, .. } => {
                let before = notices.queue.len();
                notices
                    .queue
                    .retain(|message| !receipts.contains(&message.receipt));
                Reply::Deleted(before - notices.queue.len())
            }
            Call::Inspect { instance_ids } => Reply::Instances(
                instance_ids
                    .iter()
                    .filter_map(|id| self.facts(now, id))
                    .collect(),
            ),
            Call::Statuses => Reply::Notices(notices.statuses(now)),
            Call::ZonalShifts => Reply::ShiftedZones(self.shifted_zones.clone()),
            Call::WaitingHooks { instance_ids } => {
                let held = instance_ids
                    .iter()
                    .filter_map(|id| Some((id, notices.terminating.get(id)?.clone())));
                let waiting = held
                    .map(|(id, (hook, time))| notice(id, time, NoticeKind::GroupTerminating(hook)));
                Reply::Notices(waiting.collect())
            }
            Call::Heartbeat { instance_id, .. } | Call::CompleteHook { instance_id, .. }
                if !notices.terminating.contains_key(instance_id)
                    && !notices.launching.contains_key(instance_id) =>
            {
                Reply::HookGone
            }
            Call::CompleteHook { instance_id, .. } => {
                if notices.launching.remove(instance_id).is_none() {
                    notices.terminating.remove(instance_id);
                    self.terminate(now, instance_id);
                }
                Reply::Done
            }
            Call::Heartbeat { .. } | Call::Notify(_) => Reply::Done,
        }
    }

    fn facts(&self, now: Timestamp, id: &str) -> Option<InstanceFacts> {
        let machine = self
            .machine(id)
            .filter(|machine| machine.visible_from <= now)?;
        let power = match machine.instance.state {
            InstanceState::Pending | InstanceState::Running => Power::On,
            InstanceState::Stopping | InstanceState::Stopped => Power::Stopped,
            InstanceState::ShuttingDown | InstanceState::Terminated => Power::Terminated,
        };
        let tags = machine.instance.tags.clone();
        Some(InstanceFacts {
            id: id.to_owned(),
            power,
            reclaimed: machine.reclaimed,
            tags,
        })
    }
}

fn notice(id: &str, time: Timestamp, kind: NoticeKind) -> Notice {
    Notice {
        instance_id: id.to_owned(),
        time,
        kind,
    }
}

impl Notices {
    fn receive(&mut self, now: Timestamp) -> Vec<Message> {
        let visible = self
            .queue
            .iter_mut()
            .filter(|message| message.visible_from <= now && message.is_kept(now));
        let hand_out = |message: &mut Queued| {
            self.receipts += 1;
            message.receipt = self.receipts.to_string();
            message.visible_from = later(now, HIDDEN_FOR);
            Message {
                receipt: message.receipt.clone(),
                sent: Some(message.sent),
                body: message.body.clone(),
            }
        };
        visible.take(BATCH).map(hand_out).collect()
    }

    fn statuses(&self, now: Timestamp) -> Vec<Notice> {
        let impaired = self
            .impaired
            .iter()
            .map(|(id, &(since, system))| notice(id, since, NoticeKind::Impaired { system }));
        let due = self
            .maintenance
            .iter()
            .map(|(id, &(code, start))| notice(id, now, NoticeKind::Maintenance { code, start }));
        impaired.chain(due).collect()
    }
}
