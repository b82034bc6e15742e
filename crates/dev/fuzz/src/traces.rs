//! Fuzz targets for the parsers of traces and Application Signals.

use std::sync::Arc;
use std::time::{Duration, Instant};

use joiner_agent_base::config::{ConfigFile, MetricFilter, traces};
use joiner_agent_base::delivery::batch::Destination;
use joiner_agent_base::delivery::collector::{Collector, DeliveryLimits};
use joiner_agent_base::emf::MetricSinks;
use joiner_agent_base::entity::EntityStore;
use joiner_agent_base::status::AgentStatus;
use joiner_agent_traces::daemon;
use joiner_agent_traces::metrics::TraceMetrics;
use joiner_agent_traces::otlp::{self, Encoding};
use joiner_agent_traces::segment::document::DocumentWriter;
use joiner_agent_traces::segment::resource::SegmentResource;
use joiner_agent_traces::segment::{SpanView, stack};
use joiner_agent_traces::signals::ApplicationSignals;
use joiner_agent_traces::signals::workloads::WorkloadResolver;
use joiner_testbed::cloudwatch::emf;
use joiner_testbed::{otlp_samples, xray};
use prost::Message;
use serde_json::json;

use super::{Target, host, texts};

fn encoding(request: &[u8]) -> Encoding {
    if request.starts_with(b"{") {
        Encoding::Json
    } else {
        Encoding::Protobuf
    }
}

pub const DATAGRAMS: Target = Target {
    name: "xray-datagrams",
    seeds: || texts(&[&otlp_samples::datagram(1)]),
    run: |datagram| daemon::parse(datagram).is_ok(),
};

pub const SPANS: Target = Target {
    name: "otlp-spans",
    seeds: || {
        let odd = json!({
            "aws.span.kind": "LOCAL_ROOT",
            "rpc.system": "aws-api",
            "aws.xray.annotations": ["a b"],
            "a b": 1.5,
            "aws.xray.metadata.default": "{\"a\":1}",
            "aws.xray.metadata.own": "{\"b\":[]}",
            "list": [{"a": true}],
            "db.name": "a",
            "db.connection_string": "jdbc:mysql://b",
            "aws.dynamodb.table_names": ["a", "b"],
        });
        let link = json!({
            "links": [{"traceId": "1".repeat(32), "spanId": "2".repeat(16)}],
            "status": {"code": 2, "message": "no"},
        });
        let resource = json!({"telemetry.sdk.language": "python", "aws.log.group.arns": "a:b&c"});
        let usual = otlp_samples::requests("a", 25);
        let spans = usual[96..]
            .iter()
            .cloned()
            .chain([otlp_samples::span(1, 5, &odd, &link)]);
        let both = |span| {
            let spans = [span];
            [
                otlp_samples::spans(&resource, &spans).encode_to_vec(),
                otlp_samples::spans_json(&resource, &spans)
                    .to_string()
                    .into(),
            ]
        };
        spans.flat_map(both).collect()
    },
    run: |request| {
        let encoding = encoding(request);
        let mut document = DocumentWriter::default();
        let mut written = false;
        for group in encoding.groups(request, otlp::SPANS).unwrap_or_default() {
            let source = SegmentResource::new(group.resource(encoding).unwrap_or_default(), &[]);
            for span in group
                .items
                .iter()
                .filter_map(|span| encoding.decode(span).ok())
            {
                let outcome = SpanView::new(&span, &source).write(&mut document, |_, text| {
                    let inner: String =
                        serde_json::from_slice(&[b"\"", text.bytes(), b"\""].concat()).unwrap();
                    assert_eq!(inner.len(), text.size());
                    xray::validate(&inner)
                        .unwrap_or_else(|violation| panic!("{violation}: {inner}"));
                });
                written |= outcome.is_ok();
            }
        }
        written
    },
};

pub const STACKS: Target = Target {
    name: "stack-traces",
    seeds: || {
        texts(&[
            "a.B: c\n\tat m/a.B.c(B.java:1)\nCaused by: d.E: f\n\tat d.E.f(Unknown Source)\n",
            "  File \"a.py\", line 1, in b\n    c\nD: e\n\nDuring handling of the above \
             exception, another exception occurred:\n",
            "Error: a\n    at b (/c.js:1:2)\n   at A.B() in /c.cs:line 3\nmain.f()\n\t/m.go:7 \
             +0x1d\n",
        ])
    },
    run: |bytes| {
        let text = String::from_utf8_lossy(bytes);
        let chains = ["java", "python", "nodejs", "dotnet", "go"]
            .map(|language| stack::parse(language, &text));
        chains
            .iter()
            .flatten()
            .any(|exception| !exception.frames.is_empty())
    },
};

pub const SIGNALS: Target = Target {
    name: "otlp-metrics",
    seeds: || {
        let point = json!({
            "attributes": otlp_samples::attributes(&json!({"name": "G1 Old Generation"})),
            "asDouble": 2.5,
        });
        let sum =
            json!({"aggregationTemporality": 2, "isMonotonic": true, "dataPoints": [point, point]});
        let served = json!({
            "attributes": otlp_samples::attributes(&otlp_samples::served("a", "b")),
            "count": "2",
            "sum": 3.0,
        });
        let others = vec![
            json!({"name": "jvm.gc.collections.count", "sum": sum}),
            json!({
                "name": "Latency",
                "histogram": {"aggregationTemporality": 1, "dataPoints": [served]},
            }),
        ];
        let resource = json!({"service.name": "a", "k8s.pod.name": "b"});
        let both = |metrics: Vec<_>| {
            [
                otlp_samples::metrics(&resource, &metrics).encode_to_vec(),
                otlp_samples::metrics_json(&resource, &metrics)
                    .to_string()
                    .into(),
            ]
        };
        [
            otlp_samples::red(&[otlp_samples::called("a", "b", "10.0.0.1")]),
            others,
        ]
        .into_iter()
        .flat_map(both)
        .collect()
    },
    run: |request| {
        let status = Arc::<AgentStatus>::default();
        let sinks = MetricSinks::new(MetricFilter::default(), status.clone());
        let sink = sinks.sink("records", usize::MAX);
        let entities = EntityStore::new(&ConfigFile::default(), &host());
        let workloads = WorkloadResolver::new(None, status.clone());
        let output = (sink, Destination::new("g", "s"));
        let metrics = Arc::new(TraceMetrics::new(&status));
        let signals = ApplicationSignals::new(
            traces::SignalsConfig::default(),
            entities,
            workloads,
            output,
            metrics,
        );
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .build()
            .unwrap();
        let _ = runtime.block_on(signals.export(encoding(request), request));
        let validate = |record: &String| {
            emf::validate(record).unwrap_or_else(|violation| panic!("{violation}: {record}"))
        };
        collect(sinks, status).iter().flat_map(validate).count() > 0
    },
};

/// Takes the queued records out through a collector, as the agent does.
fn collect(sinks: MetricSinks, status: Arc<AgentStatus>) -> Vec<String> {
    let now = Instant::now();
    let limits = DeliveryLimits {
        calls: 1,
        buffer_bytes: usize::MAX,
        spool_bytes: 0,
        orphaned_bytes: 0,
        flush_interval: Duration::ZERO,
    };
    let mut collector = Collector::new(None, limits, status, now);
    collector.add_discovery(sinks);
    let mut records = Vec::new();
    while let Some(mut delivery) = collector.step(now).0.pop() {
        let events = delivery
            .batches
            .drain(..)
            .flat_map(|batch| batch.decode().unwrap());
        records.extend(events.map(|event| event.message));
        collector.delivered(delivery, Ok(()), now);
    }
    records
}
