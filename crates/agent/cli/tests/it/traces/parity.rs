//! What the CloudWatch agent takes and sends, beyond what the SDKs' defaults need.

use std::fs;

use joiner_testbed::{eventually, otlp_samples};
use serde_json::{Value, json};

use super::{Agent, JSON, Port};

/// Spells every key as protobuf's schema does.
fn snake_case(value: &Value) -> Value {
    let spelt = |letter: char| match letter.is_uppercase() {
        true => format!("_{}", letter.to_ascii_lowercase()),
        false => letter.to_string(),
    };
    match value {
        Value::Array(items) => items.iter().map(snake_case).collect(),
        Value::Object(fields) => (fields.iter())
            .map(|(key, value)| (String::from_iter(key.chars().map(spelt)), snake_case(value)))
            .collect(),
        other => other.clone(),
    }
}

#[test]
fn json_in_snake_case_arrives_with_the_account_of_the_credentials() {
    let agent = Agent::start_with(&json!({}), |command| {
        command.env("AWS_ACCOUNT_ID", "111122223333");
    });
    let resource = otlp_samples::resource("cart", "cart-1");
    let served = otlp_samples::served("cart", "GET /");
    let named = json!({"kind": "SPAN_KIND_SERVER", "status": {"code": "STATUS_CODE_ERROR"}});
    let spans = otlp_samples::spans_json(&resource, &[otlp_samples::span(1, 0, &served, &named)]);
    let metrics = otlp_samples::metrics_json(&resource, &otlp_samples::red(&[served]));
    for (path, request) in [("/v1/traces", spans), ("/v1/metrics", metrics)] {
        let body = snake_case(&request).to_string();
        assert_eq!(
            agent.post(Port::SignalsHttp, path, &[JSON], body),
            (200, "{}".to_owned())
        );
    }

    let segment = agent.segments(1).remove(0);
    assert_eq!(
        json!([
            segment["name"],
            segment["fault"],
            segment["aws"]["account_id"]
        ]),
        json!(["cart", true, "111122223333"])
    );
    let entity = eventually("the metrics", || {
        let service = agent.site.cloudwatch.service();
        let group = service.groups.get("/aws/application-signals/data")?;
        group.entities.values().next().cloned()
    });
    assert_eq!(json!(entity.key_attributes)["AwsAccountId"], "111122223333");
    assert_eq!(agent.site.records()[0]["Operation"], "GET /");
}

#[test]
fn custom_metrics_share_the_port_of_spans_and_are_sent_as_deltas() {
    let mut sections = json!({});
    let agent = Agent::start_with(&json!({}), |command| {
        let path = command.get_args().last().unwrap().to_owned();
        let mut config: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        sections["http_endpoint"] =
            config["traces"]["traces_collected"]["otlp"]["http_endpoint"].clone();
        config["logs"]["metrics_collected"]["otlp"] = sections.clone();
        config["metrics"] = json!({
            "namespace": "shop",
            "append_dimensions": {"InstanceId": "${aws:InstanceId}"},
            "metrics_collected": {"otlp": sections},
        });
        fs::write(path, config.to_string()).unwrap();
    });
    let attributes = otlp_samples::attributes(&json!({"route": "/cart", "blank": ""}));
    for (orders, fast, slow, sum) in [(100.0, 5, 0, 20.0), (107.0, 6, 2, 125.0)] {
        let counter = json!({
            "aggregationTemporality": 2,
            "isMonotonic": true,
            "dataPoints": [{"attributes": attributes, "asDouble": orders}],
        });
        let point = json!({
            "attributes": attributes,
            "count": (fast + slow).to_string(),
            "sum": sum,
            "explicitBounds": [0.0, 10.0, 90.0],
            "bucketCounts": ["0", fast.to_string(), slow.to_string(), "0"],
        });
        let histogram = json!({"aggregationTemporality": 2, "dataPoints": [point]});
        let metrics = [
            json!({"name": "orders", "sum": counter}),
            json!({"name": "wait", "unit": "ms", "histogram": histogram}),
        ];
        let request = otlp_samples::metrics_json(&json!({"service.name": "cart"}), &metrics);
        let answer = agent.post(Port::Http, "/v1/metrics", &[JSON], request.to_string());
        assert_eq!(answer, (200, "{}".to_owned()));
    }
    let span = otlp_samples::span(1, 2, &json!({}), &json!({}));
    agent.send_spans(Port::Http, &json!({}), &[span]);
    agent.segments(1);

    let found = eventually("both sections' metrics", || {
        let service = agent.site.cloudwatch.service();
        let all = service.metrics().iter().map(|it| {
            let key = format!("{} {} {}", it.namespace, it.name, json!(it.dimensions));
            (key, it.value.clone())
        });
        (all.len() >= 4).then(|| Value::from_iter(all))
    });
    let plain = r#"{"route":"/cart","service.name":"cart"}"#;
    let appended = r#"{"InstanceId":"i-1","route":"/cart","service.name":"cart"}"#;
    let wanted = json!({
        format!("CWAgent orders {plain}"): 7,
        format!("CWAgent wait {plain}"): {"Count": 3, "Sum": 105, "Min": 35, "Max": 35},
        format!("shop orders {appended}"): 7,
        format!("shop wait {appended}"):
            {"Values": [5, 50], "Counts": [1, 2], "Count": 3, "Sum": 105, "Min": 5, "Max": 50},
    });
    assert_eq!(found, wanted);
    assert!(
        agent
            .site
            .cloudwatch
            .service()
            .groups
            .contains_key("/aws/cwagent")
    );
}

#[test]
fn a_port_speaks_tls_and_spans_can_travel_as_otlp() {
    let folder = tempfile::tempdir().unwrap();
    let certified = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let [certificate, key] = ["tls.crt", "tls.key"].map(|name| folder.path().join(name));
    fs::write(&certificate, certified.cert.pem()).unwrap();
    fs::write(&key, certified.signing_key.serialize_pem()).unwrap();
    let tls = json!({"cert_file": certificate, "key_file": key});
    let agent = Agent::start(&json!({
        "logs": {"metrics_collected": {"application_signals": {"tls": tls}}},
        "traces": {"transit_spans_in_otlp_format": true},
    }));
    let span = otlp_samples::span(1, 2, &otlp_samples::served("cart", "GET /"), &json!({}));
    let request = otlp_samples::spans_json(&json!({"k8s.namespace.name": "shop"}), &[span]);
    let trusted = reqwest::Certificate::from_pem(certified.cert.pem().as_bytes()).unwrap();
    let client = reqwest::blocking::Client::builder()
        .no_proxy()
        .timeout(None);
    let client = client.tls_certs_only([trusted]).build().unwrap();
    let url = format!("https://{}/v1/traces", agent.address(Port::SignalsHttp));
    assert_eq!(
        client.post(url).json(&request).send().unwrap().status(),
        200
    );

    let sent = &agent.segments(1)[0]["resourceSpans"][0];
    let value = |holder: &Value, key: &str| {
        let mut attributes = holder["attributes"].as_array().unwrap().iter();
        attributes.find(|it| it["key"] == key).unwrap()["value"].clone()
    };
    let span = &sent["scopeSpans"][0]["spans"][0];
    assert_eq!(
        value(span, "aws.local.environment")["stringValue"],
        "eks:c/shop"
    );
    assert_eq!(value(span, "EKS.Cluster")["stringValue"], "c");
    let indexed = value(
        &sent["resource"],
        "aws.xray.exporter.config.indexed_attributes",
    );
    assert_eq!(indexed["arrayValue"]["values"].as_array().unwrap().len(), 8);
}
