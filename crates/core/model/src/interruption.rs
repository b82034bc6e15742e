//! What AWS announces about instances, and the calls that fetch and answer those announcements.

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

/// An announcement of something that happens, or will happen, to one instance.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Notice {
    pub instance_id: String,
    /// When AWS gave the notice, which may be long before it is read.
    pub time: Timestamp,
    pub kind: NoticeKind,
}

/// What a [`Notice`] announces.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum NoticeKind {
    /// A spot interruption: EC2 takes the instance back in two minutes, or now if it hibernates.
    Spot { hibernate: bool },
    /// The owner of an interruptible capacity reservation takes the instance back in two minutes.
    Reservation,
    /// A rebalance recommendation: a spot interruption is likely.
    Rebalance,
    /// The instance is `stopping` or `stopped`.
    Stopped,
    /// The instance is `shutting-down` or `terminated`.
    Terminated,
    /// EC2 has scheduled maintenance for the instance.
    Maintenance {
        code: MaintenanceCode,
        start: Timestamp,
    },
    /// Maintenance that was announced is over or called off.
    MaintenanceClosed,
    /// A status check has been failing since the notice's time. `system` tells the host's check
    /// from the instance's.
    Impaired { system: bool },
    /// An Auto Scaling group holds the instance's termination until the hook is completed.
    GroupTerminating(Hook),
    /// An Auto Scaling group keeps the instance out of service until the hook is completed.
    GroupLaunching(Hook),
}

/// One waiting lifecycle action of an Auto Scaling group.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Hook {
    pub group: String,
    pub name: String,
    /// The lifecycle action's token. Without it, the instance's id names the action.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token: Option<String>,
}

/// A message from the interruption queue.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Message {
    /// The handle by which it is deleted, which differs each time that the message is received.
    pub receipt: String,
    pub sent: Option<Timestamp>,
    pub body: String,
}

/// The calls that fetch and answer notices. [`request`](crate::cloud::request) says what each does
/// and returns.
#[derive(Debug, Clone, PartialEq)]
pub enum Call {
    Receive {
        queue: String,
    },
    Delete {
        queue: String,
        receipts: Vec<String>,
    },
    Inspect {
        instance_ids: Vec<String>,
    },
    Statuses,
    ZonalShifts,
    WaitingHooks {
        instance_ids: Vec<String>,
    },
    Heartbeat {
        instance_id: String,
        hook: Hook,
    },
    CompleteHook {
        instance_id: String,
        hook: Hook,
    },
    Notify(Notification),
}

/// The reply to any [`Call`], as a shell hands it to the engine.
#[derive(Debug, Clone, PartialEq)]
pub enum Reply {
    Messages(Vec<Message>),
    Deleted(usize),
    Instances(Vec<InstanceFacts>),
    Notices(Vec<Notice>),
    ShiftedZones(BTreeSet<String>),
    HookGone,
    Done,
}

/// The state in which a heartbeat or a completion found a lifecycle action.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum HookState {
    /// The action was waiting, so the call took effect.
    Waiting,
    /// The action had timed out, or had been completed already.
    Gone,
}

/// What interruption handling needs to know about any instance, with or without a NodeClaim.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct InstanceFacts {
    pub id: String,
    pub power: Power,
    /// Whether a spot interruption stopped or terminated it.
    pub reclaimed: bool,
    pub tags: Labels,
}

/// An instance's state, reduced to whether it runs and whether it can run again.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Power {
    #[default]
    On,
    Stopped,
    Terminated,
}

impl Power {
    /// Reads the name of an EC2 instance state.
    pub fn of(state: &str) -> Self {
        match state {
            "stopping" | "stopped" => Self::Stopped,
            "shutting-down" | "terminated" => Self::Terminated,
            _ => Self::On,
        }
    }
}

/// The body that is posted to the notification webhook. Slack shows its `text`.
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
