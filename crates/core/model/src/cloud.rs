//! Calls to the cloud provider and their replies, as data. The engine decides, and a cloud only
//! carries the call out.

pub mod request;

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::{
    CapacityType, Catalog, ConditionType, Labels, NodeClaim, NodeClass, NodeClassStatus, NodePool,
    Offering, Resources, UnavailableOffering, interruption, keys,
};

/// The tag that names an instance's NodeClaim. It is set at launch, unless the instance comes from
/// a shared fleet, and else when its Node registers.
pub const CLAIM_TAG: &str = "karpenter.sh/nodeclaim";
/// The tag that the instances of a shared fleet get at launch. It holds the fleet's client token.
pub const TOKEN_TAG: &str = "joiner.sh/launch-token";
/// EC2 allows 50 tags on a resource. Joiner sets both cluster tags, the EC2NodeClass, the NodePool,
/// the NodeClaim and `Name`, which leaves a class this many. [`TOKEN_TAG`] takes one of them.
pub const MAX_CLASS_TAGS: usize = 44;

/// A call to the cloud, as the engine hands it to a shell. Every call can be repeated.
///
/// The functions of [`request`] build these. They say what each call does and what it returns.
#[derive(Debug, Clone, PartialEq)]
pub enum CloudCall {
    LoadCatalog,
    ResolveClass(Arc<NodeClass>, Vec<Arc<NodePool>>),
    ReleaseClass(Arc<NodeClass>),
    Preflight(Arc<crate::preflight::PreflightSubject>),
    Launch(Arc<Launch>),
    FindInstance { claim: String },
    FindFleet { token: String },
    DescribeInstance { id: String },
    ListInstances,
    TagInstance { id: String, tags: Labels },
    Terminate { id: String },
    DeleteUnusedTemplates,
    DeleteUnusedProfiles { keep: BTreeSet<String> },
    Gather { id: String, remote: bool },
    Interruption(interruption::Call),
}

impl From<interruption::Call> for CloudCall {
    fn from(call: interruption::Call) -> Self {
        Self::Interruption(call)
    }
}

/// The reply to any [`CloudCall`], as a shell hands it to the engine.
///
/// A caller does not match on it: [`request::ReplyReader`] turns it into the type of the call that
/// was made.
#[derive(Debug, Clone, PartialEq)]
pub enum CloudReply {
    Done,
    Failed(CloudError),
    Catalog(Arc<Catalog>),
    Class(Box<ResolvedClass>),
    Preflight(Vec<crate::preflight::CheckResult>),
    Launch {
        outcome: LaunchOutcome,
        waited: SignedDuration,
    },
    Instances(Vec<Instance>),
    Terminating(InstanceState),
    Interruption(interruption::Reply),
    CloudEvidence(Box<crate::join::CloudEvidence>),
}

/// Why a call to the cloud failed.
#[derive(Debug, Clone, Default, PartialEq, Eq, thiserror::Error)]
#[error("{code}: {message}")]
pub struct CloudError {
    pub kind: ErrorKind,
    /// The service's own code, such as `UnauthorizedOperation`. There are few enough for a metric's
    /// label.
    pub code: String,
    pub message: String,
    /// The IAM action of the request that failed, such as `ec2:CreateFleet`, if one request is to
    /// blame.
    pub action: Option<&'static str>,
}

impl CloudError {
    pub fn new(kind: ErrorKind, code: &str, message: impl Into<String>) -> Self {
        Self {
            kind,
            code: code.to_owned(),
            message: message.into(),
            action: None,
        }
    }
}

/// The kinds of [`CloudError`], sorted by what a caller can do about them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum ErrorKind {
    /// There was no answer, or the service failed. The call may have taken effect.
    #[default]
    Unavailable,
    Throttled,
    Denied,
    NotFound,
    /// The same call will fail again.
    Invalid,
}

/// What an EC2NodeClass's selectors match in the cloud.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct ResolvedClass {
    /// The new status, without conditions. A part whose lookup failed keeps the value that the
    /// class had.
    pub status: NodeClassStatus,
    /// What is wrong, by the condition of [`NodeClass::CONDITIONS`] that it affects. Every other
    /// condition is True.
    pub problems: BTreeMap<ConditionType, ClassProblem>,
    /// How many more instances each capacity reservation can take, by its id.
    pub free_slots: BTreeMap<String, u32>,
    pub placement_group_id: Option<String>,
    /// The placement group's strategy, such as `cluster`, which not every instance type supports.
    pub placement_strategy: Option<String>,
}

/// Why one of an EC2NodeClass's conditions is not True.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ClassProblem {
    pub reason: String,
    pub message: String,
    /// The lookup failed, which says nothing about the class, so a condition that was True should
    /// stay so.
    pub transient: bool,
}

