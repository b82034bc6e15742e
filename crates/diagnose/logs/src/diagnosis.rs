//! The result of a diagnosis: how far a node came, and why it came no further.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// The id of a failure that matches no known cause.
pub const UNKNOWN: &str = "unknown";

/// The stages of joining a cluster, in the order in which a node passes them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Stage {
    /// EC2 starts the instance.
    Launch,
    /// The system runs its user data and configures the node.
    Boot,
    /// The container runtime and the kubelet start.
    Kubelet,
    /// The kubelet reaches the API server.
    Network,
    /// The API server accepts the node.
    Identity,
    /// The node becomes Ready and can run pods.
    Readiness,
}

impl Stage {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Launch => "launch",
            Self::Boot => "boot",
            Self::Kubelet => "kubelet",
            Self::Network => "network",
            Self::Identity => "identity",
            Self::Readiness => "readiness",
        }
    }
}

/// A step of a successful boot. The variants are in the order of the boot.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Milestone {
    Launched,
    Booted,
    UserData,
    Runtime,
    Kubelet,
    /// The kubelet has accepted its configuration and runs.
    KubeletRunning,
    Registered,
    Ready,
}

impl Milestone {
    pub fn describe(self) -> &'static str {
        match self {
            Self::Launched => "the instance was launched",
            Self::Booted => "the system booted",
            Self::UserData => "the user data started",
            Self::Runtime => "containerd started",
            Self::Kubelet => "the kubelet was started",
            Self::KubeletRunning => "the kubelet is running",
            Self::Registered => "the node registered",
            Self::Ready => "the node became Ready",
        }
    }

    /// Returns the stage that a node is in once it has reached this milestone. All earlier stages
    /// are passed.
    pub fn stage(self) -> Stage {
        match self {
            Self::Launched | Self::Booted | Self::UserData | Self::Runtime => Stage::Boot,
            Self::Kubelet => Stage::Kubelet,
            Self::KubeletRunning => Stage::Network,
            Self::Registered | Self::Ready => Stage::Readiness,
        }
    }
}

/// How sure a diagnosis is of a cause.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Confidence {
    /// The cause is one of several that have the same signature.
    Possible,
    /// The cause is the only known one that fits, but nothing proves it.
    Likely,
    /// The signature has no other cause, or the configuration confirms this one.
    Certain,
}

impl Confidence {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Possible => "possible",
            Self::Likely => "likely",
            Self::Certain => "certain",
        }
    }
}

/// Whether the evidence shows that the node joined.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum JoinOutcome {
    /// The node registered, and no failure is still active.
    Joined,
    Failed,
    /// The evidence shows no failure, and does not reach as far as the registration.
    #[default]
    Undecided,
}

/// One possible cause of a failed join, with its evidence and its fix.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Finding {
    /// The id of a [`Cause`](crate::Cause), or [`UNKNOWN`].
    pub id: String,
    pub stage: Stage,
    pub title: String,
    pub confidence: Confidence,
    /// The instance will not join, however long one waits.
    pub fatal: bool,
    /// A few log lines that show the cause, shortened and with secrets masked.
    pub evidence: Vec<String>,
    /// Where each line of `evidence` comes from: `SOURCE:LINE`, or `configuration`.
    #[serde(default)]
    pub locations: Vec<String>,
    pub fix: String,
}

/// A milestone that the node reached.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TimelineEntry {
    pub milestone: Milestone,
    /// The time is known only if the line has a full date.
    pub time: Option<Timestamp>,
    /// The log line that shows the milestone. It is empty if the API server or EC2 reported it.
    pub text: String,
}

/// How far a node came, and the likely causes if it failed.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Diagnosis {
    pub outcome: JoinOutcome,
    /// The stage at which the node stopped.
    pub stage: Option<Stage>,
    /// The causes, likeliest first. There are none unless the join failed.
    pub causes: Vec<Finding>,
    pub timeline: Vec<TimelineEntry>,
}

impl Diagnosis {
    /// Whether the node is certain never to join, so that it is pointless to wait for it.
    pub fn is_certainly_fatal(&self) -> bool {
        self.causes
            .first()
            .is_some_and(|first| first.fatal && first.confidence == Confidence::Certain)
    }
}
