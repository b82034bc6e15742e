//! Tests what is injected, and which setting wins.

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_webhook::inject::{Namespace, SkipReason};
use joiner_webhook::instrumentation::{Instrumentation, defaults};
use joiner_webhook::{AutoAnnotationConfig, AutoMonitorConfig, Language, LanguageSettings};
use serde_json::{Value, json};

use crate::support::{Shop, env, languages, pod, variables, with, with_env};

#[test]
fn java_gets_application_signals_where_there_is_no_instrumentation() {
    let pod = Shop::new("").injected(&pod("inject-java=true"));
    let wanted = "JAVA_TOOL_OPTIONS= -javaagent:/otel-auto-instrumentation-java/javaagent.jar
OTEL_AWS_APPLICATION_SIGNALS_ENABLED=true
OTEL_AWS_APPLICATION_SIGNALS_EXPORTER_ENDPOINT=http://cloudwatch-agent.amazon-cloudwatch:4316/v1/metrics
OTEL_AWS_APPLICATION_SIGNALS_RUNTIME_ENABLED=true
OTEL_AWS_APP_SIGNALS_ENABLED=true
OTEL_AWS_APP_SIGNALS_EXPORTER_ENDPOINT=http://cloudwatch-agent.amazon-cloudwatch:4316/v1/metrics
OTEL_AWS_DYNAMIC_INSTRUMENTATION_API_URL=http://cloudwatch-agent.amazon-cloudwatch:2000
OTEL_AWS_OTLP_LOGS_ENDPOINT=http://cloudwatch-agent.amazon-cloudwatch:4316/v1/logs
OTEL_AWS_OTLP_METRICS_ENDPOINT=http://cloudwatch-agent.amazon-cloudwatch:4316/v1/metrics
OTEL_AWS_SERVICE_EVENTS_ENABLED=false
OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf
OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=http://cloudwatch-agent.amazon-cloudwatch:4316/v1/traces
OTEL_LOGS_EXPORTER=none
OTEL_METRICS_EXPORTER=none
OTEL_PROPAGATORS=tracecontext,baggage,xray
OTEL_RESOURCE_ATTRIBUTES=k8s.container.name=app,k8s.deployment.name=web,k8s.namespace.name=shop,\
k8s.node.name=$(OTEL_RESOURCE_ATTRIBUTES_NODE_NAME),k8s.pod.name=$(OTEL_RESOURCE_ATTRIBUTES_POD_NAME),\
k8s.replicaset.name=web-5d9c,service.version=1.2
OTEL_RESOURCE_ATTRIBUTES_NODE_NAME=spec.nodeName
OTEL_RESOURCE_ATTRIBUTES_POD_NAME=metadata.name
OTEL_SERVICE_NAME=web
OTEL_TRACES_SAMPLER=xray
OTEL_TRACES_SAMPLER_ARG=endpoint=http://cloudwatch-agent.amazon-cloudwatch:2000";
    assert_eq!(
        env(&pod),
        wanted
            .lines()
            .filter_map(|line| line.split_once('='))
            .collect()
    );
    let name = "opentelemetry-auto-instrumentation-java";
    let container = &pod["spec"]["containers"][0];
    let mounts = json!([{"name": name, "mountPath": "/otel-auto-instrumentation-java"}]);
    let copier = json!({
        "name": name,
        "image": "public.ecr.aws/aws-observability/adot-autoinstrumentation-java:v2.29.0",
        "command": ["cp", "/javaagent.jar", "/otel-auto-instrumentation-java/javaagent.jar"],
        "volumeMounts": mounts,
        "resources": {
            "limits": {"cpu": "500m", "memory": "64Mi"},
            "requests": {"cpu": "50m", "memory": "64Mi"},
        },
    });
    assert_eq!(
        (&pod["spec"]["initContainers"], &container["volumeMounts"]),
        (&json!([copier]), &mounts)
    );
    assert_eq!(
        pod["spec"]["volumes"],
        json!([{"name": name, "emptyDir": {"sizeLimit": "200Mi"}}])
    );
}

