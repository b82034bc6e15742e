//! Status conditions, the condition types that Joiner reads or sets, and the reasons that its code
//! tells apart.

use std::cmp::Ordering;
use std::fmt;

use jiff::Timestamp;

/// Declares an enum whose variants are named exactly as Kubernetes stores them.
macro_rules! stored_names {
    ($(#[$meta:meta])* $name:ident { $($(#[$variant_meta:meta])* $variant:ident,)* }) => {
        $(#[$meta])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        pub enum $name {
            $($(#[$variant_meta])* $variant,)*
        }

        impl $name {
            pub const fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => stringify!($variant),)*
                }
            }

            /// Returns `None` for a name that Joiner does not know.
            pub fn parse(text: &str) -> Option<Self> {
                match text {
                    $(stringify!($variant) => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }

        impl AsRef<str> for $name {
            fn as_ref(&self) -> &str {
                self.as_str()
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(self.as_str())
            }
        }
    };
}

stored_names! {
    /// The `type` of a condition that Joiner reads or sets. A variant's name is the text that users
    /// see.
    ConditionType {
        /// A Node is healthy, or the conditions that a NodeClaim, NodePool or EC2NodeClass depends
        /// on are all True.
        Ready,

        /// The NodeClaim has an instance.
        Launched,
        /// The NodeClaim's Node exists, and has the NodeClaim's labels and taints.
        Registered,
        /// The NodeClaim's Node is Ready, has lost its startup taints and reports the resources
        /// that were asked for.
        Initialized,
        /// The NodeClaim's Node has about the capacity that the NodeClaim expected.
        ConsistentStateFound,
        /// The NodeClaim's Node did not join, for the cause in the reason. It is Unknown while the
        /// Node is only late.
        JoinFailed,
        /// The NodeClaim's Node can take the pods that it was launched for. It is Unknown while an
        /// undeclared taint is waited out, False once the launch is futile, and otherwise absent.
        PodsAccepted,
        /// The NodeClaim no longer matches its NodePool or EC2NodeClass. The reason is a
        /// [`DriftReason`].
        Drifted,
        /// The NodeClaim has had no pod event for `consolidateAfter`.
        Consolidatable,
        /// The NodeClaim was chosen for disruption.
        DisruptionReason,
        /// The deleted NodeClaim's Node has no pod left to evict.
        Drained,
        /// No volume is still attached to the deleted NodeClaim's Node.
        VolumesDetached,
        /// EC2 is terminating the NodeClaim's instance.
        InstanceTerminating,

        /// A NodePool, NodeOverlay or EC2NodeClass is valid. For an EC2NodeClass, that includes
        /// EC2's dry runs.
        ValidationSucceeded,
        /// The NodePool's EC2NodeClass exists and is Ready.
        NodeClassReady,
        /// The NodePool's recent NodeClaims have registered.
        NodeRegistrationHealthy,
        /// No launch from the NodePool has been futile within the last hour. It is absent until one
        /// has been, and `Ready` does not depend on it.
        LaunchesEffective,
        /// The interruption queue can be read. Only a NodePool that needs the queue has this
        /// condition.
        InterruptionsHandled,

        /// The EC2NodeClass's `amiSelectorTerms` match an image.
        AMIsReady,
        /// The EC2NodeClass's `subnetSelectorTerms` match a subnet.
        SubnetsReady,
        /// The EC2NodeClass's `securityGroupSelectorTerms` match a security group.
        SecurityGroupsReady,
        /// The EC2NodeClass has an instance profile.
        InstanceProfileReady,
        /// The EC2NodeClass's capacity reservations were looked up.
        CapacityReservationsReady,
        /// The EC2NodeClass's placement group exists, or it names none.
        PlacementGroupReady,
        /// The EC2NodeClass passed its preflight checks. `Ready` does not depend on it.
        PreflightPassed,

        /// The CapacityBuffer's pod template and replica count are known.
        ReadyForProvisioning,
        /// The CapacityBuffer's spare room is being provisioned.
        Provisioning,
    }
}

stored_names! {
    /// The reason of a NodeClaim's `Drifted` condition. The names are Karpenter's.
    DriftReason {
        NodePoolDrifted,
        NodeClassDrift,
        RequirementsDrifted,
        InstanceTypeNotFound,
        AMIDrift,
        SubnetDrift,
        SecurityGroupDrift,
        CapacityReservationDrift,
        PlacementGroupDrift,
    }
}

stored_names! {
    /// The reason of an EC2NodeClass's `ValidationSucceeded` condition when EC2 turned a dry run
    /// down.
    DryRunFailure {
        CreateLaunchTemplateAuthCheckFailed,
        CreateLaunchTemplateFailed,
        CreateFleetAuthCheckFailed,
        CreateFleetFailed,
        RunInstancesAuthCheckFailed,
        RunInstancesFailed,
    }
}

/// Condition types sort by name, which is the order in which messages list them.
impl Ord for ConditionType {
    fn cmp(&self, other: &Self) -> Ordering {
        self.as_str().cmp(other.as_str())
    }
}

impl PartialOrd for ConditionType {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl DryRunFailure {
    /// Whether the controller lacks the permission for the call.
    pub fn is_denial(self) -> bool {
        matches!(
            self,
            Self::CreateLaunchTemplateAuthCheckFailed
                | Self::CreateFleetAuthCheckFailed
                | Self::RunInstancesAuthCheckFailed
        )
    }
}

/// One entry of an object's `status.conditions`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Condition {
    /// The condition's `type`. It is text because other controllers set types that are no
    /// [`ConditionType`].
    pub kind: String,
    /// `None` stands for `Unknown`.
    pub status: Option<bool>,
    pub reason: String,
    pub message: String,
    /// The `lastTransitionTime`.
    pub since: Timestamp,
    pub observed_generation: i64,
}

/// An object's `status.conditions`, in their stored order.
///
/// Look one up by its [`ConditionType`], or by name if it is another controller's.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Conditions(pub Vec<Condition>);

impl Conditions {
    pub fn get(&self, kind: impl AsRef<str>) -> Option<&Condition> {
        self.0
            .iter()
            .find(|condition| condition.kind == kind.as_ref())
    }

    pub fn is_true(&self, kind: impl AsRef<str>) -> bool {
        self.true_since(kind).is_some()
    }

    /// A condition that is missing or Unknown is neither true nor false.
    pub fn is_false(&self, kind: impl AsRef<str>) -> bool {
        self.get(kind)
            .is_some_and(|condition| condition.status == Some(false))
    }

    /// Returns when the condition became True, if it is True.
    pub fn true_since(&self, kind: impl AsRef<str>) -> Option<Timestamp> {
        self.get(kind)
            .filter(|condition| condition.status == Some(true))
            .map(|condition| condition.since)
    }

    /// Adds or replaces a condition. Its time stays as it was unless its status changes.
    pub fn set(&mut self, mut condition: Condition) {
        match self.0.iter_mut().find(|old| old.kind == condition.kind) {
            Some(old) => {
                if old.status == condition.status {
                    condition.since = old.since;
                }
                *old = condition;
            }
            None => self.0.push(condition),
        }
    }

    pub fn remove(&mut self, kind: impl AsRef<str>) {
        self.0.retain(|condition| condition.kind != kind.as_ref());
    }
}
