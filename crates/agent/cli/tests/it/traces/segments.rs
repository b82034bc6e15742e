//! Tests which segment each kind of span becomes. The expected documents follow the CloudWatch
//! agent's X-Ray exporter.

use joiner_testbed::otlp_samples::{attributes, resource, span};
use serde_json::{Value, json};

use super::{Agent, Port};

const INTERNAL: u8 = 1;
const SERVER: u8 = 2;
const CLIENT: u8 = 3;
const CONSUMER: u8 = 5;

fn child() -> Value {
    json!({"parentSpanId": "00000000000000ff"})
}

#[test]
fn a_server_span_is_a_whole_segment() {
    let agent = Agent::start(&json!({}));
    let request = json!({
        "http.request.method": "GET",
        "url.scheme": "https",
        "server.address": "shop.test",
        "server.port": 443,
        "url.path": "/cart",
        "url.query": "id=\"1\"",
        "client.address": "203.0.113.9",
        "user_agent.original": "curl",
        "http.response.status_code": 429,
        "enduser.id": "u-7",
        "aws.local.service": "cart",
        "aws.local.operation": "GET /cart",
        "aws.span.kind": "LOCAL_ROOT",
        "tier name": "gold",
        "items": [1, 2.5],
        "aws.xray.annotations": ["tier name", "items", "otel.resource.service.name", "absent"],
        "aws.xray.metadata.default": r#"{"merged": 1}"#,
        "aws.xray.metadata.own": "{\"a\":\n\"\\u00e9\"}",
        "aws.xray.metadata.broken": "{",
        "nested": {"ok": true},
    });
    let own = json!({
        "service.name": "svc",
        "service.version": "2",
        "k8s.namespace.name": "shop",
        "k8s.pod.name": "p",
    });
    agent.send_spans(
        Port::SignalsHttp,
        &own,
        &[span(1, SERVER, &request, &child())],
    );
    let log_group = "/aws/containerinsights/c/application";
    let metadata = json!({
        "own": {"a": "é"},
        "default": {
            "merged": 1,
            "aws.xray.metadata.broken": "{",
            "items": [1, 2.5],
            "nested": {"ok": true},
            "aws.span.kind": "LOCAL_ROOT",
            "PlatformType": "AWS::EKS",
            "EKS.Cluster": "c",
            "K8s.Namespace": "shop",
            "K8s.Node": "i-1",
            "Host": "n",
            "otel.resource.K8s.Node": "i-1",
            "otel.resource.host.name": "n",
            "EC2.InstanceId": "i-1",
            "otel.resource.service.name": "svc",
            "otel.resource.service.version": "2",
            "otel.resource.k8s.namespace.name": "shop",
            "otel.resource.k8s.pod.name": "p",
            "otel.resource.K8s.Pod": "p",
            "otel.resource.cloud.provider": "aws",
            "otel.resource.cloud.platform": "aws_eks",
            "otel.resource.cloud.region": "us-east-1",
            "otel.resource.cloud.availability_zone": "us-east-1a",
            "otel.resource.host.id": "i-1",
            "otel.resource.k8s.cluster.name": "c",
            "otel.resource.aws.log.group.names": log_group,
        },
    });
    let expected = json!({
        "name": "cart",
        "id": "0000000000000001",
        "parent_id": "00000000000000ff",
        "trace_id": "1-6789abcd-0123456789abcdef01234567",
        "start_time": 1_800_000_000.25,
        "end_time": 1_800_000_001.000_001,
        "user": "u-7",
        "origin": "AWS::EKS::Container",
        "service": {"version": "2"},
        "error": true,
        "throttle": true,
        "fault": false,
        "http": {
            "request": {
                "method": "GET",
                "url": "https://shop.test/cart?id=\"1\"",
                "user_agent": "curl",
                "client_ip": "203.0.113.9",
                "x_forwarded_for": true,
            },
            "response": {"status": 429, "content_length": 0},
        },
        "aws": {
            "ec2": {"instance_id": "i-1", "availability_zone": "us-east-1a"},
            "eks": {"cluster_name": "c", "pod": "p"},
            "cloudwatch_logs": [{"log_group": log_group}],
            "xray": {"auto_instrumentation": false},
        },
        "annotations": {
            "aws.local.service": "cart",
            "aws.local.operation": "GET /cart",
            "aws.local.environment": "eks:c/shop",
            "tier_name": "gold",
            "otel.resource.service.name": "svc",
        },
        "metadata": metadata,
    });
    assert_eq!(agent.segments(1), [expected]);
}