#[test]
fn all_languages_share_a_container_whose_own_values_are_kept() {
    let own = [
        (
            "OTEL_RESOURCE_ATTRIBUTES",
            "team=a,k8s.namespace.name=mine,",
        ),
        ("JAVA_TOOL_OPTIONS", "-Xmx1g"),
        ("PYTHONPATH", "/app"),
        ("DOTNET_STARTUP_HOOKS", "/hook.dll"),
        ("OTEL_TRACES_SAMPLER", "always_on"),
    ];
    let all = pod(
        "inject-java=true inject-python=TRUE inject-nodejs=true inject-dotnet=true \
         otel-dotnet-auto-runtime=linux-musl-x64",
    );
    let before = with(
        with_env(all, variables(&own)),
        "/spec",
        json!({"initContainers": [{"name": "setup", "future": 1}]}),
    );
    let pod = Shop::new("").injected(&before);
    assert_eq!(languages(&pod), ["java", "nodejs", "python", "dotnet"]);
    assert_eq!(
        pod["spec"]["initContainers"][0],
        before["spec"]["initContainers"][0]
    );
    for (name, wanted) in [
        (
            "JAVA_TOOL_OPTIONS",
            "-Xmx1g -javaagent:M-java/javaagent.jar",
        ),
        ("NODE_OPTIONS", " --require M-nodejs/autoinstrumentation.js"),
        (
            "PYTHONPATH",
            "M-python/opentelemetry/instrumentation/auto_instrumentation:/app:M-python",
        ),
        (
            "DOTNET_STARTUP_HOOKS",
            "/hook.dll:M-dotnet/net/OpenTelemetry.AutoInstrumentation.StartupHook.dll",
        ),
        ("DOTNET_SHARED_STORE", "M-dotnet/store"),
        (
            "CORECLR_PROFILER_PATH",
            "M-dotnet/linux-musl-x64/OpenTelemetry.AutoInstrumentation.Native.so",
        ),
        ("OTEL_PYTHON_DISTRO", "aws_distro"),
        ("OTEL_TRACES_SAMPLER", "always_on"),
    ] {
        assert_eq!(
            env(&pod)[name],
            wanted.replace("M-", "/otel-auto-instrumentation-")
        );
    }
    let list = pod["spec"]["containers"][0]["env"].as_array().unwrap();
    let last = list.last().unwrap()["value"].as_str().unwrap();
    assert_eq!(list.len(), env(&pod).len(), "a variable is repeated");
    assert!(last.starts_with(
        "team=a,k8s.namespace.name=mine,k8s.container.name=app,k8s.deployment.name=web,k8s.node"
    ));
    assert_eq!(last.matches("k8s.pod.name").count(), 1);
}

#[test]
fn windows_is_recognised_in_three_ways_and_has_its_own_paths_and_agent() {
    let rule = json!({"key": "kubernetes.io/os", "operator": "In", "values": ["windows"]});
    let required = json!({
        "requiredDuringSchedulingIgnoredDuringExecution": {
            "nodeSelectorTerms": [{"matchExpressions": [rule]}],
        },
    });
    for sign in [
        json!({"nodeSelector": {"kubernetes.io/os": "windows"}}),
        json!({"os": {"name": "windows"}}),
        json!({"affinity": {"nodeAffinity": required}}),
    ] {
        let pod = with_env(
            with(pod("inject-dotnet=true"), "/spec", sign),
            variables(&[("DOTNET_SHARED_STORE", r"D:\s")]),
        );
        let pod = Shop::new("").injected(&pod);
        let command = json!([
            "CMD",
            "/c",
            "xcopy",
            "/e",
            r"autoinstrumentation\*",
            r"\otel-auto-instrumentation-dotnet"
        ]);
        assert_eq!(pod["spec"]["initContainers"][0]["command"], command);
        assert_eq!(
            [
                "DOTNET_SHARED_STORE",
                "CORECLR_PROFILER_PATH",
                "OTEL_EXPORTER_OTLP_ENDPOINT"
            ]
            .map(|name| env(&pod)[name]),
            [
                r"D:\s;C:\otel-auto-instrumentation-dotnet\store",
                r"C:\otel-auto-instrumentation-dotnet\win-x64\OpenTelemetry.AutoInstrumentation.Native.dll",
                "http://cloudwatch-agent-windows-headless.amazon-cloudwatch.svc.cluster.local:4316",
            ]
        );
    }
}

