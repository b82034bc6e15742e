//! Works out a resource's status from its workload.

use joiner_k8s_client::json::{entries, items, text};
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

/// The reason of the `Ready` condition. The condition is true only for [`Self::Ready`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ReadyReason {
    Ready,
    Progressing,
    OtherNamespace,
    Invalid,
    NoCertificate,
    NameInUse,
    WriteFailed,
}

impl ReadyReason {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Ready => "Ready",
            Self::Progressing => "Progressing",
            Self::OtherNamespace => "OtherNamespace",
            Self::Invalid => "Invalid",
            Self::NoCertificate => "NoCertificate",
            Self::NameInUse => "NameInUse",
            Self::WriteFailed => "WriteFailed",
        }
    }
}

/// The reason and message of the `Ready` condition.
pub type Readiness = (ReadyReason, String);

/// Builds the status. The `notes` are added to the message, and do not keep the resource from being
/// ready.
pub fn status(resource: &Value, workload: Result<&Value, &Readiness>, notes: &[String]) -> Value {
    let mut status = json!({"observedGeneration": resource["metadata"]["generation"]});
    let (reason, message) = match workload {
        Ok(workload) => describe(workload, &mut status),
        Err(readiness) => readiness.clone(),
    };
    let holds = if reason == ReadyReason::Ready {
        "True"
    } else {
        "False"
    };
    let before = items(&resource["status"]["conditions"])
        .find(|own| own["type"] == "Ready" && own["status"] == holds);
    let since = before.map_or_else(
        || format!("{:.0}", Timestamp::now()).into(),
        |own| own["lastTransitionTime"].clone(),
    );
    let message = [&[message], notes].concat().join("; ");
    status["conditions"] = json!([
        {
            "type": "Ready",
            "status": holds,
            "reason": reason.as_str(),
            "message": message,
            "lastTransitionTime": since,
            "observedGeneration": resource["metadata"]["generation"],
        }
    ]);
    status
}

fn describe(workload: &Value, status: &mut Value) -> Readiness {
    let spec = &workload["spec"];
    let seen = &workload["status"];
    let counts = match workload["kind"] == "DaemonSet" {
        true => [
            &seen["desiredNumberScheduled"],
            &seen["numberReady"],
            &seen["updatedNumberScheduled"],
        ],
        false => [
            &spec["replicas"],
            &seen["readyReplicas"],
            &seen["updatedReplicas"],
        ],
    };
    let [wanted, ready, updated] = counts.map(|count| count.as_u64().unwrap_or(0));
    let labels = entries(&spec["selector"]["matchLabels"])
        .map(|(key, value)| format!("{key}={}", text(value)));
    let image = text(&spec["template"]["spec"]["containers"][0]["image"]);
    status["image"] = image.into();
    status["version"] = crate::fields::image_tag(image).into();
    status["scale"] = json!({"replicas": wanted, "statusReplicas": format!("{ready}/{wanted}"),
        "selector": labels.collect::<Vec<_>>().join(",")});
    let done = seen["observedGeneration"] == workload["metadata"]["generation"]
        && ready.min(updated) >= wanted;
    (
        if done {
            ReadyReason::Ready
        } else {
            ReadyReason::Progressing
        },
        format!("{ready} of {wanted} pods are ready"),
    )
}
