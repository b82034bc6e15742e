//! What the CloudWatch agent takes and sends, beyond what the SDKs' defaults need.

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
