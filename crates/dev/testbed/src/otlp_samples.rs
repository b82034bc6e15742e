//! Spans and metrics as an instrumented service sends them. Tests, benchmarks and the fuzzer share
//! them.

use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use serde_json::{Value, json};

pub fn attributes(object: &Value) -> Value {
    fn any(value: &Value) -> Value {
        match value {
            Value::Bool(flag) => json!({"boolValue": flag}),
            Value::Number(number) if number.is_i64() => json!({"intValue": number.to_string()}),
            Value::Number(number) => json!({"doubleValue": number}),
            Value::Array(items) => {
                json!({"arrayValue": {"values": items.iter().map(any).collect::<Value>()}})
            }
            Value::Object(_) => json!({"kvlistValue": {"values": attributes(value)}}),
            text => json!({"stringValue": text}),
        }
    }
    object
        .as_object()
        .into_iter()
        .flatten()
        .map(|(key, value)| json!({"key": key, "value": any(value)}))
        .collect()
}

/// Span `number` of one trace. `fields` replace the span's own.
pub fn span(number: u64, kind: u8, span_attributes: &Value, fields: &Value) -> Value {
    let mut span = json!({
        "traceId": "6789abcd0123456789abcdef01234567",
        "spanId": format!("{number:016x}"),
        "name": "work",
        "kind": kind,
        "startTimeUnixNano": "1800000000250000000",
        "endTimeUnixNano": "1800000001000001999",
        "attributes": attributes(span_attributes),
    });
    fields
        .as_object()
        .into_iter()
        .flatten()
        .for_each(|(key, value)| span[key] = value.clone());
    span
}

pub fn spans_json(resource: &Value, spans: &[Value]) -> Value {
    json!({
        "resourceSpans": [
            {"resource": {"attributes": attributes(resource)}, "scopeSpans": [{"spans": spans}]}
        ],
    })
}

pub fn spans(resource: &Value, spans: &[Value]) -> ExportTraceServiceRequest {
    serde_json::from_value(spans_json(resource, spans)).unwrap()
}

pub fn metrics_json(resource: &Value, metrics: &[Value]) -> Value {
    let resource = json!({"attributes": attributes(resource)});
    json!({"resourceMetrics": [{"resource": resource, "scopeMetrics": [{"metrics": metrics}]}]})
}

pub fn metrics(resource: &Value, metrics: &[Value]) -> ExportMetricsServiceRequest {
    serde_json::from_value(metrics_json(resource, metrics)).unwrap()
}

/// The resource of a pod into which the webhook has injected Python's instrumentation.
pub fn resource(workload: &str, pod: &str) -> Value {
    json!({
        "service.name": workload,
        "aws.local.service": workload,
        "service.version": "1.4.2",
        "service.instance.id": format!("shop.{pod}.app"),
        "k8s.namespace.name": "shop",
        "k8s.container.name": "app",
        "k8s.deployment.name": workload,
        "k8s.replicaset.name": format!("{workload}-7d9c5b6f4"),
        "k8s.pod.name": pod,
        "k8s.node.name": "ip-10-0-1-17.ec2.internal",
        "telemetry.sdk.name": "opentelemetry",
        "telemetry.sdk.language": "python",
        "telemetry.sdk.version": "1.45.1",
        "telemetry.auto.version": "0.22.0-aws",
    })
}

