//! Tests the transports of traces, their batching and their retries.

use std::collections::BTreeSet;

use joiner_testbed::otlp_samples::{self, datagram, requests, resource, span};
use joiner_testbed::until;
use opentelemetry_proto::tonic::collector::metrics::v1::metrics_service_client::MetricsServiceClient;
use opentelemetry_proto::tonic::collector::trace::v1::trace_service_client::TraceServiceClient;
use prost::Message;
use serde_json::{Value, json};
use tonic::codec::CompressionEncoding;

use super::{Agent, JSON, PROTOBUF, Port};
use crate::node::gzip;

fn ids(segments: &[Value]) -> BTreeSet<u64> {
    segments
        .iter()
        .map(|segment| u64::from_str_radix(segment["id"].as_str().unwrap(), 16).unwrap())
        .collect()
}

#[test]
fn every_transport_and_encoding_gives_the_same_segments() {
    let agent = Agent::start(&json!({}));
    let own = resource("cart", "cart-1");
    let spans = requests("cart", 25);
    let request = otlp_samples::spans(&own, &spans);
    let text = otlp_samples::spans_json(&own, &spans).to_string();
    let taken = || {
        let mut segments = agent.segments(100);
        agent.xray.service().segments.clear();
        segments.sort_by_key(|segment| segment["id"].to_string());
        segments
    };
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let compressed = ("content-encoding", "gzip");
    for (grpc, http) in [
        (Port::Grpc, Port::Http),
        (Port::SignalsGrpc, Port::SignalsHttp),
    ] {
        agent.send_spans(http, &own, &spans);
        let expected = taken();
        for (headers, body) in [
            (&[PROTOBUF, compressed][..], gzip(&request.encode_to_vec())),
            (
                &[("content-type", "application/json; charset=utf-8")],
                text.clone().into(),
            ),
            (&[JSON, compressed], gzip(text.as_bytes())),
        ] {
            assert_eq!(agent.post(http, "/v1/traces", headers, body).0, 200);
            assert_eq!(taken(), expected);
        }
        let client = runtime
            .block_on(TraceServiceClient::connect(format!(
                "http://{}",
                agent.address(grpc)
            )))
            .unwrap();
        for mut client in [
            client.clone(),
            client.send_compressed(CompressionEncoding::Gzip),
        ] {
            assert_eq!(
                runtime
                    .block_on(client.export(request.clone()))
                    .unwrap()
                    .into_inner()
                    .partial_success,
                None
            );
            assert_eq!(taken(), expected);
        }
    }
    let metrics = |port| {
        let request = otlp_samples::metrics(
            &own,
            &otlp_samples::red(&[otlp_samples::served("cart", "over gRPC")]),
        );
        let client = MetricsServiceClient::connect(format!("http://{}", agent.address(port)));
        runtime.block_on(async {
            client
                .await
                .unwrap()
                .export(request)
                .await
                .map(drop)
                .map_err(|status| status.code())
        })
    };
    assert_eq!(
        [metrics(Port::SignalsGrpc), metrics(Port::Grpc)],
        [Ok(()), Err(tonic::Code::Unimplemented)]
    );
    agent.site.wait_for("over gRPC");
}

#[test]
fn json_may_be_as_short_as_protobufs_mapping_allows() {
    let agent = Agent::start(&json!({}));
    let short = json!([
        {"key": "list", "value": {"arrayValue": {}}},
        {"key": "map", "value": {"kvlistValue": {}}},
        {"key": "ratio", "value": {"doubleValue": "NaN"}},
        {"key": "count", "value": {"future": 1, "intValue": 3}},
        {"value": {"boolValue": true}},
        {"key": "nothing"},
    ]);
    let spans = [span(
        1,
        1,
        &json!({}),
        &json!({"parentSpanId": "00000000000000ff", "attributes": short}),
    )];
    let request = json!({
        "resourceSpans": [{"resource": {"attributes": short}, "scopeSpans": [{"spans": spans}]}],
    });
    assert_eq!(
        agent.post(Port::Http, "/v1/traces", &[JSON], request.to_string()),
        (200, "{}".to_owned())
    );
    let expected = json!({"list": [], "map": {}, "ratio": "NaN", "count": 3, "": true});
    assert_eq!(agent.segments(1)[0]["metadata"]["default"], expected);
}