/// Each case has a span's kind, attributes and fields, and the expected values by their path in the
/// segment. Null stands for an absent value.
fn cases() -> Vec<(u8, Value, Value, Value)> {
    let failed = |message: &str| json!({"status": {"code": 2, "message": message}});
    let thrown = json!({
        "exception.type": "ValueError", "exception.message": "no",
        "exception.stacktrace": "  File \"a.py\", line 2, in f\nKeyError: 1\n\n\
            During handling of the above exception, another exception occurred:\n\n  File \"b.py\", line 7, in g\nValueError: no",
    });
    let attempt = json!({"http.response.status_code": 503, "aws.http.error_message": "Slow down"});
    let attempt = json!({
        "name": "HTTP request failure",
        "timeUnixNano": "1500000000",
        "attributes": attributes(&attempt),
    });
    let sdk = json!({
        "rpc.system": "aws-api",
        "rpc.method": "Query",
        "aws.remote.service": "AWS::DynamoDB",
        "aws.region": "eu-west-1",
        "aws.request_id": "r-1",
        "aws.dynamodb.table_names": ["orders"],
    });
    let sql = json!({
        "db.system": "mysql",
        "db.name": "shop",
        "db.connection_string": "jdbc:mysql://db.test:3306",
        "db.statement": "SELECT ?",
        "db.user": "app",
    });
    let none = || json!({});
    vec![
        (
            INTERNAL,
            none(),
            none(),
            json!({"/name": "work", "/type": null, "/namespace": null, "/http": null}),
        ),
        (
            INTERNAL,
            none(),
            child(),
            json!({"/type": "subsegment", "/metadata": null}),
        ),
        (
            SERVER,
            none(),
            child(),
            json!({"/name": "cart", "/type": null, "/aws/xray/sdk": "opentelemetry for python"}),
        ),
        (
            INTERNAL,
            none(),
            json!({"name": "<a*b> é"}),
            json!({"/name": "ab é"}),
        ),
        (
            INTERNAL,
            none(),
            json!({"name": "*"}),
            json!({"/name": "span"}),
        ),
        (
            INTERNAL,
            none(),
            json!({"name": "é".repeat(300)}),
            json!({"/name": "é".repeat(200)}),
        ),
        (
            INTERNAL,
            none(),
            json!({"endTimeUnixNano": "0"}),
            json!({"/end_time": 1_800_000_000.25}),
        ),
        (
            CLIENT,
            json!({"peer.service": "a", "aws.service": "b"}),
            child(),
            json!({"/name": "a"}),
        ),
        (
            CLIENT,
            json!({"aws.service": "S3", "db.name": "x"}),
            child(),
            json!({"/name": "S3", "/namespace": "aws"}),
        ),
        (
            CLIENT,
            json!({"rpc.service": "a", "http.host": "b"}),
            child(),
            json!({"/name": "a", "/namespace": "remote"}),
        ),
        (
            CLIENT,
            json!({
                "net.peer.name": "b",
                "net.peer.port": 81,
                "http.target": "/x",
                "http.status_code": "503",
            }),
            child(),
            json!({
                "/name": "b",
                "/http/request/url": "http://b:81/x",
                "/fault": true,
                "/error": false,
            }),
        ),
        (
            CLIENT,
            json!({"http.status_code": 404}),
            failed(""),
            json!({"/error": true, "/fault": false, "/cause": null}),
        ),
        (
            CLIENT,
            json!({"http.status_code": 200}),
            failed("cut"),
            json!({"/fault": true, "/cause/exceptions/0/message": "cut"}),
        ),
        (
            CLIENT,
            sdk,
            json!({"parentSpanId": "00000000000000ff", "events": [attempt]}),
            json!({
                "/name": "DynamoDB",
                "/namespace": "aws",
                "/aws/operation": "Query",
                "/aws/region": "eu-west-1",
                "/aws/request_id": "r-1",
                "/aws/table_name": "orders",
                "/annotations/aws.remote.service": "AWS::DynamoDB",
                "/cause/exceptions/0/message": "503@1.500000@Slow down",
                "/fault": false,
            }),
        ),
        (
            CLIENT,
            sql,
            child(),
            json!({
                "/name": "shop@db.test",
                "/metadata": null,
                "/sql": {
                    "connection_string": "jdbc:mysql://db.test:3306/shop",
                    "url": "work",
                    "database_type": "mysql",
                    "user": "app",
                    "sanitized_query": "SELECT ?",
                },
            }),
        ),
        (
            CLIENT,
            json!({"db.system": "redis"}),
            child(),
            json!({"/sql": null, "/metadata/default/db.system": "redis"}),
        ),
        (
            SERVER,
            none(),
            json!({
                "status": {"code": 2},
                "events": [{"name": "exception", "attributes": attributes(&thrown)}],
            }),
            json!({
                "/fault": true,
                "/cause/exceptions/0/type": "ValueError",
                "/cause/exceptions/1/type": "KeyError",
                "/cause/exceptions/0/stack": [{"path": "b.py", "line": 7, "label": "g"}],
                "/cause/exceptions/1/cause": null,
            }),
        ),
        // This one is over X-Ray's limit, so its metadata is left out and its long strings are
        // truncated.
        (
            CLIENT,
            json!({
                "prompt": "x".repeat(70_000),
                "db.system": "mysql",
                "db.statement": "y".repeat(3000),
            }),
            child(),
            json!({"/metadata": null, "/sql/sanitized_query": "y".repeat(2048)}),
        ),
    ]
}

