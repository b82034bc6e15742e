//! Tests that malformed, oversized and too frequent packets are counted and dropped, while the
//! others get through.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use joiner_testbed::otlp_samples::{self, datagram, span};
use joiner_testbed::until;
use opentelemetry_proto::tonic::collector::trace::v1::trace_service_client::TraceServiceClient;
use prost::Message;
use serde_json::{Value, json};
use tonic::codec::CompressionEncoding;

use super::{Agent, JSON, PROTOBUF, Port};
use crate::node::gzip;

fn plain(number: u64) -> Value {
    span(number, 1, &json!({}), &json!({}))
}

/// Sends a request that announces a body and never sends it, and returns the answer's status line.
fn announce(agent: &Agent, port: Port, path: &str, bytes: usize) -> String {
    let mut stream = TcpStream::connect(agent.address(port)).unwrap();
    write!(
        stream,
        "POST {path} HTTP/1.1\r\nhost: a\r\ncontent-length: {bytes}\r\n\r\n"
    )
    .unwrap();
    let mut line = [0; 12];
    stream.read_exact(&mut line).unwrap();
    String::from_utf8_lossy(&line).into_owned()
}

#[test]
fn bad_requests_are_refused_and_counted() {
    let agent = Agent::start(&json!({}));
    let good = otlp_samples::spans(&json!({}), &[plain(1)]).encode_to_vec();
    let compressed = ("content-encoding", "gzip");
    let countless = format!(r#"{{"resourceSpans":[{}{{}}]}}"#, "{},".repeat(60_000));
    for (headers, body, status) in [
        (&[PROTOBUF][..], good[..good.len() - 1].to_vec(), 400),
        (&[JSON], good.clone(), 400),
        (&[JSON], "[".repeat(100_000).into(), 400),
        (&[PROTOBUF, compressed], good.clone(), 400),
        (&[("content-type", "text/plain")], good.clone(), 415),
        (&[PROTOBUF, ("content-encoding", "br")], good, 415),
        (&[PROTOBUF, compressed], gzip(&vec![0; 5 << 20]), 413),
        (&[PROTOBUF], [0x0a, 0].repeat(60_000), 413),
        (&[JSON], countless.into(), 413),
    ] {
        assert_eq!(
            agent.post(Port::Http, "/v1/traces", headers, body).0,
            status,
            "{headers:?}"
        );
    }
    assert_eq!(
        announce(&agent, Port::Http, "/v1/traces", 1 << 30),
        "HTTP/1.1 413"
    );
    assert_eq!(
        announce(&agent, Port::XRay, "/SamplingTargets", 1 << 20),
        "HTTP/1.1 413"
    );
    assert_eq!(
        ["malformed", "oversized"].map(|reason| agent.refused("otlp-http", reason)),
        [6, 4]
    );

    let huge = otlp_samples::spans(&json!({"text": "x".repeat(5 << 20)}), &[plain(1)]);
    let refusal = tokio::runtime::Runtime::new().unwrap().block_on(async {
        let client = TraceServiceClient::connect(format!("http://{}", agent.address(Port::Grpc)))
            .await
            .unwrap();
        client
            .send_compressed(CompressionEncoding::Gzip)
            .export(huge)
            .await
            .unwrap_err()
            .code()
    });
    assert_eq!(
        (refusal, agent.refused("otlp-grpc", "oversized")),
        (tonic::Code::ResourceExhausted, 1)
    );

    let spans = [
        span(0, 1, &json!({}), &json!({})),
        span(2, 1, &json!({}), &json!({"traceId": "abcd"})),
        span(3, 1, &json!({}), &json!({"kind": "banana"})),
        span(4, 1, &json!({"text": "x".repeat(300_000)}), &json!({})),
        plain(5),
    ];
    let (status, answer) = agent.post(
        Port::Http,
        "/v1/traces",
        &[JSON],
        otlp_samples::spans_json(&json!({}), &spans).to_string(),
    );
    assert!(
        status == 200 && answer.contains(r#""rejectedSpans":"4""#),
        "{answer}"
    );
    let dropped = |reason| {
        agent.count(&format!(
            r#"traces_dropped_segments_total{{reason="{reason}"}}"#
        ))
    };
    assert_eq!(["malformed", "oversized"].map(dropped), [3, 1]);
    assert_eq!(agent.segments(1)[0]["id"], "0000000000000005");
    assert_eq!(agent.problems(), "{}");
}

#[test]
fn bad_datagrams_are_counted_and_dropped() {
    let agent = Agent::start(&json!({}));
    let good = datagram(1);
    let malformed = [
        String::new(),
        good.lines().nth(1).unwrap().to_owned(),
        good.replace("\"version\": 1", "\"version\": 2"),
        good[..good.len() - 1].to_owned(),
        format!("{good}{{}}"),
        good.replace("end_time", "end"),
        good.replace("0000000000000001", "+000000000000001"),
    ];
    malformed
        .iter()
        .for_each(|datagram| agent.send_datagram(datagram));
    agent.send_datagram(b"\xff\n\xff");
    agent.send_datagram(good.replace("legacy", &"x".repeat(64_000)));
    agent.send_datagram(datagram(2));
    assert_eq!(agent.segments(1)[0]["id"], "0000000000000002");
    assert_eq!(
        ["malformed", "oversized"].map(|reason| agent.refused("xray", reason)),
        [8, 1]
    );
}

#[test]
fn a_flood_on_one_port_stops_nothing_else() {
    let agent = Agent::start(
        &json!({"joiner": {"listeners": {"messages_per_second": 5, "connections": 8}}}),
    );
    let _idle: Vec<_> = (0..20)
        .map(|_| TcpStream::connect(agent.address(Port::Grpc)).unwrap())
        .collect();
    until("connections to be refused", || {
        agent.refused("otlp-grpc", "connections") >= 12
    });
    until("requests to be refused", || {
        (0..20).any(|_| agent.post(Port::Http, "/v1/traces", &[PROTOBUF], "").0 == 429)
    });
    std::thread::scope(|scope| {
        let others = scope.spawn(|| {
            until("datagrams to be refused", || {
                agent.refused("xray", "rate") > 0
            });
            agent.send_spans(Port::SignalsHttp, &json!({}), &[plain(1)]);
            agent
                .site
                .node
                .container("shop", "web")
                .write("still shipped");
            agent.site.wait_for("still shipped");
            agent.segments(1);
        });
        while !others.is_finished() {
            (0..100).for_each(|_| agent.send_datagram("noise"));
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
    });
}

#[test]
fn a_port_that_is_taken_is_reported_and_tried_again() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap();
    let site = crate::running::Site::new();
    let otlp = json!({"grpc_endpoint": "127.0.0.1:0", "http_endpoint": address});
    let config = site
        .node
        .config(&json!({"traces": {"traces_collected": {"otlp": otlp}}}));
    let agent = site.start(&["--only", "traces", "--config", config.to_str().unwrap()]);
    until("the report", || {
        agent
            .log()
            .contains(&format!("cannot listen on TCP {address}"))
    });
    drop(taken);
    until("the listener", || TcpStream::connect(address).is_ok());
}
