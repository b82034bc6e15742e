//! Resources become workloads, which Kubernetes' own controllers then run.

use std::time::Duration;

use joiner_testbed::{ControlPlane, eventually, free_port, until};
use joiner_webhook::InjectionSettings;
use serde_json::{Value, json};

use crate::harness::{AGENTS, GROUP, Replica, await_calls, create, install, issued, resource};
use crate::support::{env, languages};

const AGENT: &str = "AmazonCloudWatchAgent";

fn path(plural: &str, name: &str) -> String {
    let api = if plural.ends_with("sets") || plural == "deployments" {
        "apis/apps"
    } else {
        "api"
    };
    format!("/{api}/v1/namespaces/{AGENTS}/{plural}/{name}")
}

fn status_with(plane: &ControlPlane, resource: &Value, reason: &str) -> Value {
    let kind = resource["kind"].as_str().unwrap().to_lowercase();
    let metadata = &resource["metadata"];
    let [namespace, name] = ["namespace", "name"].map(|field| metadata[field].as_str().unwrap());
    eventually(&format!("{name} to be {reason}"), || {
        let stored = plane.get(&format!(
            "/apis/{GROUP}/v1alpha1/namespaces/{namespace}/{kind}s/{name}"
        ))?;
        let current = stored["status"]["observedGeneration"] == stored["metadata"]["generation"];
        (current && stored["status"]["conditions"][0]["reason"] == reason)
            .then(|| stored["status"].clone())
    })
}

#[track_caller]
fn applied(plane: &ControlPlane, resource: Value, reason: &str) -> Value {
    plane.apply(&resource.to_string());
    status_with(plane, &resource, reason)
}

fn deployment(namespace: &str, name: &str, container: Value) -> Value {
    json!({
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"namespace": namespace, "name": name},
        "spec": {
            "selector": {"matchLabels": {"app": name}},
            "template": {
                "metadata": {"labels": {"app": name}},
                "spec": {"containers": [container]},
            },
        },
    })
}

/// Waits until a DaemonSet has made `count` pods, and returns their nodes.
fn nodes_of(plane: &ControlPlane, name: &str, count: usize) -> Vec<String> {
    const NODE: &str = "/spec/affinity/nodeAffinity/\
                        requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms/0/\
                        matchFields/0/values/0";
    until(name, || {
        plane
            .get(&path("daemonsets", name))
            .is_some_and(|own| own["status"]["currentNumberScheduled"] == count)
    });
    let pods = plane.list(&format!(
        "/api/v1/namespaces/{AGENTS}/pods?labelSelector=app.kubernetes.io/name%3D{name}"
    ));
    let mut nodes: Vec<_> = pods
        .iter()
        .filter_map(|pod| Some(pod.pointer(NODE)?.as_str()?.to_owned()))
        .collect();
    nodes.sort();
    nodes
}

fn check_exporters(plane: &ControlPlane) {
    for (name, key, value) in [
        (
            "gpu",
            "karpenter.k8s.aws/instance-gpu-manufacturer",
            "nvidia",
        ),
        ("amd", "karpenter.k8s.aws/instance-gpu-manufacturer", "amd"),
        (
            "neuron",
            "karpenter.k8s.aws/instance-accelerator-manufacturer",
            "aws",
        ),
        ("listed", "node.kubernetes.io/instance-type", "inf1.xlarge"),
    ] {
        let labels = json!({"kubernetes.io/os": "linux", key: value});
        plane.apply(
            &json!({
                "apiVersion": "v1",
                "kind": "Node",
                "metadata": {"name": name, "labels": labels},
            })
            .to_string(),
        );
    }
    let rule = json!({
        "key": "node.kubernetes.io/instance-type",
        "operator": "In",
        "values": ["inf1.xlarge"],
    });
    let required = json!({
        "requiredDuringSchedulingIgnoredDuringExecution": {
            "nodeSelectorTerms": [{"matchExpressions": [rule]}],
        },
    });
    let spec = json!({
        "image": "mirror/neuron:7",
        "affinity": {"nodeAffinity": required},
        "args": {"port": "8001"},
    });
    let status = applied(
        plane,
        resource("NeuronMonitor", AGENTS, "neuron-monitor", spec),
        "Progressing",
    );
    assert_eq!(
        [&status["image"], &status["version"]],
        ["mirror/neuron:7", "7"]
    );
    applied(
        plane,
        resource("DcgmExporter", AGENTS, "dcgm-exporter", json!({})),
        "Progressing",
    );
    assert_eq!(nodes_of(plane, "dcgm-exporter", 1), ["gpu"]);
    assert_eq!(nodes_of(plane, "neuron-monitor", 2), ["listed", "neuron"]);

    let template =
        || plane.get(&path("daemonsets", "dcgm-exporter")).unwrap()["spec"]["template"].take();
    let before = template();
    assert_eq!(
        before["spec"]["containers"][0]["args"],
        json!(["--web-config-file=/etc/dcgm-exporter/web-config.yaml"])
    );
    assert_eq!(
        before["spec"]["volumes"][2]["secret"]["secretName"],
        "exporters"
    );
    let service = plane
        .get(&path("services", "dcgm-exporter-service"))
        .unwrap();
    assert_eq!(
        (
            &service["spec"]["internalTrafficPolicy"],
            &service["spec"]["ports"][0]["port"]
        ),
        (&json!("Local"), &json!(9400))
    );
    plane.kubectl(&["delete", "secret", "exporters", "--namespace", AGENTS]);
    until("a new certificate to replace the pods", || {
        template()["metadata"] != before["metadata"]
    });
}

