//! The CloudWatch agent's keys that ask for nothing that this agent lacks, and so get no warning.

use serde_json::Value;

const INERT: [&str; 7] = [
    // A pod's user is set by its security context.
    "agent.run_as_user",
    // These tune the CloudWatch agent's own diagnostics, and its reports to AWS about itself.
    "agent.aws_sdk_log_level",
    "agent.usage_data",
    // The CloudWatch agent no longer has client-side monitoring, and passes over this section too.
    "csm",
    // These size and sweep buffers that this agent does not have.
    "metrics.metrics_collected.statsd.allowed_pending_messages",
    "logs.metrics_collected.application_signals.limiter.garbage_collection_interval",
    "logs.metrics_collected.app_signals.limiter.garbage_collection_interval",
];

/// These turn on something that is not supported, and are off by default.
const SWITCHES: [&str; 3] = [
    "logs.metrics_collected.kubernetes.jmx_container_insights",
    "traces.insecure",
    "traces.local_mode",
];

/// Says whether ignoring `key` of this file changes nothing that is collected or sent.
pub fn is_inert(key: &str, file: &Value) -> bool {
    INERT.contains(&key)
        || SWITCHES.contains(&key) && key.split('.').fold(file, |at, part| &at[part]) == false
}
