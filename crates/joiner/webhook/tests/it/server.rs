//! Tests the webhook as the real API server calls it, over TLS.

use std::collections::BTreeSet;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use joiner_testbed::{ControlPlane, eventually, free_port, http_get, until};
use joiner_webhook::{Certificates, InjectionSettings};
use serde_json::{Value, json};

use crate::harness::{
    Replica, add_namespace, await_calls, configure, create, install, issued, resource,
};
use crate::support::{annotations, env, languages, pod, with, with_env};

const LIFETIME: Duration = Duration::from_secs(36);

fn run(plane: &ControlPlane, namespace: &str, pod: &Value) -> Value {
    create(plane, pod, &["--namespace", namespace]).0.unwrap()
}

fn is_injected(plane: &ControlPlane) -> bool {
    languages(
        &create(
            plane,
            &pod("inject-java=true"),
            &["--namespace=shop", "--dry-run=server"],
        )
        .0
        .unwrap(),
    ) == ["java"]
}

fn secret(plane: &ControlPlane, key: &str) -> String {
    let secret = plane
        .get("/api/v1/namespaces/default/secrets/cert")
        .unwrap();
    String::from_utf8(
        BASE64_STANDARD
            .decode(secret["data"][key].as_str().unwrap())
            .unwrap(),
    )
    .unwrap()
}

fn check_languages(plane: &ControlPlane) {
    let images =
        json!({"python": {"image": "own/python:windows"}, "nodejs": {"image": "own/node:windows"}});
    plane.apply(&resource("Instrumentation", "default", "windows", images).to_string());
    for (language, os, wanted, loader, start) in [
        (
            "java",
            "linux",
            "true",
            "JAVA_TOOL_OPTIONS",
            " -javaagent:/otel",
        ),
        ("python", "linux", "true", "PYTHONPATH", "/otel"),
        (
            "nodejs",
            "linux",
            "true",
            "NODE_OPTIONS",
            " --require /otel",
        ),
        ("dotnet", "linux", "true", "CORECLR_PROFILER_PATH", "/otel"),
        (
            "java",
            "windows",
            "true",
            "JAVA_TOOL_OPTIONS",
            " -javaagent:/otel",
        ),
        (
            "python",
            "windows",
            "default/windows",
            "PYTHONPATH",
            r"C:\otel",
        ),
        (
            "nodejs",
            "windows",
            "default/windows",
            "NODE_OPTIONS",
            " --require /otel",
        ),
        (
            "dotnet",
            "windows",
            "true",
            "CORECLR_PROFILER_PATH",
            r"C:\otel",
        ),
    ] {
        let system = json!({"os": {"name": os}, "nodeSelector": {"kubernetes.io/os": os}});
        let stored = run(
            plane,
            "shop",
            &with(pod(&format!("inject-{language}={wanted}")), "/spec", system),
        );
        assert_eq!(languages(&stored), [language]);
        assert!(env(&stored)[loader].starts_with(start), "{stored}");
        assert_eq!(
            stored["spec"]["initContainers"][0]["command"][0],
            if os == "linux" { "cp" } else { "CMD" }
        );
        let copy = with(
            stored.clone(),
            "/metadata",
            json!({"name": null, "uid": null, "resourceVersion": null}),
        );
        assert_eq!(run(plane, "shop", &copy)["spec"], stored["spec"]);
    }
}

/// The namespace is new, annotated and restricted, and the pod has resources of its own and a
/// ConfigMap.
fn check_a_demanding_pod(plane: &ControlPlane) {
    let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
    add_namespace(
        plane,
        "strict",
        json!({"labels": labels, "annotations": annotations("inject-java=true")}),
    );
    plane.kubectl(&[
        "create",
        "configmap",
        "jvm",
        "--namespace=strict",
        "--from-literal=JAVA_TOOL_OPTIONS=-Xmx1g",
    ]);
    let context = json!({"runAsNonRoot": true, "runAsUser": 1000, "allowPrivilegeEscalation": false,
        "capabilities": {"drop": ["ALL"]}, "seccompProfile": {"type": "RuntimeDefault"}});
    let sources = json!([
        {"configMapRef": {"name": "jvm"}},
        {"configMapRef": {"name": "absent", "optional": true}},
    ]);
    let pod = with(
        pod(""),
        "/spec/containers/0",
        json!({"securityContext": context, "envFrom": sources}),
    );
    let stored = run(
        plane,
        "strict",
        &with(
            pod,
            "/spec",
            json!({"resources": {"limits": {"cpu": "10m"}}}),
        ),
    );
    assert!(env(&stored)["JAVA_TOOL_OPTIONS"].starts_with("$(JAVA_TOOL_OPTIONS) -javaagent:"));
}