fn check_an_agent(plane: &ControlPlane) {
    let config = json!({
        "metrics": {"metrics_collected": {"statsd": {"service_address": ":9125"}}},
        "logs": {"metrics_collected": {"prometheus": {}}},
        "traces": {"traces_collected": {"xray": {}, "application_signals": {}}},
    });
    let spec = |mode, replicas| {
        let scrape = json!({"config": {"scrape_configs": []}});
        json!({
            "mode": mode,
            "replicas": replicas,
            "image": "cw:1",
            "config": config.to_string(),
            "prometheus": scrape,
            "ingress": {"type": "route"},
        })
    };
    let status = applied(
        plane,
        resource(AGENT, AGENTS, "cw", spec("deployment", 2)),
        "Progressing",
    );
    assert_eq!(
        status["conditions"][0]["message"],
        "0 of 2 pods are ready; spec.ingress is ignored"
    );
    let ports = plane.get(&path("services", "cw")).unwrap()["spec"]["ports"].take();
    let ports: Vec<_> = ports
        .as_array()
        .unwrap()
        .iter()
        .map(|port| format!("{}/{}", port["port"], port["protocol"].as_str().unwrap()))
        .collect();
    assert_eq!(
        ports,
        ["9125/UDP", "4315/TCP", "4316/TCP", "2000/TCP", "2000/UDP"]
    );
    let stored = plane.get(&path("configmaps", "cw")).unwrap();
    assert!(
        stored["data"]["cwagentconfig.json"]
            .as_str()
            .unwrap()
            .contains("/etc/prometheusconfig/prometheus.yaml")
    );

    plane.kubectl(&[
        "set",
        "image",
        "deployment/cw",
        "otc-container=edited",
        "--namespace",
        AGENTS,
    ]);
    plane.kubectl(&["delete", "service", "cw-headless", "--namespace", AGENTS]);
    until("the edits to be undone", || {
        let image = plane.get(&path("deployments", "cw")).unwrap()["spec"]["template"]["spec"]
            ["containers"][0]["image"]
            .take();
        image == "cw:1" && plane.get(&path("services", "cw-headless")).is_some()
    });
    let status = applied(
        plane,
        resource(AGENT, AGENTS, "cw", spec("statefulset", 0)),
        "Ready",
    );
    assert_eq!(status["scale"]["statusReplicas"], "0/0");
    assert!(
        plane.get(&path("deployments", "cw")).is_none()
            && plane.get(&path("statefulsets", "cw")).is_some()
    );
}