#[test]
fn the_pods_annotation_wins_except_that_true_takes_the_namespaces_name() {
    for (on_the_namespace, on_the_pod, wanted) in [
        ("", "", None),
        ("true", "", Some("own")),
        ("true", "false", None),
        ("false", "true", Some("own")),
        ("other/far", "", Some("far")),
        ("other/far", "true", Some("far")),
        ("other/far", "own", Some("own")),
        ("false", "other/far", Some("far")),
    ] {
        let shop = Shop::new(&format!("inject-java={on_the_namespace}"))
            .instrumentation("shop", "own", json!({"java": {"image": "own"}}))
            .instrumentation("other", "far", json!({"java": {"image": "far"}}));
        let pod = shop.injected(&pod(&format!("inject-java={on_the_pod}")));
        assert_eq!(
            pod["spec"]["initContainers"][0]["image"].as_str(),
            wanted,
            "{on_the_namespace} {on_the_pod}"
        );
    }
}

#[test]
fn variables_come_from_the_container_then_config_maps_then_the_language_then_the_spec() {
    let levels = |level: &'static str, names: &[&'static str]| {
        names.iter().map(|name| (*name, level)).collect::<Vec<_>>()
    };
    let names = ["OTEL_A", "OTEL_B", "OTEL_C", "OTEL_SERVICE_NAME"];
    let spec = json!({
        "python": {"env": variables(&levels("language", &names[..3])), "volumeLimitSize": "1Gi"},
        "env": variables(&levels("spec", &names)),
        "exporter": {"endpoint": "http://collector:4318"},
        "sampler": {"type": "traceidratio", "argument": "0.5"},
        "propagators": ["b3"],
        "resource": {
            "resourceAttributes": {"note": "a,b=c", "service.version": "9"},
            "addK8sUIDAttributes": true,
        },
    });
    let mut shop = Shop::new("").instrumentation("shop", "only", spec);
    let data = [
        ("A", "map"),
        ("B", "map"),
        ("RESOURCE_ATTRIBUTES", "k8s.container.name=x"),
    ];
    shop.context.config_maps.insert(
        "settings".into(),
        Ok(Arc::new(
            data.map(|(key, value)| (key.into(), value.into())).into(),
        )),
    );
    let sources = json!({
        "envFrom": [
            {"prefix": "OTEL_", "configMapRef": {"name": "settings"}},
            {"secretRef": {"name": "s"}},
        ],
    });
    let pod = with(
        with_env(
            pod("inject-python=true"),
            variables(&[("OTEL_A", "container")]),
        ),
        "/spec/containers/0",
        sources,
    );
    let pod = shop.injected(&pod);
    let env = env(&pod);
    assert_eq!(
        names.map(|name| env.get(name).copied()),
        [Some("container"), None, Some("language"), Some("spec")]
    );
    assert_eq!(
        [
            "OTEL_EXPORTER_OTLP_ENDPOINT",
            "OTEL_TRACES_SAMPLER_ARG",
            "OTEL_PROPAGATORS"
        ]
        .map(|name| env[name]),
        ["http://collector:4318", "0.5", "b3"]
    );
    let attributes = env["OTEL_RESOURCE_ATTRIBUTES"];
    assert!(
        attributes.starts_with("$(OTEL_RESOURCE_ATTRIBUTES),k8s.deployment.name=web,"),
        "{attributes}"
    );
    assert!(
        attributes.ends_with("k8s.replicaset.uid=1,note=a%2Cb%3Dc,service.version=9"),
        "{attributes}"
    );
    assert!(!env.contains_key("OTEL_AWS_APPLICATION_SIGNALS_ENABLED"));
    assert_eq!(pod["spec"]["volumes"][0]["emptyDir"]["sizeLimit"], "1Gi");
}

#[test]
fn a_config_maps_attributes_win_with_any_number_of_languages() {
    let mut shop = Shop::new("");
    let data = [(
        "OTEL_RESOURCE_ATTRIBUTES".into(),
        "service.name=mine,service.version=7".into(),
    )];
    shop.context
        .config_maps
        .insert("settings".into(), Ok(Arc::new(data.into())));
    for annotated in [
        "inject-java=true",
        "inject-java=true inject-python=true inject-dotnet=true",
    ] {
        let sources = json!({"envFrom": [{"configMapRef": {"name": "settings"}}]});
        let pod = shop.injected(&with(pod(annotated), "/spec/containers/0", sources));
        assert_eq!(env(&pod).get("OTEL_SERVICE_NAME"), None);
        assert!(
            !env(&pod)["OTEL_RESOURCE_ATTRIBUTES"].contains("service.version"),
            "{pod}"
        );
    }
}

