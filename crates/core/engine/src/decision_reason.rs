//! Why the engine creates or deletes a NodeClaim.

use std::fmt;

/// The reason of a decision, as logs, reports and the `reason` label of metrics give it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum DecisionReason {
    #[default]
    Provisioned,
    Empty,
    Underutilized,
    Drifted,
    Expired,
    Unhealthy,
    Deprovisioned,
    Undone,
    DisruptionUndone,
    GarbageCollected,
    LaunchTimeout,
    RegistrationTimeout,
    JoinFailed,
    InitializationTimeout,
    FutileLaunch,
    BackedOff,
    InsufficientCapacity,
    NodeClassNotReady,
    SpotInterrupted,
    CapacityReservationInterrupted,
    CapacityBlockExpired,
    RebalanceRecommendation,
    ScheduledChange,
    InstanceStopped,
    InstanceTerminated,
    InstanceStatus,
    SystemStatus,
    GroupTerminating,
    GroupLaunching,
}

impl DecisionReason {
    /// Returns the word that users see, which is Karpenter's where Karpenter has one.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Provisioned => "provisioned",
            Self::Empty => "empty",
            Self::Underutilized => "underutilized",
            Self::Drifted => "drifted",
            Self::Expired => "expired",
            Self::Unhealthy => "unhealthy",
            Self::Deprovisioned => "deprovisioned",
            Self::Undone => "undone",
            Self::DisruptionUndone => "disruption_undone",
            Self::GarbageCollected => "garbage_collected",
            Self::LaunchTimeout => "launch_timeout",
            Self::RegistrationTimeout => "registration_timeout",
            Self::JoinFailed => "join_failed",
            Self::InitializationTimeout => "initialization_timeout",
            Self::FutileLaunch => "futile_launch",
            Self::BackedOff => "backed_off",
            Self::InsufficientCapacity => "insufficient_capacity",
            Self::NodeClassNotReady => "nodeclass_not_ready",
            Self::SpotInterrupted => "spot_interrupted",
            Self::CapacityReservationInterrupted => "capacity_reservation_interrupted",
            Self::CapacityBlockExpired => "capacity_block_expired",
            Self::RebalanceRecommendation => "rebalance_recommendation",
            Self::ScheduledChange => "scheduled_change",
            Self::InstanceStopped => "instance_stopped",
            Self::InstanceTerminated => "instance_terminated",
            Self::InstanceStatus => "instance_status",
            Self::SystemStatus => "system_status",
            Self::GroupTerminating => "group_terminating",
            Self::GroupLaunching => "group_launching",
        }
    }
}

impl fmt::Display for DecisionReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}
