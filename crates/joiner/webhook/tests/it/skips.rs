//! Tests which pods are left as they are, and which Instrumentations are refused.

use joiner_webhook::inject::SkipReason;
use joiner_webhook::instrumentation::validate;
use serde_json::json;

use crate::support::{Shop, languages, pod, variables, with, with_env};

#[test]
fn each_skip_leaves_the_pod_unchanged_and_gives_its_reason() {
    let java = || pod("inject-java=true");
    let spec = |fields| with(java(), "/spec", fields);
    let container = |fields| with(java(), "/spec/containers/0", fields);
    let indirect = |name| {
        with_env(
            java(),
            json!([{"name": name, "valueFrom": {"secretKeyRef": {"key": "k"}}}]),
        )
    };
    let windows = json!({"nodeSelector": {"kubernetes.io/os": "windows"}});
    let mut shop =
        Shop::new("").instrumentation("other", "bad", json!({"java": {"volumeLimitSize": "much"}}));
    shop.context
        .config_maps
        .insert("denied".into(), Err("forbidden".into()));
    for (pod, reason) in [
        (shop.injected(&java()), SkipReason::AlreadyInstrumented),
        (
            with_env(
                pod("inject-dotnet=true"),
                variables(&[("OTEL_DOTNET_AUTO_HOME", "/x")]),
            ),
            SkipReason::AlreadyInstrumented,
        ),
        (
            spec(json!({"initContainers": [{"name": "otc-container"}]})),
            SkipReason::CollectorSidecar,
        ),
        (
            spec(json!({"priorityClassName": "system-node-critical"})),
            SkipReason::NodeCritical,
        ),
        (
            spec(json!({"securityContext": {"runAsNonRoot": true}})),
            SkipReason::RunAsNonRoot,
        ),
        (
            container(json!({"securityContext": {"runAsNonRoot": true}})),
            SkipReason::RunAsNonRoot,
        ),
        (
            spec(json!({"volumes": [{"name": "opentelemetry-auto-instrumentation-java"}]})),
            SkipReason::NameInUse,
        ),
        (
            container(json!({"volumeMounts": [{"mountPath": "/otel-auto-instrumentation-java/"}]})),
            SkipReason::NameInUse,
        ),
        (
            container(json!({"envFrom": [{"configMapRef": {"name": "denied"}}]})),
            SkipReason::ConfigMapUnreadable,
        ),
        (indirect("JAVA_TOOL_OPTIONS"), SkipReason::ValueFrom),
        (
            indirect("OTEL_EXPORTER_OTLP_ENDPOINT"),
            SkipReason::OtherEndpoint,
        ),
        (
            with_env(
                java(),
                variables(&[("OTEL_EXPORTER_OTLP_LOGS_ENDPOINT", "https://vendor")]),
            ),
            SkipReason::OtherEndpoint,
        ),
        (
            with(pod("inject-python=true"), "/spec", windows),
            SkipReason::NoWindowsImage,
        ),
        (
            pod("inject-dotnet=true otel-dotnet-auto-runtime=plan9"),
            SkipReason::UnsupportedRuntime,
        ),
        (pod("inject-go=true"), SkipReason::UnsupportedLanguage),
        (
            pod("inject-java=absent"),
            SkipReason::InstrumentationNotFound,
        ),
        (
            pod("inject-java=other/bad"),
            SkipReason::InstrumentationInvalid,
        ),
    ] {
        assert_eq!(shop.admit(&pod), (pod, vec![reason]));
    }
    let crowded = shop
        .instrumentation("shop", "a", json!({}))
        .instrumentation("shop", "b", json!({}));
    assert_eq!(
        crowded.admit(&java()),
        (java(), vec![SkipReason::SeveralInstrumentations])
    );
}

