//! The answer: how far a node came, and why no further.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// The id of a failure that matches no known cause.
pub const UNKNOWN: &str = "unknown";

/// In the order in which a node passes them.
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

/// A sign of progress, in the order of a boot.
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

    /// The stage that a node is in once it has come this far. The ones before it are passed.
    pub fn stage(self) -> Stage {
        match self {
            Self::Launched | Self::Booted | Self::UserData | Self::Runtime => Stage::Boot,
            Self::Kubelet => Stage::Kubelet,
            Self::KubeletRunning => Stage::Network,
            Self::Registered | Self::Ready => Stage::Readiness,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Confidence {
    /// One of several causes of the same sign.
    Possible,
    Likely,
    /// The sign has no other cause, or the configuration confirms this one.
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

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Outcome {
    /// It registered, and no failure stands.
    Joined,
    Failed,
    /// The evidence shows no failure, and does not reach as far as the registration.
    #[default]
    Undecided,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Finding {
    /// That of a [`Cause`](crate::Cause), or [`UNKNOWN`].
    pub id: String,
    pub stage: Stage,
    pub title: String,
    pub confidence: Confidence,
    /// This machine will not join, however long one waits.
    pub fatal: bool,
    /// A few lines, shortened and masked.
    pub evidence: Vec<String>,
    /// For each line of `evidence`, where it is: `SOURCE:LINE`, or `configuration`.
    #[serde(default)]
    pub locations: Vec<String>,
    pub fix: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Step {
    pub milestone: Milestone,
    /// Known if the line has a whole date.
    pub time: Option<Timestamp>,
    /// The line that shows it; empty if the API or EC2 said so.
    pub text: String,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Diagnosis {
    pub outcome: Outcome,
    /// Where it stopped.
    pub stage: Option<Stage>,
    /// Likeliest first. Empty unless it failed.
    pub causes: Vec<Finding>,
    pub timeline: Vec<Step>,
}

impl Diagnosis {
    /// Whether waiting longer is of no use.
    pub fn is_hopeless(&self) -> bool {
        self.causes.first().is_some_and(|first| first.fatal && first.confidence == Confidence::Certain)
    }
}