/// The API server wants all of a pod's containers to be host processes, or none.
fn check_a_host_process(plane: &ControlPlane) {
    let context = json!({"securityContext": {"windowsOptions": {"hostProcess": true}}});
    let system = json!({"os": {"name": "windows"}, "hostNetwork": true});
    let pod = with(
        with(pod("inject-java=true"), "/spec/containers/0", context),
        "/spec",
        system,
    );
    assert_eq!(
        languages(
            &create(plane, &pod, &["--namespace=shop", "--dry-run=server"])
                .0
                .unwrap()
        ),
        ["java"]
    );
}

/// An Instrumentation may have a variable exactly if a pod may.
fn check_sources_of_variables(plane: &ControlPlane) {
    let field = |path| json!({"fieldRef": {"fieldPath": path}});
    for (source, is_valid) in [
        (field("status.hostIP"), true),
        (field("metadata.labels['app.kubernetes.io/name']"), true),
        (field("status.hostIp"), false),
        (field("metadata.labels"), false),
        (field("metadata.annotations['a b']"), false),
        (
            json!({"resourceFieldRef": {"resource": "limits.memory"}}),
            true,
        ),
        (json!({"resourceFieldRef": {"resource": "memory"}}), false),
        (
            json!({"secretKeyRef": {"name": "otel.keys", "key": "API_KEY"}}),
            true,
        ),
        (
            json!({"secretKeyRef": {"name": "otel_keys", "key": "API_KEY"}}),
            false,
        ),
        (json!({"configMapKeyRef": {"name": "otel"}}), false),
    ] {
        let variables = json!([{"name": "OTEL_A", "valueFrom": source}]);
        let objects = [
            resource("Instrumentation", "shop", "a", json!({"env": variables})),
            with_env(pod(""), variables),
        ];
        let taken = objects.map(|object| {
            create(plane, &object, &["--namespace=shop", "--dry-run=server"])
                .0
                .is_ok()
        });
        assert_eq!(taken, [is_valid; 2], "{source}");
    }
}

fn check_events(plane: &ControlPlane, replica: &Replica) {
    let skipped = with(
        pod("inject-java=true"),
        "/spec",
        json!({"securityContext": {"runAsNonRoot": true}}),
    );
    create(
        plane,
        &pod("inject-go=true"),
        &["--namespace=shop", "--dry-run=server"],
    )
    .0
    .unwrap();
    for _ in 0..2 {
        let (stored, warnings) = create(plane, &skipped, &["--namespace=shop"]);
        assert!(
            languages(&stored.unwrap()).is_empty() && warnings.contains("runAsNonRoot is set"),
            "{warnings}"
        );
    }
    run(
        plane,
        "shop",
        &with(
            pod("inject-java=absent"),
            "/metadata",
            json!({"name": "solo", "ownerReferences": null}),
        ),
    );
    let events = eventually("the Events", || {
        let line = |event: Value| {
            format!(
                "{} {} {}",
                event["type"], event["reason"], event["involvedObject"]["name"]
            )
        };
        let lines = plane
            .list("/api/v1/namespaces/shop/events")
            .into_iter()
            .map(line)
            .map(|line| line.replace('"', ""));
        Some(lines.collect::<BTreeSet<_>>())
            .filter(|lines| lines.iter().any(|line| line.ends_with("solo")))
    });
    let wanted = [
        "Normal AlreadyInstrumented web-5d9c",
        "Warning InstrumentationNotFound solo",
        "Warning RunAsNonRoot web-5d9c",
    ];
    assert_eq!(events, wanted.map(String::from).into());
    let metrics = http_get(replica.metrics_port, "/metrics").unwrap().1;
    for line in [
        r#"joiner_webhook_skips_total{reason="RunAsNonRoot"} 2"#,
        r#"joiner_webhook_injections_total{language="dotnet"} 2"#,
    ] {
        assert!(metrics.contains(line), "{metrics}");
    }
}

fn check_resources(plane: &ControlPlane) {
    let submit = |kind, spec| {
        create(
            plane,
            &resource(kind, "default", "a", spec),
            &["--dry-run=server"],
        )
    };
    let stored = submit("Instrumentation", json!({"sampler": {"type": "xray"}}))
        .0
        .unwrap();
    assert_eq!(
        stored["spec"]["python"]["resourceRequirements"]["limits"],
        json!({"cpu": "500m", "memory": "32Mi"})
    );
    let (stored, warnings) = submit(
        "AmazonCloudWatchAgent",
        json!({"config": "{}", "autoscaler": {"maxReplicas": 3}}),
    );
    let wanted = json!({
        "config": "{}",
        "autoscaler": {"maxReplicas": 3},
        "mode": "deployment",
        "replicas": 1,
        "managementState": "managed",
        "upgradeStrategy": "automatic",
    });
    assert_eq!(stored.unwrap()["spec"], wanted);
    assert!(
        warnings.contains("spec.autoscaler is not supported"),
        "{warnings}"
    );
    for (kind, spec, field) in [
        (
            "Instrumentation",
            json!({"sampler": {"type": "often"}}),
            "spec.sampler.type",
        ),
        ("AmazonCloudWatchAgent", json!({}), "spec.config"),
        (
            "AmazonCloudWatchAgent",
            json!({"config": "{\n\"a\" 1}"}),
            "line 2 column 5",
        ),
        (
            "AmazonCloudWatchAgent",
            json!({"config": "{}", "otelConfig": "a: ["}),
            "spec.otelConfig",
        ),
        (
            "AmazonCloudWatchAgent",
            json!({"config": "{}", "ports": [{"name": "A", "port": 1}]}),
            "spec.ports[0].name",
        ),
        (
            "AmazonCloudWatchAgent",
            json!({"config": "{}", "updateStrategy": {"type": "OnDelete"}}),
            "spec.updateStrategy",
        ),
    ] {
        let refusal = submit(kind, spec).0.unwrap_err();
        assert!(
            refusal.contains("denied") && refusal.contains(field),
            "{refusal}"
        );
    }
}

