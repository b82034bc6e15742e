//! Calls to the cloud and their replies, as data. The engine decides, and a cloud only carries out.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::{
    CapacityType, Catalog, Labels, NodeClaim, NodeClass, NodeClassStatus, Offering, Resources, UnavailableOffering,
    interruption, keys,
};

/// The tag that names an instance's NodeClaim. It is set at launch.
pub const CLAIM_TAG: &str = "karpenter.sh/nodeclaim";

/// Every call can be repeated. Each variant names the [`CloudReply`] that answers it, unless that is `Failed`.
#[derive(Debug, Clone, PartialEq)]
pub enum CloudCall {
    /// `Catalog`.
    LoadCatalog,
    /// `Class`. Looks up the selectors, creates the instance profile and validates the class with dry runs.
    ResolveClass(Arc<NodeClass>),
    /// `Done`. Deletes the templates and profiles of a class that no claim uses any more.
    ReleaseClass(Arc<NodeClass>),
    /// `Preflight`. Only reads. What cannot be read shows as not checked.
    Preflight(Arc<crate::preflight::Subject>),
    /// `Launch`, never `Failed`.
    Launch(Arc<Launch>),
    /// `Instances`: this cluster's that carry the claim's tag, in any state. A new one may not show for a while.
    FindInstance { claim: String },
    /// `Instances`: one or none, whoever owns it. None means that it is long gone, or too new to show.
    DescribeInstance { id: String },
    /// `Instances`: all of this cluster's pools that are not terminated. A partial listing is `Failed`.
    ListInstances,
    /// `Done`. Karpenter's policy allows only `Name`, [`CLAIM_TAG`] and `eks:eks-cluster-name`.
    TagInstance { id: String, tags: Labels },
    /// `Terminating`. An id that is unknown, perhaps for being new, is `Failed` with [`ErrorKind::NotFound`].
    Terminate { id: String },
    /// `Done`. Deletes this cluster's launch templates that have been idle for a while.
    SweepTemplates,
    /// `Done`. Deletes this cluster's instance profiles, except these and any that are new.
    SweepProfiles { keep: BTreeSet<String> },
    /// `Gathered`, with whatever could be had. With `remote`, commands may be run on the machine to read its logs.
    Gather { id: String, remote: bool },
    /// `Interruption`.
    Interruption(interruption::Call),
}

#[derive(Debug, Clone, PartialEq)]
pub enum CloudReply {
    Done,
    Failed(CloudError),
    Catalog(Arc<Catalog>),
    Class(Box<ResolvedClass>),
    Preflight(Vec<crate::preflight::CheckResult>),
    Launch {
        outcome: LaunchOutcome,
        /// Spent waiting for the rate limit, which does not count towards the launch timeout.
        waited: SignedDuration,
    },
    Instances(Vec<Instance>),
    /// The state after the call.
    Terminating(InstanceState),
    Interruption(interruption::Reply),
    Gathered(Box<crate::join::Gathered>),
}

#[derive(Debug, Clone, Default, PartialEq, Eq, thiserror::Error)]
#[error("{code}: {message}")]
pub struct CloudError {
    pub kind: ErrorKind,
    /// The service's own code, such as `UnauthorizedOperation`. Fit for a metric's label.
    pub code: String,
    pub message: String,
}

impl CloudError {
    pub fn new(kind: ErrorKind, code: &str, message: impl Into<String>) -> Self {
        Self { kind, code: code.to_owned(), message: message.into() }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum ErrorKind {
    /// No answer, or a fault of the service. The call may have taken effect.
    #[default]
    Unavailable,
    Throttled,
    Denied,
    NotFound,
    /// The same call will fail again.
    Invalid,
}

/// What the cloud has for a node class.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct ResolvedClass {
    /// Its conditions are empty. A part whose lookup failed keeps the value that the class had.
    pub status: NodeClassStatus,
    /// By condition, one of [`NodeClass::CONDITIONS`]. A condition that is not listed is True.
    pub problems: BTreeMap<&'static str, ClassProblem>,
    /// By reservation id.
    pub free_slots: BTreeMap<String, u32>,
    pub placement_group_id: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ClassProblem {
    pub reason: String,
    pub message: String,
    /// The lookup failed and says nothing about the class, so a condition that was True should stay so.
    pub transient: bool,
}

/// One attempt to buy one machine.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Launch {
    /// Its labels and taints go into the user data. It gets EFA interfaces if it requests them.
    pub claim: Arc<NodeClaim>,
    /// With its resolved status.
    pub class: Arc<NodeClass>,
    /// At most 64 ASCII characters. Calls with the same token buy one machine at most.
    pub token: String,
    /// Best first, all of one capacity type, each with at least one offering.
    pub candidates: Vec<LaunchCandidate>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct LaunchCandidate {
    pub instance_type: String,
    /// Those of its [`crate::InstanceType`], which choose the image.
    pub labels: Labels,
    pub capacity: Resources,
    /// Those that the claim allows and nothing bars.
    pub offerings: Vec<Offering>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum LaunchOutcome {
    /// `unavailable_offerings` are the offerings that were tried before this one and had no capacity.
    Launched { instance: Box<Instance>, unavailable_offerings: Vec<UnavailableOffering> },
    /// Nothing was launched, for want of capacity, quota or addresses. `token_spent` is as for `Refused`.
    NoCapacity { unavailable_offerings: Vec<UnavailableOffering>, error: CloudError, token_spent: bool },
    /// This call launched nothing. If `token_spent`, no call with this token did or will, and a retry needs a new
    /// one. Otherwise this says nothing about earlier calls, so a retry keeps the token.
    Refused { error: CloudError, token_spent: bool },
    /// A machine may exist. Retry with the same token.
    Unknown(CloudError),
    /// An earlier call used this token with other parameters, and may have launched a machine that does not show yet.
    TokenMismatch,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Instance {
    pub id: String,
    pub state: InstanceState,
    pub instance_type: String,
    pub zone: String,
    pub capacity_type: CapacityType,
    pub image_id: String,
    pub subnet_id: String,
    pub security_group_ids: Vec<String>,
    pub reservation_id: Option<String>,
    pub placement_group_id: Option<String>,
    pub placement_partition: Option<i32>,
    /// The name of its instance profile.
    pub instance_profile: Option<String>,
    pub launched: Timestamp,
    pub tags: Labels,
}

impl Instance {
    pub fn provider_id(&self) -> String {
        format!("aws:///{}/{}", self.zone, self.id)
    }

    pub fn claim(&self) -> Option<&str> {
        self.tags.get(CLAIM_TAG).map(String::as_str)
    }

    pub fn pool(&self) -> Option<&str> {
        self.tags.get(keys::NODE_POOL).map(String::as_str)
    }
}

/// The instance id in a provider id such as `aws:///us-east-1a/i-0abc`.
pub fn instance_id(provider_id: &str) -> Option<&str> {
    provider_id.strip_prefix("aws://")?.rsplit('/').next().filter(|id| id.starts_with("i-"))
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum InstanceState {
    #[default]
    Pending,
    Running,
    Stopping,
    Stopped,
    ShuttingDown,
    Terminated,
}

impl InstanceState {
    /// It will never run again.
    pub fn is_ending(self) -> bool {
        matches!(self, Self::ShuttingDown | Self::Terminated)
    }
}
