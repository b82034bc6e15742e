//! Today's webhook takes over the Secrets and workloads that the release left.

use joiner_testbed::objects::{deployment, name};
use joiner_testbed::released::{Interface, read_fixture};
use joiner_testbed::{Cluster, ControlPlane, Process, eventually, free_port, http_get, until};
use serde_json::{Value, json};

use super::restore::{parse_objects, restore};

const GROUP: &str = "cloudwatch.aws.amazon.com";
const AGENTS: &str = "amazon-cloudwatch";
const SELECTION: &str = r#"{"restartPods": true, "customSelector": {"java":
    {"deployments": ["default/shop", "default/unrecorded"]}}}"#;

/// The object as the API server has it now.
fn current(plane: &ControlPlane, object: &Value) -> Value {
    let text = |value: &Value| value.as_str().unwrap().to_lowercase();
    let version = text(&object["apiVersion"]);
    let api = if version == "v1" { "api" } else { "apis" };
    let namespace = text(&object["metadata"]["namespace"]);
    let plural = text(&object["kind"]) + "s";
    plane
        .get(&format!(
            "/{api}/{version}/namespaces/{namespace}/{plural}/{}",
            name(object)
        ))
        .unwrap()
}

/// Has the API server send pods to the webhook, and trust only the authority of `secret`. The
/// webhook keeps no configuration of this name up to date.
fn send_pods_to(plane: &ControlPlane, port: u16, secret: &Value) {
    let hook = json!({
        "name": "pods.joiner.sh",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "NoneOnDryRun",
        "rules": [
            {
                "apiGroups": [""],
                "apiVersions": ["v1"],
                "resources": ["pods"],
                "operations": ["CREATE"],
            }
        ],
        "clientConfig": {
            "url": format!("https://127.0.0.1:{port}/mutate-v1-pod"),
            "caBundle": secret["data"]["ca.crt"],
        },
    });
    let configuration = json!({
        "apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration",
        "metadata": {"name": "released-authority"}, "webhooks": [hook],
    });
    plane.apply(&configuration.to_string());
}

/// A pod that asks for this Instrumentation, as it is after admission.
fn admitted_pod(plane: &ControlPlane, instrumentation: &str) -> String {
    let annotation =
        format!("--annotations=instrumentation.opentelemetry.io/inject-java={instrumentation}");
    let pod = format!("pod-{}", fastrand::u32(..));
    plane.kubectl(&[
        "run",
        &pod,
        "--image=example.com/app",
        &annotation,
        "--output=json",
    ])
}

#[test]
fn an_upgraded_webhook_keeps_its_certificates_and_restarts_no_pod() {
    let cluster = Cluster::new(
        ControlPlane::start_api_server(),
        env!("CARGO_BIN_EXE_joiner"),
    );
    cluster.kubectl(&["create", "namespace", AGENTS]);
    cluster.kubectl(&["create", "serviceaccount", "default"]);
    let mut objects = parse_objects(&read_fixture("webhook/cluster.yaml"));
    // A resource whose status is back has been reconciled by today's webhook.
    let mut resources = Vec::new();
    for object in objects
        .iter_mut()
        .filter(|it| it["status"]["observedGeneration"].is_number())
    {
        if object["apiVersion"] == format!("{GROUP}/v1alpha1") {
            resources.push((object.clone(), object["status"].take()));
        }
    }
    assert_eq!(resources.len(), 3);
    let mut unrecorded = deployment("unrecorded", 0, "1", "1Gi");
    unrecorded["metadata"]["namespace"] = "default".into();
    cluster.apply(&unrecorded.to_string());
    restore(&cluster, &objects);

    let [port, probes, metrics] = [(); 3].map(|()| free_port());
    let mut command = cluster.joiner(&[
        "webhook",
        "--bind-address=127.0.0.1",
        "--tls-name=127.0.0.1",
    ]);
    command.args([
        "--disable-leader-election",
        "--auto-monitor-config",
        SELECTION,
    ]);
    command
        .arg(format!("--webhook-port={port}"))
        .arg(format!("--metrics-port={metrics}"));
    command.arg(format!("--health-probe-port={probes}"));
    let _webhook = Process::spawn(&mut command, &cluster.folder().join("webhook.log"));
    until("the webhook", || {
        matches!(http_get(probes, "/readyz"), Some((200, _)))
    });

    send_pods_to(&cluster, port, &objects[0]);
    let pod = eventually("an injection under the released certificate", || {
        Some(admitted_pod(&cluster, "collector")).filter(|pod| pod.contains("initContainers"))
    });
    assert!(
        pod.contains("example.com/java:1") && pod.contains("parentbased_traceidratio"),
        "{pod}"
    );

    for (resource, released) in &resources {
        let status = eventually("a status", || {
            current(&cluster, resource).get("status").cloned()
        });
        let keys = |status| Interface::of_json(name(resource), status);
        keys(&status).assert_includes(&keys(released));
        assert_eq!(status["conditions"][0]["reason"], "Ready", "{status}");
    }
    // Workloads are restarted in the order of their names, so `shop` has had its turn by then.
    until(
        "a restart of the workload that has no record of its languages",
        || current(&cluster, &unrecorded)["metadata"]["generation"] != 1,
    );
    for released in &objects {
        let current = current(&cluster, released);
        let parts: &[&str] = match released["kind"].as_str() {
            // A successor may be added beside the certificate that is in use.
            Some("Secret") => &["/data/tls.crt", "/data/tls.key", "/data/version"],
            _ => &["/spec", "/data"],
        };
        for part in parts {
            assert_eq!(
                current.pointer(part),
                released.pointer(part),
                "{}",
                name(released)
            );
        }
    }

    assert_serves_released_series(&cluster, metrics);
}

/// A skipped pod and a workload that the API server refuses bring the last two metrics about.
fn assert_serves_released_series(plane: &ControlPlane, port: u16) {
    admitted_pod(plane, "missing");
    let refused = json!({
        "apiVersion": format!("{GROUP}/v1alpha1"), "kind": "DcgmExporter",
        "metadata": {"namespace": AGENTS, "name": "refused"},
        "spec": {"priorityClassName": "Not A Name"},
    });
    plane.apply(&refused.to_string());
    until("a failed write", || {
        current(plane, &refused)["status"]["conditions"][0]["reason"] == "WriteFailed"
    });
    Interface::of_scrape(&http_get(port, "/metrics").unwrap().1)
        .assert_includes_list("webhook-series");
}
