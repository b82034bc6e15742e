//! What the engine stores on objects, and the names of the conditions that it sets.

/// On a claim: the version of this format, then `class=count` for each class of pod that the claim was bought for.
pub const PLANNED_PODS: &str = "joiner.sh/planned-pods";
/// On a claim: `v1 TOKEN`, the client token of the launch attempt that may be under way.
pub const LAUNCH_ATTEMPT: &str = "joiner.sh/launch-attempt";
/// On a node: `v1`. Its cordon is Joiner's, and lasts until its planned pods are bound.
pub const LANDING: &str = "joiner.sh/landing";
pub const FORMAT: &str = "v1";

pub const READY: &str = "Ready";
pub const LAUNCHED: &str = "Launched";
pub const REGISTERED: &str = "Registered";
pub const INITIALIZED: &str = "Initialized";
pub const DRIFTED: &str = "Drifted";
pub const DRAINED: &str = "Drained";
pub const VOLUMES_DETACHED: &str = "VolumesDetached";
pub const INSTANCE_TERMINATING: &str = "InstanceTerminating";
pub const CONSISTENT_STATE_FOUND: &str = "ConsistentStateFound";
pub const VALIDATION_SUCCEEDED: &str = "ValidationSucceeded";
pub const NODE_CLASS_READY: &str = "NodeClassReady";
pub const REGISTRATION_HEALTHY: &str = "NodeRegistrationHealthy";

/// What the name of a pod starts with that only stands for a CapacityBuffer's spare room. No real name has a colon.
pub const BUFFER_PREFIX: &str = "buffer:";

pub fn is_buffer_pod(pod: &joiner_model::Pod) -> bool {
    pod.name.starts_with(BUFFER_PREFIX)
}