#[test]
fn a_service_keeps_its_name_from_run_to_run_and_revision_to_revision() {
    for (kind, name, service, attribute) in [
        (
            "Job",
            "nightly-29000000",
            "nightly",
            "k8s.cronjob.name=nightly,k8s.job.name=nightly-29000000,",
        ),
        ("Job", "migrate-2", "migrate-2", "k8s.job.name=migrate-2,"),
        (
            "ReplicaSet",
            "canary-77f8",
            "canary",
            "k8s.replicaset.name=canary-77f8,service.version",
        ),
        ("ReplicaSet", "plain", "plain", "k8s.replicaset.name=plain,"),
        (
            "Workflow",
            "steps-x1",
            "app",
            "k8s.container.name=app,k8s.namespace.name",
        ),
    ] {
        let owned = json!({
            "ownerReferences": [{"kind": kind, "name": name}],
            "labels": {"rollouts-pod-template-hash": "77f8"},
        });
        let pod = Shop::new("").injected(&with(pod("inject-java=true"), "/metadata", owned));
        assert_eq!(env(&pod)["OTEL_SERVICE_NAME"], service);
        assert!(
            env(&pod)["OTEL_RESOURCE_ATTRIBUTES"].contains(attribute),
            "{pod}"
        );
    }
}

#[test]
fn named_containers_are_instrumented_once_each() {
    let containers = json!({"containers": [{"name": "a"}, {"name": "b"}, {"name": "c"}]});
    let mounts = |annotated: &str| {
        let pod = Shop::new("").injected(&with(pod(annotated), "/spec", containers.clone()));
        [0, 1, 2].map(|at| {
            pod["spec"]["containers"][at]["volumeMounts"]
                .as_array()
                .map_or(0, Vec::len)
        })
    };
    assert_eq!(mounts("inject-java=true container-names=b,c,b,"), [0, 1, 1]);
    assert_eq!(mounts("inject-java=true container-names=absent"), [1, 0, 0]);
    assert_eq!(
        mounts("inject-java=true inject-python=true container-names=a python-container-names=c"),
        [1, 0, 1]
    );
}

#[test]
fn a_bare_pod_may_take_the_variables_alone_or_the_loader_alone() {
    let bare = |annotated| {
        with(
            pod(annotated),
            "/metadata",
            json!({"name": "solo", "ownerReferences": null}),
        )
    };
    let sdk = Shop::new("").injected(&bare("inject-sdk=true"));
    assert_eq!(
        (env(&sdk)["OTEL_SERVICE_NAME"], languages(&sdk).len()),
        ("solo", 0)
    );
    assert!(
        env(&sdk)["OTEL_RESOURCE_ATTRIBUTES"]
            .contains("k8s.pod.name=solo,service.instance.id=shop.solo.app")
    );

    let own = [
        ("OTEL_AWS_APPLICATION_SIGNALS_ENABLED", "false"),
        ("OTEL_RESOURCE_ATTRIBUTES", "service.name=mine"),
    ];
    let loader = Shop::new("").injected(&with_env(bare("inject-nodejs=true"), variables(&own)));
    let has = ["NODE_OPTIONS", "OTEL_TRACES_SAMPLER", "OTEL_SERVICE_NAME"]
        .map(|name| env(&loader).contains_key(name));
    assert_eq!(has, [true, false, false]);
}

#[test]
fn the_security_context_is_copied_for_java_only_where_pod_security_demands_it() {
    let context = json!({"runAsUser": 1000, "runAsNonRoot": true});
    let pod = with(
        pod("inject-java=true inject-python=true"),
        "/spec/containers/0",
        json!({"securityContext": context}),
    );
    for is_restricted in [false, true] {
        let mut shop = Shop::new("");
        shop.context.namespace = Arc::new(Namespace {
            is_restricted,
            annotations: BTreeMap::new(),
        });
        let copiers = &shop.injected(&pod)["spec"]["initContainers"];
        assert_eq!(
            [0, 1].map(|at| copiers[at]["securityContext"] == context),
            [is_restricted, true]
        );
    }
}