/// One attempt to launch an instance for each of one or more alike NodeClaims, in one fleet.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Launch {
    /// The NodeClaim's labels and taints go into the user data. The instance gets EFA interfaces if
    /// it requests them.
    pub claim: Arc<NodeClaim>,
    /// The names of the other NodeClaims, if the fleet is shared.
    pub peers: Vec<String>,
    /// The EC2NodeClass, with its resolved status.
    pub class: Arc<NodeClass>,
    /// The client token, of at most 64 ASCII characters. Calls with the same token launch at most
    /// one fleet.
    pub token: String,
    /// The instance types to try, best first. All have the same capacity type, and each has at
    /// least one offering.
    pub candidates: Vec<LaunchCandidate>,
    /// What an earlier call with this token sent without getting a response. The provider sends
    /// exactly that again.
    pub sent_before: Option<SentRequest>,
}

impl Launch {
    /// Returns how many instances are asked for.
    pub fn count(&self) -> usize {
        1 + self.peers.len()
    }

    /// Returns the tag by which the instances can be found if the reply is lost. A fleet has one
    /// set of tags, so a shared one cannot name a NodeClaim.
    pub fn tag(&self) -> (String, String) {
        if self.peers.is_empty() {
            (CLAIM_TAG.to_owned(), self.claim.name.clone())
        } else {
            (TOKEN_TAG.to_owned(), self.token.clone())
        }
    }
}

/// A provider's own form of a [`Launch`], with the subnets and launch templates that it picked.
///
/// EC2 recognises a client token only together with the same parameters. The engine therefore keeps
/// this value, without looking into it, for as long as it repeats the launch, and the provider need
/// not remember any launch.
#[derive(Debug, Clone)]
pub struct SentRequest(pub Arc<dyn Any + Send + Sync>);

impl PartialEq for SentRequest {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

/// An instance type that a [`Launch`] may use.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct LaunchCandidate {
    pub instance_type: String,
    /// The labels of the [`crate::InstanceType`], which decide the image.
    pub labels: Labels,
    pub capacity: Resources,
    /// The offerings that the NodeClaim allows and that are not marked unavailable.
    pub offerings: Vec<Offering>,
}

/// The reply to a [`Launch`].
#[derive(Debug, Clone, PartialEq)]
pub struct LaunchResult {
    pub outcome: LaunchOutcome,
    /// The time spent waiting for the rate limit, which does not count towards the launch timeout.
    pub waited: SignedDuration,
}

/// What came of a [`Launch`], and whether its client token may be used again.
#[derive(Debug, Clone, PartialEq)]
pub enum LaunchOutcome {
    /// At least one instance was launched, and the token will launch no more than these.
    /// `unavailable_offerings` were tried on the way.
    Launched {
        instances: Vec<Instance>,
        unavailable_offerings: Vec<UnavailableOffering>,
    },
    /// Nothing was launched, for lack of capacity, quota or IP addresses, or because instance types
    /// were refused. Offerings that are not listed may still work. `token_spent` is as for
    /// `Refused`.
    NoCapacity {
        unavailable_offerings: Vec<UnavailableOffering>,
        error: CloudError,
        token_spent: bool,
    },
    /// This call launched nothing. If `token_spent`, no call with this token did or will, and a
    /// retry needs a new token. Otherwise this says nothing about earlier calls, so a retry keeps
    /// the token.
    Refused {
        error: CloudError,
        token_spent: bool,
    },
    /// An instance may exist. A retry must use the same token, with `sent` as
    /// [`Launch::sent_before`].
    Unknown {
        error: CloudError,
        sent: Option<SentRequest>,
    },
    /// An earlier call used this token with other parameters, and may have launched an instance
    /// that does not show yet.
    TokenMismatch,
}

/// An EC2 instance.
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
    /// The name of the instance profile, not its ARN.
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

    /// Returns the client token of the shared fleet that launched it, if one did.
    pub fn fleet_token(&self) -> Option<&str> {
        self.tags.get(TOKEN_TAG).map(String::as_str)
    }

    pub fn pool(&self) -> Option<&str> {
        self.tags.get(keys::NODE_POOL).map(String::as_str)
    }
}

/// Returns the instance id in a provider id such as `aws:///us-east-1a/i-0abc`.
pub fn instance_id(provider_id: &str) -> Option<&str> {
    provider_id
        .strip_prefix("aws://")?
        .rsplit('/')
        .next()
        .filter(|id| id.starts_with("i-"))
}

/// The states of an EC2 instance.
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
    /// Whether the instance will never run again.
    pub fn is_ending(self) -> bool {
        matches!(self, Self::ShuttingDown | Self::Terminated)
    }
}