/// Each request is four spans: its own, a call over HTTP, a query, and some work. One in 25 fails
/// with a stack trace.
pub fn requests(service: &str, count: u64) -> Vec<Value> {
    let request = |number: u64| {
        let id = number * 4 + 1;
        let operation = format!("GET /v2/orders/{}", number % 10);
        let trace = format!(
            "6789abcd{:024x}",
            u128::from(number) * 0x9e37_79b9_7f4a_7c15
        );
        let child = |name: &str| {
            json!({
                "traceId": trace,
                "parentSpanId": format!("{id:016x}"),
                "name": name,
            })
        };
        let mut own = json!({"traceId": trace, "name": operation});
        let fails = number % 25 == 24;
        if fails {
            let frame =
                "  File \"/app/shop/orders.py\", line 118, in reserve\n    stock.take(item)\n";
            let stack = format!(
                "Traceback (most recent call last):\n{}KeyError: 'sku'\n",
                frame.repeat(12)
            );
            let thrown = json!({
                "exception.type": "KeyError",
                "exception.message": "'sku'",
                "exception.stacktrace": stack,
            });
            own["events"] = json!([{"name": "exception", "attributes": attributes(&thrown)}]);
        }
        let server = json!({
            "http.method": "GET",
            "http.scheme": "http",
            "http.host": "10.0.1.23:8080",
            "net.host.port": 8080,
            "http.target": format!("/v2/orders/{number}?expand=items"),
            "http.route": "/v2/orders/<id>",
            "http.flavor": "1.1",
            "http.user_agent": "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36",
            "net.peer.ip": "10.0.7.101",
            "net.peer.port": 51_234,
            "http.status_code": if fails { 500 } else { 200 },
            "aws.local.service": service,
            "aws.local.operation": operation,
            "aws.span.kind": "LOCAL_ROOT",
        });
        let call = json!({
            "http.method": "POST",
            "http.url": "http://10.0.2.5:8080/v1/prices",
            "http.status_code": 200,
            "aws.local.service": service,
            "aws.local.operation": operation,
            "aws.span.kind": "CLIENT",
            "aws.remote.service": "10.0.2.5:8080",
            "aws.remote.operation": "POST /v1",
        });
        let query = json!({
            "db.system": "postgresql",
            "db.name": "shop",
            "db.user": "orders",
            "net.peer.name": "db.shop",
            "db.statement": "SELECT id, sku, count FROM order_items WHERE order_id = %s ORDER BY id",
            "net.peer.port": 5432,
            "aws.local.service": service,
            "aws.local.operation": operation,
            "aws.span.kind": "CLIENT",
            "aws.remote.service": "postgresql",
            "aws.remote.operation": "SELECT",
            "aws.remote.resource.type": "DB::Connection",
            "aws.remote.resource.identifier": "shop|db.shop|5432",
        });
        let work =
            json!({"aws.local.operation": operation, "order.items": 3, "order.express": false});
        [
            span(id, 2, &server, &own),
            span(id + 1, 3, &call, &child("POST")),
            span(id + 2, 3, &query, &child("SELECT")),
            span(id + 3, 1, &work, &child("price the basket")),
        ]
    };
    (0..count).flat_map(request).collect()
}

/// Latency, errors and faults of three calls to each series: 3 ms twice, and 6 ms with a fault.
pub fn red(series: &[Value]) -> Vec<Value> {
    let metric = |name: &str, unit: &str, values: Value| {
        let point = |labels| {
            let mut point = values.clone();
            point["attributes"] = attributes(labels);
            point["count"] = json!("3");
            point
        };
        let points: Value = series.iter().map(point).collect();
        json!({
            "name": name,
            "unit": unit,
            "exponentialHistogram": {"aggregationTemporality": 1, "dataPoints": points},
        })
    };
    let buckets = |offset: i32, counts: &[u8]| json!({"offset": offset, "bucketCounts": counts});
    vec![
        metric(
            "latency",
            "ms",
            json!({"sum": 12.0, "min": 3.0, "max": 6.0, "positive": buckets(1, &[2, 1])}),
        ),
        metric(
            "error",
            "",
            json!({"sum": 0.0, "min": 0.0, "max": 0.0, "zeroCount": "3"}),
        ),
        metric(
            "fault",
            "",
            json!({
                "sum": 1.0,
                "min": 0.0,
                "max": 1.0,
                "zeroCount": "2",
                "positive": buckets(-1, &[1]),
            }),
        ),
    ]
}

pub fn served(service: &str, operation: &str) -> Value {
    json!({
        "aws.span.kind": "LOCAL_ROOT",
        "aws.local.service": service,
        "aws.local.operation": operation,
    })
}

pub fn called(service: &str, operation: &str, remote: &str) -> Value {
    json!({
        "aws.span.kind": "CLIENT", "aws.local.service": service, "aws.local.operation": operation,
        "aws.remote.service": remote, "aws.remote.operation": "POST /v1",
    })
}

pub fn datagram(number: u64) -> String {
    let segment = json!({
        "name": "legacy",
        "id": format!("{number:016x}"),
        "trace_id": "1-6789abcd-0123456789abcdef01234567",
        "start_time": 1.8e9,
        "end_time": 1.8e9 + 1.0,
        "annotations": {"quote": "\"é\\\n"},
    });
    format!("{{\"format\": \"json\", \"version\": 1}}\n{segment}")
}
