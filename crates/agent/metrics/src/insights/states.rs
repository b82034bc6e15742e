//! Turns the conditions of a node and the states of a pod's containers into metric values.

use joiner_agent_base::pod::{Container, LocalPod, ResourceList};
use joiner_k8s_client::json::{condition_status, items};
use joiner_k8s_client::pod::ContainerState;
use serde_json::Value;

use super::usage::Measurements;

const OUT_OF_MEMORY: &str = "OOMKilled";

/// Returns the values for a Node's conditions and its number of pod slots.
pub fn of_node(node: &Value) -> Measurements {
    let mut values = Measurements::new();
    for (name, kind) in [
        ("status_condition_ready", "Ready"),
        ("status_condition_disk_pressure", "DiskPressure"),
        ("status_condition_memory_pressure", "MemoryPressure"),
        ("status_condition_pid_pressure", "PIDPressure"),
        ("status_condition_network_unavailable", "NetworkUnavailable"),
    ] {
        let status = Some(condition_status(node, kind)).filter(|status| !status.is_empty());
        values.extend(status.map(|status| (name, f64::from(status == "True"))));
    }
    if !values.is_empty() {
        let unknown =
            items(&node["status"]["conditions"]).any(|condition| condition["status"] == "Unknown");
        values.insert("status_condition_unknown", unknown.into());
    }
    for (name, key) in [
        ("status_capacity_pods", "capacity"),
        ("status_allocatable_pods", "allocatable"),
    ] {
        values.extend(
            ResourceList::read(&node["status"][key])
                .get("pods")
                .map(|pods| (name, pods)),
        );
    }
    values
}

fn in_state(pod: &LocalPod, state: ContainerState) -> f64 {
    pod.long_running_containers()
        .filter(|container| container.state == Some(state))
        .count() as f64
}

/// Returns how many containers a pod has, and how many of them run.
pub fn counts(pod: &LocalPod) -> Measurements {
    let all = pod.long_running_containers().count() as f64;
    Measurements::from([
        ("number_of_containers", all),
        (
            "number_of_running_containers",
            in_state(pod, ContainerState::Running),
        ),
    ])
}

/// Returns the values for a pod's phase and its containers' states. The metric of a reason is
/// present only while that reason applies.
pub fn of_pod(pod: &LocalPod) -> Measurements {
    let mut values = Measurements::from([
        ("status_ready", pod.ready.into()),
        ("status_scheduled", pod.scheduled.into()),
        ("status_running", (pod.phase == "Running").into()),
        ("status_pending", (pod.phase == "Pending").into()),
        ("status_failed", (pod.phase == "Failed").into()),
        ("status_succeeded", (pod.phase == "Succeeded").into()),
        (
            "status_unknown",
            (pod.phase == "Unknown" || pod.has_unknown_condition).into(),
        ),
        (
            "container_status_running",
            in_state(pod, ContainerState::Running),
        ),
        (
            "container_status_waiting",
            in_state(pod, ContainerState::Waiting),
        ),
        (
            "container_status_terminated",
            in_state(pod, ContainerState::Terminated),
        ),
    ]);
    for container in &pod.containers {
        let killed =
            was_killed(container).then_some("container_status_terminated_reason_oom_killed");
        for name in waiting_reason(container).into_iter().chain(killed) {
            *values.entry(name).or_default() += 1.0;
        }
    }
    values
}

/// Says whether the container has run out of memory. As in the CloudWatch agent, its last
/// termination counts for as long as it is the last.
fn was_killed(container: &Container) -> bool {
    container.last_reason == OUT_OF_MEMORY
        || container.state == Some(ContainerState::Terminated) && container.reason == OUT_OF_MEMORY
}

fn waiting_reason(container: &Container) -> Option<&'static str> {
    let name = match container.reason.as_str() {
        "CrashLoopBackOff" => "container_status_waiting_reason_crash_loop_back_off",
        "ErrImagePull" | "ImagePullBackOff" | "InvalidImageName" => {
            "container_status_waiting_reason_image_pull_error"
        }
        "StartError" => "container_status_waiting_reason_start_error",
        "CreateContainerError" => "container_status_waiting_reason_create_container_error",
        "CreateContainerConfigError" => {
            "container_status_waiting_reason_create_container_config_error"
        }
        _ => return None,
    };
    (container.state == Some(ContainerState::Waiting)).then_some(name)
}
