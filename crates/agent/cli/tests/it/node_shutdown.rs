//! A node's graceful shutdown and a rollout of the agent, played with signals and a real API server.

use joiner_testbed::{ControlPlane, Process, eventually, until};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::running::Site;

fn set_status(plane: &ControlPlane, object: &str, status: &Value) {
    let patch = json!({"status": status}).to_string();
    plane.kubectl(&[
        "patch",
        object,
        "--subresource=status",
        "--type=merge",
        "--patch",
        &patch,
    ]);
}

fn set_state(plane: &ControlPlane, pod: &str, state: &Value) {
    let container = json!({
        "name": "app",
        "image": "app",
        "imageID": "app@sha256:ab",
        "ready": false,
        "restartCount": 0,
        "state": state,
    });
    let status = json!({"containerStatuses": [container]});
    set_status(plane, &format!("pod/{pod}"), &status);
}

/// Runs a pod on the node, and returns its uid. Its grace period outlasts any test.
fn run_pod(plane: &ControlPlane, name: &str, class: Option<&str>) -> String {
    let pod = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name},
        "spec": {
            "nodeName": "n",
            "priorityClassName": class,
            "terminationGracePeriodSeconds": 3600,
            "containers": [{"name": "app", "image": "app"}],
        },
    });
    plane.apply(&pod.to_string());
    set_state(plane, name, &json!({"running": {}}));
    plane.kubectl(&["get", "pod", name, "--output=jsonpath={.metadata.uid}"])
}

#[test]
fn a_rollout_waits_for_no_pod_and_a_shutdown_for_the_last_line_of_each_ordinary_one() {
    let plane = ControlPlane::start_api_server();
    let site = Site::new();
    let rules = json!([{"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]},
        {"apiGroups": [""], "resources": ["nodes"], "verbs": ["get"]}]);
    let kubeconfig = plane.account("default", rules);
    plane.apply(r#"{"apiVersion": "v1", "kind": "Node", "metadata": {"name": "n"}}"#);
    run_pod(&plane, "dns", Some("system-cluster-critical"));
    let uid = run_pod(&plane, "slow", None);
    let slow = site.node.container_of("default", "slow", &uid);
    let config = (site.node).config(&json!({"logs": {"force_flush_interval": 3600}}));
    let start = |pod: &str| -> Process {
        run_pod(&plane, pod, None);
        let mut command = site.command(&["--config", config.to_str().unwrap(), "--kubeconfig"]);
        let agent = site.spawn(command.arg(&kubeconfig).env("HOSTNAME", pod));
        slow.write(&format!("seen by {pod}"));
        site.wait_for(&format!("seen by {pod}"));
        agent
    };

    let mut old = start("agent-old");
    plane.kubectl(&["delete", "pod", "agent-old", "--wait=false"]);
    assert!(old.terminate().success());
    plane.kubectl(&["delete", "pod", "agent-old", "--force"]);

    let mut agent = start("agent-new");
    let ready = json!({"type": "Ready", "status": "False", "message": "[PLEG is late, node is shutting down]"});
    set_status(&plane, "node/n", &json!({"conditions": [ready]}));
    agent.signal(Signal::SIGTERM);
    until("the agent to stay", || {
        agent.log().contains("the node is shutting down")
    });
    // The kubelet may kill the agent at any time now, so no line waits for the flush interval.
    for number in 1..=40 {
        slow.write(&format!("stopping {number}."));
        if number % 10 == 0 && number < 40 {
            site.wait_for(&format!("stopping {number}."));
        }
    }
    assert!(agent.exit_status().is_none());
    set_state(&plane, "slow", &json!({"terminated": {"exitCode": 0}}));
    assert!(eventually("the agent to stop", || agent.exit_status()).success());
    let stopping = (1..=40).map(|number| format!("stopping {number}."));
    assert_eq!(site.logs()[2..], Vec::from_iter(stopping));
}