fn check_what_belongs_to_others(plane: &ControlPlane) {
    let spec = json!({"config": r#"{"logs": {"metrics_collected": {"emf": {}}}}"#, "replicas": 0});
    applied(
        plane,
        resource(AGENT, "default", "far", spec.clone()),
        "OtherNamespace",
    );
    plane.kubectl(&[
        "create",
        "service",
        "clusterip",
        "shared",
        "--tcp=1",
        "--namespace",
        AGENTS,
    ]);
    plane
        .apply(&deployment(AGENTS, "taken", json!({"name": "app", "image": "theirs"})).to_string());
    applied(
        plane,
        resource(AGENT, AGENTS, "taken", spec.clone()),
        "NameInUse",
    );
    let status = applied(plane, resource(AGENT, AGENTS, "shared", spec), "Ready");
    assert!(
        status["conditions"][0]["message"]
            .as_str()
            .unwrap()
            .ends_with("the Service shared belongs to something else")
    );
    assert_eq!(
        plane.get(&path("services", "shared")).unwrap()["spec"]["ports"][0]["port"],
        1
    );
    assert_eq!(
        plane.get(&path("deployments", "taken")).unwrap()["metadata"]["generation"],
        1
    );
    let broken = resource(
        AGENT,
        AGENTS,
        "broken",
        json!({"config": "{}", "volumes": [{"name": "Not A Name"}]}),
    );
    assert!(
        applied(plane, broken, "WriteFailed")["conditions"][0]["message"]
            .as_str()
            .unwrap()
            .contains("Not A Name")
    );
}

/// Creates a workload as the CloudWatch operator would have, before the webhook ran.
fn leave_a_workload_behind(plane: &ControlPlane) -> Value {
    let owner = create(
        plane,
        &resource(AGENT, AGENTS, "old", json!({"config": "{}"})),
        &[],
    )
    .0
    .unwrap();
    let mut old = deployment(
        AGENTS,
        "old",
        json!({"name": "otc-container", "image": "old", "env": [{"name": "STALE"}]}),
    );
    old["metadata"]["ownerReferences"] = json!([
        {
            "apiVersion": owner["apiVersion"],
            "kind": AGENT,
            "name": "old",
            "uid": owner["metadata"]["uid"],
            "controller": true,
        }
    ]);
    create(plane, &old, &["--field-manager=manager"]).0.unwrap()
}

fn check_the_takeover(plane: &ControlPlane, before: &Value) {
    status_with(
        plane,
        &resource(AGENT, AGENTS, "old", json!({})),
        "Progressing",
    );
    let after = plane.get(&path("deployments", "old")).unwrap();
    assert_eq!(
        (&after["metadata"]["uid"], &after["spec"]["selector"]),
        (&before["metadata"]["uid"], &before["spec"]["selector"])
    );
    assert_eq!(
        env(&after["spec"]["template"])
            .into_keys()
            .collect::<Vec<_>>(),
        ["POD_NAME"]
    );
}

fn serve(plane: &ControlPlane, name: &str) {
    plane.kubectl(&["create", "service", "clusterip", name, "--tcp=80"]);
    plane.apply(&deployment("default", name, json!({"name": "app", "image": "web"})).to_string());
}

fn check_restarts(plane: &ControlPlane) {
    let get = |name| {
        plane
            .get(&format!(
                "/apis/apps/v1/namespaces/default/deployments/{name}"
            ))
            .unwrap()
    };
    for name in ["earlier", "later"] {
        until(name, || {
            let pods = plane.list(&format!(
                "/api/v1/namespaces/default/pods?labelSelector=app%3D{name}"
            ));
            pods.iter()
                .any(|pod| languages(pod) == ["python"] && env(pod)["OTEL_SERVICE_NAME"] == name)
        });
    }
    assert_eq!(
        get("earlier")["metadata"]["annotations"]["instrumentation.joiner.sh/selected"],
        "python"
    );
    for name in ["later", "unserved"] {
        assert!(
            get(name)["spec"]["template"]["metadata"]["annotations"].is_null(),
            "{name} was restarted"
        );
    }
}

#[test]
fn resources_become_workloads_and_selected_workloads_are_restarted() {
    let plane = ControlPlane::start();
    let port = free_port();
    let kubeconfig = install(&plane, port);
    serve(&plane, "earlier");
    plane.apply(
        &deployment(
            "default",
            "unserved",
            json!({"name": "app", "image": "web"}),
        )
        .to_string(),
    );
    let left_behind = leave_a_workload_behind(&plane);
    let selection = r#"{"monitorAllServices": true, "languages": ["python"], "restartPods": true}"#
        .parse()
        .unwrap();
    let replica = Replica::start(
        &kubeconfig,
        port,
        issued(Duration::from_hours(1)),
        InjectionSettings {
            selection,
            ..InjectionSettings::default()
        },
    );
    await_calls(&plane);
    check_the_takeover(&plane, &left_behind);
    // Creation times are in whole seconds, and this one must be later than the webhook's start.
    std::thread::sleep(Duration::from_secs(1));
    serve(&plane, "later");
    check_an_agent(&plane);
    check_what_belongs_to_others(&plane);
    check_exporters(&plane);
    check_restarts(&plane);
    replica.stop();
}
