//! What AWS announces about machines, and the calls that fetch and answer those announcements.

mod message;
mod settings;

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub use message::{Parsed, parse};
pub use settings::*;

use crate::Labels;

/// The most messages that SQS receives or deletes in one call.
pub const BATCH: usize = 10;

/// Something that happens, or will happen, to one instance.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Notice {
    pub instance_id: String,
    /// When AWS gave it, which may be long before it is read.
    pub time: Timestamp,
    pub kind: NoticeKind,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum NoticeKind {
    /// The spot market takes the machine back: in two minutes, or now if it hibernates.
    Spot {
        hibernate: bool,
    },
    /// The owner of an interruptible reservation takes the machine back in two minutes.
    Reservation,
    /// The spot market is likely to take the machine back.
    Rebalance,
    /// `stopping` or `stopped`.
    Stopped,
    /// `shutting-down` or `terminated`.
    Terminated,
    Maintenance {
        code: MaintenanceCode,
        start: Timestamp,
    },
    /// Maintenance that was announced is over or called off.
    MaintenanceClosed,
    /// A status check has failed since the notice's time: that of the host system, or the instance's own.
    Impaired {
        system: bool,
    },
    /// An Auto Scaling group holds the machine's termination until the hook is completed.
    GroupTerminating(Hook),
    /// An Auto Scaling group keeps the machine out of service until the hook is completed.
    GroupLaunching(Hook),
}

/// One waiting lifecycle action of an Auto Scaling group.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Hook {
    pub group: String,
    pub name: String,
    /// Without it, the instance's id names the action.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Message {
    /// Differs each time that the message is received.
    pub receipt: String,
    pub sent: Option<Timestamp>,
    pub body: String,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Call {
    /// A long poll: answered as soon as there is a message, or with none after 20 s. Several may be under way.
    /// Messages that are not deleted come again after 20 s. Gives [`Reply::Messages`].
    Receive { queue: String },
    /// At most [`BATCH`] receipts. Gives [`Reply::Deleted`].
    Delete { queue: String, receipts: Vec<String> },
    /// Gives [`Reply::Instances`], without those that EC2 does not know.
    Inspect { instance_ids: Vec<String> },
    /// Failed status checks and scheduled events in the whole region. Gives [`Reply::Notices`].
    Statuses,
    /// Gives [`Reply::ShiftedZones`].
    ZonalShifts,
    /// The termination hooks that hold the instance, if any do. Gives [`Reply::Notices`].
    WaitingHooks { instance_ids: Vec<String> },
    /// Gives [`Reply::Done`] or [`Reply::HookGone`].
    Heartbeat { instance_id: String, hook: Hook },
    /// Lets the group continue. Gives [`Reply::Done`] or [`Reply::HookGone`].
    CompleteHook { instance_id: String, hook: Hook },
    /// Posts to the notification webhook, if there is one. Gives [`Reply::Done`].
    Notify(Notification),
}

#[derive(Debug, Clone, PartialEq)]
pub enum Reply {
    Messages(Vec<Message>),
    /// How many were deleted. The others come again.
    Deleted(usize),
    Instances(Vec<InstanceFacts>),
    Notices(Vec<Notice>),
    /// The ids of the zones that traffic is shifted away from.
    ShiftedZones(BTreeSet<String>),
    /// The lifecycle action has timed out or was completed.
    HookGone,
    Done,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct InstanceFacts {
    pub id: String,
    pub power: Power,
    /// The spot market stopped or ended it.
    pub reclaimed: bool,
    pub tags: Labels,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Power {
    #[default]
    On,
    Stopped,
    Terminated,
}

impl Power {
    /// From the name of an EC2 instance state.
    pub fn of(state: &str) -> Self {
        match state {
            "stopping" | "stopped" => Self::Stopped,
            "shutting-down" | "terminated" => Self::Terminated,
            _ => Self::On,
        }
    }
}

/// The body that the webhook gets. Slack shows its `text`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Notification {
    pub text: String,
    pub kind: String,
    pub instance_id: String,
    pub node: String,
    pub time: Timestamp,
    pub deadline: Option<Timestamp>,
    pub dry_run: bool,
}
