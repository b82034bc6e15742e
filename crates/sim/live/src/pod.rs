//! Does to a pod what its kubelet would do, but runs no container.

use std::time::Duration;

use joiner_k8s_client::json::{self, items, text};
use joiner_k8s_client::pod::is_terminal;
use joiner_model::Timestamp;
use kube::api::{DeleteParams, Preconditions};
use serde_json::{Value, json};

use crate::api::{Api, pods, retry};

/// A pod takes this long to start or to stop, so that disruption budgets have something to hold
/// back.
const DELAY: Duration = Duration::from_millis(500);

/// What a kubelet has yet to do to a pod.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PodAction {
    Start,
    Stop,
}

impl PodAction {
    pub fn of(pod: &Value) -> Option<Self> {
        if json::is_deleting(pod) {
            Some(Self::Stop)
        } else if json::condition_status(pod, "Ready") == "True"
            || is_terminal(text(&pod["status"]["phase"]))
        {
            None
        } else {
            Some(Self::Start)
        }
    }

    pub async fn run(self, api: &Api, pod: &Value) {
        let pods = pods().in_namespace(json::namespace(pod));
        let name = json::name(pod);
        tokio::time::sleep(DELAY).await;
        match self {
            Self::Start => {
                let patch = json!({"metadata": {"uid": json::uid(pod)}, "status": running(pod)});
                retry(name, || api.patch_status(&pods, name, &patch)).await;
            }
            Self::Stop => {
                let this_one = Preconditions {
                    uid: Some(json::uid(pod).to_owned()),
                    resource_version: None,
                };
                let params = DeleteParams::default()
                    .grace_period(0)
                    .preconditions(this_one);
                retry(name, || api.delete(&pods, name, &params)).await;
            }
        }
    }
}

fn running(pod: &Value) -> Value {
    let now = Timestamp::now();
    let conditions = ["Initialized", "ContainersReady", "Ready"]
        .map(|kind| json!({"type": kind, "status": "True", "lastTransitionTime": now}));
    let started = |container: &Value| {
        json!({
            "name": container["name"],
            "image": container["image"],
            "imageID": "",
            "restartCount": 0,
            "ready": true,
            "started": true,
            "state": {"running": {"startedAt": now}},
        })
    };
    let containers: Vec<Value> = items(&pod["spec"]["containers"]).map(started).collect();
    json!({
        "phase": "Running",
        "startTime": now,
        "conditions": conditions,
        "containerStatuses": containers,
    })
}
