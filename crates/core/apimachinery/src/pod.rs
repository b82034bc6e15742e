//! Reads the parts of a Pod's JSON that more than one record is built from.
//!
//! Each consumer keeps its own compact record of a pod, since whole Pods take too much memory. What
//! a field means is decided here, so that the records agree.

use serde_json::Value;

use crate::json::{self, items, text};

/// The name of a CronJob's Job ends in its scheduled time, in minutes since 1970, which has this
/// many digits.
const SCHEDULE_DIGITS: usize = 8;

/// The three states that the kubelet reports for a container.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum ContainerState {
    Waiting,
    Running,
    Terminated,
}

impl ContainerState {
    /// Reads the state from a container's status, along with its details, such as `reason`.
    pub fn read(status: &Value) -> Option<(Self, &Value)> {
        let states = [
            ("running", Self::Running),
            ("waiting", Self::Waiting),
            ("terminated", Self::Terminated),
        ];
        states
            .into_iter()
            .map(|(key, state)| (state, &status["state"][key]))
            .find(|(_, details)| details.is_object())
    }
}

/// Iterates over the containers and then the init containers. The flag is true for an init
/// container.
pub fn containers(pod: &Value) -> impl Iterator<Item = (&Value, bool)> {
    with_init_flag(&pod["spec"]["containers"], &pod["spec"]["initContainers"])
}

/// Iterates over the statuses of the containers and then of the init containers, flagged as by
/// [`containers`].
pub fn container_statuses(pod: &Value) -> impl Iterator<Item = (&Value, bool)> {
    with_init_flag(
        &pod["status"]["containerStatuses"],
        &pod["status"]["initContainerStatuses"],
    )
}

fn with_init_flag<'a>(main: &'a Value, init: &'a Value) -> impl Iterator<Item = (&'a Value, bool)> {
    items(main)
        .map(|item| (item, false))
        .chain(items(init).map(|item| (item, true)))
}

/// Finds the status of the container, or init container, that has this name.
pub fn container_status<'a>(pod: &'a Value, name: &str, init: bool) -> Option<&'a Value> {
    let list = if init {
        "initContainerStatuses"
    } else {
        "containerStatuses"
    };
    items(&pod["status"][list]).find(|status| text(&status["name"]) == name)
}

/// Says whether an init container is a sidecar, which runs for as long as the pod does.
pub fn is_sidecar(init_container: &Value) -> bool {
    init_container["restartPolicy"] == "Always"
}

/// Says whether a pod in this phase has ended for good.
pub fn is_terminal(phase: &str) -> bool {
    matches!(phase, "Succeeded" | "Failed")
}

/// Reads `spec.nodeName`, which is empty until the pod is bound.
pub fn node_name(pod: &Value) -> &str {
    text(&pod["spec"]["nodeName"])
}

/// For the mirror of a static pod, returns the uid by which the kubelet knows it: the hash of its
/// manifest.
pub fn static_uid(pod: &Value) -> Option<&str> {
    pod["metadata"]["annotations"]["kubernetes.io/config.mirror"].as_str()
}

/// Returns the kind and name of the pod's workload. A static pod, or one without an owner, is its
/// own workload.
pub fn workload(pod: &Value) -> (&str, &str) {
    match json::owner(pod) {
        Some(owner) if owner["kind"] != "Node" => {
            workload_of(text(&owner["kind"]), text(&owner["name"]), |key| {
                pod["metadata"]["labels"][key].as_str()
            })
        }
        _ => ("Pod", json::name(pod)),
    }
}

/// Given the kind and name of a pod's owner, returns those of its workload. `label` reads the pod's
/// labels.
///
/// A Deployment, Rollout or CronJob is inferred from the owner's name, which saves a call to the
/// API server. The webhook names a service by this function and the agent names the services that
/// it calls, so the two agree.
pub fn workload_of<'a, 'b>(
    kind: &'a str,
    name: &'a str,
    label: impl Fn(&str) -> Option<&'b str>,
) -> (&'a str, &'a str) {
    let is_schedule =
        |end: &str| end.len() == SCHEDULE_DIGITS && end.bytes().all(|byte| byte.is_ascii_digit());
    match (kind, name.rsplit_once('-')) {
        ("ReplicaSet", Some((parent, end))) if label("pod-template-hash") == Some(end) => {
            ("Deployment", parent)
        }
        ("ReplicaSet", Some((parent, end))) if label("rollouts-pod-template-hash") == Some(end) => {
            ("Rollout", parent)
        }
        ("Job", Some((parent, end))) if is_schedule(end) => ("CronJob", parent),
        _ => (kind, name),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_workload_follows_from_the_owner_and_the_template_hash() {
        for (kind, name, expected) in [
            ("ReplicaSet", "my-web-5d9c", ("Deployment", "my-web")),
            ("ReplicaSet", "my-web", ("ReplicaSet", "my-web")),
            ("Job", "nightly-29000000", ("CronJob", "nightly")),
            ("Job", "migrate-2", ("Job", "migrate-2")),
            ("StatefulSet", "db", ("StatefulSet", "db")),
            ("Node", "a", ("Pod", "p")),
        ] {
            let owners = json!([{"kind": kind, "name": name}]);
            let labels = json!({"pod-template-hash": "5d9c"});
            let pod =
                json!({"metadata": {"name": "p", "labels": labels, "ownerReferences": owners}});
            assert_eq!(workload(&pod), expected);
        }
    }

    #[test]
    fn a_container_state_comes_with_its_details() {
        let status = json!({"state": {"waiting": {"reason": "ErrImagePull"}}});
        assert_eq!(
            ContainerState::read(&status),
            Some((ContainerState::Waiting, &status["state"]["waiting"]))
        );
        assert_eq!(ContainerState::read(&json!({"state": {}})), None);
    }
}