#[test]
fn the_selection_fills_in_for_absent_annotations() {
    let all = json!({
        "monitorAllServices": true,
        "languages": ["python", "java"],
        "customSelector": null,
    });
    let listed = |list: Value| json!({"customSelector": {"nodejs": list}});
    let excluding = with(
        all.clone(),
        "",
        json!({"exclude": {"java": {"deployments": ["shop/web"]}}}),
    );
    let marked = json!({"annotations": {"cloudwatch.aws.amazon.com/auto-annotate-java": "true"}});
    for (config, is_behind_a_service, pod, wanted) in [
        (json!({}), true, pod(""), ""),
        (all.clone(), true, pod(""), "java python"),
        (all.clone(), false, pod(""), ""),
        (all.clone(), true, pod("inject-java=false"), "python"),
        (
            all.clone(),
            true,
            with(pod(""), "/spec", json!({"hostNetwork": true})),
            "",
        ),
        (
            all.clone(),
            true,
            with(pod(""), "/metadata", json!({"ownerReferences": null})),
            "",
        ),
        (excluding.clone(), true, pod(""), "python"),
        (
            excluding.clone(),
            true,
            pod("inject-java=true"),
            "java python",
        ),
        (
            excluding,
            true,
            with(pod("inject-java=true"), "/metadata", marked),
            "python",
        ),
        (
            listed(json!({"namespaces": ["shop"]})),
            false,
            pod(""),
            "nodejs",
        ),
        (
            listed(json!({"deployments": ["shop/web"]})),
            false,
            pod(""),
            "nodejs",
        ),
        (
            listed(json!({"deployments": ["other/web"], "statefulsets": ["shop/web"]})),
            false,
            pod(""),
            "",
        ),
    ] {
        let mut shop = Shop::new("");
        shop.settings.selection = config.to_string().parse().unwrap();
        shop.context.is_behind_a_service = is_behind_a_service;
        assert_eq!(
            languages(&shop.injected(&pod)).join(" "),
            wanted,
            "{config}"
        );
    }
    let mut shop = Shop::new("");
    let lists = r#"{"java": {"namespaces": ["shop"]}}"#.parse().unwrap();
    shop.settings.selection =
        r#"{"dryRun": true}"#.parse::<AutoMonitorConfig>().unwrap().with_listed(lists);
    assert_eq!(shop.admit(&pod("")), (pod(""), vec![SkipReason::DryRun]));
    assert_eq!(
        languages(&shop.injected(&pod("inject-java=true"))),
        ["java"]
    );
}

#[test]
fn flags_set_the_defaults_and_an_image_that_was_filled_in_follows_them() {
    let mut shop = Shop::new("");
    let mut stored = json!({"metadata": {}, "spec": {"python": {"image": "pinned"}}});
    let patch = defaults(&stored, &shop.settings);
    json_patch::merge(&mut stored, &patch);
    let read = Instrumentation::read(&stored).unwrap();
    assert_eq!(
        [Language::Java, Language::Python].map(|language| &*read.runtime(language).image),
        ["", "pinned"]
    );

    shop.settings.images.insert(Language::Java, "newer".into());
    assert_eq!(
        defaults(&stored, &shop.settings)["spec"]["java"],
        json!({"image": "newer"})
    );
    shop.settings.languages =
        r#"{"java": {"limits": {"cpu": 1}, "runtime_metrics": {"enabled": "false"}}}"#
            .parse()
            .unwrap();
    let pod = shop.injected(&pod("inject-java=true"));
    let copier = &pod["spec"]["initContainers"][0];
    assert_eq!(
        (&copier["image"], &copier["resources"]["limits"]),
        (&json!("newer"), &json!({"cpu": 1}))
    );
    assert_eq!(
        env(&pod)["OTEL_AWS_APPLICATION_SIGNALS_RUNTIME_ENABLED"],
        "false"
    );
}

#[test]
fn a_bad_flag_names_its_field() {
    for (error, wanted) in [
        (
            r#"{"monitorAllService": true}"#.parse::<AutoMonitorConfig>().unwrap_err(),
            "unknown field `monitorAllService`",
        ),
        (
            r#"{"languages": ["go"]}"#.parse::<AutoMonitorConfig>().unwrap_err(),
            "languages[0]: \"go\" is none of java,",
        ),
        ("{".parse::<AutoMonitorConfig>().unwrap_err(), "not JSON"),
        (
            r#"{"java": {"deployments": ["web"]}}"#.parse::<AutoAnnotationConfig>().unwrap_err(),
            "java.deployments[0]: \"web\" is not",
        ),
        (
            r#"{"java": {"limits": {"cpu": "x"}}}"#.parse::<LanguageSettings>().unwrap_err(),
            "java.limits.cpu: \"x\" is not",
        ),
    ] {
        assert!(error.contains(wanted), "{error}");
    }
}
