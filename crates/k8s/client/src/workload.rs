//! A pod's workload, told from the name of its owner, which spares a call. The webhook names a service by this and
//! the agent its callees, so the two must agree.

/// A CronJob's Job ends in the minutes since 1970.
const SCHEDULE_DIGITS: usize = 8;

/// The kind and name of what made the owner, or else the owner's own. `label` reads the pod's labels.
pub fn workload_of<'a, 'b>(
    kind: &'a str,
    name: &'a str,
    label: impl Fn(&str) -> Option<&'b str>,
) -> (&'a str, &'a str) {
    let is_schedule = |end: &str| end.len() == SCHEDULE_DIGITS && end.bytes().all(|byte| byte.is_ascii_digit());
    match (kind, name.rsplit_once('-')) {
        ("ReplicaSet", Some((parent, end))) if label("pod-template-hash") == Some(end) => ("Deployment", parent),
        ("ReplicaSet", Some((parent, end))) if label("rollouts-pod-template-hash") == Some(end) => ("Rollout", parent),
        ("Job", Some((parent, end))) if is_schedule(end) => ("CronJob", parent),
        _ => (kind, name),
    }
}
