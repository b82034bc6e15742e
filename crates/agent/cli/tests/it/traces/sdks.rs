//! Tests two Python services that use AWS's real SDKs. One calls the other, and their trace is read
//! back from moto.

use std::process::Command;
use std::sync::{Arc, Mutex};

use axum::http::{HeaderMap, Uri};
use joiner_aws_infra::{ClusterLocation, InfraResource, Options, describe};
use joiner_testbed::aws::{Access, allows};
use joiner_testbed::{
    HeavyTestPermit, Loopback, Moto, Process, aws_variables, eventually, free_port, http_get, tool,
    until,
};
use serde_json::{Value, json};

use super::{Agent, JSON, Port, post};

/// Serves X-Ray's API from two servers. Sampling calls go to the strict X-Ray, because moto has no
/// sampling rules, and segments go to both.
fn both(moto: String, strict: Arc<Mutex<String>>) -> Loopback {
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    Loopback::serve(axum::Router::new().fallback(
        async move |uri: Uri, headers: HeaderMap, body: bytes::Bytes| {
            let ask = async |endpoint: String| {
                let request = client
                    .post(format!("{endpoint}{uri}"))
                    .headers(headers.clone())
                    .body(body.clone());
                let answer = request.send().await.unwrap();
                (answer.status(), answer.bytes().await.unwrap())
            };
            let strict = strict.lock().unwrap().clone();
            let answer = ask(strict).await;
            if uri.path() == "/TraceSegments" {
                ask(moto).await
            } else {
                answer
            }
        },
    ))
}

fn service(agent: &Agent, script: &str, ports: [u16; 2], variables: &[(&str, String)]) -> Process {
    let allowed = ports
        .iter()
        .chain(&agent.ports)
        .map(u16::to_string)
        .collect::<Vec<_>>()
        .join(",");
    let mut command = Command::new(tool("tracing-sdks").join("python"));
    command
        .arg("-B")
        .arg(format!(
            "{}/tests/services/{script}.py",
            env!("CARGO_MANIFEST_DIR")
        ))
        .env_clear();
    command
        .envs(aws_variables(&agent.xray.endpoint()))
        .envs(variables.iter().cloned())
        .env("ALLOWED_PORTS", allowed);
    command
        .env("PORT", ports[0].to_string())
        .env("PORT_OF_STOCK", ports[1].to_string());
    Process::spawn(
        &mut command,
        &agent.site.node.path(&format!("{script}.log")),
    )
}