#[test]
fn names_flags_and_calls_follow_the_exporters_rules() {
    let agent = Agent::start(&json!({}));
    let cases = cases();
    let spans: Vec<_> = cases
        .iter()
        .zip(1..)
        .map(|(case, number)| span(number, case.0, &case.1, &case.2))
        .collect();
    agent.send_spans(Port::Http, &resource("cart", "cart-1"), &spans);
    for (segment, (.., expected)) in agent.segments(cases.len()).iter().zip(&cases) {
        for (place, value) in expected.as_object().unwrap() {
            assert_eq!(
                segment.pointer(place).unwrap_or(&Value::Null),
                value,
                "{place} of {segment}"
            );
        }
        if let Some(cause) = segment.pointer("/cause/exceptions/1/id") {
            assert_eq!(&segment["cause"]["exceptions"][0]["cause"], cause);
        }
    }
}

#[test]
fn a_call_that_starts_a_services_work_gets_a_segment_to_hang_from() {
    let agent = Agent::start(&json!({}));
    let receive = json!({
        "aws.span.kind": "LOCAL_ROOT",
        "aws.local.service": "worker",
        "aws.remote.service": "kafka",
        "topic": "orders",
    });
    let mut fields = child();
    fields["links"] =
        json!([{"traceId": "11111111222222222222222222222222", "spanId": "0000000000000009"}]);
    agent.send_spans(
        Port::SignalsHttp,
        &resource("worker", "worker-1"),
        &[span(1, CONSUMER, &receive, &fields)],
    );
    let [call, service] = <[Value; 2]>::try_from(agent.segments(2)).unwrap();
    let pick = |segment: &Value| {
        json!(["name", "type", "namespace", "parent_id", "links"].map(|key| &segment[key]))
    };
    assert_eq!(
        pick(&call),
        json!(["kafka", "subsegment", "remote", service["id"], null])
    );
    let links =
        json!([{"trace_id": "1-11111111-222222222222222222222222", "id": "0000000000000009"}]);
    assert_eq!(
        pick(&service),
        json!(["worker", null, null, "00000000000000ff", links])
    );
    assert_eq!(
        service["annotations"],
        json!({"aws.local.service": "worker", "aws.local.environment": "eks:c/shop"})
    );
    let topic = |segment: &Value| segment["metadata"]["default"]["topic"].clone();
    assert_eq!(
        [topic(&call), topic(&service)],
        [json!("orders"), Value::Null]
    );
}
