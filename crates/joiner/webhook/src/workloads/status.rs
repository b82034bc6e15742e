//! A resource's status.

use joiner_k8s_client::json::{entries, items, text};
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

/// The reason and message of a `Ready` condition that is false.
pub type Fault = (&'static str, String);

/// `notes` are worth telling, and keep nothing from being ready.
pub fn status(resource: &Value, workload: Result<&Value, &Fault>, notes: &[String]) -> Value {
    let mut status = json!({"observedGeneration": resource["metadata"]["generation"]});
    let (reason, message) = match workload {
        Ok(workload) => describe(workload, &mut status),
        Err(fault) => fault.clone(),
    };
    let holds = if reason == "Ready" { "True" } else { "False" };
    let before = items(&resource["status"]["conditions"]).find(|own| own["type"] == "Ready" && own["status"] == holds);
    let since =
        before.map_or_else(|| format!("{:.0}", Timestamp::now()).into(), |own| own["lastTransitionTime"].clone());
    let message = [&[message], notes].concat().join("; ");
    status["conditions"] = json!([{"type": "Ready", "status": holds, "reason": reason, "message": message,
        "lastTransitionTime": since, "observedGeneration": resource["metadata"]["generation"]}]);
    status
}

fn describe(workload: &Value, status: &mut Value) -> Fault {
    let spec = &workload["spec"];
    let seen = &workload["status"];
    let counts = match workload["kind"] == "DaemonSet" {
        true => [&seen["desiredNumberScheduled"], &seen["numberReady"], &seen["updatedNumberScheduled"]],
        false => [&spec["replicas"], &seen["readyReplicas"], &seen["updatedReplicas"]],
    };
    let [wanted, ready, updated] = counts.map(|count| count.as_u64().unwrap_or(0));
    let labels = entries(&spec["selector"]["matchLabels"]).map(|(key, value)| format!("{key}={}", text(value)));
    let image = text(&spec["template"]["spec"]["containers"][0]["image"]);
    status["image"] = image.into();
    status["version"] = crate::fields::image_tag(image).into();
    status["scale"] = json!({"replicas": wanted, "statusReplicas": format!("{ready}/{wanted}"),
        "selector": labels.collect::<Vec<_>>().join(",")});
    let done = seen["observedGeneration"] == workload["metadata"]["generation"] && ready.min(updated) >= wanted;
    (if done { "Ready" } else { "Progressing" }, format!("{ready} of {wanted} pods are ready"))
}