fn check_bad_requests(plane: &ControlPlane, port: u16) {
    let authorities =
        reqwest::Certificate::from_pem_bundle(secret(plane, "ca.crt").as_bytes()).unwrap();
    let client = reqwest::blocking::Client::builder()
        .no_proxy()
        .pool_max_idle_per_host(0)
        .tls_certs_only(authorities)
        .build()
        .unwrap();
    let post = |path: &str, body: String| {
        client
            .post(format!("https://127.0.0.1:{port}{path}"))
            .body(body)
            .send()
            .unwrap()
    };
    assert_eq!(post("/mutate-v1-pod", "[".repeat(10_000)).status(), 400);
    assert_eq!(
        post("/mutate-v1-pod", " ".repeat((7 << 20) + 1)).status(),
        413
    );
    let paths = [
        "/mutate-v1-pod",
        "/mutate-cloudwatch-aws-amazon-com-v1alpha1-amazoncloudwatchagent",
    ];
    for object in [
        json!(null),
        json!([]),
        json!({"spec": 1}),
        json!({"spec": {"containers": [[]]}, "metadata": []}),
    ] {
        let review = json!({
            "request": {"uid": "u", "operation": "CREATE", "namespace": "shop", "object": object},
        });
        for path in paths {
            let answer: Value = post(path, review.to_string()).json().unwrap();
            assert_eq!(
                (&answer["response"]["allowed"], &answer["response"]["uid"]),
                (&json!(true), &json!("u"))
            );
        }
    }
}

#[test]
fn pods_are_injected_through_a_rotation_and_admitted_when_the_webhook_is_down() {
    let plane = ControlPlane::start_api_server();
    let port = free_port();
    let kubeconfig = install(&plane, port);
    add_namespace(&plane, "shop", json!({}));
    let [called, other] = [port, free_port()].map(|port| {
        Replica::start(
            &kubeconfig,
            port,
            issued(LIFETIME),
            InjectionSettings::default(),
        )
    });
    let first_authority = secret(&plane, "ca.crt");
    await_calls(&plane);
    check_languages(&plane);
    check_a_demanding_pod(&plane);
    check_a_host_process(&plane);
    check_events(&plane, &called);
    check_resources(&plane);
    check_sources_of_variables(&plane);
    check_bad_requests(&plane, port);
    until("the first authority to be dropped", || {
        assert!(is_injected(&plane), "a pod was missed");
        !secret(&plane, "ca.crt").contains(&first_authority)
    });

    configure(&plane, port);
    plane.kubectl(&["delete", "secret", "cert"]);
    until("trust to be restored", || {
        plane
            .get("/api/v1/namespaces/default/secrets/cert")
            .is_some()
            && is_injected(&plane)
    });
    std::thread::scope(|scope| drop([called, other].map(|replica| scope.spawn(|| replica.stop()))));
    let stored = run(&plane, "shop", &pod("inject-java=true"));
    assert!(languages(&stored).is_empty());
    check_a_folder(&plane, &kubeconfig, port);
}

/// As under cert-manager, the files change and something else keeps the `caBundle`.
fn check_a_folder(plane: &ControlPlane, kubeconfig: &std::path::Path, port: u16) {
    let folder = tempfile::tempdir().unwrap();
    let renew = || {
        let own = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
        std::fs::write(folder.path().join("tls.crt"), own.cert.pem()).unwrap();
        std::fs::write(
            folder.path().join("tls.key"),
            own.signing_key.serialize_pem(),
        )
        .unwrap();
        let hook = json!({
            "name": "pod.joiner.sh",
            "clientConfig": {"caBundle": BASE64_STANDARD.encode(own.cert.pem())},
        });
        plane.kubectl(&[
            "patch",
            "mutatingwebhookconfiguration",
            "joiner",
            "--patch",
            &json!({"webhooks": [hook]}).to_string(),
        ]);
    };
    renew();
    let replica = Replica::start(
        kubeconfig,
        port,
        Certificates::Folder(folder.path().into()),
        InjectionSettings::default(),
    );
    until("the folder's certificate", || is_injected(plane));
    renew();
    until("its successor", || is_injected(plane));
    replica.stop();
}