#[test]
fn a_datagram_is_passed_on_as_it_is_and_flushed_at_the_end() {
    let mut agent = Agent::start(&json!({}));
    agent.send_datagram(datagram(1));
    until("the datagram", || {
        agent.count(r#"packets_received_total{listener="xray"}"#) == 1
    });
    agent.stop();
    let sent: Value = serde_json::from_str(datagram(1).lines().nth(1).unwrap()).unwrap();
    assert_eq!(agent.xray.service().segments, [sent]);
}

#[test]
fn only_unprocessed_segments_are_sent_again() {
    let agent = Agent::start(&json!({}));
    let mut seen = BTreeSet::new();
    agent.xray.service().unprocessed = Some(Box::new(move |segment| {
        let id = ids(std::slice::from_ref(segment)).pop_first().unwrap();
        match id {
            1 => Some("InvalidName"),
            2 => Some("InternalFailure"),
            _ => (id.is_multiple_of(3) && seen.insert(id)).then_some("ThrottledException"),
        }
    }));
    agent.send_spans(Port::Http, &json!({}), &requests("cart", 30));
    until("the last attempt", || {
        agent.count(r#"traces_dropped_segments_total{reason="unprocessed"}"#) == 1
    });
    assert_eq!(ids(&agent.segments(118)), (3..=120).collect());
    assert_eq!(
        agent.count(r#"traces_dropped_segments_total{reason="rejected"}"#),
        1
    );
    until("the count", || {
        agent.count("traces_sent_segments_total") == 118
    });
}

#[test]
fn an_outage_fills_one_queue_then_pushes_back_and_loses_nothing_that_was_accepted() {
    let agent = Agent::start(&json!({"traces": {"buffer_size_mb": 1}}));
    agent.xray.service().failure = Some((403, "AccessDenied"));
    let large = |number| span(number, 1, &json!({"text": "x".repeat(60_000)}), &json!({}));
    let send = |number| {
        let request = otlp_samples::spans(&json!({}), &[large(number)]).encode_to_vec();
        agent.post(Port::Http, "/v1/traces", &[PROTOBUF], request).0
    };
    let (refused, status) = (1..100)
        .map(|number| (number, send(number)))
        .find(|(_, status)| *status != 200)
        .unwrap();
    assert!(
        status == 503 && (18..30).contains(&refused),
        "{status} for request {refused}"
    );
    assert_eq!(agent.refused("otlp-http", "overloaded"), 1);
    assert!(
        agent.problems().contains("xray:PutTraceSegments is denied"),
        "{}",
        agent.problems()
    );
    agent.send_spans(Port::SignalsHttp, &json!({}), &[large(refused)]);

    agent.xray.service().failure = None;
    assert_eq!(
        ids(&agent.segments(refused as usize)),
        (1..=refused).collect()
    );
    until("the queues to empty", || {
        agent.count("traces_buffered_bytes") == 0
    });
    assert_eq!(agent.problems(), "{}");
}

#[test]
fn the_proxy_signs_the_two_sampling_calls_and_nothing_else() {
    let agent = Agent::start(&json!({}));
    for path in [
        "/TraceSegments",
        "/Traces",
        "/CreateSamplingRule",
        "/",
        "//GetSamplingRules",
        "/GetSamplingRules/x",
    ] {
        assert_eq!(agent.post(Port::XRay, path, &[JSON], "{}").0, 403, "{path}");
    }
    assert_eq!(
        agent
            .post(
                Port::XRay,
                "/GetSamplingRules",
                &[JSON],
                "Action=GetCallerIdentity"
            )
            .0,
        400
    );
    assert_eq!(agent.xray.service().calls, 0);

    let foreign = [
        ("x-amz-target", "AWSXRay.BatchGetTraces"),
        ("authorization", "mine"),
        ("host", "elsewhere"),
    ];
    let (status, rules) = agent.post(Port::XRay, "/GetSamplingRules", &foreign, "");
    assert!(
        status == 200 && rules.contains("SamplingRuleRecords"),
        "{rules}"
    );
    let headers = agent.xray.service().headers.clone();
    assert!(
        !headers.contains_key("x-amz-target") && headers["host"] != "elsewhere",
        "{headers:?}"
    );
    assert_eq!(
        agent
            .post(
                Port::XRay,
                "/SamplingTargets",
                &[JSON],
                r#"{"SamplingStatisticsDocuments":[]}"#
            )
            .0,
        200
    );
    assert_eq!(
        agent.xray.service().actions,
        ["xray:GetSamplingRules", "xray:GetSamplingTargets"].into()
    );

    agent.xray.service().failure = Some((429, "Throttled"));
    let (status, error) = agent.post(Port::XRay, "/GetSamplingRules", &[JSON], "{}");
    assert!(
        status == 429 && error.contains("ThrottledException"),
        "{error}"
    );
}

#[test]
fn a_dry_run_prints_each_segment_on_a_line() {
    let mut agent = Agent::start_with(&json!({}), |command| _ = command.arg("--dry-run"));
    agent.send_datagram(datagram(1).replace(',', ",\n").replacen(",\n", ",", 1));
    until("the segment", || agent.process.log().contains("legacy"));
    agent.stop();
    let line = agent
        .process
        .log()
        .lines()
        .find(|line| line.contains("legacy"))
        .unwrap()
        .to_owned();
    assert_eq!(
        serde_json::from_str::<Value>(&line).unwrap()["segment"]["id"],
        "0000000000000001"
    );
    assert_eq!(agent.xray.service().calls, 0);
}
