//! Tells the placeholder pods of CapacityBuffers from real pods.

use joiner_model::Pod;

/// The name of a pod that only stands for a CapacityBuffer's spare room starts with this. No real
/// pod's name has a colon.
pub(crate) const BUFFER_PREFIX: &str = "buffer:";

pub(crate) fn is_buffer_pod(pod: &Pod) -> bool {
    pod.name.starts_with(BUFFER_PREFIX)
}