/// Returns the environment variables that the webhook would inject.
fn injected(agent: &Agent) -> Vec<(&'static str, String)> {
    let signals = agent.address(Port::SignalsHttp);
    let proxy = agent.address(Port::XRay);
    let fixed = [
        ("OTEL_PYTHON_DISTRO", "aws_distro"),
        ("OTEL_PYTHON_CONFIGURATOR", "aws_configurator"),
        ("OTEL_AWS_APPLICATION_SIGNALS_ENABLED", "true"),
        ("OTEL_AWS_APPLICATION_SIGNALS_RUNTIME_ENABLED", "true"),
        ("OTEL_AWS_SERVICE_EVENTS_ENABLED", "false"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf"),
        ("OTEL_PROPAGATORS", "tracecontext,baggage,xray"),
        ("OTEL_TRACES_SAMPLER", "xray"),
        ("OTEL_METRICS_EXPORTER", "none"),
        ("OTEL_LOGS_EXPORTER", "none"),
        ("OTEL_SERVICE_NAME", "shop"),
        (
            "OTEL_RESOURCE_ATTRIBUTES",
            "k8s.namespace.name=retail,k8s.pod.name=shop-1,k8s.deployment.name=shop",
        ),
    ];
    let addressed = [
        (
            "OTEL_AWS_APPLICATION_SIGNALS_EXPORTER_ENDPOINT",
            format!("http://{signals}/v1/metrics"),
        ),
        (
            "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
            format!("http://{signals}/v1/traces"),
        ),
        (
            "OTEL_AWS_OTLP_LOGS_ENDPOINT",
            format!("http://{signals}/v1/logs"),
        ),
        (
            "OTEL_AWS_OTLP_METRICS_ENDPOINT",
            format!("http://{signals}/v1/metrics"),
        ),
        (
            "OTEL_AWS_DYNAMIC_INSTRUMENTATION_API_URL",
            format!("http://{proxy}"),
        ),
        (
            "OTEL_TRACES_SAMPLER_ARG",
            format!("endpoint=http://{proxy}"),
        ),
    ];
    fixed
        .map(|(name, value)| (name, value.to_owned()))
        .into_iter()
        .chain(addressed)
        .collect()
}

fn read_back(moto: &Moto, trace: &Value) -> Vec<Value> {
    let scope = "AWS4-HMAC-SHA256 Credential=test/20260101/us-east-1/xray/aws4_request, \
                 SignedHeaders=host, Signature=0";
    let request = json!({"TraceIds": [trace]}).to_string();
    let (_, answer) = post(
        &format!("{}/Traces", moto.endpoint()),
        &[JSON, ("authorization", scope)],
        request.into(),
    );
    let answer: Value = serde_json::from_str(&answer).unwrap();
    let segments = answer["Traces"][0]["Segments"].as_array().unwrap();
    segments
        .iter()
        .map(|segment| serde_json::from_str(segment["Document"].as_str().unwrap()).unwrap())
        .collect()
}

/// Checks every call that the agent has made against the policy that `joiner infra` gives its role.
fn assert_allowed(agent: &Agent) {
    let site = ClusterLocation {
        cluster: "c".into(),
        region: "us-east-1".into(),
        account: "123456789012".into(),
    };
    let resources = describe(site, Options::default()).unwrap().resources;
    let mut policies = resources.iter().filter_map(|resource| match resource {
        InfraResource::Role(role) => role.inline_policies.get("telemetry"),
        _ => None,
    });
    let policy = policies.next().unwrap();
    let logs = agent.site.cloudwatch.service().calls.clone();
    let xray = agent.xray.service().actions.clone();
    assert_eq!((logs.len(), xray.len()), (3, 3), "{logs:?} {xray:?}");
    let stream =
        |group| format!("arn:aws:logs:us-east-1:123456789012:log-group:{group}:log-stream:n");
    let logs = logs
        .iter()
        .map(|(action, group)| (format!("logs:{action}"), stream(group)));
    for (action, resource) in logs.chain(
        xray.iter()
            .map(|action| (action.to_string(), "*".to_owned())),
    ) {
        let access = Access {
            action,
            resource,
            ..Default::default()
        };
        assert!(allows(policy, &access), "{access:?}");
    }
}

#[test]
fn a_trace_through_both_sdks_is_read_back_from_moto() {
    let _permit = HeavyTestPermit::take();
    let moto = Moto::start();
    let strict = Arc::<Mutex<String>>::default();
    let xray = both(moto.endpoint(), strict.clone());
    let mut agent = Agent::start(&json!({"traces": {"endpoint_override": xray.endpoint()}}));
    *strict.lock().unwrap() = agent.xray.endpoint();
    let shop_port = free_port();
    let stock_port = free_port();
    let daemon = [("AWS_XRAY_DAEMON_ADDRESS", agent.address(Port::XRay))];
    let mut services = [
        service(
            &agent,
            "with_opentelemetry",
            [shop_port, stock_port],
            &injected(&agent),
        ),
        service(&agent, "with_xray_sdk", [stock_port; 2], &daemon),
    ];
    for service in &mut services {
        until("a service to have its sampling rules", || {
            assert!(service.exit_status().is_none(), "{}", service.log());
            service.log().lines().any(|line| line == "ready")
        });
    }
    assert_eq!(http_get(shop_port, "/order").unwrap().0, 500);
    services.iter().for_each(|service| {
        until("the request to end", || {
            service.log().contains("HTTP/1.1\" ")
        })
    });
    for service in &mut services {
        assert!(service.terminate().success(), "{}", service.log());
        assert!(
            !service.log().contains("Failed to export"),
            "{}",
            service.log()
        );
    }
    let trace = eventually("the shop's segment", || {
        agent
            .xray
            .service()
            .segments
            .iter()
            .find(|it| it["name"] == "shop")
            .map(|it| it["trace_id"].clone())
    });
    assert_eq!(
        agent.post(Port::XRay, "/SamplingTargets", &[JSON], "{}").0,
        200
    );
    agent.stop();
    assert_allowed(&agent);
    assert_eq!(agent.xray.service().violations, [""; 0]);

    let segments = read_back(&moto, &trace);
    let callee = format!("127.0.0.1:{stock_port}");
    let named = |name: &str| {
        segments
            .iter()
            .find(|it| it["name"] == name)
            .unwrap_or_else(|| panic!("{segments:#?}"))
    };
    let shop = named("shop");
    let call = named(&callee);
    let stock = named("stock");
    assert_eq!(segments.len(), 3, "{segments:#?}");
    assert_eq!(
        [&shop["parent_id"], &call["parent_id"], &stock["parent_id"]],
        [&Value::Null, &shop["id"], &call["id"]]
    );
    let flags = |segment: &Value| ["fault", "error"].map(|flag| segment[flag] == true);
    assert_eq!(
        [shop, call, stock].map(flags),
        [[true, false], [false, true], [false, true]]
    );
    let annotations = json!({
        "aws.local.service": "shop",
        "aws.local.operation": "GET /order",
        "aws.local.environment": "eks:c/retail",
        "customer": "c-42",
    });
    assert_eq!(shop["annotations"], annotations);
    assert_eq!(
        [&call["type"], &call["annotations"]["aws.remote.operation"]],
        ["subsegment", "GET /stock"]
    );
    let thrown = &shop["cause"]["exceptions"];
    assert_eq!(
        [
            &thrown[0]["type"],
            &thrown[0]["stack"][0]["label"],
            &thrown[1]["type"]
        ],
        ["ValueError", "order", "KeyError"]
    );
    assert_eq!(stock["annotations"], json!({"warehouse": "north"}));
    assert_eq!(
        stock["subsegments"][0]["cause"]["exceptions"][0]["type"],
        "LookupError"
    );

    let records = agent.site.records();
    let sums = |key: &str, value: &str| {
        let record = records
            .iter()
            .find(|it| it[key] == value)
            .unwrap_or_else(|| panic!("{records:#?}"));
        assert_eq!(
            [
                &record["Service"],
                &record["Environment"],
                &record["Operation"]
            ],
            ["shop", "eks:c/retail", "GET /order"]
        );
        json!([
            record["Latency"]["Count"],
            record["Error"]["Sum"],
            record["Fault"]["Sum"]
        ])
    };
    assert_eq!(sums("Telemetry.Source", "LocalRootSpan"), json!([1, 0, 1]));
    assert_eq!(sums("RemoteService", &callee), json!([1, 1, 0]));
    let service = agent.site.cloudwatch.service();
    let has = |name: &str, unit: &str| {
        service
            .metrics()
            .iter()
            .any(|it| it.name == name && it.unit == unit)
    };
    assert!(
        has("Latency", "Milliseconds") && has("PythonProcessRSSMemoryUsed", "Bytes"),
        "{records:#?}"
    );
}