#[test]
fn a_collector_beside_the_application_is_known_by_its_image() {
    let shop = Shop::new("");
    for image in [
        "otel/opentelemetry-collector-contrib:0.120.0",
        "public.ecr.aws/aws-observability/aws-otel-collector:latest",
        "newrelic/nrdot-collector-k8s:1",
    ] {
        let sidecar = json!({"name": "telemetry", "image": image});
        let mut beside = pod("inject-java=true");
        beside["spec"]["containers"]
            .as_array_mut()
            .unwrap()
            .push(sidecar.clone());
        let native = with(
            pod("inject-java=true"),
            "/spec",
            json!({"initContainers": [sidecar]}),
        );
        for pod in [beside, native] {
            assert_eq!(shop.admit(&pod), (pod, vec![SkipReason::CollectorSidecar]));
        }
        let mut alone = pod("inject-java=true");
        alone["spec"]["containers"] = json!([{"name": "app", "image": image}]);
        assert_eq!(languages(&shop.injected(&alone)), ["java"]);
    }
}

#[test]
fn a_pod_that_only_looks_unsafe_is_injected() {
    let endpoint = |url| ("OTEL_EXPORTER_OTLP_ENDPOINT", url);
    let java = || pod("inject-java=true");
    for pod in [
        with_env(
            java(),
            variables(&[endpoint("http://cloudwatch-agent.amazon-cloudwatch:4316")]),
        ),
        with_env(
            java(),
            variables(&[
                endpoint("https://vendor"),
                ("OTEL_AWS_APPLICATION_SIGNALS_ENABLED", "True"),
            ]),
        ),
        with(
            java(),
            "/spec",
            json!({"securityContext": {"runAsNonRoot": true, "runAsUser": 1}}),
        ),
    ] {
        assert_eq!(languages(&Shop::new("").injected(&pod)), ["java"]);
    }
}

#[test]
fn one_language_that_is_skipped_leaves_no_trace_and_stops_no_other() {
    let indirect = json!([{"name": "PYTHONPATH", "valueFrom": {"secretKeyRef": {"key": "k"}}}]);
    let [(both, skips), (alone, _)] = ["inject-java=true inject-python=true", "inject-java=true"]
        .map(|annotated| Shop::new("").admit(&with_env(pod(annotated), indirect.clone())));
    assert_eq!(
        (&both["spec"], skips),
        (&alone["spec"], vec![SkipReason::ValueFrom])
    );
}

#[test]
fn an_instrumentation_that_would_make_a_pod_invalid_is_refused_by_field() {
    let both = json!([
        {"name": "OTEL_A", "value": "secret", "valueFrom": {"fieldRef": {"fieldPath": "a"}}}
    ]);
    let inverted = json!({"limits": {"memory": "1Mi"}, "requests": {"memory": "1Gi"}});
    for (spec, wanted) in [
        (json!({"sampler": {"type": "often"}}), "spec.sampler.type"),
        (
            json!({"sampler": {"type": "traceidratio", "argument": "1.5"}}),
            "spec.sampler.argument",
        ),
        (
            json!({"sampler": {"type": "jaeger_remote", "argument": "pollingIntervalMs=soon"}}),
            "spec.sampler.argument",
        ),
        (json!({"propagators": ["w3c"]}), "spec.propagators"),
        (json!({"env": [{"name": "PATH"}]}), "spec.env[0]"),
        (json!({"dotnet": {"env": both}}), "spec.dotnet.env[0]"),
        (json!({"java": {"env": 3}}), "spec.java.env"),
        (json!({"java": {"image": " x"}}), "spec.java.image"),
        (
            json!({"nodejs": {"resourceRequirements": inverted}}),
            "spec.nodejs.resourceRequirements.requests.memory",
        ),
    ] {
        let error = validate(&json!({"spec": spec})).unwrap_err();
        assert!(
            error.starts_with(&format!("{wanted}: ")) && !error.contains("secret"),
            "{error}"
        );
    }
    let warnings = validate(&json!({"spec": {"go": {"image": "x"}, "exportr": {"endpoint": "x"}}}));
    assert_eq!(
        warnings.unwrap(),
        ["spec.exportr is not supported, and is ignored"]
    );
}
